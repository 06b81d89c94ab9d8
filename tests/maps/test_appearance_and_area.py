import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from capsule_zoo.maps.colours import _to_lab, palette
from capsule_zoo.maps.figure import save_map_figure
from capsule_zoo.scenes.georeference import crs_from_epsg, pixel_area
from support.scenes import make_scene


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


@pytest.mark.parametrize(
    ("epsg", "transform", "expected"),
    [
        (32616, (5e5, 20, 0, 4e6, 0, -30), 600),
        (32616, (5e5, 3, 4, 4e6, 4, -3), 25),
        (2263, (1e6, 10, 0, 2e5, 0, -10), 100 * (1200 / 3937) ** 2),
        # At 60 degrees north a degree is 55,800 m wide and 111,412 m high.
        (4326, (10, 1e-4, 0, 60, 0, -1e-4), 5.5800 * 11.1412),
        (4269, (-100, 1e-4, 0, 60, 0, -1e-4), 5.5800 * 11.1412),
        # There, a Web Mercator "metre" is about half a metre.
        (3857, (0, 10, 0, 8_399_738, 0, -10), 100 * 55_800 * 111_412 * 0.5 / 111_319.5**2),
        (4326, (10, 1, 0, 60, 0, -1), None),
        (4326, (5e5, 20, 0, 4e6, 0, -30), None),
        (None, (5e5, 20, 0, 4e6, 0, -30), None),
        (32616, None, None),
    ],
)
def test_pixel_area_is_on_the_ground(epsg, transform, expected):
    pytest.importorskip("rasterio")
    scene = make_scene(crs=epsg and crs_from_epsg(epsg), transform=transform)
    assert pixel_area(scene) == (expected and pytest.approx(expected, rel=2e-4))
