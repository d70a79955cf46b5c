"""Read and write tables: Parquet with provenance metadata, and TSV for people to read."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.files import Json, write_atomically
from cnli_study.base.limits import check_byte_count, check_row_count
from cnli_study.base.package import RESULTS_FORMAT

_METADATA_KEY = b"cnli_study"
# This matches the start of a spreadsheet formula, after any apostrophes that already escape it.
_FORMULA_PATTERN = r"'*[=+\-@\t\r]"
_STRING_COLUMNS = (
    "arm", "baseline", "train_set", "run", "suite", "slice", "word", "reason", "model", "label",
    "lean_label", "survives_levelling", "blocked_by", "qualifiers", "detail",
)  # fmt: skip


def write_parquet(path: Path, table: pd.DataFrame | pa.Table, metadata: Mapping[str, Any]) -> None:
    """Write `table` atomically, storing `metadata` and the format version in its schema."""
    if isinstance(table, pd.DataFrame):
        table = pa.Table.from_pandas(table, preserve_index=False)
    metadata_json = json.dumps({**metadata, "format_version": RESULTS_FORMAT})
    with write_atomically(path) as temporary_path:
        annotated_table = table.replace_schema_metadata({_METADATA_KEY: metadata_json})
        # Logits and scores are nearly all distinct, so a dictionary would only enlarge them.
        other_columns = [item.name for item in table.schema if not pa.types.is_floating(item.type)]
        use_dictionary = len(other_columns) == table.num_columns or other_columns
        pq.write_table(
            annotated_table, temporary_path, compression="zstd", use_dictionary=use_dictionary
        )


@contextmanager
def _translate_read_errors(path: str | Path) -> Iterator[None]:
    """Raise `StudyError` if `path` is missing, and `DamagedFileError` if it cannot be parsed."""
    try:
        yield
    except FileNotFoundError as error:
        raise StudyError(f"{path} is missing. Run the study again to recreate it.") from error
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(Path(path)) from error


def read_table(path: str | Path, columns: list[str] | None = None) -> pa.Table:
    """Return a Parquet file as an Arrow table, with all columns or with `columns` in that order.

    Raises:
        StudyError: If the file is missing or damaged.
    """
    with _translate_read_errors(path):
        table = pq.ParquetFile(path).read(columns)
        return table.select(columns) if columns else table


def read_frame(path: str | Path, columns: list[str] | None = None) -> pd.DataFrame:
    """Return the result of `read_table` as a DataFrame."""
    return read_table(path, columns).to_pandas()


def read_column_names(path: Path) -> list[str]:
    """Return the column names of a Parquet file. Raise `StudyError` if it is missing or damaged."""
    with _translate_read_errors(path):
        return list(pq.read_schema(path).names)


def read_table_metadata(path: Path) -> Json:
    """Return the metadata that `write_parquet` stored in `path`.

    Raises:
        StudyError: If the file is missing or damaged.
    """
    with _translate_read_errors(path):
        metadata: Json = json.loads(pq.read_schema(path).metadata[_METADATA_KEY])
    return metadata


def write_tsv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` atomically, adding an apostrophe before text that a spreadsheet would run."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA_PATTERN, cell) else cell

    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped_table = table.assign(
        **{name: text_columns[name].map(escape_formula) for name in text_columns}
    ).rename(columns=escape_formula)
    with write_atomically(path) as temporary_path:
        escaped_table.to_csv(temporary_path, sep="\t", index=False, lineterminator="\n")


def read_tsv(path: Path) -> pd.DataFrame:
    """Return a table written by `write_tsv`. Names such as the slice `1` or `N/A` stay strings.

    Raises:
        StudyError: If the file is missing or damaged.
    """
    with _translate_read_errors(path):
        if not (content := path.read_bytes()).endswith(b"\n"):
            raise DamagedFileError(path)
        dtypes = dict.fromkeys(_STRING_COLUMNS, str)
        table = pd.read_csv(path, sep="\t", keep_default_na=False, na_values=[""], dtype=dtypes)
    escaped_formula = f"^'({_FORMULA_PATTERN})"
    for name in table.columns.intersection(_STRING_COLUMNS):
        if table[name].hasnans:
            table[name] = table[name].fillna("")
        if b"'" in content:
            table[name] = table[name].str.replace(escaped_formula, r"\1", regex=True)
    return table.rename(columns=lambda name: re.sub(escaped_formula, r"\1", name))


def _count_decoded_bytes(array: pa.Array) -> int:
    """Return the size that `array` would have without dictionary encoding, in bytes."""
    import pyarrow.compute as pc  # Imported lazily, so that a dry run does not load it.

    if pa.types.is_dictionary(array.type):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(pc.sum(lengths).as_py() or 0)
    if pa.types.is_struct(array.type):
        return sum(map(_count_decoded_bytes, array.flatten()))
    if pa.types.is_nested(array.type):
        return _count_decoded_bytes(array.values)
    return int(array.nbytes)


def check_parquet_size(path: Path, display_path: Path) -> None:
    """Check an untrusted Parquet file's row count and decoded size against the limits.

    Parquet stores a repeated value once, so the size on disk does not bound the size in memory.

    Raises:
        StudyError: If a limit is exceeded. The message names `display_path`.
    """
    metadata = pq.read_metadata(path)
    check_row_count(display_path, metadata.num_rows)
    column_indexes, group_indexes = range(metadata.num_columns), range(metadata.num_row_groups)
    chunks = [
        (metadata.row_group(group_index).column(column_index), metadata.schema.column(column_index))
        for group_index in group_indexes
        for column_index in column_indexes
    ]
    check_byte_count(display_path, sum(chunk.total_uncompressed_size for chunk, _ in chunks))
    check_byte_count(
        display_path, sum(chunk.num_values * max(4, column.length) for chunk, column in chunks)
    )
    dictionary_columns = {
        column.path
        for chunk, column in chunks
        if chunk.has_dictionary_page and column.physical_type == "BYTE_ARRAY"
    }
    byte_count = 0
    for batch in pq.ParquetFile(path, read_dictionary=dictionary_columns).iter_batches(
        1_024, use_threads=False
    ):
        byte_count += sum(map(_count_decoded_bytes, batch.columns))
        check_byte_count(display_path, byte_count)
