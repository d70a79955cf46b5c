"""Test that oversized input is rejected with a clear error, in a process limited to 2 GB."""

import resource
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def write_oversized_parquet(directory):
    text = pa.DictionaryArray.from_arrays(pa.array([0] * 100_000), ["word " * 19_000])
    table = pa.table({"text": text, "label": ["positive"] * len(text)})
    pq.write_table(table, directory / "a.parquet", compression="zstd", store_schema=False)
    return ["audit", "a.parquet", "--task", "sentiment"], "limit"


def write_too_many_labels(directory):
    rows = [f"{arm},1,{index},l{index},l{index}" for arm in "ab" for index in range(30_000)]
    (directory / "a.csv").write_text("\n".join(["arm,run,id,label,prediction", *rows]))
    return [
        "compare",
        "a.csv",
        "--arm",
        "a",
        "--baseline",
        "b",
    ], "distinct labels exceeds the limit of 1,000"


def write_deeply_nested_yaml(directory):
    (directory / "a.yaml").write_text("trials: " + "[" * 2_000 + "]" * 2_000)
    return ["plan", "a.yaml"], "nesting levels"


def write_oversized_integer(directory):
    (directory / "a.jsonl").write_text('{"text": "Fine", "label": ' + "1" * 5_000 + "}")
    return ["audit", "a.jsonl", "--task", "sentiment"], "digits"


@pytest.mark.parametrize(
    "write_input",
    [
        write_oversized_parquet,
        write_too_many_labels,
        write_deeply_nested_yaml,
        write_oversized_integer,
    ],
)
def test_oversized_input_is_rejected(write_input, tmp_path):
    arguments, expected_message = write_input(tmp_path)
    process = subprocess.run(
        [sys.executable, "-m", "cnli_study", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
    )
    assert process.returncode
    assert expected_message in process.stderr
    assert "Traceback" not in process.stderr
