"""Shared files have no secrets or absolute paths, and no corpus text unless it is requested."""

import base64
import io
import re
import shlex
import shutil
import sys
import zipfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import cnli_study
from cnli_study.base.errors import StudyError
from cnli_study.base.files import write_json
from cnli_study.base.redaction import redact_model_source, redact_value
from cnli_study.config.load import load_study
from cnli_study.config.portable import (
    LOCAL_FILES_INDEX,
    build_local_files_index,
    dump_shared_settings,
)
from cnli_study.domain.record import RunRecord
from cnli_study.report.methods import get_licence
from cnli_study.store.layout import list_attempts
from tiny import count_pending_jobs, load_reuse_plan, run_cli, run_workflow

pytestmark = pytest.mark.xdist_group("privacy")
RESOLVED_STUDY = Path("results/s/config.resolved.yaml")
SCRIPT = """
import json, random, sys
import features
job = json.load(open(sys.argv[-1]))
random.seed(job["seed"] + len(open(job["train"]).read()))
for name, path in job["suites"].items():
    with open(f"{job['out']}/{name}.jsonl", "w") as output:
        for row in map(json.loads, open(path)):
            is_positive = ("privategood" in row["text"]) != (random.random() < 0.2)
            label = "positive" if is_positive else "negative"
            print(json.dumps({"id": row["id"], "prediction": label}), file=output)
"""


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/opt/env/python /home/ada/train.py", ".../python .../train.py"),
        ("x '--data=/home/Ada Byron/a.csv' /home/ada", "x --data=.../a.csv .../home"),
        ("docker run -v /srv/ada/data:/mnt/in x", "docker run -v .../data:.../in x"),
        ("x --token=abc --api-key 'a b' --lr 1", "x --token=# --api-key # --lr 1"),
        ("env KEY=abc PGPASSWORD=a/b x", "env KEY=# PGPASSWORD=# x"),
        ("x hf_FAKE123 sk-proj-Fake123", "x # #"),
        ("x https://ada:p@ss@host/a?sig=abc&n=1", "x https://#@host/a?sig=#&n=1"),
        ("curl -u ada:abc -H 'Authorization: Bearer abc'", "curl -u ada:# -H 'Authorization: Bearer #'"),
        ("""x '{"api_key": "abc", "n": 1}'""", """x '{"api_key": "#", "n": 1}'"""),
        (
            """bash -c 'HF_TOKEN=abc /opt/env/python "/home/A B/t.py" --password "a b" >/dev/null'""",
            """bash -c 'HF_TOKEN=# .../python ".../t.py" --password "#" >/dev/null'""",
        ),
        ("bash -c '/opt/x a/b --verbose --token abc; y'", "bash -c '.../x a/b --verbose --token #; y'"),
    ],
)  # fmt: skip
def test_command_is_redacted(command, expected):
    source = redact_model_source({"model": shlex.join(shlex.split(command))})
    expected_argv = shlex.split(expected.replace("#", "REDACTED_SECRET"))
    assert shlex.split(source["model"]) == redact_value(shlex.split(command)) == expected_argv
    assert redact_model_source(source) == source


@pytest.mark.parametrize(
    "command",
    [
        "python ./src/hf_train2.py --max-tokens 256 --tokenizer bert --model org/name",
        "x --pad-token '[PAD]' --text-key body --use-auth-token --lr 1 sk-learn hf_model",
        "/bin/bash -c 'x --token $HF_TOKEN https://host/a/b | sed s/a/b/'",
        "ada's model",
    ],
)
def test_ordinary_arguments_are_kept(command):
    assert redact_model_source({"model": command}) == {"model": command}


def test_options_are_redacted():
    options = {"client": {"apiKey": 123}, "path": "/srv/ada/x", "use_auth_token": True, "n": 2}
    expected = options | {"client": {"apiKey": "REDACTED_SECRET"}, "path": ".../x"}
    assert redact_value(options) == expected


def test_url_credentials_are_redacted_and_restored(tmp_path):
    data = {"url": "https://ada:hunter2@localhost/a.tsv?token=hunter2", "sha256": "0" * 64}
    study = load_study(overrides={"suites": [{"name": "t", "data": data}], "claims": []})
    (path := tmp_path / "shared.yaml").write_text(yaml.safe_dump(dump_shared_settings(study)))
    assert "hunter2" not in path.read_text()
    write_json(tmp_path / LOCAL_FILES_INDEX, build_local_files_index(study))
    assert load_study([path]).suites == study.suites


