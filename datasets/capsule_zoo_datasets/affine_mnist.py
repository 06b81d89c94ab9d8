"""Robustness to affine distortions that training never showed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.images import Batch, ImageData, ImageSet
from capsule_zoo.images.samples import place_randomly, unit_range, warp
from capsule_zoo_datasets.mnist import MNIST

_SIDE = 40
_ROTATION = math.radians(20)
_SHEAR = 0.2
_SCALE = 0.2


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
            return place_randomly(digits, _SIDE, generator)

        tests = {
            "test": draw(mnist.tests["test"], lambda digits: _distort(digits, generator)),
            "translated": draw(mnist.tests["test"], shift),
        }
        train = draw(mnist.train, shift)
        train.originals, train.redraw = mnist.train.images, _redraw
        return ImageData(train, tests, mnist.class_ids, mnist.class_names, "affine-mnist")


def _redraw(digits: Tensor, labels: Tensor) -> Callable[[Tensor], Batch]:
    return lambda rows: Batch(unit_range(place_randomly(digits[rows], _SIDE)), labels[rows])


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
    low = moved.masked_fill(blank, _SIDE).amin(dim=-1)
    high = moved.masked_fill(blank, -_SIDE).amax(dim=-1)
    # Interpolation spreads a pixel's ink as far as its neighbours' centres.
    room = ((_SIDE + 1 - (high - low)) / 2 - matrices.abs().sum(dim=-1)).clamp(min=0)
    offsets = room * luck[:, 4:] - (high + low) / 2

    canvas = F.pad(unit_range(digits), [(_SIDE - digits.shape[-1]) // 2] * 4)
    return (255 * warp(canvas, matrices, offsets)).round().byte()
