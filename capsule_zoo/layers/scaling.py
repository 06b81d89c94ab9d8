"""Finding the size of a layer's first transforms by trying its routing."""

import copy
from collections.abc import Callable, Sequence

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo.contracts import Capsules, Routed, Routing, Squash
from capsule_zoo.functional import length, normalise, widened

_CHILD_LENGTH = 0.5
# The usual squash squares what is shorter than one half, so its parents need some room above that.
_SQUASHED_LENGTH = 0.65
_OTHER_PARENTS = 0.1
FAINT, _DECIDED = 0.05, 0.1
_OCTAVES, _HALVINGS = 16.0, 9
_PARENTS_TRIED = 64


def holds_values(weight: Tensor) -> bool:
    """Whether a layer can be tried: its weight is neither a meta tensor nor a fake one."""
    return type(weight) is nn.Parameter and not weight.is_meta


def has_telling_lengths(squash: nn.Module) -> bool:
    """Whether a routing with this squash says by a capsule's length how active it is."""
    return isinstance(squash, Squash) and squash.bounded


def rescale(tensors: Sequence[Tensor], measure: Callable[[], Tensor], wanted: float) -> None:
    """Scale the tensors until a measure that rises with them has the wanted mean, if it can."""
    starts = [tensor.clone() for tensor in tensors]

    def apply(octaves: float) -> None:
        for tensor, start in zip(tensors, starts, strict=True):
            tensor.copy_(start * 2**octaves)

    low, high = -_OCTAVES, _OCTAVES
    for _ in range(_HALVINGS):
        apply(middle := (low + high) / 2)
        low, high = (middle, high) if measure().mean() < wanted else (low, middle)
    apply(0 if low == -_OCTAVES or high == _OCTAVES else (low + high) / 2)


def measure_sharpness(routed: Routed) -> Tensor:
    """Return how far each child's couplings are from even ones, as a divergence in nats."""
    if routed.couplings is None:
        return torch.zeros(())
    shares = widened(routed.couplings).clamp(min=1e-12)
    shares = shares / shares.sum(dim=-1, keepdim=True)
    return (shares * (shares * shares.shape[-1]).log()).sum(dim=-1)


def favour_one_parent(weight: Tensor, faint: Routed) -> None:
    """Give each child one parent, in turn: an orthogonal transform for it, and small ones besides.

    Long parents need long votes. Were all of a child's equally long, agreement would choose among
    them by chance, and each layer would triple the gradient. A routing that is as decided on
    ``faint`` votes gains nothing by this, and is left alone.
    """
    if measure_sharpness(faint).mean() > _DECIDED:
        return
    children, parents = (torch.arange(size, device=weight.device) for size in weight.shape[:2])
    turn = min(len(children), len(parents))
    others = children[:, None] % turn != parents % turn
    left, spectrum, right = torch.linalg.svd(widened(weight[~others]), full_matrices=False)
    weight[~others] = (left @ right * spectrum.square().mean().sqrt()).to(weight.dtype)
    if others.any():
        share = (weight[others].square().mean() / weight[~others].square().mean()).sqrt()
        weight[others] *= _OTHER_PARENTS / share.nan_to_num(1.0).clamp(min=_OTHER_PARENTS)


@torch.no_grad()
def keep_length(weight: Tensor, routing: Routing, overlap: int) -> None:
    """Scale fresh transforms so that unrelated children give parents no shorter than they are.

    ``overlap`` is the number of windows whose parents compete for each child.
    """
    children, in_dim, parents, out_dim = routing.shape
    trial, samples = copy.deepcopy(routing), overlap * max(2, _PARENTS_TRIED // (parents * overlap))
    directions = F.normalize(weight.new_empty(samples, children, in_dim).normal_(), dim=-1)
    inputs = Capsules(_CHILD_LENGTH * directions, _CHILD_LENGTH * length(directions))
    noise = weight.new_empty(samples, children, parents, out_dim).normal_()

    def compete(logits: Tensor, leak: bool = False) -> Tensor:
        rivals = rearrange(logits, "(b w) i j -> b i (w j)", w=overlap)
        shares = normalise(rivals, "leaky" if leak else "softmax")
        return rearrange(shares, "b i (w j) -> (b w) i j", w=overlap)

    def route(factor: float) -> Routed:
        spread = _CHILD_LENGTH * (weight.square().sum(dim=-1).mean(dim=-1) / in_dim).sqrt()
        spread = spread.repeat_interleave(children // len(weight), dim=0)
        return trial(factor * spread[..., None] * noise, inputs, compete)

    def measure_length(factor: float = 1.0) -> Tensor:
        return length(route(factor).pose)

    if has_telling_lengths(routing.squash):
        favour_one_parent(weight, route(FAINT))
        rescale([weight], measure_length, _SQUASHED_LENGTH)
    elif measure_length(2).mean() > 1.5 * measure_length().mean():  # Else it normalises its poses.
        rescale([weight], measure_length, _CHILD_LENGTH)
