"""Line plots: learning curves, and score against annotation cost."""

import textwrap

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from cnli_study.analysis.cost import build_sweep_curves
from cnli_study.analysis.result_tables import get_primary_endpoint_key
from cnli_study.analysis.study_results import StudyResults, read_history
from cnli_study.report import style
from cnli_study.report.titles import get_suite_titles

# The keys are prices of an edit, relative to the price of a new example.
_LINE_STYLES_BY_EDIT_PRICE = {1.0: "-", 0.5: "--", 0.2: ":"}


def build_learning_curves_figure(results: StudyResults) -> Figure:
    """Return a figure with one column per arm and one line per run.

    The first row has the training loss. With the `in_domain` selection, a second row has the
    validation score. A learner without checkpoints gets a placeholder.
    """
    if not results.learner_kind.saves_checkpoints:
        return style.create_placeholder_figure(
            f"A {results.learner_kind.noun} reports no learning curve."
        )
    arm_titles, colours = results.study.arm_titles, style.assign_arm_colours(results)
    # The axis label and the scale factor of each history column to plot.
    series = {"loss": ("Training loss", 1)}
    if "in_domain" in results.study.selection:
        metric = results.study.get_metric(results.study.selection_metric)
        unit = " (%)" if metric.is_proportion else ""
        series["in_domain"] = f"Validation {metric.title}{unit}", metric.display_scale
    figure = Figure(figsize=(max(4, 2.8 * len(arm_titles)), 0.4 + 2.3 * len(series)))
    axes_grid = figure.subplots(
        len(series), len(arm_titles), sharex="col", sharey="row", squeeze=False
    )
    for run in results.runs:
        arm = run.name.arm
        history = read_history(run.directory, run.record)
        for row_index, (column, (_, scale)) in enumerate(series.items()):
            axes = axes_grid[row_index, list(arm_titles).index(arm)]
            line_style = {"color": colours[arm], "lw": 0.8, "ms": 2, "alpha": 0.6}
            axes.plot(history["step"], history[column] * scale, "o-", **line_style)
    # The HTML page displays each panel separately, so every panel needs its labels.
    for axes_row, (label, _) in zip(axes_grid, series.values(), strict=True):
        for axes, title in zip(axes_row, arm_titles.values(), strict=True):
            axes.set(title=textwrap.fill(title, 26), xlabel="Step", ylabel=label, xlim=(0, None))
            axes.tick_params(labelleft=True, labelbottom=True)
    return figure


def build_sweep_figure(results: StudyResults, medians: pd.DataFrame) -> Figure:
    """Return the primary endpoint's score against annotation cost, for a study with a `sweep`.

    The baseline has one curve, and the augmented arm has one curve per edit price.
    """
    sweep = results.study.sweep
    assert sweep
    endpoint_key = get_primary_endpoint_key(results, medians)
    scale, estimator = (
        results.study.get_metric(endpoint_key["metric"]).display_scale,
        results.study.estimator,
    )
    arm_titles, colours = results.study.arm_titles, style.assign_arm_colours(results)
    augmented, baseline = build_sweep_curves(results, medians)
    figure = Figure(figsize=(4.2, 3.8))
    axes = figure.add_subplot()
    row_counts = baseline["seeds"] + baseline["edits"]
    line_style = {
        "color": colours[sweep.baseline],
        "label": arm_titles[sweep.baseline],
        "marker": "s",
    }
    axes.plot(row_counts, baseline[estimator] * scale, **line_style)  # type: ignore[arg-type]
    for price, dash_style in _LINE_STYLES_BY_EDIT_PRICE.items():
        costs = augmented["seeds"] + price * augmented["edits"]
        label = f"{arm_titles[sweep.arm]}, an edit costing {price:g}"
        axes.plot(
            costs, augmented[estimator] * scale, f"o{dash_style}", c=colours[sweep.arm], label=label
        )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Annotation cost, in new examples")
    axes.set_ylabel(style.format_axis_title(results.study.get_metric(endpoint_key["metric"])))
    axes.set_title(get_suite_titles(results)[endpoint_key["suite"]])
    axes.legend(frameon=False)
    return figure
