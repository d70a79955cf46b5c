"""Display titles and descriptions of a study's arms, suites, endpoints and contrasts."""

import math
import re
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import pandas as pd

from cnli_study.analysis.result_tables import filter_rows, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_percent, join_words
from cnli_study.domain.contrasts import EndpointColumn
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.domain.preregistration import PrimaryHypothesis
from cnli_study.domain.selections import SELECTIONS
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.stats.score_formatting import format_margin

# Together with `selection`, these columns of a result table identify an endpoint.
ENDPOINT_COLUMNS: list[EndpointColumn] = ["suite", "slice", "metric"]
# These occur as ordinary words in the program's messages, so `to_report_text` does not replace
# them with a title, even if an arm or suite has the same name.
_RESERVED_WORDS = (
    "a amount answer arm data difference draws duplicate group groups hypothesis input label "
    "labels original originals pair pairs pool prediction premise row rows score slice steps "
    "subsamples suite text example examples model run runs trials verdict words"
).split()


def get_train_set_titles(results: StudyResults) -> dict[str, str]:
    """Return each training set's title by name: its arm's title, plus the suffix of its name."""
    arm_titles = results.study.arm_titles
    return {
        name: arm_titles[arm] + name.removeprefix(arm)
        for name, arm in results.arms_by_train_set.items()
    }


def get_suite_titles(results: StudyResults) -> dict[str, str]:
    """Return the title of each suite, and of each average of suites, by name."""
    titles = {suite.name: suite.title or suite.name for suite in results.study.suites}
    return titles | {
        name: f"{join_words(titles[member] for member in members)}, averaged"
        for name, members in results.averages.items()
    }


def format_model_prefix(model_results: StudyResults) -> str:
    """Return `With MODEL: ` in a study with several models, and otherwise an empty string."""
    return f"With {model_results.model_name}: " if model_results.is_one_of_several_models else ""


def compose_endpoint_title(suite_title: str, slice_name: str, metric_title: str) -> str:
    """Return a title such as `HANS: non entailment (R3)`, omitting `all` and `accuracy`."""
    slice_suffix = f": {slice_name.replace('_', ' ')}" if slice_name != OVERALL_SLICE else ""
    metric_suffix = f" ({metric_title})" if metric_title != "accuracy" else ""
    return suite_title + slice_suffix + metric_suffix


def format_endpoint_title(
    results: StudyResults, suite_name: str, slice_name: str, metric: str = "accuracy"
) -> str:
    """Return the title of an endpoint, using the study's title for `suite_name`."""
    metric_title = results.study.get_metric(metric).title
    return compose_endpoint_title(get_suite_titles(results)[suite_name], slice_name, metric_title)


def format_row_title(results: StudyResults, row: Mapping[str, Any]) -> str:
    """Return the endpoint title of `row`, a mapping with the keys in `ENDPOINT_COLUMNS`."""
    return format_endpoint_title(results, row["suite"], row["slice"], row["metric"])


def to_report_text(results: StudyResults, message: str) -> str:
    """Convert a terminal message for the report: names become titles, and backticks quotes.

    A name is not replaced inside backticks, or before `set` or `sets`, as in `test set`.
    """
    titles = get_suite_titles(results) | get_train_set_titles(results) | results.study.arm_titles
    titles = {name: title for name, title in titles.items() if name not in _RESERVED_WORDS}

    def replace_match(match: re.Match[str]) -> str:
        return f"\u201c{match[1]}\u201d" if match[1] else titles.get(match[0], match[0])

    return re.sub(r"`([^`]+)`|\w(?:[\w.-]*\w)?+(?! sets?\b)", replace_match, message)


