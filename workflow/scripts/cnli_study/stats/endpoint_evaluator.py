"""Score runs and compare arms on one endpoint: a metric on a slice, or on an average of suites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnli_study.base.files import compute_seeded_rank
from cnli_study.domain.outcomes import OVERALL_SLICE, Outcomes, RunId
from cnli_study.stats.estimates import ArmScores, Estimate, estimate_difference
from cnli_study.stats.metric_counts import AveragedMetricCounts, MetricCounts, compute_arm_scores
from cnli_study.stats.metrics import Metric
from cnli_study.stats.probabilities import Probabilities
from cnli_study.stats.scores import Codes, Floats
from cnli_study.stats.verdicts import Comparison, LabelBias
from cnli_study.stats.weighted_slices import compute_effective_unit_count, compute_pseudo_values


def _take_rows(outputs: NDArray[Any], rows: Codes) -> NDArray[Any]:
    """Return `outputs[rows]`, keeping each column contiguous."""
    return outputs if len(rows) == len(outputs) else outputs.T.take(rows, axis=-1).T


@dataclass(frozen=True, eq=False)
class EndpointEvaluator:
    """The scores of all runs on one endpoint. Every comparison uses the same cached bootstrap."""

    metric: Metric
    # Several suites are averaged. They must have the same runs in the same order.
    suites: Sequence[Outcomes]
    slice_name: str = OVERALL_SLICE
    # For an average, each suite's shared group ids, as `AveragedMetricCounts` takes them.
    shared_groups: Sequence[Codes] = ()
    resample_count: int = 1_000
    # The values that seed the bootstrap. Use names instead of indices, so that adding an arm or a
    # suite changes no other standard error.
    seed_parts: tuple[object, ...] = ()
    # For a metric of probabilities, those on each suite.
    probabilities: Sequence[Probabilities] = ()

    @property
    def has_logits(self) -> bool:
        """Whether every suite has prior-matched predictions, which require logits."""
        return all(outcomes.prior_matched_predictions is not None for outcomes in self.suites)

    @cached_property
    def row_indices(self) -> list[Codes]:
        """For each suite, the rows of the slice that the metric scores."""
        slice_rows = (
            np.flatnonzero(suite.get_slice_mask(self.slice_name)) for suite in self.suites
        )
        return [
            rows[self.metric.select_rows(suite.gold[rows], suite.positive)]
            for suite, rows in zip(self.suites, slice_rows, strict=True)
        ]

    @property
    def is_defined(self) -> bool:
        """Whether the metric is defined, and not misleading, on the slice of every suite."""
        has_input = self.has_logits or not self.metric.is_prior_matched
        return has_input and all(map(len, self.row_indices))

    @property
    def row_count(self) -> int:
        """The number of scored examples, summed over the suites."""
        return sum(map(len, self.row_indices))

    @property
    def checked_outcomes(self) -> Sequence[Outcomes]:
        """The outcomes that the validity checks inspect."""
        return [item.centered_outcomes for item in self.probabilities] or self.suites

    @property
    def sample_size(self) -> int:
        """The number of examples, or of groups, that the metric averages over."""
        return (
            self.metric_counts.scored_group_count if self.metric.is_group_level else self.row_count
        )

    @cached_property
    def repeated_runs(self) -> frozenset[RunId]:
        """The runs that repeat an earlier run on every one of the suites."""
        return frozenset.intersection(*(suite.repeated_runs for suite in self.checked_outcomes))

    @cached_property
    def has_one_label(self) -> bool:
        """Whether the slice has one gold label or, for a metric of one class, the suite does."""
        slice_name = self.slice_name if self.metric.scored_class is None else OVERALL_SLICE
        gold = np.concatenate(
            [suite.gold[suite.get_slice_mask(slice_name)] for suite in self.suites]
        )
        return bool(self.suites[0].labels and not np.ptp(gold))

    def _build_weighted_counts(self, outcomes: Outcomes) -> MetricCounts:
        """Return the counts of a slice whose score is a weighted mean of other slices' means."""
        rows, slices = (
            outcomes.get_slice_mask(self.slice_name),
            outcomes.get_weighted_slices(self.slice_name),
        )
        units = outcomes.sampling_unit[rows]
        values: NDArray[Any] = compute_pseudo_values(
            outcomes.predicted[:, rows], [(mask[rows], weight) for mask, weight in slices], units
        )
        return MetricCounts(self.metric, outcomes.gold[rows], values, units, label_count=1)

    @cached_property
    def _effective_group_count(self) -> int:
        """The number of test groups that determines the degrees of freedom."""
        group_count, outcomes = self.metric_counts.effective_group_count, self.suites[0]
        if self.slice_name not in outcomes.slice_weights:
            return group_count
        slices = outcomes.get_weighted_slices(self.slice_name)
        return min(group_count, compute_effective_unit_count(slices, outcomes.sampling_unit))

    def _build_metric_counts(self, is_prior_matched: bool) -> MetricCounts | AveragedMetricCounts:
        if self.slice_name in self.suites[0].slice_weights:
            (outcomes,) = self.suites
            return self._build_weighted_counts(outcomes)
        suite_counts = []
        for index, (suite, rows) in enumerate(zip(self.suites, self.row_indices, strict=True)):
            predictions = suite.prior_matched_predictions if is_prior_matched else suite.predicted
            assert predictions is not None
            outputs = self.probabilities[index].run_values if self.probabilities else predictions
            slice_names = suite.slices.keys() - {OVERALL_SLICE} if self.metric.uses_slices else ()
            suite_counts.append(
                MetricCounts(
                    self.metric,
                    suite.gold[rows],
                    (_take_rows(run_outputs, rows) for run_outputs in outputs),
                    suite.group[rows],
                    suite.sampling_unit[rows],
                    # The last code is that of an invalid prediction.
                    label_count=len(suite.labels) + 1,
                    positive=suite.positive,
                    slice_masks=[suite.slices[name] for name in sorted(slice_names)],
                )
            )
        if len(suite_counts) == 1:
            return suite_counts[0]
        shared_groups = zip(self.shared_groups, self.row_indices, strict=True)
        return AveragedMetricCounts(suite_counts, [ids[rows] for ids, rows in shared_groups])

    @cached_property
    def metric_counts(self) -> MetricCounts | AveragedMetricCounts:
        """The metric's counts for each group and run."""
        return self._build_metric_counts(self.metric.is_prior_matched)

    def _resample_arm_scores(
        self, metric_counts: MetricCounts | AveragedMetricCounts
    ) -> dict[str, ArmScores]:
        rng = np.random.default_rng(compute_seeded_rank(*self.seed_parts))
        return compute_arm_scores(self.suites[0].runs, metric_counts, self.resample_count, rng)

    def _drop_repeats(self, arm_scores: dict[str, ArmScores]) -> dict[str, ArmScores]:
        independent_scores = {}
        for arm, scores in arm_scores.items():
            run_names = zip(scores.train_sets, scores.trials, strict=True)
            is_repeat = [RunId(arm, *names) in self.repeated_runs for names in run_names]
            # Distinct models show how trainings vary, as distinct training sets do.
            has_distinct_models = arm in self.suites[0].arms_with_distinct_models
            train_sets = scores.trials if has_distinct_models else scores.train_sets
            independent_scores[arm] = replace(scores, train_sets=train_sets).drop_repeats(is_repeat)
        return independent_scores

    @cached_property
    def arm_scores(self) -> dict[str, ArmScores]:
        """The observed and resampled scores of each arm, by name."""
        return self._resample_arm_scores(self.metric_counts)

    @cached_property
    def independent_scores(self) -> dict[str, ArmScores]:
        """`arm_scores` without the repeated runs. Every estimate uses these."""
        return self._drop_repeats(self.arm_scores)

    @cached_property
    def _prior_matched_arm_scores(self) -> dict[str, ArmScores]:
        if self.metric.is_prior_matched:
            return self.independent_scores
        metric_counts = self._build_metric_counts(is_prior_matched=True)
        return self._drop_repeats(self._resample_arm_scores(metric_counts))

    @cached_property
    def _label_proportions(self) -> dict[str, Floats]:
        """Each arm's predicted label proportions on the slice, averaged over the suites."""
        return {
            arm: np.mean(
                [suite.compute_label_proportions(arm, self.slice_name) for suite in self.suites],
                axis=0,
            )
            for arm in self.suites[0].arms
        }

    def _find_label_bias(self, arm: str, baseline: str) -> LabelBias | None:
        """Return the label whose predicted frequency on the slice differs most.

        The result is None for per-example scores, which have no labels.
        """
        if not (labels := self.suites[0].labels):
            return None
        shifts = (self._label_proportions[arm] - self._label_proportions[baseline]).tolist()
        # With two labels the shifts are equal and opposite, so a tie goes to the one that rises.
        label_index = max(
            range(len(labels)), key=lambda index: (round(abs(shifts[index]), 9), shifts[index])
        )
        return LabelBias(labels[label_index], shifts[label_index])

    def compare_arms(self, arm: str, baseline: str, estimator: str, margin: float) -> Comparison:
        """Estimate `arm` minus `baseline`, also after prior matching if there are logits.

        `estimator` is `mean` or `median`. `margin` is in the metric's units, so 0.01 is one point
        of accuracy.
        """
        bounds = (
            self.suites[0].score_bounds
            if all(outcomes.score_bounds for outcomes in self.suites)
            else None
        )

        def estimate_contrast(arm_scores: dict[str, ArmScores]) -> Estimate:
            rng = np.random.default_rng(compute_seeded_rank(*self.seed_parts, "runs"))
            estimate = estimate_difference(
                arm_scores[arm],
                arm_scores[baseline],
                self._effective_group_count,
                rng,
                estimator,
                self.metric.bias_factor,
            )
            return replace(estimate, bounds=bounds)

        return Comparison(
            estimate_contrast(self.independent_scores),
            self.metric,
            margin,
            prior_matched_estimate=estimate_contrast(self._prior_matched_arm_scores)
            if self.has_logits and self.metric.supports_prior_matching
            else None,
            has_one_label=self.has_one_label,
            label_bias=self._find_label_bias(arm, baseline),
        )
