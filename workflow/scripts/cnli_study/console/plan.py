"""The `cnli-study plan` command: estimate a study's runs, resources and power before it runs."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from cnli_study.analysis.study_results import StudyResults
from cnli_study.auditing.design_checks import (
    format_design_warnings,
    raise_on_leakage,
    run_design_checks,
)
from cnli_study.auditing.study import describe_one_label_suites
from cnli_study.auditing.tables import StudyTables
from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import format_count, format_duration, join_words
from cnli_study.base.table_files import read_frame
from cnli_study.config.schema import Study
from cnli_study.console.plan_audit import TemporaryTables, audit_available_tables
from cnli_study.console.power import describe_power, describe_required_trials
from cnli_study.domain.audit import StudyAudit
from cnli_study.domain.runs import Execution
from cnli_study.domain.tasks import NLI
from cnli_study.jobs.inputs import fetch_model
from cnli_study.jobs.results import build_study_results
from cnli_study.migration.directories import open_study
from cnli_study.model.hub import fetch_parameter_count
from cnli_study.plan.interim_analyses import describe_interim_status
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan, Run
from cnli_study.plan.preparation import materialize_tables
from cnli_study.plan.resources import OVERHEAD_SECONDS_PER_RUN, ResourceEstimator
from cnli_study.plan.reuse import RunReusePlan
from cnli_study.plan.stamps import get_interim_verdict_paths
from cnli_study.plan.warnings import collect_startup_warnings
lazy from cnli_study.model.speed import measure_throughput


def _download_suites(plan: Plan, job_specs: JobSpecs) -> None:
    """Build the suites that can be fetched, if they must be checked against the user's data."""
    if any(train_set.table.has_user_data for train_set in plan.train_sets):
        with suppress(StudyError):
            tables = [table for table in plan.suite_tables.values() if not table.has_user_data]
            materialize_tables(plan, job_specs, tables)


def _describe_findings(
    tables: StudyTables, audit: StudyAudit, resource_estimator: ResourceEstimator
) -> Iterator[str]:
    """Yield the findings of the validity checks, or raise `StudyError` if one is leakage."""
    plan = tables.plan
    findings = run_design_checks(plan, audit, resource_estimator.get_pretrained_sources())
    raise_on_leakage(findings, tables)
    for warning in format_design_warnings(findings) + describe_one_label_suites(audit):
        yield f"Warning:   {warning}"
    missing_names = [name for name in plan.suite_tables if name not in audit["suites"]]
    missing_names += dict.fromkeys(
        train_set.arm.name
        for train_set in plan.train_sets
        if train_set.name not in audit["train_sets"]
    )
    if missing_names:
        yield f"Unchecked: {join_words(missing_names)}. `run` audits them after their download"


def _describe_downloads(study: Study, job_specs: JobSpecs) -> str:
    """Describe how many corpus files are cached, in the mirror, or still to be downloaded."""
    files = {name: file for name, (file, _) in job_specs.downloads.items()}
    uncached_files = [file for name, file in files.items() if not Path(study.cache, name).exists()]
    mirror = study.mirror
    remote_files = [
        file
        for file in uncached_files
        if not (mirror and file.mirror and Path(mirror, file.mirror).exists())
    ]
    # The sizes are keyed by source, so that an archive with several files counts once.
    bytes_by_source = {
        (file.archive or file).url or file.hub: (file.archive or file).bytes
        for file in remote_files
    }
    unknown_size_suffix = " and more of unknown size" if None in bytes_by_source.values() else ""
    needs_model = any(
        entry.learner_kind.uses_pretrained_model for entry in study.model_entries.values()
    )
    return (
        f"{len(files)} corpus files: {len(files) - len(uncached_files)} cached, "
        f"{len(uncached_files) - len(remote_files)} in the mirror, {len(remote_files)} to fetch "
        f"({sum(filter(None, bytes_by_source.values())) / 1e6:,.0f} MB{unknown_size_suffix})"
        f"{'; and the model' if needs_model else ''}"
    )


