"""Read TSV and CSV files, detecting the header, delimiter and quoting from their content."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import format_count
from cnli_study.base.limits import MAX_FIELD_CHARACTERS
from cnli_study.config.corpus import Dialect
from cnli_study.data.columns import (
    build_numbered_names,
    find_columns,
    is_header,
    is_standard_header,
)
from cnli_study.data.formats.raw_row import RawRow
from cnli_study.data.formats.text import check_text_size, read_lines

HEADER_SEARCH_ROWS = 50
_DELIMITERS = "\t,;|"
_FULLY_QUOTED_LINE = re.compile(r'"[^"]*"([\t,; ]"[^"]*")+\s*')


class _ParseError(Exception):
    """The file does not parse with one quoting mode. Another mode may still parse it."""


@dataclass(frozen=True)
class Header:
    """The header of a delimited file, or a candidate for it."""

    # Lines are numbered from 1. The number is 0 if the file has no header line.
    line_number: int
    names: tuple[str, ...]
    delimiter: str
    # R's `write.table` quotes every column name, may delimit with spaces, and writes a first column
    # of row names that has no header cell.
    is_quoted: bool = False
    has_row_names: bool = False


def _build_numbered_header(candidates: list[Header], dialect: Dialect) -> Header | None:
    """Return a header of column numbers, or None if `dialect` does not select columns by number.

    The header has the delimiter and width that most candidates have. Tabs win ties. The result is
    also None if no candidate has more than one cell.
    """
    shape_counts = Counter(
        (candidate.delimiter, len(candidate.names))
        for candidate in candidates
        if candidate.names[1:]
    )
    if not shape_counts:
        return None
    delimiter, width = max(shape_counts, key=lambda shape: (shape_counts[shape], shape[0] == "\t"))
    first_match = next(
        candidate
        for candidate in candidates
        if (candidate.delimiter, len(candidate.names)) == (delimiter, width)
    )
    names = build_numbered_names(width, dialect)
    line_number = first_match.line_number if is_standard_header(first_match.names, dialect) else 0
    return Header(line_number, names, delimiter) if names else None


def find_header(path: Path, dialect: Dialect) -> Header:
    """Return the first of the leading lines that names required columns under any delimiter.

    Raises:
        StudyError: The file is empty or over a size limit.
    """
    check_text_size(path, line_per_row=True)
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    candidates = [
        Header(line_number, tuple(cell.strip() for cell in cells), delimiter, is_quoted)
        for line_number, line in enumerate(islice(read_lines(path), HEADER_SEARCH_ROWS), 1)
        for is_quoted in [bool(_FULLY_QUOTED_LINE.fullmatch(line))]
        for delimiter in dialect.delimiter or _DELIMITERS + (" " if is_quoted else "")
        for cells in csv.reader([line[:MAX_FIELD_CHARACTERS]], delimiter=delimiter)
        if cells
    ]
    if not candidates:
        raise StudyError(f"{path} is empty. It needs a header row and at least one example.")
    header = next(
        (candidate for candidate in candidates if is_header(candidate.names, dialect)), None
    )
    if header is None:
        # If no line is a header, the widest early line gives the most informative error message.
        return _build_numbered_header(candidates, dialect) or max(
            candidates[:12], key=lambda candidate: len(candidate.names)
        )
    data_rows = (
        candidate
        for candidate in candidates
        if candidate.line_number > header.line_number and candidate.delimiter == header.delimiter
    )
    first_row = next((row.names for row in data_rows), ())
    is_wider = len(first_row) == len(header.names) + 1 and first_row[-1] != "" != header.names[0]
    # An extra cell may also result from an unquoted text that contains the delimiter. That is
    # unlikely if the header is quoted, the delimiter is a tab, or the first cell is a single word.
    has_row_names = is_wider and (
        header.is_quoted or header.delimiter == "\t" or " " not in first_row[0]
    )
    return replace(header, has_row_names=has_row_names)


def _escape_literal_backslashes(line: str) -> str:
    """Double each backslash that escapes neither a quote nor a backslash, so that `csv` keeps it.

    R and Spark escape quotes with a backslash, but leave the backslashes in a path unescaped.
    """
    return re.sub(r'(\\[\\"])|\\', lambda match: match[1] or 2 * match[0], line)


def _parse_rows(
    path: Path, header: Header, quoting: str, min_width: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each non-empty row below the header.

    The cells are padded to the header's length.

    Raises:
        _ParseError: A row is malformed under `quoting`, has fewer than `min_width` cells, or has
            content past the header's last named column.
    """
    lines = islice(read_lines(path), header.line_number, None)
    reader = csv.reader(
        map(_escape_literal_backslashes, lines) if quoting == "backslash" else lines,
        escapechar="\\" if quoting == "backslash" else None,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=header.delimiter not in "\t ",
        strict=True,
    )
    header_width = len(header.names)
    # Empty cells at the end of the header do not count as columns.
    column_count = max(index for index, name in enumerate(header.names, 1) if name)
    line_number = header.line_number + 1
    try:
        for row in reader:
            if header.has_row_names and any(row) and len(row) != header_width + 1:
                raise _ParseError(f"line {line_number} lacks the row name that the first row has")
            cells = row[header.has_row_names :]
            if any(map(str.strip, cells)):
                if len(cells) < min_width or any(map(str.strip, cells[column_count:])):
                    raise _ParseError(
                        f"line {line_number} has {len(cells)} cells, but the header has "
                        f"{column_count}"
                    )
                yield line_number, cells[:header_width] + [""] * (header_width - len(cells))
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a field that exceeds the limit of {MAX_FIELD_CHARACTERS:,} characters"
            if "limit" in str(error)
            else "a quote that does not close at the end of its field"
        )
        raise _ParseError(f"line {line_number} has {cause}") from error


