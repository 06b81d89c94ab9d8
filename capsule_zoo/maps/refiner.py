"""The contract of a refiner, and room for a whole scene's scores: in memory, or else on disk."""

import math
import mmap
import tempfile
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import blocks

_TILE_SIDE = 320
IN_MEMORY_BYTES = 64 << 20
_RUN_BYTES = 4 << 20


class Refiner:
    """Tidies a scene's class scores by their surroundings. Its result is reported apart."""

    def refine(
        self,
        scores: NDArray[np.float32],
        scene: Scene,
        pinned: NDArray[np.integer],
        valid: NDArray[np.bool_],
    ) -> NDArray[np.float32]:
        """Return new ``(rows, cols, classes)`` scores, and leave the arguments as they are.

        Args:
            scores: The network's, in [0, 1]. On a large scene they are mapped from disk.
            scene: The cube, without labels. It may be larger than memory: ``read`` windows of it.
            pinned: ``(rows, cols)``: the class index of each training pixel, -1 elsewhere.
            valid: ``(rows, cols)``: where the cube has data.
        """
        raise NotImplementedError(f"{type(self).__name__} must define refine().")

    @staticmethod
    def by_tile(
        scores: NDArray[np.float32],
        reach: int,
        refine_window: Callable[[tuple[slice, slice]], NDArray[np.floating]],
    ) -> NDArray[np.float32]:
        """Assemble new scores from overlapping windows, on disk if they are large.

        Args:
            scores: The network's, for the whole scene.
            reach: How many pixels away anything may still change a pixel's result.
            refine_window: Takes slices of rows and columns, and returns the new scores there.
        """
        shape = scores.shape
        refined = scratch_scores(shape)
        for tile in blocks(shape[0], shape[1], max(_TILE_SIDE, 2 * reach)):
            rows, cols = (
                slice(max(0, run.start - reach), min(length, run.stop + reach))
                for run, length in zip(tile, shape, strict=False)
            )
            top, left = tile[0].start - rows.start, tile[1].start - cols.start
            height, width = refined[tile].shape[:2]
            refined[tile] = refine_window((rows, cols))[top : top + height, left : left + width]
            unload(scores, refined)
        return refined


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
