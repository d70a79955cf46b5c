"""Estimate the difference between two arms, and its uncertainty.

The total variance is the sum of three components: trials, training sets and test groups. Each has
its own degrees of freedom, so a component with only three observations widens the interval
accordingly. docs/statistics.md describes the method. All values are in the metric's own units: an
accuracy is a fraction, not a percentage.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from cnli_study.stats.scores import Floats
from cnli_study.stats.variance import (
    Variance,
    combine_variances,
    estimate_group_variance,
    estimate_train_set_variance,
    estimate_trial_variance,
)

MIN_TRIALS = 3
_ZERO_VARIANCE = Variance(0.0, 0.0)


@dataclass(frozen=True)
class ArmScores:
    """The scores of one arm's runs on one slice, as observed and in each bootstrap resample."""

    # The training set name and the trial name of each run.
    train_sets: list[str]
    trials: list[str]
    # The shapes are [runs] and [resamples, runs]. All arms share the resamples of test groups.
    observed: Floats
    resampled: Floats
    # The number of runs that were omitted as repeats of these.
    repeat_count: int = 0

    def drop_repeats(self, is_repeat: Sequence[bool]) -> "ArmScores":
        """Return the scores without the runs that `is_repeat` marks.

        If one run of each training set remains, as with a deterministic learner, the training sets
        take the place of the trials.
        """
        if not any(is_repeat):
            return self
        indices = np.flatnonzero(np.logical_not(is_repeat))
        train_sets = [self.train_sets[index] for index in indices]
        has_one_run_per_set = len({*train_sets}) == len(train_sets)
        trials = train_sets if has_one_run_per_set else [self.trials[index] for index in indices]
        return ArmScores(
            train_sets, trials, self.observed[indices], self.resampled[:, indices], sum(is_repeat)
        )

    def can_borrow_variance(self, other: "ArmScores") -> bool:
        """Return whether repeats left this arm too few runs, and `other` shows how such runs vary.

        That requires each run of `other` to have its own training set.
        """
        run_count, other_run_count = len(self.trials), len(other.trials)
        return (
            run_count < MIN_TRIALS <= run_count + self.repeat_count
            and MIN_TRIALS <= other_run_count == len({*other.train_sets}) == len({*other.trials})
        )

    @cached_property
    def score_grids(self) -> Floats:
        """The scores with shape [1 + resamples, training sets, trials]. Index 0 is the observed.

        Sets and trials are sorted by name, and a missing run is NaN. If each trial has its own
        training set, the sets' variance is part of the trials', so they count as a single set.
        """
        set_indices, _ = pd.factorize(np.array(self.train_sets), sort=True)
        trial_indices, _ = pd.factorize(np.array(self.trials), sort=True)
        if set_indices.max() == trial_indices.max() == len(set_indices) - 1:
            set_indices = np.zeros_like(set_indices)
        shape = 1 + len(self.resampled), set_indices.max() + 1, trial_indices.max() + 1
        grids = np.full(shape, np.nan)
        grids[:, set_indices, trial_indices] = np.vstack([self.observed, self.resampled])
        return grids

    @property
    def observed_grid(self) -> Floats:
        """The observed scores, with shape [training sets, trials]."""
        grid: Floats = self.score_grids[0]
        return grid

    @cached_property
    def trial_means(self) -> Floats:
        """Each trial's mean over the training sets, with shape [1 + resamples, trials]."""
        means: Floats = np.nanmean(self.score_grids, axis=1)
        return means

    def compute_center(self, estimator: str) -> float:
        """Return the mean of the trial means for `mean`, and otherwise the median of all runs."""
        return float(
            self.trial_means[0].mean() if estimator == "mean" else np.median(self.observed)
        )


