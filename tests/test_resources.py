"""Allocation of GPUs, cores, memory and disk. A shell script stands in for nvidia-smi."""

import errno
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from cnli_study.base import gpus, locks, machine
from cnli_study.base.files import write_json
from cnli_study.base.package import ROOT
from cnli_study.config.load import load_study
from cnli_study.model import trackers
from cnli_study.plan.plan import Plan
from cnli_study.plan.resources import ResourceEstimator
from cnli_study.plan.warnings import collect_startup_warnings
from dag import run_dag
from tiny import prepare_study, run_cli, run_snakemake, write_study

# Replaces training with a stub that records its start time, end time and device.
FINETUNER_STUB_SOURCE = """
import os, sys, time, types

class Finetuner:
    def __init__(self, run, execution):
        start_time = time.time()
        time.sleep(1.5)
        with open("jobs.txt", "a") as job_log:
            device = execution.device, os.environ["CUDA_VISIBLE_DEVICES"]
            print(start_time, time.time(), *device, file=job_log)
        sys.exit()

sys.modules["cnli_study.model.finetuner"] = types.SimpleNamespace(Finetuner=Finetuner)
"""


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    """Put a fake nvidia-smi that lists four GPUs on the PATH."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n2\\n3\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    # GPU slots are locked in the temporary directory, which other tests and real studies share.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv(locks.CLAIM_VARIABLE, "")
    monkeypatch.setattr("tempfile.tempdir", None)


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        (None, "0 1 2 3"),
        ("", ""),
        ("-1", ""),
        ("3, 1", "3 1"),
        ("2,9,1", "2"),
        ("GPU-ab", "GPU-ab"),
    ],
)
def test_visible_gpus_follow_environment(four_gpus, monkeypatch, visible_devices, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert gpus.list_visible_gpus() == expected.split()


@pytest.mark.parametrize(
    ("visible_devices", "jobs_per_gpu", "expected_devices"),
    [
        ("2", 1, {"cuda 2"}),
        ("2", 2, {"cuda 2"}),
        ("3,1", 1, {"cuda 3", "cuda 1"}),
        ("", 1, {"cpu"}),
    ],
)
@pytest.mark.slow
def test_concurrent_jobs_never_exceed_slots(
    four_gpus, project, visible_devices, jobs_per_gpu, expected_devices
):
    if machine.count_cores() < 2:
        pytest.skip("Requires two cores")
    prepare_study(trials=2, jobs_per_gpu=jobs_per_gpu)
    Path("sitecustomize.py").write_text(FINETUNER_STUB_SOURCE)
    env = {**os.environ, "PYTHONPATH": str(project), "CUDA_VISIBLE_DEVICES": visible_devices}
    run_snakemake("--cores", "8", "--configfile", "study.yaml", "--until", "finetune", env=env)
    rows = [line.strip().split(" ", 2) for line in Path("jobs.txt").read_text().splitlines()]
    jobs = [(float(start_time), float(end_time), device) for start_time, end_time, device in rows]
    assert {device for *_, device in jobs} == expected_devices
    concurrent_job_counts = [
        sum(
            other_start <= start_time < other_end and other_device == device
            for other_start, other_end, other_device in jobs
        )
        for start_time, _, device in jobs
    ]
    assert max(concurrent_job_counts) <= (
        jobs_per_gpu if visible_devices else machine.count_cores()
    )


def test_start_warnings_cover_disk_and_duration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=60e9))
    monkeypatch.setattr(machine, "count_cores", lambda: 2)

    def get_warning_text(is_local=True, **settings):
        study = load_study(overrides=settings)
        plan = Plan(study)
        return " ".join(
            collect_startup_warnings(
                ResourceEstimator(plan, study), is_local=is_local, pending_runs=plan.runs
            )
        )

    assert "keep=none" in get_warning_text()
    assert "run small" in get_warning_text()
    assert get_warning_text(is_local=False, keep="none") == ""
    assert get_warning_text(trials=1, epochs=1) == ""


def test_resource_requests_grow_with_size():
    study = load_study()
    plan = Plan(study)
    resource_estimator, large_run, small_run = (
        ResourceEstimator(plan, study),
        plan.runs[0],
        plan.runs[-20],
    )
    estimate_minutes = resource_estimator.estimate_finetune_minutes
    assert estimate_minutes(small_run) < estimate_minutes(large_run)


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, 524])
def test_lease_fallback_expires_only_after_kill(tmp_path, monkeypatch, error_code):
    """If flock is unsupported, a live process keeps its lock, and a killed one loses it."""

    def raise_unsupported(*_):
        raise OSError(error_code, "no flock")

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    lock_path = tmp_path / "run.lock"
    with locks.acquire_lock(lock_path), pytest.raises(TimeoutError):
        locks.acquire_lock(lock_path, 0).__enter__()
    if not (child_pid := os.fork()):
        with locks.acquire_lock(lock_path):
            os._exit(0)
    os.waitpid(child_pid, 0)
    assert (tmp_path / "run.lease").exists()
    with locks.acquire_lock(lock_path, 0):
        pass
    assert not (tmp_path / "run.lease").exists()


def test_disk_estimate_depends_on_model_and_profile(project):
    def estimate_gigabytes(*arguments):
        return float(
            re.search(r"up to ([\d.]+) GB", run_cli("plan", *arguments, "--no-measure"))[1]
        )

    assert estimate_gigabytes(write_study(trials=4)) < 0.1
    # There are 140 retained checkpoints of 0.5 GB, and 8 concurrent jobs with 16 copies each.
    assert estimate_gigabytes("paper", "--profile", "slurm") == pytest.approx(70 + 64, abs=2)


def test_mig_slices_count_as_gpus(four_gpus, tmp_path, monkeypatch):
    listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 3g.20gb Device 0: (UUID: MIG-x)\n  MIG 3g.20gb Device 1: (UUID: MIG-y)\nGPU 1: A100 (UUID: GPU-b)"
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\n[ $1 = -L ] && echo '{listing}' || printf '0\\n1\\n'\n"
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpus.list_visible_gpus() == ["MIG-x", "MIG-y", "1"]


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_gpu_detection_falls_back_to_torch(four_gpus, tmp_path, monkeypatch, variable):
    """Even if nvidia-smi fails, concurrent jobs claim different GPUs."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
    monkeypatch.setattr(gpus, "_TORCH_DEVICE_COUNT_ARGV", ["echo", "2"])
    monkeypatch.setenv(variable, "5,3")
    with locks.claim_gpu(1):
        first_device = os.environ[variable]
        monkeypatch.setenv(variable, "5,3")
        monkeypatch.setenv(locks.CLAIM_VARIABLE, "")
        with locks.claim_gpu(1):
            assert (first_device, os.environ[variable]) == ("5", "3")


