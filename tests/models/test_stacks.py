import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.models.model import scan_matches_forward
from capsule_zoo.runs.saved import read_tensors, write_tensors
from capsule_zoo_plugins.model.original_capsnet import OriginalCapsNet

SMALL = {
    "input_shape": (1, 12, 12),
    "frontend": {"channels": [8], "kernel_size": [3]},
    "decoder": "none",
    "primary_types": 4,
    "primary_kernel": 2,
}
CONV, DENSE = {"kind": "conv", "types": 4}, {"kind": "dense", "types": 6}


def stacked(*layers, **options):
    return cz.create_model("original-capsnet", layers=layers, **SMALL | options)


@pytest.fixture
def documented_stack(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "components.md"
    path = tmp_path / "stack.yaml"
    path.write_text(re.search(r"```yaml\n(# stack.yaml.*?)```", page.read_text(), re.S)[1])
    return path


def test_the_documented_stack_builds_learns_and_loads(cli, documented_stack, tmp_path):
    built = json.loads(cli("build", documented_stack, "--json").stdout)
    routed = [(row["type"], row["output_shape"]) for row in built["layers"] if row["backend"]]
    assert routed == [
        ("ConvCapsules", [8 * 2 * 2, 8]),
        ("DenseCapsules", [16, 12]),
        ("DenseCapsules", [10, 16]),
    ]
    out = tmp_path / "run"
    done = cli(
        "train", "--model", documented_stack, "--data", "digits", "--epochs", 2, "--out", out
    )
    assert done.exit_code == 0, done.stderr
    documented_stack.unlink()
    accuracy = json.loads((out / "metrics.json").read_text())["test"]["overall_accuracy"]
    assert accuracy > 0.7
    assert cz.evaluate(out)["test"]["overall_accuracy"] == accuracy


@pytest.mark.parametrize("routing", cz.list_components("routing"))
def test_every_routing_stacks_with_a_live_gradient(routing):
    model, labels = stacked(CONV, CONV | {"padding": 1}, DENSE, routing=routing), torch.arange(4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # Some routings start with zeros that the first steps must move, a layer at a time.
    for _ in range(2):
        optimizer.zero_grad()
        model.loss(model(torch.rand(4, 1, 12, 12), labels), labels, 0.5).backward()
        optimizer.step()
    assert 1e-6 < model.frontend.convs[0].weight.grad.norm() < float("inf")


@pytest.mark.parametrize("squash", ["standard", "efficient", "half", "tanh"])
def test_a_deep_stack_starts_with_capsules_of_a_useful_length(squash):
    model = stacked(CONV, CONV, DENSE, DENSE, squash=squash)
    assert 0.05 < model(torch.rand(8, 1, 12, 12)).scores.mean() < 0.5


def test_a_layer_may_have_its_own_routing_squash_and_options():
    layers = stacked(
        CONV | {"routing": "em"},
        CONV | {"routing": {"name": "dynamic", "leaky": True}},
        DENSE | {"routing": "uniform", "squash": "tanh"},
        routing={"iterations": 2},
        squash="half",
    ).layers
    assert [(type(x.routing).__name__, type(x.routing.squash).__name__) for x in layers] == [
        ("EMRouting", "Identity"),
        ("DynamicRouting", "HalfSquash"),
        ("UniformRouting", "TanhSquash"),
        ("DynamicRouting", "HalfSquash"),
    ]
    assert [(x.routing.iterations, x.routing.leaky) for x in layers[1::2]] == [
        (2, True),
        (2, False),
    ]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"types": 4}], r"layers\[0\]: a layer needs its kind"),
        ([CONV, CONV | {"strides": 2}], r"layers\[1\].strides.*Did you mean 'stride'"),
        ([CONV | {"kind": "pool"}], "one of conv, dense"),
        ([CONV | {"types": 0}], r"layers\[0\].*at least 1"),
        ([DENSE | {"stride": 2}], "dense layer has no stride"),
        ([DENSE, CONV], r"layers\[1\]: a convolution needs a grid"),
        ([CONV | {"routing": "en"}], r"layers\[0\].*Did you mean 'em'"),
        ([CONV | {"routing": "em", "squash": "tanh"}], "uses no squash"),
        ([CONV, CONV, CONV], "too small.*Use at least 16x16"),
        ([CONV | {"residual": True}], r"layers\[0\]: a residual.*4x5x5x8 becomes 4x3x3x8"),
        (["conv"], "mapping"),
    ],
)
def test_a_faulty_layer_is_named(layers, message):
    with pytest.raises(cz.InputError, match=message):
        stacked(*layers)


def test_a_convolution_takes_pairs_dilation_and_a_residual_connection():
    wide = CONV | {"kernel_size": [3, 1], "dilation": 2, "padding": "same", "residual": True}
    model = stacked(wide, CONV | {"stride": [1, 2]}).eval()
    assert isinstance(model.layers[0], cz.ResidualCapsules)
    assert model.layers[-1].shape.in_capsules == 4 * 3 * 2
    assert scan_matches_forward(model, torch.device("cpu"))


def test_a_stack_resumes_from_a_checkpoint_that_holds_no_rate_factors(tmp_path):
    """As those of format 1, whose moments are in the order of the parameters' old groups."""

    class Release(OriginalCapsNet):
        def __init__(self, input_shape, num_classes, parts):
            super().__init__(input_shape, num_classes, parts, **sizes)
            if is_old:
                self.rate_factors.clear()

    def interrupt(stage, done, total, note=""):
        if stage == "Training" and done == 3:
            raise KeyboardInterrupt

    sizes, is_old = {"primary_types": 2, "primary_kernel": 2, "layers": [DENSE]}, True
    images = np.random.default_rng(0).integers(0, 256, (20, 8, 8), "uint8")
    np.savez(tmp_path / "images.npz", images=images, labels=np.arange(20) % 2)
    arguments = {"frontend": SMALL["frontend"], "decoder": "none", "epochs": 2, "batch_size": 8}
    train = partial(cz.train, tmp_path / "images.npz", model=Release, **arguments)
    whole = train(out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "cut", progress=interrupt)
    tensors, header = read_tensors(path := tmp_path / "cut" / "checkpoint.safetensors")
    del header["rate_factors"]
    write_tensors(path, tensors, header)
    is_old = False
    resumed = cz.train(resume=tmp_path / "cut")
    torch.testing.assert_close(cz.load(resumed).state_dict(), cz.load(whole).state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize("routing", cz.list_components("routing"))
def test_six_capsule_layers_learn_digits_by_the_default_recipe(routing, tmp_path):
    model = {"name": "original-capsnet", "layers": [DENSE | {"types": 16}] * 5, "primary_types": 16}
    parts = {"frontend": {"channels": 128}, "decoder": "none", "routing": routing}
    result = cz.train("digits", model=model, out=tmp_path / "run", **parts)
    assert result.metrics["test"]["overall_accuracy"] > 0.95
