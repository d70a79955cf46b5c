"""Copies of a test example are one unit, in the audit and in the power estimate."""

import re

import numpy as np
import pandas as pd
import pytest

from cnli_study.auditing.copies import find_copies
from cnli_study.auditing.findings import NormalizedTable
from cnli_study.config.corpus import SyntheticSpec
from cnli_study.data.synthetic import generate_synthetic_table
from cnli_study.domain.tasks import NLI
from cnli_study.stats.metrics import get_metric
from cnli_study.stats.power import build_assumed_estimate
from tiny import run_cli, write_study


def generate_texts(count, seed=0, word_count=12):
    word_ids = np.random.default_rng(seed).integers(3_000, size=(count, word_count))
    return [" ".join(f"w{word_id}" for word_id in row) for row in word_ids]


def find_text_copies(texts, groups=None):
    table = pd.DataFrame({"text": texts, "group": groups or range(len(texts))})
    return find_copies(NormalizedTable(table, ["text"]))


@pytest.mark.parametrize("copy_count", [10, 40])
@pytest.mark.parametrize("build_suffix", [lambda index: "." * index, lambda index: f"x{index}"])
def test_copies_are_one_unit(copy_count, build_suffix):
    texts = [
        f"{text} {build_suffix(index)}"
        for text in generate_texts(100)
        for index in range(copy_count)
    ]
    assert find_text_copies(texts) == (np.arange(len(texts)).reshape(100, -1).tolist(), 100)


def test_copies_within_one_group_are_not_listed():
    first, second, third = generate_texts(3)
    texts = [first, first, second, third, third]
    assert find_text_copies(texts, [0, 0, 1, 1, 2]) == ([[3, 4]], 2)


def test_templated_suites_form_no_giant_unit():
    sums = [f"What is {first} plus {second}" for first in range(30) for second in range(30)]
    assert find_text_copies([*sums, sums[5]]) == ([[5, 900]], 900)
    table = generate_synthetic_table(SyntheticSpec(kind="plain", rows=2_000, seed=0))
    copies, unit_count = find_copies(NormalizedTable(table.assign(group=table.index), NLI.inputs))
    assert max(map(len, copies)) < 50
    assert unit_count > 1_000


def test_plan_power_counts_units(project):
    """Four copies of each row leave the power of the distinct rows unchanged."""
    rows = pd.DataFrame({"premise": generate_texts(300), "hypothesis": "It is."})
    rows["label"] = np.resize(NLI.labels, 300)
    copies = pd.concat(rows.assign(premise=rows["premise"] + f" x{index}") for index in range(4))
    power_lines = set()
    for table in (rows, copies):
        table.to_csv("suite.csv", index=False)
        study_file = write_study(suites=[{"name": "test", "data": "suite.csv"}], trials=5)
        power_lines |= {*re.findall("Power:.*", run_cli("plan", study_file, "--no-measure"))}
    (line,) = power_lines
    assert "300 independent examples" in line


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("accuracy", ["1 point", "0.5", "3"]), ("loss", ["0.01", "0.005", "0.03"])],
)
def test_assumed_deviations_use_metric_units(metric, expected):
    _, description = build_assumed_estimate(100, None, "mean", get_metric(metric))
    assert re.findall(r"([\d.]+(?: point)?) (?:between|from)", description) == expected
