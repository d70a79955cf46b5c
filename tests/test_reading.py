"""Test that each supported file format is read correctly or rejected with a clear error."""

import csv
import gzip
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from cnli_study.base import limits
from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Dialect
from cnli_study.data.read import read_examples
from cnli_study.domain.tasks import NLI

INPUTS = Path(__file__).parent / "inputs"
HEADER = ["premise", "hypothesis", "label"]
CSV_HEADER = "premise,hypothesis,label\n"
ROWS = [["A cat sits.", "It sits.", "entailment"], ["A dog runs.", "It flies.", "contradiction"]]


def read_rows(path, **dialect):
    return read_examples(path, Dialect(**dialect)).table[HEADER].to_numpy().tolist()


def write_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "extra_rows", "dropped_count"),
    [
        ("spreadsheet_export.csv", [], 0),
        (
            "quote_opens_sentence.tsv",
            [['"Stop there, she calls to the driver.', "A woman speaks."]],
            0,
        ),
        ("csv_quoted.tsv", [['A sign reads "Closed" on the door.', "There is a sign."]], 0),
        (
            "text_like_missing.csv",
            [["A clerk fills in a form.", "N/A"], ["A clerk counts the errors.", "None"]],
            0,
        ),
        ("unlabelled_row.jsonl", [], 1),
        (
            "markup_text.csv",
            [["A pupil writes <script>alert(1)</script> on the board.", "=1+1"]],
            0,
        ),
    ],
)
def test_irregular_files_match_clean_file(name, extra_rows, dropped_count):
    clean_rows = [
        line.split("\t") for line in (INPUTS / "clean.tsv").read_text("utf-8").splitlines()[1:]
    ]
    rows = read_rows(INPUTS / name)
    assert read_rows(INPUTS / "clean.tsv") == clean_rows
    assert [row for row in rows if row in clean_rows] == clean_rows
    assert [row[:2] for row in rows if row not in clean_rows] == extra_rows
    assert read_examples(INPUTS / name, Dialect()).dropped_counts.total() == dropped_count


def test_integer_labels_require_mapping():
    with pytest.raises(StudyError, match=r"line 2.*labels: \{0: entailment"):
        read_rows(INPUTS / "integer_labels.csv")
    mapping = dict(zip("012", NLI.labels, strict=True))
    assert read_rows(INPUTS / "integer_labels.csv", labels=mapping) == read_rows(
        INPUTS / "clean.tsv"
    )


@pytest.mark.parametrize(
    "content",
    [
        "premise|hypothesis|label\rA cat sits.|It sits.|e\rA dog runs.|It flies.|C\r",
        "sep=;\nGold Label;Sentence 1;Sentence_2\nentailment;A cat sits.;It sits.\n\ncontradiction;A dog runs.;It flies.",
        'premise, hypothesis, label\n"A cat sits.", "It sits.", entailment\nA dog runs., It flies., contradiction,,\n',
        ",premise,hypothesis,label,note\n0,A cat sits.,It sits.,entailment\n1,A dog runs.,It flies.,contradiction,hm\n",
        CSV_HEADER + "A cat sits.,It sits.,entailment\n\ufeff" + CSV_HEADER + "A dog runs.,It flies.,contradiction\n",
        "label,sentence1,sentence2,gold_label\n1,A cat sits.,It sits.,entailment\n1,A dog runs.,It flies.,contradiction\n",
    ],
)  # fmt: skip
def test_csv_variants_give_same_rows(tmp_path, content):
    assert read_rows(write_file(tmp_path, "a.csv", content)) == ROWS


@pytest.mark.parametrize("orient", ["records", "columns", "index", "table", "split", "lines"])
def test_pandas_json_layouts_give_same_rows(tmp_path, orient):
    options = {"orient": "records", "lines": True} if orient == "lines" else {"orient": orient}
    pd.DataFrame(ROWS, columns=HEADER).to_json(tmp_path / "a.json", **options)
    assert read_rows(tmp_path / "a.json") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", CSV_HEADER, "no labelled examples"),
        ("a.csv", "a,b,c\nx,y,neutral\n", "line 1: no premise column among `a`, `b`, `c`"),
        ("a.csv", "premise,sentence1,hypothesis,label\na,b,c,neutral\n", "both match the field premise"),
        ("a.csv", CSV_HEADER + "a,b,neutral\na, with a comma,b,neutral\n", "line 3 has 4 cells"),
        ("a.csv", CSV_HEADER + "a,b\n", "line 2 has 2 cells"),
        ("a.csv", CSV_HEADER + "a,b,nuetral\n", "line 2: the label 'nuetral' is not"),
        ("a.csv", CSV_HEADER + "a,,neutral\nb,,neutral\n", "every hypothesis is empty"),
        ("a.csv", CSV_HEADER + '"Stop,b,neutral\nc,d,neutral\nhe said",e,neutral\n', "line 2: a quote opens"),
        ("a.csv", CSV_HEADER + '"A ""b"" c",d,neutral\n"Stop,b,neutral\n', "line 2 uses CSV quoting"),
        ("a.csv", (CSV_HEADER + "café,b,neutral\n").encode("cp1252"), "line 2: not valid UTF-8"),
        ("a.csv", CSV_HEADER.encode("utf-16"), "line 1: not valid UTF-8"),
        ("a.csv", CSV_HEADER + "x" * 100_001 + ",b,neutral\n", "line 2 has a field that exceeds the limit of 100,000"),
        ("a.csv", "premise,hypothesis,label,role\na,b,neutral,boss\n", "must be `seed` or `edit`"),
        ("a.csv", "premise,hypothesis,label,new_premise\na,b,neutral,c\n", "edit_premise: new_premise"),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b", "label": "n"}\n{"premise": "a', "line 2: not valid"),
        ("a.jsonl", '{"premise": "a", "label": "n"}', "line 1: no hypothesis column"),
        ("a.jsonl", '{"premise": ["a", "b"], "hypothesis": "b", "label": "n"}', "the premise is a list"),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b", "label": "n", "label": "e"}', "given twice"),
        ("a.jsonl", r'{"premise": "\ud83d", "hypothesis": "b", "label": "n"}', "surrogate"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 1}]}', "one list of examples"),
        ("a.csv.gz", gzip.compress((CSV_HEADER + "a,b,neutral\n").encode(), mtime=0)[:-9], "Check that the file is complete"),
        ("a.xlsx", "not a workbook", "Cannot read"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.docx", "", "cannot infer the format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)  # fmt: skip
