"""`compare` on logs that Inspect wrote. Its own results are the oracle."""

import json
import random

import numpy as np
import pytest

from cnli_study import compare
from cnli_study.base.errors import StudyError
from log_archive import extract_logs

inspect_ai = pytest.importorskip("inspect_ai")

from inspect_ai import scorer as scorers  # noqa: E402
from inspect_ai import solver as solvers  # noqa: E402
from inspect_ai.dataset import Sample  # noqa: E402
from inspect_ai.log import read_eval_log, write_log_dir_manifest  # noqa: E402
from inspect_ai.model import ModelOutput  # noqa: E402

REDUCERS = "mean median mode majority max min at_least_2 pass_at_2 pass_k_2".split()


@solvers.solver
def answer_randomly(seed):
    async def solve(state, _generate):
        is_correct = random.Random(f"{seed} {state.sample_id} {state.epoch}").random() < 0.5
        state.output = ModelOutput.from_content("mock", state.target.text if is_correct else "")
        return state

    return solve


@scorers.score_reducer(name="last_epoch")
def select_last_epoch():
    return lambda scores: scores[-1]


@scorers.metric
def compute_root_mean_square():
    def compute(scores: list[scorers.SampleScore]) -> float:
        return float(np.sqrt(np.mean([score.score.as_float() ** 2 for score in scores])))

    return compute


@scorers.scorer(metrics={"*": [scorers.mean()]})
def score_two_keys():
    async def score(state, target):
        is_correct = state.output.completion == target.text
        return scorers.Score(value={"exact": int(is_correct), "partial": 0.5 + is_correct / 4})

    return score


def run_evaluation(directory, setup_solvers=(), log_format="json", **task_options):
    """Evaluate a scripted solver on 8 samples, and return the log."""
    samples = [
        Sample(f"Twice {index}?", target=str(2 * index), metadata={"topic": "AB"[index < 3]})
        for index in range(8)
    ]
    task = inspect_ai.Task(
        samples,
        solver=[*setup_solvers, answer_randomly(directory.name)],
        name="doubling",
        **{"scorer": scorers.match()} | task_options,
    )
    options = {"log_dir": str(directory), "log_format": log_format, "display": "none"}
    (log,) = inspect_ai.eval(task, "mockllm/model", **options)
    return log


def compare_directories(root, **options):
    return compare({arm: root / arm for arm in "ab"}, "a", "b", **options)


def get_first_metric(result):
    return next(iter(result.metrics.values())).value


@pytest.mark.parametrize(
    ("name", "verdict", "example_count", "group_count"),
    [
        ("inspect_reducer", "better", 30, 30),
        ("inspect_cluster", "inconclusive", 60, 6),
        ("inspect_shuffled_choices", "better", 24, 24),
    ],
)
def test_stored_logs_give_reported_means(tmp_path, name, verdict, example_count, group_count):
    result = compare(arms := extract_logs(name, tmp_path), "mine", "control")
    for arm, key in {"mine": "mean", "control": "baseline_mean"}.items():
        logs = [read_eval_log(path, header_only=True) for path in arms[arm].rglob("*.eval")]
        reported = [get_first_metric(log.results.scores[0]) for log in logs]
        assert result[key] == pytest.approx(np.mean(reported))
    assert (result["examples"], result["groups"]) == (example_count, group_count)
    assert result["verdict"] == verdict


def test_every_reducer_gives_reported_score(tmp_path):
    """The threshold of `at_least` is not logged, and `last_epoch` is not built in."""
    reducers = [*REDUCERS, "last_epoch", scorers.at_least(1, value=0.7)]
    options = {
        "epochs": inspect_ai.Epochs(3, reducers),
        "scorer": [scorers.match(), score_two_keys()],
    }
    logs = [run_evaluation(tmp_path / arm, **options) for arm in "ab"]
    assert {result.reducer for result in logs[0].results.scores} >= {*REDUCERS}
    for results in zip(*(log.results.scores for log in logs), strict=True):
        result = compare_directories(tmp_path, score=f"{results[0].name},{results[0].reducer}")
        expected = list(map(get_first_metric, results))
        assert [result["mean"], result["baseline_mean"]] == pytest.approx(expected), result[
            "metric"
        ]


