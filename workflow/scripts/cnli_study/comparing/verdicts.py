"""Judge an arm against a baseline on each suite and slice, with the same statistics as a study."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.checks.evidence import Evidence
from cnli_study.checks.judgement import build_check_records, judge_comparisons
from cnli_study.comparing.alignment import AlignedOutcomes
from cnli_study.comparing.evidence import build_evidence
from cnli_study.domain.contrasts import ComparisonResult, ContrastRecord
from cnli_study.domain.outcomes import OVERALL_SLICE, Outcomes, RunId
from cnli_study.stats.alpha_spending import ALPHA
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.estimates import Estimate
from cnli_study.stats.metrics import Metric

_SINGLE_RUN_WARNING = (
    "With one run per arm, this compares two models and not two data sets. The interval covers "
    "only the sampling of test examples, and another random seed may change the difference far "
    "more. A verdict on the data requires three runs per arm."
)


@dataclass(frozen=True)
class ComparisonSuite:
    """One suite's aligned outcomes, with the metric and margin by which they are judged."""

    name: str
    aligned: AlignedOutcomes
    metric_name: str
    metric: Metric
    margin: float


@dataclass(frozen=True)
class ContrastSpec:
    """The two arms to compare, and how their difference is estimated."""

    arm: str
    baseline: str
    estimator: str
    resample_count: int


def _use_example_variance_only(estimate: Estimate) -> Estimate:
    """Return `estimate` with a standard error that covers only the sampling of example groups."""
    standard_error = (
        math.sqrt(estimate.group_variance.variance) if estimate.group_count > 1 else math.nan
    )
    return replace(estimate, standard_error=standard_error, dof=max(1, estimate.group_count - 1))


def _use_run_variance_only(estimate: Estimate) -> Estimate:
    """Return `estimate` for scores without examples, whose variance is that between runs."""
    return replace(
        estimate,
        group_count=0,
        standard_error=math.sqrt(
            estimate.trial_variance.variance + estimate.train_set_variance.variance
        )
        if estimate.trial_count > 1
        else math.nan,
    )


def _compare_slices(
    suite: ComparisonSuite, contrast: ContrastSpec, all_outcomes: Sequence[Outcomes]
) -> Iterator[tuple[Json, Evidence, list[Json]]]:
    """Yield the descriptive fields, the evidence and the per-run scores of each slice.

    The full suite comes first. A slice on which the metric is undefined is omitted.
    """
    aligned, outcomes = suite.aligned, suite.aligned.outcomes
    arms = contrast.arm, contrast.baseline
    if suite.metric.is_group_level and outcomes.group.max() + 1 == len(outcomes.group):
        raise StudyError(
            "Consistency requires groups of related examples, but every group has one example. "
            "Name the group column, as in --columns group=pair_id."
        )
    for slice_name in (OVERALL_SLICE, *(outcomes.slices if suite.metric.has_slices else ())):
        evaluator = EndpointEvaluator(
            suite.metric,
            [outcomes],
            slice_name,
            resample_count=contrast.resample_count,
            probabilities=[aligned.probabilities] if aligned.probabilities else (),
        )
        if not evaluator.is_defined:
            continue
        comparison = evaluator.compare_arms(
            contrast.arm, contrast.baseline, contrast.estimator, suite.margin
        )
        arm_scores, baseline_scores = (evaluator.independent_scores[arm] for arm in arms)
        if aligned.has_run_scores:
            comparison = replace(comparison, estimate=_use_run_variance_only(comparison.estimate))
        elif len(arm_scores.trials) == len(baseline_scores.trials) == 1:
            prior_matched = comparison.prior_matched_estimate and _use_example_variance_only(
                comparison.prior_matched_estimate
            )
            comparison = replace(
                comparison,
                estimate=_use_example_variance_only(comparison.estimate),
                prior_matched_estimate=prior_matched,
            )
        row = {
            "arm": contrast.arm,
            "baseline": contrast.baseline,
            "suite": suite.name,
            "slice": slice_name,
            "metric": suite.metric_name,
            "higher_is_better": suite.metric.higher_is_better,
            "is_share": suite.metric.is_proportion,
            "margin": suite.margin,
            "median": arm_scores.compute_center("median"),
            "baseline_median": baseline_scores.compute_center("median"),
            "mean": arm_scores.compute_center("mean"),
            "baseline_mean": baseline_scores.compute_center("mean"),
            "estimator": contrast.estimator,
            "trials": comparison.estimate.trial_count,
            "runs": len(arm_scores.trials) + arm_scores.repeat_count,
            "baseline_runs": len(baseline_scores.trials) + baseline_scores.repeat_count,
            "paired": set(arm_scores.trials) == set(baseline_scores.trials),
            "non_answers": aligned.invalid_prediction_counts.get(contrast.arm, 0),
            "baseline_non_answers": aligned.invalid_prediction_counts.get(contrast.baseline, 0),
            "errors": aligned.error_counts.get(contrast.arm, 0),
            "baseline_errors": aligned.error_counts.get(contrast.baseline, 0),
            "examples": 0 if aligned.has_run_scores else evaluator.row_count,
            "groups": 0 if aligned.has_run_scores else evaluator.metric_counts.group_count,
        }
        endpoint_key = {key: row[key] for key in ("suite", "slice", "metric")}
        run_scores = [
            {
                "arm": arm,
                "train_set": train_set,
                "run": run,
                **endpoint_key,
                "value": value,
                "n": evaluator.sample_size,
                "is_repeat": RunId(arm, train_set, run) in evaluator.repeated_runs,
            }
            for arm in arms
            for scores in [evaluator.arm_scores[arm]]
            for train_set, run, value in zip(
                scores.train_sets, scores.trials, scores.observed, strict=True
            )
        ]
        yield row, build_evidence(arms, comparison, evaluator, aligned, all_outcomes), run_scores


def judge_suites(
    suites: Sequence[ComparisonSuite], contrast: ContrastSpec, input_warnings: Sequence[str]
) -> tuple[ComparisonResult, pd.DataFrame]:
    """Judge `contrast` on every suite and slice.

    The primary contrast is on all examples of the first suite. All other contrasts form one
    family, which is adjusted for multiple comparisons.

    Returns:
        The result, and a table of each run's score on each slice. An undefined value in the
        result is None, not NaN.

    Raises:
        StudyError: The metric is computed over groups, and every group has one example.
    """
    all_outcomes = [suite.aligned.outcomes for suite in suites]
    descriptions, evidences, run_scores = zip(
        *(item for suite in suites for item in _compare_slices(suite, contrast, all_outcomes)),
        strict=True,
    )
    judgements = judge_comparisons(evidences, 0, ALPHA)
    judged_rows = (
        row | judgement.result.to_json()
        for row, judgement in zip(descriptions, judgements, strict=True)
    )
    # Only NaN differs from itself.
    rows = [
        {key: None if value != value else value for key, value in row.items()}
        for row in judged_rows
    ]
    suite_warnings = [
        f"{suite.name}: {warning}" if suites[1:] else warning
        for suite in suites
        for warning in suite.aligned.warnings
    ]
    if rows[0]["runs"] == rows[0]["baseline_runs"] == 1:
        suite_warnings.append(_SINGLE_RUN_WARNING)
    result = rows[0] | {
        "notices": [*input_warnings, *suite_warnings],
        "contrasts": rows,
        "checks": build_check_records(cast(list[ContrastRecord], rows), judgements, 0),
    }
    return cast(ComparisonResult, result), pd.DataFrame(chain.from_iterable(run_scores))
