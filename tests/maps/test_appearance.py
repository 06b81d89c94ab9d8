import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from capsule_zoo.maps.colours import _to_lab, palette
from capsule_zoo.maps.figure import save_map_figure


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
