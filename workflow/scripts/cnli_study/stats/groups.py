"""Merge groups of test examples that are not independent of each other."""

import numpy as np

from cnli_study.stats.scores import Codes


def merge_groups(group: Codes, linked_rows: Codes) -> Codes:
    """Return an id for each row, which is equal for rows whose groups are connected.

    `group` has shape [rows], and `linked_rows` has pairs of row indices, with shape [links, 2].
    """
    if not len(linked_rows):
        return group
    from scipy.sparse import coo_array, csgraph  # The import is slow, and rarely needed.

    group_count = int(group.max()) + 1
    edges = tuple(group[linked_rows].T)
    graph = coo_array((np.ones(len(linked_rows)), edges), (group_count, group_count))
    component_ids: Codes = csgraph.connected_components(graph, directed=False)[1]
    return component_ids[group]