def _contains_other_rows(cell: str, delimiter: str, dialect: Dialect) -> bool:
    """Return whether `cell` appears to span rows: it has a line break and a delimited label."""
    if delimiter not in cell or not ("\n" in cell or "\r" in cell):
        return False
    fields = re.split(f"[\r\n{re.escape(delimiter)}]", cell)
    return any(
        dialect.task.parse_label(field) or field.strip() in dialect.labels for field in fields
    )


def _is_csv_quoted(cell: str) -> bool:
    """Return whether `cell` is enclosed in quotes and contains a doubled quote."""
    return re.fullmatch(r'"([^"]|"")*""([^"]|"")*"', cell) is not None


def _find_merged_rows(
    path: Path, header: Header, quoting: str, dialect: Dialect, min_width: int
) -> list[int]:
    """Return the line numbers of rows in which a quoted field appears to enclose other rows."""
    return [
        line_number
        for line_number, cells in _parse_rows(path, header, quoting, min_width)
        if any(_contains_other_rows(cell, header.delimiter, dialect) for cell in cells)
    ]


def _is_backslash_quoted(path: Path, header: Header, dialect: Dialect, min_width: int) -> bool:
    """Return whether the file parses with backslash escapes and without merging any rows."""
    with suppress(_ParseError):
        return not _find_merged_rows(path, header, "backslash", dialect, min_width)
    return False


def _detect_quoting(path: Path, header: Header, dialect: Dialect, min_width: int) -> str:
    """Return the first of the modes `csv`, `backslash` and `none` that parses the entire file.

    Raises:
        StudyError: The quoting is inconsistent or ambiguous.
        _ParseError: No mode parses the file.
    """
    try:
        merged_line_numbers = _find_merged_rows(path, header, "csv", dialect, min_width)
    except _ParseError as csv_error:
        if _is_backslash_quoted(path, header, dialect, min_width):
            return "backslash"
        try:
            for line_number, cells in _parse_rows(path, header, "none", min_width):
                if any(map(_is_csv_quoted, cells)):
                    raise StudyError(
                        f"{path}: {csv_error}, but line {line_number} uses CSV quoting. Use one "
                        "quoting style throughout, or set `quoting: none` to read quotes as text."
                    ) from None
        except _ParseError:
            raise csv_error from None
        return "none"
    if merged_line_numbers and _is_backslash_quoted(path, header, dialect, min_width):
        return "backslash"
    if merged_line_numbers:
        raise StudyError(
            f"{path}, line {merged_line_numbers[0]}: a quote opens here, closes on a later line, "
            "and appears to enclose other rows. Set `quoting: none` if quotes are text, or "
            "`quoting: csv` if this is one field."
        )
    return "csv"


def read_delimited_rows(
    path: Path, header: Header, dialect: Dialect, notes: list[str]
) -> Iterator[RawRow]:
    """Yield the rows of a delimited text file, and append to `notes` if lines precede the header.

    Raises:
        StudyError: The file is malformed, or lacks a required column.
    """
    min_width = find_columns(
        header.names, dialect, f"{path}, line {max(1, header.line_number)}"
    ).min_width
    if header.line_number > 1:
        notes.append(f"skipped {format_count(header.line_number - 1, 'line')} above the header")
    try:
        quoting = dialect.quoting or _detect_quoting(path, header, dialect, min_width)
        for line_number, cells in _parse_rows(path, header, quoting, min_width):
            yield RawRow(f"line {line_number}", header.names, cells)
    except _ParseError as error:
        raise StudyError(
            f"{path}: {error}. Correct that line: enclose a field that contains the delimiter "
            f"{header.delimiter!r} or a line break in double quotes, and double any quote in it."
        ) from error
