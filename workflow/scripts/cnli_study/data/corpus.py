"""Build one table with the standard columns from the files of a corpus."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_sha256
from cnli_study.config.corpus import Corpus, CorpusFile
from cnli_study.data.columns import ColumnError
from cnli_study.data.formats import FORMAT_BY_SETTING
from cnli_study.data.formats.shards import get_shard_count
from cnli_study.data.groups import resolve_group_references, scope_groups_by_file
from cnli_study.data.link import link_edits, mark_originals
from cnli_study.data.read import UNMAPPED_ID_COLUMN, FileExamples, read_examples
from cnli_study.data.roles import assign_roles_by_order, merge_aligned_tables
from cnli_study.data.row_filter import NoMatchingRowsError, RowFilter
from cnli_study.data.slices import get_slice_column
from cnli_study.data.synthetic import generate_synthetic_table
from cnli_study.domain.table_metadata import CorpusMetadata
from cnli_study.domain.tasks import Task


def get_core_columns(task: Task) -> list[str]:
    """Return the columns that every corpus table starts with, in order."""
    return ["id", *task.inputs, "label", "group", "role", "edited_side", "edit_size"]


def _read_file(file: CorpusFile, path: Path, corpus: Corpus) -> FileExamples:
    """Read and validate one file, and add the columns that its settings imply."""
    # The download has already selected a Hub file's split and a remote archive's member.
    split, member = None if file.hub else file.split, file.member if file.path else None
    examples = read_examples(path, corpus, split, member, file.constants)
    table, is_pinned = examples.table, file.mirror and not file.path
    if not is_pinned and (message := examples.unused_columns.build_error_message()):
        raise ColumnError(f"{path}: {message}")
    if file.rows and len(table) != file.rows and not (is_pinned and corpus.where):
        raise StudyError(
            f"{path} has {len(table):,} labelled rows; expected {file.rows:,} for {corpus.title}. "
            "Replace or delete the file, or correct `rows`."
        )
    for column, value in file.constants.items():
        table[column] = value
    if corpus.link == "first_in_group":
        table["role"] = assign_roles_by_order(examples, file, path)
    if file.rows_per_group:
        table["group"] = [
            str(index // file.rows_per_group) for index in examples.source_row_indexes
        ]
    for column in corpus.extra:
        # Slice values are case-insensitive, so `Negation` and `negation` are one slice.
        table[get_slice_column(column)] = table[column].str.lower()
    return examples


def _read_files(corpus: Corpus, paths: list[Path]) -> list[FileExamples]:
    """Read the files that have a row matching `where`. Raise `StudyError` if none has one."""
    file_examples, no_match_errors = [], []
    for file, path in zip(corpus.files, paths, strict=True):
        try:
            file_examples.append(_read_file(file, path, corpus))
        except NoMatchingRowsError as error:
            no_match_errors.append(error)
    if no_match_errors and not file_examples:
        raise no_match_errors[0]
    for key, required_format in FORMAT_BY_SETTING.items() if corpus.edition else ():
        if getattr(corpus, key) and required_format not in {
            examples.format for examples in file_examples
        }:
            raise StudyError(
                f"{corpus.title}: `{key}` has no effect on {file_examples[0].format} data; it "
                f"applies only to {required_format} files. Remove it."
            )
    return file_examples


def _generate_synthetic_corpus(corpus: Corpus) -> pd.DataFrame:
    """Return the synthetic rows that match `corpus.where`, with the labels of the corpus's task."""
    assert corpus.synthetic
    table = generate_synthetic_table(corpus.synthetic)
    matching_rows = (
        table[RowFilter(corpus, None, {}).compute_mask(table, corpus.title)]
        if corpus.where
        else table
    )
    return matching_rows.assign(label=matching_rows["label"].map(corpus.task.parse_label))


def _sort_and_filter_rows(
    table: pd.DataFrame, corpus: Corpus, dropped_counts: Counter[str]
) -> pd.DataFrame:
    """Apply the settings `sort`, `skip` and `distinct`, and update `dropped_counts`."""
    inputs = list(corpus.task.inputs)
    if corpus.sort:
        table = table.sort_values([*inputs, "label"])
    if corpus.skip:
        is_skipped = table[inputs].map(re.compile(corpus.skip).search).notna().any(axis=1)
        dropped_counts += Counter(skipped=int(is_skipped.sum()))
        table = table[~is_skipped]
    if corpus.distinct:
        is_duplicate = table.duplicated([*inputs, "label"])
        dropped_counts += Counter(duplicate=int(is_duplicate.sum()))
        table = table[~is_duplicate]
    if table.empty:
        raise StudyError(f"{corpus.title}: `skip` matches every row.")
    return table.reset_index(drop=True)


