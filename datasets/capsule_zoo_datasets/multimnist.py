"""Pairs of overlapping digits."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from capsule_zoo import InputError
from capsule_zoo.images import Batch, ImageData, ImageSet
from capsule_zoo.images.samples import place_randomly, unit_range
from capsule_zoo_datasets.mnist import MNIST

_SIDE = 36
_MOST_TEST_PAIRS = 100


class MultiMNIST(MNIST):
    """Two MNIST digits of different classes, each shifted by up to 4 pixels, added on 36x36.

    A prediction is right only if its two highest scores are exactly the two classes. Training
    draws a new partner and new shifts for a digit each time; the test images are fixed. The
    protocol of Sabour, Frosst and Hinton (2017), arXiv:1710.09829, section 6.

    Args:
        test_pairs: The test images made from each test digit. The paper makes 1,000.
    """

    def __init__(self, data_dir: Path | None = None, *, test_pairs: int = 1) -> None:
        super().__init__(data_dir)
        if not 1 <= test_pairs <= _MOST_TEST_PAIRS:
            raise ValueError(f"test_pairs must be from 1 to {_MOST_TEST_PAIRS}, got {test_pairs}.")
        self.test_pairs = test_pairs

    def load(self) -> ImageData:
        mnist = super().load()
        if any(len(set(part.labels.tolist())) < 2 for part in (mnist.train, mnist.tests["test"])):
            raise InputError("multimnist: pairs need digits of two classes. Use MNIST's own files.")
        train = _draw_fixed_pairs(mnist.train, 1, seed=0)
        train.originals, train.redraw = mnist.train.images, _redraw
        test = _draw_fixed_pairs(mnist.tests["test"], self.test_pairs, seed=1)
        return ImageData(train, {"test": test}, mnist.class_ids, mnist.class_names, "multimnist")


class _Pairing:
    """Gives digits a partner, drawn evenly from all those of other classes."""

    def __init__(self, digits: Tensor, labels: Tensor) -> None:
        self.digits, self.labels = digits, labels
        ordered, self.by_class = labels.sort(stable=True)
        self.class_start = torch.searchsorted(ordered, labels)
        self.class_size = torch.searchsorted(ordered, labels, right=True) - self.class_start

    def draw(
        self, indices: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sums, the labels with each digit's own first, and the two digits apart."""
        start, size = self.class_start[indices], self.class_size[indices]
        luck = torch.randint(1 << 40, indices.shape, generator=generator, device=indices.device)
        rank = luck % (len(self.labels) - size)
        pairs = torch.stack([indices, self.by_class[rank + size * (rank >= start)]], dim=1)
        apart = place_randomly(self.digits[pairs.flatten()], _SIDE, generator).unflatten(0, (-1, 2))
        first, second = apart.unbind(dim=1)
        return first + second.minimum(255 - first), self.labels[pairs], apart


def _draw_fixed_pairs(digits: ImageSet, rounds: int, *, seed: int) -> ImageSet:
    pairing = _Pairing(torch.from_numpy(digits.images), torch.from_numpy(digits.labels))
    generator = torch.Generator().manual_seed(seed)
    pieces = torch.arange(len(digits)).repeat(rounds).split(10_000)
    images, labels = zip(*(pairing.draw(piece, generator)[:2] for piece in pieces), strict=True)
    return ImageSet(torch.cat(images).numpy(), torch.cat(labels).numpy())


def _redraw(digits: Tensor, labels: Tensor) -> Callable[[Tensor], Batch]:
    pairing = _Pairing(digits, labels[:, 0].contiguous())

    def batch(indices: Tensor) -> Batch:
        images, both, apart = pairing.draw(indices)
        return Batch(unit_range(images), both, unit_range(apart))

    return batch