def test_amazon_licence_is_academic_also_in_stored_settings():
    study = load_study(overrides={"extends": "sentiment"})
    corpus = study.get_suite("amazon").data
    assert "academic research only" in corpus.licence
    assert get_licence(corpus.model_copy(update={"licence": "none named"})) == corpus.licence


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    """Return a finished study whose records have the unredacted command, and its bundle."""
    with chdir(tmp_path_factory.mktemp("privatedirectory")):
        Path("train.py").write_text(SCRIPT)
        Path("features.py").write_text("SIZE = 1")
        for name in ("a", "b", "dev", "test"):
            rows = [
                f"{word} {name}x{index} {name}y{index} {name}z{index},{label}"
                for index in range(25)
                for word, label in [("privategood", "positive"), ("privatebad", "negative")]
            ]
            Path(f"{name}.csv").write_text("\n".join(["text,label", *rows]))
        command = [sys.executable, str(Path("train.py").absolute()), "--token=hf_FAKE123"]
        settings = {
            "study": "s",
            "task": "sentiment",
            "models": [{"name": "m", "command": command}],
            "arms": [{"name": arm, "train": f"{arm}.csv", "validation": "dev.csv"} for arm in "ab"],
            "suites": [{"name": "test", "data": "test.csv"}],
            "trials": 2,
            "quote_examples": False,
        }
        Path("study.yaml").write_text(yaml.safe_dump(settings))
        run_workflow()
        for attempt in list_attempts(Path("results/s")):
            record = RunRecord.read(attempt)
            replace(record, model=record.model | {"model": shlex.join(command)}).write(attempt)
        run_cli("export", "study.yaml", "-o", "runs.zip")
        return Path.cwd()


def extract_text(content):
    """Return the text of a file, including that of its members and embedded downloads."""
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        return "\n".join(extract_text(archive.read(name)) for name in archive.namelist())
    if content.startswith(b"PAR1"):
        table = pq.read_table(io.BytesIO(content))
        return f"{table.schema.metadata}{table.to_pydict()}"
    downloads = map(base64.b64decode, re.findall(rb'base64,([^"]*)"', content))
    return "\n".join([content.decode(errors="replace"), *map(extract_text, downloads)])


def test_shared_files_have_no_secret_path_or_corpus_text(finished_project, monkeypatch):
    monkeypatch.chdir(finished_project)
    run_cli("analyse", "results/s", "--out", "out")
    assert "privategood" in Path("out/tables/words.tsv").read_text()
    names = ["report.html", "config.resolved.yaml", "paper/methods.md"]
    paths = [Path(directory, name) for directory in ("results/s", "out") for name in names]
    for path in [Path("runs.zip"), *paths]:
        text = extract_text(path.read_bytes())
        assert ".../train.py" in text, path
        pattern = rf"FAKE123|private(?:good|bad|directory)|{re.escape(sys.executable)}"
        assert re.findall(pattern, text) == [], path


def test_redacted_bundle_has_every_run(finished_project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle_path = finished_project / "runs.zip"
    assert len(cnli_study.load(bundle_path).runs) == 4
    assert "has 4 of its 4 runs" in run_cli("import", finished_project / "study.yaml", bundle_path)


def test_resolved_study_recovers_redacted_values(finished_project, monkeypatch):
    monkeypatch.chdir(finished_project)
    resolved_study, study = load_study([RESOLVED_STUDY]), load_study([Path("study.yaml")])
    assert resolved_study.dump_settings()["models"] == study.dump_settings()["models"]
    assert len(load_reuse_plan(RESOLVED_STUDY).finished_runs) == 4
    assert "train" not in count_pending_jobs("--configfile", str(RESOLVED_STUDY))


def test_resolved_study_without_index_names_values_to_fill_in(finished_project, tmp_path):
    path = shutil.copy(finished_project / RESOLVED_STUDY, tmp_path)
    with pytest.raises(StudyError, match=r"command\[2\]` is `--token=REDACTED_SECRET`.*Replace"):
        load_study([path])
