"""The `ngrams` job: count each training set's n-gram types, and find label-predictive words."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cnli_study.base.table_files import read_frame
from cnli_study.domain.tasks import Task
from cnli_study.text.ngrams import count_ngram_types
from cnli_study.text.words import split_words

# The pseudo-word that a text contains if it contains any of `NEGATIONS`.
ANY_NEGATION = "(any negation)"
NEGATIONS = frozenset(
    "no not never nobody none nothing nowhere neither nor noone cannot cant isnt arent wasnt "
    "werent dont doesnt didnt wont hasnt havent".split()
)
# For a word in fewer rows, the normal approximation of the z-score is poor.
_MIN_WORD_ROWS = 20
# With more labels than this, one row per word and label would be millions, so only rows with at
# least this z-score are retained.
_MAX_UNFILTERED_LABELS, _MIN_FILTERED_Z = 10, 3


def compute_word_scores(
    table: pd.DataFrame, input_column: str, labels: Sequence[str]
) -> pd.DataFrame:
    """Return the association between each frequent word of `input_column` and each label.

    `rows` is the number n of rows that contain the word, and `share` is the label's frequency p in
    them. `z` is the one-sample z-score (p - p0) / sqrt(p0 (1 - p0) / n), where p0 is the label's
    frequency in `table`. The result has no rows if there are no `labels`.
    """

    def list_unique_words(text: str) -> list[str]:
        unique_words = set(split_words(text))
        return [*unique_words, ANY_NEGATION] if unique_words & NEGATIONS else [*unique_words]

    if not labels:
        return pd.DataFrame(columns=["side", "word", "label", "rows", "share", "z"])
    occurrences = pd.DataFrame(
        {"word": table[input_column].map(list_unique_words), "label": table["label"]}
    ).explode("word")
    counts = occurrences.groupby(["word", "label"]).size().unstack(fill_value=0)
    counts = counts.reindex(columns=labels, fill_value=0)[counts.sum(axis=1) >= _MIN_WORD_ROWS]
    row_counts = counts.sum(axis=1).to_numpy()[:, None]
    proportions = counts.to_numpy() / row_counts
    priors = table["label"].value_counts(normalize=True).reindex(labels, fill_value=0).to_numpy()
    standard_errors = np.sqrt(priors * (1 - priors) / row_counts)
    z_scores = np.divide(
        proportions - priors,
        standard_errors,
        out=np.zeros_like(proportions),
        where=standard_errors > 0,
    )
    word_scores = pd.DataFrame(
        {
            "side": input_column,
            "word": counts.index.repeat(len(labels)),
            "label": np.tile(labels, len(counts)),
            "rows": row_counts.repeat(len(labels)),
            "share": proportions.ravel().round(4),
            "z": z_scores.ravel().round(3),
        }
    )
    if len(labels) > _MAX_UNFILTERED_LABELS:
        return word_scores[word_scores["z"] >= _MIN_FILTERED_Z]
    return word_scores


def build_lexical_tables(
    train_set_paths: Mapping[tuple[str, str], Path], task: Task
) -> dict[str, pd.DataFrame]:
    """Return the tables `ngrams` and `words`. The path keys are (arm, training set) names."""
    ngram_rows, word_tables = [], []
    for (arm, train_set), path in train_set_paths.items():
        table, train_set_key = read_frame(path), {"arm": arm, "train_set": train_set}
        type_counts = count_ngram_types(table, task.inputs)
        ngram_rows += [
            {**train_set_key, "n": order, "types": type_count}
            for order, type_count in type_counts.items()
        ]
        for input_column in task.inputs:
            word_scores = compute_word_scores(table, input_column, task.labels)
            word_tables.append(word_scores.assign(**train_set_key)[[*train_set_key, *word_scores]])
    return {"ngrams": pd.DataFrame(ngram_rows), "words": pd.concat(word_tables)}
