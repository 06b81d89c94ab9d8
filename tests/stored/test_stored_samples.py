"""What each format version wrote must open, whole, for good. The samples are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import capsule_zoo as cz
from capsule_zoo.registry.config import FORMAT_VERSION


@pytest.fixture(autouse=True, params=range(1, FORMAT_VERSION + 1))
def _in_a_copy(request, tmp_path, monkeypatch):
    sample = Path(__file__).with_name(f"v{request.param}")
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "sample"))


def assert_recorded_scores(run, tolerance):
    cz.predict(run, "scene.h5", out="new-map.npy", confidence="new-scores.npy", raw_scores=True)
    np.testing.assert_allclose(np.load("new-scores.npy"), np.load("scores.npy"), atol=tolerance)
    assert (np.load("new-map.npy") == np.load("map.npy")).all()


def test_finished_run_predicts_and_evaluates_as_recorded():
    assert_recorded_scores("finished", 1e-4)
    recorded = json.loads(Path("finished/metrics.json").read_text())
    assert cz.evaluate("finished")["test"]["confusion"] == recorded["test"]["confusion"]
    assert cz.load("finished").class_names == {2: "crop 2", 7: "crop 7", 9: "crop 9"}


def test_unfinished_run_resumes_to_the_finished_one():
    assert cz.train(resume="unfinished", device="cpu").metrics["epochs"] == 4
    assert_recorded_scores("unfinished", 0.02)


def test_config_trains_the_same_run():
    cz.train(config="finished/config.yaml", device="cpu", out="again")
    assert_recorded_scores("again", 0.02)


def test_fine_tuning_scores_nothing_that_the_run_learned():
    run = cz.train(config="finished/config.yaml", init="finished", seed=9, epochs=1, out="tuned")
    with np.load("finished/split.npz") as before, np.load("tuned/split.npz") as after:
        unseen = after["test"] & ~(before["train"] | before["validation"])
        assert run.metrics["test"]["samples"] == unseen.sum() < after["test"].sum()


def test_saved_models_give_their_recorded_scores():
    expected = load_file("expected.safetensors")
    paths = list(Path("models").iterdir())
    assert len(paths) * 2 == len(expected)
    for path in paths:
        scores = cz.load(path)(expected[f"{path.stem}.inputs"]).scores
        torch.testing.assert_close(scores, expected[f"{path.stem}.scores"], rtol=1e-3, atol=1e-6)
