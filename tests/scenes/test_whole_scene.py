"""Tiles give what the model gives for each pixel's own patch: at seams, borders and gaps too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.scenes import inference
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from support.inference import patch_by_patch
from support.scenes import fit_preprocessor, make_scene

SMOOTHED = {"window": 5, "reduction": "mnf", "components": 6, "smoothing": (1, 2), "detail": 2}
SMALL = {"frontend": {"name": "conv3d", "channels": 8}, "primary_types": 3}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(inference, "tile_side", lambda scene: 7)
    monkeypatch.setattr(inference, "RUN_VALUES", 1000)


def classifier_for(scene, name="hybrid-capsnet", options=SMALL, **preprocess):
    """An untrained model, its weights enlarged so that its scores follow its input."""
    preprocess = PreprocessSettings(**SMOOTHED | preprocess)
    preprocessor = fit_preprocessor(scene, scene.labels > 0, preprocess)
    shape = (preprocessor.features, preprocess.window, preprocess.window)
    network = cz.create_model(name, input_shape=shape, num_classes=3, **options)
    with torch.no_grad():
        for weight in network.parameters():
            weight *= 2
    return SceneClassifier(preprocessor, network, (1, 2, 3), {}, {}, None).eval()


def by_tile(classifier, scene, patchwise=False, only=None):
    scores = np.full((*scene.shape[:2], len(classifier.class_ids)), np.nan, np.float32)
    valid = np.zeros(scene.shape[:2], bool)
    parts = (classifier.preprocessor, classifier.network)
    for tile in inference.score_tiles(scene, inference.list_tiles(scene, only), *parts, patchwise):
        scores[tile.rows, tile.cols], valid[tile.rows, tile.cols] = tile.scores, tile.valid
    return scores, valid


def assert_both_paths_match_the_model(classifier, scene, has_data=True):
    expected = patch_by_patch(classifier, scene.read()) * np.asarray(has_data)[..., None]
    for patchwise in (False, True):
        scores, valid = by_tile(classifier, scene, patchwise=patchwise)
        np.testing.assert_array_equal(valid, np.broadcast_to(has_data, valid.shape))
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)
    return expected


def test_a_trained_run(scene_run):
    expected = assert_both_paths_match_the_model(cz.load(scene_run), make_scene(12, 16))
    assert len(np.unique(expected.argmax(axis=-1))) > 1


@pytest.mark.parametrize(
    ("name", "options", "preprocess"),
    [
        ("hybrid-capsnet", SMALL | {"primary_kernel": 2, "primary_stride": 2}, {"window": 11}),
        ("hybrid-capsnet", SMALL | {"routing": "em"}, {"window": 7}),
        ("hybrid-capsnet", SMALL, {"reduction": "none", "smoothing": (), "detail": 0}),
        ("hybridsn", {}, {"window": 11, "reduction": "pca", "components": 14, "smoothing": ()}),
    ],
    ids=["strided", "stored-votes", "raw-bands", "hybridsn"],
)
def test_other_models(name, options, preprocess, caplog):
    scene = make_scene(10, 15)
    classifier = classifier_for(scene, name, options, **preprocess)
    assert classifier.network.can_scan
    assert assert_both_paths_match_the_model(classifier, scene).std(axis=(0, 1)).max() > 2e-3
    assert "patch by patch" not in caplog.text


def test_a_front_end_that_cannot_slide_goes_patch_by_patch():
    class Padded(cz.Frontend):
        def __init__(self, input_shape):
            super().__init__(input_shape)
            self.conv = torch.nn.Conv2d(input_shape[0], 8, 3, padding=1)

        def forward(self, inputs):
            return self.conv(inputs)

    scene = make_scene(10, 15)
    classifier = classifier_for(scene, options=SMALL | {"frontend": Padded})
    assert assert_both_paths_match_the_model(classifier, scene).std(axis=(0, 1)).max() > 2e-3


class Centred(cz.registry.load_component("frontend", "conv")):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(dim=(2, 3), keepdim=True))


class Rescaled(cz.registry.load_component("model", "hybrid-capsnet")):
    def forward(self, inputs, labels=None):
        return super().forward(3 * inputs, labels)


@pytest.mark.parametrize(
    ("model", "frontend"),
    [
        ("hybrid-capsnet", {"name": Centred, "channels": 8, "kernel_size": 3}),
        (Rescaled, SMALL["frontend"]),
    ],
    ids=["front-end", "model"],
)
def test_a_subclass_is_mapped_by_its_own_forward(model, frontend, own_registry, caplog):
    scene = make_scene(10, 15)
    classifier = classifier_for(scene, model, SMALL | {"frontend": frontend})
    assert classifier.network.can_scan
    assert_both_paths_match_the_model(classifier, scene)
    assert "patch by patch" in caplog.text


@settings(max_examples=10)
@given(rows=st.integers(1, 9), cols=st.integers(1, 9))
def test_scenes_smaller_than_the_window(rows, cols):
    scene = make_scene()
    corner = replace(scene, cube=scene.cube[:rows, :cols], labels=None)
    assert_both_paths_match_the_model(classifier_for(scene), corner)


@pytest.mark.parametrize(
    ("dtype", "nodata", "fill"),
    [
        (np.float32, None, np.nan),
        (np.float32, None, -np.inf),
        (np.float32, -3.4e38, np.finfo(np.float32).min),
        (np.int16, -9999, -9999),
        (np.uint16, 0, 0),
    ],
)
def test_gaps_and_bad_bands(dtype, nodata, fill):
    scene = make_scene(14, 16, nodata=nodata, good_bands=np.arange(20) != 0)
    cube, has_data = scene.cube.astype(dtype), np.ones((14, 16), bool)
    cube[..., 0] = fill
    cube[:8, :6], has_data[:8, :6] = fill, False
    cube[10, 9, 4], has_data[10, 9] = fill, nodata == 0  # One dark band is a measurement.
    scene = replace(scene, cube=cube)
    assert_both_paths_match_the_model(classifier_for(scene), scene, has_data)


def test_the_runs_no_data_value_holds_for_a_scene_that_declares_none():
    scene = make_scene(9, 9)
    cube, has_data = scene.cube.copy(), np.ones((9, 9), bool)
    cube[3, 4, 5], has_data[3, 4] = 65535, False
    classifier = classifier_for(replace(scene, nodata=65535))
    assert_both_paths_match_the_model(classifier, replace(scene, cube=cube), has_data)


def test_scores_that_are_not_finite_are_not_mapped_as_the_first_class():
    scene = make_scene(9, 9)
    classifier = classifier_for(scene)
    next(classifier.network.parameters()).data.fill_(np.nan)
    with pytest.raises(cz.InputError, match=r"synthetic: .* not finite near row \d, column \d"):
        by_tile(classifier, scene)


def test_only_the_wanted_tiles_are_scored():
    scene = make_scene(14, 21)
    classifier, only = classifier_for(scene), np.zeros((14, 21), bool)
    only[0, 0] = only[0, 20] = only[13, 10] = True
    scores, valid = by_tile(classifier, scene, only=only)
    assert valid.sum() == 3 * 49
    np.testing.assert_array_equal(scores[only], by_tile(classifier, scene)[0][only])


def test_the_front_end_runs_once_per_tile():
    scene, calls = make_scene(14, 21), []
    classifier = classifier_for(scene)
    classifier.network.frontend.register_forward_hook(lambda _, x, y: calls.append(len(y)))
    by_tile(classifier, scene)
    assert calls == [6, 1] + [1] * 6  # after the trial of six windows and their tile
