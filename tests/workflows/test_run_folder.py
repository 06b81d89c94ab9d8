import csv
import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score

import capsule_zoo as cz
from capsule_zoo._base.yamlfiles import read_mapping
from support.runs import QUICK, as_flags, contents, train_quickly, weights
from support.scenes import make_scene, write_scene


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def predicted(run, tmp_path, *data, **how):
    cz.predict(run, *data, out=tmp_path / "map.npy", force=True, **how)
    return np.load(tmp_path / "map.npy")


def test_run_folder_holds_what_is_promised(scene_run):
    promised = (
        "config.yaml model.safetensors metrics.json history.csv split.npz map.png report.html"
    )
    assert set(contents(scene_run)) == {*promised.split(), "labels.npz"}
    metrics, config = metrics_of(scene_run), read_mapping(scene_run / "config.yaml")
    assert (metrics["device"], metrics["backend"]) in [
        ("cpu", "native"),
        ("cuda", "triton"),
        ("cuda", "torch"),
    ]
    assert metrics["test"]["overall_accuracy"] > 0.9
    assert set(metrics["baselines"]) == {
        "position_only",
        "svm",
        "smoothed_svm",
        "lda",
        "random_forest",
    }
    assert 0 < metrics["leakage"]["test_pixels_near_training"] <= 1
    assert config["format_version"] == 2
    assert config["routing"]["iterations"] == 3
    assert config["providers"]["routing"]["distribution"] == "capsule-zoo"
    with (scene_run / "history.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["1", "2", "3"]


def test_figures_are_those_of_the_predicted_map_on_the_test_pixels(tmp_path):
    scene = make_scene(noise=2500)
    run = train_quickly(write_scene(tmp_path / "hard.h5", scene), tmp_path / "run").folder
    split, test = np.load(run / "split.npz"), metrics_of(run)["test"]
    assert ((split["train"] ^ split["test"]) == (scene.labels > 0)).all()
    truth, guess = scene.labels[split["test"]], predicted(run, tmp_path)[split["test"]]
    assert test["overall_accuracy"] == (truth == guess).mean() < 1
    assert test["average_accuracy"] == pytest.approx(balanced_accuracy_score(truth, guess))
    assert test["kappa"] == pytest.approx(cohen_kappa_score(truth, guess))
    assert cz.evaluate(run)["test"] == test
    assert cz.evaluate(run, tmp_path / "hard.h5")["test"] == test


def test_model_file_alone_predicts_from_stored_values(scene_run, scene_file, tmp_path):
    alone = shutil.copy(scene_run / "model.safetensors", tmp_path / "alone.safetensors")
    model, cube = cz.load(alone), make_scene().read().astype(np.float32)
    assert not model.training
    side = model.input_shape[1]
    padded = np.pad(cube, ((side // 2,) * 2, (side // 2,) * 2, (0, 0)), mode="reflect")
    patches = torch.from_numpy(padded).unfold(0, side, 1).unfold(1, side, 1)[12, ::3]
    ids = np.array(model.class_ids)[model(patches).scores.argmax(dim=1)]
    assert (ids == predicted(alone, tmp_path, scene_file)[12, ::3]).all()
    assert set(ids) == {1, 2, 5, 9}


@pytest.mark.parametrize("refiner", [None, "random-walker"])
def test_shuffled_test_labels_give_the_identical_map(tmp_path, refiner):
    scene, rng = make_scene(noise=1500), np.random.default_rng(1)
    train = (rng.random(scene.labels.shape) < 0.2) & (scene.labels > 0)
    test = (scene.labels > 0) & ~train
    np.savez(tmp_path / "mask.npz", train=train, test=test)
    shuffled = scene.labels.copy()
    shuffled[test] = rng.permutation(shuffled[test])
    found = []
    for name, labels in (("true", scene.labels), ("shuffled", shuffled)):
        data = write_scene(tmp_path / f"{name}.h5", replace(scene, labels=labels))
        how = {"split": f"mask:{tmp_path}/mask.npz", "validation": "20%", "refiner": refiner}
        run = train_quickly(data, tmp_path / name, device="cpu", **how)
        found.append((predicted(run.folder, tmp_path, refiner=refiner), run.metrics["test"]))
    assert (found[0][0] == found[1][0]).all()
    assert found[0][1]["overall_accuracy"] > found[1][1]["overall_accuracy"] + 0.3
    torch.testing.assert_close(
        *(weights(tmp_path / n) for n in ("true", "shuffled")), rtol=0, atol=0
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats bit for bit")
def test_config_and_recorded_command_repeat_a_run_and_another_seed_does_not(
    scene_run, cli, tmp_path
):
    command = shlex.split(read_mapping(scene_run / "config.yaml")["command"])
    cli(*command[1:], "--out", tmp_path / "command")
    cli("train", "--config", scene_run / "config.yaml", "--out", tmp_path / "config")
    cli("train", "--config", scene_run, "--seed", 1, "--out", tmp_path / "other")
    again = shlex.split(read_mapping(tmp_path / "config" / "config.yaml")["command"])
    cli(*again[1:], "--out", tmp_path / "again")
    for name in ("command", "config", "again"):
        torch.testing.assert_close(weights(tmp_path / name), weights(scene_run), rtol=0, atol=0)
    splits = [np.load(run / "split.npz")["train"] for run in (scene_run, tmp_path / "other")]
    assert (splits[0] != splits[1]).any()


def test_routing_swapped_over_a_config_brings_its_own_defaults(scene_run, tmp_path):
    run = cz.train(config=scene_run, routing="em", options={"train.epochs": 1}, out=tmp_path)
    config = read_mapping(run.folder / "config.yaml")
    assert config["routing"]["name"] == "em"
    assert "squash" not in config


def test_default_folders_are_numbered_and_json_is_alone_on_stdout(
    scene_file, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(scene_file, "field.h5")
    words = ("train", "--data", "field.h5", *as_flags(QUICK | {"train.epochs": 1}))
    first, second = cli(*words, "--json"), cli(*words)
    assert json.loads(first.stdout)["run"] == "runs/hybrid-capsnet-field-1"
    assert "runs/hybrid-capsnet-field-2" in second.stdout
    assert all(text in second.stdout for text in ("crop 9", "OA %", "Position only"))
    assert "\x1b" not in second.stdout + second.stderr


def test_only_force_replaces_a_run_and_it_spares_other_files(scene_run, scene_file, tmp_path):
    out = shutil.copytree(scene_run, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(cz.InputError, match="finished run.*--force"):
        train_quickly(scene_file, out)
    assert contents(out) == before
    train_quickly(scene_file, out, force=True, seed=5)
    assert metrics_of(out)["seed"] == 5
    assert (out / "notes.txt").read_text() == "mine"


def test_split_all_reports_no_accuracy(scene_file, tmp_path):
    run = train_quickly(scene_file, tmp_path, split="all")
    assert run.metrics["test"] is None
    assert run.metrics["samples"]["train"] == (make_scene().labels > 0).sum()
    with pytest.raises(cz.InputError, match="nothing to test on"):
        cz.evaluate(run.folder)


def test_other_labels_on_the_same_cube_are_scored_without_the_training_pixels(scene_run, tmp_path):
    np.save(tmp_path / "labels.npy", make_scene().labels)
    again = cz.evaluate(scene_run, labels=tmp_path / "labels.npy")
    assert again["test"]["confusion"] == metrics_of(scene_run)["test"]["confusion"]


def test_image_run_evaluates_and_predicts_as_it_tested(image_run, cli, tmp_path):
    test = metrics_of(image_run)["test"]
    assert test["overall_accuracy"] > 0.7
    assert json.loads(cli("evaluate", image_run, "--json").stdout)["test"] == test
    assert cli("predict", image_run, "--out", tmp_path / "classes.csv").exit_code == 0
    assert len((tmp_path / "classes.csv").read_text().splitlines()) > test["samples"]


@pytest.mark.parametrize("is_light", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_missing_indian_pines_file_means_the_bundled_scene(
    cli, tmp_path, monkeypatch, request, is_light
):
    if not is_light:
        request.getfixturevalue("full_runs")
    monkeypatch.chdir(tmp_path)
    words = "train --frontend conv3d --data indian_pines.h5 --epochs 1 --json"
    result = cli(*words.split())
    metrics = json.loads(result.stdout)
    assert "bundled" in result.stderr
    assert metrics["samples"]["train"] + metrics["samples"]["test"] == 10_249
    assert metrics["test"]["overall_accuracy"] > metrics["baselines"]["svm"]["overall_accuracy"]


def test_training_leaves_the_callers_generator_alone(scene_file, tmp_path):
    before = torch.get_rng_state()
    cz.load(train_quickly(scene_file, tmp_path, {"train.epochs": 1}).folder)
    assert torch.equal(torch.get_rng_state(), before)
