"""Wavelengths, and the bands that the user leaves out."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.numbers import parse_number
from capsule_zoo.scenes.scene import Scene

_NANOMETRES_IN = {
    r"nm|nano.*": 1.0,
    r"[uµμ\ufffd]m|micro.*": 1e3,
    r"mm|milli.*": 1e6,
    r"cm|centi.*": 1e7,
    r"m|met(er|re)s?": 1e9,
    r"angstr.*|å": 0.1,
}
_WITH_UNITS = re.compile(r"(?i)(\d+(?:[.,]\d+)?) ?_?(nm|nanomet\w+|[uµμ\ufffd]m|micro\w+)\b")


def to_nanometres(values: ArrayLike, units: str = "") -> NDArray[np.float64] | None:
    """Return band centres in nm, or None if they are not wavelengths.

    Without units, values under 100 are taken for micrometres, or for band numbers if all are whole.
    """
    centres = np.asarray(values, np.float64).ravel()
    units = units.strip().lower()
    if not centres.size or not (np.abs(centres) < 1e12).all() or units == "index":
        return None
    for pattern, factor in _NANOMETRES_IN.items():
        if re.fullmatch(pattern, units):
            return centres * factor
    if re.fullmatch(r"wavenumber|cm\^?-1|1/cm|ghz|mhz", units):
        product = {"ghz": 299792458.0, "mhz": 299792458e3}.get(units, 1e7)
        return product / centres if centres.min() > 0 else None
    if centres.min() < 100 and not (centres % 1).any():
        return None
    largest = centres.max()
    return centres * (1e9 if largest < 1e-4 else 1e3 if largest < 100 else 1.0)


def parse_wavelengths(texts: list[str], units: str | None) -> NDArray[np.float64] | None:
    """Read one text a band, such as ``Red (650 nm)``. Bare numbers count if ``units`` is given."""
    matches = [match for text in texts if (match := _WITH_UNITS.search(text[:200]))]
    if matches and len(matches) == len(texts):
        centres = [to_nanometres(parse_number(match[1]) or np.nan, match[2]) for match in matches]
        return None if any(centre is None for centre in centres) else np.array(centres).ravel()
    values = np.array([parse_number(text) for text in texts], np.float64)
    return None if units is None else to_nanometres(values, units)


def band_ranges(chosen: NDArray[np.bool_]) -> str:
    """Return the chosen bands as ``1-4,103``, counted from 1."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    return ",".join(str(end) if end == start + 1 else f"{start + 1}-{end}" for start, end in edges)


def drop_bands(scene: Scene, text: str) -> Scene:
    """Mark the bands in a list such as ``1-4,103,1340-1445nm`` as bad."""
    count = scene.shape[2]
    dropped = np.zeros(count, bool)
    tidy = re.sub(r"\s*[-–]\s*", "-", re.sub(r"\s+nm", "nm", text.lower()))
    for item in re.findall(r"[^\s,;\[\]]+", tidy):
        span = re.fullmatch(r"(\d+\.?\d*)(?:nm)?-(\d+\.?\d*)nm", item)
        numbers = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if span:
            if scene.wavelengths is None:
                raise InputError(
                    f"--drop-bands {item}: {scene.source} has no wavelengths. Give band numbers."
                )
            low, high = sorted(map(float, span.groups()))
            inside = (scene.wavelengths >= low) & (scene.wavelengths <= high)
            if not inside.any():
                notice(f"--drop-bands {item}: {scene.source} has no band in that range.")
            dropped |= inside
        elif numbers and 1 <= int(numbers[1]) <= int(numbers[2] or numbers[1]) <= count:
            dropped[int(numbers[1]) - 1 : int(numbers[2] or numbers[1])] = True
        else:
            raise InputError(
                f"--drop-bands: '{item}' is not a band or a range of bands of {scene.source}. "
                f"Give numbers from 1 to {count} or ranges in nm, as in 1-4,103,1340-1445nm."
            )
    return replace(scene, good_bands=scene.usable_bands & ~dropped)
