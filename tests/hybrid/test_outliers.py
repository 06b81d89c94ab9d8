"""Wild pixels change nothing elsewhere, and a rare class is no outlier."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.estimator.layouts import ImageLayout
from capsule_zoo.evaluation.baselines import Baselines
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo_plugins.refiner.random_walker import EdgeMetric
from support.scenes import fit_preprocessor, make_scene

CLEAN = make_scene(40, 48, noise=300)
TRAIN = (np.random.default_rng(0).random((40, 48)) < 0.2) & (CLEAN.labels > 0)
TRAIN[20, 20] = True
FAULTS = {
    "pixel": (np.s_[20, 20], 1e5),
    "negative": (np.s_[20, 20], -1e3),
    "one band": (np.s_[20, 20, 3], 30),
    "line": (np.s_[20], 1e3),
    "line in one band": (np.s_[20, :, 3], 30),
}


@pytest.fixture(params=FAULTS)
def faulty(request):
    place, factor = FAULTS[request.param]
    cube = CLEAN.read().astype(np.float32)
    cube[place] *= factor
    return replace(CLEAN, cube=cube)


def features(scene):
    settings = PreprocessSettings(reduction="mnf", components=3, smoothing=(1, 2))
    stored = torch.from_numpy(scene.read().astype(np.float32)).permute(2, 0, 1)
    return fit_preprocessor(scene, TRAIN, settings)(stored[None])[0].norm(dim=0).numpy()


def test_features_stay_as_they_were_and_the_wild_ones_are_bounded(faulty):
    found, expected = features(faulty), features(CLEAN)
    assert found.max() < 8
    np.testing.assert_allclose(np.delete(found, 17, 0), np.delete(expected, 17, 0), atol=0.35)


def test_the_band_covariance_stays(faulty):
    found, expected = (
        draw_sample(s, TRAIN, False, 0).measure_covariance(s.usable_bands) for s in (faulty, CLEAN)
    )
    np.testing.assert_allclose(found.diagonal(), expected.diagonal(), rtol=0.05)


def test_the_svms_stay_right_elsewhere(faulty):
    test = (CLEAN.labels > 0) & ~TRAIN
    test[20] = False

    def score_baselines(scene):
        baselines = Baselines(TRAIN.sum(), test.sum(), seed=0)
        baselines.add(scene, scene.labels, TRAIN, test)
        return baselines.score({})

    found, expected = score_baselines(faulty), score_baselines(CLEAN)
    for name, result in found.items():
        assert result["overall_accuracy"] > expected[name]["overall_accuracy"] - 0.01


def test_the_refiners_edges_stay(faulty):
    def edges(scene):
        valid = np.ones((40, 48), bool)
        metric = EdgeMetric.fit(scene, np.eye(10)[scene.labels], valid, 3)
        row = metric.features(np.s_[:1, :], valid[:1])
        return np.linalg.norm(np.diff(row, axis=0), axis=1)

    np.testing.assert_allclose(edges(faulty), edges(CLEAN), rtol=0.1, atol=0.1)


def test_a_rare_bright_class_stays_in_the_fit():
    cube, labels = CLEAN.read().astype(np.float32), CLEAN.labels.copy()
    cube[5, 5:9] *= 50
    labels[5, 5:9] = 7
    cube[30, 30] *= 1e5
    sample = draw_sample(replace(CLEAN, cube=cube, labels=labels), labels > 0, False, 0)
    assert (sample.spectra.min(axis=1) > 20_000).sum() == 4
    assert len(sample.spectra) == 40 * 48 - 1


def test_one_wild_image_does_not_set_the_estimators_range():
    images = np.random.default_rng(0).integers(0, 17, (30, 6, 6)).astype(float)
    images[3, 2, 2], images[4, 1, 1] = 1e6, -9999
    layout = ImageLayout.fit(images, None)
    assert (layout.low, layout.span) == (0, 16)
    assert np.abs(layout.apply(images)).max() == 2


def test_the_default_block_buffer_covers_what_the_default_model_reads(scene_run):
    assert cz.SpatialBlockSplit().buffer == cz.load(scene_run).input_shape[1] // 2
