from dataclasses import replace

import numpy as np
import pytest
from scipy.io import savemat

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.splits.masks import save_split
from support.scenes import make_scene, make_split, write_scene

SCENE = make_scene()
LABELLED = SCENE.labels > 0
TOP = np.broadcast_to(np.arange(24)[:, None] < 8, (24, 31))


def from_file(files, scene=SCENE, **options):
    return make_split(f"mask:{files}", scene, seed=0, window=3, **options)


def saved(folder, **arrays):
    np.savez(folder / "split.npz", **arrays)
    return folder / "split.npz"


def test_a_runs_split_can_be_used_again(tmp_path, caplog):
    split, _ = make_split("random:30%", SCENE, seed=4, window=3, validation="20%")
    save_split(tmp_path / "split.npz", split)
    again, _ = from_file(tmp_path / "split.npz", validation="50%")
    np.testing.assert_equal(vars(again), vars(split))
    assert "its own validation pixels are used" in caplog.text


@pytest.mark.parametrize("dtype", [bool, np.uint8, float])
def test_unlabelled_pixels_of_a_mask_are_left_out(tmp_path, dtype, caplog):
    split, _ = from_file(saved(tmp_path, train=TOP.astype(dtype), test=(~TOP).astype(dtype)))
    np.testing.assert_array_equal(split.train, TOP & LABELLED)
    np.testing.assert_array_equal(split.test, ~TOP & LABELLED)
    assert f"{(TOP & ~LABELLED).sum()} training and" in caplog.text


def test_label_maps_supply_the_labels(tmp_path):
    train, test = SCENE.labels * TOP, SCENE.labels * ~TOP
    np.save(tmp_path / "train.npy", train)
    np.save(tmp_path / "test.npy", test)
    savemat(tmp_path / "both.mat", {"TR": train, "TE": test})
    pair = f"{tmp_path / 'train.npy'},{tmp_path / 'test.npy'}"
    for files in (pair, tmp_path / "both.mat", saved(tmp_path, train=train, test=test)):
        split, scene = from_file(files, replace(SCENE, labels=None))
        np.testing.assert_array_equal(scene.labels, SCENE.labels)
        np.testing.assert_array_equal(split.train, TOP & LABELLED)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train": TOP, "test": np.roll(~TOP, -1, 0)}, "overlap in 31 pixels.*row 7, column 0"),
        ({"train": TOP, "test": ~TOP, "validation": ~TOP}, "'validation' and 'test' overlap"),
        ({"train": SCENE.labels, "test": SCENE.labels * TOP}, "overlap"),
        ({"train": TOP.T, "test": ~TOP.T}, "31 ?x ?24.*24 ?x ?31"),
        ({"train": TOP, "test": ~TOP[1:]}, "of one size"),
        ({"train": TOP, "test": np.where(TOP, np.nan, 1)}, "boolean"),
        ({"train": ~LABELLED, "test": LABELLED}, "no labelled pixel"),
        ({"first": TOP, "second": ~TOP}, "train"),
    ],
)
def test_faulty_masks_are_refused(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        from_file(saved(tmp_path, **arrays))


def test_a_missing_or_truncated_file_is_named(tmp_path):
    path = saved(tmp_path, train=TOP, test=~TOP)
    path.write_bytes(path.read_bytes()[:300])
    for name in (path, tmp_path / "absent.npz"):
        with pytest.raises(InputError, match=name.name):
            from_file(name)


def test_an_empty_test_side_and_an_untrained_class_are_announced(tmp_path, caplog):
    split, _ = from_file(saved(tmp_path, train=SCENE.labels < 9, test=np.zeros_like(TOP)))
    assert not split.test.any()
    assert "no training pixel for class 9 (crop 9)" in caplog.text
    assert "the test side is empty" in caplog.text


def test_a_single_class_is_refused_before_anything_is_written(tmp_path, cli):
    data = write_scene(tmp_path / "one.h5", make_scene(class_ids=(3,)))
    result = cli("train", "--data", data, "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert "a classifier needs two" in result.stderr
    assert not (tmp_path / "run").exists()
