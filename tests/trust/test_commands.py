"""Confidence, the unknown mask and proposed points, as an analyst gets them."""

import csv
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import capsule_zoo as cz
from capsule_zoo.scenes import inference
from capsule_zoo.scenes.scene import Scene
from support.runs import train_quickly
from support.scenes import make_scene, write_scene

IDS = np.array([1, 2, 5, 9])
CLOUD = np.s_[8:14, 10:17]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cloudy(tmp_path_factory):
    scene = make_scene(seed=1, nodata=0, labels=None)
    scene.cube[CLOUD] += 1500
    scene.cube[:2, :3] = 0
    return write_scene(tmp_path_factory.mktemp("cloudy") / "cloudy.h5", scene)


def predict(run, data=None, *layers, **how):
    files = {name: f"{name}.npy" for name in ("out", *layers)}
    cz.predict(run, data, force=True, **files, **how)
    return [np.load(file) for file in files.values()]


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def list_places(path):
    return tuple(np.array([[int(row["row"]), int(row["col"])] for row in read_rows(path)]).T)


@pytest.mark.parametrize(
    "how",
    [
        {},
        pytest.param({"inductive": True}, marks=pytest.mark.exhaustive),
        pytest.param({"model": "baseline-cnn"}, marks=pytest.mark.exhaustive),
    ],
    ids=["default", "inductive", "no teacher"],
)
def test_confidence_is_near_the_true_probability_where_classes_overlap(how):
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 4, (44, 44))
    cube = (rng.normal(size=(44, 44, 4)) + 1.5 * np.eye(4)[labels]).astype(np.float32)
    file = write_scene("specks.h5", Scene(cube, labels))
    longer = {"augment.min_epoch": 3072, "train.batch_size": 128, "train.learning_rate": 0.01}
    run = train_quickly(file, "run", longer, split="per-class:100", **how)
    ids, confidence = predict(run, None, "confidence")
    odds = np.exp(1.5 * cube[..., 1:])
    truth = np.take_along_axis(odds, ids[..., None] - 1, axis=2)[..., 0] / odds.sum(axis=2)
    assert np.abs(confidence.max(axis=2) - truth).mean() < (0.2 if how else 0.12)
    reliability = run.metrics["reliability"]
    errors = {name: each["calibration_error"] for name, each in reliability.items()}
    assert errors["map"] < min(0.1, errors["raw_scores"])
    test = np.load("run/split.npz")["test"]
    assert reliability["map"]["confidence"] == pytest.approx(confidence.max(2)[test].mean(), 1e-4)
    assert cz.evaluate(run)["reliability"]["map"]["calibration_error"] == pytest.approx(
        errors["map"]
    )
    assert "Calibration saw none of their labels" in Path("run/report.html").read_text()


@pytest.mark.parametrize("refiner", [None, "majority"])
def test_the_layers_fit_the_map_whatever_the_tiles(scene_run, cloudy, monkeypatch, refiner):
    layers = ("confidence", "mask", "novelty")
    ids, confidence, mask, novelty = whole = predict(scene_run, cloudy, *layers, refiner=refiner)
    has_data = ids > 0
    assert has_data.sum() == ids.size - 6
    np.testing.assert_array_equal(IDS[confidence.argmax(axis=2)][has_data], ids[has_data])
    np.testing.assert_allclose(confidence.sum(axis=2), np.where(has_data, 1, np.nan), atol=1e-5)
    np.testing.assert_array_equal(mask, has_data * (1 + (novelty[..., 0] > 1)))
    monkeypatch.setattr(inference, "LARGEST_SIDE", 16)
    monkeypatch.setattr("capsule_zoo.maps.refiner.IN_MEMORY_BYTES", 1)
    pieces = predict(scene_run, cloudy, *layers, refiner=refiner)
    for found, expected in zip(pieces, whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_cloud_is_mapped_as_unknown_and_the_rest_stays(cli, scene_run, cloudy):
    (plain,) = predict(scene_run, cloudy)
    printed = cli("predict", scene_run, "--data", cloudy, "--out", "m.h5", "--map-unknown").stdout
    with h5py.File("m.h5") as file:
        ids, last = file["labels"][:], (file["class_ids"][-1], file["class_names"][-1])
    assert last == (10, b"unknown")
    assert (ids[CLOUD] == 10).all()
    assert (ids == 10).mean() < 0.4  # Smoothing carries the cloud's edge some way.
    assert (
        predict(scene_run, write_scene("clear.h5", make_scene(seed=1)), "mask")[1] == 2
    ).mean() < 0.15
    np.testing.assert_array_equal(ids[ids != 10], plain[ids != 10])
    assert f"unlike all training pixels: {(ids == 10).sum()} " in printed


@pytest.mark.parametrize("per_class", [1, 5])
def test_a_class_that_was_never_labelled_is_the_most_novel(per_class):
    scene = make_scene()
    file = write_scene("three.h5", replace(scene, labels=scene.labels * (scene.labels != 5)))
    run = train_quickly(file, "run", {"train.epochs": 1}, split=f"per-class:{per_class}")
    novelty = predict(run, None, "novelty")[1][..., 0]
    known = np.isin(scene.labels, [1, 2, 9])
    assert np.quantile(novelty[scene.labels == 5], 0.1) > np.quantile(novelty[known], 0.9)


def test_an_older_run_gives_raw_scores_and_says_what_needs_training(caplog):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "v1", ".", dirs_exist_ok=True)
    scores = predict("finished", "scene.h5", "confidence")[1]
    np.testing.assert_allclose(scores, np.load("scores.npy"), atol=1e-4)
    assert "raw scores, not probabilities" in caplog.text
    for call, options in (
        (cz.predict, {"out": "new.npy", "map_unknown": True}),
        (cz.predict, {"out": "new.npy", "mask": "new-mask.npy"}),
        (cz.sample, {"out": "new.csv", "uncertain": 3}),
    ):
        with pytest.raises(cz.InputError, match="train --config"):
            call("finished", **options)
    assert not list(Path().glob("new*"))


