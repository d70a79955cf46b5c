"""Implement the `audit` job, which checks all of a study's data before any training starts."""

import logging
from functools import cache
from itertools import combinations, pairwise
from statistics import fmean

import pandas as pd

from cnli_study.auditing.copies import find_copies
from cnli_study.auditing.design_checks import (
    format_design_warnings,
    raise_on_leakage,
    run_design_checks,
)
from cnli_study.auditing.findings import NormalizedTable
from cnli_study.auditing.leakage import SuiteSample, measure_leakage
from cnli_study.auditing.tables import StudyTables
from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_digest, write_json
from cnli_study.config.hypothesis import get_primary_hypothesis
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.audit import LeakageByRole, StudyAudit, TrainSetDetails, TrainSetOverlap
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.domain.tasks import Task
from cnli_study.plan.plan import Plan

log = logging.getLogger(__name__)


def _check_merged_labels(name: str, table: pd.DataFrame, task: Task, *, is_suite: bool) -> None:
    """Raise `StudyError` if `table` misuses a merged label, such as `non_entailment`.

    Only a suite may have one, and only if it has none of the labels that the merged label combines.
    """
    labels = set(table["label"])
    for merged_label in labels & task.merged_labels.keys():
        if not (is_suite and labels.isdisjoint(task.merged_labels[merged_label])):
            raise StudyError(
                f"{name} has the label {merged_label}. Training and validation need the three-way "
                "labels, and a suite is either two-way or three-way. Map it with `labels`, or "
                "train on two labels with `task: nli_two_way`."
            )


def _check_endpoints(plan: Plan, suites: dict[str, NormalizedTable]) -> None:
    """Raise `StudyError` if a slice, a suite's metric or the primary endpoint is undefined."""
    primary = get_primary_hypothesis(plan.study)
    for suite in map(plan.study.get_suite, suites):
        slices = compute_slice_masks(suites[suite.name].table, suite)
        if (
            primary
            and primary.suite == suite.name
            and primary.slice not in slices
            and not (primary.slice == OVERALL_SLICE and suite.metrics[primary.metric].uses_slices)
        ):
            raise StudyError(
                f"`primary`: {suite.name} has no slice `{primary.slice}`. "
                f"Choose from {', '.join(slices)}."
            )
        if suite.uses_example_scores:
            continue
        labels = suites[suite.name].table["label"]
        gold = pd.Index(plan.study.task.all_labels).get_indexer(labels)
        if suite.positive in plan.study.task.map_to_coarse_labels({*labels}):
            raise StudyError(f"{suite.name} is two-way, so `positive` cannot be {suite.positive}.")
        for name, metric in suite.metrics.items():
            if metric.is_prior_matched and labels.nunique() == 1:
                raise StudyError(f"{suite.name} has one gold label, so it has no `{name}`.")
            if metric.uses_slices and not slices.keys() - {OVERALL_SLICE}:
                raise StudyError(f"{suite.name} has no row in any slice, so it has no `{name}`.")
            if not (primary and suite.name in primary.suites and name == primary.metric):
                continue
            rows = slices.get(primary.slice, slice(None))
            is_reported = metric.has_slices or primary.slice == OVERALL_SLICE
            if not (is_reported and metric.select_rows(gold[rows], suite.positive_code).any()):
                raise StudyError(
                    f"`primary`: `{name}` is undefined on the slice `{primary.slice}` of "
                    f"{suite.name}. List another metric first, or choose rows with other labels."
                )


def _find_default_group_suites(plan: Plan, suites: dict[str, NormalizedTable]) -> list[str]:
    """Return the suites whose `consistency` uses the default groups, by first input.

    Raises:
        StudyError: A suite has the metric `consistency`, and each of its groups has one row.
    """
    names, first_input = [], plan.study.task.inputs[0]
    for name, data in suites.items():
        if "consistency" not in plan.study.get_suite(name).metrics:
            continue
        if (table := data.table)["group"].is_unique:
            raise StudyError(
                f"Each row of the suite {name} is a separate group, so its consistency would equal "
                "its accuracy. Map the column that identifies related rows, as in "
                "`columns: {group: pair_id}`. If ids span files, set `groups: shared`."
            )
        combination_count = len(table[["group", first_input]].drop_duplicates())
        if combination_count == table["group"].nunique() == table[first_input].nunique():
            names.append(name)
    return names


def _count_overlaps(tables: StudyTables) -> list[TrainSetOverlap]:
    """Return each nonzero overlap of a training set with a suite or with its validation set."""
    overlaps: list[TrainSetOverlap] = []
    for name, train in tables.training_sets.items():
        others = {**tables.suites, "its validation set": tables.validation_sets.get(name)}
        overlaps += [
            {"train_set": name, "with": other_name, **train.count_overlap(other)}
            for other_name, other in others.items()
            if other
        ]
    return [overlap for overlap in overlaps if overlap["sentences"] or overlap["pairs"]]


