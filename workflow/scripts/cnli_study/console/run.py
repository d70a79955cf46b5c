"""The `cnli-study run` command: run Snakemake as a subprocess, and display the study's progress."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.formatting import format_count, join_words
from cnli_study.config.load import load_study
from cnli_study.console.launch import add_event_logger
from cnli_study.console.snakemake_log import SnakemakeLog
from cnli_study.console.status import StatusMonitor, StudyStatus
from cnli_study.console.views import create_progress_view
from cnli_study.plan.interim_analyses import describe_interim_status
from cnli_study.plan.outputs import format_closing_message
from cnli_study.plan.plan import Plan
from cnli_study.plan.stamps import get_interim_verdict_paths, get_results_stamp_path
from cnli_study.store.layout import acquire_study_lock

_POLL_INTERVAL_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1
_RESUME_HINT = "Finished runs are kept. Rerun the same command to resume."


def _create_parent_death_hook() -> Callable[[], object] | None:
    """Return a `preexec_fn` that makes Linux kill the child when this process dies.

    Killing `cnli-study run` then also kills Snakemake. Return None on other platforms.
    """
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def _start_snakemake(
    command: list[str], log_path: Path
) -> Iterator[tuple[subprocess.Popen[bytes], SnakemakeLog]]:
    """Start the Snakemake argv `command`, and yield its process and the reader of its output."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as event_pipe:
        try:
            process = subprocess.Popen(
                add_event_logger(command, write_descriptor),
                stderr=subprocess.PIPE,
                pass_fds=[write_descriptor],
                preexec_fn=_create_parent_death_hook(),
            )
        finally:
            os.close(write_descriptor)
        assert process.stderr
        with process.stderr:
            yield process, SnakemakeLog(event_pipe, process.stderr, log_path)


@contextmanager
def _forward_stop_signals(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Forward SIGINT and SIGTERM to `process`, so that Snakemake can shut down gracefully.

    Yield a list to which each received signal is appended. Handlers can be installed only in the
    main thread, so in other threads the list stays empty.
    """
    received_signals: list[int] = []

    def forward_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        # A terminal sends Ctrl-C to Snakemake directly, and a second one would abort its cleanup.
        if signal_number != signal.SIGINT or not sys.stdin.isatty():
            process.send_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    stop_signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {
        stop_signal: signal.signal(stop_signal, forward_signal) for stop_signal in stop_signals
    }
    try:
        yield received_signals
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)


def _format_start_lines(
    monitor: StatusMonitor, status: StudyStatus, study_file: Path
) -> Iterator[str]:
    """Yield the lines that describe the study and its pending runs before Snakemake starts."""
    plan, study = monitor.plan, monitor.study
    model_names = join_words(model.name for model in plan.models)
    yield f"Study {study.study}: {model_names} on {join_words(arm.name for arm in study.arms)}."
    if study.partial:
        yield f"Analysing the {format_count(len(status.finished_runs), 'run')} finished so far."
        return
    if study.looks:
        yield describe_interim_status(plan, get_interim_verdict_paths(plan))
    yield from monitor.reuse_plan.describe_reuse([str(study_file)])
    yield (
        f"{format_count(len(status.runs), 'run')}, "
        f"{len(status.runs) - len(status.finished_runs):,} pending."
    )


def _format_final_message(monitor: StatusMonitor, status: StudyStatus) -> str:
    """Return the study's conclusion if its report is current, or else the finished run count."""
    study, plan = monitor.study, monitor.plan
    progress = f"{len(status.finished_runs):,} of {format_count(len(status.runs), 'run')} finished."
    if study.part:
        return f"Part {study.part.number}/{study.part.of}: {progress} `export` bundles them.\n"
    return (
        format_closing_message(plan, get_results_stamp_path(plan, monitor.reuse_plan.finished_runs))
        or f"{progress}\n"
    )


def _build_failure_error(log: SnakemakeLog, log_path: Path) -> StudyError:
    """Return an error that reports a full disk, else the last failed job, else the log's tail."""
    if log.disk_full_message:
        return StudyError(log.disk_full_message)
    message = "\n".join(log.last_lines).strip().removeprefix("Error: ")
    if log.failure_messages:
        message = f"{log.failure_messages[-1]}\n{_RESUME_HINT}"
    return StudyError(f"{message or 'Snakemake was killed.'}\nSnakemake's log: {log_path}")


def run_with_progress(study_file: Path, overrides: Json, command: list[str]) -> Plan:
    """Run Snakemake until it exits, display the study's progress, and return the study's plan.

    `command` is the Snakemake argv for `study_file` with `overrides`.

    Raises:
        StudyError: The study is invalid or locked, Snakemake failed, or a stop signal arrived.
    """
    monitor = StatusMonitor(load_study([study_file], overrides))
    plan, status = monitor.plan, monitor.poll_status()
    if plan.study_directory.is_dir() and not monitor.study.partial:
        # Fail early if the study is locked. Snakemake would too, but only after the start lines.
        with acquire_study_lock(plan.study_directory):
            pass
    printed_lines = set(start_lines := list(_format_start_lines(monitor, status, study_file)))
    log_path = plan.output_directory / "logs" / "snakemake.log"
    print(*start_lines, f"Snakemake's log: {log_path}", sep="\n", flush=True)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    messages: list[str] = []
    with (
        _start_snakemake(command, log_path) as (process, log),
        _forward_stop_signals(process) as received_signals,
        create_progress_view(status) as view,
    ):
        while process.returncode is None:
            log.drain_pipes(_POLL_INTERVAL_SECONDS)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_INTERVAL_SECONDS / 20)
            log.drain_pipes(0)
            status = monitor.poll_status()
            messages = [*messages, *log.read_new_messages()]
            # While no job is running, a failure may end the study, and the final error would then
            # report it. It is deferred so that it is not printed twice.
            deferred_failures = (
                []
                if status.running_jobs
                else [message for message in messages if message in log.failure_messages]
            )
            for message in ["Stopping."] if received_signals else messages:
                if message not in printed_lines and message not in deferred_failures:
                    printed_lines.add(message)
                    view.print_message(message)
            messages = deferred_failures
            view.show_status(status, log.current_rule)
    if received_signals:
        raise StudyError(f"Stopped. {_RESUME_HINT}")
    if process.returncode:
        raise _build_failure_error(log, log_path)
    print(_format_final_message(monitor, status), end="", flush=True)
    return plan
