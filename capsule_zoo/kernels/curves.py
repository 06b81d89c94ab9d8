"""The squashes that the kernels can compute: those that keep a capsule's direction."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError, choices

# The C kernels know a shape by its position here.
SHAPES = ("rational", "exponential", "tanh", "constant", "linear")


def widened(values: Tensor) -> Tensor:
    """Return ``values`` in at least float32: in float16 a square overflows from 256."""
    if values.dtype is torch.float32:
        return values
    return values.to(torch.promote_types(values.dtype, torch.float32))


def length(poses: Tensor, *, keepdim: bool = False) -> Tensor:
    """Return the norm over the last axis, in at least float32, and never less than 1e-6.

    The floor makes it safe to divide by, and keeps every derivative finite at zero.
    """
    wide = widened(poses)
    # A product has a quicker backward pass than square().
    return ((wide * wide).sum(dim=-1, keepdim=keepdim) + 1e-12).sqrt()


@dataclass(frozen=True)
class Curve:
    """The length that a squash gives a capsule of length ``n``. Call it to squash poses.

    ``shape`` is ``rational`` for ``n^2 / (knee + n^2)``, ``exponential`` for ``1 - exp(-n)``,
    ``tanh``, ``constant`` for 1, or ``linear`` for ``n``.
    """

    shape: str
    knee: float = 1.0

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise InputError(f"Unknown curve '{self.shape}'. {choices(self.shape, SHAPES)}")
        if not self.knee > 0:
            raise InputError(f"A curve's knee must be positive, but got {self.knee}.")

    def __call__(self, poses: Tensor) -> Tensor:
        if self.shape == "linear":
            return poses
        n = length(poses, keepdim=True)
        if self.shape == "rational":
            squashed = poses * (n / (self.knee + n * n))
        elif self.shape == "exponential":
            squashed = poses * (-torch.expm1(-n) / n)
        elif self.shape == "tanh":
            squashed = poses * (n.tanh() / n)
        else:
            squashed = poses / n
        return squashed.to(poses.dtype)


class Curved(nn.Module):
    """A module that may declare a ``curve`` in place of ``forward``. It is the base of squashes."""

    curve: Curve

    def forward(self, poses: Tensor) -> Tensor:
        if not hasattr(self, "curve"):
            raise NotImplementedError("A squash must define forward(poses).")
        return self.curve(poses)


def find_curve(squash: object) -> Curve | None:
    """Return the curve that a kernel may compute in place of calling ``squash``, if any."""
    if isinstance(squash, Curved) and does_only(squash, Curved.forward):
        squash = getattr(squash, "curve", None)
    return squash if type(squash) is Curve else None


def does_only(module: nn.Module, forward: object) -> bool:
    """Say whether calling a module runs this ``forward``, and no hook such as pruning's."""
    shared = nn.modules.module
    return getattr(module.forward, "__func__", None) is forward and not (
        (module._forward_hooks or module._forward_pre_hooks)
        or (module._backward_hooks or module._backward_pre_hooks)
        or (shared._global_forward_hooks or shared._global_forward_pre_hooks)
        or (shared._global_backward_hooks or shared._global_backward_pre_hooks)
    )
