"""The display form of a contrast, which the figures, tables and sentences share with `compare`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cnli_study.analysis.label_bias import (
    format_caveats,
    format_prior_matching_note,
    get_verdict_value,
    list_other_qualifiers,
)
from cnli_study.base.formatting import join_words
from cnli_study.domain.contrasts import ContrastRecord
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.stats.metrics import Metric
from cnli_study.stats.score_formatting import format_interval, format_margin, format_value

PRIOR_MATCHING_EXPLANATION = (
    "A higher score may be only label bias, a tendency to predict one label more often. Prior "
    "matching removes this by shifting each run's logits to match the test set's label frequencies."
)
SLICE_BIAS_CAVEAT = (
    "Prior matching uses the whole test set, so bias on one kind of example can still move a slice."
)


@dataclass(frozen=True)
class ContrastRow:
    """One contrast on one endpoint, with the titles and scores that are needed to display it."""

    row: ContrastRecord
    metric: Metric
    margin: float
    # The display titles of the endpoint, the arm and the baseline.
    endpoint_title: str
    arm: str
    baseline: str
    # The arm's score and the baseline's, aggregated over runs by the row's estimator.
    scores: tuple[float, float]

    @property
    def verdict(self) -> str:
        """`better`, `worse`, `equivalent` or `inconclusive`."""
        return self.row["verdict"]

    @property
    def note(self) -> str:
        """The short text that must accompany the verdict in a table, or an empty string.

        `describe_caveats` explains the words `withheld` and `qualified`.
        """
        if self.is_blocked:
            return "withheld"
        marker = "qualified" if self.qualifiers and self.verdict != "inconclusive" else ""
        return "; ".join(filter(None, [marker, format_prior_matching_note(self.row)]))

    @property
    def full_note(self) -> str:
        """The text that must accompany the verdict in a sentence, or an empty string."""
        return self.row["reason"] if self.is_blocked else format_caveats(self.row)

    @property
    def is_blocked(self) -> bool:
        """Whether a validity check withholds the verdict."""
        return bool(self.row["blocked_by"])

    @property
    def qualifiers(self) -> list[str]:
        """The phrases that the validity checks add, apart from the prior-matching outcome."""
        return list_other_qualifiers(self.row)

    @property
    def has_prior_matched_verdict(self) -> bool:
        """Whether the verdict is based on the prior-matched difference."""
        return self.row["judged_on"] == "levelled"

    @property
    def has_reversed_gain(self) -> bool:
        """Whether a gain on one gold label has no verdict, because prior matching reverses it."""
        low, high = (self.get_verdict_value(f"{end}_adjusted") for end in ("low", "high"))
        return self.has_prior_matched_verdict and self.verdict == "inconclusive" and low * high > 0

    @property
    def is_surviving_slice(self) -> bool:
        """Whether this is a gain or loss on a slice that survives prior matching."""
        return self.row["survives_levelling"] == "yes" and self.row["slice"] != OVERALL_SLICE

    @property
    def is_inconclusive_slice(self) -> bool:
        """Whether this is an inconclusive contrast on a slice, as opposed to a complete suite."""
        return self.verdict == "inconclusive" and self.row["slice"] != OVERALL_SLICE

    @property
    def title(self) -> str:
        """The endpoint's title, marked as prior-matched if the verdict's numbers are."""
        return (
            f"{self.endpoint_title}, prior-matched"
            if self.has_prior_matched_verdict
            else self.endpoint_title
        )

    def get_value(self, column: str) -> float:
        """Return the value in `column`, or NaN if it is null."""
        values: Mapping[str, Any] = self.row
        return math.nan if values[column] is None else float(values[column])

    def get_verdict_value(self, column: str) -> float:
        """Return the value in `column`, or its prior-matched version if the verdict uses that."""
        return get_verdict_value(self.row, column)

    def format_value(self, column: str) -> str:
        """Return the value in `column` with its sign, or an empty string if it is missing."""
        return format_value(self.get_value(column), self.metric, "+")

    def format_interval(self, column_prefix: str = "") -> str:
        """Return the adjusted interval, or an empty string if there is none.

        The `column_prefix` `levelled_` selects the prior-matched interval.
        """
        low, high = (self.get_value(f"{column_prefix}{end}_adjusted") for end in ("low", "high"))
        return format_interval(low, high, self.metric)

    @property
    def verdict_interval(self) -> str:
        """The formatted interval on which the verdict is based."""
        return self.format_interval("levelled_" if self.has_prior_matched_verdict else "")

    @property
    def secondary_difference(self) -> float:
        """The prior-matched difference, or NaN if the verdict is already based on it."""
        is_redundant = self.has_prior_matched_verdict or self.metric.is_prior_matched
        return math.nan if is_redundant else self.get_value("levelled_difference")

    @property
    def plot_values(self) -> dict[str, float]:
        """The x value of each element that a forest plot draws. Missing elements are omitted."""
        values = {end: self.get_verdict_value(f"{end}_adjusted") for end in ("low", "high")}
        values |= {
            "point": self.get_verdict_value("difference"),
            "prior_matched": self.secondary_difference,
            "zero": 0,
        }
        values |= {"margin_low": -self.margin, "margin_high": self.margin}
        return {element: value for element, value in values.items() if not math.isnan(value)}


def has_prior_matched_difference(contrast_rows: Sequence[ContrastRow]) -> bool:
    """Return whether any of the rows has a prior-matched difference."""
    return any(not math.isnan(row.get_value("levelled_difference")) for row in contrast_rows)


def compute_axis_limits(contrast_rows: Sequence[ContrastRow]) -> tuple[float, float]:
    """Return the range of all differences, margins and intervals, in the metrics' raw units.

    The interval of an inconclusive slice is excluded. It can span the metric's entire range, which
    would make the other rows too small to read.
    """
    values = [
        value
        for contrast_row in contrast_rows
        for element, value in contrast_row.plot_values.items()
        if not (contrast_row.is_inconclusive_slice and element in ("low", "high"))
    ]
    return min(values, default=-1), max(values, default=1)


def describe_margins(contrast_rows: Sequence[ContrastRow]) -> str:
    """Return the first row's margin, followed by any different ones: `1 point (0.02 for R3)`."""
    suites_by_margin: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in contrast_rows:
        suites_by_margin[format_margin(row.margin, row.metric), row.metric.title][
            row.row["suite"]
        ] = None
    (first_margin, _), *_ = suites_by_margin
    margin_counts = Counter(title for _, title in suites_by_margin)
    other_margins = ", ".join(
        f"{margin} for {title}" + (f" on {join_words(suites)}" if margin_counts[title] > 1 else "")
        for (margin, title), suites in suites_by_margin.items()
        if margin != first_margin
    )
    return f"{first_margin} ({other_margins})" if other_margins else first_margin