@pytest.mark.parametrize("weighting", ["samples", "groups"])
def test_grouped_metric_gives_slices_and_weighting(tmp_path, weighting):
    metrics = [scorers.grouped(scorers.accuracy(), "topic", all=weighting)]
    logs = [run_evaluation(tmp_path / arm, metrics=metrics) for arm in "ab"]
    expected = {
        name.lower(): metric.value for name, metric in logs[0].results.scores[0].metrics.items()
    }
    rows = compare_directories(tmp_path)["contrasts"]
    assert {row["slice"]: row["mean"] for row in rows} == pytest.approx(expected)


def test_custom_metric_that_is_not_mean_is_rejected(tmp_path):
    logs = [run_evaluation(tmp_path / arm, metrics=[compute_root_mean_square()]) for arm in "ab"]
    reported = get_first_metric(logs[0].results.scores[0])
    with pytest.raises(StudyError, match=f"reported {reported:.4f} .* give {reported**2:.4f}"):
        compare_directories(tmp_path)


def test_reformatted_log_is_read_and_manifest_is_ignored(tmp_path):
    logs = [run_evaluation(tmp_path / arm) for arm in "ab"]
    content = json.loads((path := next((tmp_path / "a").glob("*.json"))).read_text())
    path.rename(path.with_name("run.json")).write_text(json.dumps(content, sort_keys=True))
    write_log_dir_manifest(str(tmp_path / "b"))
    result = compare_directories(tmp_path)
    assert result["mean"] == pytest.approx(get_first_metric(logs[0].results.scores[0]))
    assert (result["runs"], result["baseline_runs"]) == (1, 1)


def test_trimmed_log_is_rejected(tmp_path):
    for arm in "ab":
        run_evaluation(tmp_path / arm)
        log = json.loads((path := next((tmp_path / arm).glob("*.json"))).read_text())
        path.write_text(json.dumps(log | {"samples": log["samples"][:5]}))
    with pytest.raises(StudyError, match=r"the 5 samples give .* counts 8 samples"):
        compare_directories(tmp_path)


@solvers.solver
def append_text(text):
    async def solve(state, _generate):
        state.user_prompt.text += text
        return state

    return solve


@pytest.mark.parametrize(
    ("first_options", "second_options", "message"),
    [
        ({}, {"version": 2}, "task version is 0 against 2"),
        ({"setup_solvers": [solvers.system_message("Be brief.")]}, {"setup_solvers": [solvers.system_message("Be exact.")]}, "Be brief.* against .*Be exact"),
        ({"setup_solvers": [append_text("")]}, {"setup_solvers": [append_text(" It is even.")]}, "first example is .* against .*It is even"),
        ({}, {"setup_solvers": [solvers.chain_of_thought()]}, "list of solvers is .* against .*chain_of_thought"),
        ({"epochs": inspect_ai.Epochs(2, "max")}, {"epochs": inspect_ai.Epochs(3, "max")}, "epoch count is 2 against 3"),
        ({"epochs": 2}, {"epochs": inspect_ai.Epochs(2, "max")}, "has `match`, and .* has `match,max`"),
        ({}, {"scorer": scorers.match("any")}, '`location` is .* against "any"'),
    ],
)  # fmt: skip
def test_different_settings_are_rejected(tmp_path, first_options, second_options, message):
    run_evaluation(tmp_path / "a", log_format="eval", **first_options)
    run_evaluation(tmp_path / "b", log_format="eval", **second_options)
    with pytest.raises(StudyError, match=message):
        compare_directories(tmp_path)
