"""Simulate the error rates of verdicts that have passed the validity checks."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from cnli_study.base.files import Json
from cnli_study.checks.judgement import judge_comparison
from cnli_study.comparing.alignment import AlignedOutcomes
from cnli_study.comparing.evidence import build_evidence
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.stats.alpha_spending import ALPHA
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.estimates import Estimate
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.verdicts import DIRECTIONAL_VERDICTS, Comparison, compute_family_alphas

_MARGIN, _RESAMPLE_COUNT, _FAMILY_SIZE = 0.01, 200, 75
_ARMS = ("arm", "baseline")


def simulate_precise_rows(precise_count: int, study_count: int) -> Json:
    """Return the false discovery rate among 75 secondary rows.

    `precise_count` rows have a true difference of half the margin and a standard error of 0.1
    points. The others have no true difference, and a standard error of 2 points.
    """
    rng = np.random.default_rng([5, precise_count])
    is_precise = np.arange(_FAMILY_SIZE) < precise_count
    standard_errors = np.where(is_precise, 0.001, 0.02)
    metric, false_shares = replace(METRICS["accuracy"], bounds=None), []
    for _ in range(study_count):
        differences = rng.normal(is_precise * _MARGIN / 2, standard_errors)
        family = [
            Comparison(Estimate(difference, standard_error, 1e9, 20, 1000), metric, _MARGIN)
            for difference, standard_error in zip(differences, standard_errors, strict=True)
        ]
        alphas = compute_family_alphas(family, ALPHA)
        verdicts = np.array([row.compute_result(ALPHA, *alphas).verdict for row in family])
        is_discovery = np.isin(verdicts, DIRECTIONAL_VERDICTS)
        is_false = is_discovery & ~(is_precise & (verdicts == "better"))
        false_shares.append(is_false.sum() / max(1, is_discovery.sum()))
    return {"false_discovery_rate": round(float(np.mean(false_shares)), 3)}


@dataclass(frozen=True)
class StudyShape:
    """The size and the repetitions of a simulated study with three labels, under a probit model."""

    # The latent mean of the baseline. 0.5 gives an accuracy of 69%.
    latent_mean: float = 0.5
    example_count: int = 600
    # The number of copies of each example.
    example_copies: int = 1
    # For the arm and the baseline, the number of distinct runs and of copies of each.
    run_counts: tuple[int, int] = (5, 5)
    run_copies: tuple[int, int] = (1, 1)
    # Whether each run of the baseline has its own training set.
    has_set_per_run: bool = False


REPETITIONS = {
    "none": StudyShape(),
    "one run, three times": StudyShape(run_counts=(1, 1), run_copies=(3, 3)),
    "three runs, four times": StudyShape(run_counts=(3, 3), run_copies=(4, 4)),
    "one run against subsamples": StudyShape(
        run_counts=(1, 5), run_copies=(5, 1), has_set_per_run=True
    ),
    "each example ten times": StudyShape(example_count=100, example_copies=10),
}
SOUND_STUDIES = {
    "typical": StudyShape(),
    "three trials": StudyShape(run_counts=(3, 3)),
    "60 examples": StudyShape(example_count=60),
    "near chance": StudyShape(latent_mean=-0.2),
    "near 3%": StudyShape(latent_mean=-1.9),
    "near 99%": StudyShape(latent_mean=2.3, example_count=300, run_counts=(3, 3)),
}


def simulate_outcomes(shape: StudyShape, latent_gain: float, rng: np.random.Generator) -> Outcomes:
    """Return the outcomes of an arm whose latent mean exceeds the baseline's by `latent_gain`."""
    gold = rng.integers(3, size=shape.example_count)
    example_effects = rng.normal(0, 0.7, shape.example_count)
    runs, predicted = [], []
    for arm, run_count, copy_count in zip(_ARMS, shape.run_counts, shape.run_copies, strict=True):
        latent_values = (
            shape.latent_mean
            + (latent_gain if arm == "arm" else 0)
            + example_effects
            + rng.normal(0, 0.3, shape.example_count)
            + rng.normal(0, 0.05, (run_count, 1))
            + rng.normal(0, 0.6, (run_count, shape.example_count))
        )
        errors = (latent_values < 0) * rng.integers(1, 3, latent_values.shape)
        predicted.append(np.tile((gold + errors) % 3, (copy_count, shape.example_copies)))
        has_set_per_run = shape.has_set_per_run and arm == "baseline"
        runs += [
            RunId(arm, f"{arm}-{index}" if has_set_per_run else arm, str(index))
            for index in range(run_count * copy_count)
        ]
    row_indices = np.arange(shape.example_count * shape.example_copies)
    return Outcomes(
        runs,
        np.tile(gold, shape.example_copies),
        np.concatenate(predicted),
        row_indices,
        {},
        merged_group=row_indices % shape.example_count,
        labels=("a", "b", "c"),
    )


def simulate_checked_studies(shape: StudyShape, latent_gain: float, study_count: int) -> Json:
    """Return how often the primary verdict is blocked, and how often it is `better` or `worse`.

    `unchecked` is the latter rate for the same studies, with no check and every repeat counted.
    """
    rng, counts = np.random.default_rng(6), Counter[str]()
    for study_index in range(study_count):
        outcomes = simulate_outcomes(shape, latent_gain, rng)
        unchecked_outcomes = replace(
            outcomes,
            merged_group=None,
            runs=[run._replace(train_set=run.trial) for run in outcomes.runs],
        )
        evaluator, unchecked_evaluator = (
            EndpointEvaluator(
                METRICS["accuracy"], [suite], "all", (), _RESAMPLE_COUNT, (study_index,)
            )
            for suite in (outcomes, unchecked_outcomes)
        )
        comparison = evaluator.compare_arms(*_ARMS, "mean", _MARGIN)
        aligned = AlignedOutcomes(outcomes, [])
        evidence = build_evidence(_ARMS, comparison, evaluator, aligned, [outcomes])
        result = judge_comparison(evidence, ALPHA).result
        unchecked = unchecked_evaluator.compare_arms(*_ARMS, "mean", _MARGIN).compute_result(ALPHA)
        counts["blocked"] += bool(result.blocked_by)
        counts["checked"] += result.verdict in DIRECTIONAL_VERDICTS
        counts["unchecked"] += unchecked.verdict in DIRECTIONAL_VERDICTS
    return {name: round(count / study_count, 3) for name, count in counts.items()}
