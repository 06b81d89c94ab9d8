"""The fused Gaussian kernels as torch operators, with their gradients.

Each backend is a module with three functions, on contiguous float32 tensors:

- ``forward(votes, given, prior, leak)`` returns the four ``Moments`` and the *couplings*.
- ``backward(votes, given, prior, kept, upstream)`` takes the results of ``forward`` and the
  gradients of the moments. It returns the gradient of each field of ``given`` (empty for a missing
  one), and the pass's *terms*.
- ``gradients(votes, terms)`` returns du, dW and the shift's gradient (or an empty tensor) from the
  terms of several passes.

A term is a weight per (row, child, parent), and a line per (row, parent, dimension): it adds
``weight * (intercept + slope * vote)`` to a vote's gradient. A pass has one for its moments, and
one for its logits if these read the votes. Couplings and terms are flat, laid out as the backend
likes, with the sizes given below.

du and dW are formed once for all passes, through slots as in ``kernels/operators.py``.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from capsule_zoo.kernels.gaussian import native, triton_sweep
from capsule_zoo.kernels.gaussian.definition import Pass, moments_of
from capsule_zoo.kernels.gaussian.sizes import couplings_size, term_size
from capsule_zoo.kernels.operators import is_ordinary
from capsule_zoo.kernels.votes import Votes

BACKENDS: dict[str, ModuleType] = {"native": native, "triton": triton_sweep}
# Passes that share one call of `gradients`.
SLOTS = 4

Optionals = Sequence[Tensor | None]


def _votes(tensors: Optionals, across: bool = False) -> Votes:
    poses, weight, shift, windows = tensors
    assert poses is not None and weight is not None
    return Votes(poses, weight, shift, windows, across)


def _forward(
    parts: Optionals, given: Optionals, across: bool, prior: float, leak: bool, backend: str
) -> list[Tensor]:
    return BACKENDS[backend].forward(_votes(parts, across), Pass(*given), prior, leak)


def _forward_shapes(parts: Optionals, given: Optionals, *_: object) -> list[Tensor]:
    votes = _votes(parts)
    rows, _children, parents, out_dim = votes.sizes
    each, wide = (rows, parents), (rows, parents, out_dim)
    shapes = each, wide, wide, each, (couplings_size(votes, Pass(*given)),)
    return [votes.poses.new_empty(shape) for shape in shapes]


def _backward(
    parts: Optionals,
    given: Optionals,
    kept: list[Tensor],
    upstream: list[Tensor],
    across: bool,
    prior: float,
    backend: str,
) -> list[Tensor]:
    return BACKENDS[backend].backward(_votes(parts, across), Pass(*given), prior, kept, upstream)


def _backward_shapes(parts: Optionals, given: Optionals, *_: object) -> list[Tensor]:
    votes = _votes(parts)
    terms = (2 if Pass(*given).reads_votes else 1, term_size(votes))
    shapes = [(0,) if field is None else field.shape for field in given]
    return [votes.poses.new_empty(shape) for shape in (*shapes, terms)]


def _gradients(parts: Optionals, terms: list[Tensor], backend: str) -> list[Tensor]:
    return BACKENDS[backend].gradients(_votes(parts), terms)


def _gradients_shapes(parts: Optionals, *_: object) -> list[Tensor]:
    poses = _votes(parts).poses
    return [poses.new_empty((0,) if part is None else part.shape) for part in parts[:3]]


class _OpenSlots(torch.autograd.Function):
    """Gives ``SLOTS`` slots for passes of one term, then as many for passes of two."""

    @staticmethod
    def forward(ctx: Any, backend: str, *parts: Tensor | None) -> tuple[Tensor, ...]:
        ctx.backend = backend
        ctx.save_for_backward(*parts)
        ctx.set_materialize_grads(False)
        votes = _votes(parts)
        shapes = [(count, term_size(votes)) for count in (1, 2) for _ in range(SLOTS)]
        return tuple(votes.poses.new_empty_strided(shape, (0, 0)) for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *slots: Tensor | None) -> tuple[Tensor | None, ...]:
        terms = [slot for slot in slots if slot is not None]
        if not terms:
            return (None,) * 5
        parts = ctx.saved_tensors
        d_poses, d_weight, d_shift = _operators.gaussian_gradients(parts, terms, ctx.backend)
        return None, d_poses, d_weight, None if parts[2] is None else d_shift, None


class _Sweep(torch.autograd.Function):
    """One pass, which leaves the gradients of the votes to its slot."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], slot: Tensor, *inputs: Any) -> tuple[Any, ...]:
        kept = _operators.gaussian_forward(inputs[:4], inputs[4:], *options)
        ctx.options = options
        ctx.save_for_backward(*inputs, *kept)
        return tuple(kept[:4])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        parts, given, kept = saved[:4], saved[4:-5], saved[-5:]
        across, prior, leak, backend = ctx.options
        # Batched gradients have no storage.
        is_batched = any(is_ordinary(g) and not torch._C._has_storage(g) for g in upstream)
        if torch.is_grad_enabled() or is_batched:
            return None, None, *_plain_gradients(parts, given, upstream, across, prior, leak)
        dense = [gradient.contiguous() for gradient in upstream]
        *found, terms = _operators.gaussian_backward(
            parts, given, kept, dense, across, prior, backend
        )
        d_given = [None if field is None else d for field, d in zip(given, found, strict=True)]
        return None, terms, None, None, None, None, *d_given


