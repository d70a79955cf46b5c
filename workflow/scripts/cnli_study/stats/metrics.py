"""Declare each metric as a function of counts that are additive over groups.

A bootstrap resample is therefore a matrix product of group weights and counts. To add a metric,
add an entry to `METRICS`.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnli_study.stats import counts, scores
from cnli_study.stats.counts import Examples
from cnli_study.stats.scores import Codes, Floats


class MetricInput(Enum):
    """The outputs of a run that a metric reads."""

    # Label codes with shape [rows], as the run predicts them or after prior matching.
    PREDICTIONS = auto()
    PRIOR_MATCHED_PREDICTIONS = auto()
    # Shape [rows, labels].
    LOG_PROBABILITIES = auto()
    # The numbers that a learner returns under the metric's name, with shape [rows].
    SCORES = auto()


LABEL_INPUTS = MetricInput.PREDICTIONS, MetricInput.PRIOR_MATCHED_PREDICTIONS


def _compute_mean(totals: Floats) -> Floats:
    return totals[..., 0] / totals[..., 1]


@dataclass(frozen=True)
class Metric:
    """How a metric is computed and displayed."""

    title: str
    input: MetricInput
    # This takes the examples and one run's outputs on them. It returns dense or sparse counts
    # with shape [groups, statistics].
    compute_counts: Callable[[Examples, Any], Floats]
    # This converts totals with shape [..., statistics] to scores with shape [...]. The default
    # divides a sum by a row count, as `counts.sum_by_group` returns them.
    compute_score: Callable[[Floats], Floats] = _compute_mean
    _: KW_ONLY
    # The minimum and maximum score, or None if the metric is unbounded.
    bounds: tuple[float, float] | None = (0.0, 1.0)
    higher_is_better: bool = True
    # Whether scores are displayed as percentages, and differences as percentage points.
    is_proportion: bool = True
    # The study key that sets the margin. Its default is in config.yaml.
    margin_key: str = "margin"
    # A definition for readers who do not know the title.
    description: str = ""
    # Whether the metric scores groups instead of rows.
    is_group_level: bool = False
    # Whether the metric reads `Examples.slice_masks`.
    uses_slices: bool = False
    # Whether it is undefined or misleading on rows that have only one class.
    needs_two_classes: bool = False
    # Whether it reads `Examples.positive`, if the suite has a positive label.
    uses_positive: bool = False
    # If set, it needs a positive label, and scores only the rows whose gold label is positive
    # (True) or is not (False). Its predictions are never prior-matched.
    scored_class: bool | None = None
    # This takes the examples and the [runs, statistics] totals. It returns the number of groups
    # that the score effectively rests on, if that can be far fewer than all.
    count_effective_groups: Callable[[Examples, Floats], int] | None = None
    # A bound on the score's bias, as a multiple of its bootstrap estimate.
    bias_factor: float = 0.0

    @property
    def display_scale(self) -> int:
        """The factor that converts a score to its displayed value."""
        return 100 if self.is_proportion else 1

    @property
    def has_slices(self) -> bool:
        """Whether the metric is also reported for each slice. A slice can split a group."""
        return not (self.is_group_level or self.uses_slices)

    @property
    def is_prior_matched(self) -> bool:
        """Whether the metric's own input is the prior-matched predictions."""
        return self.input is MetricInput.PRIOR_MATCHED_PREDICTIONS

    @property
    def needs_logits(self) -> bool:
        """Whether the metric's input is computed from logits."""
        return self.input in (MetricInput.PRIOR_MATCHED_PREDICTIONS, MetricInput.LOG_PROBABILITIES)

    @property
    def supports_prior_matching(self) -> bool:
        """Whether a difference in the metric is also computed from prior-matched predictions."""
        return self.input in LABEL_INPUTS and self.scored_class is None

    def select_rows(self, gold: Codes, positive: int | None) -> NDArray[np.bool_]:
        """Return a mask of the scored rows of `gold`, which has none if the metric is undefined."""
        classes = gold == positive if self.uses_positive and positive is not None else gold
        if self.scored_class is not None:
            return np.asarray(classes == self.scored_class)
        is_defined = not self.needs_two_classes or (classes != classes[:1]).any()
        return np.full(len(gold), is_defined)


