"""Synthetic toys made of ellipsoids, rendered from smallNORB's viewpoints."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo_datasets.viewpoints import ViewpointDataset

# A part is its centre and its three radii, along (forward, left, up). One that is off the middle
# has a twin on the other side.
_TOYS = {
    "animal": [
        (0, 0, 0.1, 0.5, 0.2, 0.2),
        (0.55, 0, 0.4, 0.2, 0.13, 0.15),
        (0.32, 0.16, -0.25, 0.08, 0.08, 0.35),
        (-0.32, 0.16, -0.25, 0.08, 0.08, 0.35),
    ],
    "human": [
        (0, 0, 0.2, 0.16, 0.24, 0.36),
        (0, 0, 0.66, 0.16, 0.15, 0.16),
        (0.15, 0.33, 0.3, 0.28, 0.08, 0.09),
        (0, 0.14, -0.4, 0.1, 0.1, 0.42),
    ],
    "plane": [
        (0, 0, 0, 0.75, 0.14, 0.14),
        (0.1, 0, 0, 0.18, 0.7, 0.05),
        (-0.6, 0, 0.2, 0.12, 0.05, 0.22),
        (0.25, 0.35, -0.1, 0.16, 0.08, 0.08),
    ],
    "truck": [
        (-0.2, 0, 0.15, 0.48, 0.28, 0.3),
        (0.48, 0, 0.05, 0.2, 0.25, 0.25),
        (0.45, 0.3, -0.25, 0.16, 0.07, 0.16),
        (-0.4, 0.3, -0.25, 0.16, 0.07, 0.16),
    ],
    "car": [
        (0, 0, 0, 0.7, 0.3, 0.17),
        (-0.08, 0, 0.18, 0.3, 0.22, 0.18),
        (0.4, 0.3, -0.15, 0.15, 0.07, 0.15),
        (-0.4, 0.3, -0.15, 0.15, 0.07, 0.15),
    ],
}
_SIDE, _AZIMUTHS, _ELEVATIONS, _LIGHTS = 32, 18, 9, 6
_ELEVATIONS_PER_AZIMUTH = 3
_PART_SHIFT, _PART_STRETCH, _TOY_STRETCH = 0.06, 0.25, 0.15
_MOST_INSTANCES = 1000


class SyntheticToys(ViewpointDataset):
    """Synthetic: five kinds of rendered toy at 32x32, with smallNORB's factors. Needs no download.

    An instance is its category's ellipsoids, each moved and stretched at random. It is seen from
    each of 18 azimuths at three of nine elevations, 30 to 70 degrees, under one of six lights. The
    test set has other instances. A stand-in for ``smallnorb``: its figures are not comparable.

    Args:
        instances: The toys of each category to train on; as many others are tested.
        seed: Chooses the toys and their views.
    """

    def __init__(
        self, data_dir: Path | None = None, *, instances: int = 40, seed: int = 0, **views: Any
    ) -> None:
        super().__init__(data_dir, **views)
        if not 2 <= instances <= _MOST_INSTANCES or seed < 0:
            raise ValueError(f"instances must be from 2 to {_MOST_INSTANCES}, and seed at least 0.")
        self.instances, self.seed = instances, seed

    def load(self) -> ImageData:
        sides = [draw_toys(self.instances, (self.seed, side)) for side in range(2)]
        train, test = (ImageSet(images.copy(), labels.copy()) for images, labels, _ in sides)
        names = dict(enumerate(_TOYS))
        data = ImageData(train, {"test": test}, tuple(names), names, "synthetic-toys")
        return self.divide(data, [factors for _, _, factors in sides])


@lru_cache(maxsize=2)
def draw_toys(instances: int, seed: tuple[int, int]) -> tuple[NDArray[Any], ...]:
    """Return images, labels, and each one's instance, elevation, azimuth and light as smallNORB."""
    random = np.random.default_rng(seed)
    azimuths = np.repeat(2 * np.arange(_AZIMUTHS), _ELEVATIONS_PER_AZIMUTH)
    band = _ELEVATIONS // _ELEVATIONS_PER_AZIMUTH
    lowest = np.tile(np.arange(0, _ELEVATIONS, band), _AZIMUTHS)
    images, factors = [], []
    for parts in _TOYS.values():
        for instance in range(instances):
            elevations = lowest + random.integers(band, size=len(lowest))
            lights = random.integers(_LIGHTS, size=len(lowest))
            views = np.column_stack([np.full_like(lights, instance), elevations, azimuths, lights])
            images.append(render(_vary_parts(np.array(parts), random), torch.from_numpy(views)))
            factors.append(views)
    labels = np.repeat(np.arange(len(_TOYS)), instances * len(azimuths))
    return torch.cat(images).numpy(), labels, np.concatenate(factors)


def _vary_parts(parts: NDArray[Any], random: np.random.Generator) -> Tensor:
    centres, radii = parts[:, :3], parts[:, 3:]
    is_paired = centres[:, 1] != 0
    shifts = random.uniform(-_PART_SHIFT, _PART_SHIFT, centres.shape)
    shifts[~is_paired, 1] = 0
    stretches = 1 + random.uniform(-_PART_STRETCH, _PART_STRETCH, radii.shape)
    varied = np.hstack([centres + shifts, radii * stretches])
    varied *= np.tile(1 + random.uniform(-_TOY_STRETCH, _TOY_STRETCH, 3), 2)
    return torch.from_numpy(np.vstack([varied, varied[is_paired] * (1, -1, 1, 1, 1, 1)])).float()


def render(parts: Tensor, views: Tensor) -> Tensor:
    """Return ``(views, 1, side, side)`` bytes: matte ellipsoids on black, without perspective."""
    up, around = (30 + 5 * views[:, 1]).deg2rad(), (10 * views[:, 2]).deg2rad()
    towards = torch.stack([up.cos() * around.cos(), up.cos() * around.sin(), up.sin()], dim=1)
    right = torch.stack([-around.sin(), around.cos(), torch.zeros_like(up)], dim=1)
    camera = torch.stack([right, torch.linalg.cross(right, towards), towards], dim=1)
    steps = torch.linspace(-1, 1, _SIDE)
    down, across = torch.cartesian_prod(steps, steps).T
    # A ray is found in the space in which its part is the unit sphere. Axes: view, part, xyz, ray.
    centres, radii = parts[:, :3, None], parts[:, 3:, None]
    starts = ((camera[:, :2].mT @ torch.stack([across, down]))[:, None] - centres) / radii
    slant = towards[:, None, :, None] / radii
    speed = slant.square().sum(dim=2)
    middle = -(starts * slant).sum(dim=2) / speed
    reach = middle.square() - (starts.square().sum(dim=2) - 1) / speed
    depth, nearest = torch.where(reach > 0, middle + reach.abs().sqrt(), -2.0).max(dim=1)
    points = camera.mT @ torch.stack([across.expand_as(depth), down.expand_as(depth), depth], dim=1)
    normals = F.normalize((points.mT - parts[nearest, :3]) / parts[nearest, 3:] ** 2, dim=-1)
    turn = views[:, 3] * (2 * torch.pi / _LIGHTS)
    lamp = F.normalize(torch.stack([turn.cos(), turn.sin(), torch.full_like(turn, 1.5)], dim=1))
    shade = 0.25 + 0.75 * (normals @ camera.mT @ lamp[..., None])[..., 0].clamp(min=0)
    return (255 * shade * (depth > -2)).round().byte().view(-1, 1, _SIDE, _SIDE)
