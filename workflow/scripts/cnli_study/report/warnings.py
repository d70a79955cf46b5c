"""Notices that explain a study's results. Whatever can change a verdict is a validity check."""

import pandas as pd

from cnli_study.analysis.evidence import excuse_expected_collapses
from cnli_study.analysis.result_tables import filter_rows, get_primary_endpoint_key, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_count, join_words
from cnli_study.config.schema import Experiment
from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.selections import SELECTIONS
from cnli_study.domain.tasks import NLI
from cnli_study.report.fonts import find_fonts
from cnli_study.report.titles import (
    describe_checkpoint,
    describe_hypothesis,
    format_confidence_level,
    format_model_prefix,
    get_suite_titles,
)
from cnli_study.stats.score_formatting import format_difference

_PAPER_MODEL, _PAPER_TRIALS, _PAPER_EPOCHS, _PAPER_TRAIN_SETS = "roberta-base", 20, 20, 7


def build_figure_note(study: Experiment, suite_names: list[str]) -> str:
    """Return the caveats for the footnote of a figure that shows the suites in `suite_names`."""
    suites = [suite for suite in study.suites if suite.name in suite_names]
    sampled_count = sum(bool(suite.sample) for suite in suites)
    notes = {
        "Synthetic data: says nothing about real NLI.": study.is_synthetic,
        "Partial: not all runs have finished.": study.partial,
        "Scored on a sample of the test data.": 0 < sampled_count == len(suites),
        "Some of these test sets are sampled.": 0 < sampled_count < len(suites),
        "Four stress categories are rebuilt from MNLI.": any(suite.perturb for suite in suites),
    }
    return " ".join(note for note, applies in notes.items() if applies)


def collect_figure_text(results: StudyResults, scores: pd.DataFrame) -> str:
    """Return the arm titles, suite titles and slice names, which the figures' fonts must cover."""
    titles = [arm.title or "" for arm in results.study.arms] + [
        suite.title or "" for suite in results.study.suites
    ]
    return " ".join([*titles, *scores["slice"].unique()])


def build_preregistration_warnings(results: StudyResults) -> list[str]:
    """Return a warning for each deviation from the preregistered size or primary hypothesis."""
    preregistration, primary, exploratory = (
        results.preregistration,
        results.hypothesis,
        results.exploratory_hypothesis,
    )
    warnings = []
    if preregistration and preregistration.is_inherited and (exploratory or results.is_extended):
        warnings.append(
            "One of the primary arms reuses runs that had already produced verdicts, so the study "
            "inherits their preregistered endpoint, margin, estimator and size."
        )
    if preregistration and results.is_extended:
        registered_size, current_size = preregistration.planned_sizes[-1], results.sample_sizes[-1]
        has_other_subsamples = registered_size.runs_per_trial != current_size.runs_per_trial
        warnings.append(
            "The study was extended: it was preregistered with "
            f"{format_count(registered_size.trial_count, 'trial')}, and is now judged on "
            f"{current_size.trial_count}"
            f"{' with other subsamples' if has_other_subsamples else ''}. To "
            f"correct for repeated testing, its intervals are at {format_confidence_level(results)}"
            " instead of 95%."
        )
    if preregistration and exploratory:
        are_all_exploratory = not primary or (primary.margin, primary.estimator) != (
            exploratory.margin,
            exploratory.estimator,
        )
        warnings.append(
            "The preregistered comparison was "
            f"{describe_hypothesis(results, primary or preregistration.hypothesis)}. "
            + (
                "It remains the primary one. "
                if primary
                else f"It can no longer be tested, because {results.untestable_reason}. "
            )
            + f"That of {describe_hypothesis(results, exploratory)} was specified afterwards, so "
            "it is exploratory, and is adjusted like any secondary comparison."
            + (" All other verdicts are exploratory too." if are_all_exploratory else "")
        )
    return warnings


