"""Reading a text file."""

from contextlib import suppress
from pathlib import Path

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.io.limits import require_room


def read_text(path: Path) -> str:
    """Read a file of UTF-8 text."""
    require_room(path, 30 * path.stat().st_size)  # Parsed, text grows about this much.
    with suppress(UnicodeDecodeError):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:  # UTF-16 without a byte-order mark has a NUL after each letter.
            return text
    raise InputError(f'{path}: its encoding is not UTF-8. Save it as UTF-8 (Excel: "CSV UTF-8").')
