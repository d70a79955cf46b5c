"""Distinguish original examples from edits, and link each edit to its original by text.

The links do not depend on the order of the rows. In tables, an original has the role `seed`.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import pandas as pd
from rapidfuzz.distance import Levenshtein

from cnli_study.text.nearest import find_nearest_texts
from cnli_study.text.words import normalize_encoding, split_tokens

# If more originals than this share a blocking key, an edit is compared only with the nearest ones.
_MAX_BLOCK_SIZE = 50
_NEIGHBOR_COUNT = 3
# Texts that differ in more than this fraction of the longer one's words overlap only by chance.
_MAX_EDIT_FRACTION = 0.8
# All rows of a single-input task share this blocking key, so that every original is searched.
_SINGLE_INPUT_KEY = (-1, "")

# A row holds the input texts and then the label.
Row = tuple[str, ...]


def _to_rows(table: pd.DataFrame, inputs: Sequence[str]) -> list[Row]:
    return list(zip(*(table[name].tolist() for name in (*inputs, "label")), strict=True))


def _to_canonical_rows(table: pd.DataFrame, inputs: Sequence[str]) -> list[Row]:
    """Return the rows with Unicode composition, and the spacing of unspaced scripts, normalized."""
    texts = (map(normalize_encoding, table[name].tolist()) for name in inputs)
    return list(zip(*texts, table["label"].tolist(), strict=True))


def compute_edit_size(original: Row, edit: Row) -> int:
    """Return the number of words inserted, deleted or replaced, summed over the inputs."""
    text_pairs = zip(original[:-1], edit[:-1], strict=True)
    return sum(
        Levenshtein.distance(split_tokens(old), split_tokens(new))
        for old, new in text_pairs
        if old != new
    )


def _get_edited_side(original: Row, edit: Row, inputs: Sequence[str]) -> str:
    """Return the name of the only changed input, or else "both" or "neither"."""
    changed = [name for name, old, new in zip(inputs, original, edit, strict=False) if old != new]
    return "both" if changed[1:] else next(iter(changed), "neither")


def _find_closest_original(
    edit: Row, originals: list[Row], candidates: set[int]
) -> tuple[int, int]:
    """Return the index of the candidate with the smallest edit size, and that size.

    Ties are broken by the originals' text, so that their order does not matter.
    """
    edit_size, _, closest_index = min(
        (compute_edit_size(originals[index], edit), originals[index], index) for index in candidates
    )
    return closest_index, edit_size


def _are_unrelated(original: Row, edit: Row, edit_size: int) -> bool:
    """Return whether two single-input rows differ too much for one to be an edit of the other."""
    return edit_size > _MAX_EDIT_FRACTION * max(
        len(split_tokens(original[0])), len(split_tokens(edit[0]))
    )


def _find_required_originals(edits: list[Row], present: list[Row], absent: list[Row]) -> set[int]:
    """Return the indexes in `absent` of the originals that `edits` may derive from.

    `present` and `absent` are the originals that do and do not occur in the edits' table.
    """
    if absent and len(absent[0]) == 2:  # The task has a single input.
        originals = [*absent, *present]
        candidate_sets = _find_candidates(
            edits,
            map(_get_blocking_keys, edits),
            originals,
            map(_get_blocking_keys, originals),
            _NEIGHBOR_COUNT,
        )
        links = [
            (edit, *_find_closest_original(edit, originals, candidates))
            for edit, candidates in zip(edits, candidate_sets, strict=True)
        ]
        linked_indexes = {
            index
            for edit, index, edit_size in links
            if not _are_unrelated(originals[index], edit, edit_size)
        }
        return {index for index in linked_indexes if index < len(absent)}
    present_keys = {key for original in present for key in _get_blocking_keys(original)}
    unmatched_edits = [edit for edit in edits if present_keys.isdisjoint(_get_blocking_keys(edit))]
    candidate_sets = _find_candidates(
        unmatched_edits,
        map(_get_blocking_keys, unmatched_edits),
        absent,
        map(_get_blocking_keys, absent),
        1,
    )
    return {index for candidates in candidate_sets for index in candidates}


def mark_originals(
    table: pd.DataFrame, originals: pd.DataFrame, inputs: Sequence[str]
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Add a `role` column to `table`: a row that is in `originals` is a `seed`, and else an `edit`.

    Each row of `originals` matches at most one row of `table`. An unmatched original is appended if
    an edit may derive from it.

    Returns:
        The table, and the counts of unmatched originals that were and were not appended.
    """
    original_rows, rows = _to_canonical_rows(originals, inputs), _to_canonical_rows(table, inputs)
    verbatim_rows = dict(zip(original_rows, _to_rows(originals, inputs), strict=True))
    unmatched_counts = Counter(original_rows)
    roles = []
    for row in rows:
        roles.append("seed" if unmatched_counts[row] > 0 else "edit")
        unmatched_counts[row] -= 1
    present = [row for row, role in zip(rows, roles, strict=True) if role == "seed"]
    absent = [original for original in verbatim_rows if unmatched_counts[original] > 0]
    edits = [row for row, role in zip(rows, roles, strict=True) if role == "edit"]
    added_indexes = sorted(_find_required_originals(edits, present, absent))
    added_rows = pd.DataFrame(
        [verbatim_rows[absent[index]] for index in added_indexes], columns=[*inputs, "label"]
    )
    marked_table = pd.concat(
        [table.assign(role=roles), added_rows.assign(role="seed")], ignore_index=True
    )
    counts = {"seeds_added": len(added_indexes), "seeds_unused": len(absent) - len(added_indexes)}
    return marked_table.fillna("").astype(str), counts


