"""Read a table of predictions or scores that external code produced."""

import math
import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.limits import check_row_count
from cnli_study.comparing.example_texts import ExampleTextBuilder
from cnli_study.config.corpus import Dialect
from cnli_study.data.cells import CellError, convert_cell_to_text, is_missing, normalize_label
from cnli_study.data.columns import find_columns, normalize_column_name
from cnli_study.data.formats import ReadState, read_raw_rows
from cnli_study.data.formats.raw_row import RawRow
from cnli_study.data.numbers import NumberParser
from cnli_study.domain.tasks import MAX_LABELS, Task

# The categorical columns that identify a row's run and example. A missing value is "". Only the
# first two are required.
KEY_COLUMNS = ("arm", "run", "id", "train_set", "group", "model", "suite", "slice", "epoch")
# `Results.predictions` provides this column instead of logits.
PRIOR_MATCHED_COLUMN = "levelled_prediction"
# A logit column is named with this prefix and the label, as the file spells it.
LOGIT_PREFIX = "logit_"
_LOGIT_COLUMN_PATTERN = re.compile(r"logits?[\W_]+(.+)", re.IGNORECASE)
# The id of every row in a table that has one score for each run. No example can have it.
RUN_SCORE_ID = ""
_NON_EMPTY_FIELDS = ("arm", "run", "id", "label")