@dataclass(frozen=True)
class Estimate:
    """An arm's score minus its baseline's, with the standard error and variance components."""

    difference: float
    standard_error: float
    # The degrees of freedom of the t distribution.
    dof: float
    trial_count: int
    # It is 0 if the runs have scores but no examples.
    group_count: int
    # Of the three variance components, only the first decreases with more trials.
    trial_variance: Variance = _ZERO_VARIANCE
    train_set_variance: Variance = _ZERO_VARIANCE
    group_variance: Variance = _ZERO_VARIANCE
    estimator: str = "median"
    # The effective number of groups on which the arms disagree in one trial, or 0 if unpaired.
    discordant_group_count: float = 0.0
    # Whether either arm has exactly two training sets.
    has_two_train_sets: bool = False
    # The observed range of the scores, which applies if the metric declares no bounds.
    bounds: tuple[float, float] | None = None

    @classmethod
    def from_components(
        cls,
        difference: float,
        trial_count: int,
        group_count: int,
        *components: Variance,
        estimator: str = "median",
    ) -> "Estimate":
        """Combine the trial, training-set and group variance `components`, in that order.

        The degrees of freedom follow the Welch-Satterthwaite formula. The standard error is NaN
        with a single trial or group, which gives no estimate of that component's variance.
        """
        total = combine_variances(list(components))
        standard_error = (
            math.sqrt(total.variance) if min(trial_count, group_count) > 1 else math.nan
        )
        denominator = total.satterthwaite_denominator
        dof = max(1.0, total.variance**2 / denominator) if denominator else 1.0
        if estimator == "mean":
            # Without this cap, a few trials that agree by chance would get the many degrees of
            # freedom of the groups.
            dof = min(dof, max(1, trial_count - 1) ** 2)
        trial_variance, train_set_variance, group_variance = components
        variances = trial_variance, train_set_variance, group_variance
        return cls(
            difference,
            standard_error,
            dof,
            trial_count,
            group_count,
            *variances,
            estimator=estimator,
        )

    def compute_half_width(self, alpha: float) -> float:
        """Return the half-width of the two-sided t interval at significance level `alpha`.

        It is at least the half-width from the trials alone, or from two training sets alone.
        Otherwise, a few observations that agree by chance would get the degrees of freedom of the
        other components.
        """
        combined_half_width = float(stdtrit(self.dof, 1 - alpha / 2)) * self.standard_error
        train_set_half_width = (
            self.train_set_variance.compute_half_width(alpha) if self.has_two_train_sets else 0.0
        )
        return max(
            combined_half_width, self.trial_variance.compute_half_width(alpha), train_set_half_width
        )

    def compute_min_half_width(self, alpha: float) -> float:
        """Return the rule-of-three half-width, -ln(`alpha`) / groups, or 0 if it does not apply.

        It applies if the arms disagree on too few groups for the bootstrap to be reliable.
        """
        min_event_count = -math.log(alpha)
        if self.group_count and self.discordant_group_count < min_event_count:
            return min_event_count / self.group_count
        return 0.0

    def compute_interval(
        self, alpha: float, bounds: tuple[float, float] | None
    ) -> tuple[float, float]:
        """Return the two-sided confidence interval at significance level `alpha`.

        If the scores have `bounds`, the interval has at least the rule-of-three half-width, and is
        clipped to the possible differences. Both ends are NaN if the standard error is.
        """
        half_width = self.compute_half_width(alpha)
        if math.isnan(half_width) or bounds is None:
            return self.difference - half_width, self.difference + half_width
        half_width = max(half_width, self.compute_min_half_width(alpha))
        max_difference = bounds[1] - bounds[0]
        return (
            max(self.difference - half_width, -max_difference),
            min(self.difference + half_width, max_difference),
        )

    def compute_detectable_difference(self, alpha: float, power: float = 0.8) -> float:
        """Return the smallest true difference for which the interval excludes 0 with `power`."""
        return (
            self.compute_half_width(alpha) + float(stdtrit(self.dof, power)) * self.standard_error
        )


