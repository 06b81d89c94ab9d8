"""The sweep whose logits are linear in the votes, on any backend."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels.curves import find_curve, length
from capsule_zoo.kernels.normalisers import check_normaliser
from capsule_zoo.kernels.operators import DirectOperators, is_ordinary
from capsule_zoo.kernels.torch_sweep import TorchSweep
from capsule_zoo.kernels.whole import OneCall, RoutingKernel, Squashed


class Passes(NamedTuple):
    """The arguments of ``Sweep.iterate``."""

    squash: Callable[[Tensor], Tensor]
    number: int
    normaliser: str
    bias: Tensor | None
    guide: Callable[[Tensor], Tensor] | None

    def run(self, sweep: Callable[..., Tensor], last_sweep: Callable[..., Tensor]) -> Squashed:
        """Make the passes one by one."""
        target = None
        for remaining in reversed(range(self.number)):
            total = (sweep if remaining else last_sweep)(target, normaliser=self.normaliser)
            total = total if self.bias is None else total + self.bias
            if remaining and self.guide is not None:
                target = self.guide(total)
            elif remaining:
                target = self.squash(total) if target is None else target + self.squash(total)
        pose = self.squash(total)
        return pose, length(pose).to(pose.dtype)


class LinearSweep:
    """The methods of ``Sweep`` that take logits ``<vote, target>``, on flat poses and weights."""

    def __init__(self, poses: Tensor, weight: Tensor, backend: str) -> None:
        self._given = poses, weight
        self._backend = backend
        self._dtype = torch.promote_types(poses.dtype, weight.dtype)
        if backend == "torch":
            self._plain = TorchSweep(poses.to(self._dtype), weight.to(self._dtype))
        else:
            dtype = kernel_dtype(backend, self._dtype, poses.device)
            self._poses, self._weight = (_as(each, dtype).contiguous() for each in self._given)
            self._direct = DirectOperators()
            self._free_slots: dict[str, list[Tensor]] = {}

    def __call__(self, target: Tensor | None, *, normaliser: str = "softmax") -> Tensor:
        check_normaliser(normaliser)
        poses, weight = self._given
        shape = (poses.shape[0], weight.shape[1], weight.shape[2])
        if target is None:
            if self._backend == "torch":
                total = self._plain.total()
            else:
                total = self._fused(poses.new_empty((0, *shape)), normaliser)
            return _as(total, self._dtype) * _first_coupling(normaliser, shape[1])
        if target.shape != shape:
            raise InputError(
                f"The sweep's target is {tuple(target.shape)}. "
                f"Give one of shape (batch, parents, out_dim) = {shape}."
            )
        if target.device != poses.device:
            raise InputError(f"The sweep's target is on {target.device}. Move it to the poses'.")
        if self._backend == "torch":
            return self._plain(target.to(self._dtype), normaliser).to(self._dtype)
        return _as(self._fused(target.unsqueeze(0), normaliser), self._dtype)

    def iterate(self, passes: Passes) -> Squashed | None:
        """Make all passes in one call of the C kernel. Return None where it cannot."""
        if torch.compiler.is_compiling() or self._dtype is not torch.float32:
            return None
        poses, weight, bias = self._poses, self._weight, passes.bias
        inputs = (poses, weight) if bias is None else (poses, weight, bias)
        curve, guide = find_curve(passes.squash), find_curve(passes.guide)
        if curve is None or (guide is None) != (passes.guide is None) or not is_ordinary(*inputs):
            return None
        fits = bias is None or (bias.shape == weight.shape[1:3] and bias.dtype is torch.float32)
        if not (fits and poses.numel() and weight.numel()):
            return None
        count, normaliser = passes.number, passes.normaliser

        def plain(poses: Tensor, weight: Tensor, bias: Tensor | None = None) -> Squashed:
            sweep = LinearSweep(poses, weight, "torch")
            return Passes(curve, count, normaliser, bias, guide).run(sweep, sweep)

        first = _first_coupling(normaliser, weight.shape[1])
        kernel = RoutingKernel(poses, weight, normaliser, count, first, curve, guide)
        return OneCall.apply(kernel, plain, *inputs)

    def fixed(self, couplings: Tensor) -> Tensor:
        poses, weight = self._given
        if couplings.shape != weight.shape[:2]:
            raise InputError(
                f"The sweep's fixed couplings are {tuple(couplings.shape)}. "
                f"Give them the shape (children, parents) = {tuple(weight.shape[:2])}."
            )
        scaled = weight * couplings.to(self._dtype)[:, :, None, None]
        # Under max-min, equal logits give couplings of 1.
        return LinearSweep(poses, scaled, self._backend)(None, normaliser="max-min")

    def _fused(self, operands: Tensor, normaliser: str) -> Tensor:
        poses, weight, operands = self._poses, self._weight, _as(operands, torch.float32)
        ops = self._direct if is_ordinary(poses, weight, operands) else torch.ops.capsule_zoo
        wanted = poses.requires_grad or weight.requires_grad or operands.requires_grad
        if not (wanted and torch.is_grad_enabled()):
            return ops.sum_votes(poses, weight, operands, normaliser, self._backend)
        # The last slot is shared by the plain sums, and each other serves one pass.
        slots = self._free_slots.get(normaliser, [])
        if len(slots) <= operands.shape[0]:
            slots = list(ops.open_slots(poses, weight, normaliser, self._backend))
            self._free_slots[normaliser] = slots
        slot = slots.pop(0) if operands.shape[0] else slots[-1]
        return ops.sweep(poses, weight, operands, slot, normaliser, self._backend)


def _first_coupling(normaliser: str, parents: int) -> float:
    """Return the coupling that logits of zero give."""
    return 1 / {"softmax": parents, "leaky": parents + 1, "sigmoid": 2, "max-min": 1}[normaliser]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``Tensor.to``, less the cost of the call, which counts at a batch of one."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def kernel_dtype(backend: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the type in which a fused kernel reads poses and weights."""
    if dtype == torch.float64:
        raise InputError(f"The {backend} backend has no float64. Use the backend 'auto'.")
    if backend == "native":
        return torch.float32
    if device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return dtype
