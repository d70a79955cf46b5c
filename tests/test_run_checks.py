"""Each unearned verdict is withheld or qualified, while a sound comparison of its shape stands."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from benchmarks.checked_verdicts import (
    REPETITIONS,
    simulate_checked_studies,
    simulate_precise_rows,
)
from cnli_study import compare
from cnli_study.checks import registry
from cnli_study.checks.evidence import ArmRuns, Evidence, Runs
from cnli_study.domain.arm_summary import compute_chance_z_score
from cnli_study.stats.estimates import ArmScores, estimate_difference
from tiny import run_cli

LABELS = np.array(["negative", "positive"])
EXAMPLE_COUNT = 600
GOLD = np.arange(EXAMPLE_COUNT) % 2


def simulate_runs(accuracy, run_count=5, seed=0):
    """Return [runs, examples] label codes that are each correct with probability `accuracy`."""
    is_correct = np.random.default_rng(seed).random((run_count, EXAMPLE_COUNT)) < accuracy
    return np.where(is_correct, GOLD, 1 - GOLD)


def build_predictions(codes):
    logits = 2 * codes - 1 + np.linspace(0, 0.5, len(codes))
    return {"prediction": LABELS[codes], "logit_negative": 0.0, "logit_positive": logits}


def build_table(runs_by_arm, column="prediction", **example_columns):
    """Return a table for `compare`, from each arm's [runs, examples] label codes or scores."""
    gold = {"label": LABELS[GOLD]} if column == "prediction" else {}
    return pd.concat(
        pd.DataFrame(
            {"arm": arm, "run": run_index, "id": range(len(outputs)), **gold, **example_columns}
            | (build_predictions(outputs) if column == "prediction" else {column: outputs})
        )
        for arm, runs in runs_by_arm.items()
        for run_index, outputs in enumerate(runs)
    )


def compare_arms(table, **options):
    return compare(table, "a", "b", task="sentiment", **options)


def compare_scores(arm_scores, baseline_scores, **options):
    return compare_arms(build_table({"a": arm_scores, "b": baseline_scores}, "score"), **options)


def compare_logs(directory, scores):
    """Compare [arms, runs, examples] `scores` as harness logs, in which NaN is an errored sample."""
    for arm, runs in zip("ab", scores, strict=True):
        for run_index, run_scores in enumerate(runs):
            samples = pd.DataFrame({"doc_id": range(len(run_scores)), "acc": run_scores})
            samples = samples.assign(
                doc_hash=samples["doc_id"] + 1, metrics=[["acc"]] * len(samples)
            )
            (run_directory := directory / arm / str(run_index)).mkdir(parents=True)
            samples.to_json(run_directory / "samples_task.jsonl", orient="records", lines=True)
    return compare_arms({arm: directory / arm for arm in "ab"})


def get_outcome(result, check):
    return next(record["outcome"] for record in result["checks"] if record["check"] == check)


BETTER_RUNS, WORSE_RUNS = simulate_runs(0.85, seed=1), simulate_runs(0.7, seed=2)


def test_sound_comparison_lists_every_check(tmp_path):
    table = build_table({"a": BETTER_RUNS, "b": WORSE_RUNS})
    result = compare_arms(table, out=tmp_path)
    assert (result["verdict"], result["blocked_by"], result["qualifiers"]) == ("better", "", "")
    written = pd.read_csv(tmp_path / "tables/checks.tsv", sep="\t")
    assert written["check"].tolist() == list(registry.CHECKS)
    assert written["outcome"].tolist() == [record["outcome"] for record in result["checks"]]
    assert get_outcome(result, "independent_runs") == "passed"
    assert get_outcome(result, "preregistration") == "not checked"
    page = (tmp_path / "report.html").read_text()
    assert registry.CHECKS["independent_runs"].requirement in page


