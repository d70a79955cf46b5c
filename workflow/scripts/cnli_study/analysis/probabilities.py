"""Load the runs' log-probabilities, which only some metrics need and which take much memory."""

import numpy as np
from numpy.typing import NDArray

from cnli_study.analysis.predictions import SuiteOutcomes
from cnli_study.base.errors import StudyError
from cnli_study.stats.probabilities import (
    Probabilities,
    build_probabilities,
    check_not_probabilities,
    compute_log_probabilities,
)


def load_log_probabilities(
    outcomes: SuiteOutcomes, metric_name: str
) -> tuple[Probabilities, NDArray[np.bool_]]:
    """Return the runs' probabilities, and a [runs, rows] mask of the undefined rows.

    A row with a non-finite logit is undefined, and gets equal logits.

    Raises:
        StudyError: If a run has no logits, or has probabilities in their place.
    """
    task, log_probabilities, undefined_masks = outcomes.suite.data.task, [], []
    label_codes = np.array(task.map_label_codes(outcomes.gold))
    for run, load_outputs in zip(outcomes.runs, outcomes.output_loaders, strict=True):
        subject = f"`{metric_name}` on {outcomes.suite.name}"
        if (logits := load_outputs().logits) is None:
            raise StudyError(
                f"{subject} needs logits, but the run {run.train_set}/{run.trial} has none. A "
                f"command must write {', '.join(task.logit_columns[:3])} and so on, and a bundle "
                "must be exported with that metric or with --logits. Otherwise remove the metric. "
                "The runs remain stored."
            )
        is_undefined = ~np.isfinite(logits).all(axis=1)
        if is_undefined.any():
            logits = np.where(is_undefined[:, None], 0, logits)
        check_not_probabilities(logits, subject)
        log_probabilities.append(
            compute_log_probabilities(logits, label_codes, len(task.all_labels))
        )
        undefined_masks.append(is_undefined)
    return build_probabilities(outcomes, log_probabilities), np.stack(undefined_masks)
