"""Stereo photographs of toys from many viewpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo.images import Batch, ImageData, ImageSet
from capsule_zoo.images.samples import crop_randomly
from capsule_zoo_datasets.download import CLASSES, DownloadedDataset
from capsule_zoo_datasets.idx import explain_damage, read_array, read_labelled
from capsule_zoo_datasets.viewpoints import VIEWPOINTS, ViewpointDataset

_CROP = 32
_CENTRE = slice(8, 8 + _CROP)
_DEVIATIONS_TO_WHITE = 6


class SmallNORB(DownloadedDataset, ViewpointDataset):
    """Five kinds of toy as 32x32 stereo pairs: 24,300 to train on, and as many of other toys.

    Pairs are shrunk to 48x48. Training takes random crops, and testing the centre. Each crop is
    standardised, and then six deviations either way are mapped to [0, 1]. The protocol of Hinton,
    Sabour and Frosst (2018), Matrix Capsules with EM Routing, without its changes of brightness
    and contrast, which standardising undoes. Data by F. J. Huang and Y. LeCun, New York University.
    """

    name = "smallnorb"

    def load(self) -> ImageData:
        paths = self.fetch()
        train, test = _read_set(*paths[:2]), _read_set(*paths[3:5])
        train.redraw, test.originals = _redraw, None
        names = dict(enumerate(CLASSES[self.name]))
        data = ImageData(train, {"test": test}, tuple(names), names, "smallnorb")
        if self.novel is None:
            return data
        factors = _read_factors(paths[2], len(train)), _read_factors(paths[5], len(test))
        return self.divide(data, factors)


def _read_set(images_path: Path, labels_path: Path) -> ImageSet:
    pairs, labels = read_labelled(images_path, labels_path, (2, 96, 96), classes=5)
    pieces = torch.from_numpy(pairs).split(1000)
    halved = torch.cat([F.avg_pool2d(piece.float(), 2).round().byte() for piece in pieces])
    centres = _standardise(halved[..., _CENTRE, _CENTRE])
    return ImageSet(centres.numpy(), labels, originals=halved.numpy())


def _read_factors(path: Path, count: int) -> NDArray[Any]:
    info = read_array(path)
    for name, (column, codes, _) in VIEWPOINTS.items():
        if info.shape != (count, 4) or not np.isin(info[:, column], codes).all():
            raise explain_damage(path, f"it does not hold the {name} of each of {count:,} pairs")
    return info


def _standardise(crops: Tensor) -> Tensor:
    values = crops.float()
    deviation, mean = torch.std_mean(values, dim=(1, 2, 3), correction=0, keepdim=True)
    span = 2 * _DEVIATIONS_TO_WHITE * deviation.clamp(min=1e-3)
    return values.sub_(mean).div_(span).add_(0.5).clamp_(0, 1)


def _redraw(pairs: Tensor, labels: Tensor) -> Callable[[Tensor], Batch]:
    return lambda rows: Batch(_standardise(crop_randomly(pairs[rows], _CROP)), labels[rows])
