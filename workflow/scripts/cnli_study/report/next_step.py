"""Recommend the next step after a study's conclusion, with its cost and its shell commands."""

import math
import shlex
from statistics import fmean, median
from typing import NamedTuple

from cnli_study.analysis.primary import estimate_power
from cnli_study.analysis.result_tables import filter_rows, load_table
from cnli_study.analysis.study_results import FinishedRun, StudyResults
from cnli_study.base.formatting import format_count, format_percent, join_words
from cnli_study.base.table_files import read_table_metadata
from cnli_study.checks.registry import CHECKS
from cnli_study.domain.audit import get_unit_counts
from cnli_study.domain.preregistration import PrimaryHypothesis
from cnli_study.report.conclusion import load_primary_row
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.report.titles import ENDPOINT_COLUMNS, to_report_text
from cnli_study.stats.estimates import MIN_TRIALS
from cnli_study.stats.power import (
    compute_required_trials,
    describe_limiting_variance,
    scale_to_trial_count,
)
from cnli_study.stats.score_formatting import format_difference, format_margin

SETTINGS_FILE = "config.resolved.yaml"


class NextStep(NamedTuple):
    """A recommendation in prose, and any shell commands that carry it out."""

    advice: str
    commands: tuple[str, ...] = ()


def _compute_median_run_seconds(runs: list[FinishedRun]) -> float:
    """Return the median time for training plus prediction.

    A run's time includes any period in which its machine was suspended, which would skew a mean.
    """
    return median(
        run.record.seconds
        + sum(read_table_metadata(path).get("seconds", 0) for path in {*run.predictions.values()})
        for run in runs
    )


def _describe_cost(results: StudyResults, run_count: int) -> str:
    """Return a phrase with `run_count` and the estimated hours to train that many sequentially."""
    per_model_results = results.all_model_results.scored_model_results
    run_seconds = [
        _compute_median_run_seconds(model_results.runs) for model_results in per_model_results
    ]
    weights = [len(model_results.planned_runs) for model_results in per_model_results]
    hours = fmean(run_seconds, weights) * run_count / 3600
    duration = f"about {hours:,.{int(hours < 10)}f} hours" if hours >= 0.1 else "under 0.1 hours"
    return (
        f"{format_count(run_count, 'further run')}, {duration} sequentially at the measured speed"
    )


def _build_commands(results: StudyResults, *overrides: str) -> tuple[str, ...]:
    """Return the commands that run the study with `overrides`, after importing any bundles."""
    study_results = results.all_model_results
    config_option = f" --config {' '.join(map(shlex.quote, overrides))}" if overrides else ""
    if study_results.bundle_names:
        bundles = " ".join(map(shlex.quote, study_results.bundle_names))
        return (
            f"cnli-study import {SETTINGS_FILE} {bundles}",
            f"cnli-study run {SETTINGS_FILE}{config_option}",
        )
    output_directory = f"results/{study_results.study.study}"
    if study_results.study.partial:
        output_directory += "/partial"
    return (f"cnli-study run {output_directory}/{SETTINGS_FILE}{config_option}",)


def _describe_extension(
    model_results: StudyResults, trial_count: int
) -> tuple[str, tuple[str, ...]]:
    """Return the cost of extending the study to `trial_count` trials, and the commands for it.

    A grid search grows by one complete grid per random seed, so `trial_count` is rounded up.
    """
    study, current_trial_count = model_results.study, model_results.trial_count
    overrides = [f"trials={trial_count}", *(["looks=[]"] if study.looks else [])]
    if study.search == "grid":
        seed_count = math.ceil(trial_count / current_trial_count * len(study.grid_seeds))
        new_seeds = (seed for seed in range(1, 2 * seed_count + 1) if seed not in study.grid_seeds)
        seeds = [*study.grid_seeds, *new_seeds][:seed_count]
        trial_count = current_trial_count * seed_count // len(study.grid_seeds)
        overrides = [f"grid_seeds=[{','.join(map(str, seeds))}]"]
    added_trial_count = trial_count - current_trial_count
    added_run_count = (
        len(model_results.all_model_results.planned_runs) * added_trial_count // current_trial_count
    )
    cost = _describe_cost(model_results, added_run_count)
    return cost, _build_commands(model_results, *overrides)


