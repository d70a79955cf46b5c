"""Geometry of the HTML forest plot, whose rows are text and SVG so that they reflow on a phone.

All positions are percentages of the width of a row's SVG element, measured from the left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from cnli_study.report.contrast_rows import ContrastRow, compute_axis_limits
from cnli_study.stats.score_formatting import format_value

_MIN_POSITION, _MAX_POSITION, _ARROWHEAD_LENGTH = 1, 99, 2


@dataclass(frozen=True)
class IntervalBar:
    """The geometry and the formatted difference of one row of the plot."""

    contrast_row: ContrastRow
    difference: str
    # The position of each element of `ContrastRow.plot_values`, clipped to the visible range.
    positions: dict[str, float]
    # The (tip, base) positions of an arrowhead for each end of the interval that was clipped.
    arrowheads: list[tuple[float, float]]


class AxisScale:
    """A linear map from differences to positions, shared by all forest plots on a page."""

    def __init__(self, contrast_rows: Sequence[ContrastRow]) -> None:
        self._x_min, self._x_max = compute_axis_limits(contrast_rows)
        self._display_scale = max((row.metric.display_scale for row in contrast_rows), default=1)

    def _to_position(self, x: float) -> float:
        return round(5 + 90 * (x - self._x_min) / (self._x_max - self._x_min), 2)

    @property
    def tick_positions(self) -> dict[str, float]:
        """The position of each axis tick, by its label."""
        limits = self._display_scale * self._x_min, self._display_scale * self._x_max
        ticks = (x for x in MaxNLocator(6).tick_values(*limits) if limits[0] <= x <= limits[1])
        return {
            f"{x:+.3g}".replace("-", "\u2212") if x else "0": self._to_position(
                x / self._display_scale
            )
            for x in ticks
        }

    def build_bar(self, contrast_row: ContrastRow) -> IntervalBar:
        """Return the bar for `contrast_row`, with arrowheads where its interval is clipped."""
        difference = format_value(
            contrast_row.get_verdict_value("difference"), contrast_row.metric, "+"
        )
        unclipped = {name: self._to_position(x) for name, x in contrast_row.plot_values.items()}
        positions = {
            name: min(max(x, _MIN_POSITION), _MAX_POSITION) for name, x in unclipped.items()
        }
        arrowheads = [
            (tip, tip + math.copysign(_ARROWHEAD_LENGTH, tip - unclipped[name]))
            for name, tip in positions.items()
            if tip != unclipped[name]
        ]
        return IntervalBar(contrast_row, difference, positions, arrowheads)