def build_contrast_rows(results: StudyResults, contrasts: pd.DataFrame) -> list[ContrastRow]:
    """Return the display form of rows of contrasts.tsv, which may belong to any of the models."""
    key_columns, arm_titles = ["model", "selection", *ENDPOINT_COLUMNS], results.study.arm_titles
    scores = (
        load_table(results.all_model_results, "medians")
        .set_index(["arm", *key_columns])
        .to_dict("index")
    )

    format_text = cache(partial(to_report_text, results))

    def build_row(row: Any) -> ContrastRow:
        row |= {column: format_text(row[column]) for column in ("reason", "qualifiers")}
        key = [row[column] for column in key_columns]
        arm_score, baseline_score = (
            scores.get((row[side], *key), {}).get(row["estimator"], math.nan)
            for side in ("arm", "baseline")
        )
        margin = row.get("margin", results.study.get_margin(row["metric"], row["suite"]))
        titles = format_row_title(results, row), arm_titles[row["arm"]], arm_titles[row["baseline"]]
        return ContrastRow(
            row,
            results.study.get_metric(row["metric"]),
            margin,
            *titles,
            (arm_score, baseline_score),
        )

    return list(map(build_row, contrasts.to_dict("records")))


def load_rows_by_pair(
    model_results: StudyResults, selection: str | None = None
) -> list[list[ContrastRow]]:
    """Return one model's contrasts grouped by pair of arms, with the primary pair first.

    `selection` defaults to the primary selection. Pairs without contrasts are omitted.
    """
    study = model_results.study
    contrasts = filter_rows(
        load_table(model_results, "contrasts"), selection=selection or study.primary_selection
    )
    pairs = dict.fromkeys(
        (pair.arm, pair.baseline) for pair in (study.primary, *study.contrasts) if pair
    )
    contrast_rows = build_contrast_rows(model_results, contrasts)
    rows_by_pair = (
        [
            contrast_row
            for contrast_row in contrast_rows
            if (contrast_row.row["arm"], contrast_row.row["baseline"]) == pair
        ]
        for pair in pairs
    )
    return [pair_rows for pair_rows in rows_by_pair if pair_rows]


def build_other_checkpoints_note(results: StudyResults) -> str:
    """Return the note for a figure or table that omits secondary selections, if there are any."""
    note = "Other checkpoints' verdicts are omitted here, and are in contrasts.tsv."
    return note if results.study.selection[1:] else ""


def format_confidence_level(results: StudyResults) -> str:
    """Return the confidence level of the unadjusted intervals, such as `95%`."""
    return format_percent(1 - results.alpha)


def get_difference_title(results: StudyResults) -> str:
    """Return the name of the statistic by which the study's estimator compares two arms."""
    return (
        "Mean paired difference" if results.study.estimator == "mean" else "Difference in medians"
    )


def describe_hypothesis(results: StudyResults, hypothesis: PrimaryHypothesis) -> str:
    """Return a phrase such as `A against B on MNLI, by the mean, with a margin of 1 point`.

    A preregistered hypothesis may refer to arms or suites that the study no longer has. Their
    recorded names are then used instead of titles.
    """
    arm_titles, metric = results.study.arm_titles, results.study.get_metric(hypothesis.metric)
    pair = (arm_titles.get(arm, arm) for arm in (hypothesis.arm, hypothesis.baseline))
    has_suite = results.averages.get(hypothesis.suite, [hypothesis.suite]) == hypothesis.suites
    has_suite &= hypothesis.suite in get_suite_titles(results)
    endpoint_title = (
        format_row_title(results, hypothesis.to_json())
        if has_suite
        else join_words(hypothesis.suites)
    )
    model_suffix = f" with {hypothesis.model}" if results.all_model_results.study.models[1:] else ""
    return (
        f"{' against '.join(pair)} on {endpoint_title}{model_suffix}, by the "
        f"{hypothesis.estimator}, with a margin of {format_margin(hypothesis.margin, metric)}"
    )


def describe_checkpoint(results: StudyResults, selection: str | None = None) -> str:
    """Return the clause that completes "the checkpoint ...", by default for the primary one."""
    description = SELECTIONS[selection or results.study.primary_selection].description
    kind = results.learner_kind
    return description if kind.saves_checkpoints else f"that the {kind.noun} chose"
