"""Convert an estimate to a verdict: `better`, `worse`, `equivalent` or `inconclusive`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.stats.estimates import MIN_TRIALS, Estimate
from cnli_study.stats.metrics import Metric

# With fewer groups, every run may be correct on all of them, and the bootstrap variance would be 0.
MIN_GROUPS = 20
DIRECTIONAL_VERDICTS = ("better", "worse")


class LabelBias(NamedTuple):
    """The label whose predicted frequency differs most between an arm and its baseline."""

    label: str
    # The arm's fraction of predictions with that label, minus the baseline's.
    shift: float


@dataclass(frozen=True)
class ContrastResult(Serializable):
    """A contrast's intervals and verdict. The stored keys are columns of contrasts.tsv."""

    difference: Annotated[float, StoredAs("difference")]
    low: Annotated[float, StoredAs("low")]
    high: Annotated[float, StoredAs("high")]
    # The interval after adjustment for multiple comparisons, which determines the verdict.
    low_adjusted: Annotated[float, StoredAs("low_adjusted")]
    high_adjusted: Annotated[float, StoredAs("high_adjusted")]
    # The smallest true difference that the adjusted interval detects with 80% power.
    detectable: Annotated[float, StoredAs("detectable")]
    verdict: Annotated[str, StoredAs("verdict")]
    reason: Annotated[str, StoredAs("reason")]
    prior_matched_difference: Annotated[float, StoredAs("levelled_difference")] = math.nan
    prior_matched_low: Annotated[float, StoredAs("levelled_low")] = math.nan
    prior_matched_high: Annotated[float, StoredAs("levelled_high")] = math.nan
    prior_matched_low_adjusted: Annotated[float, StoredAs("levelled_low_adjusted")] = math.nan
    prior_matched_high_adjusted: Annotated[float, StoredAs("levelled_high_adjusted")] = math.nan
    # `answers` for the raw predictions, or `levelled` for the prior-matched ones, which a gain on
    # a slice with one gold label must also have.
    judged_on: Annotated[str, StoredAs("judged_on")] = "answers"
    # For `better` or `worse` on a task with labels, whether the verdict is the same after prior
    # matching: `yes`, `no`, or `unknown` if there are no logits. It is otherwise empty.
    prior_matching_outcome: Annotated[str, StoredAs("survives_levelling")] = ""
    bias_label: Annotated[str, StoredAs("lean_label")] = ""
    bias_shift: Annotated[float, StoredAs("lean_shift")] = math.nan
    # The names of the validity checks that withhold the verdict, separated by spaces.
    blocked_by: Annotated[str, StoredAs("blocked_by")] = ""
    # The phrases that the checks add to the verdict's sentence, separated by semicolons.
    qualifiers: Annotated[str, StoredAs("qualifiers")] = ""


def decide_verdict(low: float, high: float, margin: float, metric: Metric) -> tuple[str, str]:
    """Return the verdict and its reason for the interval from `low` to `high`."""
    if -margin < low and high < margin:
        return "equivalent", "the interval lies inside the margin"
    if low > 0 or high < 0:
        verdict = "better" if (low > 0) == metric.higher_is_better else "worse"
        return verdict, f"the interval lies {'above' if low > 0 else 'below'} 0"
    return "inconclusive", "the interval contains 0 and extends beyond the margin"


def _confirm_gain(gain: ContrastResult, prior_matched: ContrastResult) -> ContrastResult:
    """Return `gain` with the prior-matched verdict. A loss that no prediction shows is not one."""
    verdict = prior_matched.verdict
    reason = prior_matched.reason.replace("the interval", "the prior-matched interval")
    if verdict == "worse":
        verdict, reason = "inconclusive", "the gain reverses after prior matching"
    return replace(
        gain,
        verdict=verdict,
        reason=reason,
        judged_on="levelled",
        detectable=prior_matched.detectable,
    )


