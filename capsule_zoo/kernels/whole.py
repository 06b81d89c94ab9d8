"""A whole routing, or a squash with its lengths, as one call of the C kernels each way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from capsule_zoo.kernels import buffers, native
from capsule_zoo.kernels.curves import SHAPES, Curve
from capsule_zoo.kernels.operators import is_ordinary

Squashed = tuple[Tensor, Tensor]
"""Poses and their lengths."""


class OneCall(torch.autograd.Function):
    """Runs one of the kernels below. ``plain`` computes the same in torch operations."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, plain: Callable[..., Squashed], *inputs: Tensor) -> Squashed:
        poses, lengths, kept = kernel.forward(*inputs)
        ctx.kernel, ctx.plain = kernel, plain
        ctx.save_for_backward(kept, *inputs)
        return poses, lengths

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        kept, *inputs = ctx.saved_tensors
        # Second derivatives need a graph, and batched gradients have no storage.
        is_plain = is_ordinary(*upstream) and all(map(torch._C._has_storage, upstream))
        if torch.is_grad_enabled() or not is_plain:
            return None, None, *torch.func.vjp(ctx.plain, *inputs)[1](upstream)
        return None, None, *ctx.kernel.backward(upstream, kept, *inputs)


class RoutingKernel(native.NativeKernels):
    """The passes of ``Sweep.iterate``. The backward pass needs only the total of each."""

    def __init__(
        self,
        poses: Tensor,
        weight: Tensor,
        normaliser: str,
        passes: int,
        first_coupling: float,
        squash: Curve,
        guide: Curve | None,
    ) -> None:
        super().__init__(poses, weight)
        self._normaliser, self._passes = normaliser, passes
        curves = _encode(squash), _encode(guide or squash)
        self._routing = passes, first_coupling, *curves, guide is not None

    def forward(self, poses: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        batch, _, parents, out_dim, _ = self._sizes
        totals = poses.new_empty((self._passes, batch, parents, out_dim))
        results = poses.new_empty((batch, parents, out_dim)), poses.new_empty((batch, parents))
        self._run("route", self._normaliser, poses, weight, self._routing, totals, bias, *results)
        return *results, totals

    def backward(
        self, upstream: Squashed, totals: Tensor, poses: Tensor, weight: Tensor, bias: Any = None
    ) -> tuple[Tensor, ...]:
        # The batch goes back in slabs, so that the coefficients of all passes have bounded size.
        batch, children, parents, *_ = self._sizes
        room = native.MAX_PASSES * native.MAX_COEFFICIENTS
        slab = min(batch, 16 * max(1, room // (16 * self._passes * 2 * children * parents)))
        kept = buffers.floats((self._passes - 1) * self._find_sizes(slab)[1])
        gradients = buffers.empty(poses.shape), buffers.empty(weight.shape)
        d_bias = None if bias is None else bias.new_empty(bias.shape)
        arguments = self._routing, slab, totals, kept, *upstream, *gradients, d_bias
        self._run("route_backward", self._normaliser, poses, weight, *arguments)
        return gradients if d_bias is None else (*gradients, d_bias)


class SquashKernel:
    """A curve, applied along the last axis."""

    def __init__(self, curve: Curve) -> None:
        self._curve = _encode(curve)

    def forward(self, inputs: Tensor) -> Any:
        results = buffers.empty(inputs.shape), buffers.empty(inputs.shape[:-1])
        native.call("squash", native.team(), self._curve, inputs.shape[-1], inputs, *results, None)
        return *results, None

    def backward(self, upstream: Squashed, _: None, inputs: Tensor) -> tuple[Tensor]:
        found = buffers.empty(inputs.shape)
        native.call(
            "squash", native.team(), self._curve, inputs.shape[-1], inputs, *upstream, found
        )
        return (found,)


def _encode(curve: Curve) -> tuple[int, float]:
    return SHAPES.index(curve.shape), curve.knee
