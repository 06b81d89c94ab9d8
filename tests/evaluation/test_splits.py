from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import open_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.spatial import near
from capsule_zoo.scenes.splits.split import parse_split, split_images
from support.scenes import make_scene, make_split

SEEDS = st.integers(0, 2**32 - 1)


def scene_of(labels):
    labels = np.asarray(labels, np.int32)
    return Scene(cube=np.ones((*labels.shape, 2), np.uint16), labels=labels, source="drawn")


@st.composite
def label_maps(draw):
    """Overlapping rectangles, from one pixel up, with gaps in their ids."""
    rows, cols = draw(st.integers(1, 30)), draw(st.integers(8, 30))
    labels = np.zeros((rows, cols), np.int32)
    for _ in range(draw(st.integers(2, 12))):
        top, left = draw(st.integers(0, rows - 1)), draw(st.integers(0, cols - 1))
        height, width = draw(st.integers(1, 14)), draw(st.integers(1, 14))
        labels[top : top + height, left : left + width] = draw(st.sampled_from([1, 2, 7, 300]))
    return labels


def split_of(spec, labels, seed=0, window=3, **options):
    return make_split(spec, scene_of(labels), seed=seed, window=window, **options)[0]


def split_if_possible(*arguments, **options):
    try:
        return split_of(*arguments, **options)
    except InputError as error:
        assert "nothing" in str(error) or "scattered" in str(error)
        assume(False)


@pytest.fixture(scope="module")
def pines():
    return open_scene("indian-pines")


@pytest.mark.parametrize("spec", ["random:10%", "per-class:4", "blocks:50%", "fields:50%", "all"])
@given(labels=label_maps(), seed=SEEDS, validation=st.sampled_from([None, "20%"]))
def test_sides_are_labelled_and_apart_and_every_class_trains(spec, labels, seed, validation):
    split = split_if_possible(spec, labels, seed, validation=validation)
    uses = split.train.astype(int) + split.validation + split.test
    assert (uses <= (labels > 0)).all()
    assert spec.startswith("blocks") or (uses == (labels > 0)).all()
    assert set(labels[split.train]) == set(labels[labels > 0])
    assert split.test.any() == (spec != "all")
    assert split.validation.any() == (validation is not None)
    # The same seed gives the same sides, and validation comes out of the training one alone.
    whole = split_of(spec, labels, seed)
    np.testing.assert_array_equal(whole.train, split.train | split.validation)
    np.testing.assert_array_equal(whole.test, split.test)


@given(labels=label_maps(), seed=SEEDS, percent=st.integers(1, 99))
def test_random_takes_its_share_of_each_class(labels, seed, percent):
    split = split_if_possible(f"random:{percent}%", labels, seed)
    for class_id in np.unique(labels[labels > 0]):
        size, taken = (labels == class_id).sum(), (labels[split.train] == class_id).sum()
        assert abs(taken - size * percent / 100) < 1
        assert 1 <= taken <= max(1, size - 1)


@given(labels=label_maps(), seed=SEEDS, window=st.integers(1, 7), percent=st.integers(10, 90))
def test_blocks_leave_no_test_pixel_in_a_training_patch(labels, seed, window, percent):
    split = split_if_possible(f"blocks:{percent}%", labels, seed, window)
    assert cdist(np.argwhere(split.train), np.argwhere(split.test), "chebyshev").min() > window // 2


@given(labels=label_maps(), seed=SEEDS, percent=st.integers(10, 90))
def test_fields_stay_whole_and_two_of_a_class_go_to_both_sides(labels, seed, percent):
    split = split_if_possible(f"fields:{percent}%", labels, seed)
    for class_id in np.unique(labels[labels > 0]):
        fields, count = ndimage.label(labels == class_id, np.ones((3, 3)))
        assert not (set(fields[split.train]) & set(fields[split.test])) - {0}
        assert (fields[split.test] > 0).any() == (count > 1)


@pytest.mark.parametrize("seed", range(6))
def test_a_line_without_data_does_not_part_a_field(seed):
    scene = make_scene(nodata=0)
    scene.cube[4] = scene.cube[12] = 0
    split, _ = make_split("fields:50%", scene, seed=seed, window=3)
    assert not (split.train | split.test)[[4, 12]].any()
    np.testing.assert_array_equal(split.train[[3, 11]], split.train[[5, 13]])


def test_scattered_points_are_not_taken_for_fields():
    labels = make_scene().labels
    labels[::2] = labels[:, ::2] = 0
    with pytest.raises(InputError, match=r"scattered points.*blocks:50%"):
        split_of("fields:50%", labels)


def test_pixels_without_data_are_on_no_side(caplog):
    scene = make_scene()
    cube = scene.read().astype(np.float32)
    cube[scene.labels == 5] = np.nan
    split, _ = make_split("random:50%", replace(scene, cube=cube), seed=0, window=3)
    np.testing.assert_array_equal(split.train | split.test, np.isin(scene.labels, (1, 2, 9)))
    assert "all of class 5 (crop 5)" in caplog.text


