"""Judging a whole map: by estimates from a probability sample, or else by plain counts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.evaluation.class_map import NO_DATA, ClassMap
from capsule_zoo.evaluation.designs import weigh_points
from capsule_zoo.evaluation.estimates import Design, estimate_map
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.evaluation.truth import match_label_map, read_point_classes, require_same_numbering
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.runs.reopening import Flags
from capsule_zoo.runs.tasks.reopened_scene import ReopenedScene
from capsule_zoo.scenes.georeference import project_pixels
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.classes import UNFILLED, require_overlap
from capsule_zoo.scenes.labels.finding import open_labels
from capsule_zoo.scenes.labels.points import PointFile
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.sources.fingerprints import is_fingerprint_of

# The sample was trained on if training pixels are this much commoner in it than in the map.
_STANDARD_ERRORS, _EXCESS = 4, 0.01


def assess_map(
    classes: ClassMap,
    path: Path,
    points: PointFile | None,
    options: ReadOptions,
    design: str | None,
    trained: NDArray[Any] | None,
    check_ids: bool,
) -> dict[str, Any]:
    """Return ``estimates`` for ``points`` that have a ``design``, and else a plain ``test``.

    Args:
        trained: The row and column of each pixel that the map's model learned from, if known.
        check_ids: Whether bare ids may mean other classes in the labels than in the map.
    """
    if points is None:
        labels = open_labels(path).read(classes.grid, options)
        true, names, is_by_id = match_label_map(path, labels, classes)
        mapped = np.concatenate([ids[labels.ids[rows] > 0] for rows, ids in classes.read_strips()])
    else:
        true, names, is_by_id = read_point_classes(points, classes)
        places = points.locate(classes.grid)
        mapped = classes.read_at(_round_down(places))
    is_filled = true != UNFILLED
    if not is_filled.any():
        raise InputError(f"{path}: no point has a class yet. Fill them in and save the file.")
    used, unfilled = is_filled & (mapped != NO_DATA), int((~is_filled).sum())
    require_overlap(path, used.any())
    left_out = {"trained_on": 0, "no_data": int((is_filled & ~used).sum()), "unfilled": unfilled}
    if points is None or design is None:
        key, found = "test", score(true[used], mapped[used], names)
    else:
        used, weighed = weigh_points(points, design, classes, places, is_filled, mapped)
        if unfilled:
            weighed.notes.append(
                f"{unfilled:,} of {len(true):,} points have no class, and the others of their "
                "strata stand in for them. If they were skipped as hard, the map is flattered."
            )
        if trained is not None:
            _check_independence(path, weighed, _round_down(places[used]), trained, classes)
        key, found = "estimates", estimate_map(weighed, true[used], mapped[used], names, classes)
    if check_ids and is_by_id:
        require_same_numbering(path, found)
    return {key: found, "left_out": left_out}


def place_training_pixels(classifier: SceneClassifier, flags: Flags, grid: Scene) -> NDArray[Any]:
    """Return where a run's training pixels lie on its map of the cube that ``flags`` name."""
    origins, found = [classifier.origin, *classifier.earlier], [np.zeros((0, 2), np.int64)]
    mapped = origins[0].trained_on
    scene = ReopenedScene.reopen(classifier, flags).data if flags["data"] else None
    for part in (part for origin in origins for part in origin.list_parts()):
        pixels, sensor = part.training_pixels[:, :2], part.sensor
        is_same = is_fingerprint_of(part.trained_on, scene) if scene else part.trained_on == mapped
        if is_same:
            found.append(pixels)
        elif len(pixels) and sensor.crs and sensor.transform and grid.crs and grid.transform:
            own = replace(grid, crs=sensor.crs, transform=tuple(sensor.transform))
            pixels = _round_down(project_pixels(pixels[:, ::-1] + 0.5, own, grid))
            found.append(pixels[((pixels >= 0) & (pixels < grid.shape[:2])).all(axis=1)])
    return np.unique(np.concatenate(found), axis=0)


def _round_down(places: NDArray[Any]) -> NDArray[np.int64]:
    """Return (column, row) positions as pixels (row, column). One with no place is off the map."""
    return np.floor(np.nan_to_num(places, nan=-1).clip(-1, 2**31)[:, ::-1]).astype(np.int64)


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