def _recommend_more_trials(
    model_results: StudyResults, hypothesis: PrimaryHypothesis, contrast_row: ContrastRow
) -> NextStep:
    """Return how many trials an inconclusive contrast needs, according to a power analysis."""
    power = estimate_power(model_results, hypothesis, get_unit_counts(model_results.audit))
    margin = format_margin(contrast_row.margin, contrast_row.metric)
    detection_trial_count, equivalence_trial_count = (
        compute_required_trials(
            power.estimate, contrast_row.margin, power.alpha, goal, power.is_pilot
        )
        for goal in ("detect", "equivalence")
    )
    # Always add a trial: the current ones were inconclusive, even if they have the target power.
    trial_count = max(
        detection_trial_count or 2 * model_results.trial_count,
        model_results.trial_count + 1,
        MIN_TRIALS,
    )
    cost, commands = _describe_extension(model_results, trial_count)
    if detection_trial_count:
        advice = (
            f"About {trial_count} trials, each a run on every kind of data, would detect a "
            f"difference of {margin} with 80% power. That takes {cost}."
        )
        if equivalence_trial_count:
            advice += (
                " Showing equivalence would take "
                f"{max(equivalence_trial_count, trial_count)} trials."
            )
    else:
        detectable = format_difference(
            scale_to_trial_count(power.estimate, trial_count).compute_detectable_difference(
                power.alpha
            ),
            contrast_row.metric,
            "",
        )
        advice = (
            f"No number of trials would detect a difference of {margin}, because "
            f"{to_report_text(model_results, describe_limiting_variance(power.estimate))}. "
            f"With {trial_count} "
            f"trials, about {detectable} would be detectable. That takes {cost}."
        )
    if not power.is_pilot:
        advice += " This uses assumed variances, since few runs have finished."
    if model_results.preregistration:
        confidence_level = format_percent(1 - power.alpha)
        advice += f" This assumes the stricter {confidence_level} interval of an extended study."
    return NextStep(advice, commands)


def _recommend_after_verdict(model_results: StudyResults, contrast_row: ContrastRow) -> str:
    """Return the advice for a conclusive contrast: any check for label bias or placebo effects."""
    study, arm_name = model_results.study, contrast_row.row["arm"]
    placebos = [arm.name for arm in study.arms if arm.placebo and arm.placebo.of == arm_name]
    filters = {"arm": arm_name, "selection": contrast_row.row["selection"]}
    filters |= {column: contrast_row.row[column] for column in ENDPOINT_COLUMNS}
    contrasts = filter_rows(load_table(model_results, "contrasts"), **filters)
    verdicts = contrasts.set_index("baseline")["verdict"]
    unbeaten_placebos = [
        study.arm_titles[placebo] for placebo in placebos if verdicts.get(placebo) != "better"
    ]
    has_edits = model_results.audit["train_sets"][model_results.get_train_sets(arm_name)[0]][
        "edits"
    ]
    if contrast_row.row["survives_levelling"] == "no":
        return "Report the prior-matched difference with this one, which may be only label bias."
    if contrast_row.row["survives_levelling"] == "unknown":
        return "To rule out label bias, repeat the comparison on runs that have logits."
    if contrast_row.verdict == "better" and unbeaten_placebos:
        return (
            f"Do not attribute the gain to the edits' meaning yet: here {contrast_row.arm} is not "
            f"shown to beat the placebo {join_words(unbeaten_placebos, 'or')}."
        )
    if contrast_row.verdict == "better" and has_edits and not placebos:
        return (
            f"To check that the edits' meaning caused this, give {contrast_row.arm} the setting "
            "\u201cplacebos: [word_noise, shuffled_labels]\u201d and run the study again."
        )
    if contrast_row.qualifiers:
        return "Report this verdict with its qualifiers, or remove their causes and run again."
    return "This comparison needs no further runs. The tables and methods for a paper are ready."


def recommend_next_step(per_model_results: list[StudyResults]) -> NextStep:
    """Return the next step for a study.

    An unfinished study should be finished. Otherwise the advice is for the first model whose
    primary contrast is inconclusive, or for the first model if there is none.
    """
    results = per_model_results[0].all_model_results
    if results.missing_run_count:
        return NextStep(
            f"Finish the study. That takes {_describe_cost(results, results.missing_run_count)}.",
            _build_commands(results),
        )
    primary_rows = [
        (model_results, contrast_row)
        for model_results in per_model_results
        if (contrast_row := load_primary_row(model_results))
    ]
    if not (primary_rows and (hypothesis := results.hypothesis or results.exploratory_hypothesis)):
        return NextStep("To get a verdict, give the study a second kind of training data.")
    model_results, contrast_row = min(
        primary_rows, key=lambda item: item[1].verdict != "inconclusive"
    )
    if contrast_row.verdict != "inconclusive":
        return NextStep(_recommend_after_verdict(model_results, contrast_row))
    blockers = contrast_row.row["blocked_by"].split()
    if remedies := [CHECKS[name].remedy for name in blockers if CHECKS[name].remedy]:
        return NextStep(" ".join(["More runs alone would not help.", *remedies]))
    return _recommend_more_trials(model_results, hypothesis, contrast_row)