@dataclass(frozen=True)
class Comparison:
    """The estimates of one contrast on one endpoint, before a significance level is chosen."""

    estimate: Estimate
    metric: Metric
    # The margin is in the metric's units.
    margin: float
    # The estimate from prior-matched predictions, if there are logits.
    prior_matched_estimate: Estimate | None = None
    # With one gold label, a bias toward it looks like an improvement, so a gain must also hold
    # for the prior-matched estimate.
    has_one_label: bool = False
    label_bias: LabelBias | None = None
    # Whether an arm has a non-finite score, which makes the estimates meaningless.
    is_undefined: bool = False

    @property
    def is_testable(self) -> bool:
        """Whether there is enough data for this to count as a test in a family of comparisons."""
        has_few_groups = 0 < self.estimate.group_count < MIN_GROUPS
        return self.estimate.trial_count >= MIN_TRIALS and not (has_few_groups or self.is_undefined)

    def _judge_estimate(
        self, estimate: Estimate, alpha: float, adjusted_alpha: float
    ) -> ContrastResult:
        """Return the intervals and verdict of one estimate, without the prior-matching fields."""
        bounds = self.metric.bounds or self.estimate.bounds
        unadjusted_interval = estimate.compute_interval(alpha, bounds)
        adjusted_interval = estimate.compute_interval(adjusted_alpha, bounds)
        verdict, reason = decide_verdict(*adjusted_interval, self.margin, self.metric)
        min_half_width = estimate.compute_min_half_width(adjusted_alpha) if bounds else 0.0
        detectable_difference = max(
            estimate.compute_detectable_difference(adjusted_alpha), min_half_width
        )
        return ContrastResult(
            estimate.difference,
            *unadjusted_interval,
            *adjusted_interval,
            detectable_difference,
            verdict,
            reason,
        )

    def compute_result(
        self,
        alpha: float,
        adjusted_alpha: float | None = None,
        prior_matched_alpha: float | None = None,
    ) -> ContrastResult:
        """Return the intervals, and the adjusted interval's verdict before any validity check.

        Args:
            alpha: The two-sided significance level of the unadjusted intervals.
            adjusted_alpha: The level of the adjusted interval. It defaults to `alpha`.
            prior_matched_alpha: The level of the adjusted prior-matched interval. It defaults to
                `adjusted_alpha`.
        """
        if self.is_undefined:
            nan = math.nan
            return ContrastResult(nan, nan, nan, nan, nan, nan, "inconclusive", "")
        adjusted_alpha = adjusted_alpha or alpha
        prior_matched_alpha = prior_matched_alpha or adjusted_alpha
        contrast_result = self._judge_estimate(
            self.estimate,
            alpha,
            prior_matched_alpha if self.metric.is_prior_matched else adjusted_alpha,
        )
        prior_matching_outcome = "unknown" if self.metric.supports_prior_matching else ""
        if self.prior_matched_estimate:
            prior_matched = self._judge_estimate(
                self.prior_matched_estimate, alpha, prior_matched_alpha
            )
            contrast_result = replace(
                contrast_result,
                prior_matched_difference=prior_matched.difference,
                prior_matched_low=prior_matched.low,
                prior_matched_high=prior_matched.high,
                prior_matched_low_adjusted=prior_matched.low_adjusted,
                prior_matched_high_adjusted=prior_matched.high_adjusted,
            )
            if self.has_one_label and contrast_result.verdict == "better":
                contrast_result = _confirm_gain(contrast_result, prior_matched)
            is_same_verdict = prior_matched.verdict == contrast_result.verdict
            prior_matching_outcome = "yes" if is_same_verdict else "no"
        if not self.label_bias:
            return contrast_result
        if contrast_result.verdict not in DIRECTIONAL_VERDICTS:
            prior_matching_outcome = ""
        label, shift = self.label_bias
        return replace(
            contrast_result,
            prior_matching_outcome=prior_matching_outcome,
            bias_label=label,
            bias_shift=shift,
        )


def _find_adjusted_alpha(
    test_count: int, alpha: float, count_discoveries: Callable[[float], int]
) -> float:
    """Return a level `alpha` * R / `test_count` at which there are at least R discoveries.

    R is at least 1. Any such level limits the false discovery rate to `alpha`, and if every
    interval that excludes 0 is a discovery, this is the Benjamini-Hochberg procedure.
    """
    required_count = test_count = max(1, test_count)
    while required_count > 1:
        discovery_count = count_discoveries(alpha * required_count / test_count)
        if discovery_count >= required_count:
            break
        required_count = max(1, discovery_count)
    return alpha * required_count / test_count


def compute_family_alphas(
    family: Sequence[Comparison],
    alpha: float,
    is_blocked: Callable[[int, ContrastResult], bool] = lambda index, result: False,
) -> tuple[float, float]:
    """Return the adjusted significance levels of the ordinary and the prior-matched intervals.

    Only a reported `better` or `worse` is a discovery. A precise but negligible difference, or one
    for which `is_blocked` holds, would otherwise make the level lenient for all other comparisons.

    The prior-matched intervals form a separate family, whose level never exceeds the first. Many
    true label biases make the first level lenient, and must not help a prior-matched discovery.
    """

    def find_alpha(comparisons: dict[int, Comparison], max_prior_matched_alpha: float) -> float:
        def count_discoveries(level: float) -> int:
            levels = alpha, level, min(level, max_prior_matched_alpha)
            results = (
                (index, comparison.compute_result(*levels))
                for index, comparison in comparisons.items()
            )
            return sum(
                result.verdict in DIRECTIONAL_VERDICTS and not is_blocked(index, result)
                for index, result in results
            )

        return _find_adjusted_alpha(len(comparisons), alpha, count_discoveries)

    tests = {index: test for index, test in enumerate(family) if test.is_testable}
    prior_matched_tests = {
        index: Comparison(test.prior_matched_estimate, test.metric, test.margin)
        for index, test in tests.items()
        if test.prior_matched_estimate
    }
    prior_matched_alpha = find_alpha(prior_matched_tests, alpha)
    adjusted_alpha = find_alpha(tests, prior_matched_alpha)
    return adjusted_alpha, min(adjusted_alpha, prior_matched_alpha)
