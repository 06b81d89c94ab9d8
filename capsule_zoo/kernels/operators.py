"""The fused kernels as torch operators, with their gradients.

Each backend supplies two kernels. Both take ``operands``, a stack of (batch, parents, out_dim)
arrays, in which V is a pass's target and g the gradient of its result:

- ``sum_votes`` returns the plain sum of the votes for ``[]``, s for ``[V]``, and dV for ``[V, g]``.
- ``gradients`` returns du and dW for ``[V1, g1, V2, g2, ...]``. An odd last operand is the gradient
  of the plain sum.

du and dW are most of the backward pass, so they are formed once for all passes. ``open_slots``
hands out placeholder tensors, one to a pass. A pass's backward returns its V and g as its slot's
"gradient", and autograd delivers all of them to the backward of ``open_slots``, which calls
``gradients``. They travel inside the graph, so the scheme survives ``torch.compile``.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.kernels import triton_sweep
from capsule_zoo.kernels.native import NativeKernels
from capsule_zoo.kernels.torch_sweep import differentiable_gradients

# Passes with a target that share one call of `gradients`.
TARGET_SLOTS = 4


class DirectOperators:
    """The four operators for one pair of poses and weights, without torch's dispatcher.

    At small batches the dispatcher's Python wrappers take as long as the kernels do.
    """

    _kernels: Any = None

    def sum_votes(
        self, poses: Tensor, weight: Tensor, operands: Tensor, normaliser: str, backend: str
    ) -> Tensor:
        if not self._prepare(poses, weight, operands, backend):
            return _zero_sums(poses, weight)
        return self._kernels.sum_votes(poses, weight, operands, normaliser)

    def gradients(
        self, poses: Tensor, weight: Tensor, operands: Tensor, normaliser: str, backend: str
    ) -> tuple[Tensor, ...]:
        if not self._prepare(poses, weight, operands, backend):
            return _zero_gradients(poses, weight)
        return self._kernels.gradients(poses, weight, operands, normaliser)

    def open_slots(self, *inputs: object) -> tuple[Tensor, ...]:
        return _OpenSlots.apply(self, *inputs)

    def sweep(self, *inputs: object) -> Tensor:
        return _Sweep.apply(self, *inputs)

    def _prepare(self, poses: Tensor, weight: Tensor, operands: Tensor, backend: str) -> bool:
        """Check the arguments, and say whether there is anything to compute."""
        if self._kernels is not None:
            return True
        fit = poses.shape[1:] == weight.shape[::3] and operands.shape[1:] == _sums(poses, weight)
        if not fit or not poses.device == weight.device == operands.device:
            given = ", ".join(f"{tuple(t.shape)} on {t.device}" for t in (poses, weight, operands))
            raise ValueError(f"The sweep's poses, weight and target do not go together: {given}.")
        if not poses.numel() or not weight.numel():
            return False
        self._kernels = NativeKernels(poses, weight) if backend == "native" else triton_sweep
        return True


def is_ordinary(*tensors: Tensor) -> bool:
    """Say whether these hold real data and nothing is tracing them, as direct calls require."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return all(type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta for tensor in tensors)


def _sums(poses: Tensor, weight: Tensor) -> tuple[int, ...]:
    return (poses.shape[0], weight.shape[1], weight.shape[2])


def _zero_sums(poses: Tensor, weight: Tensor, *_: object) -> Tensor:
    return poses.new_zeros(_sums(poses, weight), dtype=torch.float32)


def _zero_gradients(poses: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (poses, weight))


class _OpenSlots(torch.autograd.Function):
    """Gives the slots of the passes with a target, then the one that all plain sums share."""

    @staticmethod
    def forward(ctx: Any, operators: Any, *inputs: Any) -> tuple[Tensor, ...]:
        poses, weight, *ctx.options = inputs
        ctx.operators = operators
        ctx.save_for_backward(poses, weight)
        ctx.set_materialize_grads(False)
        shape = _sums(poses, weight)
        return tuple(
            poses.new_empty_strided((count, *shape), (0, 0, 0, 0), dtype=torch.float32)
            for count in [2] * TARGET_SLOTS + [1]
        )

    @staticmethod
    def backward(ctx: Any, *slots: Tensor | None) -> tuple[Tensor | None, ...]:
        d_poses = d_weight = None
        if filled := [slot for slot in slots if slot is not None]:
            operands = torch.cat(filled)
            operators = _backward_operators(ctx, operands)
            d_poses, d_weight = operators.gradients(*ctx.saved_tensors, operands, *ctx.options)
        return None, d_poses, d_weight, None, None


class _Sweep(torch.autograd.Function):
    """One pass, which leaves du and dW to its slot."""

    @staticmethod
    def forward(ctx: Any, operators: Any, *inputs: Any) -> Tensor:
        poses, weight, operands, _, *ctx.options = inputs
        ctx.operators, ctx.target_needs_gradient = operators, operands.requires_grad
        ctx.save_for_backward(poses, weight, operands)
        return operators.sum_votes(poses, weight, operands, *ctx.options)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        poses, weight, operands = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            found = differentiable_gradients(poses, weight, operands, upstream, ctx.options[0])
            return None, *found, None, None, None
        upstream = upstream.unsqueeze(0)
        operands = torch.cat([operands, upstream]) if operands.shape[0] else upstream
        d_target = None
        if ctx.target_needs_gradient:
            operators = _backward_operators(ctx, operands)
            d_target = operators.sum_votes(poses, weight, operands, *ctx.options).unsqueeze(0)
        return None, None, None, d_target, operands, None, None


def _backward_operators(ctx: Any, operands: Tensor) -> Any:
    # Batched gradients have no storage, and the dispatcher loops over them.
    is_plain = is_ordinary(operands) and torch._C._has_storage(operands)
    return ctx.operators if is_plain else torch.ops.capsule_zoo


# Library, since the custom_op decorator imports the whole compiler on the first call.
_library = torch.library.Library("capsule_zoo", "FRAGMENT")


def _define(name: str, tensors: str, result: str, run: Any, shapes: Any = None) -> None:
    """Register an operator. A compiler traces into one that has no function for its ``shapes``."""
    arguments = f"Tensor poses, Tensor weight, {tensors}str normaliser, str backend"
    _library.define(f"{name}({arguments}) -> {result}")
    _library.impl(name, run, "CompositeExplicitAutograd" if shapes else "CompositeImplicitAutograd")
    if shapes:
        torch.library.register_fake(f"capsule_zoo::{name}", shapes, lib=_library)


def _sum_votes(*inputs: Any) -> Tensor:
    return DirectOperators().sum_votes(*inputs)


def _gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return DirectOperators().gradients(*inputs)


_operators = torch.ops.capsule_zoo
_define("sum_votes", "Tensor operands, ", "Tensor", _sum_votes, _zero_sums)
_define("gradients", "Tensor operands, ", "(Tensor, Tensor)", _gradients, _zero_gradients)
_define("open_slots", "", "Tensor[]", partial(_OpenSlots.apply, _operators))
_define("sweep", "Tensor operands, Tensor slot, ", "Tensor", partial(_Sweep.apply, _operators))
