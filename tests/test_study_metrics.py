"""Built-in metrics and named scores in a study, its report and its bundle."""

import re
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

from cnli_study import StudyError, load
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.config.load import load_study
from cnli_study.domain.tasks import NLI
from cnli_study.stats import counts
from cnli_study.stats.metrics import METRICS, Metric, MetricInput
from tiny import (
    REPORT_TARGETS,
    RUN_TARGETS,
    TEST,
    build_plan,
    load_table,
    read_record,
    run_cli,
    run_study,
    write_project,
)

pytestmark = pytest.mark.xdist_group("study_metrics")
# The arm with more training rows has more skill, and a lower `wer` and `nll_loss`.
SCRIPT = """
import json, random, sys
job = json.load(open(sys.argv[-1]))
train = open(job["train"]).read()
random.seed(train + str(job["seed"]))
skill = 3.0 if len(train.splitlines()) > 60 else 1.0
for name, path in job["suites"].items():
    with open(job["out"] + "/" + name + ".jsonl", "w") as out:
        for row in map(json.loads, open(path)):
            labels = "entailment", "neutral", "contradiction"
            logits = {label: random.gauss(skill * (label == row["label"]), 1) for label in labels}
            line = {"logit_" + label: value for label, value in logits.items() if name == "test"}
            scores = {"wer": random.gauss(9 - skill, 1), "nll_loss": random.random() / skill}
            prediction = max(labels, key=logits.get)
            print(json.dumps({"id": row["id"], "prediction": prediction, "scores": scores, **line}), file=out)
"""
SUITE = TEST | {
    "slices": ["label", "category"],
    "positive": "Contradiction",
    "metrics": [
        *("auroc", "log_loss", "recall", "false_positive_rate", "worst_slice_accuracy", "nll_loss"),
        {"name": "wer", "lower_is_better": True, "margin": 5},
    ],
}
OTHER_SUITE = {"name": "other", "data": "other.tsv"}
SETTINGS = {
    "models": [{"command": [sys.executable, "-S", "fit.py"]}],
    "model": None,
    "arms": [
        {"name": "aug", "train": "augmented.tsv"},
        {"name": "plain", "pool": "pool.tsv", "size": 45},
    ],
    "suites": [SUITE, OTHER_SUITE],
    "trials": 4,
    "selection": ["in_domain"],
    "estimator": "mean",
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory, tiny_model):
    with chdir(write_project(tmp_path_factory.mktemp("metrics") / "project", tiny_model)):
        Path("fit.py").write_text(SCRIPT)
        plan = run_study(REPORT_TARGETS, **SETTINGS)
        run_cli("export", "study.yaml", "-o", "runs.zip")
        yield plan


def test_each_metric_has_its_direction_and_margin(plan):
    rows = filter_rows(load_table(plan, "contrasts"), suite="test", slice="all").set_index("metric")
    assert (rows["difference"] < 0).tolist() == [False, True, False, True, False, True, True]
    verdicts = rows["verdict"][["auroc", "log_loss", "nll_loss", "wer"]]
    assert verdicts.tolist() == ["better", "better", "better", "equivalent"]
    methods = (plan.output_directory / "paper/methods.md").read_text()
    assert "the positive label is contradiction" in methods
    assert "\u00b15 for wer" in methods


def test_undefined_slices_are_omitted(plan):
    scores = load_table(plan, "scores")
    assert {*filter_rows(scores, slice="neutral")["metric"]} == {
        "log_loss",
        "false_positive_rate",
        "nll_loss",
        "wer",
    }


def test_scores_match_scikit_learn_on_returned_logits(plan):
    results = load("runs.zip")
    run_name = results.runs["run"][0]
    rows = filter_rows(results.predictions("test"), arm="aug", run=run_name)
    probabilities = softmax(rows[NLI.logit_columns].to_numpy(), axis=1)
    gold = rows["label"].map(NLI.labels.index)
    scores = filter_rows(results.scores, arm="aug", run=run_name, suite="test", slice="all")
    assert scores.set_index("metric")["value"][
        ["auroc", "log_loss", "wer"]
    ].tolist() == pytest.approx(
        [
            roc_auc_score(gold == 2, probabilities[:, 2]),
            log_loss(gold, probabilities),
            rows["score_wer"].mean(),
        ]
    )