def _plain_gradients(
    parts: Optionals, given: Optionals, upstream: Sequence[Tensor], *options: Any
) -> list[Tensor | None]:
    """Return a pass's gradients from torch's own operations, which can be differentiated again."""
    across, prior, leak = options
    inputs = [*parts, *given]
    floats = {n: x for n, x in enumerate(inputs) if x is not None and x.is_floating_point()}

    def run(leaves: dict[int, Tensor]) -> tuple[Tensor, ...]:
        values = [leaves.get(n, x) for n, x in enumerate(inputs)]
        votes = _votes(values[:4], across)
        return tuple(moments_of(votes.compute(), votes, Pass(*values[4:]), prior, leak))

    with torch.autocast(upstream[0].device.type, enabled=False):
        (found,) = torch.func.vjp(run, floats)[1](tuple(upstream))
    return [found.get(n) for n in range(len(inputs))]


def _open_slots(parts: Optionals, backend: str) -> list[Tensor]:
    return list(_OpenSlots.apply(backend, *parts))


def _sweep(parts: Optionals, given: Optionals, slot: Tensor, *options: Any) -> list[Tensor]:
    return list(_Sweep.apply(options, slot, *parts, *given))


_library = torch.library.Library("capsule_zoo", "FRAGMENT")
_operators = torch.ops.capsule_zoo


def _define(name: str, arguments: str, run: Any, shapes: Any = None) -> None:
    """Register an operator. A compiler traces into one that has no function for its ``shapes``."""
    _library.define(f"{name}(Tensor?[] votes, {arguments}str backend) -> Tensor[]")
    _library.impl(name, run, "CompositeExplicitAutograd" if shapes else "CompositeImplicitAutograd")
    if shapes:
        torch.library.register_fake(f"capsule_zoo::{name}", shapes, lib=_library)


_GIVEN, _OPTIONS = "Tensor?[] given, ", "bool across, float prior, bool leak, "
_KEPT = "Tensor[] kept, Tensor[] upstream, bool across, float prior, "
_define("gaussian_forward", _GIVEN + _OPTIONS, _forward, _forward_shapes)
_define("gaussian_backward", _GIVEN + _KEPT, _backward, _backward_shapes)
_define("gaussian_gradients", "Tensor[] terms, ", _gradients, _gradients_shapes)
_define("gaussian_slots", "", _open_slots)
_define("gaussian_sweep", _GIVEN + "Tensor slot, " + _OPTIONS, _sweep)
