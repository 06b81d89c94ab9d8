"""Text in any script: drawn in an installed font that has its letters, or else spelt in Latin."""

import functools
import re
from contextlib import suppress

from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from capsule_zoo._base.errors import notice

USUAL_FAMILY = "DejaVu Sans"
# These have a box for every letter.
_PLACEHOLDERS = re.compile(r"(?i)last ?resort|adobe ?(blank|notdef)")


def list_families(text: str) -> list[str]:
    """Return the font families that between them draw this text."""
    return list(dict.fromkeys([USUAL_FAMILY, *filter(None, map(_find_family, text))]))


@functools.cache
def spell_drawably(text: str) -> str:
    """Return text in which the letters that no installed font has are transliterated."""
    spelt = "".join(letter if _find_family(letter) else anyascii(letter) or "?" for letter in text)
    if spelt != text:
        notice(
            f"No installed font has the letters of '{text}', so pictures spell it '{spelt}'. "
            "Install one that has, such as Noto Sans. Other files keep the name."
        )
    return spelt


@functools.cache
def _find_family(letter: str) -> str | None:
    if letter.isascii() or _has_letter(USUAL_FAMILY, letter):
        return USUAL_FAMILY
    return next((family for family in _list_installed() if _has_letter(family, letter)), None)


def _has_letter(family: str, letter: str) -> bool:
    return ord(letter) in _read_letters(family)


@functools.cache
def _read_letters(family: str) -> frozenset[int]:
    """Return the letters of the file that matplotlib takes for a family, if it can draw them."""
    with suppress(OSError, RuntimeError, ValueError):
        wanted = font_manager.FontProperties(family=[family])
        font = FT2Font(font_manager.findfont(wanted, fallback_to_default=False))
        return frozenset(font.get_charmap() if font.scalable else ())
    return frozenset()


@functools.cache
def _list_installed() -> list[str]:
    """Return the families, sans-serif first. Matplotlib's list lacks those installed since."""
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):
            manager.addfont(path)
    upright = {f.name for f in manager.ttflist if f.style == "normal" and f.weight in (400, 500)}
    families = [name for name in upright if not _PLACEHOLDERS.search(name)]
    return sorted(families, key=lambda name: ("Sans" not in name, name))