def _build_study_warnings(results: StudyResults) -> list[str]:
    """Return the explanations of synthetic data, partial results and the preregistration."""
    study, warnings = results.study, []
    if study.is_synthetic:
        warnings.append(
            "The data is synthetic. It was generated with a spurious correlation to exercise the "
            "workflow, and these numbers say nothing about real NLI data."
        )
    if study.partial:
        warnings.append(
            "Let the study finish: stopping as soon as a verdict appears greatly inflates the "
            "false positive rate."
        )
    return warnings + build_preregistration_warnings(results)


def _build_suite_notes(results: StudyResults) -> list[str]:
    """Return the notes on suites that are sampled or rebuilt."""
    suite_titles, suites = get_suite_titles(results), results.study.suites
    sizes = {
        name: format_count(audit["rows"], "row") for name, audit in results.audit["suites"].items()
    }
    sampled_suites = ", ".join(
        f"{suite_titles[suite.name]} ({sizes[suite.name]})" for suite in suites if suite.sample
    )
    notes = [f"These test sets are sampled: {sampled_suites}."] if sampled_suites else []
    return notes + [
        f"{suite_titles[suite.name]}: the word overlap, negation, length mismatch and spelling "
        "error categories are rebuilt from MNLI, and are not the files that their authors released."
        for suite in suites
        if suite.perturb
    ]


def _build_size_notes(results: StudyResults, model_source: ModelSource) -> list[str]:
    """Return the notes on interim analyses, and on the number of trials, epochs and subsamples."""
    study, trial_count, notes = results.study, results.trial_count, []
    if study.looks and not results.is_extended:
        notes.append(
            f"This is the interim analysis at {trial_count} trials, of those planned at "
            f"{', '.join(map(str, study.looks))}. To correct for repeated testing, every interval "
            f"and verdict uses the significance level {results.alpha:.2%} instead of 5%. A "
            "difference that stops a study early tends to be overestimated."
        )
    model_name = model_source["model"].rpartition("/")[2]
    study_size = (model_name, trial_count, study.epochs, len(results.arms_by_train_set))
    paper_size = (_PAPER_MODEL, _PAPER_TRIALS, _PAPER_EPOCHS, _PAPER_TRAIN_SETS)
    if study.task == NLI and results.uses_pretrained_model and study_size != paper_size:
        notes.append(
            "The design follows a paper by Huang, Liu and Bowman (2020), but this is not the "
            f"paper's size. It has {model_source['model']}, "
            f"{format_count(trial_count, 'trial')} and "
            f"{format_count(study.epochs, 'epoch')}; the paper has {_PAPER_MODEL}, "
            f"{_PAPER_TRIALS} and "
            f"{_PAPER_EPOCHS}, on each of {_PAPER_TRAIN_SETS} training sets."
        )
    return notes


def _describe_difference_without_failures(results: StudyResults) -> list[str]:
    """Return a sentence with the primary mean difference without the failed runs, if any."""
    primary, runs, scores = (
        results.study.primary,
        load_table(results, "runs"),
        load_table(results, "scores"),
    )
    runs["status"] = excuse_expected_collapses(results.study, runs["arm"], runs["status"])
    failed_arms = {*runs["arm"][runs["status"] != "ok"]}
    if not (
        primary
        and {primary.arm, primary.baseline} & failed_arms
        and results.study.estimator == "mean"
    ):
        return []
    endpoint_key = get_primary_endpoint_key(results, scores)
    statuses = runs[["train_set", "run", "status"]]
    ok_scores = filter_rows(filter_rows(scores, **endpoint_key).merge(statuses), status="ok")
    trial_means = ok_scores.pivot_table("value", index="run", columns="arm")
    paired_means = trial_means.reindex(columns=[primary.arm, primary.baseline]).dropna()
    if paired_means.empty:
        return []
    difference = format_difference(
        (paired_means[primary.arm] - paired_means[primary.baseline]).mean(),
        results.study.get_metric(endpoint_key["metric"]),
    )
    return [
        "A failed run shifts a mean far more than a median, and widens its interval. Without those "
        f"runs, the primary difference would be {difference}."
    ]


