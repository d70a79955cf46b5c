"""Subsample and split tables deterministically.

Random order comes from hashes, so results are the same on every machine and library version.
The functions that `operations.py` dispatches to receive stored argument keys as keyword arguments,
so their parameter names must not change.
"""

from collections.abc import Callable, Sequence

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_seeded_rank
from cnli_study.text.words import normalize_text, normalize_words

_MAX_HOLDOUT_ROWS = 1_000


def normalize_text_column(
    texts: pd.Series, normalize: Callable[[str], str] = normalize_text
) -> pd.Series:
    """Return `texts` with `normalize` applied, which is called once for each distinct text."""
    codes, unique_texts = pd.factorize(texts)
    normalized_texts = pd.array([normalize(text) for text in unique_texts.tolist()], dtype=str)
    return pd.Series(normalized_texts[codes], index=texts.index)


def compute_text_keys(
    table: pd.DataFrame, inputs: Sequence[str], normalize: Callable[[str], str] = normalize_text
) -> pd.Series:
    """Return a key for each row: the normalized text of its inputs, joined by tabs."""
    keys, *other_inputs = (normalize_text_column(table[name], normalize) for name in inputs)
    for texts in other_inputs:
        keys = keys + "\t" + texts
    return keys


def _find_original_keys(table: pd.DataFrame, inputs: Sequence[str]) -> pd.DataFrame:
    """Return, for each row, the `text_key` and the `word_key` of its group's original example.

    The word key has only the words of the first two inputs. A group with several originals uses the
    one with the smallest keys, and a group with none uses such an edit.
    """
    rows = pd.DataFrame(
        {
            "is_edit": table["role"] == "edit",
            "word_key": compute_text_keys(table, inputs[:2], normalize_words),
            "text_key": compute_text_keys(table, inputs),
        }
    )
    keys_by_group = rows.sort_values(list(rows)).groupby(table["group"]).first()
    return keys_by_group.loc[table["group"], ["word_key", "text_key"]].set_axis(table.index)


def compute_original_keys(table: pd.DataFrame, inputs: Sequence[str]) -> pd.Series:
    """Return, for each row, the text key of its group's original example.

    Unlike a group id, this key is the same in every corpus.
    """
    return _find_original_keys(table, inputs)["text_key"]


def _compute_ranks(keys: pd.Series, *seed_parts: object) -> pd.Series:
    return keys.map({key: compute_seeded_rank(*seed_parts, key) for key in keys.unique().tolist()})


def _rank_by_original(
    table: pd.DataFrame, inputs: Sequence[str], *seed_parts: object
) -> pd.DataFrame:
    """Return the random sort keys `word_rank` and `text_rank`, and the original's `text_key`.

    Stored subsamples are ordered by `word_rank`, so `text_rank` may only break its ties.
    """
    keys = _find_original_keys(table, inputs)
    return keys.assign(
        word_rank=_compute_ranks(keys["word_key"], *seed_parts),
        text_rank=_compute_ranks(keys["text_key"], *seed_parts),
    )


def exclude_rows(
    table: pd.DataFrame, *excluded_tables: pd.DataFrame, inputs: Sequence[str]
) -> pd.DataFrame:
    """Return the rows of `table` whose text key occurs in none of `excluded_tables`."""
    keys = [compute_text_keys(excluded_table, inputs) for excluded_table in excluded_tables]
    return table[~compute_text_keys(table, inputs).isin(pd.concat(keys))] if keys else table


def shuffle_rows(table: pd.DataFrame, unit: str, *seed_parts: object) -> pd.DataFrame:
    """Return `table` in the order that `seed_parts` determine, by group if `unit` is "group"."""
    ranks = _compute_ranks(table["group" if unit == "group" else "id"], *seed_parts)
    return table.iloc[ranks.to_numpy().argsort(kind="stable")]


def _take_leading_groups(table: pd.DataFrame, row_count: float) -> pd.DataFrame:
    """Return the fewest leading groups that contain `row_count` rows, and at least one group."""
    leading_groups = table["group"].iloc[: max(1, round(row_count))]
    return table[table["group"].isin(leading_groups)]


def scale_row_count(row_count: int, multiplier: float) -> int:
    """Return `row_count * multiplier` rounded to an integer of at least 1."""
    return max(1, round(row_count * multiplier))


def subsample_pool(
    pool: pd.DataFrame,
    excluded_tables: list[pd.DataFrame],
    size: int,
    unit: str,
    seed: int,
    subsample_index: int,
    inputs: Sequence[str],
) -> pd.DataFrame:
    """Return exactly `size` random rows of `pool` that occur in none of `excluded_tables`.

    If `unit` is "group", complete groups are selected, and only the last is truncated.

    Raises:
        StudyError: The pool is too small for distinct subsamples of `size` rows.
    """
    pool = exclude_rows(pool, *excluded_tables, inputs=inputs)
    # A second subsample of the entire pool would be identical to the first.
    if size > len(pool) or (size == len(pool) and subsample_index > 0):
        raise StudyError(
            f"cannot take distinct subsamples of {size:,} rows from a pool that has {len(pool):,} "
            "after exclusions and held-out rows. Give the arm a larger `pool` or a smaller `size`."
        )
    return shuffle_rows(pool, unit, "draw", seed, subsample_index).iloc[:size].sort_index()


