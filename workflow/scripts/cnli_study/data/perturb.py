"""Rebuild four of the six stress test categories of Naik et al. (2018) from MNLI."""

import re
from itertools import pairwise

import pandas as pd

from cnli_study.base.files import compute_seeded_rank

# The group id of a perturbed row is this prefix followed by the group id of its MNLI row.
PERTURBED_GROUP_PREFIX = "mnli-"
_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_ADJACENT_KEYS = {
    key: row[max(0, index - 1) : index] + row[index + 1 : index + 2]
    for row in _KEYBOARD_ROWS
    for index, key in enumerate(row)
}
# Each category maps to the input that it changes and the phrase that it inserts.
_TAUTOLOGIES = {
    "word_overlap": ("hypothesis", " and true is true"),
    "negation": ("hypothesis", " and false is not true"),
    "length_mismatch": ("premise", " and true is true" * 5),
}


def insert_phrase_unstripped(sentence: str, phrase: str, parse: str = "") -> str:
    """Return `sentence` with `phrase` inserted as Naik et al. did, including their whitespace.

    The phrase goes before the first ".", "!" or "?", with a space on each side, and the text after
    that mark is dropped. The phrase is appended instead if there is no such mark, or if `parse`
    (the sentence's binary parse) is provided and none of its tokens ends in one.
    """
    terminator = re.search(r"[.!?]\s*", sentence, re.ASCII)
    if terminator and (not parse or re.search(r"[.!?][\s)]", parse, re.ASCII)):
        return f"{sentence[: terminator.start()]} {phrase.strip()} {terminator.group()}"
    return f"{sentence} {phrase.strip()} "


def insert_phrase(sentence: str, phrase: str, parse: str = "") -> str:
    """Return the result of `insert_phrase_unstripped` without leading or trailing whitespace."""
    return insert_phrase_unstripped(sentence, phrase, parse).strip()


def _insert_phrase_in_column(mnli: pd.DataFrame, input_name: str, phrase: str) -> list[str]:
    """Return each text of the column `input_name` with `phrase` inserted.

    This starts from the unstripped text where available, because in the official files a trailing
    space doubles the space before the phrase.
    """
    sentences = (
        mnli.get(f"raw_{input_name}", mnli[input_name]).replace("", None).fillna(mnli[input_name])
    )
    parses = mnli.get(f"{input_name}_parse", [""] * len(mnli))
    return [
        insert_phrase(text, phrase, parse) for text, parse in zip(sentences, parses, strict=True)
    ]


def add_typo(sentence: str, seed: int, example_id: str) -> str:
    """Return `sentence` with two adjacent letters swapped or one replaced by an adjacent key.

    `seed` and `example_id` determine the typo. A sentence without ASCII letters is unchanged.
    """

    def choose_index(options: list[int] | str, decision: str) -> int:
        return compute_seeded_rank("typo", seed, example_id, decision) % len(options)

    letter_indexes = [
        index for index, letter in enumerate(sentence) if letter.lower() in _ADJACENT_KEYS
    ]
    swap_indexes = [left for left, right in pairwise(letter_indexes) if right == left + 1]
    swap_indexes = [
        index for index in swap_indexes if sentence[index].lower() != sentence[index + 1].lower()
    ]
    if swap_indexes and choose_index([0, 1], "kind"):
        index = swap_indexes[choose_index(swap_indexes, "place")]
        return sentence[:index] + sentence[index + 1] + sentence[index] + sentence[index + 2 :]
    if not letter_indexes:
        return sentence
    index = letter_indexes[choose_index(letter_indexes, "place")]
    adjacent_keys = _ADJACENT_KEYS[sentence[index].lower()]
    replacement = adjacent_keys[choose_index(adjacent_keys, "key")]
    return (
        sentence[:index]
        + (replacement.upper() if sentence[index].isupper() else replacement)
        + sentence[index + 1 :]
    )


def rebuild_stress_test(released: pd.DataFrame, mnli: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return the `released` categories and a perturbed copy of `mnli` for each of the other four.

    `seed` determines the typos of the category `spelling_error`.
    """
    base_table = mnli[released.columns.intersection(mnli.columns)]
    # All copies of a premise form one group, because a model's errors on them are correlated.
    base_table = base_table.assign(group=PERTURBED_GROUP_PREFIX + base_table["group"])
    tables_by_category = {
        category: base_table.assign(
            **{input_name: _insert_phrase_in_column(mnli, input_name, phrase)}
        )
        for category, (input_name, phrase) in _TAUTOLOGIES.items()
    }
    rows = zip(base_table["hypothesis"], base_table["id"], strict=True)
    tables_by_category["spelling_error"] = base_table.assign(
        hypothesis=[add_typo(hypothesis, seed, example_id) for hypothesis, example_id in rows]
    )
    perturbed_tables = [
        table.assign(category=category, id=f"{category}-" + table["id"])
        for category, table in tables_by_category.items()
    ]
    return pd.concat([released, *perturbed_tables], ignore_index=True)