def _estimate_duration(
    resource_estimator: ResourceEstimator,
    job_specs: JobSpecs,
    pending_runs: list[Run],
    sample_table: pd.DataFrame | None,
) -> tuple[float, str]:
    """Benchmark each model, and return the wall time of `pending_runs` in seconds and as text.

    `sample_table`, if given, provides the text for the benchmark.
    """
    execution = Execution.from_json(
        job_specs.build_execution_settings(
            resource_estimator.thread_count, resource_estimator.gpu_count
        )
    )
    total_seconds, throughputs = 0.0, []
    for model in resource_estimator.plan.models:
        if not (model_runs := [run for run in pending_runs if run.name.model == model.name]):
            continue
        speed = measure_throughput(
            model.directory,
            model_runs[0].spec.recipe,
            execution,
            sample_table,
            resource_estimator.study.task,
        )
        total_seconds += sum(
            resource_estimator.estimate_trained_rows(run) / speed.training_rows_per_second
            + (
                resource_estimator.estimate_validated_rows(run)
                + resource_estimator.estimate_evaluated_rows()
            )
            / speed.prediction_rows_per_second
            + OVERHEAD_SECONDS_PER_RUN
            for run in model_runs
        )
        throughputs.append(
            f"{speed.training_rows_per_second:,.0f} rows/s in training and "
            f"{speed.prediction_rows_per_second:,.0f} in prediction"
        )
    concurrency = min(
        resource_estimator.gpu_count or resource_estimator.parallel_job_count, len(pending_runs)
    )
    return total_seconds / concurrency, (
        f"about {format_duration(total_seconds / concurrency)} on {speed.device_name}, "
        f"{concurrency} at a "
        f"time. An estimate, from a measured {'; '.join(throughputs)}"
    )


def _describe_run_grid(model_results: StudyResults) -> str:
    """Return one model's runs as "7 training sets x 20 trials", after its name if it has peers."""
    trial_count = model_results.trial_count
    set_count = len(model_results.planned_runs) // trial_count
    prefix = f"{model_results.model_name}: " if model_results.is_one_of_several_models else ""
    return (
        f"{prefix}{format_count(set_count, 'training set')} x {format_count(trial_count, 'trial')}"
    )


def _fetch_missing_models(plan: Plan, job_specs: JobSpecs) -> None:
    for model in plan.models:
        if model.kind.uses_pretrained_model and not model.directory.exists():
            fetch_model(**job_specs.build_fetch_model_job(model.directory.name).spec)


