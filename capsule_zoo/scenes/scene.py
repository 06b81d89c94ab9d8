"""A hyperspectral scene: a cube that is read on demand, its labels, and what is known of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

STRIP_BYTES = 64 << 20
# No measurement is this large, or this far below zero in every band at once.
_HUGE_FILL, _PLAIN_FILL = np.float64(1e30), np.float64(-999)

Transform = tuple[float, ...]
Colour = tuple[int, int, int]


class Array(Protocol):
    """What is needed of an array, whether it is in memory or in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: Any, /) -> NDArray[Any]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Metadata:
    """What a file may say about a raster.

    Attributes:
        class_names: The name of each class id that has one.
        class_colours: The red, green and blue, to 255, of each class id that has a colour.
        wavelengths: Band centres in nm.
        band_ids: What the names of band files call each band, such as ``8a`` or ``nir``.
        good_bands: True for each band that may be used; None if all may.
        scale: One factor, or one per band: value = stored x scale + offset.
        offset: See ``scale``.
        nodata: The stored value that means no measurement.
        fills: More such values.
        has_alpha: Whether the last band is 0 where a pixel has no data.
        crs: The coordinate reference system as WKT, or as ``EPSG:n`` if no WKT can be had.
        transform: Pixel corner to map coordinates, six numbers in GDAL's order.
        envi_georeference: An ENVI header's ``map info`` and ``coordinate system string``, under
            those keys and without their braces.
    """

    class_names: dict[int, str] = field(default_factory=dict)
    class_colours: dict[int, Colour] = field(default_factory=dict)
    wavelengths: NDArray[Any] | None = None
    band_ids: tuple[str, ...] = ()
    good_bands: NDArray[np.bool_] | None = None
    scale: float | NDArray[Any] = 1.0
    offset: float | NDArray[Any] = 0.0
    nodata: float | None = None
    fills: tuple[float, ...] = ()
    has_alpha: bool = False
    crs: str | None = None
    transform: Transform | None = None
    envi_georeference: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Scene(Metadata):
    """A cube with its labels and metadata.

    Attributes:
        cube: Stored values, (rows, cols, bands). It may stay on disk: use ``read``.
        labels: Integer class ids, (rows, cols), with 0 for unlabelled.
        source: The file or data set that it came from, for messages.
        ids_from_names: Whether the labels gave only names, which were then numbered.
        is_surveyed: Whether fill that is not declared counts too, as after ``open_scene``.
    """

    cube: Array
    labels: NDArray[Any] | None = None
    source: str = "the scene"
    ids_from_names: bool = field(default=False, kw_only=True)
    is_surveyed: bool = field(default=False, kw_only=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, columns and bands."""
        rows, cols, bands = self.cube.shape
        return rows, cols, bands

    @property
    def usable_bands(self) -> NDArray[np.bool_]:
        """``good_bands``, or all True where the scene has none."""
        return np.ones(self.shape[2], bool) if self.good_bands is None else self.good_bands

    def read(self, rows: slice = slice(None), cols: slice = slice(None)) -> NDArray[Any]:
        """Return a window's stored values, (height, width, bands), in native byte order."""
        block = np.asarray(self.cube[rows, cols, :])
        return np.ascontiguousarray(block, dtype=block.dtype.newbyteorder("="))

    def strips(self, budget: int = STRIP_BYTES) -> Iterator[slice]:
        """Yield runs of rows that cover the scene, each of about ``budget`` bytes."""
        rows, cols, bands = self.shape
        step = max(1, budget // (cols * bands * self.cube.dtype.itemsize))
        for start in range(0, rows, step):
            yield slice(start, min(start + step, rows))

    def valid(self, block: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which pixels of ``block``, stored values with bands last, have data."""
        bands = True if self.good_bands is None else self.good_bands
        return np.asarray(~(self.gaps(block).any(axis=-1, where=bands) | self.blank(block)))

    def gaps(self, block: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which single values are NaN, infinite or fill.

        A dark band may truly be 0, so a no-data value of 0 counts only in ``blank``.
        """
        gaps = np.zeros(block.shape, bool)
        low, high = (float(block.min()), float(block.max())) if block.size else (0.0, 0.0)
        limit = _HUGE_FILL if self.is_surveyed else np.inf
        if not -limit < low <= high < limit:
            gaps = ~(np.abs(block) < limit)
            low, high = (float(f(block, where=~gaps, initial=0)) for f in (np.min, np.max))
        if self.nodata:
            gaps |= equals_stored(block, self.nodata)
        for fill in self.fills:
            if low - 1 <= fill <= high + 1:
                gaps |= equals_stored(block, fill)
        return gaps

    def blank(self, block: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which pixels hold 0 or one extreme value in every good band, or are hidden."""
        first = block[..., self.usable_bands.argmax()]
        blank = np.asarray((first == 0) & (self.nodata == 0))
        if self.is_surveyed and self.usable_bands.sum() > 1:
            blank |= np.isin(first, (0, 32767, 65535)) | (first <= _PLAIN_FILL)
        blank[blank] = (block[blank] == first[blank][:, None]).all(axis=-1, where=self.usable_bands)
        # A view that converts the values is float, and has applied the alpha band already.
        if self.has_alpha and block.dtype.kind != "f":
            blank |= block[..., -1] == 0
        return blank


def equals_stored(block: NDArray[Any], value: float) -> NDArray[np.bool_]:
    """Compare in the block's own type, since a header gives a float32 only to a few digits."""
    if block.dtype.kind != "f":
        return np.asarray(block == value)
    largest = float(np.finfo(block.dtype).max)
    if abs(value) >= largest * (1 - 1e-3):
        # The extreme value is written as anything from -3.4e38 to -3.40282347e+38.
        return np.asarray(block * np.sign(value) >= block.dtype.type(largest * (1 - 1e-3)))
    return np.asarray(block == block.dtype.type(value))
