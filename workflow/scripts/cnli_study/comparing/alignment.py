"""Convert one suite's rows to `Outcomes`, after checking that all runs have the same examples."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.comparing.label_codes import EncodedLabels, encode_labels, encode_spellings
from cnli_study.comparing.label_order import check_label_order
from cnli_study.comparing.table import LOGIT_PREFIX, PRIOR_MATCHED_COLUMN, RUN_SCORE_ID
from cnli_study.domain.outcomes import OVERALL_SLICE, Outcomes, RunId
from cnli_study.domain.tasks import Task
from cnli_study.stats.groups import merge_groups
from cnli_study.stats.prior_matching import match_label_prior
from cnli_study.stats.probabilities import (
    Probabilities,
    build_probabilities,
    check_not_probabilities,
    compute_log_probabilities,
)
from cnli_study.stats.scores import Codes, Floats

# The columns that together identify a run.
RUN_COLUMNS = ["arm", "train_set", "run"]
_PRIOR_MATCHING_SKIPPED = "Prior matching is skipped, because"
# Columns that must have one value for each example id, mapped to their names in error messages.
_EXAMPLE_COLUMN_TITLES = {
    "gold": "gold label",
    "group": "group",
    "slice": "slice",
    "content_digest": "content",
}


@dataclass(frozen=True)
class AlignedOutcomes:
    """The outcomes of all runs on one suite, with the problems detected while aligning them."""

    # For predictions, a run appears once for each of its epochs.
    outcomes: Outcomes
    warnings: list[str]
    # If set, a clause with the evidence that the predicted labels are permuted.
    label_permutation: str | None = None
    # If samples are missing, the outcomes on all examples with the lowest possible score for each
    # missing sample, and with the highest. `outcomes` excludes those examples.
    imputed_outcomes: tuple[Outcomes, Outcomes] | None = None
    # For a metric of probabilities, those of the runs.
    probabilities: Probabilities | None = None
    # Whether each run has one score, and no examples.
    has_run_scores: bool = False
    # By arm: the number of predictions that are empty or not a label.
    invalid_prediction_counts: dict[str, int] = field(default_factory=dict)
    # By arm: the number of samples that errored or have no score.
    error_counts: dict[str, int] = field(default_factory=dict)
    # By arm: the value of a table's `model` column, if it has one.
    models: dict[str, str] = field(default_factory=dict)
    # By arm: the name of a model that several of its evaluation logs give.
    shared_models: dict[str, str] = field(default_factory=dict)


def _format_run_name(row: pd.Series) -> str:
    return "/".join(filter(None, row[RUN_COLUMNS]))


def _get_models(runs: pd.DataFrame) -> dict[str, str]:
    return {arm: model for arm, model in zip(runs["arm"], runs["model"], strict=True) if model}


def _check_examples(table: pd.DataFrame, pass_columns: list[str]) -> None:
    """Raise StudyError unless each pass over the suite has every example exactly once.

    `pass_columns` identify a pass. All rows with the same id must also agree on the example's
    gold label, group, slice and content.
    """
    if len(duplicates := table[table.duplicated([*RUN_COLUMNS, "epoch", "id"])]):
        duplicate = duplicates.iloc[0]
        raise StudyError(
            f"The run {_format_run_name(duplicate)} has the id `{duplicate['id']}` twice; ids must "
            "be unique within a run. If the ids are in another column, name it with --columns "
            "id=NAME. Distinguish suites with a `suite` column, and repeated predictions with an "
            "`epoch` column."
        )
    example_count = table["id"].nunique()
    for _, pass_rows in table.groupby(pass_columns, observed=True):
        if pass_rows["id"].nunique() < example_count:
            missing_ids = sorted(set(table["id"].unique()) - set(pass_rows["id"]))
            reference_row = table[table["id"] == missing_ids[0]].iloc[0]
            raise StudyError(
                f"The run {_format_run_name(pass_rows.iloc[0])} is missing {len(missing_ids):,} "
                f"example ids that other runs have, such as `{missing_ids[0]}` in "
                f"{_format_run_name(reference_row)}. Every run must have the same examples."
            )
    for column in table.columns.intersection(list(_EXAMPLE_COLUMN_TITLES)):
        distinct_rows = table.drop_duplicates(["id", column])
        if len(conflicts := distinct_rows[distinct_rows.duplicated("id", keep=False)]):
            first_row, second_row = (
                row for _, row in conflicts.sort_values("id").head(2).iterrows()
            )
            display_column = "label" if column == "gold" else column
            raise StudyError(
                f"The id `{first_row['id']}` has the {_EXAMPLE_COLUMN_TITLES[column]} "
                f"`{first_row[display_column]}` in {_format_run_name(first_row)}, and "
                f"`{second_row[display_column]}` in {_format_run_name(second_row)}. Every run must "
                "use the same test set."
            )


def _sort_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Sort by run, epoch and id as text, so that a file's row order cannot affect resampling."""
    sorted_categoricals = {
        name: column.cat.reorder_categories(sorted(column.cat.categories))
        for name, column in table.select_dtypes("category").items()
    }
    return table.assign(**sorted_categoricals).sort_values([*RUN_COLUMNS, "epoch", "id"])


