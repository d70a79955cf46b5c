"""`compare` on scores of any range, on several suites, and on the logs of evaluation tools."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import sem, ttest_rel

from benchmarks.any_score import SCORE_TRANSFORMS, measure_coverage
from cnli_study import compare
from cnli_study.base.errors import StudyError
from log_archive import extract_logs
from tiny import run_cli

HARNESS_LOGS = Path(__file__).parent / "inputs/harness"


def build_score_table(scores, **extra_columns):
    """Return a table for the arms `a` and `b`, from `scores` of shape [arms, runs, examples]."""
    arm_indices, run_indices, example_ids = np.indices(scores.shape).reshape(3, -1)
    columns = {
        "arm": np.array(["a", "b"])[arm_indices],
        "run": run_indices,
        "id": example_ids,
        "score": scores.ravel(),
    }
    return pd.DataFrame(columns).assign(**extra_columns)


def generate_scores(difference=0.0, run_count=4, seed=0):
    """Return normal scores of shape [2, run_count, 60], with means 50 + `difference` and 50."""
    return np.random.default_rng(seed).normal([[[50 + difference]], [[50]]], 5, (2, run_count, 60))


def test_interval_matches_paired_t_without_example_variance():
    """The scores are near 1e7, to check that their magnitude does not affect the interval."""
    run_means = np.random.default_rng(0).normal([[1e7 + 9], [1e7]], 2, (2, 5))
    table = build_score_table(np.repeat(run_means[:, :, None], 30, axis=2))
    result = compare(table, "a", "b", margin=1)
    expected = ttest_rel(*run_means).confidence_interval()
    assert (result["low"], result["high"]) == pytest.approx(expected)


def test_unbounded_scores_require_margin_and_allow_either_direction():
    table = build_score_table(generate_scores(difference=6))
    with pytest.raises(StudyError, match="--margin"):
        compare(table, "a", "b")
    assert compare(table, "a", "b", margin=2)["verdict"] == "better"
    loss_table = table.rename(columns={"score": "nll"})
    result = compare(loss_table, "a", "b", margin=2, score="nll", lower_is_better=True)
    assert (result["verdict"], result["metric"]) == ("worse", "nll")


def test_binary_scores_match_accuracy():
    score_table = build_score_table((generate_scores(difference=3) > 50).astype(int))
    prediction_table = score_table.assign(
        label=score_table["id"] % 2, prediction=(score_table["id"] + 1 - score_table["score"]) % 2
    )
    actual = compare(score_table, "a", "b")
    expected = compare(prediction_table, "a", "b", trust_labels=True)
    assert expected["metric"] == "accuracy"
    assert [actual["low"], actual["high"]] == pytest.approx([expected["low"], expected["high"]])


@pytest.mark.parametrize("cell", ["nan", "", "inf", "0,5,1"])
def test_invalid_score_is_rejected_with_line_number(tmp_path, cell):
    (tmp_path / "s.tsv").write_text(f"arm\trun\tid\tscore\na\t1\t1\t1\nb\t1\t1\t{cell}\n")
    with pytest.raises(StudyError, match=r"line 3: the score .* is not a finite number"):
        compare(tmp_path / "s.tsv", "a", "b")


def test_epochs_are_averaged_within_runs():
    first_scores, second_scores = generate_scores(seed=1), generate_scores(seed=2)
    epoch_table = pd.concat(
        [build_score_table(first_scores, epoch=1), build_score_table(second_scores, epoch=2)]
    )
    actual = compare(epoch_table, "a", "b", margin=1)
    expected = compare(build_score_table((first_scores + second_scores) / 2), "a", "b", margin=1)
    assert (actual["trials"], actual["low"]) == (4, pytest.approx(expected["low"]))
    prediction_table = epoch_table.assign(
        label="x", prediction=np.where(epoch_table.pop("score") > 50, "x", "y")
    )
    prediction_table.loc[prediction_table["id"] == 0, "label"] = "y"
    actual = compare(prediction_table, "a", "b")
    arm_rows = prediction_table[prediction_table["arm"] == "a"]
    expected_accuracy = (arm_rows["label"] == arm_rows["prediction"]).mean()
    assert (actual["runs"], actual["mean"]) == (4, pytest.approx(expected_accuracy))


def test_single_run_per_arm_is_inconclusive():
    """The interval then compares two models, and covers only the sampling of examples."""
    scores = generate_scores(difference=20, run_count=1)
    result = compare(build_score_table(scores), "a", "b", margin=1)
    standard_error = sem(scores[0, 0] - scores[1, 0])
    assert result["high"] - result["difference"] == pytest.approx(2 * standard_error, rel=0.1)
    assert result["verdict"] == "inconclusive"
    assert "two models and not two data sets" in result["notices"][0]


def build_two_suite_table():
    def get_slice_names(table):
        return np.where(table["id"] < 30, "Short", "<b>long_1%")

    return pd.concat(
        [
            build_score_table(generate_scores(6), suite="z", slice=get_slice_names),
            build_score_table(generate_scores(0, seed=1), suite="y"),
        ]
    )


def test_only_secondary_contrasts_are_adjusted():
    result = compare(build_two_suite_table(), "a", "b", margin=1)
    primary_row, *secondary_rows = result["contrasts"]
    endpoints = [(row["suite"], row["slice"]) for row in result["contrasts"]]
    assert endpoints == [("z", "all"), ("z", "<b>long_1%"), ("z", "short"), ("y", "all")]
    assert result["difference"] == primary_row["difference"]
    assert primary_row["low_adjusted"] == primary_row["low"]
    assert all(row["low_adjusted"] < row["low"] for row in secondary_rows)


def test_out_writes_report_with_escaped_names(tmp_path):
    build_two_suite_table().to_csv(tmp_path / "s.csv")
    command = "compare", tmp_path / "s.csv", "--arm", "a", "--baseline", "b", "--margin", 1
    output_directory = tmp_path / "out"
    assert "- y/all:" in run_cli(*command, "--out", output_directory)
    assert (output_directory / "answer.txt").read_text().startswith("a does better than b on z.")
    assert "&lt;b&gt;long" in (output_directory / "report.html").read_text()
    assert r"long\_1\%" in (output_directory / "paper/results.tex").read_text()
    scores = pd.read_csv(output_directory / "tables/scores.tsv", sep="\t").query("suite == 'y'")
    assert list(scores["value"]) == pytest.approx(generate_scores(0, seed=1).mean(axis=2).ravel())
    (output_directory / "report.html").write_text("user content")
    with pytest.raises(StudyError, match="would be replaced"):
        run_cli(*command, "--out", output_directory)


@pytest.mark.parametrize("kind", SCORE_TRANSFORMS)
def test_interval_coverage_for_score_distributions(kind):
    assert measure_coverage(kind, trial_count=4, study_count=100) >= 0.9


def test_harness_logs_match_reported_means():
    sources = [f"{arm}={HARNESS_LOGS / arm}" for arm in ("mine", "base")]
    command = "compare", *sources, "--arm", "mine", "--baseline", "base", "--json"
    with pytest.raises(StudyError, match="`acc,none`; `acc_norm,none`; `brier_score,none`"):
        run_cli(*command)
    with pytest.raises(StudyError, match="not a mean of one number"):
        run_cli(*command, "--score", "brier_score")
    result = json.loads(run_cli(*command, "--score", "acc"))
    for arm, key in {"mine": "mean", "base": "baseline_mean"}.items():
        harness_summary = json.loads(next((HARNESS_LOGS / arm).glob("*/results*")).read_text())
        assert result[key] == pytest.approx(harness_summary["results"]["sums"]["acc,none"])


def test_logs_pair_by_directory_and_require_same_examples(tmp_path):
    log_directories = extract_logs("harness_fewshot_mismatch", tmp_path)
    log_directories["base"] = shutil.copytree(log_directories["mine"], tmp_path / "base")
    result = compare(log_directories, "mine", "base", score="acc")
    assert (result["trials"], result["paired"]) == (3, True)
    (log_directories["base"] / "seed2").rename(log_directories["base"] / "seed9")
    assert not compare(log_directories, "mine", "base", score="acc")["paired"]
    samples_path = next(log_directories["base"].glob("seed9/*/samples*"))
    samples_path.write_text(samples_path.read_text().replace('"doc_hash": "', '"doc_hash": "0', 1))
    with pytest.raises(StudyError, match="trivia: The id `0` has the content"):
        compare(log_directories, "mine", "base", score="acc")


def test_harness_filters_are_separate_scores(tmp_path):
    for arm in "ab":
        samples = [
            {"doc_id": index, "doc_hash": index + 1, "filter": name, "metrics": ["em"], "em": value}
            for name, value in {"strict": 0, "flexible": 1}.items()
            for index in range(3)
        ]
        (tmp_path / f"{arm}.jsonl").write_text("\n".join(map(json.dumps, samples)))
        (tmp_path / arm).mkdir()
        (tmp_path / f"{arm}.jsonl").rename(tmp_path / arm / "samples_my_task.jsonl")
    log_directories = {arm: tmp_path / arm for arm in "ab"}
    with pytest.raises(StudyError, match=r"my_task with --score.*`em,flexible`; `em,strict`"):
        compare(log_directories, "a", "b", score="em")
    means = [
        compare(log_directories, "a", "b", score=name)["mean"] for name in ("strict", "em,flexible")
    ]
    assert means == [0, 1]


def run_inspect_evaluation(log_directory, success_probability, log_format, failing_sample_id=None):
    """Write an Inspect log for a mock model, and return the accuracy that Inspect reports."""
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput
    from inspect_ai.scorer import includes, match
    from inspect_ai.solver import solver

    @solver
    def create_random_solver():
        async def solve(state, _generate):
            assert state.sample_id != failing_sample_id
            rng = random.Random(f"{state.sample_id} {state.epoch}")
            completion = state.target.text if rng.random() < success_probability else ""
            state.output = ModelOutput.from_content("mock", completion)
            return state

        return solve

    samples = [
        Sample(f"{operand} plus {operand} is", target=str(2 * operand), id=operand)
        for operand in range(1, 6)
    ]
    task = inspect_ai.Task(
        samples, solver=create_random_solver(), scorer=[match(), includes()], epochs=2, name="s"
    )
    (log,) = inspect_ai.eval(
        task,
        "mockllm/model",
        log_dir=str(log_directory),
        log_format=log_format,
        display="none",
        fail_on_error=False,
    )
    return log.results.scores[0].metrics["accuracy"].value


def test_inspect_logs_match_reported_means_and_errors(tmp_path):
    log_directories = {arm: tmp_path / arm for arm in ("a", "b", "failing")}
    expected_means = [
        run_inspect_evaluation(log_directories["a"], 0.8, "eval"),
        run_inspect_evaluation(log_directories["b"], 0.3, "json"),
    ]
    result = compare(log_directories, "a", "b", score="match")
    assert [result["mean"], result["baseline_mean"]] == pytest.approx(expected_means)
    assert (result["runs"], result["examples"]) == (1, 5)
    expected_mean = run_inspect_evaluation(
        log_directories["failing"], 0.5, "eval", failing_sample_id=2
    )
    result = compare(log_directories, "failing", "b", score="match")
    assert (result["errors"], result["examples"]) == (2, 4)
    assert result["mean"] == pytest.approx(expected_mean)
    assert "20% of the examples errored" in result["reason"]
