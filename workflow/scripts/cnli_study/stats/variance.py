"""Split the variance of a mean score into components, counting each source once.

Trials, training sets and test groups are crossed random effects. The variance between trials
already includes the trial-by-group and trial-by-set interactions, so those are subtracted from the
other components. Along axis 0, each array has the observed values, followed by one entry for each
bootstrap resample of the test groups.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from cnli_study.stats.scores import Floats


@dataclass(frozen=True)
class Variance:
    """An estimated variance component, in squared metric units, with its own uncertainty."""

    variance: float
    # variance**2 / dof, which is half of the variance of that estimate. These terms add up to the
    # denominator of the Welch-Satterthwaite formula.
    satterthwaite_denominator: float

    @classmethod
    def from_dof(cls, variance: float, dof: float) -> "Variance":
        """Return a component that was estimated with `dof` degrees of freedom, or at least 1."""
        return cls(variance, variance**2 / max(dof, 1))

    def compute_half_width(self, alpha: float) -> float:
        """Return the half-width of a two-sided t interval from this component alone."""
        if not self.satterthwaite_denominator:
            return 0.0
        dof = max(1.0, self.variance**2 / self.satterthwaite_denominator)
        return float(stdtrit(dof, 1 - alpha / 2)) * math.sqrt(self.variance)

    def scale_by(self, factor: float) -> "Variance":
        """Return a component with `factor` times the variance, and the same degrees of freedom."""
        return Variance(self.variance * factor, self.satterthwaite_denominator * factor**2)


def combine_variances(components: list[Variance]) -> Variance:
    """Return the variance of a sum of independent `components`."""
    return Variance(
        sum(component.variance for component in components),
        sum(component.satterthwaite_denominator for component in components),
    )


def _estimate_effect_variance(values: Floats, *axes: int) -> tuple[float, float]:
    """Return the variance of the mean due to one axis, or due to the interaction of several.

    The second value is the part of that variance which is an interaction with the test groups.
    """
    divisor = 1
    for axis in axes:
        divisor *= values.shape[axis] * max(1, values.shape[axis] - 1)
        values = values - values.mean(axis, keepdims=True)
    return float((values[0] ** 2).sum() / divisor), float(values[1:].var(0, ddof=1).sum() / divisor)


def estimate_trial_variance(trial_scores: Floats) -> tuple[Variance, float]:
    """Return the trial component of the mean of the [1 + resamples, trials] `trial_scores`.

    The second value is the trial-by-group interaction, which the bootstrap over test groups would
    count a second time.
    """
    variance, group_interaction = _estimate_effect_variance(trial_scores, 1)
    return Variance.from_dof(variance, trial_scores.shape[1] - 1), group_interaction


def estimate_train_set_variance(score_grids: Floats) -> tuple[Variance, float]:
    """Return the training-set component of the mean, and its interaction with the test groups.

    `score_grids` has shape [1 + resamples, sets, trials], with NaN for a missing run. If there are
    at least three sets and two trials, and no run is missing, the set-by-trial residual is
    subtracted.
    """
    _, set_count, trial_count = score_grids.shape
    if set_count == 1:
        return Variance(0.0, 0.0), 0.0
    variance, group_interaction = _estimate_effect_variance(np.nanmean(score_grids, axis=2), 1)
    uncorrected = Variance.from_dof(variance, set_count - 1)
    # A variance from two sets is too imprecise to subtract anything from.
    if set_count == 2 or trial_count == 1 or np.isnan(score_grids[0]).any():
        return uncorrected, group_interaction * (set_count > 2)
    residual_variance, residual_group_interaction = _estimate_effect_variance(score_grids, 1, 2)
    net_variance = max(0.0, variance - residual_variance)
    return (
        Variance(net_variance, uncorrected.satterthwaite_denominator * bool(net_variance)),
        group_interaction - residual_group_interaction,
    )


def estimate_group_variance(
    means: Floats, double_counted_variance: float, group_count: int
) -> Variance:
    """Return the test-group component: the bootstrap variance of the [1 + resamples] `means`.

    `double_counted_variance`, which the other components already contain, is subtracted. The
    result is never negative.
    """
    return Variance.from_dof(
        max(0.0, float(means[1:].var(ddof=1)) - double_counted_variance), group_count - 1
    )
