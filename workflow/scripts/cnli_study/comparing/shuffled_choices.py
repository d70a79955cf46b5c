"""Recognise a multiple-choice item whose choices are in another order."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from cnli_study.base.files import Json

_ANSWER_KEY_PATTERN = re.compile(r"\W*(?:(?P<letter>[A-Za-z])|(?P<number>\d{1,3}))\W*")
# The name of a field that holds one choice, such as `choice1`, `option_a`, `opa` or `A`.
_CHOICE_FIELD_PATTERN = re.compile(r"(?P<stem>.*?)(?:\d+|[A-Ja-j])")


def resolve_choice(answer: object, choices: Sequence[object], first_number: int = 0) -> object:
    """Return the choice that a letter or number selects, or `answer` itself if it selects none."""
    if match := _ANSWER_KEY_PATTERN.fullmatch(str(answer)):
        letter = match["letter"]
        index = ord(letter.upper()) - ord("A") if letter else int(match["number"]) - first_number
        if 0 <= index < len(choices):
            return choices[index]
    return answer


def _flatten_fields(value: object, name: str = "") -> Json:
    """Return the leaves of nested mappings by dotted name. Numbered fields become one list."""
    if not isinstance(value, dict):
        return {name: value}
    keys_by_stem = defaultdict(list)
    for key in sorted(value):
        match = _CHOICE_FIELD_PATTERN.fullmatch(key)
        keys_by_stem[match["stem"] + "*" if match else key].append(key)
    fields: Json = {}
    for stem, keys in keys_by_stem.items():
        child = [value[key] for key in keys] if keys[1:] else value[keys[0]]
        fields |= _flatten_fields(child, f"{name}.{stem}")
    return fields


def _is_permutation(first: object, second: object) -> bool:
    """Return whether two lists have the same items, or two strings the same words."""
    if isinstance(first, str) and isinstance(second, str):
        first, second = first.split(), second.split()
    return (
        isinstance(first, list)
        and isinstance(second, list)
        and Counter(map(str, first)) == Counter(map(str, second))
    )


def is_shuffled_copy(first_record: Json, second_record: Json) -> bool:
    """Return whether two harness records have the same item, with its choices in another order.

    Their targets must select the same choice. So must every other field of `doc` that differs,
    unless it is itself a permutation, such as a prompt that lists the choices.
    """
    first, second = (_flatten_fields(record.get("doc")) for record in (first_record, second_record))
    if first.keys() != second.keys():
        return False
    changes = [(first[name], second[name]) for name in first if first[name] != second[name]]
    choice_lists = [
        pair for pair in changes if isinstance(pair[0], list) and _is_permutation(*pair)
    ]

    def selects_same_choice(first_answer: object, second_answer: object) -> bool:
        return any(
            resolve_choice(first_answer, first_choices, first_number)
            == resolve_choice(second_answer, second_choices, first_number)
            or (first_answer == second_answer and first_answer in first_choices)
            for first_choices, second_choices in choice_lists
            for first_number in (0, 1)
            # 0 is not a valid answer if the choices are numbered from 1.
            if not (first_number and "0" in (str(first_answer), str(second_answer)))
        )

    return selects_same_choice(first_record.get("target"), second_record.get("target")) and all(
        _is_permutation(*pair) or selects_same_choice(*pair) for pair in changes
    )
