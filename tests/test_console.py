"""The output of the `run` and `status` commands."""

import json
import os
import signal
import subprocess
import sys
import time
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest
from rich.console import Console

from cnli_study.base.files import read_json, write_json
from cnli_study.console.launch import should_monitor_progress
from cnli_study.console.status import StudyStatus
from cnli_study.console.views import render_status
from cnli_study.store.heartbeat import Heartbeat
from tiny import (
    AUGMENTED,
    OTHER,
    REPORT_TARGETS,
    RUN_TARGETS,
    TEST,
    build_plan,
    prepare_study,
    run_cli,
    run_snakemake,
    run_study,
)

RUN_COMMAND = [sys.executable, "-m", "cnli_study", "run", "study.yaml"]


def run_study_subprocess(*options):
    return subprocess.run([*RUN_COMMAND, *options], text=True, capture_output=True, check=False)


def get_status():
    return json.loads(run_cli("status", "study.yaml", "--json"))


@pytest.mark.slow
def test_run_prints_brief_progress_and_conclusion(project):
    run_study(RUN_TARGETS, trials=3, part="1/2")
    build_plan(trials=3)
    assert [get_status()[key] for key in ("runs", "finished", "running", "failed")] == [6, 4, 0, 0]
    process = run_study_subprocess()
    lines = (process.stdout + process.stderr).splitlines()
    assert process.returncode == 0, lines
    # The limit includes a line for each of the four runs that were already finished.
    assert len(lines) + 4 <= 40
    assert [line[:5] for line in lines if "Finished " in line[5:]] == ["[5/6]", "[6/6]"]
    conclusion = Path("results/tiny/answer.txt").read_text()
    assert process.stdout.endswith(f"{conclusion}\nReport: results/tiny/report.html\n")
    assert "rule finetune" in Path("results/tiny/logs/snakemake.log").read_text()
    assert (get_status()["finished"], get_status()["seconds_left"]) == (6, 0)
    assert conclusion in run_snakemake("--cores", "1", "--configfile", "study.yaml")
    assert conclusion not in run_snakemake("-n", "--configfile", "study.yaml")
    assert "Nothing to be done" in run_study_subprocess("--verbose").stderr


def test_remaining_time_prefers_local_over_imported_timings(project):
    run_study(RUN_TARGETS, trials=3, part="1/2")
    runs = build_plan(trials=3)[0].runs
    record_paths = [run.spec.link / "record.json" for run in runs if run.spec.link.exists()]

    def estimate_seconds(imported_seconds, local_seconds=None):
        for path in record_paths:
            write_json(path, read_json(path) | {"seconds": imported_seconds, "imported": True})
        if local_seconds:
            path = record_paths[0]
            write_json(path, read_json(path) | {"seconds": local_seconds, "imported": False})
        return get_status()["seconds_left"]

    assert estimate_seconds(imported_seconds=1) < estimate_seconds(imported_seconds=10_000) / 10
    assert (
        estimate_seconds(imported_seconds=1, local_seconds=10_000)
        == estimate_seconds(imported_seconds=1e6, local_seconds=10_000)
        > 10 * estimate_seconds(imported_seconds=1)
    )


def test_remaining_time_uses_latest_runs(project):
    run_study(RUN_TARGETS, trials=3)
    record_paths = [run.spec.link / "record.json" for run in build_plan(trials=3)[0].runs]
    build_plan(trials=4)

    def estimate_seconds(durations):
        """Return the estimate after setting the runs' `durations`, which are newest first."""
        for age_days, (path, seconds) in enumerate(zip(record_paths, durations, strict=True), 1):
            changes = {"seconds": seconds, "finished": f"2030-01-0{9 - age_days}"}
            write_json(path, read_json(path) | changes)
        return get_status()["seconds_left"]

    assert estimate_seconds([100] * 2 + [10_000] * 4) == pytest.approx(
        estimate_seconds([100] * 6), rel=0.1
    )


def test_remaining_time_counts_only_unscored_rows(project):
    settings = {"arms": [AUGMENTED], "suites": [TEST, OTHER]}
    (trained_run,) = run_study(RUN_TARGETS, **settings).runs
    record_path = trained_run.spec.link / "record.json"
    write_json(record_path, read_json(record_path) | {"seconds": 1e7})
    prediction_paths = [*trained_run.spec.link.glob("scored/**/*.parquet")]
    paths_by_row_count = {
        row_count: [path for path in prediction_paths if len(pd.read_parquet(path)) == row_count]
        for row_count in (30, 120)
    }

    def estimate_after_deleting(row_count):
        for path in paths_by_row_count[row_count]:
            path.unlink()
        return get_status()["seconds_left"]

    assert estimate_after_deleting(30) / estimate_after_deleting(120) == pytest.approx(
        30 / 150, rel=0.01
    )


