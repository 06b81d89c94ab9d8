"""The sweep whose logits are linear in the votes, on any backend."""

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels.normalisers import check_normaliser, first_coupling
from capsule_zoo.kernels.operators import DirectOperators, is_ordinary
from capsule_zoo.kernels.torch_sweep import TorchSweep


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
            return _as(total, self._dtype) * first_coupling(normaliser, shape[1])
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
