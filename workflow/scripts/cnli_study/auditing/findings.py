"""Compute a table's statistics and data quality findings, and its overlap with other tables."""

from collections.abc import KeysView, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cnli_study.base.formatting import pluralize_phrase
from cnli_study.data import filters
from cnli_study.data.link import find_edit_originals
from cnli_study.data.sampling import normalize_text_column
from cnli_study.domain.audit import OverlapCounts, TableAudit, TableStatistics
from cnli_study.domain.table_metadata import CorpusMetadata
from cnli_study.domain.tasks import Task
from cnli_study.text.ngrams import count_ngram_types
from cnli_study.text.words import (
    find_formula_operators,
    has_unspaced_script,
    normalize_words,
    split_tokens,
)

# If the majority label's fraction exceeds the threshold, always predicting that label can be
# mistaken for learning. The first threshold is for two labels, and the second is for more.
_IMBALANCE_THRESHOLDS = (0.7, 0.6)


def _flag_unchanged_labels(table: pd.DataFrame, inputs: Sequence[str]) -> pd.Series:
    """Return, for each linked edit, whether it has the same label as its original."""
    original_labels = find_edit_originals(table, inputs)["label"]
    return table["label"][original_labels.index] == original_labels


def collect_flagged_rows(table: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Return each row once for every finding that applies to it, named in a `finding` column."""
    masks = {name: flag_rows(table, task.inputs) for name, flag_rows in filters.FLAWS.items()} | {
        "empty_text": (table[list(task.inputs)] == "").any(axis=1),
        "unlinked": (table["role"] == "edit") & (table["edit_size"] < 0),
        "same_label_as_seed": _flag_unchanged_labels(table, task.inputs).reindex(
            table.index, fill_value=False
        ),
    }
    return pd.concat(table[mask].assign(finding=name) for name, mask in masks.items())


def describe_table(table: pd.DataFrame, metadata: CorpusMetadata, task: Task) -> TableAudit:
    """Return the statistics of `table`, with a list of messages under the key "findings".

    `metadata` is what `build_corpus` returned for the corpus that `table` derives from.
    """
    label_counts, inputs = table["label"].value_counts(), list(task.inputs)
    unique_rows = table.drop_duplicates([*inputs, "label"])
    conflicting_rows = unique_rows[unique_rows.duplicated(inputs)].drop_duplicates(inputs)
    edit_sizes = table["edit_size"][table["edit_size"] >= 0]
    quantiles = {"median": 0.5, "q90": 0.9, "max": 1.0}
    keeps_label = _flag_unchanged_labels(table, inputs)
    statistics: TableStatistics = {
        "rows": len(table),
        "words": sum(
            len(split_tokens(text))
            for column in ([*inputs, "label"] if task.target else inputs)
            for text in table[column].tolist()
        ),
        "dropped": sum(metadata["dropped"].values()),
        "dropped_by_cause": metadata["dropped"],
        "labels": {
            label: int(label_counts[label]) for label in task.all_labels if label in label_counts
        },
        "groups": table["group"].nunique(),
        "seeds": int((table["role"] == "seed").sum()),
        "edits": int((table["role"] == "edit").sum()),
        "links": metadata["links"],
        "unread_columns": metadata.get("unread_columns", []),
        "duplicates": len(table) - len(unique_rows),
        "conflicting_pairs": len(conflicting_rows),
        "edits_equal_to_seed": int((edit_sizes == 0).sum()),
        "label_change_share": float((~keeps_label).mean()) if len(keeps_label) else None,
        "edit_size": {
            name: edit_sizes.quantile(level) for name, level in quantiles.items() if len(edit_sizes)
        },
        "empty_text": int((table[inputs] == "").any(axis=1).sum()),
        "unspaced": int(table[inputs].map(has_unspaced_script).any(axis=1).sum()),
        "ngrams": {
            str(order): type_count for order, type_count in count_ngram_types(table, inputs).items()
        },
    }
    return {**statistics, "findings": _format_findings(statistics, task) + metadata["remarks"]}


def _format_findings(statistics: TableStatistics, task: Task) -> list[str]:
    """Return a message for each nonzero problem count in `statistics`, and for label imbalance."""
    links = statistics["links"]
    counts_by_template = {
        **{
            f"row[s] of its corpus [was|were] dropped ({cause.replace('_', ' ')})": count
            for cause, count in statistics["dropped_by_cause"].items()
        },
        "row[s] [duplicates|duplicate] another row": statistics["duplicates"],
        f"{task.example_noun}[s] [occurs|occur] under more than one label": statistics[
            "conflicting_pairs"
        ],
        "edit[s] [is|are] the same as [its|their] original": statistics["edits_equal_to_seed"],
        f"row[s] [has|have] an empty {' or '.join(task.inputs)}": statistics["empty_text"],
        "edit[s] in its corpus [matches|match] several originals, and [was|were] linked to the "
        "closest": links.get("several_seeds"),
        "edit[s] in its corpus [is|are] linked to no original": links.get("unlinked"),
        "row[s] [is|are] in a script without spaces, whose n-grams and edit sizes are counted in "
        "characters": statistics["unspaced"],
        "original[s] [was|were] added from the seeds file": links.get("seeds_added"),
        "original[s] in the seeds file [has|have] no edit here, and [was|were] omitted": links.get(
            "seeds_unused"
        ),
    }
    findings = [
        pluralize_phrase(count, template) for template, count in counts_by_template.items() if count
    ]
    majority_label, majority_count = max(
        statistics["labels"].items(), key=lambda item: item[1], default=("", 0)
    )
    if majority_count > _IMBALANCE_THRESHOLDS[len(task.labels) > 2] * statistics["rows"]:
        findings.append(
            f"{majority_count / statistics['rows']:.0%} of the labels are {majority_label}"
        )
    return findings


class NormalizedTable:
    """A table with its input texts normalized, for comparison with other tables."""

    def __init__(self, table: pd.DataFrame, inputs: Sequence[str]) -> None:
        self.table = table
        self._texts_by_input = [normalize_text_column(table[name]).tolist() for name in inputs]

    def get_texts(self, row_index: int) -> tuple[str, ...]:
        """Return the normalized inputs of one row."""
        return tuple(texts[row_index] for texts in self._texts_by_input)

    def get_words(self, row_index: int) -> tuple[list[str], ...]:
        """Return the normalized words of each input of one row."""
        return tuple(normalize_words(texts[row_index]).split() for texts in self._texts_by_input)

    def get_operators(self, row_index: int) -> list[list[str]]:
        """Return the operators and signs in the formulas of each input of one row."""
        return [find_formula_operators(texts[row_index]) for texts in self._texts_by_input]

    @cached_property
    def input_tuples(self) -> KeysView[tuple[str, ...]]:
        """The distinct rows in order of first occurrence, each as a tuple of normalized inputs."""
        return dict.fromkeys(zip(*self._texts_by_input, strict=True)).keys()

    @cached_property
    def distinct_row_codes(self) -> NDArray[np.intp]:
        """Each row's index in `input_tuples`."""
        codes = {texts: code for code, texts in enumerate(self.input_tuples)}
        return np.array([codes[row] for row in zip(*self._texts_by_input, strict=True)], np.intp)

    @property
    def distinct_row_words(self) -> list[tuple[list[str], ...]]:
        """The words of each input of each row in `input_tuples`."""
        return [tuple(normalize_words(text).split() for text in row) for row in self.input_tuples]

    @cached_property
    def sentences(self) -> set[str]:
        """The distinct non-empty normalized texts of all inputs."""
        return {text for texts in self._texts_by_input for text in texts} - {""}

    @cached_property
    def sorted_examples(self) -> list[tuple[str, ...]]:
        """The normalized inputs and the label of every row, sorted so that order is irrelevant."""
        return sorted(zip(*self._texts_by_input, self.table["label"], strict=True))

    def count_overlap(self, other: "NormalizedTable") -> OverlapCounts:
        """Return the numbers of distinct rows ("pairs") and "sentences" that both tables have."""
        return {
            "pairs": len(self.input_tuples & other.input_tuples),
            "sentences": len(self.sentences & other.sentences),
        }
