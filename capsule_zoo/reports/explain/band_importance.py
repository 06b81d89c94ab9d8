"""Which wavelengths a scene's model cannot do without."""

import math
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from capsule_zoo.maps.colours import BLUE
from capsule_zoo.reports.bands import BandAxis
from capsule_zoo.reports.explain.subjects import (
    NotApplicableError,
    SceneSubject,
    Subject,
    read_patches,
    titled_figure,
)

GROUPS = 16
_RIDGE = 1e-6
_PIXELS_AT_ONCE = 16


def draw_band_importance(subject: Subject) -> Figure:
    """What the winner's lead loses as each group of neighbouring bands is withheld."""
    if not isinstance(subject, SceneSubject):
        raise NotApplicableError("The model was trained on images, which have no spectrum.")
    axis = BandAxis(subject.scene)
    size = math.ceil(len(axis.order) / GROUPS)
    groups = [g for run in axis.stretches for g in np.array_split(run, math.ceil(len(run) / size))]
    falls = measure_lead_lost(subject, groups)
    mean, error = falls.mean(axis=1), falls.std(axis=1) / math.sqrt(max(1, falls.shape[1] - 1))
    starts, ends = (axis.places[[group[end] for group in groups]] for end in (0, -1))
    spacing = np.median(np.diff(axis.places[axis.order])) if len(axis.order) > 1 else 1
    title = "Band importance: what the other bands cannot make up for"
    with titled_figure(title, 9, 5) as figure:
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        widths = ends - starts + 0.7 * spacing
        upper.bar((starts + ends) / 2, mean, widths, yerr=error, color=BLUE, ecolor="0.2")
        upper.axhline(0, color="0.2", lw=0.8)
        upper.set_title(f"mean and standard error over {falls.shape[1]} pixels")
        upper.set_ylabel("fall in the winner's lead")
        lower.plot(axis.x, axis.spectrum(subject.spectra.mean(axis=0)), "0.3", lw=1)
        lower.set(xlabel=axis.label, ylabel="mean spectrum")
    return figure


def measure_lead_lost(subject: SceneSubject, groups: list[NDArray[Any]]) -> NDArray[Any]:
    """Return (groups, pixels): the fall when a group is replaced by its best linear estimate.

    Shuffling or blanking a group would make spectra that no sensor gives. Whitening magnifies
    those, so every group would seem vital.
    """
    mean, spread = subject.spectra.mean(axis=0), subject.spectra.std(axis=0)
    spread[spread == 0] = 1
    standard = (subject.spectra - mean) / spread
    precision = np.linalg.inv(standard.T @ standard / len(standard) + _RIDGE * np.eye(len(mean)))
    # Each maps a centred spectrum to the part of a group that the other bands do not predict.
    residuals = [
        np.linalg.solve(precision[np.ix_(g, g)], precision[g]) * spread[g, None] / spread
        for g in groups
    ]
    falls = []
    for start in range(0, len(subject.pool), _PIXELS_AT_ONCE):
        pixels = subject.pool[start : start + _PIXELS_AT_ONCE]
        stored = read_patches(subject.scene, pixels, subject.classifier.input_shape[1])
        winners = subject.score(stored).argmax(dim=1, keepdim=True)
        centred = (stored.permute(0, 2, 3, 1) - stored.new_tensor(mean)).nan_to_num()
        centred = centred * torch.tensor(subject.scene.usable_bands)
        after = []
        for group, residual in zip(groups, residuals, strict=True):
            changed = stored.clone()
            changed.permute(0, 2, 3, 1)[..., group] -= centred @ stored.new_tensor(residual.T)
            after.append(subject.measure_lead(changed, winners))
        falls.append(subject.measure_lead(stored, winners) - torch.stack(after))
    return torch.cat(falls, dim=1).numpy()
