import numpy as np
import pytest
import torch
from torch.nn import functional as F

import capsule_zoo as cz
from capsule_zoo.images import Batch
from capsule_zoo.models.summary import count_parameters, summarise
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World
from support.images import stripes

LARGE_MATRIX = {
    "frontend": {"channels": [32]},
    "primary_types": 32,
    "layers": [{"kind": "conv", "types": 32, "stride": 2}, {"kind": "conv", "types": 32}],
}
SMALL_CONV = {"channels": [6, 6], "kernel_size": [3], "stride": [1], "padding": [0]}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("original-capsnet", {}, 8_215_568),
        ("original-capsnet", {"decoder": "none"}, 6_804_224),
        ("original-capsnet", {"input_shape": (1, 36, 36)}, 11_361_808),
        ("efficient-capsnet", {"decoder": "none"}, 161_824),
        ("efficient-capsnet", {}, 161_824 + 1_411_344),
        ("matrix-capsnet", {}, 67_154),
        ("matrix-capsnet", {"input_shape": (2, 32, 32)}, 68_754),
        ("matrix-capsnet", LARGE_MATRIX, 316_394),
        ("matrix-capsnet", LARGE_MATRIX | {"input_shape": (2, 32, 32)}, 317_194),
        ("baseline-cnn", {}, 35_445_522),
        ("baseline-cnn", {"frontend": {"padding": [0]}}, 13_277_970),
        ("hybridsn", {}, 5_122_176),
    ],
)
def test_parameter_counts_are_the_published_ones(name, options, expected):
    with torch.device("meta"):
        assert count_parameters(cz.create_model(name, **options)) == expected


def test_matrix_capsnet_has_the_papers_layers():
    model = cz.create_model("matrix-capsnet")
    assert [(row["output_shape"], row["parameters"]) for row in summarise(model)["layers"]] == [
        ([64, 14, 14], 1_664),
        ([8 * 14 * 14, 16], 8_840),
        ([16 * 6 * 6, 16], 18_464),
        ([16 * 4 * 4, 16], 36_896),
        ([5, 16], 1_290),
    ]
    assert model.layers[-1].coordinates


def test_the_conv_front_end_is_its_plain_formula():
    frontend = cz.create_model("efficient-capsnet", decoder="none").frontend.double()
    images, results = torch.rand(3, 1, 14, 15, dtype=torch.float64, requires_grad=True), []
    plain = images
    for conv, norm in zip(frontend.convs, frontend.norms, strict=True):
        plain = F.conv2d(plain, conv.weight, conv.bias, conv.stride).relu()
        plain = F.batch_norm(plain, None, None, norm.weight, norm.bias, training=True)
    for features in (frontend(images), plain):
        leaves = [images, *frontend.parameters()]
        results.append([features, *torch.autograd.grad(features.sin().sum(), leaves)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("hybridsn", (14, 10, 11), {}),
        ("baseline-cnn", (12, 5, 6), {"frontend": "conv3d", "hidden": []}),
        ("baseline-cnn", (3, 6, 5), {"frontend": SMALL_CONV, "loss": "margin"}),
        ("efficient-capsnet", (3, 7, 8), {"frontend": SMALL_CONV}),
        ("matrix-capsnet", (3, 11, 13), {"frontend": SMALL_CONV, "primary_types": 2}),
        (
            "original-capsnet",
            (3, 10, 12),
            {
                "frontend": SMALL_CONV,
                "primary_kernel": 3,
                "layers": [{"kind": "dense", "types": 3}],
            },
        ),
    ],
)
@torch.no_grad()
def test_scanning_a_tile_equals_classifying_each_window(name, shape, options):
    model = cz.create_model(name, input_shape=shape, num_classes=4, **options).double().eval()
    channels, height, width = shape
    tile = 3 * torch.randn(1, channels, height + 1, width + 2, dtype=torch.float64)
    windows = [tile[..., r : r + height, c : c + width] for r in range(2) for c in range(3)]
    expected = model(torch.cat(windows)).scores
    assert model.can_scan and expected.std(dim=0).min() > 1e-8
    torch.testing.assert_close(model.scan(tile).flatten(0, 1), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "name", ["original-capsnet", "efficient-capsnet", "matrix-capsnet", "baseline-cnn", "hybridsn"]
)
def test_no_tensor_strays_from_the_models_device(name):
    with torch.device("meta"):
        model = cz.create_model(name)
        inputs, labels = torch.rand(3, *model.input_shape), torch.arange(3)
    model.loss(model(inputs, labels), labels, 0.5).backward()
    assert next(model.frontend.parameters()).grad.is_meta


