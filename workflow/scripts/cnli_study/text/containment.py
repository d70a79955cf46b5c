"""Find the rows whose texts occur verbatim within another row, in near-linear time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.text.nearest import MIN_WORD_COUNT, hash_ngrams
from cnli_study.text.words import normalize_words

# A row has one result of `normalize_text` for each input.
Row = tuple[str, ...]

_TARGET_BATCH_SIZE = 20_000
# One search verifies about this many pairs of rows, or this many for each row if that is more.
_MAX_PAIR_COUNT, _MIN_CANDIDATE_COUNT = 2_000_000, 8
# A common phrase can occur in a long text by chance, but a sequence of this many words does not.
_DISTINCTIVE_WORD_COUNT = 13


def _count_words(row: Row) -> int:
    return len(normalize_words(" ".join(row)).split())


def _hash_rows(
    rows: Sequence[Row], token_ids: dict[str, int]
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Return each n-gram's row index and hash. No n-gram spans two inputs."""
    texts = [text.split() for row in rows for text in row]
    text_indexes, hashes = hash_ngrams(texts, [0] * len(texts), token_ids)
    return text_indexes // len(rows[0]), hashes


def _remove_texts(inner_row: Row, outer_row: Row) -> str | None:
    """Return `outer_row` without the texts of `inner_row`, or None unless all occur disjointly."""
    remainder = " " + " \n ".join(outer_row) + " "
    for text in sorted(filter(None, inner_row), key=len, reverse=True):
        prefix, match, suffix = remainder.partition(f" {text} ")
        if not match:
            return None
        remainder = f"{prefix} \n {suffix}"
    return remainder


def _iterate_containments(
    inner_rows: Sequence[Row], inner_ngrams: Any, outer_rows: Sequence[Row], outer_ngrams: Any
) -> Iterator[tuple[int, int, str]]:
    """Yield the index of an inner row, that of an outer row that contains it, and the remainder.

    `inner_ngrams` and `outer_ngrams` are sparse matrices of rows by n-grams. The candidates for an
    inner row are the outer rows that have its rarest n-gram.
    """
    postings = outer_ngrams.tocsc()
    frequencies = np.diff(postings.indptr)
    indexes = np.flatnonzero(
        (np.diff(inner_ngrams.indptr) > 0) & ~(inner_ngrams @ (frequencies == 0))
    )
    candidate_count = max(_MIN_CANDIDATE_COUNT, _MAX_PAIR_COUNT // max(1, len(indexes)))
    for index in indexes.tolist():
        if _count_words(inner_rows[index]) < MIN_WORD_COUNT:
            continue
        ngrams = inner_ngrams.indices[inner_ngrams.indptr[index] : inner_ngrams.indptr[index + 1]]
        rarest = ngrams[frequencies[ngrams].argmin()]
        candidates = postings.indices[postings.indptr[rarest] : postings.indptr[rarest + 1]]
        for candidate in candidates[:candidate_count].tolist():
            if (remainder := _remove_texts(inner_rows[index], outer_rows[candidate])) is not None:
                yield index, candidate, remainder


def find_containments(queries: Sequence[Row], targets: Sequence[Row]) -> list[set[int]]:
    """Return, for each query, the indexes of the targets that contain it or that it wraps.

    A row contains another if each of the other's texts occurs in it as a sequence of tokens. A
    query wraps a target that it contains unless the target may be a common phrase: one that is
    short, is under half of the query, and has a context that no other target has.
    """
    from scipy.sparse import csr_array, vstack  # The import is slow.

    matches: list[set[int]] = [set() for _ in queries]
    if not (queries and targets):
        return matches
    token_ids: dict[str, int] = defaultdict(count(1).__next__)
    hash_index = pd.Index(pd.unique(_hash_rows(queries, token_ids)[1]))

    def build_matrix(rows: Sequence[Row]) -> Any:
        """Return the rows' n-grams. Column 0 stands for all those that no query has."""
        row_indexes, hashes = _hash_rows(rows, token_ids)
        coordinates = row_indexes, hash_index.get_indexer(hashes) + 1
        return csr_array(
            (np.ones(len(hashes), bool), coordinates), (len(rows), len(hash_index) + 1)
        )

    query_ngrams = build_matrix(queries)
    target_ngrams = vstack(
        [
            build_matrix(targets[start : start + _TARGET_BATCH_SIZE])
            for start in range(0, len(targets), _TARGET_BATCH_SIZE)
        ],
        format="csr",
    )
    for query, target, _ in _iterate_containments(queries, query_ngrams, targets, target_ngrams):
        matches[query].add(target)
    pairs_by_context = defaultdict(list)
    for target, query, context in _iterate_containments(
        targets, target_ngrams, queries, query_ngrams
    ):
        pairs_by_context[context].append((query, target))
    for context, pairs in pairs_by_context.items():
        is_template = len({target for _, target in pairs}) > 1
        min_word_count = min(_DISTINCTIVE_WORD_COUNT, _count_words((context,)))
        for query, target in pairs:
            if is_template or _count_words(targets[target]) >= min_word_count:
                matches[query].add(target)
    return matches
