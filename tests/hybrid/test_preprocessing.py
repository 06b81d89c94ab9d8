from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.features import spectra
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.scenes.features.smoothing import smooth
from capsule_zoo.scenes.scene import Scene
from support.scenes import fit_preprocessor, make_scene

SMOOTHING = {"reduction": "mnf", "components": 6, "smoothing": (1, 2), "detail": 2}


def fitted(scene, train=None, **settings):
    train = np.ones(scene.shape[:2], bool) if train is None else train
    return fit_preprocessor(scene, train, PreprocessSettings(**settings))


def features(preprocessor, scene):
    """The (rows, cols, features) of the pixels that are a margin away from the border."""
    stored = torch.from_numpy(scene.read().astype(np.float32)).permute(2, 0, 1)
    return preprocessor(stored[None])[0].permute(1, 2, 0).numpy()


def standardised(scene):
    pixels = scene.read().reshape(-1, scene.shape[2]).astype(float)
    return (pixels - pixels.mean(axis=0)) / pixels.std(axis=0)


def assert_same_up_to_sign(actual, expected):
    actual = actual.reshape(expected.shape)
    np.testing.assert_allclose(actual * np.sign((actual * expected).sum(0)), expected, atol=2e-3)


def smooth_by_loops(image, present, gain, step):
    height, width, channels = image.shape
    result = np.zeros((height - 2 * step, width - 2 * step, channels))
    for top, left in np.ndindex(result.shape[:2]):
        near = np.s_[top : top + 2 * step + 1 : step, left : left + 2 * step + 1 : step]
        gaps = (image[near] - image[near][1, 1])[..., : len(gain)] * gain
        weights = np.exp(-np.sqrt((gaps**2).sum(axis=-1))) * present[near]
        weights[1, 1] = 1
        result[top, left] = np.average(image[near].reshape(9, -1), 0, weights.ravel())
    return result


def test_pca_matches_scikit_learn():
    scene = make_scene()
    expected = PCA(3).fit_transform(standardised(scene))
    assert_same_up_to_sign(features(fitted(scene, components=3), scene), expected / expected.std(0))


def test_mnf_solves_the_generalised_eigenproblem():
    scene = make_scene()
    pixels = standardised(scene)
    image = pixels.reshape(scene.shape)
    steps = np.concatenate([np.diff(image, axis=axis).reshape(-1, 20) for axis in (0, 1)])
    axes = scipy.linalg.eigh(steps.T @ steps, pixels.T @ pixels / len(pixels))[1]
    actual = features(fitted(scene, reduction="mnf", components=3), scene)
    assert_same_up_to_sign(actual, pixels @ axes[:, :3])


def test_no_reduction_standardises_each_band():
    scene = make_scene()
    actual = features(fitted(scene, reduction="none", components=3), scene)
    np.testing.assert_allclose(actual, standardised(scene).reshape(scene.shape), atol=1e-4)


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(0))
def test_a_pass_matches_the_loops(step, rows, cols, guides, seed):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(rows + 2 * step, cols + 2 * step, 3))
    present, gain = 1.0 * (rng.random(image.shape[:2]) < 0.8), rng.random(guides)
    actual = smooth(*map(torch.from_numpy, (image[None], present[None, ..., None], gain)), step)
    np.testing.assert_allclose(actual[0], smooth_by_loops(image, present, gain, step), atol=1e-12)


def test_detail_is_the_leading_components_after_one_pass():
    scene = make_scene(rows=13, cols=16)
    preprocessor = fitted(scene, **SMOOTHING)
    image = features(fitted(scene, reduction="mnf", components=6), scene)
    gain, present = preprocessor.edge_gain.numpy(), np.ones(scene.shape[:2])
    once = smooth_by_loops(image, present, gain, 1)
    expected = np.dstack([smooth_by_loops(once, present, gain, 2), once[2:-2, 2:-2, :2] / 2])
    np.testing.assert_allclose(features(preprocessor, scene), expected, atol=1e-4)


@pytest.mark.parametrize("passes", [(), (1,)])
def test_detail_is_left_out_where_it_would_repeat_the_components(passes):
    scene = make_scene()
    preprocessor = fitted(scene, **SMOOTHING | {"smoothing": passes})
    assert features(preprocessor, scene).shape[2] == preprocessor.features == 6


def test_smoothing_calms_fields_and_keeps_their_edge():
    cube = np.random.default_rng(0).normal(size=(40, 40, 3))
    cube[:, 20:, 0] += 20
    scene = Scene(cube)
    before = features(fitted(scene, reduction="mnf"), scene)[3:-3, 3:-3, 0]
    after = features(fitted(scene, reduction="mnf", smoothing=(1, 2)), scene)[..., 0]
    assert after[:, :17].std() < 0.5 * before[:, :17].std()
    np.testing.assert_allclose(after[:, 16:18].mean(0), before[:, 16:18].mean(0), atol=0.05)


def test_a_feature_depends_on_the_margin_and_no_further():
    preprocessor = fitted(make_scene(), **SMOOTHING)
    stored = (preprocessor.mean[:, None, None] + torch.randn(1, 20, 9, 9)).requires_grad_()
    preprocessor(stored)[0, :, 1, 1].sum().backward()
    reached = stored.grad[0].abs().sum(0) > 0
    assert preprocessor.margin == 3
    assert reached[1:-1, 1:-1].all()
    assert reached.sum() == 49


