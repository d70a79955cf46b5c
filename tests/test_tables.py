"""Test edit linking, perturbation, subsampling, slicing and the data audit."""

import string
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import OSA

from cnli_study.auditing.file import audit_file
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.config.schema import Suite
from cnli_study.data import sampling
from cnli_study.data.link import link_edits, mark_originals
from cnli_study.data.perturb import add_typo, insert_phrase
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.tasks import NLI
from cnli_study.plan.preparation import materialize_tables
from cnli_study.text.ngrams import count_ngram_types
from tiny import AUGMENTED, CONTROL, TEST, build_plan, run_workflow

HEADER = ["premise", "hypothesis", "label"]
ORIGINALS = pd.DataFrame(
    [
        ["a red car", "it is red", "entailment"],
        ["a red car", "it is a slow old van", "contradiction"],
    ],
    columns=HEADER,
)
EDITS = pd.DataFrame(
    [
        ["a red car", "it is a slow old car", "neutral"],
        ["a blue car", "it is red", "contradiction"],
        ["no relation", "at all", "neutral"],
        ["a red car", "it is red", "neutral"],
    ],
    columns=HEADER,
)


def build_study_tables(**changes):
    """Build the study's tables, and return its plan and a function that reads a table."""
    plan, jobs = build_plan(**changes)
    materialize_tables(plan, jobs, plan.used_tables)
    return plan, lambda table: pd.read_parquet(plan.get_table_path(table))


@given(order=st.permutations(range(6)))
def test_links_do_not_depend_on_row_order(order):
    table = pd.concat([ORIGINALS, EDITS], ignore_index=True).iloc[order].reset_index(drop=True)
    linked, counts = link_edits(mark_originals(table, ORIGINALS, NLI.inputs)[0], NLI.inputs)
    linked = linked.set_axis(order).sort_index()
    assert pd.factorize(linked["group"])[0].tolist() == [0, 1, 1, 0, 2, 0]
    assert linked["edited_side"].tolist() == ["", "", "hypothesis", "premise", "", "neither"]
    assert linked["edit_size"].tolist() == [-1, -1, 1, 1, -1, 0]
    assert counts == {"one_seed": 1, "several_seeds": 1, "same_as_seed": 1, "unlinked": 1}


def test_required_originals_are_added_to_edits():
    table, counts = mark_originals(EDITS.iloc[[1]], ORIGINALS, NLI.inputs)
    assert table[table["role"] == "seed"][HEADER].equals(ORIGINALS.iloc[[0]].set_axis([1]))
    assert counts == {"seeds_added": 1, "seeds_unused": 1}


def test_group_column_links_edits_of_both_inputs():
    table = pd.concat([ORIGINALS, EDITS.iloc[[2]]]).assign(
        role=["seed", "seed", "edit"], group=[*"xyy"]
    )
    linked, _ = link_edits(table.reset_index(drop=True), NLI.inputs)
    assert (linked["group"][2], linked["edited_side"][2]) == (linked["group"][1], "both")


def test_paired_rows_share_one_original(tmp_path):
    (tmp_path / "a.csv").write_text(
        "premise,hypothesis,label,p2,y2\na,b,neutral,c,entailment\na,b,neutral,d d,contradiction\n"
    )
    columns = {"edit_premise": "p2", "edit_label": "y2"}
    result = audit_file(str(tmp_path / "a.csv"), {"columns": columns}, [], NLI)
    assert [result[key] for key in ("rows", "seeds", "edits", "groups")] == [3, 1, 2, 1]
    assert result["labels"] == {"entailment": 1, "neutral": 1, "contradiction": 1}


def test_audit_counts_data_problems(tmp_path):
    rows = "a,b,neutral\na,b,neutral\na,b,entailment\n,c,neutral\nd,e,-\n"
    (tmp_path / "a.csv").write_text("premise,hypothesis,label\n" + rows)
    result = audit_file(str(tmp_path / "a.csv"), {}, [], NLI)
    count_keys = ("rows", "dropped", "duplicates", "conflicting_pairs", "empty_text")
    assert [result[key] for key in count_keys] == [4, 1, 1, 1, 1]
    assert "75% of the labels are neutral" in result["findings"]


@given(st.lists(st.tuples(*[st.text("abAB .,'é", max_size=20)] * 2), min_size=1, max_size=8))
def test_ngram_types_match_reference_count(pairs):
    sentences = [
        "".join(
            character for character in text.lower() if character not in string.punctuation
        ).split()
        for pair in pairs
        for text in pair
    ]
    expected = {
        order: len(
            {
                tuple(tokens[start : start + order])
                for tokens in sentences
                for start in range(len(tokens) - order + 1)
            }
        )
        for order in (1, 2, 3, 4)
    }
    assert count_ngram_types(pd.DataFrame(pairs, columns=HEADER[:2]), NLI.inputs) == expected


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("It rains.", "It rains and X ."),
        ("Why? No.", "Why and X ?"),
        ("so", "so and X"),
        ("so ", "so  and X"),
        (".5 m", "and X ."),
    ],
)
def test_tautology_is_inserted_before_first_terminator(sentence, expected):
    assert insert_phrase(sentence, " and X") == expected


