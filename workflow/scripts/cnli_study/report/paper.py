"""Build paper/results.tex: each contrast's scores, differences, intervals and verdicts."""

from collections.abc import Iterator

from cnli_study.analysis.result_tables import filter_rows, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_count
from cnli_study.report.latex import Column, Table, build_contrast_table, render_document
from cnli_study.report.titles import (
    build_other_checkpoints_note,
    describe_checkpoint,
    format_confidence_level,
    format_row_title,
    load_rows_by_pair,
)
from cnli_study.report.warnings import build_figure_note, build_preregistration_warnings
from cnli_study.stats.score_formatting import format_value


def _build_tables(model_results: StudyResults) -> Iterator[Table]:
    """Yield one table per pair of arms or, if there are no contrasts, a score table per arm."""
    study, arm_titles = model_results.study, model_results.study.arm_titles
    medians = filter_rows(load_table(model_results, "medians"), selection=study.primary_selection)
    run_counts = medians.groupby("arm")["runs"].first()
    units = "" if study.uses_example_scores else ", in percent, and accuracy unless marked"
    for metric in map(study.get_metric, medians["metric"].unique()):
        if not metric.is_proportion and metric.description:
            units += f"; {metric.title} is {metric.description}, and not in percent"
    score_description = (
        f"{model_results.model_name}, at the checkpoint {describe_checkpoint(model_results)}. "
        f"Scores are {study.estimator}s over runs{units}."
    )
    figure_note = build_figure_note(study, list(model_results.suite_paths))
    caveats = " ".join([figure_note, *build_preregistration_warnings(model_results)])
    label_parts = [study.study]
    if model_results.is_one_of_several_models:
        label_parts.append(model_results.model_name)
    for pair_rows in (rows_by_pair := load_rows_by_pair(model_results)):
        pair = pair_rows[0].row["arm"], pair_rows[0].row["baseline"]
        pair_description = " against ".join(
            f"{arm_titles[arm]} ({format_count(run_counts[arm], 'run')})" for arm in pair
        )
        caption = (
            f"{pair_description} with {score_description} Intervals are at "
            f"{format_confidence_level(model_results)}, adjusted across the study for all but the "
            f"primary comparison. {caveats} {build_other_checkpoints_note(model_results)}"
        )
        yield build_contrast_table(pair_rows, caption, [*label_parts, *pair])
    for arm, arm_medians in () if rows_by_pair else medians.groupby("arm", sort=False):
        body = [
            [
                format_row_title(model_results, row),
                format_value(row[study.estimator], study.get_metric(row["metric"])),
            ]
            for _, row in arm_medians.iterrows()
        ]
        columns = [Column("Test set", 2, is_numeric=False), Column(arm_titles[arm], 1)]
        yield Table(columns, body, f"With {score_description} {caveats}", [*label_parts, arm])


def render_results_tex(per_model_results: list[StudyResults]) -> str:
    """Return the LaTeX source of every model's tables, under the primary selection."""
    return render_document(
        [table for model_results in per_model_results for table in _build_tables(model_results)]
    )
