"""Prepare a DataFrame of display text for the HTML page: titles, headers and column classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from cnli_study.analysis.study_results import StudyResults
from cnli_study.report.titles import format_row_title, get_suite_titles, get_train_set_titles

# More columns do not fit an A4 page, so each row is then laid out as a card at every screen width.
_MAX_COLUMNS = 8
# Matches a formatted number or interval.
_NUMERIC_CELL_PATTERN = re.compile(r"([-+\u2212]?[\d.,]+(e-\d+)?%?( to )?){1,2}")
_COLUMN_HEADERS = {"lr": "learning rate", "train_set": "training set", "arm": "trained on"}


@dataclass(frozen=True)
class HtmlTable:
    """The unescaped text of a table, with the CSS class of each column."""

    headers: list[str]
    # `name` for the first column, and `number`, `status` or `text` for each of the others.
    column_classes: list[str]
    rows: list[list[str]]

    @property
    def is_wide(self) -> bool:
        """Whether the table has too many columns for an A4 page."""
        return len(self.headers) > _MAX_COLUMNS


def _replace_names_with_titles(results: StudyResults, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with display titles. Leading suite, slice and metric columns become one."""
    if list(frame.columns[:3]) == ["suite", "slice", "metric"]:
        row_titles = [format_row_title(results, row) for _, row in frame.iloc[:, :3].iterrows()]
        frame = frame.iloc[:, 3:].copy()
        frame.insert(0, "test set", row_titles, allow_duplicates=True)
        return frame
    train_set_titles, suite_titles = get_train_set_titles(results), get_suite_titles(results)
    titles_by_column = {
        "arm": results.study.arm_titles,
        "data": suite_titles | train_set_titles,
        "train_set": train_set_titles,
        "with": suite_titles,
    }
    frame = frame.replace(
        {column: titles for column, titles in titles_by_column.items() if column in frame}
    )
    return frame.assign(slice=frame["slice"].str.replace("_", " ")) if "slice" in frame else frame


def build_html_table(
    frame: pd.DataFrame, status_columns: Sequence[str] = (), results: StudyResults | None = None
) -> HtmlTable:
    """Convert `frame` to the form that the `render_table` macro displays.

    Args:
        frame: The cells. Missing values become empty strings.
        status_columns: The columns that hold a verdict or status, which are displayed as badges.
        results: If provided, the names of arms, suites and training sets are replaced by titles.
    """
    frame = _replace_names_with_titles(results, frame) if results else frame
    arm_titles = results.study.arm_titles if results else {}
    frame = frame.astype(object).fillna("").astype(str)

    def format_header(column: str) -> str:
        first_word, separator, suffix = column.partition(" ")
        if first_word in arm_titles:
            return arm_titles[first_word] + separator + suffix
        return _COLUMN_HEADERS.get(column, column.replace("_", " "))

    def classify_column(column: str, cells: pd.Series) -> str:
        values = set(cells) - {"", "none"}
        is_numeric = all(_NUMERIC_CELL_PATTERN.fullmatch(value) for value in values)
        return "status" if column in status_columns else "number" if is_numeric else "text"

    column_classes = ["name", *(classify_column(*item) for item in list(frame.items())[1:])]
    headers = [format_header(str(column)) for column in frame]
    return HtmlTable(headers, column_classes, frame.to_numpy().tolist())
