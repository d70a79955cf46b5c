"""Convert raw cells to text, for both corpora and tables of predictions."""

import math
import re
import unicodedata

from cnli_study.base.limits import MAX_FIELD_CHARACTERS
from cnli_study.data.formats.raw_row import InvalidCell
from cnli_study.data.formats.text import is_valid_unicode


class CellError(Exception):
    """A cell is invalid. The caller adds the file, the location and the message's final period."""


def convert_cell_to_text(cell: object, field: str) -> str:
    """Return a raw cell as stripped text. `field` names the cell in error messages.

    None, NaN and an empty list become "", a number loses a trailing ".0", and a list of one item
    becomes that item.

    Raises:
        CellError: The cell is too long, is invalid Unicode, has several items or has another type.
    """
    if isinstance(cell, str):
        if len(cell) > MAX_FIELD_CHARACTERS:
            raise CellError(f"the {field} exceeds the limit of {MAX_FIELD_CHARACTERS:,} characters")
        if not is_valid_unicode(cell):
            raise CellError(f"the {field} contains an unpaired surrogate. Repair that character")
        return cell.strip()
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, int | float):
        return str(cell).removesuffix(".0")
    if isinstance(cell, list):
        if len(cell) > 1:
            raise CellError(
                f"the {field} is a list of {len(cell)} items; expected one value. Select an item "
                "with a dotted name in `columns`, such as `NAME.0`"
            )
        return convert_cell_to_text(cell[0], field) if cell else ""
    description = cell.description if isinstance(cell, InvalidCell) else f"a {type(cell).__name__}"
    raise CellError(f"the {field} is {description}; expected text")


def normalize_label(label: str) -> str:
    """Return `label` in NFKC, stripped, case-folded, and without a number's trailing ".0"."""
    return re.sub(r"(?<=\d)\.0+$", "", unicodedata.normalize("NFKC", label).strip().casefold())


def is_missing(text: str) -> bool:
    """Return whether `text` is empty or is a missing-value marker of R, pandas or SQL.

    This is never applied to a model's input text, where "NA" is a valid value.
    """
    return text.casefold() in ("", "na", "n/a", "nan", "null", "<na>")
