"""Run an external command so that neither it nor its child processes outlive the job."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from cnli_study.base.errors import StoppedError

# The watchdog leads the command's process group, and kills the group when its stdin closes. The
# kernel closes that pipe however the job exits, even on SIGKILL.
_WATCHDOG_ARGV = ["/bin/sh", "-c", "trap '' TERM INT HUP; read _; kill -s KILL 0"]
_GRACE_PERIOD_SECONDS = 20


def _raise_stopped_error(_signal_number: int, _frame: FrameType | None) -> None:
    raise StoppedError("The command was stopped. It runs again when the study is restarted.")


def run_in_process_group(argv: Sequence[str], working_directory: Path, log_path: Path) -> int:
    """Run `argv` with its output redirected to `log_path`, and return its return code.

    A negative code is the number of the signal that ended it. Its process group is killed on exit.

    Raises:
        OSError: If the command cannot be started.
        StoppedError: If this process receives SIGTERM or SIGINT. The group is first sent SIGTERM,
            and the command has `_GRACE_PERIOD_SECONDS` to exit.
    """
    previous_handlers = {
        signal_number: signal.signal(signal_number, _raise_stopped_error)
        for signal_number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        with (
            log_path.open("wb") as log_file,
            subprocess.Popen(_WATCHDOG_ARGV, stdin=subprocess.PIPE, process_group=0) as watchdog,
        ):
            process = subprocess.Popen(
                argv,
                cwd=working_directory,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                process_group=watchdog.pid,
            )
            try:
                return process.wait()
            except StoppedError:
                for signal_number in previous_handlers:
                    signal.signal(signal_number, signal.SIG_IGN)
                os.killpg(watchdog.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_PERIOD_SECONDS)
                raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
