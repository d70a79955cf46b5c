"""Simulate the coverage and width of intervals, interim analyses, and sample size planning."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks.checked_verdicts import (
    REPETITIONS,
    SOUND_STUDIES,
    simulate_checked_studies,
    simulate_precise_rows,
)
from benchmarks.common import save_results
from benchmarks.false_verdicts import simulate_extensions, simulate_secondary_contrasts
from benchmarks.simulation import (
    Scenario,
    SimulatedStudy,
    compute_true_difference,
    compute_true_score,
    solve_arm_mean,
)
from cnli_study.base.files import Json
from cnli_study.stats.alpha_spending import ALPHA, compute_interim_alphas
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.power import compute_required_trials
from cnli_study.stats.verdicts import Comparison

_MIXED = Scenario(
    run_std=0.03, trial_std=0.03, subsample_std=0.015, arm_by_group_std=0.15, group_count=600
)
# The keys appear in the saved results.
SCENARIOS = {
    "mixed": _MIXED,
    "noisy runs": replace(_MIXED, run_std=0.08, arm_by_group_std=0.05),
    "few groups": Scenario(
        run_std=0.005, trial_std=0.005, subsample_std=0.003, arm_by_group_std=0.3, group_count=200
    ),
    "unlike subsamples": Scenario(
        run_std=0.02, trial_std=0.02, subsample_std=0.05, arm_by_group_std=0.05, group_count=600
    ),
}
PAIRED_SCENARIOS = {
    **SCENARIOS,
    "near 3%": replace(
        _MIXED,
        run_std=0.2,
        trial_std=0.1,
        subsample_std=0.1,
        arm_mean=-1.9,
        baseline_mean=-2.0,
        group_count=250,
    ),
    "R3": replace(_MIXED, metric="r3", group_count=370),
    "consistency": replace(_MIXED, metric="consistency", group_count=400),
    "one run in ten collapsed": replace(_MIXED, collapse_probability=0.1),
}
_INTERIM_TRIAL_COUNTS, _MARGIN, _PILOT_TRIAL_COUNT = (5, 10, 20), 0.02, 10
_PLANNING_SCENARIOS = ("mixed", "noisy runs", "unlike subsamples")
_TABLES = (
    "topping_up", "families", "precise_rows", "repetitions", "sound_studies", "paired", "looks",
    "power", "designs", "cells",
)  # fmt: skip


def _summarize_intervals(intervals: list[tuple[float, float, float, float]]) -> Json:
    """Summarise each study's (true difference, estimate, lower bound, upper bound).

    `width` is the mean width, relative to the narrowest fixed width that would have 95% coverage.
    `half_width` is the mean half-width in the metric's units.
    """
    true_difference, estimate, low, high = np.array(intervals).T
    optimal_width = 2 * np.quantile(np.abs(estimate - true_difference), 0.95)
    return {
        "coverage": round(float(((low <= true_difference) & (true_difference <= high)).mean()), 3),
        "width": round(float((high - low).mean() / optimal_width), 2),
        "half_width": round(float((high - low).mean() / 2), 4),
    }


def simulate_coverage(
    scenario: Scenario, trial_count: int, subsample_count: int | None, study_count: int
) -> Json:
    """Return the coverage and width of 95% intervals for `median` and `mean`, on the same studies.

    `subsample_count` is the baseline's number of fixed subsamples, or None for one per trial.
    """
    rng = np.random.default_rng([trial_count, subsample_count or 0])
    intervals_by_estimator: dict[str, list[tuple[float, float, float, float]]] = {
        "median": [],
        "mean": [],
    }
    for _ in range(study_count):
        study = SimulatedStudy(scenario, trial_count, subsample_count, rng)
        # With one subsample, the true difference is conditional on it.
        conditional_scenario = replace(
            scenario,
            baseline_mean=scenario.baseline_mean + study.subsample_effects[0, 0],
            subsample_std=0,
        )
        for estimator, intervals in intervals_by_estimator.items():
            estimate = study.compute_estimate(estimator)
            interval = estimate.compute_interval(ALPHA, METRICS[scenario.metric].bounds)
            true_difference = compute_true_difference(
                conditional_scenario if subsample_count == 1 else scenario, estimator
            )
            intervals.append((true_difference, estimate.difference, *interval))
    return {
        estimator: _summarize_intervals(intervals)
        for estimator, intervals in intervals_by_estimator.items()
    }


def simulate_median_coverage(
    scenario: Scenario, trial_count: int, subsample_count: int, study_count: int
) -> Json:
    """Return the result of `simulate_coverage` for the difference of medians."""
    return dict(simulate_coverage(scenario, trial_count, subsample_count, study_count)["median"])


def simulate_interim_analyses(scenario: Scenario, true_difference: float, study_count: int) -> Json:
    """Return each verdict's frequency and the mean trial count, for studies that can stop early."""
    rng = np.random.default_rng(1)
    scenario = replace(scenario, arm_mean=solve_arm_mean(scenario, true_difference))
    totals: Counter[str] = Counter()
    for _ in range(study_count):
        study = SimulatedStudy(scenario, _INTERIM_TRIAL_COUNTS[-1], None, rng)
        for trial_count, alpha in zip(
            _INTERIM_TRIAL_COUNTS, compute_interim_alphas(_INTERIM_TRIAL_COUNTS), strict=True
        ):
            estimate = study.compute_estimate("mean", trial_count)
            verdict = (
                Comparison(estimate, METRICS[scenario.metric], _MARGIN)
                .compute_result(alpha)
                .verdict
            )
            if verdict != "inconclusive":
                break
        totals.update({verdict: 1, "trials": trial_count})
    return {
        key: round(totals[key] / study_count, 3)
        for key in ("better", "worse", "equivalent", "trials")
    }


