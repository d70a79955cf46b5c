"""The description of an external command that planning passes to the command's jobs."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cnli_study.base.errors import StudyError
from cnli_study.base.redaction import redact_secrets
from cnli_study.base.serialization import Serializable, StoredAs


@dataclass(frozen=True)
class Command(Serializable):
    """A user's program that replaces the built-in trainer."""

    argv: Annotated[list[str], StoredAs("argv")]
    working_directory: Annotated[str, StoredAs("working_directory")]
    # The checksum of each file that the command depends on, by path.
    file_checksums: Annotated[dict[str, str], StoredAs("files")]

    def check_executable(self) -> None:
        """Raise `StudyError` unless `argv[0]` is an executable file, from `working_directory`."""
        executable = self.argv[0]
        is_path = os.sep in executable
        candidates = (
            Path(self.working_directory, directory, executable)
            for directory in ([""] if is_path else os.get_exec_path())
        )
        if not any(map(shutil.which, candidates)):
            location = f"from {self.working_directory}" if is_path else "in PATH"
            raise StudyError(
                f"`command`: found no executable file `{redact_secrets(executable)}` {location}. "
                "Check its spelling and permissions. It does not run in a shell, so write a "
                "script's interpreter first, as in [python, train.py]."
            )