def _get_blocking_keys(row: Row) -> list[Hashable]:
    """Return the keys of which an edit must share at least one with its original.

    With several inputs, an edit leaves one input unchanged, so each (index, text) pair is a key.
    """
    return list(enumerate(row[:-1])) if row[2:] else [_SINGLE_INPUT_KEY]


def _find_candidates(
    edits: list[Row],
    edit_keys: Iterable[list[Hashable]],
    originals: list[Row],
    original_keys: Iterable[list[Hashable]],
    neighbor_count: int,
) -> list[set[int]]:
    """Return, for each edit, the indexes of the originals that share a blocking key with it.

    A block of more than `_MAX_BLOCK_SIZE` originals contributes only the `neighbor_count` nearest.
    """
    blocks: dict[Hashable, list[int]] = defaultdict(list)
    for index, keys in enumerate(original_keys):
        for key in keys:
            blocks[key].append(index)
    large_blocks = {
        key: sorted(block, key=originals.__getitem__)
        for key, block in blocks.items()
        if block[_MAX_BLOCK_SIZE:]
    }
    candidate_sets: list[set[int]] = [set() for _ in edits]
    queries = []
    for index, keys in enumerate(edit_keys):
        for key in keys:
            if key in large_blocks:
                queries.append((index, key))
            else:
                candidate_sets[index].update(blocks.get(key, ()))
    if not queries:
        return candidate_sets

    def get_non_key_tokens(row: Row, key: Hashable) -> list[str]:
        return [
            token
            for indexed_text in enumerate(row[:-1])
            if indexed_text != key
            for token in split_tokens(indexed_text[1])
        ]

    block_ids = {key: block_id for block_id, key in enumerate(large_blocks)}
    members = [(index, key) for key, block in large_blocks.items() for index in block]
    neighbor_lists = find_nearest_texts(
        [get_non_key_tokens(edits[index], key) for index, key in queries],
        [block_ids[key] for _, key in queries],
        [get_non_key_tokens(originals[index], key) for index, key in members],
        [block_ids[key] for _, key in members],
        neighbor_count,
    )
    for (index, key), neighbors in zip(queries, neighbor_lists, strict=True):
        candidate_sets[index].update(
            [members[neighbor][0] for neighbor in neighbors] or large_blocks[key][:neighbor_count]
        )
    return candidate_sets


