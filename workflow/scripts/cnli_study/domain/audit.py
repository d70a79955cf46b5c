"""The results of auditing a study's data or a single file."""

from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

from cnli_study.base.files import read_json


class TableStatistics(TypedDict):
    """The sizes of one table, and the counts of its data quality problems."""

    rows: int
    # The number of words in the inputs and in any free target. Earlier releases did not count it.
    words: NotRequired[int]
    # The number of rows that were dropped from the table's corpus.
    dropped: int
    dropped_by_cause: dict[str, int]
    # The number of rows by label.
    labels: dict[str, int]
    groups: int
    # The numbers of original examples and of edits.
    seeds: int
    edits: int
    links: dict[str, int]
    unread_columns: list[str]
    duplicates: int
    conflicting_pairs: int
    edits_equal_to_seed: int
    # None if no edit is linked to an original example.
    label_change_share: float | None
    # The `median`, `q90` and `max` of the edit sizes. It is empty if no edit is linked.
    edit_size: dict[str, float]
    empty_text: int
    # The number of rows in a script without spaces.
    unspaced: int
    # The number of n-gram types by n-gram order.
    ngrams: dict[str, int]


class TableAudit(TableStatistics):
    """The statistics of one table, with a message for each problem."""

    findings: list[str]


class OverlapCounts(TypedDict):
    """The numbers of distinct rows (`pairs`) and of distinct texts that two tables share."""

    pairs: int
    sentences: int


class FileOverlap(OverlapCounts):
    """The overlap of an audited file with an `--against` file."""

    same_data: bool


class FileAudit(TableAudit):
    """The audit of one file, as `audit --json` prints it."""

    against: dict[str, FileOverlap]


# The overlap of a training set with the suite or validation set that `with` names. The class syntax
# cannot declare that key, because it is a Python keyword.
TrainSetOverlap = TypedDict(
    "TrainSetOverlap", {"train_set": str, "with": str, "pairs": int, "sentences": int}
)


class LeakageMeasurement(TypedDict):
    """How much of one suite occurs in one training or validation set."""

    # The number of distinct rows that both have.
    exact: int
    # The fraction of the suite's rows with an exact or near copy, and the one expected by chance.
    share: float
    chance: float


type DataRole = Literal["training", "validation"]
# The inner keys are suite names.
type LeakageByRole = dict[DataRole, dict[str, LeakageMeasurement]]


class TrainSetDetails(TypedDict):
    """The identity of a training set, and the properties of its validation set."""

    # A digest of the inputs and labels as written, in sorted order.
    digest: str
    validation_label_count: int
    # The fraction of the validation set's distinct rows that are in the training set.
    validation_overlap: float


class StudyAudit(TypedDict, total=False):
    """The content of audit.json, which is empty if the audit has not run.

    An audit of an earlier release has only `train_sets`, `suites`, `overlaps`, `same_data` and
    `warnings`.
    """

    train_sets: dict[str, TableAudit]
    suites: dict[str, TableAudit]
    overlaps: list[TrainSetOverlap]
    # The pairs of names of identical training sets.
    same_data: list[list[str]]
    # By suite, the row indexes of each set of copies of one example that spans several groups.
    copies: dict[str, list[list[int]]]
    # By suite, the number of groups after those that share a set of `copies` are merged.
    unit_counts: dict[str, int]
    # These two are keyed by training set.
    leakage: dict[str, LeakageByRole]
    train_set_details: dict[str, TrainSetDetails]
    # By arm, the mean fraction of one subsample's rows that are also in another.
    pool_overlaps: dict[str, float]
    # By suite, the number of labels in its rows that select checkpoints.
    selection_label_counts: dict[str, int]
    # The suites whose `consistency` is computed over rows that share their first input.
    default_group_suites: list[str]
    # Only `plan` sets this: the estimated size of each training set that needs a download.
    estimated_rows: dict[str, int]
    # The messages that were printed before training.
    warnings: list[str]


def get_unit_counts(audit: StudyAudit) -> dict[str, int]:
    """Return each suite's number of independent units, or of groups in an audit that lacks it."""
    group_counts = {name: suite["groups"] for name, suite in audit["suites"].items()}
    return group_counts | audit.get("unit_counts", {})


def get_train_set_aliases(audit: StudyAudit) -> dict[str, str]:
    """Return the first training set with the same rows, for each set that repeats another."""
    return {second: first for first, second in reversed(audit.get("same_data", []))}


def read_study_audit(directory: Path) -> StudyAudit:
    """Return the content of audit.json in the `directory` of a study or a bundle."""
    return cast(StudyAudit, read_json(directory / "audit.json"))
