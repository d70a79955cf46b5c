"""Non-finite outputs, and predictions that an earlier release computed incorrectly."""

import json
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from cnli_study.analysis.predictions import compute_prior_matched_predictions
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.table_files import read_table_metadata, read_tsv, write_parquet
from cnli_study.config.load import load_study
from cnli_study.domain.outputs import ExampleOutputs
from cnli_study.domain.record import RunRecord
from cnli_study.domain.scoring_faults import find_scoring_fault, has_batch_dependent_logits
from cnli_study.domain.tasks import NLI
from cnli_study.learners.external.files import read_command_outputs
from cnli_study.report import warnings
from tiny import (
    AUGMENTED,
    CONTROL,
    DATA,
    REPORT_TARGETS,
    RUN_TARGETS,
    generate_synthetic_table,
    load_table,
    run_cli,
    run_study,
    skip_figures_in_analyse,
)

DIVERGING_COMMAND = """
import json, math, random, sys
job = json.load(open(sys.argv[-1]))
is_augmented = open(job["train"]).read().count("\\n") > 60
is_diverged = is_augmented and job["seed"] in (1927191690, 1081761162)
random.seed(job["seed"] + is_augmented)
for name, path in job["suites"].items():
    with open(f"{job['out']}/{name}.jsonl", "w") as file:
        for row in map(json.loads, open(path)):
            output = {"id": row["id"], "score": random.random()}
            output["prediction"] = "neutral" if is_diverged else row["label"]
            for label in ("entailment", "neutral", "contradiction"):
                output[f"logit_{label}"] = math.nan if is_diverged else float(label == row["label"])
            print(json.dumps(output | ({"score": math.nan} if is_diverged else {})), file=file)
"""


@pytest.mark.parametrize(
    "output",
    [
        {"prediction": math.nan},
        {"score": math.inf},
        {"score": None},
        {"score": 10**400},
        {"prediction": None, "logit_neutral": math.nan},
    ],
)
def test_non_finite_output_is_read_as_diverged(tmp_path, output):
    (path := tmp_path / "s.jsonl").write_text(json.dumps({"id": 1, **output}))
    suite = pd.DataFrame({"id": ["1"], "label": "neutral"})
    assert not read_command_outputs(path, suite, NLI).is_finite


def test_diverged_command_runs_give_no_verdict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(DIVERGING_COMMAND)
    for name, settings in DATA.items():
        generate_synthetic_table(settings).to_csv(name, sep="\t", index=False)
    plan = run_study(
        REPORT_TARGETS,
        model=None,
        models=[{"name": "m", "command": [sys.executable, "train.py"]}],
        arms=[AUGMENTED, CONTROL | {"size": 50}],
        suites=[
            {"name": "scored", "data": "test.tsv", "metrics": ["score"]},
            {"name": "other", "data": "other.tsv"},
        ],
        selection=["in_domain"],
        trials=5,
        margin=0.2,
        allow_leakage=True,
    )
    runs, contrasts = load_table(plan, "runs"), load_table(plan, "contrasts")
    assert runs["arm"][runs["status"] == "diverged"].tolist() == ["aug", "aug"]
    assert set(contrasts["verdict"]) == {"inconclusive"}
    scored = filter_rows(contrasts, suite="scored").iloc[0]
    assert "aug is not finite, because 2 of its 5 runs failed" in scored["reason"]
    assert math.isnan(scored["difference"])
    medians = filter_rows(load_table(plan, "medians"), suite="scored")
    assert medians["median"].isna().tolist() == [True, False]
    assert "2 failed." in (plan.output_directory / "report.html").read_text()

    skip_figures_in_analyse(monkeypatch)
    run_cli("export", "study.yaml", "--output", "runs.zip")
    run_cli("analyse", "runs.zip", "--out", "out")
    assert read_tsv(Path("out/tables/runs.tsv"))["status"].equals(runs["status"])
    assert read_tsv(Path("out/tables/contrasts.tsv"))["reason"].equals(contrasts["reason"])


def build_record(lora=0, forward="stock", **source):
    return SimpleNamespace(
        recipe=SimpleNamespace(lora=lora), forward=forward, model={"pad_id": 0, **source}
    )