def _build_outcomes(
    runs: pd.DataFrame, examples: pd.DataFrame, gold: np.ndarray, predicted: np.ndarray
) -> Outcomes:
    """Build `Outcomes` from `gold` [examples] and `predicted` [runs, examples].

    An example without a group forms its own group.
    """
    id_codes, group_codes = examples["id"].cat.codes, examples["group"].cat.codes.astype(int)
    # Explicit groups get negative codes, so that they cannot collide with the id codes.
    groups = pd.factorize(id_codes.astype(int).where(examples["group"] == "", -1 - group_codes))[0]
    # Slice names are case-insensitive, as in a study: `Negation` and `negation` are one slice.
    slice_column = examples["slice"].astype(str).str.lower()
    slice_names = sorted(set(slice_column) - {"", OVERALL_SLICE})
    slice_masks = {name: (slice_column == name).to_numpy() for name in slice_names}
    merged_groups = None
    if "content_digest" in examples:
        content_codes = pd.factorize(examples["content_digest"])[0]
        first_copies = np.unique(content_codes, return_index=True)[1][content_codes]
        links = np.c_[first_copies, np.arange(len(examples))]
        merged_groups = merge_groups(groups, links[links[:, 0] != links[:, 1]])
    run_ids = list(map(RunId._make, runs[RUN_COLUMNS].to_numpy()))
    return Outcomes(run_ids, gold, predicted, groups, slice_masks, merged_group=merged_groups)


def _compute_prior_matched_predictions(
    table: pd.DataFrame,
    gold: Codes,
    encoded: EncodedLabels,
    label_mapping: dict[str, str],
    task: Task,
) -> tuple[Codes | None, list[str]]:
    """Return the prior-matched predictions as [runs, examples], or None, and any warnings.

    They are computed from the logit columns, or else read from `PRIOR_MATCHED_COLUMN`. There is a
    warning only if the table has such columns and they are incomplete.
    """
    # The columns are sorted, so that their order in the file cannot break a tie.
    if logit_columns := sorted(column for column in table if column.startswith(LOGIT_PREFIX)):
        logit_labels = encode_spellings(
            [column.removeprefix(LOGIT_PREFIX) for column in logit_columns],
            encoded,
            label_mapping,
            task,
        )
        is_gold_label = np.isin(logit_labels, gold)
        if missing_labels := sorted({*gold.tolist()} - {*logit_labels.tolist()}):
            return None, [
                f"{_PRIOR_MATCHING_SKIPPED} there is no column "
                f"{LOGIT_PREFIX}{encoded.vocabulary[missing_labels[0]]}."
            ]
        logits = (
            table[logit_columns]
            .to_numpy()[:, is_gold_label]
            .reshape(-1, len(gold), is_gold_label.sum())
        )
        if np.isnan(logits).any():
            return None, [f"{_PRIOR_MATCHING_SKIPPED} some rows have no logits."]
        run_predictions: list[Any] = [
            match_label_prior(run_logits, gold, logit_labels[is_gold_label])
            for run_logits in logits
        ]
        return None if run_predictions[0] is None else np.stack(run_predictions), []
    if PRIOR_MATCHED_COLUMN not in table or (gold == gold[0]).all():
        return None, []
    spelling_indices, spellings = pd.factorize(table[PRIOR_MATCHED_COLUMN])
    if (codes := encode_spellings(list(spellings), encoded, label_mapping, task)).min() < 0:
        return None, [
            f"{_PRIOR_MATCHING_SKIPPED} some values of {PRIOR_MATCHED_COLUMN} are not labels."
        ]
    return codes[spelling_indices].reshape(-1, len(gold)), []


def _compute_log_probabilities(
    table: pd.DataFrame,
    gold: Codes,
    encoded: EncodedLabels,
    label_mapping: dict[str, str],
    task: Task,
) -> list[Floats]:
    """Return each run's [examples, labels] log-probabilities, from all nonempty logit columns."""
    logit_table = table.filter(regex=f"^{LOGIT_PREFIX}").dropna(axis=1, how="all")
    spellings = [column.removeprefix(LOGIT_PREFIX) for column in logit_table]
    label_codes = encode_spellings(spellings, encoded, label_mapping, task)
    for code in sorted({*gold.tolist()} - {*label_codes.tolist()}):
        raise StudyError(
            "--metric needs a logit column for each label, but there is no column "
            f"{LOGIT_PREFIX}{encoded.vocabulary[code]}."
        )
    if not np.isfinite(logits := logit_table.to_numpy()).all():
        raise StudyError("--metric needs logits, but some are empty or not finite.")
    run_logits = logits.reshape(-1, len(gold), len(spellings))
    for values in run_logits:
        check_not_probabilities(values, "--metric")
    return [
        compute_log_probabilities(values, label_codes, len(encoded.vocabulary))
        for values in run_logits
    ]


