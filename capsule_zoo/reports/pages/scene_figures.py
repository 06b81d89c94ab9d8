"""A scene's maps and class spectra, at a size that a page can carry."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from einops import rearrange
from numpy.typing import NDArray

from capsule_zoo._base.text import class_name
from capsule_zoo.maps.colours import WHITE, hex_colour, paint, palette
from capsule_zoo.reports.bands import BandAxis, stretch_contrast
from capsule_zoo.reports.pages.rendering import Line, inline_picture, line_chart
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.runs.mapping import SceneMap
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import Split

LONGEST_SIDE = 640
SPECTRA_PER_CLASS = 500
_LOSSLESS_PIXELS = 200 * 200
_PALE = (205, 208, 212)
_KEY = {"train": (20, 20, 20), "validation": (235, 120, 0), "test": _PALE}
_KEY |= {"right": _PALE, "wrong": (200, 0, 30), "familiar": _PALE, "unknown": (60, 60, 60)}


def lay_out_scene(
    classifier: SceneClassifier,
    scene: Scene,
    split: Split,
    mapped: SceneMap,
    overview: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return what the page shows of a scene. The cube is read once, a strip at a time.

    For several scenes, ``overview`` has all their small ``maps``, the name of the one that is
    ``shown``, and the ``training`` pixels of each class.
    """
    from matplotlib import colormaps

    labels, axis = np.asarray(scene.labels), BandAxis(scene)
    predicted, refined, unknown = mapped.ids, mapped.refined, mapped.unknown
    step = math.ceil(max(labels.shape) / LONGEST_SIDE)
    shown = choose_shown_pixels(labels > 0, step)
    lossy = shown[0].size > _LOSSLESS_PIXELS
    ids = {*np.unique(labels).tolist(), *scene.class_names, *classifier.class_ids} - {0}
    colours = palette(ids, scene.class_names, classifier.colours)
    bands, band_names = axis.choose_false_colour()
    used = split.train | split.validation | split.test
    channels, spectra = _read_once(scene, np.where(used, labels, 0), step, bands)
    ramp = colormaps["magma"].resampled(32)

    def paint_confidence(values: NDArray[Any]) -> str:
        shades = ramp(values[shown], bytes=True)[..., :3]
        shades[predicted[shown] == 0] = WHITE
        return inline_picture(shades, lossy=lossy)

    def paint_masks(**masks: NDArray[np.bool_]) -> str:
        sides = [mask[shown][..., None] for mask in masks.values()]
        return inline_picture(np.select(sides, [_KEY[name] for name in masks], 255))

    pictures = {
        "false_colour": inline_picture(255 * stretch_contrast(channels), lossy=lossy),
        "split": paint_masks(train=split.train, validation=split.validation, test=split.test),
        "confidence": paint_confidence(mapped.confidence),
    }
    if unknown is not None:
        pictures["unknown"] = paint_masks(unknown=unknown, familiar=predicted > 0)
        if mapped.refined_confidence is not None:
            pictures["refined_confidence"] = paint_confidence(mapped.refined_confidence)
    for name, found in {"labels": labels, "predicted": predicted, "refined": refined}.items():
        if found is not None:
            pictures[name] = inline_picture(paint(found[shown], colours))
        if found is not None and found is not labels and split.test.any():
            wrong = split.test & (found != labels)
            pictures[f"{name}_errors"] = paint_masks(wrong=wrong, right=split.test)
    names = {key: class_name(key, scene.class_names) for key in colours}
    css = {key: hex_colour(colour) for key, colour in [*colours.items(), *_KEY.items()]}
    lines = [
        Line(names[key], axis.x, axis.spectrum(mean), css[key]) for key, mean in spectra.items()
    ]
    training = dict(zip(*np.unique(labels[split.train], return_counts=True), strict=True))
    overview = overview or {"shown": None, "maps": {}, "training": training}
    return {
        "shown": overview["shown"],
        "scenes": {
            name: inline_picture(paint(ids, colours)) for name, ids in overview["maps"].items()
        },
        "shape": scene.shape,
        "step": step,
        "unknown": None if unknown is None else unknown.sum() / max(1, np.count_nonzero(predicted)),
        "pictures": pictures,
        "band_names": band_names,
        "ramp": ",".join(map(hex_colour, ramp(np.linspace(0, 1, 9), bytes=True))),
        "names": names,
        "colours": css,
        "training": overview["training"],
        "spectra": line_chart(lines),
        "spectra_label": axis.label,
        "spectra_per_class": SPECTRA_PER_CLASS,
    }


def choose_shown_pixels(preferred: NDArray[np.bool_], step: int) -> tuple[NDArray[Any], ...]:
    """Choose one pixel of each ``step`` x ``step`` cell, a preferred one where there is any.

    A plain stride would lose labels that are single points. Marking a cell for any pixel in it
    would make errors look more common than they are.
    """
    padded = np.pad(preferred, [(0, -side % step) for side in preferred.shape])
    cells = rearrange(padded, "(row y) (col x) -> row col (y x)", y=step, x=step)
    down, across = np.divmod(cells.argmax(axis=-1), step)
    rows, cols = step * np.indices(down.shape)
    return rows + down, cols + across


def _read_once(
    scene: Scene, labels: NDArray[Any], step: int, bands: NDArray[Any]
) -> tuple[NDArray[Any], dict[int, NDArray[Any]]]:
    """Return every ``step``-th pixel of three bands, and each class's mean stored spectrum."""
    places = np.random.default_rng(0).permutation(np.flatnonzero(labels))
    classes, chosen = labels.flat[places], np.zeros(labels.shape, bool)
    for key in np.unique(classes):
        chosen.flat[places[classes == key][:SPECTRA_PER_CLASS]] = True
    channels, spectra = [], []
    for rows in scene.strips():
        stored = scene.read(rows)
        coarse = stored[-rows.start % step :: step, ::step]
        channels.append(np.where(scene.valid(coarse)[..., None], coarse[..., bands], np.nan))
        spectra.append(np.where(scene.usable_bands, stored[chosen[rows]], 0))
    sample, owners = np.concatenate(spectra), labels[chosen]
    means = {int(key): sample[owners == key].mean(axis=0, dtype=float) for key in np.unique(owners)}
    return np.concatenate(channels), means
