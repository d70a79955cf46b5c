"""Describe the label bias and prior-matching outcome of a contrast.

Each `row` is a mapping with the columns of contrasts.tsv.
"""

import math
from typing import Any

from cnli_study.checks.judgement import QUALIFIER_SEPARATOR

# The keys are the values of the column `survives_levelling`.
_PRIOR_MATCHING_OUTCOMES = {
    "yes": "survives prior matching",
    "no": "does not survive prior matching",
    "unknown": "no logits for prior matching",
}
# A smaller shift would be displayed as 0.0 points.
_MIN_DISPLAYED_SHIFT = 0.0005


def get_verdict_value(row: Any, column: str) -> float:
    """Return `column`, or its prior-matched counterpart if the verdict is based on that.

    `column` names the difference or an interval bound. A missing value is returned as NaN.
    """
    value = row[f"levelled_{column}" if row["judged_on"] == "levelled" else column]
    return math.nan if value is None else float(value)


def list_other_qualifiers(row: Any) -> list[str]:
    """Return the row's qualifiers, without the one that repeats its prior-matching outcome."""
    qualifiers = list(filter(None, row["qualifiers"].split(QUALIFIER_SEPARATOR)))
    return qualifiers[:-1] if row["survives_levelling"] in ("no", "unknown") else qualifiers


def format_caveats(row: Any) -> str:
    """Return the row's qualifiers and prior-matching note, or nothing if it is blocked."""
    parts = (
        [] if row["blocked_by"] else [*list_other_qualifiers(row), format_prior_matching_note(row)]
    )
    return "; ".join(filter(None, parts))


def _format_label_shift(row: Any) -> str:
    """Return the most shifted label and its shift in percentage points, as in `neutral +17.0`."""
    if abs(row["lean_shift"]) < _MIN_DISPLAYED_SHIFT:
        return "no label shift"
    shift = f"{100 * row['lean_shift']:+.1f}".replace("-", "\u2212")
    return f"{row['lean_label'].replace('_', ' ')} {shift}"


def describe_label_bias(row: Any, arm_title: str) -> str:
    """Return a clause that names the most shifted label, and its shift in percentage points."""
    if abs(shift := row["lean_shift"]) < _MIN_DISPLAYED_SHIFT:
        return "no label is predicted more often"
    label, direction = row["lean_label"].replace("_", " "), "more" if shift > 0 else "less"
    return (
        f"{arm_title} predicts \u201c{label}\u201d {abs(100 * shift):.1f} points {direction} often"
    )


def format_prior_matching_note(row: Any) -> str:
    """Return a note such as `survives prior matching; neutral +17.0`.

    It is empty unless the verdict is `better` or `worse` on a task with labels.
    """
    outcome = row["survives_levelling"]
    return f"{_PRIOR_MATCHING_OUTCOMES[outcome]}; {_format_label_shift(row)}" if outcome else ""
