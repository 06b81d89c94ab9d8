"""A map on its way to a file: what it holds, and its raw values as their tiles arrive."""

import math
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.georeference import parse_crs
from capsule_zoo.scenes.scene import Colour, Scene


class Raster:
    """A class map, (rows, cols), or with ``scores`` one band for each class.

    Attributes:
        scene: Gives the size and the georeference.
        names: The name of every class, by ascending id.
        colours: Likewise.
        indexed: Whether it can have a table of colours and names, with a row for every value.
    """

    def __init__(
        self, scene: Scene, names: Mapping[int, str], colours: Mapping[int, Colour], *, scores: bool
    ) -> None:
        self.scene, self.names, self.colours, self.scores = scene, names, colours, scores
        self.shape = (*scene.shape[:2], len(names)) if scores else scene.shape[:2]
        smallest = np.min_scalar_type(max(names))
        self.dtype = np.dtype(np.float32 if scores else smallest).newbyteorder("<")
        self.nodata = math.nan if scores else 0
        self.indexed = self.dtype.itemsize <= 2
        self.band_names = [f"{key} {name}" for key, name in names.items()] if scores else ["class"]
        self._pixel_bytes = math.prod(self.shape[2:]) * self.dtype.itemsize

    def list_names(self) -> list[str]:
        """Return a name for every value from 0 to the largest id."""
        return ["No data", *(self.names.get(i, "") for i in range(1, max(self.names) + 1))]

    def parse_crs(self) -> Any:
        """Return rasterio's form of the scene's coordinate system, if it has one."""
        advice = "Correct it there, or write a .h5, which keeps it as it is."
        return parse_crs(self.scene.crs, self.scene.source, advice) if self.scene.crs else None

    def keep_in(self, file: IO[bytes]) -> "Raster":
        """Keep the values in C order in ``file``, from where that stands."""
        self._file, self._start = file, file.tell()
        # Filling it now also finds a disk that is too small before any work is done.
        for _ in range(self.shape[0]):
            file.write(np.full(self.shape[1:], self.nodata, self.dtype).data)
        return self

    def write(self, rows: slice, cols: slice, values: NDArray[Any]) -> None:
        """Store a tile: ids (height, width) or scores (height, width, classes)."""
        height, width = self.shape[:2]
        down, across = range(height)[rows], range(width)[cols]
        for row, line in zip(down, np.ascontiguousarray(values, self.dtype), strict=True):
            self._file.seek(self._start + (row * width + across.start) * self._pixel_bytes)
            self._file.write(line.data)

    def read_strips(self, height: int) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Yield the values from top to bottom, ``height`` rows at a time."""
        self._file.seek(self._start)
        for top in range(0, self.shape[0], height):
            stored = self._file.read(height * self.shape[1] * self._pixel_bytes)
            values = np.frombuffer(stored, self.dtype).reshape(-1, *self.shape[1:])
            yield slice(top, top + len(values)), values
