"""Test that exports of annotation tools and other programs are read correctly or rejected."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

import cnli_study
from cnli_study.base.errors import StudyError
from cnli_study.config import shorthand
from cnli_study.config.corpus import Corpus
from cnli_study.config.fields import validate_task
from cnli_study.config.load import load_study
from cnli_study.data.corpus import build_corpus
from cnli_study.data.groups import resolve_group_references
from tiny import run_cli

INPUTS = Path(__file__).parent / "inputs"
POLITENESS_TASK = {"inputs": ["text"], "labels": ["polite", "rude"]}
QUESTION_TASK = {"inputs": ["question", "paragraph"], "labels": ["no", "yes"]}
RATING_TASK = {"inputs": ["text"], "labels": [1, 2, 3, 4, 5]}
REVIEWS = [
    {"text": "The lamp gives a warm light", "label": "positive"},
    {"text": "The cord frayed in a month", "label": "negative"},
    {"text": "It looks fine on my desk", "label": "positive"},
]


def load_corpus(path, task="sentiment", **settings):
    entry = shorthand.expand_corpus(
        {"path": str(INPUTS / path), **settings}, Path(), validate_task(task)
    )
    return build_corpus(Corpus.model_validate(entry), [INPUTS / path])


def load_rows(path, task="sentiment", **settings):
    return load_corpus(path, task, **settings)[0]


def write_reviews(tmp_path, rows, suffix=".jsonl"):
    path = tmp_path / f"reviews{suffix}"
    if suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif suffix == ".csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    else:
        pd.DataFrame(rows).to_parquet(path)
    return path


def add_review_column(name, values):
    return [{**row, name: value} for row, value in zip(REVIEWS, values, strict=True)]


def test_split_selects_rows_by_split_column():
    assert len(load_rows("all_splits.csv", POLITENESS_TASK, split="train")) == 4
    assert len(load_rows("all_splits.csv", POLITENESS_TASK, where={"split": ["dev", "test"]})) == 4
    with pytest.raises(StudyError, match=r"`split` mixes training and test rows.*`split: train`"):
        load_rows("all_splits.csv", POLITENESS_TASK)
    with pytest.raises(StudyError, match=r"matches no row.*train, dev, test"):
        load_rows("all_splits.csv", POLITENESS_TASK, split="validation")
    with pytest.raises(StudyError, match="no column `split`"):
        load_rows("label_lists.jsonl", split="train")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("values", "condition", "expected_indexes"),
    [
        (["Books", "toys", " books "], "books", [0, 2]),
        (["a.", "\uff42", "c"], ["a", "b"], [0, 1]),
        ([1, None, 3], 3, [2]),
        ([1, None, 3], None, [1]),
        ([0.2, 0.8, None], {"min": 0.5}, [1]),
        ([2, 3, 10], {"min": 2, "max": 3}, [0, 1]),
        ([True, False, True], True, [0, 2]),
    ],
)
def test_where_matches_value_list_or_range(tmp_path, suffix, values, condition, expected_indexes):
    table = load_rows(
        write_reviews(tmp_path, add_review_column("kind", values), suffix),
        where={"kind": condition},
    )
    assert list(table["text"]) == [REVIEWS[index]["text"] for index in expected_indexes]


def test_where_works_in_cli_and_saved_study(tmp_path):
    file = INPUTS / "binary_annotations.jsonl"
    output = run_cli("audit", file, "--task", "sentiment", "--where", "answer=accept", "--json")
    assert json.loads(output)["rows"] == 3
    corpus = {"path": str(file), "where": {"answer": "accept", "n": {"min": 1}}}
    arms, suites = [{"name": "a", "train": corpus}], [{"name": "s", "data": corpus}]
    settings = {"task": "sentiment", "arms": arms, "suites": suites}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings))
    study = load_study([tmp_path / "study.yaml"])
    (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(study.dump_settings()))
    assert load_study([tmp_path / "resolved.yaml"]).arms == study.arms


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": {"text": {"min": 1}}}, "is not a number"),
        ({"where": {"topic": "x"}}, "no column `topic`"),
        ({"sheet": "Data"}, "`sheet` has no effect"),
        ({"delimiter": ";"}, "`delimiter` has no effect"),
        ({"member": "a.csv"}, "`member` has no effect"),
    ],
)
def test_inapplicable_setting_is_rejected(tmp_path, settings, message):
    with pytest.raises((StudyError, ValueError), match=message):
        load_rows(write_reviews(tmp_path, REVIEWS), edition={"rules": 1}, **settings)


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        (["Train", "train", "VALID"], "mixes training and test"),
        (["accept", "reject", "accept"], "not accepted"),
        (["Approved", "Rejected", ""], "not accepted"),
        (["The lamp gives a cold light", "The cord held for a month", ""], "near duplicates"),
        ([[{"a": 1}], [], None], "lists of objects"),
    ],
)
def test_unused_column_is_rejected_by_content(tmp_path, values, problem):
    path = write_reviews(tmp_path, add_review_column("c7", values))
    with pytest.raises(StudyError, match=rf"`c7` .*{problem}.*`columns: {{c7: null}}`"):
        load_rows(path)
    table, metadata = load_corpus(path, columns={"c7": None})
    assert (len(table), metadata["unread_columns"]) == (3, ["c7"])


@pytest.mark.parametrize(
    "values",
    [
        ["train"] * 3,
        ["accept"] * 3,
        ["train", "bus", "ferry"],
        [row["text"].lower() for row in REVIEWS],
        ["gives a warm light", "frayed in a month", "looks fine on my desk"],
        ["Asked for a second opinion", "Clear case", ""],
        [[], [], []],
    ],
)
def test_harmless_unused_column_is_only_listed(tmp_path, values):
    table, metadata = load_corpus(write_reviews(tmp_path, add_review_column("note", values)))
    assert (len(table), metadata["unread_columns"]) == (3, ["note"])


def test_rejected_annotations_require_where_filter():
    with pytest.raises(StudyError, match=r"`answer`.*where: \{answer: accept\}"):
        load_rows("binary_annotations.jsonl")
    assert len(load_rows("binary_annotations.jsonl", where={"answer": "accept"})) == 3


def test_paired_columns_give_originals_and_edits():
    with pytest.raises(StudyError, match="`counterfactual` contains near duplicates"):
        load_rows("side_by_side.csv")
    columns = {"edit_text": "counterfactual", "edit_label": "counterfactual_label"}
    table = load_rows("side_by_side.csv", columns=columns)
    assert list(table["role"]) == ["seed", "edit"] * 3
    assert list(table.loc[1, ["text", "label"]]) == ["The tent leaked all night", "negative"]


def test_nested_edit_lists_are_expanded():
    with pytest.raises(StudyError, match="`perturbed_questions` contains lists of objects"):
        load_rows("nested_edits.json", QUESTION_TASK, columns={"label": "answer"})
    columns = {
        "label": "answer",
        "edit_question": "perturbed_questions.perturbed_q",
        "edit_label": "perturbed_questions.answer",
    }
    table = load_rows("nested_edits.json", QUESTION_TASK, columns=columns)
    assert table["role"].value_counts().to_dict() == {"edit": 4, "seed": 3}
    assert table["group"].nunique() == 3
    assert list(table.loc[1, ["question", "paragraph", "label"]]) == [
        "does the ferry run in january",
        "The ferry runs daily from May to October.",
        "no",
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_dotted_names_handle_dots_lists_and_nulls(tmp_path, suffix):
    votes = [{"a.b": ["positive"]}, None, {"a.b": []}]
    rows = [
        {"text": review["text"], "v.1": vote} for review, vote in zip(REVIEWS, votes, strict=True)
    ]
    table, metadata = load_corpus(
        write_reviews(tmp_path, rows, suffix), columns={"label": "v.1.a.b"}
    )
    assert (list(table["label"]), metadata["dropped"]) == (["positive"], {"unlabelled": 2})


def test_label_list_allows_at_most_one_item(tmp_path):
    table, metadata = load_corpus("label_lists.jsonl")
    assert list(table["label"]) == ["positive", "negative", "positive"]
    assert metadata["dropped"] == {"unlabelled": 1}
    with pytest.raises(StudyError, match=r"line 1.*label"):
        load_rows(write_reviews(tmp_path, [{"text": "Mixed", "label": ["positive", "negative"]}]))


def test_group_value_may_reference_row_id():
    table = load_rows("seed_pointer.csv", columns={"id": "case_id", "group": "ref_case_id"})
    assert list(table["group"]) == ["0", "0", "0", "1", "1"]


@given(
    st.lists(st.none() | st.integers(0, 7), min_size=8, max_size=8).filter(
        lambda targets: None in targets
    )
)
def test_groups_are_connected_components_of_references(targets):
    edges = [(row, target) for row, target in enumerate(targets) if target is not None]
    graph = coo_matrix(
        ([1] * len(edges), ([source for source, _ in edges], [target for _, target in edges])),
        (8, 8),
    )
    expected = connected_components(graph, directed=False)[1]
    groups = pd.Series(["" if target is None else f"r{target}" for target in targets])
    ids = pd.Series([f"r{row}" for row in range(8)])
    actual = resolve_group_references(groups, ids, pd.Series([0] * 8))
    assert list(pd.factorize(actual.where(actual != "", "ungrouped" + ids))[0]) == list(expected)


def test_boolean_role_column_marks_originals():
    columns = {
        "text": "description",
        "label": "review_majority",
        "group": "original_id",
        "role": "is_original",
    }
    table = load_rows("seed_flag.json", RATING_TASK, columns=columns)
    assert table["role"].value_counts().to_dict() == {"edit": 3, "seed": 2}
    assert table.loc[1, "role"] == "seed"


def test_role_and_group_columns_can_be_ignored(tmp_path):
    with pytest.raises(StudyError, match=re.escape("columns: {role: null}")):
        load_rows("speaker_role.csv")
    assert len(load_rows("speaker_role.csv", columns={"role": None})) == 3
    path = write_reviews(tmp_path, add_review_column("group", ["adults"] * 3))
    assert load_rows(path, columns={"group": None})["group"].nunique() == 3


def test_merged_cell_fills_its_rows(tmp_path):
    table = load_rows("merged_premise.xlsx", "nli")
    assert (len(table), table["group"].nunique(), table["premise"].nunique()) == (5, 2, 2)
    workbook = Workbook()
    for row in [["text", "label"], ["Good", "positive"], ["Fine", None], ["Unsure", None]]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "merged.xlsx")
    assert list(load_rows(tmp_path / "merged.xlsx")["text"]) == ["Good", "Fine"]


def test_spark_backslash_escapes_are_parsed(tmp_path):
    table = load_rows("escaped_quotes.csv")
    assert (len(table), table.loc[0, "text"]) == (3, 'The sign said "fresh" and it was')
    (tmp_path / "one.csv").write_text('text,label\n"A \\"fine\\" day",positive\n')
    assert list(load_rows(tmp_path / "one.csv")["text"]) == ['A "fine" day']
    (tmp_path / "path.csv").write_text('text,label\n"See C:\\, then",positive\n"D:\\",negative\n')
    assert list(load_rows(tmp_path / "path.csv")["text"]) == ["See C:\\, then", "D:\\"]


def test_r_row_names_may_be_text():
    assert len(load_rows("r_named_rows.tsv", "nli")) == 3


def test_audit_accepts_cells_unsupported_by_arrow():
    frame = pd.read_json(INPUTS / "empty_meta.jsonl", lines=True)
    assert cnli_study.audit(frame, task="sentiment")["rows"] == 2
    mixed = pd.DataFrame(add_review_column("note", [1, "two", {"three": 3}]))
    assert cnli_study.audit(mixed, task="sentiment")["rows"] == 3