def sample_groups(
    table: pd.DataFrame, rows: int, per: str | None, seed: int, whole: bool = False
) -> pd.DataFrame:
    """Return random groups with about `rows` rows in total, or for each value of the column `per`.

    If `per` varies within a group, the group's rows in other strata are included only if `whole` is
    true.
    """
    shuffled = shuffle_rows(table, "group", "sample", seed)
    strata = [stratum for _, stratum in shuffled.groupby(per)] if per else [shuffled]
    sample = pd.concat([_take_leading_groups(stratum, rows) for stratum in strata]).sort_index()
    return table[table["group"].isin(sample["group"])] if whole else sample


def sample_rows(table: pd.DataFrame, rows: int, across: str | None, seed: int) -> pd.DataFrame:
    """Return up to `rows` random rows, taken round-robin from the values of the column `across`."""
    shuffled = shuffle_rows(table, "row", "rows", seed)
    if across:
        ranks_in_stratum = shuffled.groupby(across).cumcount().to_numpy()
        shuffled = shuffled.iloc[ranks_in_stratum.argsort(kind="stable")]
    return shuffled.iloc[:rows].sort_index()


def take_first_rows(table: pd.DataFrame, rows: int) -> pd.DataFrame:
    """Return the first `rows` rows of `table`."""
    return table.iloc[:rows]


def _select_groups(
    table: pd.DataFrame, row_count: float, key_columns: Sequence[str], *seed_parts: object
) -> pd.Index:
    """Return the index labels of random complete groups with about `row_count` rows in total.

    Groups are ranked by a hash of their originals' `key_columns`, or of their ids if that is empty.
    """
    if not key_columns:
        return _take_leading_groups(shuffle_rows(table, "group", *seed_parts), row_count).index
    ranks = _rank_by_original(table, key_columns, *seed_parts)
    shuffled = ranks.assign(group=ranks["text_key"]).sort_values(["word_rank", "text_rank"])
    return _take_leading_groups(shuffled, row_count).index


def sample_fraction(
    table: pd.DataFrame, share: float, seed: int, by_text: Sequence[str] = ()
) -> pd.DataFrame:
    """Return random complete groups that contain about the fraction `share` of the rows.

    The sample for a smaller `share` is a subset of that for a larger one. If `by_text` lists input
    columns, the selection depends on the originals' text instead of the group ids.
    """
    return table.loc[
        _select_groups(table, share * len(table), by_text, "fraction", seed)
    ].sort_index()


def downsample_to_size(
    table: pd.DataFrame,
    *reference_tables: pd.DataFrame,
    size: int | None,
    inputs: Sequence[str],
    seed: int,
    times: float = 1,
) -> pd.DataFrame:
    """Return exactly `size` rows, or `times` as many as the reference table if `size` is None.

    Groups whose original is also in the reference table are selected first. Otherwise groups are
    ranked by a hash of their original's text. Only the last group is truncated, and it loses edits
    before its original.

    Raises:
        StudyError: `table` has fewer rows than requested.
    """
    size = size or scale_row_count(len(reference_tables[0]), times)
    if size > len(table):
        raise StudyError(
            f"`size` requests {size:,} rows, but `train` has {len(table):,} after held-out and "
            "dropped rows. Lower `size`, or set a `validation` file."
        )
    ranks = _rank_by_original(table, inputs, "cut", seed)
    reference_keys = compute_original_keys(reference_tables[0], inputs) if reference_tables else []
    sort_keys = {
        "is_other": ~ranks["text_key"].isin(reference_keys),
        "word_rank": ranks["word_rank"],
        "text_rank": ranks["text_rank"],
        "is_edit": table["role"] == "edit",
    }
    return table.loc[pd.DataFrame(sort_keys).sort_values(list(sort_keys)).index[:size]].sort_index()


def split_holdout(
    table: pd.DataFrame, share: float, part: str, seed: int, by_text: Sequence[str] = ()
) -> pd.DataFrame:
    """Split `table` by complete groups, and return the `part` "validation" or "train".

    The validation part has about the fraction `share` of the rows, up to `_MAX_HOLDOUT_ROWS`. If
    `by_text` lists input columns, the split depends on the originals' text instead of group ids.

    Raises:
        StudyError: No training rows would remain.
    """
    row_count = min(share * len(table), _MAX_HOLDOUT_ROWS)
    is_validation = table.index.isin(_select_groups(table, row_count, by_text, "holdout", seed))
    if is_validation.all():
        raise StudyError(
            "the data is one group, so none can be held out. Set a `validation` file, or set "
            "`columns: {group: null}` if its `group` column means something else."
        )
    return table[is_validation if part == "validation" else ~is_validation]


def select_subset(table: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return the originals if `kind` is "seeds", or those and one input's edits if "INPUT_edits".

    Rows without a role count as originals.
    """
    side = "" if kind == "seeds" else kind.removesuffix("_edits")
    is_selected_edit = (table["role"] == "edit") & (table["edited_side"] == side) & bool(side)
    return table[(table["role"] != "edit") | is_selected_edit]


def select_training_subset(table: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return `select_subset(table, kind)`, and check that it contains what `kind` describes.

    Raises:
        StudyError: No row is marked as an original, or `kind` requests edits and none match.
    """
    subset = select_subset(table, kind)
    if not (table["role"] == "seed").any():
        raise StudyError(
            f"`subset: {kind}` requires original examples, but none are marked. Give the corpus a "
            "`role` column or a `seeds` file. For a control alone, declare an arm with `pool` and "
            "`size`."
        )
    if kind != "seeds" and not (subset["role"] == "edit").any():
        raise StudyError(f"`subset: {kind}` matches no edits. Check the links with `audit`.")
    return subset
