"""A scene's bands as the x axis of a chart, and as the three channels of a picture."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.scene import Scene

_INFRARED_RED_GREEN = np.array([850, 660, 550])
_NEAR_ENOUGH_NM = 60
# With fewer bands than this, uneven spacing is the sensor's design and not a gap.
_CONTIGUOUS_BANDS = 30
_GAP_SPACINGS = 3.5


class BandAxis:
    """The good bands in order of wavelength.

    Attributes:
        label: The axis's title.
        order: The indices of the good bands.
        x: Their wavelengths or numbers, with NaN where a line should break.
        stretches: The bands of each unbroken stretch.
    """

    def __init__(self, scene: Scene) -> None:
        known = scene.wavelengths is not None
        self.label = "wavelength (nm)" if known else "band"
        self.places = np.asarray(scene.wavelengths if known else np.arange(scene.shape[2]) + 1)
        order = np.argsort(self.places, kind="stable")
        good = scene.usable_bands[order]
        self.order = order[good]
        spacing = np.diff(self.places[self.order])
        breaks = np.diff(np.flatnonzero(good)) > 1
        if len(self.order) >= _CONTIGUOUS_BANDS:
            breaks |= spacing > _GAP_SPACINGS * np.median(spacing)
        self._breaks = np.flatnonzero(breaks) + 1
        self.stretches = np.split(self.order, self._breaks)
        self.x = self.line(self.places)
        self._scene = scene

    def line(self, per_band: NDArray[Any]) -> NDArray[Any]:
        """Return one value per band as the heights that go with ``x``."""
        return np.insert(per_band[self.order].astype(float), self._breaks, np.nan)

    def spectrum(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Like ``line``, for stored values, in the file's units."""
        return self.line(stored * self._scene.scale + self._scene.offset)

    def choose_false_colour(self) -> tuple[NDArray[Any], str]:
        """Return the bands to show as red, green and blue, and which they are in words."""
        bands = self.order[len(self.order) * np.array([5, 3, 1]) // 6]
        if self._scene.wavelengths is None:
            return bands, "bands {}, {} and {}".format(*self.places[bands])
        distance = np.abs(self.places[self.order, None] - _INFRARED_RED_GREEN)
        if (distance.min(axis=0) < _NEAR_ENOUGH_NM).all():
            bands = self.order[distance.argmin(axis=0)]
        return bands, "{:.0f}, {:.0f} and {:.0f} nm".format(*self.places[bands])


def stretch_contrast(channels: NDArray[Any]) -> NDArray[Any]:
    """Scale each channel of (..., 3) from its 2nd to its 98th percentile. NaN becomes white."""
    present = np.isfinite(channels).all(axis=-1)
    picture = np.ones(channels.shape)
    if present.any():
        low, high = np.percentile(channels[present].astype(float), [2, 98], axis=0)
        picture[present] = (channels[present] - low) / np.where(high > low, high - low, 1)
    return picture.clip(0, 1)
