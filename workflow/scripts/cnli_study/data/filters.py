"""Filter an arm's training rows, and combine them with the arm's `base` tables.

The functions that `operations.py` dispatches to receive stored argument keys as keyword arguments,
so their parameter names must not change.
"""

from collections.abc import Callable, Sequence

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.config.corpus import Dialect
from cnli_study.data.row_filter import RowFilter
from cnli_study.data.sampling import compute_original_keys, compute_text_keys
from cnli_study.data.slices import get_slice_column
from cnli_study.text.words import split_tokens


def flag_unchanged_edits(table: pd.DataFrame, _inputs: Sequence[str]) -> pd.Series:
    """Return a mask of the edits whose text is the same as their original's."""
    return table["edit_size"] == 0


def flag_conflicting_labels(table: pd.DataFrame, inputs: Sequence[str]) -> pd.Series:
    """Return a mask of all rows whose inputs occur with more than one label."""
    repeated_rows = table[table.duplicated(list(inputs), keep=False)]
    label_counts = repeated_rows.groupby(list(inputs))["label"].transform("nunique")
    return label_counts.reindex(table.index, fill_value=1) > 1


def flag_duplicates(table: pd.DataFrame, inputs: Sequence[str]) -> pd.Series:
    """Return a mask of all copies of a row except one, which is an original if any copy is."""
    originals_first = table.sort_values("role", key=lambda role: role == "edit", kind="stable")
    return originals_first.duplicated([*inputs, "label"]).reindex(table.index)


# The keys are the values of the config key `drop`, in the order in which they are applied.
# Unchanged edits go first, because their labels would otherwise conflict with their originals',
# which would drop the originals too.
FLAWS: dict[str, Callable[[pd.DataFrame, Sequence[str]], pd.Series]] = {
    "same_as_seed": flag_unchanged_edits,
    "conflicting_labels": flag_conflicting_labels,
    "duplicates": flag_duplicates,
}


def _is_in_tables(
    table: pd.DataFrame, other_tables: Sequence[pd.DataFrame], columns: list[str]
) -> pd.Series:
    """Return a mask of the rows of `table` whose `columns` equal those of any other table's row."""
    rows = pd.MultiIndex.from_frame(table[columns])
    other_rows = pd.MultiIndex.from_frame(pd.concat([other[columns] for other in other_tables]))
    return pd.Series(rows.isin(other_rows), table.index)


def drop_flawed_rows(
    table: pd.DataFrame, *base_tables: pd.DataFrame, flaws: list[str], inputs: list[str]
) -> pd.DataFrame:
    """Return `table` without the rows that have any of `flaws`, which are keys of `FLAWS`.

    A row may also duplicate, conflict with, or be an unchanged edit of a row of `base_tables`.
    Those tables are not filtered themselves.

    Raises:
        StudyError: `same_as_seed` has no originals to compare with, or no rows remain.
    """
    if "same_as_seed" in flaws and not (base_tables or (table["role"] == "seed").any()):
        raise StudyError(
            "`drop: same_as_seed` requires original examples, but none are marked. Give the corpus "
            "a `role` column, a `seeds` file or a `link`."
        )
    for flaw in (name for name in FLAWS if name in flaws):
        is_flawed = FLAWS[flaw](table, inputs)
        if base_tables:
            is_text_in_base, is_row_in_base = (
                _is_in_tables(table, base_tables, inputs),
                _is_in_tables(table, base_tables, [*inputs, "label"]),
            )
            is_flawed |= {
                "same_as_seed": is_text_in_base & (table["role"] != "seed"),
                "conflicting_labels": is_text_in_base & ~is_row_in_base,
                "duplicates": is_row_in_base,
            }[flaw]
        table = table[~is_flawed]
    if table.empty:
        raise StudyError(f"`drop: [{', '.join(flaws)}]` leaves no rows.")
    return table


def drop_originals_in_base(
    table: pd.DataFrame, *base_tables: pd.DataFrame, inputs: list[str]
) -> pd.DataFrame:
    """Return `table` without the original examples that `base_tables` already contain."""
    return table[
        ~((table["role"] == "seed") & _is_in_tables(table, base_tables, [*inputs, "label"]))
    ]


def prepend_base(table: pd.DataFrame, *base_tables: pd.DataFrame) -> pd.DataFrame:
    """Return `base_tables` followed by `table`, with the columns that all of them have.

    The ids and groups of base table N get the prefix "baseN-", which keeps them unique.
    """
    prefixed_tables = [
        base.assign(id=f"base{index}-" + base["id"], group=f"base{index}-" + base["group"])
        for index, base in enumerate(base_tables)
    ]
    return pd.concat([*prefixed_tables, table], join="inner")


def filter_by_length(table: pd.DataFrame, limit: int, unit: str, inputs: list[str]) -> pd.DataFrame:
    """Return the rows whose inputs total at most `limit` of `unit`, "words" or "characters"."""
    to_units = split_tokens if unit == "words" else str
    return table[sum(table[name].map(to_units).map(len) for name in inputs) <= limit]


def filter_by_shared_originals(
    table: pd.DataFrame, other_table: pd.DataFrame, inputs: list[str]
) -> pd.DataFrame:
    """Return the groups of `table` whose original example occurs in `other_table`.

    Raises:
        StudyError: There is no such group.
    """
    shared_rows = table[
        compute_original_keys(table, inputs).isin(compute_text_keys(other_table, inputs))
    ]
    if shared_rows.empty:
        raise StudyError("`seeds_like`: the two arms have no original example in common.")
    return shared_rows


def filter_edits(table: pd.DataFrame, conditions: Json, task: Json, labels: Json) -> pd.DataFrame:
    """Return all original examples, and the edits that satisfy `conditions`.

    `conditions` has the syntax of `where`. `labels` is the corpus's label mapping, so that a
    condition may spell a label as the corpus's files do.

    Raises:
        StudyError: `table` has no edits, a condition is invalid, or no edit matches.
    """
    edits = table[table["role"] == "edit"]
    if edits.empty:
        raise StudyError(
            "`edits` is set, but no row is marked as an edit. Give the corpus a `role` column or a "
            "`seeds` file."
        )
    # An unlinked edit has the size -1, which must be treated as missing and not as a small number.
    edits = edits.assign(edit_size=edits["edit_size"].where(edits["edit_size"] >= 0))
    column_conditions = {
        get_slice_column(name): condition for name, condition in conditions.items()
    }
    row_filter = RowFilter(
        Dialect.model_validate({"task": task, "where": column_conditions, "labels": labels}),
        None,
        {},
        "`edits`",
    )
    return table[row_filter.compute_mask(edits, "its data").reindex(table.index, fill_value=True)]
