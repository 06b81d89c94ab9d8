"""What is explained: a saved model, and the samples of its data that the figures show."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.text import class_name, one_line
from capsule_zoo.images.samples import unit_range
from capsule_zoo.maps.colours import BLUE
from capsule_zoo.maps.figure import new_figure
from capsule_zoo.maps.fonts import spell_drawably
from capsule_zoo.reports.bands import BandAxis, stretch_contrast
from capsule_zoo.reports.pages.image_figures import as_rgb
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.runs.mapping import as_trained
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import read_around

MOST_SHOWN = 10
_POOL_PIXELS = 128
_BATCH = 32

Sample = int | str | Sequence[int]
"""A test image's index, or a pixel as ``(row, col)`` or ``"row,col"``; all count from 0."""

Pixel = Sequence[int]


class NotApplicableError(InputError):
    """This model or data has no such figure."""


@dataclass
class Subject(ABC):
    """A model with the samples to show. A subclass knows how its kind of data is drawn.

    Attributes:
        inputs: The samples as the classifier takes them.
        places: Which image or pixel each is.
        truths: Each one's class ids, where they are known.
        objects: How many classes a sample shows at once.
    """

    classifier: Classifier
    inputs: Tensor
    places: list[str]
    truths: list[list[int]]
    objects: int = 1

    @abstractmethod
    def list_thumbnails(self) -> Sequence[NDArray[Any]]:
        """Return each sample as a picture."""

    @abstractmethod
    def choose_cover(self, sample: int) -> Tensor | float:
        """Return what takes the place of a part that is hidden from the model."""

    @abstractmethod
    def draw_rebuilt(self, rebuilt: Tensor) -> Figure:
        """Draw the samples beside the decoder's ``(samples, objects, ...)`` output."""

    @abstractmethod
    def draw_variations(self, title: str, rebuilt: Tensor, offsets: NDArray[Any]) -> Figure:
        """Draw the decoder's ``(dimensions, offsets, ...)`` output."""

    def name_classes(self, ids: Sequence[int]) -> str:
        """Return classes in words."""
        names = (spell_drawably(one_line(class_name(i, self.classifier.class_names))) for i in ids)
        return " + ".join(one_line(name, 22) for name in names)

    def describe(self, sample: int, separator: str = "\n") -> str:
        """Say which sample this is, what the model takes it for, and the truth if that differs."""
        answer = sorted(self.classifier.class_ids[index] for index in self.winners[sample])
        truth = sorted(self.truths[sample])
        correction = [f"truly “{self.name_classes(truth)}”"] if truth and truth != answer else []
        return separator.join([self.places[sample], f"“{self.name_classes(answer)}”", *correction])

    @functools.cached_property
    def winners(self) -> Tensor:
        """``(samples, objects)``: the indices of the classes that it finds, the surest first."""
        return self.score(self.inputs).topk(self.objects, dim=1).indices

    @torch.no_grad()
    def score(self, inputs: Tensor) -> Tensor:
        """Score any number of inputs."""
        return torch.cat([self.classifier(batch).scores for batch in inputs.split(_BATCH)])

    def measure_lead(self, inputs: Tensor, winners: Tensor) -> Tensor:
        """Return by how much the first of ``(samples, objects)`` winners beats the best loser."""
        scores, winners = self.score(inputs), winners.expand(len(inputs), -1)
        return scores.gather(1, winners)[:, 0] - scores.scatter(1, winners, 0).amax(dim=1)


