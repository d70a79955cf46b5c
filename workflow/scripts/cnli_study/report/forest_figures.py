"""A study's forest plots, with one row per endpoint and one panel per pair of arms or model."""

from matplotlib.figure import Figure

from cnli_study.analysis.study_results import StudyResults
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.report.forest_plot import build_forest_plot
from cnli_study.report.titles import (
    format_confidence_level,
    get_difference_title,
    load_rows_by_pair,
)


def _format_panel_title(contrast_rows: list[ContrastRow]) -> str:
    return f"{contrast_rows[0].arm} \u2212 {contrast_rows[0].baseline}"


def _omit_minor_rows(results: StudyResults, pair_rows: list[ContrastRow]) -> list[ContrastRow]:
    """Return the rows without the inconclusive slices of each suite's secondary metrics."""
    main_metrics = {suite.name: next(iter(suite.metrics)) for suite in results.study.suites}
    return [
        row
        for row in pair_rows
        if not row.is_inconclusive_slice or row.row["metric"] == main_metrics[row.row["suite"]]
    ]


def build_contrasts_figure(results: StudyResults) -> Figure:
    """Return the forest plot of one model, with one panel per pair of arms."""
    panels = [
        (_format_panel_title(pair_rows), _omit_minor_rows(results, pair_rows))
        for pair_rows in load_rows_by_pair(results)
    ]
    return build_forest_plot(
        panels, get_difference_title(results), format_confidence_level(results)
    )


def build_models_figure(results: StudyResults) -> Figure:
    """Return the forest plot of the primary pair of arms, with one panel per model."""
    panels = [
        (
            f"{model_results.model_name}: {_format_panel_title(pair_rows)}",
            _omit_minor_rows(results, pair_rows),
        )
        for model_results in results.scored_model_results
        for pair_rows in load_rows_by_pair(model_results)[:1]
    ]
    return build_forest_plot(
        panels, get_difference_title(results), format_confidence_level(results)
    )
