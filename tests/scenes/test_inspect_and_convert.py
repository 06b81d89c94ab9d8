"""``inspect`` and ``convert``."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from support.formats import MAP_INFO, braces, write_envi, write_npy, write_tiff

NAME = "[bold]maïs\x1b[2J"


@pytest.fixture
def flight(tmp_path, cube):
    """An ENVI scene with all kinds of metadata, and the options that add labels to it."""
    keys = {
        "map info": f"{{{MAP_INFO}}}",
        "wavelength": braces(np.linspace(0.4, 1, 7)),
        "bbl": braces([1, 0, 1, 1, 1, 1, 1]),
        "data ignore value": -9999,
        "reflectance scale factor": 10000,
    }
    header = write_envi(tmp_path / "vol été.img", cube.astype("i2"), "bil", ">", keys=keys)
    points = tmp_path / "points.csv"
    points.write_text(f"row,col,class,name\n0,1,255,{NAME}\n2,3,7,oats\n2,4,7,oats\n", "utf-8")
    return header, "--labels", points


def test_inspect_says_how_a_file_will_be_read(cli, flight):
    text = cli("inspect", *flight).stdout
    for fact in ("11 rows x 14 cols x 7 bands, int16", "400 to 1000 nm", "-9999", "UTM zone 16N"):
        assert fact in text
    assert r"[bold]maïs\x1b[2J" in text
    found = json.loads(cli("inspect", *flight, "--json", "--drop-bands", "6-7").stdout)
    assert (found["shape"], found["reader"], found["bad_bands"]) == ([11, 14, 7], "envi", "2,6-7")
    assert found["labels"]["classes"][0] == {"id": 7, "name": "oats", "pixels": 2}


@pytest.mark.parametrize("name", ["a.npy", "a.png"])
def test_inspect_describes_a_label_map(tmp_path, cli, labels, name):
    write_npy(tmp_path / "a.npy", labels)
    Image.fromarray(labels).save(tmp_path / "a.png")
    found = json.loads(cli("inspect", tmp_path / name, "--json").stdout)
    assert (found["kind"], found["labels"]["pixels"]) == ("labels", np.count_nonzero(labels))


def test_inspect_shows_the_classes_of_a_one_band_raster(tmp_path, cli, labels):
    text = cli("inspect", write_tiff(tmp_path / "a.tif", labels)).stdout
    assert f"classes on {np.count_nonzero(labels)} pixels, if it is passed to --labels" in text
    assert "As labels" not in cli("inspect", write_tiff(tmp_path / "a.tif", labels / 4)).stdout


def test_convert_keeps_every_band_value_and_fact(tmp_path, cli, flight, cube):
    first, second = tmp_path / "new" / "a.h5", tmp_path / "b.h5"
    assert cli("convert", flight[0], first, *flight[1:]).exit_code == 0
    again = cli("convert", first, second)
    assert (again.exit_code, again.stderr) == (0, "")
    for path in (first, second):
        with h5py.File(path) as file:
            assert_array_equal(file["cube"][()], cube.astype("i2"), strict=True)
            assert_allclose(file["wavelengths"], np.arange(400, 1001, 100))
            assert file["good_bands"][()].tolist() == [1, 0, 1, 1, 1, 1, 1]
            assert file["labels"][0, 1] == 255 and file["class_ids"][()].tolist() == [7, 255]
            assert file["class_names"].asstr()[()].tolist() == ["oats", NAME]
            facts = file["cube"].attrs
            assert (facts["scale_factor"], facts["nodata"]) == (1e-4, -9999)
            assert facts["transform"].tolist() == [500_000, 20, 0, 4_480_000, 0, -20]
            assert facts["crs"].startswith("PROJCS")


def test_convert_never_replaces_what_it_reads(tmp_path, cli, cube, labels):
    source, sibling = tmp_path / "a.h5", tmp_path / "a_gt.h5"
    for path, array in ((source, cube), (sibling, labels)):
        with h5py.File(path, "w") as file:
            file["x"] = array
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for destination in (source, sibling, tmp_path / "a.tif", source / "b.h5"):
        assert cli("convert", source, destination).exit_code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.mat", b"", "empty"),
        ("a.mat", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.mat", b"<!DOCTYPE html><title>403</title>", "web page"),
        ("a.img", bytes(range(256)), "a.hdr"),
        ("a.csv", b"row,col,class\n0,0,1\n", "--labels"),
        ("b.mat", None, "no such file"),
    ],
)
def test_an_unreadable_file_gets_advice(tmp_path, cli, name, content, advice):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = cli("inspect", tmp_path / name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert name in result.stderr and advice in result.stderr


def test_inspect_does_not_wait_for_torch(flight):
    program = (
        "import sys; from capsule_zoo_cli.main import app; "
        "app(sys.argv[1:], standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, "inspect", *flight], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
