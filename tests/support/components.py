"""Helpers for tests that run over the registry."""

import torch

from capsule_zoo import registry


def built_in(kind):
    """The names that this distribution provides, whatever else is installed."""
    return [e.name for e in registry.entries(kind).values() if e.provider == registry.BUILT_IN]


def randomised(module, std=0.5):
    """Move every parameter off its start, where zeros and ones would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=std)
    return module


def routed(layer, inputs):
    """What a layer's routing returns on stored votes, couplings included."""
    with layer.recording() as record:
        layer(inputs)
    return record.routed


# Inputs at which the large models are cheap. Their layers are the same at any size.
_SMALL_INPUTS = {
    "baseline-cnn": (1, 4, 5),
    "original-capsnet": (1, 19, 21),
    "hybridsn": (14, 10, 11),
    "matrix-capsnet": (1, 17, 21),
}


def small_model(name):
    """A model's class, with a smaller default input if its own is costly."""
    cls = registry.load_component("model", name)
    if name in _SMALL_INPUTS:
        return type(cls.__name__, (cls,), {"default_input_shape": _SMALL_INPUTS[name]})
    return cls
