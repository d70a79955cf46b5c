"""Simulate prior matching: interval coverage, and how often label bias is reported as skill.

A run's logit for a label is a sum of normal effects, plus its skill if that label is gold, plus
its label bias. The first suite has a slice with one gold label. A second suite shares half of its
examples, which tests the intervals of an average.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.common import save_results
from cnli_study.base.files import Json
from cnli_study.domain.outcomes import OVERALL_SLICE, Outcomes, RunId
from cnli_study.stats.alpha_spending import ALPHA
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.prior_matching import match_label_prior
from cnli_study.stats.scores import Codes, Floats
from cnli_study.stats.verdicts import Comparison, compute_family_alphas

_LABELS, _GROUP_COUNT, _GROUP_SIZE, _RESAMPLE_COUNT = ("a", "b", "c"), 300, 3, 200
# The standard deviations, in logits, of a run's skill and label bias, and of a group's easiness.
_RUN_SKILL_STD, _RUN_BIAS_STD, _GROUP_STD = 0.04, 0.2, 0.5
# The standard deviations of each logit's effects: per example, per arm and example, and residual.
_EXAMPLE_STD, _ARM_BY_EXAMPLE_STD, _RESIDUAL_STD = 0.7, 0.25, 0.5
_ARM_LABEL_BIAS, _BASELINE_SKILL = np.array([0, -0.5, 0.5]), 1.0
_ONE_LABEL_SLICE = "one label"


def _build_outcomes(logits: Floats, gold: Codes, group: Codes, runs: list[RunId]) -> Outcomes:
    """Return one suite's outcomes, with two slices, from [runs, rows, labels] `logits`."""
    prior_matched = np.array(
        [match_label_prior(run_logits, gold, np.arange(3)) for run_logits in logits]
    )
    slices = {_ONE_LABEL_SLICE: (gold == 2) & (group % 2 == 0), "mixed": group % 2 == 1}
    return Outcomes(
        runs,
        gold,
        logits.argmax(2),
        group,
        slices,
        labels=_LABELS,
        prior_matched_predictions=prior_matched,
    )