def test_new_check_is_one_function(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "CHECKS", dict(registry.CHECKS))

    @registry.register_check("The arm has many runs")
    def check_many_runs(evidence):
        return registry.qualify_verdict(f"from {len(evidence.runs.list_runs(evidence.arm))} runs")

    build_table({"a": BETTER_RUNS, "b": WORSE_RUNS}).to_csv(tmp_path / "table.csv", index=False)
    output = run_cli("compare", tmp_path / "table.csv", "--arm", "a", "--baseline", "b")
    assert "better (the interval lies above 0); from 5 runs" in output.splitlines()[0]


def test_two_trials_give_no_verdict():
    result = compare_arms(build_table({"a": BETTER_RUNS[:2], "b": WORSE_RUNS[:2]}))
    assert (result["verdict"], result["reason"]) == ("inconclusive", "fewer than 3 trials (only 2)")


def test_identical_runs_give_no_verdict(tmp_path):
    table = build_table({"a": BETTER_RUNS[[0, 0, 0]], "b": WORSE_RUNS[[0, 0, 0]]})
    result = compare_arms(table, out=tmp_path)
    assert (result["verdict"], result["blocked_by"]) == ("inconclusive", "independent_runs")
    first_line = (tmp_path / "answer.txt").read_text().splitlines()[0]
    assert first_line.startswith("There is no verdict on a against b")
    assert "the 3 runs of a count as 1" in first_line


@pytest.mark.parametrize("copies", [[0, 1, 2, 0, 1, 2], [0, 1, 2, 2, 2]])
def test_repeated_runs_count_once(copies):
    expected = compare_arms(build_table({"a": BETTER_RUNS[:3], "b": WORSE_RUNS[:3]}))
    actual = compare_arms(build_table({"a": BETTER_RUNS[copies], "b": WORSE_RUNS[copies]}))
    for key in ("verdict", "difference", "low", "high", "mean", "trials"):
        assert actual[key] == pytest.approx(expected[key])
    assert actual["runs"] == len(copies)
    assert f"the {len(copies)} runs of a count as 3" in actual["qualifiers"]


@pytest.mark.parametrize(
    ("changed_runs", "expected"), [([0], "inconclusive"), ([0, 1, 2, 3], "better")]
)
def test_changed_predictions_do_not_hide_repeats(changed_runs, expected):
    runs = {"a": BETTER_RUNS[[0] * 5], "b": WORSE_RUNS[[0] * 5]}
    for codes in runs.values():
        codes[changed_runs, changed_runs] ^= 1
    result = compare_arms(build_table(runs))
    assert result["verdict"] == expected
    assert result["blocked_by"] or "hardly differ" in result["qualifiers"]


@pytest.mark.parametrize(("model", "expected"), [("small", "better"), ("large", "inconclusive")])
def test_arms_of_table_need_same_model(model, expected):
    table = build_table({"a": BETTER_RUNS, "b": WORSE_RUNS})
    table["model"] = np.where(table["arm"] == "a", model, "small")
    assert compare_arms(table)["verdict"] == expected


def test_runs_that_score_zero_everywhere_have_failed():
    scores = (np.stack([BETTER_RUNS, WORSE_RUNS]) == GOLD).astype(float)
    scores[1, 1:] = 0
    assert compare_scores(*scores)["reason"].startswith("4 of the 5 runs of b failed")


def test_perfect_runs_are_not_repeats():
    result = compare_arms(build_table({"a": simulate_runs(1.0), "b": WORSE_RUNS}))
    assert (result["verdict"], result["qualifiers"]) == ("better", "")


@pytest.mark.parametrize(
    ("has_set_per_run", "expected"), [(True, "better"), (False, "inconclusive")]
)
def test_deterministic_arm_is_judged_over_training_sets(has_set_per_run, expected):
    table = build_table({"a": BETTER_RUNS[[0] * 5], "b": WORSE_RUNS})
    table["train_set"] = np.where((table["arm"] == "b") & has_set_per_run, table["run"], 0)
    assert compare_arms(table)["verdict"] == expected


