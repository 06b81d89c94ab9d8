"""Finding the fill and the empty bands that a file does not declare."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.bands import band_ranges
from capsule_zoo.scenes.io.reader import FEW_BANDS
from capsule_zoo.scenes.scene import Scene

_STRIPS, _STRIP_BYTES = 5, 4 << 20
_FILLS = (-9999, -99999, -28672, -32767, -32768, -(2**31), 2**31 - 1, 2**32 - 1)
# A noisy or saturated band can reach these, so they are fill only if no measurement comes close.
_LIKELY_FILLS, _CLOSE = (-999, 32767, 65535), 0.9
_NEIGHBOURS, _APART, _MANY, _MOSTLY = 16, 20, 0.01, 0.5


def find_fill(scene: Scene) -> Scene:
    """Return the scene with its fill values and empty bands known.

    The usual fill values count wherever they lie. Strips from top to bottom show unusual ones,
    and reading the last rows finds a truncated file before any work is done.
    """
    usable = scene.usable_bands
    if not usable.any():
        raise InputError(
            f"{scene.source}: every band is marked bad or dropped. Shorten --drop-bands, or "
            "correct the file's list of good bands, in which 1 is good."
        )
    strips = list(scene.strips(_STRIP_BYTES))
    chosen = np.unique(np.linspace(0, len(strips) - 1, _STRIPS).round().astype(int))
    sample = np.concatenate([scene.read(strips[k]).reshape(-1, len(usable)) for k in chosen])
    declared = (scene.nodata, *scene.fills)
    scene = replace(scene, fills=(*scene.fills, *_FILLS), is_surveyed=True)
    scene = replace(scene, fills=tuple(sorted({*scene.fills, *_find_unusual_fills(scene, sample)})))
    gaps, blank = scene.gaps(sample), scene.blank(sample)
    is_flat = blank & (sample[:, -1] != 0 if scene.has_alpha else True)
    held = np.unique(sample[(gaps | is_flat[:, None]) & usable & np.isfinite(sample)]).tolist()
    if found := [value for value in held if value not in declared]:
        notice(
            f"{scene.source}: taken as fill, not data: {', '.join(f'{v:g}' for v in found[:9])}."
        )
        # A trained model keeps one no-data value, for the patches that it is given directly.
        if scene.nodata is None and (found[0] or len(usable) > FEW_BANDS):
            scene = replace(scene, nodata=float(found[0]))
    has_data = ~(gaps | (sample == 0)).all(axis=1, where=usable) & ~blank
    empty = (gaps[has_data].sum(axis=0) > has_data.sum() * _MOSTLY) & usable
    if empty.any() and (usable & ~empty).any():
        notice(f"{scene.source}: bands {band_ranges(empty)} hold little or no data: left out.")
        scene = replace(scene, good_bands=usable & ~empty)
    return scene


def _find_unusual_fills(scene: Scene, sample: NDArray[Any]) -> list[float]:
    measured = ~scene.gaps(sample) & ~scene.blank(sample)[:, None] & scene.usable_bands
    others = sample[measured & ~np.isin(sample, _LIKELY_FILLS)]
    low, high = float(others.min(initial=0)), float(others.max(initial=0))
    fills: list[float] = [fill for fill in _LIKELY_FILLS if not low < fill * _CLOSE < high]
    if sample.dtype == np.uint16 and 32767 in fills:
        fills.remove(32767)
    for floor in {0.0, low}:
        counts = ((sample == floor) & measured).sum(axis=0)
        varied = np.flatnonzero((counts > 0) & (counts < measured.sum(axis=0)))
        is_common = counts[varied].max(initial=0) > max(3, _MANY * len(sample))
        if is_common and all(_lies_apart(floor, sample[measured[:, b], b]) for b in varied):
            fills.append(floor)
    return fills


def _lies_apart(floor: float, band: NDArray[Any]) -> bool:
    """Say whether a band's values stop well short of ``floor``, as they do not if it is real."""
    lowest = np.unique(band[band != floor])[:_NEIGHBOURS].astype(np.float64)
    return len(lowest) == _NEIGHBOURS and lowest[0] - floor > _APART * np.median(np.diff(lowest))
