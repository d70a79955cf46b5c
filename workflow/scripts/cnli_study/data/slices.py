"""Compute which rows of a suite belong to each reported slice."""

from collections import Counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.base.errors import StudyError
from cnli_study.config.schema import Suite
from cnli_study.domain.outcomes import OVERALL_SLICE

_MAX_SLICES = 60


def get_slice_column(name: str) -> str:
    """Return the table column that stores the values of the slice column `name`.

    `group` and `id` get the suffix `_name`, because the core columns hold generated numbers.
    """
    return f"{name}_name" if name in ("group", "id") else name


def compute_slice_masks(table: pd.DataFrame, suite: Suite) -> dict[str, NDArray[np.bool_]]:
    """Return a boolean mask over the rows of `table` for each slice of `suite`.

    A slice is named by its value, or `column=value` if the value alone is ambiguous. An entry `a+b`
    of `suite.slices` gives one slice per combination of values, which are joined by "/".

    Raises:
        StudyError: A slice column is absent, or there are more than `_MAX_SLICES` slices.
    """
    for column in suite.slice_columns:
        if get_slice_column(column) not in table:
            raise StudyError(f"The suite {suite.name} has no column `{column}`. Correct `slices`.")
    slices: list[tuple[str, str, NDArray[np.bool_]]] = []
    for slice_spec in suite.slices:
        columns = [table[get_slice_column(column)] for column in slice_spec.split("+")]
        has_values = np.all([column != "" for column in columns], axis=0)
        values = columns[0].str.cat(columns[1:], sep="/") if columns[1:] else columns[0]
        codes, unique_values = pd.factorize(values.where(has_values))
        if len(slices) + len(unique_values) > _MAX_SLICES:
            raise StudyError(
                f"`{slice_spec}` gives the suite {suite.name} more than the limit of {_MAX_SLICES} "
                "slices. Slice by a column with fewer values."
            )
        slices += [(slice_spec, value, codes == code) for code, value in enumerate(unique_values)]
    name_counts = Counter([OVERALL_SLICE, *(value for _, value, _ in slices)])
    masks = {OVERALL_SLICE: np.ones(len(table), dtype=bool)} if suite.overall else {}
    return masks | {
        (value if name_counts[value] == 1 else f"{column}={value}"): mask
        for column, value, mask in slices
    }
