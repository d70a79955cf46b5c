"""The Python API's `Results`: a study's tables as DataFrames, from its directory or bundles."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.analysis.aggregate import write_scores
from cnli_study.analysis.breakdowns import write_breakdowns
from cnli_study.analysis.contrasts import write_contrasts
from cnli_study.analysis.predictions import SuiteOutcomes, load_outcomes
from cnli_study.analysis.study_results import StudyResults, read_history
from cnli_study.analysis.suite_overlap import SHARED_GROUP_COLUMN
from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_frame, read_tsv
from cnli_study.bundles.bundle import open_sources
from cnli_study.bundles.pooling import pool_sources, write_lexical_tables
from cnli_study.bundles.sources import Source, find_study_directory, is_study_directory
from cnli_study.config.schema import Experiment
from cnli_study.data.model_inputs import mask_inputs
from cnli_study.domain.outputs import get_score_column
from cnli_study.domain.tasks import JSON_FIELDS_COLUMN
from cnli_study.plan.plan import Plan
from cnli_study.plan.stamps import get_results_stamp_path, is_up_to_date
from cnli_study.report.table1 import write_table1
from cnli_study.store.layout import SETTINGS_FILE, read_last_settings

_RUN_COLUMNS = ("model", "arm", "train_set", "run")
# The functions that produce each table, in order. `write_lexical_tables` is called separately.
_TABLE_WRITERS: dict[str, tuple[Callable[[StudyResults], object], ...]] = {
    **dict.fromkeys(["scores", "medians", "runs", "label_shares"], (write_scores,)),
    **dict.fromkeys(["contrasts", "exploratory", "checks"], (write_scores, write_contrasts)),
    **dict.fromkeys(
        ["claims", "inflation", "hyperparameters", "break_even"],
        (write_scores, write_contrasts, write_breakdowns),
    ),
    **dict.fromkeys(["ngrams", "words"], ()),
    "table1": (write_table1,),
}


def _find_up_to_date_tables(study_directory: Path) -> dict[str, Path]:
    """Return the stored tables, by name, that are up to date for the study's last settings."""
    if not (settings := read_last_settings(study_directory).get("settings")):
        return {}
    stamp = get_results_stamp_path(Plan(Experiment.model_validate(settings), study_directory))
    paths = study_directory.glob("tables/*.tsv")
    return {
        path.stem: path
        for path in paths
        if is_up_to_date(path, stamp, study_directory / SETTINGS_FILE)
    }


def _define_table_property(name: str, docstring: str) -> cached_property[pd.DataFrame]:
    def get_table(results: Results) -> pd.DataFrame:
        return results.table(name)

    get_table.__doc__ = docstring
    return cached_property(get_table)


def _collect_output_columns(outcomes: SuiteOutcomes) -> dict[str, NDArray[Any]]:
    """Return the [runs * rows] values of each output that every run has, by column name."""
    task, run_columns = outcomes.suite.data.task, []
    for load_outputs in outcomes.output_loaders:
        outputs = load_outputs()
        arrays = {get_score_column(name): values for name, values in outputs.scores.items()}
        if outcomes.labels and outputs.logits is not None:
            arrays |= dict(zip(task.logit_columns, outputs.logits.T, strict=True))
        run_columns.append(arrays)
    labels = np.array([*task.all_labels, ""])
    codes_by_column = {
        "prediction": outcomes.predicted,
        "levelled_prediction": outcomes.prior_matched_predictions,
    }
    return {
        column: labels[codes.ravel()]
        for column, codes in codes_by_column.items()
        if outcomes.labels and codes is not None
    } | {
        column: np.concatenate([arrays[column] for arrays in run_columns])
        for column in run_columns[0]
        if all(column in arrays for arrays in run_columns)
    }


