"""Exceptions and messages that are shown to users without a traceback."""

import errno
import os
import re
from pathlib import Path

MEMORY_HINT = (
    "To use less memory, set `micro_batch`, `prediction_tokens` or `lora`, or run fewer jobs in "
    "parallel with `--cores`. On a cluster, request more, as in "
    "`--set-resources finetune:mem_mb=32000`."
)
OUT_OF_MEMORY_MESSAGE = f"The job ran out of memory. {MEMORY_HINT}"
# cuBLAS reports NOT_INITIALIZED if it cannot allocate its handle.
_GPU_OUT_OF_MEMORY_PATTERN = re.compile(
    r"\bOutOfMemoryError|\b(CUDA|HIP)\b.*out of memory|_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED"
)


class StudyError(Exception):
    """An error whose message states the problem, its location and the fix.

    It is shown without a traceback.
    """


class DamagedFileError(StudyError):
    """A stored file is truncated or cannot be parsed."""

    def __init__(self, path: Path, detail: str = "") -> None:
        """Build the message for `path`. `detail` is an optional sentence to include in it."""
        separator = " " if detail else ""
        super().__init__(
            f"{path} is damaged. {detail}{separator}Restore it from a backup, or delete it and "
            "run the study again, which first reports what must be recomputed."
        )


class StoppedError(StudyError):
    """A job received a stop signal, and saved any resumable state before it exited."""


def is_gpu_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an exception that it wraps, is a failed allocation on a GPU."""
    if _GPU_OUT_OF_MEMORY_PATTERN.search(f"{type(error).__name__}: {error}"):
        return True
    return error.__context__ is not None and is_gpu_out_of_memory(error.__context__)


def describe_full_disk(error_text: str) -> str | None:
    """Return a message for users if `error_text` reports a full disk or quota, otherwise None."""
    for system_message in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if system_message in error_text:
            return f"{system_message}. Free some disk space, then run the same command to resume."
    return None
