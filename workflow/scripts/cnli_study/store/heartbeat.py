"""Heartbeat files, which report the progress of a run's job to any machine that shares the disk."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cnli_study.base.errors import StoppedError
from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.domain.runs import RunSpec

_INTERVAL_SECONDS = 1.0
# An older heartbeat means that the job is dead. This allows for NFS caching and for clock skew.
_TIMEOUT_SECONDS = 90


@dataclass
class Heartbeat(Serializable):
    """The Snakemake rule, log path, process and training progress of a run's job."""

    rule: Annotated[str, StoredAs("rule")] = ""
    log: Annotated[str | None, StoredAs("log")] = None
    host: Annotated[str, StoredAs("host")] = ""
    pid: Annotated[int, StoredAs("pid")] = 0
    step: Annotated[int, StoredAs("step")] = 0
    step_count: Annotated[int, StoredAs("steps")] = 0
    # The training time so far, including the time before any resumption.
    seconds: Annotated[float, StoredAs("seconds")] = 0.0
    # The error message, if the job failed.
    error_message: Annotated[str | None, StoredAs("cause")] = None


_current_heartbeat = Heartbeat()


def _get_heartbeat_path(run: RunSpec) -> Path:
    return Path(run.study_directory, "logs", "heartbeats", f"{run.name}.beat")


def report_progress(step: int, step_count: int, elapsed_seconds: float) -> None:
    """Set the training progress that this process's next heartbeat reports."""
    heartbeat = _current_heartbeat
    heartbeat.step, heartbeat.step_count, heartbeat.seconds = step, step_count, elapsed_seconds


def _write_heartbeat(path: Path) -> None:
    with suppress(OSError):  # A run must not fail because its heartbeat cannot be written.
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".new")
        temporary_path.write_text(json.dumps(_current_heartbeat.to_json()), encoding="utf-8")
        temporary_path.replace(path)


@contextmanager
def run_heartbeat(run: RunSpec, rule: str, log_path: Path | None = None) -> Iterator[None]:
    """Write the heartbeat file of `run` every second, from a thread, until the block exits.

    The caller must hold the run's lock. If the block fails with anything but `StoppedError`, the
    file remains and records the error message. Otherwise it remains only if the process is killed.
    """
    initial_state = Heartbeat(
        rule, str(log_path) if log_path else None, socket.gethostname(), os.getpid()
    )
    vars(_current_heartbeat).update(vars(initial_state))
    path, stop_event = _get_heartbeat_path(run), threading.Event()

    def write_until_stopped() -> None:
        while not stop_event.wait(_INTERVAL_SECONDS):
            _write_heartbeat(path)

    _write_heartbeat(path)
    thread = threading.Thread(target=write_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    except Exception as error:
        _current_heartbeat.error_message = (
            None if isinstance(error, StoppedError) else str(error) or repr(error)
        )
        raise
    finally:
        stop_event.set()
        thread.join()
        if _current_heartbeat.error_message:
            _write_heartbeat(path)
        else:
            path.unlink(missing_ok=True)


def read_heartbeat(run: RunSpec) -> Heartbeat | None:
    """Return the heartbeat of a running or failed job, or None if there is no job or it died."""
    try:
        with _get_heartbeat_path(run).open(encoding="utf-8") as file:
            heartbeat, mtime = (
                Heartbeat.from_json(json.load(file)),
                os.fstat(file.fileno()).st_mtime,
            )
        if heartbeat.host == socket.gethostname() and not heartbeat.error_message:
            with suppress(PermissionError):
                os.kill(heartbeat.pid, 0)  # Signal 0 only checks that the process exists.
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return heartbeat if heartbeat.error_message or time.time() - mtime < _TIMEOUT_SECONDS else None
