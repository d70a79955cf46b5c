"""A user's external command as the learner."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import nullcontext, suppress
from pathlib import Path

import pandas as pd
import pytest

import cnli_study
from benchmarks.common import JOB_COMMAND
from cnli_study.base.errors import StudyError
from cnli_study.base.package import ROOT
from cnli_study.config.load import load_study
from cnli_study.console.plan import describe_study_plan
from cnli_study.domain.tasks import NLI
from cnli_study.learners.external.command import Command
from cnli_study.learners.external.files import read_command_outputs
from tiny import (
    ANALYSIS_TARGETS,
    OTHER,
    REPORT_TARGETS,
    RUN_TARGETS,
    TEST,
    build_plan,
    build_snakemake_command,
    load_table,
    run_cli,
    run_study,
    run_workflow,
    write_study,
)

# `write_script` replaces SETUP with a statement, and OUTPUT with an expression for each row.
SCRIPT = """
import json, os, sys
job = json.load(open(sys.argv[-1]))
read_rows = lambda path: [json.loads(line) for line in open(path)]
train = read_rows(job["train"])
print(json.dumps({**job, "rows": len(train), "first_row": train[0], "offline": os.getenv("HF_HUB_OFFLINE")}), file=open("calls", "a"), flush=True)
SETUP
for name, path in job["suites"].items():
    with open(os.path.join(job["out"], name + ".jsonl"), "w") as out:
        for row in reversed(read_rows(path)):
            print(json.dumps({"id": row["id"], **OUTPUT}), file=out)
