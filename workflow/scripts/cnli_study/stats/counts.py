"""Count one run's outputs by group, in the statistics from which each metric's score follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnli_study.stats.probabilities import compute_auroc_pseudovalues
from cnli_study.stats.scores import Codes, Floats

# With more counts per group than this, most are 0, so a sparse matrix is used.
_MAX_DENSE_COLUMNS = 30


@dataclass(frozen=True)
class Examples:
    """The test examples that a metric scores. Each array has shape [rows]."""

    gold: Codes
    # The index of each row's group, from 0 without gaps.
    group: Codes
    # The number of codes. The last is that of a prediction that is no label.
    label_count: int
    # The code of the positive label, if there is one.
    positive: int | None = None
    # The mask of each of the suite's slices.
    slice_masks: Sequence[NDArray[np.bool_]] = ()

    @cached_property
    def group_sizes(self) -> Codes:
        """The number of rows in each group."""
        return np.bincount(self.group)

    def count_groups(self, mask: NDArray[np.bool_]) -> int:
        """Return the number of groups that have a row in `mask`."""
        return int(np.count_nonzero(np.bincount(self.group[mask])))


def sum_by_group(examples: Examples, values: NDArray[Any]) -> Floats:
    """Return each group's sum of the per-row `values` and its row count, with shape [groups, 2]."""
    return np.array([np.bincount(examples.group, values), examples.group_sizes]).T


def count_correct_rows(examples: Examples, predicted: Codes) -> Floats:
    """Return each group's number of correct rows and of all rows, with shape [groups, 2]."""
    return sum_by_group(examples, predicted == examples.gold)


def count_positive_predictions(examples: Examples, predicted: Codes) -> Floats:
    """Return each group's number of positive predictions and of rows, with shape [groups, 2].

    A prediction that is no label is an error, so it counts as positive on a negative row.
    """
    is_invalid_negative = (predicted == examples.label_count - 1) & (
        examples.gold != examples.positive
    )
    return sum_by_group(examples, (predicted == examples.positive) | is_invalid_negative)


def count_correct_groups(examples: Examples, predicted: Codes) -> Floats:
    """Return whether all of each group's rows are correct, and a 1, with shape [groups, 2]."""
    is_group_correct = np.bincount(examples.group, examples.gold != predicted) == 0
    return np.stack([is_group_correct, np.ones(len(is_group_correct))], axis=1)


def _tabulate(examples: Examples, row_groups: Codes, columns: Codes, column_count: int) -> Any:
    """Return how often each pair of group and column occurs, with shape [groups, columns]."""
    group_count = int(examples.group.max()) + 1
    if column_count <= _MAX_DENSE_COLUMNS or group_count == 1:
        cells = row_groups.astype(int) * column_count + columns
        return np.bincount(cells, minlength=group_count * column_count).reshape(group_count, -1)
    from scipy import sparse  # A training job selects checkpoints without it.

    indices = row_groups, columns
    return sparse.csr_array((np.ones(len(columns)), indices), (group_count, column_count))


def count_labels(examples: Examples, predicted: Codes) -> Any:
    """Return each label's correct, gold and predicted rows, with shape [groups, 3 * labels]."""
    gold, group, label_count = examples.gold.astype(int), examples.group, examples.label_count
    is_correct = gold == predicted
    columns = gold[is_correct], gold + label_count, predicted.astype(int) + 2 * label_count
    row_groups = np.concatenate([group[is_correct], group, group])
    return _tabulate(examples, row_groups, np.concatenate(columns), 3 * label_count)


def count_slice_rows(examples: Examples, predicted: Codes) -> Any:
    """Return each slice's wrong and correct rows, with shape [groups, slices * 2]."""
    slice_indices, rows = np.nonzero(np.asarray(examples.slice_masks))
    columns = 2 * slice_indices + (predicted == examples.gold)[rows]
    return _tabulate(examples, examples.group[rows], columns, 2 * len(examples.slice_masks))


def compute_slice_accuracies(totals: Floats) -> Floats:
    """Return the [..., slices] accuracies of `count_slice_rows` totals. An empty slice has 1."""
    wrong_counts, correct_counts = totals[..., 0::2], totals[..., 1::2]
    return 1 - wrong_counts / np.maximum(wrong_counts + correct_counts, 1)


def count_worst_slice_groups(examples: Examples, totals: Floats) -> int:
    """Return the group count of the smallest slice that is the worst in any run."""
    worst_indices = {*compute_slice_accuracies(totals).argmin(axis=-1).tolist()}
    return min(examples.count_groups(examples.slice_masks[index]) for index in worst_indices)


def sum_log_loss(examples: Examples, log_probabilities: Floats) -> Floats:
    """Return each group's negative log-likelihood and row count, with shape [groups, 2]."""
    return sum_by_group(examples, -log_probabilities[np.arange(len(examples.gold)), examples.gold])


def _list_ranked_labels(examples: Examples) -> list[int]:
    """Return the positive label, or else every gold label."""
    if examples.positive is not None:
        return [examples.positive]
    return list(np.flatnonzero(np.bincount(examples.gold)).tolist())


def sum_auroc(examples: Examples, log_probabilities: Floats) -> Floats:
    """Return each group's sum of AUROC pseudovalues and its row count, with shape [groups, 2]."""
    labels = _list_ranked_labels(examples)
    total = np.zeros(len(examples.gold))
    for label in labels:
        total += compute_auroc_pseudovalues(log_probabilities[:, label], examples.gold == label)
    return sum_by_group(examples, total / len(labels))


def count_auroc_groups(examples: Examples, _totals: Floats) -> int:
    """Return the Satterthwaite degrees of freedom over the classes, which a rare one limits."""
    masks = [examples.gold == label for label in _list_ranked_labels(examples)]
    sizes = np.array(
        [examples.count_groups(mask) for mask in (masks if masks[1:] else [masks[0], ~masks[0]])],
        float,
    )
    return round(float((1 / sizes).sum() ** 2 / (1 / sizes**3).sum()))
