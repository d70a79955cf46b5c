"""Extract warnings, job failures and the current rule from Snakemake while it runs."""

import os
import re
import select
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from cnli_study.base.errors import MEMORY_HINT, describe_full_disk
from cnli_study.console.job_events import JobEvent, JobState

# Each entry of a job's log starts with a timestamp.
_TIMESTAMP_PATTERN = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ", re.MULTILINE)


def _read_failure_cause(job_log_path: Path) -> str:
    """Return the error in the last entry of a job's log, or the likely causes if there is none."""
    text = (
        job_log_path.read_text(encoding="utf-8", errors="replace") if job_log_path.exists() else ""
    )
    last_entry = _TIMESTAMP_PATTERN.split(text)[-1].strip()
    if last_entry.startswith("Error: "):
        return last_entry.removeprefix("Error: ")
    if "Traceback" in last_entry:
        return last_entry.splitlines()[-1]
    return (
        "it was killed or could not start, possibly because of a time or memory limit. "
        f"{MEMORY_HINT}"
    )


class SnakemakeLog:
    """Reads job events from `event_pipe`, and copies `stderr_pipe` to the end of `log_path`.

    Stderr has the text that Snakemake's logger never receives: the warnings of jobs, and the
    message of `sys.exit` in the Snakefile. The pipe is read rather than the file, because the jobs
    of an earlier invocation may still be writing to the file.
    """

    def __init__(self, event_pipe: IO[bytes], stderr_pipe: IO[bytes], log_path: Path) -> None:
        self._event_pipe, self._stderr_pipe, self._log_path = event_pipe, stderr_pipe, log_path
        self._buffers = {event_pipe: b"", stderr_pipe: b""}
        for pipe in self._buffers:
            os.set_blocking(pipe.fileno(), False)
        # The rule that Snakemake started most recently.
        self.current_rule = ""
        self.failure_messages: list[str] = []
        self.last_lines: deque[str] = deque(maxlen=12)
        self.disk_full_message: str | None = None

    def drain_pipes(self, timeout_seconds: float) -> None:
        """Buffer output until the timeout or EOF, so that a full pipe never blocks Snakemake."""
        deadline, open_pipes = time.monotonic() + timeout_seconds, list(self._buffers)
        while open_pipes and (
            ready_pipes := select.select(open_pipes, [], [], max(0, deadline - time.monotonic()))[0]
        ):
            for pipe in ready_pipes:
                if not (chunk := pipe.read()):
                    open_pipes.remove(pipe)
                    continue
                self._buffers[pipe] += chunk
                if pipe is self._stderr_pipe:
                    with suppress(OSError), self._log_path.open("ab") as file:
                        file.write(chunk)

    def _pop_complete_lines(self, pipe: IO[bytes]) -> list[bytes]:
        *lines, self._buffers[pipe] = self._buffers[pipe].split(b"\n")
        return lines

    def read_new_messages(self) -> Iterator[str]:
        """Consume the complete buffered lines, and yield warnings, power estimates and failures.

        This also updates the public attributes.
        """
        for raw_line in self._pop_complete_lines(self._stderr_pipe):
            line = raw_line.decode(errors="replace")
            self.last_lines.append(line)
            self.disk_full_message = self.disk_full_message or describe_full_disk(line)
            if line.startswith(("Warning: ", "Power: ")):
                yield line
        for event in map(JobEvent.decode_line, self._pop_complete_lines(self._event_pipe)):
            if event.state is JobState.STARTED:
                self.current_rule = event.rule
            elif event.log_path:
                self.failure_messages.append(
                    f"The job {event.rule} failed: "
                    f"{_read_failure_cause(Path(event.log_path))}\n  Log: {event.log_path}"
                )
                yield self.failure_messages[-1]
