"""Reading a text file."""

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
