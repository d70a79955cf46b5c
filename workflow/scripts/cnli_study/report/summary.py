"""Summarize a study's design and findings for readers who have not read the paper or manual."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnli_study.analysis.evidence import excuse_expected_collapses
from cnli_study.analysis.result_tables import load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_count, join_words
from cnli_study.config.arm import Arm
from cnli_study.config.corpus import Corpus
from cnli_study.domain.placebos import PLACEBO_KINDS
from cnli_study.domain.selections import SELECTIONS
from cnli_study.report.conclusion import load_primary_rows
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.report.titles import (
    describe_checkpoint,
    format_model_prefix,
    get_suite_titles,
    load_rows_by_pair,
)
from cnli_study.stats.score_formatting import format_difference

_MAX_LISTED_LABELS = 5
# Descriptions of the built-in corpora that primary contrasts use, for readers new to their names.
_CORPUS_DESCRIPTIONS = {
    "cnli_train": "SNLI's examples, and people's small edits of them that change the label",
    "snli_train": "sentence pairs about photographs",
    "snli_published_union": "sentence pairs about photographs",
    "mnli_dev": "sentence pairs from ten other kinds of text",
    "imdb_cad_train": "film reviews, and people's small edits of them that change the label",
    "imdb_train": "film reviews",
    "amazon_test": "product reviews",
}


def _append_corpus_description(title: str, corpus: Corpus | None) -> str:
    description = _CORPUS_DESCRIPTIONS.get(corpus.name or "") if corpus else None
    return f"{title} ({description})" if description else title


def describe_arm_role(results: StudyResults, arm: Arm) -> str:
    """Return how a placebo or subset arm is derived from its source, or else an empty string."""
    arm_titles = results.study.arm_titles
    if arm.placebo:
        description = PLACEBO_KINDS[arm.placebo.kind].description
        return f"a placebo for {arm_titles[arm.placebo.of]}, in which {description}"
    source_title = next(
        (arm_titles[source.name] for source in results.study.arms if arm.is_subset_of(source)),
        "its data",
    )
    if arm.subset == "seeds":
        return f"only the original examples that the edits in {source_title} were made from"
    if arm.is_subset:
        return f"the original examples in {source_title}, with some of their edits"
    return ""


def describe_task(results: StudyResults) -> str:
    """Return an infinitive phrase such as `to label each text as negative or positive`."""
    inputs, labels = results.study.task.inputs, results.study.task.labels
    if target := results.study.task.target:
        return f"to predict the {target} for each {join_words(inputs)}"
    if labels[_MAX_LISTED_LABELS:]:
        return f"to label each {join_words(inputs)} with one of {len(labels):,} labels"
    label_list = join_words([label.replace("_", " ") for label in labels], "or")
    return f"to label each {join_words(inputs)} as {label_list}"


def describe_arm_data(results: StudyResults, arm: Arm) -> str:
    """Return a phrase with the mean size of an arm's training sets, and how they were produced."""
    audits = [results.audit["train_sets"][name] for name in results.get_train_sets(arm.name)]
    row_count, edit_count = (
        round(np.mean([audit[key] for audit in audits])) for key in ("rows", "edits")
    )
    description = format_count(row_count, "example")
    if len({audit["rows"] for audit in audits}) > 1:
        description = f"about {description}"
    if edit_count and not arm.placebo:
        description += f", of which {edit_count:,} are edited copies of others"
    if arm.placebo:
        description += ", regenerated for each run"
    elif arm.pool:
        frequency = (
            "for each run" if arm.draws == "per_trial" else format_count(len(audits), "time")
        )
        description += f", randomly subsampled {'once' if frequency == '1 time' else frequency}"
    elif audits[1:]:
        description += f", in each of {len(audits)} sets"
    return description


def describe_run_counts(results: StudyResults, runs: pd.DataFrame) -> str:
    """Return text such as `6 training runs: 3 on each kind of data. None failed.`"""
    counts_by_arm = runs["arm"].value_counts()
    counts_by_title = {
        title: counts_by_arm.get(arm, 0) for arm, title in results.study.arm_titles.items()
    }
    breakdown = join_words(f"{count} on {title}" for title, count in counts_by_title.items())
    if len({*counts_by_title.values()}) == 1 and len(counts_by_title) > 1:
        breakdown = f"{counts_by_arm.iloc[0]} on each kind of data"
    statuses = excuse_expected_collapses(results.study, runs["arm"], runs["status"])
    failed_count = len(statuses) - statuses.count("ok")
    return (
        f"{format_count(len(runs), 'training run')}: {breakdown}. {failed_count or 'None'} failed."
    )


