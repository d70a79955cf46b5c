"""Per-example results of all runs on one suite: the statistical input of studies and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnli_study.domain.arm_summary import (
    ArmSummary,
    compute_chance_z_score,
    compute_distance,
    compute_output_digest,
    find_repeats,
)

if TYPE_CHECKING:
    from cnli_study.domain.outputs import ExampleOutputs

# The name of the slice that contains every example.
OVERALL_SLICE = "all"
# The name of the pseudo-suite that is the unweighted mean of several suites.
AVERAGE_SUITE = "average"


class RunId(NamedTuple):
    """The identity of a run in the statistics. Runs with the same `trial` are paired."""

    arm: str
    train_set: str
    trial: str


@dataclass(frozen=True)
class Outcomes:
    """The prediction or score of every run on every example of one suite."""

    runs: list[RunId]
    # Label codes, with shapes [rows] and [runs, rows]. For a suite with per-example scores, `gold`
    # is all zeros and `predicted` contains the scores.
    gold: NDArray[Any]
    predicted: NDArray[Any]
    # Each example's group, with shape [rows].
    group: NDArray[np.integer]
    # A mask of shape [rows] for each slice name.
    slices: dict[str, NDArray[np.bool_]]
    _: KW_ONLY
    # `group` after merging the groups that contain copies of one example. It is None if the
    # examples' text is unknown.
    merged_group: NDArray[np.integer] | None = None
    # For a training set with the same rows as another, the name of that other set.
    train_set_aliases: Mapping[str, str] = field(default_factory=dict)
    # For a slice of per-example scores that is scored as a weighted mean of other slices' means:
    # the relative weight of each of those.
    slice_weights: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # The arms whose evaluation logs each name a different model.
    arms_with_distinct_models: frozenset[str] = frozenset()
    # The label of each code. It is empty for per-example scores.
    labels: tuple[str, ...] = ()
    # The code of the label that AUROC, recall and the false-positive rate are about, if any.
    positive: int | None = None
    # `predicted` after prior matching, which removes each run's label bias. It is None unless
    # every run has logits.
    prior_matched_predictions: NDArray[np.integer] | None = None
    # For each run of a study, a function that returns all of its outputs, including logits, named
    # scores and generated text. They load on demand, since all runs' logits may not fit in memory.
    output_loaders: Sequence[Callable[[], "ExampleOutputs"]] = ()

    def get_slice_mask(self, slice_name: str) -> NDArray[np.bool_]:
        """Return a mask of shape [rows] that selects the examples in the slice."""
        if slice_name == OVERALL_SLICE:
            return np.ones(len(self.gold), dtype=bool)
        return self.slices[slice_name]

    def get_weighted_slices(self, slice_name: str) -> list[tuple[NDArray[np.bool_], float]]:
        """Return the [rows] masks whose means make up a slice's score, and weights with sum 1."""
        weights = self.slice_weights.get(slice_name, {slice_name: 1})
        total = sum(weights.values())
        return [(self.get_slice_mask(name), weight / total) for name, weight in weights.items()]

    @property
    def sampling_unit(self) -> NDArray[np.integer]:
        """The id of the independent unit that each example is resampled with, with shape [rows]."""
        return self.group if self.merged_group is None else self.merged_group

    @cached_property
    def score_bounds(self) -> tuple[float, float] | None:
        """(0, 1) if all scores lie in that range, and so count as proportions; otherwise None."""
        is_proportion = not self.labels and 0 <= self.predicted.min() <= self.predicted.max() <= 1
        return (0.0, 1.0) if is_proportion else None

    @cached_property
    def repeated_runs(self) -> frozenset[RunId]:
        """The runs with the training set and the outputs of an earlier run of their arm.

        Models that are known to differ can agree by chance, so they are repeats only if all agree.
        """
        train_sets = {
            run: self.train_set_aliases.get(run.train_set, run.train_set) for run in self.runs
        }
        best = self.gold if self.labels else 1.0
        repeats: set[RunId] = set()
        for arm in self.arms:
            arm_repeats = find_repeats(outputs := self._get_run_outputs(arm), train_sets, best)
            if arm not in self.arms_with_distinct_models or len(arm_repeats) == len(outputs) - 1:
                repeats |= arm_repeats
        return frozenset(repeats)

    @cached_property
    def arm_summaries(self) -> dict[str, ArmSummary]:
        """The statistics of each arm's outputs over the entire suite."""
        return {arm: self._summarize_arm(arm) for arm in self.arms}

    @property
    def arms(self) -> list[str]:
        """The names of the arms, in the order of their first runs."""
        return list(dict.fromkeys(run.arm for run in self.runs))

    def _get_run_outputs(self, arm: str) -> dict[RunId, NDArray[Any]]:
        """Return the outputs of each run of `arm`, with shape [epochs, rows]."""
        row_indices: dict[RunId, list[int]] = {}
        for row_index in np.flatnonzero(self.get_arm_mask(arm)).tolist():
            row_indices.setdefault(self.runs[row_index], []).append(row_index)
        return {run: self.predicted[indices] for run, indices in row_indices.items()}

    def compute_example_scores(self, run_selector: NDArray[Any] | int) -> NDArray[Any]:
        """Return the selected runs' per-example scores, where a correct prediction is True."""
        outputs: NDArray[Any] = self.predicted[run_selector]
        return outputs == self.gold if self.labels else outputs

    def _summarize_arm(self, arm: str) -> ArmSummary:
        predicted = self.predicted[self.get_arm_mask(arm)]
        scores = self.compute_example_scores(self.get_arm_mask(arm))
        has_chance_level = bool(self.labels and np.ptp(self.gold))
        return ArmSummary(
            chance_z_score=compute_chance_z_score(self.gold, predicted, self.sampling_unit)
            if has_chance_level
            else None,
            invalid_share=1 - float(np.isin(predicted, self.gold).mean())
            if has_chance_level
            else 0.0,
            min_score=float(scores.min()),
            max_score=float(scores.max()),
            mean_score=float(scores.mean()),
            run_distance=fmean([*map(compute_distance, scores, scores[1:])] or [0]),
            zero_run_count=int((~scores.any(axis=1)).sum()),
            output_digests=frozenset(map(compute_output_digest, predicted)),
        )

    def compute_label_proportions(
        self, arm: str, slice_name: str = OVERALL_SLICE
    ) -> NDArray[np.floating]:
        """Return each label's proportion of the arm's predictions on a slice, with shape [labels].

        The arm's runs are pooled. Predictions that are not a label count only in the denominator.
        """
        rows = slice(None) if slice_name == OVERALL_SLICE else self.slices[slice_name]
        predictions, label_count = self.predicted[self.get_arm_mask(arm)][:, rows], len(self.labels)
        counts = np.sum(
            [np.bincount(codes, minlength=label_count + 1) for codes in predictions], axis=0
        )
        proportions: NDArray[np.floating] = counts[:label_count] / predictions.size
        return proportions

    def get_arm_mask(self, arm: str) -> NDArray[np.bool_]:
        """Return a mask of shape [runs] that selects the runs of `arm`."""
        return np.array([run.arm == arm for run in self.runs])
