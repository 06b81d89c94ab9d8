"""Which parts of an input speak for the class that wins."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

from capsule_zoo.reports.figures.couplings import record_routing
from capsule_zoo.reports.figures.subject import NotApplicableError, Subject, show, titled_figure

_COVERS_PER_SIDE = 7


def draw_votes(subject: Subject) -> Figure:
    """Each input, what covering its parts costs the winner, and its capsules' votes by place."""
    if subject.inputs.shape[2:] == (1, 1):
        raise NotApplicableError("The model reads a single pixel, so its input has no parts.")
    samples = range(len(subject.inputs))
    rows = {"lead lost\nif covered": [measure_lead_lost(subject, sample) for sample in samples]}
    with suppress(NotApplicableError):
        rows["capsules' votes\nby position"] = [map_votes(subject, s) for s in samples]
    title = "What speaks for the winner (red) and against it (blue)"
    with titled_figure(title, 1.3 * len(samples) + 0.6, 1.5 * len(rows) + 2.2) as figure:
        grid = figure.subplots(1 + len(rows), len(samples), squeeze=False)
        for sample, (axes, picture) in enumerate(
            zip(grid[0], subject.list_thumbnails(), strict=True)
        ):
            show(axes, picture)
            axes.set_title(subject.describe(sample), fontsize=8)
        grid[0, 0].set_ylabel("input")
        for row, (label, maps) in zip(grid[1:], rows.items(), strict=True):
            row[0].set_ylabel(label)
            for axes, values in zip(row, maps, strict=True):
                peak = float(np.abs(values).max())
                show(axes, values, cmap="RdBu_r", vmin=-peak or -1, vmax=peak or 1)
                axes.set_xlabel(f"±{peak:.2g}", fontsize=8, labelpad=2)
    return figure


def measure_lead_lost(subject: Subject, sample: int) -> NDArray[Any]:
    """Return, by pixel, the mean fall in the winner's lead under the squares that cover it."""
    original, winners = subject.inputs[sample], subject.winners[sample, None]
    before = subject.measure_lead(original[None], winners)
    every_rows, every_cols = map(_list_covers, original.shape[1:])
    total, count = np.zeros((2, *original.shape[1:]))
    for rows in every_rows:
        covered = torch.stack([original] * len(every_cols))
        for image, cols in zip(covered, every_cols, strict=True):
            image[:, rows, cols] = subject.choose_cover(sample)
        falls = before - subject.measure_lead(covered, winners)
        for cols, fall in zip(every_cols, falls.tolist(), strict=True):
            total[rows, cols] += fall
            count[rows, cols] += 1
    return np.asarray(total / count)


def map_votes(subject: Subject, sample: int) -> NDArray[Any]:
    """Sum coupling x vote for the winner over the capsules at each position of their grid."""
    routing = record_routing(subject, sample)
    if routing.grid is None or routing.grid == (1, 1):
        raise NotApplicableError("The children of the class capsules lie on no grid.")
    couplings = [*routing.couplings.values()][-1][:, subject.winners[sample, 0]]
    return np.asarray((couplings * routing.support).reshape(-1, *routing.grid).sum(axis=0))


def _list_covers(length: int) -> list[slice]:
    """Return runs that overlap by about half and reach both ends."""
    side = math.ceil(length / _COVERS_PER_SIDE)
    count = math.ceil((length - side) / math.ceil(side / 2)) + 1
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    return [slice(start, start + side) for start in starts]
