"""The files that a command depends on, and the prediction file of each of its suites."""

import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import cnli_study
from cnli_study.base.errors import StudyError
from cnli_study.domain.record import RunRecord
from cnli_study.jobs.preflight import link_runs
from cnli_study.jobs.runs import train_run
from cnli_study.learners.external.entry import expand_command_entry
from cnli_study.plan.stamps import get_results_stamp_path
from cnli_study.store.layout import get_predictions_path
from tiny import RUN_TARGETS, TEST, load_reuse_plan, run_cli, run_study, write_study

SOURCES = {
    "train.py": "import json, features\nfrom package.model import fit",
    "features.py": "",
    "package/__init__.py": "",
    "package/model.py": "from . import layers",
    "package/layers.py": "",
    "package/unrelated.py": "",
    "unrelated.py": "",
    "train": "#!/usr/bin/env python3\nimport features",
    "train.js": "const lib = require('./lib'); require('fs')",
    "lib.js": "",
    "run.sh": '# unrelated.py\npython "$(dirname "$0")/features.py" hp.yaml > out.txt',
    "hp.yaml": "",
    "out.txt": "",
    "src/model.py": "",
    "shared/lib.py": "",
    "shared/data/words.txt": "",
    ".venv/pyvenv.cfg": "",
    ".venv/bin/python": "",
}
IMPORTS = {"features.py", "package/__init__.py", "package/model.py", "package/layers.py"}
SCRIPT = """
import json, os, sys, features
job = json.load(open(sys.argv[-1]))
print("call", file=open(sys.argv[1], "a"))
if os.path.exists("edit"):
    os.rename("edit", "hp.yaml")
    os.utime("hp.yaml")
for name, path in job["suites"].items():
    with open(f"{job['out']}/{name}.jsonl", "w") as out:
        for line in open(path):
            label = "neutral" if name == "test" else "entailment"
            print(json.dumps({"id": json.loads(line)["id"], "prediction": label}), file=out)
"""
SETTINGS = {
    "models": [{"command": [sys.executable, "-S", "-B", "fit.py", "calls.txt", "hp.yaml"]}],
    "model": None,
}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["python", "train.py"], IMPORTS),
        (["python", "-m", "train"], {"train.py", *IMPORTS}),
        (["bash", "-c", 'python train.py "$0" | tee out.txt'], {"train.py", *IMPORTS}),
        (["./train"], {"train", "features.py"}),
        (["node", "train.js"], {"train.js", "lib.js"}),
        (["sh", "run.sh"], {"features.py", "hp.yaml"}),
        ([sys.executable, "features.py", "--config", "hp.yaml", "x" * 300], {"hp.yaml"}),
        ([".venv/bin/python", "features.py", "--config=hp.yaml", "--log", "out.txt"], {"hp.yaml"}),
    ],
)
def test_dependencies_are_discovered(tmp_path, command, expected):
    for name, text in SOURCES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "src/shared").symlink_to("../shared")
    (tmp_path / "shared/cycle").symlink_to("../src")
    entry = expand_command_entry({"command": command, "files": ["src"]}, tmp_path)
    actual = {file["name"] for file in entry["dependencies"]}
    assert actual == {*expected, "src/shared", "src/shared/lib.py"}


def write_command():
    for name, text in {"fit.py": SCRIPT, "features.py": "", "hp.yaml": "", "calls.txt": ""}.items():
        Path(name).write_text(text)
        os.utime(name, (0, 0))


def train(run):
    train_run(run.spec.to_json(), {}, "all", retrain=False, log_path=None)


def link_and_train():
    """Run the `link` job and the pending training jobs, and return the number of those."""
    reuse_plan = load_reuse_plan()
    runs = reuse_plan.runs_to_train
    link_runs(["study.yaml"], {}, str(get_results_stamp_path(reuse_plan.plan)), "markers/0")
    for run in runs:
        train(run)
    return len(runs)


