"""Compute the digests by which a preregistration identifies the rows of its primary suites."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from cnli_study.base.files import compute_digest
from cnli_study.base.table_files import read_frame, read_table_metadata
from cnli_study.config.schema import Suite
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.domain.preregistration import SuiteDigests
from cnli_study.domain.tasks import Task

# A bundle's suites lack the text, so their metadata has `compute_content_digests` under this key.
CONTENT_DIGESTS_KEY = "content_digests"


def compute_content_digests(
    table: pd.DataFrame, suite: Suite, inputs: Sequence[str]
) -> dict[str, str]:
    """Return a digest, for each slice, of its members and the suite's text, labels and groups.

    It is independent of row order, row ids and group ids. It covers the rows outside the slice,
    because prior matching uses them.
    """
    rows = table[[*inputs, "label"]].to_numpy().tolist()
    rows_by_group = defaultdict(list)
    for group, row in zip(table["group"].tolist(), rows, strict=True):
        rows_by_group[group].append(row)
    suite_digest = compute_digest(sorted(map(sorted, rows_by_group.values())))
    return {
        name: compute_digest(suite_digest, sorted(rows[index] for index in mask.nonzero()[0]))
        for name, mask in compute_slice_masks(table, suite).items()
    } | {OVERALL_SLICE: suite_digest}


def read_suite_digests(
    path: Path, suite: Suite, task: Task, slice_name: str
) -> SuiteDigests | None:
    """Return the digests of the suite table at `path`, or None if it has no slice `slice_name`."""
    if not path.exists():
        return SuiteDigests()
    table = read_frame(path)
    if slice_name != OVERALL_SLICE and slice_name not in compute_slice_masks(table, suite):
        return None
    has_text = all(name in table for name in task.inputs)
    content_digests = (
        compute_content_digests(table, suite, task.inputs)
        if has_text
        else read_table_metadata(path).get(CONTENT_DIGESTS_KEY, {})
    )
    # A table without text has no free-form targets either.
    has_labels = has_text or not task.target
    id_digest = compute_digest(table[["id", "label", "group"]].to_numpy().tolist())
    return SuiteDigests(id_digest if has_labels else None, content_digests.get(slice_name))
