"""Every routing x squash x front end x decoder takes a finite step, or is refused with a reason."""

from itertools import combinations, product

import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.functional import reconstruction_error
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry import load_component
from support.components import built_in

KINDS = ("routing", "squash", "frontend", "decoder")
SHAPE = (3, 5, 6)
TINY = {
    "conv": {"channels": [4], "kernel_size": [3]},
    "conv3d": {"filters": [2], "channels": 4}
    | {"band_kernel": [3], "band_stride": [1], "spatial_kernel": [1]},
    "timm": {"backbone": "test_resnet", "stage": 0, "zoom": 1},
    "mlp": {"hidden": [4]},
    "deconv": {"channels": [2, 2]},
}


@pytest.fixture(autouse=True)
def _no_dry_run(monkeypatch):
    # The dry run that weighs a model against the memory costs more than these tiny steps.
    monkeypatch.setattr(Blueprint, "_build_without_storage", lambda *_: torch.nn.Identity())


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


def test_every_pair_of_parts():
    routings, squashes, frontends, decoders = map(built_in, KINDS)
    met = set()
    for (row, routing), (column, squash) in product(enumerate(routings), enumerate(squashes)):
        if load_component("routing", routing).default_squash is None:
            squash = None
        frontend = frontends[(row + column) % len(frontends)]
        decoder = decoders[(row + 2 * column) % len(decoders)]
        assert_finite_step(build(frontend, decoder, **as_advised(routing, squash, None)))
        met |= set(combinations(zip(KINDS, (routing, squash, frontend, decoder), strict=True), 2))
    for first, second in combinations(KINDS, 2):
        # A routing that uses no squash meets none.
        if (first, second) != ("routing", "squash"):
            pairs = product(built_in(first), built_in(second))
            assert {((first, one), (second, other)) for one, other in pairs} <= met


@pytest.mark.exhaustive
@pytest.mark.parametrize("routing", built_in("routing"))
def test_every_squash_front_end_and_decoder(routing):
    squashless = load_component("routing", routing).default_squash is None
    for squash in [None] * squashless + built_in("squash"):
        if parts := as_advised(routing, squash, None):
            for frontend, decoder in product(built_in("frontend"), built_in("decoder")):
                assert_finite_step(build(frontend, decoder, **parts))


@pytest.mark.parametrize("loss", built_in("loss"))
@pytest.mark.parametrize("routing", built_in("routing"))
def test_every_loss(routing, loss):
    assert_finite_step(build("conv", "none", **as_advised(routing, None, loss)))
