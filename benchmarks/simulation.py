"""Simulate studies with a known true difference, under a probit model.

A prediction is correct if a latent value is positive. That value is the arm's mean plus normal
effects of the subsample, the trial (shared by both arms), the run, the group (partly shared), the
example, and a residual.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from cnli_study.stats.estimates import ArmScores, Estimate, estimate_difference
from cnli_study.stats.metric_counts import MetricCounts
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.scores import Floats

GROUP_SIZE = 3
_GROUP_STD, _EXAMPLE_STD, _RESIDUAL_STD = 0.7, 0.5, 0.5
_RESAMPLE_COUNT = 200
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


@dataclass(frozen=True)
class Scenario:
    """The parameters of a simulation, on the latent scale. Near 70% accuracy, 0.03 is a point."""

    run_std: float
    trial_std: float
    subsample_std: float
    arm_by_group_std: float
    group_count: int
    arm_mean: float = 0.55
    baseline_mean: float = 0.5
    metric: str = "accuracy"
    # The probability that a run predicts one label for every example.
    collapse_probability: float = 0.0


def compute_true_score(scenario: Scenario, latent_mean: float, latent_std: float = 0.0) -> float:
    """Return the expected score of a run that has not collapsed, by Gauss-Hermite quadrature.

    The run's own latent mean is normal, with mean `latent_mean` and deviation `latent_std`.
    """
    group_std = np.linalg.norm([_GROUP_STD, scenario.arm_by_group_std, latent_std])
    correct_probabilities = ndtr(
        (latent_mean + group_std * _QUADRATURE_NODES) / np.hypot(_EXAMPLE_STD, _RESIDUAL_STD)
    )
    exponent = GROUP_SIZE if scenario.metric == "consistency" else 1
    proportion = float(
        correct_probabilities**exponent @ _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum()
    )
    # With three balanced labels and uniform errors, R3 is linear in accuracy.
    return (3 * proportion - 1) / 2 if scenario.metric == "r3" else proportion


def compute_true_difference(scenario: Scenario, estimator: str) -> float:
    """Return the true value of the difference that `estimator` estimates, over all subsamples.

    A mean includes collapsed runs, which have the same expected score in both arms.
    """
    if estimator == "median":
        return compute_true_score(scenario, scenario.arm_mean) - compute_true_score(
            scenario, scenario.baseline_mean
        )
    latent_std = float(np.hypot(scenario.run_std, scenario.trial_std))
    arm_score = compute_true_score(scenario, scenario.arm_mean, latent_std)
    baseline_score = compute_true_score(
        scenario, scenario.baseline_mean, float(np.hypot(latent_std, scenario.subsample_std))
    )
    return (1 - scenario.collapse_probability) * (arm_score - baseline_score)


@cache
def solve_arm_mean(scenario: Scenario, difference: float) -> float:
    """Return the `arm_mean` for which the true difference of mean scores is `difference`."""

    def compute_error(arm_mean: float) -> float:
        candidate = Scenario(**{**vars(scenario), "arm_mean": arm_mean})
        return compute_true_difference(candidate, "mean") - difference

    return float(brentq(compute_error, scenario.baseline_mean - 1, scenario.baseline_mean + 1))


class SimulatedStudy:
    """The scores of an arm with one training set, and of a baseline trained on subsamples."""

    def __init__(
        self,
        scenario: Scenario,
        trial_count: int,
        subsample_count: int | None,
        rng: np.random.Generator,
    ) -> None:
        """Simulate all runs. `subsample_count` is None for one subsample per trial."""
        self._rng, self._trial_count, self._subsample_count = rng, trial_count, subsample_count
        group = np.repeat(np.arange(scenario.group_count), GROUP_SIZE)
        example_effects = rng.normal(0, _GROUP_STD, scenario.group_count)[group] + rng.normal(
            0, _EXAMPLE_STD, len(group)
        )
        gold = rng.integers(3, size=len(group), dtype=np.int8)
        trial_effects = rng.normal(0, scenario.trial_std, trial_count)
        self.subsample_effects = rng.normal(
            0, scenario.subsample_std, (subsample_count, 1) if subsample_count else (1, trial_count)
        )

        def simulate_predictions(latent_means: Floats) -> np.ndarray:
            """Return [sets * trials, rows] codes for [sets, 1] or [1, trials] `latent_means`."""
            run_means = (
                latent_means
                + trial_effects
                + rng.normal(0, scenario.run_std, (len(latent_means), trial_count))
            ).ravel()
            row_effects = (
                example_effects
                + rng.normal(0, scenario.arm_by_group_std, scenario.group_count)[group]
            )
            residuals = _RESIDUAL_STD * rng.standard_normal(
                (len(run_means), len(group)), np.float32
            )
            is_wrong = residuals + row_effects.astype("f4") < -run_means[:, None]
            predictions = (gold + is_wrong * rng.integers(1, 3, is_wrong.shape, np.int8)) % 3
            return np.asarray(
                predictions * (rng.random((len(run_means), 1)) >= scenario.collapse_probability)
            )

        means_by_arm = (
            np.full((1, 1), scenario.arm_mean),
            scenario.baseline_mean + self.subsample_effects,
        )
        metric_counts = MetricCounts(
            METRICS[scenario.metric],
            gold,
            np.concatenate([simulate_predictions(means) for means in means_by_arm]),
            group,
        )
        self._group_count = metric_counts.group_count
        self._scores = np.vstack(
            [
                metric_counts.compute_scores(),
                metric_counts.compute_resampled_scores(_RESAMPLE_COUNT, rng),
            ]
        )

    def compute_estimate(self, estimator: str, trial_count: int | None = None) -> Estimate:
        """Estimate the difference from the first `trial_count` trials, or by default from all."""
        score_grids = self._scores.reshape(len(self._scores), -1, self._trial_count)
        score_grids = score_grids[:, :, :trial_count]

        def build_arm_scores(arm_grids: Floats, has_subsample_per_trial: bool) -> ArmScores:
            set_names, trial_names = (
                np.indices(arm_grids.shape[1:]).reshape(2, -1).astype(str).tolist()
            )
            run_scores = arm_grids.reshape(len(arm_grids), -1)
            return ArmScores(
                trial_names if has_subsample_per_trial else set_names,
                trial_names,
                run_scores[0],
                run_scores[1:],
            )

        arm = build_arm_scores(score_grids[:, :1], False)
        baseline = build_arm_scores(score_grids[:, 1:], self._subsample_count is None)
        return estimate_difference(arm, baseline, self._group_count, self._rng, estimator)
