"""Convert one file's raw rows to examples with stripped text, task labels and roles."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.formatting import join_words
from cnli_study.base.limits import check_row_count
from cnli_study.config.corpus import Dialect
from cnli_study.config.fields import UNLABELLED
from cnli_study.data.cells import CellError, convert_cell_to_text, is_missing, normalize_label
from cnli_study.data.chat_roles import ChatRoleChecker
from cnli_study.data.columns import ColumnError, ColumnMapping, find_columns, normalize_column_name
from cnli_study.data.formats import ReadState, read_raw_rows
from cnli_study.data.formats.raw_row import RawRow
from cnli_study.data.role_values import parse_role
from cnli_study.data.row_filter import RowFilter
from cnli_study.data.unused_columns import UnusedColumnTracker
from cnli_study.domain.tasks import JSON_FIELDS_COLUMN, Task

# This is the key under which rows that fail `where` or `split` are counted as dropped.
_FILTERED_OUT = "left_out_by_where"
# This temporary column holds a file's `id` column if `columns` does not map it. It is used only to
# resolve `group` values that refer to another row.
UNMAPPED_ID_COLUMN = "own id"
_UNLABELLED_MARKERS = ("-", "-1")


@dataclass
class FileExamples:
    """The examples of one file, and a record of the content that was not read."""

    # The columns are the task's inputs, `label`, and any optional fields that the file has.
    table: pd.DataFrame
    # The keys are the causes for which rows were dropped.
    dropped_counts: Counter[str]
    notes: list[str]
    format: str
    unused_columns: UnusedColumnTracker
    # Each example's index among the file's data rows, counting the dropped rows too.
    source_row_indexes: Sequence[int] = ()
    groups_missing_first_row: Collection[str] = ()


def _parse_label(raw_label: str, label_mapping: dict[str, str], task: Task) -> str:
    """Return the task's label for `raw_label`, or `UNLABELLED`. A free-form target is unchanged."""
    if task.target:
        return raw_label or UNLABELLED
    key = normalize_label(raw_label)
    is_unlabelled = key in _UNLABELLED_MARKERS or is_missing(key)
    if (
        label := label_mapping.get(key)
        or task.parse_label(key)
        or (UNLABELLED if is_unlabelled else "")
    ):
        return label
    if key.isdigit() and not task.has_numbered_labels:
        example = ", ".join(f"{index}: {name}" for index, name in enumerate(task.labels[:4]))
        raise CellError(
            f"the label is the number {key}, and corpora number their labels differently. Set "
            f"the mapping that applies to this file, such as `labels: {{{example}}}`"
        )
    raise CellError(
        f"the label {raw_label[:60]!r} is not {task.format_labels()}. Correct it, set `task`, "
        "or map it "
        f"with `labels: {{FILE_LABEL: TASK_LABEL}}`; mapping it to `{UNLABELLED}` drops such rows"
    )


def _extract_edits(
    raw_row: RawRow,
    column_indexes: dict[str, int],
    required_fields: Sequence[str],
    per_edit_extras: Json,
) -> list[dict[str, str]]:
    """Return the edits in a row's `edit_*` columns, each as a mapping from field to text.

    A list has one item per edit, and a single value applies to all edits. `per_edit_extras` maps
    additional fields to such lists. A field whose value is "NA" is omitted.
    """
    cells = {
        field: raw_row.cells[column_indexes[f"edit_{field}"]]
        for field in required_fields
        if f"edit_{field}" in column_indexes
    }
    values_by_field = {
        field: cell if isinstance(cell, list) else [cell] for field, cell in cells.items()
    }
    values_by_field |= per_edit_extras
    if len(lengths := {len(values) for values in values_by_field.values()} - {0, 1}) > 1:
        raise CellError(
            f"the row's lists of edits have {join_words(sorted(lengths))} items; expected "
            "equal lengths"
        )
    edits = (
        {
            field: convert_cell_to_text(values[index] if values[1:] else values, f"edit_{field}")
            for field, values in values_by_field.items()
        }
        for index in range(max(lengths, default=1))
    )
    return [{field: text for field, text in edit.items() if text != "NA"} for edit in edits]


