"""`compare` on logs that lm-evaluation-harness wrote. Its own summaries are the oracle."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks.evaluation_logs import write_group_logs
from cnli_study import compare
from cnli_study.base.errors import StudyError
from cnli_study.comparing.shuffled_choices import is_shuffled_copy
from log_archive import extract_logs
from tiny import run_cli


def compare_logs(arms, **options):
    return compare(arms, "mine", "control", **options)


def list_endpoints(result):
    return [(row["suite"], row["slice"]) for row in result["contrasts"]]


def assert_reported_means(result, arms):
    """Assert that each contrast has the means of the harness's summaries."""
    for row in result["contrasts"]:
        task = row["suite"] if row["slice"] == "all" else row["slice"]
        for arm, key in {"mine": "mean", "control": "baseline_mean"}.items():
            summaries = [json.loads(path.read_text()) for path in arms[arm].rglob("*.json")]
            reported = [summary["results"][task][row["metric"]] for summary in summaries]
            assert row[key] == pytest.approx(np.mean(reported)), (task, arm)


def edit_summaries(directory, edit_summary):
    for path in directory.rglob("*.json"):
        edit_summary(summary := json.loads(path.read_text()))
        path.write_text(json.dumps(summary))


def test_summary_of_json_output_path_gives_direction(tmp_path):
    result = compare_logs(arms := extract_logs("harness_json_output", tmp_path))
    assert (result["verdict"], result["higher_is_better"]) == ("worse", False)
    assert_reported_means(result, arms)


def test_renamed_summary_is_found_and_missing_summary_is_rejected(tmp_path):
    arms = extract_logs("harness_json_output", tmp_path)
    paths = [path.rename(path.with_name("mine.json")) for path in [*tmp_path.rglob("*.json")]]
    assert compare_logs(arms)["verdict"] == "worse"
    for path in paths:
        path.unlink()
        with pytest.raises(StudyError, match="has no summary"):
            compare_logs(arms)
    assert not compare_logs(arms, lower_is_better=True)["higher_is_better"]


def test_identical_logs_are_judged_against_distinct_models(tmp_path):
    arms = extract_logs("harness_json_output", tmp_path)
    assert "the 3 runs of mine count as 1" in compare_logs(arms)["qualifiers"]
    edit_summaries(arms["control"], lambda summary: summary.update(model_name="checkpoint"))
    assert compare_logs(arms)["blocked_by"] == "independent_runs"


def test_logs_of_one_model_qualify_verdict(tmp_path):
    arms = extract_logs("harness_group", tmp_path)
    edit_summaries(arms["mine"], lambda summary: summary.update(model_name="checkpoint"))
    assert "that name `checkpoint` are separate trainings" in str(compare_logs(arms)["checks"])


def test_group_is_suite_with_subtasks_as_slices(tmp_path):
    result = compare_logs(arms := extract_logs("harness_group", tmp_path))
    slices = "all", "exam_algebra", "exam_botany", "exam_law"
    assert list_endpoints(result) == [("exam", name) for name in slices]
    assert (result["verdict"], result["examples"]) == ("better", 170)
    assert (result["low"], result["high"]) == pytest.approx((0.07, 0.30), abs=0.01)
    assert_reported_means(result, arms)


@pytest.mark.parametrize("group", ["macro", "micro"])
def test_nested_groups_have_their_own_weighting(tmp_path, group):
    """`macro` and `science` have `weight_by_size: false`, and `micro` and `arts` have true."""
    result = compare_logs(arms := extract_logs(f"harness_{group}", tmp_path))
    slices = "all", "arts", "science", "biology", "history", "physics", "poetry"
    assert list_endpoints(result) == [(group, name) for name in slices]
    assert_reported_means(result, arms)
    result = compare_logs(arms, suite=["science", "poetry"])
    assert list_endpoints(result)[::3] == [("science", "all"), ("poetry", "all")]
    assert_reported_means(result, arms)


def test_nanmean_omits_documents_without_counting_errors(tmp_path):
    result = compare_logs(arms := extract_logs("harness_nanmean", tmp_path))
    assert [row["examples"] for row in result["contrasts"]] == [24 + 36, 24, 36]
    assert (result["errors"], result["baseline_errors"]) == (0, 0)
    assert_reported_means(result, arms)