def test_deterministic_arm_gets_pooled_t_interval():
    scores, names = np.array([0.61, 0.64, 0.58, 0.66]), list("wxyz")
    baseline = ArmScores(names, names, scores, np.tile(scores, (50, 1)))
    arm = ArmScores(["a"] * 4, names, np.full(4, 0.7), np.full((50, 4), 0.7))
    independent_arm = arm.drop_repeats([False, True, True, True])
    estimate = estimate_difference(independent_arm, baseline, 500, np.random.default_rng(0), "mean")
    expected = stats.ttest_ind([0.7], scores).confidence_interval()
    assert estimate.compute_interval(0.05, None) == pytest.approx(expected)


def test_copied_examples_are_one_group():
    def build_copies(copy_count):
        scores = {
            arm: np.tile((runs == GOLD)[:, :60].astype(float), copy_count)
            for arm, runs in (("a", BETTER_RUNS), ("b", WORSE_RUNS))
        }
        texts = [f"text {index}" + "." * copy for copy in range(copy_count) for index in range(60)]
        return build_table(scores, "score", text=texts)

    original, copied = (compare_arms(build_copies(count)) for count in (1, 10))
    assert (copied["examples"], copied["groups"]) == (600, 60)
    assert copied["high"] - copied["low"] == pytest.approx(
        original["high"] - original["low"], rel=0.1
    )


@pytest.mark.parametrize("score", [0.0, 1.0])
def test_constant_scorer_gives_no_verdict(score):
    result = compare_scores(*np.full((2, 3, EXAMPLE_COUNT), score))
    assert (result["verdict"], result["blocked_by"]) == ("inconclusive", "informative_scores")


@pytest.mark.parametrize(("mean", "expected"), [(0.002, "inconclusive"), (0.5, "equivalent")])
def test_scores_at_floor_are_not_equivalent(mean, expected):
    scores = mean * np.random.default_rng(0).uniform(0.9, 1.1, (2, 5, EXAMPLE_COUNT))
    assert compare_scores(*scores)["verdict"] == expected


@pytest.mark.parametrize(("accuracy", "expected"), [(0.5, "inconclusive"), (0.7, "equivalent")])
def test_guessing_is_not_equivalent(accuracy, expected):
    runs = {arm: simulate_runs(accuracy, 10, seed) for seed, arm in enumerate("ab")}
    result = compare_arms(build_table(runs), margin=0.05)
    assert result["verdict"] == expected
    assert result["blocked_by"] == ("above_chance" if accuracy == 0.5 else "")


def test_chance_z_score_matches_bootstrap_of_kappa():
    rng = np.random.default_rng(0)
    gold = rng.choice(3, 400, p=[0.7, 0.2, 0.1])
    predicted = np.where(rng.random(400) < 0.15, gold, rng.choice(3, 400, p=[0.6, 0.1, 0.3]))
    resamples = rng.integers(400, size=(300, 400))
    kappas = [cohen_kappa_score(gold[rows], predicted[rows]) for rows in resamples]
    expected = cohen_kappa_score(gold, predicted) / np.std(kappas)
    actual = compute_chance_z_score(gold, predicted[None], np.arange(400))
    assert actual == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(("error_count", "expected"), [(28, "inconclusive"), (1, "equivalent")])
def test_missing_samples_block_only_if_they_matter(error_count, expected, tmp_path):
    scores = np.random.default_rng(0).uniform(0.6, 0.62, (2, 5, EXAMPLE_COUNT))
    scores[0, :, :error_count], scores[1, :, :error_count] = np.nan, 1.0
    result = compare_logs(tmp_path, scores)
    assert result["verdict"] == expected
    assert get_outcome(result, "missing_samples") == ("blocker" if error_count > 1 else "qualifier")


def test_large_gain_survives_missing_samples(tmp_path):
    scores = (np.stack([BETTER_RUNS, WORSE_RUNS]) == GOLD).astype(float)
    scores[0, :, :12] = np.nan
    result = compare_logs(tmp_path, scores)
    assert result["verdict"] == "better"
    assert result["qualifiers"] == "without the missing scores of 60 samples of a"