def _format_verdict(contrast_row: ContrastRow) -> str:
    return "; ".join(filter(None, [contrast_row.verdict, contrast_row.full_note]))


def _describe_extremes(contrast_rows: list[ContrastRow]) -> dict[str, str]:
    """Return the largest gain and the largest loss, by heading.

    Rows whose verdict is withheld, or is a gain that prior matching reverses, are excluded. If any
    row's metric is a proportion, only such rows are compared.
    """
    contrast_rows = [row for row in contrast_rows if not (row.is_blocked or row.has_reversed_gain)]
    contrast_rows = [row for row in contrast_rows if row.metric.is_proportion] or contrast_rows
    descriptions = {}
    for heading, sign in {"Largest gain": 1, "Largest loss": -1}.items():
        effect_sizes = [
            row.get_verdict_value("difference") * (sign if row.metric.higher_is_better else -sign)
            for row in contrast_rows
        ]
        descriptions[heading] = "None."
        if max(effect_sizes, default=0) > 0:
            extreme = contrast_rows[effect_sizes.index(max(effect_sizes))]
            difference = format_difference(extreme.get_verdict_value("difference"), extreme.metric)
            descriptions[heading] = f"{difference} on {extreme.title} ({_format_verdict(extreme)})."
    return descriptions


def _describe_checkpoint_agreement(
    results: StudyResults, rows_by_selection: dict[str, ContrastRow]
) -> str:
    """Return whether each other selection gives the same verdict as the primary selection."""
    primary_row = rows_by_selection[results.study.primary_selection]
    sentences = [
        f"The one {SELECTIONS[selection].description} "
        f"{'agrees' if row.verdict == primary_row.verdict else 'disagrees'} "
        f"({format_difference(row.get_verdict_value('difference'), row.metric)}, "
        f"{_format_verdict(row)})."
        for selection, row in rows_by_selection.items()
        if row is not primary_row
    ]
    return " ".join(sentences) or "No other was scored."


def _describe_findings(model_results: StudyResults) -> dict[str, str]:
    """Return one model's findings on the primary pair of arms, by heading."""
    if not (rows_by_selection := load_primary_rows(model_results)):
        return {}
    return _describe_extremes(load_rows_by_pair(model_results)[0]) | {
        "Checkpoints": _describe_checkpoint_agreement(model_results, rows_by_selection)
    }


def _describe_data(results: StudyResults) -> Iterator[str]:
    """Yield a sentence for each arm, and then for each suite of the primary endpoint."""
    study, arm_titles = results.study, results.study.arm_titles
    for arm in study.arms:
        role, corpus = describe_arm_role(results, arm), arm.pool or arm.train[0]
        title = arm_titles[arm.name]
        subject = f"{title} ({role})" if role else _append_corpus_description(title, corpus)
        yield f"{subject}: {describe_arm_data(results, arm)}."
    for suite in results.get_member_suites(study.primary.suite) if study.primary else ():
        size = format_count(results.audit["suites"][suite.name]["rows"], "example")
        subject = _append_corpus_description(get_suite_titles(results)[suite.name], suite.data)
        yield f"The conclusion uses {subject}, with {'a sample of ' if suite.sample else ''}{size}."


def build_study_summary(per_model_results: list[StudyResults]) -> dict[str, list[str]]:
    """Return the entries of the summary in the page's header, as lists of lines by heading."""
    first_results = per_model_results[0]
    model_names = join_words(
        model_results.runs[0].record.model["model"]
        + (" with LoRA" if model_results.study.lora else "")
        for model_results in per_model_results
    )
    verb = "fine-tuned" if first_results.all_model_results.uses_pretrained_model else "run"
    summary = {
        "Model": [f"{model_names}, {verb} {describe_task(first_results)}."],
        "Data": list(_describe_data(first_results)),
        "Runs": [
            describe_run_counts(first_results, load_table(first_results.all_model_results, "runs"))
        ],
    }
    for model_results in per_model_results:
        for heading, finding in _describe_findings(model_results).items():
            summary.setdefault(heading, []).append(format_model_prefix(model_results) + finding)
    introduction = (
        f"Scores use each run's checkpoint {describe_checkpoint(first_results.all_model_results)}."
    )
    summary["Checkpoints"] = [" ".join([introduction, *summary.pop("Checkpoints", [])])]
    return summary