def _simulate_endpoints(
    skill_gain: float, trial_count: int, group_count: int, rng: np.random.Generator
) -> dict[str, EndpointEvaluator]:
    """Simulate a study, and return evaluators for the first suite, its slices and the average.

    The arm has a label bias, and its skill exceeds the baseline's by `skill_gain` logits.
    """
    group = np.repeat(np.arange(group_count + group_count // 2), _GROUP_SIZE)
    gold, shape = rng.integers(3, size=len(group)), (2, trial_count, len(group), 3)
    skill = (
        _BASELINE_SKILL
        + np.array([skill_gain, 0])[:, None, None]
        + rng.normal(0, _RUN_SKILL_STD, (2, trial_count, 1))
    )
    skill = skill + rng.normal(0, _GROUP_STD, group.max() + 1)[group]
    logits = skill[..., None] * np.eye(3)[gold] + rng.normal(0, _EXAMPLE_STD, shape[2:])
    logits += rng.normal(0, _ARM_BY_EXAMPLE_STD, (2, 1, *shape[2:])) + rng.normal(
        0, _RESIDUAL_STD, shape
    )
    logits += rng.normal(0, _RUN_BIAS_STD, (2, trial_count, 1, 3))
    logits[0] += _ARM_LABEL_BIAS
    logits = logits.reshape(-1, *shape[2:])
    runs = [
        RunId(arm, arm, str(trial)) for arm in ("arm", "baseline") for trial in range(trial_count)
    ]
    suite_masks = group < group_count, group >= group_count // 2
    suites = [
        _build_outcomes(logits[:, mask], gold[mask], group[mask], runs) for mask in suite_masks
    ]
    evaluator = EndpointEvaluator(
        METRICS["accuracy"], suites[:1], resample_count=_RESAMPLE_COUNT, seed_parts=(rng.random(),)
    )
    return {
        **{
            name: replace(evaluator, slice_name=name) for name in (OVERALL_SLICE, *suites[0].slices)
        },
        "average": replace(
            evaluator, suites=suites, shared_groups=[group[mask] for mask in suite_masks]
        ),
    }


def _compare_with_baseline(evaluator: EndpointEvaluator) -> Comparison:
    return evaluator.compare_arms("arm", "baseline", "mean", 0.01)


@cache
def _estimate_true_differences(skill_gain: float) -> tuple[float, float]:
    """Return the raw and prior-matched accuracy differences, from 9 million predictions per arm."""
    rng = np.random.default_rng(0)
    suites = (
        _simulate_endpoints(skill_gain, 1, 1_000, rng)[OVERALL_SLICE].suites[0]
        for _ in range(3_000)
    )
    accuracies = [
        (np.array([outcomes.predicted, outcomes.prior_matched_predictions]) == outcomes.gold).mean(
            axis=2
        )
        for outcomes in suites
    ]
    mean_accuracies = np.mean(accuracies, axis=0)
    raw_difference, prior_matched_difference = mean_accuracies[:, 0] - mean_accuracies[:, 1]
    return float(raw_difference), float(prior_matched_difference)


def measure_coverage(skill_gain: float, trial_count: int, study_count: int) -> Json:
    """Return the coverage of the prior-matched 95% intervals, and of the raw one of the average.

    After prior matching the labels are symmetric, so a slice with one gold label has the same true
    difference as the suite.
    """
    rng, study_rows = np.random.default_rng([1, trial_count]), []
    raw_difference, prior_matched_difference = _estimate_true_differences(skill_gain)
    for _ in range(study_count):
        evaluators = _simulate_endpoints(skill_gain, trial_count, _GROUP_COUNT, rng)
        contrast_results = {
            name: _compare_with_baseline(evaluator).compute_result(ALPHA)
            for name, evaluator in evaluators.items()
            if name != "mixed"
        }
        is_covered = {
            f"levelled, {name}": (
                result.prior_matched_low <= prior_matched_difference <= result.prior_matched_high
            )
            for name, result in contrast_results.items()
        }
        average = contrast_results["average"]
        study_rows.append(
            is_covered | {"plain, average": average.low <= raw_difference <= average.high}
        )
    return {
        name: round(float(np.mean([row[name] for row in study_rows])), 3) for name in study_rows[0]
    }


def measure_false_positive_rates(trial_count: int, study_count: int) -> Json:
    """Return how often a difference is reported if the arms differ only in label bias.

    The entire first suite is the primary endpoint, and the other endpoints form one family.
    """
    rng, study_rows = np.random.default_rng([2, trial_count]), []
    for _ in range(study_count):
        primary, *family = map(
            _compare_with_baseline,
            _simulate_endpoints(0.0, trial_count, _GROUP_COUNT, rng).values(),
        )
        secondary_results = [
            comparison.compute_result(ALPHA, *compute_family_alphas(family, ALPHA))
            for comparison in family
        ]
        study_rows.append(
            {
                "primary": primary.compute_result(ALPHA).prior_matching_outcome == "yes",
                "any other row": any(
                    result.prior_matching_outcome == "yes" for result in secondary_results
                ),
                "one label, levelled": secondary_results[0].prior_matching_outcome == "yes",
                "one label, by accuracy": secondary_results[0].low_adjusted > 0,
            }
        )
    return {
        name: round(float(np.mean([row[name] for row in study_rows])), 3) for name in study_rows[0]
    }


def main(study_count: int = 1000) -> None:
    """Run both simulations at each trial count, and save the results as lean.json."""
    cells = []
    for trial_count in (3, 5, 12):
        cells.append(
            {
                "trials": trial_count,
                "coverage": measure_coverage(0.15, trial_count, study_count),
                "false": measure_false_positive_rates(trial_count, study_count),
            }
        )
        print(cells[-1], flush=True)
    save_results(
        "lean",
        {
            "studies_per_cell": study_count,
            "true_differences": _estimate_true_differences(0.15),
            "cells": cells,
        },
    )


if __name__ == "__main__":
    main()