def _measure_all_leakage(tables: StudyTables) -> dict[str, LeakageByRole]:
    samples = {name: SuiteSample(suite) for name, suite in tables.suites.items()}
    # Several training sets can share a table.
    measure_table = cache(lambda data: measure_leakage(data, samples))
    leakage: dict[str, LeakageByRole] = {}
    for name, train in tables.training_sets.items():
        leakage[name] = {"training": measure_table(train)}
        if validation := tables.validation_sets.get(name):
            leakage[name]["validation"] = measure_table(validation)
    return leakage


def _describe_train_set(
    train: NormalizedTable, validation: NormalizedTable, task: Task
) -> TrainSetDetails:
    shared_count = len(train.input_tuples & validation.input_tuples)
    return {
        "digest": compute_digest(sorted(train.table[[*task.inputs, "label"]].to_numpy().tolist())),
        "validation_label_count": validation.table["label"].nunique(),
        "validation_overlap": round(shared_count / max(1, len(validation.input_tuples)), 4),
    }


def _measure_pool_overlaps(tables: StudyTables) -> dict[str, float]:
    """Return, for each arm with a pool, the mean fraction of a subsample that is in the next."""
    overlaps = {}
    for arm in (arm for arm in tables.plan.study.arms if arm.pool and not arm.placebo):
        train_sets = tables.plan.get_train_sets(arm.name)
        if subsamples := tables.load_available(
            {train_set.name: train_set.table.without_base for train_set in train_sets}
        ):
            id_sets = [set(subsample.table["id"]) for subsample in subsamples.values()]
            fractions = [len(first & second) / len(first) for first, second in pairwise(id_sets)]
            overlaps[arm.name] = round(fmean(fractions or [0]), 4)
    return overlaps


def audit_study(tables: StudyTables) -> StudyAudit:
    """Measure the study's available tables, and return the content of `audit.json`.

    Raises:
        StudyError: A table's labels, slices or groups are invalid for the study.
    """
    plan, suites, training_sets = tables.plan, tables.suites, tables.training_sets
    task = plan.study.task
    for name, data in suites.items():
        _check_merged_labels(f"The suite {name}", data.table, task, is_suite=True)
    _check_endpoints(plan, suites)
    default_group_suites = _find_default_group_suites(plan, suites)
    for train_set in plan.train_sets:
        for sets in (training_sets, tables.validation_sets):
            if train_set.name in sets:
                table = sets[train_set.name].table
                _check_merged_labels(f"The arm {train_set.arm.name}", table, task, is_suite=False)
    copies = {name: find_copies(data) for name, data in suites.items()}
    audit: StudyAudit = {
        "train_sets": tables.describe_available(
            {train_set.name: train_set.table for train_set in plan.train_sets}
        ),
        "suites": tables.describe_available(plan.suite_tables),
        "overlaps": _count_overlaps(tables),
        "same_data": [
            [first, second]
            for first, second in combinations(training_sets, 2)
            if training_sets[first].sorted_examples == training_sets[second].sorted_examples
        ],
        "copies": {name: row_indexes for name, (row_indexes, _) in copies.items()},
        "unit_counts": {name: unit_count for name, (_, unit_count) in copies.items()},
        "leakage": _measure_all_leakage(tables),
        "train_set_details": {
            name: _describe_train_set(train, tables.validation_sets[name], task)
            for name, train in training_sets.items()
            if name in tables.validation_sets
        },
        "pool_overlaps": _measure_pool_overlaps(tables),
        "selection_label_counts": {
            name: data.table["label"].nunique()
            for name, data in tables.load_available(plan.selection_tables).items()
        },
        "default_group_suites": default_group_suites,
    }
    audit["warnings"] = format_design_warnings(run_design_checks(plan, audit, {}))
    audit["warnings"] += describe_one_label_suites(audit)
    return audit


def describe_one_label_suites(audit: StudyAudit) -> list[str]:
    """Return advice for each suite with one gold label, to which the analysis gives no verdict."""
    return [
        f"{name} has one gold label, so skill cannot be distinguished from label bias, and it gets "
        "no verdict. Make it a slice of a test set that has other labels."
        for name, suite in audit["suites"].items()
        if len(suite["labels"]) == 1
    ]


def run_audit_job(plan: Plan) -> None:
    """Write `audit.json`, and log the warnings and the findings on each arm's first train set.

    Raises:
        StudyError: A table is invalid, or a suite leaks and `allow_leakage` is not set.
    """
    audit = audit_study(tables := StudyTables(plan))
    raise_on_leakage(run_design_checks(plan, audit, {}), tables)
    for name in (plan.get_train_sets(arm.name)[0].name for arm in plan.study.arms):
        for finding in audit["train_sets"][name]["findings"]:
            log.info("%s: %s", name, finding)
    for warning in audit["warnings"]:
        log.warning("Warning: %s", warning)
    write_json(plan.study_directory / "audit.json", audit)
