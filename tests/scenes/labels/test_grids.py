"""Label maps on another grid than the cube's, and comparing coordinate systems."""

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from rasterio import CRS, Affine, warp

from capsule_zoo._base import memory
from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import ReadOptions, open_scene
from capsule_zoo.scenes.georeference import is_same_crs, parse_crs
from support.formats import UTM, on_map, write_tiff
from support.scenes import make_scene, make_split

ZONE = "EPSG:32616"
SCENE = make_scene(11, 14, 5, labels=None, class_names={}, crs=ZONE, transform=UTM.to_gdal())


def grid(size, col=0, row=0):
    """Pixels of ``size`` metres, from a corner given in the scene's pixels of 20 m."""
    x, y = on_map(col, row)
    return Affine(size, 0, x, 0, -size, y)


def regridded(folder, ids, transform, crs=ZONE, **profile):
    path = write_tiff(folder / "cover.tif", ids, crs=crs, transform=transform, **profile)
    return open_scene(SCENE, ReadOptions(labels=str(path))).labels


@given(col=st.integers(-9, 9), row=st.integers(-9, 9), factor=st.sampled_from([1, 2, 3]))
def test_an_equal_or_coarser_map_gives_the_label_at_the_centre(tmp_path, col, row, factor):
    ids = np.random.default_rng(0).integers(1, 9, (12, 13), "u1")
    spread = np.pad(ids.repeat(factor, 0).repeat(factor, 1), 20)
    expected = spread[20 - row : 31 - row, 20 - col : 34 - col]
    assert_array_equal(regridded(tmp_path, ids, grid(20 * factor, col, row)), expected)


@pytest.mark.parametrize("crs", [ZONE, None])
def test_a_finer_map_gives_the_majority_and_no_data_stays_unlabelled(tmp_path, labels, crs):
    fine = np.where(labels, labels, 99).repeat(5, 0).repeat(5, 1)
    fine[::5], fine[2::5, 1::5], fine[2::5, 2::5] = 40, 41, 99
    assert_array_equal(regridded(tmp_path, fine, grid(4), crs, nodata=99), labels)


def test_the_majority_is_by_area(tmp_path):
    ids = np.resize(np.array([1, 2, 3], "u1"), (17, 21))
    assert_array_equal(regridded(tmp_path, ids, grid(40 / 3)), np.resize([1, 3], (11, 14)))


def test_a_map_in_another_system_is_warped(tmp_path, labels):
    (west,), (north,) = warp.transform(ZONE, "EPSG:4326", *zip(on_map(-2, -2), strict=True))
    degrees = Affine(4e-5, 0, west, 0, -4e-5, north)
    rows, cols = np.mgrid[:80, :110]
    places = rasterio.transform.xy(degrees, rows.ravel(), cols.ravel())
    rows, cols = rasterio.transform.rowcol(UTM, *warp.transform("EPSG:4326", ZONE, *places))
    ids = np.pad(labels, 20)[np.add(rows, 20), np.add(cols, 20)].reshape(80, 110)
    assert_array_equal(regridded(tmp_path, ids, degrees, "EPSG:4326"), labels)


def test_a_huge_map_is_read_by_window(tmp_path, labels, monkeypatch):
    size = {"width": 16_000, "height": 16_000, "count": 1, "dtype": "uint8", "crs": ZONE}
    tiles = {"tiled": True, "blockxsize": 1024, "blockysize": 1024, "sparse_ok": True}
    path, transform = tmp_path / "world.tif", grid(20, -9000, -7000)
    with rasterio.open(path, "w", transform=transform, compress="lzw", **size, **tiles) as file:
        file.write(labels, 1, window=((7000, 7011), (9000, 9014)))
    monkeypatch.setattr(memory, "total_memory", lambda: 10**8)
    assert_array_equal(open_scene(SCENE, ReadOptions(labels=str(path))).labels, labels)


@pytest.mark.parametrize(("col", "crs"), [(14, ZONE), (500, ZONE), (0, "EPSG:32617")])
def test_a_map_of_another_place_is_refused(tmp_path, labels, col, crs):
    with pytest.raises(InputError, match="do not overlap"):
        regridded(tmp_path, labels, grid(20, col), crs)


def test_split_masks_are_brought_onto_the_grid(tmp_path):
    ids = np.resize(np.array([1, 2], "u1"), (11, 6))
    train = write_tiff(tmp_path / "a.tif", ids, crs=ZONE, transform=grid(20))
    test = write_tiff(tmp_path / "b.tif", ids, crs=ZONE, transform=grid(20, 8))
    _, scene = make_split(f"mask:{train},{test}", SCENE, seed=0, window=1)
    assert_array_equal(scene.labels, np.hstack([ids, np.zeros((11, 2)), ids]))


ALBERS = "+proj=aea +lat_1=29 +lat_2=45 +lon_0={} +datum=WGS84"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (ZONE, CRS.from_epsg(32616).to_wkt(version="WKT1_ESRI"), True),
        ("urn:ogc:def:crs:EPSG::32616", "+proj=utm +zone=16 +datum=WGS84", True),
        ("OGC:CRS84", "epsg:4326", True),
        (ALBERS.format(-91), CRS.from_proj4(ALBERS.format(-91)).to_wkt(), True),
        (ALBERS.format(-91), ALBERS.format(-92), False),
        (ALBERS.format(-91), ZONE, False),
        (ZONE, "EPSG:32617", False),
        (ZONE, "my own", False),
    ],
)
def test_systems_are_compared_by_meaning(first, second, expected):
    assert is_same_crs(first, second) is expected


def test_a_system_is_never_read_from_a_file(tmp_path):
    (tmp_path / "a.prj").write_text(CRS.from_epsg(32616).to_wkt())
    with pytest.raises(InputError, match="not a known"):
        parse_crs(str(tmp_path / "a.prj"), "labels")
