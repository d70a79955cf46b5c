"""Simulate how often a study with no true difference gets the verdict `better` or `worse`."""

from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks.simulation import Scenario, SimulatedStudy, solve_arm_mean
from cnli_study.base.files import Json
from cnli_study.domain.outcomes import OVERALL_SLICE, Outcomes, RunId
from cnli_study.stats.alpha_spending import ALPHA, compute_extension_alpha
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.verdicts import DIRECTIONAL_VERDICTS, Comparison, compute_family_alphas

_EXTENSION_TRIAL_COUNTS = (3, 5, 8, 12, 20)
_MARGIN, _RESAMPLE_COUNT = 0.01, 200
# These suites have 38 endpoints, like the study `short`, but some are smaller for speed. Each has
# a metric, a slice count, the groups per slice, a latent mean, and the standard deviation of a
# run's latent mean on a slice.
_SUITE_SPECS = [
    ("accuracy", 12, 150, 0.55, 0.02),
    ("accuracy", 6, 300, 0.0, 0.15),
    ("r3", 4, 120, 0.0, 0.03),
    ("accuracy", 7, 80, -1.9, 0.3),
    ("accuracy", 4, 100, 0.7, 0.03),
]
_ARMS = ("arm", "control", "seeds")


def simulate_extensions(scenario: Scenario, study_count: int) -> Json:
    """Return the false positive rate of studies that add trials while they are inconclusive.

    `as_extended` uses the extensions' stricter levels, and `always_at_95` uses `ALPHA` each time.
    """
    rng = np.random.default_rng(3)
    scenario = replace(scenario, arm_mean=solve_arm_mean(scenario, 0.0))
    alphas_by_policy = {
        "as_extended": [
            ALPHA,
            *map(compute_extension_alpha, range(len(_EXTENSION_TRIAL_COUNTS) - 1)),
        ],
        "always_at_95": [ALPHA] * len(_EXTENSION_TRIAL_COUNTS),
    }
    false_positive_counts = dict.fromkeys(alphas_by_policy, 0)
    for _ in range(study_count):
        study = SimulatedStudy(scenario, _EXTENSION_TRIAL_COUNTS[-1], None, rng)
        comparisons = [
            Comparison(study.compute_estimate("mean", trial_count), METRICS["accuracy"], _MARGIN)
            for trial_count in _EXTENSION_TRIAL_COUNTS
        ]
        for policy, alphas in alphas_by_policy.items():
            verdicts = (
                comparison.compute_result(alpha).verdict
                for comparison, alpha in zip(comparisons, alphas, strict=True)
            )
            final_verdict = next((verdict for verdict in verdicts if verdict != "inconclusive"), "")
            false_positive_counts[policy] += final_verdict in DIRECTIONAL_VERDICTS
    return {
        policy: round(count / study_count, 3) for policy, count in false_positive_counts.items()
    }


def _simulate_null_suite(
    slice_count: int,
    groups_per_slice: int,
    latent_mean: float,
    run_by_slice_std: float,
    trial_count: int,
    rng: np.random.Generator,
) -> Outcomes:
    """Return outcomes of three arms with equal expected scores, but an arm-by-group interaction."""
    group_count = slice_count * groups_per_slice
    group = np.repeat(np.arange(group_count), 2)
    slice_indices, run_shape = group // groups_per_slice, (len(_ARMS), trial_count)
    run_means = (
        latent_mean + rng.normal(0, 0.03, (trial_count, 1)) + rng.normal(0, 0.03, (*run_shape, 1))
    )
    slice_effects = rng.normal(0, run_by_slice_std, (*run_shape, slice_count))
    run_means = run_means + slice_effects[:, :, slice_indices]
    group_effects = rng.normal(0, 0.7, group_count) + rng.normal(
        0, 0.15, (len(_ARMS), 1, group_count)
    )
    residuals = 0.7 * rng.standard_normal(run_means.shape, np.float32)
    is_wrong = (run_means + group_effects[:, :, group] + residuals < 0).reshape(-1, len(group))
    gold = rng.integers(3, size=len(group))
    predicted = (gold + is_wrong * rng.integers(1, 3, is_wrong.shape)) % 3
    runs = [RunId(arm, arm, str(trial)) for arm, trial in product(_ARMS, range(trial_count))]
    slice_masks = {str(index): slice_indices == index for index in range(slice_count)}
    return Outcomes(runs, gold, predicted, group, slice_masks)


def simulate_secondary_contrasts(trial_count: int, study_count: int) -> Json:
    """Return the fraction of null studies with a false verdict among 75 secondary contrasts.

    The result has the rates with and without the Benjamini-Hochberg adjustment.
    """
    rng = np.random.default_rng([4, trial_count])
    false_positive_counts = {"adjusted": 0, "unadjusted": 0}
    for study_index in range(study_count):
        comparisons = []
        for metric, slice_count, groups_per_slice, latent_mean, run_by_slice_std in _SUITE_SPECS:
            outcomes = _simulate_null_suite(
                slice_count, groups_per_slice, latent_mean, run_by_slice_std, trial_count, rng
            )
            for slice_name in (OVERALL_SLICE, *outcomes.slices):
                seed_parts = study_index, slice_name
                evaluator = EndpointEvaluator(
                    METRICS[metric], [outcomes], slice_name, (), _RESAMPLE_COUNT, seed_parts
                )
                comparisons += [
                    evaluator.compare_arms("arm", baseline, "mean", _MARGIN)
                    for baseline in _ARMS[1:]
                ]
        secondary_family = comparisons[1:]
        for policy, alpha in {
            "adjusted": compute_family_alphas(secondary_family, ALPHA)[0],
            "unadjusted": ALPHA,
        }.items():
            false_positive_counts[policy] += any(
                comparison.compute_result(ALPHA, alpha).verdict in DIRECTIONAL_VERDICTS
                for comparison in secondary_family
            )
    return {
        policy: round(count / study_count, 3) for policy, count in false_positive_counts.items()
    }
