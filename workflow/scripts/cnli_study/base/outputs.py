"""Write outputs to a directory that may contain user files, never deleting or replacing those."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_sha256, read_json, write_atomically, write_json

# The manifest maps each file that cnli-study wrote in the directory to its accepted checksums.
_MANIFEST_FILE = ".written.json"


def _find_unmodified_outputs(directory: Path) -> dict[str, str]:
    """Return the checksum, by relative path, of each file that still matches the manifest."""
    manifest_path = directory / _MANIFEST_FILE
    manifest = read_json(manifest_path)["files"] if manifest_path.exists() else {}
    contained_names = (
        name
        for name in manifest
        if (directory / name).resolve().is_relative_to(directory.resolve())
    )
    checksums = {
        name: compute_sha256(directory / name)
        for name in contained_names
        if (directory / name).is_file()
    }
    return {name: checksum for name, checksum in checksums.items() if checksum in manifest[name]}


def find_user_files(directory: Path, paths: Iterable[Path]) -> list[Path]:
    """Return the `paths` that exist and are not unmodified cnli-study outputs in `directory`."""
    output_paths = {directory / name for name in _find_unmodified_outputs(directory)}
    return [path for path in paths if os.path.lexists(path) and path not in output_paths]


def copy_outputs(source_directory: Path, output_directory: Path) -> None:
    """Copy the non-hidden files in `source_directory` to `output_directory`, recursively.

    The unmodified outputs of the previous call are replaced or deleted.

    Raises:
        StudyError: If the copy would change a user's file. Nothing is written in that case.
    """
    new_checksums = {
        path.relative_to(source_directory).as_posix(): compute_sha256(path)
        for path in source_directory.rglob("[!.]*")
        if path.is_file()
    }
    old_checksums = _find_unmodified_outputs(output_directory)
    targets = [output_directory / name for name in sorted(new_checksums)]
    non_directory_parents = [
        parent
        for target in targets
        for parent in target.parents
        if parent.exists() and not parent.is_dir()
    ]
    for path in non_directory_parents + find_user_files(output_directory, targets):
        new_checksum = new_checksums.get(os.path.relpath(path, output_directory))
        if not path.is_file() or compute_sha256(path) != new_checksum:
            raise StudyError(
                f"{path} is not an unmodified cnli-study output and would be replaced, so nothing "
                "was written. Move it, or choose another output directory."
            )
    # The manifest is written first and accepts both versions of each file, so that no output is
    # mistaken for a user's file if this process is killed.
    manifest = {
        name: [new_checksums.get(name), old_checksums.get(name)]
        for name in sorted(new_checksums | old_checksums)
    }
    write_json(output_directory / _MANIFEST_FILE, {"files": manifest})
    for name in old_checksums.keys() - new_checksums.keys():
        (output_directory / name).unlink()
    for name in new_checksums:
        with write_atomically(output_directory / name) as temporary_path:
            shutil.copyfile(source_directory / name, temporary_path)
