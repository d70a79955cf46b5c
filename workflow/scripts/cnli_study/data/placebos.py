"""Build placebo data, which resembles an arm's edits but carries none of their information.

To add a placebo, add a function and a `PLACEBOS` entry here, and an entry in `domain/placebos.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from rapidfuzz.distance import Levenshtein

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_seeded_rank
from cnli_study.data.link import find_edit_originals
from cnli_study.text.words import replace_tokens, split_tokens

# Unlike `Generator`, `RandomState` produces the same stream in every version of numpy.
RandomState = np.random.RandomState
_MAX_SAMPLING_ATTEMPTS = 50


def _replace_random_words(
    text: str, word_count: int, vocabulary: Sequence[str], rng: RandomState
) -> str:
    """Replace `word_count` random words of `text` with `vocabulary` words that it does not contain.

    If `word_count` exceeds the length of `text`, the excess words are appended.
    """
    tokens = split_tokens(text)

    def sample_new_word() -> str:
        samples = (vocabulary[rng.randint(len(vocabulary))] for _ in range(_MAX_SAMPLING_ATTEMPTS))
        return next((word for word in samples if word not in tokens), vocabulary[0])

    indexes = rng.permutation(max(word_count, len(tokens)))[:word_count].tolist()
    return replace_tokens(text, {index: sample_new_word() for index in indexes})


def _generate_word_noise(
    table: pd.DataFrame, corpus_table: pd.DataFrame, inputs: list[str], rng: RandomState
) -> pd.DataFrame:
    """Return, for each edit, its original with as many random words replaced as the edit changed.

    Each row keeps the original's label.
    """
    edits = table[table["role"] == "edit"]
    originals = find_edit_originals(
        pd.concat([corpus_table[corpus_table["role"] == "seed"], edits]), inputs
    )
    if originals.empty:
        raise StudyError(
            "`word_noise` requires edits that are linked to original examples, but none are. Check "
            "the links with `audit`."
        )
    # An unlinked edit uses the original and the edit size of a random linked edit.
    fallback_indexes = originals.index[rng.randint(len(originals), size=len(edits))]
    template_indexes = edits.index.where(edits.index.isin(originals.index), fallback_indexes)
    noisy_rows = originals.loc[template_indexes, [*inputs, "label"]].set_axis(edits.index)
    for input_name in inputs:
        texts = noisy_rows[input_name].tolist()
        vocabulary = [word for text in (*texts, *edits[input_name]) for word in split_tokens(text)]
        edit_sizes = map(
            Levenshtein.distance,
            map(split_tokens, texts),
            map(split_tokens, edits[input_name][template_indexes]),
        )
        noisy_rows[input_name] = [
            _replace_random_words(text, edit_size, vocabulary, rng) if edit_size else text
            for text, edit_size in zip(texts, edit_sizes, strict=True)
        ]
    return noisy_rows


def _shuffle_edit_labels(
    table: pd.DataFrame, _corpus_table: pd.DataFrame, _inputs: list[str], rng: RandomState
) -> pd.DataFrame:
    """Return a random permutation of the edits' labels, under the edits' index."""
    edits = table[table["role"] == "edit"]
    if edits["label"].nunique() == 1:
        raise StudyError("`shuffled_labels` would change nothing, since all edits have one label.")
    return edits[["label"]].iloc[rng.permutation(len(edits))].set_axis(edits.index)


# Each function returns the replacement cells for the edits, under the edits' index.
PLACEBOS: dict[
    str, Callable[[pd.DataFrame, pd.DataFrame, list[str], RandomState], pd.DataFrame]
] = {
    "word_noise": _generate_word_noise,
    "shuffled_labels": _shuffle_edit_labels,
}


def apply_placebo(
    table: pd.DataFrame,
    corpus_table: pd.DataFrame,
    kind: str,
    inputs: list[str],
    seed: int,
    number: int,
) -> pd.DataFrame:
    """Return a copy of an arm's training rows with the edits replaced by the placebo `kind`.

    Args:
        corpus_table: The complete corpus, which supplies originals that were removed from `table`.
        number: The trial index, which selects the random stream together with `seed`.

    Raises:
        StudyError: `table` has no edits, or the placebo cannot be built from them.
    """
    if not (table["role"] == "edit").any():
        raise StudyError(
            f"`{kind}` requires edits, but none are marked. Give the corpus a `role` column or a "
            "`seeds` file."
        )
    rng = RandomState(compute_seeded_rank("placebo", kind, seed, number) % 2**32)
    placebo_table, replacements = table.copy(), PLACEBOS[kind](table, corpus_table, inputs, rng)
    placebo_table.loc[replacements.index, replacements.columns] = replacements
    return placebo_table
