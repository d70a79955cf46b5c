"""Track the columns that no setting uses, and detect those that it would be wrong to ignore.

Such a column holds edits, assigns rows to training and test splits, or marks rows as rejected.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rapidfuzz.distance import Levenshtein

from cnli_study.config.corpus import Dialect
from cnli_study.data.columns import ORIGINAL_AFFIXES, normalize_column_name
from cnli_study.data.formats.annotations import STATUS_NAMES, UNSUBMITTED_STATUSES
from cnli_study.data.formats.raw_row import RawRow
from cnli_study.text.words import normalize_words

# This many of a column's first non-empty cells are compared with their rows' inputs.
_SAMPLE_SIZE = 200
# A near duplicate has at most this normalized word-level edit distance from an input.
_MAX_NEAR_DUPLICATE_DISTANCE = 0.5
# A column is taken to hold edits if more than this fraction of its sample are near duplicates.
_EDIT_COLUMN_THRESHOLD = 0.3
# A column with more distinct values is neither a split nor a review status.
_MAX_DISTINCT_VALUES = 24
_TRAINING_PREFIXES = ("train",)
_HOLDOUT_PREFIXES = ("test", "dev", "val", "eval", "holdout", "heldout")
_REJECTED_VALUES = {
    *UNSUBMITTED_STATUSES, "decline", "declined", "disapproved", "denied", "invalid", "drop",
    "exclude", "excluded",
}  # fmt: skip
_ACCEPTED_VALUES = {
    "accept", "accepted", "approve", "approved", "keep", "valid", "include", "included",
    "submitted", "validated", "completed",
}  # fmt: skip
# Label Studio stores unsubmitted annotations and a model's suggestions in these lists of objects.
_NON_GOLD_COLUMNS = ("drafts", "predictions")
_TRUE_VALUES, _FALSE_VALUES = {"true", "yes", "y", "1"}, {"false", "no", "n", "0"}


def _is_near_duplicate(text: str, input_texts: Sequence[str]) -> bool:
    """Return whether `text` appears to be an edited version of one of `input_texts`.

    A text that repeats an input's words does not count, whether it repeats all of them, as a parse
    does, or a span of them, as a rationale does.
    """
    cell_words = normalize_words(text).split()
    words_by_input = [normalize_words(input_text).split() for input_text in input_texts]
    if len(cell_words) < 2 or any(
        "".join(cell_words) in "".join(input_words) for input_words in words_by_input
    ):
        return False
    return any(
        Levenshtein.normalized_distance(
            cell_words, input_words, score_cutoff=_MAX_NEAR_DUPLICATE_DISTANCE
        )
        <= _MAX_NEAR_DUPLICATE_DISTANCE
        for input_words in words_by_input
    )


@dataclass
class _ColumnProfile:
    """Statistics about the values of one unused column."""

    name: str
    # This maps each normalized value to its first raw form. It stops growing once it has more than
    # `_MAX_DISTINCT_VALUES` entries.
    distinct_values: dict[str, str] = field(default_factory=dict)
    sample_count: int = 0
    near_duplicate_count: int = 0
    has_objects: bool = False

    @property
    def is_final(self) -> bool:
        """Whether additional cells can no longer change the column's classification."""
        return self.has_objects or (
            len(self.distinct_values) > _MAX_DISTINCT_VALUES and self.sample_count >= _SAMPLE_SIZE
        )

    def add_cell(self, cell: object, input_texts: Sequence[str]) -> None:
        """Update the statistics with `cell`, which is in the same row as `input_texts`."""
        for item in cell if isinstance(cell, list) else [cell]:
            if isinstance(item, dict):
                self.has_objects |= bool(item)
            elif item is not None and (text := str(item).strip()):
                if len(self.distinct_values) <= _MAX_DISTINCT_VALUES:
                    self.distinct_values.setdefault(
                        text[:40].casefold().removesuffix(".0"), text[:40]
                    )
                if self.sample_count < _SAMPLE_SIZE:
                    self.sample_count += 1
                    self.near_duplicate_count += _is_near_duplicate(text, input_texts)

    def _find_values(self, patterns: set[str] | tuple[str, ...]) -> list[str]:
        """Return the single-word values that match `patterns`, if the column is categorical.

        A set holds exact values. A tuple holds prefixes, so that `train` also matches `training`
        and `train_1`.
        """
        is_match = (
            patterns.__contains__
            if isinstance(patterns, set)
            else lambda key: key.startswith(patterns)
        )
        categories = (
            self.distinct_values.items()
            if len(self.distinct_values) <= _MAX_DISTINCT_VALUES
            else ()
        )
        return [raw_value for key, raw_value in categories if " " not in key and is_match(key)]

    def _covers_half_of_values(self, values: list[str]) -> bool:
        return 2 * len(values) >= len(self.distinct_values)

    def _format_where_hint(self, value: str) -> str:
        return f"Select rows with `where: {{{self.name}: {value}}}`"

    def _describe_missing_filter(self) -> str | None:
        """Return a problem description if the column holds splits or marks rejected rows."""
        training = self._find_values(_TRAINING_PREFIXES)
        holdout = self._find_values(_HOLDOUT_PREFIXES)
        if training and holdout and self._covers_half_of_values(training + holdout):
            split_hint = (
                f", or `split: {training[0]}`"
                if normalize_column_name(self.name) == "split"
                else ""
            )
            return (
                f"mixes training and test rows. {self._format_where_hint(training[0])}{split_hint}"
            )
        accepted = self._find_values(_ACCEPTED_VALUES)
        rejected = self._find_values(_REJECTED_VALUES)
        # In a boolean column such as `is_valid`, the name determines what true means.
        status = (
            normalize_column_name(self.name.rpartition(".")[2])
            .removeprefix("is")
            .removeprefix("was")
        )
        if status in _ACCEPTED_VALUES | _REJECTED_VALUES and not (accepted or rejected):
            truthy, falsy = self._find_values(_TRUE_VALUES), self._find_values(_FALSE_VALUES)
            accepted, rejected = (truthy, falsy) if status in _ACCEPTED_VALUES else (falsy, truthy)
        # In a column that is named as a status, one unsubmitted value is sufficient evidence.
        # Argilla 1 marks an annotation as `Edited` until it is `Validated`.
        draft_values = {"edited"} if "validated" in self.distinct_values else set()
        is_unsubmitted = status.endswith(STATUS_NAMES) and self._find_values(
            {*UNSUBMITTED_STATUSES, *draft_values}
        )
        if is_unsubmitted or (rejected and self._covers_half_of_values(accepted + rejected)):
            value = next(iter(accepted), "VALUE")
            return f"marks some rows as not accepted. {self._format_where_hint(value)}"
        return None

    def describe_problem(self, dialect: Dialect) -> str | None:
        """Return the end of a sentence on why the column must not be ignored, or None if it can."""
        last_input = dialect.task.inputs[-1]
        if self.has_objects and self.name not in _NON_GOLD_COLUMNS:
            return (
                "contains lists of objects. If they are edits, read them with dotted names, as in "
                f"`columns: {{edit_{last_input}: {self.name}.KEY, edit_label: {self.name}.KEY}}`"
            )
        if self.near_duplicate_count > _EDIT_COLUMN_THRESHOLD * self.sample_count:
            return (
                "contains near duplicates of the input text. If they are edits, set "
                f"`columns: {{edit_{last_input}: {self.name}, edit_label: LABEL_COLUMN}}`"
            )
        return self._describe_missing_filter()


