"""How a routing's loss term and figures travel through the layers, in their return values."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules, Routed
from capsule_zoo.functional import widened


def take_terms(routed: Routed, parents: Capsules) -> Capsules:
    """Give ``parents`` the routing's loss and figures, as one value for each sample."""
    if routed.loss is None and not routed.figures:
        return parents
    rows, samples = len(routed.pose), len(parents.pose)

    def per_sample(name: str, values: Tensor) -> Tensor:
        if not isinstance(values, Tensor) or values.shape[:1] not in ((), (rows,)):
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"A routing's {name} must be a tensor: a scalar, or with the batch of {rows} on "
                f"its first axis. This one is {found}."
            )
        wide = widened(values)
        if not samples:
            return wide.flatten()[:0]
        return wide.reshape(samples, -1).mean(dim=1) if wide.ndim else wide.expand(samples)

    loss = None if routed.loss is None else per_sample("loss", routed.loss)
    given = routed.figures or {}
    figures = {name: per_sample(f"figure '{name}'", given[name]).detach() for name in given}
    return replace(parents, loss=loss, figures=figures or None)


def carry_terms(children: Capsules, parents: Capsules) -> Capsules:
    """Add the terms of the layers below. A figure's name gets _2, _3 and so on as it recurs."""
    if children.loss is None and not children.figures:
        return parents
    loss = parents.loss
    if children.loss is not None:
        loss = children.loss if loss is None else children.loss + loss
    figures = dict(children.figures or {})
    for name, values in (parents.figures or {}).items():
        free, count = name, 1
        while free in figures:
            count += 1
            free = f"{name}_{count}"
        figures[free] = values
    return replace(parents, loss=loss, figures=figures or None)


def join_capsules(pieces: Sequence[Capsules]) -> Capsules:
    """Join the results for the pieces of a batch."""
    first = pieces[0]
    tensors = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
    joined = {name: torch.cat([getattr(piece, name) for piece in pieces]) for name in tensors}
    tables = [piece.figures or {} for piece in pieces]
    figures = {name: torch.cat([table[name] for table in tables]) for name in tables[0]}
    return replace(first, **joined, figures=figures or None)  # type: ignore[arg-type]
