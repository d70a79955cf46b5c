"""Collect the evidence of `compare` for the validity checks."""

from collections.abc import Sequence

import numpy as np

from cnli_study.checks.evidence import ArmRuns, Evidence, MissingSamples, Runs
from cnli_study.comparing.alignment import AlignedOutcomes
from cnli_study.domain.outcomes import Outcomes
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.failures import is_constant
from cnli_study.stats.verdicts import Comparison


def _classify_runs(outcomes: Outcomes, arm: str) -> list[str]:
    """Return `collapsed` for each run of `arm` with nearly constant predictions, or else `ok`."""
    can_collapse = outcomes.labels and not is_constant(outcomes.gold)
    return [
        "collapsed" if can_collapse and is_constant(outcomes.predicted[index]) else "ok"
        for index in np.flatnonzero(outcomes.get_arm_mask(arm))
    ]


def _compute_mean_score(outcomes: Outcomes, arm: str, slice_name: str) -> float:
    return sum(
        weight * float(outcomes.predicted[np.ix_(outcomes.get_arm_mask(arm), mask)].mean())
        for mask, weight in outcomes.get_weighted_slices(slice_name)
    )


def _describe_missing_samples(
    aligned: AlignedOutcomes, arms: tuple[str, str], slice_name: str
) -> MissingSamples | None:
    """Return the bounds of the missing samples' effect on a slice, or None if it has none."""
    if not aligned.imputed_outcomes:
        return None
    (arm, baseline), (lowest, highest) = arms, aligned.imputed_outcomes
    slice_mask = lowest.get_slice_mask(slice_name)
    if (lowest.predicted == highest.predicted)[:, slice_mask].all():
        return None

    def compute_difference(arm_outcomes: Outcomes, baseline_outcomes: Outcomes) -> float:
        return _compute_mean_score(arm_outcomes, arm, slice_name) - _compute_mean_score(
            baseline_outcomes, baseline, slice_name
        )

    difference = compute_difference(aligned.outcomes, aligned.outcomes)
    return MissingSamples(
        aligned.error_counts,
        1 - float(aligned.outcomes.get_slice_mask(slice_name).sum() / slice_mask.sum()),
        compute_difference(lowest, highest) - difference,
        compute_difference(highest, lowest) - difference,
    )


def build_evidence(
    arms: tuple[str, str],
    comparison: Comparison,
    evaluator: EndpointEvaluator,
    aligned: AlignedOutcomes,
    all_outcomes: Sequence[Outcomes],
) -> Evidence:
    """Return the evidence on `comparison` of the arm and the baseline in `arms`.

    `aligned` is the suite that `evaluator` scores, and `all_outcomes` has every suite.
    """
    runs = Runs(
        comparison,
        {
            arm: ArmRuns(
                _classify_runs(aligned.outcomes, arm),
                learner={"their `model`": frozenset({aligned.models[arm]})}
                if arm in aligned.models
                else {},
                shared_model=aligned.shared_models.get(arm),
            )
            for arm in arms
        },
        evaluator.checked_outcomes,
        all_outcomes,
        evaluator.repeated_runs,
        _describe_missing_samples(aligned, arms, evaluator.slice_name),
        label_permutation=aligned.label_permutation,
    )
    return Evidence(*arms, known_runs=runs)
