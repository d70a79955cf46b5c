"""The metadata that is stored in the Parquet files of corpora, derived tables and tokens."""

from typing import NotRequired, TypedDict


class CorpusMetadata(TypedDict):
    """The provenance of a corpus's table, and the problems that were found in reading it."""

    # The corpus's title.
    corpus: str
    file_sha256: list[str]
    # The number of dropped rows by cause.
    dropped: dict[str, int]
    remarks: list[str]
    # The number of edits or original examples by the outcome of linking them.
    links: dict[str, int]
    unread_columns: NotRequired[list[str]]


class TableMetadata(TypedDict):
    """The metadata of a table of examples, or of its token file."""

    rows: int
    # One entry for each corpus that contributed rows.
    sources: list[CorpusMetadata]
    # The number of truncated rows, only in a token file.
    truncated: NotRequired[int]


class RunInputMetadata(TypedDict, total=False):
    """The checksum and the `TableMetadata` of a token file, as stored in a run record."""

    sha256: str
    rows: int
    sources: list[CorpusMetadata]
    truncated: int
