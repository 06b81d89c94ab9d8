"""A scene's pixels as the subject of figures."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.maps.colours import BLUE
from capsule_zoo.reports.bands import BandAxis, stretch_contrast
from capsule_zoo.reports.figures import subject as base
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.runs.mapping import as_trained
from capsule_zoo.runs.tasks.scenes import SceneTask
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import read_around

POOL_PIXELS = 128
_DRAWS_FOR_DATA = 4096

Pixel = Sequence[int]


@dataclass(kw_only=True)
class SceneSubject(base.Subject):
    """Patches around pixels, by default a test pixel of each class.

    Attributes:
        scene: With the bands that the model knows.
        pool: Pixels to average over, about equally many of each class.
    """

    scene: Scene
    pool: Sequence[Pixel]

    @classmethod
    def from_task(
        cls,
        task: SceneTask,
        classifier: SceneClassifier,
        samples: Sequence[base.Sample],
        is_own: bool,
    ) -> "SceneSubject":
        """Choose the pixels to show. Only the labels of the run's own data are trusted."""
        scene, split = as_trained(classifier, task.data), task.split
        if is_own:
            side = split.test if split.test.any() else split.train
            pool = np.argwhere(side)[base.order_by_turns(task.labels[side])[:POOL_PIXELS]].tolist()
            count = min(len(np.unique(task.labels[side])), base.MOST_SHOWN)
        else:
            pool, count = _draw_pixels_with_data(scene), base.MOST_SHOWN
        pixels = [base.parse_sample(s, scene.shape[:2], "a pixel as ROW,COL") for s in samples]
        for sample, pixel in zip(samples, pixels, strict=True):
            if not _has_data(scene, pixel):
                raise InputError(f"--sample {sample}: {scene.source} has no data there.")
        pixels = pixels or pool[:count]
        ids = [int(task.labels[row, col]) if is_own else 0 for row, col in pixels]
        inputs = read_patches(scene, pixels, classifier.input_shape[1])
        places = [f"pixel {row},{col}" for row, col in pixels]
        return cls(
            classifier, inputs, places, [[i] if i else [] for i in ids], scene=scene, pool=pool
        )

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
        given, made = map(
            self._unmix_centres, (self.classifier.features(self.inputs), rebuilt[:, 0])
        )
        with _spectrum_panels(title, axis, len(made), columns=5, inches=2.2) as figure:
            for sample, axes in enumerate(figure.axes):
                axes.plot(
                    axis.x, axis.spectrum(given[sample]), "0.2", lw=1, label="network's input"
                )
                axes.plot(axis.x, axis.spectrum(made[sample]), BLUE, lw=1, label="rebuilt")
                axes.set_title(self.describe(sample))
            figure.axes[0].legend(fontsize=8)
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
        centred = self.spectra - mean
        back = np.linalg.lstsq(centred @ preprocessor.projection.numpy(), centred, rcond=1e-6)[0]
        return np.asarray(features[..., middle, middle].numpy() @ back + mean)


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
    with base.titled_figure(title, 2.4 * columns + 0.8, inches * rows + 0.8) as figure:
        figure.subplots(rows, columns, sharex=True, sharey=True)
        for spare in figure.axes[count:]:
            spare.remove()
        figure.supxlabel(axis.label, fontsize=9)
        yield figure


def _has_data(scene: Scene, pixel: Pixel) -> bool:
    return bool(read_patches(scene, [pixel], 1).isfinite().any())


def _draw_pixels_with_data(scene: Scene) -> list[Pixel]:
    rows, cols, _ = scene.shape
    drawn = np.random.default_rng(0).choice(rows * cols, min(rows * cols, _DRAWS_FOR_DATA), False)
    pixels = (divmod(place, cols) for place in drawn.tolist())
    if found := list(itertools.islice((p for p in pixels if _has_data(scene, p)), POOL_PIXELS)):
        return list(found)
    raise InputError(
        f"{scene.source}: none of {len(drawn):,} pixels drawn from it has data. Check its "
        "no-data value with `capsule-zoo inspect`, or crop it to the part that has data."
    )
