"""Link groups of different suites that contain the same examples, to resample them together.

The private functions take `rows`, the concatenation of all suites, with the normalised input
columns, `suite`, `origin`, and `node`, which numbers the groups of all suites.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from cnli_study.base.files import compute_digest
from cnli_study.base.table_files import read_frame
from cnli_study.config.corpus import Corpus
from cnli_study.config.schema import Experiment, Suite
from cnli_study.data.perturb import PERTURBED_GROUP_PREFIX
from cnli_study.data.sampling import normalize_text_column
from cnli_study.stats.groups import merge_groups
from cnli_study.stats.scores import Codes
from cnli_study.text.nearest import find_near_duplicates
from cnli_study.text.words import normalize_words

# A bundle's suites lack the text, so they store the result of `compute_shared_groups` here.
SHARED_GROUP_COLUMN = "shared group"


def _build_origin_ids(suite: Suite, groups: pd.Series) -> pd.Series:
    """Prefix each row's group with a digest of the corpus that it was read or perturbed from."""

    def compute_corpus_digest(corpus: Corpus) -> str:
        return compute_digest(
            corpus.dump_settings({"name", "verbatim", "extra", "flags", "credit", "licence"})
        )

    perturbed_ids = compute_corpus_digest(suite.perturb or suite.data) + groups.str.removeprefix(
        PERTURBED_GROUP_PREFIX
    )
    return perturbed_ids.where(
        groups.str.startswith(PERTURBED_GROUP_PREFIX), compute_corpus_digest(suite.data) + groups
    )


def _iterate_link_keys(rows: pd.DataFrame, text_columns: list[str]) -> Iterator[pd.Series]:
    """Yield series in which equal values link rows: the origin, all inputs, and each input."""
    yield rows["origin"]
    if text_columns:
        yield rows.groupby(text_columns).ngroup()
    for column in text_columns if text_columns[1:] else ():
        # A text in several groups of one suite is a template or a common phrase, and links nothing.
        group_counts = rows.groupby([column, "suite"])["node"].transform("nunique")
        is_distinctive = (group_counts.groupby(rows[column]).transform("max") == 1) & (
            rows[column] != ""
        )
        yield rows[column][is_distinctive]


def _iterate_near_duplicate_edges(
    rows: pd.DataFrame, text_column: str
) -> Iterator[tuple[int, int]]:
    """Yield an edge for each row whose near duplicates in a later suite are all in one group.

    A single-input task needs this, because a perturbed example has no second, unchanged input.
    """
    suites = [
        (
            [[normalize_words(text).split()] for text in suite_rows[text_column]],
            suite_rows["node"].to_numpy(),
        )
        for _, suite_rows in rows.groupby("suite")
    ]
    for (query_texts, query_nodes), (target_texts, target_nodes) in combinations(suites, 2):
        for node, match_indices in zip(
            query_nodes, find_near_duplicates(query_texts, target_texts), strict=True
        ):
            if len(matching_nodes := {*target_nodes[match_indices]}) == 1:
                yield node, matching_nodes.pop()


def compute_shared_groups(study: Experiment, suite_paths: Mapping[str, Path]) -> dict[str, Codes]:
    """Return an id for each row, with shape [rows], for each suite whose table exists.

    Rows have the same id if their groups are in the same connected component. Groups of different
    suites are linked if they have the same origin, the same inputs or one distinctive input, or
    for a single-input task if they are near duplicates.
    """
    tables = {name: read_frame(path) for name, path in suite_paths.items() if path.exists()}
    if all(SHARED_GROUP_COLUMN in table for table in tables.values()):
        return {name: table[SHARED_GROUP_COLUMN].to_numpy() for name, table in tables.items()}
    inputs = [name for name in study.task.inputs if all(name in table for table in tables.values())]
    normalized_tables = (
        pd.DataFrame({name: normalize_text_column(table[name]) for name in inputs}, table.index)
        .set_axis([f"input {index}" for index in range(len(inputs))], axis=1)
        .assign(suite=suite, origin=_build_origin_ids(study.get_suite(suite), table["group"]))
        for suite, table in tables.items()
    )
    rows = pd.concat(normalized_tables, ignore_index=True)
    rows["node"] = rows.groupby(["suite", "origin"], sort=False).ngroup()
    text_columns = list(rows.columns[: len(inputs)])
    edge_arrays = [np.empty((0, 2), int)]
    for key in _iterate_link_keys(rows, text_columns):
        nodes = rows["node"][key.index]
        suite_counts = rows["suite"].groupby(key).transform("nunique")
        edge_arrays.append(
            np.c_[nodes, nodes.groupby(key).transform("first")][suite_counts[key.index] > 1]
        )
    if len(text_columns) == 1:
        edge_arrays.append(
            np.array(list(_iterate_near_duplicate_edges(rows, text_columns[0])), int).reshape(-1, 2)
        )
    node_ids = np.arange(rows["node"].max() + 1)
    component_ids = merge_groups(node_ids, np.concatenate(edge_arrays))[rows["node"]]
    return {name: component_ids[rows["suite"] == name] for name in tables}
