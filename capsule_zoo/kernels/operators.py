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
from capsule_zoo.kernels.torch_sweep import differentiable_gradients, differentiable_target_gradient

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


def _empty_slots(poses: Tensor, weight: Tensor, *_: object) -> list[Tensor]:
    """Return the slots of the passes with a target, then the one that all plain sums share."""
    shape = _sums(poses, weight)
    return [
        poses.new_empty_strided((count, *shape), (0, 0, 0, 0), dtype=torch.float32)
        for count in [2] * TARGET_SLOTS + [1]
    ]


def _zero_slots(poses: Tensor, weight: Tensor, *_: object) -> list[Tensor]:
    # No one reads a slot, but an operator must give the same result every time.
    return [slot.fill_(0) for slot in _empty_slots(poses, weight)]


def _keep_for_slots(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    poses, weight, *ctx.options = inputs
    ctx.save_for_backward(poses, weight)
    ctx.set_materialize_grads(False)


def _keep_for_sweep(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    poses, weight, operands, _, *ctx.options = inputs
    ctx.save_for_backward(poses, weight, operands)
    ctx.target_needs_gradient = operands.requires_grad


def _backward_operators(ctx: Any, operands: Tensor) -> Any:
    # Batched gradients have no storage, and the dispatcher loops over them.
    is_direct = hasattr(ctx, "direct") and is_ordinary(operands) and torch._C._has_storage(operands)
    return ctx.direct if is_direct else torch.ops.capsule_zoo


def _slots_backward(ctx: Any, slots: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    poses, weight = ctx.saved_tensors
    filled = [slot for slot in slots if slot is not None]
    if not filled:
        return None, None, None, None
    inputs = poses, weight, torch.cat(filled)
    if torch.is_grad_enabled():  # create_graph=True
        d_poses, d_weight = differentiable_gradients(*inputs, ctx.options[0])
    else:
        d_poses, d_weight = _backward_operators(ctx, inputs[2]).gradients(*inputs, *ctx.options)
    return d_poses, d_weight, None, None


def _sweep_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    poses, weight, operands = ctx.saved_tensors
    upstream = upstream.unsqueeze(0)
    operands = torch.cat([operands, upstream]) if operands.shape[0] else upstream
    if not ctx.target_needs_gradient:
        return None, None, None, operands, None, None
    if torch.is_grad_enabled():
        d_target = differentiable_target_gradient(poses, weight, operands, ctx.options[0])
    else:
        operators = _backward_operators(ctx, operands)
        d_target = operators.sum_votes(poses, weight, operands, *ctx.options)
    return None, None, d_target.unsqueeze(0), operands, None, None


class _OpenSlots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, direct: DirectOperators, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.direct = direct
        _keep_for_slots(ctx, inputs, None)
        return tuple(_empty_slots(*inputs))

    @staticmethod
    def backward(ctx: Any, *slots: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_slots_backward(ctx, list(slots))


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, direct: DirectOperators, *inputs: Any) -> Tensor:
        ctx.direct = direct
        _keep_for_sweep(ctx, inputs, None)
        return direct.sum_votes(*inputs[:3], *inputs[4:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_sweep_backward(ctx, upstream)


def _sum_votes(*inputs: Any) -> Tensor:
    # The operator `sweep` has a slot after the operands, which only its backward pass uses.
    return DirectOperators().sum_votes(*inputs[:3], *inputs[-2:])


def _gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return DirectOperators().gradients(*inputs)


# Library, since the custom_op decorator imports the whole compiler on the first call.
_library = torch.library.Library("capsule_zoo", "FRAGMENT")
for _name, _tensors, _result, _real, _fake in [
    ("sum_votes", "Tensor operands, ", "Tensor", _sum_votes, _zero_sums),
    ("gradients", "Tensor operands, ", "(Tensor, Tensor)", _gradients, _zero_gradients),
    ("open_slots", "", "Tensor[]", _zero_slots, _zero_slots),
    ("sweep", "Tensor operands, Tensor slot, ", "Tensor", _sum_votes, _zero_sums),
]:
    _arguments = f"Tensor poses, Tensor weight, {_tensors}str normaliser, str backend"
    _library.define(f"{_name}({_arguments}) -> {_result}")
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"capsule_zoo::{_name}", _fake, lib=_library)
_register_autograd = partial(torch.library.register_autograd, lib=_library)
_register_autograd("capsule_zoo::open_slots", _slots_backward, setup_context=_keep_for_slots)
_register_autograd("capsule_zoo::sweep", _sweep_backward, setup_context=_keep_for_sweep)