def remove_recorded_dependencies():
    for path in Path("results").glob("*/store/*/*/record.json"):
        record = json.loads(path.read_text())
        del record["dependencies"]
        path.write_text(json.dumps(record))


def test_edits_supersede_runs_but_outputs_do_not(project):
    write_command()
    run_study(RUN_TARGETS, **SETTINGS)
    assert link_and_train() == 0
    run_cli("export", "study.yaml", "-o", "first.zip")

    started_run = load_reuse_plan().plan.runs[0]
    Path("features.py").write_text("edited = 1")
    assert "depends on files that differ: features.py" in "".join(
        load_reuse_plan().describe_reuse()
    )
    with pytest.raises(StudyError, match=r"differ: features\.py"):
        run_cli("import", "study.yaml", "first.zip")
    assert link_and_train() == 2
    run_cli("export", "study.yaml", "-o", "second.zip")
    with pytest.raises(StudyError, match=r"differ: features\.py"):
        cnli_study.load("first.zip", "second.zip")
    shutil.rmtree(started_run.spec.link.resolve().parent)
    with pytest.raises(StudyError, match=r"features\.py changed after the study was started"):
        train(started_run)

    # An edit of hp.yaml during the first run is not mistaken for the command's output.
    Path("features.py").write_text("edited = 2")
    Path("edit").write_text("edited: true")
    with pytest.raises(StudyError, match=r"hp\.yaml changed after the study was started"):
        link_and_train()
    assert [run.spec.name for run in load_reuse_plan().runs_to_train] == [started_run.spec.name]


def test_records_without_dependencies_are_reused_but_never_mixed(project):
    write_command()
    plan = run_study(RUN_TARGETS, **SETTINGS)
    remove_recorded_dependencies()
    assert link_and_train() == 0
    assert RunRecord.read(plan.runs[0].spec.link).dependencies.inputs.keys() == {
        "features.py",
        "hp.yaml",
    }
    Path("features.py").write_text("edited = 1")
    assert len(load_reuse_plan().runs_to_train) == 2

    remove_recorded_dependencies()
    os.utime("features.py", (time.time() + 9,) * 2)
    assert link_and_train() == 0
    shutil.rmtree(plan.runs[0].spec.link.resolve())
    assert "features.py changed after they finished" in "".join(load_reuse_plan().describe_reuse())
    assert link_and_train() == 2
    assert Path("calls.txt").read_text().count("call") == 4
    assert link_and_train() == 0


def test_suites_with_equal_content_have_separate_predictions(project):
    write_command()
    run_study(RUN_TARGETS, **SETTINGS, suites=[TEST, TEST | {"name": "copy"}])
    run_cli("export", "study.yaml", "-o", "runs.zip")
    shutil.rmtree("results")
    run_cli("import", "study.yaml", "runs.zip")
    run_cli("export", "study.yaml", "-o", "runs.zip")
    results = cnli_study.load("runs.zip")
    assert {*results.predictions("test")["prediction"]} == {"neutral"}
    assert {*results.predictions("copy")["prediction"]} == {"entailment"}

    # A file that is named by content alone serves one suite, but not two.
    run = next(iter(load_reuse_plan().stored_runs.values()))
    digest = run.digest_cache.get_digest("examples", run.run.suites["test"])
    shared_path = get_predictions_path(run.directory, run.record.step_count, digest)
    for path in run.predictions.values():
        path.replace(shared_path)
    assert (
        replace(run).retrain_reason
        == "`suites`: the run has no separate predictions for test, copy"
    )
    write_study(**SETTINGS, suites=[TEST])
    assert len(load_reuse_plan().stored_runs) == 2
    for link in run.directory.glob("predictions/*/*"):
        link.unlink()
        link.symlink_to(shared_path.absolute())
    with pytest.raises(StudyError, match="no separate predictions for test"):
        list(load_reuse_plan().describe_reuse())
