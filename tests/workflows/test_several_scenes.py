import json
import shutil

import numpy as np
import pytest
import rasterio

import capsule_zoo as cz
from support.flights import LABELS, NAMES, cut_line, write_line, write_raster
from support.runs import QUICK, as_flags, train_quickly, weights

LEFTS = {"a/line.tif": 0, "b/line.tif": 30, "c/east.tif": 50, "c/far.tif": 90}
SPLIT = "scenes:test=c-east"


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flight")
    lines = [write_line(folder / name, left) for name, left in LEFTS.items()]
    return lines, write_raster(folder / "truth.tif", LABELS[:, :85].astype("u1"), names=NAMES)


@pytest.fixture(scope="module")
def run(flight, cli, tmp_path_factory):
    out, (lines, labels) = tmp_path_factory.mktemp("runs") / "several", flight
    words = ["--labels", labels, "--split", SPLIT, "--buffer", 2, "--out", out, *as_flags(QUICK)]
    result = cli("train", "--data", *lines, *words)
    assert result.exit_code == 0, result.stderr
    assert "c-east" in result.stdout
    return out


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text("utf-8"))


def test_a_whole_scene_is_held_out_and_reported(run):
    metrics, page = read_metrics(run), (run / "report.html").read_text("utf-8")
    assert "failed" not in metrics
    assert metrics["test"]["overall_accuracy"] > 0.9
    # The held-out line has labels from column 51, and the buffer is 2.
    sizes = [
        (row["name"], row["samples"]["train"], row["samples"]["test"]) for row in metrics["scenes"]
    ]
    count = np.count_nonzero
    assert sizes == [
        ("a-line", count(LABELS[:, :30]), 0),
        ("b-line", count(LABELS[:, 30:49]), 0),
        ("c-east", 0, count(LABELS[:, 50:80])),
    ]
    # Nor does the teacher pick pixels on tested ground.
    taught = cz.load(run).config["chosen"]["taught_pixels"]
    assert taught + metrics["samples"]["train"] == 2 * 24 * 30 - count(LABELS[:, 50:60])
    assert metrics["baselines"]["svm"]["samples"] == metrics["test"]["samples"]
    assert all(f"<bdi>{name}</bdi>" in page for name, *_ in sizes)
    assert str(run.parent.parent) not in page


def test_evaluate_repeats_the_test_and_never_scores_trained_ground(run, flight, tmp_path):
    again = cz.evaluate(run)
    assert all(again[key] == read_metrics(run)[key] for key in ("test", "scenes", "baselines"))
    moved = shutil.copy(flight[0][2], tmp_path)
    assert cz.evaluate(run, moved)["test"] == again["test"]
    other = cz.evaluate(run, [write_line(tmp_path / "new.tif", 45), flight[0][0]], labels=flight[1])
    assert other["test"]["samples"] == np.count_nonzero(LABELS[:, 49:75])
    assert other["left_out"]["trained_on"] == np.count_nonzero(LABELS[:, np.r_[:30, 45:49]])


def test_evaluate_takes_the_new_labels_that_a_runs_scenes_come_with(run, flight, tmp_path):
    moved = shutil.copy(flight[0][2], tmp_path)
    write_raster(tmp_path / "east_gt.tif", LABELS[:, 50:70].astype("u1"), 50, names=NAMES)
    assert cz.evaluate(run, moved)["test"]["samples"] == np.count_nonzero(LABELS[:, 50:70])


def test_baselines_too_leave_out_what_an_earlier_run_learned(run, flight, tmp_path):
    lines, labels = flight
    how = {"labels": labels, "init": run, "epochs": 1}
    metrics = cz.train(lines[1:3], out=tmp_path / "run", **how).metrics
    assert metrics["scenes"][0]["samples"]["test"] <= np.count_nonzero(LABELS[:, 49:60])
    assert metrics["baselines"]["svm"]["samples"] == metrics["test"]["samples"]
    assert not metrics["baselines"]["svm"]["subsampled"]