class ImageSubject(Subject):
    """Test images, by default one of each class."""

    @classmethod
    def from_task(cls, task: Any, classifier: Any, samples: Sequence[Any], is_own: bool) -> Self:
        """Choose the images to show. Only the labels of the run's own data are trusted."""
        images = (task.test_sets if is_own else task.data.tests).get("test") or task.data.train
        labels = images.labels.reshape(len(images), -1)
        first = labels.min(axis=1) if labels.size else np.arange(len(images))
        indices = [_parse_sample(s, [len(images)], "an image's index")[0] for s in samples]
        indices = indices or _take_turns(first)
        truths = [[classifier.class_ids[k] for k in labels[i]] if is_own else [] for i in indices]
        inputs = unit_range(torch.from_numpy(images.images[indices]))
        places = [f"image {index}" for index in indices]
        return cls(classifier, inputs, places, truths, max(1, labels.shape[1]))

    def list_thumbnails(self) -> Sequence[NDArray[Any]]:
        return [as_rgb(image) for image in self.inputs.numpy()]

    def choose_cover(self, sample: int) -> Tensor:
        """The image's background: its median colour."""
        return self.inputs[sample].flatten(1).median(dim=1).values[:, None, None]

    def draw_rebuilt(self, rebuilt: Tensor) -> Figure:
        rows, count = 1 + self.objects, len(rebuilt)
        size = 1.15 * count + 0.4, 1.15 * rows + 0.9
        with titled_figure("Rebuilt from the winning capsule", *size) as figure:
            grid = figure.subplots(rows, count, squeeze=False)
            for sample, column in enumerate(grid.T):
                images = self.inputs[sample], *rebuilt[sample]
                for axes, image in zip(column, images, strict=True):
                    show(axes, as_rgb(image.numpy()))
                column[0].set_title(self.describe(sample))
            for row, axes in enumerate(grid[:, 0]):
                axes.set_ylabel("rebuilt" if row else "input")
        return figure

    def draw_variations(self, title: str, rebuilt: Tensor, offsets: NDArray[Any]) -> Figure:
        dimensions, steps, _, height, width = rebuilt.shape
        mosaic = as_rgb(rearrange(rebuilt, "dim step c h w -> c (step h) (dim w)").numpy())
        size = 0.55 * dimensions + 0.9, 0.55 * steps * height / width + 0.9
        with titled_figure(title, *size) as figure:
            axes = figure.add_subplot(xlabel="dimension", ylabel="offset")
            show(axes, mosaic, interpolation="antialiased")
            axes.set_xticks(np.arange(0.5, dimensions) * width - 0.5, map(str, range(dimensions)))
            axes.set_yticks(np.arange(0.5, steps) * height - 0.5, [f"{x:+.2f}" for x in offsets])
        return figure


