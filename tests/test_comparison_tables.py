"""Test how `compare` reads class names, decimal commas and the examples' text from a table."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cnli_study.base.errors import StudyError
from cnli_study.comparing.table import read_comparison_table
from cnli_study.domain.tasks import NLI
from test_reading import INPUTS
from tiny import run_cli


def read_table(path, label_mapping=None, **columns):
    return read_comparison_table(path, columns, label_mapping or {}, NLI)


def build_runs(**columns):
    """Return two runs of each of the arms `a` and `b`, with one value of `columns` per example."""
    examples = pd.DataFrame(columns).rename_axis("id").reset_index()
    runs = [examples.assign(arm=arm, run=run) for arm in "ab" for run in range(2)]
    return pd.concat(runs, ignore_index=True)


def test_class_names_apply_to_predictions():
    path = INPUTS / "class_label_predictions.parquet"
    output = run_cli("compare", path, "--arm", "mine", "--baseline", "control")
    rows = pd.read_parquet(path)
    accuracies = (rows["label"] == rows["prediction"]).groupby(rows["arm"]).mean()
    assert accuracies.round(4).to_dict() == {"mine": 0.8778, "control": 0.5889}
    assert "0.8778" in output
    assert "0.5889" in output


def write_class_label_file(path, rows, column, class_names):
    features = {column: {"names": class_names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pandas(rows).replace_schema_metadata(metadata), path)
    return path


@pytest.mark.parametrize("column", ["label", "prediction"])
def test_class_names_apply_to_the_other_column_and_to_logits(tmp_path, column):
    rows = build_runs(label=[0, 1], prediction=[1, 1], logit_0=0.5, logit_1=1.5)
    table = read_table(
        write_class_label_file(tmp_path / "a.parquet", rows, column, ["ham", "spam"])
    )
    columns = ["label", "prediction", "logit_ham", "logit_spam"]
    assert table.loc[0, columns].tolist() == ["ham", "spam", 0.5, 1.5]


def test_label_mapping_takes_precedence_over_class_names(tmp_path):
    rows = build_runs(label=[0, 1], prediction=[1, 0])
    path = write_class_label_file(tmp_path / "a.parquet", rows, "label", ["ham", "spam"])
    assert read_table(path, {"0": "spam", "1": "ham"})["prediction"][:2].tolist() == ["1", "0"]


@pytest.mark.parametrize("predictions", [[0, 1, 2], [1, 2, 3]])
def test_numeric_class_names_are_distinguished_from_indexes(tmp_path, predictions):
    rows = build_runs(label=[0, 1, 2], prediction=predictions)
    table = read_table(write_class_label_file(tmp_path / "a.parquet", rows, "label", [*"123"]))
    assert table["prediction"].tolist() == table["label"].tolist()


def test_decimal_commas_give_the_same_result(tmp_path):
    rows = build_runs(score=np.zeros(30))
    rows["score"] = np.random.default_rng(0).random(len(rows)).round(3)
    rows.to_csv(tmp_path / "clean.csv", index=False)
    rows.to_csv(tmp_path / "commas.csv", index=False, sep=";", decimal=",")
    expected, actual = (
        run_cli("compare", tmp_path / name, "--arm", "a", "--baseline", "b", "--json")
        for name in ("clean.csv", "commas.csv")
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("delimiter", "texts", "expected"),
    [
        (";", ["2,314", "1,500"], [2.314, 1.5]),
        (";", ["1.234,5", "\u22121,5E-2", "1\u00a0234,5"], [1234.5, -0.015, 1234.5]),
        (";", ["1.234", "2"], [1.234, 2]),
        (",", ["-2,117.1", "\uff10\uff0e\uff15"], [-2117.1, 0.5]),
        (",", ["0,5", "1,234"], [0.5, 1.234]),
        ("\t", ["1,234", "987"], "ambiguous"),
        (";", ["1,234", "0.5"], "ambiguous"),
        (";", ["1.234", "0,5"], "ambiguous"),
        (";", ["1,234,567", "0,5"], "not a finite number"),
    ],
)
def test_decimal_separator_is_inferred_or_rejected(tmp_path, delimiter, texts, expected):
    build_runs(score=texts).to_csv(path := tmp_path / "a.csv", index=False, sep=delimiter)
    if isinstance(expected, str):
        with pytest.raises(StudyError, match=expected):
            read_table(path)
    else:
        assert read_table(path)["score"].tolist() == 4 * expected


def test_logits_may_have_decimal_commas(tmp_path):
    rows = build_runs(label=["x", "y"], prediction="x", logit_x=[0.25, -1.5], logit_y=0.0)
    rows.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    assert read_table(tmp_path / "a.csv")["logit_x"].tolist() == rows["logit_x"].tolist()


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Question": ["1 + 2?", "1+2", "1 - 2", None, None]}, [0, 0, 1, 2, 3]),
        ({"premise": ["a", "A.", "a"], "hypothesis": ["b", "b", "c"]}, [0, 0, 1]),
        ({"question": ["a", "a", "a", "b"], "choices": [["x"], ["x"], ["y"], ["y"]]}, [0, 0, 1, 2]),
        ({"prompt": [[{"content": "a"}], [{"content": "A"}], "x" * 200_000]}, [0, 0, 1]),
    ],
)
def test_copies_of_an_example_have_one_digest(tmp_path, columns, expected):
    build_runs(**columns, score=1).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    digests = read_table(tmp_path / "a.jsonl")["content_digest"]
    assert (digests.dtype, pd.factorize(digests)[0].tolist()) == ("category", 4 * expected)


def test_outputs_constants_and_ignored_columns_give_no_digest(tmp_path):
    rows = build_runs(prompt="template", question=["a", "b"], context=["c", "d"], score=1)
    rows.assign(text=rows["arm"]).to_csv(tmp_path / "a.csv", index=False)
    assert read_table(tmp_path / "a.csv")["content_digest"].nunique() == 2
    assert "content_digest" not in read_table(tmp_path / "a.csv", question=None)
