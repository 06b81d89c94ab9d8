"""What a routing's ``route`` method is given."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels.curves import find_curve, length
from capsule_zoo.kernels.normalisers import check_normaliser
from capsule_zoo.kernels.operators import DirectOperators, is_ordinary
from capsule_zoo.kernels.torch_sweep import TorchSweep
from capsule_zoo.kernels.whole import OneCall, RoutingKernel, Squashed


class Sweep:
    """Weighted sums of one forward call's votes, computed without storing the votes.

    ``poses`` is (batch, children, in_dim), ``weight`` (children, parents, out_dim, in_dim), and
    ``backend`` one of ``torch``, ``native`` and ``triton``. Every sum is (batch, parents, out_dim).
    """

    def __init__(self, poses: Tensor, weight: Tensor, backend: str) -> None:
        if backend not in ("torch", "native", "triton"):
            raise InputError(f"A sweep runs on torch, native or triton, not on '{backend}'.")
        if weight.dim() != 4 or poses.shape[1:] != weight.shape[::3]:
            raise InputError(
                f"Poses {tuple(poses.shape)} and weights {tuple(weight.shape)} do not fit. "
                "Give (batch, children, in_dim) and (children, parents, out_dim, in_dim)."
            )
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
        """Sum the votes under couplings made from the logits ``<vote, target>``.

        ``target`` is (batch, parents, out_dim), and None makes every logit zero. ``normaliser`` is
        ``softmax``, ``leaky``, ``sigmoid`` or ``max-min``.
        """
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

    def iterate(
        self,
        squash: Callable[[Tensor], Tensor],
        passes: int,
        *,
        normaliser: str = "softmax",
        bias: Tensor | None = None,
        guide: Callable[[Tensor], Tensor] | None = None,
        held: bool = False,
    ) -> Squashed:
        """Route by agreement, and return the parents' poses and lengths.

        Each pass sums the votes, adds ``bias``, (parents, out_dim), and squashes that total. Its
        target is the sum of all earlier results or, given a ``guide``, ``guide(previous total)``.
        ``held`` is for the last pass. Where the squash and the guide declare their curves, the
        native backend does all this in one call.
        """
        if passes < 1:
            raise InputError(f"A routing needs at least 1 pass, but got {passes}.")
        if self._backend == "native" and not (held and torch.is_grad_enabled()):
            found = self._iterate_at_once(squash, passes, normaliser, bias, guide)
            if found is not None:
                return found
        target = None
        for remaining in reversed(range(passes)):
            sum_votes = self.held if held and not remaining else self
            total = sum_votes(target, normaliser=normaliser)
            total = total if bias is None else total + bias
            if remaining and guide is not None:
                target = guide(total)
            elif remaining:
                target = squash(total) if target is None else target + squash(total)
        pose = squash(total)
        return pose, length(pose).to(pose.dtype)

    def _iterate_at_once(
        self, squash: object, passes: int, normaliser: str, bias: Tensor | None, guide: object
    ) -> Squashed | None:
        """Return None where the kernel cannot stand in for the passes one by one."""
        if torch.compiler.is_compiling() or self._dtype is not torch.float32:
            return None
        poses, weight = self._poses, self._weight
        inputs = (poses, weight) if bias is None else (poses, weight, bias)
        curve, guiding = find_curve(squash), find_curve(guide)
        if curve is None or (guiding is None) != (guide is None) or not is_ordinary(*inputs):
            return None
        fits = bias is None or (bias.shape == weight.shape[1:3] and bias.dtype is torch.float32)
        if not (fits and poses.numel() and weight.numel()):
            return None

        def plain(poses: Tensor, weight: Tensor, bias: Tensor | None = None) -> Squashed:
            sweep = Sweep(poses, weight, "torch")
            return sweep.iterate(curve, passes, normaliser=normaliser, bias=bias, guide=guiding)

        check_normaliser(normaliser)
        first = _first_coupling(normaliser, weight.shape[1])
        kernel = RoutingKernel(poses, weight, normaliser, passes, first, curve, guiding)
        return OneCall.apply(kernel, plain, *inputs)

    def fixed(self, couplings: Tensor) -> Tensor:
        """Sum the votes under couplings (children, parents) that all samples share."""
        poses, weight = self._given
        if couplings.shape != weight.shape[:2]:
            raise InputError(
                f"The sweep's fixed couplings are {tuple(couplings.shape)}. "
                f"Give them the shape (children, parents) = {tuple(weight.shape[:2])}."
            )
        scaled = weight * couplings.to(self._dtype)[:, :, None, None]
        # Under max-min, equal logits give couplings of 1.
        return Sweep(poses, scaled, self._backend)(None, normaliser="max-min")

    def held(self, target: Tensor | None, *, normaliser: str = "softmax") -> Tensor:
        """Return what a call does, but with couplings that are constants to the backward pass."""
        if target is None or not torch.is_grad_enabled():
            return self(target, normaliser=normaliser)
        poses, weight = self._given
        _, _, out_dim, in_dim = weight.shape
        # Each vote becomes [its detached copy; itself], and only the first half meets the target.
        halves = [F.pad(weight.detach(), (0, in_dim)), F.pad(weight, (in_dim, 0))]
        # Weights of four times the size may not fit in a GPU's registers.
        backend = "torch" if self._backend == "triton" else self._backend
        doubled = Sweep(torch.cat([poses.detach(), poses], 2), torch.cat(halves, 2), backend)
        return doubled(F.pad(target.detach(), (0, out_dim)), normaliser=normaliser)[..., out_dim:]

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
