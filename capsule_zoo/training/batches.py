"""What the training loop needs from its data."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass
class Batch:
    """Samples on the training device.

    Attributes:
        inputs: ``(batch, channels, height, width)``, float32, as the network takes them.
        labels: Class indices, ``(batch,)`` or ``(batch, objects)``.
        targets: What a decoder should rebuild, if not ``inputs``: one image per object.
    """

    inputs: Tensor
    labels: Tensor
    targets: Tensor | None = None


class Samples(Protocol):
    """Labelled samples that stay on one device, and are cut and augmented there batch by batch.

    Randomness comes from torch's default generators, which the loop seeds for every epoch and
    step. Nothing else may carry over between calls, or a resumed run would differ.
    """

    def __len__(self) -> int:
        """Return the number of distinct samples; ``batch`` takes indices below it."""

    def order(self) -> Tensor:
        """Return one epoch's indices, on the device, always equally many. They may repeat.

        They are drawn on the CPU, so that a run resumed on another device finishes the same epoch.
        """

    def batch(self, indices: Tensor, *, augment: bool) -> Batch:
        """Return those samples, without waiting for the device."""
