"""Joining single bands, each with its own type, no-data value and resolution, into a cube."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.georeference import is_same_crs
from capsule_zoo.scenes.io.arrays import FileArray, Window
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.scene import equals_stored


class BandStack(FileArray):
    """Bands of (rows, cols) or (1, rows, cols) on the finest one's grid, by nearest neighbour.

    Unless all share a type and a no-data value other than 0, no-data is read as NaN.
    """

    def __init__(self, path: Path, bands: Sequence[Variable]) -> None:
        self.bands = bands
        self.paths = [getattr(band.data, "path", path) for band in bands]
        self.finest = max(bands, key=lambda band: np.prod(band.data.shape))
        forms = {(band.data.dtype, str(band.nodata)) for band in bands}
        self.is_uniform = len(forms) == 1 and bands[0].nodata != 0
        dtype = np.result_type(np.float32, *(dtype for dtype, _ in forms))
        shape = (*self.finest.data.shape[-2:], len(bands))
        super().__init__(path, shape, bands[0].data.dtype if self.is_uniform else dtype)
        self.indices = [self._locate(*pair) for pair in zip(self.paths, bands, strict=True)]

    def _locate(self, path: Path, band: Variable) -> list[NDArray[np.intp]]:
        """Return the band's row under each row of the grid, and its column under each column."""
        own, fine, lengths = band.transform, self.finest.transform, band.data.shape[-2:]
        fits = is_same_crs(band.crs or "", self.finest.crs or "")
        if fits and own == fine and lengths == self.shape[:2]:
            return [np.arange(length) for length in lengths]
        indices = []
        if fits and own and fine and not any((own[2], own[4], fine[2], fine[4])):
            for axis, (start, step) in enumerate(((3, 5), (0, 1))):
                centres = fine[start] + fine[step] * (np.arange(self.shape[axis]) + 0.5)
                under = np.floor((centres - own[start]) / own[step]).astype(np.intp)
                if abs(under.min()) <= 1 and abs(under.max() + 1 - lengths[axis]) <= 1:
                    indices.append(under.clip(0, lengths[axis] - 1))
        if len(indices) < 2:
            raise InputError(
                f"{path}: its extent or coordinate system is not that of the other bands. Give "
                "the bands of one scene, or warp them to one grid."
            )
        return indices

    def read(self, window: Window) -> NDArray[Any]:
        planes = []
        for band, (down, across) in list(zip(self.bands, self.indices, strict=True))[window[2]]:
            rows, cols = down[window[0]], across[window[1]]
            stored = band.data[..., rows.min() : rows.max() + 1, cols.min() : cols.max() + 1]
            stored = stored.reshape(stored.shape[-2:])[rows - rows.min()][:, cols - cols.min()]
            planes.append(stored.astype(self.dtype))
            if not self.is_uniform and band.nodata is not None:
                planes[-1][equals_stored(stored, band.nodata)] = np.nan
        return np.stack(planes, axis=-1)


def stack_bands(path: Path, bands: Sequence[Variable]) -> Variable:
    """Return the cube of these bands, left on disk."""
    stack = BandStack(path, bands)
    centres = [band.wavelengths[0] for band in bands if band.wavelengths is not None]
    return Variable(
        stack,
        "rows,cols,bands",
        wavelengths=np.array(centres) if len(centres) == len(bands) else None,
        scale=np.hstack([band.scale for band in bands]),
        offset=np.hstack([band.offset for band in bands]),
        nodata=bands[0].nodata if stack.is_uniform else None,
        fills=tuple({fill for band in bands for fill in band.fills}),
        crs=stack.finest.crs,
        transform=stack.finest.transform,
    )
