"""Remove discarded, draft, rejected and skipped annotations from an annotation tool's export."""

import ast
from contextlib import suppress
from functools import cache

from cnli_study.data.columns import normalize_column_name
from cnli_study.data.formats.dotted_names import is_index, strip_key, strip_keys
from cnli_study.data.formats.raw_row import RawRow

STATUS_NAMES = ("status", "state")
# These are values of a status. Each may also name a Boolean field, as in `was_cancelled`.
UNSUBMITTED_STATUSES = frozenset([
    "discard", "discarded", "draft", "skip", "skipped", "cancelled", "canceled", "ignore",
    "ignored", "reject", "rejected",
])  # fmt: skip
_normalize_name = cache(normalize_column_name)


def _strip_index(name: str) -> str:
    component, _, remainder = name.partition(".")
    return remainder if is_index(component) else name


def _is_unsubmitted_status(status: object) -> bool:
    return isinstance(status, str) and normalize_column_name(status) in UNSUBMITTED_STATUSES


def _is_rejected_by_review(record: dict[str, object]) -> bool:
    """Return whether the latest of a Label Studio annotation's `reviews` rejected it."""
    reviews = record.get("reviews")
    if not isinstance(reviews, list) or str(record.get("last_action")).endswith("accepted"):
        return False
    decisions = sorted(
        (review for review in reviews if isinstance(review, dict)),
        key=lambda review: str(review.get("created_at") or ""),
    )
    return bool(decisions) and decisions[-1].get("accepted") is False


def _parse_list(cell: object) -> object:
    """Return the list of which `cell` is the `repr`, or else `cell`."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(SyntaxError, ValueError, TypeError, MemoryError):
            # NumPy prints `['a' 'b']`, which would otherwise be parsed as one item.
            if repr(items := ast.literal_eval(cell)) == cell:
                return items
    return cell


def _parse_list_columns(row: dict[str, object], name: str) -> dict[str, object]:
    """Parse the column `name` and its `NAME.*` columns, if a CSV export wrote them as lists."""
    statuses = row.get(f"{name}.status")
    if not (isinstance(statuses, str) and isinstance(_parse_list(statuses), list)):
        return row
    return {
        column: cell if strip_key(column, name) is None else _parse_list(cell)
        for column, cell in row.items()
    }


def _is_unsubmitted_record(record: object, name: str) -> bool:
    """Return whether a field of `record`, other than the one that `name` reads, marks it so."""
    for key, value in record.items() if isinstance(record, dict) else ():
        if strip_key(name, key) is not None:
            continue
        field = _normalize_name(key)
        # Prodigy stores its decision as `answer`, and Label Studio as `last_action`.
        if field in (*STATUS_NAMES, "answer", "lastaction") and _is_unsubmitted_status(value):
            return True
        if value is True and field.removeprefix("is").removeprefix("was") in UNSUBMITTED_STATUSES:
            return True
    return (
        isinstance(record, dict)
        and strip_key(name, "reviews") is None
        and _is_rejected_by_review(record)
    )


class AnnotationFilter:
    """Removes unsubmitted annotations from the values that `names` read, and counts them.

    An annotation is either a record in a list, as in Label Studio, or an item of a column NAME
    whose status is in a parallel column `NAME.status`, as in Argilla.
    """

    def __init__(self, names: list[str], input_names: list[str]) -> None:
        self._names, self._input_names, self.removed_count = names, input_names, 0

    def filter_row(self, raw_row: RawRow) -> RawRow:
        """Return `raw_row` without unsubmitted annotations. A list that had only those is None."""
        row = original_row = raw_row.to_dict()
        for name in self._names:
            row = self._filter_record(_parse_list_columns(row, name), name, self._input_names)
        return raw_row if row is original_row else raw_row.replace_cells(row)

    def _filter_value(self, value: object, name: str, input_names: list[str]) -> object:
        """Return `value` without the unsubmitted annotations on the dotted path `name`.

        `input_names` are the paths within `value` of the inputs. If there are any, a removed item
        is replaced by None, so that an index does not select another item as an input.
        """
        if isinstance(value, dict) and name:
            return self._filter_record(value, name, input_names)
        if not isinstance(value, list) or not value:
            return value
        item_name, *item_input_names = map(_strip_index, (name, *input_names))
        items: list[object] = []
        for item in value:
            if _is_unsubmitted_record(item, item_name):
                self.removed_count += 1
                items += [None] if input_names else []
            else:
                items.append(self._filter_value(item, item_name, item_input_names))
        return items or None

    def _filter_record(
        self, record: dict[str, object], name: str, input_names: list[str]
    ) -> dict[str, object]:
        for key in list(record):
            if (remainder := strip_key(name, key)) is not None:
                record = self._filter_parallel_columns(record, key)
                child = self._filter_value(record[key], remainder, strip_keys(input_names, key))
                record = record | {key: child}
        return record

    def _filter_parallel_columns(self, record: dict[str, object], key: str) -> dict[str, object]:
        """Apply the status column of `key` to all the columns that describe its annotations."""
        for prefix in (key, key.rpartition(".")[0]):
            statuses = record.get(f"{prefix}.status" if prefix else "status")
            # A record's own status may mean anything, unless it is a list like the annotations.
            if key == "status" or not (prefix or isinstance(statuses, list)):
                continue
            if _is_unsubmitted_status(statuses):
                self.removed_count += record[key] is not None
                return record | {key: None}
            if not isinstance(statuses, list) or not any(map(_is_unsubmitted_status, statuses)):
                continue
            indexes = [
                index for index, status in enumerate(statuses) if not _is_unsubmitted_status(status)
            ]
            self.removed_count += len(statuses) - len(indexes)
            columns = {
                column: [values[index] for index in indexes] or None
                for column, values in record.items()
                if isinstance(values, list)
                and len(values) == len(statuses)
                and (not prefix or strip_key(column, prefix) is not None)
            }
            # A value that is not parallel to the statuses may be from an unsubmitted annotation.
            return record | {key: None} | columns
        return record
