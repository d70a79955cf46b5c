"""Patch Snakemake's SLURM executor plugin, which the caller imports and passes in."""

import inspect
import math
import shlex
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.plan.slurm_limits import query_max_minutes
from cnli_study.plan.slurm_status import JobStateTracker, SubmittedJob

# Each patched name, and the method of `Executor` that must use it for the patch to take effect.
_CALLERS = {
    "query_job_status": "check_active_jobs",
    "get_min_job_age": "check_active_jobs",
    "get_submit_command": "run_job",
    "get_job_exec_suffix": "format_job_exec",
}


def _check_internals(plugin: Any) -> None:
    """Raise `StudyError` if a patch of `plugin` would have no effect."""
    for name, caller_name in _CALLERS.items():
        caller = getattr(plugin.Executor, caller_name, None)
        is_defined = hasattr(plugin, name) or hasattr(plugin.Executor, name)
        if not (is_defined and inspect.isfunction(caller) and name in caller.__code__.co_names):
            raise StudyError(
                "The installed snakemake-executor-plugin-slurm is not supported: expected "
                f"`Executor.{caller_name}` to call `{name}`, but found no such call. Run "
                "`pip install 'snakemake-executor-plugin-slurm==2.8.*'`."
            )


def _get_cluster(job: Any) -> str | None:
    """Return the SLURM cluster that `job` requests, or None for the default cluster."""
    names = (job.resources.get(key) for key in ("cluster", "clusters", "slurm_cluster"))
    return next((str(name) for name in names if name), None)


def _patch_status_checks(plugin: Any, tracker: JobStateTracker) -> None:
    """Make each job write a success marker, and pass the result of each poll through `tracker`."""
    check_active_jobs, query_job_status = plugin.Executor.check_active_jobs, plugin.query_job_status
    polled_jobs: list[SubmittedJob] = []
    has_query_failed = False

    def get_marker_path(executor: Any, job: Any) -> Path:
        return Path(executor.tmpdir, f"{job.jobid}.{job.attempt}.succeeded")

    def build_marker_command(executor: Any, job: Any) -> str:
        return shlex.join(["touch", str(get_marker_path(executor, job))])

    async def record_and_check_jobs(executor: Any, active_jobs: list[Any]) -> AsyncIterator[Any]:
        polled_jobs[:] = [
            SubmittedJob(
                info.external_jobid, get_marker_path(executor, info.job), _get_cluster(info.job)
            )
            for info in active_jobs
        ]
        running_jobs = [info async for info in check_active_jobs(executor, active_jobs)]
        # After a failed query, the plugin would drop every active job, so none would finish.
        for info in active_jobs if has_query_failed else running_jobs:
            yield info

    async def query_resolved_states(*arguments: Any) -> tuple[dict[str, str] | None, float | None]:
        nonlocal has_query_failed
        states, query_seconds = await query_job_status(*arguments)
        has_query_failed = states is None
        if has_query_failed:
            return None, None
        return tracker.resolve_states(polled_jobs, states), query_seconds

    plugin.Executor.get_job_exec_suffix = build_marker_command
    plugin.Executor.check_active_jobs = record_and_check_jobs
    plugin.query_job_status = query_resolved_states
    # With a short or unknown `MinJobAge`, the plugin replaces `squeue` with `sacct`, which fails
    # without accounting. The tracker handles purged jobs, so any `MinJobAge` is sufficient.
    plugin.get_min_job_age = lambda: math.inf


def _patch_time_limits(plugin: Any) -> None:
    """Limit each job to its partition's `MaxTime`, above which it would never start."""
    get_submit_command = plugin.get_submit_command

    def build_time_limited_submit_command(job: Any, params: dict[str, Any], **options: Any) -> str:
        command: str = get_submit_command(job, params, **options)
        # The plugin formats the partitions that it chose as " -p NAME[,NAME]", or as "".
        partition_option = shlex.split(params["partition"])
        partitions = partition_option[-1].split(",") if partition_option else []
        max_minutes = query_max_minutes(partitions, _get_cluster(job))
        minutes = job.resources.get("runtime")
        if max_minutes and isinstance(minutes, int | float) and minutes > max_minutes:
            return f"{command} --time={max_minutes}"  # `sbatch` uses the last time option.
        return command

    plugin.get_submit_command = build_time_limited_submit_command


def patch_slurm_plugin(plugin: Any, latency_seconds: float) -> None:
    """Patch the status polling of the module `plugin`, and cap the time limits that it submits.

    `latency_seconds` is the longest delay with which the file system shows a job's files.

    Raises:
        StudyError: This version of the plugin does not have the expected internals.
    """
    _check_internals(plugin)
    _patch_status_checks(plugin, JobStateTracker(latency_seconds))
    _patch_time_limits(plugin)
