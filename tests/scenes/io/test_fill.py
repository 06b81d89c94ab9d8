"""Fill that a file does not declare is no data, and measurements are never taken for it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from capsule_zoo.scenes import Scene, open_scene
from capsule_zoo.scenes.io import fill
from capsule_zoo.scenes.windows import as_values
from support.formats import crop, indian_pines, write_tiff

FILLS = [("i2", -32768), ("i2", -9999), ("i2", 32767), ("u2", 65535), ("i4", -(2**31)), ("u2", 0)]
FILLS += [("f4", -3.4e38), ("f4", 9.96921e36), ("f8", -1), ("i2", -5000), ("f4", -999)]


def missing(source):
    scene = open_scene(Scene(source) if isinstance(source, np.ndarray) else source)
    stored = scene.read()
    assert_array_equal(np.isnan(as_values(scene, stored)).all(axis=2), ~scene.valid(stored))
    return ~scene.valid(stored)


@pytest.mark.parametrize(("dtype", "value"), FILLS)
@given(
    bands=st.integers(2, 9), chosen=st.sets(st.integers(0, 8), min_size=1), rows=st.integers(1, 9)
)
def test_fill_in_any_bands_of_any_cube(dtype, value, bands, chosen, rows):
    cube = crop(rows=20, cols=23, bands=bands)[0].astype(dtype)
    cube[:rows, :, [band % bands for band in chosen]] = value
    assert_array_equal(missing(cube), np.indices((20, 23))[0] < rows)


@pytest.mark.parametrize("nodata", [None, 0, -9999])
def test_several_fill_values_beside_the_declared_one(tmp_path, cube, nodata):
    cube = cube.astype("i2")
    cube[0], cube[1], cube[2, :, 3] = 0, -9999, -32768
    path = write_tiff(tmp_path / "a.tif", cube, nodata=nodata)
    assert_array_equal(missing(path), np.indices((11, 14))[0] < 3)
    assert_array_equal(open_scene(path).read(), cube)


@pytest.mark.parametrize(("value", "bands"), [(-32768, 2), (32767, 0), (0, ...), (-1234, ...)])
def test_fill_between_the_sampled_strips(monkeypatch, value, bands):
    monkeypatch.setattr(fill, "_STRIP_BYTES", 1)
    cube = crop(rows=41)[0].astype("i2")
    cube[3, 5, bands] = value
    assert np.argwhere(missing(cube)).tolist() == [[3, 5]]


def test_dark_saturated_and_binary_bands_are_data():
    cube = crop(rows=30, cols=40)[0].astype(int)
    cube[..., 0] -= int(np.median(cube[..., 0]))
    cube[..., 1] = cube[..., 1] * 65535 / np.percentile(cube[..., 1], 90)
    cube[..., 2] %= 2
    assert not missing(cube.clip(0, 65535).astype("u2")).any()
    assert not missing(indian_pines()[0]).any()
