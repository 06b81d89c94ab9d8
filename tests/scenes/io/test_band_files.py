"""One file for each band, as Landsat and Sentinel-2 come."""

import json

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_array_equal
from PIL import Image
from rasterio import Affine

import capsule_zoo as cz
from capsule_zoo._base.errors import InputError
from capsule_zoo.images.opening import is_image_source
from capsule_zoo.scenes import FileArray, inspect_scene
from support.formats import UTM, crop, write_envi, write_tiff
from support.runs import train_quickly

LANDSAT = "LC08_L2SP_022032_20200601_20200824_02_T1"


def write_band(path, values, coarser=1, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jp2":
        profile |= {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    grid = {
        "crs": "EPSG:32616",
        "transform": Affine(20 * coarser, 0, UTM.c, 0, -20 * coarser, UTM.f),
    }
    return write_tiff(path, values[::coarser, ::coarser], **grid | profile)


@pytest.mark.parametrize(
    "names",
    [
        [f"{LANDSAT}_{band}.TIF" for band in ("SR_B1", "SR_B2", "SR_B7", "ST_B10")],
        [f"LE07_{band}.TIF" for band in ("B5", "B6_VCID_1", "B6_VCID_2", "B7")],
        [f"LC08_L1GT_{band}.TIF" for band in ("B1_443nm", "B2_482nm", "B6_SWIR1", "B10_TIRS1")],
        [f"S2B_T32SCL_{band}.tif" for band in ("B02", "B03", "B8A", "B12")],
        ["B08.tif", "B8A.tif", "B09.tif", "B11.tif"],
        ["band 2.tif", "Band_9.tif", "band10.tif", "band11_swir1.tif"],
        ["blue.tif", "green.tif", "red.tif", "nir.tif"],
        ["x_450nm.tif", "x_550.5nm.tif", "x_950nm.tif", "x_1650nm.tif"],
    ],
)
def test_bands_come_in_order_without_the_files_beside_them(tmp_path, read, cube, labels, names):
    for band, name in enumerate(names):
        write_band(tmp_path / name, cube[..., band])
    for name in (f"{LANDSAT}_QA_PIXEL.TIF", "MSK_DETFOO_B01.tif", "labels_b2.tif", "map.tif"):
        write_band(tmp_path / name, labels)
    for name in ("._B3.tif", f"{LANDSAT}_MTL.txt", "B4.tif.ovr", f"{LANDSAT}_thumb_small.jpeg"):
        (tmp_path / name).write_text("other")
    assert not is_image_source(tmp_path)
    for source in (tmp_path, tmp_path / "*"):
        scene = read(source, tmp_path / "labels_b2.tif")
        assert isinstance(scene.cube, FileArray) and scene.transform == UTM.to_gdal()
        assert_array_equal(scene.read(), cube[..., :4])
        assert_array_equal(scene.labels, labels)


def test_a_safe_folder_is_read_on_its_finest_grid(tmp_path, read):
    cube, labels = crop(rows=12, cols=18, bands=3)
    cube[0, 7, 1] = 0
    top = tmp_path / "S2A.SAFE/GRANULE/L2A/IMG_DATA"
    for band, name, factors in ((0, "B01", [6]), (1, "B02", [1, 2, 6]), (2, "B8A", [2, 6])):
        for n in factors:
            write_band(top / f"R{n}0m/T16TDK_20200601T1639_{name}_{n}0m.jp2", cube[..., band], n)
        step = factors[0]
        cube[..., band] = cube[::step, ::step, band].repeat(step, 0).repeat(step, 1)
    write_band(top / "R20m/T16TDK_20200601T1639_SCL_20m.jp2", labels, 2)
    scene = read(tmp_path / "S2A.SAFE")
    expected = np.where(cube == 0, np.nan, cube)
    assert_array_equal(scene.read(), expected)
    assert_array_equal(scene.read(slice(3, 8), slice(5, 17)), expected[3:8, 5:17])
    assert scene.transform == UTM.to_gdal()


def test_each_band_has_its_own_no_data_and_scale(tmp_path, read, cube, cli):
    first, second = cube[..., 0].copy(), cube[..., 1].astype("i2")
    first[0, :7], second[1], second[2, 2] = 0, -7, 0
    write_band(tmp_path / "B1.tif", first, nodata=0, scales=[0.5])
    write_band(tmp_path / "B2.tif", second, nodata=-7)
    scene = read(tmp_path)
    assert_array_equal(scene.valid(scene.read()), (first != 0) & (second != -7))
    assert scene.scale.tolist() == [0.5, 1]
    bands = json.loads(cli("inspect", tmp_path, "--json").stdout)["bands"]
    assert [(b["name"], b["min"], b["max"], b["nodata_share"]) for b in bands] == [
        ("B1.tif", first[first > 0].min(), first.max(), 7 / 154),
        ("B2.tif", 0, second.max(), 14 / 154),
    ]
    assert "9.09%" in cli("inspect", tmp_path).stdout


@pytest.mark.parametrize(
    ("other", "profile", "cause"),
    [
        ("x_20200717_B2.tif", {}, "one scene and date"),
        ("x_20200717_B4.tif", {}, "one scene and date"),
        ("x_20200601_B2.img", {"driver": "HFA"}, "one scene and date"),
        ("x_20200601_B4.tif", {"crs": "EPSG:32617"}, "coordinate system"),
        ("x_20200601_B4.tif", {"transform": Affine(20, 0, UTM.c + 100, 0, -20, UTM.f)}, "extent"),
    ],
)
def test_files_of_two_scenes_are_refused(tmp_path, read, cube, other, profile, cause):
    for band in (2, 3):
        write_band(tmp_path / f"x_20200601_B{band}.tif", cube[..., band])
    write_band(tmp_path / other, cube[..., 4], **profile)
    with pytest.raises(InputError, match=cause):
        read(tmp_path)
    assert_array_equal(read(tmp_path / "*0601_B[23].tif").read(), cube[..., 2:4])


def test_bands_may_be_envi_files(tmp_path, read, cube):
    for band, interleave in enumerate(("bsq", "bil", "bip")):
        write_envi(tmp_path / f"B{band}.img", cube[..., band], interleave)
    assert_array_equal(read(tmp_path).read(), cube[..., :3])


def test_numbered_photos_stay_photos(tmp_path, labels):
    for number in range(3):
        Image.fromarray(labels).save(tmp_path / f"cell_{number}.tif")
    assert is_image_source(tmp_path)
    with pytest.raises(InputError, match="no band files"):
        inspect_scene(tmp_path / "*.jp2")


@pytest.mark.parametrize("source", ["bands", "bands/B*.tif"])
def test_a_run_finds_its_bands_again_from_another_folder(tmp_path, monkeypatch, cli, source):
    home = tmp_path / "survey [1]"
    labels = np.repeat([1, 2], 8)[:, None].repeat(14, axis=1).astype("u1")
    noise = np.random.default_rng(0).integers(0, 50, (5, 16, 14))
    for band in range(5):
        write_band(
            home / f"bands/B{band}.tif", (noise[band] + labels * 90.0 * band + 9).astype("u2")
        )
    write_band(home / "bands/truth.tif", labels)
    monkeypatch.chdir(home)
    run = train_quickly(
        source, tmp_path / "run", labels="bands/truth.tif", split="random:50%"
    ).folder
    monkeypatch.chdir(tmp_path)
    assert (
        cli("evaluate", run).exit_code == cli("convert", "survey [1]/bands", "a.h5").exit_code == 0
    )
    assert cli("predict", run, "--out", "map.tif").exit_code == 0
    with rasterio.open("map.tif") as image:
        assert (image.transform, image.shape) == (UTM, labels.shape)
    assert cz.scenes.open_scene("a.h5").shape == (16, 14, 5)


def test_landsats_panchromatic_band_is_read_only_if_a_pattern_names_it(tmp_path, read):
    cube, _ = crop(rows=12, cols=18, bands=3)
    for band, name, coarser in ((0, "B4", 2), (1, "B8", 1), (2, "B9", 2)):
        write_band(tmp_path / f"LC08_L1TP_{name}.TIF", cube[..., band], coarser)
    assert_array_equal(read(tmp_path).read(), cube[::2, ::2, ::2])
    assert read(tmp_path / "*.TIF").shape == cube.shape
