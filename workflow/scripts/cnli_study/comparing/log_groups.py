"""Determine the slices of a suite of logs, and how the tool weighted them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cnli_study.base.errors import StudyError
from cnli_study.comparing.evaluation_log import EvaluationLog, matches_reported
from cnli_study.domain.outcomes import OVERALL_SLICE, Outcomes


@dataclass(frozen=True)
class SliceStructure:
    """How a suite and its subgroups consist of the values in the table's `slice` column."""

    # By subgroup: the slices that it contains.
    subgroups: dict[str, list[str]] = field(default_factory=dict)
    # By subgroup or `OVERALL_SLICE`, unless its score is the mean over its examples: the relative
    # weight of each slice's mean.
    weights: dict[str, dict[str, float]] = field(default_factory=dict)

    def apply_to(self, outcomes: Outcomes) -> Outcomes:
        """Return `outcomes` with the subgroups and weights, less any slice that has no examples."""
        subgroup_masks = {
            name: np.any(masks, axis=0)
            for name, members in sorted(self.subgroups.items())
            if (masks := [outcomes.slices[key] for key in members if key in outcomes.slices])
        }
        slice_weights = {
            name: {key: weight for key, weight in weights.items() if key in outcomes.slices}
            for name, weights in self.weights.items()
        }
        return replace(
            outcomes, slices=subgroup_masks | outcomes.slices, slice_weights=slice_weights
        )


def to_slice_name(name: str) -> str:
    """Return the name of a subtask as a slice, which is lowercase and is never `OVERALL_SLICE`."""
    return f"{OVERALL_SLICE} (subset)" if name.lower() == OVERALL_SLICE else name.lower()


def _compute_group_score(log: EvaluationLog, score_name: str, by_size: bool) -> float:
    """Return the mean of a group's tasks at any depth, as the harness computes it."""
    task_logs = log.find_task_logs(score_name)
    weights = [_get_task_weight(task_log, by_size) for task_log in task_logs]
    means = [task_log.scores[score_name].recomputed for task_log in task_logs]
    return sum(
        weight * (math.nan if mean is None else mean)
        for weight, mean in zip(weights, means, strict=True)
    ) / (sum(weights) or math.nan)


def _get_task_weight(log: EvaluationLog, by_size: bool) -> float:
    return (log.reported_sample_count or len(log.samples)) if by_size else 1


def _infer_weight_by_size(logs: Sequence[EvaluationLog], score_name: str) -> bool:
    """Return the `weight_by_size` that reproduces a group's score in all runs.

    The harness does not log that setting.

    Raises:
        StudyError: Neither value does.
    """
    candidates = [True, False]
    for log in logs:
        reported = log.scores[score_name].reported
        reported = math.nan if reported is None else reported
        scores = {by_size: _compute_group_score(log, score_name, by_size) for by_size in candidates}
        candidates = [key for key, score in scores.items() if matches_reported(score, reported)]
        if not candidates:
            alternatives = " and ".join(
                f"{score:.4f} with `weight_by_size: {str(by_size).lower()}`"
                for by_size, score in scores.items()
            )
            raise StudyError(
                f"{log.path}: the tool reported {reported:.4f} for `{score_name}` of {log.task}, "
                f"but its subtasks give {alternatives}. Evaluate every run with the same group, "
                "or choose subtasks with --suite."
            )
    return candidates[0]


def build_slice_structure(logs: Sequence[EvaluationLog], score_name: str) -> SliceStructure:
    """Return the structure of the task or group of which `logs` are the runs.

    Raises:
        StudyError: The score of a group is not a mean of its tasks' scores.
    """
    structure, suite = SliceStructure(), logs[0]
    if suite.scores[score_name].averages_slices:
        structure.weights[OVERALL_SLICE] = {
            to_slice_name(sample.slice): 1 for sample in suite.samples
        }
    descendants = [part for log in logs for part in log.iterate_descendants()]
    for group in suite.iterate_descendants():
        if not group.members or score_name not in group.scores:
            continue
        runs = [log for log in descendants if log.task == group.task and score_name in log.scores]
        by_size = _infer_weight_by_size(runs, score_name)
        weights = {
            to_slice_name(log.task): _get_task_weight(log, by_size)
            for log in group.find_task_logs(score_name)
        }
        name = OVERALL_SLICE if group is suite else to_slice_name(group.task)
        if group is not suite:
            structure.subgroups[name] = list(weights)
        # The harness's size of a task includes the documents that a score omits.
        if not by_size or any(
            log.scores[score_name].omitted_ids for log in group.find_task_logs(score_name)
        ):
            structure.weights[name] = weights
    return structure
