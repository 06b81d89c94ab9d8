"""What is explained: a saved model, and the samples of its data that the pictures show."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath
from capsule_zoo._base.text import class_name
from capsule_zoo.images.samples import unit_range
from capsule_zoo.maps.figure import legible
from capsule_zoo.runs.classifier import Classifier, SceneClassifier
from capsule_zoo.runs.mapping import as_trained
from capsule_zoo.runs.saved import load
from capsule_zoo.runs.tasks import find_task_class
from capsule_zoo.runs.tasks.images import ImageTask
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import read_around, read_values

MOST_SHOWN = 10
POOL_PIXELS = 128
_DRAWS_FOR_DATA = 4096
_BATCH = 32

Sample = int | str | Sequence[int]
"""A test image's index, or a pixel as ``(row, col)`` or ``"row,col"``; all count from 0."""

Pixel = tuple[int, int]


class NotApplicableError(InputError):
    """This model or data has no such picture."""


@dataclass
class Subject:
    """A model with the samples to show.

    Attributes:
        inputs: The samples as the classifier takes them.
        places: Which image or pixel each is.
        truths: Each one's class in words, where it is known.
        objects: How many classes a sample shows at once.
        scene: The scene, with the bands that the model knows; None for images.
        pool: Pixels of the scene to average over, about equally many of each class.
    """

    classifier: Classifier
    inputs: Tensor
    places: list[str]
    truths: list[str | None]
    objects: int = 1
    scene: Scene | None = None
    pool: Sequence[Pixel] = ()

    def name(self, index: int) -> str:
        """Return the name of the class that a column of the scores stands for."""
        key = self.classifier.class_ids[index]
        return legible(class_name(key, self.classifier.class_names), 22)

    def heading(self, sample: int, separator: str = "\n") -> str:
        """Say which sample this is, what the model takes it for, and the truth if that differs."""
        best = sorted(self.winners[sample].tolist())
        answer, truth = " + ".join(map(self.name, best)), self.truths[sample]
        correction = [] if truth in (None, answer) else [f"truly “{truth}”"]
        return separator.join([self.places[sample], f"“{answer}”", *correction])

    @functools.cached_property
    def winners(self) -> Tensor:
        """``(samples, objects)``: the classes that the model finds, the surest first."""
        return self.scores(self.inputs).topk(self.objects, dim=1).indices

    @functools.cached_property
    def spectra(self) -> NDArray[np.float32]:
        """``(pixels, bands)``: stored spectra from all over the scene, 0 in the bad bands."""
        assert self.scene is not None
        around = np.zeros(self.scene.shape[:2], bool)
        around[tuple(np.transpose(self.pool))] = True
        return np.where(
            self.scene.usable_bands, draw_sample(self.scene, around, False, 0).spectra, 0
        )

    @torch.no_grad()
    def scores(self, inputs: Tensor) -> Tensor:
        """Score any number of inputs."""
        return torch.cat([self.classifier(batch).scores for batch in inputs.split(_BATCH)])


def lead(scores: Tensor, winners: Tensor) -> Tensor:
    """Return by how much the first of ``(samples, objects)`` winners beats the best loser."""
    return scores.gather(1, winners[:, :1])[:, 0] - scores.scatter(1, winners, 0).amax(dim=1)


def open_subject(
    run: StrPath, data: StrPath | None = None, *, samples: Sequence[Sample] = (), **flags: Any
) -> Subject:
    """Load a run with its own data or ``data``. Without ``samples``, take one of each class."""
    samples = list(samples)
    if len(samples) > MOST_SHOWN:
        raise InputError(f"--sample is given {len(samples)} times. Give it {MOST_SHOWN} at most.")
    classifier = load(run)
    task = find_task_class(classifier).reopen(classifier, {"data": data, **flags})
    is_own = task.was_learned_by(classifier)
    if is_own:
        task = task.restore_split(run, classifier)
    if isinstance(task, ImageTask):
        return _of_images(classifier, task, samples, is_own=is_own)
    assert isinstance(task, SceneTask) and isinstance(classifier, SceneClassifier)
    scene, split = task.data, task.split
    if is_own:
        assert scene.labels is not None
        places = np.argwhere(split.test if split.test.any() else split.train)
        turns = _in_turns(scene.labels[tuple(places.T)])[:POOL_PIXELS]
        pool = [(row, col) for row, col in places[turns].tolist()]
        count = len({scene.labels[pixel] for pixel in pool})
    else:
        count = MOST_SHOWN
        pool = _pixels_with_data(scene)
    pixels = [_pixel(sample, scene) for sample in samples] or pool[: min(count, MOST_SHOWN)]
    ids = [int(scene.labels[p]) if is_own and scene.labels is not None else 0 for p in pixels]
    truths = [legible(class_name(key, scene.class_names), 22) if key else None for key in ids]
    scene = as_trained(classifier, scene)
    inputs = patches(classifier, scene, pixels)
    names = [f"pixel {row},{col}" for row, col in pixels]
    return Subject(classifier, inputs, names, truths, scene=scene, pool=pool)


