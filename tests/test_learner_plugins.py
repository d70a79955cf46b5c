"""A kind of learner that another package provides runs a study like a built-in one."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cnli_study
from cnli_study.analysis.predictions import load_outcomes
from cnli_study.base.errors import StudyError
from cnli_study.domain.outputs import ExampleOutputs, write_outputs
from cnli_study.jobs.results import build_study_results
from tiny import build_plan, load_reuse_plan, load_table, prepare_study, run_cli, run_snakemake

ENTRY = {"kind": "word_count", "options": {"smoothing": 1}}


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """Install word_count_learner.py with an entry point, for this process and its jobs."""
    (metadata_directory := tmp_path / "site/word_count-1.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: word-count\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[cnli_study.learners]\nword_count = word_count_learner:WordCountKind\n"
    )
    shutil.copy(Path(__file__).with_name("word_count_learner.py"), tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_plugin_runs_study_with_complete_outputs(project, installed_plugin):
    plan, _ = build_plan(model=None, models=[ENTRY], trials=3)
    run_snakemake("--cores", "2", "--configfile", "study.yaml")
    methods = (plan.output_directory / "paper/methods.md").read_text()
    assert "We trained models with the classifier word\\_count" in methods

    stored_runs = {run.name: stored for run, stored in load_reuse_plan().stored_runs.items()}
    (results,) = build_study_results(plan, stored_runs).per_model_results
    outcomes = load_outcomes(results, plan.study.suites[0], "in_domain")
    assert len(outcomes.output_loaders) == 6
    gold, accuracies = pd.read_csv("test.tsv", sep="\t")["label"].str.upper(), []
    for load_outputs, predicted in zip(outcomes.output_loaders, outcomes.predicted, strict=True):
        outputs = load_outputs()
        assert outputs.logits.argmax(axis=1).tolist() == predicted.tolist()
        assert outputs.scores["confidence"].tolist() == outputs.logits.max(axis=1).tolist()
        accuracies.append((gold == outputs.generated_texts).mean())
    scores = load_table(plan, "scores").query("slice == 'all'")["value"]
    assert scores.tolist() == pytest.approx(accuracies)

    run_cli("export", "study.yaml", "-o", "runs.zip")
    bundle_scores = cnli_study.load("runs.zip").scores.query("slice == 'all'")["value"]
    assert bundle_scores.tolist() == scores.tolist()
    build_plan(model=None, models=[ENTRY | {"options": {"smoothing": 2}}], trials=3)
    assert len(load_reuse_plan().runs_to_train) == 6


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"kind": "forest"}, "`kind` must be one of command, finetune, word_count; got 'forest'"),
        (ENTRY | {"options": {"smoothing": "much"}}, "`options.smoothing`.*valid number.*'much'"),
        (ENTRY | {"lora": 4}, "`lora` has no effect with `kind: word_count`"),
        ({"model": "./model", "options": {"a": 1}}, "`options` has no effect with `kind: finetune`"),
    ],
)  # fmt: skip
def test_invalid_entry_is_rejected(project, installed_plugin, entry, message):
    with pytest.raises(StudyError, match=message):
        build_plan(model=None, models=[entry])


def test_outputs_of_wrong_length_are_rejected(project, installed_plugin):
    plan, _ = prepare_study(model=None, models=[ENTRY])
    suite_path, outputs = Path(plan.runs[0].spec.suites["test"]), ExampleOutputs(np.zeros(3, int))
    with pytest.raises(StudyError, match="3 values of `prediction`; expected 120"):
        write_outputs(Path("outputs.parquet"), outputs, suite_path, plan.study.task, {})
