"""Assign the roles `seed` (original example) and `edit` from the order of rows in files."""

from pathlib import Path

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Corpus, CorpusFile
from cnli_study.data.read import FileExamples


def assign_roles_by_order(examples: FileExamples, file: CorpusFile, path: Path) -> pd.Series:
    """Return each row's role under `link: first_in_group`: a group's first row is its original.

    If the first row of a group was dropped, all of its remaining rows are edits.

    Raises:
        StudyError: The file already has roles, or a row has no group.
    """
    table = examples.table
    if "role" in table:
        raise StudyError(f"{path} already has a `role` for each row. Remove `link`.")
    if file.rows_per_group:
        is_first = np.array(examples.source_row_indexes) % file.rows_per_group == 0
    elif "group" not in table or (table["group"] == "").any():
        raise StudyError(
            f"{path}: `link: first_in_group` requires a group for every row. Map its column, as in "
            "`columns: {group: pair_id}`, or set `rows_per_group`."
        )
    else:
        is_first = ~table["group"].duplicated() & ~table["group"].isin(
            examples.groups_missing_first_row
        )
    return pd.Series(np.where(is_first, "seed", "edit"), dtype=str)


def merge_aligned_tables(
    edits: pd.DataFrame, originals: pd.DataFrame, corpus: Corpus, dropped_count: int
) -> pd.DataFrame:
    """Return both tables as one with roles and groups, where edit i derives from original i.

    Raises:
        StudyError: The tables differ in length, or rows were dropped, which breaks the alignment.
    """
    if dropped_count or len(edits) != len(originals):
        raise StudyError(
            f"{corpus.title}: `link: aligned` requires one labelled edit per row of `seeds`; got "
            f"{len(edits):,} for {len(originals):,}, with {dropped_count:,} rows dropped. Without "
            "`link`, each edit is linked to the nearest original example."
        )
    original_fields = originals[list(corpus.required_columns)]
    # An original that is repeated for each of its edits forms a single group.
    groups = original_fields.groupby(list(original_fields), sort=False).ngroup().astype(str)
    tables = [
        original_fields.assign(role="seed", group=groups).drop_duplicates(),
        edits.assign(role="edit", group=groups),
    ]
    return pd.concat(tables, ignore_index=True).fillna("")
