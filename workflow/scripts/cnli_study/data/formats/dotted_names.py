"""Resolve dotted names, such as `messages.-1.content`, in the nested values of a row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.data.formats.raw_row import RawRow

_MISSING = object()
# In Label Studio, this key names the control (the question) that an item of `result` answers.
_CONTROL_KEY = "from_name"
_INDEX_PATTERN = re.compile(r"-?\d+")


def is_index(component: str) -> bool:
    """Return whether a component of a dotted name selects one item of a list."""
    return _INDEX_PATTERN.fullmatch(component) is not None


def strip_key(name: str, key: str) -> str | None:
    """Return what follows `key` in the dotted `name`, or None if `name` does not start with it."""
    return name[len(key) + 1 :] if f"{name}.".startswith(f"{key}.") else None


def strip_keys(names: Sequence[str], key: str) -> list[str]:
    """Return what follows `key` in each of `names` that continues after it."""
    return [remainder for name in names if (remainder := strip_key(name, key))]


def _selects_control(items: list[object], name: str) -> bool:
    """Return whether `items` are Label Studio results, and `name` starts with no key of theirs."""
    records = [item for item in items if isinstance(item, dict)]
    return any(_CONTROL_KEY in record for record in records) and all(
        strip_key(name, key) is None for record in records for key in record
    )


def _resolve_item(item: object, name: str, controls: set[str]) -> object:
    """Resolve `name` in a list's `item`, and add the item's `from_name` to `controls` if found."""
    result = _resolve_name(item, name, controls)
    if isinstance(item, dict) and item.get(_CONTROL_KEY) and result not in (_MISSING, None):
        controls.add(str(item[_CONTROL_KEY]))
    return result


def _resolve_name(value: object, name: str, controls: set[str]) -> object:
    """Return the value at the dotted path `name` within `value`, or `_MISSING` if there is none.

    A key may itself contain dots. In a list, an integer component selects one item, counting from
    the end if it is negative. Any other component is looked up in every item, or else selects the
    items with that `from_name`. None or an empty container ends the lookup and is returned as the
    value. `controls` receives the `from_name` of each item that was read without being named.
    """
    if not name or value in (None, [], {}):
        return value
    component, _, remainder = name.partition(".")
    if isinstance(value, list):
        if is_index(component):
            is_in_range = -len(value) <= int(component) < len(value)
            return (
                _resolve_item(value[int(component)], remainder, controls) if is_in_range else None
            )
        if _selects_control(value, name):
            results = [
                _resolve_name(item, item_name, controls)
                for item in value
                if isinstance(item, dict)
                and (item_name := strip_key(name, str(item.get(_CONTROL_KEY)))) is not None
            ]
            if len(results) < 2:
                return results[0] if results else None
        else:
            results = [_resolve_item(item, name, controls) for item in value]
        is_present = any(item is not _MISSING for item in results)
        return [None if item is _MISSING else item for item in results] if is_present else _MISSING
    for key, child in value.items() if isinstance(value, dict) else ():
        child_name = strip_key(name, key)
        if (
            child_name is not None
            and (result := _resolve_name(child, child_name, controls)) is not _MISSING
        ):
            return result
    return _MISSING


def get_nested_value(raw_row: RawRow, name: str) -> object:
    """Return the value at the dotted `name` in `raw_row`, or None if there is none."""
    value = _resolve_name(raw_row.to_dict(), name, set())
    return None if value is _MISSING else value


class NestedCellResolver:
    """Resolves the dotted names of `columns` and `where` in the rows of the file `path`."""

    def __init__(self, path: Path, column_names: Sequence[str], where_names: Sequence[str]) -> None:
        self._path = path
        self.names = [name for name in (*column_names, *where_names) if "." in name]
        # A condition such as `result.0.from_name` makes the control at that index explicit.
        filtered_items = [
            parent
            for parent, _, key in (name.rpartition(".") for name in where_names)
            if key == _CONTROL_KEY and is_index(parent.rpartition(".")[2])
        ]
        self._controls_by_name: dict[str, set[str]] = {
            name: set()
            for name in column_names
            if all(strip_key(name, item) is None for item in filtered_items)
        }

    def append_cells(self, raw_row: RawRow) -> RawRow:
        """Return a copy of `raw_row` with an extra cell for each dotted name that resolves in it.

        Raises:
            StudyError: A column's name reads another Label Studio control than in an earlier row.
        """
        row, cells = raw_row.to_dict(), {}
        for name in self.names:
            controls: set[str] = set()
            if name not in row and (value := _resolve_name(row, name, controls)) is not _MISSING:
                cells[name] = value
            if len(controls) == 1 and name in self._controls_by_name:
                self._controls_by_name[name] |= controls
                self._check_controls(name, raw_row.location)
        return RawRow(raw_row.location, (*raw_row.names, *cells), [*raw_row.cells, *cells.values()])

    def _check_controls(self, name: str, location: str) -> None:
        first, *others = sorted(self._controls_by_name[name])
        if others:
            example = re.sub(r"\bresult(\.-?\d+)?\.", "result.CONTROL.", name, count=1)
            raise StudyError(
                f"{self._path}, {location}: `{name}` reads different controls in different rows: "
                f"`from_name` is `{first}` or `{others[0]}`. Select one by its `from_name`, as in "
                f"`{example if example != name else 'result.CONTROL.value'}`."
            )


def _transpose_lists(
    record: dict[str, object], label_name: str, input_names: list[str]
) -> list[dict[str, object]]:
    """Return one record per item if the label and an input are lists of equal length in `record`.

    `datasets` stores a list of records in that form.
    """
    labels = record.get(label_name)
    if not isinstance(labels, list) or not labels:
        return [record]
    columns = {
        key: items
        for key, items in record.items()
        if isinstance(items, list) and len(items) == len(labels)
    }
    if columns.keys().isdisjoint(input_names):
        return [record]
    return [
        record | {key: items[index] for key, items in columns.items()}
        for index in range(len(labels))
    ]


def _expand_value(
    value: object, label_name: str, input_names: list[str], allows_lists: bool
) -> Iterator[object]:
    """Yield a copy of `value` per item of the lists on the paths of both the label and an input."""
    component, _, remainder = label_name.partition(".")
    if isinstance(value, list) and is_index(component):
        remainders, index = strip_keys(input_names, component), int(component)
        if remainder and remainders and -len(value) <= index < len(value):
            for item in _expand_value(value[index], remainder, remainders, allows_lists):
                yield [item if other is value[index] else other for other in value]
            return
    elif isinstance(value, list) and not _selects_control(value, label_name):
        if unindexed := [name for name in input_names if not is_index(name.partition(".")[0])]:
            for item in value or [None]:
                yield from _expand_value(item, label_name, unindexed, allows_lists)
            return
    elif isinstance(value, dict):
        for key, child in value.items():
            label_remainder, remainders = strip_key(label_name, key), strip_keys(input_names, key)
            if label_remainder and remainders:
                for item in _expand_value(child, label_remainder, remainders, allows_lists):
                    yield value | {key: item}
                return
        if not allows_lists:
            yield from _transpose_lists(value, label_name, input_names)
            return
    yield value


def expand_nested_examples(
    raw_row: RawRow, label_name: str, input_names: list[str], *, allows_lists: bool
) -> Iterator[RawRow]:
    """Yield one row for each example in the nested lists of `raw_row`.

    A list holds examples if the dotted names of both the label and an input go through it without
    an index. Each yielded row has one item in place of such a list. Parallel lists of labels and
    inputs also hold examples, unless the task `allows_lists` as values.
    """
    for row in _expand_value(raw_row.to_dict(), label_name, input_names, allows_lists):
        assert isinstance(row, dict)
        yield raw_row.replace_cells(row)
