"""Find the rows of a suite that are copies of one example, and count its independent units."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.auditing.findings import NormalizedTable
from cnli_study.text.nearest import find_near_duplicates, is_near_duplicate

Indexes = NDArray[np.intp]

# Two near duplicates of one text differ by at most this multiple of the edit distance limit.
_MAX_DISTANCE_FACTOR = 2
# A unit is oversized if it has more than this fraction of the suite's rows, and this many rows.
_MAX_UNIT_FRACTION, _MAX_UNIT_ROW_COUNT = 0.1, 20
# A suite is templated if over this fraction of its near duplicates are in chains.
_MAX_CHAINED_FRACTION = 0.1


def _label_components(node_count: int, sources: Indexes, targets: Indexes) -> Indexes:
    """Return each node's connected component in the graph of edges `sources` to `targets`."""
    from scipy.sparse import coo_array, csgraph  # The import is slow.

    graph = coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.intp)


def _merge_groups(groups: Indexes, clusters: Indexes) -> Indexes:
    """Return each row's unit, such that rows with the same group or cluster have the same unit."""
    row_count = len(groups)
    return _label_components(2 * row_count, groups, row_count + clusters)[groups]


def _flag_oversized_rows(units: Indexes) -> NDArray[np.bool_]:
    limit = max(_MAX_UNIT_FRACTION * len(units), _MAX_UNIT_ROW_COUNT)
    return np.asarray(np.bincount(units)[units] > limit)


def _cluster_rows(suite: NormalizedTable, groups: Indexes) -> Indexes:
    """Return each row's cluster of exact and near duplicates.

    Near duplicates in templated data form chains, whose ends are different examples. Those are not
    clustered, and a suite in which most are in chains has only clusters of exact duplicates.
    """
    exact_clusters, rows = suite.distinct_row_codes, suite.distinct_row_words
    links = [
        (index, match)
        for index, matches in enumerate(find_near_duplicates(rows))
        for match in matches
    ]
    if not links:
        return exact_clusters
    components = _label_components(len(rows), *np.array(links).T)
    first_indexes = np.unique(components, return_index=True)[1][components]
    linked_indexes = np.flatnonzero(np.bincount(components)[components] > 1)
    chained_components = {
        components[index]
        for index in linked_indexes
        if not is_near_duplicate(rows[index], rows[first_indexes[index]], _MAX_DISTANCE_FACTOR)
    }
    clusters = components[exact_clusters]
    is_chained = np.isin(clusters, list(chained_components)) | _flag_oversized_rows(clusters)
    if is_chained[np.isin(exact_clusters, linked_indexes)].mean() > _MAX_CHAINED_FRACTION:
        return exact_clusters
    clusters = np.where(is_chained, exact_clusters, first_indexes[exact_clusters])
    # Small clusters can still chain the suite's groups into one unit.
    oversized_count, exact_oversized_count = (
        _flag_oversized_rows(_merge_groups(groups, candidate)).sum()
        for candidate in (clusters, exact_clusters)
    )
    is_templated = oversized_count - exact_oversized_count > _MAX_UNIT_FRACTION * len(groups)
    return exact_clusters if is_templated else clusters


def find_copies(suite: NormalizedTable) -> tuple[list[list[int]], int]:
    """Return the row indexes of each set of copies that spans groups, and the number of units.

    A unit is a group, merged with every group that has a copy of one of its rows.
    """
    groups = pd.factorize(suite.table["group"])[0]
    clusters = _cluster_rows(suite, groups)
    _, first_rows, clusters = np.unique(clusters, return_index=True, return_inverse=True)
    spanning_clusters = clusters[groups != groups[first_rows[clusters]]]
    copies: dict[int, list[int]] = {}
    for index in np.flatnonzero(np.isin(clusters, spanning_clusters)).tolist():
        copies.setdefault(clusters[index], []).append(index)
    return list(copies.values()), len(np.unique(_merge_groups(groups, clusters)))
