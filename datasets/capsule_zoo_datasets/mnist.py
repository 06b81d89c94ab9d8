"""MNIST, the clothes in its format, and the protocols that overlap or distort its digits."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo import InputError
from capsule_zoo.images import Batch, ImageData, ImageSet
from capsule_zoo.images.samples import place_randomly, unit_range, warp
from capsule_zoo_datasets.download import CLASSES, DownloadedDataset
from capsule_zoo_datasets.idx import read_labelled

_PAIR_SIDE = 36
_MOST_TEST_PAIRS = 100
_AFFINE_SIDE = 40
_ROTATION = math.radians(20)
_SHEAR = 0.2
_SCALE = 0.2


class MNIST(DownloadedDataset):
    """Handwritten digits, 28x28: 60,000 to train on and 10,000 to test.

    By Y. LeCun, C. Cortes and C. J. C. Burges, from NIST Special Databases 1 and 3.
    """

    name = "mnist"

    def load(self) -> ImageData:
        paths, names = self.fetch(), dict(enumerate(CLASSES[self.name]))
        parts = (read_labelled(paths[at], paths[at + 1], (28, 28), len(names)) for at in (0, 2))
        train, test = (ImageSet(images[:, None], labels) for images, labels in parts)
        return ImageData(train, {"test": test}, tuple(names), names, self.name)


class FashionMNIST(MNIST):
    """Ten kinds of clothing, 28x28: 60,000 to train on and 10,000 to test.

    By H. Xiao, K. Rasul and R. Vollgraf of Zalando Research (2017), arXiv:1708.07747.
    """

    name = "fashion-mnist"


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
        train.originals, train.redraw = mnist.train.images, _redraw_pairs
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
        placed = place_randomly(self.digits[pairs.flatten()], _PAIR_SIDE, generator)
        apart = placed.unflatten(0, (-1, 2))
        first, second = apart.unbind(dim=1)
        return first + second.minimum(255 - first), self.labels[pairs], apart


def _draw_fixed_pairs(digits: ImageSet, rounds: int, *, seed: int) -> ImageSet:
    pairing = _Pairing(torch.from_numpy(digits.images), torch.from_numpy(digits.labels))
    generator = torch.Generator().manual_seed(seed)
    pieces = torch.arange(len(digits)).repeat(rounds).split(10_000)
    images, labels = zip(*(pairing.draw(piece, generator)[:2] for piece in pieces), strict=True)
    return ImageSet(torch.cat(images).numpy(), torch.cat(labels).numpy())


def _redraw_pairs(digits: Tensor, labels: Tensor) -> Callable[[Tensor], Batch]:
    pairing = _Pairing(digits, labels[:, 0].contiguous())

    def batch(indices: Tensor) -> Batch:
        images, both, apart = pairing.draw(indices)
        return Batch(unit_range(images), both, unit_range(apart))

    return batch


class AffineMNIST(MNIST):
    """Train on MNIST digits that are only shifted on 40x40, and test on distorted ones.

    ``test`` holds each test digit rotated by up to 20 degrees, sheared by up to 0.2, scaled by 0.8
    to 1.2 along each axis, and put anywhere that keeps it in the frame. ``translated`` holds it
    only shifted, as in training. The protocol of Sabour, Frosst and Hinton (2017),
    arXiv:1710.09829, section 5.2. The test set is made here and is affNIST-like: it is not
    T. Tieleman's affNIST, and its ranges are unverified against that.
    """

    def load(self) -> ImageData:
        mnist, generator = super().load(), torch.Generator().manual_seed(0)

        def draw(digits: ImageSet, change: Callable[[Tensor], Tensor]) -> ImageSet:
            pieces = torch.from_numpy(digits.images).split(1000)
            return ImageSet(torch.cat([change(piece) for piece in pieces]).numpy(), digits.labels)

        def shift(digits: Tensor) -> Tensor:
            return place_randomly(digits, _AFFINE_SIDE, generator)

        tests = {
            "test": draw(mnist.tests["test"], lambda digits: _distort(digits, generator)),
            "translated": draw(mnist.tests["test"], shift),
        }
        train = draw(mnist.train, shift)
        train.originals, train.redraw = mnist.train.images, _redraw_shifts
        return ImageData(train, tests, mnist.class_ids, mnist.class_names, "affine-mnist")


def _redraw_shifts(digits: Tensor, labels: Tensor) -> Callable[[Tensor], Batch]:
    return lambda rows: Batch(unit_range(place_randomly(digits[rows], _AFFINE_SIDE)), labels[rows])


def _distort(digits: Tensor, generator: torch.Generator) -> Tensor:
    luck = 2 * torch.rand(len(digits), 6, generator=generator) - 1
    angle, shear, sizes = _ROTATION * luck[:, 0], _SHEAR * luck[:, 1], 1 + _SCALE * luck[:, 2:4]
    turns = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1)
    slants = torch.eye(2).repeat(len(digits), 1, 1)
    slants[:, 0, 1] = shear
    matrices = sizes[..., None] * slants @ turns.unflatten(1, (2, 2))

    steps = torch.arange(digits.shape[-1]) - (digits.shape[-1] - 1) / 2
    moved = matrices @ torch.cartesian_prod(steps, steps).flip(1).T
    blank = digits.flatten(2) == 0
    low = moved.masked_fill(blank, _AFFINE_SIDE).amin(dim=-1)
    high = moved.masked_fill(blank, -_AFFINE_SIDE).amax(dim=-1)
    # Interpolation spreads a pixel's ink as far as its neighbours' centres.
    room = ((_AFFINE_SIDE + 1 - (high - low)) / 2 - matrices.abs().sum(dim=-1)).clamp(min=0)
    offsets = room * luck[:, 4:] - (high + low) / 2

    canvas = F.pad(unit_range(digits), [(_AFFINE_SIDE - digits.shape[-1]) // 2] * 4)
    return (255 * warp(canvas, matrices, offsets)).round().byte()
