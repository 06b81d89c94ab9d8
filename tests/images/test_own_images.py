import csv
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import capsule_zoo as cz
from capsule_zoo.images import as_images
from capsule_zoo.images.opening import choose_image_size, is_image_source, open_images
from support.images import TINY_CNN, stripes

LABELS = np.arange(12) % 3
IMAGES = stripes(LABELS)


def write(folder, pictures):
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
            folder / name
        )
    return folder


def archive(folder, **arrays):
    np.savez(folder / "images.npz", **arrays)
    return folder / "images.npz"


@given(
    sides=st.tuples(st.integers(5, 9), st.integers(5, 9)),
    channels=st.integers(1, 4),
    last=st.booleans(),
    form=st.sampled_from(["uint8", "uint16", "unit", "whole floats", "int64"]),
)
def test_every_layout_and_scale_gives_the_same_images(sides, channels, last, form):
    truth = np.random.default_rng(0).integers(0, 256, (3, channels, *sides))
    stored = {"uint16": (truth * 257).astype(np.uint16), "uint8": truth.astype(np.uint8)}
    stored |= {"unit": truth / 255, "whole floats": truth * 1.0, "int64": truth}
    images = as_images(np.moveaxis(stored[form], 1, -1) if last else stored[form], "x")
    unit = images / 255 if images.dtype == np.uint8 else images
    np.testing.assert_allclose(unit, truth / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((4, 784)), "Reshape"),
        (np.zeros((4, 3, 3, 3)), "could be the second axis or the last"),
        (np.full((4, 8, 8), np.nan), "NaN"),
        (np.full((4, 8, 8), -1.0), "scale is unknown"),
        (np.full((4, 8, 8), 17.5), "scale is unknown"),
        (np.zeros((4, 8, 8), complex), "real numbers"),
    ],
)
def test_arrays_whose_meaning_is_unknown_are_refused(values, message):
    with pytest.raises(cz.InputError, match=message):
        as_images(values, "x")


@pytest.mark.parametrize(
    ("labels", "ids", "names"),
    [
        (LABELS * 10, (0, 10, 20), ["0", "10", "20"]),
        (LABELS[:, None] + 1.0, (1, 2, 3), ["1", "2", "3"]),
        (np.eye(3)[LABELS], (0, 1, 2), ["0", "1", "2"]),
        (np.array(["ant", "bee", "émeu"])[LABELS], (0, 1, 2), ["ant", "bee", "émeu"]),
        (np.array([b"2", b"10", b"11"])[LABELS], (2, 10, 11), ["2", "10", "11"]),
    ],
)
def test_labels_keep_the_users_ids_and_names(tmp_path, labels, ids, names):
    data = open_images(archive(tmp_path, images=IMAGES, labels=labels))
    assert (data.class_ids, list(data.class_names.values())) == (ids, names)
    assert data.train.labels.tolist() == LABELS.tolist()
    np.testing.assert_array_equal(data.train.images[:, 0], IMAGES)


@pytest.mark.parametrize("keys", ["x_train y_train x_test y_test", "X_train Y_train X_test Y_test"])
def test_an_archives_own_test_set_is_kept(tmp_path, keys):
    arrays = IMAGES[:9], LABELS[:9], IMAGES[10:], LABELS[10:]
    data = open_images(archive(tmp_path, **dict(zip(keys.split(), arrays, strict=True))))
    assert (len(data.train), data.tests["test"].labels.tolist()) == (9, [1, 2])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES}, "no labels"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "one label per image"),
        ({"images": IMAGES, "labels": LABELS + 0.5}, "whole numbers or text"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "no labels"),
        ({"images": IMAGES, "labels": np.eye(3)[LABELS] * (LABELS > 0)[:, None]}, "same number"),
        ({"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:, 1:]}, "one size"),
        ({"pictures": IMAGES}, "no images among"),
    ],
)
def test_an_archive_that_cannot_be_trained_on_is_refused(tmp_path, arrays, message):
    with pytest.raises(cz.InputError, match=f"images.npz.*{message}"):
        open_images(archive(tmp_path, **arrays))


