"""The `figures` job.

To add a figure, write a function that builds it, call that here, and add the figure's name to
config/figure_names.py.
"""

from itertools import product

from cnli_study.analysis.result_tables import filter_rows, get_primary_endpoint_key, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.files import is_complete_file, read_json, write_json
from cnli_study.config.figure_names import (
    assign_suite_figure_names,
    list_figure_names,
    list_model_figure_names,
)
from cnli_study.report import style
from cnli_study.report.box_plots import build_box_figure
from cnli_study.report.caveats import describe_caveats
from cnli_study.report.contrast_rows import build_legend_text
from cnli_study.report.forest_figures import build_contrasts_figure, build_models_figure
from cnli_study.report.line_plots import build_learning_curves_figure, build_sweep_figure
from cnli_study.report.titles import (
    build_other_checkpoints_note,
    format_model_prefix,
    get_suite_titles,
    load_rows_by_pair,
)
from cnli_study.report.warnings import collect_figure_text


def _remove_stale_figures(results: StudyResults) -> None:
    """Delete previously generated figures that the study no longer has, and update the manifest.

    Only files that the manifest lists are deleted, so a user's files in the directory are safe.
    """
    figure_directory, current_names = (
        results.output_directory / "figures",
        list_figure_names(results.study),
    )
    manifest_path = figure_directory / ".drawn.json"
    previous_names = read_json(manifest_path)["names"] if is_complete_file(manifest_path) else []
    for name, file_format in product({*previous_names} - {*current_names}, style.FILE_FORMATS):
        (figure_directory / f"{name}.{file_format}").unlink(missing_ok=True)
    write_json(manifest_path, {"names": current_names})


def _build_forest_note(results: StudyResults, pair_count: int | None = None) -> str:
    """Return the footnote of a forest plot of each model's first `pair_count` pairs, or of all."""
    caveats, contrast_rows = [], []
    for model_results in [results] if results.parent else results.scored_model_results:
        for pair_rows in load_rows_by_pair(model_results)[:pair_count]:
            contrast_rows += pair_rows
            if caveat := describe_caveats(pair_rows):
                caveats.append(format_model_prefix(model_results) + caveat)
    if not contrast_rows:
        return ""
    notes = *caveats, build_legend_text(contrast_rows), build_other_checkpoints_note(results)
    return " ".join(notes)


def _write_model_figures(model_results: StudyResults) -> None:
    study, scores = model_results.study, load_table(model_results, "scores")
    suite_titles = get_suite_titles(model_results)
    endpoint_key = get_primary_endpoint_key(model_results, scores)
    primary_suites = [
        suite.name for suite in model_results.get_member_suites(endpoint_key["suite"])
    ]
    # Figure 1 uses the preregistered estimator, even if the study's setting has changed.
    primary_estimator = (model_results.hypothesis or study).estimator
    figure = build_box_figure(
        model_results,
        filter_rows(scores, **endpoint_key),
        primary_estimator,
        suite_titles[endpoint_key["suite"]],
    )
    style.save_study_figure(model_results, figure, "figure1", primary_suites)
    if study.sweep:
        figure = build_sweep_figure(model_results, load_table(model_results, "medians"))
        style.save_study_figure(model_results, figure, "sweep", primary_suites)

    for suite, figure_name in assign_suite_figure_names(study).items():
        rows = filter_rows(scores, selection=study.primary_selection, suite=suite)
        # As in the paper, the figure of a sliced suite shows the slices without the overall score.
        # That is for the first metric with slices. The other metrics show their overall score.
        is_overall = rows["slice"] == "all"
        rows = rows[is_overall != rows["metric"].isin(rows["metric"][~is_overall][:1])]
        figure = build_box_figure(model_results, rows, study.estimator, suite_titles[suite])
        style.save_study_figure(model_results, figure, figure_name, [suite])

    figure = build_learning_curves_figure(model_results)
    style.save_study_figure(model_results, figure, "learning_curves", [])
    if study.contrasts:
        figure, note = build_contrasts_figure(model_results), _build_forest_note(model_results)
        style.save_study_figure(model_results, figure, "contrasts", list(suite_titles), note)


def write_figures(results: StudyResults) -> None:
    """Write every figure to figures/. A model without finished runs gets placeholders.

    Raises:
        StudyError: The study's `figure_style` is invalid.
    """
    style.use_style(
        collect_figure_text(results, load_table(results, "scores")), results.study.figure_style
    )
    _remove_stale_figures(results)
    scored_results = results.scored_model_results
    for model_results in results.per_model_results:
        if model_results in scored_results:
            _write_model_figures(model_results)
        else:
            for name in list_model_figure_names(results.study):
                placeholder = style.create_placeholder_figure("No run has finished yet.")
                style.save_study_figure(model_results, placeholder, name, [])
    if "models" in list_figure_names(results.study):
        note = _build_forest_note(results, 1)
        if results.study.contrasts[1:]:
            note += " Other pairs of arms are in each model's own plot."
        style.save_study_figure(
            results, build_models_figure(results), "models", list(results.suite_paths), note
        )
