"""``--init``: which weights are taken, and that no sample which they learned from is scored."""

import shutil

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.workflows import writing
from support.images import stripes
from support.runs import train_quickly, weights

LABELS = np.arange(100) % 2
IMAGES = stripes(LABELS)
FRONTEND = {"channels": [4], "kernel_size": [3], "stride": [1]}
STILL = {"epochs": 1, "learning_rate": 1e-12}


@pytest.fixture(autouse=True)
def _quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "write_run_report", lambda *arguments, **named: None)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    np.savez(folder / "images.npz", images=IMAGES, labels=LABELS)
    parts = {"frontend": FRONTEND, "decoder": {"hidden": [8]}, "routing": "dynamic"}
    arguments = {"model": "efficient-capsnet", "split": "random:50%", "epochs": 1}
    return cz.train(folder / "images.npz", **parts, **arguments, out=folder / "run").folder


def read_side(run, side):
    with np.load(run / "split.npz") as split:
        return split[side]


def list_fresh(run, first):
    before, after = (dict(cz.load(each).network.named_parameters()) for each in (first, run))
    same = [n for n, p in before.items() if p.shape == after[n].shape and p.allclose(after[n])]
    return {name for name in after if name not in same}


@pytest.mark.parametrize("labels", [LABELS, LABELS + 1, np.arange(100) % 4], ids=str)
def test_only_new_classes_get_a_new_head(labels, first, cli):
    np.savez("other.npz", images=stripes(labels, seed=1), labels=labels)
    options = ("--epochs", 1, "--set", "train.learning_rate=1e-12")
    result = cli("train", "--init", first, "--data", "other.npz", *options, "--out", "run")
    assert result.exit_code == 0, result.output
    fresh = list_fresh("run", first)
    if labels is LABELS:
        assert not fresh
    else:
        assert len(fresh) == 2 and "layers.0.weight" in fresh and "head" in result.stderr
    assert cz.evaluate("run")["left_out"]["trained_on"] == 0


def test_no_run_of_a_chain_scores_what_an_earlier_one_learned(first, tmp_path):
    data, learned = first.parent / "images.npz", read_side(first, "train")
    between = cz.train((stripes(LABELS, seed=1), LABELS), init=first, **STILL)
    run = cz.train(data, init=between, split="random:50%", seed=1, **STILL)
    unseen = (read_side(run.folder, "test") & ~learned).sum()
    assert 0 < run.metrics["test"]["samples"] == unseen < 50
    shutil.rmtree(between)
    assert cz.evaluate(run)["test"] == run.metrics["test"]
    again = cz.evaluate(run, (IMAGES[::-1], LABELS[::-1]))
    assert (again["test"]["samples"], again["left_out"]["trained_on"]) == (unseen, 100 - unseen)


def test_a_loaded_model_remembers_as_a_run_does(first):
    loaded = cz.load(first)
    run = cz.train((stripes(LABELS, seed=1), LABELS), test=(IMAGES, LABELS), model=loaded, epochs=1)
    assert run.metrics["test"]["samples"] == 50
    torch.testing.assert_close(weights(cz.save(loaded, "again")), weights(run.folder))


def test_a_scene_is_not_scored_where_the_first_run_learned(scene_file, scene_run):
    run = train_quickly(scene_file, "run", {"train.epochs": 1}, init=scene_run, seed=1)
    tested, learned = read_side(run.folder, "test"), read_side(scene_run, "train")
    assert run.metrics["test"]["samples"] == (tested & ~learned).sum() < tested.sum()
    assert cz.evaluate(run)["test"] == run.metrics["test"]


def test_nor_in_a_crop_of_that_scene(scene_file, scene_run):
    scene = cz.scenes.open_scene(scene_file)
    crop = (scene.read()[3:, 2:], np.array(scene.labels)[3:, 2:])
    run = train_quickly(crop, "run", {"train.epochs": 1}, init=scene_run, seed=1)
    tested, learned = read_side(run.folder, "test"), read_side(scene_run, "train")[3:, 2:]
    assert run.metrics["test"]["samples"] == (tested & ~learned).sum() < tested.sum()


def test_what_cannot_be_fine_tuned_is_refused(first, scene_run):
    data = first.parent / "images.npz"
    narrower = {"frontend.channels": [2], "model.primary_dim": 4}
    for arguments, message in [
        ({"init": "missing"}, "no such run"),
        ({"init": first, "out": first, "force": True}, "input"),
        ({"init": first, "model": "baseline-cnn"}, "holds another model"),
        ({"init": first, "decoder": "none", "options": narrower}, "None of the saved"),
        ({"init": "pretrained"}, "comes with no pretrained weights"),
        ({"init": scene_run}, "scene"),
    ]:
        with pytest.raises(cz.InputError, match=message):
            cz.train(data, **arguments)
