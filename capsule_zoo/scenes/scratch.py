"""Room for a whole scene's class scores: in memory if they are few, else in a temporary file."""

import math
import mmap
import tempfile

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError

IN_MEMORY_BYTES = 64 << 20
_RUN_BYTES = 4 << 20


def scratch_scores(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return zeros of this shape. Their file has no name, and goes when they do."""
    size = 4 * math.prod(shape)
    if size <= IN_MEMORY_BYTES:
        return np.zeros(shape, np.float32)
    try:
        with tempfile.TemporaryFile() as file:
            # Were the file sparse, a full disk would kill the process at some later assignment.
            for start in range(0, size, _RUN_BYTES):
                file.write(bytes(min(_RUN_BYTES, size - start)))
            file.flush()
            return np.memmap(file, np.float32, "r+", shape=shape)
    except OSError as error:
        raise InputError(
            f"{tempfile.gettempdir()}: cannot hold {size / 1e9:,.1f} GB of scores for the refiner "
            f"({error.strerror or error}). Free some space, or set TMPDIR to a folder that has it."
        ) from error


def unload(*arrays: NDArray[np.float32]) -> None:
    """Leave scratch scores to their files, so that they do not count as this process's memory."""
    for array in arrays:
        # In any other mode the changes are private, and would be lost.
        shared = isinstance(array, np.memmap) and array.mode == "r+"
        if shared and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)
