"""Load the runs' prediction files into the arrays that the statistics use."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.table_files import read_column_names, read_table
from cnli_study.config.schema import Suite
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.audit import get_train_set_aliases
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.domain.outputs import (
    DEFAULT_SCORE,
    ExampleOutputs,
    encode_labels,
    read_outputs,
    read_prediction_metadata,
)
from cnli_study.domain.scoring_faults import find_scoring_fault
from cnli_study.domain.tasks import Task
from cnli_study.stats.groups import merge_groups
from cnli_study.stats.metrics import METRICS, MetricInput
from cnli_study.stats.prior_matching import match_label_prior
from cnli_study.stats.scores import Codes

log = logging.getLogger(__name__)

# A bundle stores this column instead of logits. It is null where it would equal `prediction`.
PRIOR_MATCHED_COLUMN = "levelled"


@dataclass(frozen=True)
class SuiteOutcomes(Outcomes):
    """The outcomes on one suite under one selection. Codes index the task's `all_labels`."""

    suite: Suite
    selection: str
    # Whether all outputs are finite, for each run.
    is_finite: list[bool]
    # A [runs, rows] mask of the non-finite per-example scores, which are 0 in `predicted`.
    is_undefined: NDArray[np.bool_]
    # The fault of each arm whose predictions were computed incorrectly.
    scoring_faults: dict[str, str]
    # Whether the runs were scored, or their checkpoints selected, on the legacy stress text.
    has_legacy_text: bool
    # The outcomes of each score in the suite's metrics. `predicted` has the predictions, or the
    # first score if no metric reads them.
    score_outcomes: Mapping[str, "SuiteOutcomes"]


def compute_prior_matched_predictions(
    outputs: ExampleOutputs, path: Path, gold: Codes, task: Task
) -> Codes | None:
    """Return the prior-matched codes of the `outputs` in `path`. Both arrays have shape [rows].

    They are read from the column that a bundle stores, or else computed from the logits. The
    result is None if the file has neither, if `gold` does not allow prior matching, or if NaN
    logits accompany varied predictions, which prior matching would turn into a false collapse.
    """
    if outputs.predictions is not None and PRIOR_MATCHED_COLUMN in read_column_names(path):
        stored_labels = read_table(path, [PRIOR_MATCHED_COLUMN])[PRIOR_MATCHED_COLUMN]
        stored_codes = encode_labels(stored_labels, task)
        return np.where(stored_codes < len(task.all_labels), stored_codes, outputs.predictions)
    if outputs.logits is None:
        return None
    has_varied_predictions = outputs.predictions is not None and np.ptp(outputs.predictions) > 0
    if has_varied_predictions and np.isnan(outputs.logits).any():
        return None
    label_codes = np.array(task.map_label_codes(gold))
    prior_matched = match_label_prior(outputs.logits.astype(float), gold, label_codes)
    return None if prior_matched is None else prior_matched.astype(gold.dtype)


def _get_metric_input(
    outputs: ExampleOutputs, suite: Suite, score_name: str | None
) -> NDArray[Any]:
    """Return the score `score_name`, or for None the label codes. Raise `StudyError` if missing."""
    values: NDArray[Any] | None = outputs.predictions
    if score_name:
        # `loss` can also be the unnamed score.
        default_scores = outputs.scores.get(DEFAULT_SCORE) if score_name == "loss" else None
        values = outputs.scores.get(score_name, default_scores)
    if values is None:
        choices = [*outputs.scores, *(() if outputs.predictions is None else METRICS)]
        missing_output = f"a score named `{score_name}`" if score_name else "a prediction"
        raise StudyError(
            f"The `metrics` of {suite.name} need {missing_output} for each example, but a run has "
            f"none. Make the learner return one, or choose `metrics` from {', '.join(choices)}. "
            "The runs remain stored."
        )
    return values


def _merge_copies(group: Codes, copies: list[list[int]]) -> Codes:
    """Return `group` with one id for the groups of the row indices in each list of `copies`."""
    edges = [(row_indices[0], row_index) for row_indices in copies for row_index in row_indices]
    return merge_groups(group, np.array(edges, int).reshape(-1, 2))