def test_group_without_score_is_replaced_by_members(tmp_path):
    result = compare_logs(arms := extract_logs("harness_bundle", tmp_path))
    assert list_endpoints(result)[:2] == [("history", "all"), ("science", "all")]
    assert "group bundle has no score" in result["notices"][0]
    assert_reported_means(result, arms)


def test_group_may_have_more_subtasks_than_table_has_slices(tmp_path):
    means = write_group_logs(tmp_path, item_count=140, task_count=70, run_count=1)
    result = compare_logs({arm: tmp_path / arm for arm in means})
    assert len(result["contrasts"]) == 1 + 4 + 70
    assert [result["mean"], result["baseline_mean"]] == pytest.approx([*means.values()])


def test_incomplete_group_is_rejected(tmp_path):
    arms = extract_logs("harness_group", tmp_path)
    for path in [*tmp_path.rglob("samples_exam_algebra*")]:
        path.unlink()
    with pytest.raises(StudyError, match="lists exam_algebra in the group exam"):
        compare_logs(arms)
    assert compare_logs(arms, suite="exam_law")["examples"] == 90


def test_run_outside_group_is_rejected(tmp_path):
    arms = extract_logs("harness_group", tmp_path)
    edit_summaries(arms["mine"] / "seed2", lambda summary: summary.pop("group_subtasks"))
    with pytest.raises(StudyError, match=r"seed2.* was not evaluated as part of exam"):
        compare_logs(arms)


def test_unknown_group_aggregation_is_rejected_with_both_values(tmp_path):
    arms = extract_logs("harness_group", tmp_path)
    edit_summaries(
        arms["mine"], lambda summary: summary["results"]["exam"].update({"acc,none": 0.9})
    )
    with pytest.raises(StudyError, match=r"reported 0\.9000 .* give 0\.6941 .* and 0\.6089"):
        compare_logs(arms)


@pytest.mark.parametrize(("line_count", "cause"), [(20, "counts 60 samples"), (60, "was edited")])
def test_altered_samples_are_rejected_with_both_values(tmp_path, line_count, cause):
    arms = extract_logs("harness_json_output", tmp_path)
    path = next(arms["mine"].glob("seed1/samples*"))
    lines = path.read_text().replace('"error_rate": 0.0', '"error_rate": 1.0').splitlines()
    path.write_text("\n".join(lines[:line_count]))
    with pytest.raises(StudyError, match=rf"reported 0\.5167 .* give 1\.0000\. .*{cause}"):
        compare_logs(arms)


def test_aggregations_other_than_mean(tmp_path):
    arms = extract_logs("harness_tasks", tmp_path)
    with pytest.raises(StudyError, match=r"reported 0\.\d+ for `acc,none` of custom, but the 24"):
        compare_logs(arms)
    with pytest.raises(StudyError, match=r"reported as 1\.0000, with a mean of 0\.\d+\) of middle"):
        compare_logs(arms, suite=["middle", "poetry"])
    assert "middle is skipped" in compare_logs(arms, suite=["poetry", "middle"])["notices"][0]


def test_task_without_mean_is_skipped(tmp_path):
    arms = extract_logs("harness_corpus_metric", tmp_path)
    for options in ({}, {"score": "acc"}):
        result = compare_logs(arms, **options)
        assert list_endpoints(result) == [("pronouns", "all")]
        assert result["notices"][0].startswith("plain_text is skipped")
        assert_reported_means(result, arms)


def test_repeated_score_and_suite_options(tmp_path):
    arms = extract_logs("harness_acc_and_acc_norm", tmp_path)

    def list_scores(options):
        sources = [f"{arm}={path}" for arm, path in arms.items()]
        command = "compare", *sources, "--arm", "mine", "--baseline", "control", "--json"
        assert_reported_means(result := json.loads(run_cli(*command, *options.split())), arms)
        return [f"{row['suite']} {row['metric']}" for row in result["contrasts"]]

    expected = ["endings acc_norm,none", "pronouns acc,none"]
    assert list_scores("--score acc_norm --score acc") == expected
    assert (
        list_scores("--score acc_norm --score acc --suite pronouns --suite endings")
        == expected[::-1]
    )
    assert list_scores("--score acc --score acc_norm --suite endings") == ["endings acc,none"]
    with pytest.raises(StudyError, match="no task has `norm_acc`"):
        list_scores("--score norm_acc --score acc")
    with pytest.raises(StudyError, match=r"`verbs` is not one of .* endings, pronouns"):
        list_scores("--suite verbs")


