"""The preregistration of a study: its first hypothesis, with which later ones are compared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Annotated, NamedTuple, Self

from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.domain.contrasts import EndpointKey

# The stored value of a digest that could not be computed.
_UNKNOWN_DIGEST = "-"


class ContrastKey(EndpointKey):
    """The column values that identify a row of contrasts.tsv."""

    model: str
    arm: str
    baseline: str


@dataclass(frozen=True)
class PrimaryHypothesis(Serializable):
    """A study's primary contrast and endpoint, with the margin and estimator that test it."""

    model: Annotated[str, StoredAs("model")]
    arm: Annotated[str, StoredAs("arm")]
    baseline: Annotated[str, StoredAs("baseline")]
    selection: Annotated[str, StoredAs("selection")]
    suite: Annotated[str, StoredAs("suite")]
    slice: Annotated[str, StoredAs("slice")]
    metric: Annotated[str, StoredAs("metric")]
    margin: Annotated[float, StoredAs("margin")]
    estimator: Annotated[str, StoredAs("estimator")]
    # The suites that `suite` averages. It is empty if `suite` is a single suite.
    averaged_suites: Annotated[list[str], StoredAs("averaged")] = field(default_factory=list)
    # The positive labels or slice columns that define the metric, if any do.
    metric_settings: Annotated[list[str], StoredAs("metric_settings")] = field(default_factory=list)

    @property
    def suites(self) -> list[str]:
        """The names of the suites that the hypothesis is tested on."""
        return self.averaged_suites or [self.suite]

    @property
    def contrast_key(self) -> ContrastKey:
        """The column values that identify the hypothesis's row in contrasts.tsv."""
        return {
            "model": self.model,
            "arm": self.arm,
            "baseline": self.baseline,
            "selection": self.selection,
            "suite": self.suite,
            "slice": self.slice,
            "metric": self.metric,
        }


@dataclass(frozen=True)
class SuiteDigests:
    """The digests of one suite's table. Each is None if it is unknown."""

    # The digest of the ids, labels and groups, in row order. Earlier releases stored only this one.
    ids: str | None = None
    # The digest of the text, labels, groups and primary slice, in any row order.
    content: str | None = None

    def matches(self, other: Self, *, default: bool) -> bool:
        """Compare `content` if both have it, or else `ids`. Return `default` if neither applies."""
        if self.content and other.content:
            return self.content == other.content
        return self.ids == other.ids if self.ids and other.ids else default


class SampleSize(NamedTuple):
    """The sample size at which a hypothesis is tested."""

    trial_count: int
    # This is summed over the two primary arms, so that adding subsamples also changes the size.
    runs_per_trial: int


@dataclass(frozen=True)
class Preregistration(Serializable):
    """A study's primary hypothesis and sample sizes, recorded when it first produced verdicts."""

    hypothesis: Annotated[PrimaryHypothesis, StoredAs("question")]
    # There is one size, or one for each interim analysis.
    planned_sizes: Annotated[list[SampleSize], StoredAs("planned")]
    # Each arm's run keys at that time. They identify the arms under any name and in any study.
    run_keys: Annotated[dict[str, list[str]], StoredAs("keys")]
    # The `SuiteDigests` of the hypothesis's suites, separated by spaces.
    id_digests: Annotated[str | None, StoredAs("suite_digest")] = None
    content_digests: Annotated[str | None, StoredAs("content_digest")] = None
    # The unplanned sizes at which the hypothesis has since been tested, in order.
    extensions: Annotated[list[SampleSize], StoredAs("extensions")] = field(default_factory=list)
    # The keys of all runs that have produced verdicts, including those of other models and of arms
    # or trials that were added later. It is None if an earlier release last wrote this record.
    analysed_run_keys: Annotated[list[str] | None, StoredAs("analysed_keys")] = None
    # Whether the endpoint, margin, estimator and size come from a preregistration of other arms.
    is_inherited: Annotated[bool, StoredAs("inherited")] = False

    @property
    def suite_digests(self) -> list[SuiteDigests]:
        """The digests of each of the hypothesis's suites, in order."""
        columns = ((digests or "").split() for digests in (self.id_digests, self.content_digests))
        return [
            SuiteDigests(*(None if digest == _UNKNOWN_DIGEST else digest for digest in digests))
            for _, *digests in zip_longest(self.hypothesis.suites, *columns)
        ]

    def covers_any(self, run_keys: set[str]) -> bool:
        """Return whether one of `run_keys` has produced verdicts under this preregistration."""
        recorded_keys = [*self.run_keys.values(), self.analysed_run_keys or []]
        return not all(map(run_keys.isdisjoint, recorded_keys))

    def with_suite_digests(self, suite_digests: Sequence[SuiteDigests]) -> Self:
        """Return a copy in which each unknown digest has its value from `suite_digests`."""
        pairs = list(zip(self.suite_digests, suite_digests, strict=True))
        return replace(
            self,
            id_digests=" ".join(old.ids or new.ids or _UNKNOWN_DIGEST for old, new in pairs),
            content_digests=" ".join(
                old.content or new.content or _UNKNOWN_DIGEST for old, new in pairs
            ),
        )

    def with_analysed_runs(self, run_keys: Iterable[str]) -> Self:
        """Return a copy with `run_keys` added to `analysed_run_keys`."""
        return replace(self, analysed_run_keys=sorted({*(self.analysed_run_keys or []), *run_keys}))

    def merge(self, other: Self) -> Self:
        """Return a copy with the extensions, runs and digests that only `other` has recorded."""
        merged = self.with_extensions(other.extensions)
        if other.analysed_run_keys is not None:
            merged = merged.with_analysed_runs(other.analysed_run_keys)
        has_same_suites = (
            self.hypothesis == other.hypothesis
            and other.content_digests
            and all(
                old.matches(new, default=True)
                for old, new in zip(self.suite_digests, other.suite_digests, strict=True)
            )
        )
        return merged.with_suite_digests(other.suite_digests) if has_same_suites else merged

    def with_extensions(self, sizes: list[SampleSize]) -> Self:
        """Return a copy with the new, unplanned `sizes` appended to `extensions`."""
        unplanned_sizes = [
            size for size in [*self.extensions, *sizes] if size not in self.planned_sizes
        ]
        return replace(self, extensions=list(dict.fromkeys(unplanned_sizes)))
