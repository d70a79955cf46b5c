"""The schema of a corpus: its files, and the options for reading them."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from cnli_study.base.files import Json
from cnli_study.config.fields import UNLABELLED, Name, Seed, Sha256, StrictModel, TaskField
from cnli_study.domain.tasks import NLI, Task

_OPTIONAL_COLUMNS = ("id", "group", "role")


def _normalize_label(spelling: str, info: ValidationInfo) -> str:
    """Return the task's canonical name for a value of a corpus's `labels` mapping."""
    task: Task = info.data.get("task", NLI)
    if task.target:
        raise ValueError(
            f"`labels` has no effect in a task with `target: {task.target}`; got {spelling!r}. "
            "To drop rows, use `where`"
        )
    label = UNLABELLED if spelling == UNLABELLED else task.parse_label(spelling)
    if label is None:
        raise ValueError(
            f"must be {', '.join(task.all_labels[:12])} or {UNLABELLED}; got {spelling!r}"
        )
    return label


def _normalize_columns(
    columns: dict[str, str | None], info: ValidationInfo
) -> dict[str, str | None]:
    """Validate a corpus's `columns` mapping, and rename the task's target to `label` in it.

    A null value ignores a column. It is allowed for any of the file's columns and for the optional
    standard columns, but not for the required ones.
    """
    task: Task = info.data.get("task", NLI)
    required_names, target_aliases = (
        (*task.inputs, "label"),
        {task.target: "label", f"edit_{task.target}": "edit_label"},
    )
    columns = {target_aliases.get(name, name): source for name, source in columns.items()}
    valid_names = (
        *required_names,
        *_OPTIONAL_COLUMNS,
        *(f"edit_{name}" for name in required_names),
    )
    for name, source in columns.items():
        if source is None and name in required_names:
            raise ValueError(f"`{name}` is required, so it must name a column; got null")
        if source is not None and name not in valid_names:
            raise ValueError(
                f"each key must be one of {', '.join(valid_names)}, or have the value null; got "
                f"`{name}: {source}`"
            )
    return columns


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"must be a regular expression; got {pattern!r} ({error})") from error
    return pattern


class Range(StrictModel):
    """A numeric range that includes both bounds. A missing bound is unlimited."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        if not bounds:
            raise ValueError("a range must set `min`, `max` or both; got neither")
        if bounds != sorted(bounds):
            raise ValueError(f"`min` must not exceed `max`; got min {self.min}, max {self.max}")
        return self


def _parse_condition(value: object) -> object:
    """Return a `Range` for a mapping, and otherwise the accepted values as a list of strings."""
    if isinstance(value, dict):
        return Range.model_validate(value)
    items = value if isinstance(value, list) else [value]
    if not items or any(isinstance(item, dict | list) for item in items):
        raise ValueError(
            "must be a value, a non-empty list of values, or {min: LOW, max: HIGH}; got "
            + ("a nested list" if items else "[]")
        )
    return ["" if item is None else str(item) for item in items]


Condition = Annotated[list[str] | Range, BeforeValidator(_parse_condition)]


class Archive(StrictModel):
    """A downloadable archive that contains a corpus file."""

    url: str
    sha256: Sha256
    bytes: PositiveInt | None = None


class CorpusFile(StrictModel):
    """One file of a corpus: a local file, a download, or a split of a Hub dataset."""

    path: str | None = None
    url: str | None = None
    archive: Archive | None = None
    member: str | None = None
    # If `url` or `archive` is also set, the Hub dataset is the fallback source.
    hub: str | None = None
    hub_config: str | None = None
    split: str | None = None
    mirror: str | None = None
    sha256: Sha256 | None = None
    git_blob: str | None = None
    bytes: PositiveInt | None = None
    # The expected number of labelled rows, which is checked after reading.
    rows: PositiveInt | None = None
    # Columns that have the same value in every row of the file.
    constants: dict[str, str] = {}
    # For releases whose files are aligned by row: row i is in group i // rows_per_group.
    rows_per_group: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        """Require a local or a remote source, and reject keys that do not apply to it."""
        if bool(self.path) == bool(self.url or self.archive or self.hub):
            raise ValueError(
                "a file must set either `path` or a remote source (`url`, `archive`, `hub`); got "
                f"{'both' if self.path else 'neither'}"
            )
        if self.url and not (self.sha256 or self.git_blob):
            raise ValueError("`url` requires the file's `sha256`, which is missing")
        if not self.path and bool(self.archive) != bool(self.member):
            raise ValueError(
                "`archive` and `member` must be set together; got only "
                f"`{'archive' if self.archive else 'member'}`"
            )
        if self.path and self.member and not self.path.lower().endswith(".zip"):
            raise ValueError(f"`member` has no effect unless `path` is a .zip; got {self.path}")
        if self.hub_config and not self.hub:
            raise ValueError(f"`hub_config` has no effect without `hub`; got {self.hub_config!r}")
        return self