class UnusedColumnTracker:
    """A collector of statistics about the columns of one file that `dialect` does not use."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._referenced_names = [*dialect.declared_columns.values(), *dialect.where]
        # These are the normalized names that `columns` maps to null.
        self._ignored_names = set(map(normalize_column_name, dialect.ignored_columns))
        self._profiles: dict[str, _ColumnProfile] = {}
        # For each tuple of column names, this holds the columns still being profiled, by index.
        self._pending_by_header: dict[tuple[str, ...], dict[int, str]] = {}
        self._ignored_columns: dict[str, None] = {}

    def _flatten_cell(self, name: str, cell: object) -> Iterator[tuple[str, object]]:
        """Yield the dotted name and value of each unused leaf, and record the ignored names."""
        if normalize_column_name(name) in self._ignored_names:
            self._ignored_columns[name] = None
        elif isinstance(cell, dict) and cell:
            for key, child in cell.items():
                yield from self._flatten_cell(f"{name}.{key}", child)
        elif not any(
            f"{reference}.".startswith(f"{name}.") for reference in self._referenced_names
        ):
            yield name, cell

    def add_row(
        self, raw_row: RawRow, used_indexes: Sequence[int], input_texts: Sequence[str]
    ) -> None:
        """Profile the cells of `raw_row` whose indexes are not in `used_indexes`."""
        if (pending_columns := self._pending_by_header.get(raw_row.names)) is None:
            unused_columns = {
                index: name
                for index, name in enumerate(raw_row.names)
                if name and index not in used_indexes
            }
            pending_columns = self._pending_by_header[raw_row.names] = unused_columns
        for index, column in list(pending_columns.items()):
            cell, profile = raw_row.cells[index], self._profiles.get(column)
            for name, value in (
                [(column, cell)]
                if profile and not isinstance(cell, dict)
                else self._flatten_cell(column, cell)
            ):
                if name not in self._profiles:
                    self._profiles[name] = _ColumnProfile(name)
                self._profiles[name].add_cell(value, input_texts)
            if column in self._ignored_columns or (profile and profile.is_final):
                del pending_columns[index]

    @property
    def names(self) -> list[str]:
        """The names of all unused columns, including those that `columns` maps to null."""
        return [*self._profiles, *self._ignored_columns]

    def build_error_message(self) -> str | None:
        """Return a message about the columns that must not be ignored, or None if there are none.

        The message covers every such column, so that one change of the settings can resolve all.
        """
        problems = {
            name: problem
            for name, profile in self._profiles.items()
            if (problem := profile.describe_problem(self._dialect))
            and not self._is_provenance(profile)
            and not self._is_response_status(name)
        }
        if not problems:
            return None
        message = " ".join(f"The column `{name}` {problem}." for name, problem in problems.items())
        null_mapping = ", ".join(f"{name}: null" for name in problems)
        return f"{message} To ignore such columns, set `columns: {{{null_mapping}}}`."

    def _is_response_status(self, name: str) -> bool:
        """Return whether `name` is an Argilla status, and the label's own status was applied."""
        label_name = self._dialect.declared_columns.get("label", "")
        return name.endswith(".responses.status") and ".responses" in label_name

    def _is_provenance(self, profile: _ColumnProfile) -> bool:
        """Return whether the column only records each sentence's source, as in SICK.

        Without a corresponding label column, such a source sentence is not an example.
        """
        source_profiles = [
            candidate
            for candidate in self._profiles.values()
            if {*ORIGINAL_AFFIXES} & {*re.split(r"[\W_]+", candidate.name.casefold())}
        ]
        has_label = any("label" in source.name.casefold() for source in source_profiles)
        return profile in source_profiles and bool(profile.near_duplicate_count) and not has_label