def _build_run_warnings(results: StudyResults, medians: pd.DataFrame) -> list[str]:
    """Return the notices on one model's runs: failures, and scores or glyphs that are missing."""
    suite_titles = get_suite_titles(results)
    warnings = _describe_difference_without_failures(results)
    if "earlier_text" in medians:
        legacy_rows = medians[medians["earlier_text"]]
        warnings += [
            f"For the checkpoint {describe_checkpoint(results, selection)}, the scores on "
            f"{suite_titles[suite]} were computed or selected on its legacy text, which lacked the "
            "space after each added phrase. Those weights were not kept."
            for selection, suite in sorted(
                {*zip(legacy_rows["selection"], legacy_rows["suite"], strict=True)}
            )
        ]
    if missing_characters := find_fonts(collect_figure_text(results, medians))[1]:
        warnings.append(
            f"No installed font has {missing_characters[:12]}, so figures show boxes instead. "
            "Install one, such as Noto, delete the figures and run again."
        )
    scored_targets = set(zip(medians["selection"], medians["suite"], strict=True))
    expected_targets = {
        (selection, suite)
        for selection in results.study.selection
        for validates_on_suite in [SELECTIONS[selection].validates_on == "suite"]
        for suite in (results.study.select_on if validates_on_suite else results.suite_paths)
    }
    warnings += [
        f"{suite_titles[suite]} is not scored at the checkpoint "
        f"{describe_checkpoint(results, selection)}, because some runs' weights or logits were not "
        "kept."
        for selection, suite in sorted(expected_targets - scored_targets)
    ]
    return warnings


def collect_warnings(model_results: StudyResults) -> list[str]:
    """Return the notices that are displayed with the conclusion. None can change a verdict."""
    prefix = format_model_prefix(model_results)
    run_warnings = _build_run_warnings(model_results, load_table(model_results, "medians"))
    return _build_study_warnings(model_results) + [prefix + warning for warning in run_warnings]


def collect_design_notes(model_results: StudyResults) -> list[str]:
    """Return the limitations of the study's design, which are displayed after its summary."""
    model_source = model_results.runs[0].record.model
    return _build_suite_notes(model_results) + _build_size_notes(model_results, model_source)


def summarize_limitations(per_model_results: list[StudyResults], warning_count: int) -> str:
    """Return one paragraph with the main limitations, which refers to any warnings after it."""
    first_results, results = per_model_results[0], per_model_results[0].all_model_results
    study, suite_titles = results.study, get_suite_titles(first_results)
    runs = load_table(results, "runs")
    statuses = excuse_expected_collapses(study, runs["arm"], runs["status"])
    failed_count = len(statuses) - statuses.count("ok")
    scope = join_words(model_results.model_name for model_results in per_model_results)
    if results.uses_pretrained_model:
        scope += f" and {format_count(study.epochs, 'epoch')} of training"
    follows_paper = study.task == NLI and results.uses_pretrained_model and not study.is_synthetic
    if follows_paper and study.epochs != _PAPER_EPOCHS:
        scope += f", where the original paper has {_PAPER_EPOCHS}"
    sampled_suites = [suite_titles[suite.name] for suite in study.suites if suite.sample]
    sentences = {
        "The data is synthetic.": study.is_synthetic,
        f"Only {len(results.runs)} of {len(results.planned_runs)} runs have finished.": (
            results.missing_run_count
        ),
        f"The result applies to {scope}.": True,
        f"{format_count(failed_count, 'run')} failed.": failed_count,
        f"Only a sample was scored of {join_words(sampled_suites or [''])}.": sampled_suites,
        f"See also the {'notes' if warning_count > 1 else 'note'} below.": warning_count,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)
