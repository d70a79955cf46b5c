"""Draw differences with their intervals, verdicts and margins, using matplotlib."""

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import CARETLEFT, CARETRIGHT

from cnli_study.report import style
from cnli_study.report.contrast_rows import (
    ContrastRow,
    compute_axis_limits,
    has_prior_matched_difference,
)

# The colour and the marker of each verdict.
_VERDICT_STYLES = {
    "better": ("#0072B2", "^"),
    "worse": ("#D55E00", "v"),
    "equivalent": ("#009E73", "s"),
    "inconclusive": ("#666666", "o"),
}
_MAX_PANEL_COLUMNS = 2
# The padding at each end of the x axis, as a fraction of its range.
_AXIS_PADDING = 0.05
_LEGEND_WIDTH_INCHES = 7.6


def _create_prior_matched_marker(x: list[float], y: list[float], label: str = "") -> Line2D:
    return Line2D(
        x, y, lw=0, marker="D", ms=3.5, mfc="white", mec="black", mew=0.6, zorder=4, label=label
    )


def _draw_row(axes: Axes, y: int, contrast_row: ContrastRow, scale: int) -> None:
    """Draw one contrast. A caret marks an adjusted interval that extends past the axis limits."""
    colour, marker = _VERDICT_STYLES[contrast_row.verdict]
    margin = scale * contrast_row.margin
    axes.fill_betweenx([y - 0.5, y + 0.5], -margin, margin, color="#e4e4e4", lw=0)
    for suffix, line_width in {"_adjusted": 0.8, "": 2.4}.items():
        ends = [scale * contrast_row.get_verdict_value(f"{end}{suffix}") for end in ("low", "high")]
        axes.plot(ends, [y, y], color=colour, lw=line_width, solid_capstyle="butt")
    left, right = axes.get_xlim()
    if scale * contrast_row.get_verdict_value("low_adjusted") < left:
        axes.plot(left, y, marker=CARETLEFT, color=colour, ms=6, mew=0)
    if scale * contrast_row.get_verdict_value("high_adjusted") > right:
        axes.plot(right, y, marker=CARETRIGHT, color=colour, ms=6, mew=0)
    x = scale * contrast_row.get_verdict_value("difference")
    axes.plot(x, y, marker, color=colour, ms=6, mec="white", mew=0.5)
    if not math.isnan(contrast_row.secondary_difference):
        axes.add_line(
            _create_prior_matched_marker([scale * contrast_row.secondary_difference], [y])
        )


def _draw_panel(
    axes: Axes, row_keys: list[tuple[str, str]], contrast_rows: list[ContrastRow], scale: int
) -> None:
    """Draw one panel. `row_keys` has the (suite, title) of every y position, from the top."""
    notes: dict[int, str] = {}
    for contrast_row in contrast_rows:
        y = row_keys.index((contrast_row.row["suite"], contrast_row.title))
        _draw_row(axes, y, contrast_row, scale)
        notes |= {y: contrast_row.note} if contrast_row.note else {}
    # A horizontal line separates consecutive suites.
    for y in (y for y in range(1, len(row_keys)) if row_keys[y][0] != row_keys[y - 1][0]):
        axes.axhline(y - 0.5, color="#cccccc", lw=0.5)
    axes.axvline(0, color="black", lw=0.6)
    axes.set_ylim(len(row_keys) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    if notes:
        note_axis = axes.secondary_yaxis("right")
        note_axis.set_yticks([*notes], notes.values(), fontsize="x-small")
        note_axis.tick_params(length=0)
        note_axis.spines["right"].set_visible(False)


def _build_legend_handles(contrast_rows: list[ContrastRow], confidence_level: str) -> list[Line2D]:
    handles = [
        Line2D([], [], color=colour, marker=marker, lw=0, label=verdict)
        for verdict, (colour, marker) in _VERDICT_STYLES.items()
    ]
    if any(row.format_interval() for row in contrast_rows):
        handles += [
            Line2D([], [], color="black", lw=2.4, label=confidence_level),
            Line2D([], [], color="black", lw=0.8, label="adjusted"),
        ]
    if has_prior_matched_difference(contrast_rows):
        handles.append(_create_prior_matched_marker([], [], label="prior-matched"))
    return [*handles, Line2D([], [], color="#e4e4e4", lw=7, label="margin")]


def _format_row_label(contrast_row: ContrastRow, scale: int) -> str:
    """Return the row's title, shortened to 64 characters and marked if its values are rescaled."""
    title = contrast_row.title
    label = title if len(title) <= 64 else f"{title[:30]}\u2026{title[-33:]}"
    return f"{label} \u00d7 100" if contrast_row.metric.display_scale < scale else label


def build_forest_plot(
    panels: list[tuple[str, list[ContrastRow]]], axis_title: str, confidence_level: str
) -> Figure:
    """Return a forest plot, or a placeholder figure if there are no rows.

    All panels share their x limits, so that the sizes of differences are visually comparable.

    Args:
        panels: The title and the rows of each panel.
        axis_title: The x label, without its unit.
        confidence_level: The legend label of the unadjusted intervals, such as `95%`.
    """
    contrast_rows = [row for _, panel_rows in panels for row in panel_rows]
    if not contrast_rows:
        return style.create_placeholder_figure("No two arms have finished runs yet.")
    scale = max(row.metric.display_scale for row in contrast_rows)
    row_labels = {
        (contrast_row.row["suite"], contrast_row.title): _format_row_label(contrast_row, scale)
        for contrast_row in contrast_rows
    }
    grid_column_count = min(len(panels), _MAX_PANEL_COLUMNS)
    grid_row_count = -(-len(panels) // grid_column_count)
    width = 3.4 + grid_column_count * (2.4 + 2 * any(row.note for row in contrast_rows))
    height = 1 + grid_row_count * (1 + 0.19 * len(row_labels))
    figure = Figure(figsize=(max(_LEGEND_WIDTH_INCHES, width), height))
    x_min, x_max = compute_axis_limits(contrast_rows)
    padding = _AXIS_PADDING * (x_max - x_min)
    for index, (title, panel_rows) in enumerate(panels):
        axes = figure.add_subplot(grid_row_count, grid_column_count, index + 1)
        axes.set_xlim(scale * (x_min - padding), scale * (x_max + padding))
        _draw_panel(axes, list(row_labels), panel_rows, scale)
        axes.set_xlabel(f"{axis_title} (points)" if scale > 1 else axis_title)
        is_first_column = index % grid_column_count == 0
        tick_labels = [label if is_first_column else "" for label in row_labels.values()]
        axes.set_yticks(range(len(row_labels)), tick_labels)
        axes.set_title(textwrap.fill(title, 34))
    figure.legend(
        handles=_build_legend_handles(contrast_rows, confidence_level),
        loc="outside upper center",
        ncols=8,
        frameon=False,
        columnspacing=0.8,
    )
    return figure
