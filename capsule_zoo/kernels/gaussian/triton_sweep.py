"""The Gaussian sweep on a GPU. ``operators.py`` says what it computes, ``csrc/backward.h`` how.

Whatever touches a vote is a Triton kernel. The competition, and all else that has one number for
each (row, child, parent), is torch. Importing this does not import Triton.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsule_zoo.kernels import triton_sweep as tiling
from capsule_zoo.kernels.gaussian.definition import Pass
from capsule_zoo.kernels.gaussian.sizes import couplings_size, padded_rows, term_size
from capsule_zoo.kernels.votes import Votes


class _Quadratic(NamedTuple):
    """``<e, slope + curve * e / 2>`` for ``e = vote - centre``, for each row and parent."""

    centre: Tensor
    slope: Tensor
    curve: Tensor


def forward(votes: Votes, given: Pass, prior: float, leak: bool) -> list[Tensor]:
    zeros = _zeros_per_parent(votes)
    if given.reads_votes:
        logits = _evaluate(votes, _logits_quadratic(given, zeros))
    else:
        logits = zeros.new_zeros(votes.sizes[:3])
    if given.bias is not None:
        logits += given.bias[:, None]
    if given.logits is not None:
        logits += given.logits
    kept = zeros.new_empty(couplings_size(votes, given))
    couplings = votes.compete(logits, leak)
    stored = _couplings_in(kept, votes, given)
    stored.copy_(couplings[..., : stored.shape[2]])

    weights = _activate(couplings, given)
    mass = weights.sum(dim=1)
    total = (mass + prior)[..., None]
    mean = _sum_moments(votes, weights, zeros)[0] / total
    variance = _sum_moments(votes, weights, mean)[1] / total
    worth = torch.zeros_like(mass) if given.worth is None else (weights * given.worth).sum(dim=1)
    return [mass, mean, variance, worth, kept]


def backward(
    votes: Votes, given: Pass, prior: float, kept: list[Tensor], upstream: list[Tensor]
) -> list[Tensor]:
    mass, mean, variance, _, stored = kept
    d_mass, d_mean, d_variance, d_total_worth = upstream
    couplings = _couplings_in(stored, votes, given).expand(votes.sizes[:3])
    weights = _activate(couplings, given)
    terms = mass.new_empty((1 + given.reads_votes, term_size(votes)))
    total = (mass + prior)[..., None]
    curve = 2 * d_variance / total
    quadratic = _Quadratic(mean, (d_mean - prior * mean * curve) / total, curve)
    _write_term(terms[0], votes, weights, quadratic)

    d_weights = _evaluate(votes, quadratic)
    d_weights += (d_mass - 0.5 * (curve * variance).sum(dim=2))[:, None]
    found = {}
    if given.worth is not None:
        d_weights += d_total_worth[:, None] * given.worth
        found["worth"] = (weights * d_total_worth[:, None]).sum(dim=0)
    found["activation"] = (couplings * d_weights).sum(dim=2)
    if not given.is_uniform:
        pull = _activate(found["activation"][..., None], given)
        if votes.across:
            pull = votes.unfold(_fold(votes, pull))
        found["logits"] = d_logits = weights * d_weights - couplings * pull
        found["bias"] = d_logits.sum(dim=1)
    if given.reads_votes:
        quadratic = _logits_quadratic(given, _zeros_per_parent(votes))
        _write_term(terms[1], votes, d_logits, quadratic)
        first, second = _sum_moments(votes, d_logits, quadratic.centre)
        found["centre"] = -quadratic.curve * first - quadratic.slope * found["bias"][..., None]
        found["precision"], found["target"] = -0.5 * second, first.clone()
    elif given.centre is not None:
        found["centre"] = torch.zeros_like(mean)
    named = given._asdict().items()
    return [*(mass.new_empty(0) if x is None else found[name] for name, x in named), terms]


def gradients(votes: Votes, terms: list[Tensor]) -> list[Tensor]:
    from capsule_zoo.kernels.gaussian.triton_kernels import gradients_kernel

    rows, children, parents, out_dim = votes.sizes
    sizes, joined = constants(votes, backward=True), torch.cat(terms)
    chunks, chunk_size = tiling.split_loop(_count_blocks(votes, sizes), children)
    d_seen = joined.new_empty((rows, children, votes.poses.shape[2]))
    d_weight = joined.new_empty((chunks, *votes.weight.shape))
    d_shift = joined.new_empty((chunks, children, parents, out_dim))
    sizes |= {"chunk_size": chunk_size, "count": len(joined), "padded_rows": padded_rows(votes)}
    _launch(gradients_kernel[children, chunks], votes, [joined, d_seen, d_weight, d_shift], sizes)
    return [
        _fold(votes, d_seen),
        _swap_matrix_axes(votes, d_weight.sum(0)),
        joined.new_empty(0) if votes.shift is None else d_shift.sum(0),
    ]


def constants(votes: Votes, *, backward: bool) -> dict[str, Any]:
    """Return the kernels' compile-time sizes and their number of warps."""
    sizes = tiling.constants(votes.weight.shape, torch.float32, backward=backward)
    strips = votes.poses.shape[2] // votes.weight.shape[3]
    padded = tiling.pad_to_power(strips)
    return sizes | {"S": strips, "PAD_S": padded, "BLOCK": max(sizes["BLOCK"], padded)}