@pytest.mark.parametrize("reduction", ["pca", "mnf"])
@pytest.mark.parametrize("kind", ["constant", "bad", "bad with gaps"])
def test_constant_and_bad_bands_are_as_good_as_absent(reduction, kind):
    scene, settings = make_scene(), SMOOTHING | {"reduction": reduction}
    cube = np.insert(scene.read().astype(np.float32), 4, 7.0, axis=2)
    good = None
    if kind != "constant":
        good = np.arange(21) != 4
        cube[::2, :, 4] = np.nan if kind == "bad with gaps" else 1e30
    wider = Scene(cube, good_bands=good)
    expected = features(fitted(scene, **settings), scene)
    np.testing.assert_allclose(features(fitted(wider, **settings), wider), expected, atol=1e-3)


@pytest.mark.parametrize("reduction", ["pca", "mnf"])
def test_components_beyond_the_rank_are_zero(reduction):
    base = make_scene(bands=3).read()
    scene = Scene(np.dstack([base, base[..., :2]]))
    found = features(fitted(scene, reduction=reduction, components=48), scene)
    np.testing.assert_allclose(found.std(axis=(0, 1)), [1, 1, 1, 0, 0], atol=1e-4)


@given(
    st.tuples(st.integers(2, 9), st.integers(1, 9), st.integers(1, 12)),
    st.sampled_from(["pca", "mnf", "none"]),
    st.booleans(),
)
def test_any_small_scene_gives_finite_features_of_the_declared_size(shape, reduction, inductive):
    scene = Scene(np.random.default_rng(0).normal(size=shape))
    train = np.zeros(shape[:2], bool)
    train[:2, 0] = True
    settings = SMOOTHING | {"reduction": reduction, "inductive": inductive}
    preprocessor = fitted(scene, train, **settings)
    found = preprocessor(torch.randn(2, shape[2], 8, 7))
    assert found.shape == (2, preprocessor.features, 2, 1)
    assert found.isfinite().all()
    assert found.any()


@pytest.mark.parametrize("marker", [-9999.0, 0.0, np.inf, float(np.finfo(np.float32).min)])
def test_the_no_data_value_reaches_no_feature(marker):
    def with_hole(value, nodata):
        cube = make_scene().read().astype(np.float32)
        cube[8:12, 5:9] = value
        scene = Scene(cube, nodata=nodata)
        return features(fitted(scene, **SMOOTHING), scene)

    found = with_hole(marker, marker)
    np.testing.assert_array_equal(found, with_hole(np.nan, None))
    assert not found[5:9, 2:6].any()
    assert np.count_nonzero(found.any(axis=2)) == found[..., 0].size - 16


@pytest.mark.parametrize("fill", [0, -9999])
def test_an_undeclared_border_does_not_switch_the_smoothing_off(fill):
    cube = np.full((30, 90, 12), fill, np.float32)
    cube[:, :30] = np.random.default_rng(0).normal(2000, 40, (30, 30, 12))
    scene = Scene(cube)
    before = features(fitted(scene, reduction="mnf"), scene)[3:-3, 3:27]
    after = features(fitted(scene, reduction="mnf", smoothing=(1, 2)), scene)[:, :24]
    assert after[..., 1:].std() < 0.3 * before[..., 1:].std()


@pytest.mark.parametrize("inductive", [True, False])
def test_only_an_inductive_fit_ignores_the_other_pixels(inductive):
    scene = make_scene()
    train = np.random.default_rng(0).random(scene.shape[:2]) < 0.2
    other = replace(scene, cube=np.where(train[..., None], scene.cube, make_scene(seed=1).cube))
    one, two = (fitted(s, train, inductive=inductive, **SMOOTHING) for s in (scene, other))
    same = [torch.equal(a, b) for a, b in zip(one.buffers(), two.buffers(), strict=True)]
    assert all(same) == inductive


def test_a_large_scene_is_sampled_around_its_labels_and_elsewhere(monkeypatch):
    monkeypatch.setattr(spectra, "SAMPLE_PIXELS", 4 * spectra.SAMPLE_SIDE**2)
    train = np.zeros((240, 240), bool)
    train[:48, :24] = True
    sample = spectra.draw_sample(Scene(1.0 * train[..., None]), train, False, seed=0)
    assert sample.spectra.shape == (spectra.SAMPLE_PIXELS, 1)
    assert sample.spectra.mean() == 0.5


def test_autocast_leaves_the_features_exact():
    scene = make_scene()
    preprocessor = fitted(scene, **SMOOTHING)
    with torch.autocast("cpu", torch.bfloat16):
        found = features(preprocessor, scene)
    np.testing.assert_array_equal(found, features(preprocessor, scene))


@pytest.mark.parametrize(
    ("value", "cause"), [(3.0, "same spectrum"), (np.nan, "no pixel has data")]
)
def test_a_scene_with_nothing_to_learn_is_refused(value, cause):
    with pytest.raises(InputError, match=rf"empty\.h5.*{cause}"):
        fitted(Scene(np.full((5, 6, 4), value), source="empty.h5"))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("window", 4),
        ("window", -1),
        ("reduction", "ica"),
        ("components", 0),
        ("smoothing", (1, 0)),
        ("detail", -1),
        ("edge_scale", float("nan")),
    ],
)
def test_a_bad_setting_is_named(option, value):
    with pytest.raises(InputError, match=rf"preprocess\.{option}"):
        PreprocessSettings(**{option: value})
