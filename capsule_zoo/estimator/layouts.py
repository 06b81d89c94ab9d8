"""Scikit-learn's ``X`` as images, or as the rows and columns of a scene's pixels."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath
from capsule_zoo.contracts import InputShape
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.mapping import network_tiles
from capsule_zoo.runs.tasks.images import ImageTask, score_images
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.scenes import ReadOptions, Scene, open_scene
from capsule_zoo.scenes.features.outliers import WILD_SPANS
from capsule_zoo.scenes.splits.sheets import Sheet

_MOST_COLOURS = 4
_SMALLEST_FLAT_IMAGE = 5


def _usual_range(X: NDArray[Any]) -> tuple[float, float]:
    """Return the least and the greatest value of the images that hold no wild one."""
    flat = X.reshape(len(X), -1)
    lows, highs = flat.min(axis=1).astype(float), flat.max(axis=1).astype(float)
    low, high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    room = WILD_SPANS * (high - low) if high > low else np.inf
    return float(lows[lows >= low - room].min()), float(highs[highs <= high + room].max())


@dataclass(frozen=True)
class ImageLayout:
    """How ``X`` becomes images in [0, 1], as learned from the training set."""

    given: tuple[int, ...]
    shape: InputShape
    channels_last: bool
    low: float
    span: float
    size: tuple[int, int]

    @classmethod
    def fit(cls, X: NDArray[Any], image_shape: InputShape | None) -> "ImageLayout":
        """Read the layout and the range of values off the training set."""
        given, channels_last = X.shape[1:], False
        if image_shape is not None:
            if len(image_shape) != 3 or math.prod(image_shape) != math.prod(given):
                raise InputError(
                    f"image_shape {image_shape} must be the channels, height and width of X's "
                    f"samples, which are {given}."
                )
            shape = tuple(image_shape)
            channels_last = given != shape and given == (*shape[1:], shape[0])
        elif len(given) == 1:
            side = math.isqrt(given[0])
            is_square = side * side == given[0] and side >= _SMALLEST_FLAT_IMAGE
            shape = (1, side, side) if is_square else (given[0], 1, 1)
            notice(f"X is flat, so each row is read as an image of {shape}; see image_shape.")
        elif len(given) in (2, 3):
            channels_last = len(given) == 3 and given[2] <= _MOST_COLOURS < given[0]
            shape = (given[2], *given[:2]) if channels_last else (1, *given)[-3:]
        else:
            raise InputError(f"X has shape {X.shape}. Give (n, channels, height, width) images.")
        low, high = _usual_range(X)
        if low >= 0 and high <= 1:
            low, high = 0.0, 1.0
        channels, height, width = shape
        span = high - low or 1.0
        return cls(given, (channels, height, width), channels_last, low, span, (height, width))

    def suit(self, blueprint: Blueprint, classes: int) -> "ImageLayout":
        """Return a layout that enlarges images which are too small for the model."""
        model = blueprint.model.cls
        if model.for_scenes and self.given == (2,):
            raise InputError(
                "X looks like the rows and columns of pixels. Pass their cube as scene."
            )
        if blueprint.fits(self.shape, classes):
            return self
        _, height, width = np.maximum(self.shape, model.default_input_shape).tolist()
        notice(f"The images are too small for the model, so they are enlarged to {height}x{width}.")
        return replace(self, size=(height, width))

    def make_task(self, X: NDArray[Any], classes: NDArray[Any]) -> ImageTask:
        """Label the images with class indices."""
        ids = tuple(range(classes.max() + 1))
        return ImageTask(ImageData(ImageSet(self.apply(X), classes), {}, ids, source="X"))

    def score(self, job: Job[Any], X: NDArray[Any], classes: int) -> NDArray[np.float32]:
        """Return ``(n, classes)`` scores."""
        # scikit-learn wants a sample's scores to be the same in any company, and a batch of fewer
        # than eight would take another kernel, which rounds differently.
        images = self.apply(X)[np.arange(len(X) + -len(X) % 8) % len(X)]
        unlabelled = ImageSet(images, np.zeros((len(images), 0), np.int64))
        return score_images(job, unlabelled, "")[: len(X)]

    def apply(self, X: NDArray[Any]) -> NDArray[np.float32]:
        """Return ``(n, channels, height, width)`` images."""
        if X.shape[1:] != self.given:
            raise InputError(f"X's samples are {X.shape[1:]}, but {self.given} were fitted.")
        values = np.moveaxis(X, -1, 1) if self.channels_last else X
        scaled = (values.reshape(-1, *self.shape).astype(np.float32) - self.low) / self.span
        scaled = scaled.clip(-1, 2)
        if self.size == self.shape[1:]:
            return scaled
        return F.interpolate(torch.from_numpy(scaled), self.size, mode="bilinear").numpy()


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
        scene = replace(self.scene, labels=labels, class_names={})
        return SceneTask(scene, [Sheet(scene)])

    def score(self, job: Job[Any], X: NDArray[Any], classes: int) -> NDArray[np.float32]:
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