def test_job_failure_reports_cause_and_log(project):
    prepare_study(arms=[AUGMENTED], precision="fp16")
    process = run_study_subprocess()
    (job,) = get_status()["jobs"]
    assert (process.returncode, get_status()["failed"]) == (1, 1)
    assert (process.stdout + process.stderr).count("`precision: fp16` needs a GPU") == 1
    assert job["log"] in process.stderr
    assert job["cause"] in Path(job["log"]).read_text()


@pytest.mark.slow
def test_running_study_is_locked_and_resumes_after_kill(project):
    prepare_study(
        arms=[AUGMENTED], epochs=40, validate_every=50, save_every_seconds=0.2, part="1/1"
    )
    first_process = subprocess.Popen(RUN_COMMAND, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        deadline = time.monotonic() + 300
        while not any(job["step"] > 5 for job in get_status()["jobs"]):
            assert (first_process.poll(), time.monotonic() < deadline) == (None, True)
            time.sleep(0.1)
        os.killpg(first_process.pid, signal.SIGSTOP)
        assert (get_status()["running"], get_status()["seconds_left"] > 0) == (1, True)
        assert "Another process holds this study" in run_study_subprocess().stderr
    finally:
        os.killpg(first_process.pid, signal.SIGKILL)
        first_process.wait()
    resumed_process = run_study_subprocess()
    assert resumed_process.returncode == 0, resumed_process.stderr
    assert "Part 1/1: 1 of 1 run finished" in resumed_process.stdout


@pytest.mark.slow
def test_sigint_stops_run(project):
    prepare_study(arms=[AUGMENTED], epochs=400, validate_every=50, part="1/1")
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(RUN_COMMAND, text=True, start_new_session=True, **streams) as process:
        while not any(job["step"] for job in get_status()["jobs"]):
            assert process.poll() is None
            time.sleep(0.5)
        os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout.count("Stopping.")) == (1, 1)
    assert stderr == "Error: Stopped. Finished runs are kept. Rerun the same command to resume.\n"


@pytest.mark.parametrize("width", [30, 60, 160])
def test_live_view_shows_steps_at_any_width(project, width):
    runs = build_plan(trials=2)[0].runs
    running_jobs = {
        runs[1]: Heartbeat("finetune", step=1_200, step_count=5_206),
        runs[2]: Heartbeat("evaluate"),
    }
    status = StudyStatus("tiny", runs, runs[:1], running_jobs, {}, 7_200)
    console = Console(file=StringIO(), width=width)
    console.print(render_status(status, "finetune", width))
    output = " ".join(console.file.getvalue().split())
    for expected in ("1 of 4 runs finished", "2.0 hours left", "step 1,200 of 5,206", "scoring"):
        assert expected in output


def test_non_executing_options_skip_progress_monitoring():
    non_executing_options = [["-n"], ["-np"], ["--dag"], ["--dry-run"], ["--unlock"]]
    executing_options = [[], ["--cores", "2", "-k"], ["--profile", "slurm"], ["-c1"]]
    assert not any(map(should_monitor_progress, non_executing_options))
    assert all(map(should_monitor_progress, executing_options))


def test_full_disk_is_reported_in_one_line(project):
    Path("sitecustomize.py").write_text(
        "import errno, os\n"
        "def raise_disk_full(*_): raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))\n"
        "os.fsync = raise_disk_full\n"
    )
    env = {**os.environ, "PYTHONPATH": str(project)}
    process = subprocess.run(RUN_COMMAND, text=True, capture_output=True, check=False, env=env)
    assert (
        process.stderr
        == "Error: No space left on device. Free some disk space, then run the same command to resume.\n"
    )


def test_run_ignores_log_output_of_earlier_invocation(project):
    run_study(REPORT_TARGETS)
    with subprocess.Popen(
        RUN_COMMAND, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        while process.poll() is None:
            with Path("results/tiny/logs/snakemake.log").open("a") as log:
                log.write("Error in rule finetune:\n    log: earlier.log\n")
            time.sleep(0.1)
        assert "earlier.log" not in process.stdout.read()
    assert process.returncode == 0
