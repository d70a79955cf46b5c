"""Detect predicted labels that are a permutation of the gold labels, as with a wrong `id2label`."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment

from cnli_study.base.errors import StudyError
from cnli_study.domain.outcomes import Outcomes
from cnli_study.stats.scores import Codes

# A model that has learnt its task seldom gains this much accuracy from permuting its labels.
_MIN_SUSPICIOUS_GAIN = 0.15
_TRUST_LABELS_HINT = (
    "If the accuracy really is that low, as it can be on a hard test set, add --trust-labels."
)


def _find_label_permutation(
    gold: Codes, predicted: Codes, labels: list[str]
) -> tuple[str, str] | None:
    """Describe the label permutation that maximises accuracy, and the accuracy before and after.

    `gold` is [examples] and `predicted` is [runs, examples]. Return None if the gain is too small
    to be suspicious.
    """
    label_count = len(labels)
    # The extra row counts invalid predictions, and is dropped.
    cell_counts = np.bincount(
        (predicted * label_count + gold).ravel(), minlength=label_count * (label_count + 1)
    )
    confusion = cell_counts.reshape(-1, label_count)[:label_count] / predicted.size
    source_codes, target_codes = linear_sum_assignment(confusion, maximize=True)
    accuracy, permuted_accuracy = confusion.trace(), confusion[source_codes, target_codes].sum()
    # With few examples a permutation gains by chance, and a constant prediction gains by being
    # mapped to the majority label.
    chance_gain = math.sqrt(label_count / (2 * len(gold)))
    majority_accuracy = np.bincount(gold).max() / len(gold)
    if (
        permuted_accuracy - accuracy < max(_MIN_SUSPICIOUS_GAIN, chance_gain)
        or permuted_accuracy < majority_accuracy + 0.02
    ):
        return None
    changed_pairs = [
        (source, target)
        for source, target in zip(source_codes, target_codes, strict=True)
        if source != target
    ][:6]
    description = ", ".join(
        f"`{labels[source]}` as `{labels[target]}`" for source, target in changed_pairs
    )
    return description, f"from {accuracy:.0%} to {permuted_accuracy:.0%}"


def check_label_order(outcomes: Outcomes, labels: list[str]) -> str | None:
    """Return a clause if both arms appear to have the same label permutation, or else None.

    Raises:
        StudyError: One arm appears to have a permutation that the other does not.
    """
    arms = sorted({run.arm for run in outcomes.runs})
    permutations = {
        arm: _find_label_permutation(
            outcomes.gold, outcomes.predicted[outcomes.get_arm_mask(arm)], labels
        )
        for arm in arms
    }
    for arm, (description, gain) in (
        (arm, permutation) for arm, permutation in permutations.items() if permutation
    ):
        message = (
            f"may have permuted labels: reading {description} would raise their accuracy {gain}. "
            f"{_TRUST_LABELS_HINT}"
        )
        if all(
            permutation and permutation[0] == description for permutation in permutations.values()
        ):
            return f"both arms' predictions {message.removesuffix('.')}"
        raise StudyError(f"The predictions of `{arm}` {message}")
    return None
