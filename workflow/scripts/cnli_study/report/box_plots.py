"""Box plots in the original paper's style: a box per arm, a point per run, a panel per slice."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cnli_study.analysis.result_tables import filter_rows, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.report import style
from cnli_study.stats.metrics import Metric
from cnli_study.stats.score_formatting import format_value
from cnli_study.stats.scores import Floats

_PAGE_WIDTH_INCHES = 9.5
_MAX_VERTICAL_BOXES = 4
# In the metric's raw units. A narrower score axis would exaggerate small differences.
_MIN_AXIS_SPAN = 0.1


def _compute_score_limits(values: pd.Series, metric: Metric) -> tuple[float, float]:
    """Return axis limits in display units: within the metric's bounds, plus padding for markers."""
    (lower_bound, upper_bound), scale = metric.bounds or (-np.inf, np.inf), metric.display_scale
    span = min(upper_bound - lower_bound, max(_MIN_AXIS_SPAN, 1.2 * (values.max() - values.min())))
    low = float(np.clip((values.min() + values.max() - span) / 2, lower_bound, upper_bound - span))
    return (low - span / 30) * scale, (low + span + span / 30) * scale


def _wrap_title(title: str, width: int) -> str:
    """Wrap `title` to `width` characters, allowing a line break after an underscore too."""
    return textwrap.fill(title.replace("_", "_\0 "), width).replace("\0 ", "").replace("\0", "")


def _draw_box(
    axes: Axes, position: int, values: Floats, colour: str, estimator: str, is_vertical: bool
) -> None:
    """Draw one box, whose centre line is the mean or the median according to `estimator`."""
    whisker_style = {"color": colour, "lw": 0.9}
    centre_style = {"color": "black", "lw": 1.4, "ls": "-"}
    axes.boxplot(
        values,
        positions=[position],
        widths=0.44,
        orientation="vertical" if is_vertical else "horizontal",
        showfliers=False,
        patch_artist=True,
        boxprops={"facecolor": f"{colour}22", "edgecolor": colour},
        whiskerprops=whisker_style,
        capprops=whisker_style,
        medianprops=centre_style | {"visible": estimator == "median"},
        showmeans=estimator == "mean",
        meanline=True,
        meanprops=centre_style,
    )


def _draw_panel(
    results: StudyResults, axes: Axes, scores: pd.DataFrame, estimator: str, is_vertical: bool
) -> None:
    """Draw every arm's box and runs for `scores`, which has one slice and one metric."""
    metric_name = scores["metric"].iloc[0]
    metric, colours = results.study.get_metric(metric_name), style.assign_arm_colours(results)
    arm_titles = results.study.arm_titles
    # Slicing an (arm axis, score axis) pair with this step gives (x, y).
    axis_order = 1 if is_vertical else -1
    for position, arm in enumerate(arm_titles):
        if (runs := filter_rows(scores, arm=arm)).empty:
            continue
        values = runs["value"].to_numpy() * metric.display_scale
        is_failed = (runs["status"] != "ok").to_numpy()
        _draw_box(axes, position, values, colours[arm], estimator, is_vertical)
        point_positions = position + np.linspace(-0.15, 0.15, len(values)) * (len(values) > 1)
        x, y = (point_positions, values)[::axis_order]
        point_size = 11 if len(values) < 30 else 5
        axes.scatter(
            x[~is_failed], y[~is_failed], point_size, colours[arm], alpha=0.75, lw=0, zorder=3
        )
        axes.scatter(x[is_failed], y[is_failed], 18, "black", marker="x", lw=0.9, zorder=3)
        arm_score = runs["value"].agg(estimator)
        x, y = (position + 0.25 * axis_order, arm_score * metric.display_scale)[::axis_order]
        anchor = ("left", "center") if is_vertical else ("center", "bottom")
        axes.text(
            x, y, format_value(arm_score, metric), ha=anchor[0], va=anchor[1], fontsize="small"
        )
    arm_axis, score_axis = (axes.xaxis, axes.yaxis)[::axis_order]
    tick_labels = [_wrap_title(title, 11 if is_vertical else 22) for title in arm_titles.values()]
    arm_axis.set_ticks(range(len(arm_titles)), tick_labels)
    score_axis.set_label_text(style.format_axis_title(metric))
    score_axis.grid(color="#e8e8e8", linewidth=0.6)
    arm_limits = (-0.45, len(arm_titles) - 0.25) if is_vertical else (len(arm_titles) - 0.6, -0.7)
    limits = arm_limits, _compute_score_limits(scores["value"], metric)
    axes.set(**dict(zip(("xlim", "ylim")[::axis_order], limits, strict=True)))


def build_box_figure(
    results: StudyResults, scores: pd.DataFrame, estimator: str, title: str
) -> Figure:
    """Return a figure with one panel per slice and metric in `scores`, or a placeholder if empty.

    `scores` has rows of scores.tsv. Diverged and collapsed runs are drawn as crosses.
    """
    scores = scores.merge(load_table(results, "runs")[["train_set", "run", "status"]])
    panels = list(scores.groupby(["slice", "metric"], sort=False))
    arm_count = len(results.study.arms)
    # With many arms the boxes are horizontal, so that a panel still fits a phone screen.
    is_vertical = arm_count <= _MAX_VERTICAL_BOXES
    width, height = (
        (0.7 + 0.82 * max(3, arm_count), 2.3) if is_vertical else (4, 0.7 + 0.42 * arm_count)
    )
    if not panels:
        return style.create_placeholder_figure(f"{title}: not scored")
    column_count = min(len(panels), int(_PAGE_WIDTH_INCHES // width), 2 if len(panels) == 4 else 3)
    row_count, is_single_panel = -(-len(panels) // column_count), len(panels) == 1
    figure = Figure(
        figsize=(max(4, width * column_count), height * row_count + 0.6 + 0.4 * is_single_panel)
    )
    for index, ((slice_name, _), panel_scores) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_panel(results, axes, panel_scores, estimator, is_vertical)
        if not (is_single_panel and slice_name == "all"):
            axes.set_title(textwrap.fill(slice_name.replace("_", " "), 30))
    figure.suptitle(textwrap.fill(title, 44 * column_count), fontsize="large")
    return figure
