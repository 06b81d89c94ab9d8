"""Reading a file within limits, and turning a parser's failure into a message."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.memory import require_memory

MAX_CLASSES = 1_000
_SMALL_BYTES = 256 << 20
# Deflate cannot pass 1032 to 1, so a large array beyond this ratio was never written.
_MAX_COMPRESSION = 2_000


def shape_text(shape: tuple[int, ...]) -> str:
    """Return a shape as ``145 x 145 x 200``."""
    return " x ".join(map(str, shape))


def list_first(items: Iterable[object], count: int = 12) -> str:
    """Return the start of a list, for a message."""
    texts = list(map(str, items))
    return ", ".join(texts[:count] + ["..."] * (len(texts) > count))


def require_room(path: Path, size: int) -> None:
    """Refuse to load ``size`` bytes at once unless memory holds them and one copy."""
    if size > _SMALL_BYTES:
        advice = "Crop it, or save it as ENVI or HDF5, which are read a window at a time."
        require_memory(2 * size, f"{path}, read at once,", advice)


def require_plausible(path: Path, size: int) -> None:
    """Refuse a claim of ``size`` bytes that the file cannot hold, even compressed."""
    if size > max(_SMALL_BYTES, _MAX_COMPRESSION * path.stat().st_size):
        raise InputError(
            f"{path}: it claims {size / 1e9:,.1f} GB of values, but has only "
            f"{path.stat().st_size:,} bytes. It is damaged or was never filled; export it again."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read ``path``, for which libraries raise every kind of exception."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        name = error.filename or path
        raise InputError(f"{name}: you may not read it. Check its permissions.") from error
    except Exception as error:
        cause = str(error.__cause__ or error)[:300] or type(error).__name__
        raise InputError(
            f"{path}: cannot be read ({cause}). It may be truncated or damaged; copy or export "
            "it again."
        ) from error


def file_head(path: Path) -> bytes:
    """Return the first 4096 bytes of a file, or say why there are none."""
    with reading(path):
        if not path.is_file():
            raise InputError(f"{path}: no such file. Check the name and the folder.")
        with path.open("rb") as file:
            head = file.read(4096)
    if not head:
        raise InputError(f"{path}: the file is empty. Copy or export it again.")
    return head


def read_text(path: Path) -> str:
    """Read a file of UTF-8 text."""
    require_room(path, 30 * path.stat().st_size)  # Parsed, text grows about this much.
    with suppress(UnicodeDecodeError):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:  # UTF-16 without a byte-order mark has a NUL after each letter.
            return text
    raise InputError(f'{path}: its encoding is not UTF-8. Save it as UTF-8 (Excel: "CSV UTF-8").')
