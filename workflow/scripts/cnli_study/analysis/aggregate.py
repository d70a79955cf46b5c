"""The `aggregate` job: write each run's scores and status, and each arm's summary statistics."""

import logging
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.analysis.endpoints import ScoredEndpoint, iterate_endpoints
from cnli_study.analysis.evidence import excuse_expected_collapses
from cnli_study.analysis.predictions import SuiteOutcomes, iterate_outcomes
from cnli_study.analysis.result_tables import NO_SCORES_HINT, save_model_tables
from cnli_study.analysis.study_results import FinishedRun, StudyResults
from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.domain.tasks import Task
from cnli_study.stats.failures import is_constant

log = logging.getLogger(__name__)

_ENDPOINT_COLUMNS = ["selection", "suite", "slice", "metric"]
# By model name, the result of `build_score_columns` for each endpoint.
type ScoresByModel = dict[str, list[pd.DataFrame]]


def _build_run_table(runs: list[FinishedRun]) -> pd.DataFrame:
    """Return one row per run, with its identifying columns and hyperparameters."""
    return pd.DataFrame(
        {
            "arm": run.name.arm,
            "train_set": run.name.train_set,
            "run": run.name.trial.name,
            "lr": run.name.trial.lr,
            "batch_size": run.name.trial.batch_size,
            "seed": run.record.recipe.seed,
        }
        for run in runs
    )


def build_score_columns(endpoint: ScoredEndpoint) -> pd.DataFrame:
    """Return each run's score on `endpoint`, with the columns that identify the endpoint."""
    evaluator = endpoint.evaluator
    scores = np.where(endpoint.is_undefined, np.nan, evaluator.metric_counts.compute_scores())
    return pd.DataFrame(
        {
            **endpoint.key,
            "value": scores,
            "n": evaluator.sample_size,
            "is_repeat": [run in evaluator.repeated_runs for run in endpoint.members[0].runs],
            "earlier_text": endpoint.has_legacy_text,
        }
    )


def summarize_scores(scores: pd.DataFrame, with_mean: bool = False) -> pd.DataFrame:
    """Return the median, quartiles and run count of `value` for each arm and endpoint.

    `scores` has one row per run and endpoint, as in scores.tsv. An arm's subsamples are pooled, so
    each statistic is over all of its runs. `with_mean` adds the column `mean`. If a run's value
    is NaN, so are its arm's statistics. A row whose `is_repeat` is true counts only in `runs`.
    """
    is_repeat = scores["is_repeat"] if "is_repeat" in scores else False
    groups = scores.assign(
        independent_value=scores["value"].mask(is_repeat & scores["value"].notna())
    ).groupby(["arm", *(column for column in _ENDPOINT_COLUMNS if column in scores)], sort=False)
    values = groups["independent_value"]
    is_defined = groups["value"].count() == values.size()
    mean_column = {"mean": values.mean().where(is_defined)} if with_mean else {}
    legacy_text_column = (
        {"earlier_text": groups["earlier_text"].any()} if "earlier_text" in scores else {}
    )
    quartiles = {
        "median": values.median().where(is_defined),
        "q1": values.quantile(0.25).where(is_defined),
        "q3": values.quantile(0.75).where(is_defined),
    }
    return pd.DataFrame(
        {**quartiles, "runs": values.size(), **mean_column, **legacy_text_column}
    ).reset_index()


def get_label_columns(task: Task) -> list[str]:
    """Return each label's column in label_shares.tsv: its name, after `label_` if that collides."""
    reserved_columns = {"arm", "model", "partial", "earlier_text", *_ENDPOINT_COLUMNS}
    return [f"label_{label}" if label in reserved_columns else label for label in task.all_labels]


def _build_label_proportion_rows(
    run_arms: pd.Series, outcomes: SuiteOutcomes, task: Task
) -> list[Json]:
    """Return one suite's rows of label_shares.tsv, with one for each slice and arm."""
    suite_key = {"selection": outcomes.selection, "suite": outcomes.suite.name}
    return [
        {"arm": arm, **suite_key, "slice": slice_name}
        | dict(
            zip(
                get_label_columns(task),
                outcomes.compute_label_proportions(arm, slice_name),
                strict=True,
            )
        )
        for slice_name in (outcomes.slices if outcomes.labels else ())
        for arm in run_arms.unique()
    ]


