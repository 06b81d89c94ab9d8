"""Reading a text file, and numbers as people write them."""

import re
from pathlib import Path

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.io.limits import MAX_TEXT_BYTES, require_memory, size_text

# Parsed into Python objects, text takes about this many times its size.
_PARSED_GROWTH = 30


def read_text(path: Path) -> str:
    """Read a file of UTF-8 text."""
    size = path.stat().st_size
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"{path}: {size_text(size)} is over the limit of {size_text(MAX_TEXT_BYTES)} for a "
            "text file. Check that it is the right file; labels this large belong in a raster."
        )
    require_memory(path, size * _PARSED_GROWTH)
    refusal = f'{path}: its encoding is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(refusal) from error
    if "\x00" in text:  # UTF-16 without a byte-order mark decodes, with a NUL after each letter.
        raise InputError(refusal)
    return text


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """Read ``1.5``, ``1,5``, ``1e-3``, ``1,234.5`` or ``1 234,5``; return None for anything else.

    ``decimal`` is the decimal mark, which is needed only for the likes of ``1,234``.
    """
    if len(text) > 64:
        return None
    if text.isascii() and text.isdigit():
        return float(text)
    text = text.strip().lstrip("'").replace("−", "-")
    mark = decimal_mark(text) or decimal or ("," if "," in text else ".")
    whole, _, fraction = text.partition(mark)
    if re.fullmatch(r"[+-]?\d{1,3}([.,'’\s]\d{3})+", whole):
        whole = re.sub(r"[^\d+-]", "", whole)
    plain = f"{whole}.{fraction}" if mark in text else whole
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", plain):
        return None
    return float(plain)


def could_be_thousands(text: str) -> bool:
    """Say whether the one mark in a number such as ``1,234`` might part thousands."""
    return bool(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text))


def decimal_mark(text: str) -> str | None:
    """Return the decimal mark that a number shows its writer to use, if it shows one."""
    marks = [character for character in text if character in ".,"]
    if not marks or could_be_thousands(text):
        return None
    if marks.count(marks[-1]) > 1:
        return "." if marks[-1] == "," else ","
    return marks[-1]
