"""Metrics of probabilities, error rates and slices, against scikit-learn and through `compare`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as oracle

from benchmarks.metric_coverage import SCENARIOS, measure_coverage
from cnli_study import StudyError, compare
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.domain.tasks import NLI, Task
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.probabilities import (
    Probabilities,
    compute_auroc_pseudovalues,
    compute_log_probabilities,
)
from cnli_study.stats.validation import compute_validation_score

METRIC_NAMES = ["auroc", "log_loss", "recall", "false_positive_rate", "worst_slice_accuracy"]


def compute_expected(name, gold, logits, positive, slice_ids):
    # Sorting each row first makes equal rows of logits give exactly equal sums.
    shifted = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = (shifted / np.sort(shifted).sum(axis=1, keepdims=True)).round(14)
    predicted = logits.argmax(axis=1)
    match name:
        case "auroc":
            labels = np.unique(gold) if positive is None else [positive]
            return np.mean(
                [oracle.roc_auc_score(gold == label, probabilities[:, label]) for label in labels]
            )
        case "log_loss":
            return oracle.log_loss(gold, softmax(logits, axis=1), labels=range(logits.shape[1]))
        case "recall":
            return oracle.recall_score(gold == positive, predicted == positive)
        case "false_positive_rate":
            return 1 - oracle.recall_score(gold != positive, predicted != positive)
        case "macro_f1":
            return oracle.f1_score(gold, predicted, labels=np.unique(gold), average="macro")
    return min(
        oracle.accuracy_score(gold[slice_ids == value], predicted[slice_ids == value])
        for value in set(slice_ids)
    )


@pytest.mark.parametrize("name", [*METRIC_NAMES, "macro_f1"])
@given(st.integers(0, 10_000), st.sampled_from([2, 3, 7, 100]), st.integers(2, 60), st.booleans())
def test_metric_matches_scikit_learn(name, seed, label_count, row_count, has_positive):
    rng = np.random.default_rng(seed)
    gold, group = rng.integers(label_count, size=row_count), rng.integers(9, size=row_count)
    assume(np.ptp(gold))
    # Few distinct logits give many ties.
    logits = rng.integers(-1, 2, (row_count, label_count)).astype(float)
    slice_ids = rng.integers(20, size=row_count)
    positive = int(gold[0]) if has_positive or METRICS[name].scored_class is not None else None
    outcomes = Outcomes(
        [RunId("a", "a", "1")],
        gold,
        logits.argmax(axis=1)[None],
        group,
        {str(value): slice_ids == value for value in set(slice_ids)},
        labels=tuple(map(str, range(label_count))),
        positive=positive,
    )
    log_probabilities = compute_log_probabilities(logits, np.arange(label_count), label_count)
    evaluator = EndpointEvaluator(
        METRICS[name],
        [outcomes],
        probabilities=[Probabilities([log_probabilities], outcomes)]
        if METRICS[name].needs_logits
        else (),
    )
    expected = compute_expected(name, gold, logits, positive, slice_ids)
    assert evaluator.metric_counts.compute_scores() == pytest.approx([expected])


def test_auroc_pseudovalues_have_bootstrap_variance():
    rng = np.random.default_rng(0)
    is_positive = rng.random(500) < 0.2
    values = (rng.normal(is_positive) * 3).round()
    resamples = rng.integers(500, size=(400, 500))
    expected = np.std([oracle.roc_auc_score(is_positive[rows], values[rows]) for rows in resamples])
    actual = stats.sem(compute_auroc_pseudovalues(values, is_positive))
    assert actual == pytest.approx(expected, rel=0.1)


def test_two_way_suite_adds_probabilities():
    logits, gold = np.log([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]]), np.array([0, 3])
    actual = compute_validation_score(METRICS["log_loss"], logits, gold, NLI, None)
    assert actual == pytest.approx(-np.log([0.5, 0.9]).mean())


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_validation_score_matches_scikit_learn(name):
    rng, task = np.random.default_rng(0), Task(("text",), ("a", "b", "c"))
    gold, logits = rng.integers(3, size=90), rng.normal(size=(90, 3))
    score = compute_validation_score(METRICS[name], logits, gold, task, 1)
    assert score == pytest.approx(compute_expected(name, gold, logits, 1, gold))
    diverged_score = compute_validation_score(METRICS[name], logits * np.nan, gold, task, 1)
    assert (diverged_score < score) == METRICS[name].higher_is_better


def test_tied_slices_keep_coverage():
    coverage = measure_coverage(SCENARIOS["6 slices tie in one arm"], 5, study_count=100)
    assert coverage["worst_slice_accuracy"] >= 0.9


def build_table(arm_skill=1.0, arm_bias=0.0, shared_bias=0.0):
    """Return predictions with logits. The slice `benign` has only the label `safe`."""
    rng, is_hate = np.random.default_rng(0), np.arange(600) % 3 == 0
    slices = np.where(
        ~is_hate & (np.arange(600) < 150), "benign", np.where(np.arange(600) % 2, "odd", "even")
    )
    tables = []
    for arm, skill, bias in (("a", arm_skill, arm_bias), ("b", 1.0, 0.0)):
        for run in range(5):
            logits = np.where(is_hate, skill, -skill) + bias + shared_bias + rng.normal(size=600)
            columns = {"arm": arm, "run": run, "id": range(600), "slice": slices}
            columns |= {"label": np.where(is_hate, "hate", "safe"), "logit_safe": 0.0}
            columns |= {"prediction": np.where(logits > 0, "hate", "safe"), "logit_hate": logits}
            tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


@pytest.mark.parametrize(
    ("name", "slices"),
    [
        ("auroc", "all even odd"),
        ("macro_f1", "all even odd"),
        ("recall", "all even odd"),
        ("log_loss", "all benign even odd"),
        ("false_positive_rate", "all benign even odd"),
        ("worst_slice_accuracy", "all"),
    ],
)
def test_compare_scores_metric_on_defined_slices(name, slices):
    table = build_table(arm_skill=1.5)
    positive = "hate" if METRICS[name].uses_positive else None
    result = compare(table, "a", "b", metric=name, positive=positive)
    assert " ".join(row["slice"] for row in result["contrasts"]) == slices
    run_scores = [
        compute_expected(
            name,
            (rows["label"] == "hate").to_numpy(int),
            rows[["logit_safe", "logit_hate"]].to_numpy(),
            1,
            rows["slice"].to_numpy(),
        )
        for _, rows in table[table["arm"] == "a"].groupby("run")
    ]
    assert (result["mean"], result["verdict"]) == (pytest.approx(np.mean(run_scores)), "better")


def test_error_rates_are_never_prior_matched():
    table = build_table(arm_bias=0.5)
    recall, false_positives = (
        compare(table, "a", "b", metric=name, positive="hate")
        for name in ("recall", "false_positive_rate")
    )
    assert (false_positives["verdict"], false_positives["levelled_difference"]) == ("worse", None)
    assert recall["verdict"] == "better"
    assert recall["qualifiers"].startswith("while predicting `hate`")


def test_refusals_are_false_positives():
    table = build_table()
    expected = compare(table, "a", "b", metric="false_positive_rate", positive="hate")["mean"]
    table.loc[(table["prediction"] == "hate") & (table["label"] == "safe"), "prediction"] = "No."
    assert (
        compare(table, "a", "b", metric="false_positive_rate", positive="hate")["mean"] == expected
    )


@pytest.mark.parametrize(("arm_bias", "expected"), [(0.7, "worse"), (-0.7, "inconclusive")])
def test_suite_without_positives_gives_no_gain(arm_bias, expected):
    table = build_table(arm_bias=arm_bias).query("label == 'safe'")
    result = compare(table, "a", "b", metric="false_positive_rate", positive="hate")
    assert result["verdict"] == expected


def test_auroc_does_not_saturate():
    table = build_table(arm_skill=1.5)
    expected = compare(table, "a", "b", metric="auroc", positive="hate")["mean"]
    table["logit_hate"] *= 100
    assert compare(table, "a", "b", metric="auroc", positive="hate")["mean"] == pytest.approx(
        expected
    )


def test_auroc_is_judged_although_threshold_gives_one_label():
    table = build_table(arm_skill=1.5, shared_bias=-9)
    assert "failed_runs" in compare(table, "a", "b")["blocked_by"]
    assert compare(table, "a", "b", metric="auroc")["verdict"] == "better"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table, {"metric": "recall"}, "requires --positive"),
        (lambda table: table, {"metric": "recall", "positive": "spam"}, "must be a label"),
        (
            lambda table: table.drop(columns="logit_safe"),
            {"metric": "auroc"},
            "no column logit_safe",
        ),
        (
            lambda table: table.drop(columns="slice"),
            {"metric": "worst_slice_accuracy"},
            "requires slices",
        ),
        (
            lambda table: table.assign(logit_safe=0.3, logit_hate=0.7),
            {"metric": "log_loss"},
            "are probabilities",
        ),
        (lambda table: table.drop(columns="id"), {}, "no id column"),
    ],
)
def test_compare_rejects_missing_input(change, options, message):
    with pytest.raises(StudyError, match=message):
        compare(change(build_table()), "a", "b", **options)


def build_run_table(arm_scores, baseline_scores, column="score"):
    runs = [*range(len(arm_scores)), *range(len(baseline_scores))]
    arms = ["a"] * len(arm_scores) + ["b"] * len(baseline_scores)
    return pd.DataFrame({"arm": arms, "run": runs, column: [*arm_scores, *baseline_scores]})


def test_run_scores_give_paired_t_interval(tmp_path):
    scores = [0.81, 0.84, 0.84, 0.86], [0.76, 0.78, 0.8, 0.79]
    result = compare(build_run_table(*scores), "a", "b", out=tmp_path)
    expected = stats.ttest_rel(*scores).confidence_interval()
    assert (result["low"], result["high"]) == pytest.approx(expected)
    assert (result["verdict"], result["examples"]) == ("better", 0)
    assert "over runs alone" in (tmp_path / "answer.txt").read_text().splitlines()[0]


def test_identical_run_scores_give_no_verdict():
    assert (
        compare(build_run_table([0.8] * 3, [0.7] * 3), "a", "b")["blocked_by"] == "independent_runs"
    )


def test_score_named_like_loss_is_lower_is_better():
    table = build_run_table([0.81, 0.84, 0.85], [0.56, 0.58, 0.6], "val_loss")
    assert compare(table, "a", "b", score="val_loss")["verdict"] == "worse"
