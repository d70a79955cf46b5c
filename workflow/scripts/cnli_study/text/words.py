"""Tokenize and normalize text. In a script without spaces, each character counts as a word."""

import re
import string
import unicodedata
from collections.abc import Mapping

import regex

_UNSPACED_SCRIPTS = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"
)
# Matches one character of a script without spaces, with its combining marks.
_UNSPACED_CHARACTER_PATTERN = regex.compile(rf"({_UNSPACED_SCRIPTS}\p{{M}}*)")
_NON_LATIN_LETTER_PATTERN = regex.compile(r"[\p{L}--\p{Latin}--\p{Common}]", regex.V1)
# `\w` would omit vowel signs, which distinguish words in Hindi or Tamil.
_WORD_PATTERN = regex.compile(r"[\p{L}\p{M}\p{N}_]+|\p{Emoji_Presentation}")
_ASCII_WORD_PATTERN = re.compile(r"\w+")
_DELETE_JOINERS = str.maketrans("", "", "\u200c\u200d")
_PUNCTUATION_PATTERN = regex.compile(r"\p{P}")
_DELETE_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)

_OPERATOR = r"[\p{Sm}*/^%&]"
# Operators, currency signs, emoji and brackets. Accents and low quotation marks serve as quotes.
_SYMBOL = r"[[\p{S}\p{Ps}\p{Pe}*/\\%&#@\u2030\u2032]--[`\u00b4\u201a\u201e\u300c-\u300f]]"
# Matches a word, a symbol, or a punctuation mark in a context where it is part of a formula.
_TOKEN_PATTERN = regex.compile(
    rf"""
    [\x20a-z]+(?![\p{{L}}\p{{M}}\p{{N}}_])   # Matching several words at once is faster.
    | [\p{{L}}\p{{M}}\p{{N}}_]+ | {_SYMBOL}
    # A minus sign precedes a number, a symbol, a call or a variable. "a" and "i" are also words.
    | -(?=\s*+-?\s*+(?:\.?\d|{_SYMBOL}|\w++\(|[b-hj-z]\b|[ai]\s*+(?:{_OPERATOR}|-\s*\d)))
    | -(?<={_OPERATOR}\s*-)
    | -(?<=\b[a-z]-)(?!\s*[\w-])                   # A grade or a blood group, such as "A-".
    | \.(?<![\p{{L}}.]\.)(?=\d)                    # A decimal point.
    | :(?<=\d\s*:)(?=\s*\d)                        # A ratio.
    | !(?==) | !(?<=[(&|=]\s*!)(?=\s*[\w(])        # A negation.
    | !(?<=\d!)(?=\s*{_OPERATOR})                  # A factorial.
    | '(?<=(?<![\w'])[a-z]'+)(?='*\()              # A derivative, such as "f'(x)".
    """,
    regex.V1 | regex.VERBOSE,
)
# Text without a match has no symbol and no formula.
_NON_PROSE_PATTERN = re.compile(r"""[^A-Za-z .,;:!?'"]""")
_SUPERSCRIPT_PATTERN = re.compile("[\u00b2\u00b3\u00b9\u2070\u2074-\u207b]+")
# Unifies minus signs, slashes and apostrophes, and deletes joiners and variation selectors.
_UNIFY_SYMBOLS = str.maketrans(
    "\u2010\u2012\u2013\u2212\u2044\u2215\u2019", "----//'", "\u200c\u200d\ufe0e\ufe0f"
)
# In normalized text, matches an operator that is next to a number or between two variables.
_FORMULA_OPERATOR_PATTERN = regex.compile(
    rf"(?:{_OPERATOR}|-)(?:(?= \d)|(?<=\d .)|(?<=\b[a-z] .)(?= [a-z]\b))"
)


def has_unspaced_script(text: str) -> bool:
    """Return whether `text` contains a script that has no spaces, such as Chinese or Thai."""
    return not text.isascii() and bool(_UNSPACED_CHARACTER_PATTERN.search(text))


def split_tokens(text: str) -> list[str]:
    """Split `text` into the tokens in which edit size is measured, keeping case and punctuation."""
    if text.isascii():
        return text.split()
    spaced_text: str = _UNSPACED_CHARACTER_PATTERN.sub(r" \1 ", unicodedata.normalize("NFC", text))
    return spaced_text.replace("\u200b", " ").split()


def replace_tokens(text: str, replacements: Mapping[int, str]) -> str:
    """Return `text` with tokens replaced, preserving the whitespace between them.

    The keys of `replacements` are indices into `split_tokens(text)`. A replacement whose index is
    past the last token is appended.
    """
    remaining_text, segments, tokens = unicodedata.normalize("NFC", text), [], split_tokens(text)
    for index, token in enumerate(tokens):
        separator, _, remaining_text = remaining_text.partition(token)
        segments += [separator, replacements.get(index, token)]
    appended_tokens = (
        token for index, token in sorted(replacements.items()) if index >= len(tokens)
    )
    return (
        ("" if has_unspaced_script(text) else " ")
        .join(["".join(segments), *appended_tokens])
        .strip()
    )


def normalize_encoding(text: str) -> str:
    """Return `text` in NFC. If it has a script without spaces, separate its tokens by one space.

    The result does not depend on how accents are encoded, or on spaces between such characters.
    """
    if text.isascii():
        return text
    return (
        " ".join(split_tokens(text))
        if has_unspaced_script(text)
        else unicodedata.normalize("NFC", text)
    )


def split_words(sentence: str) -> list[str]:
    """Split `sentence` into lower-case words without punctuation, as in the paper's Table 1.

    To match that table, only ASCII punctuation is deleted from text in Latin script.
    """
    stripped_text = sentence.lower().translate(_DELETE_ASCII_PUNCTUATION)
    if stripped_text.isascii() or not _NON_LATIN_LETTER_PATTERN.search(stripped_text):
        return stripped_text.split()
    return split_tokens(_PUNCTUATION_PATTERN.sub("", stripped_text))


def normalize_words(text: str) -> str:
    """Return the words of `text`, ignoring case, spacing, Unicode form, punctuation and symbols.

    Stored subsamples are ordered by a hash of the result, so it must not change.
    """
    if text.isascii():
        return " ".join(_ASCII_WORD_PATTERN.findall(text.lower()))
    folded_text = unicodedata.normalize("NFKC", text).casefold().translate(_DELETE_JOINERS)
    return " ".join(_WORD_PATTERN.findall(_UNSPACED_CHARACTER_PATTERN.sub(r" \1 ", folded_text)))


def normalize_text(text: str) -> str:
    """Return a key that is equal for copies of a text.

    The key ignores case, spacing, Unicode form and sentence punctuation. It keeps operators, signs,
    brackets and emoji, so `17 + 2` and `17 - 2` have different keys.
    """
    if not _NON_PROSE_PATTERN.search(text):
        return normalize_words(text)
    if not text.isascii():
        # NFKC alone would turn two cubed into 23, and an acute accent into a combining mark.
        text = _SUPERSCRIPT_PATTERN.sub(r"^\g<0>", text).replace("\u00b4", "'")
        text = unicodedata.normalize("NFKC", text).translate(_UNIFY_SYMBOLS)
        text = _UNSPACED_CHARACTER_PATTERN.sub(r" \1 ", text)
    return " ".join(" ".join(_TOKEN_PATTERN.findall(text.casefold())).split())


def find_formula_operators(text_key: str) -> list[str]:
    """Return the operators of numbers and variables in `text_key`, a result of `normalize_text`."""
    operators: list[str] = _FORMULA_OPERATOR_PATTERN.findall(text_key)
    return operators
