"""Run the real workflow, with its jobs executed in the test process.

Snakemake builds the DAG and schedules it in a fork, and sends each shell command to the test
process. No job then imports torch again, and a test can patch and count what the jobs do.
"""

import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import smart_open  # noqa: F401
import snakemake.cli
import snakemake_executor_plugin_slurm  # noqa: F401 (imported once, before forking)

from cnli_study.base.errors import StudyError
from cnli_study.base.package import ROOT
from cnli_study.jobs.dispatch import run_job
from cnli_study.jobs.spec_argument import parse_spec_argument

# It finds and imports Snakemake's plugins, which every fork would otherwise do again.
snakemake.cli.get_argument_parser()


def _run_scheduler(arguments, pipe, output):
    def send_command(command, **_):
        pipe.send(command)
        exit_status = pipe.recv()
        return SimpleNamespace(wait=lambda: exit_status)

    sys.modules["snakemake.shell"].sp = SimpleNamespace(
        **vars(subprocess) | {"Popen": send_command}
    )
    sys.stdout = sys.stderr = output
    try:
        snakemake.cli.main(arguments)
    except SystemExit as exit_request:
        output.write(exit_request.code if isinstance(exit_request.code, str) else "")
        output.flush()
        os._exit(bool(exit_request.code))


def run_dag(*arguments):
    """Run Snakemake with `arguments` and return its output, or raise the first job's exception."""
    options = ["--cores", "1", "--scheduler", "greedy", "--snakefile", str(ROOT / "Snakefile")]
    parent_pipe, child_pipe = multiprocessing.Pipe()
    failures = []
    with tempfile.TemporaryFile("w+") as output:
        if not (child_pid := os.fork()):
            try:
                parent_pipe.close()
                _run_scheduler([*map(str, arguments), *options], child_pipe, output)
            finally:
                os._exit(1)
        child_pipe.close()
        while True:
            try:
                *_, rule, spec, _, log = shlex.split(parent_pipe.recv())
            except EOFError:
                break
            try:
                run_job(rule, parse_spec_argument(spec), Path(log))
                parent_pipe.send(0)
            except Exception as error:
                failures.append(error)
                parent_pipe.send(1)
        exit_status = os.waitpid(child_pid, 0)[1]
        output.seek(0)
        output_text = output.read()
    if failures:
        raise failures[0]
    if exit_status:
        raise StudyError(output_text[-3000:])
    return output_text
