"""Measure `compare` on per-example scores: its interval coverage, and its time on 2 million."""

import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import measure_command, save_results
from cnli_study.base.files import Json
from cnli_study.comparing.alignment import AlignedOutcomes
from cnli_study.comparing.verdicts import ComparisonSuite, ContrastSpec, judge_suites
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.stats.metrics import build_score_metric
from cnli_study.stats.scores import Floats

# A score is a transform of a latent value: the arm's mean, plus normal effects with these standard
# deviations.
_RUN_STD, _EXAMPLE_STD, _ARM_BY_EXAMPLE_STD, _RESIDUAL_STD = 0.06, 0.9, 0.3, 0.6
_LATENT_MEANS, _EXAMPLE_COUNT = (0.1, 0.0), 300
SCORE_TRANSFORMS: dict[str, Callable[[Floats], Floats]] = {
    "0 or 1": lambda latent: (latent > 0).astype(float),
    "rating from 1 to 5": lambda latent: np.clip(np.round(3.5 + latent), 1, 5),
    "heavy-tailed loss": lambda latent: np.exp(-1.3 * latent),
}


@cache
def _compute_true_difference(score_kind: str) -> float:
    """Return the arms' difference in expected score, by numerical integration."""
    z = np.linspace(-10, 10, 400_001)
    weights = np.exp(-(z**2) / 2)
    total_std = np.linalg.norm([_RUN_STD, _EXAMPLE_STD, _ARM_BY_EXAMPLE_STD, _RESIDUAL_STD])
    arm_score, baseline_score = (
        np.average(SCORE_TRANSFORMS[score_kind](mean + total_std * z), weights=weights)
        for mean in _LATENT_MEANS
    )
    return float(arm_score - baseline_score)


def _simulate_scores(
    score_kind: str, trial_count: int, example_count: int, rng: np.random.Generator
) -> Floats:
    """Return the scores of two arms, with shape [arms, trials, examples]."""
    run_means = np.reshape(_LATENT_MEANS, (2, 1, 1)) + rng.normal(0, _RUN_STD, (2, trial_count, 1))
    example_effects = rng.normal(0, _EXAMPLE_STD, example_count) + rng.normal(
        0, _ARM_BY_EXAMPLE_STD, (2, 1, example_count)
    )
    return SCORE_TRANSFORMS[score_kind](
        run_means + example_effects + rng.normal(0, _RESIDUAL_STD, (2, trial_count, example_count))
    )


def measure_coverage(score_kind: str, trial_count: int, study_count: int) -> float:
    """Return the fraction of simulated studies whose 95% interval contains the true difference.

    `score_kind` is a key of `SCORE_TRANSFORMS`.
    """
    rng, covered_count = np.random.default_rng(trial_count), 0
    runs = [RunId(arm, "", str(trial)) for arm in "ab" for trial in range(trial_count)]
    for _ in range(study_count):
        scores = _simulate_scores(score_kind, trial_count, _EXAMPLE_COUNT, rng).reshape(
            len(runs), -1
        )
        outcomes = Outcomes(runs, np.zeros(_EXAMPLE_COUNT), scores, np.arange(_EXAMPLE_COUNT), {})
        metric = build_score_metric("score", True, bool(scores.max() <= 1))
        suite = ComparisonSuite("", AlignedOutcomes(outcomes, []), score_kind, metric, 0.1)
        result, _ = judge_suites([suite], ContrastSpec("a", "b", "mean", 200), [])
        low, high = result["low"], result["high"]
        assert low is not None
        assert high is not None
        covered_count += low <= _compute_true_difference(score_kind) <= high
    return covered_count / study_count


def _measure_large_comparison() -> Json:
    """Return the time and peak memory of `compare` on a CSV file with 2 million scores."""
    scores = _simulate_scores("heavy-tailed loss", 10, 100_000, np.random.default_rng(0))
    arm, run, row = np.indices(scores.shape).reshape(3, -1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        table = pd.DataFrame({"arm": arm, "run": run, "id": row, "score": scores.ravel()})
        table.to_csv(Path(temporary_directory, "scores.csv"), index=False)
        arguments = "compare scores.csv --arm 0 --baseline 1 --margin 0.1".split()
        return measure_command(
            [sys.executable, "-m", "cnli_study", *arguments], Path(temporary_directory)
        )


def main(study_count: int = 1000) -> None:
    """Measure each kind of score at each trial count, and save the results as any_score.json."""
    cells = [
        {
            "score": score_kind,
            "trials": trial_count,
            "coverage": measure_coverage(score_kind, trial_count, study_count),
        }
        for score_kind in SCORE_TRANSFORMS
        for trial_count in (3, 5, 20)
    ]
    save_results(
        "any_score", {"cells": cells, "2,000,000 scores in a CSV": _measure_large_comparison()}
    )


if __name__ == "__main__":
    main()
