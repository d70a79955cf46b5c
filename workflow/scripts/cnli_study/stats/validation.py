"""Score a checkpoint's logits on validation rows, to select among checkpoints."""

import sys

import numpy as np

from cnli_study.base.errors import StudyError
from cnli_study.domain.tasks import Task
from cnli_study.stats.counts import Examples
from cnli_study.stats.metrics import Metric, MetricInput
from cnli_study.stats.probabilities import compute_log_probabilities
from cnli_study.stats.scores import Codes, Floats


def compute_validation_score(
    metric: Metric, logits: Floats, gold: Codes, task: Task, positive: int | None
) -> float:
    """Return the score of the [rows, labels] `logits`. Each gold label counts as a slice.

    A checkpoint with non-finite logits gets the worst score, so that it cannot be selected for
    matching labels by chance.

    Raises:
        StudyError: If the metric needs a class that `gold` lacks.
    """
    rows = metric.select_rows(gold, positive)
    if not rows.any() and metric.uses_positive:
        raise StudyError(
            f"A validation set lacks a label that {metric.title} needs. Use more validation rows, "
            "or another `selection_metric`."
        )
    if not np.isfinite(logits).all():
        bounds = metric.bounds or (-sys.float_info.max, sys.float_info.max)
        return bounds[not metric.higher_is_better]
    label_codes, label_count = np.array(task.map_label_codes(gold)), len(task.all_labels)
    if rows.any():
        logits, gold = logits[rows], gold[rows]
    outputs = (
        compute_log_probabilities(logits, label_codes, label_count)
        if metric.input is MetricInput.LOG_PROBABILITIES
        else label_codes[logits.argmax(axis=1)]
    )
    slice_masks = [gold == label for label in np.unique(gold)] if metric.uses_slices else []
    examples = Examples(gold, np.zeros(len(gold), int), label_count + 1, positive, slice_masks)
    return float(metric.compute_score(metric.compute_counts(examples, outputs).astype(float)[0]))