@pytest.mark.parametrize(
    ("record", "metadata", "is_faulty"),
    [
        (build_record(lora=8), {"precision": "bf16"}, True),
        (build_record(lora=8), {"precision": "fp32"}, False),
        (build_record(lora=8), {"precision": "bf16", "merged_adapters": False}, False),
        (build_record(pad_left=True), {}, True),
        (build_record(pad_left=True), {"batch_dependent": False}, False),
        (build_record(pad_left=True, forward="padding_free"), {}, False),
        (build_record(pad_left=False), {}, False),
        (build_record(pad_left=False, model="google/t5gemma-s-s-ul2"), {}, True),
        (build_record(model="google/t5gemma-s-s-ul2"), {}, False),
    ],
)
def test_scoring_fault_is_recognised(record, metadata, is_faulty):
    assert bool(find_scoring_fault(record, metadata)) == is_faulty


@pytest.mark.parametrize(
    ("pad_left", "config", "expected"),
    [
        (True, {"architectures": ["Qwen3ForCausalLM"], "rope_theta": 1e6}, False),
        (False, {"text_config": {"pad_token_id": 5}}, True),
        (False, {"text_config": {"pad_token_id": 0}}, False),
    ],
)
def test_batch_dependence_follows_model_config(pad_left, config, expected):
    assert has_batch_dependent_logits(build_record(pad_left=pad_left), config) == expected


def test_nan_logits_with_varied_predictions_skip_prior_matching(tmp_path):
    pd.DataFrame({"id": [0]}).to_parquet(path := tmp_path / "predictions.parquet")
    gold = np.arange(30) % 3
    logits = np.eye(3)[gold]
    actual = compute_prior_matched_predictions(ExampleOutputs(gold, logits), path, gold, NLI)
    assert actual.tolist() == gold.tolist()
    logits[:, 0] = math.nan
    assert compute_prior_matched_predictions(ExampleOutputs(gold, logits), path, gold, NLI) is None


def test_difference_without_failed_runs_stays_paired(monkeypatch):
    arms, statuses = ["a"] * 3 + ["b"] * 3, ["ok"] * 5 + ["diverged"]
    runs = pd.DataFrame({"arm": arms, "train_set": arms, "run": [*"xyzxyz"], "status": statuses})
    scores = runs.drop(columns="status").assign(
        metric="accuracy", value=[0.7, 0.8, 0.9, 0.6, 0.7, 0.1]
    )
    monkeypatch.setattr(warnings, "load_table", lambda _, name: runs if name == "runs" else scores)
    monkeypatch.setattr(warnings, "get_primary_endpoint_key", lambda *_: {"metric": "accuracy"})
    study = load_study(overrides={"estimator": "mean"})
    study.primary = SimpleNamespace(arm="a", baseline="b")
    (warning,) = warnings._describe_difference_without_failures(SimpleNamespace(study=study))
    assert warning.endswith("the primary difference would be +10.0 points.")


def test_merged_lora_predictions_are_recomputed_from_weights(project, take_step_count):
    settings = {"lora": 2, "precision": "bf16", "epochs": 1, "selection": ["in_domain"]}
    plan = run_study(RUN_TARGETS, **settings)
    take_step_count()
    paths = [(run.spec.link / "predictions/in_domain/test.parquet").resolve() for run in plan.runs]
    expected_tables = list(map(pd.read_parquet, paths))
    for path, table in zip(paths, expected_tables, strict=True):
        metadata = read_table_metadata(path)
        del metadata["merged_adapters"]
        write_parquet(path, table.assign(logit_neutral=99.0), metadata)
    shutil.rmtree(plan.runs[1].spec.link / "checkpoints")
    run_study(RUN_TARGETS, **settings)
    assert take_step_count() == 0
    pd.testing.assert_frame_equal(pd.read_parquet(paths[0]), expected_tables[0])
    assert set(pd.read_parquet(paths[1])["logit_neutral"]) == {99.0}
    faults = [
        find_scoring_fault(RunRecord.read(run.spec.link), read_table_metadata(path))
        for run, path in zip(plan.runs, paths, strict=True)
    ]
    assert faults == [None, "LoRA adapters merged in bf16"]
