"""The checks on runs, through a whole study whose learner is a command."""

import sys
from pathlib import Path

import pytest

from cnli_study.report.conclusion import conclude_across_models
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.stats.metrics import METRICS
from tiny import AUGMENTED, CONTROL, REPORT_TARGETS, load_table, run_study

# The script ignores its seed, and is more accurate with more training rows.
SCRIPT = """
import json, random, sys
job = json.load(open(sys.argv[-1]))
train = open(job["train"]).read()
random.seed(train)
accuracy = 0.95 if len(train.splitlines()) > 60 else 0.6
for name, path in job["suites"].items():
    with open(job["out"] + "/" + name + ".jsonl", "w") as out:
        for row in map(json.loads, open(path)):
            guess = random.choice(["entailment", "neutral", "contradiction"])
            label = row["label"] if random.random() < accuracy else guess
            print(json.dumps({"id": row["id"], "prediction": label}), file=out)
"""


def run_command_study(draws):
    Path("fit.py").write_text(SCRIPT)
    plan = run_study(
        REPORT_TARGETS,
        models=[{"command": [sys.executable, "-S", "fit.py"]}],
        model=None,
        arms=[AUGMENTED, CONTROL | {"size": 45, "draws": draws}],
        suites=[{"name": "test", "data": "test.tsv"}],
        trials=4,
        selection=["in_domain"],
        estimator="mean",
    )
    (row,) = load_table(plan, "contrasts").itertuples()
    return plan, row


def test_command_that_ignores_its_seed_gets_no_verdict(project):
    plan, row = run_command_study(1)
    assert (row.verdict, row.blocked_by) == ("inconclusive", "independent_runs")
    lines = (plan.output_directory / "answer.txt").read_text().splitlines()
    assert lines[0].startswith(
        "There is no verdict on aug against plain on test: the 4 runs of aug"
    )
    assert any(line.startswith("Next: More runs alone would not help. Make") for line in lines)
    checks = load_table(plan, "checks").set_index("check")["outcome"]
    assert (checks["independent_runs"], checks["leakage"]) == ("blocker", "passed")


def test_deterministic_command_is_judged_over_subsamples(project):
    plan, row = run_command_study("per_trial")
    assert row.verdict == "better"
    for name in ("answer.txt", "report.html", "paper/methods.md", "paper/results.tex"):
        text = (plan.output_directory / name).read_text()
        assert "times its rows" in text
        assert "the 4 runs of aug count as 1" in text
    assert "The design follows" in (plan.output_directory / "paper/methods.md").read_text()


def build_model_row(verdict, difference, half_width):
    row = {"verdict": verdict, "difference": difference, "blocked_by": "", "qualifiers": ""}
    row |= {"low_adjusted": difference - half_width, "high_adjusted": difference + half_width}
    row |= {"survives_levelling": ""}
    return ContrastRow(row, METRICS["accuracy"], 0.01, "test", "a", "b", (0.6, 0.5))


@pytest.mark.parametrize(
    ("second_row", "expected"),
    [
        (
            build_model_row("inconclusive", 0.074, 0.08),
            "With first: a does better than b on test; the effect with second does not differ "
            "significantly.",
        ),
        (build_model_row("worse", -0.05, 0.03), "The verdict is not the same with every model."),
        (
            build_model_row("better", 0.05, 0.03),
            "With first and second alike: a does better than b on test.",
        ),
    ],
)
def test_models_disagree_only_if_effects_differ(second_row, expected):
    rows = {"first": build_model_row("better", 0.077, 0.05), "second": second_row}
    assert conclude_across_models(rows) == expected
