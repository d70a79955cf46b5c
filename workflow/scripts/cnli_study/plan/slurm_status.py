"""Resolve the state of SLURM jobs, including those that the status command no longer lists."""

import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_TIMEOUT_SECONDS = 60
# SLURM may requeue a job in one of these states. If it does not, the state is final.
_REQUEUEABLE_STATES = ("PREEMPTED", "NODE_FAIL")


class SubmittedJob(NamedTuple):
    """A job that `sbatch` accepted. It creates `success_marker` if its command exits with 0."""

    job_id: str
    success_marker: Path
    cluster: str | None = None


def query_scontrol(entity: str, name: str, field: str, cluster: str | None = None) -> str | None:
    """Return `field` from `scontrol show ENTITY NAME`, or None if the query fails."""
    cluster_options = [f"--clusters={cluster}"] if cluster else []
    try:
        output = subprocess.check_output(
            ["scontrol", *cluster_options, "show", entity, name],
            text=True,
            errors="replace",
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.search(rf"\b{field}=(\S+)", output)
    return match[1] if match else None


class JobStateTracker:
    """Gives every submitted job a state, so that none is polled indefinitely.

    SLURM purges a job `MinJobAge` seconds after it ends, which can be between two polls, or before
    the first. A purged job is COMPLETED if its success marker exists, and CANCELLED if the marker
    is still missing after `latency_seconds`, the delay of the shared file system.
    """

    def __init__(self, latency_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._latency_seconds, self._clock = latency_seconds, clock
        self._previous_states: dict[str, str | None] = {}
        self._absent_since: dict[str, float] = {}

    def resolve_states(
        self, jobs: Sequence[SubmittedJob], listed_states: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the state of each of `jobs` by id, given the result of one successful poll."""
        return {job.job_id: self._resolve_state(job, listed_states.get(job.job_id)) for job in jobs}

    def _resolve_state(self, job: SubmittedJob, listed_state: str | None) -> str:
        # `squeue` also omits the live jobs of hidden partitions and of other clusters.
        state = listed_state or query_scontrol("job", job.job_id, "JobState", job.cluster)
        previous_state = self._previous_states.get(job.job_id)
        self._previous_states[job.job_id] = state
        if state is None:
            return self._resolve_absent_job(job)
        self._absent_since.pop(job.job_id, None)
        if state in _REQUEUEABLE_STATES and state == previous_state:
            return "CANCELLED"
        # `sacct` reports "CANCELLED by UID", which the plugin would treat as running.
        return state.split()[0]

    def _resolve_absent_job(self, job: SubmittedJob) -> str:
        if job.success_marker.exists():
            return "COMPLETED"
        now = self._clock()
        absent_seconds = now - self._absent_since.setdefault(job.job_id, now)
        return "CANCELLED" if absent_seconds > self._latency_seconds else "COMPLETING"
