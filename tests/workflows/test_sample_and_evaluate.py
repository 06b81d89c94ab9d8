"""An analyst's way from a map to its areas: ``sample``, filling in, and ``evaluate``."""

import csv
import json
import re
import sqlite3
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyogrio
import pytest
from rasterio.transform import from_origin
from scipy.stats import binomtest

import capsule_zoo as cz
from capsule_zoo.evaluation import class_map
from capsule_zoo.scenes import ReadOptions, open_scene
from support.flights import LABELS, write_line, write_points, write_raster
from support.runs import train_quickly
from support.samples import (
    NAMES,
    fill_in,
    list_points,
    locate,
    make_land,
    write_map,
    write_rows,
)
from support.scenes import make_scene

PIXEL_HA = 0.09


@pytest.fixture(scope="module")
def land(tmp_path_factory):
    """A map with its filled sample, and what ``evaluate`` makes of the two."""
    folder, (truth, ids) = tmp_path_factory.mktemp("land"), make_land()
    path, points = write_map(folder / "map.tif", ids), folder / "points.csv"
    summary = cz.sample(path, out=points, points=240)
    rows = fill_in(points, truth)
    estimates = cz.evaluate(path, labels=points)["estimates"]
    return SimpleNamespace(
        truth=truth, ids=ids, map=path, points=points, rows=rows, summary=summary, clean=estimates
    )


@pytest.fixture
def judge(land, tmp_path):
    """Evaluate the map, or another, on these rows."""

    def run(rows, path=land.map, **options):
        return cz.evaluate(path, labels=write_rows(tmp_path / "edited.csv", rows), **options)

    return run


def areas(estimates, key="estimate"):
    return {row["name"]: row["area_ha"][key] for row in estimates["per_class"]}


def areas_by_hand(rows, sizes):
    """Each stratum's hectares, shared among the classes of its points."""
    found = dict.fromkeys((row["class"] for row in rows), 0)
    for row in rows:
        peers = sum(other["stratum"] == row["stratum"] for other in rows)
        found[row["class"]] += sizes[int(row["stratum"])] * PIXEL_HA / peers
    return found


def type_classes(path, rows):
    """Edit a GeoPackage in place, as a GIS does."""
    with closing(sqlite3.connect(path)) as database, database:
        for name in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):
            database.create_function(name, 1, lambda _: 0)  # Its triggers name these.
        typed = [(row["class"], row["point"]) for row in rows]
        database.executemany("UPDATE sample SET class = ? WHERE point = ?", typed)


def test_each_point_has_its_stratum_and_weight(land):
    sizes = np.bincount(land.ids.ravel())
    assert len({locate(row) for row in land.rows}) == land.summary["points"] == 240
    for stratum in land.summary["strata"]:
        rows = [row for row in land.rows if row["stratum"] == str(stratum["id"])]
        assert len(rows) == stratum["points"] >= 50
        assert {land.ids[locate(row)] for row in rows} == {stratum["id"]}
        assert sum(float(row["weight"]) for row in rows) == pytest.approx(sizes[stratum["id"]])
    assert len({row["stratum"] for row in land.rows[:12]}) == 3
    assert areas(land.clean) == pytest.approx(areas_by_hand(land.rows, sizes))


def test_a_larger_sample_holds_the_smaller_and_the_two_may_be_joined(land, judge, tmp_path):
    cz.sample(land.map, out=tmp_path / "more.csv", standard_error="2.5%")
    more = fill_in(tmp_path / "more.csv", land.truth)
    assert {locate(row) for row in land.rows} < {locate(row) for row in more}
    assert 400 <= len(more) <= 403
    assert areas(judge(land.rows + more)["estimates"]) == pytest.approx(
        areas(judge(more)["estimates"])
    )


def test_a_geopackage_is_filled_in_and_then_never_replaced(cli, land, tmp_path):
    out = tmp_path / "points.gpkg"
    command = ("sample", land.map, "--out", out, "--points", 240)
    assert [cli(*command, *more).exit_code for more in ([], [], ["--force"])] == [0, 2, 0]
    assert "is empty. Fill it in" in cli("evaluate", land.map, "--labels", out).stderr
    type_classes(out, land.rows)
    before = out.read_bytes()
    assert "has been filled in" in cli(*command, "--force").stderr
    assert out.read_bytes() == before
    assert cz.evaluate(land.map, labels=out)["estimates"] == land.clean

    meta, _, shapes, values = pyogrio.raw.read(out)
    titles = [title.upper() for title in meta["fields"]]
    layout = {"geometry_type": "Point", "crs": meta["crs"]}
    pyogrio.raw.write(tmp_path / "export.shp", shapes, values, titles, **layout)
    assert cz.evaluate(land.map, labels=tmp_path / "export.shp")["estimates"] == land.clean