def _split_paired_row(
    row: dict[str, str],
    edits: list[dict[str, str]],
    inputs: tuple[str, ...],
    dropped_counts: Counter[str],
) -> list[dict[str, str]]:
    """Return the original example in `row` and then its edits, all in one group.

    An input that an edit leaves empty is copied from the original. An edit without any text is
    omitted, and is counted in `dropped_counts` if it has a label.
    """
    row["group"] = row.get("group") or repr([row[name] for name in (*inputs, "label")])
    examples = [{**row, "role": "seed"}]
    for edit_number, edit in enumerate(edits, 1):
        if any(edit.get(name) for name in inputs):
            overrides = edit | {name: edit.get(name) or row[name] for name in inputs}
            overrides |= {"id": f"{row['id']}-edit{edit_number}"} if "id" in row else {}
            examples.append({**row, **overrides, "label": edit.get("label", ""), "role": "edit"})
        else:
            dropped_counts += Counter(edit_without_text=int(bool(edit.get("label"))))
    return examples


def _extract_verbatim_fields(
    raw_row: RawRow, column_indexes: dict[str, int], task: Task
) -> dict[str, str]:
    """Return each input's unstripped text as `raw_INPUT` and its binary parse as `INPUT_parse`."""
    cells, fields = dict(zip(raw_row.names, raw_row.cells, strict=False)), {}
    for input_name in task.inputs:
        column = raw_row.names[column_indexes[input_name]]
        fields[f"raw_{input_name}"] = str(cells[column]) if isinstance(cells[column], str) else ""
        fields[f"{input_name}_parse"] = str(cells.get(f"{column}_binary_parse") or "")
    return fields


def _serialize_free_form_values(
    raw_row: RawRow, column_indexes: dict[str, int], required_fields: Sequence[str]
) -> dict[str, str]:
    """Return a row's fields as text, for a task with a free-form target.

    A number, list or mapping in a required field is serialized as JSON, so that an external learner
    receives it with its original type. The `AS_JSON` field lists the serialized fields.
    """
    cells = {field: raw_row.cells[index] for field, index in column_indexes.items()}
    json_fields = [
        field
        for field in required_fields
        # The comparison excludes NaN, which is a missing value.
        if isinstance(cell := cells[field], int | float | list | dict) and cell == cell
    ]
    cells |= {
        field: json.dumps(cells[field], ensure_ascii=False, default=str) for field in json_fields
    }
    return {field: convert_cell_to_text(cell, field) for field, cell in cells.items()} | {
        JSON_FIELDS_COLUMN: json.dumps(json_fields)
    }


class _Layout(NamedTuple):
    """The column indexes for all rows that have the same column names."""

    columns: ColumnMapping
    # These are the fields to copy into an example, which excludes the `edit_*` fields.
    value_indexes: dict[str, int]
    # These are all columns that a field or a `where` condition uses.
    used_indexes: list[int]


