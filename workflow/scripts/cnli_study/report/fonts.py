"""Find fallback fonts for the characters that DejaVu Sans lacks, such as Chinese."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager

DEFAULT_FONT = "DejaVu Sans"


def _find_covered_characters(font_path: str, characters: set[str]) -> set[str]:
    charmap = font_manager.get_font(font_path).get_charmap()
    return {character for character in characters if ord(character) in charmap}


@cache
def find_fonts(text: str) -> tuple[list[str], str]:
    """Return the font families that `text` needs, and the characters that no installed font has.

    Each fallback font is also registered with matplotlib.
    """
    missing = {
        character for character in text if character.isprintable() and not character.isspace()
    }
    missing -= _find_covered_characters(font_manager.findfont(DEFAULT_FONT), missing)
    families = [DEFAULT_FONT]
    # Scan the system, because matplotlib's font list is cached and omits newly installed fonts.
    for font_path in sorted(font_manager.findSystemFonts()) if missing else []:
        # Bitmap fonts and corrupt font files raise these errors.
        with suppress(OSError, RuntimeError, NotImplementedError):
            if covered := _find_covered_characters(font_path, missing):
                font_manager.fontManager.addfont(font_path)
                families.append(font_manager.get_font(font_path).family_name)
                missing -= covered
    return families, "".join(sorted(missing))
