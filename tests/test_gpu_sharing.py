"""`jobs_per_gpu`, and the retry after a shared GPU runs out of memory. No GPU is used."""

import json
import os
import shlex
import threading
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cnli_study.base import locks, machine
from cnli_study.base.errors import StudyError, is_gpu_out_of_memory
from cnli_study.base.files import read_json, write_json
from cnli_study.base.package import ROOT
from cnli_study.config.load import load_study
from cnli_study.domain.runs import Execution
from cnli_study.jobs import runs
from cnli_study.jobs.dispatch import run_job
from cnli_study.model import memory
from cnli_study.model.classifier import Classifier
from cnli_study.model.finetuner import Finetuner
from cnli_study.model.predict import Predictor
from cnli_study.model.step import TrainStep
from cnli_study.plan.plan import Plan
from cnli_study.plan.resources import ResourceEstimator
from dag import run_dag
from tiny import AUGMENTED, prepare_study, run_cli, write_study


@pytest.fixture
def install_gpu(tmp_path, monkeypatch):
    """Install a fake nvidia-smi with one GPU, and return a function that reconfigures it."""

    def install_gpu(free_mib=80_000, mode="Default", mig_profile=None, cores=16, host_gb=128):
        listing = "GPU 0: H100 (UUID: GPU-a)"
        if mig_profile:
            listing += f"\n  MIG {mig_profile}     Device  0: (UUID: MIG-x)"
        (tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\ncase $1 in\n-L) echo '{listing}';;\n"
            f"*memory.free*) echo '0, GPU-a, {free_mib}, {mode}';;\n*) echo 0;;\nesac\n"
        )
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(machine, "count_cores", lambda: cores)
        monkeypatch.setattr(machine, "get_memory_limit_bytes", lambda: host_gb * 1e9)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv(locks.CLAIM_VARIABLE, "")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    install_gpu()
    return install_gpu


def build_estimator(parameter_count=125_000_000, cluster_gpu_count=0, **settings):
    plan = Plan(study := load_study(overrides={"trials": 2, **settings}))
    if parameter_count:
        write_json(plan.models[0].directory / "source.json", {"parameters": parameter_count})
    return ResourceEstimator(plan, study, cluster_gpu_count)


@pytest.mark.parametrize(
    ("hardware", "settings", "expected"),
    [
        ({}, {}, 4),
        ({"free_mib": 24_000}, {}, 3),
        ({"free_mib": 11_000}, {}, 1),
        ({"free_mib": "[N/A]"}, {}, 1),
        ({"mode": "Exclusive_Process"}, {}, 1),
        ({"mig_profile": "1g.10gb"}, {}, 1),
        ({"mig_profile": "3g.20gb", "free_mib": "[N/A]"}, {}, 2),
        ({"mig_profile": "1c.3g.40gb"}, {}, 1),
        ({"cores": 2}, {}, 2),
        ({"host_gb": 32}, {}, 2),
        ({}, {"threads_per_job": 8}, 2),
        ({}, {"parameter_count": 3 * 10**9}, 1),
        ({}, {"cluster_gpu_count": 8}, 1),
        ({}, {"device": "cpu"}, 1),
        ({"free_mib": "[N/A]"}, {"jobs_per_gpu": 6, "parameter_count": 0}, 6),
    ],
)
def test_jobs_per_gpu_follows_hardware(install_gpu, hardware, settings, expected):
    install_gpu(**hardware)
    assert build_estimator(**settings).resolve_jobs_per_gpu() == expected


@pytest.mark.parametrize(("uses_gpu", "expected"), [(True, 1), (False, 4)])
def test_gpu_command_disables_sharing(install_gpu, uses_gpu, expected):
    Path("train.py").touch()
    models = ["lab/base", {"name": "own", "command": ["python", "train.py"], "gpu": uses_gpu}]
    assert build_estimator(models=models).resolve_jobs_per_gpu() == expected


def test_hub_model_shares_after_fetch(install_gpu):
    estimator = build_estimator(parameter_count=0)
    assert (estimator.estimate_jobs_per_gpu(), estimator.resolve_jobs_per_gpu()) == (4, 1)
    write_json(estimator.plan.models[0].directory / "source.json", {"parameters": 125_000_000})
    install_gpu(free_mib=1_000)  # The study's own jobs allocate memory after the start.
    assert estimator.resolve_jobs_per_gpu() == 4


def test_job_spec_shares_only_locally(install_gpu, project):
    def read_setting(*options):
        output = run_dag("-n", "-p", "--configfile", "study.yaml", *options)
        command = next(line for line in output.splitlines() if "job.py finetune" in line)
        return json.loads(shlex.split(command)[-3])["execution"]["jobs_per_gpu"]

    assert read_setting() == 4
    assert read_setting("--profile", ROOT / "profiles/slurm") == 1
    assert "1, with up to 4 jobs on each" in run_cli("plan", write_study(), "--no-measure")


