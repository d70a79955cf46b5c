"""Test which texts count as copies for leakage, exclusion and grouping."""

import json
import re
from itertools import product

import pandas as pd
import pytest

from cnli_study.auditing.findings import NormalizedTable
from cnli_study.auditing.leakage import SuiteSample, measure_leakage
from cnli_study.base.files import compute_seeded_rank
from cnli_study.data.sampling import exclude_rows, sample_fraction, split_holdout
from cnli_study.domain.tasks import Task
from cnli_study.text.words import normalize_text
from test_reading import INPUTS
from tiny import run_cli

TASK = Task(("question",), (), "answer")


def build_table(questions):
    groups = list(map(str, range(len(questions))))
    return pd.DataFrame({"question": questions, "label": "", "group": groups, "role": ""})


@pytest.mark.parametrize(
    "texts",
    [
        [f"17 {operator} 2" for operator in [*"+-*/^%=<>:\u00d7\u00f7\u2260", "!=", "<=", "**", "- -", ""]],
        ["It is -5.", "It is 5.", "It is +5.", "It is .5.", "It is $5.", "It is \u20ac5.", "It is 5%."],
        ["(2 + 3) * 4", "2 + 3 * 4", "2 + (3 * 4)"],
        ["x - y", "x + y", "-x + y", "x y", "-a + y", "a + y", "-sin(x)", "sin(x)"],
        ["2\u00b3", "23", "2.3", "2 3"],
        ["5! + 1", "5 + 1", "if (!done)", "if (done)", "a && b", "a || b"],
        ["f(x) = 2", "f'(x) = 2", "f''(x) = 2"],
        ["C", "C++", "C#", "C-"],
        ["Ok", "Ok :)", "Ok :(", "Ok \U0001f600", "Ok \U0001f621", "Ok \u2764\ufe0f", "Ok \u2639\ufe0f"],
    ],
)  # fmt: skip
def test_operators_signs_and_emoji_distinguish_texts(texts):
    assert len({*map(normalize_text, texts)}) == len(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["Compute 17 - 2.", "compute 17-2", "COMPUTE  17 \u2212 2!!", "Compute: 17 \u2013 2\u2026", "Compute 17 -2 ..."],
        ["A well-known film - a classic.", "a well known film, a classic", "A well\u2011known film\u2014a classic?!"],
        ["He said \"it's 5\".", "he said \u201cit\u2019s 5\u201d", "He said ``it\u00b4s 5''", "He said \u201eit's 5\u201c!"],
        ["f'(x) = 2", "F\u2019(x)=2."],
        ["Plan 'b'(old)", "Plan b (old)"],
        ["Love it \u2764\ufe0f", "love it\u2764!", "Love it... \u2764."],
        ["Wait... 5 more", "Wait...5 more", "Wait\u20265 more", "Wait. 5 more"],
    ],
)  # fmt: skip
def test_case_spacing_and_sentence_punctuation_are_ignored(texts):
    assert len({*map(normalize_text, texts)}) == 1


def test_different_operators_are_not_shared_pairs():
    output = run_cli(
        "audit", INPUTS / "operators_train.jsonl", "--task", "{inputs: [question], target: answer}",
        "--against", INPUTS / "operators_test.jsonl", "--json",
    )  # fmt: skip
    assert [overlap["pairs"] for overlap in json.loads(output)["against"].values()] == [0]


@pytest.mark.parametrize("template", ["Compute {}.", "What is the value of {}?"])
def test_different_operators_are_not_leakage(template):
    def build_questions(operator, suffix=""):
        formulas = [f"{100 + index} {operator} {index}" for index in range(20)]
        questions = [template.format(formula) + suffix for formula in formulas]
        return NormalizedTable(build_table(questions), TASK.inputs)

    def measure_copies(train, suite):
        measurement = measure_leakage(train, {"suite": SuiteSample(suite)})["suite"]
        return measurement["exact"], measurement["share"]

    assert measure_copies(build_questions("+"), build_questions("-")) == (0, 0)
    assert measure_copies(build_questions("+"), build_questions("+", "!!")) == (20, 1)
    assert measure_copies(build_questions("+", " Be brief"), build_questions("+", " Be kind")) == (
        0,
        1,
    )


def test_exclusion_compares_every_input():
    table = pd.DataFrame({"passage": "p", "question": "q", "answer": ["x + 1", "x - 1", "y"]})
    remaining = exclude_rows(table, table[:1], inputs=list(table))
    assert remaining["answer"].tolist() == ["x - 1", "y"]


def test_subsample_order_depends_only_on_words():
    """Stored runs were trained on subsamples in this order."""
    questions = [f"Rated {index}/10 <br /> (twice)" for index in range(50)]
    expected = sorted(
        questions,
        key=lambda text: compute_seeded_rank(
            "fraction", 3, " ".join(re.findall(r"\w+", text.lower()))
        ),
    )
    sample = sample_fraction(build_table(questions), 0.2, 3, TASK.inputs)
    assert {*sample["question"]} == {*expected[:10]}


def test_texts_without_words_are_held_out_separately():
    table = build_table(["".join(brackets) for brackets in product("([])", repeat=3)])
    assert len(split_holdout(table, 0.25, "validation", 0, TASK.inputs)) == 16
