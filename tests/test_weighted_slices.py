"""The interval of a suite whose score is a weighted mean of its slices' means."""

import numpy as np
import pytest
from scipy.stats import sem

from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import get_metric

METRIC = get_metric("score")


def estimate_equal_weight_difference(scores, slice_indices, groups=None, resample_count=300):
    """Return the estimate for `scores` of shape [2 arms, runs, examples]."""
    runs = [RunId(arm, "", str(trial)) for arm in "ab" for trial in range(scores.shape[1])]
    slices = {str(index): slice_indices == index for index in np.unique(slice_indices)}
    outcomes = Outcomes(
        runs,
        np.zeros(len(slice_indices)),
        scores.reshape(len(runs), -1),
        np.arange(len(slice_indices)) if groups is None else groups,
        slices,
        slice_weights={"all": dict.fromkeys(slices, 1)},
    )
    evaluator = EndpointEvaluator(METRIC, [outcomes], resample_count=resample_count)
    return evaluator.compare_arms("a", "b", "mean", 0.1).estimate


def test_variance_is_that_of_stratified_sample():
    """The slices' means are far apart, which must not add to the variance."""
    slice_indices = np.repeat([0, 1, 2], [25, 60, 400])
    scores = np.random.default_rng(0).normal([[10 * slice_indices], [0 * slice_indices]])
    estimate = estimate_equal_weight_difference(scores, slice_indices, resample_count=5000)
    differences = [(scores[0, 0] - scores[1, 0])[slice_indices == index] for index in range(3)]
    assert estimate.difference == pytest.approx(np.mean([part.mean() for part in differences]))
    expected_variance = sum(sem(part) ** 2 for part in differences) / 9
    assert estimate.group_variance.variance == pytest.approx(expected_variance, rel=0.06)


@pytest.mark.parametrize("has_clusters", [False, True])
def test_interval_coverage(has_clusters):
    """A cluster has examples in several slices, and an effect that they share."""
    rng, covered_count, study_count = np.random.default_rng(1), 0, 200
    slice_indices, slice_effects = np.repeat([0, 1, 2], [12, 40, 200]), np.array([-1.0, 0.5, 2.0])
    for _ in range(study_count):
        groups = rng.permutation(252) // (6 if has_clusters else 1)
        scores = rng.normal(size=(2, 4, 252)) + rng.normal(0, 0.05, (2, 4, 1))
        scores[0] += slice_effects[slice_indices] + rng.normal(size=252)[groups]
        low, high = estimate_equal_weight_difference(
            scores, slice_indices, groups
        ).compute_interval(0.05, None)
        covered_count += low <= slice_effects.mean() <= high
    assert 0.92 <= covered_count / study_count < 1


def test_small_slice_with_large_weight_limits_group_count():
    slice_indices = np.repeat([0, 1], [5, 500])
    scores = np.random.default_rng(0).normal(size=(2, 3, 505))
    assert estimate_equal_weight_difference(scores, slice_indices).group_count == 5
