"""Simulate the interval coverage of the metrics of probabilities, error rates and slices.

A run's logit for the positive label is its skill, signed by the gold label, plus normal effects of
the example (shared by both arms), of the arm on the example, and of the run on the example. Each
metric's true value therefore has a closed form, apart from the mean over runs.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import ndtr

from benchmarks.common import save_results
from cnli_study.base.files import Json
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.stats.alpha_spending import ALPHA
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.probabilities import Probabilities, compute_log_probabilities
from cnli_study.stats.scores import Floats

_EXAMPLE_STD, _ARM_STD, _RESIDUAL_STD, _RUN_STD = 0.8, 0.4, 0.5, 0.04
_LOGIT_STD = float(np.linalg.norm([_EXAMPLE_STD, _ARM_STD, _RESIDUAL_STD]))
_ARMS, _RESAMPLE_COUNT = ("arm", "baseline"), 200
_CLASS_METRICS = ("auroc", "log_loss", "recall", "false_positive_rate")


@dataclass(frozen=True)
class MetricScenario:
    """A test set with two labels, and the mean skill of both arms on each of its slices."""

    metrics: tuple[str, ...]
    row_count: int
    positive_share: float = 0.5
    arm_skills: tuple[float, ...] = (0.9,)
    baseline_skills: tuple[float, ...] = (0.8,)


def _build_slice_scenario(arm_skills: list[float], baseline_skills: list[float]) -> MetricScenario:
    row_count = 100 * len(arm_skills)
    return MetricScenario(
        ("worst_slice_accuracy",), row_count, 0.5, tuple(arm_skills), tuple(baseline_skills)
    )


SCENARIOS = {
    "balanced": MetricScenario(_CLASS_METRICS, 600),
    "2% positive": MetricScenario(_CLASS_METRICS, 1_500, 0.02),
    "one worst slice": _build_slice_scenario([0.3, *[1.0] * 5], [0.2, *[1.0] * 5]),
    "6 slices tie in both arms": _build_slice_scenario([0.6] * 6, [0.5] * 6),
    "6 slices tie in one arm": _build_slice_scenario([0.6] * 6, [0.5, *[1.5] * 5]),
    "15 slices tie in one arm": _build_slice_scenario([0.6] * 15, [0.5, *[1.5] * 14]),
}


def compute_true_score(metric: str, skills: tuple[float, ...]) -> float:
    """Return the mean over runs of the score on infinitely many examples, by quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    weights = weights / weights.sum()
    run_skills = min(skills) + _RUN_STD * nodes
    run_scores: dict[str, Floats] = {
        "auroc": ndtr(np.sqrt(2) * run_skills / _LOGIT_STD),
        "log_loss": np.logaddexp(0, -run_skills[:, None] - _LOGIT_STD * nodes) @ weights,
        "false_positive_rate": ndtr(-run_skills / _LOGIT_STD),
    }
    return float(run_scores.get(metric, ndtr(run_skills / _LOGIT_STD)) @ weights)


def _simulate_study(
    scenario: MetricScenario, trial_count: int, rng: np.random.Generator
) -> tuple[Outcomes, list[Floats]]:
    """Return the outcomes of both arms' runs, and each run's log-probabilities."""
    row_count, slice_count = scenario.row_count, len(scenario.arm_skills)
    gold = (rng.random(row_count) < scenario.positive_share).astype(int)
    slice_indices = np.arange(row_count) % slice_count
    skills = np.array([scenario.arm_skills, scenario.baseline_skills])[:, None, slice_indices]
    skills = skills + rng.normal(0, _RUN_STD, (2, trial_count, 1))
    logits = (
        (2 * gold - 1) * skills
        + rng.normal(0, _EXAMPLE_STD, row_count)
        + rng.normal(0, _ARM_STD, (2, 1, row_count))
        + rng.normal(0, _RESIDUAL_STD, skills.shape)
    ).ravel()
    log_probabilities = compute_log_probabilities(np.c_[0 * logits, logits], np.arange(2), 2)
    outcomes = Outcomes(
        [RunId(arm, arm, str(trial)) for arm, trial in product(_ARMS, range(trial_count))],
        gold,
        (logits > 0).astype(int).reshape(-1, row_count),
        np.arange(row_count),
        {str(index): slice_indices == index for index in range(slice_count)},
        labels=("negative", "positive"),
        positive=1,
    )
    return outcomes, np.split(log_probabilities, 2 * trial_count)


def measure_coverage(scenario: MetricScenario, trial_count: int, study_count: int) -> Json:
    """Return the coverage of each metric's 95% interval for the mean paired difference."""
    rng, covered_counts = (
        np.random.default_rng([7, trial_count]),
        dict.fromkeys(scenario.metrics, 0),
    )
    true_differences = {
        name: compute_true_score(name, scenario.arm_skills)
        - compute_true_score(name, scenario.baseline_skills)
        for name in scenario.metrics
    }
    for study_index in range(study_count):
        outcomes, log_probabilities = _simulate_study(scenario, trial_count, rng)
        for name, true_difference in true_differences.items():
            evaluator = EndpointEvaluator(
                METRICS[name],
                [outcomes],
                resample_count=_RESAMPLE_COUNT,
                seed_parts=(study_index,),
                probabilities=[Probabilities(log_probabilities, outcomes)]
                if METRICS[name].needs_logits
                else (),
            )
            result = evaluator.compare_arms(*_ARMS, "mean", 0.01).compute_result(ALPHA)
            covered_counts[name] += result.low <= true_difference <= result.high
    return {name: round(count / study_count, 3) for name, count in covered_counts.items()}


def main(study_count: int = 1000) -> None:
    """Run every simulation, print each result, and save them as metric_coverage.json."""
    cells = []
    for (name, scenario), trial_count in product(SCENARIOS.items(), (3, 5, 20)):
        coverage = measure_coverage(scenario, trial_count, study_count)
        cells.append({"scenario": name, "trials": trial_count, "coverage": coverage})
        print(cells[-1], flush=True)
    save_results("metric_coverage", {"studies_per_cell": study_count, "cells": cells})


if __name__ == "__main__":
    main()
