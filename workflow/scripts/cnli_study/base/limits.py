"""Size limits for data files.

For scale, SNLI train is the largest built-in corpus, with 0.5 GB and 550,152 rows.
"""

from pathlib import Path

from cnli_study.base.errors import StudyError

MAX_BYTES = 2_000_000_000
MAX_ROWS = 5_000_000
MAX_FIELD_CHARACTERS = 100_000


def check_byte_count(path: Path, byte_count: int) -> None:
    """Raise a `StudyError` that names `path` if `byte_count` exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise StudyError(
            f"{path} has at least {byte_count:,} bytes of data; the limit is {MAX_BYTES:,}. "
            "Remove unused columns, or use a sample."
        )


def check_row_count(path: Path, row_count: int) -> None:
    """Raise a `StudyError` that names `path` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise StudyError(
            f"{path} has at least {row_count:,} rows; the limit is {MAX_ROWS:,}. Use a sample."
        )


def check_file_size(path: Path) -> None:
    """Raise `StudyError` if a file, or a directory's files in total, exceed `MAX_BYTES`."""
    files = path.rglob("*") if path.is_dir() else [path]
    check_byte_count(path, sum(file.stat().st_size for file in files if file.is_file()))
