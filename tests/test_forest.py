"""Axis limits and clipping in the matplotlib and HTML forest plots."""

import math

import pytest
from matplotlib.markers import CARETLEFT, CARETRIGHT

from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.report.forest_plot import build_forest_plot
from cnli_study.report.html_forest_plot import AxisScale
from cnli_study.stats.metrics import METRICS


def build_row(slice_name, verdict, low, high):
    row = {"suite": "test", "slice": slice_name, "verdict": verdict, "difference": 0.02}
    row |= {"low": low, "high": high, "low_adjusted": low, "high_adjusted": high}
    row |= {"judged_on": "", "reason": "", "levelled_difference": math.nan}
    row |= {"survives_levelling": "", "lean_label": "", "lean_shift": 0}
    row |= {"blocked_by": "", "qualifiers": ""}
    return ContrastRow(row, METRICS["accuracy"], 0.01, slice_name, "edited", "control", (0.52, 0.5))


OVERALL_ROW = build_row("all", "inconclusive", -0.04, 0.06)
CONCLUSIVE_ROW = build_row("negation", "better", 0.01, 0.16)


@pytest.mark.parametrize(
    ("low", "high", "clipped_sides"),
    [(-0.9, 0.9, "left right"), (-0.9, 0.1, "left"), (-0.01, 0.9, "right"), (-0.04, 0.16, "")],
)
def test_inconclusive_slice_is_clipped_with_arrowheads(low, high, clipped_sides):
    contrast_rows = [OVERALL_ROW, CONCLUSIVE_ROW, build_row("antonym", "inconclusive", low, high)]

    axes = build_forest_plot([("", contrast_rows)], "Difference", "95%").axes[0]
    assert axes.get_xlim() == pytest.approx((-5, 17))
    sides_by_marker = {CARETLEFT: "left", CARETRIGHT: "right"}
    carets = [line for line in axes.lines if line.get_marker() in sides_by_marker]
    assert [(sides_by_marker[caret.get_marker()], *caret.get_ydata()) for caret in carets] == [
        (side, 2) for side in clipped_sides.split()
    ]

    overall_bar, conclusive_bar, slice_bar = map(AxisScale(contrast_rows).build_bar, contrast_rows)
    assert (overall_bar.positions["low"], conclusive_bar.positions["high"]) == (5, 95)
    assert overall_bar.arrowheads + conclusive_bar.arrowheads == []
    actual_sides = ["left" if tip < base else "right" for tip, base in slice_bar.arrowheads]
    assert actual_sides == clipped_sides.split()
    assert all(0 < position < 100 for position in slice_bar.positions.values())