def build_score_metric(title: str, higher_is_better: bool, is_proportion: bool = False) -> Metric:
    """Return the metric that averages per-example scores. Only a proportion has bounds."""
    return Metric(
        title,
        MetricInput.SCORES,
        counts.sum_by_group,
        bounds=(0.0, 1.0) if is_proportion else None,
        higher_is_better=higher_is_better,
        is_proportion=is_proportion,
    )


METRICS = {
    "accuracy": Metric("accuracy", MetricInput.PREDICTIONS, counts.count_correct_rows),
    "levelled_accuracy": Metric(
        "prior-matched accuracy", MetricInput.PRIOR_MATCHED_PREDICTIONS, counts.count_correct_rows
    ),
    "r3": Metric(
        "R3",
        MetricInput.PREDICTIONS,
        counts.count_labels,
        scores.compute_matthews_correlation,
        bounds=(-1.0, 1.0),
        is_proportion=False,
        margin_key="margin_r3",
        description="a correlation with the gold labels",
        needs_two_classes=True,
    ),
    "consistency": Metric(
        "group consistency",
        MetricInput.PREDICTIONS,
        counts.count_correct_groups,
        is_group_level=True,
        description="the percentage of groups in which every prediction is correct",
    ),
    "macro_f1": Metric(
        "macro-F1",
        MetricInput.PREDICTIONS,
        counts.count_labels,
        scores.compute_macro_f1,
        needs_two_classes=True,
    ),
    "auroc": Metric(
        "AUROC",
        MetricInput.LOG_PROBABILITIES,
        counts.sum_auroc,
        is_proportion=False,
        description="the area under the ROC curve, of one label against the rest",
        needs_two_classes=True,
        uses_positive=True,
        count_effective_groups=counts.count_auroc_groups,
    ),
    "log_loss": Metric(
        "log loss",
        MetricInput.LOG_PROBABILITIES,
        counts.sum_log_loss,
        bounds=None,
        higher_is_better=False,
        is_proportion=False,
        description="the negative log-probability of the gold label, where lower is better",
    ),
    "recall": Metric(
        "recall",
        MetricInput.PREDICTIONS,
        counts.count_positive_predictions,
        description="the percentage of positive examples that are predicted as positive",
        uses_positive=True,
        scored_class=True,
    ),
    "false_positive_rate": Metric(
        "false-positive rate",
        MetricInput.PREDICTIONS,
        counts.count_positive_predictions,
        higher_is_better=False,
        description="the percentage of other examples predicted as positive, where lower is better",
        uses_positive=True,
        scored_class=False,
    ),
    "worst_slice_accuracy": Metric(
        "worst-slice accuracy",
        MetricInput.PREDICTIONS,
        counts.count_slice_rows,
        lambda totals: counts.compute_slice_accuracies(totals).min(axis=-1),
        description="a run's lowest accuracy over the test set's slices",
        uses_slices=True,
        count_effective_groups=counts.count_worst_slice_groups,
        # If slices tie, the bootstrap finds sqrt(2) - 1 of the minimum's bias on average.
        bias_factor=1 / (math.sqrt(2) - 1),
    ),
}


def get_metric(name: str, lower_is_better: bool | None = None) -> Metric:
    """Return the entry of `METRICS` for `name`, or else the mean of the score with that name.

    By default, a score is lower-is-better if its name ends in `loss`.
    """
    if lower_is_better is None:
        lower_is_better = name.lower().endswith("loss")
    return METRICS.get(name) or build_score_metric(name, not lower_is_better)
