"""The estimators against published examples, and their intervals against the truth."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.evaluation.class_map import ClassMap, Cover
from capsule_zoo.evaluation.estimates import Design
from capsule_zoo.evaluation.sampling import allocate_points, draw_points, expect_error
from capsule_zoo.scenes import Scene
from support.samples import list_points, make_land, write_map, write_rows

# Olofsson et al. (2014): pixels, points by true class, hectares, user's and producer's accuracy.
OLOFSSON = {
    "deforestation": (200_000, [66, 0, 5, 4], (21_158, 6_158), (0.880, 0.074), (0.749, 0.213)),
    "forest gain": (150_000, [0, 55, 8, 12], (11_686, 3_756), (0.733, 0.101), (0.847, 0.254)),
    "stable forest": (3_200_000, [1, 0, 153, 11], (285_770, 15_510), (0.927, 0.04), (0.935, 0.034)),
    "stable non-forest": (
        6_450_000,
        [2, 1, 9, 313],
        (581_386, 16_282),
        (0.963, 0.021),
        (0.962, 0.018),
    ),
}


def rounded(interval, places, spread="margin"):
    return round(interval["estimate"], places), round(interval[spread], places)


def test_the_command_gives_the_worked_example_of_olofsson(cli, tmp_path):
    sizes = [row[0] for row in OLOFSSON.values()]
    ids = np.repeat(np.arange(1, 5, dtype=np.uint8), sizes).reshape(2000, 5000)
    write_map(tmp_path / "map.tif", ids, dict(enumerate(OLOFSSON, 1)), compress="deflate")
    places, truth = [], []
    for start, row in zip(np.cumsum([0, *sizes]), OLOFSSON.values(), strict=False):
        places += range(start, start + 7 * sum(row[1]), 7)
        truth += np.repeat(list(OLOFSSON), row[1]).tolist()
    rows = list_points(np.transpose(np.divmod(places, 5000)), **{"class": truth})
    command = ("evaluate", tmp_path / "map.tif", "--labels", write_rows(tmp_path / "p.csv", rows))
    command += ("--design", "stratified")

    found = json.loads(cli(*command, "--json", "--report", tmp_path / "r.html").stdout)["estimates"]
    assert rounded(found["overall_accuracy"], 3) == (0.947, 0.018)
    assert np.transpose(found["confusion"]).tolist() == [row[1] for row in OLOFSSON.values()]
    for row in found["per_class"]:
        figures = (row["area_ha"], 0), (row["users_accuracy"], 3), (row["producers_accuracy"], 3)
        assert tuple(rounded(*figure) for figure in figures) == OLOFSSON[row["name"]][2:]
    for text in (cli(*command).stdout, (tmp_path / "r.html").read_text("utf-8")):
        for figure in ("94.7", "21,158 ± 6,158", "18,000", "88.0 ± 7.4", "74.9 ± 21.3"):
            assert figure in text


def test_strata_other_than_the_classes_give_the_example_of_stehman(tmp_path):
    mapped = "AAAAAAABBB" "ABBBBBBBBB" "BBCCCCCCBB" "DDDDDDDDDD"  # fmt: skip
    truth = "AAAAACBABC" "ABBBBBAABB" "CCCCCDDBBA" "DDDDDDDCCB"  # fmt: skip
    ids = np.array([["ABCD".index(letter) + 1 for letter in mapped]], np.uint8)
    path = write_map(tmp_path / "map.tif", ids, dict(enumerate("ABCD", 1)))
    columns = {"stratum": np.repeat(list("wxyz"), 10), "weight": np.repeat([4, 3, 2, 1], 10)}
    rows = list_points([(0, col) for col in range(40)], reference=truth, **columns)
    found = cz.evaluate(path, labels=write_rows(tmp_path / "p.csv", rows), design="stratified")
    a, b, c, _ = found["estimates"]["per_class"]
    assert rounded(a["share"], 3, "standard_error") == (0.35, 0.082)
    assert rounded(c["share"], 3, "standard_error") == (0.2, 0.064)
    assert rounded(b["users_accuracy"], 3, "standard_error") == (0.574, 0.125)
    assert b["producers_accuracy"]["estimate"] == pytest.approx(0.794, abs=5e-4)
    assert found["estimates"]["overall_accuracy"]["estimate"] == pytest.approx(0.63)


@pytest.mark.parametrize(("errors", "most"), [(0.25, 0.98), (0.015, 1)])
def test_intervals_cover_the_true_areas(errors, most):
    """On the nearly perfect map a sample holds few errors, and 1.96 standard errors fall short."""
    truth, ids = make_land((100, 150), errors=errors)
    classes = ClassMap(ids, Scene(np.empty((*ids.shape, 0))))
    counts = allocate_points(classes.covers, 50, 0.03, 0.5, None)
    shares, hits = np.bincount(truth.ravel())[1:] / truth.size, []
    for seed in range(1000):
        drawn = draw_points(classes, counts, seed)
        design = Design("stratified", drawn.strata - 1, drawn.weights, np.zeros(3, bool), False)
        true = truth[tuple(drawn.pixels.T)]
        parts = [true == key for key in (1, 2, 3)]
        found = [design.estimate(part, true > 0, design.allow_for_unseen(part)) for part in parts]
        hits.append([f["low"] <= s <= f["high"] for f, s in zip(found, shares, strict=True)])
    assert all(0.92 <= coverage <= most for coverage in np.mean(hits, axis=0))


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=12), st.floats(0.02, 0.1))
def test_the_allocation_meets_its_target_and_serves_rare_classes(sizes, error):
    covers = {key: Cover(size, size * 0.09) for key, size in enumerate(sizes)}
    counts = allocate_points(covers, 50, error, 0.8, None)
    assert all(min(50, size) <= counts[key] <= size for key, size in enumerate(sizes))
    assert expect_error(covers, counts, 0.8) <= error * (1 + 1e-9)
    assert sum(counts.values()) <= (0.4 / error) ** 2 + 51 * len(sizes)
