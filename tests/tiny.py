"""A tiny random model, a tiny study, and helpers that run it in process or through Snakemake."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_tsv
from cnli_study.bundles import analyse
from cnli_study.cli import app
from cnli_study.config.corpus import SyntheticSpec
from cnli_study.config.load import load_study
from cnli_study.data.synthetic import generate_synthetic_table
from cnli_study.migration.directories import open_study
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan
from cnli_study.plan.reuse import RunReusePlan
from dag import run_dag

DATA = {
    "augmented.tsv": SyntheticSpec(kind="augmented", rows=100, seed=0),
    "pool.tsv": SyntheticSpec(kind="plain", rows=400, seed=1),
    "test.tsv": SyntheticSpec(kind="stress", rows=120, seed=2, shortcut=0.33),
    "other.tsv": SyntheticSpec(kind="plain", rows=30, seed=3),
}
AUGMENTED = {"name": "aug", "train": "augmented.tsv"}
CONTROL = {"name": "plain", "pool": "pool.tsv", "size": "aug", "draws": 1}
TEST = {"name": "test", "data": "test.tsv", "slices": ["category"]}
OTHER = {"name": "other", "data": "other.tsv"}
STUDY = {
    "study": "tiny",
    "model": "./model",
    "arms": [AUGMENTED, CONTROL],
    "suites": [TEST],
    "trials": 1,
    "epochs": 2,
    "learning_rates": [3e-3],
    "batch_sizes": [10],
    "validate_every": 5,
    "selection": ["in_domain", "last"],
    "estimator": "median",
    "resamples": 200,
    "offline": True,
    # So that the tests see the same numbers on any processor.
    "precision": "fp32",
}
# Snakemake arguments that stop after the runs, after the tables, or after the report.
RUN_TARGETS = ("--omit-from", "aggregate", "ngrams")
ANALYSIS_TARGETS = ("explain",)
REPORT_TARGETS = ("all",)


def write_model(directory, kind="bert", head=None, **changes):
    """Save a two-layer model of type `kind`, with a classification head for the labels in `head`."""
    import torch
    import transformers

    text = " ".join(generate_synthetic_table(corpus).to_csv() for corpus in DATA.values()).lower()
    vocabulary = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", ",", "."]
    vocabulary += sorted(set(re.findall("[a-z]+", text)))
    tokenizer = transformers.BertTokenizer(
        vocab={word: index for index, word in enumerate(vocabulary)}
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 24}
    if kind != "bert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    if head:
        changes["id2label"] = dict(enumerate(head))
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(vocabulary), pad_token_id=1, initializer_range=0.2, **sizes, **changes
    )
    torch.manual_seed(0)
    model_class = (
        transformers.AutoModelForSequenceClassification if head else transformers.AutoModel
    )
    model = model_class.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)  # Zeros would hide a mishandled bias.
        elif name.endswith("embeddings.LayerNorm.weight"):
            parameter.data = torch.linspace(
                0.8, 1.2, len(parameter)
            )  # Ones would hide a mishandled gain.
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def write_study(directory=Path(), **changes):
    """Write study.yaml as `STUDY` with `changes`. `model=None` omits that key."""
    path, settings = directory / "study.yaml", STUDY | changes
    if settings.get("model") is None:
        settings.pop("model", None)
    path.write_text(yaml.safe_dump(settings))
    return path


def write_project(directory, model):
    """Write the model, the corpora of `DATA` and study.yaml to `directory`."""
    shutil.copytree(model, directory / "model")
    for name, settings in DATA.items():
        generate_synthetic_table(settings).to_csv(directory / name, sep="\t", index=False)
    write_study(directory)
    return directory


def build_plan(**changes):
    """Write study.yaml with `changes`, and return its plan and job specifications."""
    study = load_study([write_study(**changes)])
    plan = Plan(study)
    return plan, JobSpecs(plan, study)


def run_workflow(*targets):
    """Run the workflow on the existing study.yaml in process, and return its output."""
    return run_dag(*targets, "--configfile", "study.yaml")


def run_study(targets=ANALYSIS_TARGETS, **changes):
    """Write study.yaml with `changes`, run it up to `targets`, and return its plan."""
    plan, _ = build_plan(**changes)
    run_workflow(*targets)
    return plan


def prepare_study(**changes):
    """Run every job before training, and return the plan and job specifications."""
    plan, job_specs = build_plan(**changes)
    run_workflow("fetch")
    return plan, job_specs


def load_reuse_plan(file="study.yaml"):
    study = load_study([Path(file)])
    return RunReusePlan(open_study(study), study)


def load_table(plan, name):
    return read_tsv(plan.output_directory / f"tables/{name}.tsv").drop(
        columns="partial", errors="ignore"
    )


def read_record(run):
    return read_json(run.spec.link / "record.json")


def skip_figures_in_analyse(monkeypatch):
    """Make `analyse` skip the figures and the report, which take most of its time."""
    monkeypatch.setattr(analyse, "ANALYSIS_STEPS", analyse.ANALYSIS_STEPS[:2])


def interrupt_first_run(monkeypatch, **changes):
    """Start the study, and stop its first run at step 5."""
    from cnli_study.model.step import TrainStep

    with monkeypatch.context() as patched:
        original_step = TrainStep.run
        patched.setattr(
            TrainStep,
            "run",
            lambda self, index: (
                index == 4 and signal.raise_signal(signal.SIGTERM),
                original_step(self, index),
            ),
        )
        with pytest.raises(StudyError, match="saved its state at step 5"):
            run_study(**changes)


def run_cli(*arguments, stdin=None):
    """Run a `cnli-study` command that must succeed, and return its standard output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_file_contents(directory="results"):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def build_snakemake_command(*arguments, root=ROOT):
    return [sys.executable, "-m", "snakemake", *arguments, "--snakefile", str(root / "Snakefile")]


def run_snakemake(*arguments, cwd=None, root=ROOT, env=None, succeeds=True):
    """Run Snakemake in a subprocess, check its exit status, and return its output."""
    command = build_snakemake_command(*arguments, root=root)
    process = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, check=False)
    output = process.stdout + process.stderr
    assert (process.returncode == 0) == succeeds, output[-5000:]
    return output


def count_pending_jobs(*arguments, **options):
    """Return the number of jobs that a dry run lists for each rule."""
    output = run_snakemake("-n", *arguments, **options) if options else run_dag("-n", *arguments)
    counts = re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE)
    return {rule: int(count) for rule, count in counts if rule != "total"}
