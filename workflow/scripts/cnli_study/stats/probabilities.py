"""Convert logits to log-probabilities, and score those example by example."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from cnli_study.base.errors import StudyError
from cnli_study.domain.outcomes import Outcomes
from cnli_study.stats.scores import Codes, Floats

# Equal probabilities from different logits can differ by this fraction, through rounding.
_TIE_TOLERANCE = 1e-13


def check_not_probabilities(logits: Floats, subject: str) -> None:
    """Raise `StudyError` if each row of `logits` is a distribution. `subject` names the metric."""
    if logits.min() >= 0 and np.allclose(logits.sum(axis=-1), 1, atol=0.02):
        raise StudyError(
            f"{subject} needs logits, but the `logit_` values are probabilities: none is negative, "
            "and each row adds up to 1. Write their logarithms instead."
        )


def compute_log_probabilities(logits: Floats, label_codes: Codes, label_count: int) -> Floats:
    """Return the log-softmax of the [rows, outputs] `logits`, with shape [rows, `label_count`].

    `label_codes` has the label of each output, or -1 for none. Outputs with the same label, as on
    a two-way suite, add their probabilities.
    """
    # Reductions over the few outputs are much faster with the outputs as the first axis.
    shifted = np.array(logits.T, float, order="C")
    shifted -= shifted.max(axis=0)
    # Leaving the largest term out of the sum keeps probabilities near 1 distinct.
    is_largest = shifted == 0
    shifted -= np.log1p((np.exp(shifted) - is_largest).sum(axis=0) + (is_largest.sum(axis=0) - 1))
    log_probabilities = np.full((label_count, len(logits)), -np.inf)
    for code in {*label_codes.tolist()} - {-1}:
        rows = (shifted[index] for index in np.flatnonzero(label_codes == code))
        log_probabilities[code] = reduce(np.logaddexp, rows)
    return log_probabilities.T


class Probabilities(NamedTuple):
    """The probabilities of all runs on one suite."""

    # Each run's log-probabilities, with shape [rows, labels].
    run_values: Sequence[Floats]
    # The suite's outcomes with predictions that depend on no threshold, for the validity checks.
    centered_outcomes: Outcomes


def build_probabilities(outcomes: Outcomes, run_values: Sequence[Floats]) -> Probabilities:
    """Return `run_values`, with the gold label that is furthest above its mean in each row."""
    gold_labels = np.unique(outcomes.gold)
    if len(gold_labels) == 1:
        return Probabilities(run_values, outcomes)
    predicted = np.empty_like(outcomes.predicted)
    for run_index, values in enumerate(run_values):
        centered = values.T[gold_labels]
        centered -= centered.mean(axis=1, keepdims=True)
        predicted[run_index] = gold_labels[centered.argmax(axis=0)]
    return Probabilities(run_values, replace(outcomes, predicted=predicted))


def compute_auroc_pseudovalues(values: Floats, is_positive: np.ndarray) -> Floats:
    """Return one number for each row, whose mean is the AUROC of `values`. Ties count as half.

    Each is the AUROC plus the row's influence on it, so resampling them gives the variance of
    DeLong et al. (1988) without sorting each resample. Both classes must occur.
    """
    order = np.argsort(values)
    is_sorted_positive = is_positive[order]
    # The numbers of positive rows, and of all rows, below each row. Its ties count as half.
    positives_below = np.cumsum(is_sorted_positive, dtype=float)
    positive_count = positives_below[-1]
    positives_below -= is_sorted_positive / 2
    rows_below = np.arange(0.5, len(values))
    sorted_values = values[order]
    is_tie = np.diff(sorted_values) <= _TIE_TOLERANCE * np.abs(sorted_values[1:])
    if is_tie.any():
        tied_rows = np.flatnonzero(np.r_[is_tie, False] | np.r_[False, is_tie])
        tie_ids = np.cumsum(np.r_[True, ~is_tie][tied_rows]) - 1
        first_rows = tied_rows[np.r_[True, np.diff(tie_ids) > 0]]
        first_counts = positives_below[first_rows] - is_sorted_positive[first_rows] / 2
        tie_positives = np.bincount(tie_ids, is_sorted_positive[tied_rows])
        positives_below[tied_rows] = (first_counts + tie_positives / 2)[tie_ids]
        rows_below[tied_rows] = (first_rows + np.bincount(tie_ids) / 2)[tie_ids]
    negative_count = len(values) - positive_count
    # The number of rows of the other class that each row is ordered correctly with.
    win_counts = np.where(is_sorted_positive, rows_below, positive_count) - positives_below
    auroc = win_counts.sum() / (2 * positive_count * negative_count)
    win_counts -= auroc * np.where(is_sorted_positive, negative_count, positive_count)
    pseudovalues = np.empty(len(values))
    pseudovalues[order] = auroc + win_counts * (len(values) / (positive_count * negative_count))
    return pseudovalues