def link_edits(table: pd.DataFrame, inputs: Sequence[str]) -> tuple[pd.DataFrame, dict[str, int]]:
    """Put each edit of a table with roles in the group of its closest original.

    If an edit's declared group contains originals, only those are considered.

    Returns:
        The table with `group`, `edited_side` and `edit_size`, and the number of edits by type of
        link. `edit_size` is -1 for originals and for unlinked edits.
    """
    rows = _to_canonical_rows(table, inputs)
    is_original = (table["role"] == "seed").tolist()
    declared_groups = table["group"].tolist() if "group" in table else [""] * len(rows)
    original_indexes = [index for index, flag in enumerate(is_original) if flag]
    edit_indexes = [index for index, flag in enumerate(is_original) if not flag]
    originals, original_groups = (
        [rows[index] for index in original_indexes],
        {declared_groups[index] for index in original_indexes} - {""},
    )
    candidate_sets = _find_candidates(
        [rows[index] for index in edit_indexes],
        (
            [declared_groups[index]]
            if declared_groups[index] in original_groups
            else _get_blocking_keys(rows[index])
            for index in edit_indexes
        ),
        originals,
        (
            [declared_groups[index], *_get_blocking_keys(rows[index])]
            if declared_groups[index]
            else _get_blocking_keys(rows[index])
            for index in original_indexes
        ),
        _NEIGHBOR_COUNT,
    )

    groups = [f"={name}" if name else f"#{index}" for index, name in enumerate(declared_groups)]
    sides, edit_sizes = [""] * len(rows), [-1] * len(rows)
    counts = dict.fromkeys(["one_seed", "several_seeds", "same_as_seed", "unlinked"], 0)
    for index, candidates in zip(edit_indexes, candidate_sets, strict=True):
        edit = rows[index]
        if not candidates:
            counts["unlinked"] += 1
            continue
        closest_index, edit_size = _find_closest_original(edit, originals, candidates)
        is_similarity_link = len(inputs) == 1 and declared_groups[index] not in original_groups
        if is_similarity_link and _are_unrelated(originals[closest_index], edit, edit_size):
            counts["unlinked"] += 1
            continue
        groups[index] = groups[original_indexes[closest_index]]
        sides[index], edit_sizes[index] = (
            _get_edited_side(originals[closest_index], edit, inputs),
            edit_size,
        )
        link_type = "several_seeds" if len(candidates) > 1 else "one_seed"
        link_type = "nearest_text" if is_similarity_link else link_type
        link_type = "same_as_seed" if sides[index] == "neither" else link_type
        counts[link_type] = counts.get(link_type, 0) + 1
    # A corpus may state which side its annotators were asked to edit, and that takes precedence.
    edited_sides = table.get("edited_side", sides)
    return table.assign(group=groups, edited_side=edited_sides, edit_size=edit_sizes), counts


def find_edit_originals(table: pd.DataFrame, inputs: Sequence[str]) -> pd.DataFrame:
    """Return the row of each linked edit's original, under the edit's index label.

    Edits whose group has no original in `table` are omitted.
    """
    originals, edits = table[table["role"] == "seed"], table[table["edit_size"] >= 0]
    edits = edits[edits["group"].isin(originals["group"])]
    indexes_by_group = pd.Series(range(len(originals)), originals["group"]).groupby(level=0)
    original_indexes = edits["group"].map(indexes_by_group.first()).to_numpy(int, copy=True)
    if (is_ambiguous := (edits["group"].map(indexes_by_group.size()) > 1).to_numpy()).any():
        original_rows, edit_rows = (
            _to_canonical_rows(originals, inputs),
            _to_canonical_rows(edits[is_ambiguous], inputs),
        )
        keys = [[[group] for group in part["group"]] for part in (edits[is_ambiguous], originals)]
        candidate_sets = _find_candidates(
            edit_rows, keys[0], original_rows, keys[1], _NEIGHBOR_COUNT
        )
        original_indexes[is_ambiguous] = [
            _find_closest_original(edit, original_rows, candidates)[0]
            for edit, candidates in zip(edit_rows, candidate_sets, strict=True)
        ]
    return originals.iloc[original_indexes].set_axis(edits.index)
