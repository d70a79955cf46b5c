"""Encode external gold and predicted labels as integers, checking that they share a vocabulary."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.data.cells import is_missing, normalize_label
from cnli_study.domain.tasks import Task, strip_label_markup
from cnli_study.stats.scores import Codes

# The largest accepted fraction of predictions that are one below or above the numeric gold labels.
_MAX_OFF_BY_ONE_FRACTION = 0.1
_MAX_VOCABULARY_WARNINGS = 5
_DECIMAL_PATTERN = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?")


def _canonicalize_spellings(
    spellings: set[str], label_mapping: dict[str, str], task: Task
) -> dict[str, str]:
    """Map each spelling to a label: by `label_mapping`, else by `task`, else to its label key."""
    spelling_keys = {spelling: normalize_label(spelling) for spelling in spellings}
    mapped_labels = {
        normalize_label(spelling): task.parse_label(label) or normalize_label(label)
        for spelling, label in label_mapping.items()
    }
    ambiguous_initial = task.find_ambiguous_initial(
        {key for key in spelling_keys.values() if not key.isdigit()}
    )
    return {
        spelling: mapped_labels.get(key)
        or (key != ambiguous_initial and task.parse_label(key))
        or key
        for spelling, key in spelling_keys.items()
    }


@dataclass(frozen=True)
class EncodedLabels:
    """The gold labels and predictions of a table, as integer codes."""

    # Indices into `vocabulary`, one for each row. `len(vocabulary)` marks an invalid prediction.
    gold: Codes
    predicted: Codes
    vocabulary: list[str]
    # By arm: the number of predictions that are empty or not a label.
    invalid_prediction_counts: dict[str, int]
    warnings: list[str]


def _check_gold_labels(gold_labels: set[str], declared_labels: set[str]) -> None:
    """Raise StudyError if an undeclared gold label is a missing-value marker or a decimal."""
    if any(label in ("-", "-1") or is_missing(label) for label in gold_labels - declared_labels):
        raise StudyError(
            "Some gold labels are `-`, `-1` or `NA`, which means unlabelled. Drop those rows, or "
            "map the values to labels with --labels."
        )
    if decimals := sorted(filter(_DECIMAL_PATTERN.fullmatch, gold_labels - declared_labels)):
        raise StudyError(
            f"Gold values such as `{decimals[0]}` are scores, not labels, and exact matching "
            "would count a close value as wrong. Give each row a `score` instead, such as its "
            "error. If the values are classes, declare them all with --task."
        )


def _build_vocabulary_warnings(
    gold_labels: set[str], predicted_labels: set[str], task: Task
) -> list[str]:
    """Return warnings about labels that occur only as gold labels or only as predictions."""
    hint = "".join(
        f" If the suite is two-way, add --labels {fine_label}={merged_label}."
        for fine_label, merged_label in task.find_coarse_label_aliases(gold_labels).items()
    )
    warnings = [
        f"`{label}` is predicted but never gold, so it is always wrong.{hint}"
        for label in sorted(predicted_labels - gold_labels)
    ]
    warnings += [
        f"`{label}` is gold but never predicted."
        for label in sorted(gold_labels - predicted_labels)
    ]
    if len(warnings) > _MAX_VOCABULARY_WARNINGS:
        return [*warnings[:_MAX_VOCABULARY_WARNINGS], f"There are {len(warnings)} such labels."]
    return warnings


def _check_invalid_predictions(
    arm: str, invalid_counts: pd.Series, prediction_count: int, gold_labels: set[str]
) -> str:
    """Return a warning about an arm's predictions that are not labels.

    `invalid_counts` maps each such value to its frequency, in descending order.

    Raises:
        StudyError: Most predictions are invalid, or numeric predictions appear to be off by one.
    """
    numeric_labels = [int(label) for label in gold_labels if label.isdecimal() and len(label) < 10]
    # These values occur when one column is zero-based and the other is one-based.
    adjacent_values = (
        {str(max(0, min(numeric_labels) - 1)), str(max(numeric_labels) + 1)}
        if numeric_labels
        else set()
    )
    is_off_by_one = (
        invalid_counts[invalid_counts.index.isin(adjacent_values)].sum()
        > _MAX_OFF_BY_ONE_FRACTION * prediction_count
    )
    count_text = f"{invalid_counts.sum():,} of the {prediction_count:,} predictions of {arm}"
    example = f"`{invalid_counts.index[0][:40]}`" if invalid_counts.index[0] else "an empty one"
    if 2 * invalid_counts.sum() > prediction_count or is_off_by_one:
        raise StudyError(
            f"{count_text}, such as {example}, are not among the labels "
            f"({', '.join(sorted(gold_labels)[:10])}), so `label` and `prediction` may use "
            "different encodings. Use one encoding for both. If they already do, and that "
            "prediction is never correct, declare every label with --task, or with --labels as in "
            "'0=entailment,1=neutral,2=contradiction'."
        )
    return (
        f"Counted as wrong, because they are empty or not labels: {count_text}, such as {example}."
    )


def encode_labels(table: pd.DataFrame, label_mapping: dict[str, str], task: Task) -> EncodedLabels:
    """Encode the `label` and `prediction` columns of `table` with one vocabulary.

    `label_mapping` maps spellings to labels, and applies to both columns.

    Raises:
        StudyError: The gold values are not labels, or the columns appear to differ in encoding.
    """
    (gold_indices, gold_spellings), (predicted_indices, predicted_spellings) = map(
        pd.factorize, (table["label"], table["prediction"])
    )
    exact_keys = set(map(normalize_label, [*gold_spellings, *label_mapping, *task.labels]))
    stripped_spellings = [
        spelling if normalize_label(spelling) in exact_keys else strip_label_markup(spelling)
        for spelling in predicted_spellings
    ]
    canonical_labels = _canonicalize_spellings(
        {*gold_spellings, *stripped_spellings}, label_mapping, task
    )
    merged_labels = task.map_to_coarse_labels(
        {canonical_labels[spelling] for spelling in gold_spellings}
    )
    gold_labels, predicted_labels = (
        [
            merged_labels.get(canonical_labels[spelling], canonical_labels[spelling])
            for spelling in spellings
        ]
        for spellings in (gold_spellings, stripped_spellings)
    )
    mapped_labels = (
        set(_canonicalize_spellings(set(label_mapping), label_mapping, task).values())
        - task.merged_labels.keys()
    )
    _check_gold_labels(gold_label_set := set(gold_labels), mapped_labels | {*task.labels})
    valid_labels = (
        gold_label_set
        | mapped_labels
        | ({*task.labels} if gold_label_set <= {*task.all_labels} else set())
    )
    vocabulary = pd.Index(sorted(gold_label_set | (valid_labels & {*predicted_labels})))
    predicted_codes = vocabulary.get_indexer(predicted_labels)[predicted_indices]
    warnings, invalid_prediction_counts = [], {}
    for arm, row_indices in (
        table.reset_index(drop=True).groupby("arm", observed=True).indices.items()
    ):
        invalid_predictions = pd.Series(
            np.array(predicted_labels, object)[
                predicted_indices[row_indices][predicted_codes[row_indices] < 0]
            ]
        )
        invalid_prediction_counts[arm] = len(invalid_predictions)
        if len(invalid_predictions):
            warnings.append(
                _check_invalid_predictions(
                    arm, invalid_predictions.value_counts(), len(row_indices), gold_label_set
                )
            )
    warnings += _build_vocabulary_warnings(gold_label_set, valid_labels & {*predicted_labels}, task)
    predicted_codes[predicted_codes < 0] = len(vocabulary)
    return EncodedLabels(
        vocabulary.get_indexer(gold_labels)[gold_indices],
        predicted_codes,
        list(vocabulary),
        invalid_prediction_counts,
        warnings,
    )


def encode_spellings(
    spellings: Sequence[str], encoded: EncodedLabels, label_mapping: dict[str, str], task: Task
) -> Codes:
    """Return each spelling's index in `encoded.vocabulary`, or -1 if it is not a label there."""
    canonical_labels = _canonicalize_spellings({*spellings}, label_mapping, task)
    merged_labels = task.map_to_coarse_labels(encoded.vocabulary)
    labels = [
        merged_labels.get(canonical_labels[spelling], canonical_labels[spelling])
        for spelling in spellings
    ]
    codes: Codes = pd.Index(encoded.vocabulary).get_indexer(labels)
    return codes
