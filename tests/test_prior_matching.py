"""Prior-matched predictions, and the verdicts that depend on them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.stats import ttest_rel

from benchmarks import lean
from cnli_study import StudyError, compare
from cnli_study.domain.tasks import NLI
from cnli_study.stats.prior_matching import match_label_prior
from doc_tables import read_benchmark
from tiny import run_cli


def generate_logits(seed, row_count, label_count, skill=1.0):
    """Return [rows, labels] logits in which `skill` is added to the gold label's, and the gold."""
    rng = np.random.default_rng(seed)
    gold = rng.permutation(
        np.arange(row_count) % 2 if label_count == 2 else rng.integers(label_count, size=row_count)
    )
    return rng.normal(size=(row_count, label_count)) + skill * np.eye(label_count)[gold], gold


@pytest.mark.parametrize(
    ("row_count", "label_count"), [(300, 2), (300, 3), (400, 40), (1100, 1000)]
)
def test_prior_matching_solves_assignment_problem(row_count, label_count):
    logits, gold = generate_logits(0, row_count, label_count, 2)
    sorted_gold = np.sort(gold)
    expected = sorted_gold[linear_sum_assignment(logits[:, sorted_gold], maximize=True)[1]]
    actual = match_label_prior(logits + np.arange(label_count), gold, np.arange(label_count))
    assert actual.tolist() == expected.tolist()


@given(
    seed=st.integers(0, 99),
    offsets=st.lists(st.floats(-50, 50), min_size=3, max_size=3),
    is_two_way=st.booleans(),
    has_ties=st.booleans(),
)
def test_prior_matching_is_invariant_to_logit_offsets(seed, offsets, is_two_way, has_ties):
    logits, gold = generate_logits(seed, 200, 3)
    logits, gold = logits.round() if has_ties else logits, np.where(gold * is_two_way, 3, gold)
    column_codes = np.array(NLI.map_label_codes(gold))
    expected = match_label_prior(logits, gold, column_codes)
    actual = match_label_prior(logits + offsets, gold, column_codes)
    assert actual.tolist() == expected.tolist()
    assert sorted(actual) == sorted(gold)


def test_prior_matching_uses_only_gold_frequencies():
    logits, gold = generate_logits(0, 200, 3)
    predictions = (
        match_label_prior(logits, codes, np.arange(3)) for codes in (gold, np.sort(gold))
    )
    assert np.array_equal(*predictions)


@pytest.mark.parametrize("logit", [0.0, np.nan, -np.inf])
def test_constant_logits_score_chance_on_sorted_gold(logit):
    gold = np.repeat([0, 1, 2], 1000)
    predictions = match_label_prior(np.full((3000, 3), logit), gold, np.arange(3))
    assert (predictions == gold).mean() == pytest.approx(1 / 3, abs=0.03)


def build_predictions(skills=(1, 1), label_bias=(0, 0, 1.5), row_count=900, run_count=5):
    """Return predictions in which `mine` has `label_bias`. Slice `odd` has only contradictions."""
    rng, gold = np.random.default_rng(0), np.arange(row_count) % 3
    run_tables = []
    for arm, skill, bias in zip(["mine", "base"], skills, [label_bias, 0], strict=True):
        for run in range(run_count):
            logits = rng.normal(size=(row_count, 3)) + skill * np.eye(3)[gold] + bias
            table = pd.DataFrame(logits, columns=NLI.logit_columns)
            labels = np.array(NLI.labels)
            label_columns = {"label": labels[gold], "prediction": labels[logits.argmax(1)]}
            slice_names = np.where((gold == 2) & (np.arange(row_count) < row_count / 2), "odd", "")
            run_tables.append(
                table.assign(
                    arm=arm, run=run, id=range(row_count), slice=slice_names, **label_columns
                )
            )
    return pd.concat(run_tables)


def test_label_bias_does_not_win_single_label_slice():
    overall, single_label = compare(build_predictions(), "mine", "base")["contrasts"]
    assert single_label["low_adjusted"] > 0.2
    assert (single_label["verdict"], single_label["judged_on"]) == ("inconclusive", "levelled")
    assert (overall["verdict"], overall["survives_levelling"]) == ("worse", "no")
    assert overall["levelled_low"] < 0 < overall["levelled_high"]


def test_most_shifted_label_is_reported():
    table = build_predictions()
    frequencies = (table["prediction"] == "contradiction").groupby(table["arm"]).mean()
    result = compare(table, "mine", "base")
    assert result["lean_label"] == "contradiction"
    assert result["lean_shift"] == pytest.approx(frequencies["mine"] - frequencies["base"])


def test_skill_gain_survives_prior_matching():
    """It also wins the slice with one gold label."""
    table = build_predictions(skills=(2, 1), label_bias=(0, 0, 0.3))
    rows = compare(table, "mine", "base")["contrasts"]
    assert [(row["verdict"], row["survives_levelling"]) for row in rows] == [("better", "yes")] * 2