def align_predictions(
    table: pd.DataFrame,
    label_mapping: dict[str, str],
    task: Task,
    trust_labels: bool,
    positive: str | None = None,
    needs_probabilities: bool = False,
) -> AlignedOutcomes:
    """Align one suite's rows of gold labels and predictions across runs.

    Raises:
        StudyError: The runs have different examples, the labels cannot be encoded, or one arm's
            labels appear to be permuted and `trust_labels` is false. Also if `positive` is no
            label, or `needs_probabilities` is set and logits are missing.
    """
    table = _sort_rows(table)
    # A test set without positive examples still has a false-positive rate.
    if positive and not label_mapping and positive in {*table["prediction"]} - {*table["label"]}:
        label_mapping = {positive: positive}
    encoded = encode_labels(table, label_mapping, task)
    _check_examples(table.assign(gold=encoded.gold), [*RUN_COLUMNS, "epoch"])
    runs = table.drop_duplicates([*RUN_COLUMNS, "epoch"])
    predicted = encoded.predicted.reshape(len(runs), -1)
    gold = encoded.gold[: predicted.shape[1]]
    outcomes = _build_outcomes(runs, table.iloc[: len(gold)], gold, predicted)
    prior_matched, prior_matching_warnings = _compute_prior_matched_predictions(
        table, gold, encoded, label_mapping, task
    )
    outcomes = replace(
        outcomes, labels=tuple(encoded.vocabulary), prior_matched_predictions=prior_matched
    )
    if positive is not None:
        (positive_code,) = encode_spellings([positive], encoded, label_mapping, task).tolist()
        if positive_code < 0:
            gold_labels = ", ".join(encoded.vocabulary[code] for code in np.unique(gold)[:10])
            raise StudyError(f"--positive must be a label ({gold_labels}); got `{positive}`.")
        outcomes = replace(outcomes, positive=positive_code)
    return AlignedOutcomes(
        outcomes,
        encoded.warnings + prior_matching_warnings,
        None if trust_labels else check_label_order(outcomes, encoded.vocabulary),
        models=_get_models(runs),
        probabilities=build_probabilities(
            outcomes, _compute_log_probabilities(table, gold, encoded, label_mapping, task)
        )
        if needs_probabilities
        else None,
        invalid_prediction_counts=encoded.invalid_prediction_counts,
    )


def align_scores(table: pd.DataFrame) -> AlignedOutcomes:
    """Align one suite's per-example scores across runs, averaging over each run's epochs.

    A NaN score marks a sample that errored. An example that has no score in some run is excluded
    from all runs.

    Raises:
        StudyError: The runs have different examples, or no example has a score in every run.
    """
    table = _sort_rows(table)
    _check_examples(table, RUN_COLUMNS)
    runs = table.drop_duplicates(RUN_COLUMNS)
    examples = table.drop_duplicates("id").sort_values("id")

    def average_epochs(missing_score: float) -> np.ndarray:
        rows = table.assign(score=table["score"].fillna(missing_score))
        mean_scores = rows.groupby([*RUN_COLUMNS, "id"], observed=True)["score"].mean()
        return np.reshape(mean_scores.to_numpy(), (len(runs), -1))

    scores = average_epochs(np.nan)
    is_complete = ~np.isnan(scores).any(axis=0)
    error_counts = table["score"].isna().groupby(table["arm"], observed=True).sum().to_dict()
    imputed_outcomes = None
    if any(error_counts.values()):
        if not is_complete.any():
            counts = ", ".join(f"{count:,} of {arm}" for arm, count in error_counts.items())
            raise StudyError(
                f"Samples that errored or have no score: {counts}. No example has a score in "
                "every run."
            )
        bounds = table["score"].min(), table["score"].max()
        lowest, highest = (
            _build_outcomes(runs, examples, np.zeros(len(examples)), average_epochs(bound))
            for bound in ((0, 1) if 0 <= bounds[0] <= bounds[1] <= 1 else bounds)
        )
        imputed_outcomes = lowest, highest
    outcomes = _build_outcomes(
        runs, examples[is_complete], np.zeros(is_complete.sum()), scores[:, is_complete]
    )
    return AlignedOutcomes(
        outcomes,
        [],
        imputed_outcomes=imputed_outcomes,
        models=_get_models(runs),
        error_counts=error_counts,
        has_run_scores=examples["id"].tolist() == [RUN_SCORE_ID],
    )
