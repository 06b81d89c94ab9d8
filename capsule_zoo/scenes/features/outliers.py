"""Telling wild values, such as a hot pixel's or a bad line's, from those of real ground."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A value is wild this many spans from its band's median. A span holds the middle 80% of values.
WILD_SPANS = 12.0
# A span is at least this share of the median, so that a quiet band has room to vary.
LEAST_SPAN = 0.02
# So many training pixels vouch for a class, which may then reach this factor beyond its median.
WITNESSES = 3
CLASS_ROOM = 3.0
_QUANTILE_PIXELS = 8_000


@dataclass(frozen=True)
class Fences:
    """The lowest and the highest plausible value of each band."""

    low: NDArray[Any]
    high: NDArray[Any]

    def contain(self, spectra: NDArray[Any]) -> NDArray[np.bool_]:
        """Return which of (..., bands) spectra have no wild value."""
        return np.asarray(~((spectra < self.low) | (spectra > self.high)).any(axis=-1))


def fit_fences(spectra: NDArray[Any], labels: NDArray[Any]) -> Fences:
    """Fence finite (pixels, bands) spectra, taking in every class, however rare and odd.

    ``labels`` holds the class id of each training pixel, and 0 for the others.
    """
    some = np.random.default_rng(0).permutation(len(spectra))[:_QUANTILE_PIXELS]
    quantiles = np.quantile(spectra[some], [0.1, 0.5, 0.9], axis=0, method="nearest")
    low, median, high = quantiles.astype(np.float64)
    span = np.maximum(high - low, LEAST_SPAN * np.abs(median))
    span[span == 0] = np.inf
    reach = WILD_SPANS
    ids, sizes = np.unique(labels[labels > 0], return_counts=True)
    for class_id in ids[sizes >= WITNESSES]:
        spans_away = (np.abs(spectra[labels == class_id] - median) / span).max(axis=1)
        reach = max(reach, CLASS_ROOM * np.quantile(spans_away, 0.5, method="lower"))
    return Fences(median - reach * span, median + reach * span)