class _ComparisonDialect(Dialect):
    """The required and optional fields of a comparison table."""

    optional_columns = (*KEY_COLUMNS[2:], "label", "prediction", "score", PRIOR_MATCHED_COLUMN)
    columns: dict[str, str | None] = {}

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The fields that every table must have."""
        return KEY_COLUMNS[:2]


class _CategoricalBuilder:
    """Stores a column as integer codes, because millions of rows repeat a few thousand values."""

    def __init__(self, field: str) -> None:
        self._field, self._codes = field, array("i")
        self._codes_by_text: dict[str, int] = {}

    def append_cell(self, cell: object) -> None:
        """Append one value. Raise CellError if it is invalid for this field."""
        code = self._codes_by_text.get(cell) if isinstance(cell, str) else None
        self._codes.append(self._encode_cell(cell) if code is None else code)

    def _encode_cell(self, cell: object) -> int:
        """Validate `cell` and return its code, assigning a new code to a new value."""
        try:
            text = convert_cell_to_text(cell, self._field)
        except CellError:
            if self._field != "prediction":
                raise
            text = ""
        if self._field in ("group", "slice") and is_missing(text):
            text = ""
        if not text and self._field in _NON_EMPTY_FIELDS:
            raise CellError(f"the {self._field} is empty. Provide a value")
        code = self._codes_by_text.setdefault(text, len(self._codes_by_text))
        if self._field == "label" and code >= MAX_LABELS:
            raise CellError(
                f"the number of distinct labels exceeds the limit of {MAX_LABELS:,}. For free "
                "text, give each row a `score` instead"
            )
        return code

    def to_categorical(self, row_count: int) -> pd.Categorical:
        """Return the column, padded to `row_count` rows."""
        self.pad_rows(row_count)
        return pd.Categorical.from_codes(np.array(self._codes), list(self._codes_by_text))

    def pad_rows(self, row_count: int) -> None:
        """Pad with empty values to `row_count` rows, because JSON rows can have different keys."""
        if missing_count := row_count - len(self._codes):
            self._codes.extend(array("i", [self._encode_cell(None)]) * missing_count)


def _parse_score(cell: object, number_parser: NumberParser) -> float:
    """Return `cell` as a finite number, reading true and false as 1 and 0, or raise CellError."""
    text = convert_cell_to_text(cell, "score")
    try:
        score = number_parser.parse_text(text)
    except ValueError:
        score = {"true": 1.0, "false": 0.0}.get(text.casefold(), math.nan)
    if not math.isfinite(score):
        raise CellError(
            f"the score {text[:40]!r} is not a finite number. Write a number such as 0.5, and "
            "assign an explicit score to failed predictions"
        )
    return score


class _LogitsBuilder:
    """Accumulates the logit columns of a table. An empty cell becomes NaN."""

    def __init__(self, dialect: Dialect, number_parser: NumberParser) -> None:
        self._number_parser = number_parser
        self._ignored_columns = set(map(normalize_column_name, dialect.ignored_columns))
        self._columns_by_label: dict[str, array[float]] = {}
        # Each logit column of the current header, with its index in a row.
        self._active_columns: list[tuple[array[float], int]] = []

    def set_header(self, column_names: Sequence[str], row_count: int) -> None:
        """Locate the logit columns for the rows that follow the first `row_count` rows."""
        matches = {
            index: _LOGIT_COLUMN_PATTERN.fullmatch(name.strip())
            for index, name in enumerate(column_names)
            if normalize_column_name(name) not in self._ignored_columns
        }
        labels = {index: normalize_label(match[1]) for index, match in matches.items() if match}
        if len({*labels.values()}) < len(labels):
            raise CellError("two columns hold the logits of one label. Rename or drop one")
        self._active_columns = [
            (self._columns_by_label.setdefault(label, array("d")), index)
            for index, label in labels.items()
        ]
        self._pad_rows(row_count)

    def _pad_rows(self, row_count: int) -> None:
        for column in self._columns_by_label.values():
            column.extend(array("d", [math.nan]) * (row_count - len(column)))

    def append_row(self, raw_row: RawRow) -> None:
        """Append the logits of one row. Raise CellError if one is not a number."""
        for column, index in self._active_columns:
            if not isinstance(cell := raw_row.cells[index], float):
                text = convert_cell_to_text(cell, "logit")
                try:
                    cell = math.nan if is_missing(text) else self._number_parser.parse_text(text)
                except ValueError:
                    column_name = raw_row.names[index]
                    raise CellError(
                        f"the logit {text[:40]!r} is not a number. Write a number such as -0.5, or "
                        f"ignore the column with --columns {column_name}="
                    ) from None
            column.append(cell)

    def to_frame(self, row_count: int) -> pd.DataFrame:
        """Return one `logit_LABEL` column for each label, padded to `row_count` rows."""
        self._pad_rows(row_count)
        return pd.DataFrame(
            {
                LOGIT_PREFIX + label: np.array(column)
                for label, column in self._columns_by_label.items()
            }
        )


def _decode_class_indexes(table: pd.DataFrame, class_names: Sequence[str]) -> pd.DataFrame:
    """Replace class indexes by `class_names` in the label columns and in the logit columns' names.

    Integers that are all class names themselves, such as star ratings, are not indexes.
    """

    def build_mapping(values: Collection[str]) -> dict[str, str]:
        has_indexes = any(value.isdecimal() and value not in class_names for value in values)
        return {str(index): name for index, name in enumerate(class_names) if has_indexes}

    for field in table.columns.intersection(["label", "prediction", PRIOR_MATCHED_COLUMN]):
        names = build_mapping(values := table[field].cat.categories)
        decoded_values = pd.Categorical([names.get(value, value) for value in values])
        table[field] = decoded_values[table[field].cat.codes.to_numpy()]
    logit_labels = [
        name.removeprefix(LOGIT_PREFIX) for name in table if name.startswith(LOGIT_PREFIX)
    ]
    return table.rename(
        columns={
            LOGIT_PREFIX + index: LOGIT_PREFIX + normalize_label(name)
            for index, name in build_mapping(logit_labels).items()
            if normalize_label(name) not in logit_labels or name.isdecimal()
        }
    )


def _build_run_score_table(
    path: Path, table: pd.DataFrame, scores: Sequence[float] | None
) -> pd.DataFrame:
    """Return a table without ids as one example per run, with `RUN_SCORE_ID`.

    A slice becomes a suite, since the score of a whole suite does not follow from its slices'.
    """
    if scores is None or table.duplicated().any():
        raise StudyError(
            f"{path}: no id column. Name it, as in --columns id=NAME. Only a table with one score "
            "for each run and suite needs none."
        )
    suites = [
        "/".join(filter(None, names)) for names in zip(table["suite"], table["slice"], strict=True)
    ]
    table = table.assign(id=RUN_SCORE_ID, suite=suites, slice="", group="")
    return table.astype("category").assign(score=np.array(scores))


def read_comparison_table(
    path: Path, column_mapping: dict[str, str | None], label_mapping: Mapping[str, str], task: Task
) -> pd.DataFrame:
    """Read a file of per-example scores or predictions.

    `column_mapping` maps fields to the file's column names, as in --columns. Class indexes are
    replaced by the file's `ClassLabel` names, unless `label_mapping` maps integers.

    Returns:
        A frame with `KEY_COLUMNS` and either `score`, or `label`, `prediction` and whichever of
        the logit columns and `PRIOR_MATCHED_COLUMN` the file has. It also has `content_digest` if
        the file has the examples' text, in columns named like the inputs of `task`.

    Raises:
        StudyError: A column is missing, a cell is invalid, or there are too many rows.
    """
    dialect = _ComparisonDialect(columns=column_mapping)
    fields = (*dialect.required_columns, *dialect.optional_columns)
    for field in dialect.declared_columns.keys() - fields:
        raise StudyError(f"--columns: unknown field `{field}`. Choose from {', '.join(fields)}.")
    builders, scores = {field: _CategoricalBuilder(field) for field in KEY_COLUMNS}, array("d")
    indices_by_header: dict[tuple[str, ...], dict[str, int]] = {}
    row_count, header, has_scores = 0, None, False
    state, number_parser = ReadState(dialect), NumberParser()
    logits_builder = _LogitsBuilder(dialect, number_parser)
    text_builder = ExampleTextBuilder(task, dialect.ignored_columns)
    for raw_row in read_raw_rows(path, state):
        if raw_row.is_empty or raw_row.repeats_header:
            continue
        try:
            if raw_row.names != header:
                if (header := raw_row.names) not in indices_by_header:
                    location = f"{path}, {raw_row.location}"
                    indices_by_header[header] = find_columns(header, dialect, location).indexes
                field_indices = indices_by_header[header]
                if not row_count:
                    # Next to a label column, `score` may well be the model's confidence, so it is
                    # used only if it was requested.
                    has_scores = "score" in dialect.declared_columns or "label" not in field_indices
                    label_fields = [
                        "label",
                        "prediction",
                        *{PRIOR_MATCHED_COLUMN} & field_indices.keys(),
                    ]
                    builders |= {
                        field: _CategoricalBuilder(field)
                        for field in label_fields
                        if not has_scores
                    }
                logits_builder.set_header(() if has_scores else header, row_count)
                text_builder.set_header(header, field_indices.values(), row_count)
                if has_scores and "score" not in field_indices:
                    raise CellError(
                        "no label column, and no score column. Name one, as in --columns "
                        "label=NAME or --score NAME"
                    )
                active_builders = [
                    (builders[field], index)
                    for field, index in field_indices.items()
                    if field in builders
                ]
                for builder, _ in active_builders:
                    builder.pad_rows(row_count)
            for builder, index in active_builders:
                builder.append_cell(raw_row.cells[index])
            logits_builder.append_row(raw_row)
            text_builder.append_row(raw_row.cells)
            if has_scores:
                scores.append(_parse_score(raw_row.cells[field_indices["score"]], number_parser))
            elif "label" not in field_indices:
                raise CellError("the label is empty. Provide a value")
        except CellError as error:
            raise StudyError(f"{path}, {raw_row.location}: {error}.") from error
        check_row_count(path, row_count := row_count + 1)
    number_parser.check_separators(path, state.delimiter)
    present_fields = {field for indices in indices_by_header.values() for field in indices}
    for field in dialect.declared_columns.keys() - present_fields:
        raise StudyError(f"{path} has no column `{dialect.columns[field]}`.")
    if row_count and not has_scores and "prediction" not in present_fields:
        raise StudyError(
            f"{path}: no prediction column. Name it, as in --columns prediction=NAME, or name a "
            "column of scores with --score."
        )
    if row_count and "id" not in present_fields:
        del builders["id"]
    table = pd.DataFrame(
        {field: builder.to_categorical(row_count) for field, builder in builders.items()}
    )
    if "id" not in table:
        return _build_run_score_table(path, table, scores if has_scores else None)
    if (content_digests := text_builder.compute_digests(table)) is not None:
        table["content_digest"] = content_digests
    if has_scores:
        return table.assign(score=np.array(scores))
    table = table.join(logits_builder.to_frame(row_count))
    class_name_lists = {
        class_names
        for names, indices in indices_by_header.items()
        for field in indices.keys() & {"label", "prediction"}
        for class_names in state.class_names.get(names[indices[field]], ())
    }
    if len(class_name_lists) != 1 or any(key.isdigit() for key in label_mapping):
        return table
    return _decode_class_indexes(table, class_name_lists.pop())