def patches(classifier: Classifier, scene: Scene, pixels: Iterable[Pixel]) -> Tensor:
    """Return the stored values around pixels, with NaN where there is no data."""
    reach = classifier.input_shape[1] // 2
    values = [read_around(scene, _block(pixel), reach) for pixel in pixels]
    return torch.from_numpy(np.stack(values)).permute(0, 3, 1, 2)


def _of_images(
    classifier: Classifier,
    task: ImageTask,
    samples: Sequence[Sample],
    *,
    is_own: bool,
) -> Subject:
    data = task.data
    images = (task.test_sets if is_own else data.tests).get("test")
    if images is None or not len(images):
        images = data.train
    labels = np.sort(images.labels.reshape(len(images), -1), axis=1)
    if samples:
        indices = [_index(sample, len(images)) for sample in samples]
    elif labels.shape[1]:
        indices = _in_turns(labels[:, 0])[: min(len(np.unique(labels[:, 0])), MOST_SHOWN)].tolist()
    else:
        indices = list(range(min(len(images), MOST_SHOWN)))
    inputs = unit_range(torch.from_numpy(images.images[indices]))
    names = [f"image {index}" for index in indices]
    subject = Subject(classifier, inputs, names, [None] * len(names), max(1, labels.shape[1]))
    if is_own:
        subject.truths = [" + ".join(map(subject.name, labels[index])) for index in indices]
    return subject


def _in_turns(labels: NDArray[Any]) -> NDArray[np.intp]:
    """Order samples at random within each class, and let the classes take turns."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turn = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    return grouped[np.argsort(turn, kind="stable")]


def _pixels_with_data(scene: Scene) -> list[Pixel]:
    rows, cols, _ = scene.shape
    drawn = np.random.default_rng(0).choice(rows * cols, min(rows * cols, _DRAWS_FOR_DATA), False)
    pixels = []
    for pixel in (divmod(place, cols) for place in drawn.tolist()):
        if _has_data(scene, pixel):
            pixels.append(pixel)
        if len(pixels) == POOL_PIXELS:
            break
    if not pixels:
        raise InputError(
            f"{scene.source}: none of {len(drawn):,} pixels drawn from it has data. Check its "
            "no-data value with `capsule-zoo inspect`, or crop it to the part that has data."
        )
    return pixels


def _index(sample: Sample, count: int) -> int:
    numbers = _numbers(sample)
    if len(numbers) != 1 or not 0 <= numbers[0] < count:
        raise InputError(f"--sample {sample}: give an image's index, from 0 to {count - 1}.")
    return numbers[0]


def _pixel(sample: Sample, scene: Scene) -> Pixel:
    numbers, (rows, cols, _) = _numbers(sample), scene.shape
    if len(numbers) != 2 or not (0 <= numbers[0] < rows and 0 <= numbers[1] < cols):
        raise InputError(
            f"--sample {sample}: give a pixel as ROW,COL, from 0,0 to {rows - 1},{cols - 1}."
        )
    if not _has_data(scene, pixel := (numbers[0], numbers[1])):
        raise InputError(f"--sample {sample}: {scene.source} has no data there. Choose another.")
    return pixel


def _numbers(sample: Any) -> list[int]:
    try:
        if isinstance(sample, str):
            return [int(part) for part in sample.split(",")]
        return [operator.index(part) for part in np.atleast_1d(sample)]
    except (TypeError, ValueError):
        return []


def _has_data(scene: Scene, pixel: Pixel) -> bool:
    return bool(np.isfinite(read_values(scene, _block(pixel))).any())


def _block(pixel: Pixel) -> tuple[slice, slice]:
    return slice(pixel[0], pixel[0] + 1), slice(pixel[1], pixel[1] + 1)
