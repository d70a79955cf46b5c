"""Tasks other than NLI, from the study file to the report."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, matthews_corrcoef

from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_tsv
from cnli_study.config.load import load_study
from cnli_study.domain.selections import SELECTIONS, Selection
from cnli_study.plan.preparation import materialize_tables
from cnli_study.stats.metric_counts import MetricCounts
from cnli_study.stats.metrics import METRICS
from tiny import (
    AUGMENTED,
    REPORT_TARGETS,
    build_plan,
    load_table,
    run_cli,
    run_study,
    write_study,
)

TOPIC_WORDS = ["park", "kitchen", "library", "garden"]
FILLER = "man woman boy girl baker nurse farmer pilot teacher singer doctor painter sits".split()
CONVERGING_SETTINGS = {"epochs": 10, "learning_rates": [1e-2], "validate_every": 40}
CUSTOM_STUDY = {
    "arms": [
        {"name": "custom", "train": "custom.csv"},
        {"name": "plain", "pool": "pool.csv", "size": "custom", "draws": 1},
    ],
    "suites": [{"name": "test", "data": "test.csv", "metrics": ["macro_f1", "accuracy"]}],
}


def write_corpora(build_row):
    """Write the training, pool and test files, with rows from `build_row(topic_index, filler)`."""
    rng = random.Random(0)
    for name, row_count in (("custom", 200), ("pool", 400), ("test", 80)):
        rows = [
            build_row(rng.randrange(4), " ".join(rng.sample(FILLER, 6))) for _ in range(row_count)
        ]
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)


def run_audit(*arguments):
    return json.loads(run_cli("audit", *arguments, "--json"))


def compute_macro_f1(gold, predicted):
    return f1_score(gold, predicted, labels=np.unique(gold), average="macro")


@pytest.mark.parametrize("label_count", [2, 4, 300])
def test_macro_f1_and_r3_match_scikit_learn(label_count):
    rng = np.random.default_rng(label_count)
    gold, random_predictions = (
        rng.integers(label_count, size=400),
        rng.integers(label_count + 1, size=(3, 400)),
    )
    predicted, group = (
        np.where(rng.random((3, 400)) < 0.6, gold, random_predictions),
        np.arange(400) // 2,
    )
    resampled_groups = np.random.default_rng(1).integers(200, size=200)
    rows = np.concatenate([2 * resampled_groups, 2 * resampled_groups + 1])
    for metric, oracle in {"macro_f1": compute_macro_f1, "r3": matthews_corrcoef}.items():
        metric_counts = MetricCounts(METRICS[metric], gold, predicted, group)
        assert metric_counts.compute_scores() == pytest.approx(
            [oracle(gold, run) for run in predicted]
        )
        (resampled,) = metric_counts.compute_resampled_scores(1, np.random.default_rng(1))
        assert resampled == pytest.approx([oracle(gold[rows], run[rows]) for run in predicted])


@pytest.mark.slow
def test_topic_task_runs_end_to_end(project, take_step_count):
    labels = ["Sci/Tech", "model", "-1", "=world news"]
    write_corpora(
        lambda index, filler: {
            "Text": f"{TOPIC_WORDS[index]} {filler}",
            "label": labels[index].upper(),
        }
    )
    settings = {**CUSTOM_STUDY, **CONVERGING_SETTINGS, "task": {"inputs": "text", "labels": labels}}
    plan = run_study(REPORT_TARGETS, **settings, selection_metric="macro_f1")
    run = plan.runs[0]
    stored = pd.read_parquet(run.spec.link / "predictions/in_domain/test.parquet")
    assert list(stored)[3:] == [f"logit_{label}" for label in labels]
    scores = filter_rows(
        load_table(plan, "scores"), arm="custom", selection="in_domain", metric="macro_f1"
    )
    assert scores["value"].item() == pytest.approx(
        f1_score(stored["label"], stored["prediction"], average="macro")
    )
    assert scores["value"].item() > 0.9
    assert {"label_model", "=world news"} <= set(load_table(plan, "label_shares"))
    page = (plan.study_directory / "report.html").read_text()
    assert not re.search("premise|hypothes|entailment|NLI", re.sub('"data:[^"]*"', "", page))
    run_cli("export", "study.yaml", "-o", "runs.zip")
    run_cli("analyse", "runs.zip", "--out", "out")
    assert read_tsv(Path("out/tables/scores.tsv")).equals(load_table(plan, "scores"))

    assert take_step_count()
    for name in ("custom", "pool", "test"):
        Path(f"{name}.csv").write_text(Path(f"{name}.csv").read_text().replace("Text", "body"))
    run_study(
        **{**settings, "task": {"inputs": "body", "labels": labels}}, selection_metric="macro_f1"
    )
    assert take_step_count() == 0
    run_study(
        **{**settings, "task": {"inputs": "body", "labels": labels[::-1]}},
        selection_metric="macro_f1",
    )
    assert take_step_count() > 0


def test_selection_supports_macro_f1_and_custom_rules(project, monkeypatch):
    write_corpora(
        lambda index, filler: {"text": f"{TOPIC_WORDS[index]} {filler}", "label": int(index == 0)}
    )
    worst = Selection(
        "with the lowest accuracy", "arm", lambda logits, gold: -(logits.argmax(1) == gold).mean()
    )
    monkeypatch.setitem(SELECTIONS, "worst", worst)
    plan = run_study(
        task={"inputs": ["text"], "labels": [0, 1]},
        arms=[{"name": "custom", "train": "custom.csv", "validation": "test.csv"}],
        suites=CUSTOM_STUDY["suites"],
        selection=["worst", "in_domain"],
        allow_leakage=True,
        selection_metric="macro_f1",
    )
    history, scores = read_tsv(plan.runs[0].spec.link / "history.tsv"), load_table(plan, "scores")
    assert filter_rows(scores, selection="in_domain", metric="macro_f1")[
        "value"
    ].item() == pytest.approx(history["in_domain"].max())
    assert filter_rows(scores, selection="worst", metric="accuracy")[
        "value"
    ].item() == pytest.approx(-history["worst"].max())


def test_boolean_labels_load_from_yaml_and_json(project):
    write_corpora(
        lambda index, filler: {
            "question": filler,
            "passage": TOPIC_WORDS[index],
            "label": index < 2,
        }
    )
    pd.read_csv("test.csv").to_json("test.jsonl", orient="records", lines=True)
    write_study(
        **{
            **CUSTOM_STUDY,
            **CONVERGING_SETTINGS,
            "suites": [{"name": "test", "data": "test.jsonl"}],
        }
    )
    with Path("study.yaml").open("a") as file:
        file.write("task: {inputs: [question, passage], labels: [no, yes]}\n")
    task = load_study([Path("study.yaml")]).task.to_json()
    assert task["labels"] == ["no", "yes"]
    assert set(run_audit("test.jsonl", "--task", "study.yaml")["labels"]) == {"no", "yes"}
    assert run_audit("test.csv", "--task", json.dumps(task)) == run_audit(
        "test.jsonl", "--task", "study.yaml"
    )
    question_only_arm = {"name": "blind", "train": "custom.csv", "input": "question"}
    plan = run_study(
        REPORT_TARGETS,
        **{
            **CUSTOM_STUDY,
            **CONVERGING_SETTINGS,
            "arms": [CUSTOM_STUDY["arms"][0], question_only_arm],
        },
        task=task,
    )
    scores = filter_rows(load_table(plan, "scores"), selection="last", metric="accuracy")["value"]
    assert (scores.iloc[0] > 0.9, scores.iloc[1] < 0.7) == (True, True)


def test_two_way_nli_trains_on_three_way_files(project):
    plan = run_study(task="nli_two_way", arms=[AUGMENTED])
    stored = pd.read_parquet(plan.runs[0].spec.link / "predictions/last/test.parquet")
    assert list(stored)[3:] == ["logit_entailment", "logit_non_entailment"]
    gold = pd.read_csv("test.tsv", sep="\t")["label"]
    assert (stored["label"] == "entailment").tolist() == (gold == "entailment").tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task": "topic"}, "invalid task 'topic'; expected nli, nli_two_way, sentiment"),
        ({"task": {"inputs": ["a", "b", "c"], "labels": ["x", "y"]}}, "1 to 2 names; got 3"),
        ({"task": {"inputs": ["a"], "labels": list(range(1001))}}, "2 to 1,000 names; got 1,001"),
        ({"task": {"inputs": ["a"], "labels": ["Yes", "yes"]}}, "listed twice"),
        ({"task": {"inputs": ["label"], "labels": ["x", "y"]}}, "reserved"),
        ({"task": "sentiment"}, "is a corpus for the task nli"),
        ({"suites": ["yelp"]}, "Set `task: sentiment`"),
        ({"arms": [{"like": "cnli", "subset": "text_edits"}]}, "no subset `text_edits`"),
    ],
)
def test_invalid_task_is_rejected(overrides, message):
    with pytest.raises(StudyError, match=message):
        load_study(overrides=overrides)


def generate_reviews(pair_count=120):
    """Return alternating original and edited reviews. Each edit has an edit distance of 2."""
    rng = random.Random(0)
    originals = [[f"w{rng.randrange(300)}" for _ in range(25)] for _ in range(pair_count)]
    texts = [(" ".join(words), " ".join([*words[:9], "great", *words[11:]])) for words in originals]
    return pd.DataFrame(
        {"Sentiment": label, "Text": text, "pair": index, "role": role}
        for index, pair in enumerate(texts)
        for text, label, role in zip(pair, ("neg", "Positive"), ("seed", "edit"), strict=True)
    )


@pytest.mark.parametrize(
    "link_method", ["group", "first_in_group", "aligned", "roles", "seeds file"]
)
def test_single_input_edits_link_to_originals(project, link_method):
    table = generate_reviews()
    shuffled, columns = table.sample(frac=1, random_state=0), ["Sentiment", "Text"]
    table[::2][columns].to_csv("seeds.csv", index=False)
    rows, options = {
        "group": (shuffled, {"columns": {"group": "pair"}}),
        "first_in_group": (
            table[[*columns, "pair"]],
            {"columns": {"group": "pair"}, "link": link_method},
        ),
        "aligned": (table[1::2][columns], {"seeds": "seeds.csv", "link": link_method}),
        "roles": (shuffled[[*columns, "role"]], {}),
        "seeds file": (shuffled[columns][20:], {"seeds": "seeds.csv"}),
    }[link_method]
    rows.to_csv("data.csv", index=False)
    suites = [{"name": "linked", "data": {"path": "data.csv", **options}}]
    plan, job_specs = build_plan(
        task="sentiment", arms=[{"name": "a", "train": "seeds.csv"}], suites=suites
    )
    materialize_tables(plan, job_specs, plan.suite_tables.values())
    linked = pd.read_parquet(plan.get_table_path(plan.suite_tables["linked"]))
    linked = linked.merge(table, left_on="text", right_on="Text", suffixes=("", "_true"))
    assert (linked["role"] == linked["role_true"]).all()
    assert (
        linked.groupby("pair")["group"].nunique().max()
        == linked.groupby("group")["pair"].nunique().max()
        == 1
    )
    assert set(linked["edit_size"][linked["role"] == "edit"]) == {2}


def test_audit_counts_label_changes_and_writes_findings(project):
    table = generate_reviews(10)
    table.loc[[1, 3], "Sentiment"] = "negative"
    table.loc[5, "Text"], table.loc[7, "Text"] = table.loc[4, "Text"], "nothing like any seed"
    table.drop(columns="pair").to_csv("data.csv", index=False)
    output = run_audit("data.csv", "--task", "sentiment", "--rows", "rows.tsv")
    assert output["label_change_share"] == pytest.approx(7 / 9)
    assert read_tsv(Path("rows.tsv")).groupby("finding")["id"].agg(list).to_dict() == {
        "conflicting_labels": [4, 5],
        "same_as_seed": [5],
        "same_label_as_seed": [1, 3],
        "unlinked": [7],
    }
    table[::2][1:].drop(columns="role").to_csv("seeds.csv")
    table[1::2].drop(columns="role").to_csv("edits.csv")
    with pytest.raises(StudyError, match="got 10 for 9"):
        run_audit("edits.csv", "--task", "sentiment", "--seeds", "seeds.csv", "--link", "aligned")


def test_compare_accepts_arbitrary_labels(project):
    rng = np.random.default_rng(0)
    arm, run, row = np.indices((2, 3, 60)).reshape(3, -1)
    predictions = np.where(rng.random(360) < 0.8, row % 4, rng.integers(5, size=360))
    names = np.array(["a", "b", "c", "d", "e"])
    table = pd.DataFrame(
        {
            "arm": arm,
            "run": run,
            "id": row,
            "label": names[row % 4],
            "prediction": names[predictions],
        }
    )
    table.to_csv("p.csv")
    command = ("compare", "p.csv", "--arm", 0, "--baseline", 1, "--metric", "macro_f1", "--json")
    output = json.loads(run_cli(*command, "--task", "{inputs: [text], labels: [a, b, c, d, e]}"))
    assert json.loads(run_cli(*command))["median"] == output["median"]
    runs = table[table["arm"] == 0].groupby("run")
    assert output["median"] == pytest.approx(
        np.median(
            [compute_macro_f1(run_rows["label"], run_rows["prediction"]) for _, run_rows in runs]
        )
    )
