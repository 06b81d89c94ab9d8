"""Small numerically careful functions for writing components."""

from collections.abc import Callable

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels import native
from capsule_zoo.kernels.backends import find_transform_obstacle
from capsule_zoo.kernels.curves import Curve, find_curve, length, widened
from capsule_zoo.kernels.normalisers import normalise
from capsule_zoo.kernels.operators import is_ordinary
from capsule_zoo.kernels.whole import OneCall, Squashed, SquashKernel

__all__ = [
    "Curve",
    "class_mask",
    "length",
    "margin_loss",
    "normalise",
    "reconstruction_error",
    "spread_loss",
    "widened",
]

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def squash_and_measure(squash: Callable[[Tensor], Tensor], poses: Tensor) -> Squashed:
    """Return the squashed poses and their lengths, from one kernel if the squash has a curve."""
    is_native = is_ordinary(poses) and poses.is_cpu and not native.missing
    if is_native and poses.dtype in _KERNEL_DTYPES and not find_transform_obstacle():
        curve = find_curve(squash)
        if curve is not None and poses.numel():
            squashed, lengths = OneCall.apply(SquashKernel(curve), poses.float())
            return squashed.to(poses.dtype), lengths.to(poses.dtype)
    squashed = squash(poses)
    return squashed, length(squashed).to(squashed.dtype)


def class_mask(targets: Tensor, classes: int) -> Tensor:
    """Return ``(batch, classes)`` booleans that say which classes are present.

    ``targets`` are ``(batch,)`` or ``(batch, objects)`` indices, or one-hot or multi-hot rows.
    Soft targets, which booleans cannot hold, are returned as they are.
    """
    if has_class_columns(targets, classes):
        if not ((targets >= 0) & (targets <= 1)).all():
            raise InputError("Targets with a column per class must lie between 0 and 1.")
        is_hard = ((targets == 0) | (targets == 1)).all()
        return targets.bool() if is_hard else targets
    hits = targets[..., None] == torch.arange(classes, device=targets.device)
    # The values are checked only where that neither waits for a device nor breaks a trace.
    if is_ordinary(targets) and targets.is_cpu and not find_transform_obstacle():
        # Three or more objects of the classes 0 and 1 alone are one-hot rows of another width.
        is_one_hot = targets.ndim == 2 and targets.shape[1] > 2 and not (targets > 1).any()
        if targets.ndim not in (1, 2) or is_one_hot or not hits.any(dim=-1).all():
            raise InputError(
                f"Targets are class indices from 0 to {classes - 1}, or rows with {classes} "
                f"columns. These, shaped {tuple(targets.shape)}, are neither."
            )
    return hits if targets.ndim == 1 else hits.any(dim=1)


def has_class_columns(targets: Tensor, classes: int) -> bool:
    """Whether targets are one-hot, multi-hot or soft rows, and not class indices."""
    if targets.ndim != 2 or targets.shape[1] != classes:
        return False
    if targets.is_floating_point() or targets.dtype is torch.bool:
        return True
    if classes == 2:
        raise InputError(
            "With two classes, integer targets shaped (batch, 2) could be one-hot rows or the "
            "indices of two objects. Pass one-hot rows as floats: targets.float()."
        )
    return bool((targets <= 1).all())


def margin_loss(
    scores: Tensor,
    targets: Tensor,
    *,
    upper: float = 0.9,
    lower: float = 0.1,
    absent_weight: float = 0.5,
    squared: bool = True,
) -> Tensor:
    """Return the batch's mean margin loss of ``(batch, classes)`` capsule lengths.

    Present classes should reach ``upper``, and the others stay under ``lower``. ``targets`` are
    as for ``class_mask``. Eq. 4 of Sabour, Frosst and Hinton (2017), arXiv:1710.09829.
    """
    scores = widened(scores)
    present = class_mask(targets, scores.shape[1]).to(scores.dtype)
    power = 2 if squared else 1
    too_short = (upper - scores).relu() ** power
    too_long = (scores - lower).relu() ** power
    return (present * too_short + absent_weight * (1 - present) * too_long).sum(dim=1).mean()


def spread_loss(scores: Tensor, targets: Tensor, *, margin: float = 0.9) -> Tensor:
    """Return the batch's mean spread loss of ``(batch, classes)`` activations.

    Each present class should lead each absent one by ``margin``. ``targets`` are as for
    ``class_mask``. Hinton, Sabour and Frosst (2018) raise the margin from 0.2 during training.
    """
    scores = widened(scores)
    present = class_mask(targets, scores.shape[1]).to(scores.dtype)
    most_objects = 1 if targets.ndim == 1 else min(targets.shape[1], scores.shape[1])
    shares, wanted = present.topk(most_objects)
    costs = (margin - scores.gather(1, wanted)[:, :, None] + scores[:, None]).relu().square()
    costs = costs.scatter(2, wanted[:, :, None], 0.0)
    return (shares[:, :, None] * costs * (1 - present[:, None])).sum(dim=(1, 2)).mean()


def reconstruction_error(reconstruction: Tensor, target: Tensor) -> Tensor:
    """Return the sum of squared errors of each sample, averaged over the batch."""
    errors = widened(reconstruction).flatten(1) - target.flatten(1)
    return errors.square().sum(dim=1).mean()
