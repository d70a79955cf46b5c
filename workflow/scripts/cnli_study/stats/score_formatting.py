"""Format scores, differences and margins consistently in every output.

Arguments are in the metric's own units. A proportion such as 0.5 is displayed as 50.0.
"""

import math

from cnli_study.stats.metrics import Metric


def format_value(value: float, metric: Metric, sign: str = "") -> str:
    """Format `value` without a unit, or return an empty string for NaN.

    `sign` is the sign option of a format specification, such as `+`. Zero never has a sign, and a
    negative number uses the Unicode minus.
    """
    if math.isnan(value):
        return ""
    format_spec = ".1f" if metric.is_proportion else ".3f" if metric.bounds else ".4g"
    text = f"{value * metric.display_scale:{sign}{format_spec}}"
    return text.lstrip("+-") if float(text) == 0 else text.replace("-", "\u2212")


def format_score(value: float, metric: Metric) -> str:
    """Format a score, as in `71.3%` for a proportion."""
    return format_value(value, metric) + ("%" if metric.is_proportion else "")


def format_difference(value: float, metric: Metric, sign: str = "+") -> str:
    """Format a difference of scores, as in `+1.2 points` for a proportion."""
    return format_value(value, metric, sign) + (" points" if metric.is_proportion else "")


def format_interval(low: float, high: float, metric: Metric) -> str:
    """Format an interval as in `+0.4 to +2.0`, or return an empty string if `low` is NaN."""
    if math.isnan(low):
        return ""
    return " to ".join(format_value(bound, metric, "+") for bound in (low, high))


def format_margin(margin: float, metric: Metric) -> str:
    """Format a margin, as in `1 point` for a proportion and `0.02` for another metric."""
    unit = " point" if margin == 0.01 else " points"
    return f"{margin * metric.display_scale:g}" + (unit if metric.is_proportion else "")
