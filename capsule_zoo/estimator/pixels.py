"""Scikit-learn's ``X`` as the rows and columns of a scene's pixels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath
from capsule_zoo.runs.classifier import AnyJob
from capsule_zoo.runs.mapping import network_tiles
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.scenes import ReadOptions, Scene, open_scene


def as_pixels(X: ArrayLike, grid: tuple[int, ...] | None = None) -> NDArray[np.int64]:
    """Return ``(n, 2)`` rows and columns, which must lie in ``grid`` if that is given."""
    pixels = np.asarray(X)
    if pixels.ndim != 2 or pixels.shape[1] != 2 or not (pixels == np.round(pixels)).all():
        raise InputError(
            f"X must hold a whole row and column for each pixel, shaped (n, 2), but got shape "
            f"{pixels.shape} in {pixels.dtype}. Try np.argwhere(labels > 0)."
        )
    if grid is not None and (outside := ((pixels < 0) | (pixels >= grid)).any(axis=1)).any():
        raise InputError(
            f"X: pixel {pixels[outside][0].tolist()} lies outside the scene's {grid[0]} rows and "
            f"{grid[1]} columns. Give the row first, and count from 0."
        )
    return pixels.astype(np.int64)


@dataclass(frozen=True)
class PixelLayout:
    """The scene that ``X`` points into. Its own labels are never read."""

    scene: Scene

    @classmethod
    def from_source(
        cls, given: StrPath | Scene | NDArray[Any], options: ReadOptions
    ) -> "PixelLayout":
        source = Scene(given) if isinstance(given, np.ndarray) else given
        if isinstance(source, Scene) and len(source.cube.shape) != 3:
            raise InputError("scene must be a file, a name or a (rows, cols, bands) array.")
        return cls(open_scene(source, options, with_labels=False))

    def make_task(self, X: NDArray[Any], classes: NDArray[Any]) -> SceneTask:
        """Label these pixels, and no others, with class indices."""
        rows, cols = as_pixels(X, self.scene.shape[:2]).T
        labels = np.zeros(self.scene.shape[:2], np.int32)
        labels[rows, cols] = classes + 1
        if (clash := labels[rows, cols] != classes + 1).any():
            pixel = [int(rows[clash][0]), int(cols[clash][0])]
            raise InputError(f"X: pixel {pixel} is given twice, with different classes. Drop one.")
        return SceneTask(replace(self.scene, labels=labels, class_names={}))

    def score(self, job: AnyJob, X: NDArray[Any], classes: int) -> NDArray[np.float32]:
        """Return ``(n, classes)`` scores; 0 for a class whose pixels all lacked data."""
        rows, cols = as_pixels(X, self.scene.shape[:2]).T
        wanted = np.zeros(self.scene.shape[:2], bool)
        wanted[rows, cols] = True
        scores = np.zeros((len(rows), classes), np.float32)
        learned = np.array(job.classifier.class_ids) - 1
        for tile in network_tiles(job, self.scene, wanted):
            down, across = rows - tile.rows.start, cols - tile.cols.start
            height, width = tile.valid.shape
            inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
            if not tile.valid[down[inside], across[inside]].all():
                raise InputError("X: the cube has no data at some of these pixels. Drop them.")
            scores[np.ix_(inside, learned)] = tile.scores[down[inside], across[inside]]
        return scores
