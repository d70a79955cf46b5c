"""Power analysis: the number of trials that a verdict on the primary contrast requires."""

import math
from dataclasses import replace

from scipy.special import nctdtrit

from cnli_study.base.formatting import format_count
from cnli_study.stats.estimates import MIN_TRIALS, Estimate
from cnli_study.stats.metrics import Metric
from cnli_study.stats.score_formatting import format_margin
from cnli_study.stats.variance import Variance
from cnli_study.stats.verdicts import MIN_GROUPS

POWER = 0.8
MAX_TRIALS = 1_000
# The standard deviations that are assumed before any run, as fractions: of a run's score around
# its trial's, of a subsample's score, and of the arms' systematic difference on one test unit.
_RUN_STD, _SUBSAMPLE_STD, _UNIT_STD = 0.01, 0.005, 0.3


def build_assumed_estimate(
    unit_count: int, subsample_count: int | None, estimator: str, metric: Metric
) -> tuple[Estimate, str]:
    """Return an estimate for two trials under assumed variances, and a phrase that lists them.

    Args:
        unit_count: The number of independent test units: groups, with copies merged.
        subsample_count: The number of fixed subsamples, or None for one per trial.
        estimator: `mean`, or `median`, which multiplies the trial and set variances by pi/2.
        metric: The metric in whose units the phrase gives the standard deviations.
    """
    variance_factor = math.pi / 2 if estimator == "median" else 1
    per_trial_variance = _RUN_STD**2 * (1 + 1 / (subsample_count or 1)) + (
        0 if subsample_count else _SUBSAMPLE_STD**2
    )
    train_set_variance = (
        _SUBSAMPLE_STD**2 / subsample_count if subsample_count and subsample_count > 1 else 0.0
    )
    components = [
        Variance.from_dof(per_trial_variance * variance_factor / 2, 1),
        Variance.from_dof(train_set_variance * variance_factor, (subsample_count or 0) - 1),
        Variance.from_dof(_UNIT_STD**2 / unit_count, unit_count),
    ]
    description = (
        f"Assuming standard deviations of {format_margin(_RUN_STD, metric)} between runs, "
        f"{_SUBSAMPLE_STD * metric.display_scale:g} between subsamples, and "
        f"{_UNIT_STD / math.sqrt(unit_count) * metric.display_scale:.2g} from the suite's "
        f"{format_count(unit_count, 'independent example')}"
    )
    if not metric.bounds:
        description += ", as for scores between 0 and 1"
    if unit_count < MIN_GROUPS:
        description += f", although a verdict needs {MIN_GROUPS}"
    estimate = Estimate.from_components(0.0, 2, unit_count, *components, estimator=estimator)
    return replace(estimate, has_two_train_sets=subsample_count == 2), description


def scale_to_trial_count(estimate: Estimate, trial_count: int) -> Estimate:
    """Return the expected estimate of a study with `trial_count` trials and a difference of 0.

    Only the trial variance changes, in inverse proportion to the number of trials.
    """
    trial_variance = Variance.from_dof(
        estimate.trial_variance.variance * estimate.trial_count / trial_count, trial_count - 1
    )
    components = trial_variance, estimate.train_set_variance, estimate.group_variance
    scaled_estimate = Estimate.from_components(
        0.0, trial_count, estimate.group_count, *components, estimator=estimate.estimator
    )
    return replace(scaled_estimate, has_two_train_sets=estimate.has_two_train_sets)


def compute_required_trials(
    estimate: Estimate, margin: float, alpha: float, goal: str, is_pilot: bool = False
) -> int | None:
    """Return the smallest trial count with 80% power, or None if it exceeds `MAX_TRIALS`.

    Args:
        estimate: The observed or assumed variance components.
        margin: The smallest difference of interest, in the metric's units.
        alpha: The two-sided significance level.
        goal: `detect`, to exclude 0 when the true difference equals `margin`; or `equivalence`,
            to lie inside the margin when it is 0. Equivalence can fail at either end of the
            interval, so each end gets half of the type II error.
        is_pilot: Whether `estimate` comes from finished trials. They may have agreed by chance, so
            the power is averaged over their variance's uncertainty, with a noncentral t.
    """
    power = POWER if goal == "detect" else (1 + POWER) / 2
    for trial_count in range(MIN_TRIALS, MAX_TRIALS + 1):
        scaled_estimate = scale_to_trial_count(estimate, trial_count)
        standard_error = scaled_estimate.standard_error
        detectable_difference = scaled_estimate.compute_detectable_difference(alpha, power)
        trial_variance = scaled_estimate.trial_variance.variance
        if is_pilot and trial_variance and detectable_difference <= margin:
            dof = (estimate.trial_count - 1) * (standard_error**2 / trial_variance) ** 2
            noncentrality = scaled_estimate.compute_half_width(alpha) / standard_error
            detectable_difference = standard_error * nctdtrit(min(dof, 1e6), noncentrality, power)
        if detectable_difference <= margin:
            return trial_count
    return None


def describe_limiting_variance(estimate: Estimate) -> str:
    """Return a clause that names the largest variance component at `MAX_TRIALS` trials."""
    variances_by_cause = {
        "the test set is too small": estimate.group_variance.variance,
        "there are too few subsamples (try `draws: per_trial`)": (
            estimate.train_set_variance.variance
        ),
        "the runs vary too much": estimate.trial_variance.variance
        * estimate.trial_count
        / MAX_TRIALS,
    }
    return max(variances_by_cause, key=variances_by_cause.__getitem__)


def describe_sample_size(
    estimate: Estimate, margin: float, alpha: float, is_pilot: bool = False
) -> str:
    """Describe the trial counts that detect the margin and show equivalence, or why none does.

    The text starts in lower case, to follow a phrase that gives the source of the variances. The
    arguments are those of `compute_required_trials`.
    """
    goals = {"detect": "detect a difference of the margin", "equivalence": "show equivalence"}
    trial_counts = {
        description: compute_required_trials(estimate, margin, alpha, goal, is_pilot)
        for goal, description in goals.items()
    }
    feasible_goals = [
        f"{trial_count} trials would {description}"
        for description, trial_count in trial_counts.items()
        if trial_count
    ]
    clauses = [f"about {' and '.join(feasible_goals)}, with 80% power"] if feasible_goals else []
    if infeasible_goals := " or ".join(
        description for description, trial_count in trial_counts.items() if not trial_count
    ):
        clauses.append(
            f"no number of trials would {infeasible_goals}, because "
            f"{describe_limiting_variance(estimate)} for this "
            "margin"
        )
    return "; ".join(clauses) + "."