@given(st.text("abcXY .", min_size=1).filter(lambda text: text.strip(" .")), st.integers(0, 99))
def test_typo_is_one_transposition_or_substitution(sentence, seed):
    assert OSA.distance(sentence, add_typo(sentence, seed, "id")) == 1
    assert len(add_typo(sentence, seed, "id")) == len(sentence)


def test_subsample_keeps_groups_and_omits_excluded_rows():
    pool = pd.DataFrame({"id": range(90), "group": [row // 3 for row in range(90)]}).astype(str)
    pool = pool.assign(premise="P " + pool["group"], hypothesis=pool["id"])
    excluded = pool.iloc[:30].assign(premise=lambda table: table["premise"].str.lower() + ".")
    subsample = sampling.subsample_pool(pool, [excluded], 31, "group", 0, 0, NLI.inputs)
    assert sorted(subsample["group"].value_counts()) == [1] + [3] * 10
    assert subsample.index.min() >= 30
    assert sampling.subsample_pool(pool, [], 30, "row", 0, 0, NLI.inputs)["group"].nunique() > 15
    with pytest.raises(StudyError, match="61 rows from a pool that has 60"):
        sampling.subsample_pool(pool, [excluded], 61, "group", 0, 0, NLI.inputs)


def test_sizes_are_matched_after_group_holdout(project):
    plan, read_rows = build_study_tables(
        arms=[{**AUGMENTED, "control_pool": "pool.tsv", "draws": 1}]
    )
    (train, validation), (control, control_validation), (originals, original_validation) = (
        (read_rows(train_set.table), read_rows(train_set.validation))
        for train_set in plan.train_sets
    )
    tables = (train, validation, control, originals, original_validation)
    assert [len(table) for table in tables] == [90, 10, 90, 18, 2]
    assert not set(train["group"]) & set(validation["group"])
    assert not set(control["premise"]) & set(control_validation["premise"])
    assert set(originals["group"]) == set(train["group"])


def test_seeds_subset_requires_marked_originals(project):
    with pytest.raises(StudyError, match="none are marked"):
        build_study_tables(arms=[{"name": "a", "train": "pool.tsv", "subset": "seeds"}])


def test_leakage_stops_study_unless_allowed(project):
    test = pd.read_csv("test.tsv", sep="\t")
    leaked_rows = pd.read_csv("augmented.tsv", sep="\t")[HEADER].head(30).assign(category="x")
    leaked_rows["premise"] = leaked_rows["premise"].str.upper()
    pd.concat([test, leaked_rows]).to_csv("test.tsv", sep="\t", index=False)
    with pytest.raises(StudyError, match=r"Leakage: \d+ pairs of the suite test .*allow_leakage"):
        build_study_tables()
        run_workflow("audit")
    build_study_tables(allow_leakage=True)
    run_workflow("audit")
    assert "of test in the training data of aug" in " ".join(
        read_json(Path("results/tiny/audit.json"))["warnings"]
    )


def test_audit_reports_identical_arms_and_single_label_selection(project):
    pd.read_csv("test.tsv", sep="\t").sort_values("label").to_csv("test.tsv", sep="\t", index=False)
    arms = [AUGMENTED, {**AUGMENTED, "name": "twin"}, CONTROL]
    selection = {
        "selection": ["in_domain", "on_suite"],
        "select_on": ["test"],
        "selection_rows": 20,
    }
    build_study_tables(arms=arms, **selection)
    run_workflow("audit")
    audit = read_json(Path("results/tiny/audit.json"))
    assert audit["same_data"] == [["aug", "twin"]]
    assert any("selected on one label of test" in warning for warning in audit["warnings"])
    plan, read_rows = build_study_tables(suites=[{**TEST, "sample": 100}], **selection)
    selection_rows = read_rows(plan.selection_tables["test"])
    assert (
        selection_rows["label"].nunique(),
        sorted(selection_rows["category"].value_counts()),
    ) == (3, [6, 7, 7])


def test_ambiguous_slice_names_include_column():
    table = pd.DataFrame({"a": ["yes", "all", ""], "b": ["no", "yes", "yes"]})
    suite = Suite(name="s", data={"synthetic": {"kind": "plain", "rows": 5}}, slices=["a", "b"])
    assert {name: mask.tolist() for name, mask in compute_slice_masks(table, suite).items()} == {
        "all": [True, True, True],
        "a=yes": [True, False, False],
        "a=all": [False, True, False],
        "no": [True, False, False],
        "b=yes": [False, True, True],
    }
