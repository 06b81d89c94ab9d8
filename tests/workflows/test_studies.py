"""The routing table and the viewpoint test, on a few synthetic toys."""

import json

import numpy as np
import pytest

import capsule_zoo as cz
from capsule_zoo.reports.studies import Row, Study, write_study
from capsule_zoo.workflows.studies import routing_table
from capsule_zoo.workflows.studies.protocol import read_protocol
from capsule_zoo.workflows.studies.viewpoints import choose_stops
from support.images import norb_bytes

TINY_CAPSULES = ["model.primary_types=2", "model.layers=[]", "frontend.channels=8"]


@pytest.fixture
def small_table(monkeypatch, cli, tmp_path):
    protocol = read_protocol("table")
    protocol["tasks"]["synthetic-viewpoints"]["dataset"]["instances"] = 2
    del protocol["depths"]["1"]
    monkeypatch.setattr(routing_table, "read_protocol", lambda study: protocol)
    shared = "routing-table", "--task", "synthetic-viewpoints", "--out", tmp_path
    return lambda *more: cli(*shared, *more)


def test_a_plugin_adds_its_row_and_nothing_is_trained_twice(small_table, tmp_path, own_registry):
    from support.faulty_plugins import SoundRouting

    assert small_table("--routing", "uniform", "--steps", 4, "--seeds", 1).exit_code == 0
    weights = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("model.safetensors")}
    cz.register("routing", "mine", SoundRouting)
    rows = json.loads(small_table("--routing", "mine", "--json").stdout)["rows"]
    assert [row["labels"] for row in rows] == [["CNN", "3"], ["mine", "3"], ["uniform", "3"]]
    assert {path: path.stat().st_mtime_ns for path in weights} == weights
    sizes = [int(row["costs"]["Parameters"].replace(",", "")) for row in rows]
    assert sizes[0] == pytest.approx(sizes[2], rel=0.02)
    (run,) = tmp_path.glob("*/mine-3/*/seed-0")
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["epochs"] * metrics["samples"]["train"] == 4 * 64
    assert rows[1]["scores"] == {
        "New viewpoints (synthetic)": [metrics["test"]["overall_accuracy"]]
    }
    assert "all must take as many" in small_table("--steps", 5).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--routing", "dinamic"], "Did you mean 'dynamic'"),
        (["--task", "fashion"], "no such task"),
        (["--steps", 0], "at least 1"),
    ],
)
def test_a_faulty_request_writes_nothing(small_table, tmp_path, words, message):
    assert message in small_table(*words).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_users_own_table_is_never_replaced(small_table, tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    assert "did not write it" in small_table("--force").stderr
    assert (tmp_path / "table.tex").read_text() == "mine"


def test_cells_hold_students_interval_and_names_stay_text(tmp_path):
    scores = {"A": [0.5, 0.6, 0.7], "B": [0.5, None, None], "C": [None]}
    write_study(tmp_path, "t", Study({}, ["Name"], [Row(["a_b&c"], scores, {})], "Accuracy %."))
    # The deviation is 10, and t is 4.303 with two degrees of freedom.
    line = r"a\_b\&c & 60.0 $\pm$ 24.8 & 50.0 (1/3 runs) & failed \\"
    assert line in (tmp_path / "t.tex").read_text("utf-8").splitlines()


def test_the_stronger_model_stops_nearest_to_the_weaker_ones_best():
    assert choose_stops([[0.3, 0.7, 0.8, 0.8, 0.75], [0.5, 0.79, 0.9, 0.99]]) == [2, 1]


def test_the_viewpoint_test_stops_by_held_out_toys_and_resumes(cli, tmp_path):
    options = [word for each in (*TINY_CAPSULES, "dataset.instances=2") for word in ("--set", each)]
    command = "viewpoints", *options, "--epochs", 1, "--seeds", 1, "--out", tmp_path, "--json"
    first = json.loads(cli(*command).stdout)
    assert list(first["trials"]) == ["azimuth, seed 0", "elevation, seed 0"]
    for pair in first["trials"].values():
        curves = [model["held_out_accuracy_by_step"] for model in pair.values()]
        stops = choose_stops([list(curve.values()) for curve in curves])
        for model, curve, stop in zip(pair.values(), curves, stops, strict=True):
            assert str(model["stopped_at_step"]) == list(curve)[stop]
            assert 1 - model["errors"]["held-out"] == pytest.approx(list(curve.values())[stop])
    assert json.loads(cli(*command).stdout) == first
    assert "other data, options or code" in cli(*command, "--routing", "uniform").stderr
    assert "has no viewpoints" in cli("viewpoints", "--data", "digits", "--out", tmp_path).stderr


@pytest.mark.exhaustive
def test_the_viewpoint_test_reads_smallnorbs_files(cli, tmp_path):
    views = np.array([(i, e, a, 0) for i in (4, 6) for e in (0, 1, 5) for a in range(0, 36, 2)])
    pairs = np.random.default_rng(0).integers(256, size=(len(views), 2, 96, 96), dtype=np.uint8)
    arrays = {"dat": pairs, "cat": np.arange(len(views)) % 5, "info": views}
    for side in ("5x46789x9x18x6x2x96x96-training", "5x01235x9x18x6x2x96x96-testing"):
        for kind, values in arrays.items():
            (tmp_path / f"smallnorb-{side}-{kind}.mat").write_bytes(norb_bytes(values))
    data = "--data", "smallnorb", "--data-dir", tmp_path
    done = cli("viewpoints", *data, "--epochs", 1, "--seeds", 1, "--out", tmp_path / "out")
    assert "Error % on smallnorb" in done.stdout, done.stderr
