"""Fork each local job from a process that has already imported the job's libraries.

Importing pandas takes longer than most table jobs, and importing torch and transformers longer than
a short fine-tune on a GPU. The server belongs to one Snakemake process and exits with it. It holds
no state of the study: without it, each job runs in its own process and gives the same result.
"""

import ctypes
import gc
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, NoReturn

from cnli_study.base.package import ROOT
from cnli_study.jobs import dispatch
from cnli_study.jobs.fork_client import SOCKET_VARIABLE
from cnli_study.jobs.spec_argument import parse_spec_argument

_SERVER_ENVIRONMENT = {
    # Thread pools do not survive a fork. A fine-tune sets its own thread count.
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")},
    # Libraries ask at import whether there is a GPU. This answers without initialising CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_CUDA_ERROR_NOT_INITIALIZED = 3


class _Request(NamedTuple):
    """The process state that a client sends, with its three standard streams as `descriptors`."""

    descriptors: list[int]
    argv: list[str]
    directory: str
    environment: dict[str, str]


@contextmanager
def start_fork_server() -> Iterator[None]:
    """Serve the jobs that this process starts, until the context exits or this process dies.

    No server starts outside Linux, where forking after these imports is unsafe, or if the socket
    cannot be created. The socket's directory has mode 0700, which keeps other users out.
    """
    with (
        tempfile.TemporaryDirectory(prefix="cnli-study-", ignore_cleanup_errors=True) as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        socket_path = str(Path(directory, "jobs"))
        if sys.platform != "linux" or not _try_listen(listener, socket_path):
            yield
            return
        script_path = ROOT / "workflow" / "scripts" / "job_server.py"
        # Leaving this block closes the server's standard input, which tells it to exit.
        with subprocess.Popen(
            [sys.executable, script_path, str(listener.fileno()), socket_path],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | _SERVER_ENVIRONMENT,
        ):
            # With the server as the only listener, its death refuses connections at once.
            listener.close()
            os.environ[SOCKET_VARIABLE] = socket_path
            try:
                yield
            finally:
                del os.environ[SOCKET_VARIABLE]


def _try_listen(listener: socket.socket, socket_path: str) -> bool:
    """Listen at `socket_path`. Return False if the path is too long or its file system refuses."""
    try:
        listener.bind(socket_path)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        return False
    return True


def _has_initialized_gpu() -> bool:
    """Return whether this process has opened a GPU driver, which a forked child could not use."""
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
            return True
    return any(os.path.realpath(link) == "/dev/kfd" for link in Path("/proc/self/fd").iterdir())


def _receive_request(connection: socket.socket) -> _Request:
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as stream:
        return _Request(descriptors, *marshal.load(stream))


def _send_number(connection: socket.socket, number: int) -> None:
    with suppress(OSError):  # The client was killed.
        connection.sendall(b"%d\n" % number)


def _preload_modules(request: _Request) -> None:
    """Import the modules of the request's job. The worker reports any failure when it retries."""
    with suppress(Exception):
        spec = parse_spec_argument(request.argv[2], Path(request.directory))
        for module_name in dispatch.list_job_modules(request.argv[1], spec):
            with suppress(ModuleNotFoundError):
                import_module(module_name)


def _accept_jobs(listener: socket.socket) -> tuple[socket.socket, _Request] | None:
    """Fork a worker for each request, and report its exit status to its client.

    Returns:
        In a worker, its connection and request. In the server, None once standard input is closed
        or an import has initialised a GPU.
    """
    connections: dict[int, socket.socket] = {}
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    descriptors = [sys.stdin.fileno(), listener.fileno(), wakeup_reader.fileno()]
    while sys.stdin.fileno() not in (readable := select.select(descriptors, [], [])[0]):
        if wakeup_reader.fileno() in readable:
            wakeup_reader.recv(4096)
            for worker_pid in list(connections):
                exited_pid, wait_status = os.waitpid(worker_pid, os.WNOHANG)
                if exited_pid:
                    with connections.pop(worker_pid) as connection:
                        _send_number(connection, os.waitstatus_to_exitcode(wait_status))
        if listener.fileno() not in readable:
            continue
        connection, _ = listener.accept()
        try:
            request = _receive_request(connection)
        except (OSError, EOFError):  # The client was killed while it was sending.
            connection.close()
            continue
        _preload_modules(request)
        if _has_initialized_gpu():
            break
        # A worker's garbage collection would otherwise copy every page of the imported objects.
        gc.freeze()
        if not (worker_pid := os.fork()):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (listener, wakeup_reader, wakeup_writer, *connections.values()):
                inherited.close()
            return connection, request
        connections[worker_pid] = connection
        for descriptor in request.descriptors:
            os.close(descriptor)
    return None


def _run_worker(connection: socket.socket, request: _Request) -> NoReturn:
    """Take over the client's process state and run its job. Die if the client dies."""

    def die_with_client() -> None:
        with suppress(OSError):
            connection.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    for target, descriptor in enumerate(request.descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(request.directory)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.argv, tempfile.tempdir = request.argv, None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.enable()
    threading.Thread(target=die_with_client, daemon=True).start()
    _send_number(connection, os.getpid())
    exit_status = 1
    try:
        exit_status = dispatch.main()
    finally:
        # The server reports the status too, but may have been killed.
        _send_number(connection, exit_status)
    sys.exit(exit_status)


def main() -> None:
    """Serve on the listening socket whose descriptor and path are the two arguments."""
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    listener, socket_path = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    if job := _accept_jobs(listener):
        _run_worker(*job)
    # A killed Snakemake cannot remove its directory.
    with suppress(OSError):
        socket_path.unlink()
        socket_path.parent.rmdir()
    os._exit(0)
