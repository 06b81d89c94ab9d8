"""Holding a routing's ``route`` to its ``forward``, in a layer as it was configured."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules
from capsule_zoo.functional import length
from capsule_zoo.layers.routed import RoutedLayer, as_capsules

Results = dict[str, Tensor]

_TOLERANCE = 1e-3
# A gradient this far below the largest result is what rounding leaves of zero.
_NEGLIGIBLE = 1e-6
_CHILD_LENGTH, _VOTE_LENGTH = 0.8, 2.0


def require_agreement(layer: RoutedLayer, inputs: Tensor | Capsules) -> None:
    """Refuse a routing whose two methods differ on these inputs, in a result or a gradient.

    Copies are compared on the CPU, in float64 if the routing allows it, so the run's device and
    precision play no part. A mode in which the routing draws random numbers cannot be compared.
    """
    if not layer.fusable:
        return
    with torch.random.fork_rng(devices=[]):
        try:
            difference = _search_for_difference(layer, as_capsules(inputs), torch.float64)
        except RuntimeError:
            difference = _search_for_difference(layer, as_capsules(inputs), torch.float32)
    if difference:
        raise InputError(
            f"The routing '{layer.routing_name}' has a route and a forward that disagree with "
            f"these options: {difference}. It would train on route and be diagnosed from forward. "
            "Make them compute the same, or remove route (in a subclass: route = None)."
        )


def _search_for_difference(layer: RoutedLayer, given: Capsules, dtype: torch.dtype) -> str:
    fresh = copy.deepcopy(layer).to("cpu", dtype)
    pose, activation = (each.detach().to("cpu", dtype) for each in (given.pose, given.activation))
    short = Capsules(pose, activation, grid=given.grid)
    # The votes of an untrained network are so short that most options change next to nothing.
    long = replace(short, pose=pose * _CHILD_LENGTH / length(pose).mean())
    strong = copy.deepcopy(fresh)
    spread = _VOTE_LENGTH / layer.shape.out_dim**0.5
    strong.weight.data.normal_(std=spread, generator=torch.Generator().manual_seed(0))
    return (
        compare_methods(fresh.train(), short)
        or compare_methods(fresh.eval(), long)
        or compare_methods(strong.train(), long)
        or compare_methods(strong.eval(), long)
    )


def compare_methods(layer: RoutedLayer, inputs: Capsules, backend: str = "torch") -> str:
    """Say how ``route`` on a backend differs from ``forward``; "" if it does not, or is random."""
    before = torch.get_rng_state()
    expected = run_backend(layer, inputs, "reference")
    difference = _describe_difference(run_backend(layer, inputs, backend), expected)
    if not difference or not torch.equal(before, torch.get_rng_state()):
        return ""
    # Randomness may also come from another generator than torch's.
    is_random = _describe_difference(run_backend(layer, inputs, "reference"), expected)
    return "" if is_random else difference


@torch.enable_grad()
def run_backend(layer: RoutedLayer, inputs: Capsules, backend: str) -> Results:
    """Return the results and gradients of a copy of the layer."""
    layer, inputs = copy.deepcopy(layer).requires_grad_(), copy.deepcopy(inputs)
    layer.backend = backend
    leaves = {"children's poses": inputs.pose, "children's activations": inputs.activation}
    for leaf in leaves.values():
        leaf.requires_grad_()
    results = {k: v for k, v in vars(layer(inputs)).items() if isinstance(v, Tensor)}
    return add_gradients(results, layer, leaves)


def add_gradients(results: Results, module: nn.Module, inputs: Results) -> Results:
    """Add the gradients of an uneven sum of the results. A plain sum has none through a softmax."""
    leaves = inputs | {name: p for name, p in module.named_parameters() if p.requires_grad}
    terms = [
        (value.flatten() * torch.arange(value.numel(), device=value.device).cos()).sum()
        for value in results.values()
        if value.requires_grad
    ]
    if not terms:
        return results
    found = torch.autograd.grad(terms, list(leaves.values()), materialize_grads=True)
    return results | {f"gradient for the {k}": v for k, v in zip(leaves, found, strict=True)}


@torch.no_grad()
def _describe_difference(actual: Results, expected: Results) -> str:
    floor = _NEGLIGIBLE * max(float(value.nan_to_num().norm()) for value in expected.values())
    for name in expected | actual:
        if name not in actual or name not in expected or actual[name].shape != expected[name].shape:
            return f"they differ in the shape or presence of the {name}"
        found, wanted = actual[name].nan_to_num(), expected[name].nan_to_num()
        gap, size = float((found - wanted).norm()), float(max(wanted.norm(), found.norm()))
        if gap > _TOLERANCE * size + floor:
            return f"the {name} differs by {gap / size:.1%}"
    return ""
