"""Summarize the outputs of one arm's runs on a suite, for the validity checks."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

# If two distinct runs differ on at most the first number of examples, and are within the second of
# being perfect or constant, then other runs can be identical by chance.
_MAX_CHANCE_DISTANCE, _MAX_CHANCE_ERROR_COUNT = 2, 20
# Scores that agree to this many decimals differ only by floating-point rounding.
_SCORE_DECIMALS = 6


@dataclass(frozen=True)
class ArmSummary:
    """Statistics of one arm's outputs over an entire suite."""

    # The agreement of the predictions with the gold labels beyond chance, in standard errors. It
    # is None for per-example scores, and for a suite with one gold label.
    chance_z_score: float | None
    # The fraction of predictions that are no gold label of the suite, if it has several.
    invalid_share: float
    # The statistics of the per-example scores, where a prediction scores 1 if it is correct.
    min_score: float
    max_score: float
    mean_score: float
    # The mean absolute difference in those scores between consecutive runs, or 0 for one run.
    run_distance: float
    # The number of runs that score 0 on every example.
    zero_run_count: int
    # A digest of each distinct run's outputs.
    output_digests: frozenset[bytes]


def compute_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the mean absolute difference between two runs' per-example scores."""
    return float(np.abs(np.subtract(first, second, dtype=float)).mean())


def compute_output_digest(outputs: NDArray[Any]) -> bytes:
    """Return a digest of one run's label codes or scores, ignoring floating-point rounding."""
    values = outputs.round(_SCORE_DECIMALS) + 0.0 if outputs.dtype.kind == "f" else outputs
    return sha256(values.tobytes()).digest()


def compute_chance_z_score(
    gold: NDArray[np.integer], predicted: NDArray[np.integer], group: NDArray[np.integer]
) -> float:
    """Return the z-score of accuracy minus that of guessing with the same label frequencies.

    That difference is the numerator of Cohen's kappa, averaged over the runs of `predicted`, which
    has shape [runs, rows]. Its standard error treats each `group` as one observation.
    """
    code_count = int(max(gold.max(), predicted.max())) + 1
    gold_shares = np.bincount(gold, minlength=code_count) / len(gold)
    influences = np.zeros(len(gold))
    for codes in predicted:
        shares = np.bincount(codes, minlength=code_count) / len(gold)
        influences += (codes == gold) - shares[gold] - gold_shares[codes] + shares @ gold_shares
    if abs(total := influences.sum()) < 1e-6:
        return 0.0
    deviation = np.linalg.norm(np.bincount(group, influences - influences.mean()))
    return float(total / deviation) if deviation else math.copysign(math.inf, total)


def find_repeats[Run: Hashable](
    outputs: Mapping[Run, NDArray[Any]], train_sets: Mapping[Run, str], best: NDArray[Any] | float
) -> set[Run]:
    """Return the runs of one arm that have the training set and the outputs of an earlier run.

    Independent runs can also agree, so these are not repeats: runs whose outputs are constant or
    equal `best`, and all runs if two distinct ones nearly are so, and nearly agree.
    """
    first_runs: dict[tuple[str, bytes], Run] = {}
    for run, values in outputs.items():
        if (np.ptp(values) or values.size == 1) and (values != best).any():
            first_runs.setdefault((train_sets[run], compute_output_digest(values)), run)
        else:
            first_runs[str(run), b""] = run
    repeats = outputs.keys() - first_runs.values()
    distances = (
        np.count_nonzero(outputs[first] != outputs[second])
        for first, second in combinations(first_runs.values(), 2)
        if outputs[first].shape == outputs[second].shape
        and train_sets[first] == train_sets[second]
        and min(
            np.count_nonzero(outputs[first] != reference)
            for reference in (best, np.median(outputs[first]))
        )
        <= _MAX_CHANCE_ERROR_COUNT
    )
    if repeats and any(0 < distance <= _MAX_CHANCE_DISTANCE for distance in distances):
        return set()
    return repeats
