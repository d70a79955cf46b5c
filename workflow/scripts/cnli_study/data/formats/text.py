"""Read the lines of a UTF-8 text file, which may be gzipped."""

import gzip
from collections.abc import Iterator
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.limits import check_byte_count, check_row_count

_CHUNK_BYTES = 2**24


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def check_text_size(path: Path, *, line_per_row: bool) -> None:
    """Raise `StudyError` if the decompressed file is over the byte limit or the row limit.

    The row limit applies only if `line_per_row` is true. Bytes and lines are counted without
    parsing, so an oversized file is rejected quickly.
    """
    byte_count = line_count = 0
    with (gzip.open if _is_gzipped(path) else open)(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            byte_count += len(chunk)
            line_count += chunk.count(b"\n")
            check_byte_count(path, byte_count)
            check_row_count(path, line_count - 1 if line_per_row else 0)


def is_valid_unicode(text: str) -> bool:
    """Return False if `text` has surrogates, which `surrogateescape` uses for undecodable bytes."""
    return text.isascii() or text.encode(errors="ignore").decode() == text


def read_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines with their line endings, and without an initial byte order mark.

    Raises:
        StudyError: A line contains a NUL character or is not valid UTF-8.
    """
    opener = gzip.open if _is_gzipped(path) else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for line_number, line in enumerate(file, 1):
            if "\0" in line or not is_valid_unicode(line):
                raise StudyError(
                    f"{path}, line {line_number}: not valid UTF-8 text. Save the file as UTF-8 "
                    '(in a spreadsheet, "CSV UTF-8" or xlsx).'
                )
            yield line
