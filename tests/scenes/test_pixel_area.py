import pytest

from capsule_zoo.scenes.georeference import crs_from_epsg, pixel_area
from support.scenes import make_scene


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
