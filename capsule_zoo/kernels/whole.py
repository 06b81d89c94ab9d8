"""A whole routing, or a squash with its lengths, as one call of the C kernels each way."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsule_zoo.kernels import buffers, native
from capsule_zoo.kernels.curves import SHAPES, Curve, find_curve, length
from capsule_zoo.kernels.linear_sweep import LinearSweep
from capsule_zoo.kernels.normalisers import NORMALISERS, first_coupling
from capsule_zoo.kernels.operators import is_ordinary
from capsule_zoo.kernels.votes import Votes

# In floats. A larger batch goes through the passes in parts.
MAX_WORKSPACE = 1 << 25

Squashed = tuple[Tensor, Tensor]
"""Poses and their lengths."""


class OneCall(torch.autograd.Function):
    """Runs one of the kernels below. Its ``plain`` computes the same in torch operations."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, *inputs: Tensor) -> Squashed:
        poses, lengths, *kept = kernel.forward(*inputs)
        ctx.kernel, ctx.shape, ctx.count = kernel, poses.shape, len(inputs)
        ctx.save_for_backward(*inputs, *kept)
        ctx.set_materialize_grads(False)
        return poses, lengths

    @staticmethod
    def backward(ctx: Any, d_poses: Any, d_lengths: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, kept = saved[: ctx.count], saved[ctx.count :]
        if d_poses is None:
            d_poses = inputs[0].new_zeros(ctx.shape)
        given = (d_poses,) if d_lengths is None else (d_poses, d_lengths)
        # Second derivatives need a graph, and batched gradients have no storage.
        is_plain = is_ordinary(*given) and all(map(torch._C._has_storage, given))
        if is_plain and not torch.is_grad_enabled():
            return None, *ctx.kernel.backward((d_poses, d_lengths), kept, *inputs)
        pull_back = torch.func.vjp(lambda *x: ctx.kernel.plain(*x)[: len(given)], *inputs)[1]
        return None, *pull_back(given)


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

    def run_at_once(self, votes: Votes) -> Squashed | None:
        """Make them in one call of the C kernel. Return None where it cannot."""
        if torch.compiler.is_compiling() or votes.dtype is not torch.float32:
            return None
        squash, guide = find_curve(self.squash), find_curve(self.guide)
        if squash is None or (guide is None) != (self.guide is None):
            return None
        poses, weight, _, windows, _ = votes.as_products()
        bias = self.bias
        if bias is not None and (bias.shape, bias.dtype) != (weight.shape[1:3], torch.float32):
            return None
        inputs = (poses, weight) if bias is None else (poses, weight, bias)
        if not (is_ordinary(*inputs) and poses.numel() and weight.numel()):
            return None
        passes = Passes(squash, self.number, self.normaliser, None, guide)
        is_cast = torch.is_autocast_enabled("cpu")
        rounds_votes = is_cast and torch.get_autocast_dtype("cpu") is torch.bfloat16
        prepare = _prepare_dense if windows is None else RoutingKernel
        where = native.instruction_set()
        kernel = prepare(passes, poses.shape, weight.shape, windows, where, rounds_votes)
        return OneCall.apply(kernel, *map(native.as_floats, inputs))


class RoutingKernel:
    """Passes whose squash and guide are curves. It holds nothing of any one call.

    The backward pass needs only the total of each pass and, of a very small batch, the votes.
    """

    def __init__(
        self,
        passes: Passes,
        poses_shape: torch.Size,
        weight_shape: torch.Size,
        cells: Tensor | None,
        instruction_set: str,
        rounds_votes: bool,
    ) -> None:
        self._passes, self._instruction_set = passes, instruction_set
        self._cells, windows = cells, (1, 1, 1, 0)
        if cells is not None:
            self._cells = cells = cells.to("cpu", torch.int64).contiguous()
            positions, taps = cells.shape
            windows = positions, taps, poses_shape[1] * taps // weight_shape[0], cells.data_ptr()
        self._sizes = (poses_shape[0] * windows[0], *weight_shape)
        self._normaliser = NORMALISERS.index(passes.normaliser)
        self._keeps_votes = cells is None and native.find_kept(instruction_set, self._sizes)[0]
        curves = _encode(passes.squash), _encode(passes.guide or passes.squash)
        first = first_coupling(passes.normaliser, weight_shape[1])
        routing = passes.number, first, *curves, passes.guide is not None, MAX_WORKSPACE
        self._routing = routing, windows, rounds_votes, buffers.floats

    def plain(self, poses: Tensor, weight: Tensor, bias: Tensor | None = None) -> Squashed:
        unfolded = Votes(poses, weight, None, self._cells).unfold(poses)
        sweep = LinearSweep(unfolded, weight, "torch")
        return self._passes._replace(bias=bias).run(sweep, sweep)

    def forward(self, poses: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        batch, children, parents, out_dim, _ = self._sizes
        votes = poses.new_empty((batch, children, parents, out_dim)) if self._keeps_votes else None
        totals = poses.new_empty((self._passes.number, batch, parents, out_dim))
        results = poses.new_empty((batch, parents, out_dim)), poses.new_empty((batch, parents))
        self._run(False, votes, poses, weight, *self._routing, totals, bias, *results)
        return *results, votes, totals

    def backward(
        self, upstream: Squashed, kept: Any, poses: Tensor, weight: Tensor, bias: Any = None
    ) -> tuple[Tensor, ...]:
        votes, totals = kept
        found = buffers.empty(poses.shape), buffers.empty(weight.shape)
        d_bias = None if bias is None else bias.new_empty(bias.shape)
        self._run(True, votes, poses, weight, *self._routing, totals, d_bias, *upstream, *found)
        return found if d_bias is None else (*found, d_bias)

    def _run(self, has_run: bool, *arguments: object) -> None:
        team = self._instruction_set, native.threads(), native.thread_pool
        native.call("route", team, self._sizes, self._normaliser, has_run, *arguments)


_prepare_dense = functools.lru_cache(256)(RoutingKernel)


class SquashKernel:
    """A curve, applied along the last axis."""

    def __init__(self, curve: Curve) -> None:
        self._squash, self._curve = curve, _encode(curve)

    def plain(self, inputs: Tensor) -> Squashed:
        poses = self._squash(inputs)
        return poses, length(poses)

    def forward(self, inputs: Tensor) -> Squashed:
        results = buffers.empty(inputs.shape), buffers.empty(inputs.shape[:-1])
        native.call("squash", native.team(), self._curve, inputs.shape[-1], inputs, *results, None)
        return results

    def backward(self, upstream: Squashed, _: tuple[()], inputs: Tensor) -> tuple[Tensor]:
        found = buffers.empty(inputs.shape)
        native.call(
            "squash", native.team(), self._curve, inputs.shape[-1], inputs, *upstream, found
        )
        return (found,)


def _encode(curve: Any) -> tuple[int, float]:
    return SHAPES.index(curve.shape), curve.knee