class Results:
    """A study's result tables and predictions, as DataFrames. The sources are never modified.

    A table that is not stored, or is out of date, is computed from the runs on first use.
    """

    scores = _define_table_property(
        "scores", "One row per run, selection, suite, slice and metric."
    )
    medians = _define_table_property("medians", "The scores summarised over each arm's runs.")
    contrasts = _define_table_property("contrasts", "Differences, intervals and verdicts.")
    exploratory = _define_table_property(
        "exploratory", "The current hypothesis, if it differs from the preregistered one."
    )
    checks = _define_table_property("checks", "The outcome of each validity check.")
    runs = _define_table_property("runs", "Each run's settings, step count and status.")
    claims = _define_table_property("claims", "Each declared claim's status and evidence.")
    label_shares = _define_table_property("label_shares", "Each arm's predicted label frequencies.")
    inflation = _define_table_property(
        "inflation", "The increase in score from selecting the checkpoint on the test set."
    )
    hyperparameters = _define_table_property(
        "hyperparameters", "Scores by learning rate and batch size."
    )
    break_even = _define_table_property(
        "break_even", "The break-even price of an edit, from a size sweep."
    )
    ngrams = _define_table_property("ngrams", "Each training set's number of n-gram types.")
    table1 = _define_table_property("table1", "Each arm's number of n-gram types.")
    words = _define_table_property("words", "How strongly each word predicts each label.")

    def __init__(self, sources: Sequence[Path]) -> None:
        """Open bundles, or one directory that contains a study, bundles or only tables."""
        self._source_paths = list(sources)
        self._stored_tables: dict[str, Path] = {}
        self._completed_writers: set[Callable[[StudyResults], object]] = set()
        if len(sources) == 1 and (directory := sources[0]).is_dir():
            bundle_paths = sorted(directory.glob("*.zip"))
            if is_study_directory(directory) or not (
                bundle_paths or (directory / "tables").is_dir()
            ):
                self._source_paths = [directory := find_study_directory(directory)]
                self._stored_tables = _find_up_to_date_tables(directory)
            else:  # The directory contains published results, or the output of `analyse`.
                self._source_paths = bundle_paths
                self._stored_tables = {
                    path.stem: path for path in directory.glob("tables/*.tsv") if not bundle_paths
                }
        self.table("runs")  # This makes invalid input raise now instead of on first use.

    @cached_property
    def _sources_and_results(self) -> tuple[list[Source], StudyResults]:
        """The opened sources and their pooled runs. Temporary files last as long as this object."""
        if not self._source_paths:
            raise StudyError(
                "That directory contains only tables. Load the study's directory or bundles."
            )
        temporary_directory = Path(tempfile.mkdtemp(prefix="cnli-study-"))
        weakref.finalize(self, shutil.rmtree, temporary_directory, ignore_errors=True)
        sources = open_sources(self._source_paths, temporary_directory)
        return sources, pool_sources(sources, temporary_directory / "out", {}, warnings.warn)

    def table(self, name: str) -> pd.DataFrame:
        """Return the result table `name`, such as `contrasts`.

        Raises:
            StudyError: If there is no such table, or if it cannot be computed from the sources.
        """
        if name not in _TABLE_WRITERS:
            raise StudyError(f"There is no table `{name}`, only {', '.join(_TABLE_WRITERS)}.")
        if name in self._stored_tables:
            return read_tsv(self._stored_tables[name])
        sources, results = self._sources_and_results
        writers = _TABLE_WRITERS[name]
        needs_lexical_tables = writers[-1:] not in [(write_scores,), (write_contrasts,)]
        if needs_lexical_tables and not results.get_table_path("words").exists():
            write_lexical_tables(sources, results)
        for writer in writers:
            if writer not in self._completed_writers:
                writer(results)
                self._completed_writers.add(writer)
        return read_tsv(results.get_table_path(name))

    @cached_property
    def histories(self) -> pd.DataFrame:
        """One row per run and validation step, with the training loss and validation scores."""
        run_histories = {
            (run.name.model, run.name.arm, run.name.train_set, run.name.trial.name): read_history(
                run.directory, run.record
            )
            for run in self._sources_and_results[1].runs
        }
        table = pd.concat(run_histories, names=[*_RUN_COLUMNS, None])
        return table.reset_index(list(_RUN_COLUMNS)).reset_index(drop=True)

    def training_rows(self, name: str, run: str | None = None) -> pd.DataFrame:
        """Return the rows of the training set or arm `name`, with the inputs that the model saw.

        If an arm has several training sets, `run` selects the set of the run with that name.

        Raises:
            StudyError: If not exactly one training set matches, or if the sources are bundles.
        """
        sources, results = self._sources_and_results
        matching_runs = [
            run_name
            for run_name in results.planned_runs
            if name in (run_name.train_set, run_name.arm)
        ]
        set_names = sorted(
            {run_name.train_set for run_name in matching_runs if run in (None, run_name.trial.name)}
        )
        if not set_names:
            run_clause = f" with the run `{run}`" if run else ""
            raise StudyError(
                f"There is no arm or training set `{name}`{run_clause}. `runs` lists them."
            )
        if set_names[1:]:
            raise StudyError(
                f"{name} has several training sets. Pass `run`, or a set name such as "
                f"{set_names[0]}."
            )
        if sources[0].is_bundle:
            raise StudyError("Bundles contain no training rows. Load the study's directory.")
        plan = sources[0].plan
        train_set = next(
            candidate for candidate in plan.train_sets if candidate.name == set_names[0]
        )
        rows = read_frame(plan.get_table_path(train_set.table)).drop(
            columns=JSON_FIELDS_COLUMN, errors="ignore"
        )
        return mask_inputs(rows, train_set.arm.input, results.study.task)

    def predictions(self, suite: str, selection: str | None = None) -> pd.DataFrame:
        """Return one row per run and example of `suite`, with its prediction, logits and scores.

        `selection` defaults to the study's primary selection. An invalid prediction is empty.

        Raises:
            StudyError: If the suite does not exist, or if a run has no predictions on it.
        """
        study = (results := self._sources_and_results[1]).study
        if suite not in results.suite_paths:
            raise StudyError(f"There is no suite `{suite}`, only {', '.join(results.suite_paths)}.")
        selection = selection or study.primary_selection
        outcomes = load_outcomes(results, study.get_suite(suite), selection)
        if outcomes is None:
            raise StudyError(f"Not every run has predictions on {suite} for `{selection}`.")
        columns = _collect_output_columns(outcomes)
        examples = read_frame(results.suite_paths[suite]).drop(
            columns=[JSON_FIELDS_COLUMN, SHARED_GROUP_COLUMN], errors="ignore"
        )
        examples = examples.rename(
            columns={column: f"{column}_name" for column in (*_RUN_COLUMNS, *columns)}
            | ({} if outcomes.labels else {"label": "target"})
        )
        run_rows = [
            (run.name.model, *run_id)
            for run, run_id in zip(results.runs, outcomes.runs, strict=True)
        ]
        table = pd.DataFrame(run_rows, columns=_RUN_COLUMNS).merge(examples, how="cross")
        return pd.concat([table, pd.DataFrame(columns)], axis=1)
