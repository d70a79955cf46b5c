"""Extract one data file from a zip archive."""

import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from cnli_study.base.errors import StudyError
from cnli_study.base.limits import check_byte_count

_NON_DATA_PREFIXES = (".", "__macosx", "readme", "licen", "copying", "citation")


def is_data_file(name: str, suffixes: Collection[str]) -> bool:
    """Return whether a member has one of `suffixes` and is neither hidden nor documentation."""
    path = PurePosixPath(name.lower().removesuffix(".gz"))
    return path.suffix in suffixes and not any(
        part.startswith(_NON_DATA_PREFIXES) for part in path.parts
    )


@contextmanager
def extract_data_file(path: Path, member: str | None, suffixes: Collection[str]) -> Iterator[Path]:
    """Extract `member`, or else the only data file, and yield the path of the temporary copy.

    A `StudyError` from the `with` block is raised again with the member's path in the archive
    substituted for the temporary path.

    Raises:
        StudyError: Not exactly one member matches, or the member is over the size limit.
        zipfile.BadZipFile: The archive is corrupt, encrypted or compressed by an unknown method.
    """
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as temporary_directory:
        data_files = [name for name in archive.namelist() if is_data_file(name, suffixes)]
        matches = [name for name in archive.namelist() if name == member] if member else data_files
        if len(matches) != 1:
            raise StudyError(
                f"{path} contains {len(data_files)} data files ({', '.join(data_files[:10])}). "
                "Set `member` to one of them, or extract the archive."
            )
        check_byte_count(path, archive.getinfo(matches[0]).file_size)
        extracted_path = Path(temporary_directory, PurePosixPath(matches[0]).name)
        try:
            with archive.open(matches[0]) as source, extracted_path.open("wb") as target:
                shutil.copyfileobj(source, target)
        except RuntimeError as error:  # The member is encrypted, or its compression is unsupported.
            raise zipfile.BadZipFile(error) from error
        try:
            yield extracted_path
        except StudyError as error:
            error.args = (str(error).replace(str(extracted_path), f"{path}/{matches[0]}"),)
            raise
