"""Test the installed SLURM plugin with our patches, against mocks of SLURM's commands."""

import asyncio
import os
import shlex
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import snakemake_executor_plugin_slurm as plugin

from cnli_study.base.errors import StudyError
from cnli_study.base.package import ROOT
from cnli_study.plan.slurm_limits import query_max_minutes, scale_request, scale_time_limit
from cnli_study.plan.slurm_plugin import patch_slurm_plugin
from cnli_study.plan.slurm_status import JobStateTracker, SubmittedJob
from tiny import AUGMENTED, build_snakemake_command, prepare_study


@pytest.fixture
def mock_command(tmp_path, monkeypatch):
    """Return a function that replaces a command with a shell script. SLURM's fail by default."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")

    def write_script(name, script):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    for name in "sacct sacctmgr sbatch scancel scontrol sinfo squeue srun sshare".split():
        write_script(name, "exit 1")
    return write_script


@pytest.fixture
def restore_plugin(monkeypatch):
    for name in ("query_job_status", "get_min_job_age", "get_submit_command"):
        monkeypatch.setattr(plugin, name, getattr(plugin, name))
    for name in ("check_active_jobs", "get_job_exec_suffix"):
        monkeypatch.setattr(plugin.Executor, name, getattr(plugin.Executor, name))


@pytest.fixture
def executor(tmp_path, mock_command, restore_plugin):
    patch_slurm_plugin(plugin, latency_seconds=0)
    executor = MagicMock(
        tmpdir=str(tmp_path),
        run_uuid="run",
        status_rate_limiter=nullcontext(),
        next_seconds_between_status_checks=40,
        _preemption_warning=False,
        _status_query_calls=0,
        _status_query_total_seconds=0,
        _status_query_min_seconds=None,
        _status_query_max_seconds=0,
    )
    executor.get_status_command.return_value = "squeue"
    executor.workflow.executor_settings = SimpleNamespace(
        status_attempts=2, keep_successful_logs=True, requeue=True
    )
    return executor


JOB = SimpleNamespace(jobid=3, attempt=1, resources={})


def poll_job(executor):
    async def list_running_jobs():
        info = SimpleNamespace(job=JOB, external_jobid="7", aux={})
        return [job async for job in plugin.Executor.check_active_jobs(executor, [info])]

    if asyncio.run(list_running_jobs()):
        return "running"
    assert executor.report_job_success.called != executor.report_job_error.called
    return "succeeded" if executor.report_job_success.called else "failed"


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (["RUNNING", "COMPLETED"], "succeeded"),
        (["PREEMPTED", "PENDING", "PREEMPTED", "RUNNING"], "running"),
        (["PREEMPTED", "PREEMPTED"], "failed"),
        (["NODE_FAIL", "NODE_FAIL"], "failed"),
        (["CANCELLED by 0"], "failed"),
        (["PREEMPTED", None, None], "failed"),
        (["RUNNING", None, None], "failed"),
        ([None, None], "failed"),
        ([None, "RUNNING", None], "running"),
    ],
)
def test_polled_states_determine_outcome(executor, mock_command, states, expected):
    outcomes = []
    for state in states:
        mock_command("squeue", f"echo '7|{state}'" if state else "true")
        outcomes.append(poll_job(executor))
    assert outcomes == ["running"] * (len(states) - 1) + [expected]


def test_purged_job_with_marker_succeeds(executor, mock_command):
    mock_command("squeue", "true")
    subprocess.run(plugin.Executor.get_job_exec_suffix(executor, JOB), shell=True, check=True)
    assert poll_job(executor) == "succeeded"


def test_purged_job_waits_for_file_system(tmp_path, mock_command):
    tracker = JobStateTracker(60, clock=iter([0, 59, 61]).__next__)
    jobs = [SubmittedJob("7", tmp_path / "marker")]
    states = [tracker.resolve_states(jobs, {})["7"] for _ in range(3)]
    assert states == ["COMPLETING", "COMPLETING", "CANCELLED"]


def test_failed_query_cancels_no_job(executor):
    assert [poll_job(executor) for _ in range(3)] == ["running"] * 3


def test_unlisted_live_job_keeps_running(executor, mock_command):
    mock_command("squeue", "true")
    mock_command("scontrol", "echo 'JobId=7 JobState=RUNNING Reason=None'")
    assert [poll_job(executor) for _ in range(3)] == ["running"] * 3


@pytest.mark.parametrize("script", ["exit 1", "echo 'MinJobAge = 10 sec'"])
def test_squeue_is_used_with_any_min_job_age(executor, mock_command, script):
    mock_command("scontrol", script)
    mock_command("squeue", "echo '7|CANCELLED'")
    assert poll_job(executor) == "failed"


def test_retry_requests_are_capped():
    assert [scale_request(100, attempt) for attempt in (1, 2, 4, 50)] == [100, 200, 400, 400]
    assert [scale_time_limit(minutes, 9) for minutes in (30, 1000, 5000)] == [120, 2880, 5000]


@pytest.mark.parametrize(
    ("max_time", "expected"), [("01:30:00", 90), ("2-01:00:00", 2940), ("UNLIMITED", None)]
)
def test_max_time_is_parsed(mock_command, max_time, expected):
    mock_command("scontrol", f"echo 'MaxNodes=UNLIMITED MaxTime={max_time} MinNodes=0'")
    assert query_max_minutes(["gpu"]) == expected


def test_moved_internals_are_reported(restore_plugin, monkeypatch):
    monkeypatch.delattr(plugin, "query_job_status")
    with pytest.raises(StudyError, match=r"not supported.*`query_job_status`.*pip install"):
        patch_slurm_plugin(plugin, 0)


@pytest.mark.slow
def test_workflow_survives_purged_jobs(project, mock_command):
    """`squeue` lists no job. The first job never starts, and the others run synchronously."""
    prepare_study(arms=[AUGMENTED], device="cpu")
    mock_command("sinfo", "echo 'main*'")
    mock_command("squeue", "true")
    mock_command("scontrol", '[ "$*" = "show partition main" ] && echo MaxTime=00:40:00')
    mock_command("srun", 'while [ "${1#/}" = "$1" ]; do shift; done; exec "$@"')
    mock_command(
        "sbatch",
        """echo "$*" >> submissions; id=$(wc -l < submissions); echo $id
        for argument; do case $argument in --wrap=*) command=${argument#--wrap=};; esac; done
        [ $id = 1 ] || SLURM_JOB_ID=$id SLURM_CPUS_PER_TASK=1 sh -c "$command" >> jobs.log 2>&1
        exit 0""",
    )
    options = shlex.split(
        "--configfile study.yaml --latency-wait 1 --slurm-init-seconds-before-status-checks 1 "
        "--seconds-between-status-checks 1 --set-threads finetune=1 evaluate=1 "
        "--set-resources finetune:runtime=41 evaluate:runtime=40"
    )
    command = build_snakemake_command("aggregate", "--profile", ROOT / "profiles/slurm", *options)
    process = subprocess.run(command, text=True, capture_output=True, timeout=240, check=False)
    assert process.returncode == 0, process.stderr[-5000:]
    submissions = Path("submissions").read_text().splitlines()
    assert ["--time=40" in line for line in submissions] == [True, True, False, False]
    assert Path("results/tiny/tables/medians.tsv").exists()
