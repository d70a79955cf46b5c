"""The job events that `run` receives from its Snakemake logger plugin."""

import os
import sys
from pathlib import Path

import pytest

from cnli_study.console.job_events import JobEvent, JobState
from cnli_study.console.run import _start_snakemake
from cnli_study.console.snakemake_log import SnakemakeLog

FAILING_SNAKEFILE = """
rule train:
    log: "a.log, b/train.log"
    shell: "echo 'Warning: few rows' >&2; echo 'Error: no GPU' > {log:q}; false"
"""
FAILURE_MESSAGE = "The job train failed: no GPU\n  Log: a.log, b/train.log"
USER_PLUGIN = """
import sys
from snakemake_interface_logger_plugins.base import LogHandlerBase

class LogHandler(LogHandlerBase):
    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    def emit(self, record):
        sys.stderr.write("custom logger\\n")
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_snakefile(source, *options):
    Path("Snakefile").write_text(source)
    command = [sys.executable, "-m", "snakemake", "--cores", "1", *options]
    with _start_snakemake(command, Path("snakemake.log")) as (process, log):
        log.drain_pipes(120)
        assert process.wait() == 1
    return log, list(log.read_new_messages()), Path("snakemake.log").read_text()


def test_failure_is_reported_under_quiet():
    log, messages, output = run_snakefile(FAILING_SNAKEFILE, "--quiet", "all")
    assert (log.current_rule, messages) == ("train", ["Warning: few rows", FAILURE_MESSAGE])
    assert "rule train" not in output


@pytest.mark.parametrize("options", [["--logger", "custom"], ["--profile", "site"]])
def test_user_logger_is_kept(options):
    for name, text in {
        "snakemake_logger_plugin_custom/__init__.py": USER_PLUGIN,
        "site/config.yaml": "logger: [custom]",
    }.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    log, _, output = run_snakefile(FAILING_SNAKEFILE, *options)
    assert log.failure_messages == [FAILURE_MESSAGE]
    assert "custom logger" in output


def test_snakefile_exit_message_is_last_line():
    log, messages, _ = run_snakefile("import sys\nsys.exit('Error: invalid study')")
    assert (messages, log.last_lines[-1]) == ([], "Error: invalid study")


def test_reader_buffers_partial_event_and_ignores_stderr_lookalikes():
    line = JobEvent(JobState.STARTED, "finetune", None).encode_line()
    event_pipe, event_writer, stderr_pipe, stderr_writer = map(
        os.fdopen, [*os.pipe(), *os.pipe()], ["rb", "wb"] * 2, [0] * 4, strict=True
    )
    with event_pipe, event_writer, stderr_pipe, stderr_writer:
        log = SnakemakeLog(event_pipe, stderr_pipe, Path("snakemake.log"))
        stderr_writer.write(b"rule other:\nError in rule other:\n    log: other.log\n")
        for chunk, expected_rule in [(line[:9], ""), (line[9:], "finetune")]:
            event_writer.write(chunk)
            log.drain_pipes(0)
            assert (list(log.read_new_messages()), log.current_rule) == ([], expected_rule)