def test_invalid_file_error_names_location_and_cause(tmp_path, name, content, message):
    with pytest.raises(StudyError, match=re.escape(message)) as error_info:
        read_rows(write_file(tmp_path, name, content))
    assert name in str(error_info.value)


def test_quoting_can_be_overridden(tmp_path):
    path = write_file(tmp_path, "a.csv", CSV_HEADER + '"Stop.",b,neutral\n')
    assert (read_rows(path)[0][0], read_rows(path, quoting="none")[0][0]) == ("Stop.", '"Stop."')


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 50), ("MAX_BYTES", 500)])
def test_limits_apply_to_decompressed_gzip(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    path = write_file(
        tmp_path, "a.csv.gz", gzip.compress((CSV_HEADER + "a,b,neutral\n" * 100).encode())
    )
    with pytest.raises(StudyError, match="the limit"):
        read_rows(path)


def write_xlsx(path, *sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"s{index}")
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_sheet_selection_and_formula_error(tmp_path):
    table = [["A title"], [], [None, *HEADER], *([None, *row] for row in ROWS)]
    assert read_rows(write_xlsx(tmp_path / "a.xlsx", [["notes"]], table)) == ROWS
    two_sheets_path = write_xlsx(tmp_path / "b.xlsx", [HEADER, ROWS[0]], table)
    with pytest.raises(StudyError, match="Choose one with `sheet`"):
        read_rows(two_sheets_path)
    assert read_rows(two_sheets_path, sheet="s1") == ROWS
    with pytest.raises(StudyError, match="row 2: the hypothesis is a formula"):
        read_rows(write_xlsx(tmp_path / "c.xlsx", [HEADER, ["a", "=1+1", "neutral"]]))


def test_datasets_and_parquet_use_stored_label_names(tmp_path):
    from datasets import ClassLabel, Dataset, DatasetDict

    class_label = ClassLabel(names=["contradiction", "neutral", "entailment"])
    table = pd.DataFrame([*ROWS, ["a", "b", ""]], columns=HEADER).assign(label=[2, 0, -1])
    dataset = Dataset.from_dict(table.to_dict("list")).cast_column("label", class_label)
    DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == ROWS
    examples = read_examples(tmp_path / "saved", Dialect(), "train")
    assert (examples.table[HEADER].to_numpy().tolist(), examples.dropped_counts) == (
        ROWS,
        {"unlabelled": 1},
    )
    with pytest.raises(StudyError, match="Choose one with `split`"):
        read_rows(tmp_path / "saved")


def write_rows(path, rows):
    objects = [dict(zip(HEADER, row, strict=True)) for row in rows]
    match path.name.partition(".")[2]:
        case "csv" | "tsv" | "tsv.gz" as extension:
            with (gzip.open if "gz" in extension else open)(
                path, "wt", encoding="utf-8", newline=""
            ) as file:
                csv.writer(file, delimiter="," if extension == "csv" else "\t").writerows(
                    [HEADER, *rows]
                )
        case "jsonl":
            path.write_text(
                "\n".join(json.dumps(row, ensure_ascii=False) for row in objects), "utf-8"
            )
        case "json":
            path.write_text(json.dumps(objects, indent=1))
        case "parquet":
            pd.DataFrame(objects).to_parquet(path)
        case "xlsx":
            workbook = Workbook()
            for row in [HEADER, *rows]:
                workbook.active.append(row)
                for cell in workbook.active[workbook.active.max_row]:
                    cell.data_type = "s"
            workbook.save(path)
        case "dataset":
            from datasets import Dataset

            Dataset.from_list(objects).save_to_disk(path)


SPECIAL_FRAGMENTS = [
    *"\"',;|\t\n\\ =#é😀\u2028\x85",
    '""',
    "N/A",
    "None",
    "nan",
    "007",
    "1.0",
    "word",
    "<b>",
]
SENTENCES = (
    st.lists(st.sampled_from(SPECIAL_FRAGMENTS), min_size=1, max_size=6).map("".join).map(str.strip)
)
TABLES = st.lists(
    st.tuples(SENTENCES, SENTENCES, st.sampled_from(NLI.labels)).map(list), min_size=1, max_size=5
)


@pytest.mark.parametrize(
    "extension", ["csv", "tsv", "tsv.gz", "jsonl", "json", "parquet", "xlsx", "dataset"]
)
@settings(max_examples=40)
@given(rows=TABLES)
def test_special_text_round_trips_in_every_format(tmp_path_factory, extension, rows):
    rows = [*rows, ROWS[0]]
    path = tmp_path_factory.mktemp("round_trip") / f"a.{extension}"
    write_rows(path, rows)
    assert read_rows(path) == rows