def test_filled_in_proposals_train_beside_the_first_labels(cli):
    scene = make_scene(noise=500)
    write_scene("cube.h5", replace(scene, labels=None, class_names={}))
    first = np.random.default_rng(0).permutation(np.argwhere(scene.labels))[:30]
    lines = [f"{r + 1},{c + 1},{scene.class_names[scene.labels[r, c]]},{r % 2}" for r, c in first]
    Path("first.csv").write_text("\n".join(["row,col,cover,class", *lines]))
    reading = {"labels": "first.csv", "labels_key": "cover", "index_base": 1}
    train_quickly("cube.h5", "run", split="all", **reading)
    assert "This is no test" in Path("run/report.html").read_text()
    np.save("reachable.npy", scene.labels > 0)
    printed = cli("sample", "run", "--uncertain", 9, "--within", "reachable.npy", "--out", "n.csv")
    rows, places = read_rows("n.csv"), list_places("n.csv")
    confidence = predict("run", None, "confidence")[1].max(axis=2)
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidence[places], abs=1e-3)
    assert confidence[places].mean() < np.quantile(confidence, 0.25)
    for row, key in zip(rows[:8], scene.labels[places], strict=False):
        row["class"] = scene.class_names[key].upper()
    with Path("n.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    assert "baselines" not in cz.evaluate("run", labels="n.csv")
    with pytest.raises(cz.InputError, match="no one 'kind'") as refusal:
        cz.evaluate("run", labels="first.csv", labels_key="kind", index_base=1)
    assert "has moved" not in str(refusal.value)
    command = shlex.split(printed.stdout[printed.stdout.index("capsule-zoo train") :])
    result = cli(*command[1:], "--out", "next")
    assert result.exit_code == 0, result.stderr
    model = cz.load("next")
    down, across, classes = model.origin.training_pixels.T
    assert len(classes) == 38
    names = [model.class_names[model.class_ids[index]] for index in classes]
    assert names == [scene.class_names[key] for key in scene.labels[down, across]]


def test_no_labelled_pixel_is_proposed_on_any_side_of_the_split(scene_run, caplog):
    labels = make_scene().labels
    cz.sample(scene_run, uncertain=labels.size, out="all.csv")
    proposed = np.zeros_like(labels)
    np.add.at(proposed, list_places("all.csv"), 1)
    np.testing.assert_array_equal(proposed, labels == 0)
    assert "are left to label" in caplog.text
    np.save("labelled.npy", labels)
    with pytest.raises(cz.InputError, match="has a label already"):
        cz.sample(scene_run, uncertain=1, within="labelled.npy")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sample --uncertain 0", "1 or more"),
        ("sample --uncertain 5 --points 9", "does not go with"),
        ("sample --uncertain 5 --refiner majority", "does not go with"),
        ("sample --within x.npy", "is for --uncertain"),
        ("predict --out m.npy --raw-scores", "--confidence"),
        ("predict --out m.npy --novelty n.png", "ends in"),
        ("predict --out m.npy --mask m.npy", "m.npy"),
    ],
)
def test_options_that_make_no_sense_are_refused(cli, scene_run, words, cause):
    command, *options = words.split()
    result = cli(command, scene_run, *options)
    assert result.exit_code != 0
    assert cause in " ".join(result.stderr.split())
    assert not list(Path().iterdir())