def describe_study_plan(
    study: Study, *, should_benchmark: bool, cluster_gpu_count: int = 0
) -> Iterator[str]:
    """Yield the output lines of `cnli-study plan`.

    Args:
        study: The study to estimate.
        should_benchmark: Whether to fetch the models and time a few steps on this machine.
        cluster_gpu_count: The number of GPUs that a cluster profile uses concurrently, or 0 for
            local execution.

    Raises:
        StudyError: A data file is invalid, or a suite leaks and `allow_leakage` is not set.
    """
    plan = open_study(study)
    job_specs, resource_estimator = (
        JobSpecs(plan, study),
        ResourceEstimator(plan, study, cluster_gpu_count),
    )
    downloads_text = _describe_downloads(study, job_specs)
    if should_benchmark:
        _download_suites(plan, job_specs)
    with tempfile.TemporaryDirectory(prefix="cnli-study-") as directory:
        tables = StudyTables(plan, TemporaryTables(plan, job_specs, Path(directory)).locate_table)
        resource_estimator.exact_row_counts |= tables.row_counts
        audit = audit_available_tables(tables, resource_estimator.estimate_row_count)
    reuse_plan = RunReusePlan(plan, study)
    pending_runs = [
        run for run in plan.get_shard_runs(study.part) if run not in reuse_plan.finished_runs
    ]
    per_model_results = build_study_results(
        plan, {run.name: stored_run for run, stored_run in reuse_plan.stored_runs.items()}
    ).per_model_results
    yield f"Study:     {study.study}, into {plan.study_directory}"
    for arm in study.arms:
        train_sets = plan.get_train_sets(arm.name)
        if arm.draws == "per_trial":
            method = "generated" if arm.placebo else "subsampled"
            yield (
                f"           {arm.name}: "
                f"{resource_estimator.estimate_row_count(train_sets[0].table):,} rows, "
                f"{method} per trial"
            )
        else:
            yield from (
                f"           {train_set.name}: "
                f"{resource_estimator.estimate_row_count(train_set.table):,} rows"
                for train_set in train_sets
            )
    run_breakdown = "; ".join(map(_describe_run_grid, per_model_results))
    yield f"Runs:      {len(plan.runs)} ({run_breakdown}), of which {len(pending_runs)} are pending"
    if study.looks:
        yield (
            f"           {describe_interim_status(plan, get_interim_verdict_paths(plan))} The "
            "estimates below are for the "
            "maximum number of trials."
        )
    yield from (f"           {line}" for line in reuse_plan.describe_reuse())
    untrained_runs = [run for run in pending_runs if run not in reuse_plan.stored_runs]
    for run in [] if cluster_gpu_count else untrained_runs:
        plan.get_model(run).kind.check_environment(run.spec.learner)
    step_count = sum(
        run.spec.recipe.count_steps(resource_estimator.estimate_row_count(run.step_count_table))
        for run in untrained_runs
    )
    yield f"Steps:     {step_count:,}"
    yield f"Downloads: {downloads_text}"
    # This precedes the benchmark, which allocates GPU memory.
    if resource_estimator.gpu_count and not cluster_gpu_count:
        jobs_per_gpu = resource_estimator.estimate_jobs_per_gpu()
        caveat = "; the time estimate is for 1 job on each" if jobs_per_gpu > 1 else ""
        yield (
            f"GPUs:      {resource_estimator.gpu_count}, with up to "
            f"{format_count(jobs_per_gpu, 'job')} on each{caveat}"
        )
    estimated_seconds, duration_text = None, "not measured" if pending_runs else "nothing to do"
    pending_kinds = [plan.get_model(run).kind for run in pending_runs]
    if nouns := [kind.noun for kind in pending_kinds if not kind.uses_pretrained_model]:
        duration_text = (
            f"not measured, because that would run the {nouns[0]}. `status` estimates it later"
        )
    elif should_benchmark and pending_runs:
        try:
            _fetch_missing_models(plan, job_specs)
            first_table = plan.train_sets[0].table
            sample = tables.training_sets.get(plan.train_sets[0].name)
            sample_table = sample.table if sample else None
            # A typical text length is known only for NLI, so other tasks need real rows.
            if sample_table is None and study.task.inputs != NLI.inputs:
                materialize_tables(plan, job_specs, [first_table])
                sample_table = read_frame(plan.get_table_path(first_table))
            estimated_seconds, duration_text = _estimate_duration(
                resource_estimator, job_specs, pending_runs, sample_table
            )
        except StudyError as error:
            duration_text = f"not measured. {error}"
    for model in (
        model
        for model in plan.models
        if not (study.offline or resource_estimator.has_parameter_count(model.name))
    ):
        if parameter_count := fetch_parameter_count(model.location):
            resource_estimator.get_model_metadata(model.name)["parameters"] = parameter_count
    has_all_sizes = all(resource_estimator.has_parameter_count(model.name) for model in plan.models)
    assumption = "" if has_all_sizes else ", if the model has roberta-base's size"
    memory_text = (
        f"about {resource_estimator.max_finetune_mb / 1e3:,.0f} GB for each fine-tune, "
        "excluding GPU "
        "memory"
    )
    yield f"Memory:    {memory_text}{assumption}"
    disk_text = (
        f"{resource_estimator.estimate_disk_bytes(pending_runs) / 1e9:,.1f} GB more, with keep: "
        f"{study.keep}{assumption}"
    )
    yield f"Disk:      up to {disk_text}"
    yield f"Time:      {duration_text}"
    yield from (f"Power:     {line}" for line in describe_power(reuse_plan, audit))
    yield from (f"Trials:    {line}" for line in describe_required_trials(reuse_plan, audit))
    yield from (
        f"Warning:   {warning}"
        for warning in collect_startup_warnings(
            resource_estimator,
            is_local=not cluster_gpu_count,
            pending_runs=untrained_runs,
            seconds=estimated_seconds,
        )
    )
    yield from _describe_findings(tables, audit, resource_estimator)
