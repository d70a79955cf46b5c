"""Describe a study's statistical power and required number of trials before it trains."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from cnli_study.analysis.primary import (
    SuiteUnitCounts,
    describe_detectable_difference,
    recommend_trial_count,
)
from cnli_study.analysis.study_results import StudyResults
from cnli_study.auditing.copies import find_copies
from cnli_study.auditing.findings import NormalizedTable
from cnli_study.base.table_files import read_frame
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.audit import StudyAudit, get_unit_counts, read_study_audit
from cnli_study.domain.preregistration import PrimaryHypothesis
from cnli_study.jobs.results import build_study_results
from cnli_study.plan.reuse import RunReusePlan
from cnli_study.plan.stamps import get_audit_passed_path
from cnli_study.stats.counts import Examples

_UNBUILT_SUITE_CAVEAT = (
    " The suite is not prepared yet, so this counts each row as independent, which is optimistic."
)


def _count_units(reuse_plan: RunReusePlan, suite_name: str, audit: StudyAudit | None) -> int | None:
    """Return the suite's number of independent units, or None if its table needs a download."""
    plan = reuse_plan.plan
    if audit:
        return get_unit_counts(audit).get(suite_name)
    if get_audit_passed_path(plan).exists() and (plan.study_directory / "audit.json").exists():
        return get_unit_counts(read_study_audit(plan.study_directory)).get(suite_name)
    if path := reuse_plan.store.digest_cache.locate(plan.suite_paths[suite_name]):
        return find_copies(NormalizedTable(read_frame(path), plan.study.task.inputs))[1]
    return None


def _compute_scored_share(
    reuse_plan: RunReusePlan, suite_name: str, hypothesis: PrimaryHypothesis
) -> float:
    """Return the share of a suite's rows that the primary slice and metric rest on, or 1."""
    plan = reuse_plan.plan
    if not (path := reuse_plan.store.digest_cache.locate(plan.suite_paths[suite_name])):
        return 1.0
    table, suite = read_frame(path), plan.study.get_suite(suite_name)
    metric, masks = plan.study.get_metric(hypothesis.metric), compute_slice_masks(table, suite)
    if metric.uses_slices:
        return float(min(mask.mean() for mask in masks.values()))
    gold = pd.Index(plan.study.task.all_labels).get_indexer(table["label"])
    gold = gold[masks.get(hypothesis.slice, slice(None))]
    row_count = int(metric.select_rows(gold, suite.positive_code).sum())
    if row_count and metric.count_effective_groups:
        examples = Examples(gold, np.arange(len(gold)), int(gold.max()) + 2, suite.positive_code)
        row_count = metric.count_effective_groups(examples, np.empty(0))
    return row_count / len(table)


def _describe_models(
    reuse_plan: RunReusePlan,
    audit: StudyAudit | None,
    describe_model: Callable[[StudyResults, SuiteUnitCounts], str],
) -> Iterator[str]:
    """Yield `describe_model` of each model's results, after its name if there are several."""
    plan = reuse_plan.plan
    results = build_study_results(
        plan, {run.name: stored_run for run, stored_run in reuse_plan.stored_runs.items()}
    )
    hypothesis = results.hypothesis or results.exploratory_hypothesis
    suites = hypothesis.suites if hypothesis else ()
    unit_counts = {
        name: _count_units(reuse_plan, name, audit) for name in plan.suite_tables if name in suites
    }
    estimates = {
        name: max(
            1,
            round(
                (count or plan.suite_tables[name].estimated_row_count)
                * _compute_scored_share(reuse_plan, name, hypothesis)
            ),
        )
        for name, count in unit_counts.items()
        if hypothesis
    }
    caveat = "" if all(unit_counts.values()) else _UNBUILT_SUITE_CAVEAT
    for model_results in results.per_model_results:
        prefix = f"{model_results.model_name}. " if model_results.is_one_of_several_models else ""
        yield prefix + describe_model(model_results, estimates) + caveat


def describe_power(reuse_plan: RunReusePlan, audit: StudyAudit | None = None) -> Iterator[str]:
    """Yield one line for each model, with the smallest difference that the study can detect."""
    return _describe_models(reuse_plan, audit, describe_detectable_difference)


def describe_required_trials(
    reuse_plan: RunReusePlan, audit: StudyAudit | None = None
) -> Iterator[str]:
    """Yield one line for each model, with advice on the number of trials."""
    return _describe_models(reuse_plan, audit, recommend_trial_count)