def test_single_label_slice_without_logits_is_inconclusive():
    table = build_predictions().drop(columns=NLI.logit_columns)
    overall, single_label = compare(table, "mine", "base")["contrasts"]
    assert (single_label["verdict"], single_label["levelled_difference"]) == ("inconclusive", None)
    assert "one gold label" in single_label["reason"]
    assert (overall["verdict"], overall["survives_levelling"]) == ("worse", "unknown")


def test_single_label_suite_is_not_prior_matched():
    result = compare(build_predictions().query("slice == 'odd'"), "mine", "base")
    assert (result["verdict"], result["levelled_difference"]) == ("inconclusive", None)


def test_prior_matched_metric_matches_oracle():
    """It also equals the prior-matched columns of a comparison on plain accuracy."""
    table = build_predictions(skills=(1.3, 1))
    accuracy, prior_matched = (
        compare(table, "mine", "base", metric=metric)
        for metric in ("accuracy", "levelled_accuracy")
    )
    assert [prior_matched[key] for key in ("difference", "low")] == [
        accuracy["levelled_difference"],
        accuracy["levelled_low"],
    ]

    def compute_oracle_accuracy(run):
        sorted_gold = np.sort(pd.Categorical(run["label"], NLI.labels).codes)
        logits = run[NLI.logit_columns].to_numpy()
        assignment = linear_sum_assignment(logits[:, sorted_gold], maximize=True)[1]
        return (np.array(NLI.labels)[sorted_gold[assignment]] == run["label"]).mean()

    scores = table.groupby(["arm", "run"]).apply(compute_oracle_accuracy)
    expected_difference = scores["mine"].mean() - scores["base"].mean()
    assert prior_matched["difference"] == pytest.approx(expected_difference)
    paired_interval = ttest_rel(scores["mine"], scores["base"]).confidence_interval()
    assert prior_matched["low"] <= paired_interval.low + 1e-9
    with pytest.raises(StudyError, match="logit_LABEL"):
        compare(table.drop(columns="logit_neutral"), "mine", "base", metric="levelled_accuracy")


def test_two_way_suite_accepts_three_logits():
    table = build_predictions().replace({"label": dict.fromkeys(NLI.labels[1:], "non_entailment")})
    result = compare(table, "mine", "base")
    shifted = compare(table.assign(logit_neutral=table["logit_neutral"] + 7), "mine", "base")
    assert result["levelled_difference"] == shifted["levelled_difference"]
    assert abs(result["levelled_difference"]) < 0.03


@pytest.mark.parametrize(
    "column_names",
    [
        ["Logit_Entailment", "LOGIT NEUTRAL", "logits.contradiction"],
        ["logit_e", "logit_n", "logit_c"],
    ],
)
def test_logit_column_name_variants_are_recognised(column_names):
    table = build_predictions(row_count=90)
    renamed = table.rename(columns=dict(zip(NLI.logit_columns, column_names, strict=True)))
    assert compare(renamed[renamed.columns[::-1]], "mine", "base") == compare(table, "mine", "base")


def test_column_order_does_not_break_ties():
    table = build_predictions(row_count=90).round()
    assert compare(table[table.columns[::-1]], "mine", "base") == compare(table, "mine", "base")


def test_missing_or_invalid_logits_are_reported():
    table = build_predictions(row_count=90).reset_index(drop=True)
    result = compare(table.drop(columns="logit_neutral"), "mine", "base")
    assert "there is no column logit_neutral" in " ".join(result["notices"])
    table.loc[3, "logit_neutral"] = np.nan
    assert "some rows have no logits" in " ".join(compare(table, "mine", "base")["notices"])
    with pytest.raises(StudyError, match=r"'high' is not a number.*logit_neutral="):
        compare(table.assign(logit_neutral="high"), "mine", "base")


def test_compare_outputs_report_prior_matching_with_verdict(tmp_path):
    path, output_directory = tmp_path / "a.csv", tmp_path / "out"
    build_predictions().to_csv(path, index=False)
    output = run_cli(
        "compare", path, "--arm", "base", "--baseline", "mine", "--out", output_directory
    )
    texts = [
        output,
        *((output_directory / name).read_text() for name in ("answer.txt", "paper/results.tex")),
    ]
    for text in texts:
        lines = text.replace(r"\penalty5000{}", "").splitlines()
        verdict_line = next(line for line in lines if "better" in line)
        assert "does not survive prior matching" in verdict_line
        assert "contradiction" in verdict_line


def test_simulated_coverage_and_false_positive_rate(monkeypatch):
    monkeypatch.setattr(
        lean, "_estimate_true_differences", lambda _: read_benchmark("lean")["true_differences"]
    )
    assert min(lean.measure_coverage(0.15, 4, study_count=50).values()) >= 0.9
    assert lean.measure_false_positive_rates(4, study_count=50)["any other row"] <= 0.08
