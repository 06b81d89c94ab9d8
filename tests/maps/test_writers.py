import math
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from PIL import Image

from capsule_zoo._base.errors import InputError
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.writers import list_map_outputs, map_writer
from capsule_zoo.scenes import open_scene
from capsule_zoo.scenes.georeference import crs_from_epsg
from capsule_zoo.scenes.windows import blocks
from support.scenes import make_scene

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

NORTH_UP = (500_000.0, 20.0, 0.0, 4_480_000.0, 0.0, -30.0)
COS, SIN = 15 * math.cos(0.4), 15 * math.sin(0.4)
ROTATED = (500_000.0, COS, SIN, 4_480_000.0, SIN, -COS)


def write(path, scene, class_ids=(1, 2, 5, 9), names=None, *, scores=False):
    """Write random values in tiles, last tile first, and return them."""
    rng, grid = np.random.default_rng(0), scene.shape[:2]
    values = rng.choice([0, *class_ids], grid)
    if scores:
        values = rng.random((*grid, len(class_ids)), np.float32)
        values[3, 4] = np.nan
    with map_writer(path, scene, class_ids, names or {}, scores=scores) as writer:
        for block in reversed(list(blocks(*grid, 10))):
            writer.write(*block, values[block])
    return values


def opened(path):
    return rasterio.open(path.with_suffix(".img") if path.suffix == ".hdr" else path)


def read(path):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".png":
        return np.asarray(Image.open(path))
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["scores" if "scores" in file else "labels"][:]
    with opened(path) as file:
        return file.read().transpose(1, 2, 0).squeeze()


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".png", ".tif", ".hdr"])
@pytest.mark.parametrize("class_ids", [(1, 2, 5, 9), (3, 255, 256, 4000), (7, 100_000)])
def test_maps_hold_the_users_ids(tmp_path, suffix, class_ids):
    path, scene = tmp_path / f"map{suffix}", make_scene(rows=270, cols=13, bands=2)
    if suffix == ".png" and max(class_ids) > 65_535:
        with pytest.raises(InputError, match="65,535"):
            write(path, scene, class_ids)
    else:
        np.testing.assert_array_equal(write(path, scene, class_ids), read(path))


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".tiff", ".hdr"])
def test_scores_have_a_band_for_each_class(tmp_path, suffix):
    path = tmp_path / f"scores{suffix}"
    np.testing.assert_array_equal(
        write(path, make_scene(), names={2: "oats"}, scores=True), read(path)
    )
    if suffix in (".tiff", ".hdr"):
        with opened(path) as file:
            assert file.descriptions[1] == "2 oats"
            assert math.isnan(file.nodata)


@pytest.mark.parametrize("suffix", [".tif", ".hdr"])
@pytest.mark.parametrize(
    ("epsg", "transform"),
    [
        (32616, NORTH_UP),
        (32733, ROTATED),
        (32616, (500_000.0, 20.0, 0.0, 4_480_000.0, 0.0, 30.0)),
        (32616, (500_000.0, -20.0, 0.0, 4_480_000.0, 0.0, 30.0)),
        (4326, (-87.25, 1e-4, 0.0, 40.5, 0.0, -2e-4)),
        (2263, NORTH_UP),
        (3035, NORTH_UP),
        (27700, ROTATED),
    ],
)
def test_gdal_finds_the_map_where_the_scene_is(tmp_path, suffix, epsg, transform):
    path = tmp_path / f"map{suffix}"
    write(path, make_scene(crs=crs_from_epsg(epsg), transform=transform))
    with opened(path) as file:
        assert file.crs.to_epsg() == epsg
        assert file.transform.to_gdal() == pytest.approx(transform, rel=1e-12, abs=1e-9)
        assert file.nodata == 0


@pytest.mark.parametrize("suffix", [".tif", ".hdr", ".png"])
@pytest.mark.parametrize("largest", [9, 300])
def test_colour_table(tmp_path, suffix, largest):
    path, ids = tmp_path / f"map{suffix}", (1, 4, 200 if suffix == ".png" else largest)
    write(path, make_scene(), ids)
    with opened(path) as file:
        assert {i: file.colormap(1)[i][:3] for i in ids} == palette(ids)


def test_names_reach_gdal_and_our_own_reader(tmp_path):
    names = {1: "maïs, {late}", 4: "<b>x</b> & y\n"}
    for name in ("map.tif", "map.hdr"):
        write(tmp_path / name, make_scene(), (1, 4), names)
    with opened(tmp_path / "map.tif") as file:
        assert file.tags(1)["CLASS_1"] == names[1]
    for source, first in (("map.tif", names[1]), ("map.img", "maïs; (late)")):
        # A VRT is the one place where rasterio shows the category names that GDAL found.
        pytest.importorskip("rasterio.shutil").copy(tmp_path / source, tmp_path / "v.vrt", "VRT")
        found = [node.text for node in ElementTree.parse(tmp_path / "v.vrt").iter("Category")]
        assert (len(found), found[1], found[4].strip()) == (5, first, "<b>x</b> & y")


@pytest.mark.parametrize("suffix", [".tif", ".hdr"])
def test_an_envi_scenes_georeference_is_carried_over(tmp_path, suffix):
    info = "UTM, 1.5, 1.5, 724522.1, 4074620.7, 17.2, 17.2, 11, North, WGS-84, rotation=-25.0"
    np.ones((24, 31, 20), "<i2").tofile(tmp_path / "cube.img")
    (tmp_path / "cube.hdr").write_text(
        "ENVI\nsamples = 31\nlines = 24\nbands = 20\ndata type = 2\ninterleave = bip\n"
        f"byte order = 0\nmap info = {{{info}}}\n"
    )
    path = tmp_path / f"map{suffix}"
    write(path, open_scene(tmp_path / "cube.hdr"))
    with opened(path) as ours, opened(tmp_path / "cube.hdr") as theirs:
        assert ours.crs.to_epsg() == 32611
        assert ours.transform.almost_equals(theirs.transform, 1e-6)
    assert suffix == ".tif" or f"map info = {{{info}}}" in path.read_text()


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".png", ".tif", ".hdr"])
def test_an_interrupted_map_leaves_the_earlier_one(tmp_path, suffix):
    path, scene = tmp_path / f"map{suffix}", make_scene()
    write(path, scene)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt), map_writer(path, scene, [3], {}) as writer:
        writer.write(slice(0, 2), slice(0, 2), np.full((2, 2), 3))
        raise KeyboardInterrupt
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    np.testing.assert_array_equal(write(path, scene, (3, 4)), read(path))


def test_what_cannot_be_written_is_refused_first(tmp_path):
    with pytest.raises(InputError, match=r"\.tif"):
        list_map_outputs(tmp_path / "map.jpg")
    with pytest.raises(InputError, match="scores"):
        list_map_outputs(tmp_path / "scores.png", scores=True)
    with pytest.raises(InputError, match="sheared"):
        write(tmp_path / "map.hdr", make_scene(transform=(0, 1, 0.5, 0, 0, -1)))
    with pytest.raises(InputError, match="coordinate system"):
        write(tmp_path / "map.tif", make_scene(crs="nonsense"))
