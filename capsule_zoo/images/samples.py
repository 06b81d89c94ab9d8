"""Images as the training loop takes them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.images.augmentation import ImageAugmentSettings, augment_batch
from capsule_zoo.images.sets import ImageSet
from capsule_zoo.training.batches import Batch


class ImageSamples:
    """A set of images held on one device, and scaled and augmented there batch by batch."""

    def __init__(
        self, image_set: ImageSet, settings: ImageAugmentSettings, device: torch.device | str
    ) -> None:
        def place(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(device)

        side = min(image_set.images.shape[2:])
        for name in ("shift", "erase"):
            if getattr(settings, name) >= max(side, 1):
                raise InputError(
                    f"augment.{name} is {getattr(settings, name)}, which could blank an image "
                    f"whose side is {side}. Lower it: --set augment.{name}={side // 8}"
                )
        self._settings = settings
        self._images, self._labels = place(image_set.images), place(image_set.labels)
        self._targets = None if image_set.targets is None else place(image_set.targets)
        self._redrawn = None
        if image_set.redraw is not None:
            originals = self._images if image_set.originals is None else place(image_set.originals)
            self._redrawn = image_set.redraw(originals, self._labels)

    def __len__(self) -> int:
        return len(self._images)

    def order(self) -> Tensor:
        """Return every index once, shuffled."""
        return torch.randperm(len(self), device=self._images.device)

    def batch(self, indices: Tensor, *, augment: bool) -> Batch:
        """Return those images in [0, 1]; without ``augment``, exactly as they are tested."""
        if augment and self._redrawn is not None:
            batch = self._redrawn(indices)
        else:
            targets = None if self._targets is None else unit_range(self._targets[indices])
            batch = Batch(unit_range(self._images[indices]), self._labels[indices], targets)
        return augment_batch(batch, self._settings) if augment else batch


def unit_range(images: Tensor) -> Tensor:
    """Return an ImageSet's images as a model takes them: float32 in [0, 1]."""
    return images.float() / 255 if images.dtype == torch.uint8 else images