def simulate_planned_power(scenario: Scenario, goal: str, study_count: int) -> Json:
    """Return the actual power of new studies that are each sized from an independent pilot.

    `goal` is `detect` or `equivalence`. The result also has the median trial count, and as
    `planned` the number of pilots that gave a feasible count.
    """
    rng, true_difference = np.random.default_rng(2), _MARGIN if goal == "detect" else 0.0
    scenario = replace(scenario, arm_mean=solve_arm_mean(scenario, true_difference))
    trial_counts, successes = [], []
    for _ in range(study_count):
        pilot = SimulatedStudy(scenario, _PILOT_TRIAL_COUNT, None, rng).compute_estimate("mean")
        if trial_count := compute_required_trials(pilot, _MARGIN, ALPHA, goal, is_pilot=True):
            low, high = (
                SimulatedStudy(scenario, trial_count, None, rng)
                .compute_estimate("mean")
                .compute_interval(ALPHA, METRICS[scenario.metric].bounds)
            )
            successes.append(low > 0 if goal == "detect" else low > -_MARGIN and high < _MARGIN)
            trial_counts.append(trial_count)
    return {
        "power": round(float(np.mean(successes)), 3),
        "trials": int(np.median(trial_counts)),
        "planned": len(trial_counts),
    }


def find_equivalent_run_counts(scenario: Scenario, study_count: int) -> Json:
    """Return the runs that each design and estimator needs to match the paper's interval width.

    The paper's design has five subsamples, 20 trials and medians: 120 runs for one contrast.
    """
    scenario = replace(scenario, group_count=2_000)
    target_half_width = simulate_coverage(scenario, 20, 5, study_count)["median"]["half_width"]
    run_counts: Json = {"half_width": target_half_width}
    for design, subsample_count in (("per_trial", None), ("five_draws", 5)):
        for trial_count in (3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 60):
            summaries = simulate_coverage(scenario, trial_count, subsample_count, study_count)
            for estimator in ("mean", "median") if subsample_count is None else ("mean",):
                if summaries[estimator]["half_width"] <= target_half_width:
                    run_counts.setdefault(
                        f"{design}_{estimator}", trial_count * (1 + (subsample_count or 1))
                    )
            if f"{design}_{'mean' if subsample_count else 'median'}" in run_counts:
                break
    return run_counts


def _iterate_cells(table: str, study_count: int) -> Iterator[Json]:
    """Run the simulations of one of `_TABLES`, and yield the settings and results of each."""
    match table:
        case "topping_up":
            for name, scenario in SCENARIOS.items():
                yield {"scenario": name, **simulate_extensions(scenario, study_count)}
        case "families":
            for trial_count in (3, 8):
                rates = simulate_secondary_contrasts(trial_count, study_count)
                yield {"trials": trial_count, **rates}
        case "precise_rows":
            for row_count in (0, 10, 30):
                yield {"rows": row_count, **simulate_precise_rows(row_count, study_count)}
        case "repetitions":
            for name, shape in REPETITIONS.items():
                yield {"repeated": name, **simulate_checked_studies(shape, 0.0, study_count)}
        case "sound_studies":
            for name, shape in SOUND_STUDIES.items():
                yield {"scenario": name, **simulate_checked_studies(shape, 0.2, study_count)}
        case "paired":
            for (name, scenario), trial_count in product(PAIRED_SCENARIOS.items(), (4, 10, 20)):
                coverage = simulate_coverage(scenario, trial_count, None, study_count)
                yield {"scenario": name, "trials": trial_count, **coverage}
        case "looks":
            for name, difference in product(_PLANNING_SCENARIOS, (0.0, _MARGIN)):
                rates = simulate_interim_analyses(SCENARIOS[name], difference, study_count)
                yield {"scenario": name, "difference": difference, **rates}
        case "power":
            for name, goal in product(_PLANNING_SCENARIOS[1:], ("detect", "equivalence")):
                power = simulate_planned_power(SCENARIOS[name], goal, study_count)
                yield {"scenario": name, "goal": goal, **power}
        case "designs":
            for name in _PLANNING_SCENARIOS:
                run_counts = find_equivalent_run_counts(SCENARIOS[name], study_count // 20)
                yield {"scenario": name, **run_counts}
        case "cells":
            for name, trial_count, subsample_count in product(SCENARIOS, (3, 5, 20), (1, 2, 5)):
                cell = {"scenario": name, "trials": trial_count, "subsamples": subsample_count}
                yield cell | simulate_coverage(
                    SCENARIOS[name], trial_count, subsample_count, study_count
                )


def main(study_count: int = 1000, tables: Sequence[str] = _TABLES) -> None:
    """Run the simulations of `tables`, print each result, and save them as coverage.json."""
    results: dict[str, list[Json]] = {table: [] for table in tables}
    for table, cells in results.items():
        for cell in _iterate_cells(table, study_count):
            cells.append(cell)
            print(table, cell, flush=True)
    baseline_scores = {
        name: round(compute_true_score(scenario, scenario.baseline_mean), 3)
        for name, scenario in PAIRED_SCENARIOS.items()
    }
    save_results(
        "coverage", {"studies_per_cell": study_count, "baseline_scores": baseline_scores, **results}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=_TABLES, help="the default is all of them")
    main(tables=parser.parse_args().tables or _TABLES)
