"""Start values and learning rates with which signal and gradient survive a stack of capsules.

A squash shrinks short capsules, the usual one quadratically, and a mean of unrelated votes is far
shorter than one of them. So layers that each start well on their own leave nothing after a few.
The rules here measure what a routing does, and know none by name.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Capsules, Routed
from capsule_zoo.functional import length
from capsule_zoo.layers.primary import PrimaryCapsules
from capsule_zoo.layers.routed import RoutedLayer, as_capsules
from capsule_zoo.layers.scaling import (
    FAINT,
    favour_one_parent,
    has_telling_lengths,
    measure_sharpness,
    rescale,
)

# Above a length of one half, the usual squash damps changes of scale and does not square them.
_HIDDEN_LENGTH = 0.75
_CLASS_LENGTH = 0.2
# Couplings that start sharper than this multiply the gradient's noise.
_SHARPNESS = 0.02
# Poses that nothing normalises grow in training, and more so in each layer, so those start softer.
_SOFTER_PER_LAYER, _LEAST_SHARPNESS = 5, 1e-4
# The size of transforms that a usual rate suits, and of a routing's own parameters. Those take
# smaller steps, as theirs tend to add up over all the children.
_USUAL_TRANSFORM, _USUAL_PARAMETER = 0.06, 0.7
_USUAL_FAN_IN = 128
# A smaller effect of a parameter on its layer is rounding.
_NO_EFFECT = 3e-4
_FIRST_EFFECT = 0.2
_CENTRINGS = 3


@torch.no_grad()
def calibrate(network: nn.Module, inputs: Tensor | Capsules) -> dict[str, float]:
    """Fit the fresh capsule layers of any module to a few inputs, in the order in which they run.

    Primary and hidden capsules get a length that the squash keeps, and the last layer's a short
    one. A routing without such lengths gets votes close enough for nearly even couplings, and
    activations near one half.

    Returns:
        By parameter name, the multiple of the learning rate that suits its new size.
    """
    layers = [m for m in network.modules() if isinstance(m, PrimaryCapsules | RoutedLayer)]
    routed = [layer for layer in layers if isinstance(layer, RoutedLayer)]
    factors: dict[Tensor, float] = {}

    # Steps add up over a weight's inputs, and without a squash nothing bounds what they do.
    is_bounded = all(has_telling_lengths(layer.routing.squash) for layer in routed)

    def choose_rate(weight: Tensor, fan_in: int) -> float:
        size = float(weight.square().mean().sqrt()) or _USUAL_TRANSFORM
        crowding = 1.0 if is_bounded else max(1.0, fan_in / _USUAL_FAN_IN)
        return size / (_USUAL_TRANSFORM * crowding**0.5)

    def fit(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if isinstance(layer, PrimaryCapsules):
            _scale_primary(layer, arguments[0])
            if not is_bounded:
                weight = layer.conv.weight
                factors[weight] = min(1.0, choose_rate(weight, weight[0].numel()))
        elif isinstance(layer, RoutedLayer):
            children = as_capsules(arguments[0])
            _scale_votes(layer, children, routed.index(layer), is_last=layer is routed[-1])
            _centre_logits(layer, children)
            fan_in = layer.shape.in_capsules * layer.weight.shape[-1]
            factors[layer.weight] = choose_rate(layer.weight, fan_in)
            for parameter, effect in _measure_effects(layer, children).items():
                factors[parameter] = 1 / (effect * _USUAL_PARAMETER)
                if not parameter.any():  # Zeros may cut off the gradient of all the layers below.
                    parameter.normal_(std=_FIRST_EFFECT / effect)

    with ExitStack() as stack:
        for module in network.modules():
            stack.callback(setattr, module, "training", module.training)
        # A routing's own running statistics would take long to come down to such small votes.
        own = {buffer for layer in routed for buffer in layer.buffers()}
        for buffer in set(network.buffers()) - own:
            stack.callback(buffer.copy_, buffer.clone())
        for norm in (m for layer in routed for m in layer.modules() if hasattr(m, "momentum")):
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.momentum = 1.0  # type: ignore[assignment]
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(fit))
            if isinstance(layer, RoutedLayer) and layer.backend == "triton":
                # A model is built on the CPU, where Triton cannot run.
                stack.callback(setattr, layer, "backend", layer.backend)
                layer.backend = "auto"
        network.train()(inputs)
    return {name: factors[p] for name, p in network.named_parameters() if p in factors}


def _scale_primary(layer: PrimaryCapsules, features: Tensor) -> None:
    parameters = list(layer.conv.parameters())
    if has_telling_lengths(layer.squash):
        rescale(parameters, lambda: length(layer.forward(features).pose), _HIDDEN_LENGTH)
    else:
        rescale(parameters, lambda: layer.conv(features).square(), 1.0)


def _scale_votes(layer: RoutedLayer, children: Capsules, depth: int, *, is_last: bool) -> None:
    if not has_telling_lengths(layer.routing.squash):
        # First the size that the routing's own start gives to the votes of children of length 1.
        layer.weight.div_(length(children.pose).square().mean().sqrt())
        sharpness = _SHARPNESS
        if not is_last and _follows_scale(layer, children):
            sharpness = max(_SHARPNESS / _SOFTER_PER_LAYER**depth, _LEAST_SHARPNESS)
        rescale(
            [layer.weight], lambda: measure_sharpness(_record_routed(layer, children)), sharpness
        )
        return
    if not is_last:
        faint = replace(children, pose=FAINT * children.pose)
        favour_one_parent(layer.weight, _record_routed(layer, faint))
    wanted = _CLASS_LENGTH if is_last else _HIDDEN_LENGTH
    rescale([layer.weight], lambda: length(layer.forward(children).pose), wanted)


def _follows_scale(layer: RoutedLayer, children: Capsules) -> bool:
    """Whether longer children give longer parents."""
    doubled = replace(children, pose=2 * children.pose)
    return bool(layer.forward(doubled).pose.norm() > 1.5 * layer.forward(children).pose.norm())


def _record_routed(layer: RoutedLayer, children: Capsules) -> Routed:
    with layer.recording() as record:
        layer.forward(children)
    assert record.routed is not None
    return record.routed


def _centre_logits(layer: RoutedLayer, children: Capsules) -> None:
    """Take Newton steps towards a mean logit of zero, shared by the routing's own parameters."""
    parameters = [p for p in layer.routing.parameters() if p.requires_grad]
    for _ in range(_CENTRINGS if parameters else 0):
        with torch.enable_grad():
            logits = layer.forward(children).logits
            if logits is None or not logits.requires_grad or abs(offset := logits.mean()) < 0.1:
                return
            slopes = torch.autograd.grad(offset, parameters, materialize_grads=True)
        pairs = zip(parameters, slopes, strict=True)
        movers = [(p, slope.sum()) for p, slope in pairs if abs(slope.sum()) > _NO_EFFECT]
        for parameter, slope in movers:
            parameter.sub_(offset / slope / len(movers))


def _measure_effects(layer: RoutedLayer, children: Capsules) -> dict[Tensor, float]:
    """Return by what share the parents change for noise of 1 on each of a routing's parameters."""
    parameters = [p for p in layer.routing.parameters() if p.requires_grad]
    if not parameters:
        return {}
    with torch.enable_grad():
        parents = layer.forward(children)
        pose, logits = parents.pose, parents.logits
        probe = (pose * torch.randn_like(pose)).sum() / pose.detach().norm()
        if logits is not None:
            probe = probe + (logits * torch.randn_like(logits)).sum() / logits.numel() ** 0.5
        slopes = torch.autograd.grad(probe, parameters, materialize_grads=True)
    effects = {p: float(slope.norm()) for p, slope in zip(parameters, slopes, strict=True)}
    return {p: effect for p, effect in effects.items() if effect > _NO_EFFECT}
