from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

import capsule_zoo as cz
from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import open_scene
from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.transfer.resampling import match_bands
from capsule_zoo.scenes.transfer.training_scene import Sensor
from support.scenes import make_scene, write_scene

TRAINED = make_scene(rows=6, cols=8)
STORED = TRAINED.read()


def matched(scene, trained=TRAINED):
    everywhere = np.ones(trained.shape[:2], bool)
    covariance = draw_sample(trained, everywhere, False, 0).measure_covariance(trained.usable_bands)
    return match_bands(scene, Sensor.from_scene(trained), trained.read().mean((0, 1)), covariance)


def seen_at(centres, seed=0):
    """The same ground through any sensor: mixtures of three smooth spectra."""
    shares = np.random.default_rng(seed).random((6, 8, 3))
    spectra = 2000 + 1000 * np.sin(np.outer([1, 2, 3], centres) / 900 + [[0], [1], [2]])
    return replace(TRAINED, cube=(shares @ spectra).astype(np.float32), wavelengths=centres)


@pytest.mark.parametrize("wavelengths", [None, TRAINED.wavelengths, TRAINED.wavelengths + 1])
def test_a_scene_with_the_same_bands_is_left_alone(wavelengths, caplog):
    scene = replace(TRAINED, wavelengths=wavelengths)
    assert matched(scene) is scene
    assert not caplog.text


@given(bands=st.integers(12, 70), seed=st.integers(1, 99))
def test_other_bands_in_any_order_give_what_the_first_sensor_would_have_seen(bands, seed):
    centres = np.random.default_rng(seed).permutation(np.linspace(370, 2440, bands))
    scene = matched(seen_at(centres, seed), seen_at(TRAINED.wavelengths))
    expected = seen_at(TRAINED.wavelengths, seed).read()
    # The change in the scene's mean is in part put down to the sensor, so it is compared apart.
    error = scene.read() - expected
    assert error.std(axis=(0, 1)).max() < 0.03 * expected.std()
    assert np.abs(error.mean(axis=(0, 1))).max() < 0.1 * expected.mean()
    part = scene.read(slice(1, 4), slice(2, 3))
    np.testing.assert_allclose(part, scene.read()[1:4, 2:3], rtol=1e-6)


def test_each_scene_may_have_its_own_scale_for_every_band():
    def stored(scene, scale):
        return replace(scene, cube=(scene.read() - 50) / scale, scale=scale, offset=50.0)

    trained, other = seen_at(TRAINED.wavelengths), seen_at(np.linspace(400, 2400, 27), seed=1)
    scale = np.linspace(0.1, 2, 20)
    found = matched(stored(other, np.linspace(3, 1, 27)), stored(trained, scale)).read()
    np.testing.assert_allclose(found * scale + 50, matched(other, trained).read(), rtol=1e-3)


def test_a_run_keeps_its_accuracy_on_half_of_the_bands(tmp_path):
    scene = open_scene("indian-pines")
    corner = replace(scene, cube=scene.read()[:60, :60], labels=scene.labels[:60, :60])
    half = replace(corner, cube=corner.read()[..., ::2], wavelengths=scene.wavelengths[::2])
    data, options = write_scene(tmp_path / "all.h5", corner), {"augment.min_epoch": 3200}
    run = cz.train(data, frontend="conv", epochs=1, options=options, out=tmp_path / "run")
    cz.predict(run.folder, write_scene(tmp_path / "half.h5", half), out=tmp_path / "map.npy")
    right = (np.load(tmp_path / "map.npy") == corner.labels)[corner.labels > 0]
    assert right.mean() > max(0.8, run.metrics["test"]["overall_accuracy"] - 0.1)


def test_reversed_bands_are_put_back_exactly():
    scene = replace(TRAINED, cube=STORED[..., ::-1], wavelengths=TRAINED.wavelengths[::-1])
    np.testing.assert_array_equal(matched(scene).read(), STORED)


def test_a_band_that_is_bad_here_is_its_regression_on_the_others(caplog):
    trained = make_scene()
    cube = trained.read().astype(np.float32)
    cube[..., 5] = np.nan
    found = matched(replace(trained, cube=cube, good_bands=np.arange(20) != 5), trained).read()
    others = np.delete(cube, 5, 2).reshape(-1, 19).astype(float)
    expected = LinearRegression().fit(others, trained.read()[..., 5].ravel()).predict(others)
    np.testing.assert_allclose(found[..., 5].ravel(), expected, rtol=1e-4)
    np.testing.assert_array_equal(np.delete(found, 5, 2), np.delete(cube, 5, 2))
    assert "bands 6 are bad here" in caplog.text


def test_bands_that_the_run_dropped_need_not_be_there():
    trained = replace(TRAINED, good_bands=np.arange(20) < 10)
    half = replace(TRAINED, cube=STORED[..., :10], wavelengths=TRAINED.wavelengths[:10])
    np.testing.assert_array_equal(matched(half, trained).read()[..., :10], STORED[..., :10])
    with pytest.raises(InputError, match=r"10 bands.*trained on 20.*--drop-bands 13-20"):
        matched(half)


def test_without_wavelengths_both_counts_are_given():
    other = make_scene(bands=30)
    with pytest.raises(InputError, match="30 bands.*trained on 20.*this one has no wavelengths"):
        matched(replace(other, wavelengths=None))
    with pytest.raises(InputError, match="30 bands.*trained on 20.*run's scene had no"):
        matched(other, replace(TRAINED, wavelengths=None))


def test_values_are_converted_to_the_runs_scale_and_no_data_stays_so():
    trained = replace(TRAINED, scale=1e-4, offset=-0.1)
    cube = (STORED * 1e-4 - 0.1).astype(np.float32)
    cube[2, 3] = -9999
    scene = matched(replace(TRAINED, cube=cube, nodata=-9999), trained)
    valid = scene.valid(scene.read())
    assert np.argwhere(~valid).tolist() == [[2, 3]]
    np.testing.assert_allclose(scene.read()[valid], STORED[valid], rtol=1e-5)


def test_a_copy_that_lost_its_scale_factor_is_not_converted():
    assert matched(TRAINED, replace(TRAINED, scale=1e-4)) is TRAINED


def test_constant_bands_and_a_scene_without_data_stay_finite_or_empty():
    cube = STORED.copy()
    cube[..., :2] = 0
    trained, other = replace(TRAINED, cube=cube), seen_at(np.linspace(400, 2400, 27))
    assert np.isfinite(matched(other, trained).read()).all()
    assert np.isnan(matched(replace(other, cube=other.cube * np.nan), trained).read()).all()
