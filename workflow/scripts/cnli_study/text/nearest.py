"""Find the texts that share the most rare n-grams with a query, in near-linear time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

# Each order is twice the previous one, so an n-gram's hash is computed from those of its halves.
_NGRAM_ORDERS = (1, 2, 4, 8)
# An n-gram in more targets than this is frequent. Matching it with all of them would make the
# search quadratic.
_MAX_TARGETS_PER_NGRAM = 12
_QUERY_BATCH_SIZE = 20_000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# The largest edit distance of a near duplicate, as a fraction of the words in the entire row and
# in each of its inputs. A distance of one word is always allowed.
_MAX_ROW_EDIT_FRACTION, _MAX_INPUT_EDIT_FRACTION = 0.1, 0.25
# A shorter row has no near duplicates, because one word is too large a part of it.
MIN_WORD_COUNT = 5
# The number of nearest rows whose edit distance is computed for each query.
_CANDIDATE_COUNT = 8

TokenizedTexts = Sequence[Sequence[str]]


def hash_ngrams(
    texts: TokenizedTexts, pools: Sequence[int], token_ids: dict[str, int]
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Return each n-gram's text index, and a hash of the n-gram and its text's pool.

    `token_ids` must assign an id to an unseen token when it is looked up.
    """
    text_indices = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    hashes = np.fromiter(map(token_ids.__getitem__, chain.from_iterable(texts)), np.uint64)
    hashes = (
        hashes * _HASH_MULTIPLIER + np.asarray(pools, np.uint64)[text_indices]
    ) * _HASH_MULTIPLIER
    indices_by_order, hashes_by_order = [text_indices], [hashes]
    for order in _NGRAM_ORDERS[1:]:
        half_order = order // 2
        left_hashes = hashes[:-half_order]
        hashes = (left_hashes ^ (left_hashes >> np.uint64(29))) * _HASH_MULTIPLIER + hashes[
            half_order:
        ]
        is_within_text = text_indices[: len(hashes)] == text_indices[order - 1 :]
        indices_by_order.append(text_indices[: len(hashes)][is_within_text])
        hashes_by_order.append(hashes[is_within_text])
    return np.concatenate(indices_by_order), np.concatenate(hashes_by_order)


def find_nearest_texts(
    queries: TokenizedTexts,
    query_pools: Sequence[int],
    targets: TokenizedTexts,
    target_pools: Sequence[int],
    max_neighbours: int,
    use_frequent_ngrams: bool = False,
) -> list[list[int]]:
    """Return the indices of up to `max_neighbours` targets for each query, nearest first.

    `query_pools` and `target_pools` give each text a pool id, and a query matches only the targets
    in its pool. Targets are ranked by their shared n-grams, each weighted by the inverse of the
    number of targets that contain it. Ties go to the earlier target. With `use_frequent_ngrams`, a
    frequent n-gram counts for its first target, so that a text with many copies is still found.
    """
    from scipy.sparse import csr_array  # This import is slow, and seldom needed.

    token_ids: dict[str, int] = defaultdict(count(1).__next__)
    text_indices, hashes = hash_ngrams(targets, target_pools, token_ids)
    ngram_ids, unique_hashes = pd.factorize(hashes)
    inverted_index = csr_array(
        (np.ones(len(ngram_ids), bool), (ngram_ids, text_indices)),
        (len(unique_hashes), len(targets)),
    )
    target_counts = np.diff(inverted_index.indptr)
    entry_counts = np.repeat(target_counts, target_counts)
    is_indexed = entry_counts <= _MAX_TARGETS_PER_NGRAM
    if use_frequent_ngrams:
        is_indexed[inverted_index.indptr[:-1]] = True
    # The weights are integers, so that a sum does not depend on the order of the rows.
    entry_weights = is_indexed * (1_000 // np.minimum(entry_counts, _MAX_TARGETS_PER_NGRAM))
    weights = csr_array(
        (entry_weights, inverted_index.indices, inverted_index.indptr), inverted_index.shape
    )
    weights.eliminate_zeros()
    hash_index = pd.Index(unique_hashes)
    neighbours: list[list[int]] = [[] for _ in queries]
    for batch_start in range(0, len(queries), _QUERY_BATCH_SIZE):
        batch = slice(batch_start, batch_start + _QUERY_BATCH_SIZE)
        text_indices, hashes = hash_ngrams(queries[batch], query_pools[batch], token_ids)
        ngram_ids = hash_index.get_indexer(hashes)
        coordinates = (text_indices[ngram_ids >= 0], ngram_ids[ngram_ids >= 0])
        query_matrix = csr_array(
            (np.ones(len(coordinates[0]), bool), coordinates),
            (len(queries[batch]), len(hash_index)),
        )
        similarities = (query_matrix @ weights).tocoo()
        # Sort by query, then by descending similarity, then by target index.
        sort_order = np.lexsort(
            (similarities.col - similarities.data * len(targets), similarities.row)
        )
        query_indices, target_indices = similarities.row[sort_order], similarities.col[sort_order]
        is_selected = (
            np.arange(len(query_indices)) - np.searchsorted(query_indices, query_indices)
            < max_neighbours
        )
        for query_index, target_index in zip(
            query_indices[is_selected].tolist(), target_indices[is_selected].tolist(), strict=True
        ):
            neighbours[batch_start + query_index].append(target_index)
    return neighbours


def is_near_duplicate(
    query_row: TokenizedTexts, target_row: TokenizedTexts, limit_factor: int = 1
) -> bool:
    """Return whether the word-level edit distance is within the limits, per input and in total.

    Both limits are multiplied by `limit_factor`.
    """
    word_count = sum(map(len, query_row))
    remaining_distance = limit_factor * max(1, int(_MAX_ROW_EDIT_FRACTION * word_count))
    for query, target in zip(query_row, target_row, strict=True):
        input_limit = limit_factor * max(1, int(_MAX_INPUT_EDIT_FRACTION * len(query)))
        limit = min(remaining_distance, input_limit)
        if (
            abs(len(query) - len(target)) > limit
            or (distance := Levenshtein.distance(query, target, score_cutoff=limit)) > limit
        ):
            return False
        remaining_distance -= distance
    return word_count >= MIN_WORD_COUNT


def find_near_duplicates(
    query_rows: Sequence[TokenizedTexts], target_rows: Sequence[TokenizedTexts] | None = None
) -> list[list[int]]:
    """Return, for each query row, the indices of target rows that differ by at most a few words.

    A row has one tokenized text for each input. Without `target_rows`, the targets are the other
    query rows. The search is approximate: only the `_CANDIDATE_COUNT` nearest targets of each
    query are checked.
    """
    queries = targets = [list(chain(*row)) for row in query_rows]
    if target_rows is not None:
        targets = [list(chain(*row)) for row in target_rows]
    candidates = find_nearest_texts(
        queries,
        [0] * len(queries),
        targets,
        [0] * len(targets),
        _CANDIDATE_COUNT,
        use_frequent_ngrams=True,
    )
    return [
        [
            index
            for index in indices
            if (target_rows is not None or index != query_index)
            and is_near_duplicate(query_rows[query_index], (target_rows or query_rows)[index])
        ]
        for query_index, indices in enumerate(candidates)
    ]
