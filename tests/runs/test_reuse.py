"""Configs, folders and models that meet other data or other runs than their own."""

import shutil

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from support.runs import contents, train_quickly
from support.scenes import make_scene, write_scene

POINTWISE = {"frontend.channels": [4], "frontend.kernel_size": [1], "model.primary_kernel": 1}


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "set.npz", images=rng.random((40, 5, 5)), labels=np.arange(40) % 2)
    return tmp_path / "set.npz"


def train_on(pictures, out, **arguments):
    return cz.train(pictures, options=POINTWISE, decoder="none", epochs=1, out=out, **arguments)


def test_config_on_another_scene_drops_the_first_ones_labels(scene_file, tmp_path, caplog):
    np.save(tmp_path / "labels.npy", make_scene().labels)
    first = train_quickly(scene_file, tmp_path / "a", labels=tmp_path / "labels.npy", split="all")
    other = write_scene(tmp_path / "other.h5", make_scene(class_ids=(3, 4)))
    second = cz.train(other, config=first, out=tmp_path / "b")
    assert cz.load(second).class_ids == (3, 4)
    assert "Dropped from it: labels. Kept unless overridden: split all" in caplog.text


def test_config_with_another_split_drops_the_buffer(scene_file, tmp_path):
    first = train_quickly(scene_file, tmp_path / "a", split="blocks:50%", buffer=1)
    second = cz.train(config=first, split="random:20%", out=tmp_path / "b")
    assert cz.load(second).config["data"]["buffer"] is None


def test_forced_run_that_fails_keeps_the_one_before(scene_run, scene_file, tmp_path):
    out = shutil.copytree(scene_run, tmp_path / "run")
    for _ in range(2):
        with pytest.raises(cz.RunError, match="NaN.*replaced-run"):
            train_quickly(scene_file, out, learning_rate=1e30, force=True)
        assert contents(out / "replaced-run") == contents(scene_run)
    with pytest.raises(cz.InputError, match="replaced-run.*--force"):
        train_quickly(scene_file, out)
    train_quickly(scene_file, out, force=True)
    assert contents(out).keys() == contents(scene_run).keys()


def test_finished_run_is_not_passed_off_as_another(scene_run, scene_file, tmp_path):
    assert cz.train(scene_file, resume=scene_run, seed=0).metrics["seed"] == 0
    with pytest.raises(cz.InputError, match="train.seed is 0"):
        cz.train(resume=scene_run, seed=5)
    with pytest.raises(cz.InputError, match="other data"):
        cz.train(write_scene(tmp_path / "other.h5", make_scene(seed=1)), resume=scene_run)


def test_model_in_another_runs_folder_is_tested_on_its_own_images(pictures, tmp_path):
    runs = [train_on(pictures, tmp_path / str(seed), seed=seed) for seed in (0, 7)]
    stray = shutil.copy(runs[1].folder / "model.safetensors", runs[0].folder / "7.safetensors")
    np.savez(runs[0].folder / "split.npz", test=np.ones(40, bool))
    assert cz.evaluate(stray)["test"] == runs[1].metrics["test"]


def test_nan_scores_never_become_an_accuracy(pictures, tmp_path, own_registry):
    class SourInEvaluation(cz.Routing):
        def forward(self, votes, inputs, compete):
            pose = self.squash(votes.mean(dim=1)) * (1 if self.training else torch.nan)
            return cz.Routed(pose, pose.norm(dim=-1))

    with pytest.raises(cz.RunError, match="NaN or infinite scores for 8 of 8"):
        train_on(pictures, tmp_path / "run", routing=SourInEvaluation)
    with pytest.raises(cz.InputError, match="in this process alone"):
        train_on(pictures, tmp_path / "two", routing=SourInEvaluation, devices=2)


def test_loaded_scene_model_rebuilds_stored_values(scene_file, tmp_path):
    model = cz.load(train_quickly(scene_file, tmp_path, {"train.epochs": 1}, decoder="mlp"))
    inputs = 2000 + 500 * torch.rand(2, *model.input_shape)
    rebuilt, margin = model(inputs).reconstruction, model.preprocessor.margin
    assert rebuilt.shape == inputs.shape
    middle = rebuilt[..., margin:-margin, margin:-margin].permute(0, 2, 3, 1)
    own = model.network(model.features(inputs)).reconstruction.permute(0, 2, 3, 1)
    torch.testing.assert_close(
        model.preprocessor.reduce(middle)[..., :20], own[..., :20], atol=1e-3, rtol=1e-3
    )


def test_new_labels_are_matched_by_name_and_read_with_their_own_options(scene_file, tmp_path):
    labels = make_scene().labels

    def table(name, header, names, base):
        rows = [f"{r + base},{c + base},{names[labels[r, c]]}" for r, c in np.argwhere(labels)]
        (tmp_path / name).write_text("\n".join([f"row,col,{header}", *rows]))
        return tmp_path / name

    first = table("first.csv", "crop", {1: "Corn", 2: "Hay", 5: "Soy", 9: "Wheat"}, 1)
    run = train_quickly(scene_file, tmp_path / "run", labels=first, labels_key="crop", index_base=1)
    second = table("second.csv", "class", {1: "corn", 2: "HAY", 5: "soy", 9: "Woods"}, 0)
    rows = cz.evaluate(run, labels=second)["test"]["per_class"]
    found = {row["name"]: row["accuracy"] for row in rows if row["samples"]}
    assert found == pytest.approx({"Corn": 1, "Hay": 1, "Soy": 1, "Woods": 0}, abs=0.05)