def test_bundle_gives_same_tables(plan):
    for name in ("scores", "contrasts", "checks"):
        pd.testing.assert_frame_equal(load("runs.zip").table(name), load_table(plan, name))


def test_resolved_settings_keep_metric_entries(plan):
    resolved = load_study([plan.output_directory / "config.resolved.yaml"])
    assert resolved.suites[0].metric_entries == plan.study.suites[0].metric_entries


def test_other_positive_label_is_exploratory(plan):
    run_study(**SETTINGS | {"suites": [SUITE | {"positive": "neutral"}, OTHER_SUITE]})
    assert "exploratory" in load_table(plan, "contrasts")["qualifiers"][0]


def test_new_metric_is_one_entry(plan, monkeypatch):
    def sum_confidence(examples, log_probabilities):
        return counts.sum_by_group(examples, np.exp(log_probabilities).max(axis=1))

    metric = Metric("confidence", MetricInput.LOG_PROBABILITIES, sum_confidence)
    monkeypatch.setitem(METRICS, "confidence", metric)
    run_study(**SETTINGS | {"suites": [SUITE | {"metrics": ["confidence"]}, OTHER_SUITE]})
    rows = load("runs.zip").predictions("test")
    rows["value"] = softmax(rows[NLI.logit_columns].to_numpy(), axis=1).max(axis=1)
    expected = rows.groupby("arm")["value"].mean()
    (row,) = filter_rows(
        load_table(plan, "contrasts"), metric="confidence", slice="all"
    ).itertuples()
    assert row.difference == pytest.approx(expected["aug"] - expected["plain"])


@pytest.mark.parametrize(
    ("metric", "message"), [("auroc", "needs logits"), ("bleu", "a score named `bleu`")]
)
def test_missing_output_is_named(plan, metric, message):
    with pytest.raises(StudyError, match=message):
        run_study(**SETTINGS | {"suites": [SUITE, OTHER_SUITE | {"metrics": [metric]}]})


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ({"metrics": ["recall"]}, "requires `positive`"),
        ({"positive": "hate"}, "`positive` must be a label"),
        ({"metrics": ["worst_slice_accuracy"], "slices": []}, "requires `slices`"),
        ({"metrics": ["acuracy"]}, "Choose from accuracy"),
        ({"metrics": [{"name": "auroc", "lower_is_better": True}]}, "contradicts `auroc`"),
        ({"metrics": ["auroc", {"name": "auroc", "margin": 0.1}]}, "lists a metric twice"),
    ],
)
def test_invalid_metric_is_rejected(project, suite, message):
    with pytest.raises(StudyError, match=message):
        build_plan(suites=[TEST | suite])


def test_plan_counts_only_scored_rows(project):
    Path("fit.py").write_text(SCRIPT)
    suite = {"name": "other", "data": "other.tsv", "positive": "neutral", "metrics": ["recall"]}
    build_plan(**SETTINGS | {"suites": [suite]})
    positive_count = (pd.read_csv("other.tsv", sep="\t")["label"] == "neutral").sum()
    output = " ".join(run_cli("plan", "study.yaml").split())
    unit_count = re.search(r"(\d+) independent examples, although a verdict needs 20", output)[1]
    assert 0 < int(unit_count) <= positive_count


def test_lowest_log_loss_is_selected(project):
    plan = run_study(
        RUN_TARGETS, selection_metric="log_loss", selection=["in_domain"], learning_rates=[0.03]
    )
    for run in plan.runs:
        history = pd.read_csv(run.spec.link / "history.tsv", sep="\t").set_index("step")
        assert history["in_domain"].between(0.3, 5).all()
        assert read_record(run)["checkpoints"]["in_domain"]["step"] == history["in_domain"].idxmin()
