"""Judging a whole map: by estimates from a probability sample, or else by plain counts."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.evaluation.class_map import NO_DATA, ClassMap
from capsule_zoo.evaluation.designs import has_ids_of_map, weigh_points
from capsule_zoo.evaluation.estimates import Design, estimate_map
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.evaluation.truth import match_label_map, read_point_classes
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.runs.reopening import Flags, find_own_scene, require_same_numbering
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.scenes.georeference import apply_transform, to_pixels
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.classes import UNFILLED, require_overlap
from capsule_zoo.scenes.labels.finding import open_labels
from capsule_zoo.scenes.labels.points import PointFile

# The sample was trained on if training pixels are this much commoner in it than in the map.
_STANDARD_ERRORS, _EXCESS = 4, 0.01


def count_agreement(
    classes: ClassMap, path: Path, points: PointFile | None, options: ReadOptions
) -> dict[str, Any]:
    """Score a map on labels that are no probability sample."""
    if points is None:
        labels = open_labels(path).read(classes.grid, options)
        true, names = match_label_map(path, labels, classes)
        strips = [ids[labels.ids[rows] > 0] for rows, ids in classes.read_strips()]
        mapped = np.concatenate(strips)
    else:
        true, names = read_point_classes(points, classes)
        mapped = classes.read_at(_round_down(points.locate(classes.grid)))
    left_out = _count_left_out(path, true, mapped)
    used = (true != UNFILLED) & (mapped != NO_DATA)
    return {"test": score(true[used], mapped[used], names), "left_out": left_out}


def estimate_from_sample(
    classes: ClassMap,
    points: PointFile,
    kind: str,
    classifier: SceneClassifier | None,
    flags: Flags | None,
) -> dict[str, Any]:
    """Estimate a map's accuracy and areas.

    Args:
        classifier: The model that made the map, if it is known.
        flags: Name its cube, in which training pixels are then looked for.
    """
    true, names = read_point_classes(points, classes)
    places = points.locate(classes.grid)
    pixels = _round_down(places)
    mapped = classes.read_at(pixels)
    left_out = _count_left_out(points.path, true, mapped)
    used, design = weigh_points(points, kind, classes, places, true != UNFILLED, mapped)
    if unfilled := left_out["unfilled"]:
        design.notes.append(
            f"{unfilled:,} of {len(true):,} points have no class, and the others of their strata "
            "stand in for them. If they were skipped for being hard, the map is flattered."
        )
    trained = _place_training_pixels(classifier, flags, classes) if classifier and flags else None
    if trained is not None:
        _check_independence(points.path, design, pixels[used], trained, classes)
    estimates = estimate_map(design, true[used], mapped[used], names, classes)
    is_in_doubt = _has_bare_ids(points, names) and not has_ids_of_map(points, used, mapped)
    if classifier and classifier.origin.ids_from_names and is_in_doubt:
        require_same_numbering(estimates, classifier)
    return {"estimates": estimates, "left_out": left_out}


def _place_training_pixels(
    classifier: SceneClassifier, flags: Flags, classes: ClassMap
) -> NDArray[Any] | None:
    """Return the row and column on the map of each training pixel, if the two can be related."""
    parts, grid, found = classifier.origin.list_parts(), classes.grid, []
    mapped = parts[0].trained_on
    parts += [part for origin in classifier.earlier for part in origin.list_parts()]
    scene = SceneTask.reopen(classifier, flags).data if flags["data"] else None
    for part in parts:
        pixels, sensor = part.training_pixels[:, :2], part.sensor
        is_same = find_own_scene(part, scene) == 0 if scene else part.trained_on == mapped
        if is_same:
            found.append(pixels)
        elif len(pixels) and sensor.crs and sensor.transform and grid.crs and grid.transform:
            ground = apply_transform(tuple(sensor.transform), pixels[:, ::-1].astype(float) + 0.5)
            pixels = _round_down(to_pixels(ground, sensor.crs, grid, grid.source))
            found.append(pixels[((pixels >= 0) & (pixels < grid.shape[:2])).all(axis=1)])
    return np.concatenate(found) if found else None


def _has_bare_ids(points: PointFile, names: dict[int, str]) -> bool:
    """Whether a file names no class, and so may number them in its own way."""
    cells = {cell.casefold() for column in points.attributes.values() for cell in column}
    return not any(name.casefold() in cells for name in names.values())


def _round_down(places: NDArray[Any]) -> NDArray[np.int64]:
    """Return (column, row) positions as pixels (row, column). One with no place is off the map."""
    return np.floor(np.nan_to_num(places, nan=-1).clip(-1, 2**31)[:, ::-1]).astype(np.int64)


def _count_left_out(path: Path, true: NDArray[Any], mapped: NDArray[Any]) -> dict[str, int]:
    is_filled = true != UNFILLED
    if not is_filled.any():
        raise InputError(f"{path}: no point has a class yet. Fill them in and save the file.")
    require_overlap(path, (mapped[is_filled] != NO_DATA).any())
    no_data = int((mapped[is_filled] == NO_DATA).sum())
    return {"trained_on": 0, "no_data": no_data, "unfilled": int((~is_filled).sum())}


def _check_independence(
    path: Path, design: Design, pixels: NDArray[Any], trained: NDArray[Any], classes: ClassMap
) -> None:
    """Keep the points that fall on training pixels by chance: that ground is part of the map."""
    is_trained = np.isin(pixels @ (2**32, 1), trained @ (2**32, 1))
    found = design.estimate(is_trained, np.ones_like(is_trained))
    expected = len(trained) / sum(cover.pixels for cover in classes.covers.values())
    least = found["estimate"] - _STANDARD_ERRORS * found["standard_error"] if found else 0
    if least > expected + _EXCESS:
        raise InputError(
            f"{path}: {is_trained.sum():,} of its {len(pixels):,} points were trained on, far more "
            "than chance allows, so they would flatter the map. Draw a new sample with another "
            "--seed, or pass --design none to score the other points as plain counts."
        )
    if is_trained.any():
        design.notes.append(
            f"{is_trained.sum():,} points fell on training pixels. They count, as that ground is "
            "part of the map."
        )
