"""A scene's pixels as the subject of figures."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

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
from capsule_zoo.runs.mapping import as_trained
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import read_around

POOL_PIXELS = 128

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
        pool = found[base.take_turns(groups, POOL_PIXELS)].tolist()
        pixels = [base.parse_sample(s, scene.shape[:2], "a pixel as ROW,COL") for s in samples]
        pixels = pixels or found[base.take_turns(groups)].tolist()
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
    with base.titled_figure(title, 2.4 * columns + 0.8, inches * rows + 0.8) as figure:
        figure.subplots(rows, columns, sharex=True, sharey=True)
        for spare in figure.axes[count:]:
            spare.remove()
        figure.supxlabel(axis.label, fontsize=9)
        yield figure
