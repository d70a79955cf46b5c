"""Read Parquet files and datasets of the Hugging Face `datasets` library."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cnli_study.base.errors import StudyError
from cnli_study.base.limits import check_row_count
from cnli_study.base.table_files import check_parquet_size
from cnli_study.config.corpus import Dialect
from cnli_study.data.formats.raw_row import RawRow

# The class names of each `ClassLabel` column that was read. Shards may have different lists.
ClassNames = dict[str, set[tuple[str, ...]]]


def _read_batches(
    batches: Iterable[pa.Table | pa.RecordBatch],
    features: dict[str, Any],
    dialect: Dialect,
    seen_class_names: ClassNames | None,
) -> Iterator[RawRow]:
    """Yield the rows of Arrow batches.

    The integers of a `ClassLabel` column are replaced by the class names in `features`, unless
    `dialect` maps the integers itself. The names are added to `seen_class_names`.
    """
    row_number = 0
    for batch in batches:
        names = tuple(batch.schema.names)
        columns = [column.to_pylist() for column in batch.columns]
        for index, name in enumerate(names):
            feature = features.get(name)
            class_names = feature.get("names") if isinstance(feature, dict) else None
            if class_names and not dialect.uses_integer_labels:
                if seen_class_names is not None:
                    seen_class_names.setdefault(name, set()).add(tuple(class_names))
                columns[index] = [
                    dict(enumerate(class_names)).get(code, code) for code in columns[index]
                ]
        for cells in zip(*columns, strict=True):
            row_number += 1
            yield RawRow(f"row {row_number}", names, cells)


def read_parquet_rows(
    path: Path, dialect: Dialect, seen_class_names: ClassNames | None = None
) -> Iterator[RawRow]:
    """Return an iterator over a Parquet file's rows, using class names that `datasets` stored.

    Raises:
        StudyError: The file is over a size limit.
    """
    check_parquet_size(path, path)
    file = pq.ParquetFile(path)
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return _read_batches(
        file.iter_batches(4_096),
        metadata.get("info", {}).get("features", {}),
        dialect,
        seen_class_names,
    )


def read_dataset_rows(
    dataset: Any,
    name: str,
    split: str | None,
    dialect: Dialect,
    seen_class_names: ClassNames | None = None,
) -> Iterator[RawRow]:
    """Return an iterator over the rows of a `Dataset`, or of one split of a `DatasetDict`.

    `name` identifies the dataset in error messages. `split` may be None if there is only one.

    Raises:
        StudyError: `split` selects no split, or the dataset is over the row limit.
    """
    if isinstance(dataset, dict):
        if split not in dataset and (split or len(dataset) > 1):
            raise StudyError(
                f"{name} has the splits {', '.join(dataset)}. Choose one with `split`."
            )
        dataset = dataset[split or next(iter(dataset))]
    check_row_count(Path(name), len(dataset))
    return _read_batches(
        dataset.with_format("arrow").iter(10_000),
        dataset.features.to_dict(),
        dialect,
        seen_class_names,
    )


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` wrote `directory`."""
    return (directory / "dataset_dict.json").exists() or all(
        (directory / name).exists() for name in ("state.json", "dataset_info.json")
    )


def load_saved_dataset(path: Path) -> Any:
    """Return the `Dataset` or `DatasetDict` that `save_to_disk` wrote to the directory `path`."""
    from datasets import load_from_disk  # The import is slow and rarely needed.

    return load_from_disk(str(path))