"""
COMMAND_SETTINGS = {"models": [{"command": [sys.executable, "-S", "fit.py"]}], "model": None}
CORRECT_ON_ODD_IDS = "{'prediction': row['label'].upper() if int(row['id']) % 2 else None}"


def write_script(output=CORRECT_ON_ODD_IDS, setup=""):
    Path("fit.py").write_text(SCRIPT.replace("OUTPUT", output).replace("SETUP", setup))


def read_calls():
    """Return the job description that the script logged on each call."""
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_command_runs_are_scored_reused_and_exported(project):
    write_script()
    plan = run_study(**COMMAND_SETTINGS)
    first_call, second_call = read_calls()
    assert {first_call["rows"], first_call["steps"] * 10 // 2, second_call["rows"]} == {90}
    assert first_call["seed"] == second_call["seed"]
    assert first_call["first_row"].keys() == {"id", "premise", "hypothesis", "label"}
    assert set(load_table(plan, "scores").query("slice == 'all'")["value"]) == {0.5}
    assert not (plan.study_directory / "model").exists()
    # A command does not receive `warmup`, so changing it must not require new runs.
    output = run_cli("plan", write_study(**COMMAND_SETTINGS, warmup=0.5))
    assert "Finished runs: 2 reused, 0 superseded. To train: 0." in output
    assert re.findall(r"^Time: +(.*)", output, re.MULTILINE) == ["nothing to do"]
    run_cli("export", "study.yaml", "-o", "runs.zip")
    shutil.rmtree("results")
    run_cli("import", "study.yaml", "runs.zip")
    run_workflow(*ANALYSIS_TARGETS)
    assert (cnli_study.load("runs.zip").predictions("test")["prediction"] == "").mean() == 0.5
    assert len(read_calls()) == 2
    write_script(setup="pass")
    assert "the `command` or its files differ" in run_workflow("-n")


def test_free_target_supports_lower_is_better_scores(project):
    for name, offset in {"near": 1, "far": 9, "sums": 0}.items():
        rows = [
            {
                "q": f"{name}{index}",
                "a": index,
                "choices": [index, "x"],
                "total": 1.5 * index + offset,
            }
            for index in range(40)
        ]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_script(
        "{'score': (row['a'] % 3 + job['seed'] % 97 / 120) * (train[0]['total'] - 1.5 * train[0]['a'])}"
    )
    plan = run_study(
        REPORT_TARGETS,
        **COMMAND_SETTINGS,
        task={"inputs": ["q", "a", "choices"], "target": "total"},
        arms=[{"name": name, "train": f"{name}.jsonl"} for name in ("near", "far")],
        suites=[{"name": "sums", "data": "sums.jsonl", "metrics": "loss"}],
        trials=3,
        estimator="mean",
        margin=1.5,
    )
    assert read_calls()[0]["first_row"]["choices"][1] == "x"
    conclusion = (plan.study_directory / "answer.txt").read_text()
    assert conclusion.startswith("near does better than far on sums (loss)")
    assert "below zero" in conclusion
    methods = (plan.study_directory / "paper/methods.md").read_text()
    assert "We trained models with the command" in methods
    assert "fine-tune" not in methods
    run_cli("export", "study.yaml", "-o", "runs.zip")
    with zipfile.ZipFile("runs.zip") as bundle:
        assert set(pd.read_parquet(bundle.open("suites/sums.parquet"))["label"]) == {""}
    scores = cnli_study.load("runs.zip").predictions("sums")
    comparison = cnli_study.compare(scores, "near", "far", margin=1.5, lower_is_better=True)
    assert comparison["difference"] == pytest.approx(
        load_table(plan, "contrasts")["difference"].item()
    )
    assert len(read_calls()) == 6


def test_command_failure_reports_log_and_preserves_other_runs(project, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    write_script(setup="if os.path.exists('bad'): os.remove('bad'); sys.exit('simulated failure')")
    Path("bad").touch()
    with pytest.raises(
        StudyError, match=r'exit status 1\. Its last line was "simulated failure".*log\.txt'
    ):
        run_study(RUN_TARGETS, **COMMAND_SETTINGS)
    assert len(read_calls()) == 2
    run_study(RUN_TARGETS, **COMMAND_SETTINGS)
    assert (len(read_calls()), read_calls()[-1]["offline"]) == (3, None)
    run_study(RUN_TARGETS, **COMMAND_SETTINGS, suites=[TEST, OTHER])
    assert read_calls()[-1]["suites"].keys() == {"test", "other"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('{"id": 1, "score": 1}', "is missing 1 of the suite's 2 ids, such as `2`"),
        ('{"id": 1, "score": 1}\n{"id": "1", "score": 1}', "line 2 has a duplicate id: `1`"),
        ('{"id": 7, "score": 1}', "an id that is not in the suite: `7`"),
        ('{"id": 1, "score": 1}\n{"id": 2}', "line 2: `score` must be a number; got None"),
        (
            '{"id": 1, "prediction": "e", "logit_neutral": NaN}\n{"id": 2}',
            "`logit_neutral` must be a number; got None",
        ),
        ('{"id": 1, "prediction": 0}\n{"id": 2, "prediction": 1}', "most predictions are not"),
        ('{"id": 1}\n{"id": 2}', "no `prediction` and no `score`"),
        ('{"id": 1, "sco', "line 1 is not valid JSON"),
    ],
)
def test_invalid_predictions_are_rejected(tmp_path, lines, message):
    (tmp_path / "s.jsonl").write_text(lines)
    with pytest.raises(StudyError, match=message):
        read_command_outputs(
            tmp_path / "s.jsonl", pd.DataFrame({"id": ["1", "2"], "label": "neutral"}), NLI
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"models": [{"command": "python fit.py"}], "model": None},
            "must be a non-empty list of arguments",
        ),
        ({"models": [{"command": ["x"], "files": ["gone.py"]}], "model": None}, "no file"),
        ({"models": [{"command": ["x"], "lora": 4}], "model": None}, "`lora` has no effect"),
        ({"suites": [{**TEST, "metrics": "score"}]}, "only a command"),
        ({"margin": 2}, "less than 1"),
    ],
)
def test_invalid_settings_are_rejected(project, changes, message):
    with pytest.raises(StudyError, match=message):
        build_plan(**changes)


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


def wait_until(condition):
    """Poll `condition` for up to 60 seconds, and return its final value."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_command_children_exit_with_the_job(project):
    """The job also must not load torch."""
    spawn_child = "subprocess.Popen(['sleep', '600']).pid"
    write_script(
        setup=f"import subprocess, time; open('pid', 'w').write(str({spawn_child})); time.sleep(600)"
    )
    plan, job_specs = build_plan(**COMMAND_SETTINGS)
    run_workflow("fetch")
    spec = json.dumps(job_specs.build_run_job_spec(plan.runs[0], 1, 0))
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        Path("pid").write_text("")
        with subprocess.Popen([*JOB_COMMAND, "finetune", spec]) as process:
            assert wait_until(Path("pid").read_text)
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
            process.send_signal(signal_number)
        assert wait_until(lambda: not is_alive(Path("pid").read_text()))