class SyntheticSpec(StrictModel):
    """The parameters of a generated NLI corpus."""

    kind: Literal["plain", "augmented", "stress", "diagnostic"]
    rows: Annotated[int, Field(ge=5, le=100_000)]
    seed: Seed = 0
    # The probability that the shortcut word agrees with the label, in non-counterfactual data.
    shortcut: Annotated[float, Field(ge=0, le=1)] = 1.0


class Dialect(StrictModel):
    """The options that control how a corpus's files are parsed and mapped to standard columns."""

    optional_columns: ClassVar[tuple[str, ...]] = ("group", "role")

    # The study's task. Loading copies it into every corpus, so a corpus does not serialize it.
    task: TaskField = Field(default=NLI, exclude=True)
    format: Literal["delimited", "jsonl", "json", "parquet", "xlsx"] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quoting: Literal["csv", "backslash", "none"] | None = None
    sheet: str | None = None
    columns: Annotated[dict[str, str | None], AfterValidator(_normalize_columns)] = {}
    # Maps a column of the file to the condition that a row must satisfy to be kept.
    where: dict[str, Condition] = {}
    labels: dict[str, Annotated[str, AfterValidator(_normalize_label)]] = {}
    # Maps the values of the `role` column to roles.
    roles: dict[str, Literal["seed", "edit"]] = {}
    # Additional columns to keep for slicing, as a mapping from the table's column name to the
    # file's. For `flags`, the only distinction is between an empty and a non-empty value.
    extra: dict[str, str] = {}
    flags: dict[str, str] = {}
    # Whether to also keep the unstripped sentences and their binary parses.
    verbatim: bool = False

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The standard columns that every file must provide: the task's inputs and `label`."""
        return (*self.task.inputs, "label")

    @property
    def uses_integer_labels(self) -> bool:
        """Whether integer labels are read as is, and not decoded to the dataset's class names."""
        return self.task.has_numbered_labels or any(key.isdigit() for key in self.labels)

    @property
    def declared_columns(self) -> dict[str, str]:
        """The non-null entries of `extra`, `flags` and `columns`: table column to file column."""
        entries = [*self.extra.items(), *self.flags.items(), *self.columns.items()]
        return {name: source for name, source in entries if source is not None}

    @property
    def ignored_columns(self) -> list[str]:
        """The columns that `columns` sets to null, which are not read."""
        return [name for name, source in self.columns.items() if source is None]


class Corpus(Dialect):
    """A dataset, which is either read from `files` or generated from `synthetic`."""

    name: Name | None = None
    files: list[CorpusFile] = []
    synthetic: SyntheticSpec | None = None
    seeds: "Corpus | None" = None
    # The rule that links an edit to its original example, overriding linking by group or by text.
    link: Literal["aligned", "first_in_group"] | None = None
    distinct: bool = False
    # Rows whose text matches this regular expression are dropped.
    skip: Annotated[str, AfterValidator(_check_regex)] | None = None
    # Whether to sort rows by text, so that differently ordered copies give the same subsamples.
    sort: bool = False
    groups: Literal["shared", "per_file"] | None = None
    # The reader version, which loading sets for a user's corpus. It only enters the digests of the
    # corpus's tables, so that the files are read again after a fix to the reader.
    edition: dict[str, bool | int] = {}
    credit: str | None = None
    licence: str | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        """Require either files or synthetic data, and reject keys that do not apply to it."""
        if bool(self.files) == bool(self.synthetic):
            raise ValueError(
                "a corpus must set either files (`path`, `url`, `hub`, `files`) or `synthetic`; "
                f"got {'both' if self.files else 'neither'}"
            )
        for key in Dialect.model_fields.keys() - {"task", "where", "verbatim"}:
            if self.synthetic and getattr(self, key):
                raise ValueError(
                    f"`{key}` has no effect on `synthetic` data; got {getattr(self, key)!r}"
                )
        if self.synthetic and not (
            self.task.inputs == NLI.inputs and all(map(self.task.parse_label, NLI.labels))
        ):
            raise ValueError(
                "`synthetic` data requires an NLI `task`; got the inputs "
                f"{list(self.task.inputs)} and the labels {list(self.task.labels[:12])}"
            )
        return self

    def dump_settings(self, excluded_keys: set[str]) -> Json:
        """Return the non-default settings, with `task` unless it is NLI, minus `excluded_keys`."""
        task_setting = {} if self.task == NLI else {"task": self.task.to_json()}
        return self.model_dump(exclude=excluded_keys, exclude_defaults=True) | task_setting

    @property
    def title(self) -> str:
        """The display name: `name`, "synthetic", or the first file's base name or Hub id."""
        if self.name or self.synthetic:
            return self.name or "synthetic"
        file = self.files[0]
        return (file.path or file.url or file.member or "").rpartition("/")[2] or str(file.hub)
