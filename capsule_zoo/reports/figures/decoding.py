"""What the decoder makes of the class capsules: reconstructions, and perturbed poses."""

import math
from typing import Any

import numpy as np
import torch
from einops import rearrange
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo.models.network import CapsuleNetwork
from capsule_zoo.reports.bands import BandAxis
from capsule_zoo.reports.figures.canvas import new_figure, show
from capsule_zoo.reports.figures.subject import NotApplicableError, Subject
from capsule_zoo.reports.pages.charts import BLUE
from capsule_zoo.reports.pages.image_exhibits import as_rgb
from capsule_zoo.runs.classifier import SceneClassifier

# The range and step of Figure 4 in Sabour, Frosst and Hinton (2017).
OFFSETS = np.linspace(-0.25, 0.25, 11)
MOST_DIMENSIONS = 32


@torch.no_grad()
def draw_reconstructions(subject: Subject) -> Figure:
    """Each input beside what the decoder rebuilds from the winning capsule alone."""
    network, poses = _poses(subject)
    rebuilt = _decode(network, poses, subject.winners)
    count = len(poses)
    if subject.scene is not None:
        return _rebuilt_spectra(subject, rebuilt[:, 0])
    rows = 1 + subject.objects
    with new_figure(
        "Rebuilt from the winning capsule", 1.15 * count + 0.4, 1.15 * rows + 0.9
    ) as figure:
        grid = figure.subplots(rows, count, squeeze=False)
        for sample, column in enumerate(grid.T):
            for axes, image in zip(column, [subject.inputs[sample], *rebuilt[sample]], strict=True):
                show(axes, as_rgb(image.numpy()))
            column[0].set_title(subject.heading(sample))
        for row, axes in enumerate(grid[:, 0]):
            axes.set_ylabel("rebuilt" if row else "input")
    return figure


@torch.no_grad()
def draw_perturbations(subject: Subject) -> Figure:
    """The first sample, rebuilt as each dimension of its winning pose is moved in turn."""
    network, poses = _poses(subject)
    pose, winner = poses[0], subject.winners[0, 0]
    # The offsets are meant for poses shorter than 1, and grow with one that is longer.
    offsets = OFFSETS * max(1.0, float(pose[winner].norm()))
    shifts = torch.eye(pose.shape[1])[:MOST_DIMENSIONS, None] * pose.new_tensor(offsets)[:, None]
    labels = winner.expand(len(offsets))
    rebuilt = torch.stack([_decode(network, pose + shift[:, None], labels) for shift in shifts])
    title = f"Moving one dimension of the winning pose at a time ({subject.heading(0, ', ')})"
    if subject.scene is not None:
        return _perturbed_spectra(subject, rebuilt, offsets, title)
    dimensions, steps, _, height, width = rebuilt.shape
    mosaic = as_rgb(rearrange(rebuilt, "dim step c h w -> c (step h) (dim w)").numpy())
    with new_figure(title, 0.55 * dimensions + 0.9, 0.55 * steps * height / width + 0.9) as figure:
        axes = figure.subplots()
        show(axes, mosaic, interpolation="antialiased")
        axes.set_xticks((np.arange(dimensions) + 0.5) * width - 0.5, map(str, range(dimensions)))
        axes.set_yticks((np.arange(steps) + 0.5) * height - 0.5, [f"{x:+.2f}" for x in offsets])
        axes.set(xlabel="dimension", ylabel="offset")
    return figure


def _rebuilt_spectra(subject: Subject, rebuilt: Tensor) -> Figure:
    assert subject.scene is not None
    axis, count = BandAxis(subject.scene), len(rebuilt)
    features = subject.classifier.preprocessor(subject.inputs)
    given, made = _centre_spectra(subject, torch.stack([features, rebuilt]))
    with new_figure("Centre pixels rebuilt from the winning capsule", *_size(count, 5)) as figure:
        for sample, axes in enumerate(_panels(figure, count, 5, axis.label)):
            axes.plot(axis.x, axis.spectrum(given[sample]), "0.2", lw=1, label="network's input")
            axes.plot(axis.x, axis.spectrum(made[sample]), BLUE, lw=1, label="rebuilt")
            axes.set_title(subject.heading(sample))
        figure.axes[0].legend(fontsize=8)
    return figure


def _perturbed_spectra(
    subject: Subject, rebuilt: Tensor, offsets: NDArray[Any], title: str
) -> Figure:
    assert subject.scene is not None
    axis, spectra = BandAxis(subject.scene), _centre_spectra(subject, rebuilt)
    colours = ScalarMappable(Normalize(offsets[0], offsets[-1]), colormaps["coolwarm"])
    with new_figure(title, *_size(len(spectra), 4, 1.5)) as figure:
        panels = _panels(figure, len(spectra), 4, axis.label)
        for dimension, (axes, own) in enumerate(zip(panels, spectra, strict=True)):
            unmoved = axis.spectrum(own[len(offsets) // 2])
            for colour, spectrum in zip(colours.to_rgba(offsets), own, strict=True):
                axes.plot(axis.x, axis.spectrum(spectrum) - unmoved, color=colour, lw=0.8)
            axes.set_title(f"dimension {dimension}")
        figure.supylabel("change in the rebuilt centre pixel", fontsize=9)
        figure.colorbar(colours, ax=panels, label="offset", shrink=0.5)
    return figure


def _centre_spectra(subject: Subject, features: Tensor) -> NDArray[Any]:
    """Turn (..., features, side, side) into the stored spectra that best fit the centre's."""
    assert isinstance(subject.classifier, SceneClassifier)
    preprocessor = subject.classifier.preprocessor
    mean = preprocessor.mean.double().numpy()
    centred = subject.spectra - mean
    back = np.linalg.lstsq(centred @ preprocessor.projection.numpy(), centred, rcond=1e-6)[0]
    middle = features.shape[-1] // 2
    return np.asarray(features[..., middle, middle].numpy() @ back + mean)


def _size(count: int, columns: int, row_inches: float = 2.2) -> tuple[float, float]:
    return 2.4 * min(count, columns) + 0.8, row_inches * math.ceil(count / columns) + 0.8


def _panels(figure: Figure, count: int, columns: int, x_label: str) -> list[Any]:
    shape = math.ceil(count / columns), min(count, columns)
    panels = list(figure.subplots(*shape, sharex=True, sharey=True, squeeze=False).flat)
    for spare in panels[count:]:
        spare.remove()
    figure.supxlabel(x_label, fontsize=9)
    return panels[:count]


def _poses(subject: Subject) -> tuple[CapsuleNetwork, Tensor]:
    network, poses = subject.classifier.network, subject.classifier(subject.inputs).poses
    if poses is None:
        raise NotApplicableError("The model has no capsules.")
    if not isinstance(network, CapsuleNetwork):
        raise NotApplicableError("The model is no CapsuleNetwork, so its decoder cannot be driven.")
    return network, poses


def _decode(network: CapsuleNetwork, poses: Tensor, labels: Tensor) -> Tensor:
    if (rebuilt := network.decode(poses, labels)) is None:
        raise NotApplicableError("The model has no decoder. Train it with --decoder mlp.")
    return rebuilt
