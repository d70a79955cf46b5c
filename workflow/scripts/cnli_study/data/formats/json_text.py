"""Read JSON and JSON Lines files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.base.limits import check_row_count
from cnli_study.config.corpus import Dialect
from cnli_study.data.columns import build_numbered_names, is_header
from cnli_study.data.formats.raw_row import InvalidCell, RawRow
from cnli_study.data.formats.text import check_text_size, read_lines


def _to_raw_row(path: Path, location: str, value: object, dialect: Dialect) -> RawRow:
    """Convert a JSON object to a row, or an array if `dialect` selects columns by number."""
    if isinstance(value, list) and (names := build_numbered_names(len(value), dialect)):
        return RawRow(location, names, value)
    if not isinstance(value, dict):
        raise StudyError(
            f'{path}, {location}: expected an object, as in {{"label": ...}}; got a value of type '
            f"{type(value).__name__}."
        )
    return RawRow(location, tuple(value), list(value.values()))


def _mark_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return `pairs` as a dict in which the value of each duplicate key is an `InvalidCell`."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        names = [name for name, _ in pairs]
        mapping |= {name: InvalidCell("given twice") for name in names if names.count(name) > 1}
    return mapping


_TOO_MANY_DIGITS_MESSAGE = "a number has too many digits to parse. Quote it if it is text"
_DECODER = json.JSONDecoder(object_pairs_hook=_mark_duplicate_keys)


def read_jsonl_rows(path: Path, dialect: Dialect) -> Iterator[RawRow]:
    """Yield one row for each non-blank line of a JSON Lines file.

    Raises:
        StudyError: A line is not a valid JSON object, or the file is over a size limit.
    """
    check_text_size(path, line_per_row=True)
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            value = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise StudyError(
                f"{path}, line {line_number}: not valid JSON ({error.msg}). JSON Lines requires "
                "one complete object per line; for a single list, set `format: json`."
            ) from error
        except ValueError as error:
            raise StudyError(f"{path}, line {line_number}: {_TOO_MANY_DIGITS_MESSAGE}.") from error
        yield _to_raw_row(path, f"line {line_number}", value, dialect)


def _extract_row_objects(document: Any, dialect: Dialect) -> Any:
    """Return the list of rows in a JSON document. Any other return type means that it has none.

    The document may be a list of objects, such a list under one key, a single object, or any layout
    that `DataFrame.to_json` writes.
    """
    if not isinstance(document, dict):
        return document
    if {"columns", "data"} <= document.keys() <= {"columns", "index", "data"}:
        names = document["columns"]
        return [
            dict(zip(names, row, strict=True)) if len(row) == len(names) else row
            for row in document["data"]
        ]
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    tables = [value for value in lists if value and isinstance(value[0], dict)]
    if tables:
        return tables[0] if len(tables) == 1 else None
    if len(lists) == len(values) and len({len(column) for column in lists}) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    if values and all(
        isinstance(value, dict) and value.keys() == values[0].keys() for value in values
    ):
        if is_header(list(values[0]), dialect):
            return values
        return [{name: document[name][key] for name in document} for key in values[0]]
    return [document]


def read_json_rows(path: Path, dialect: Dialect) -> Iterator[RawRow]:
    """Return an iterator over the rows of a JSON file, or of a JSON Lines file named `.json`.

    Raises:
        StudyError: The file is not valid JSON, does not contain exactly one list of examples, or
            is over a size limit.
    """
    check_text_size(path, line_per_row=False)
    try:
        rows = _extract_row_objects(_DECODER.decode("".join(read_lines(path))), dialect)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # `datasets` and other tools write JSON Lines as `.json`.
            return read_jsonl_rows(path, dialect)
        raise StudyError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except ValueError as error:
        raise StudyError(f"{path}: {_TOO_MANY_DIGITS_MESSAGE}.") from error
    if not isinstance(rows, list):
        raise StudyError(
            f"{path} must contain exactly one list of examples. Save each split in a separate file."
        )
    check_row_count(path, len(rows))
    return (
        _to_raw_row(path, f"item {row_number}", row, dialect)
        for row_number, row in enumerate(rows, 1)
    )
