"""A cube is never read whole."""

from dataclasses import replace

import numpy as np
import pytest

import capsule_zoo as cz
from capsule_zoo.registry.components import resolve
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.mapping import map_scene
from capsule_zoo.scenes import Scene, inference, windows
from capsule_zoo.scenes.features import spectra
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.training.world import World
from support.inference import WatchedCube
from support.scenes import fit_preprocessor, make_scene


def test_training_reads_a_sample_and_the_training_windows():
    spectrum_by_column = np.random.default_rng(0).integers(1, 999, (2000, 8), np.int16)
    cube = WatchedCube(np.broadcast_to(spectrum_by_column, (2000, 2000, 8)))
    labels = np.zeros((2000, 2000), np.uint8)
    labels[tuple(np.random.default_rng(0).integers(2000, size=(2, 60)))] = [1, 2] * 30
    scene, settings = Scene(cube, labels), PreprocessSettings(window=5, smoothing=(1, 2))

    preprocessor = fit_preprocessor(scene, labels > 0, settings)
    assert sum(cube.pixels_read()) < 1.1 * spectra.SAMPLE_PIXELS
    cube.reads.clear()
    patches = ScenePatches(scene, preprocessor, labels > 0, [1, 2], AugmentSettings())
    assert len(patches) == 60
    assert sum(cube.pixels_read()) <= 60 * 11 * 11


@pytest.mark.parametrize("refiner", ["majority", {"name": "random-walker", "radius": 2}])
def test_a_map_made_in_small_pieces_is_the_same(scene_run, monkeypatch, refiner):
    classifier, scene = cz.load(scene_run), make_scene(70, 90, noise=400)
    refiner, world = resolve("refiner", refiner).build(), World(classifier.preprocessor.mean.device)
    job = Job(classifier, world, refiner=refiner)
    # Recognising a cube as small as this reads all of it.
    monkeypatch.setattr("capsule_zoo.runs.mapping.find_own_pixels", lambda *_: None)
    monkeypatch.setattr(spectra, "SAMPLE_PIXELS", 1000)
    whole = map_scene(job, scene)

    monkeypatch.setattr(inference, "LARGEST_SIDE", 24)
    monkeypatch.setattr(windows, "SWATH_BYTES", 1)
    monkeypatch.setattr("capsule_zoo.maps.refiner.IN_MEMORY_BYTES", 1)
    monkeypatch.setattr("capsule_zoo.maps.refiner._TILE_SIDE", 24)
    cube = WatchedCube(scene.cube)
    pieces = map_scene(job, replace(scene, cube=cube))
    assert max(cube.pixels_read()) <= (24 + classifier.input_shape[1]) ** 2 < 70 * 90 / 2
    np.testing.assert_allclose(pieces.confidence, whole.confidence, atol=1e-4)
    np.testing.assert_array_equal(pieces.ids, whole.ids)
    np.testing.assert_array_equal(pieces.refined, whole.refined)