class _ExampleBuilder:
    """An accumulator that validates one file's raw rows and converts them to `FileExamples`."""

    def __init__(self, path: Path, state: ReadState, constants: Mapping[str, str]) -> None:
        dialect = state.dialect
        self.path, self.dialect, self.state = path, dialect, state
        self.row_filter = RowFilter(dialect, state.split, constants)
        self.unused_columns = UnusedColumnTracker(dialect)
        self.values_by_field: dict[str, list[str]] = defaultdict(list)
        self.dropped_counts: Counter[str] = Counter()
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._row_count = 0
        self._source_row_indexes: list[int] = []
        self._is_first_row_dropped: dict[str, bool] = {}
        self._raw_labels: set[str] = set()
        self._seen_originals: set[tuple[str, ...]] = set()
        # In a paired file, each row holds an original example and its edits.
        self._is_paired = any(
            f"edit_{name}" in dialect.declared_columns for name in dialect.required_columns
        )
        label_mapping = {normalize_label(key): label for key, label in dialect.labels.items()}
        self._parse_label = cache(lambda text: _parse_label(text, label_mapping, dialect.task))
        self._parse_role = cache(lambda text, column: parse_role(text, column, dialect.roles))
        self._chat_roles = ChatRoleChecker(dialect)
        if self._is_paired and "edit_label" not in dialect.declared_columns:
            raise StudyError(
                f"{path}: `columns` maps an edit but not its label. Add `edit_label`; if edits "
                "keep the original's label, map it to the same column as `label`."
            )

    def _build_layout(self, raw_row: RawRow) -> _Layout:
        """Build, cache and return the layout for the column names of `raw_row`."""
        columns = find_columns(raw_row.names, self.dialect, f"{self.path}, {raw_row.location}")
        column_indexes = columns.indexes
        edit_fields = [f"edit_{name}" for name in self.dialect.required_columns]
        value_indexes = {
            field: index for field, index in column_indexes.items() if field not in edit_fields
        }
        id_indexes = [
            index for index, name in enumerate(raw_row.names) if normalize_column_name(name) == "id"
        ]
        if (
            id_indexes
            and "group" in value_indexes
            and "id" not in self.dialect.columns
            and not self._is_paired
        ):
            value_indexes[UNMAPPED_ID_COLUMN] = id_indexes[0]
        used_indexes = [
            *column_indexes.values(),
            *self.row_filter.resolve_columns(raw_row.names, column_indexes).values(),
        ]
        return self._layouts.setdefault(
            raw_row.names, _Layout(columns, value_indexes, used_indexes)
        )

    def add_row(self, raw_row: RawRow) -> None:
        """Add the examples in `raw_row`, unless it is empty, a repeated header or filtered out.

        Raises:
            CellError: A cell is invalid.
            StudyError: The row's columns cannot be mapped, or the file is over the row limit.
        """
        if raw_row.is_empty:
            return
        if raw_row.repeats_header:
            self.dropped_counts["repeated_header"] += 1
            return
        layout = self._layouts.get(raw_row.names) or self._build_layout(raw_row)
        column_indexes, inputs = layout.columns.indexes, self.dialect.task.inputs
        self._row_count += 1
        if self.row_filter.conditions and not self.row_filter.matches_row(raw_row, column_indexes):
            self.dropped_counts[_FILTERED_OUT] += 1
            if "group" in column_indexes:
                group = convert_cell_to_text(raw_row.cells[column_indexes["group"]], "group")
                self._is_first_row_dropped.setdefault(group, True)
            return
        value_indexes, per_edit_extras = layout.value_indexes, {}
        if self._is_paired:
            extra_cells = (
                (field, raw_row.cells[value_indexes[field]])
                for field in value_indexes.keys() & self.dialect.extra
            )
            per_edit_extras = {
                field: cell for field, cell in extra_cells if isinstance(cell, list) and cell[1:]
            }
            value_indexes = {
                field: index
                for field, index in value_indexes.items()
                if field not in per_edit_extras
            }
        if self.dialect.task.target:
            row = _serialize_free_form_values(raw_row, value_indexes, self.dialect.required_columns)
        else:
            row = {
                field: convert_cell_to_text(raw_row.cells[index], field)
                for field, index in value_indexes.items()
            }
        # An unlabelled row is dropped, so its status or split cannot change the data.
        if self._is_paired or self._parse_label(row["label"]) != UNLABELLED:
            input_texts = [row[name] for name in inputs]
            self.unused_columns.add_row(raw_row, layout.used_indexes, input_texts)
            self._chat_roles.check_row(raw_row)
        if is_missing(row.get("group", "-")):
            row["group"] = ""
        if self.dialect.verbatim:
            row |= _extract_verbatim_fields(raw_row, column_indexes, self.dialect.task)
        examples = [row]
        if self._is_paired:
            edits = _extract_edits(
                raw_row, column_indexes, self.dialect.required_columns, per_edit_extras
            )
            examples = _split_paired_row(row, edits, inputs, self.dropped_counts)
        elif "role" in row and self._parse_label(row["label"]) != UNLABELLED:
            row["role"] = self._parse_role(row["role"], raw_row.names[column_indexes["role"]])
        for example in examples:
            if self._is_paired and example["role"] == "seed":
                original_key = tuple(example[name] for name in (*inputs, "label", "group"))
                if original_key in self._seen_originals:
                    continue
                self._seen_originals.add(original_key)
            self._add_example(example)

    def _add_example(self, example: dict[str, str]) -> None:
        """Parse the example's label and append the example, or count it as unlabelled."""
        raw_label = example["label"]
        example["label"] = self._parse_label(raw_label)
        if "group" in example:
            self._is_first_row_dropped.setdefault(example["group"], example["label"] == UNLABELLED)
        if example["label"] == UNLABELLED:
            self.dropped_counts[UNLABELLED] += 1
            return
        self._raw_labels.add(raw_label)
        self._source_row_indexes.append(self._row_count - 1)
        example_count = len(self.values_by_field["label"])
        check_row_count(self.path, example_count + 1)
        for field, value in example.items():
            column = self.values_by_field[field]
            if len(column) < example_count:
                column.extend([""] * (example_count - len(column)))
            column.append(value)

    def build_examples(self) -> FileExamples:
        """Run the checks that need every row, and return the accumulated examples.

        Raises:
            StudyError: No labelled example remains, a label is ambiguous, a declared column is
                absent, an input is always empty, or only some rows have a role.
        """
        if self._layouts:
            self.row_filter.check_matches(
                self.path,
                self._row_count - self.dropped_counts[_FILTERED_OUT],
                self.state.delimiter,
            )
        if not self.values_by_field["label"]:
            raise StudyError(f"{self.path} has no labelled examples. Check its label column.")
        task = self.dialect.task
        letter = task.find_ambiguous_initial(
            {normalize_label(raw_label) for raw_label in self._raw_labels}
        )
        if letter and letter not in map(normalize_label, self.dialect.labels):
            raise StudyError(
                f"{self.path}: the label `{letter.upper()}` is ambiguous and may not mean "
                f"{task.parse_label(letter)}. Map it with `labels: {{{letter.upper()}: ...}}`."
            )
        present_fields = {
            field for layout in self._layouts.values() for field in layout.columns.indexes
        }
        declared = self.dialect.declared_columns
        for field in declared.keys() - present_fields:
            column_list = ", ".join(f"`{name}`" for name in next(iter(self._layouts)))
            raise ColumnError(
                f"{self.path} has no column `{declared[field]}`. Its columns are {column_list}."
            )
        if self.dialect.roles and "role" not in present_fields:
            raise ColumnError(
                f"{self.path} has no role column for `roles`. Set `columns: {{role: YOUR_COLUMN}}`."
            )
        columns = {
            field: pd.Series(values, dtype=str) for field, values in self.values_by_field.items()
        }
        table = pd.DataFrame(columns).fillna("")
        for input_name in task.inputs:
            if len(table) > 1 and (table[input_name] == "").all():
                raise StudyError(f"{self.path}: every {input_name} is empty. Check that column.")
        if "role" in table and (table["role"] == "").any():
            raise StudyError(f"{self.path}: only some rows have a `role`. Set it in every row.")
        for flag in self.dialect.flags:
            table[flag] = table[flag].where(table[flag] == "", flag)
        column_notes = dict.fromkeys(
            note for layout in self._layouts.values() for note in layout.columns.notes
        )
        groups_missing_first_row = [
            group for group, is_dropped in self._is_first_row_dropped.items() if is_dropped
        ]
        notes = [*self.state.notes, *column_notes]
        return FileExamples(
            table,
            self.dropped_counts,
            notes,
            self.state.format,
            self.unused_columns,
            self._source_row_indexes,
            groups_missing_first_row,
        )


def read_examples(
    path: Path,
    dialect: Dialect,
    split: str | None = None,
    member: str | None = None,
    constants: Mapping[str, str] | None = None,
) -> FileExamples:
    """Return the labelled examples of one file that satisfy `dialect.where`.

    Args:
        split: The split of a saved dataset, or else the required value of the `split` column.
        member: The file to read if `path` is a zip archive.
        constants: Columns that have one value throughout the file, which `where` may test.

    Raises:
        StudyError: The file is unreadable, invalid or ambiguous, or has no labelled example.
    """
    raw_rows = read_raw_rows(path, state := ReadState(dialect, split, member))
    # Read one row before creating the builder: a format that stores its splits separately resets
    # `state.split` at that point, and the builder must then not filter on a `split` column.
    first_rows = list(islice(raw_rows, 1))
    builder = _ExampleBuilder(path, state, constants or {})
    for raw_row in chain(first_rows, raw_rows):
        try:
            builder.add_row(raw_row)
        except CellError as error:
            raise StudyError(f"{path}, {raw_row.location}: {error}.") from error
    return builder.build_examples()
