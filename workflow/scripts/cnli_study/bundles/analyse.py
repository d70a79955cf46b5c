"""`cnli-study analyse`: run the workflow's analysis on bundles or on a study directory."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from cnli_study.analysis.aggregate import write_scores
from cnli_study.analysis.breakdowns import write_breakdowns
from cnli_study.analysis.contrasts import write_contrasts
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.files import Json
from cnli_study.base.outputs import copy_outputs
from cnli_study.bundles.bundle import open_sources
from cnli_study.bundles.pooling import pool_sources, write_lexical_tables
from cnli_study.report.figures import write_figures
from cnli_study.report.page import write_report
from cnli_study.report.table1 import write_table1


def _write_scores_and_contrasts(results: StudyResults) -> None:
    write_scores(results, write_contrasts(results))


ANALYSIS_STEPS = (
    _write_scores_and_contrasts,
    write_breakdowns,
    write_table1,
    write_figures,
    write_report,
)


def run_analysis(
    source_paths: Sequence[Path], output_directory: Path, overrides: Json
) -> Iterator[str]:
    """Write the tables, figures and report of the pooled sources, and yield the messages to print.

    The work happens during iteration. `overrides` may set only the keys in `ANALYSIS_KEYS`.

    Raises:
        StudyError: If a source or override is invalid, the sources are incompatible, or an output
            would replace a user's file.
    """
    warnings: list[str] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        sources = open_sources(source_paths, Path(temporary_directory))
        results = pool_sources(
            sources, Path(temporary_directory, "out"), overrides, warnings.append
        )
        yield from warnings
        write_lexical_tables(sources, results)
        for write_outputs in ANALYSIS_STEPS:
            write_outputs(results)
        copy_outputs(results.output_directory, output_directory)
        yield from (path.read_text("utf-8") for path in results.output_directory.glob("answer.txt"))
    yield f"Wrote {output_directory / 'report.html'}, with tables and figures beside it."
