"""The paths in a study's store, and the locks that protect it."""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, read_json, remove_empty_directories, remove_path, write_json
from cnli_study.base.locks import acquire_lock
from cnli_study.domain.record import HISTORY_FILE, RECORD_FILE, START_FILE, WORK_DIRECTORY

SETTINGS_FILE = Path("store", "study.json")
# These match everything that cnli-study writes in an attempt. The record is deleted first, so that
# a partly deleted attempt is never treated as a finished run.
_ATTEMPT_FILE_PATTERNS = (
    RECORD_FILE, START_FILE, HISTORY_FILE, "resume.*.pt", "scored/*.parquet", "checkpoints/step-*",
    WORK_DIRECTORY, "**/.*.partial",
)  # fmt: skip


def list_attempts(study_directory: Path, key: str = "*") -> list[Path]:
    """Return the finished and unfinished attempt directories of a run key, oldest first.

    By default every key is listed. Locks and temporary directories start with a dot, and so do
    not match.
    """
    return sorted(study_directory.glob(f"store/{key}/[0-9][0-9][0-9]-*"))


def generate_attempt_path(study_directory: Path, key: str) -> Path:
    """Return a unique path for the next attempt of a run key, without creating the directory."""
    last_number = max(
        (int(path.name[:3]) for path in list_attempts(study_directory, key)), default=0
    )
    return study_directory / "store" / key / f"{last_number + 1:03d}-{uuid.uuid4().hex[:4]}"


def get_predictions_path(attempt_directory: Path, step: int, suite_digest: str) -> Path:
    """Return the prediction file's path for the checkpoint at `step` and a suite's digest."""
    return attempt_directory / "scored" / f"{step:d}.{suite_digest}.parquet"


def remove_broken_symlinks(directory: Path, pattern: str) -> None:
    """Delete the symlinks in `directory` that match the glob `pattern` and have no target."""
    for link in list(directory.glob(pattern)):
        if link.is_symlink() and not link.exists():
            link.unlink()


def clear_attempt(attempt_directory: Path, *, preserved_names: tuple[str, ...] = ()) -> None:
    """Delete the files that cnli-study wrote in an attempt, except those in `preserved_names`.

    User files are preserved. The directory itself is deleted if it becomes empty.
    """
    for pattern in _ATTEMPT_FILE_PATTERNS:
        matches = attempt_directory.glob(pattern)
        for path in [match for match in matches if match.name not in preserved_names]:
            remove_path(path)
    for pattern in ("checkpoints/*", "predictions/*/*"):
        remove_broken_symlinks(attempt_directory, pattern)
    remove_empty_directories(attempt_directory)


def read_last_settings(study_directory: Path) -> Json:
    """Return the `settings` and `study_files` of the study's last start, or {} if it never ran."""
    return (
        read_json(study_directory / SETTINGS_FILE)
        if (study_directory / SETTINGS_FILE).exists()
        else {}
    )


def write_last_settings(study_directory: Path, settings: Json, study_files: list[str]) -> None:
    """Store the `settings` and `study_files` that `read_last_settings` returns."""
    write_json(study_directory / SETTINGS_FILE, {"settings": settings, "study_files": study_files})


def acquire_run_lock(
    study_directory: Path, key: str, timeout_seconds: float = -1
) -> AbstractContextManager[None]:
    """Return a context manager that holds the write lock of a run key, as `acquire_lock` does.

    A second job for the same run waits for the lock, and then finds that the run is finished.
    """
    return acquire_lock(study_directory / "store" / ".locks" / key, timeout_seconds)


@contextmanager
def acquire_study_lock(study_directory: Path, *, check_run_locks: bool = False) -> Iterator[None]:
    """Hold the lock that any process must have to run or clean a study.

    Jobs can outlive a killed study, so `check_run_locks` also checks that no run is locked.

    Raises:
        StudyError: If another process holds one of those locks.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(acquire_lock(study_directory / ".lock", 1))
            keys = (
                {path.parent.name for path in list_attempts(study_directory)}
                if check_run_locks
                else ()
            )
            for key in keys:
                with acquire_run_lock(study_directory, key, 0):
                    pass
        except TimeoutError:
            raise StudyError(
                f"Another process holds this study's lock, in {study_directory}. Wait for it to "
                "finish, or stop it (on a cluster, see `squeue --me`). `cnli-study status` shows "
                "its progress."
            ) from None
        yield
