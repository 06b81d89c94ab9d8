"""Every routing x squash x front end x decoder takes a finite step, or is refused with a reason."""

from itertools import product

import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.functional import reconstruction_error
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry import load_component
from support.components import built_in

SHAPE = (3, 5, 6)
TINY = {
    "conv": {"channels": [4], "kernel_size": [3]},
    "conv3d": {"filters": [2], "channels": 4}
    | {"band_kernel": [3], "band_stride": [1], "spatial_kernel": [1]},
    "timm": {"backbone": "test_resnet", "stage": 0, "zoom": 1},
    "mlp": {"hidden": [4]},
    "deconv": {"channels": [2, 2]},
}


def build(frontend, decoder, **parts):
    return cz.create_model(
        "original-capsnet",
        input_shape=SHAPE,
        num_classes=3,
        frontend={"name": frontend, **TINY.get(frontend, {})},
        decoder={"name": decoder, **TINY.get(decoder, {})},
        primary_types=2,
        primary_kernel=1,
        primary_stride=1,
        class_dim=4,
        **parts,
    )


def assert_finite_step(model):
    images, labels = torch.rand(3, *SHAPE), torch.arange(3)
    output = model(images, labels)
    loss = model.loss(output, labels, 0.5)
    if output.reconstruction is not None:
        loss = loss + reconstruction_error(output.reconstruction, images)
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    assert loss.isfinite() and torch.cat(gradients).isfinite().all()
    assert torch.cat(gradients).any()


def as_advised(routing, squash, loss):
    """Return the parts that work, having seen that any refusal of these names them."""
    parts = {"routing": routing, "squash": squash, "loss": loss}
    cls = load_component("routing", routing)
    if squash and cls.default_squash is None:
        refusal, remedy = "uses no squash.*Leave the squash out", None
    elif (loss or cls.default_loss or "margin") == "margin" and not is_bounded(squash, cls):
        refusal, remedy = "needs capsule lengths.*--loss cross-entropy", {"loss": "cross-entropy"}
    else:
        return parts
    with pytest.raises(cz.InputError, match=refusal):
        build("conv", "none", **parts)
    return remedy and parts | remedy


def is_bounded(squash, routing):
    return load_component("squash", squash or routing.default_squash or "standard").bounded


@pytest.mark.parametrize("routing", built_in("routing"))
def test_every_squash_front_end_and_decoder(routing, monkeypatch):
    # The dry run that weighs a model against the memory costs more than these tiny steps.
    monkeypatch.setattr(Blueprint, "_outline", lambda *_: None)
    squashless = load_component("routing", routing).default_squash is None
    for squash in [None] * squashless + built_in("squash"):
        if parts := as_advised(routing, squash, None):
            for frontend, decoder in product(built_in("frontend"), built_in("decoder")):
                assert_finite_step(build(frontend, decoder, **parts))


@pytest.mark.parametrize("loss", built_in("loss"))
@pytest.mark.parametrize("routing", built_in("routing"))
def test_every_loss(routing, loss):
    assert_finite_step(build("conv", "none", **as_advised(routing, None, loss)))
