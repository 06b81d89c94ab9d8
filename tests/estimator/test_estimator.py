import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import capsule_zoo as cz
from support.runs import QUICK, SMALL_IMAGES
from support.scenes import make_scene

# The checks give a few plain features, which are images of one pixel.
POINTWISE = {
    "frontend.channels": [16],
    "frontend.kernel_size": [1],
    "model.primary_kernel": 1,
    "model.primary_types": 2,
    "augment.shift": 0,
}


def test_scikit_learn_can_clone_it_with_its_options():
    model = cz.CapsuleClassifier("baseline-cnn", options=POINTWISE).set_params(epochs=2)
    assert clone(model).get_params() == model.get_params()
    assert "epochs=2" in repr(model)


@pytest.mark.exhaustive
@parametrize_with_checks(
    [cz.CapsuleClassifier(decoder="none", options=POINTWISE, epochs=15, learning_rate=0.03)]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_images_in_any_layout_and_range_give_the_same_named_classes():
    digits = load_digits()
    images, names = digits.images[:500], np.array(list("abcdefghij"))[digits.target[:500]]
    options = SMALL_IMAGES | {"train.epochs": 6, "augment.shift": 0}
    found = []
    for layout in (images, images[..., None] * 4, images[:, None] / 16, images.reshape(500, -1)):
        model = cz.CapsuleClassifier(decoder="none", options=options, device="cpu")
        found.append(model.fit(layout[:400], names[:400]).predict(layout[400:]))
    assert (found[0] == names[400:]).mean() > 0.7
    assert (np.array(found) == found[0]).all()


def test_scene_pixels_use_only_the_given_labels(scene_file):
    labels = make_scene().labels
    pixels, renamed = np.argwhere(labels > 0), -labels[labels > 0]
    model = cz.CapsuleClassifier(scene=scene_file, options=QUICK).fit(pixels[::5], renamed[::5])
    assert model.classes_.tolist() == [-9, -5, -2, -1]
    assert model.score(pixels, renamed) > 0.9
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.predict_proba(pixels[::-1]) == model.predict_proba(pixels)[::-1]).all()
    with pytest.raises(cz.InputError, match="outside the scene's 24 rows"):
        model.predict([[30, 2]])


@pytest.mark.parametrize("key", ["refiner", "data.split", "data.labels"])
def test_options_without_effect_are_refused(key):
    with pytest.raises(cz.InputError, match=f"{key} has no effect"):
        cz.CapsuleClassifier(options={key: "any"}).fit(np.eye(4), [0, 1, 0, 1])


def test_pixels_without_their_scene_are_refused():
    with pytest.raises(cz.InputError, match="as scene"):
        cz.CapsuleClassifier("hybrid-capsnet").fit([[0, 1], [2, 3]], [0, 1])


def test_nested_cross_validation_over_blocks():
    scene = make_scene()
    folds = cz.SpatialBlockSplit(2, block_size=4, buffer=0)
    model = cz.CapsuleClassifier(scene=scene.read(), options=QUICK | {"train.epochs": 2})
    search = GridSearchCV(model, {"routing": ["dynamic", "uniform"]}, cv=folds, error_score="raise")
    pixels, classes = np.argwhere(scene.labels > 0), scene.labels[scene.labels > 0]
    assert cross_val_score(search, pixels, classes, cv=folds, error_score="raise").min() > 0.8


@given(st.integers(2, 4), st.integers(6, 12), st.integers(0, 2), st.integers(0, 99))
def test_blocks_test_each_pixel_once_and_keep_their_distance(folds, size, buffer, seed):
    pixels = np.argwhere(np.random.default_rng(seed).random((40, 33)) < 0.3)
    splitter = cz.SpatialBlockSplit(folds, block_size=size, buffer=buffer, random_state=seed)
    splits = list(splitter.split(pixels))
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(len(pixels)))
    for train, test in splits:
        assert cdist(pixels[train], pixels[test], "chebyshev").min() > buffer
        assert cdist(pixels[train] // size, pixels[test] // size).min() > 0
