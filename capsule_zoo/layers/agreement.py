"""Holding a routing's ``route`` to its ``forward``, in a layer as it was configured."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.contracts import Capsules
from capsule_zoo.functional import length
from capsule_zoo.layers.routed import RoutedLayer, as_capsules

_TOLERANCE = 1e-3
# A gradient this far below the largest result is what rounding leaves of zero.
_NEGLIGIBLE = 1e-6
_CHILD_LENGTH = 0.8
_VOTE_LENGTH = 2.0


@torch.enable_grad()
def require_agreement(layer: RoutedLayer, inputs: Tensor | Capsules) -> None:
    """Refuse a routing whose two methods differ on these inputs, in a result or a gradient.

    Copies are compared on the CPU, in float64 if the routing allows it, so the run's device and
    precision play no part. A mode in which the routing draws random numbers cannot be compared.
    """
    if not layer.fusable:
        return
    with torch.random.fork_rng(devices=[]):
        try:
            difference = _find_difference(layer, inputs, torch.float64)
        except RuntimeError:
            difference = _find_difference(layer, inputs, torch.float32)
    if difference is not None:
        raise InputError(
            f"The routing '{layer.routing_name}' has a route and a forward that disagree with "
            f"these options: {difference}. It would train on route and be diagnosed from forward. "
            "Make them compute the same, or remove route (in a subclass: route = None)."
        )


def _find_difference(
    layer: RoutedLayer, inputs: Tensor | Capsules, dtype: torch.dtype
) -> str | None:
    fresh = copy.deepcopy(layer).to("cpu", dtype)
    given = as_capsules(inputs)
    pose = given.pose.detach().to("cpu", dtype)
    activation = given.activation.detach().to("cpu", dtype)
    short = Capsules(pose, activation, grid=given.grid)
    # The votes of an untrained network are so short that most options change next to nothing.
    long = replace(short, pose=pose * _CHILD_LENGTH / length(pose).mean())
    strong = copy.deepcopy(fresh)
    spread = _VOTE_LENGTH / layer.shape.out_dim**0.5
    strong.weight.data.normal_(std=spread, generator=torch.Generator().manual_seed(0))
    trials = [
        (fresh, short, True),
        (fresh, long, False),
        (strong, long, True),
        (strong, long, False),
    ]
    for module, children, training in trials:
        module.train(training)
        as_grid = isinstance(inputs, Tensor) and inputs.ndim == 5
        difference = _compare_methods(module, children.pose if as_grid else children)
        if difference is not None:
            return difference
    return None


def _compare_methods(layer: RoutedLayer, inputs: Tensor | Capsules) -> str | None:
    before = torch.get_rng_state()
    expected = _run_backend(layer, inputs, "reference")
    actual = _run_backend(layer, inputs, "torch")
    difference = _describe_difference(actual, expected)
    if difference is None or not torch.equal(before, torch.get_rng_state()):
        return None
    # Randomness may also come from another generator than torch's.
    is_random = _describe_difference(_run_backend(layer, inputs, "reference"), expected)
    return None if is_random else difference


def _run_backend(layer: RoutedLayer, inputs: Tensor | Capsules, backend: str) -> dict[str, Tensor]:
    """Return a copy's results, and the gradients of one fixed mixture of them."""
    layer = copy.deepcopy(layer)
    layer.backend = backend
    inputs = copy.deepcopy(inputs)
    leaves = {f"'{name}'": value for name, value in layer.named_parameters()}
    if isinstance(inputs, Capsules):
        leaves |= {"the children's poses": inputs.pose, "their activations": inputs.activation}
    else:
        leaves["the children's poses"] = inputs
    for leaf in leaves.values():
        leaf.requires_grad_()
    parents = layer(inputs)
    results = {"the poses": parents.pose, "the activations": parents.activation}
    if parents.logits is not None:
        results["the logits"] = parents.logits
    generator = torch.Generator().manual_seed(0)
    terms = [
        (each * torch.randn(each.shape, generator=generator)).sum() for each in results.values()
    ]
    total = torch.stack(terms).sum()
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    for name, gradient in zip(leaves, gradients, strict=True):
        results[f"the gradients of {name}"] = gradient
    return {name: value.detach() for name, value in results.items()}


def _describe_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    if actual.keys() != expected.keys():
        return "only one of them returns logits"
    floor = _NEGLIGIBLE * max(float(value.norm()) for value in expected.values())
    for name, wanted in expected.items():
        if actual[name].shape != wanted.shape:
            return f"{name} differ in shape"
        gap = float((actual[name] - wanted).norm())
        size = max(float(wanted.norm()), float(actual[name].norm()))
        if gap > _TOLERANCE * size + floor:
            return f"{name} differ by {gap / size:.1%}"
    return None
