"""Compute a digest of each example's text in a comparison table, so that copies can be found."""

import json
from array import array
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from cnli_study.base.files import compute_digest
from cnli_study.data.columns import get_aliases, normalize_column_name
from cnli_study.domain.tasks import Task
from cnli_study.text.words import normalize_text

_TEXT_COLUMNS = ("text", "input", "prompt", "question")
# These columns do not identify an example, but distinguish examples that share a question.
_DETAIL_COLUMNS = ("context", "passage", "instruction", "choices", "options")


class ExampleTextBuilder:
    """Accumulates the columns of a table that may hold the text of an example."""

    def __init__(self, task: Task, ignored_columns: Collection[str]) -> None:
        input_aliases = {alias for name in task.inputs for alias in get_aliases(name)}
        self._text_names = {*_TEXT_COLUMNS, *map(normalize_column_name, task.inputs)} | (
            input_aliases - {*_DETAIL_COLUMNS}
        )
        self._names = self._text_names.union(_DETAIL_COLUMNS).difference(
            map(normalize_column_name, ignored_columns)
        )
        self._codes_by_text = {"": 0}
        self._columns: dict[str, array[int]] = {}
        # Each text column of the current header, with its index in a row.
        self._active_columns: list[tuple[array[int], int]] = []

    def set_header(
        self, column_names: Sequence[str], used_indexes: Collection[int], row_count: int
    ) -> None:
        """Locate the text columns for the rows that follow the first `row_count` rows."""
        indexes = {
            name: index
            for index, name in enumerate(map(normalize_column_name, column_names))
            if name in self._names and index not in used_indexes
        }
        self._active_columns = [
            (self._columns.setdefault(name, array("i")), index) for name, index in indexes.items()
        ]
        self._pad_rows(row_count)

    def _pad_rows(self, row_count: int) -> None:
        for column in self._columns.values():
            column.extend(array("i", [0]) * (row_count - len(column)))

    def append_row(self, cells: Sequence[object]) -> None:
        """Append the texts of one row. A cell that is not a string is serialized as JSON."""
        for column, index in self._active_columns:
            if not isinstance(text := cells[index], str):
                text = (
                    ""
                    if text is None or text != text
                    else json.dumps(text, ensure_ascii=False, default=str)
                )
            column.append(self._codes_by_text.setdefault(text, len(self._codes_by_text)))

    def compute_digests(self, table: pd.DataFrame) -> pd.Categorical | None:
        """Return a digest of the normalized text for each row of `table`, or None if it has none.

        A column is not an example's text if it varies between runs, as a model's output does, or if
        it is equal for all examples. An example without text gets a unique digest.
        """
        if not self._columns.keys() & self._text_names:
            return None
        self._pad_rows(len(table))
        example_indexes = table.groupby(["suite", "id"], observed=True).ngroup().to_numpy()
        texts = [normalize_text(text) or None for text in self._codes_by_text]
        key_codes, text_keys = pd.factorize(pd.Series(texts, dtype=object))
        codes_by_name = {}
        for name, column in sorted(self._columns.items()):
            codes = pd.Series(key_codes[np.array(column)])
            by_example = codes.where(codes >= 0).groupby(example_indexes)
            if by_example.nunique().max() == 1 and by_example.first().nunique() > 1:
                codes_by_name[name] = by_example.first().fillna(-1).astype(int).tolist()
        if not codes_by_name.keys() & self._text_names:
            return None
        digests = [
            compute_digest([text_keys[code] if code >= 0 else "" for code in example_codes])
            if max(example_codes) >= 0
            else compute_digest(example_index)
            for example_index, example_codes in enumerate(zip(*codes_by_name.values(), strict=True))
        ]
        return pd.Categorical(digests)[example_indexes]
