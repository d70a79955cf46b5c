"""Prior matching: remove a run's label bias by adding one offset to each label's logit.

Among all predictions with the gold label frequencies, those with the largest sum of logits are the
argmax under such offsets. Finding them is a transportation problem, and the offsets are its dual
variables. The private functions take `scores` with shape [labels, rows], and `target_counts`, the
number of rows that each label must get, with shape [labels].
"""

from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cnli_study.stats.scores import Codes, Floats

# The size of the tie-breaking noise, and the substitute for an infinite logit. Both are multiples
# of the mean absolute centred logit.
_NOISE_SCALE, _INFINITY_SCALE = 1e-7, 1e3
# An iteration is stalled if its count error exceeds this fraction of the smallest error so far.
_STALL_RATIO, _MAX_STALLED_ITERATIONS = 0.9, 3


@lru_cache(maxsize=1)
def _generate_tie_noise(label_count: int, row_count: int) -> Floats:
    """Return fixed uniform noise in [0, 1), with shape [labels, rows].

    Row order must not break ties, because files are often sorted by gold label.
    """
    return np.random.RandomState(0).random_sample((label_count, row_count))


def _normalize_logits(logits: Floats) -> Floats:
    """Convert [rows, labels] `logits` to finite [labels, rows] scores without ties.

    Each label's first finite logit is subtracted, which removes any constant added to that label.
    """
    scores = np.array(logits.T, dtype=float, order="C")
    is_finite = np.isfinite(scores)
    first_logits = scores[np.arange(len(scores)), is_finite.argmax(axis=1)]
    scores -= np.where(np.isfinite(first_logits), first_logits, 0)[:, None]
    scale = float(np.abs(scores).mean(where=is_finite)) if is_finite.any() else 0.0
    if not is_finite.all():
        np.nan_to_num(
            scores, False, 0, _INFINITY_SCALE * (scale or 1), -_INFINITY_SCALE * (scale or 1)
        )
    scores += _NOISE_SCALE * (scale or 1) * _generate_tie_noise(*scores.shape)
    return scores


def _update_label_offsets(scores: Floats, target_counts: Codes) -> None:
    """Run one pass of coordinate descent on the offsets, updating `scores` in place.

    Each label in turn is shifted until it is the argmax of its target count of rows.
    """
    suffix_maxima = np.full_like(scores, -np.inf)
    for label in range(len(scores) - 2, -1, -1):
        np.maximum(scores[label + 1], suffix_maxima[label + 1], out=suffix_maxima[label])
    prefix_max = suffix_maxima[-1].copy()
    for label_scores, suffix_max, target_count in zip(
        scores, suffix_maxima, target_counts, strict=True
    ):
        gaps = np.maximum(prefix_max, suffix_max) - label_scores
        gaps.partition(target_count)
        label_scores += (gaps[:target_count].max() + gaps[target_count]) / 2
        np.maximum(prefix_max, label_scores, out=prefix_max)


def _find_shortest_paths(costs: Floats, is_source: NDArray[np.bool_]) -> tuple[Floats, Codes]:
    """Run multi-source Bellman-Ford on the [labels, labels] edge `costs`.

    Return each label's distance from the nearest source, and its predecessor, which is -1 if it
    has none.
    """
    distances, predecessors = np.where(is_source, 0.0, np.inf), np.full(len(costs), -1)
    frontier = np.flatnonzero(is_source)
    while len(frontier):
        path_costs = distances[frontier, None] + costs[frontier]
        min_costs = path_costs.min(axis=0)
        improved_labels = np.flatnonzero(min_costs < distances)
        predecessors[improved_labels] = frontier[path_costs[:, improved_labels].argmin(axis=0)]
        distances[improved_labels], frontier = min_costs[improved_labels], improved_labels
    return distances, predecessors


def _move_excess_rows(scores: Floats, predictions: Codes, target_counts: Codes) -> None:
    """Update the [rows] `predictions` in place until each label has its target count.

    This is the successive shortest path algorithm for minimum-cost flow: it moves rows from labels
    with an excess to labels with a deficit.
    """
    label_count = len(scores)
    # For each pair of labels, the smallest score loss of moving a row between them, and that row.
    move_costs, move_rows = (
        np.full((label_count, label_count), np.inf),
        np.zeros((label_count, label_count), int),
    )
    potentials, changed_labels = np.zeros(label_count), set(range(label_count))
    while (excess := np.bincount(predictions, minlength=label_count) - target_counts).any():
        for label in changed_labels:
            if len(rows := np.flatnonzero(predictions == label)):
                score_losses = scores[label, rows] - scores[:, rows]
                move_costs[label], move_rows[label] = (
                    score_losses.min(axis=1),
                    rows[score_losses.argmin(axis=1)],
                )
        reduced_costs = np.maximum(move_costs + potentials[:, None] - potentials, 0)
        distances, predecessors = _find_shortest_paths(reduced_costs, excess > 0)
        potentials, changed_labels = potentials + distances, set()
        for deficit_label in np.flatnonzero(excess < 0).tolist():
            path = [deficit_label]
            while predecessors[path[-1]] >= 0 and path[-1] not in changed_labels:
                path.append(int(predecessors[path[-1]]))
            if changed_labels.isdisjoint(path):
                changed_labels.update(path)
                for destination, source in pairwise(path):
                    predictions[move_rows[source, destination]] = destination


def _assign_labels(scores: Floats, target_counts: Codes) -> Codes:
    """Return the [rows] labels that maximise the total score subject to `target_counts`.

    Coordinate descent quickly gets close, and shortest paths then give the exact solution.
    """
    min_count_error, stalled_iteration_count = np.inf, 0
    while True:
        _update_label_offsets(scores, target_counts)
        is_argmax = scores == scores.max(axis=0)
        count_error = np.abs(np.count_nonzero(is_argmax, axis=1) - target_counts).sum()
        stalled_iteration_count += count_error > _STALL_RATIO * min_count_error
        min_count_error = min(min_count_error, count_error)
        if not count_error or stalled_iteration_count >= _MAX_STALLED_ITERATIONS:
            break
    predictions: Codes = is_argmax.argmax(axis=0)
    _move_excess_rows(scores, predictions, target_counts)
    return predictions


def match_label_prior(logits: Floats, gold: Codes, column_codes: Codes) -> Codes | None:
    """Return the predictions with the largest sum of logits that have the gold label frequencies.

    Args:
        logits: One run's logits, with shape [rows, columns].
        gold: The gold label codes, with shape [rows]. Only their frequencies are used.
        column_codes: The gold code that each column counts as, with shape [columns]. Columns with
            the same code, as on a two-way suite, split its frequency equally.

    Returns:
        Label codes with shape [rows], or None if there is only one gold label, or if a gold label
        has no column.
    """
    gold_codes, gold_counts = np.unique(gold, return_counts=True)
    if len(gold_codes) < 2 or not np.isin(gold_codes, column_codes).all():
        return None
    target_counts = np.zeros(len(column_codes), int)
    for code, gold_count in zip(gold_codes, gold_counts, strict=True):
        columns = np.flatnonzero(column_codes == code)
        target_counts[columns] = (gold_count + np.arange(len(columns))) // len(columns)
    used_columns = np.flatnonzero(target_counts)
    predictions: Codes = column_codes[used_columns][
        _assign_labels(_normalize_logits(logits[:, used_columns]), target_counts[used_columns])
    ]
    return predictions