def test_driver_failure_causes_warning(four_gpus, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
    plan = Plan(study := load_study())
    assert "nvidia-smi fails" in " ".join(
        collect_startup_warnings(
            ResourceEstimator(plan, study), is_local=True, pending_runs=plan.runs
        )
    )


def test_memory_requests_use_fetched_model_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = [{"model": "lab/large", "lora": 8}, "lab/small"]
    plan = Plan(study := load_study(overrides={"models": models, "trials": 1}))
    resource_estimator = ResourceEstimator(plan, study, cluster_gpu_count=8)
    large_run, small_run = plan.runs[0], plan.runs[-1]
    assert resource_estimator.estimate_finetune_mb(large_run) < 8_000
    write_json(plan.models[0].directory / "source.json", {"parameters": 8 * 10**9})
    # The weights take 16 GB in bf16.
    assert (
        20_000
        < resource_estimator.estimate_evaluation_mb(large_run)
        < resource_estimator.estimate_finetune_mb(large_run)
        < 32_000
    )
    assert resource_estimator.estimate_finetune_mb(small_run) == 12_000


def test_dry_run_shows_cluster_resources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--profile", ROOT / "profiles/slurm", "--set-resources", "finetune:mem_mb=8000"]
    output = run_dag("-n", "--config", "trials=1", *options)
    resources_by_rule = dict(
        re.findall(r"rule (finetune|evaluate):.*?resources: ([^\n]*)", output, re.DOTALL)
    )
    assert "gpu=1" in resources_by_rule["finetune"]
    assert "mem_mb=8000" in resources_by_rule["finetune"]
    assert "mem_mb=<TBD>" in resources_by_rule["evaluate"]


def test_mlflow_uses_one_experiment_per_study(monkeypatch):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", lambda: ["mlflow"])
    run_trackers = [
        trackers._create_tracker("mlflow", run.spec, "key") for run in Plan(load_study()).runs[:2]
    ]
    assert {tracker.experiment_name for tracker in run_trackers} == {"paper"}
    assert len({tracker.run_name for tracker in run_trackers}) == 2
