"""A study's conclusion in prose: the primary contrast, and any exploratory one."""

import math
from itertools import combinations

import numpy as np

from cnli_study.analysis.label_bias import format_prior_matching_note
from cnli_study.analysis.result_tables import filter_rows, get_primary_endpoint_key, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import join_words
from cnli_study.report import sentences
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.report.titles import (
    ENDPOINT_COLUMNS,
    build_contrast_rows,
    format_confidence_level,
    format_endpoint_title,
)
from cnli_study.stats.estimates import MIN_TRIALS
from cnli_study.stats.score_formatting import format_difference, format_score


def load_primary_rows(results: StudyResults) -> dict[str, ContrastRow]:
    """Return the primary contrast under each selection, or an empty dict if there is none."""
    if not (primary := results.study.primary):
        return {}
    metric = get_primary_endpoint_key(results, load_table(results, "medians"))["metric"]
    contrasts = filter_rows(load_table(results, "contrasts"), **primary.model_dump(), metric=metric)
    return {
        contrast_row.row["selection"]: contrast_row
        for contrast_row in build_contrast_rows(results, contrasts)
    }


def load_primary_row(results: StudyResults) -> ContrastRow | None:
    """Return the primary contrast under the primary selection, or None if it has no result."""
    return load_primary_rows(results).get(results.study.primary_selection)


def format_research_question(results: StudyResults) -> str:
    """Return the question that the report displays above its conclusion."""
    primary, arm_titles = results.study.primary, results.study.arm_titles
    if not primary:
        return (
            f"How well does a model do after training on {join_words(arm_titles.values(), 'or')}?"
        )
    return (
        f"Does a model trained on {arm_titles[primary.arm]} do better on "
        f"{format_endpoint_title(results, primary.suite, primary.slice)} than one trained on "
        f"{arm_titles[primary.baseline]}?"
    )


def _describe_influential_run(results: StudyResults, contrast_row: ContrastRow) -> str:
    """Return a sentence on a trial whose removal reverses the sign of the difference.

    It names the run of that trial that is furthest from its arm's median, and starts with a space.
    It is empty if no trial reverses the sign, or if an arm has too few trials for a verdict.
    """
    row, arms = contrast_row.row, [contrast_row.row["arm"], contrast_row.row["baseline"]]
    endpoint_values: dict[str, str] = {column: row[column] for column in ENDPOINT_COLUMNS}
    scores = filter_rows(
        load_table(results, "scores"), selection=row["selection"], **endpoint_values
    )
    scores = scores[scores["arm"].isin(arms)]
    if scores["value"].isna().any() or scores.groupby("arm")["run"].nunique().min() < MIN_TRIALS:
        return ""

    def compute_difference_without(trial: str) -> float:
        arm_scores = scores[scores["run"] != trial].groupby("arm")["value"].agg(row["estimator"])
        return float(arm_scores[arms[0]] - arm_scores[arms[1]])

    leave_one_out = {trial: compute_difference_without(trial) for trial in scores["run"].unique()}
    sign = np.sign(round(contrast_row.get_value("difference"), 9))
    influential_trial = min(leave_one_out, key=lambda trial: sign * leave_one_out[trial])
    if sign * round(leave_one_out[influential_trial], 9) >= 0:
        return ""
    deviations = (scores["value"] - scores.groupby("arm")["value"].transform("median")).abs()
    outlier = scores.loc[deviations[scores["run"] == influential_trial].idxmax()]
    return (
        f" A single run decides the sign: one of {results.study.arm_titles[outlier['arm']]} "
        f"scored {format_score(outlier['value'], contrast_row.metric)}, and without its trial the "
        f"difference is {format_difference(leave_one_out[influential_trial], contrast_row.metric)}."
    )


def _describe_model_estimate(model_results: StudyResults, contrast_row: ContrastRow) -> str:
    """Return the paragraph with one model's numbers. Only the primary model's is unadjusted."""
    hypothesis = model_results.hypothesis
    is_primary = hypothesis and hypothesis.model == model_results.model_name
    interval_name = format_confidence_level(model_results) if is_primary else "adjusted"
    return sentences.describe_estimate(
        contrast_row, interval_name, _describe_influential_run(model_results, contrast_row)
    )