def _get_training_details(run: FinishedRun, primary_selection: str) -> Json:
    train_input = run.record.inputs["train"]
    return {
        "steps": run.record.step_count,
        "selected_step": run.checkpoints[primary_selection].step,
        "train_rows": train_input["rows"],
        "truncated": train_input["truncated"],
        "device": run.record.device,
        "precision": run.record.precision,
        "forward": run.record.forward,
        "seconds": run.record.seconds,
    }


def classify_runs(runs: list[FinishedRun], suite_outcomes: list[SuiteOutcomes]) -> NDArray[np.str_]:
    """Return each run's status, with shape [runs]: `diverged`, `collapsed` or `ok`.

    A run diverged if its record says so, or if it has non-finite outputs. It collapsed if, under
    some selection, it predicts almost only one label on every suite that has mixed gold labels.
    """
    is_diverged = np.array([run.record.diverged for run in runs])
    # Each selection has one [runs] mask for each suite with mixed gold labels.
    constant_masks = defaultdict(list)
    for outcomes in suite_outcomes:
        is_diverged |= ~np.array(outcomes.is_finite)
        if not is_constant(outcomes.gold):
            constant_masks[outcomes.selection].append(list(map(is_constant, outcomes.predicted)))
    is_collapsed = np.any([np.all(masks, axis=0) for masks in constant_masks.values()], axis=0)
    return np.select([is_diverged, is_collapsed], ["diverged", "collapsed"], "ok")


def _build_tables(
    known_scores: ScoresByModel, model_results: StudyResults
) -> dict[str, pd.DataFrame]:
    """Return one model's tables by name, and log a warning for each failed run."""
    runs, task = model_results.runs, model_results.study.task
    run_table = _build_run_table(runs)
    suite_outcomes = list(iterate_outcomes(model_results, match_priors=False))
    score_columns = known_scores.get(model_results.model_name) or map(
        build_score_columns, iterate_endpoints(model_results, suite_outcomes)
    )
    endpoint_scores = [run_table.join(columns) for columns in score_columns]
    if not endpoint_scores:
        raise StudyError(f"No suite can be scored. {NO_SCORES_HINT}")
    proportion_rows = [
        row
        for outcomes in suite_outcomes
        for row in _build_label_proportion_rows(run_table["arm"], outcomes, task)
    ]
    run_table["status"] = classify_runs(runs, suite_outcomes)
    statuses = excuse_expected_collapses(model_results.study, run_table["arm"], run_table["status"])
    for _, row in run_table[np.array(statuses) != "ok"].iterrows():
        log.warning(
            "Warning: %s/%s %s. It is still included in the results.",
            row["train_set"],
            row["run"],
            row["status"],
        )

    scores = pd.concat(endpoint_scores, ignore_index=True)
    training_details = pd.DataFrame(
        _get_training_details(run, model_results.study.primary_selection) for run in runs
    )
    return {
        "scores": scores.drop(columns="is_repeat"),
        "medians": summarize_scores(scores, "mean" in model_results.estimators),
        "runs": pd.concat([run_table, training_details], axis=1),
        "label_shares": pd.DataFrame(
            proportion_rows, columns=["arm", *_ENDPOINT_COLUMNS[:3], *get_label_columns(task)]
        ),
    }


def write_scores(results: StudyResults, known_scores: ScoresByModel | None = None) -> None:
    """Write scores.tsv, medians.tsv, runs.tsv and label_shares.tsv.

    `known_scores` can be the result of `write_contrasts`, so that no endpoint is scored twice.

    Raises:
        StudyError: If no run has finished, or if no endpoint can be scored.
    """
    if not results.runs:
        raise StudyError("No run has been evaluated yet, so there are no partial results.")
    save_model_tables(results, partial(_build_tables, known_scores or {}))