@pytest.mark.parametrize(("percent", "pixels"), [(1, 102), (5, 512), (10, 1025)])
def test_random_on_indian_pines(pines, percent, pixels):
    split, _ = make_split(f"random:{percent}%", pines, seed=0, window=11)
    assert (split.train.sum(), split.test.sum()) == (pixels, 10_249 - pixels)
    assert len(set(pines.labels[split.train])) == len(set(pines.labels[split.test])) == 16


def test_blocks_on_indian_pines_test_every_class_that_is_long_enough(pines, caplog):
    first, second = (make_split("blocks:50%", pines, seed=s, window=23)[0] for s in (0, 1))
    for split in (first, second):
        assert set(range(1, 17)) - set(pines.labels[split.test]) == {1, 7, 9}
        assert split.train.sum() / 10_249 == pytest.approx(0.5, abs=0.03)
        assert split.test.sum() > 2000
    assert (first.test & second.test).sum() < 0.8 * first.test.sum()
    assert "no test pixel for classes 1 (Alfalfa), 7 (Grass-pasture-mowed), 9 (Oats)" in caplog.text


def test_default_blocks_test_all_over_indian_pines_beyond_the_models_reach(pines):
    split, _ = make_split("blocks:50%", pines, seed=0, window=25)
    assert ndimage.distance_transform_cdt(~split.train, "chessboard")[split.test].min() == 13
    assert len(np.unique(pines.labels[split.test])) == 13
    assert np.ptp(np.argwhere(split.test), axis=0).min() > 130
    assert ndimage.label(near(split.test, 4))[1] >= 3


def test_a_class_that_a_wide_buffer_starves_is_pointed_out(pines, caplog):
    split, _ = make_split("blocks:50%", pines, seed=0, window=25, buffer=25)
    assert (pines.labels[split.train] == 13).sum() < 205 / 20
    assert "13 (Wheat), which will lower the accuracy" in caplog.text


def test_a_buffer_of_zero_uses_every_label():
    labels = make_scene().labels
    split = split_of("blocks:50%", labels, window=9, buffer=0)
    np.testing.assert_array_equal(split.train | split.test, labels > 0)


def test_validation_under_a_spatial_split_is_made_of_regions():
    labels = np.repeat([[1, 2]], 60, axis=0).repeat(30, axis=1)
    held = split_of("blocks:50%", labels, validation="20%").validation
    assert ndimage.label(held)[1] < held.sum() / 10


@pytest.mark.parametrize("spec", ["random:10%", "per-class:5", "blocks:50%", "fields:50%"])
def test_a_class_of_one_pixel_trains_and_is_named(spec, caplog):
    labels = make_scene().labels
    labels[0, 0] = 77
    assert split_of(spec, labels).train[0, 0]
    assert "no test pixel for class 77," in caplog.text


def test_per_class_halves_a_class_that_is_too_small(caplog):
    labels = np.array([[1] * 20 + [2] * 5])
    assert np.bincount(labels[split_of("per-class:5", labels).train]).tolist() == [0, 5, 2]
    assert "half is taken for training, of class 2" in caplog.text


@pytest.mark.parametrize(
    ("spec", "labels", "options", "message"),
    [
        ("random:10%", [[1, 2]], {}, "each class has only one pixel"),
        ("fields:50%", [[1, 1, 2, 2]], {}, "single field.*blocks:50%"),
        ("blocks:50%", [[1, 1, 2, 2]], {"buffer": 3}, "too close together.*--buffer 1"),
        ("random:10%", [[0, 0]], {}, "no pixel is labelled"),
        ("random:10%", [[1, 1, 2, 2]], {"validation": "50%"}, "nothing can be set aside"),
        ("random:10%", [[1, 1, 2, 2]], {"validation": "0.1"}, "give a percentage"),
        ("random:10%", [[1, 1, 2, 2]], {"buffer": 3}, "blocks and scenes alone"),
        ("blocks:50%", [[1, 1, 2, 2]], {"buffer": -1}, "0 or more"),
    ],
)
def test_what_cannot_be_split_is_explained(spec, labels, options, message):
    with pytest.raises(InputError, match=message):
        split_of(spec, labels, **options)


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "random",
        "random:0.1",
        "random:10",
        "random:0%",
        "random:100%",
        "random:nan%",
        "per-class:0",
        "per-class:2.5",
        "per-class:5%",
        "all:50%",
        "mask:",
        "block:50%",
    ],
)
def test_a_malformed_split_is_refused_with_an_example(spec):
    with pytest.raises(InputError, match=r"as in|Choose from"):
        parse_split(spec)


def test_spellings():
    assert parse_split(" Random:2.5 %")[:2] == ("random", 0.025)
    assert parse_split("per_class:20")[:2] == ("per-class", 20)
    assert parse_split("mask:C:/Splits/A.npz").files == "C:/Splits/A.npz"


def test_images_are_split_by_class():
    labels = np.repeat([0, 1, 2], [50, 30, 20])
    sides = vars(split_images("random:50%", labels, seed=0, validation="20%")).values()
    assert (sum(sides) == 1).all()
    counts = [np.bincount(labels[side]).tolist() for side in sides]
    assert counts == [[20, 12, 8], [5, 3, 2], [25, 15, 10]]
    with pytest.raises(InputError, match="these are images"):
        split_images("blocks:50%", labels, seed=0, validation=None)
