"""Test the files that people fine-tune on: chats, nested lists, shards and annotation exports."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import cnli_study
from cnli_study.auditing.file import audit_file
from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Corpus
from cnli_study.config.shorthand import expand_corpus
from cnli_study.data.corpus import build_corpus
from cnli_study.domain.tasks import TASKS, Task
from cnli_study.plan.tables import build_corpus_table
from test_reading import INPUTS
from tiny import run_cli

SENTIMENT = TASKS["sentiment"]
CHAT = Task(("prompt",), (), "response")
CHAT_COLUMNS = {"prompt": "messages.-2.content", "response": "messages.-1.content"}


def run_audit(name, task, *options):
    return json.loads(run_cli("audit", INPUTS / name, "--task", task, *options, "--json"))


def load_corpus(path, task=SENTIMENT, **settings):
    return Corpus.model_validate(expand_corpus({"path": str(path), **settings}, Path(), task))


def read_table(path, task=SENTIMENT, **settings):
    return build_corpus(load_corpus(path, task, **settings), [path])[0]


def read_rows(path, task=SENTIMENT, **settings):
    return read_table(path, task, **settings)[[*task.inputs, "label"]].to_numpy().tolist()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_negative_indexes_skip_an_optional_system_message():
    result = run_audit(
        "chat_optional_system.jsonl",
        "{inputs: [prompt], target: response}",
        "--columns",
        "prompt=messages.-2.content,response=messages.-1.content",
    )
    assert (result["rows"], result["groups"]) == (10, 10)
    rows = read_rows(INPUTS / "chat_optional_system.jsonl", CHAT, columns=CHAT_COLUMNS)
    assert {(prompt[:6], response[:4]) for prompt, response in rows} == {("How do", "Wipe")}


def test_index_that_selects_some_system_messages_is_rejected():
    columns = {"prompt": "messages.0.content", "response": "messages.1.content"}
    with pytest.raises(StudyError, match=r"line 2: `messages\.0` is a system message.*-1"):
        read_rows(INPUTS / "chat_optional_system.jsonl", CHAT, columns=columns)


def test_nested_lists_give_one_row_per_answer():
    result = run_audit(
        "nested_answers.json",
        "{inputs: [question, answer], labels: [no, yes]}",
        "--columns",
        "question=paragraph.questions.question,answer=paragraph.questions.answers.text,"
        "label=paragraph.questions.answers.isAnswer",
    )
    assert (result["rows"], result["labels"], result["groups"]) == (9, {"yes": 6, "no": 3}, 3)


@pytest.mark.parametrize(
    ("suffix", "expected_answers"),
    [("answers.0.text", ["a", "c"]), ("answers.-1.text", ["b", "c"]), ("answers.text", ['["a", "b"]', '["c"]'])],
)  # fmt: skip
@pytest.mark.parametrize("prefix", ["paragraphs", "paragraphs.0"])
def test_only_lists_shared_with_an_input_are_expanded(tmp_path, prefix, suffix, expected_answers):
    questions = [
        {"question": "first", "answers": [{"text": "a"}, {"text": "b"}]},
        {"question": "second", "answers": [{"text": "c"}]},
    ]
    paragraphs = [{"context": "story", "qas": questions}, {"context": "unused", "qas": []}]
    columns = {
        "context": f"{prefix}.context",
        "question": f"{prefix}.qas.question",
        "answer": f"{prefix}.qas.{suffix}",
    }
    path = write_jsonl(tmp_path / "a.jsonl", [{"paragraphs": paragraphs}])
    assert read_rows(path, Task(("context", "question"), (), "answer"), columns=columns) == [
        ["story", question, answer]
        for question, answer in zip(["first", "second"], expected_answers, strict=True)
    ]


def test_parallel_lists_give_one_row_per_item(tmp_path):
    answers = {"text": ["red", "blue"], "correct": [True, False]}
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Colour?", "answers": answers}])
    task = Task(("question", "answer"), ("no", "yes"))
    assert read_rows(
        path, task, columns={"answer": "answers.text", "label": "answers.correct"}
    ) == [
        ["Colour?", "red", "yes"],
        ["Colour?", "blue", "no"],
    ]


def test_list_of_inputs_with_one_label_is_rejected(tmp_path):
    row = {"turns": [{"text": "a"}, {"text": "b"}], "meta": {"label": "positive"}}
    with pytest.raises(StudyError, match="the text is a list of 2 items"):
        read_rows(
            write_jsonl(tmp_path / "a.jsonl", [row]),
            columns={"text": "turns.text", "label": "meta.label"},
        )


def test_shard_directory_is_one_corpus():
    result = run_audit("parquet_shards", "sentiment")
    assert (result["rows"], result["labels"]) == (30, {"negative": 10, "positive": 20})
    shard_result = run_audit("parquet_shards/train-00000-of-00002.parquet", "sentiment")
    assert any("one of 2 shards" in finding for finding in shard_result["findings"])


def write_shards(directory, names):
    for name in names:
        write_jsonl(directory / name, [{"text": name, "label": "positive"}])
    return directory


@pytest.mark.parametrize(
    ("names", "other_names", "split"),
    [
        (["part-2.jsonl", "part-10.jsonl"], ["README.txt", "_SUCCESS", "dataset_info.json", "cache-1.jsonl"], None),
        ([f"part-0000{index}-0a1b2c3d-1111-2222-3333-444455556666-c000.json" for index in range(2)], [], None),
        (["data/train-00000-of-00002-ab12.jsonl", "data/train-00001-of-00002-cd34.jsonl"], ["data/test-00000-of-00001-ef56.jsonl"], "train"),
        (["train/0000.jsonl", "train/0001.jsonl"], ["test/0000.jsonl"], "train"),
        (["train_r1-00000-of-00001.jsonl"], ["train_r2-00000-of-00001.jsonl"], "train_r1"),
        (["test.jsonl"], ["test_hard.jsonl", "latest.jsonl"], "test"),
        (["reviews_dev_1.jsonl", "reviews_dev_2.jsonl"], ["reviews_train_1.jsonl"], "dev"),
    ],
)  # fmt: skip
def test_only_one_split_is_read_in_numerical_order(tmp_path, names, other_names, split):
    write_shards(tmp_path, [*names, *other_names])
    assert read_table(tmp_path, split=split)["text"].tolist() == names
    if split:
        with pytest.raises(StudyError, match="Choose one with `split`"):
            read_table(tmp_path)


def test_missing_shard_or_split_is_rejected(tmp_path):
    write_shards(tmp_path, ["train-00000-of-00002.jsonl"])
    with pytest.raises(StudyError, match="names declare 2"):
        read_table(tmp_path)
    write_shards(tmp_path, ["train-00001-of-00002.jsonl"])
    with pytest.raises(StudyError, match="no column `split`"):
        read_table(tmp_path, split="test")


def test_table_digest_depends_on_shard_content_and_not_on_location(tmp_path):
    directory = write_shards(tmp_path / "a", ["part-0.jsonl", "part-1.jsonl"])
    copy = shutil.copytree(directory, tmp_path / "b")
    digest = build_corpus_table(load_corpus(directory)).digest
    assert build_corpus_table(load_corpus(copy)).digest == digest
    write_jsonl(copy / "part-1.jsonl", [{"text": "changed", "label": "positive"}])
    assert build_corpus_table(load_corpus(copy)).digest != digest


def test_argilla_export_keeps_only_submitted_responses():
    result = run_audit(
        "argilla_discarded.jsonl", "sentiment", "--columns", "label=sentiment.responses"
    )
    assert (result["rows"], result["dropped"]) == (8, 4)
    assert "4 discarded, draft, rejected or skipped annotations were not read" in result["findings"]


def build_flat_argilla_row(labels, are_submitted):
    statuses = ["submitted" if is_submitted else "discarded" for is_submitted in are_submitted]
    return {"q.responses": labels, "q.responses.status": statuses, "r.responses.status": statuses}


def build_nested_argilla_row(labels, are_submitted):
    return {
        "q": [
            {"value": label, "status": "submitted" if is_submitted else "draft"}
            for label, is_submitted in zip(labels, are_submitted, strict=True)
        ]
    }


def build_columnar_argilla_row(labels, are_submitted):
    statuses = ["submitted" if is_submitted else "draft" for is_submitted in are_submitted]
    return {"q": {"value": labels, "status": statuses}}


def build_label_studio_row(labels, are_submitted):
    annotations = [
        {"result": [{"value": {"choices": [label]}}], "was_cancelled": not is_submitted}
        for label, is_submitted in zip(labels, are_submitted, strict=True)
    ]
    return {"annotations": annotations, "drafts": annotations[:1]}


@pytest.mark.parametrize(
    ("build_row", "label_name"),
    [
        (build_flat_argilla_row, "q.responses"),
        (build_flat_argilla_row, "q.responses.0"),
        (build_nested_argilla_row, "q.value"),
        (build_columnar_argilla_row, "q.value"),
        (build_label_studio_row, "annotations.result.value.choices"),
        (build_label_studio_row, "annotations.0.result.0.value.choices.0"),
    ],
)
def test_unsubmitted_annotations_are_never_gold(tmp_path, build_row, label_name):
    rows = [
        {"text": "submitted", **build_row(["positive"], [True])},
        {"text": "unsubmitted", **build_row(["negative"], [False])},
        {"text": "both", **build_row(["negative", "positive"], [False, True])},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert read_rows(path, columns={"label": label_name}) == [
        ["submitted", "positive"],
        ["both", "positive"],
    ]


def test_draft_reply_does_not_shift_message_indexes(tmp_path):
    rows = [
        {"messages": [{"content": "system"}, {"content": "a"}, {"content": "b", "status": status}]}
        for status in ("draft", "submitted")
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert read_rows(path, CHAT, columns=CHAT_COLUMNS) == [["a", "b"]]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("answer", ["accept", "ignore"]),
        ("status", ["completed", "pending", "in_review", "discarded"]),
        ("status", ["Validated", "Edited"]),
        ("annotation_status", ["done", "new", "open", "draft"]),
        ("was_cancelled", [False, True]),
        ("is_draft", [0, 1]),
        ("skipped", [None, True]),
    ],
)
def test_row_status_requires_a_filter(tmp_path, column, values):
    rows = [{"text": "a", "label": "positive", column: value} for value in values]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(StudyError, match=f"`{column}` marks some rows as not accepted"):
        read_rows(path)
    assert len(read_rows(path, where={column: values[0]})) == 1
    rows[-1]["label"] = None
    assert len(read_rows(write_jsonl(path, rows))) == len(rows) - 1


def test_perturbation_is_an_edit():
    result = run_audit(
        "role_perturbation.csv", "sentiment", "--columns", "role=set,id=entry_id,group=matched_id"
    )
    assert (result["seeds"], result["edits"], result["groups"]) == (4, 4, 4)


def write_role_file(tmp_path, column, values):
    rows = {"text": ["I like it", "I hate it"], "label": ["positive", "negative"], column: values}
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


@pytest.mark.parametrize(
    ("column", "values", "roles"),
    [
        ("is_seed_question", [1, 0], {}),
        ("isOriginalText", [1.0, 0.0], {}),
        ("sample_is_perturbed", [False, True], {}),
        ("author", ["Human", "LLM"], {"human": "seed", "llm": "edit"}),
        ("change", ["", "negation"], {"": "seed", "negation": "edit"}),
        ("is_seed", [False, True], {"0": "seed", "1": "edit"}),
    ],
)
def test_role_values_are_mapped(tmp_path, column, values, roles):
    path = write_role_file(tmp_path, column, values)
    table = read_table(path, columns={"role": column}, roles=roles)
    assert table["role"].tolist() == ["seed", "edit"]


@pytest.mark.parametrize("column", ["is_not_seed", "is_from_seed", "seed_id", "is_seed_edited"])
def test_boolean_role_with_an_ambiguous_name_is_rejected(tmp_path, column):
    with pytest.raises(StudyError, match="Map it with `roles"):
        read_table(write_role_file(tmp_path, column, [1, 0]), columns={"role": column})


def test_roles_option_of_audit(tmp_path):
    path = write_role_file(tmp_path, "role", ["human", "llm"])
    result = run_audit(path, "sentiment", "--roles", "human=seed,llm=edit", "--against", path)
    assert (result["seeds"], result["edits"], result["against"][str(path)]["pairs"]) == (1, 1, 2)
    roles = {"human": "seed", "llm": "edit"}
    assert cnli_study.audit(path, task="sentiment", roles=roles)["edits"] == 1
    with pytest.raises(StudyError, match="no role column for `roles`"):
        read_table(write_role_file(tmp_path, "author", ["human", "llm"]), roles=roles)


def test_against_error_is_chosen_by_type_and_not_by_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"body": "a", "label": "positive"}])
    other_path = write_jsonl(tmp_path / "b.jsonl", [{"text": "a", "label": "a column b"}])
    with pytest.raises(StudyError, match="the label 'a column b' is not"):
        audit_file(str(path), {"columns": {"text": "body"}}, [str(other_path)], SENTIMENT)


def build_control_row(text, **values_by_control):
    results = [
        {"from_name": control, "value": {"choices": [value]}}
        for control, value in values_by_control.items()
    ]
    return {"text": text, "annotations": [{"result": results}]}


def test_label_studio_control_is_selected_by_name(tmp_path):
    rows = [
        build_control_row("a", tone="positive", title="negative"),
        build_control_row("b", title="positive", tone="negative"),
        build_control_row("c", title="positive"),
    ]
    path, prefix = write_jsonl(tmp_path / "a.jsonl", rows), "annotations.0.result"
    indexed = {"label": f"{prefix}.0.value.choices.0"}
    with pytest.raises(StudyError, match=r"line 2.*`title` or `tone`.*result\.CONTROL\.value"):
        read_rows(path, columns=indexed)
    where = {f"{prefix}.0.from_name": "tone"}
    assert read_rows(path, columns=indexed, where=where) == [["a", "positive"]]
    named = {"label": f"{prefix}.tone.value.choices.0"}
    assert read_rows(path, columns=named) == [["a", "positive"], ["b", "negative"]]
    named["text"] = f"{prefix}.title.value.choices.0"
    assert read_rows(path, columns=named) == [["negative", "positive"], ["positive", "negative"]]


def test_single_answers_to_different_controls_are_rejected(tmp_path):
    rows = [build_control_row("a", tone="positive"), build_control_row("b", title="negative")]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(StudyError, match="different controls"):
        read_rows(path, columns={"label": "annotations.result.value.choices"})


def test_annotations_rejected_by_reviewer_are_dropped(tmp_path):
    fields_by_text = {
        "action": {"last_action": "rejected"},
        "review": {"reviews": [{"accepted": True}, {"accepted": False}]},
        "corrected": {"reviews": [{"accepted": False}, {"accepted": True}]},
        "unreviewed": {"last_action": "submitted", "reviews": []},
    }
    rows = [
        {"text": text, "annotations": [{"label": "positive", **fields}]}
        for text, fields in fields_by_text.items()
    ]
    path, columns = write_jsonl(tmp_path / "a.jsonl", rows), {"label": "annotations.0.label"}
    assert [text for text, _ in read_rows(path, columns=columns)] == ["corrected", "unreviewed"]
    findings = cnli_study.audit(path, task="sentiment", columns=columns)["findings"]
    assert "2 discarded, draft, rejected or skipped annotations" in str(findings)


def test_argilla_csv_lists_are_parsed_with_their_statuses(tmp_path):
    rows = [
        {"text": "submitted", **build_flat_argilla_row(["positive"], [True])},
        {"text": "unsubmitted", **build_flat_argilla_row(["negative"], [False])},
        {"text": "both", **build_flat_argilla_row(["negative", "positive"], [False, True])},
    ]
    pd.DataFrame(rows).to_csv(path := tmp_path / "a.csv", index=False)
    expected = [["submitted", "positive"], ["both", "positive"]]
    assert read_rows(path, columns={"label": "q.responses"}) == expected


@pytest.mark.parametrize(
    ("condition", "expected"), [(1, "abc"), (0.8, "d"), ({"min": 0.8}, "abcd"), ("0,667", "e")]
)
def test_where_reads_decimal_commas(tmp_path, condition, expected):
    cells = zip("abcde", ["1", "1,0", "1,000", "0,80", "0,667"], strict=True)
    lines = [f"{text};positive;{number}\n" for text, number in cells]
    (path := tmp_path / "a.csv").write_text("text;label;agreement\n" + "".join(lines))
    assert [text for text, _ in read_rows(path, where={"agreement": condition})] == [*expected]


@pytest.mark.parametrize("condition", [1000, {"min": 2}])
def test_where_rejects_ambiguous_separator(tmp_path, condition):
    (path := tmp_path / "a.tsv").write_text("text\tlabel\tvotes\na\tpositive\t1,000\n")
    with pytest.raises(StudyError, match="'1,000' is ambiguous"):
        read_rows(path, where={"votes": condition})


def test_overlap_is_a_finding():
    def build_frame(*pairs):
        frame = pd.DataFrame(pairs, columns=["premise", "hypothesis"])
        return frame.assign(label=["neutral", "entailment"])

    against = {
        "copy": build_frame(("A.", "b"), ("x", "y")),
        "partial": build_frame(("a", "x"), ("y", "d")),
        "disjoint": build_frame(("w", "x"), ("y", "z")),
    }
    result = cnli_study.audit(build_frame(("a", "b"), ("c", "d")), against=against)
    assert result["findings"] == ["1 pair is also in copy", "2 sentences are also in partial"]
