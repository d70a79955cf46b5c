"""The `table1` job: unique n-gram types per arm, as TSV, Markdown and LaTeX."""

import pandas as pd

from cnli_study.analysis.result_tables import load_table, save_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.files import write_text
from cnli_study.report.escaping import escape_markdown
from cnli_study.report.latex import Column, Table


def compute_mean_type_counts(results: StudyResults) -> pd.DataFrame:
    """Return n-gram type counts as [n, arm], averaged over each arm's training sets."""
    mean_counts = load_table(results, "ngrams").pivot_table("types", "n", "arm", "mean")
    return mean_counts[[arm.name for arm in results.study.arms]].rename_axis(columns=None)


def build_caption(results: StudyResults) -> str:
    """Return the caption of Table 1, which states whether the data is synthetic."""
    suffix = " The data is synthetic." if results.study.is_synthetic else ""
    return "Unique n-gram types in each training set, averaged over an arm's subsamples." + suffix


def _render_markdown(rows: list[list[str]], caption: str) -> str:
    header, *body = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows)
    return "\n".join([header, "|" + "---:|" * len(rows[0]), *body, "", caption, ""])


def _render_latex(rows: list[list[str]], caption: str, study_name: str) -> str:
    """Transpose `rows` to one row per arm, so that any number of arms fits one page column."""
    (_, *orders), *body = map(list, zip(*rows, strict=True))
    columns = [Column("Data", 2.1, is_numeric=False), *(Column(f"n = {n}", 1) for n in orders)]
    table = Table(columns, body, caption, [study_name, "ngrams"], is_wide=False)
    return "\n".join([r"% Needs \usepackage{booktabs}.", *table.render_floats(), ""])


def write_table1(results: StudyResults) -> None:
    """Write tables/table1.tsv, table1.md and table1.tex."""
    mean_counts = compute_mean_type_counts(results)
    save_table(results, "table1", mean_counts.reset_index())
    rows = [["n", *results.study.arm_titles.values()]]
    rows += [[str(n), *(f"{count:,.0f}" for count in row)] for n, row in mean_counts.iterrows()]
    write_text(
        results.get_table_path("table1").with_suffix(".md"),
        _render_markdown(rows, build_caption(results)),
    )
    write_text(
        results.get_table_path("table1").with_suffix(".tex"),
        _render_latex(rows, build_caption(results), results.study.study),
    )
