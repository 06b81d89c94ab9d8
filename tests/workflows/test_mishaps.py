"""What may go wrong around a run without costing it, and what must not pass as success."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo._base.errors import RunError
from capsule_zoo.reports.pages.privacy import hide_folders
from support.runs import QUICK, SMALL_IMAGES, train_quickly
from support.scenes import write_scene

BRIEF = {"train.epochs": 1}


class Deaf(cz.Squash):
    def forward(self, poses):
        return poses * 0 + 0.1


@pytest.mark.parametrize(
    ("step", "what"),
    [
        ("workflows.writing.write_run_report", "report.html"),
        ("maps.figure.save_map_figure", "map.png"),
        ("evaluation.audit.Auditor.add", "audit"),
    ],
)
def test_a_failed_extra_does_not_cost_the_run(scene_file, tmp_path, monkeypatch, step, what):
    def fail(*_, **__):
        raise MemoryError("too large")

    monkeypatch.setattr(f"capsule_zoo.{step}", fail)
    train_quickly(scene_file, tmp_path, BRIEF)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["failed"] == {what: "MemoryError: too large"}
    assert cz.load(tmp_path).class_ids == (1, 2, 5, 9)


@pytest.mark.parametrize("name", ["metrics.json", "split.npz", "labels.npz", "config.yaml"])
def test_resume_rebuilds_a_truncated_file_without_training(scene_run, tmp_path, name):
    run = shutil.copytree(scene_run, tmp_path / "run")
    os.truncate(run / name, 40)
    before = json.loads((scene_run / "metrics.json").read_text())
    assert cz.train(resume=run).metrics["test"] == before["test"] == cz.evaluate(run)["test"]
    assert json.loads((run / "metrics.json").read_text())["epochs"] == before["epochs"]
    assert len({(r / "model.safetensors").read_bytes() for r in (run, scene_run)}) == 1


def test_a_file_beyond_repair_is_named(scene_run, tmp_path):
    run = shutil.copytree(scene_run, tmp_path / "run")
    os.truncate(run / "model.safetensors", 500)
    with pytest.raises(cz.InputError, match="model.safetensors: is damaged"):
        cz.train(resume=run)


def test_a_format_1_run_resumes_on_the_labels_that_it_stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with h5py.File("scene.h5", "a") as file:
        file["labels"][:] = file["labels"][:] * 2
    assert cz.load(cz.train(resume="unfinished")).class_ids == cz.load("finished").class_ids


def test_a_collapsed_model_fails_and_replaces_nothing(
    scene_run, scene_file, tmp_path, cli, own_registry
):
    run = shutil.copytree(scene_run, tmp_path / "run")
    with pytest.raises(RunError, match="collapsed to one class"):
        train_quickly(scene_file, run, BRIEF, squash=Deaf, force=True)
    assert "collapsed to one class" in (run / "report.html").read_text("utf-8")
    assert (run / "replaced-run/metrics.json").exists()
    assert cli("train", "--resume", run).exit_code == 1


def test_compare_marks_a_collapse_mends_damage_and_notices_new_code(tmp_path, own_registry):
    def register(factor):
        class Scaled(registry.load_component("squash", "standard")):
            def forward(self, poses):
                return super().forward(poses * factor)

        cz.register("squash", "scaled", Scaled)

    def errors(**how):
        summary = cz.compare(
            data, vary=vary, seeds=1, options=QUICK | BRIEF, out=out, **how
        ).summary
        return [(row["finished"], row["runs"][0]["error"]) for row in summary["variants"]]

    (tmp_path / "a private, folder").mkdir()
    data, out = write_scene(tmp_path / "a private, folder/scene.h5"), tmp_path / "out"
    vary = {"squash": [Deaf, "scaled"]}
    register(1.0)
    (_, collapse), healthy = errors()
    assert (collapse.startswith("The model has collapsed"), healthy) == (True, (1, None))
    for page in (*out.rglob("report.html"), out / "comparison.md"):
        text = page.read_text("utf-8")
        assert ("scene.h5" in text, "private" in text, tmp_path.name in text) == (
            True,
            False,
            False,
        )
    for name in ("metrics.json", "diagnostics.json"):
        os.truncate(out / "squash-scaled/seed-0" / name, 9)
    register(1.0)
    assert errors() == [(1, collapse), (1, None)]
    register(2.0)
    with pytest.raises(cz.InputError, match="code of the squash 'scaled' changed"):
        errors()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/gone/me/cube.h5", "cube.h5"),
        ("mask:/gone/a.npy,/gone/b.npy", "mask:a.npy,b.npy"),
        ("InputError: /gone/me/x.tif: is damaged", "InputError: x.tif: is damaged"),
        ("data/cube.h5, grass/trees, 1 / 2", "data/cube.h5, grass/trees, 1 / 2"),
    ],
)
def test_folders_are_hidden(text, shown):
    assert hide_folders({"a": [text]}) == {"a": [shown]}


def test_names_that_are_no_utf8_reach_every_file(tmp_path, cli):
    rng, pictures = np.random.default_rng(0), tmp_path / os.fsdecode(b"\xe9t\xe9")
    for index in range(12):
        path = pictures / os.fsdecode(b"caf\xe9%d/na\xefve%d.png" % (index % 2, index))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(255, size=(28, 28), dtype=np.uint8)).save(path)
    run = cz.train(pictures, options=SMALL_IMAGES, out=tmp_path / "run")
    assert "failed" not in run.metrics
    assert json.loads((run.folder / "metrics.json").read_text("utf-8")) == run.metrics
    assert cli("predict", run.folder, "--out", tmp_path / "a.csv").exit_code == 0
    assert len((tmp_path / "a.csv").read_text("utf-8").splitlines()) == 13
