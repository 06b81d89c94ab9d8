"""Accuracy and area from a probability sample, with their 95% intervals.

Every figure is the stratified ratio estimator of Stehman (2014), doi:10.1080/01431161.2014.930207.
Where the strata are the map's classes, it gives the formulas of Olofsson et al. (2014). As there,
no correction is made for a finite population, except that a stratum seen whole has no variance.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.evaluation.class_map import NO_DATA, ClassMap, Ids
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.labels.classes import is_undecided

Interval = dict[str, float]
Flags = NDArray[np.bool_]

_STANDARD_ERRORS = 1.96
_WIDEST_VARIANCE = 0.25
_FEW_POINTS = 10
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Design:
    """How some labelled points stand for the ground.

    Attributes:
        strata: Each point's stratum, counted from 0.
        weights: The ground that each stands for, in hectares or else in pixels.
        is_census: For each stratum, whether every one of its pixels is among the points.
        notes: What a reader of the figures has to know about the sample.
    """

    kind: str
    strata: NDArray[np.intp]
    weights: NDArray[np.float64]
    is_census: Flags
    in_hectares: bool
    notes: list[str] = field(default_factory=list)

    def estimate(
        self, part: Flags, whole: Flags, unseen: float = 0.0, scale: float = 1.0
    ) -> Interval | None:
        """Return ``scale`` times the share of the ground in ``whole`` that is also in ``part``."""
        strata, weights = self.strata, self.weights
        if not whole.any():
            return None
        ground = weights[whole].sum()
        share = weights[part & whole].sum() / ground
        residuals = whole * (part - share)
        means = np.bincount(strata, weights * residuals) / np.bincount(strata, weights)
        counts = np.bincount(strata)[strata]
        squares = (residuals - means[strata]) ** 2 * counts / np.maximum(counts - 1, 1)
        # A single point shows no spread, so its stratum gets the widest that there can be.
        squares = np.where(counts == 1, _WIDEST_VARIANCE * whole, squares)
        error = np.sqrt((weights**2 * squares)[~self.is_census[strata]].sum()) / ground
        margin = _STANDARD_ERRORS * np.hypot(error, unseen / ground)
        return _make_interval(share, error, margin, scale)

    def estimate_accuracy(self, part: Flags, whole: Flags, deciding: Flags) -> Interval | None:
        """Return ``estimate``, with no interval of zero width unless the figure is certain.

        If no stratum varies, the margin is Wilson's for a count of zero, as though ``whole`` were
        made of points like the heaviest of those ``deciding`` it.
        """
        found = self.estimate(part, whole)
        if found is None or found["standard_error"] > _ROUNDING:
            return found
        heaviest = self.weights[deciding & ~self.is_census[self.strata]].max(initial=0)
        doubt = _STANDARD_ERRORS**2 * heaviest
        return _make_interval(found["estimate"], 0, doubt / (self.weights[whole].sum() + doubt))

    def allow_for_unseen(self, is_class: Flags) -> float:
        """Return a further standard error, in ground, for an area that few points speak against.

        The variance comes from the points that differ from most of their stratum. If there are
        few, it is often far too low, or zero. So, much as Agresti and Coull (1998) do for one
        proportion, that of two more such points is added.
        """
        found, counts = np.bincount(self.strata, is_class), np.bincount(self.strata)
        if np.minimum(found, counts - found)[~self.is_census].sum() >= _FEW_POINTS:
            return 0.0
        return float(np.sqrt(2) * self.weights[~self.is_census[self.strata]].max(initial=0))


def _make_interval(share: float, error: float, margin: float, scale: float = 1.0) -> Interval:
    figures = {"estimate": share, "standard_error": error, "margin": margin}
    figures |= {"low": max(share - margin, 0), "high": min(share + margin, 1)}
    return {name: float(scale * value) for name, value in figures.items()}


def estimate_map(
    design: Design, true: Ids, mapped: Ids, names: Mapping[int, str], classes: ClassMap
) -> dict[str, Any]:
    """Return the figures, ready for JSON, for the ground that both the sample and the map cover."""
    covered, everywhere = mapped != NO_DATA, np.ones(len(true), bool)
    present = {key: names[key] for key in {*classes.covers, *true[covered].tolist()}}
    counts = score(true[covered], mapped[covered], present)
    ids, total = counts["class_ids"], float(design.weights.sum())
    mapped_ground = sum(cover.ground for cover in classes.covers.values())
    per_class, widened = [], []
    for key, found in zip(ids, counts["per_class"], strict=True):
        is_true, is_mapped, cover = covered & (true == key), mapped == key, classes.covers.get(key)
        ground = cover.ground if cover else 0.0
        # No ground is truly "unknown", and a map finds none of a class that it lacks.
        is_real = not is_undecided(names[key])
        could_be_found = covered & (cover is not None)
        unseen = design.allow_for_unseen(is_true) if is_real else 0.0
        widened += [names[key]] if unseen else []
        area = design.estimate(is_true, everywhere, unseen, total)
        per_class.append(
            {
                "id": key,
                "name": names[key],
                "samples": found["samples"],
                "mapped_pixels": cover.pixels if cover else 0,
                "mapped_share": ground / mapped_ground,
                "mapped_ha": ground if classes.has_hectares else None,
                "share": design.estimate(is_true, covered, unseen),
                "area_ha": area if design.in_hectares else None,
                "users_accuracy": design.estimate_accuracy(is_true, is_mapped, is_mapped & is_real),
                "producers_accuracy": design.estimate_accuracy(is_mapped, is_true, could_be_found),
            }
        )
    shares = np.zeros((len(ids), len(ids)))
    cells = np.searchsorted(ids, true[covered]), np.searchsorted(ids, mapped[covered])
    np.add.at(shares, cells, design.weights[covered])
    return {
        "design": design.kind,
        "samples": counts["samples"],
        "strata": len(design.is_census),
        "total_ha": float(shares.sum()) if design.in_hectares else None,
        "overall_accuracy": design.estimate_accuracy(true == mapped, covered, covered),
        "per_class": per_class,
        "class_ids": ids,
        "confusion": counts["confusion"],
        "confusion_shares": (shares / shares.sum()).tolist(),
        "notes": design.notes + _list_weaknesses(per_class, widened),
    }


def _list_weaknesses(per_class: list[dict[str, Any]], widened: list[str]) -> list[str]:
    notes = []
    if widened:
        notes.append(
            f"For {list_first(widened)}, the sample shows too little variation for the usual "
            "interval of an area, so that is widened by the variance of two more errors."
        )
    if rare := [row["name"] for row in per_class if 0 < row["samples"] < _FEW_POINTS]:
        notes.append(
            f"Fewer than {_FEW_POINTS} points were found to be {list_first(rare)}. The accuracies "
            "of such a class are rough."
        )
    return notes
