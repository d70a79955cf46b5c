"""A forked job behaves like a process of its own, whichever process is signalled or killed."""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.common import JOB_COMMAND
from cnli_study.base.package import ROOT
from cnli_study.jobs.fork_client import SOCKET_VARIABLE
from cnli_study.jobs.fork_server import start_fork_server

# Replaces every job with one that reports its process, and then waits for the file `finish`.
STUB_SOURCE = """
import json, os, signal, time
from pathlib import Path
from cnli_study.base.errors import StudyError
from cnli_study.jobs import dispatch, fork_server

def stop_job(*_):
    raise StudyError("saved and stopped")

def run_job(rule, spec, log_path):
    signal.signal(signal.SIGTERM, stop_job)
    print(json.dumps([os.getpid(), os.getppid(), os.getcwd(), os.environ["MARKER"]]), flush=True)
    while not Path("finish").exists():
        time.sleep(0.01)

dispatch.run_job = run_job
dispatch.list_job_modules = lambda rule, spec: []
if os.environ.get("HAS_GPU_CONTEXT"):
    fork_server._has_initialized_gpu = lambda: True
"""


@pytest.fixture(autouse=True)
def stub_jobs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(STUB_SOURCE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT / 'workflow/scripts'}")
    monkeypatch.chdir(tmp_path)
    yield
    (tmp_path / "finish").touch()


def start_job(directory=Path()):
    """Return the client, the job's process and its parent, once the job is running."""
    client = subprocess.Popen(
        [*JOB_COMMAND, "stamp", "{}", "--log", "job.log"],
        cwd=directory,
        env=os.environ | {"MARKER": "from the client"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    job_pid, parent_pid, *state = json.loads(client.stdout.readline())
    assert state == [str(directory.resolve()), "from the client"]
    return client, psutil.Process(job_pid), psutil.Process(parent_pid)


def wait_until_exited(process):
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_job_runs_in_worker_with_client_state():
    Path("elsewhere").mkdir()
    with start_fork_server():
        socket_directory = Path(os.environ[SOCKET_VARIABLE]).parent
        assert stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
        client, job, server = start_job(Path("elsewhere"))
        assert job.pid != client.pid
        Path("elsewhere/finish").touch()
        assert client.wait(60) == 0
    assert (server.is_running(), socket_directory.exists()) == (False, False)


def test_sigterm_reaches_only_its_job():
    with start_fork_server():
        (client, *_), (other_client, *_) = start_job(), start_job()
        client.terminate()
        assert client.communicate(timeout=60)[1] == "Error: saved and stopped\n"
        assert client.returncode == 1
        assert "saved and stopped" in Path("job.log").read_text()
        Path("finish").touch()
        assert other_client.wait(60) == 0


def test_killed_worker_kills_client_with_same_signal():
    with start_fork_server():
        client, job, _ = start_job()
        job.send_signal(signal.SIGUSR1)
        assert client.wait(60) == -signal.SIGUSR1


def test_killed_client_kills_worker():
    with start_fork_server():
        client, job, _ = start_job()
        client.kill()
        wait_until_exited(job)


def test_killed_server_loses_no_job():
    with start_fork_server():
        client, _, server = start_job()
        server.kill()
        wait_until_exited(server)
        later_client, later_job, _ = start_job()
        assert later_job.pid == later_client.pid
        Path("finish").touch()
        assert (client.wait(60), later_client.wait(60)) == (0, 0)


def test_server_exits_with_killed_owner(monkeypatch):
    source = (
        "import os, time\nfrom cnli_study.jobs.fork_server import start_fork_server\n"
        f"with start_fork_server(): print(os.environ['{SOCKET_VARIABLE}'], flush=True); time.sleep(120)"
    )
    owner = subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True)
    monkeypatch.setenv(SOCKET_VARIABLE, socket_path := owner.stdout.readline().strip())
    client, _, server = start_job()
    owner.kill()
    wait_until_exited(server)
    assert not Path(socket_path).parent.exists()
    Path("finish").touch()
    assert client.wait(60) == 0


def test_server_with_gpu_context_forks_nothing(monkeypatch):
    monkeypatch.setenv("HAS_GPU_CONTEXT", "1")
    with start_fork_server():
        client, job, _ = start_job()
        assert job.pid == client.pid


def test_long_socket_path_disables_server(tmp_path, monkeypatch):
    (long_directory := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long_directory))
    with start_fork_server():
        client, job, _ = start_job()
        assert job.pid == client.pid


def test_client_imports_no_slow_module():
    with start_fork_server():
        Path("finish").touch()
        client = subprocess.run(
            [*JOB_COMMAND, "stamp", "{}"],
            env=os.environ | {"MARKER": "", "PYTHONPROFILEIMPORTTIME": "1"},
            capture_output=True,
            text=True,
            check=True,
        )
    modules = {line.rpartition("|")[2].strip() for line in client.stderr.splitlines()}
    assert "cnli_study.jobs.fork_client" in modules
    assert not modules & {"site", "enum", "json", "pathlib", "re", "typing"}


def test_job_runs_without_script_directory_in_path(monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    client, job, _ = start_job()
    assert job.pid == client.pid
