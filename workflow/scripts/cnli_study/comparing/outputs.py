"""Write the tables, forest plot, report and paper files for `compare --out`."""

import tempfile
from pathlib import Path

import pandas as pd

from cnli_study.analysis.aggregate import summarize_scores
from cnli_study.analysis.contrasts import CONTRAST_COLUMNS
from cnli_study.base.files import write_text
from cnli_study.base.outputs import copy_outputs
from cnli_study.base.package import __version__
from cnli_study.base.table_files import write_tsv
from cnli_study.comparing.report_text import (
    build_comparison_caption,
    build_comparison_methods,
    to_contrast_row,
)
from cnli_study.domain.contrasts import ComparisonResult
from cnli_study.report import latex, sentences, style
from cnli_study.report.caveats import build_check_table, describe_caveats
from cnli_study.report.contrast_rows import ContrastRow, build_legend_text
from cnli_study.report.downloads import read_download, read_figure_downloads
from cnli_study.report.forest_plot import build_forest_plot
from cnli_study.report.html_forest_plot import AxisScale
from cnli_study.report.methods import render_methods_document
from cnli_study.report.page import render_template
from cnli_study.report.references import build_bibliography


def _build_tables(result: ComparisonResult, scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the output tables by name, with the columns of a study's tables where they apply."""
    contrasts, checks = pd.DataFrame(result["contrasts"]), pd.DataFrame(result["checks"])
    shared_columns = [column for column in CONTRAST_COLUMNS if column in contrasts]
    return {
        "contrasts": contrasts[[*shared_columns, "margin", "higher_is_better"]],
        "medians": summarize_scores(scores, with_mean=True),
        "scores": scores.drop(columns="is_repeat"),
        "checks": checks,
    }


def _write_forest_plot(contrast_rows: list[ContrastRow], output_directory: Path) -> None:
    title = f"{contrast_rows[0].arm} \u2212 {contrast_rows[0].baseline}"
    style.use_style(
        title + "".join(contrast_row.title + contrast_row.note for contrast_row in contrast_rows)
    )
    figure = build_forest_plot(
        [(title, contrast_rows)], f"Difference in {contrast_rows[0].row['estimator']}s", "95%"
    )
    note = f"{describe_caveats(contrast_rows)} {build_legend_text(contrast_rows)}".strip()
    style.write_figure(figure, output_directory, "contrasts", note)


def write_outputs(
    result: ComparisonResult, scores: pd.DataFrame, resample_count: int, output_directory: Path
) -> None:
    """Write all output files for the `result` and `scores` that `judge_suites` returned.

    The files are built in a temporary directory, and then copied to `output_directory`.

    Raises:
        StudyError: A file that this program did not write would be overwritten.
    """
    contrast_rows, warnings = list(map(to_contrast_row, result["contrasts"])), result["notices"]
    conclusion, caption = (
        sentences.build_conclusion_sentence(contrast_rows[0]),
        build_comparison_caption(result),
    )
    paragraphs = sentences.append_prior_matching_explanation(
        conclusion, [sentences.describe_estimate(contrast_rows[0], "95%")]
    )
    methods_sentences = [
        *build_comparison_methods(result, contrast_rows, resample_count),
        f"The analysis used cnli-study {__version__}.",
    ]
    latex_table = latex.build_contrast_table(
        contrast_rows, caption, ["comparison", result["arm"], result["baseline"]]
    )
    conclusion_lines = [conclusion, *paragraphs, *(f"Note: {warning}" for warning in warnings)]
    text_files = {
        "paper/results.tex": latex.render_document([latex_table]),
        "paper/methods.md": render_methods_document(
            {"Statistics": methods_sentences},
            {
                "Limits to report": list(
                    filter(
                        None, [describe_caveats(contrast_rows, include_label_bias=True), *warnings]
                    )
                )
            },
        ),
        "paper/references.bib": build_bibliography(" ".join(methods_sentences)),
        "answer.txt": "\n".join(conclusion_lines) + "\n",
    }
    with tempfile.TemporaryDirectory() as temporary_path:
        staging_directory = Path(temporary_path)
        for name, text in text_files.items():
            write_text(staging_directory / name, text)
        for name, frame in _build_tables(result, scores).items():
            write_tsv(staging_directory / "tables" / f"{name}.tsv", frame)
        _write_forest_plot(contrast_rows, staging_directory)
        download_paths = sorted(
            [*staging_directory.glob("paper/*"), *staging_directory.glob("tables/*")]
        )
        html = render_template(
            "comparison.html",
            conclusion=conclusion,
            paragraphs=paragraphs,
            warnings=warnings,
            caption=caption,
            methods=" ".join(methods_sentences),
            contrast_rows=contrast_rows,
            check_table=build_check_table(pd.DataFrame(result["checks"]), contrast_rows[0]),
            scale=AxisScale(contrast_rows),
            files=[
                *map(read_download, download_paths),
                *read_figure_downloads(staging_directory / "figures/contrasts.png"),
            ],
        )
        write_text(staging_directory / "report.html", html)
        copy_outputs(staging_directory, output_directory)
