"""Test the file layouts of released corpora and of other programs, including non-Latin scripts."""

import json
import re
import unicodedata
import zipfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnli_study.auditing.file import audit_file
from cnli_study.base.errors import StudyError
from cnli_study.data.link import compute_edit_size, link_edits
from cnli_study.domain.tasks import NLI
from cnli_study.text.words import normalize_text, normalize_words, split_words
from test_reading import CSV_HEADER, HEADER, INPUTS, ROWS, read_rows, write_file, write_xlsx
from tiny import run_cli

NESTED_COLUMNS = {
    "premise": "example.premise",
    "hypothesis": "example.hypothesis",
    "label": "majority_label",
}
EXPECTED_ROWS = [
    line.split("\t") for line in (INPUTS / "short_names.tsv").read_text().splitlines()[1:]
]
NUMBERED_COLUMNS = dict(zip(HEADER, "123", strict=True))


def run_audit(name, *options):
    return json.loads(run_cli("audit", INPUTS / name, *options, "--json"))


@pytest.mark.parametrize(
    ("name", "columns"),
    [("sick_names.txt", {}), ("short_names.tsv", {}), ("r_row_names.tsv", {}), ("r_na_label.csv", {}), ("nested_json.jsonl", NESTED_COLUMNS)],
)  # fmt: skip
def test_released_layouts_give_same_rows(name, columns):
    assert read_rows(INPUTS / name, columns=columns) == EXPECTED_ROWS


def test_dropped_rows_are_counted_by_cause():
    assert run_audit("r_na_label.csv")["dropped_by_cause"] == {"unlabelled": 1}
    result = run_audit(
        "empty_edit.csv", "--columns", "edit_hypothesis=new_hypothesis,edit_label=new_label"
    )
    assert (result["rows"], result["dropped_by_cause"]) == (9, {"edit_without_text": 3})


def test_unmapped_edit_column_is_named_in_error():
    with pytest.raises(StudyError, match="`contrast text`"):
        run_audit("contrast_columns.csv")


def test_column_mapping_applies_to_matching_against_files():
    other_paths = [INPUTS / "against_columns_other.tsv", INPUTS / "short_names.tsv"]
    options = [argument for path in other_paths for argument in ("--against", path)]
    result = run_audit(
        "against_columns.tsv", "--columns", "premise=story,hypothesis=claim", *options
    )
    assert [overlap["pairs"] for overlap in result["against"].values()] == [2, 6]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.tsv", "A cat sits.\tIt sits.\tentailment\n\nA dog runs.\tIt flies.\tcontradiction\n", NUMBERED_COLUMNS),
        ("a.csv", "entailment;A cat sits.;It sits.\ncontradiction;A dog runs.;It flies.", {"label": "0", "premise": "1", "hypothesis": "2"}),
        ("a.csv", CSV_HEADER + "A cat sits.,It sits.,entailment\nA dog runs.,It flies.,contradiction", NUMBERED_COLUMNS),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)), NUMBERED_COLUMNS),
        ("a.jsonl", "\n".join(json.dumps({"pair": row[:2], "label": row[2]}) for row in ROWS), {"premise": "pair.0", "hypothesis": "pair.1"}),
        ("a.txt", '"premise" "hypothesis" "label"\n"x" "A cat sits." "It sits." "entailment"\n"y" "A dog runs." "It flies." "contradiction"\n', {}),
    ],
)  # fmt: skip
def test_headerless_list_and_r_layouts_are_read(tmp_path, name, content, columns):
    assert read_rows(write_file(tmp_path, name, content), columns=columns) == ROWS


def test_headerless_workbook_is_read(tmp_path):
    assert read_rows(write_xlsx(tmp_path / "a.xlsx", ROWS), columns=NUMBERED_COLUMNS) == ROWS


def test_r_escaped_quotes_and_na_text_are_kept(tmp_path):
    content = '"premise"\t"hypothesis"\t"label"\n"1"\t"A \\"shut\\" door."\tNA\t"neutral"\n'
    assert read_rows(write_file(tmp_path, "a.tsv", content)) == [
        ['A "shut" door.', "NA", "neutral"]
    ]


