"""The shipped profile on a real SLURM. CNLI_STUDY_SLURM names a running tests/slurm-sandbox."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from cnli_study.base.files import read_json
from cnli_study.base.package import ROOT
from tiny import (
    AUGMENTED,
    build_snakemake_command,
    prepare_study,
    run_cli,
)

SANDBOX = os.environ.get("CNLI_STUDY_SLURM")
SANDBOX_COMMAND = [str(ROOT / "tests/slurm-sandbox"), "exec", SANDBOX]
pytestmark = [
    pytest.mark.skipif(not SANDBOX, reason="No SLURM sandbox is running"),
    pytest.mark.xdist_group("slurm"),
]


def run_in_sandbox(*command):
    return subprocess.check_output([*SANDBOX_COMMAND, *command], text=True)


@contextmanager
def submit_workflow(target, *extra_options, profile=ROOT / "profiles/slurm"):
    options = ["--profile", str(profile), "--configfile", "study.yaml", *extra_options]
    options += [
        "--slurm-init-seconds-before-status-checks",
        "1",
        "--seconds-between-status-checks",
        "1",
    ]
    options += ["--set-threads", "finetune=1", "evaluate=1"]  # Other tests share the cores.
    with Path("snakemake.log").open("w") as log:
        workflow = subprocess.Popen(
            [*SANDBOX_COMMAND, *build_snakemake_command(target, *options)], stdout=log, stderr=log
        )
    try:
        yield workflow
    finally:
        workflow.kill()


def wait_until(condition, workflow):
    deadline = time.monotonic() + 300
    while not condition():
        assert workflow.poll() is None, Path("snakemake.log").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_logged(text):
    return any(text in log.read_text() for log in Path().glob("results/*/logs/finetune/*/*"))


def list_jobs(project):
    job_lines = run_in_sandbox("scontrol", "--oneliner", "show", "job").splitlines()
    return [job for job in job_lines if str(project) in job and "Comment=rule_" in job]


def test_preempted_job_is_retried_and_resumes(project):
    """Only the rules that use a GPU request one."""
    # The sandbox's partition `all` cancels what it pre-empts, and its name is also a Python built-in.
    Path("site").mkdir()
    shipped = (ROOT / "profiles/slurm/config.yaml").read_text()
    Path("site/config.yaml").write_text(
        shipped.replace("partition: \"''\"", "partition: \"'all'\"")
    )
    prepare_study(arms=[AUGMENTED], epochs=60, validate_every=50, device="cpu")
    with submit_workflow("aggregate", profile="site") as workflow:
        wait_until(lambda: is_logged("step 50"), workflow)
        (job,) = json.loads(run_cli("status", "study.yaml", "--json"))["jobs"]
        assert (job["rule"], job["cause"]) == ("finetune", None)
        run_in_sandbox(
            "sbatch", "--partition=urgent", "--gpus=2", "--output=/dev/null", "--wrap=true"
        )
        assert workflow.wait(timeout=600) == 0, Path("snakemake.log").read_text()

    (record,) = map(read_json, Path().glob("results/*/runs/*/*/record.json"))
    assert 50 <= record["resumed_at"][0] < record["steps"] == 540
    assert Path("results/tiny/tables/medians.tsv").exists()
    jobs = list_jobs(project)
    requests = [
        (re.search("Comment=rule_([a-z]+)", job)[1], "gres:gpu:1" in job, "Nice=0" in job)
        for job in jobs
    ]
    assert requests == [
        ("finetune", True, False),
        ("finetune", True, False),
        ("evaluate", True, True),
        ("aggregate", False, True),
    ]
    assert "JobState=PREEMPTED" in jobs[0]
    assert all("Requeue=1" in job and "Partition=all" in job for job in jobs)
    for limit in (r"TimeLimit=(\S+)", r"MinMemory\w+=(\S+)"):
        assert re.search(limit, jobs[0])[1] != re.search(limit, jobs[1])[1]


def test_queued_jobs_are_limited_and_require_gpus(project):
    prepare_study(trials=2)
    options = ["--set-resources", "finetune:mem_mb=8000", "--resources", "gpu=1", "--retries", "0"]
    with submit_workflow("all", *options) as workflow:
        wait_until(lambda: is_logged("This job was given a GPU"), workflow)
        jobs = list_jobs(project)
    run_in_sandbox("scancel", "--user", "root")
    assert (len(jobs) <= 2, all("gres:gpu:1" in job for job in jobs)) == (True, True)
    assert not any(Path().glob("results/*/runs/*/*/record.json"))