def _differ_significantly(first: ContrastRow, second: ContrastRow) -> bool:
    """Return whether the two differences are further apart than their intervals allow.

    The half-widths combine as if independent, which is conservative on the same test examples.
    """
    half_widths = (
        (row.get_value("high_adjusted") - row.get_value("low_adjusted")) / 2
        for row in (first, second)
    )
    distance = abs(first.get_value("difference") - second.get_value("difference"))
    return distance > math.hypot(*half_widths)


def conclude_across_models(rows_by_model: dict[str, ContrastRow]) -> str:
    """Return the first model's verdict, and how the effects with the other models compare."""
    first_row = next(iter(rows_by_model.values()))
    judged_rows = [row for row in rows_by_model.values() if not row.is_blocked]
    if any(
        first.verdict != second.verdict and _differ_significantly(first, second)
        for first, second in combinations(judged_rows, 2)
    ):
        return "The verdict is not the same with every model."
    verdict = sentences.describe_verdict(first_row)
    agreeing_rows = {
        name: row
        for name, row in rows_by_model.items()
        if sentences.describe_verdict(row) == verdict
    }
    sentence = (
        f"With {join_words(agreeing_rows)}{' alike' if len(agreeing_rows) > 1 else ''}: {verdict}"
    )
    if notes := "; ".join(
        f"{name}: {note}"
        for name, row in agreeing_rows.items()
        if (note := format_prior_matching_note(row.row))
    ):
        sentence += f" ({notes})"
    other_names = [
        name
        for name, row in rows_by_model.items()
        if name not in agreeing_rows and not row.is_blocked
    ]
    if (
        other_names
        and not first_row.is_blocked
        and not any(_differ_significantly(first_row, rows_by_model[name]) for name in other_names)
    ):
        sentence += f"; the effect with {join_words(other_names)} does not differ significantly"
    return f"{sentence}."


def build_conclusion(per_model_results: list[StudyResults]) -> tuple[str, list[str]]:
    """Return one concluding sentence for all models, and a supporting paragraph per model."""
    if per_model_results[0].study.primary is None:
        return "This study has no primary comparison.", ["The report has its scores."]
    primary_rows = {
        model_results: contrast_row
        for model_results in per_model_results
        if (contrast_row := load_primary_row(model_results))
    }
    if not primary_rows:
        return "There is no conclusion yet.", ["One of the two primary arms has no finished run."]
    (first_results, first_row), *_ = primary_rows.items()
    # A withheld verdict has no qualifiers, so it would not otherwise say this.
    prefix = "" if first_results.hypothesis else "Exploratory: "
    if not first_results.is_one_of_several_models:
        paragraph = _describe_model_estimate(first_results, first_row)
        return prefix + sentences.build_conclusion_sentence(first_row), [paragraph]
    conclusion = prefix + conclude_across_models(
        {model_results.model_name: row for model_results, row in primary_rows.items()}
    )
    return conclusion, [
        f"With {model_results.model_name}: {sentences.build_conclusion_sentence(contrast_row)} "
        f"{_describe_model_estimate(model_results, contrast_row)}"
        for model_results, contrast_row in primary_rows.items()
    ]


def build_exploratory_paragraphs(results: StudyResults) -> list[str]:
    """Return a paragraph per exploratory contrast, if the preregistered one is also scored.

    Otherwise return an empty list, because the conclusion itself is then the exploratory contrast.
    """
    contrasts = load_table(results, "exploratory")
    return [
        "Exploratory, since it was specified after the results were known: "
        f"{sentences.build_conclusion_sentence(contrast_row)} "
        f"{sentences.describe_estimate(contrast_row, 'adjusted')}"
        for contrast_row in build_contrast_rows(
            results, contrasts if results.hypothesis else contrasts[:0]
        )
    ]