def load_outcomes(
    results: StudyResults, suite: Suite, selection: str, *, match_priors: bool = True
) -> SuiteOutcomes | None:
    """Load every finished run's predictions on `suite` under `selection`.

    If `match_priors` is false, prior matching is skipped unless one of the suite's metrics
    requires it.

    Returns:
        None unless every run has predictions on the same version of the text, because a statistic
        over only some of the runs would not be comparable.

    Raises:
        StudyError: If a run lacks the `prediction` or `score` column that the metrics require.
        DamagedFileError: If a prediction file's row count differs from the suite's.
    """
    task, target_key = results.study.task, (selection, suite.name)
    files = [
        (path, read_prediction_metadata(path), run.checkpoints[target.rule])
        for run in results.runs
        for target, path in run.predictions.items()
        if (target.selection, target.suite) == target_key
    ]
    legacy_text_flags = {metadata.get("earlier_text", False) for _, metadata, _ in files}
    if len(files) < len(results.runs) or len(legacy_text_flags) != 1:
        if files:
            log.info(
                "%s is not scored for %s: not all runs have predictions on the same text",
                suite.name,
                selection,
            )
        return None
    suite_table = read_table(results.suite_paths[suite.name])
    has_labels = not suite.uses_example_scores
    no_gold = np.zeros(len(suite_table), int)
    gold = encode_labels(suite_table["label"], task) if has_labels else no_gold
    needs_prior_matching = has_labels and (
        match_priors or bool(suite.list_metrics(MetricInput.PRIOR_MATCHED_PREDICTIONS))
    )
    score_names = suite.list_metrics(MetricInput.SCORES)
    # Each run's values of each score, and for None its predictions.
    inputs: dict[str | None, list[NDArray[Any]]] = {
        name: [] for name in ([None, *score_names] if has_labels else score_names)
    }
    prior_matched = []
    for path, *_ in files:
        has_stored_match = PRIOR_MATCHED_COLUMN in read_column_names(path)
        outputs = read_outputs(
            path, task, with_logits=needs_prior_matching and not has_stored_match
        )
        for name, run_values in inputs.items():
            run_values.append(_get_metric_input(outputs, suite, name))
            # The file's name has a digest of the suite's rows, so both have the same row order.
            if len(run_values[-1]) != len(suite_table):
                raise DamagedFileError(path)
        if needs_prior_matching:
            codes = compute_prior_matched_predictions(outputs, path, gold, task)
            # Prior matching applies to all runs or to none.
            needs_prior_matching = codes is not None
            prior_matched.append(np.asarray(codes))
    arrays = {name: np.stack(run_values) for name, run_values in inputs.items()}
    undefined_masks = {name: ~np.isfinite(values) for name, values in arrays.items()}
    for name, values in arrays.items():
        values[undefined_masks[name]] = 0
    first_name = next(iter(arrays))
    group = pd.factorize(suite_table["group"].to_pandas())[0]
    copies = results.audit.get("copies", {}).get(suite.name)
    outcomes = SuiteOutcomes(
        runs=[RunId(run.name.arm, run.name.train_set, run.name.trial.name) for run in results.runs],
        gold=gold,
        labels=task.all_labels if has_labels else (),
        positive=suite.positive_code,
        prior_matched_predictions=np.stack(prior_matched) if needs_prior_matching else None,
        output_loaders=[partial(read_outputs, path, task) for path, *_ in files],
        predicted=arrays[first_name],
        group=group,
        merged_group=None if copies is None else _merge_copies(group, copies),
        train_set_aliases=get_train_set_aliases(results.audit),
        slices=compute_slice_masks(suite_table.to_pandas(), suite),
        suite=suite,
        selection=selection,
        is_finite=[metadata["finite"] for _, metadata, _ in files],
        is_undefined=undefined_masks[first_name],
        score_outcomes={},
        scoring_faults={
            run.name.arm: fault
            for run, (_, metadata, _) in zip(results.runs, files, strict=True)
            if (fault := find_scoring_fault(run.record, metadata))
        },
        has_legacy_text=any(
            [*legacy_text_flags, *(checkpoint.has_legacy_text for *_, checkpoint in files)]
        ),
    )
    score_outcomes = {
        name: replace(
            outcomes,
            gold=no_gold,
            labels=(),
            predicted=arrays[name],
            prior_matched_predictions=None,
            is_undefined=undefined_masks[name],
        )
        for name in score_names
    }
    return replace(outcomes, score_outcomes=score_outcomes)


def iterate_outcomes(
    results: StudyResults, *, match_priors: bool = True
) -> Iterator[SuiteOutcomes]:
    """Yield `load_outcomes` for each selection and suite that has them, ordered by selection."""
    for selection in sorted(results.study.selection):
        for suite in results.study.suites:
            if outcomes := load_outcomes(results, suite, selection, match_priors=match_priors):
                yield outcomes
