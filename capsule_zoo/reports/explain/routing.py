"""How the class capsules' children are routed, and which parts of an input speak for the winner."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch.nn import functional as F

from capsule_zoo.maps.colours import BLUE
from capsule_zoo.models.summary import list_routed_layers
from capsule_zoo.reports.explain.subjects import NotApplicableError, Subject, show, titled_figure

MOST_PASSES, MOST_CHILDREN, MOST_CLASSES = 6, 48, 16
_COVERS_PER_SIDE = 7


@dataclass
class Routing:
    """What the last capsule layer did with one sample.

    Attributes:
        couplings: ``(child, class)`` under a title for each pass. The last made the output.
        support: ``(child,)``: each vote for the winner, measured along the winner's final pose.
        activation: ``(child,)``.
        grid: The rows and columns that the children lie on, if they do.
    """

    couplings: dict[str, NDArray[Any]]
    support: NDArray[Any]
    activation: NDArray[Any]
    grid: tuple[int, int] | None


@torch.no_grad()
def record_routing(subject: Subject, sample: int) -> Routing:
    """Run one sample, and keep what the routing to the classes did."""
    classes = len(subject.classifier.class_ids)
    layers = list_routed_layers(subject.classifier)
    if not layers:
        raise NotApplicableError("The model has no capsules.")
    with layers[-1].recording() as record:
        subject.classifier(subject.inputs[sample, None])
    votes, routed, children = record.votes, record.routed, record.inputs
    if votes is None or routed is None or children is None or votes.shape[2] != classes:
        raise NotApplicableError("The model's last capsule layer has no capsule for each class.")
    found = {f"pass {number}": couplings for number, couplings in enumerate(record.passes, 1)}
    found = {title: value for title, value in found.items() if value.shape == votes.shape[:3]}
    used = routed.couplings
    if used is not None and not (found and torch.equal([*found.values()][-1].to(used), used)):
        found["as used" if found else "last pass (the routing shows no others)"] = used
    if not found:
        raise NotApplicableError("The routing neither returns couplings nor calls compete().")
    winner = subject.winners[sample, 0]
    direction = F.normalize(routed.pose[:, winner], dim=-1)
    return Routing(
        {k: v.expand(votes.shape[:3]).reshape(-1, classes).numpy() for k, v in found.items()},
        torch.einsum("bid,bd->bi", votes[:, :, winner], direction).flatten().numpy(),
        children.activation.flatten().numpy(),
        children.grid,
    )


def draw_couplings(subject: Subject) -> Figure:
    """The first sample's couplings in each pass, and how they follow agreement with the winner."""
    routing, winner = record_routing(subject, 0), int(subject.winners[0, 0])
    titles = list(routing.couplings)
    kept = np.linspace(0, len(titles) - 1, min(len(titles), MOST_PASSES)).round().astype(int)
    passes = {titles[index]: routing.couplings[titles[index]] for index in kept}
    children = np.argsort(-routing.activation, kind="stable")[:MOST_CHILDREN]
    children = children[np.argsort(-routing.support[children], kind="stable")]
    classes = np.argsort(-subject.score(subject.inputs[:1])[0].numpy(), kind="stable")
    classes = classes[:MOST_CLASSES]
    maps = np.stack([couplings[np.ix_(children, classes)].T for couplings in passes.values()])
    # Couplings often differ by a few percent only, which a scale from zero would hide.
    limits = {"vmin": maps.min() if np.ptp(maps) else 0, "vmax": maps.max()}
    dot_area = np.clip(2000 / len(routing.support), 6, 30)

    title = f"Couplings to the classes ({subject.describe(0, ', ')})"
    with titled_figure(title, 3.1 * len(passes) + 2, 6.2) as figure:
        upper, lower = figure.subplots(2, len(passes), sharey="row", squeeze=False)
        for column, (name, couplings) in enumerate(passes.items()):
            image = show(upper[column], maps[column], cmap="Blues", aspect="auto", **limits)
            upper[column].set_title(name)
            upper[column].set_xlabel(f"the {len(children)} most active children")
            to_winner = couplings[:, winner]
            lower[column].scatter(routing.support, to_winner, dot_area, BLUE, alpha=0.6, lw=0)
            lower[column].set_xlabel("each child's vote along the winner's pose")
            lower[column].locator_params("x", nbins=5)
        names = [subject.name_classes([subject.classifier.class_ids[index]]) for index in classes]
        upper[0].set_yticks(range(len(classes)), names)
        upper[0].set_ylabel("classes, by score")
        lower[0].set_ylabel("its coupling to the winner")
        figure.colorbar(image, ax=upper, label="coupling", pad=0.02)
    return figure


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
        for sample, picture in enumerate(subject.list_thumbnails()):
            show(grid[0, sample], picture)
            grid[0, sample].set_title(subject.describe(sample), fontsize=8)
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