@pytest.mark.parametrize("suffix", ["npy", "tif"])
def test_a_map_with_no_coordinate_system_is_sampled_in_its_own_units(land, tmp_path, suffix):
    np.save(tmp_path / "map.npy", land.ids)
    write_map(tmp_path / "map.tif", land.ids, crs=None, transform=from_origin(3, 40, 0.5, 0.5))
    path, out = tmp_path / f"map.{suffix}", tmp_path / "points.gpkg"
    cz.sample(path, out=out, points=240)
    type_classes(out, [row | {"class": int(land.truth[locate(row)])} for row in land.rows])
    found = cz.evaluate(path, labels=out)["estimates"]
    assert (found["confusion"], found["total_ha"]) == (land.clean["confusion"], None)
    assert found["overall_accuracy"] == pytest.approx(land.clean["overall_accuracy"])


@pytest.mark.parametrize("typed", [{"class": "1"}, {"note": "cloudy"}, {"my answer": "Town"}])
def test_any_work_in_a_table_protects_it(land, tmp_path, typed):
    rows = [row | {"class": ""} | dict.fromkeys(typed, "") for row in land.rows]
    out = write_rows(tmp_path / "points.csv", [*rows[:-1], rows[-1] | typed])
    with pytest.raises(cz.InputError, match="not even --force"):
        cz.sample(land.map, out=out, force=True)


def test_a_spreadsheets_copy_with_names_and_ids_gives_the_same(land, tmp_path):
    ids = {name: key for key, name in NAMES.items()}
    spellings = (str.upper, lambda name: f" {name.lower()} ", ids.get, lambda n: f"{ids[n]} {n}")
    rows = []
    for index, row in enumerate(sorted(land.rows, key=lambda row: row["stratum"])):
        cells = {title.title(): cell.replace(".", ",") for title, cell in row.items()}
        rows.append(cells | {"Class": spellings[index % 4](row["class"])})
    path = write_rows(tmp_path / "excel.csv", rows, delimiter=";")
    path.write_text(path.read_text() + ";;;;\n")
    found = cz.evaluate(land.map, labels=path)["estimates"]
    for key in ("estimate", "margin"):
        assert areas(found, key) == pytest.approx(areas(land.clean, key))


def test_a_sample_that_lost_its_mark_is_not_counted_unweighted(land, judge):
    rows = [row | {"design": ""} for row in land.rows]
    with pytest.raises(cz.InputError, match="pass --design stratified"):
        judge(rows)
    assert areas(judge(rows, design="stratified")["estimates"]) == pytest.approx(areas(land.clean))


