"""Read the metadata of a table of examples, or of its token file."""

from pathlib import Path
from typing import cast

from cnli_study.base.table_files import read_table_metadata
from cnli_study.domain.table_metadata import TableMetadata


def read_examples_metadata(path: Path) -> TableMetadata:
    """Return the metadata that a table job or the `tokenize` job stored in `path`.

    Raises:
        StudyError: If the file is missing or damaged.
    """
    return cast(TableMetadata, read_table_metadata(path))
