"""The events that the logger plugin in snakemake_runner.py sends, as one JSON object per line."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Self


class JobState(StrEnum):
    """The state that a job has entered."""

    STARTED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class JobEvent:
    """A job of `rule` has entered `state`. `log_path` is its first log file, if it has any."""

    state: JobState
    rule: str
    log_path: str | None

    def encode_line(self) -> bytes:
        """Return this event as a JSON object and a newline."""
        return f"{json.dumps(asdict(self))}\n".encode()

    @classmethod
    def decode_line(cls, line: bytes) -> Self:
        """Return the event that `encode_line` encoded as `line`."""
        fields = json.loads(line)
        return cls(JobState(fields["state"]), fields["rule"], fields["log_path"])