def _compute_row_medians(values: Floats) -> Floats:
    """Return the median of each `values[i]`, ignoring NaN. It is much faster than np.nanmedian."""
    sorted_values = np.sort(values.reshape(len(values), -1), axis=1)
    finite_counts = np.isfinite(sorted_values).sum(axis=1, keepdims=True)
    middle_values = np.take_along_axis(
        sorted_values, np.hstack([(finite_counts - 1) // 2, finite_counts // 2]), axis=1
    )
    medians: Floats = middle_values.mean(axis=1)
    return medians


def _estimate_signed_sum(
    terms: list[tuple[int, ArmScores]], group_count: int, rng: np.random.Generator, estimator: str
) -> Estimate:
    """Estimate the sum of sign * score over `terms`, which are (sign, arm scores) pairs."""
    are_paired = len({frozenset(arm.trials) for _, arm in terms}) == 1
    trial_variances, train_set_variances, double_counted_variance = [], [], 0.0
    for paired_terms in [terms] if are_paired else [[term] for term in terms]:
        trial_sums = np.sum([sign * arm.trial_means for sign, arm in paired_terms], axis=0)
        component, group_interaction = estimate_trial_variance(trial_sums)
        if estimator == "median":
            # The variance of a median comes from a paired bootstrap over trials.
            resample_count, trial_count = len(trial_sums) - 1, trial_sums.shape[1]
            trial_indices = rng.integers(trial_count, size=(resample_count, trial_count))
            medians = np.sum(
                [
                    sign * _compute_row_medians(arm.observed_grid.T[trial_indices])
                    for sign, arm in paired_terms
                ],
                axis=0,
            )
            component = Variance.from_dof(float(medians.var(ddof=1)), trial_count - 1)
        trial_variances.append(component)
        double_counted_variance += group_interaction
    for _, arm in terms:
        component, group_interaction = estimate_train_set_variance(arm.score_grids)
        # The median of normal values has up to pi/2 times the variance of their mean.
        train_set_variances.append(component.scale_by(math.pi / 2 if estimator == "median" else 1))
        double_counted_variance += group_interaction
    means = np.sum([sign * arm.trial_means.mean(axis=1) for sign, arm in terms], axis=0)
    run_components = combine_variances(trial_variances), combine_variances(train_set_variances)
    # Cap the double-counting correction at the estimated trial plus training-set variance. If the
    # runs' scores agree by chance, those components contain less than the interaction variance,
    # and the remainder must stay in the group component.
    double_counted_variance = min(
        double_counted_variance, sum(component.variance for component in run_components)
    )
    return Estimate.from_components(
        sum(sign * arm.compute_center(estimator) for sign, arm in terms),
        min(arm.observed_grid.shape[1] for _, arm in terms),
        group_count,
        *run_components,
        estimate_group_variance(means, double_counted_variance, group_count),
        estimator=estimator,
    )


def _add_borrowed_variance(estimate: Estimate, borrower: ArmScores, lender: ArmScores) -> Estimate:
    """Return `estimate` as if each run of `borrower` varied as much as those of `lender`.

    This is a prediction interval. It keeps its error rate whether the learner is deterministic, or
    is random but ignores its seed. More trials do not reduce the added component.
    """
    lender_run_count, trial_variance = len(lender.trials), estimate.trial_variance
    variance = float(lender.observed.var(ddof=1)) / len(borrower.trials)
    # Both components come from the same runs, so their sum has only those degrees of freedom.
    total = Variance.from_dof(trial_variance.variance + variance, lender_run_count - 1)
    borrowed = Variance(
        variance,
        max(0.0, total.satterthwaite_denominator - trial_variance.satterthwaite_denominator),
    )
    return Estimate.from_components(
        estimate.difference,
        lender_run_count,
        estimate.group_count,
        trial_variance,
        borrowed,
        estimate.group_variance,
        estimator=estimate.estimator,
    )


def _add_squared_bias(estimate: Estimate, bias: float) -> Estimate:
    """Return `estimate` with its root mean squared error in place of its standard error."""
    group_variance = estimate.group_variance.variance + bias**2
    return Estimate.from_components(
        estimate.difference,
        estimate.trial_count,
        estimate.group_count,
        estimate.trial_variance,
        estimate.train_set_variance,
        Variance.from_dof(group_variance, estimate.group_count - 1),
        estimator=estimate.estimator,
    )


def estimate_difference(
    arm: ArmScores,
    baseline: ArmScores,
    group_count: int,
    rng: np.random.Generator,
    estimator: str,
    bias_factor: float = 0.0,
) -> Estimate:
    """Estimate the score of `arm` minus that of `baseline`.

    The arms are paired by trial if they have the same trial names, and are otherwise independent.

    Args:
        arm: The scores of the arm.
        baseline: The scores of the baseline, in the same bootstrap resamples.
        group_count: The number of test groups that were resampled.
        rng: The generator for the bootstrap over trials, which only `median` uses.
        estimator: `median` for the difference of medians, or `mean` for the mean of the
            within-trial differences.
        bias_factor: A bound on the bias of each arm's score, as a multiple of its bootstrap
            estimate. Both biases have one sign, so the larger bounds that of the difference.
    """
    estimate = _estimate_signed_sum([(1, arm), (-1, baseline)], group_count, rng, estimator)
    for borrower, lender in ((arm, baseline), (baseline, arm)):
        if borrower.can_borrow_variance(lender):
            estimate = _add_borrowed_variance(estimate, borrower, lender)
    if bias_factor:
        biases = (scores.resampled.mean() - scores.observed.mean() for scores in (arm, baseline))
        estimate = _add_squared_bias(estimate, bias_factor * float(max(map(abs, biases))))
    discordant_group_count = 0.0
    if set(arm.trials) == set(baseline.trials):
        # If the arms disagree on k of n groups, the bootstrap variance is about k / n^2.
        discordant_group_count = (
            float((arm.trial_means - baseline.trial_means)[1:].var(0).mean()) * group_count**2
        )
    return replace(
        estimate,
        discordant_group_count=discordant_group_count,
        has_two_train_sets=2 in (len(arm.observed_grid), len(baseline.observed_grid)),
    )