def _zeros_per_parent(votes: Votes) -> Tensor:
    rows, _, parents, out_dim = votes.sizes
    return votes.poses.new_zeros(rows, parents, out_dim)


def _logits_quadratic(given: Pass, zeros: Tensor) -> _Quadratic:
    centre = zeros if given.centre is None else given.centre
    slope = zeros if given.target is None else given.target
    return _Quadratic(centre, slope, zeros if given.precision is None else -given.precision)


def _activate(values: Tensor, given: Pass) -> Tensor:
    return values if given.activation is None else values * given.activation[..., None]


def _couplings_in(flat: Tensor, votes: Votes, given: Pass) -> Tensor:
    """A uniform pass keeps those of the first parent alone."""
    rows, children, parents, _ = votes.sizes
    shape = rows, children, 1 if given.is_uniform else parents
    return flat[: math.prod(shape)].view(shape)


def _write_term(term: Tensor, votes: Votes, weights: Tensor, quadratic: _Quadratic) -> None:
    """Lay out the weights, then the intercepts and slopes of the quadratic's derivative."""
    rows, children, parents, out_dim = votes.sizes
    pairs = padded_rows(votes) * children * parents
    term[:pairs].view(-1, children, parents)[:rows] = weights
    intercepts, slopes = term[pairs:].view(2, -1, parents, out_dim)[:, :rows]
    torch.addcmul(quadratic.slope, quadratic.curve, quadratic.centre, value=-1, out=intercepts)
    slopes.copy_(quadratic.curve)


def _fold(votes: Votes, values: Tensor) -> Tensor:
    """The transpose of ``Votes.unfold``. Each view of a cell has its own slot, so sums repeat."""
    if votes.windows is None:
        return values
    (batch, capsules, _), taps = votes.poses.shape, votes.windows.shape[1]
    by_tap = values.new_zeros(batch, capsules // votes.types, taps, votes.types, values.shape[2])
    views = values.view(batch, *votes.windows.shape, votes.types, -1)
    by_tap[:, votes.windows, torch.arange(taps, device=values.device)] = views
    return by_tap.sum(dim=2).transpose(1, 2).flatten(1, 2).contiguous()


def _evaluate(votes: Votes, quadratic: _Quadratic) -> Tensor:
    """Return the quadratic of every vote, (rows, children, parents)."""
    return _sweep(votes, quadratic.centre, torch.stack(quadratic[1:]), sums=False)


def _sum_moments(votes: Votes, weights: Tensor, centre: Tensor) -> Tensor:
    """Return the weighted sums of ``vote - centre`` and of its square, stacked."""
    return _sweep(votes, centre, weights, sums=True).sum(0)


def _sweep(votes: Votes, centre: Tensor, operand: Tensor, *, sums: bool) -> Tensor:
    from capsule_zoo.kernels.gaussian.triton_kernels import sweep_kernel

    sizes = constants(votes, backward=False)
    blocks = _count_blocks(votes, sizes)
    chunks, chunk_size = tiling.split_loop(votes.sizes[1], blocks)
    result = centre.new_empty((chunks, 2, *centre.shape) if sums else votes.sizes[:3])
    sizes |= {"chunk_size": chunk_size, "SUMS": sums}
    _launch(sweep_kernel[blocks, chunks], votes, [centre, operand, result], sizes)
    return result


def _count_blocks(votes: Votes, sizes: dict[str, Any]) -> int:
    return math.ceil(votes.sizes[0] * sizes["PAD_S"] / sizes["BLOCK"])


def _swap_matrix_axes(votes: Votes, weight: Tensor) -> Tensor:
    """A matrix pose is multiplied on the right, and a strip on the left."""
    return (weight.mT if votes.is_matrix else weight).contiguous()


def _launch(kernel: Any, votes: Votes, tensors: list[Tensor], sizes: dict[str, Any]) -> None:
    poses, weight, shift, windows, _ = votes
    with tiling.select_device(poses):
        # What stands in for a missing shift or missing windows is never read.
        kernel(
            poses,
            _swap_matrix_axes(votes, weight),
            weight if shift is None else shift,
            poses.new_empty(1, dtype=torch.long) if windows is None else windows.contiguous(),
            *(tensor.contiguous() for tensor in tensors),
            rows=votes.sizes[0],
            children=votes.sizes[1],
            positions=1 if windows is None else len(windows),
            types=votes.types,
            cells=poses.shape[1] // votes.types,
            shifted=int(shift is not None),
            **sizes,
        )
