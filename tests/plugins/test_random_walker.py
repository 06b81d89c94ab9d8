from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo.maps.refiner
from capsule_zoo.scenes import Scene, open_scene
from capsule_zoo_plugins.refiner.random_walker import EdgeMetric, RandomWalkerRefiner
from support.refining import Case, noisy_case


def dense_walk(case, refiner):
    """The docstring's equation as one dense system, with a row for every pixel."""
    rows, cols, classes = case.scores.shape
    metric = EdgeMetric.fit(case.scene, case.scores, case.valid, refiner.components)
    features = (case.scene.read() - metric.mean) @ metric.axes
    prior = case.scores / case.scores.sum(axis=-1, keepdims=True)
    system, known = np.eye(rows * cols), np.zeros((rows * cols, classes))
    for p, here in enumerate(np.ndindex(rows, cols)):
        if not case.valid[here]:
            continue
        if case.pinned[here] >= 0:
            known[p, case.pinned[here]] = 1
            continue
        known[p] = prior[here]
        for q, there in enumerate(np.ndindex(rows, cols)):
            if np.abs(np.subtract(here, there)).sum() == 1 and case.valid[there]:
                distance = np.linalg.norm(features[here] - features[there])
                weight = min(1, np.exp(-refiner.sharpness * (distance - 1))) * refiner.radius**2
                weight *= np.exp(-refiner.trust * np.abs(prior[here] - prior[there]).sum() / 2)
                system[p, p] += weight
                system[p, q] -= weight
    return np.linalg.solve(system, known).reshape(case.scores.shape)


@given(
    rows=st.integers(1, 7),
    cols=st.integers(1, 7),
    bands=st.integers(1, 12),
    radius=st.floats(0.1, 50),
    sharpness=st.floats(0, 20),
    pins=st.sampled_from([0, 0.2, 1]),
    seed=st.integers(0, 99),
)
def test_it_solves_its_equation(rows, cols, bands, radius, sharpness, pins, seed):
    rng = np.random.default_rng(seed)
    valid = rng.random((rows, cols)) < 0.8
    valid[0, 0] = True
    case = Case(
        rng.random((rows, cols, 3), np.float32),
        Scene(np.where(valid[..., None], rng.normal(size=(rows, cols, bands)), np.nan)),
        np.where(rng.random((rows, cols)) < pins, rng.integers(3, size=(rows, cols)), -1),
        valid,
    )
    refiner = RandomWalkerRefiner(radius=radius, sharpness=sharpness)
    np.testing.assert_allclose(case.refined(refiner), dense_walk(case, refiner), atol=1e-5)


def test_the_median_step_within_fields_is_one():
    case, truth = noisy_case()
    metric = EdgeMetric.fit(case.scene, np.eye(3)[truth], case.valid, 10)
    features = (case.scene.read() - metric.mean) @ metric.axes
    steps = [np.diff(features, axis=axis)[np.diff(truth, axis=axis) == 0] for axis in (0, 1)]
    assert np.median(np.linalg.norm(np.vstack(steps), axis=1)) == pytest.approx(1, abs=1e-3)


def test_it_mends_noise_and_keeps_a_road_one_pixel_wide():
    case, truth = noisy_case()
    assert (case.scores.argmax(axis=-1) == truth).mean() < 0.9
    right = case.refined(RandomWalkerRefiner()).argmax(axis=-1) == truth
    assert right.mean() > 0.99
    assert right[truth == 2].mean() > 0.9
    blind = case.refined(RandomWalkerRefiner(sharpness=0, trust=0)).argmax(axis=-1)
    assert (blind == truth)[truth == 2].mean() < 0.5


