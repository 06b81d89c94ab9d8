"""What is explained: a saved model, and the samples of its data that the figures show."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.text import class_name, one_line
from capsule_zoo.maps.canvas import new_figure
from capsule_zoo.runs.classifier import Classifier

MOST_SHOWN = 10
_BATCH = 32

Sample = int | str | Sequence[int]
"""A test image's index, or a pixel as ``(row, col)`` or ``"row,col"``; all count from 0."""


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
        return " + ".join(one_line(class_name(i, self.classifier.class_names), 22) for i in ids)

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


def take_turns(labels: NDArray[Any], most: int | None = None) -> list[int]:
    """Draw ``most`` indices at random, class by class in turn; by default one of each class."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turn = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    most = most or min(len(np.unique(labels)), MOST_SHOWN)
    return grouped[np.argsort(turn, kind="stable")][:most].tolist()


def parse_sample(sample: Sample, sizes: Sequence[int], form: str) -> list[int]:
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
