"""Read a file in any supported format as a stream of raw rows."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import pluralize_phrase
from cnli_study.base.limits import check_file_size
from cnli_study.config.corpus import Dialect
from cnli_study.data.formats.annotations import AnnotationFilter
from cnli_study.data.formats.archive import extract_data_file
from cnli_study.data.formats.arrow import (
    ClassNames,
    is_saved_dataset,
    load_saved_dataset,
    read_dataset_rows,
    read_parquet_rows,
)
from cnli_study.data.formats.delimited import find_header, read_delimited_rows
from cnli_study.data.formats.dotted_names import NestedCellResolver, expand_nested_examples
from cnli_study.data.formats.json_text import read_json_rows, read_jsonl_rows
from cnli_study.data.formats.raw_row import RawRow
from cnli_study.data.formats.shards import find_shards, get_shard_count
from cnli_study.data.formats.workbook import read_workbook_rows

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".tsv", ".csv", ".txt", ".tab"], "delimited"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
    ".xlsx": "xlsx",
}

# Each of these corpus settings applies to one format only.
FORMAT_BY_SETTING = {"delimiter": "delimited", "quoting": "delimited", "sheet": "xlsx"}


@dataclass
class ReadState:
    """The options for reading one file, and the state that `read_raw_rows` updates as it reads."""

    dialect: Dialect
    # A format that stores its splits separately selects this split and resets the field to None.
    # For any other format, the caller must filter the rows on their `split` column.
    split: str | None = None
    # The zip member to read. None selects the archive's only data file.
    member: str | None = None
    # The detected format. It is set when the first row is requested.
    format: str = ""
    # Messages about content that was skipped, such as lines above the header.
    notes: list[str] = field(default_factory=list)
    # The detected delimiter, if the format is delimited text.
    delimiter: str | None = None
    class_names: ClassNames = field(default_factory=dict)


def _read_shards(directory: Path, state: ReadState) -> Iterator[RawRow]:
    """Yield the rows of one split's shards in `directory`, with the shard in each location."""
    paths, is_split_selected = find_shards(directory, state.split, _FORMAT_BY_SUFFIX)
    if is_split_selected:
        state.split = None
    if paths[1:] and not get_shard_count(paths[0]):
        state.notes.append(
            f"{len(paths):,} files were read as shards: {paths[0].name} to {paths[-1].name}"
        )
    for path in paths:
        shard_name = path.relative_to(directory).as_posix()
        for location, names, cells in _read_by_format(path, state):
            yield RawRow(f"{shard_name}, {location}", names, cells)


def _read_by_format(path: Path, state: ReadState) -> Iterator[RawRow]:
    """Detect the format of `path`, store it in `state`, and return that format's row iterator."""
    dialect, suffix = state.dialect, Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() and not is_saved_dataset(path):
        return _read_shards(path, state)
    state.format = (
        "folder" if path.is_dir() else dialect.format or _FORMAT_BY_SUFFIX.get(suffix, "")
    )
    match state.format:
        case "folder":
            dataset = load_saved_dataset(path)
            split = state.split
            state.split = None if isinstance(dataset, dict) else split
            return read_dataset_rows(dataset, str(path), split, dialect, state.class_names)
        case "delimited":
            header = find_header(path, dialect)
            state.delimiter = header.delimiter
            return read_delimited_rows(path, header, dialect, state.notes)
        case "jsonl":
            return read_jsonl_rows(path, dialect)
        case "json":
            return read_json_rows(path, dialect)
        case "parquet":
            return read_parquet_rows(path, dialect, state.class_names)
        case "xlsx":
            return read_workbook_rows(path, dialect, state.notes)
    raise StudyError(
        f"{path}: cannot infer the format from the extension {suffix!r}; expected one of "
        f"{', '.join(_FORMAT_BY_SUFFIX)}. Save the file in one of these formats, or set `format`."
    )


def _resolve_nested_values(
    path: Path, raw_rows: Iterable[RawRow], state: ReadState
) -> Iterator[RawRow]:
    """Remove unsubmitted annotations, expand lists of examples, and append dotted names' cells."""
    columns, inputs = state.dialect.declared_columns, state.dialect.task.inputs
    resolver = NestedCellResolver(path, [*columns.values()], [*state.dialect.where])
    label_name = columns.get("label", "")
    input_names = [columns[name] for name in inputs if "." in columns.get(name, "")]
    annotation_fields = ("label", *(f"edit_{name}" for name in (*inputs, "label")))
    annotation_filter = AnnotationFilter(
        [name for field in annotation_fields if "." in (name := columns.get(field, ""))],
        input_names,
    )
    if not resolver.names:
        yield from raw_rows
        return
    is_nested, allows_lists = "." in label_name and input_names, bool(state.dialect.task.target)
    for raw_row in map(annotation_filter.filter_row, raw_rows):
        rows = expand_nested_examples(raw_row, label_name, input_names, allows_lists=allows_lists)
        for row in rows if is_nested else [raw_row]:
            yield resolver.append_cells(row)
    if removed_count := annotation_filter.removed_count:
        template = "discarded, draft, rejected or skipped annotation[s] [was|were] not read"
        state.notes.append(pluralize_phrase(removed_count, template))


def read_raw_rows(path: Path, state: ReadState) -> Iterator[RawRow]:
    """Yield the rows of a data file, a zip archive, or a directory of shards or of `save_to_disk`.

    A dotted name in the dialect's `columns` or `where` is resolved in the row's nested values and
    appended as an extra cell. Iterating updates `state`.

    Raises:
        StudyError: The file is unreadable, corrupt, over a size limit or of an unknown format.
    """
    corruption_errors = (
        EOFError,
        zlib.error,
        zipfile.BadZipFile,
        pa.ArrowException,
        KeyError,
        RecursionError,
    )
    try:
        check_file_size(path)
        is_zip = path.suffix.lower() == ".zip" and path.is_file()
        with (
            extract_data_file(path, state.member, _FORMAT_BY_SUFFIX)
            if is_zip
            else nullcontext(path) as data_path
        ):
            yield from _resolve_nested_values(path, _read_by_format(data_path, state), state)
    except (OSError, *corruption_errors) as error:
        raise StudyError(
            f"Cannot read {path}: {error}. Check that the file is complete and that its format "
            "matches its extension."
        ) from error
