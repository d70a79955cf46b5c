"""Present the findings of the validity checks: beside a table of verdicts, and as a table."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import pandas as pd

from cnli_study.base.formatting import format_count, join_words
from cnli_study.checks.judgement import QUALIFIER_SEPARATOR
from cnli_study.checks.registry import CHECKS, CheckOutcome
from cnli_study.report.contrast_rows import ContrastRow

_MAX_LISTED_ENDPOINTS = 3
_ENDPOINT_COLUMNS = ("model", "selection", "arm", "baseline", "suite", "slice", "metric")


def _describe_scope(rows: Sequence[ContrastRow], total_count: int) -> str:
    """Return a phrase that names the endpoints of `rows`, or nothing if it would name all."""
    if len(rows) == total_count:
        return ""
    titles = [row.endpoint_title for row in rows[:_MAX_LISTED_ENDPOINTS]]
    if other_count := len(rows) - len(titles):
        titles.append(format_count(other_count, "other row"))
    return f" on {join_words(titles)}"


def describe_caveats(pair_rows: Sequence[ContrastRow], *, include_label_bias: bool = False) -> str:
    """Return sentences with the blockers and qualifiers of one pair of arms' verdicts.

    A table or plot needs no `include_label_bias`, because each row's note has that qualifier.
    """
    judged_rows = [row for row in pair_rows if not row.is_blocked]
    rows_by_cause, rows_by_qualifier = defaultdict(list), defaultdict(list)
    for row in pair_rows:
        if row.is_blocked:
            rows_by_cause[row.row["reason"]].append(row)
    for row in judged_rows:
        all_qualifiers = filter(None, row.row["qualifiers"].split(QUALIFIER_SEPARATOR))
        for qualifier in all_qualifiers if include_label_bias else row.qualifiers:
            rows_by_qualifier[qualifier].append(row)
    qualifiers_by_scope = defaultdict(list)
    for qualifier, rows in rows_by_qualifier.items():
        qualifiers_by_scope[_describe_scope(rows, len(judged_rows))].append(qualifier)
    subject = f"{pair_rows[0].arm} against {pair_rows[0].baseline}"
    sentences = [
        f"{subject} is judged{scope}{',' if scope else ''} {', '.join(qualifiers)}."
        for scope, qualifiers in qualifiers_by_scope.items()
    ]
    sentences += [
        f"{subject} has no verdict{_describe_scope(rows, len(pair_rows))}: {cause}."
        for cause, rows in rows_by_cause.items()
    ]
    return " ".join(sentences)


def build_check_table(
    checks: pd.DataFrame, primary_row: ContrastRow, format_detail: Callable[[str], str] = str
) -> pd.DataFrame:
    """Return each check's outcome for `primary_row`, and its effect on the other comparisons.

    `checks` has the rows of checks.tsv, and `format_detail` converts their `detail` for display.
    """
    key = {name: value for name, value in primary_row.row.items() if name in _ENDPOINT_COLUMNS}
    is_primary = (checks[list(key)] == pd.Series(key, dtype=object)).all(axis=1)
    other_counts = checks[~is_primary].value_counts(["check", "outcome"])
    verbs = {CheckOutcome.BLOCKER: "withholds", CheckOutcome.QUALIFIER: "qualifies"}
    rows = [
        {
            "check": CHECKS[name].requirement,
            "outcome": outcome,
            "detail": format_detail(detail),
            "other comparisons": ", ".join(
                f"{verb} {count}"
                for effect, verb in verbs.items()
                if (count := other_counts.get((name, effect)))
            ),
        }
        for name, outcome, detail in checks[is_primary]
        .drop_duplicates("check")[["check", "outcome", "detail"]]
        .itertuples(index=False)
    ]
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]
