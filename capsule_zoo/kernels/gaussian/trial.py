"""The self-check of the Gaussian sweep."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsule_zoo.kernels.gaussian.definition import Pass
from capsule_zoo.kernels.gaussian.sweep import GaussianSweep
from capsule_zoo.kernels.trial import CHECKED_MATRICES, Matrices, relative_error
from capsule_zoo.kernels.triton_sweep import size_to_loop
from capsule_zoo.kernels.votes import Votes

Form = tuple[Matrices, int]
"""The shape of one child's weights, and the size of a pose: a square if it is a matrix."""

CHECKED_FORMS = (*((each, each[2]) for each in CHECKED_MATRICES), ((16, 4, 4), 16))

_WINDOWS, _CELLS = ((0, 1), (1, 2), (2, 3)), 4


def self_check(
    backend: str, device: torch.device, dtype: torch.dtype, forms: Sequence[Form] = CHECKED_FORMS
) -> float:
    """Return a backend's worst error in any moment or gradient, against float64 on the CPU."""
    actual: list[Tensor] = []
    expected: list[Tensor] = []
    for form in forms:
        for has_windows in (False, True):
            actual += _run(form, has_windows, backend, device, dtype)
            expected += _run(form, has_windows, "torch", torch.device("cpu"), torch.float64)
    return relative_error(actual, expected)


def _run(
    form: Form, has_windows: bool, backend: str, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return the moments of a uniform pass and of one with every argument, and all gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, spread: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (spread * values).to(device, dtype).requires_grad_()

    matrices, in_dim = form
    rows, children = size_to_loop(matrices, torch.float32)
    spread = 1 / matrices[2] ** 0.5
    if has_windows:
        poses = draw(2, children * _CELLS, in_dim)
        weight = draw(2 * children, *matrices, spread=spread)
        votes = Votes(poses, weight, None, torch.tensor(_WINDOWS, device=device), across=True)
        votes = votes._replace(shift=draw(*votes.sizes[1:]))
    else:
        poses = draw(rows, children, in_dim)
        votes = Votes(poses, draw(children, *matrices, spread=spread))
    spread = 1 / votes.sizes[3] ** 0.5
    fields = [draw(*shape, spread=spread) for shape in Pass.shapes(votes).values()]
    with torch.enable_grad():
        sweep, given = GaussianSweep(votes, backend), Pass(fields[0].exp(), *fields[1:])
        # Without the leak, a lone parent's logits would have no gradient to compare.
        moments = [*sweep(Pass(given.activation), 0.1, False)[:3], *sweep(given, 0.1, True)]
    leaves = [*(part for part in votes[:3] if part is not None), *fields]
    upstream = [draw(*moment.shape) for moment in moments]
    return [*moments, *torch.autograd.grad(moments, leaves, upstream)]