def test_predict_writes_each_scenes_own_map(run, flight, cli, tmp_path):
    result = cli("predict", run, "--out", tmp_path / "maps", "--confidence", tmp_path / "maps")
    assert result.exit_code == 0, result.stderr
    assert len(list((tmp_path / "maps").glob("*.tif"))) == 8
    cz.predict(run, flight[0][2], out=tmp_path / "alone.npy")
    with (
        rasterio.open(tmp_path / "maps" / "c-east.tif") as file,
        rasterio.open(flight[0][2]) as cube,
    ):
        assert file.transform == cube.transform
        ids = file.read(1)
    assert (ids == np.load(tmp_path / "alone.npy")).all()
    right = (ids == LABELS[:, 50:80])[LABELS[:, 50:80] > 0]
    assert right.mean() == read_metrics(run)["test"]["overall_accuracy"]


def test_predict_loses_no_file_and_goes_on_after_a_refusal(run, flight, tmp_path):
    with pytest.raises(cz.InputError, match="is one file"):
        cz.predict(run, out=tmp_path / "map.tif")
    with pytest.raises(cz.InputError, match="destroy the input"):
        cz.predict(run, flight[0][2:], out=flight[0][2].parent, force=True)
    odd = write_raster(tmp_path / "odd.tif", cut_line(0)[..., :5])
    with pytest.raises(cz.InputError, match=r"(?s)1 of the 2 scenes.*5 bands"):
        cz.predict(run, [odd, flight[0][0]], out=tmp_path / "{name}.npy")
    assert [path.name for path in tmp_path.glob("*.npy")] == ["line.npy"]


def test_a_sample_is_of_one_scene(run, flight, cli, tmp_path):
    with pytest.raises(cz.InputError, match="Name one with --data"):
        cz.sample(run, out=tmp_path / "sample.csv")
    result = cli("sample", run, "--data", flight[0][2], "--out", tmp_path / "sample.csv")
    assert result.stdout.endswith(f"sample.csv --data {flight[0][2]}\n")


@pytest.mark.exhaustive
def test_a_run_resumes_exactly_and_on_no_other_scenes(run, flight, tmp_path):
    def stop(stage, done, total, note=""):
        if (tmp_path / "run" / "checkpoint.safetensors").exists():
            raise KeyboardInterrupt

    lines, labels = flight
    how = {"labels": labels, "split": SPLIT, "buffer": 2, "progress": stop}
    with pytest.raises(KeyboardInterrupt):
        train_quickly(lines, tmp_path / "run", **how)
    with pytest.raises(cz.InputError, match="other data"):
        cz.train([lines[1], lines[0], *lines[2:]], resume=tmp_path / "run")
    resumed = cz.train(resume=tmp_path / "run")
    assert resumed.metrics["test"] == read_metrics(run)["test"]
    assert all(value.equal(weights(run)[key]) for key, value in weights(tmp_path / "run").items())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (cut_line(30)[..., :5], "has 5 bands"),
        (cut_line(30) / 1e4, "units differ"),
        (cut_line(0), "is a copy"),
    ],
)
def test_scenes_that_do_not_go_together_are_refused(flight, tmp_path, values, cause):
    lines = [flight[0][0], write_raster(tmp_path / "odd.tif", values, 30)]
    with pytest.raises(cz.InputError, match=cause):
        train_quickly(lines, tmp_path / "run", labels=flight[1])
    assert not (tmp_path / "run").exists()


@pytest.mark.exhaustive
def test_two_processes_train_calibrate_and_map_without_a_teacher(flight, tmp_path):
    lines, labels = flight
    how = {"labels": labels, "split": SPLIT, "inductive": True, "devices": 2}
    result = train_quickly(lines, tmp_path / "run", **how)
    assert result.metrics["test"]["overall_accuracy"] > 0.9
    assert cz.load(result).gauge.is_fitted
    maps = cz.predict(result, lines[:2], out=tmp_path / "maps", devices=2)["maps"]
    assert [each["shape"] for each in maps] == [[24, 30]] * 2


def test_proposed_points_never_take_the_place_of_a_scenes_labels(run, flight, tmp_path):
    lines, labels = flight
    more = cz.sample(run, lines[3], uncertain=3, out=tmp_path / "more.csv")["out"]
    with pytest.raises(cz.InputError, match="more.csv.*replace a scene's labels"):
        cz.train(lines[:2], labels=[labels, more], out=tmp_path / "again")
