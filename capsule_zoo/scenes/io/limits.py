"""What a file may claim before it is refused, and turning a parser's failure into a message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.memory import total_memory

MAX_BANDS = 10_000
MAX_PIXELS = 1_000_000_000
MAX_CLASSES = 1_000
MAX_CLASS_ID = 2**31 - 1
MAX_TEXT_BYTES = 256 << 20
# Deflate cannot pass 1032 to 1, so a large array beyond this ratio was never written.
MAX_COMPRESSION = 2_000
ALWAYS_PLAUSIBLE_BYTES = 256 << 20


def size_text(count: float) -> str:
    """Return a number of bytes as people write it."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} TB"


def shape_text(shape: tuple[int, ...]) -> str:
    """Return a shape as ``145 x 145 x 200``."""
    return " x ".join(map(str, shape))


def require_memory(source: object, count: int) -> None:
    """Refuse to load ``count`` bytes at once if they would take over half of the memory."""
    memory = total_memory() if count > ALWAYS_PLAUSIBLE_BYTES else None
    if memory is not None and count > memory / 2:
        raise InputError(
            f"{source}: reading it needs {size_text(count)} at once, over half of this machine's "
            f"{size_text(memory)}. Crop it, or save it as ENVI or HDF5, which are read "
            "a window at a time."
        )


def require_plausible(path: Path, count: int) -> None:
    """Refuse a claim of ``count`` bytes that a file of this size cannot hold, even compressed."""
    size = path.stat().st_size
    if count > max(ALWAYS_PLAUSIBLE_BYTES, MAX_COMPRESSION * size):
        raise InputError(
            f"{path}: it claims {size_text(count)} of values, but the file has only "
            f"{size_text(size)}. It is damaged or was never filled; export it again."
        )


def require_scene_shape(source: object, shape: tuple[int, ...]) -> None:
    """Refuse a cube that is empty or far beyond any sensor's."""
    rows, cols, bands = shape
    if not (0 < rows * cols <= MAX_PIXELS and 0 < bands <= MAX_BANDS):
        raise InputError(
            f"{source}: a cube of {shape_text(shape)} (rows x cols x bands) is outside the limits "
            f"of 1 to {MAX_PIXELS:,} pixels and 1 to {MAX_BANDS:,} bands. Crop it, or pass --axes "
            "if its axes are in another order."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report any failure to read ``path`` as a fault in that file.

    The libraries behind the readers raise nearly every kind of exception on a damaged file.
    """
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
