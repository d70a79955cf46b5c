"""Digests, and atomic file operations that leave either a complete file or none."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.package import RESULTS_FORMAT

Json = dict[str, Any]


def compute_digest(*values: object) -> str:
    """Return a hash of JSON-serializable `values` as 12 hex digits, ignoring dict key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def compute_seeded_rank(*values: object) -> int:
    """Return a pseudo-random sort key for `values`, independent of platform and library version."""
    return int(compute_digest(*values), 16)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 hex digest of a file, or of the names and contents of a directory's files.

    Hidden files and caches in a directory are ignored.
    """
    if path.is_dir():
        names = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        # `datasets` writes cache-*.arrow files to a saved dataset's directory on each `map` call.
        listing = [
            (name.as_posix(), compute_sha256(path / name))
            for name in names
            if not any(part.startswith((".", "cache-", "__pycache__")) for part in name.parts)
        ]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_path(path: Path) -> None:
    """Delete a file, symlink or directory tree, if it exists. Symlinks are not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the directory of `path`, so that a rename is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_atomically(path: Path) -> None:
    """Rename an existing `path` and then delete it, so that it is never seen partly deleted."""
    remove_path(path.rename(_make_temporary_path(path)))


def apply_umask(file: Path) -> None:
    """Set the mode of `file` from the umask, since some libraries write owner-only files."""
    umask = os.umask(0o077)
    os.umask(umask)
    with suppress(OSError):  # Some file systems do not support permission modes.
        file.chmod(0o666 & ~umask)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success.

    The files are flushed to disk before the rename. If the block raises, the temporary path is
    deleted and `target` is unchanged.

    Raises:
        StudyError: If the block or the rename raises `OSError`.
    """
    temporary_path = _make_temporary_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        for path in temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]:
            if path.is_file():
                apply_umask(path)
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        if temporary_path.is_dir():
            remove_path(target)
        temporary_path.replace(target)
    except OSError as error:
        raise StudyError(
            f"Could not write {target}: {error}. Any previous version is intact. "
            "Check the disk's free space, quota and permissions, then run the same command again."
        ) from error
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically, adding the key `format_version`."""
    write_text(path, json.dumps({"format_version": RESULTS_FORMAT, **content}, indent=1) + "\n")


def read_json(path: Path) -> Json:
    """Return the JSON object in `path`.

    Raises:
        DamagedFileError: If the file is not valid JSON in UTF-8.
        StudyError: If its `format_version` is greater than `RESULTS_FORMAT`.
    """
    try:
        content: Json = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise DamagedFileError(path) from error
    if content.get("format_version", RESULTS_FORMAT) > RESULTS_FORMAT:
        raise StudyError(
            f"{path} was written by a newer cnli-study: its `format_version` is "
            f"{content['format_version']}, and this release reads up to {RESULTS_FORMAT}. "
            "Upgrade cnli-study to open it."
        )
    return content


def is_complete_file(path: Path) -> bool:
    """Return whether `path` exists and, if it is Parquet or JSON, ends as that format must."""
    expected_ending = {".parquet": b"PAR1", ".json": b"}"}.get(path.suffix)
    if not expected_ending:
        return path.exists()
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            return file.read().rstrip().endswith(expected_ending)
    except OSError:
        return False


def update_symlink(link: Path, target: Path) -> None:
    """Atomically create or replace `link` as a relative symlink to `target`."""
    relative_target = Path(os.path.relpath(target, link.parent))
    if not (link.is_symlink() and link.readlink() == relative_target):
        link.parent.mkdir(parents=True, exist_ok=True)
        (temporary_link := _make_temporary_path(link)).symlink_to(relative_target)
        temporary_link.replace(link)


def remove_empty_directories(root: Path) -> None:
    """Delete every empty directory under `root`, and then `root` itself if it is empty."""
    for directory, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            Path(directory).rmdir()


def write_latest_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `path`, which is named KIND.DIGEST.json, and delete the other files of that KIND."""
    write_json(path, content)
    for sibling in path.parent.glob(f"{path.name.partition('.')[0]}.*.json"):
        if sibling != path:
            sibling.unlink()
