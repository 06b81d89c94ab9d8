"""Images as the subject of figures."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from einops import rearrange
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo.images.samples import unit_range
from capsule_zoo.reports.figures import subject as base
from capsule_zoo.reports.pages.image_exhibits import as_rgb


class ImageSubject(base.Subject):
    """Test images, by default one of each class."""

    @classmethod
    def from_task(cls, task: Any, classifier: Any, samples: Sequence[Any], is_own: bool) -> Self:
        """Choose the images to show. Only the labels of the run's own data are trusted."""
        images = (task.test_sets if is_own else task.data.tests).get("test") or task.data.train
        labels = images.labels.reshape(len(images), -1)
        first = labels.min(axis=1) if labels.size else np.arange(len(images))
        indices = [base.parse_sample(s, [len(images)], "an image's index")[0] for s in samples]
        indices = indices or base.take_turns(first)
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
        with base.titled_figure("Rebuilt from the winning capsule", *size) as figure:
            grid = figure.subplots(rows, count, squeeze=False)
            for sample, column in enumerate(grid.T):
                images = self.inputs[sample], *rebuilt[sample]
                for axes, image in zip(column, images, strict=True):
                    base.show(axes, as_rgb(image.numpy()))
                column[0].set_title(self.describe(sample))
            for row, axes in enumerate(grid[:, 0]):
                axes.set_ylabel("rebuilt" if row else "input")
        return figure

    def draw_variations(self, title: str, rebuilt: Tensor, offsets: NDArray[Any]) -> Figure:
        dimensions, steps, _, height, width = rebuilt.shape
        mosaic = as_rgb(rearrange(rebuilt, "dim step c h w -> c (step h) (dim w)").numpy())
        size = 0.55 * dimensions + 0.9, 0.55 * steps * height / width + 0.9
        with base.titled_figure(title, *size) as figure:
            axes = figure.add_subplot(xlabel="dimension", ylabel="offset")
            base.show(axes, mosaic, interpolation="antialiased")
            axes.set_xticks(np.arange(0.5, dimensions) * width - 0.5, map(str, range(dimensions)))
            axes.set_yticks(np.arange(0.5, steps) * height - 0.5, [f"{x:+.2f}" for x in offsets])
        return figure