def test_it_keeps_a_right_map_of_fields_of_two_pixels():
    rng = np.random.default_rng(0)
    truth = rng.integers(6, size=(15, 30)).repeat(2, axis=0)
    scene = Scene(rng.normal(size=(6, 8))[truth] + 0.1 * rng.normal(size=(30, 30, 8)))
    scores = (0.05 + 0.7 * np.eye(6)[truth]).astype(np.float32)
    case = Case(scores, scene, np.full_like(truth, -1), np.ones(truth.shape, bool))
    np.testing.assert_array_equal(case.refined(RandomWalkerRefiner()).argmax(axis=-1), truth)


def test_one_label_turns_its_own_field_and_no_other():
    cube = np.random.default_rng(0).normal(size=(8, 16, 6))
    cube[:, 8:] += 30
    pinned = np.full((8, 16), -1)
    pinned[4, 7] = 1
    scores = np.tile(np.float32([0.6, 0.4]), (8, 16, 1))
    found = Case(scores, Scene(cube), pinned, np.ones((8, 16), bool)).refined(RandomWalkerRefiner())
    assert found.argmax(axis=-1)[:, :8].all()
    assert not found.argmax(axis=-1)[:, 8:].any()


def test_units_and_useless_bands_change_nothing():
    case, _ = noisy_case()
    cube, rng = case.scene.read(), np.random.default_rng(1)
    gains = 10.0 ** rng.uniform(-6, 6, cube.shape[2])
    constant, bad = np.full_like(cube[..., :1], 0.1), np.full_like(cube[..., :1], np.nan)
    other = np.dstack([(cube + 100) * gains, cube[..., :2], constant, bad])
    scene = Scene(other, good_bands=np.arange(other.shape[2]) < other.shape[2] - 1)
    refiner = RandomWalkerRefiner()
    actual = replace(case, scene=scene).refined(refiner)
    np.testing.assert_allclose(actual, case.refined(refiner), atol=1e-3)


def test_it_works_on_a_cube_whose_pixels_were_repeated():
    case, truth = noisy_case()

    def enlarged(image):
        return image.repeat(3, axis=0).repeat(3, axis=1)

    scene = Scene(enlarged(case.scene.read()))
    case = Case(enlarged(case.scores), scene, enlarged(case.pinned), enlarged(case.valid))
    assert (case.refined(RandomWalkerRefiner()).argmax(axis=-1) == enlarged(truth)).mean() > 0.98


@pytest.mark.parametrize("contrast", [0, 1e-3, 1e3])
def test_a_cube_without_noise(contrast):
    case, truth = noisy_case()
    case = replace(case, scene=Scene(7 + contrast * np.eye(3)[truth]))
    refined = case.refined(RandomWalkerRefiner())
    np.testing.assert_allclose(refined.sum(axis=-1), 1, atol=1e-5)
    assert (refined.argmax(axis=-1) == truth)[truth == 2].mean() > 0.9 or not contrast
    assert (refined.argmax(axis=-1) == truth).mean() > 0.9


def test_tiles_leave_no_seam_even_where_no_edge_stops_the_walk(monkeypatch):
    case, _ = noisy_case(90, 100)
    refiner = RandomWalkerRefiner(radius=2.5, sharpness=0, trust=0)
    whole = case.refined(refiner)
    monkeypatch.setattr(capsule_zoo.maps.refiner, "_TILE_SIDE", 30)
    assert 0 < np.abs(case.refined(refiner) - whole).max() < 5e-3


def test_on_indian_pines_it_beats_the_nearest_label():
    from scipy import ndimage

    scene = open_scene("indian-pines")
    truth = scene.labels.astype(int) - 1
    train = (truth >= 0) & (np.random.default_rng(0).random(truth.shape) < 0.05)
    test = (truth >= 0) & ~train
    nearest = truth[tuple(ndimage.distance_transform_edt(~train, return_indices=True)[1])]
    no_idea = np.zeros((*truth.shape, 16), np.float32)
    case = Case(no_idea, scene, np.where(train, truth, -1), np.ones_like(train))
    walked = case.refined(RandomWalkerRefiner()).argmax(axis=-1)
    assert (walked == truth)[test].mean() > (nearest == truth)[test].mean() + 0.01
