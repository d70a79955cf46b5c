"""Score a weighted mean of slices' means, such as a benchmark's mean over its subtasks."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cnli_study.stats.scores import Codes, Floats

# Each slice's mask of shape [rows], with its weight. The masks are disjoint, and the weights sum
# to 1.
WeightedSlices = Sequence[tuple[NDArray[np.bool_], float]]


def compute_pseudo_values(scores: Floats, slices: WeightedSlices, units: Codes) -> Floats:
    """Return [runs, rows] values whose plain mean is each run's weighted mean of slice means.

    A value is that mean plus the row's influence on it. A bootstrap of the values over `units`
    therefore has the variance of a stratified sample, which excludes the differences between the
    slices, even if a unit has rows in several slices. Every row must be in a slice.
    """
    influences, weighted_means = np.zeros(scores.shape), np.zeros((len(scores), 1))
    for mask, weight in slices:
        slice_means = scores[:, mask].mean(axis=1, keepdims=True)
        unit_count = len(np.unique(units[mask]))
        bessel_factor = math.sqrt(unit_count / max(1, unit_count - 1))
        influences[:, mask] = (scores[:, mask] - slice_means) * weight * bessel_factor / mask.mean()
        weighted_means += weight * slice_means
    return weighted_means + influences


def compute_effective_unit_count(slices: WeightedSlices, units: Codes) -> int:
    """Return the size of a simple sample that is at most as informative as the weighted mean.

    It is the smaller of the size with the same variance, and the size with the same
    Welch-Satterthwaite degrees of freedom. A small slice with a large weight makes it small.
    """
    unit_counts = np.array([len(np.unique(units[mask])) for mask, _ in slices])
    variances = np.array([weight for _, weight in slices]) ** 2 / unit_counts
    dof = variances.sum() ** 2 / (variances**2 / np.maximum(1, unit_counts - 1)).sum()
    return round(min(1 / float(variances.sum()), float(dof) + 1))