def test_the_report_shows_names_as_text_and_hides_folders(land, judge, tmp_path):
    judge([land.rows[0] | {"class": "<b>bog"}, *land.rows[1:]], report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "4 &lt;b&gt;bog" in page and "<b>" not in page
    assert "Against edited.csv" in page and tmp_path.parent.name not in page
    with pytest.raises(cz.InputError, match="add --force"):
        judge(land.rows, report=tmp_path / "r.html")
    judge(land.rows, report=tmp_path / "r.html", force=True)
    assert "bog" not in (tmp_path / "r.html").read_text("utf-8")


def test_unfilled_and_deleted_rows_leave_each_stratum_its_size(land, judge):
    skipped = [row for row in land.rows if row["stratum"] == "3"][:30]
    kept = [row for row in land.rows if row not in skipped]
    expected = pytest.approx(areas_by_hand(kept, np.bincount(land.ids.ravel())))
    blanks = [row | {"class": ["", "?", "Unknown"][i % 3]} for i, row in enumerate(skipped)]
    result = judge(kept + blanks)
    assert areas(result["estimates"]) == expected
    assert result["left_out"]["unfilled"] == 30
    assert "30 of 240 points have no class" in result["estimates"]["notes"][0]
    by_hand = dict.fromkeys(kept[0], "") | {"class": "Town"}
    by_hand |= {key: skipped[0][key] for key in ("easting", "northing", "longitude", "latitude")}
    assert areas(judge([*kept, by_hand])["estimates"]) == expected


def test_a_stratum_with_one_point_or_none(land, judge):
    towns = [row for row in land.rows if row["stratum"] == "3"]
    others = [row for row in land.rows if row not in towns]
    blanks = [row | {"class": ""} for row in towns]
    found = judge(others + towns[:1] + blanks[1:])["estimates"]
    assert found["per_class"][2]["users_accuracy"]["standard_error"] == pytest.approx(0.5)
    untouched = land.clean["per_class"][0]["users_accuracy"]
    assert found["per_class"][0]["users_accuracy"] == pytest.approx(untouched)
    assert found["overall_accuracy"]["standard_error"] > 0.5 * (land.ids == 3).mean()
    with pytest.raises(cz.InputError, match="no point has a class in stratum 3"):
        judge(others + blanks)
    with pytest.raises(cz.InputError, match="drawn in 3 strata, but its rows describe 2"):
        judge(others)
    assert judge(others, design="none")["test"]["samples"] == len(others)


def test_a_class_that_the_map_lacks_gets_an_area_and_a_misspelling_is_refused(land, judge):
    rows = [row | {"class": "Wetland"} for row in land.rows[:9]] + land.rows[9:]
    found = judge(rows)["estimates"]
    assert areas(found) == pytest.approx(areas_by_hand(rows, np.bincount(land.ids.ravel())))
    new = found["per_class"][-1]
    assert (new["mapped_pixels"], new["users_accuracy"]) == (0, None)
    assert new["producers_accuracy"]["estimate"] == 0
    with pytest.raises(cz.InputError, match="'Forrest' may be a misspelling of 'Forest'"):
        judge([land.rows[0] | {"class": "Forrest"}, *land.rows[1:]])


def test_a_sample_of_one_map_judges_another_with_its_own_weights(land, judge, tmp_path):
    finer = np.kron(land.truth, np.ones((2, 2))).astype(np.uint8)
    grid = {"transform": from_origin(500_000, 4_480_000, 15, 15)}
    found = judge(land.rows, write_map(tmp_path / "perfect.tif", finer, **grid))["estimates"]
    assert found["overall_accuracy"]["estimate"] == 1
    assert areas(found, "margin") == pytest.approx(areas(land.clean, "margin"))

    result = judge(land.rows, write_map(tmp_path / "top.tif", land.ids[:30]))
    inside = [row for row in land.rows if locate(row)[0] < 30]
    assert result["left_out"]["no_data"] == 240 - len(inside)
    ground = PIXEL_HA * sum(float(row["weight"]) for row in inside)
    assert sum(areas(result["estimates"]).values()) == pytest.approx(ground)
    assert "ground that they share" in result["estimates"]["notes"][0]
    beside = write_map(
        tmp_path / "next.tif", land.ids, transform=from_origin(500_600, 4_480_000, 30, 30)
    )
    assert "not the same ground" in judge(land.rows, beside)["estimates"]["notes"][0]


def test_pixels_in_degrees_count_by_their_ground(tmp_path):
    grid = {"crs": "EPSG:4326", "transform": from_origin(-180, 90, 10, 1)}
    truth = np.repeat([1, 2], [60, 30])[:, None] * np.ones(36, int)
    path = write_map(tmp_path / "north.tif", np.ones((90, 36), np.uint8), **grid)
    cz.sample(path, out=tmp_path / "all.csv", points=truth.size)
    fill_in(tmp_path / "all.csv", truth, transform=grid["transform"])
    found = cz.evaluate(path, labels=tmp_path / "all.csv")["estimates"]
    # A hemisphere has 255 million km², and half of it lies within 30 degrees of the equator.
    assert areas(found) == pytest.approx({"Forest": 1.275e10, "Open water": 1.275e10}, rel=0.01)
    assert set(areas(found, "margin").values()) == {0}


def test_no_data_is_left_out_but_zero_and_unknown_are_strata(tmp_path):
    ids = np.repeat(np.array([0, 1, 9, 200], np.uint8), 100).reshape(20, 20)
    names, out = {1: "Forest", 9: "unknown"}, tmp_path / "points.csv"
    path = write_map(tmp_path / "map.tif", ids, names)
    strata = cz.sample(path, out=out, nodata=200, points=30)["strata"]
    assert [(row["id"], row["points"]) for row in strata] == [(0, 10), (1, 10), (9, 10)]
    fill_in(out, np.minimum(ids, 1), names)
    found = cz.evaluate(write_map(path, ids, names, nodata=200), labels=out)["estimates"]
    assert areas(found) == pytest.approx({"class 0": 9, "Forest": 18, "unknown": 0})
    assert areas(found, "margin")["unknown"] == 0
    assert found["overall_accuracy"]["estimate"] == pytest.approx(2 / 3)
    # No stratum varies, so the margin is that of two errors, each standing for 0.9 ha.
    assert areas(found, "margin")["Forest"] == pytest.approx(1.96 * 2**0.5 * 0.9)


def test_other_points_give_areas_only_under_a_design_that_fits(cli, land, judge, tmp_path):
    pixels = np.random.default_rng(0).permutation(np.argwhere(land.ids))[:300]
    true, mapped = land.truth[tuple(pixels.T)], land.ids[tuple(pixels.T)]
    rows = list_points(pixels, **{"class": mapped, "reference": true})
    plain = judge(rows)
    assert "estimates" not in plain
    assert plain["test"]["overall_accuracy"] == (true == mapped).mean()
    printed = cli("evaluate", land.map, "--labels", tmp_path / "edited.csv").stdout
    assert "--design" in printed and "User's accuracy" in printed and "±" not in printed
    named = [{"class": NAMES[t], "stratum": m} for t, m in zip(true, mapped, strict=True)]
    expected = areas_by_hand(named, np.bincount(land.ids.ravel()))
    assert areas(judge(rows, design="random")["estimates"]) == pytest.approx(expected)

    sparse = land.ids.copy()
    sparse[tuple(np.argwhere(land.ids)[0])] = 7
    path = write_map(tmp_path / "sparse.tif", sparse)
    assert judge(rows, path, design="random")["estimates"]["strata"] == 3
    with pytest.raises(cz.InputError, match="no point has a class in stratum 7"):
        judge(rows, path, design="stratified")
    with pytest.raises(cz.InputError, match="simple random sample of the whole map has about"):
        judge([row for row in rows if row["class"] != 1], design="random")
    with pytest.raises(cz.InputError, match="no column 'weight'"):
        judge([row | {"stratum": i % 2} for i, row in enumerate(rows)], design="stratified")


@pytest.mark.parametrize("design", [None, "none"])
def test_ids_that_are_not_a_rasters_own_are_refused(land, judge, design):
    ids = {name: key for key, name in NAMES.items()}
    right = [row | {"class": ids[row["class"]]} for row in land.rows]
    assert judge(right, design=design) == judge(land.rows, design=design)
    exchanged = [row | {"class": {1: 2, 2: 1, 3: 3}[row["class"]]} for row in right]
    with pytest.raises(cz.InputError, match="its [12] lies on the map's [12].*--same-ids"):
        judge(exchanged, design=design)
    by_name = [row | {"class": NAMES[row["class"]]} for row in exchanged]
    assert judge(exchanged, design=design, same_ids=True) == judge(by_name, design=design)


def test_a_label_raster_that_counts_from_1_is_refused_by_a_map_that_counts_from_0(land, tmp_path):
    path = write_map(tmp_path / "map.tif", land.ids - 1, {})
    with pytest.raises(cz.InputError, match="numbered otherwise"):
        cz.evaluate(path, labels=write_map(tmp_path / "truth.tif", land.truth.astype("u1"), {}))


def test_a_sample_without_an_error_leaves_doubt(cli, land, tmp_path):
    path, out = write_map(tmp_path / "map.tif", land.truth.astype("u1")), tmp_path / "points.csv"
    cz.sample(path, out=out, points=150)
    fill_in(out, land.truth)
    found = cz.evaluate(path, labels=out)["estimates"]
    town = found["per_class"][2]
    wilson = binomtest(50, 50).proportion_ci(method="wilson")
    assert town["users_accuracy"]["low"] == pytest.approx(wilson.low, abs=1e-5)
    # A point in the forest stands for six times the ground, and any of those might have been town.
    assert town["producers_accuracy"]["low"] == pytest.approx(50 / (50 + 6 * 1.96**2))
    assert 0.9 < found["overall_accuracy"]["low"] < 0.99
    assert not re.search(r"± 0\.0+\b", cli("evaluate", path, "--labels", out).stdout)


def test_a_label_raster_is_matched_by_name_and_is_no_sample(land, tmp_path):
    names = {4 - key: name.upper() for key, name in NAMES.items()}
    labels = write_map(tmp_path / "truth.tif", (4 - land.truth).astype(np.uint8), names)
    found = cz.evaluate(land.map, labels=labels)["test"]
    assert found["overall_accuracy"] == (land.truth == land.ids).mean()
    with pytest.raises(cz.InputError, match="no probability sample"):
        cz.evaluate(land.map, labels=labels, design="random")


def test_a_runs_sample_keeps_chance_training_pixels_and_refuses_a_leak(cli, scene_run, tmp_path):
    scene, out = make_scene(), tmp_path / "points.csv"
    assert cli("sample", scene_run, "--out", out, "--points", 200).exit_code == 0
    rows = fill_in(out, np.maximum(scene.labels, 1), scene.class_names)
    result = cli("evaluate", scene_run, "--labels", out, "--json")
    found = json.loads(result.stdout)["estimates"]
    assert (found["samples"], found["total_ha"], result.stderr) == (200, None, "")
    assert "fell on training pixels" in found["notes"][0]
    plain = cli("evaluate", scene_run, "--labels", out, "--design", "none").stdout
    assert "were trained on" in plain and "blocks" not in plain

    with np.load(scene_run / "split.npz") as split:
        trained = np.resize(np.argwhere(split["train"]), (200, 2))
    moved = [row | {"row": r, "col": c} for row, (r, c) in zip(rows, trained, strict=True)]
    with pytest.raises(cz.InputError, match="were trained on, far more than chance"):
        cz.evaluate(scene_run, labels=write_rows(out, moved))


def test_a_filled_sample_is_read_as_training_labels_by_its_class_alone(land, tmp_path):
    renamed = {"1": "Town", "2": "Open water", "3": "Forest"}
    rows = [row | {"class": renamed[row["stratum"]]} for row in land.rows]
    options = ReadOptions(labels=str(write_rows(tmp_path / "labels.csv", rows)))
    assert open_scene(land.map, options).class_names == NAMES


def test_memory_does_not_grow_with_the_map(tmp_path, monkeypatch):
    monkeypatch.setattr(class_map, "_READ_BYTES", 1 << 18)
    monkeypatch.setattr(class_map, "_STRIP_PIXELS", 1 << 16)
    ids = np.tile(make_land((50, 2000))[1], (60, 1))
    path, out = write_map(tmp_path / "large.tif", ids), tmp_path / "points.csv"
    cz.sample(write_map(tmp_path / "small.tif", ids[:9]), out=out)  # Imports count too.
    tracemalloc.start()
    cz.sample(path, out=out, points=60, force=True)
    rows = fill_in(out, ids)
    assert cz.evaluate(path, labels=out)["estimates"]["overall_accuracy"]["estimate"] == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.nbytes
    assert all(ids[locate(row)] == int(row["stratum"]) for row in rows)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sample MAP --standard-error 2", "percentage with %"),
        ("sample MAP --standard-error 1% --points 9", "Drop one"),
        ("sample MAP --points 5", "take 6"),
        ("sample MAP --per-class 1", "2 or more"),
        ("sample MAP --out points.xlsx", ".gpkg or .csv"),
        ("sample MAP --refiner majority", "--refiner is for runs"),
        ("sample POINTS", "neither a run nor one band"),
        ("sample scores.tif", "holds the value 0.5"),
        ("evaluate MAP", "--labels"),
        ("evaluate MAP --labels POINTS --design cluster", "Choose from"),
        ("evaluate MAP --labels POINTS --design random", "Drop --design"),
        ("evaluate MAP --labels POINTS --report mine.html --force", "not even --force"),
        ("evaluate unnamed.tif --labels POINTS", "none of its classes"),
    ],
)
def test_bad_requests_are_refused(cli, land, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    write_map(tmp_path / "scores.tif", np.full((4, 5), 0.5, np.float32))
    write_map(tmp_path / "unnamed.tif", land.ids, {})
    (tmp_path / "mine.html").write_text("mine")
    result = cli(*({"MAP": land.map, "POINTS": land.points}.get(w, w) for w in words.split()))
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(list(tmp_path.iterdir())) == 3


def test_typed_ids_are_refused_by_a_run_that_numbers_its_names_otherwise(tmp_path):
    cube, first = write_line(tmp_path / "line.tif", 0), write_points(tmp_path / "first.csv", 30)
    run, out = train_quickly(cube, tmp_path / "run", labels=first).folder, tmp_path / "points.csv"
    # The earlier map calls water 1, and the run, by the alphabet, 3.
    cz.sample(write_raster(tmp_path / "map.tif", LABELS[:, :30].astype("u1")), out=out, nodata=0)
    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    write_rows(out, [row | {"class": row["stratum"]} for row in rows])
    with pytest.raises(cz.InputError, match="seem to be numbered otherwise"):
        cz.evaluate(run, labels=out)
