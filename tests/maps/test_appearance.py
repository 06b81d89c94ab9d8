import numpy as np
import pytest
import rasterio
from PIL import Image
from scipy.spatial.distance import pdist

from capsule_zoo.maps import fonts
from capsule_zoo.maps.colours import _to_lab, palette
from capsule_zoo.maps.figure import save_map_figure
from capsule_zoo.maps.writers import map_writer
from capsule_zoo.scenes.scene import Scene


@pytest.mark.parametrize(("count", "gap"), [(20, 28), (40, 18), (300, 5)])
def test_colours_are_distinct_from_each_other_and_from_no_data(count, gap):
    colours = [*palette(range(1, count + 1)).values(), (0, 0, 0), (255, 255, 255)]
    assert pdist(_to_lab(np.array(colours))).min() > gap


def test_a_class_keeps_its_colour_when_others_are_absent():
    assert palette([2, 16])[16] == palette(range(1, 17))[16]


def test_the_figure_shows_each_class_and_takes_names_as_text(tmp_path):
    ids = np.repeat([[0, 3, 700]], 5, axis=0)
    names = {3: r"$\frac{ cost$", 700: "_玉米\x00", 9: "absent " * 40}
    save_map_figure(tmp_path / "map.png", ids, names, title=r"$\oops$")
    picture = Image.open(tmp_path / "map.png").convert("RGB")
    counts = {colour: count for count, colour in picture.getcolors(1 << 24)}
    colours = palette(names)
    assert min(counts[colours[3]], counts[colours[700]]) > 100 * counts[colours[9]] > 0


def test_well_known_names_get_their_customary_colours_and_all_stay_distinct():
    words = "Corn,Open_Water,deciduous forest,Evergreen Forest,Built-up,non-water,watermelon,Wald"
    names = dict(enumerate(words.split(","), 1))
    colours = palette(names, names)
    strongest = {key: "rgb"[np.argmax(colour)] for key, colour in colours.items()}
    assert [strongest[key] for key in (2, 3, 4, 5, 8)] == list("bggrg")
    assert pdist(_to_lab(np.array([*colours.values(), (255, 255, 255)]))).min() > 18
    plain = {6: names[6], 7: names[7]}
    assert palette(plain, plain) == palette(plain)
    assert palette(names, names, {2: (1, 2, 3)})[2] == (1, 2, 3)


@pytest.mark.filterwarnings("error")  # Matplotlib warns of each box that it draws.
def test_no_letter_is_drawn_as_a_box(tmp_path, monkeypatch, caplog):
    # Matplotlib's own fonts stand for a machine's: only STIX has the script letter.
    monkeypatch.setattr(fonts, "_list_installed", lambda: ["STIXGeneral"])
    for cached in (fonts._find_family, fonts.spell_drawably):
        cached.cache_clear()
    names = {1: "玉米", 2: "лес ℊ", 3: "पानी", 4: "ماء"}
    save_map_figure(tmp_path / "map.png", np.array([[1, 2, 3, 4]]), names, title="숲.tif")
    assert [fonts.spell_drawably(name) for name in names.values()][:2] == ["YuMi", "лес ℊ"]
    assert fonts.list_families("ℊ") == ["DejaVu Sans", "STIXGeneral"]
    assert "letters of '玉米'" in caplog.text


@pytest.mark.parametrize("scores", [False, True])
def test_a_geotiff_is_cloud_optimised_and_its_overviews_invent_no_class(tmp_path, scores):
    ids = np.random.default_rng(0).choice([1, 9, 200], (300, 530))
    ids[:, :100] = 0
    values = np.where(ids[..., None] > 0, ids[..., None] == [1, 9, 200], np.nan) if scores else ids
    scene = Scene(np.empty((*ids.shape, 0)), crs="EPSG:32616", transform=(0, 30, 0, 0, 0, -30))
    with map_writer(tmp_path / "a.tif", scene, [1, 9, 200], {9: "water"}, scores=scores) as writer:
        writer.write(slice(None), slice(None), values)
    with rasterio.open(tmp_path / "a.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert file.overviews(1) == [2, 4]
    for level in (0, 1):
        with rasterio.open(tmp_path / "a.tif", overview_level=level) as file:
            small = file.read()
        if scores:
            assert np.isnan(small[:, :, :20]).all()
            np.testing.assert_allclose(small[:, :, 60:].sum(axis=0), 1, rtol=1e-5)
        else:
            assert set(np.unique(small)) == {0, 1, 9, 200}
    assert not list(tmp_path.glob(".partial*"))