@dataclass(kw_only=True)
class SceneSubject(Subject):
    """Patches around pixels, by default a test pixel of each class.

    Attributes:
        scene: With the bands that the model knows.
        pool: Pixels to average over, about equally many of each class.
    """

    scene: Scene
    pool: Sequence[Pixel]

    @classmethod
    def from_task(cls, task: Any, classifier: Any, samples: Sequence[Any], is_own: bool) -> Self:
        """Choose the pixels to show. Only the labels of the run's own data are trusted."""
        scene, split = as_trained(classifier, task.data), task.split
        if is_own:
            side = split.test if split.test.any() else split.train
            labels, found = task.labels, np.argwhere(side)
            groups = labels[side]
        else:
            labels = np.zeros(scene.shape[:2], int)
            found = draw_sample(scene, labels > 0, False, 0).places
            groups = np.random.default_rng(0).permutation(len(found))  # As if each were a class.
        pool = found[_take_turns(groups, _POOL_PIXELS)].tolist()
        pixels = [_parse_sample(s, scene.shape[:2], "a pixel as ROW,COL") for s in samples]
        pixels = pixels or found[_take_turns(groups)].tolist()
        for row, col in pixels:
            if read_patches(scene, [(row, col)], 1).isnan().all():
                raise InputError(f"--sample {row},{col}: {scene.source} has no data there.")
        inputs = read_patches(scene, pixels, classifier.input_shape[1])
        places = [f"pixel {row},{col}" for row, col in pixels]
        truths = [[int(labels[*pixel])] if labels[*pixel] else [] for pixel in pixels]
        return cls(classifier, inputs, places, truths, scene=scene, pool=pool)

    @functools.cached_property
    def spectra(self) -> NDArray[np.float64]:
        """``(pixels, bands)``: stored spectra from all over the scene, 0 in the bad bands."""
        around = np.zeros(self.scene.shape[:2], bool)
        around[*np.transpose(self.pool)] = True
        found = draw_sample(self.scene, around, False, 0).spectra.astype(float)
        return np.where(self.scene.usable_bands, found, 0)

    def list_thumbnails(self) -> Sequence[NDArray[Any]]:
        bands, _ = BandAxis(self.scene).choose_false_colour()
        return list(stretch_contrast(np.moveaxis(self.inputs.numpy()[:, bands], 1, -1)))

    def choose_cover(self, sample: int) -> float:
        """Missing data, which a scene's model knows what to do with."""
        return torch.nan

    def draw_rebuilt(self, rebuilt: Tensor) -> Figure:
        axis, title = BandAxis(self.scene), "Centre pixels rebuilt from the winning capsule"
        given = self._unmix_centres(self.classifier.features(self.inputs))
        made = self._unmix_centres(rebuilt[:, 0])
        with _spectrum_panels(title, axis, len(made), columns=5, inches=2.2) as figure:
            for sample, axes in enumerate(figure.axes):
                axes.plot(axis.x, axis.spectrum(given[sample]), "0.2", lw=1)
                axes.plot(axis.x, axis.spectrum(made[sample]), BLUE, lw=1)
                axes.set_title(self.describe(sample))
            figure.axes[0].legend(["network's input", "rebuilt"], fontsize=8)
        return figure

    def draw_variations(self, title: str, rebuilt: Tensor, offsets: NDArray[Any]) -> Figure:
        axis, spectra = BandAxis(self.scene), self._unmix_centres(rebuilt)
        colours = ScalarMappable(Normalize(offsets[0], offsets[-1]), "coolwarm")
        with _spectrum_panels(title, axis, len(spectra), columns=4, inches=1.5) as figure:
            for dimension, (axes, own) in enumerate(zip(figure.axes, spectra, strict=True)):
                unmoved = axis.spectrum(own[len(offsets) // 2])
                for colour, spectrum in zip(colours.to_rgba(offsets), own, strict=True):
                    axes.plot(axis.x, axis.spectrum(spectrum) - unmoved, color=colour, lw=0.8)
                axes.set_title(f"dimension {dimension}")
            figure.supylabel("change in the rebuilt centre pixel", fontsize=9)
            figure.colorbar(colours, ax=figure.axes, label="offset", shrink=0.5)
        return figure

    def _unmix_centres(self, features: Tensor) -> NDArray[Any]:
        """Turn (..., features, side, side) into the stored spectra that best fit the centre's."""
        preprocessor: Any = self.classifier.preprocessor
        mean, middle = preprocessor.mean.double().numpy(), features.shape[-1] // 2
        centred, count = self.spectra - mean, preprocessor.components
        components = centred @ preprocessor.projection[:, :count].numpy()
        back = np.linalg.lstsq(components, centred, rcond=1e-6)[0]
        return np.asarray(features[..., :count, middle, middle].numpy() @ back + mean)


def read_patches(scene: Scene, pixels: Iterable[Pixel], side: int) -> Tensor:
    """Return the stored values around pixels, with NaN where there is no data."""
    blocks = [(slice(row, row + 1), slice(col, col + 1)) for row, col in pixels]
    patches = np.stack([read_around(scene, block, side // 2) for block in blocks])
    return torch.from_numpy(patches).permute(0, 3, 1, 2)


@contextmanager
def _spectrum_panels(
    title: str, axis: BandAxis, count: int, columns: int, inches: float
) -> Iterator[Figure]:
    rows, columns = math.ceil(count / columns), min(count, columns)
    with titled_figure(title, 2.4 * columns + 0.8, inches * rows + 0.8) as figure:
        figure.subplots(rows, columns, sharex=True, sharey=True)
        for spare in figure.axes[count:]:
            spare.remove()
        figure.supxlabel(axis.label, fontsize=9)
        yield figure


def _take_turns(labels: NDArray[Any], most: int | None = None) -> list[int]:
    """Draw ``most`` indices at random, class by class in turn; by default one of each class."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turn = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    most = most or min(len(np.unique(labels)), MOST_SHOWN)
    return grouped[np.argsort(turn, kind="stable")][:most].tolist()


def _parse_sample(sample: Sample, sizes: Sequence[int], form: str) -> list[int]:
    """Return a sample's index along axes of these ``sizes``. ``form`` says how one is written."""
    parts = sample.split(",") if isinstance(sample, str) else np.ravel(sample).astype(str)
    numbers = [int(part) if part.strip().isdecimal() else -1 for part in parts]
    if len(numbers) != len(sizes) or min(numbers) < 0 or np.greater_equal(numbers, sizes).any():
        first, last = ",".join("0" * len(sizes)), ",".join(str(size - 1) for size in sizes)
        raise InputError(f"--sample {sample}: give {form}, from {first} to {last}.")
    return numbers


@contextmanager
def titled_figure(title: str, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure that is wide enough for its title, and arranges its own panels."""
    with new_figure(max(width, 6.5), height, "constrained") as figure:
        figure.suptitle(title, fontsize=11)
        yield figure


def show(axes: Axes, picture: NDArray[Any], **options: Any) -> Any:
    """Draw a picture without ticks."""
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.8")
    return axes.imshow(picture, **options)
