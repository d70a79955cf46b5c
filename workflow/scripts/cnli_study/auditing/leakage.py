"""Measure how much of each suite occurs in training or validation data, exactly or nearly."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd

from cnli_study.auditing.findings import NormalizedTable
from cnli_study.domain.audit import LeakageMeasurement
from cnli_study.text.containment import find_containments
from cnli_study.text.nearest import find_near_duplicates

# The rate of a larger table is estimated from a fixed random sample of this many rows.
_SAMPLE_SIZE = 2_000
# A suite is templated if, among this many groups, over this fraction of trigrams are repeated.
_TEMPLATE_SAMPLE_SIZE, _MIN_REPEATED_TRIGRAM_FRACTION = 50, 0.25
# A small templated table can lack near duplicates by chance, so this many rows are added to their
# count. It is three pairs, the 95% upper bound of a Poisson mean when none is observed.
_UNOBSERVED_DUPLICATE_COUNT = 6


def _sample_indexes(count: int) -> list[int]:
    return list(map(int, np.random.RandomState(0).permutation(count)[:_SAMPLE_SIZE]))


def _list_distinct_rows(data: NormalizedTable) -> list[int]:
    """Return the index of the first occurrence of each distinct row."""
    return np.unique(data.distinct_row_codes, return_index=True)[1].tolist()


def _find_matches(
    queries: list[tuple[NormalizedTable, int]], data: NormalizedTable, row_indexes: list[int]
) -> list[list[int]]:
    """Return, for each table and row index in `queries`, its near duplicates in `row_indexes`.

    A near duplicate differs by a few words, but not in the operators of its formulas. A row that
    contains the query, or that the query wraps in a template, is also one.
    """
    candidates = find_near_duplicates(
        [table.get_words(index) for table, index in queries], list(map(data.get_words, row_indexes))
    )
    containments = find_containments(
        [table.get_texts(index) for table, index in queries], list(map(data.get_texts, row_indexes))
    )
    return [
        [
            row_indexes[match]
            for match in contained.union(matches)
            if match in contained
            or data.get_operators(row_indexes[match]) == table.get_operators(index)
        ]
        for (table, index), matches, contained in zip(
            queries, candidates, containments, strict=True
        )
    ]


def _is_templated(rows: list[tuple[list[str], ...]]) -> bool:
    counts = Counter(
        trigram
        for row in rows[:_TEMPLATE_SAMPLE_SIZE]
        for trigram in {
            trigram for words in row for trigram in zip(words, words[1:], words[2:], strict=False)
        }
    )
    repeated_count = sum(count for count in counts.values() if count > 1)
    return repeated_count > _MIN_REPEATED_TRIGRAM_FRACTION * counts.total()


class SuiteSample:
    """The rows of a suite that are searched for in other tables."""

    def __init__(self, suite: NormalizedTable) -> None:
        self.suite, self.row_indexes = suite, _sample_indexes(len(suite.table))
        distinct_rows = _list_distinct_rows(suite)
        indexes = [distinct_rows[index] for index in _sample_indexes(len(distinct_rows))]
        rows = list(map(suite.get_words, indexes))
        groups = pd.factorize(suite.table["group"])[0][indexes]
        texts = list(map(suite.get_texts, indexes))
        duplicate_count = sum(
            (groups[[*matches, *contained]] != group).any()
            for group, matches, contained in zip(
                groups, find_near_duplicates(rows), find_containments(texts, texts), strict=True
            )
        )
        is_templated = _is_templated(list(dict(zip(groups, rows, strict=True)).values()))
        self._added_count = _UNOBSERVED_DUPLICATE_COUNT if is_templated else 0
        self._distinct_count = len(rows)
        self._internal_rate = min(1.0, float(duplicate_count + self._added_count) / len(rows))

    def estimate_chance_rate(self, row_count: int, has_duplicates: list[bool]) -> float:
        """Return the suite's expected share with a near duplicate in a table of `row_count` rows.

        `has_duplicates` tells, for a sample of that table's rows, whether the table has a near
        duplicate of each. The suite gives a second estimate, and the lower is returned, so that
        copies within one table cannot raise the rate.
        """
        table_rate = (sum(has_duplicates) + self._added_count) / max(1, len(has_duplicates))
        suite_rate = 1 - (1 - self._internal_rate) ** (row_count / self._distinct_count)
        return float(min(table_rate, suite_rate))


def measure_leakage(
    data: NormalizedTable, samples: Mapping[str, SuiteSample]
) -> dict[str, LeakageMeasurement]:
    """Return, for each suite in `samples`, how much of it occurs in `data`.

    Templates produce near duplicates by chance. Their rate is estimated from distinct rows in
    different groups, excluding the rows of `data` that match a suite.
    """
    targets = _list_distinct_rows(data)
    own_indexes = [targets[index] for index in _sample_indexes(len(targets))]
    queries = [(sample.suite, index) for sample in samples.values() for index in sample.row_indexes]
    all_matches = _find_matches(queries + [(data, index) for index in own_indexes], data, targets)
    suite_matches, own_matches = all_matches[: len(queries)], all_matches[len(queries) :]
    matched_indexes = {index for matches in suite_matches for index in matches}
    groups = pd.factorize(data.table["group"])[0]
    has_duplicates = [
        any(groups[match] != groups[index] for match in matches)
        for index, matches in zip(own_indexes, own_matches, strict=True)
        if index not in matched_indexes
    ]
    remaining_matches = iter(suite_matches)
    measurements: dict[str, LeakageMeasurement] = {}
    for name, sample in samples.items():
        copy_count = sum(
            bool(next(remaining_matches)) or sample.suite.get_texts(index) in data.input_tuples
            for index in sample.row_indexes
        )
        measurements[name] = {
            "exact": len(data.input_tuples & sample.suite.input_tuples),
            "share": round(copy_count / len(sample.row_indexes), 4),
            "chance": round(sample.estimate_chance_rate(len(targets), has_duplicates), 4),
        }
    return measurements


def find_leaked_example(data: NormalizedTable, suite: NormalizedTable) -> tuple[str, ...]:
    """Return the normalized inputs of a row of `suite` that has a copy or near copy in `data`."""
    if shared_rows := data.input_tuples & suite.input_tuples:
        return min(shared_rows)
    indexes = _sample_indexes(len(suite.table))
    matches = _find_matches([(suite, index) for index in indexes], data, _list_distinct_rows(data))
    return suite.get_texts(indexes[next(index for index, found in enumerate(matches) if found)])
