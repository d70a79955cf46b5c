"""Resolve group ids that refer to other rows or that occur in several files."""

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Corpus

# This fraction of the repeated group ids must agree on whether groups span files.
_MIN_AGREEMENT = 0.9
# Numeric group values are references only if at least this fraction of them refer to a root row.
# Even long chains of edits reach this fraction.
_MIN_ROOT_FRACTION = 0.2
# This prefix marks a group formed from references. No cell starts with it, as cells are stripped.
_COMPONENT_PREFIX = " "


def _are_groups_shared(
    table: pd.DataFrame, file_indexes: pd.Series, repeated_ids: pd.Index, corpus: Corpus
) -> bool:
    """Infer whether a group id that occurs in several files denotes the same group in all of them.

    With roles, it does unless some id has originals in several files. Without roles, it does if
    nearly all of `repeated_ids` have an input text that occurs in more than one file.

    Raises:
        StudyError: The evidence is inconclusive.
    """
    if "role" in table:
        original_file_counts = (
            file_indexes[table["role"] == "seed"].groupby(table["group"]).nunique()
        )
        return not (original_file_counts.reindex(repeated_ids) > 1).any()
    ids_with_shared_text = set()
    for input_name in corpus.task.inputs:
        file_counts = file_indexes.groupby([table["group"], table[input_name]]).nunique()
        ids_with_shared_text |= set(file_counts[file_counts > 1].index.get_level_values(0))
    shared_fraction = repeated_ids.isin(ids_with_shared_text).mean()
    if 1 - _MIN_AGREEMENT < shared_fraction < _MIN_AGREEMENT:
        raise StudyError(
            f"{corpus.title}: its files use the same group ids, such as `{repeated_ids[0]}`, but "
            f"only {shared_fraction:.0%} of those groups share a sentence across files. Set "
            "`groups: shared` if an id denotes one group in all files, or `groups: per_file`."
        )
    return bool(shared_fraction >= _MIN_AGREEMENT)


def scope_groups_by_file(
    table: pd.DataFrame, file_indexes: pd.Series, corpus: Corpus
) -> tuple[pd.Series, list[str]]:
    """Return the `group` column with ids prefixed by file index, unless groups span files.

    `file_indexes` holds each row's file. The second value has a note if the ids were prefixed by
    inference and not because of `groups: per_file`.

    Raises:
        StudyError: `corpus.groups` is unset and cannot be inferred.
    """
    groups = table["group"]
    file_counts = file_indexes[groups != ""].groupby(groups).nunique()
    repeated_ids = file_counts.index[
        (file_counts > 1) & ~file_counts.index.str.startswith(_COMPONENT_PREFIX)
    ]
    is_aligned = all(file.rows_per_group for file in corpus.files)
    if repeated_ids.empty or (corpus.groups or ("shared" if is_aligned else None)) == "shared":
        return groups, []
    if not corpus.groups and _are_groups_shared(table, file_indexes, repeated_ids, corpus):
        return groups, []
    note = (
        f"{len(repeated_ids):,} group ids occur in several files, and count as a group in each; "
        "`groups: shared` would join them"
    )
    scoped_groups = groups.where(
        (groups == "") | groups.str.startswith(_COMPONENT_PREFIX),
        file_indexes.astype(str) + "/" + groups,
    )
    return scoped_groups, [] if corpus.groups else [note]


def resolve_group_references(
    groups: pd.Series, ids: pd.Series, file_indexes: pd.Series
) -> pd.Series:
    """Return `groups` with each row whose group value is another row's id joined to that row.

    Each connected component becomes one group. Unless `ids` are unique across files, a reference is
    resolved within its file.

    Groups and rows that are both numbered from 1 share values by chance. Numeric values therefore
    count as references only if they often refer to a root: a row that has no group value or that
    refers back.
    """
    scope = "" if ids[ids != ""].is_unique else file_indexes.astype(str) + "/"
    row_keys, group_keys = (scope + ids).where(ids != ""), (scope + groups).where(groups != "")
    unique_keys = row_keys.dropna().drop_duplicates(keep=False)
    # Each row's target is the index of the row that it refers to, or -1.
    targets = group_keys.map(pd.Series(unique_keys.index, unique_keys)).fillna(-1).to_numpy(int)
    sources = np.flatnonzero((targets >= 0) & (targets != np.arange(len(targets))))
    is_root = (groups.to_numpy()[targets[sources]] == "") | (targets[targets[sources]] == sources)
    are_ids_numeric = ids[ids != ""].str.isdecimal().all()
    if not len(sources) or (are_ids_numeric and is_root.mean() < _MIN_ROOT_FRACTION):
        return groups
    from scipy.sparse import coo_array, csgraph  # The import is slow and rarely needed.

    grouped_rows = np.flatnonzero(groups != "")
    first_rows = (
        pd.Series(grouped_rows).groupby(group_keys.to_numpy()[grouped_rows]).transform("first")
    )
    edges = np.r_[sources, grouped_rows], np.r_[targets[sources], first_rows]
    _, components = csgraph.connected_components(
        coo_array((np.ones(len(edges[0])), edges), (len(groups),) * 2)
    )
    has_reference = pd.Series(components).isin(components[sources])
    return groups.mask(has_reference, _COMPONENT_PREFIX + pd.Series(components).astype(str))
