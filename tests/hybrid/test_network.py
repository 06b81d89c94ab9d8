import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import capsule_zoo as cz
from capsule_zoo.scenes.scene import Scene
from capsule_zoo_plugins.frontend.conv3d import Conv3dFrontend, FoldedConv3d, MergingConv2d
from support.scenes import write_scene

sizes = st.integers(1, 3)


def assert_same_with_gradients(actual, expected, leaves):
    upstream = torch.randn_like(actual)
    found = [(out, *torch.autograd.grad(out, leaves, upstream)) for out in (actual, expected)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("folds", "rows"), [(True, 2), (True, 4), (False, 2)])
@given(sizes, sizes, st.integers(1, 12), st.integers(1, 6), sizes, sizes)
def test_folding_matches_a_3d_convolution(folds, rows, before, after, depth, kernel, stride, side):
    conv = FoldedConv3d(before, after, depth, kernel, stride, side).double()
    conv.folds = folds
    volumes = torch.randn(2, before, depth, rows + side - 1, side + 2).double().requires_grad_()
    expected = F.conv3d(volumes, conv.weight, None, (stride, 1, 1), (kernel // 2, 0, 0))
    assert conv.out_depth == expected.shape[2]
    actual = conv(volumes.flatten(1, 2))
    assert_same_with_gradients(actual, expected.flatten(1, 2), (volumes, conv.weight))


@pytest.mark.parametrize("size", [(3, 3), (3, 4)])
@pytest.mark.parametrize("groups", [1, 3])
def test_merging_matches_a_2d_convolution(size, groups):
    conv = MergingConv2d(5, 7, 3, groups).double()
    maps = torch.randn(2, *size, 5 * groups).double().permute(0, 3, 1, 2).requires_grad_()
    assert_same_with_gradients(
        conv(maps), F.conv2d(maps, conv.weight, groups=groups), (maps, conv.weight)
    )


@pytest.mark.parametrize(("activation", "function"), [("relu", torch.relu), ("tanh", torch.tanh)])
def test_the_leak_passes_its_share_unchanged(activation, function):
    frontend = Conv3dFrontend((8, 5, 5), activation=activation, leak=0.2)
    values = torch.linspace(-3, 3, 13)
    expected = 0.2 * values + 0.8 * function(values)
    torch.testing.assert_close(frontend.spectral[0].activation(values), expected)
    torch.testing.assert_close(frontend.spatial.activation(values), function(values))


@pytest.mark.parametrize(("bands", "classes", "window"), [(1, 2, 5), (7, 37, 7), (103, 9, 5)])
def test_any_sizes_train_on_one_patch_and_scan(bands, classes, window):
    model = cz.create_model(
        "hybrid-capsnet", input_shape=(bands, window, window), num_classes=classes
    )
    model(torch.randn(1, bands, window, window)).scores.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

    tile = torch.randn(1, bands, window + 1, window + 2)
    patches = [tile[0, :, r : r + window, c : c + window] for r, c in np.ndindex(2, 3)]
    expected = model.eval()(torch.stack(patches)).scores
    torch.testing.assert_close(model.scan(tile), expected.view(2, 3, classes))


@pytest.mark.parametrize(
    "options", [{"filters": []}, {"leak": 2}, {"band_stride": [0]}, {"band_kernel": [3, 3, 3]}]
)
def test_a_bad_front_end_option_is_named(options):
    with pytest.raises(cz.InputError, match=next(iter(options))):
        cz.create_model("hybrid-capsnet", frontend={"name": "conv3d", **options})


def test_too_small_a_window_suggests_one_that_fits():
    with pytest.raises(cz.InputError, match=r"preprocess\.window=3"):
        cz.create_model("hybrid-capsnet", input_shape=(8, 1, 1))


def test_each_scale_has_primary_capsules_of_its_own():
    model = cz.create_model("hybrid-capsnet", frontend={"name": "conv3d", "scales": 3}).eval()
    patches = torch.randn(1, 168, 3, 3).repeat(2, 1, 1, 1)
    patches[1, 56:112] += 1
    first, second = model.primary(model.frontend(patches)).pose
    assert ((first - second).abs().amax(dim=1) > 1e-6).tolist() == [False] * 4 + [True] * 4 + [
        False
    ] * 4


def test_the_default_recipe_keeps_thin_faint_roads(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.ones((48, 48), np.int32)
    for kind in (2, 3) * 4:
        start = rng.integers(46)
        (labels if rng.random() < 0.5 else labels.T)[start : start + 2] = kind
    cube = rng.normal(size=(48, 48, 24)) + 4 * np.eye(24)[labels]
    file = write_scene(tmp_path / "roads.h5", Scene(cube.astype(np.float32), labels))
    result = cz.train(file, epochs=2, out=tmp_path / "run")
    assert result.metrics["test"]["average_accuracy"] > 0.95
