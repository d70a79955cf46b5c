"""Compute a metric for many runs, as observed and in a cluster bootstrap over test groups."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from cnli_study.domain.outcomes import RunId
from cnli_study.stats.counts import Examples
from cnli_study.stats.estimates import ArmScores
from cnli_study.stats.metrics import LABEL_INPUTS, Metric
from cnli_study.stats.scores import Codes, Floats
from cnli_study.stats.verdicts import MIN_GROUPS


def _iterate_chunk_sizes(resample_count: int, elements_per_resample: int) -> Iterator[int]:
    """Split `resample_count` into chunks of about 2**23 array elements, to limit memory use."""
    chunk_size = max(1, 2**23 // elements_per_resample)
    return (
        min(chunk_size, resample_count - start) for start in range(0, resample_count, chunk_size)
    )


def _sample_bootstrap_weights(
    group_count: int, resample_count: int, rng: np.random.Generator
) -> Floats:
    """Return how often each group is sampled with replacement, with shape [resamples, groups]."""
    group_indices = rng.integers(group_count, size=(resample_count, group_count))
    return np.array([np.bincount(row, minlength=group_count) for row in group_indices], "f4")


def compute_effective_size(sizes: Sequence[int]) -> int:
    """Return the suite size with the same variance as an unweighted mean of suites of `sizes`."""
    return round(len(sizes) ** 2 / sum(1 / size for size in sizes))


class MetricCounts:
    """One metric's counts for each group and run, from which any resample can be scored."""

    def __init__(
        self,
        metric: Metric,
        gold: Codes,
        outputs: Iterable[NDArray[Any]],
        group: Codes,
        unit: Codes | None = None,
        *,
        label_count: int | None = None,
        positive: int | None = None,
        slice_masks: Sequence[NDArray[np.bool_]] = (),
    ) -> None:
        """Count each run's `outputs` against `gold` by `group`, both with shape [rows].

        If `unit` is given, the counts of the groups with the same unit are resampled together. The
        keyword arguments are fields of `Examples`. Without `label_count`, `outputs` must be an
        array of label codes.
        """
        self._metric = metric
        _, self.first_row_indices, group = np.unique(group, return_index=True, return_inverse=True)
        self.scored_group_count = len(self.first_row_indices)
        label_count = label_count or int(max(gold.max(), np.asarray(outputs).max())) + 2
        examples = Examples(gold, group, label_count, positive, slice_masks)
        # float32 is exact for counts up to 16 million, which exceeds the row limit. Sums of real
        # numbers need float64.
        dtype = "f4" if metric.input in LABEL_INPUTS else "f8"
        counts = [
            metric.compute_counts(examples, run_outputs).astype(dtype) for run_outputs in outputs
        ]
        is_sparse = sparse.issparse(counts[0])
        # The shape is [groups, runs * statistics].
        self._counts = (
            sparse.hstack(counts, format="csr")
            if is_sparse
            else np.vstack([run_counts.T for run_counts in counts]).T
        )
        if unit is not None:
            _, first_groups, group_units = np.unique(
                unit[self.first_row_indices], return_index=True, return_inverse=True
            )
            if len(first_groups) < len(group_units):
                indices = group_units, np.arange(len(group_units))
                membership = sparse.csr_array((np.ones(len(group_units), dtype), indices))
                self._counts = membership @ self._counts
                self.first_row_indices = self.first_row_indices[first_groups]
                examples = replace(examples, group=group_units[group])
        self._run_count, self.group_count = len(counts), int(self._counts.shape[0])
        self.elements_per_resample = int(max(self._counts.shape))
        self.effective_group_count = self.group_count
        if metric.count_effective_groups:
            totals = self._counts.sum(axis=0).reshape(self._run_count, -1)
            effective_count = metric.count_effective_groups(examples, totals)
            self.effective_group_count = min(effective_count, self.group_count)

    def _score_totals(self, totals: Floats) -> Floats:
        """Convert [..., runs * statistics] `totals` to [..., runs] scores."""
        return self._metric.compute_score(
            totals.astype(float).reshape(*totals.shape[:-1], self._run_count, -1)
        )

    def compute_scores(self) -> Floats:
        """Return the observed scores, with shape [runs]."""
        return self._score_totals(self._counts.sum(axis=0, dtype=np.float64))

    def compute_weighted_scores(self, weights: Floats) -> Floats:
        """Return the [resamples, runs] scores under the [resamples, groups] `weights`."""
        return self._score_totals(weights @ self._counts)

    def compute_resampled_scores(self, resample_count: int, rng: np.random.Generator) -> Floats:
        """Return bootstrap scores with shape [resamples, runs].

        Each resample takes entire groups with replacement, and all runs share it.
        """
        weight_chunks = (
            _sample_bootstrap_weights(self.group_count, chunk_size, rng)
            for chunk_size in _iterate_chunk_sizes(resample_count, self.elements_per_resample)
        )
        return np.concatenate(list(map(self.compute_weighted_scores, weight_chunks)))


