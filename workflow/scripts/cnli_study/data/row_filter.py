"""Filter rows by the `where` setting: each condition is a list of values or a numeric range."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Dialect, Range
from cnli_study.data.cells import CellError, convert_cell_to_text, is_missing, normalize_label
from cnli_study.data.columns import normalize_column_name
from cnli_study.data.formats.raw_row import RawRow
from cnli_study.data.numbers import NumberParser

# About this many distinct values of each filtered column are collected for error messages.
_MAX_SAMPLE_VALUES = 8
# A value without a separator is compared as text, because it may be an id such as `007`.
_SEPARATED_NUMBER_PATTERN = re.compile(r"[-+\u2212]?[\d.,\s]*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)


def _is_in_range(text: str, name: str, bounds: Range, parser: NumberParser) -> bool:
    """Return whether `text` is a number within the inclusive `bounds`. A missing value is not."""
    try:
        number = parser.parse_text("nan" if is_missing(text) else text)
    except ValueError:
        raise CellError(
            f"the condition on `{name}` is a range, but {text[:40]!r} is not a number"
        ) from None
    is_below, is_above = (
        bounds.min is not None and number < bounds.min,
        bounds.max is not None and number > bounds.max,
    )
    return number == number and not (is_below or is_above)  # NaN is not equal to itself.


class NoMatchingRowsError(StudyError):
    """No row of a file matches the filter. This is fatal only if it applies to all of a corpus."""


class RowFilter:
    """The conditions of `where` and `split`, all of which a row must satisfy.

    A condition's name is resolved as a column of the file, then as a field such as `label`, and
    then as a key of `constants`. `setting_name` identifies the conditions in error messages.
    """

    def __init__(
        self,
        dialect: Dialect,
        split: str | None,
        constants: Mapping[str, str],
        setting_name: str = "`where` or `split`",
    ) -> None:
        if split and "split" in map(normalize_column_name, dialect.where):
            raise StudyError("`split` is short for `where: {split: NAME}`. Set only one of them.")
        self.conditions = dialect.where | ({"split": [split]} if split else {})
        self._constants, self._dialect, self._setting_name = constants, dialect, setting_name
        self._label_mapping = {normalize_label(key): label for key, label in dialect.labels.items()}
        self._role_mapping = {normalize_label(key): role for key, role in dialect.roles.items()}
        self._number_parser = NumberParser()
        self._predicates = {name: cache(self._build_predicate(name)) for name in self.conditions}
        self._indexes_by_header: dict[tuple[str, ...], dict[str, int]] = {}
        self._sample_values: dict[str, dict[str, None]] = defaultdict(dict)

    def _normalize_value(self, name: str, text: str) -> str:
        """Return the comparison key of `text`. For `label` and `role`, that is its mapped value."""
        # Otherwise a trailing period would silently exclude the row.
        key = normalize_label(normalize_label(text).rstrip("."))
        if name == "role":
            return self._role_mapping.get(key, key)
        label = (
            self._label_mapping.get(key) or self._dialect.task.parse_label(key)
            if name == "label"
            else None
        )
        return label or key

    def _build_predicate(self, name: str) -> Callable[[str], bool]:
        condition = self.conditions[name]
        if isinstance(condition, Range):
            return lambda text: _is_in_range(text, name, condition, self._number_parser)
        keys = {self._normalize_value(name, value) for value in condition}
        numbers = set()
        for value in condition:
            with suppress(ValueError):
                numbers.add(float(value))

        def matches_text(text: str) -> bool:
            if numbers and _SEPARATED_NUMBER_PATTERN.fullmatch(text):
                with suppress(ValueError):
                    if self._number_parser.parse_text(text) in numbers:
                        return True
            return self._normalize_value(name, text) in keys or ("" in keys and is_missing(text))

        return matches_text

    def resolve_columns(
        self, names: tuple[str, ...], field_indexes: Mapping[str, int]
    ) -> dict[str, int]:
        """Return the index in `names` of each condition's column, omitting those that are absent.

        `field_indexes` maps each field, such as `label`, to its index in `names`.
        """
        if names not in self._indexes_by_header:
            index_by_name = {normalize_column_name(name): index for index, name in enumerate(names)}
            indexes = {
                name: names.index(name)
                if name in names
                else index_by_name.get(normalize_column_name(name), field_indexes.get(name))
                for name in self.conditions
            }
            self._indexes_by_header[names] = {
                name: index for name, index in indexes.items() if index is not None
            }
        return self._indexes_by_header[names]

    def matches_row(self, raw_row: RawRow, field_indexes: Mapping[str, int]) -> bool:
        """Return whether the row satisfies every condition. A list does if any of its items does.

        Raises:
            CellError: A tested cell is not text, or is not a number although a range applies to it.
        """
        indexes, is_match = self.resolve_columns(raw_row.names, field_indexes), True
        for name, predicate in self._predicates.items():
            cell = raw_row.cells[indexes[name]] if name in indexes else self._constants.get(name)
            texts = [
                convert_cell_to_text(item, name)
                for item in (cell if isinstance(cell, list) and cell else [cell])
            ]
            is_present = name in indexes or name in self._constants
            if is_present and len(self._sample_values[name]) < _MAX_SAMPLE_VALUES:
                self._sample_values[name] |= dict.fromkeys(texts)
            is_match &= any(map(predicate, texts))
        return is_match

    def compute_mask(self, table: pd.DataFrame, source_name: str) -> pd.Series:
        """Return a boolean Series that marks the rows of `table` that satisfy every condition.

        Raises:
            StudyError: A tested column is absent or has an invalid cell, or no row matches. The
                message starts with `source_name`.
        """
        raw_rows = (RawRow("", tuple(table), row) for row in table.to_numpy())
        try:
            mask = pd.Series([self.matches_row(row, {}) for row in raw_rows], table.index, bool)
        except CellError as error:
            raise StudyError(f"{source_name}: {error}.") from error
        self.check_matches(source_name, int(mask.sum()))
        return mask

    def check_matches(
        self, source_name: object, match_count: int, delimiter: str | None = None
    ) -> None:
        """Check that the conditions were satisfiable. Call this after the last row.

        Raises:
            StudyError: No row had the column that a condition tests, or a number's separator is
                ambiguous in a file with this `delimiter`.
            NoMatchingRowsError: There are conditions, and `match_count` is 0.
        """
        self._number_parser.check_separators(source_name, delimiter)
        for name in self.conditions.keys() - self._sample_values.keys():
            column_list = ", ".join(
                f"`{column}`" for column in next(iter(self._indexes_by_header), ())
            )
            raise StudyError(
                f"{source_name} has no column `{name}` for {self._setting_name}. Its columns are "
                f"{column_list}."
            )
        if self.conditions and not match_count:
            sample_text = "; ".join(
                f"`{name}` contains {', '.join(value[:40] for value in values)}"
                for name, values in self._sample_values.items()
            )
            raise NoMatchingRowsError(
                f"{source_name}: {self._setting_name} matches no row. Among other values, "
                f"{sample_text}."
            )
