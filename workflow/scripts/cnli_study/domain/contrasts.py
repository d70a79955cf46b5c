"""The key of an endpoint and the row of a contrast, which the analysis passes to the report."""

from typing import Literal, NotRequired, TypedDict

type EndpointColumn = Literal["selection", "suite", "slice", "metric"]


class EndpointKey(TypedDict):
    """The column values that identify an endpoint in a result table."""

    selection: str
    suite: str
    slice: str
    metric: str


class ContrastRecord(TypedDict):
    """A row of contrasts.tsv, or an entry of `contrasts` in the result of `compare`.

    `ContrastResult` documents the keys from `difference` on. An undefined number is NaN in
    contrasts.tsv, and None in the result of `compare`.
    """

    # The result of `compare` has neither `model` nor `selection`.
    model: NotRequired[str]
    selection: NotRequired[str]
    arm: str
    baseline: str
    suite: str
    slice: str
    metric: str
    estimator: Literal["median", "mean"]
    # contrasts.tsv has `margin` only if the study has an exploratory hypothesis.
    margin: NotRequired[float]
    difference: float | None
    low: float | None
    high: float | None
    low_adjusted: float | None
    high_adjusted: float | None
    detectable: float | None
    verdict: str
    reason: str
    levelled_difference: float | None
    levelled_low: float | None
    levelled_high: float | None
    levelled_low_adjusted: float | None
    levelled_high_adjusted: float | None
    judged_on: str
    survives_levelling: str
    lean_label: str
    lean_shift: float | None
    blocked_by: str
    qualifiers: str


class CheckRecord(TypedDict):
    """A row of checks.tsv, or an entry of `checks` in the result of `compare`."""

    model: NotRequired[str]
    selection: NotRequired[str]
    arm: str
    baseline: str
    suite: str
    slice: str
    metric: str
    check: str
    outcome: str
    detail: str


class ComparisonRecord(ContrastRecord):
    """A contrast in the result of `compare`, with the keys that contrasts.tsv lacks."""

    higher_is_better: bool
    # Whether the metric is a proportion.
    is_share: bool
    median: float
    baseline_median: float
    mean: float
    baseline_mean: float
    trials: int
    runs: int
    baseline_runs: int
    paired: bool
    # The numbers of predictions that are not a label, and of samples that have no score.
    non_answers: int
    baseline_non_answers: int
    errors: int
    baseline_errors: int
    examples: int
    groups: int


class ComparisonResult(ComparisonRecord):
    """The result of `compare`. Its own keys are those of the primary contrast."""

    notices: list[str]
    contrasts: list[ComparisonRecord]
    checks: list[CheckRecord]
