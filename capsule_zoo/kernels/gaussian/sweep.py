"""The passes of one forward call, on one backend."""

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.kernels.gaussian.definition import Moments, Pass, moments_of
from capsule_zoo.kernels.gaussian.operators import BACKENDS, SLOTS
from capsule_zoo.kernels.votes import Votes


class GaussianSweep:
    """Computes in float32, or in float64 if the votes are."""

    def __init__(self, votes: Votes, backend: str) -> None:
        self._votes, self._backend = votes, backend
        self._dtype = torch.promote_types(votes.dtype, torch.float32)
        self._stored: Tensor | None = None
        self._free_slots: list[list[Tensor]] = [[], []]
        if backend not in BACKENDS or 0 in votes.sizes:
            self._stored = votes.compute().to(self._dtype).contiguous()
        else:
            self._parts = [*(self._prepare(part) for part in votes[:3]), votes.windows]

    def __call__(self, given: Pass, prior: float, leak: bool) -> Moments:
        self._check(given, prior)
        given = Pass(*(self._prepare(field) for field in given))
        if self._stored is not None:
            return moments_of(self._stored, self._votes, given, prior, leak)
        operators, inputs = torch.ops.capsule_zoo, (self._parts, list(given))
        options = self._votes.across, prior, leak, self._backend
        is_wanted = any(x is not None and x.requires_grad for x in (*self._parts, *given))
        if not (is_wanted and torch.is_grad_enabled()):
            return Moments(*operators.gaussian_forward(*inputs, *options)[:4])
        if not self._free_slots[given.reads_votes]:
            slots = operators.gaussian_slots(self._parts, self._backend)
            self._free_slots = [list(slots[:SLOTS]), list(slots[SLOTS:])]
        slot = self._free_slots[given.reads_votes].pop(0)
        return Moments(*operators.gaussian_sweep(*inputs, slot, *options))

    def _prepare(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else values.to(self._dtype).contiguous()

    def _check(self, given: Pass, prior: float) -> None:
        if not prior >= 1e-30:
            raise InputError(f"The sweep's prior must be at least 1e-30, but is {prior}.")
        for (name, shape), field in zip(Pass.shapes(self._votes).items(), given, strict=True):
            if field is None:
                continue
            if field.shape != shape:
                raise InputError(f"The sweep's {name} is {tuple(field.shape)}. Give it as {shape}.")
            if field.device != self._votes.poses.device:
                raise InputError(f"The sweep's {name} is on {field.device}. Move it to the poses'.")
