"""What people type into a file of ``sample``, read beside the labels that they began with."""

import numpy as np
import pytest

import capsule_zoo as cz
from capsule_zoo.sources.opening import DataSettings
from support.flights import LABELS, NORTH, WEST, write_line, write_points


def write_answers(path, answers):
    lines = [
        f"{WEST + 205},{NORTH - 5 - 10 * row},{answer},capsule-zoo uncertain"
        for row, answer in enumerate(answers)
    ]
    path.write_text("\n".join(["easting,northing,class,design", *lines]))
    return str(path)


@pytest.fixture
def read(tmp_path):
    """The first labels have only names, and so the ids 1 forest, 2 urban and 3 water."""
    cube, first = write_line(tmp_path / "line.tif", 0), write_points(tmp_path / "first.csv", 15)

    def read(*answers, alone=False):
        files = (str(first), write_answers(tmp_path / "more.csv", answers))
        scene = DataSettings(labels=files[alone:]).open_scene(cube)
        return scene, scene.labels[: len(answers), 20].tolist()

    return read


def test_ids_and_names_mean_the_first_labels_classes(read):
    assert read(3, 2)[1] == [3, 2]
    scene, ids = read("WATER", 2, "1 forest", "?", "Unknown", "", "cloud")
    assert ids == [3, 2, 1, 0, 0, 0, 4]
    assert scene.class_names == {1: "forest", 2: "urban", 3: "water", 4: "cloud"}
    assert scene.ids_from_names
    assert np.array_equal(scene.labels[:, :15] == 3, LABELS[:, :15] == 1)


def test_no_slip_becomes_a_class(read):
    with pytest.raises(cz.InputError, match="misspelling of 'forest'"):
        read("forrest")
    with pytest.raises(cz.InputError, match="both ids and names"):
        read("water", 2, alone=True)
    assert read("water", "unsure", "forest", alone=True)[1] == [2, 0, 1]
    assert read(7, "?", alone=True)[1] == [7, 0]
