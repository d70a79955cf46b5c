"""The input of a validity check: what is known about one comparison of two arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cnli_study.config.schema import Experiment
from cnli_study.domain.arm_summary import ArmSummary
from cnli_study.domain.audit import StudyAudit
from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.stats.verdicts import Comparison, ContrastResult


class MissingEvidenceError(Exception):
    """A check read a part of the evidence that does not exist, so its outcome is `not checked`."""


@dataclass(frozen=True)
class Design:
    """What a study knows before training, for one model and one endpoint."""

    study: Experiment
    audit: StudyAudit
    # The names of each arm's training sets.
    train_sets: Mapping[str, Sequence[str]]
    # The endpoint's suite, or the members of its average.
    suites: Sequence[str]
    selection: str
    # None if the learner has no pretrained model.
    model_source: ModelSource | None


@dataclass(frozen=True)
class ArmRuns:
    """The facts about one arm's runs that their scores do not show."""

    # The status of each run: `ok`, `collapsed` or `diverged`. An expected collapse is `ok`.
    statuses: Sequence[str]
    # The number of runs with a non-finite score on the endpoint.
    undefined_count: int = 0
    # Phrases that name how any of the predictions were computed incorrectly.
    scoring_faults: Sequence[str] = ()
    # The values that the runs have for each property of the learner, such as its code.
    learner: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # The same for each property of the environment, such as the precision.
    environment: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # The name of a model that several of the arm's evaluation logs give.
    shared_model: str | None = None


class MissingSamples(NamedTuple):
    """The samples of an endpoint that errored or have no score."""

    counts_by_arm: Mapping[str, int]
    # The fraction of examples that are excluded, because some run has no score for them.
    excluded_share: float
    # The least and the greatest change in the difference that any scores for them could make.
    min_shift: float
    max_shift: float


@dataclass(frozen=True)
class Runs:
    """The finished runs of both arms on one endpoint."""

    comparison: Comparison
    arms: Mapping[str, ArmRuns]
    # The outcomes on the endpoint's suite, or on each member of its average.
    outcomes: Sequence[Outcomes]
    # The outcomes of the same checkpoints on every suite.
    all_outcomes: Sequence[Outcomes]
    repeated_runs: frozenset[RunId]
    missing_samples: MissingSamples | None = None
    # Whether the runs were scored, or their checkpoints selected, on the legacy stress text.
    has_legacy_text: bool = False
    # If set, a clause with the evidence that the predicted labels are permuted.
    label_permutation: str | None = None

    def get_summaries(self, arm: str) -> list[ArmSummary]:
        """Return the summary of `arm` on each of the endpoint's suites."""
        return [outcomes.arm_summaries[arm] for outcomes in self.outcomes]

    def list_runs(self, arm: str) -> list[RunId]:
        """Return the runs of `arm`, including any repeats."""
        return list(dict.fromkeys(run for run in self.outcomes[0].runs if run.arm == arm))


class Protocol(NamedTuple):
    """How a comparison relates to its study's preregistration."""

    is_exploratory: bool
    # The preregistered and the current trial count, if the study was extended.
    extension: tuple[int, int] | None
    finished_run_count: int
    planned_run_count: int


@dataclass(frozen=True)
class Evidence:
    """The evidence on one comparison. Reading a missing part raises `MissingEvidenceError`."""

    arm: str
    baseline: str
    # `compare` has no design and no protocol. Before training, there is only a design.
    known_design: Design | None = None
    known_protocol: Protocol | None = None
    known_runs: Runs | None = None
    # The intervals, and the verdict that stands unless a check blocks it.
    known_result: ContrastResult | None = None

    @property
    def arms(self) -> tuple[str, str]:
        """The names of the arm and the baseline."""
        return self.arm, self.baseline

    @property
    def design(self) -> Design:
        """The study's settings and the audit of its data."""
        return _require(self.known_design, "the training data is unknown")

    @property
    def protocol(self) -> Protocol:
        """The comparison's relation to the preregistration."""
        return _require(self.known_protocol, "there is no record of the planned analysis")

    @property
    def runs(self) -> Runs:
        """The runs' outcomes and properties."""
        return _require(self.known_runs, "no run has finished")

    @property
    def result(self) -> ContrastResult:
        """The intervals and the provisional verdict."""
        return _require(self.known_result, "no run has finished")


def _require[T](part: T | None, cause: str) -> T:
    if part is None:
        raise MissingEvidenceError(cause)
    return part
