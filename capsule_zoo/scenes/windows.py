"""Cut a scene into blocks, and read a block with its surroundings."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.scene import Scene

Block = tuple[slice, slice]

SWATH_BYTES = 128 << 20


def blocks(rows: int, cols: int, side: int) -> Iterator[Block]:
    """Yield blocks of nearly equal size, at most ``side`` square, that cover a grid row by row."""
    return itertools.product(_runs(rows, side), _runs(cols, side))


def _runs(length: int, longest: int) -> list[slice]:
    count = -(-length // longest)
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


def bounding_block(block: Block, mask: NDArray[np.bool_]) -> Block | None:
    """Shrink ``block`` to the pixels of it that the scene-sized ``mask`` marks, if it has any."""
    down, across = np.nonzero(mask[block])
    if not down.size:
        return None
    rows, cols = down + block[0].start, across + block[1].start
    return slice(int(rows.min()), int(rows.max()) + 1), slice(int(cols.min()), int(cols.max()) + 1)


def keep_valid(scene: Scene, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the mask without the pixels that have no data."""
    valid = mask.copy()
    for rows in scene.strips():
        if block := bounding_block((rows, slice(0, scene.shape[1])), mask):
            valid[block][mask[block]] = scene.valid(scene.read(*block)[mask[block]])
    return valid


def as_values(scene: Scene, stored: NDArray[Any]) -> NDArray[np.float32]:
    """Return stored values as float32, with NaN in every band of a pixel without data."""
    with np.errstate(over="ignore"):  # A float64 no-data value may lie beyond float32.
        values = stored.astype(np.float32)
    values[~scene.valid(stored)] = np.nan
    return values


def read_values(scene: Scene, block: Block) -> NDArray[np.float32]:
    """Return ``as_values`` of a block."""
    return as_values(scene, scene.read(*block))


def read_around(scene: Scene, block: Block, reach: int) -> NDArray[np.float32]:
    """Return ``read_values`` of a block grown by ``reach``, mirrored at the scene's borders."""
    return as_values(scene, next(read_each(scene, [block], reach)))


def read_each(scene: Scene, tiles: Iterable[Block], reach: int) -> Iterator[NDArray[Any]]:
    """Yield the stored values of each tile, grown by ``reach`` and mirrored at the borders.

    Tiles that lie side by side are read together. Most files store whole lines, so reading each
    alone would take time that grows with the square of the scene's width.
    """
    rows, cols, bands = scene.shape
    for run, row_of_tiles in itertools.groupby(tiles, key=lambda tile: tile[0]):
        down = _mirror_indices(run, reach, rows)
        widest = SWATH_BYTES // (down.size * bands * scene.cube.dtype.itemsize)
        waiting = [_mirror_indices(tile[1], reach, cols) for tile in row_of_tiles]
        while waiting:
            count = max(1, sum(across.max() - waiting[0].min() < widest for across in waiting))
            together, waiting = waiting[:count], waiting[count:]
            top, left, right = down.min(), min(map(np.min, together)), max(map(np.max, together))
            swath = scene.read(slice(top, down.max() + 1), slice(left, right + 1))
            # Copies, so that a tile that is still in use does not keep its swath in memory.
            yield from (swath[np.ix_(down - top, across - left)] for across in together)
            del swath


def _mirror_indices(run: slice, reach: int, length: int) -> NDArray[Any]:
    """Return the indices of a run grown by ``reach``, mirrored at both ends of the axis."""
    return np.pad(np.arange(length), reach, mode="reflect")[run.start : run.stop + 2 * reach]