def test_two_objects_are_rebuilt_apart():
    model = cz.create_model("efficient-capsnet", input_shape=(1, 12, 12), decoder={"hidden": [8]})
    images, labels = torch.rand(2, 1, 12, 12), torch.tensor([[1, 4], [7, 0]])
    apart = torch.stack([model(images, column).reconstruction for column in labels.T], dim=1)
    torch.testing.assert_close(model(images, labels).reconstruction, apart)


@pytest.mark.exhaustive
def test_the_cnn_control_has_the_steps_to_fit_a_few_labels(tmp_path):
    run = cz.train("indian-pines", model="baseline-cnn", split="per-class:10", out=tmp_path / "run")
    history = np.genfromtxt(run.folder / "history.csv", delimiter=",", names=True)
    assert history["train_accuracy"][-1] > 0.95


def test_a_cnn_under_a_margin_loss_can_score_two_classes_high():
    model = cz.create_model("baseline-cnn", frontend=SMALL_CONV, hidden=[], loss="margin")
    out = model(torch.rand(2, 1, 28, 28))
    torch.testing.assert_close(out.scores, out.logits.sigmoid())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hybridsn", {"input_shape": (30, 7, 7)}, "Use at least 9x9"),
        ("hybridsn", {"input_shape": (12, 9, 9)}, "span 13 bands"),
        ("hybridsn", {"routing": "em"}, "has no routing"),
        ("matrix-capsnet", {"input_shape": (1, 16, 16)}, "Use at least 17x17"),
        ("efficient-capsnet", {"input_shape": (1, 10, 10)}, "Use at least 11x11"),
        ("baseline-cnn", {"input_shape": (1, 9000, 9000)}, "too large for memory"),
        ("baseline-cnn", {"hidden": [0], "frontend": SMALL_CONV}, "must be positive"),
        ("baseline-cnn", {"dropout": 1, "frontend": SMALL_CONV}, "dropout"),
    ],
)
def test_a_model_that_cannot_work_is_refused(name, options, message):
    with pytest.raises(cz.InputError, match=message):
        cz.create_model(name, **options)


def test_matrix_capsnet_learns_within_a_few_steps(tmp_path):
    labels = np.arange(200) % 4
    np.savez(tmp_path / "stripes.npz", images=stripes(2 + 3 * labels, 17, 17), labels=labels)
    layers = [{"kind": "conv", "types": 4, "stride": 2}, {"kind": "conv", "types": 4}]
    model = {"name": "matrix-capsnet", "primary_types": 2, "layers": layers}
    run = cz.train(tmp_path / "stripes.npz", model=model, epochs=3, out=tmp_path / "run")
    assert run.metrics["test"]["overall_accuracy"] > 0.9


def test_rate_factors_scale_the_step_and_not_the_decay():
    model = cz.create_model("baseline-cnn", frontend=SMALL_CONV, hidden=[])
    model.rate_factors["dense.weight"] = 10
    settings = TrainSettings(schedule="constant", learning_rate=1e-3, weight_decay=100)
    before = [parameter.detach().clone() for parameter in model.dense.parameters()]
    batch = Batch(torch.rand(4, 1, 28, 28), torch.arange(4))
    Stepper(model, settings, World(torch.device("cpu")))(batch, 0.0)
    # Adam's first step is as long as the rate.
    steps = model.dense.weight - 0.9 * before[0], model.dense.bias - before[1]
    assert [step.abs().max().item() for step in steps] == pytest.approx([1e-2, 1e-3], rel=1e-3)


@pytest.mark.parametrize("name", ["efficient-capsnet", "baseline-cnn"])
def test_inputs_of_another_shape_are_refused(name):
    model = cz.create_model(name, input_shape=(1, 6, 8), frontend=SMALL_CONV)
    with pytest.raises(cz.InputError, match=r"\(batch, 1, 6, 8\)"):
        model(torch.rand(2, 1, 8, 6))


@pytest.mark.parametrize("frontend", ["conv", "conv3d"])
def test_the_hybrid_trains_on_a_batch_of_one(frontend):
    model, label = cz.create_model("hybrid-capsnet", frontend=frontend), torch.tensor([2])
    model.loss(model(torch.randn(1, *model.input_shape), label), label, 0.0).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
