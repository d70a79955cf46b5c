"""Count unique n-gram types, as in the paper's Table 1."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
import pandas as pd

from cnli_study.text.words import split_words

NGRAM_ORDERS = (1, 2, 3, 4)


def count_ngram_types(table: pd.DataFrame, input_columns: Sequence[str]) -> dict[int, int]:
    """Return the number of distinct n-grams for each order in `NGRAM_ORDERS`.

    The texts of all `input_columns` are pooled, and no n-gram spans two texts.
    """
    vocabulary: dict[str, int] = defaultdict(count(1).__next__)
    id_buffer = array("q")
    for sentence in pd.concat([table[column] for column in input_columns]).unique():
        id_buffer.extend(map(vocabulary.__getitem__, split_words(sentence)))
        id_buffer.append(0)  # The id 0 separates texts, and no n-gram crosses it.
    word_ids = np.frombuffer(id_buffer, dtype=np.int64)
    end_indices = np.flatnonzero(word_ids)
    ngram_ids = word_ids[end_indices]
    type_counts = {1: len(vocabulary)}
    for order in NGRAM_ORDERS[1:]:
        # An n-gram is identified by the id of its (n - 1)-gram prefix and the id of its last word.
        has_next_word = word_ids[end_indices + 1] != 0
        end_indices = end_indices[has_next_word] + 1
        ngram_ids, unique_ngrams = pd.factorize(
            ngram_ids[has_next_word] * (len(vocabulary) + 1) + word_ids[end_indices]
        )
        type_counts[order] = len(unique_ngrams)
    return type_counts