def test_suite_option_selects_and_orders_table_suites():
    index = pd.MultiIndex.from_product([[*"xyz"], ["mine", "control"], range(3), range(4)])
    table = index.to_frame(index=False, name=["suite", "arm", "run", "id"])
    result = compare_logs(table.assign(score=table.index % 3 / 2), suite=["z", "x"])
    assert list_endpoints(result) == [("z", "all"), ("x", "all")]


def test_different_fewshot_counts_are_rejected(tmp_path):
    arms = extract_logs("harness_fewshot_mismatch", tmp_path)
    with pytest.raises(StudyError, match="few-shot count is 5 against 0"):
        compare_logs(arms)
    for path in [*tmp_path.rglob("*.json")]:
        path.unlink()
    with pytest.raises(StudyError, match=r'first example is "demo trivia.* against "trivia item 0'):
        compare_logs(arms)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("fewshot_count", "few-shot count is 0 against 3"),
        ("chat_template", 'chat template is none against "<user>'),
        ("system_prompt", 'system prompt is none against "Be brief."'),
        ("prompt", '`doc_to_text` is "question" against "Q: '),
        ("version", r"version`? is 1 against 2"),
    ],
)
def test_one_run_with_other_settings_is_rejected(tmp_path, variant, message):
    arms = extract_logs("harness_tasks", tmp_path)
    shutil.move(extract_logs("harness_settings", tmp_path)[variant], arms["mine"] / "seed4")
    with pytest.raises(StudyError, match=message):
        compare_logs(arms, suite="poetry")


def test_each_run_may_shuffle_choices_and_sample_fewshot_examples(tmp_path):
    arms = extract_logs("harness_tasks", tmp_path)
    result = compare_logs(arms, suite=["shuffled", "fewshot"])
    assert (result["examples"], result["groups"]) == (24, 24)
    assert_reported_means(result, arms)


def test_fewshot_examples_must_not_be_confounded_with_arm(tmp_path):
    arms = extract_logs("harness_tasks", tmp_path)
    for arm, seed in {"mine": "seed1", "control": "seed2"}.items():
        for name in "ab":
            shutil.copytree(arms[arm] / seed, tmp_path / arm / name)
    with pytest.raises(StudyError, match='prompt of the first example is "demo'):
        compare_logs({arm: tmp_path / arm for arm in arms}, suite="fewshot")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"choices": ["x", "y"], "gold": 0}, {"choices": ["y", "x"], "gold": 1}, True),
        ({"choices": ["x", "y"], "gold": 1}, {"choices": ["y", "x"], "gold": 2}, True),
        ({"choices": ["x", "y"], "gold": "x"}, {"choices": ["y", "x"], "gold": "x"}, True),
        ({"choice1": "x", "choice2": "y", "gold": "(A)"}, {"choice1": "y", "choice2": "x", "gold": "(B)"}, True),
        ({"choices": {"text": ["x", "y"]}, "gold": "A"}, {"choices": {"text": ["y", "x"]}, "gold": "B"}, True),
        ({"choices": ["x", "y"], "gold": 0}, {"choices": ["y", "x"], "gold": 0}, False),
        ({"choices": ["x", "y"], "gold": "B"}, {"choices": ["y", "x"], "gold": "B"}, False),
        ({"choices": ["x", "y", "z"], "gold": 2}, {"choices": ["z", "x", "y"], "gold": 2}, False),
        ({"choices": ["x", "y"], "gold": 0}, {"choices": ["z", "x"], "gold": 1}, False),
        ({"text": "Why?", "choices": ["x", "y"], "gold": 0}, {"text": "How?", "choices": ["y", "x"], "gold": 1}, False),
    ],
)  # fmt: skip
def test_shuffled_copy_has_same_question_choices_and_answer(first, second, expected):
    records = ({"doc": document, "target": str(document["gold"])} for document in (first, second))
    assert is_shuffled_copy(*records) is expected


def test_summary_path_selects_samples_of_its_run(tmp_path):
    arms = extract_logs("harness_group", tmp_path)
    summaries = {arm: min(root.rglob("results_*.json")) for arm, root in arms.items()}
    directories = {arm: path.parent for arm, path in summaries.items()}
    expected = compare_logs(directories)["contrasts"]
    for path in [*min(directories.values()).glob("samples_*")]:
        path.with_name(f"{path.name.rpartition('_')[0]}_2020-01-01T00-00-00.jsonl").write_text("{")
    assert compare_logs(summaries, score=None, suite=None)["contrasts"] == expected