def build_legend_text(contrast_rows: Sequence[ContrastRow]) -> str:
    """Return the sentences that explain the margin and prior matching for a table or plot."""
    margins = describe_margins(contrast_rows)
    sentences = {
        f"The margin, the smallest difference of practical interest, is {margins}.": True,
        PRIOR_MATCHING_EXPLANATION: has_prior_matched_difference(contrast_rows)
        or any(row.row["survives_levelling"] for row in contrast_rows),
        SLICE_BIAS_CAVEAT: any(row.is_surviving_slice for row in contrast_rows),
        "A gain on a slice with one gold label is judged after prior matching.": any(
            row.has_prior_matched_verdict for row in contrast_rows
        ),
        "Each gain or loss lists the label whose predicted frequency changed most, and by how many "
        "points.": any(
            format_prior_matching_note(contrast_row.row) for contrast_row in contrast_rows
        ),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def to_display_table(contrast_rows: Sequence[ContrastRow]) -> pd.DataFrame:
    """Return the rows as a table of display text for the HTML page, without empty columns."""

    def format_cells(contrast_row: ContrastRow) -> dict[str, str]:
        detectable = contrast_row.get_value("detectable")
        # The cell is empty if the detectable difference exceeds the range of a bounded metric.
        is_in_range = detectable < 1 or not contrast_row.metric.bounds
        return {
            "test set": contrast_row.endpoint_title,
            "difference": contrast_row.format_value("difference"),
            "interval": contrast_row.format_interval(),
            "prior-matched": contrast_row.format_value("levelled_difference"),
            "its interval": contrast_row.format_interval("levelled_"),
            "detectable": format_value(detectable, contrast_row.metric) if is_in_range else "",
            "verdict": contrast_row.verdict,
            "note": "judged after prior matching"
            if contrast_row.has_prior_matched_verdict and not contrast_row.note
            else contrast_row.note,
        }

    table = pd.DataFrame(map(format_cells, contrast_rows))
    return table.loc[:, (table != "").any()]
