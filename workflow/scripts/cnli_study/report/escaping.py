"""Escape user-provided text for LaTeX and Markdown."""

import re

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a table row, LaTeX would parse these as arguments of the preceding row break.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\u2212": "$-$",
}


# A longer word gets an optional line break after every chunk, so that it fits a table column.
_MAX_UNBROKEN_WORD_LENGTH = 14
_CHUNK_LENGTH = 7


def escape_latex(text: str) -> str:
    """Escape LaTeX's special characters, collapse whitespace, and let long words break."""

    def escape_word(word: str) -> str:
        escaped = [_LATEX_ESCAPES.get(character, character) for character in word]
        if len(word) <= _MAX_UNBROKEN_WORD_LENGTH:
            return "".join(escaped)
        chunk_starts = range(0, len(word), _CHUNK_LENGTH)
        return r"\penalty5000{}".join(
            "".join(escaped[start : start + _CHUNK_LENGTH]) for start in chunk_starts
        )

    return " ".join(map(escape_word, text.split()))


def escape_markdown(text: str) -> str:
    """Escape Markdown's inline special characters, and collapse whitespace."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))
