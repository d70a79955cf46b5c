"""LaTeX tables that fit both one-column and two-column page layouts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from textwrap import wrap

from cnli_study.report.caveats import describe_caveats
from cnli_study.report.contrast_rows import (
    ContrastRow,
    build_legend_text,
    has_prior_matched_difference,
)
from cnli_study.report.escaping import escape_latex
from cnli_study.stats.score_formatting import format_value

# The capacity of the narrowest common page at the tables' font size, with space for a caption.
_CHARACTERS_PER_LINE, _LINES_PER_PAGE = 76, 38
# If an arm's title has a longer word, the column headers are A and B, defined in the caption.
_MAX_HEADER_WORD_LENGTH = 6
_PREAMBLE = r"""% Compiles standalone, or with \input in a document that has \usepackage{booktabs}.
% Titles outside the Latin script need XeLaTeX or LuaLaTeX, and a font that has them.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\cnlistudyend{}
\else
  \def\cnlistudyend{\end{document}}
  \documentclass{article}
  \usepackage{booktabs}
  \begin{document}
\fi"""


@dataclass(frozen=True)
class Column:
    """A table column. Numeric columns are right-aligned, and text columns are left-aligned."""

    header: str
    # The width relative to the other columns, in arbitrary units.
    relative_width: float
    is_numeric: bool = True


@dataclass(frozen=True)
class Table:
    """A table of unescaped text, which is split into several floats if it exceeds a page."""

    columns: list[Column]
    rows: list[list[str]]
    caption: str
    # These are joined with colons to form the `\label`, after the prefix `tab`.
    label_parts: Sequence[str]
    # Whether the table spans both columns of a two-column page.
    is_wide: bool = True

    @property
    def _width_fractions(self) -> list[float]:
        total_width = sum(column.relative_width for column in self.columns)
        return [0.995 * column.relative_width / total_width for column in self.columns]

    def _paginate_rows(self) -> Iterator[list[list[str]]]:
        """Yield the rows of each page, estimating a row's height by wrapping its cells."""
        page_rows: list[list[str]] = []
        line_count = 0
        for row in self.rows:
            row_height = max(
                len(wrap(cell, max(1, int(_CHARACTERS_PER_LINE * fraction))))
                for cell, fraction in zip(row, self._width_fractions, strict=True)
            )
            if page_rows and line_count + row_height > _LINES_PER_PAGE:
                yield page_rows
                page_rows, line_count = [], 0
            page_rows, line_count = [*page_rows, row], line_count + row_height
        yield page_rows

    def _render_row(self, cells: Sequence[str]) -> str:
        # Text columns after the first are indented, to separate them from right-aligned numbers.
        text_alignments = [r"\raggedright", *[r"\raggedright\leftskip=4pt\relax"] * len(cells)]
        alignments = (
            r"\raggedleft" if column.is_numeric else text_alignments[index]
            for index, column in enumerate(self.columns)
        )
        rendered_cells = (
            f"{alignment} {escape_latex(cell)}"
            for alignment, cell in zip(alignments, cells, strict=True)
        )
        return " & ".join(rendered_cells) + r" \tabularnewline"

    def render_floats(self) -> Iterator[str]:
        """Yield the LaTeX source of one float per page, each with a unique label."""
        environment = "table*" if self.is_wide else "table"
        column_specs = "".join(
            rf"p{{\dimexpr {fraction:.3f}\linewidth-2\tabcolsep}}"
            for fraction in self._width_fractions
        )
        label = ":".join(
            re.sub(r"[^A-Za-z0-9_.]+", "-", part) for part in ("tab", *self.label_parts)
        )
        for page_number, page_rows in enumerate(self._paginate_rows(), 1):
            caption = f"Continued. {self.caption}" if page_number > 1 else self.caption
            page_label = f"{label}:{page_number}" if page_number > 1 else label
            yield "\n".join(
                [
                    rf"\begin{{{environment}}}",
                    r"\centering\footnotesize\setlength{\tabcolsep}{2pt}\setlength{\emergencystretch}{3em}",
                    rf"\begin{{tabular}}{{{column_specs}}}",
                    r"\toprule",
                    self._render_row([column.header for column in self.columns]),
                    r"\midrule",
                    *map(self._render_row, page_rows),
                    r"\bottomrule",
                    r"\end{tabular}",
                    rf"\caption{{{escape_latex(caption)}}}",
                    rf"\label{{{page_label}}}",
                    rf"\end{{{environment}}}",
                ]
            )


def build_contrast_table(
    contrast_rows: list[ContrastRow], caption: str, label_parts: Sequence[str]
) -> Table:
    """Return the table of one pair of arms, with the legend appended to `caption`."""
    arm_headers = [contrast_rows[0].arm, contrast_rows[0].baseline]
    has_prior_matched_column = has_prior_matched_difference(contrast_rows)
    if max(len(word) for title in arm_headers for word in title.split()) > _MAX_HEADER_WORD_LENGTH:
        caption = f"{caption} A is {arm_headers[0]}, and B is {arm_headers[1]}."
        arm_headers = ["A", "B"]
    score_width = 9.5 if all(row.metric.bounds for row in contrast_rows) else 16

    def format_cells(contrast_row: ContrastRow) -> list[str]:
        prior_matched_cell = contrast_row.format_value("levelled_difference")
        if prior_matched_interval := contrast_row.format_interval("levelled_"):
            prior_matched_cell += f" ({prior_matched_interval})"
        verdict = contrast_row.verdict
        if contrast_row.has_prior_matched_verdict:
            verdict += " after prior matching"
        return [
            contrast_row.endpoint_title,
            *(format_value(arm_score, contrast_row.metric) for arm_score in contrast_row.scores),
            contrast_row.format_value("difference"),
            contrast_row.format_interval() or "none",
            *([prior_matched_cell] if has_prior_matched_column else []),
            "; ".join(filter(None, [verdict, contrast_row.note])),
        ]

    columns = [
        Column("Test set", 22, is_numeric=False),
        *(Column(header, score_width) for header in (*arm_headers, "Diff.")),
        Column("Interval", 16),
        *([Column("Prior-matched", 15)] if has_prior_matched_column else []),
        Column("Verdict", 18 if has_prior_matched_column else 28, is_numeric=False),
    ]
    rows = list(map(format_cells, contrast_rows))
    caption_parts = caption, describe_caveats(contrast_rows), build_legend_text(contrast_rows)
    return Table(columns, rows, " ".join(filter(None, caption_parts)), label_parts)


def render_document(tables: Sequence[Table]) -> str:
    r"""Return LaTeX source for `tables` that compiles standalone or through `\input`."""
    floats = [source for table in tables for source in table.render_floats()]
    # LaTeX limits the number of unplaced floats, so flush them after every twelfth.
    body = [
        source + "\n\\clearpage" if index % 12 == 11 else source
        for index, source in enumerate(floats)
    ]
    return "\n\n".join([_PREAMBLE, *body, r"\cnlistudyend"]) + "\n"