def test_zip_requires_one_data_file_or_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(INPUTS / "clean.tsv", "corpus/train.tsv")
        for name in ("corpus/README.txt", "__MACOSX/corpus/._train.tsv"):
            archive.writestr(name, "Not data.")
    assert read_rows(tmp_path / "a.zip") == read_rows(INPUTS / "clean.tsv")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("test.csv", CSV_HEADER + "a,b,maybe\n")
    with pytest.raises(StudyError, match=r"contains 2 data files.*`member`"):
        read_rows(tmp_path / "a.zip")
    with pytest.raises(StudyError, match=r"a\.zip, line 2"):
        run_cli("audit", tmp_path / "a.zip", "--member", "test.csv")


def test_label_n_is_ambiguous_without_other_initials(tmp_path):
    path = write_file(tmp_path, "a.csv", CSV_HEADER + "a,b,Y\nc,d,N\n")
    with pytest.raises(StudyError, match="`N` is ambiguous and may not mean neutral"):
        read_rows(path, labels={"Y": "entailment"})
    assert (
        read_rows(path, labels={"Y": "entailment", "N": "contradiction"})[1][2] == "contradiction"
    )
    assert (
        read_rows(write_file(tmp_path, "b.csv", CSV_HEADER + "a,b,E\nc,d,N\n"))[1][2] == "neutral"
    )


def test_ambiguous_label_column_error_suggests_gold(tmp_path):
    with pytest.raises(StudyError, match=re.escape("columns: {label: gold}")):
        read_rows(
            write_file(tmp_path, "a.csv", "premise,hypothesis,label,gold\na,b,neutral,neutral\n")
        )


def test_vowel_signs_distinguish_words():
    result = run_audit("vowel_signs.tsv", "--against", INPUTS / "vowel_signs_other.tsv")
    assert [overlap["pairs"] for overlap in result["against"].values()] == [0]
    assert normalize_text("அவன் வந்தான்") != normalize_text("அவன் வந்தேன்")


def test_unspaced_text_uses_characters_and_ignores_spacing(tmp_path):
    table = pd.read_json(INPUTS / "unspaced_text.jsonl", lines=True)
    sentences = [text.replace("。", "") for text in [*table["sentence1"], *table["sentence2"]]]
    result = run_audit("unspaced_text.jsonl")
    assert result["ngrams"]["2"] == len(
        {text[index : index + 2] for text in sentences for index in range(len(text) - 1)}
    )
    assert (result["rows"], "counted in characters" in " ".join(result["findings"])) == (6, True)
    table["sentence1"] = table["sentence1"].map(" ".join)
    table.to_csv(tmp_path / "respaced.csv")
    respaced_result = audit_file(
        str(INPUTS / "unspaced_text.jsonl"), {}, [str(tmp_path / "respaced.csv")], NLI
    )
    assert [overlap["pairs"] for overlap in respaced_result["against"].values()] == [6]
    original, edit = ("猫在睡觉", "x", ""), ("猫在吃饭", "x", "")
    assert compute_edit_size(original, edit) == 2


def test_accents_match_across_unicode_forms():
    rows = [
        ["Un café.", "a", "neutral"],
        [unicodedata.normalize("NFD", "Un café."), "b", "entailment"],
    ]
    _, counts = link_edits(
        pd.DataFrame(rows, columns=HEADER).assign(role=["seed", "edit"]), NLI.inputs
    )
    assert counts["one_seed"] == 1


@given(st.text("abZ09_ .,'é£\u2019\u2014½ß", max_size=20))
def test_latin_normalization_matches_reference_regex(text):
    assert normalize_words(text) == " ".join(
        re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    )
    assert split_words(text) == re.sub(r"[_.,']", "", text.lower()).split()


def test_template_edits_link_correctly_in_any_order():
    from benchmarks.reading import _generate_template_rows

    table = pd.DataFrame(_generate_template_rows(2_000, hypothesis_count=3)).set_axis(
        [*HEADER, "role"], axis=1
    )
    expected_groups = pd.Series(table.index // 3)
    for order in (table.index, table.sample(frac=1, random_state=0).index):
        linked, _ = link_edits(table.loc[order].reset_index(drop=True), NLI.inputs)
        assert set(expected_groups.loc[order].groupby(linked["group"].to_numpy()).nunique()) == {1}
