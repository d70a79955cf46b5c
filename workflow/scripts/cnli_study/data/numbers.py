"""Parse a column of numbers that may have decimal commas."""

import re
import unicodedata

from cnli_study.base.errors import StudyError

_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([. ]\d{3})+),\d+([eE][-+]?\d+)?")
# In a number such as `1,234` or `1.234`, the separator may be decimal or may group thousands.
_AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_DECIMAL_POINT_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")


class NumberParser:
    """Parses the numbers of one file, and checks that their decimal separator is certain."""

    def __init__(self) -> None:
        self._decimal_separators: set[str] = set()
        # The first ambiguous number with each separator.
        self._ambiguous_numbers: dict[str, str] = {}

    def parse_text(self, text: str) -> float:
        """Return `text` as a number, taking its last comma or point as the decimal separator.

        Raises:
            ValueError: `text` is not a number.
        """
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
        if "," in text and _GROUPED_DECIMAL_POINT_PATTERN.fullmatch(text):
            text = text.replace(",", "")
        separator = "," if "," in text else "."
        if separator in text and separator not in self._decimal_separators:
            if _AMBIGUOUS_PATTERN.fullmatch(text):
                self._ambiguous_numbers.setdefault(separator, text)
            else:
                self._decimal_separators.add(separator)
        if separator == "," and _DECIMAL_COMMA_PATTERN.fullmatch(text):
            text = text.replace(".", "").replace(" ", "").replace(",", ".")
        return float(text)

    def check_separators(self, source_name: object, delimiter: str | None) -> None:
        """Raise `StudyError` if a separator may have grouped thousands. Call this after parsing.

        Without other evidence, a point is decimal, and a comma is decimal only if the file's
        `delimiter` is a semicolon and no number has a point.
        """
        for separator, text in self._ambiguous_numbers.items():
            is_default = separator == "." or (
                delimiter == ";" and "." not in self._ambiguous_numbers
            )
            if separator not in self._decimal_separators and (
                self._decimal_separators or not is_default
            ):
                raise StudyError(
                    f"{source_name}: the number {text!r} is ambiguous, because {separator!r} "
                    "may be a decimal or a thousands separator. Write every number with a decimal "
                    "point, and without thousands separators."
                )
