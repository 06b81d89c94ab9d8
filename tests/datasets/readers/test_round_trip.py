"""What independent writers save is read back as it was."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from capsule_zoo.scenes import convert_scene, open_scene
from support.formats import LAYOUTS, crop

lengths = st.lists(st.integers(5, 24), min_size=3, max_size=3, unique=True)
corner = st.integers(0, 120)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4, phases=[Phase.generate])
@given(top=corner, left=corner, shape=lengths, start=st.integers(0, 4), stop=st.integers(5, 30))
def test_a_crop_reads_back_identical(tmp_path_factory, read, layout, top, left, shape, start, stop):
    cube, labels = crop(top, left, *shape)
    scene = read(*LAYOUTS[layout](tmp_path_factory.mktemp("scène ß"), cube, labels))

    assert_array_equal(scene.read(), cube, strict=True)
    assert_array_equal(scene.labels, labels)
    window = slice(start, stop), slice(4 - start, stop - 1)
    assert_array_equal(scene.read(*window), cube[window], strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_square_crop_is_not_transposed(tmp_path, read, layout):
    cube, labels = crop(rows=12, cols=12)
    scene = read(*LAYOUTS[layout](tmp_path, cube, labels))
    assert_array_equal(scene.read(), cube)
    assert_array_equal(scene.labels, labels)


def test_public_samples_convert_to_their_published_values(public_data, tmp_path, cli):
    folder = public_data / "formats"
    samples = json.loads((folder / "expected.json").read_text())
    vector = samples.pop("mat/testhdf5_7.4_GLNX86.mat")
    refused = cli("convert", folder / "mat/testhdf5_7.4_GLNX86.mat", tmp_path / "out.h5")
    assert vector["shape"] == [1, 9, 1] and refused.exit_code == 2
    assert "no 3-D array" in refused.stderr and "(1 x 9)" in refused.stderr
    assert not list(tmp_path.iterdir())
    for name, expected in samples.items():
        for source in {name, expected.get("header", name)}:
            assert cli("convert", folder / source, tmp_path / "out.h5", "--force").exit_code == 0
            with h5py.File(tmp_path / "out.h5") as file:
                cube, nodata = file["cube"][()], file["cube"].attrs.get("nodata")
            assert [list(cube.shape), cube.dtype] == [expected["shape"], expected["dtype"]], source
            assert cube.sum(dtype=np.float64) == pytest.approx(expected["sum"], rel=1e-9), source
            assert nodata == expected.get("nodata"), source
            for sample in expected["values"]:
                assert cube[tuple(sample["position"])] == sample["value"], source


@pytest.mark.parametrize("converted", [False, True])
def test_the_stored_sample_of_the_scene_layout_still_reads(tmp_path, converted):
    path = Path(__file__).with_name("scene_layout.h5")
    if converted:
        convert_scene(path, path := tmp_path / "again.h5")
    scene = open_scene(path)

    assert_array_equal(scene.read(), np.arange(24, dtype="i2").reshape(2, 3, 4), strict=True)
    assert scene.labels.tolist() == [[0, 2, 2], [7, 0, 255]]
    assert scene.class_names == {2: "maïs", 7: "wheat", 255: "water"}
    assert_allclose(scene.wavelengths, [450, 550, 650, 850])
    assert scene.good_bands.tolist() == [True, True, False, True]
    assert (scene.scale, scene.offset, scene.nodata) == (0.5, -1, 5)
    assert scene.valid(scene.read()).tolist() == [[True, False, True], [True] * 3]
    assert scene.transform == (500_000, 20, 0, 4_480_000, 0, -20)
    assert "UTM zone 16N" in scene.crs
