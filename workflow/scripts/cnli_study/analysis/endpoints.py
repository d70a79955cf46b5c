"""Enumerate a study's endpoints: each selection, suite or average of suites, slice and metric."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnli_study.analysis.predictions import SuiteOutcomes
from cnli_study.analysis.probabilities import load_log_probabilities
from cnli_study.analysis.study_results import StudyResults
from cnli_study.config.schema import get_common_metrics
from cnli_study.domain.contrasts import EndpointKey
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import MetricInput
from cnli_study.stats.probabilities import Probabilities
from cnli_study.stats.verdicts import Comparison


class ScoredEndpoint(NamedTuple):
    """An endpoint, with the evaluator that scores and compares runs on it."""

    key: EndpointKey
    # The outcomes on the endpoint's suite, or on each member of its average.
    members: list[SuiteOutcomes]
    evaluator: EndpointEvaluator
    # Whether each run has a non-finite per-example score here, with shape [runs].
    is_undefined: NDArray[np.bool_]

    @property
    def has_legacy_text(self) -> bool:
        """Whether any run was scored, or its checkpoint selected, on the legacy stress text."""
        return any(outcomes.has_legacy_text for outcomes in self.members)

    def compare_arms(self, arm: str, baseline: str, estimator: str, margin: float) -> Comparison:
        """Compare two arms, and mark the result if either has a non-finite score."""
        outcomes = self.members[0]
        is_compared = outcomes.get_arm_mask(arm) | outcomes.get_arm_mask(baseline)
        return replace(
            self.evaluator.compare_arms(arm, baseline, estimator, margin),
            is_undefined=bool(self.is_undefined[is_compared].any()),
        )


def _iterate_suite_endpoints(
    model_results: StudyResults, suite_name: str, members: list[SuiteOutcomes]
) -> Iterator[ScoredEndpoint]:
    """Yield the endpoints of one suite, or of the average if there are several `members`.

    An average has no slices. A slice on which a metric is undefined is omitted.
    """
    study = model_results.study
    shared_groups = [
        model_results.shared_groups[outcomes.suite.name] for outcomes in members if len(members) > 1
    ]
    loaded_probabilities: list[tuple[Probabilities, NDArray[np.bool_]]] = []
    for metric_name in get_common_metrics([outcomes.suite for outcomes in members]):
        metric = study.get_metric(metric_name)
        suites = [outcomes.score_outcomes.get(metric_name, outcomes) for outcomes in members]
        undefined_masks = [suite.is_undefined for suite in suites]
        probabilities = []
        if metric.input is MetricInput.LOG_PROBABILITIES:
            loaded_probabilities = loaded_probabilities or [
                load_log_probabilities(outcomes, metric_name) for outcomes in members
            ]
            probabilities = [values for values, _ in loaded_probabilities]
            undefined_masks = [mask for _, mask in loaded_probabilities]
        for slice_name in (
            members[0].slices if metric.has_slices and not shared_groups else [OVERALL_SLICE]
        ):
            seed_parts = study.data_seed, suite_name, slice_name
            evaluator = EndpointEvaluator(
                metric,
                suites,
                slice_name,
                shared_groups,
                study.resamples,
                seed_parts,
                probabilities,
            )
            if not evaluator.is_defined:
                continue
            endpoint_key: EndpointKey = {
                "selection": members[0].selection,
                "suite": suite_name,
                "slice": slice_name,
                "metric": metric_name,
            }
            is_undefined = [
                mask[:, rows].any(axis=1)
                for mask, rows in zip(undefined_masks, evaluator.row_indices, strict=True)
            ]
            yield ScoredEndpoint(endpoint_key, suites, evaluator, np.any(is_undefined, axis=0))


def iterate_endpoints(
    model_results: StudyResults, suite_outcomes: Iterable[SuiteOutcomes]
) -> Iterator[ScoredEndpoint]:
    """Yield the endpoints of each suite, and of each average whose members are all present.

    In `suite_outcomes`, the items of each selection must be consecutive.
    """
    for _, selection_outcomes in groupby(suite_outcomes, lambda outcomes: outcomes.selection):
        outcomes_by_suite = {}
        for outcomes in selection_outcomes:
            outcomes_by_suite[outcomes.suite.name] = outcomes
            yield from _iterate_suite_endpoints(model_results, outcomes.suite.name, [outcomes])
        for average_name, member_names in model_results.averages.items():
            if {*member_names} <= outcomes_by_suite.keys():
                yield from _iterate_suite_endpoints(
                    model_results, average_name, [outcomes_by_suite[name] for name in member_names]
                )
