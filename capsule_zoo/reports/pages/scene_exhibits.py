"""A scene's maps and class spectra, at a size that a page can carry."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.text import class_name
from capsule_zoo.maps.colours import Colour, palette
from capsule_zoo.reports.bands import BandAxis, stretched
from capsule_zoo.reports.pages.charts import Line, line_chart
from capsule_zoo.reports.pages.rendering import inline_picture
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.split import Split

LONGEST_SIDE = 640
SPECTRA_PER_CLASS = 500
_LOSSLESS_PIXELS = 200 * 200
_WHITE, _PALE = (255, 255, 255), (205, 208, 212)
_SIDE_COLOURS = {"train": (20, 20, 20), "validation": (235, 120, 0), "test": _PALE}
_VERDICT_COLOURS = {"right": _PALE, "wrong": (200, 0, 30)}

Pixels = tuple[NDArray[np.intp], ...]


def scene_exhibits(
    scene: Scene,
    split: Split,
    predicted: NDArray[Any],
    confidence: NDArray[Any],
    refined: NDArray[Any] | None,
) -> dict[str, Any]:
    """Return what the page shows of a scene. The cube is read once, a strip at a time."""
    assert scene.labels is not None
    labelled = scene.labels > 0
    step = math.ceil(max(labelled.shape) / LONGEST_SIDE)
    shown = shown_pixels(labelled, step)
    ids = {*np.unique(scene.labels[labelled]).tolist(), *scene.class_names} - {0}
    colours = palette(ids)
    axis = BandAxis(scene)
    bands, which = axis.false_colour()
    used = split.train | split.validation | split.test
    channels, spectra = _read(scene, np.where(used, scene.labels, 0), step, bands)
    labels, tested = scene.labels[shown], split.test[shown]
    sides = {side: getattr(split, side) for side in _SIDE_COLOURS}

    def errors(title: str, ids: NDArray[Any]) -> dict[str, Any]:
        right = ids[shown] == labels
        masks = {"right": tested & right, "wrong": tested & ~right}
        return _mask_panel(title, "Test pixels only.", masks, _VERDICT_COLOURS)

    panels = [
        _panel(
            "False colour",
            f"{which.capitalize()} as red, green and blue.",
            255 * stretched(channels),
            lossy=labels.size > _LOSSLESS_PIXELS,
        ),
        _panel("Labels", "White is unlabelled.", _painted(labels, colours)),
        _mask_panel("Split", "", {k: m[shown] for k, m in sides.items() if m.any()}, _SIDE_COLOURS),
        _panel("Prediction", "The network alone.", _painted(predicted[shown], colours)),
        *([errors("Errors", predicted)] if split.test.any() else []),
        _confidence_panel(confidence[shown], predicted[shown] > 0),
    ]
    if refined is not None:
        picture = _painted(refined[shown], colours)
        panels.append(_panel("Refined", "The prediction after the refiner.", picture))
        panels += [errors("Errors after refining", refined)] if split.test.any() else []
    names = {key: class_name(key, scene.class_names) for key in colours}
    lines = [
        Line(names[key], _css(colours[key]), axis.x, axis.spectrum(mean))
        for key, mean in spectra.items()
    ]
    return {
        "shape": scene.shape,
        "step": step,
        "panels": panels,
        "legend": [(key, names[key], _css(colour)) for key, colour in colours.items()],
        "colours": {key: _css(colour) for key, colour in colours.items()},
        "training": dict(
            zip(*np.unique(scene.labels[split.train], return_counts=True), strict=True)
        ),
        "spectra": line_chart("Mean spectrum of each class", axis.label, lines),
        "spectra_per_class": SPECTRA_PER_CLASS,
    }


def shown_pixels(preferred: NDArray[np.bool_], step: int) -> Pixels:
    """Choose one pixel of each ``step`` x ``step`` cell, a preferred one where there is any.

    A plain stride would lose labels that are single points. Marking a cell for any pixel in it
    would make errors look more common than they are.
    """
    rows, cols = np.mgrid[: preferred.shape[0] : step, : preferred.shape[1] : step]
    found = np.zeros(rows.shape, bool)
    for down, across in np.ndindex(step, step):
        part = preferred[down::step, across::step]
        cells = np.nonzero(part & ~found[: part.shape[0], : part.shape[1]])
        rows[cells] += down
        cols[cells] += across
        found[cells] = True
    return rows, cols


def _read(
    scene: Scene, labels: NDArray[Any], step: int, bands: NDArray[Any]
) -> tuple[NDArray[Any], dict[int, NDArray[Any]]]:
    """Return every ``step``-th pixel of three bands, and each class's mean stored spectrum."""
    places = np.flatnonzero(labels)
    classes, rng = labels.ravel()[places], np.random.default_rng(0)
    chosen = np.zeros(labels.shape, bool)
    for key in np.unique(classes):
        own = places[classes == key]
        chosen.flat[rng.choice(own, min(len(own), SPECTRA_PER_CLASS), replace=False)] = True
    channels, spectra = [], []
    for rows in scene.strips():
        stored = scene.read(rows)
        coarse = stored[-rows.start % step :: step, ::step]
        channels.append(np.where(scene.valid(coarse)[..., None], coarse[..., bands], np.nan))
        spectra.append(np.where(scene.usable_bands, stored[chosen[rows]], 0))
    sample, owners = np.concatenate(spectra), labels[chosen]
    means = {int(key): sample[owners == key].mean(axis=0, dtype=float) for key in np.unique(owners)}
    return np.concatenate(channels), means


def _panel(title: str, note: str, picture: NDArray[Any], *, lossy: bool = False) -> dict[str, Any]:
    source = inline_picture(picture, lossy=lossy)
    return {"title": title, "note": note, "source": source, "key": [], "ramp": None}


def _mask_panel(
    title: str, note: str, masks: Mapping[str, NDArray[Any]], colours: Mapping[str, Colour]
) -> dict[str, Any]:
    picture = np.full((*next(iter(masks.values())).shape, 3), 255)
    for name, mask in masks.items():
        picture[mask] = colours[name]
    return _panel(title, note, picture) | {"key": [(name, _css(colours[name])) for name in masks]}


def _confidence_panel(confidence: NDArray[Any], present: NDArray[np.bool_]) -> dict[str, Any]:
    from matplotlib import colormaps

    ramp = colormaps["magma"].resampled(32)
    picture = np.where(present[..., None], ramp(confidence, bytes=True)[..., :3], _WHITE)
    stops = ramp(np.linspace(0, 1, 9), bytes=True)[:, :3]
    note = "The winning class's score, which is not a probability."
    panel = _panel("Confidence", note, picture, lossy=present.size > _LOSSLESS_PIXELS)
    return panel | {"ramp": ",".join(map(_css, stops))}


def _painted(ids: NDArray[Any], colours: Mapping[int, Colour]) -> NDArray[Any]:
    present = np.unique(ids)
    table = np.array([colours.get(key, _WHITE) for key in present.tolist()])
    return table[np.searchsorted(present, ids)]


def _css(colour: Colour) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)