class AveragedMetricCounts:
    """The counts of several suites, scored as each run's unweighted mean over the suites.

    Groups that the suites share form one sampling unit, so they are resampled together.
    """

    def __init__(
        self, suite_counts: Sequence[MetricCounts], shared_groups: Sequence[Codes]
    ) -> None:
        """Take each suite's counts, and its [rows] unit ids, which are equal for linked rows."""
        self._suite_counts = suite_counts
        self.scored_group_count = sum(counts.scored_group_count for counts in suite_counts)
        suite_unit_ids = [
            row_unit_ids[counts.first_row_indices]
            for counts, row_unit_ids in zip(suite_counts, shared_groups, strict=True)
        ]
        unit_ids = np.unique(np.concatenate(suite_unit_ids))
        self._unit_indices = [np.searchsorted(unit_ids, ids) for ids in suite_unit_ids]
        # Units are stratified by the suites that contain them, so that no resample leaves a suite
        # empty.
        is_in_suite = np.stack([np.isin(unit_ids, ids) for ids in suite_unit_ids], axis=1)
        _, unit_strata = np.unique(is_in_suite, axis=0, return_inverse=True)
        self._strata = [
            np.flatnonzero(unit_strata == stratum) for stratum in range(unit_strata.max() + 1)
        ]
        self._unit_count = len(unit_ids)
        suite_sizes = [
            min(len(np.unique(ids)), counts.effective_group_count)
            for ids, counts in zip(suite_unit_ids, suite_counts, strict=True)
        ]
        effective_size = min(compute_effective_size(suite_sizes), len(unit_ids))
        # A suite that is too small for a verdict also makes the average too small.
        self.group_count = effective_size if min(suite_sizes) >= MIN_GROUPS else min(suite_sizes)
        self.effective_group_count = self.group_count

    def compute_scores(self) -> Floats:
        """Return the observed mean scores, with shape [runs]."""
        means: Floats = np.mean([counts.compute_scores() for counts in self._suite_counts], axis=0)
        return means

    def compute_resampled_scores(self, resample_count: int, rng: np.random.Generator) -> Floats:
        """Return mean scores in a stratified bootstrap over units, with shape [resamples, runs]."""
        score_chunks = []
        elements_per_resample = max(
            self._unit_count, *(counts.elements_per_resample for counts in self._suite_counts)
        )
        for chunk_size in _iterate_chunk_sizes(resample_count, elements_per_resample):
            weights = np.empty((chunk_size, self._unit_count), "f4")
            for stratum_units in self._strata:
                weights[:, stratum_units] = _sample_bootstrap_weights(
                    len(stratum_units), chunk_size, rng
                )
            suite_scores = [
                counts.compute_weighted_scores(weights[:, unit_indices])
                for counts, unit_indices in zip(self._suite_counts, self._unit_indices, strict=True)
            ]
            score_chunks.append(np.mean(suite_scores, axis=0))
        return np.concatenate(score_chunks)


def compute_arm_scores(
    run_ids: Sequence[RunId],
    metric_counts: MetricCounts | AveragedMetricCounts,
    resample_count: int,
    rng: np.random.Generator,
) -> dict[str, ArmScores]:
    """Return the observed and resampled scores of each arm, by name.

    `run_ids` identifies the runs of `metric_counts`, in order. A run that appears several times,
    once for each epoch, gets the mean of those scores.
    """
    scores = np.vstack(
        [
            metric_counts.compute_scores(),
            metric_counts.compute_resampled_scores(resample_count, rng),
        ]
    )
    columns_by_run = defaultdict(list)
    for column_index, run in enumerate(run_ids):
        columns_by_run[run].append(column_index)
    arm_scores = {}
    for arm in {run.arm for run in run_ids}:
        arm_runs = [run for run in columns_by_run if run.arm == arm]
        run_scores = np.column_stack(
            [scores[:, columns_by_run[run]].mean(axis=1) for run in arm_runs]
        )
        train_sets_and_trials = [run.train_set for run in arm_runs], [run.trial for run in arm_runs]
        arm_scores[arm] = ArmScores(*train_sets_and_trials, run_scores[0], run_scores[1:])
    return arm_scores
