"""The CLI commands `init`, `plan`, `audit` and `compare`."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cnli_study.base.errors import StudyError
from cnli_study.base.package import __version__
from cnli_study.config.load import load_study
from cnli_study.console.launch import build_snakemake_command
from cnli_study.domain.contamination import find_seen_corpora
from cnli_study.domain.tasks import NLI
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import materialize_tables
from tiny import AUGMENTED, run_cli, write_study

INPUTS = Path(__file__).parent / "inputs"


def test_help_and_version():
    assert run_cli("--version") == f"cnli-study {__version__}\n"
    assert {"init", "plan", "run", "audit", "compare"} <= set(run_cli("--help").split())


def test_init_writes_valid_study_without_overwriting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("init", "new directory")
    study = load_study([Path("new directory/study.yaml")])
    plan = Plan(study)
    materialize_tables(plan, JobSpecs(plan, study), plan.used_tables)
    row_counts = [
        len(pd.read_parquet(plan.get_table_path(train_set.table))) for train_set in plan.train_sets
    ]
    assert row_counts == [360] * 5 + [72]
    assert (study.estimator, len(plan.runs)) == ("mean", 12)
    assert find_seen_corpora({"model": study.model}, ["mnli_dev", "cnli_test"]) == []
    with pytest.raises(StudyError, match="nothing was written"):
        run_cli("init", "new directory")


def test_plan_estimates_paper_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_cli("plan", "paper", "--no-measure")
    batch_sizes = [trial.batch_size for trial in Plan(load_study()).trials]
    expected_step_count = sum(
        6 * (8330 * 20 // batch_size) + 1666 * 20 // batch_size for batch_size in batch_sizes
    )
    assert "140 (7 training sets x 20 trials)" in output
    assert f"{expected_step_count:,}" in output
    assert 70 < float(re.search(r"up to ([\d.]+) GB", output)[1]) < 250
    assert "studies/small.yaml" in output


def test_plan_reads_local_files_and_benchmarks_model(project):
    output = run_cli("plan", write_study())
    assert "plain-0: 90 rows" in output
    assert re.search(r"Steps: +36\n", output)
    assert re.search(r"about \d+ minutes? on cpu.*estimate", output)


def test_audit_reports_counts_and_overlap():
    label_mapping = "0=entailment,1=neutral,2=contradiction"
    arguments = [
        INPUTS / "integer_labels.csv",
        "--labels",
        label_mapping,
        "--against",
        INPUTS / "clean.tsv",
    ]
    result = json.loads(run_cli("audit", *arguments, "--json"))
    assert (result["rows"], result["dropped"]) == (6, 0)
    assert result["labels"] == dict.fromkeys(NLI.labels, 2)
    assert list(result["ngrams"]) == ["1", "2", "3", "4"]
    assert "clean.tsv: the same data" in run_cli("audit", *arguments)
    with pytest.raises(StudyError, match="`quoting`: must be 'csv', 'backslash' or 'none'"):
        run_cli("audit", INPUTS / "clean.tsv", "--quoting", "maybe")


@pytest.fixture
def prediction_table():
    """Return five runs per arm on 300 examples. Arm `a` has 80% accuracy, and `b` has 60%."""
    rng = np.random.default_rng(0)
    gold = rng.integers(3, size=300)
    labels = np.array(NLI.labels)
    return pd.concat(
        [
            pd.DataFrame({"id": range(300), "label": labels[gold]}).assign(
                arm=arm,
                train_set=arm,
                run=run,
                group=np.arange(300) // 3,
                prediction=labels[(gold + (rng.random(300) > accuracy)) % 3],
            )
            for arm, accuracy in (("a", 0.8), ("b", 0.6))
            for run in range(5)
        ],
        ignore_index=True,
    )


def run_compare(tmp_path, table, *options, file_name="p.csv"):
    """Write `table` to a file, and return the parsed output of `compare --json` on it."""
    path = tmp_path / file_name
    if "parquet" in file_name:
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False)
    return json.loads(run_cli("compare", path, "--arm", "a", "--baseline", "b", "--json", *options))


def test_compare_reports_difference_and_verdict(tmp_path, prediction_table):
    table = prediction_table
    result = run_compare(tmp_path, table)
    accuracies = (
        (table["label"] == table["prediction"]).groupby([table["arm"], table["run"]]).mean()
    )
    assert result["difference"] == pytest.approx(accuracies["a"].mean() - accuracies["b"].mean())
    assert (result["verdict"], result["groups"]) == ("better", 100)
    assert result["low"] < 0.2 < result["high"]
    reformatted_table = (
        table.sample(frac=1, random_state=0)
        .assign(prediction=lambda frame: frame["prediction"].str.upper())
        .rename(columns=str.title)
    )
    assert run_compare(tmp_path, reformatted_table, file_name="p.parquet") == result
    assert run_compare(tmp_path, table, "--margin", "0.5")["verdict"] == "equivalent"
    assert result["notices"] == []
    single_run_result = run_compare(tmp_path, table[table["run"] == 0].drop(columns="group"))
    assert (single_run_result["verdict"], single_run_result["groups"]) == ("inconclusive", 300)


@pytest.mark.parametrize(
    ("corrupt_table", "expected_message"),
    [
        (lambda table: table.drop(index=307), "run a/a/1 is missing 1 example ids that other runs have, such as `7`"),
        (lambda table: pd.concat([table, table.iloc[[5]]]), "has the id `5` twice"),
        (lambda table: table.assign(label=table["label"].mask((table.index == 9), "neutral").mask(table.index == 309, "c")), "id `9` has the gold label"),
        (lambda table: table.assign(group=table["group"].mask(table.index == 4, 99)), "id `4` has the group"),
        (lambda table: table.assign(prediction=1), "such as `1`, are not among the labels"),
        (lambda table: table.assign(label=table["label"].mask(table.index == 2)), "line 4: the label is empty"),
        (lambda table: table.drop(columns="run"), "no run column"),
        (lambda table: table[table["arm"] == "a"], "Name two of the arms"),
    ],
)  # fmt: skip
def test_compare_rejects_invalid_table(tmp_path, prediction_table, corrupt_table, expected_message):
    with pytest.raises(StudyError, match=re.escape(expected_message)):
        run_compare(tmp_path, corrupt_table(prediction_table))


def test_part_option_merges_into_config_option():
    command = build_snakemake_command("demo", ["--config", "trials=4", "-n"], part="1/2")
    assert command[-4:] == ["--config", "part=1/2", "trials=4", "-n"]
    with pytest.raises(StudyError, match="K from 1 to N"):
        load_study(overrides={"part": "3/2"})


def test_plan_matches_size_of_undownloaded_control(project):
    """A control that is not downloaded yet takes its size from the local arm's counted rows."""
    control = {"like": "snli", "size": "aug", "draws": 1}
    arms = [{**arm, "base": "other.tsv"} for arm in (AUGMENTED, control)]
    output = run_cli("plan", write_study(arms=arms), "--no-measure")
    arm_row_count, control_row_count = re.findall(r"(?:aug|snli-0): (\d+) rows", output)
    assert arm_row_count == control_row_count
    assert "its rows" not in output
    arms[1]["size"] = 32
    assert "with 1.9 times its rows" in run_cli("plan", write_study(arms=arms), "--no-measure")
