"""A job's printed command has no secret, and still runs when it is pasted."""

import json
import re
import stat
import subprocess
import sys
from pathlib import Path

from cnli_study.jobs.spec_argument import format_spec_argument, parse_spec_argument
from tiny import RUN_TARGETS, build_plan, run_workflow

SCRIPT = """
import json, sys
assert sys.argv[1:3] == ["--api-key", "FAKE123"]
job = json.load(open(sys.argv[-1]))
with open(job["out"] + "/test.jsonl", "w") as output:
    for row in map(json.loads, open(job["suites"]["test"])):
        print(json.dumps({"id": row["id"], "prediction": row["label"]}), file=output)
"""


def test_only_spec_with_secret_is_written_to_private_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ordinary_spec, secret_spec = {"argv": ["/opt/fit", "--lr=1"]}, {"url": "https://a:b@host/x"}
    assert json.loads(format_spec_argument(ordinary_spec)) == ordinary_spec
    assert not list(tmp_path.iterdir())
    argument = format_spec_argument(secret_spec)
    assert stat.S_IMODE(Path(argument[1:]).parent.stat().st_mode) == 0o700
    monkeypatch.chdir(tmp_path.parent)
    assert parse_spec_argument(argument, tmp_path) == secret_spec


def test_pasted_command_receives_secret_that_no_log_has(project):
    Path("fit.py").write_text(SCRIPT)
    command = [sys.executable, "fit.py", "--api-key", "FAKE123"]
    plan, _ = build_plan(model=None, models=[{"command": command}])
    output = run_workflow(*RUN_TARGETS)
    log_paths = list(Path().rglob("*.log"))
    assert log_paths
    assert "FAKE123" not in "".join([output, *map(Path.read_text, log_paths)])
    record_paths = [run.spec.link / "record.json" for run in plan.runs]
    record_paths[0].unlink()
    for printed_command in re.findall(r"\S+ -S \S+job.py finetune .*", output):
        subprocess.run(printed_command, shell=True, check=True)
    assert all(path.exists() for path in record_paths)
