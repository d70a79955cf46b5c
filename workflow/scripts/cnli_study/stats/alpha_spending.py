"""Alpha spending: the significance levels of a study's interim analyses and extensions."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

ALPHA = 0.05
# Each later extension gets half of the previous level, so all of them together add at most 0.02.
_FIRST_EXTENSION_ALPHA = 0.01
_GRID_SIZE = 401


@cache
def compute_interim_alphas(
    interim_trial_counts: tuple[int, ...], alpha: float = ALPHA
) -> list[float]:
    """Return each interim analysis's two-sided significance level, for an overall `alpha`.

    This uses the Pocock-type Lan-DeMets spending function. Under the null hypothesis, the sum of
    the standardised trial differences is a Gaussian random walk. Its distribution among studies
    that have not stopped is integrated numerically, as probability `mass` on a `grid`.

    Args:
        interim_trial_counts: The cumulative trial count of each analysis, in increasing order.
        alpha: The false positive rate of all analyses together.
    """
    grid, mass, spent_alpha, levels = np.zeros(1), np.ones(1), 0.0, []
    for previous_trial_count, trial_count in zip(
        (0, *interim_trial_counts), interim_trial_counts, strict=False
    ):
        step_std = math.sqrt(trial_count - previous_trial_count)
        available_alpha = (
            alpha * math.log(1 + (math.e - 1) * trial_count / interim_trial_counts[-1])
            - spent_alpha
        )

        def compute_excess_alpha(boundary: float) -> float:
            return 2 * float(mass @ ndtr((grid - boundary) / step_std)) - available_alpha  # noqa: B023

        boundary = brentq(compute_excess_alpha, 0, 10 * math.sqrt(trial_count))
        levels.append(2 * float(ndtr(-boundary / math.sqrt(trial_count))))
        bin_edges = np.linspace(-boundary, boundary, _GRID_SIZE + 1)
        mass = np.diff(ndtr((bin_edges[:, None] - grid) / step_std) @ mass)
        grid, spent_alpha = (bin_edges[1:] + bin_edges[:-1]) / 2, spent_alpha + available_alpha
    return levels


def get_interim_alpha(trial_count: int, interim_trial_counts: Sequence[int]) -> float:
    """Return the significance level of the analysis at `trial_count` trials.

    It is `ALPHA` if there are fewer than two analyses. Otherwise, `trial_count` must be one of
    `interim_trial_counts`.
    """
    if len(interim_trial_counts) < 2:
        return ALPHA
    return compute_interim_alphas(tuple(interim_trial_counts))[
        interim_trial_counts.index(trial_count)
    ]


def compute_extension_alpha(extension_index: int) -> float:
    """Return the significance level of an extension, which is a test at an unplanned sample size.

    `extension_index` is the number of earlier extensions.
    """
    return _FIRST_EXTENSION_ALPHA / 2.0**extension_index