def _normalize_schema(table: pd.DataFrame, corpus: Corpus) -> pd.DataFrame:
    """Add any missing core columns, renumber the groups from 0, and put the core columns first.

    Rows without a group are grouped by their first input.
    """
    defaults = {"id": table.index.astype(str), "group": "", "role": "", "edited_side": ""}
    missing_columns = {name: value for name, value in defaults.items() if name not in table}
    table = table.assign(**missing_columns, edit_size=table.get("edit_size", -1))
    if len(duplicate_ids := table["id"][table["id"].duplicated()]):
        raise StudyError(
            f"{corpus.title}: the id `{duplicate_ids.iloc[0]}` is used twice. Remove `id` from "
            "`columns` to number the rows instead."
        )
    keys = ("g" + table["group"]).where(table["group"] != "", "p" + table[corpus.task.inputs[0]])
    table["group"] = pd.Series(pd.factorize(keys)[0]).astype(str)
    core_columns = get_core_columns(corpus.task)
    return table[[*core_columns, *table.columns.difference(core_columns)]]


def build_corpus(
    corpus: Corpus, paths: list[Path], originals: pd.DataFrame | None = None
) -> tuple[pd.DataFrame, CorpusMetadata]:
    """Read or generate a corpus, and link its edits to their original examples.

    Args:
        paths: The local path of each of `corpus.files`.
        originals: The table built from `corpus.seeds`, if that is set.

    Returns:
        The table, and metadata on its files, dropped rows, links and unused columns.

    Raises:
        StudyError: A file is invalid or has changed, or the settings conflict with the data.
    """
    checksums = list(map(compute_sha256, paths))
    for file, path, checksum in zip(corpus.files, paths, checksums, strict=True):
        if file.path and file.sha256 not in (None, checksum):
            raise StudyError(f"{path} changed after the study was started. Run the study again.")
    file_examples = _read_files(corpus, paths)
    parts = [examples.table for examples in file_examples] or [_generate_synthetic_corpus(corpus)]
    dropped_counts = sum((examples.dropped_counts for examples in file_examples), Counter[str]())
    notes = [note for examples in file_examples for note in examples.notes]
    if len(paths) == 1 and (shard_count := get_shard_count(paths[0]) or 1) > 1:
        notes.append(
            f"{paths[0].name} is one of {shard_count:,} shards; specify its directory to read all"
        )
    table = pd.concat(parts, ignore_index=True).fillna("")
    file_indexes = pd.Series(np.repeat(range(len(parts)), [len(part) for part in parts]))
    if "group" in table and (ids := table.get("id", table.get(UNMAPPED_ID_COLUMN))) is not None:
        table["group"] = resolve_group_references(table["group"], ids, file_indexes)
    table = table.drop(columns=UNMAPPED_ID_COLUMN, errors="ignore")
    if "group" in table and len(parts) > 1:
        table["group"], group_notes = scope_groups_by_file(table, file_indexes, corpus)
        notes += group_notes
    if originals is not None and "role" in table:
        raise StudyError(
            f"{corpus.title} already has a `role` for each row. Remove the key `seeds`."
        )
    if corpus.link == "aligned":
        if originals is None:
            raise StudyError(f"{corpus.title}: `link: aligned` requires a `seeds` file.")
        table = merge_aligned_tables(table, originals, corpus, dropped_counts.total())
        originals = None
    table = _sort_and_filter_rows(table, corpus, dropped_counts)
    link_counts: dict[str, int] = {}
    if originals is not None:
        table, link_counts = mark_originals(table, originals, corpus.task.inputs)
    if "role" in table:
        table, edit_counts = link_edits(table, corpus.task.inputs)
        link_counts |= edit_counts
    metadata: CorpusMetadata = {
        "corpus": corpus.title,
        "file_sha256": checksums,
        "dropped": dict(dropped_counts),
        "remarks": notes,
        "links": link_counts,
        "unread_columns": list(
            dict.fromkeys(
                name for examples in file_examples for name in examples.unused_columns.names
            )
        ),
    }
    return _normalize_schema(table, corpus), metadata