def enter_claim(stack, jobs_per_gpu):
    """Claim a slot as a separate job would, without the variable that an earlier claim set."""
    os.environ[locks.CLAIM_VARIABLE] = ""
    return stack.enter_context(locks.claim_gpu(jobs_per_gpu))


def test_retries_take_turns_before_new_jobs(install_gpu):
    stacks, events = [ExitStack() for _ in range(4)], []
    claims = [enter_claim(stack, 4) for stack in stacks]
    stacks[3].close()

    def retry_alone(index):
        with stacks[index]:
            claims[index].acquire_all_slots()
            events.append("start")
            time.sleep(0.1)
            events.append("end")

    threads = [threading.Thread(target=retry_alone, args=[i], daemon=True) for i in (0, 1)]
    for thread in threads:
        thread.start()
    time.sleep(0.5)
    assert events == []
    assert not claims[3].try_acquire_slot(3)
    stacks[2].close()
    for thread in threads:
        thread.join(10)
    assert events == ["start", "end"] * 2
    with stacks[3]:
        assert claims[3].try_acquire_slot(3)


def test_nested_study_has_separate_slots(install_gpu):
    with locks.claim_gpu(1), locks.claim_gpu(1) as nested_claim:
        assert nested_claim


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False),
        (MemoryError(), False),
    ],
)
def test_gpu_errors_are_recognized_when_wrapped(cause, expected):
    with pytest.raises(StudyError) as caught, memory.explain_out_of_memory("training", "Hint"):
        raise cause
    assert is_gpu_out_of_memory(caught.value) == expected


@pytest.mark.parametrize(
    ("jobs_per_gpu", "setting", "expected"), [(2, None, False), (2, True, True), (1, None, True)]
)
def test_sharing_never_enables_checkpointing(monkeypatch, jobs_per_gpu, setting, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 80e9))
    execution = Execution("cuda", jobs_per_gpu=jobs_per_gpu, gradient_checkpointing=setting)
    runtime = SimpleNamespace(device=torch.device("cuda"), execution=execution, precision="bf16")
    model = torch.nn.Linear(2, 2)
    model.supports_gradient_checkpointing, model.gradient_checkpointing_enable = True, id
    classifier = SimpleNamespace(
        runtime=runtime, model=model, is_checkpointing=False, _has_adapters=False
    )
    assert memory.needs_checkpointing(model, 100, runtime) == expected
    assert Classifier.enable_gradient_checkpointing(classifier) == expected


def test_out_of_memory_job_resumes_alone(install_gpu, project, monkeypatch):
    failed_objects = []

    def create_cpu_learner(run, execution):
        assert not any(reference() for reference in failed_objects)
        os.environ[locks.CLAIM_VARIABLE] = ""
        return Finetuner(run, replace(execution, device="cpu"))

    def run_step(self, step, original=TrainStep.run):
        if step == 7 and self.classifier.runtime.execution.jobs_per_gpu > 1:
            failed_objects.append(weakref.ref(self.classifier.model))
            raise torch.OutOfMemoryError
        original(self, step)

    def create_predictor(self, tokens, classifier, original=Predictor.__init__):
        if rule == "evaluate" and classifier.runtime.execution.jobs_per_gpu > 1:
            failed_objects.append(weakref.ref(classifier.model))
            raise torch.OutOfMemoryError
        original(self, tokens, classifier)

    monkeypatch.setattr(runs, "create_learner", create_cpu_learner)
    monkeypatch.setattr(TrainStep, "run", run_step)
    monkeypatch.setattr(Predictor, "__init__", create_predictor)
    plan, job_specs = prepare_study(save_every_seconds=1e-6)
    run = next(run for run in plan.runs if run.spec.name.startswith(AUGMENTED["name"]))
    run_directory, records, weights = Path(run.spec.link), [], []
    for jobs_per_gpu in (2, 1):
        for rule in ("finetune", "evaluate"):
            run_job(rule, job_specs.build_run_job_spec(run, 1, 1, jobs_per_gpu))
        records.append(read_json(run_directory / "record.json"))
        weights.append((run_directory / "checkpoints/in_domain/model.safetensors").read_bytes())
        run_directory.resolve().rename(project / f"attempt-{jobs_per_gpu}")
    assert len(failed_objects) == 2
    assert [record["resumed_at"] for record in records] == [[7], []]
    assert records[0]["execution"]["jobs_per_gpu"] == 1
    assert weights[0] == weights[1]