def test_collapsed_run_is_part_of_verdict():
    runs = simulate_runs(0.6, 8)
    runs[0] = 0
    result = compare_arms(build_table({"a": simulate_runs(0.9, 8, seed=1), "b": runs}))
    assert (result["verdict"], result["qualifiers"]) == ("better", "counting 1 failed run of b")


@pytest.fixture(scope="module")
def biased_rows():
    """The rows of a comparison in which `a` has the skill of `b`, and a bias toward `positive`."""
    margins = 2 * GOLD - 1 + np.random.default_rng(0).normal(0, 1, (2, 5, EXAMPLE_COUNT))
    margins[0] += 0.6
    table = build_table(dict(zip("ab", (margins > 0).astype(int), strict=True)), slice=LABELS[GOLD])
    table = table.assign(logit_negative=0.0, logit_positive=margins.ravel())
    return {row["slice"]: row for row in compare_arms(table)["contrasts"]}


def test_loss_on_one_label_is_reported_as_predicted(biased_rows):
    row = biased_rows["negative"]
    assert (row["verdict"], row["judged_on"], row["survives_levelling"]) == (
        "worse",
        "answers",
        "no",
    )


def test_gain_on_one_label_needs_prior_matching(biased_rows):
    row = biased_rows["positive"]
    assert row["low_adjusted"] > 0
    assert (row["verdict"], row["judged_on"]) == ("inconclusive", "levelled")


def test_label_bias_is_that_of_slice(biased_rows):
    for name, sign in (("negative", -1), ("positive", 1)):
        row = biased_rows[name]
        assert row["lean_label"] == "positive"
        assert row["lean_shift"] == pytest.approx(sign * row["difference"])


def test_loss_that_only_prior_matching_shows_is_not_worse():
    """Both arms predict every positive row correctly, but `a` ranks those rows less well."""
    noise = np.random.default_rng(0).normal(0, 1, (2, 5, EXAMPLE_COUNT))
    margins = np.where(GOLD, 3 + np.abs(noise), 0.0) + np.where(GOLD, 0, noise)
    margins[0] += np.where(np.arange(EXAMPLE_COUNT) % 4 == 0, 10, 0)
    table = build_table(dict(zip("ab", (margins > 0).astype(int), strict=True)), slice=LABELS[GOLD])
    table = table.assign(logit_negative=0.0, logit_positive=margins.ravel())
    (row,) = (
        row for row in compare_arms(table, margin=0.02)["contrasts"] if row["slice"] == "positive"
    )
    assert (row["mean"], row["baseline_mean"]) == (1, 1)
    assert row["levelled_high_adjusted"] < -0.1
    assert (row["verdict"], row["qualifiers"]) == (
        "equivalent",
        "though a is worse after prior matching",
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "passed"),
        ({"learner": {"`train.py`": frozenset({"edited"})}}, "blocker"),
        ({"environment": {"precision": frozenset({"bf16", "fp32"})}}, "qualifier"),
    ],
)
def test_arms_need_same_learner(change, expected):
    learner, environment = {"`train.py`": frozenset({"first"})}, {"precision": frozenset({"fp32"})}
    arm_runs = ArmRuns(["ok"], learner=learner, environment=environment)
    runs = Runs(None, {"a": arm_runs, "b": replace(arm_runs, **change)}, [], [], frozenset())
    finding = registry.CHECKS["same_learner"].function(Evidence("a", "b", known_runs=runs))
    assert (finding.outcome if finding else "passed") == expected


def test_precise_rows_do_not_raise_false_discovery_rate():
    assert simulate_precise_rows(10, study_count=150)["false_discovery_rate"] <= 0.09


def test_repeated_runs_do_not_raise_error_rate():
    rates = simulate_checked_studies(REPETITIONS["three runs, four times"], 0.0, study_count=100)
    assert rates["checked"] <= 0.05 < rates["unchecked"]
