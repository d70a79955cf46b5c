"""Read xlsx workbooks."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from cnli_study.base.formatting import format_count
from cnli_study.base.limits import check_byte_count
from cnli_study.config.corpus import Dialect
from cnli_study.data.columns import ColumnError, build_numbered_names, is_header, is_standard_header
from cnli_study.data.formats.delimited import HEADER_SEARCH_ROWS
from cnli_study.data.formats.raw_row import InvalidCell, RawRow


def _get_cell_value(cell: Any) -> object:
    """Return the cell's value, or an `InvalidCell` for a formula, an error value or a date."""
    invalid_types = {"f": "a formula", "e": "an error value", "d": "a date"}
    if cell.value is not None and cell.data_type in invalid_types:
        return InvalidCell(
            f"{invalid_types[cell.data_type]} (format the cell as text, and paste its value)"
        )
    return cell.value


def _read_merged_ranges(sheet: Any) -> dict[tuple[int, int], int]:
    """Map each merged range's first row (from 1) and first column (from 0) to its last row.

    This parses the sheet's XML, because openpyxl does not expose merged ranges in read-only mode,
    and otherwise creates an object for every merged cell.
    """
    from openpyxl.utils import range_boundaries

    last_rows = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                last_rows[first_row, column - 1] = last_row
            element.clear()
    return last_rows


def read_workbook_rows(path: Path, dialect: Dialect, notes: list[str]) -> Iterator[RawRow]:
    """Yield the rows of the only sheet that has a header, or of `dialect.sheet` if that is set.

    The value of a vertically merged cell is repeated in each non-empty row that it spans. A message
    is appended to `notes` if rows precede the header.

    Raises:
        StudyError: Not exactly one sheet matches, or the workbook is over the size limit.
    """
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        check_byte_count(path, sum(member.file_size for member in archive.infolist()))
    headers = {}
    with path.open("rb") as file:
        workbook = load_workbook(file, read_only=True)
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs declare a range that is smaller than the data.
            for row_number, row in enumerate(islice(sheet.values, HEADER_SEARCH_ROWS), 1):
                names = tuple("" if value is None else str(value).strip() for value in row)
                if dialect.sheet in (None, sheet.title) and is_header(names, dialect):
                    headers[sheet.title] = (row_number, names)
                    break
                column_numbers = build_numbered_names(len(names), dialect)
                if dialect.sheet in (None, sheet.title) and column_numbers and any(names[1:]):
                    headers[sheet.title] = (
                        row_number - (not is_standard_header(names, dialect)),
                        column_numbers,
                    )
                    break
        if len(headers) != 1:
            raise ColumnError(
                f"{path}: {len(headers)} of its sheets ({', '.join(workbook.sheetnames)}) have a "
                f"header row with {', '.join(dialect.required_columns)}; expected exactly one. "
                "Choose one "
                "with `sheet`, and map other column names in `columns`."
            )
        ((title, (header_row_number, names)),) = headers.items()
        if header_row_number > 1:
            notes.append(f"skipped {format_count(header_row_number - 1, 'row')} above the header")
        merged_ranges = _read_merged_ranges(workbook[title])
        # For each column index, this holds the last row and the value of its latest merged range.
        spans: dict[int, tuple[int, object]] = {}
        for row_number, row in enumerate(
            workbook[title].iter_rows(min_row=header_row_number + 1), header_row_number + 1
        ):
            cells = [_get_cell_value(cell) for cell in row] + [None] * len(names)
            has_content = any(cell is not None for cell in cells)
            for index in range(len(names)) if merged_ranges and has_content else ():
                if (row_number, index) in merged_ranges:
                    spans[index] = merged_ranges[row_number, index], cells[index]
                elif index in spans and row_number <= spans[index][0]:
                    cells[index] = spans[index][1]
            yield RawRow(f"sheet {title}, row {row_number}", names, cells[: len(names)])
