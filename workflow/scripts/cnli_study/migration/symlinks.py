"""Restore the symlinks that an archiver such as `zip -r` replaced with copies of their targets."""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import remove_atomically, update_symlink
from cnli_study.domain.record import RECORD_FILE, RunRecord, RunStartRecord
from cnli_study.store.layout import list_attempts


def _is_copy(path: Path, original: Path) -> bool:
    """Return whether `original` has an identical file for every file in or at `path`."""
    if path.is_dir():
        return original.is_dir() and all(
            _is_copy(child, original / child.name) for child in path.iterdir()
        )
    return path.is_file() and original.is_file() and filecmp.cmp(path, original, shallow=False)


def _replace_copy(path: Path, candidates: Iterable[Path]) -> None:
    """Replace `path` with a symlink to the first of `candidates` that it is a copy of, if any."""
    if original := next((other for other in candidates if _is_copy(path, other)), None):
        remove_atomically(path)
        update_symlink(path, original)


def restore_run_symlink(run_directory: Path) -> None:
    """Replace a directory in runs/ with a symlink if it only duplicates an attempt in the store."""
    # A run of format 1 has neither record in the current format.
    with suppress(StudyError, FileNotFoundError, KeyError, TypeError):
        read_record = (
            RunRecord.read if (run_directory / RECORD_FILE).exists() else RunStartRecord.read
        )
        record = read_record(run_directory)
        key = record.input_digests.compute_run_key(record.recipe)
        _replace_copy(run_directory, list_attempts(run_directory.parents[2], key))


def restore_attempt_symlinks(study_directory: Path) -> None:
    """Replace the copies in each attempt's predictions/ and checkpoints/ with symlinks."""
    for attempt_directory in list_attempts(study_directory):
        for link_pattern, target_pattern in (
            ("predictions/*/*.parquet", "scored/*.parquet"),
            ("checkpoints/[!.]*", "checkpoints/step-*"),
        ):
            for path in list(attempt_directory.glob(link_pattern)):
                if not (path.is_symlink() or path.match(target_pattern)):
                    _replace_copy(path, sorted(attempt_directory.glob(target_pattern)))
