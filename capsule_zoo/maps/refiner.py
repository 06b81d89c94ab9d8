"""The contract of a refiner."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.scratch import scratch_scores, unload
from capsule_zoo.scenes.windows import blocks

_TILE_SIDE = 320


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
