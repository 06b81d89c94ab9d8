"""Label maps that are arrays or pictures, and finding them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import open_scene
from support.formats import (
    UTM,
    braces,
    indian_pines,
    write_envi,
    write_hdf5,
    write_npy,
    write_tiff,
    write_v5,
)


@pytest.fixture
def with_labels(tmp_path, read, cube):
    path = write_tiff(tmp_path / "cube.tif", cube, crs="EPSG:32616", transform=UTM)
    return lambda labels, **options: read(path, labels, **options)


@pytest.mark.parametrize("mode", ["P", "L", "I;16", "LA", "RGB", "RGBA"])
def test_palette_indices_and_grey_levels_are_the_ids(tmp_path, with_labels, labels, mode):
    ids = labels.astype("u2") * 300 if mode == "I;16" else labels * 3
    picture = Image.fromarray(ids).convert(mode)
    if mode == "P":
        picture.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    picture.save(tmp_path / "a.png")
    assert_array_equal(with_labels(tmp_path / "a.png").labels, ids)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
def test_colours_are_classes_and_are_reported(tmp_path, with_labels, labels, suffix, caplog):
    ids = np.arange(labels.size).reshape(labels.shape) % 4
    palette = np.array([(0, 0, 0), (0, 0, 200), (0, 130, 0), (255, 0, 0)], "u1")
    Image.fromarray(palette[ids]).save(tmp_path / f"a{suffix}")
    scene = with_labels(tmp_path / f"a{suffix}")
    assert_array_equal(scene.labels, ids)
    assert scene.class_names == {1: "#0000c8", 2: "#008200", 3: "#ff0000"}
    assert "2 = #008200" in caplog.text


def test_a_smoothed_picture_or_a_jpeg_is_refused(tmp_path, with_labels):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(11, 14, 3), dtype="u1"))
    for name in ("a.png", "a.jpg"):
        picture.save(tmp_path / name)
        with pytest.raises(InputError, match="JPEG"):
            with_labels(tmp_path / name)


@pytest.mark.parametrize(
    ("dtype", "blank"),
    [("f4", np.nan), ("u1", 255), ("i2", -1), ("i4", -9999), ("i2", 32767), ("u4", 2**32 - 1)],
)
def test_fillers_mean_unlabelled(tmp_path, with_labels, labels, dtype, blank, caplog):
    stored = np.where(labels, labels.astype(dtype), blank)[None]
    assert_array_equal(with_labels(write_npy(tmp_path / "a.npy", stored)).labels, labels)
    assert np.isnan(blank) or f"{blank} is taken to mean unlabelled" in caplog.text


def test_declared_no_data_means_unlabelled(tmp_path, with_labels, labels):
    path = write_tiff(tmp_path / "a.tif", np.where(labels, labels, 99), nodata=99)
    assert_array_equal(with_labels(path).labels, labels)
    marks = {"gt": {"_FillValue": 0, "missing_value": 99}}
    path = write_hdf5(tmp_path / "a.nc", {"gt": np.where(labels, labels, 99)}, marks)
    assert_array_equal(with_labels(path).labels, labels)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ids: ids / 4, "whole number"),
        (lambda ids: ids[:-1], "10 x 14, but the cube"),
        (lambda ids: ids.T, "transposed"),
        (lambda ids: np.dstack([ids] * 5), "not a label map"),
    ],
)
def test_what_is_no_label_map_of_the_scene_is_refused(tmp_path, with_labels, labels, change, cause):
    with pytest.raises(InputError, match=cause):
        with_labels(write_npy(tmp_path / "a.npy", change(labels)))


@pytest.mark.parametrize("ids", [(0, 1, 2, 9999), (111, 121, 176, 255)])
def test_a_value_that_may_be_a_class_or_the_background_is_refused(tmp_path, with_labels, ids):
    with pytest.raises(InputError, match=f"{ids[-1]} may be a class or the background"):
        with_labels(write_npy(tmp_path / "a.npy", np.resize(ids, (11, 14))))


@pytest.mark.parametrize("ids", [(0, 255), (85, 170, 255), (0, 76, 150, 255)])
def test_the_white_of_a_grey_picture_is_a_class(tmp_path, with_labels, ids):
    greys = np.resize(ids, (11, 14))
    assert_array_equal(with_labels(write_npy(tmp_path / "a.npy", greys)).labels, greys)


def test_a_white_background_is_not_taken_for_a_class(tmp_path, with_labels):
    colours = np.array([(255, 255, 255), (255, 0, 0)], "u1")
    Image.fromarray(colours[np.eye(11, 14, dtype=int)]).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="white may be"):
        with_labels(tmp_path / "a.png")


def test_a_sibling_is_used_with_a_notice(tmp_path, read, cube, labels, caplog):
    path = write_v5(tmp_path / "Salinas_corrected.mat", {"x": cube.transpose(2, 0, 1)})
    write_v5(tmp_path / "SalinasA_gt.mat", {"y": labels + 1})
    with pytest.raises(InputError, match="no labels.*--labels"):
        open_scene(path, need_labels=True)
    write_v5(tmp_path / "Salinas_gt.mat", {"y": labels})
    scene = read(path)
    assert_array_equal(scene.labels, labels)
    assert_array_equal(scene.read(), cube)
    assert "taken from Salinas_gt.mat" in caplog.text


def test_of_two_siblings_none_is_used(tmp_path, read, cube, labels, caplog):
    header = write_envi(tmp_path / "farm.img", cube)
    write_envi(tmp_path / "farm_gt.img", labels)
    write_tiff(tmp_path / "farm_classes.tif", labels + 1)
    assert_array_equal(read(header).labels, labels)
    write_npy(tmp_path / "farm-labels.npy", labels)
    assert read(header).labels is None
    assert "farm-labels.npy, farm_gt.img could each" in caplog.text


def test_training_and_test_maps_are_joined(tmp_path, read, cube, labels, caplog):
    is_train = np.arange(14) < 5
    arrays = {"input": cube, "TR": labels * is_train, "TE": labels * ~is_train}
    assert_array_equal(read(write_v5(tmp_path / "a.mat", arrays)).labels, labels)
    assert "--split mask:" in caplog.text


def test_other_maps_beside_the_cube_are_not_labels(tmp_path, read, cube, labels):
    arrays = {"x": cube, "cloud_mask": labels % 2, "depth": labels / 7, "water": labels % 2}
    assert read(write_hdf5(tmp_path / "a.h5", arrays)).labels is None
    path = write_hdf5(tmp_path / "a.h5", arrays | {"y2019": labels, "y2020": labels + 1})
    with pytest.raises(InputError, match="y2019.*y2020.*--labels-key"):
        read(path)
    assert_array_equal(read(path, labels_key="y2020").labels, labels + 1)


def test_replaced_labels_keep_the_names_only_if_numbered_alike(tmp_path, read, cube, labels):
    names = np.array([f"crop {n}" for n in range(1, 17)], "S")
    path = write_hdf5(tmp_path / "a.h5", {"cube": cube, "labels": labels, "class_names": names})
    fewer = labels * (np.arange(14) < 9)
    scene = read(path, write_npy(tmp_path / "b.npy", fewer))
    assert_array_equal(scene.labels, fewer)
    assert scene.class_names[3] == "crop 3"
    assert read(path, write_npy(tmp_path / "b.npy", labels * 2)).class_names == {}


def test_a_class_of_zero_is_not_dropped(tmp_path, with_labels):
    with pytest.raises(InputError, match="0 seems to be a class"):
        with_labels(write_npy(tmp_path / "a.npy", np.resize([-1, -1, 0, 1, 2], (11, 14))))
    outlined = with_labels(write_npy(tmp_path / "a.npy", np.resize([255, 0, 0, 1, 2], (11, 14))))
    assert_array_equal(outlined.labels, np.resize([0, 0, 0, 1, 2], (11, 14)))


def _write_categories(folder, ids, names):
    path = write_tiff(folder / "a.tif", ids)
    listed = "".join(f"<Category>{name}</Category>" for name in names)
    band = f'<PAMRasterBand band="1"><CategoryNames>{listed}</CategoryNames></PAMRasterBand>'
    (folder / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    return path


def _write_classification(folder, ids, names):
    return write_envi(folder / "a.img", ids, keys={"class names": braces(names)})


def _write_flags(folder, ids, names):
    flags = {"flag_values": [0, 1, 2], "flag_meanings": " ".join(names)}
    return write_hdf5(folder / "a.nc", {"cover": ids}, {"cover": flags})


@pytest.mark.parametrize("write", [_write_categories, _write_classification, _write_flags])
@pytest.mark.parametrize("first", ["Unclassified", "Water"])
def test_category_names_name_the_classes(tmp_path, with_labels, first, write):
    path = write(tmp_path, np.resize(np.array([0, 1, 2], "u1"), (11, 14)), (first, "Reed", "Bog"))
    if first == "Water":
        with pytest.raises(InputError, match="0 seems to be a class .Water"):
            with_labels(path)
    else:
        assert with_labels(path).class_names == {1: "Reed", 2: "Bog"}


def test_a_transposed_map_of_a_square_scene_is_refused(tmp_path, read):
    cube, labels = indian_pines()[:2]
    path = write_npy(tmp_path / "a.npy", cube)
    few = labels * (np.random.default_rng(0).random(labels.shape) < 0.1)
    for right in (labels, few):
        assert_array_equal(read(path, write_npy(tmp_path / "b.npy", right)).labels, right)
        turned = write_npy(tmp_path / "c.npy", right.T)
        with pytest.raises(InputError, match="better when transposed.*--axes cols,rows,bands"):
            read(path, turned)
        assert_array_equal(read(path, turned, axes="rows,cols,bands").labels, right.T)