def test_a_truncated_archive_is_refused(tmp_path):
    path = archive(tmp_path, images=IMAGES, labels=LABELS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(cz.InputError, match="truncated"):
        open_images(path)


def test_a_cube_is_not_taken_for_images(tmp_path):
    assert is_image_source(archive(tmp_path, x=IMAGES, y=LABELS))
    assert not is_image_source(archive(tmp_path, x=IMAGES, y=np.zeros(IMAGES.shape[:2])))
    assert not is_image_source(archive(tmp_path, arr_0=IMAGES, arr_1=np.linspace(400, 900, 12)))


def test_folders_name_the_classes_and_the_sides(tmp_path):
    names = ["Train/cat/a.png", "Train/dog/old/b.BMP", "test/dog/c.png", "Train/cat/.d.png"]
    write(tmp_path, dict(zip(names, IMAGES, strict=False)))
    (tmp_path / "Train/cat/notes.txt").write_text("no picture")
    data = open_images(tmp_path)
    assert data.class_names == {0: "cat", 1: "dog"}
    assert (data.train.names, data.tests["test"].labels.tolist()) == (tuple(names[:2]), [1])
    np.testing.assert_array_equal(data.train.images[:, 0], IMAGES[:2])


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    grey = IMAGES[0]
    palette = Image.fromarray(255 - grey).convert("P")
    palette.putpalette([255 - value for value in range(256) for _ in "rgb"])
    alpha = np.dstack([np.full((*grey.shape, 3), 255, np.uint8), grey])
    pictures = {"1.png": palette, "2.png": alpha, "3.png": grey.astype(np.uint16) * 257}
    write(tmp_path, pictures)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "4.png", exif=exif)
    images = open_images(tmp_path, need_labels=False).train.images
    np.testing.assert_allclose(images, np.broadcast_to(grey / 255, (4, 3, 8, 10)), atol=1e-6)


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        ({"a/1.png": IMAGES[0], "2.png": IMAGES[0]}, "in no class's folder"),
        ({"a/1.png": IMAGES[0], "b/1.png": IMAGES[0, 1:]}, "data.image_size"),
        ({"train/a/1.png": IMAGES[0], "more/a/1.png": IMAGES[0]}, "neither a part nor a class"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_refused(tmp_path, pictures, message):
    with pytest.raises(cz.InputError, match=message):
        open_images(write(tmp_path, pictures))


def test_a_damaged_picture_is_named(tmp_path):
    path = write(tmp_path, {"a/1.png": IMAGES[0]}) / "a/1.png"
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(cz.InputError, match="1.png: cannot be read"):
        open_images(tmp_path)


def test_pictures_of_any_size_train_evaluate_and_predict(tmp_path):
    names, labels = ["ant", "bee", "cow"], np.arange(60) % 3

    def pictures(chosen, seed):
        for n, (image, label) in enumerate(zip(stripes(chosen, seed=seed), chosen, strict=True)):
            yield f"{names[label]}/{n}.png", image.repeat(1 + n % 2, axis=0)

    source = write(tmp_path / "source", dict(pictures(labels, 0)))
    options = {"data.image_size": "8,6", "augment.shift": 0, "train.learning_rate": 0.03}
    run = cz.train(source, epochs=15, options=options, out=tmp_path / "run", **TINY_CNN)
    assert cz.load(run.folder).input_shape == (1, 8, 6)
    assert (run.metrics["test"]["samples"], run.metrics["test"]["overall_accuracy"]) == (12, 1)
    assert cz.evaluate(run.folder)["test"] == run.metrics["test"]

    # Without its first class, this folder numbers the others differently.
    other = write(tmp_path / "other", dict(pictures(np.array([1, 2, 2, 1]), 1)))
    assert cz.evaluate(run.folder, other)["test"]["confusion"] == [[0, 0, 0], [0, 2, 0], [0, 0, 2]]
    cz.predict(run.folder, other, out=tmp_path / "classes.csv")
    rows = list(csv.DictReader((tmp_path / "classes.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["bee", "bee", "cow", "cow"]
    assert all(row["image"].startswith(row["name"]) for row in rows)


def test_only_pictures_are_resized(tmp_path):
    for data in ("digits", archive(tmp_path, images=IMAGES, labels=LABELS)):
        with pytest.raises(cz.InputError, match="image.size"):
            cz.train(data, options={"data.image_size": 16}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("classes", [3, 8])
@pytest.mark.parametrize("keys", [("x", "y"), ("arr_0", "arr_1"), ("data", "labels")])
def test_one_hot_labels_mark_an_archive_as_images(tmp_path, keys, classes):
    path = archive(tmp_path, **dict(zip(keys, (IMAGES, np.eye(classes)[LABELS]), strict=True)))
    assert is_image_source(path)
    assert open_images(path).train.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (IMAGES // 255, LABELS, "almost black"),
        (IMAGES.astype(np.uint16), LABELS, "almost black"),
        (IMAGES, LABELS - 1, "-1 could be a class"),
    ],
)
def test_values_with_two_meanings_are_not_trained_on(tmp_path, images, labels, cause):
    with pytest.raises(cz.InputError, match=cause):
        open_images(archive(tmp_path, images=images, labels=labels))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(28, 28)] * 2, None),
        ([(224, 224)] * 2, (64, 64)),
        ([(600, 800)] * 2, (48, 64)),
        ([(30, 40), (40, 30)], (35, 35)),
    ],
)
def test_pictures_get_a_size_that_suits_the_model(tmp_path, caplog, shapes, expected):
    write(tmp_path, {f"{n}/1.png": np.zeros(shape, np.uint8) for n, shape in enumerate(shapes)})
    assert choose_image_size(tmp_path, {}) == expected
    assert ("resized" in caplog.text) == (expected is not None)


def test_names_that_are_not_utf8_are_trained_on_and_predicted(tmp_path):
    folders = [os.fsdecode(name) for name in (b"caf\xe9", b"caf\xe8", b"tea")]
    names = [f"{folders[label]}/{folders[0]}{n}.png" for n, label in enumerate(LABELS)]
    photos = write(tmp_path / "photos", dict(zip(names, IMAGES, strict=True)))
    run = cz.train(photos, epochs=1, out=tmp_path / "run", **TINY_CNN)
    assert cz.evaluate(run)["test"] == run.metrics["test"]
    cz.predict(run, photos, out=tmp_path / "classes.csv")
    assert r"caf\xe8/caf\xe91.png" in (tmp_path / "classes.csv").read_text("utf-8")
