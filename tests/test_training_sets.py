"""The arm keys `base`, `size`, `drop`, `max_words` and `max_characters`."""

import pandas as pd
import pytest

from cnli_study.base.errors import StudyError
from cnli_study.plan.preparation import materialize_tables
from tiny import AUGMENTED, build_plan

COLUMNS = ["premise", "hypothesis", "label"]


def build_training_sets(*arms):
    """Map the name of each training set of `arms` to its rows."""
    plan, job_specs = build_plan(arms=list(arms))
    materialize_tables(plan, job_specs, plan.used_tables)
    return {
        train_set.name: pd.read_parquet(plan.get_table_path(train_set.table))
        for train_set in plan.train_sets
    }


def read_data_file(name):
    return pd.read_csv(name, sep="\t")


def to_row_set(table):
    return set(table[COLUMNS].itertuples(index=False))


def test_arms_add_equal_row_counts_to_base(project):
    base = read_data_file("pool.tsv")[:150]
    base.to_csv("base.csv")
    arms = (
        {**AUGMENTED, "base": "base.csv"},
        {"name": "plain", "base": "base.csv", "pool": "pool.tsv", "size": "aug", "draws": 1},
    )
    for table in build_training_sets(*arms).values():
        assert (len(table), table["id"].is_unique) == (150 + 90, True)
        assert to_row_set(table[:150]) == to_row_set(base)
        assert not to_row_set(table[150:]) & to_row_set(base)


def test_originals_in_base_are_not_duplicated(project):
    table = read_data_file("augmented.tsv")
    table[table["role"] == "seed"][COLUMNS].to_csv("base.csv")
    edits = table[table["role"] == "edit"][COLUMNS]
    pd.concat([edits, table[:1][COLUMNS].assign(label="neutral")]).to_csv("edits.csv")
    arm = {"base": "base.csv", "validation": "other.tsv", "drop": "same_as_seed"}
    tables = build_training_sets(
        {"name": "bare", "train": "edits.csv", **arm},
        {"name": "linked", "train": {"path": "edits.csv", "seeds": "base.csv"}, **arm},
    )
    assert [(len(actual), to_row_set(actual)) for actual in tables.values()] == [
        (100, to_row_set(table))
    ] * 2


def test_drop_removes_only_listed_flaws(project):
    table = read_data_file("augmented.tsv")
    copy_of_original = table.loc[[0]].assign(role="edit", label="neutral")
    conflict = table.loc[[6]].assign(label="neutral")
    pd.concat([table, copy_of_original, conflict, table.loc[[12]]]).to_csv("messy.csv")
    flaws = ["duplicates", "conflicting_labels", "same_as_seed"]
    tables = build_training_sets(
        *(
            {"name": f"a{index}", "train": "messy.csv", "validation": "other.tsv", "drop": drop}
            for index, drop in enumerate([*flaws, flaws])
        )
    )
    assert [len(actual) for actual in tables.values()] == [102, 99, 102, 99]
    assert to_row_set(tables["a3"]) == to_row_set(table.drop(6))
    with pytest.raises(StudyError, match="requires original examples"):
        build_training_sets({"name": "a", "train": "pool.tsv", "drop": "same_as_seed"})


def test_arms_cut_to_size_keep_same_originals(project):
    variant = read_data_file("augmented.tsv").sample(frac=1, random_state=0)
    variant.loc[variant["role"] == "edit", "hypothesis"] += " Truly."
    variant.assign(group=variant["group"] + 70).to_csv("variant.csv")
    tables = build_training_sets(
        {**AUGMENTED, "size": 42, "control_pool": "pool.tsv", "draws": 1},
        {"name": "same", "train": "variant.csv", "size": 42},
        {"name": "matched", "train": "variant.csv", "size": "aug"},
    )
    assert [len(actual) for actual in tables.values()] == [42, 42, 9, 42, 42]
    originals = [
        to_row_set(table[table["role"] == "seed"])
        for name, table in tables.items()
        if "control" not in name
    ]
    assert originals == [to_row_set(tables["aug_seed"])] * 4
    with pytest.raises(StudyError, match="requests 95 rows, but `train` has 90"):
        build_training_sets({**AUGMENTED, "size": 95})


def test_pool_length_limits_apply(project):
    def sample_texts(**limit):
        arm = {"name": "a", "pool": "pool.tsv", "size": 60, "draws": 1, **limit}
        table = build_training_sets(arm)["a-0"]
        return table["premise"] + " " + table["hypothesis"]

    assert sample_texts(max_words=14).str.split().str.len().max() == 14
    assert sample_texts().str.split().str.len().max() > 14
    assert sample_texts(max_characters=75).str.len().max() <= 76 < sample_texts().str.len().max()