def test_killed_study_restarts_without_unlocking(project):
    write_script(setup="open('pid', 'w').write(str(os.getpid())); import time; time.sleep(600)")
    write_study(**COMMAND_SETTINGS)
    run_workflow("fetch")
    Path("pid").touch()
    argv = build_snakemake_command("aggregate", "--cores", "1", "--configfile", "study.yaml")
    with subprocess.Popen(argv, start_new_session=True) as process:
        assert wait_until(Path("pid").read_text)
        os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: not is_alive(Path("pid").read_text()))
    write_script()
    assert len(load_table(run_study(**COMMAND_SETTINGS), "runs")) == 2


@pytest.mark.slow
def test_tfidf_example_gives_verdict_and_is_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/tfidf", tmp_path / "tfidf"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
    run_workflow()
    assert Path("results/tfidf/answer.txt").read_text().startswith("edited does better")
    assert "Nothing to be done" in run_workflow()


def test_label_markup_is_stripped_from_predictions(tmp_path):
    predictions = ["Neutral.", '"entailment"', "**contradiction**", "not neutral."]
    lines = (
        json.dumps({"id": index, "prediction": text}) for index, text in enumerate(predictions)
    )
    (path := tmp_path / "test.jsonl").write_text("\n".join(lines))
    suite = pd.DataFrame({"id": list("0123"), "label": "neutral"})
    actual = read_command_outputs(path, suite, NLI).predictions.tolist()
    assert actual == [1, 0, 2, len(NLI.all_labels)]


def test_remaining_time_counts_only_pending_commands(project):
    write_script()
    run_study(RUN_TARGETS, **COMMAND_SETTINGS, trials=2, part="1/2")
    for path in Path("results").glob("*/store/*/*/record.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"seconds": 7}))
    seconds_left = json.loads(
        run_cli("status", write_study(**COMMAND_SETTINGS, trials=2), "--json")
    )["seconds_left"]
    assert 7 <= seconds_left <= 15  # Two runs of about 7 s remain, in parallel or in sequence.


@pytest.mark.parametrize(
    ("executable", "is_found"),
    [("sh", True), ("./fit", True), ("fit", False), ("./data", False), ("./bin", False)],
)
def test_executable_is_found_as_subprocess_finds_it(tmp_path, executable, is_found):
    for name, mode in {"fit": 0o755, "data": 0o644}.items():
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(mode)
    (tmp_path / "bin").mkdir()
    with nullcontext() if is_found else pytest.raises(OSError):
        subprocess.run([executable], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    with nullcontext() if is_found else pytest.raises(StudyError, match="no executable file"):
        Command([executable], str(tmp_path), {}).check_executable()


def test_misspelled_executable_stops_study_before_any_job(project):
    write_study(model=None, models=[{"command": ["pyhton", "fit.py"]}])
    with pytest.raises(StudyError, match="no executable file `pyhton` in PATH"):
        run_workflow(*RUN_TARGETS)
    assert not list(Path("results").rglob("*.parquet"))
    assert "finetune" in run_workflow("-n")
    with pytest.raises(StudyError, match="no executable file `pyhton` in PATH"):
        list(describe_study_plan(load_study([Path("study.yaml")]), should_benchmark=False))
    assert "Runs:" in run_cli("plan", "study.yaml", "--profile", "slurm")
