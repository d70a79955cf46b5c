"""Test that a row within a prompt template counts as leakage, and that a common phrase does not."""

import random

import pandas as pd
import pytest

from cnli_study.auditing.findings import NormalizedTable
from cnli_study.auditing.leakage import SuiteSample, find_leaked_example, measure_leakage
from cnli_study.config.corpus import SyntheticSpec
from cnli_study.data.synthetic import generate_synthetic_table
from cnli_study.text.containment import find_containments

TEMPLATES = ["Classify this: {}", "{} Answer in one word.", "Read it. " * 40 + "[{}] Label:"]


def generate_texts(count, word_count, seed=0, vocabulary_size=500):
    rng = random.Random(seed)
    words = [f"w{index}" for index in range(vocabulary_size)]
    return [" ".join(rng.choices(words, k=word_count)) for _ in range(count)]


def build_table(**columns):
    table = pd.DataFrame(columns)
    return NormalizedTable(table.assign(group=table.index), list(columns))


def measure_suite(train, suite):
    return measure_leakage(train, {"suite": SuiteSample(suite)})["suite"]


@pytest.mark.parametrize("template", TEMPLATES, ids=["prefix", "suffix", "long"])
@pytest.mark.parametrize("is_suite_wrapped", [False, True])
def test_wrapped_rows_are_near_copies(template, is_suite_wrapped):
    texts = generate_texts(100, 6)
    train_texts, suite_texts = texts[:70], texts[60:]
    (suite_texts if is_suite_wrapped else train_texts)[:] = map(
        template.format, suite_texts if is_suite_wrapped else train_texts
    )
    train, suite = build_table(text=train_texts), build_table(text=suite_texts)
    matches = find_containments([*suite.input_tuples], [*train.input_tuples])
    assert matches == [{index} if index < 70 else set() for index in range(60, 100)]
    assert measure_suite(train, suite)["share"] == 0.25
    assert find_leaked_example(train, suite) in [*suite.input_tuples][:10]


def test_all_inputs_must_occur_disjointly_in_one_row():
    targets = [("premise a b c d hypothesis e f", "answer now"), ("x y z", "g h")]
    queries = [("a b c d", "e f"), ("a b c d", "g h"), ("a b c d", "c d"), ("a b", "e f")]
    assert find_containments(queries, targets) == [{0}, set(), set(), set()]


def test_common_phrase_in_long_suite_row_is_not_a_copy():
    reviews = [f"{text} one of the best films" for text in generate_texts(20, 30)]
    train = build_table(text=["One of the best films", *generate_texts(20, 6, seed=1)])
    assert measure_suite(train, build_table(text=reviews))["share"] == 0


def test_search_equals_exhaustive_substring_search():
    queries, targets = generate_texts(200, 6, 0, 4), generate_texts(200, 20, 1, 4)
    expected = [{index for index, text in enumerate(targets) if query in text} for query in queries]
    assert any(expected)
    assert find_containments([*zip(queries)], [*zip(targets)]) == expected


def test_chance_containments_raise_chance_rate():
    texts = [
        text
        for word_count in (5, 9, 14, 20)
        for text in dict.fromkeys(generate_texts(60, word_count, word_count, 4))
    ]
    measurement = measure_suite(build_table(text=texts[::2]), build_table(text=texts[1::2]))
    assert 0.1 < measurement["share"] < 0.05 + 2 * measurement["chance"]


@pytest.mark.parametrize("kind", ["plain", "stress", "diagnostic"])
def test_synthetic_corpora_have_no_containments(kind):
    train, suite = (
        NormalizedTable(generate_synthetic_table(spec), ["premise", "hypothesis"])
        for spec in (
            SyntheticSpec(kind="augmented", rows=500, seed=0),
            SyntheticSpec(kind=kind, rows=200, seed=1),
        )
    )
    assert not any(find_containments([*suite.input_tuples], [*train.input_tuples]))
