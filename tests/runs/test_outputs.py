"""The one rule for outputs: replaced only under force, and only if it is ours."""

import os
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import capsule_zoo as cz
from capsule_zoo._base.files import atomic_path
from capsule_zoo.reports.explain import FIGURES
from capsule_zoo.runs import folder as files
from capsule_zoo.scenes import convert_scene
from capsule_zoo.testing import new_plugin
from support.runs import train_quickly
from support.scenes import write_scene

BRIEF = {"train.epochs": 1}
MAPS = ["map.npy", "map.h5", "map.png", "map.tif", "map.hdr"]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(scene_run):
    return Path(shutil.copytree(scene_run, "run"))


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(cause, call, *arguments, **options):
    before = snapshot()
    with pytest.raises(cz.InputError, match=cause):
        call(*arguments, **options)
    assert snapshot() == before


def when(wanted, action):
    def progress(stage, *_):
        if stage == wanted:
            action()

    return progress


def press_ctrl_c(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", MAPS)
def test_a_map_is_replaced_under_force_alone(scene_run, name):
    cz.predict(scene_run, out=name)
    names = set(snapshot())
    assert_refused("add --force", cz.predict, scene_run, out=name)
    cz.predict(scene_run, out=name, force=True)
    assert set(snapshot()) == names
    Path(name).chmod(0o444)
    assert_refused("read-only", cz.predict, scene_run, out=name, force=True)


@pytest.mark.parametrize(
    ("theirs", "out"),
    [
        *((name, name) for name in MAPS),
        ("map.img", "map.hdr"),
        ("map.dat", "map.hdr"),
        ("map.tif.aux.xml", "map.tif"),
        ("map.tif.ovr", "map.tif"),
    ],
)
def test_no_other_file_is_replaced_even_under_force(scene_run, theirs, out):
    labels = np.ones((24, 31), np.uint8)
    if theirs.endswith(".npy"):
        np.save(theirs, labels)
    elif theirs.endswith(".h5"):
        with h5py.File(theirs, "w") as file:
            file["labels"] = labels
    else:
        Image.fromarray(labels).save(theirs, "PNG" if theirs.endswith(".png") else "TIFF")
    assert_refused(theirs, cz.predict, scene_run, out=out, force=True)


def test_a_map_that_serves_as_labels_is_an_input_under_any_name(scene_run, scene_file):
    shutil.copy(scene_file, "cube.h5")
    cz.predict(scene_run, out="cube_gt.npy")
    os.link("cube_gt.npy", "hard.npy")
    Path("soft.npy").symlink_to("cube_gt.npy")
    for name in ("cube_gt.npy", "hard.npy", "soft.npy"):
        assert_refused("the input", cz.predict, scene_run, "cube.h5", out=name, force=True)
    assert_refused("is a link", cz.predict, scene_run, out="soft.npy", force=True)


@pytest.mark.parametrize("scores", ["map.img.hdr", "MAP.hdr", "x/../map.hdr"])
def test_two_outputs_cannot_share_a_file(scene_run, scores):
    assert_refused("share|both", cz.predict, scene_run, out="map.hdr", confidence=scores)


@pytest.mark.parametrize("force", [False, True])
def test_a_file_that_appears_meanwhile_survives(scene_run, force):
    appear = when("Mapping", lambda: Path("map.npy").write_text("mine"))
    with pytest.raises(cz.InputError, match="map.npy"):
        cz.predict(scene_run, out="map.npy", confidence="s.npy", progress=appear, force=force)
    assert snapshot() == {Path("map.npy"): b"mine"}


def test_the_rule_holds_at_the_rename():
    with (
        pytest.raises(cz.InputError, match="did not write"),
        files.claim_run(Path(), force=True),
        atomic_path("report.html") as temporary,
    ):
        temporary.write_text("ours")
        Path("report.html").write_text("mine")
    assert snapshot() == {Path("report.html"): b"mine"}


def test_a_terminated_predict_leaves_nothing(scene_run, cli, monkeypatch):
    def terminate(*_):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("capsule_zoo.scenes.inference.Tile.best_ids", terminate)
    assert cli("predict", scene_run, "--out", "new/map.hdr").exit_code == 143
    assert not list(Path().iterdir())


def test_only_abandoned_temporary_files_are_swept(scene_run):
    for name in (".partial-0123abcd.npy", ".partial-0123abcd.lock", ".partial-notes.txt"):
        Path(name).write_text("left")
    with atomic_path("busy.txt") as temporary:
        temporary.write_text("busy")
        cz.predict(scene_run, out="map.npy")
    assert set(map(str, snapshot())) == {".partial-notes.txt", "busy.txt", "map.npy"}


def test_convert_replaces_only_its_own_unchanged_file(scene_run, scene_file):
    write_scene("theirs.h5")
    assert_refused("did not write", convert_scene, scene_file, "theirs.h5", force=True)
    convert_scene(scene_file, "ours.h5")
    assert_refused("add --force", convert_scene, scene_file, "ours.h5")
    assert_refused("the input", convert_scene, "ours.h5", "ours.h5", force=True)
    assert_refused("did not write", cz.predict, scene_run, out="ours.h5", force=True)
    convert_scene(scene_file, "ours.h5", force=True)
    with h5py.File("ours.h5", "a") as file:
        file["survey"] = [1, 2]
    assert_refused("did not write", convert_scene, scene_file, "ours.h5", force=True)


def test_the_other_commands_follow_the_rule(run, image_run, cli):
    small = ("build", "original-capsnet", "--set", "frontend.channels=[4]", "--out")
    for command, theirs in [
        (("predict", image_run, "--out", "a.csv"), "a.csv"),
        (("explain", run, "--only", "couplings"), "run/explain/couplings.png"),
        ((*small, "a.safetensors"), "a.safetensors"),
        (("new-plugin", "squash", "mild"), "mild-squash/mild_squash.py"),
    ]:
        forced = (*command, "--force")
        assert [cli(*words).exit_code for words in (command, command, forced)] == [0, 2, 0]
        Path(theirs).write_text("mine")
        assert (cli(*forced).exit_code, Path(theirs).read_text()) == (2, "mine")
    assert cli(*small, run / "model.safetensors", "--force").exit_code == 2
    assert_refused("in use", new_plugin, "squash", "mild", run)


@pytest.mark.parametrize("name", ["report.html", "map.png", "labels.npz", "metrics.json"])
def test_a_copied_config_does_not_make_a_folder_ours(scene_run, scene_file, name):
    shutil.copy(scene_run / "config.yaml", ".")
    assert_refused("the input", cz.train, config="config.yaml", out=".", force=True)
    Path(name).write_text("mine")
    assert_refused(name, train_quickly, scene_file, ".", force=True)
    assert_refused(name, cz.train, resume=".")


def test_force_spares_what_the_user_put_among_the_runs_files(run, scene_file):
    cz.explain(run, only=["couplings"])
    theirs = [run / "explain/votes.png", run / "tensorboard/a.txt", run / "replaced-run/b.txt"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train_quickly(scene_file, run, BRIEF, force=True)
    assert set(run.glob("*/*")) == set(theirs)


def test_a_new_picture_goes_with_its_run_and_a_renamed_one_stays(run, scene_file, monkeypatch):
    monkeypatch.setitem(FIGURES, "newcomer", lambda subject: Figure((1, 1)))
    cz.explain(run, only=["newcomer"])
    kept = shutil.copy(run / "explain/newcomer.png", run / "explain/new.png")
    train_quickly(scene_file, run, BRIEF, force=True)
    assert list(run.glob("*/*")) == [kept]


def test_a_folder_is_held_before_any_work(scene_file):
    def rival():
        with pytest.raises(cz.InputError, match="another process"):
            train_quickly(scene_file, "run")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_quickly(scene_file, "run", progress=when("Preparing", rival))
    assert not Path("run").exists()


@pytest.mark.parametrize("moves", range(8))
def test_a_run_survives_a_stop_while_it_is_moved_aside(run, monkeypatch, moves):
    before, rename, left = sorted(snapshot().values()), Path.rename, iter(range(moves))

    def rename_or_stop(path, target):
        return press_ctrl_c() if next(left, None) is None else rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_or_stop)
        files.make_room(run)
    with files.claim_run(run, force=True):
        files.make_room(run)
    assert sorted(path.read_bytes() for path in run.glob("replaced-run/*")) == before


def test_forcing_twice_keeps_the_only_finished_run(run, scene_file, monkeypatch):
    model = (run / "model.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("capsule_zoo.workflows.writing.write_json", press_ctrl_c)
        for seed in (1, 2):
            with pytest.raises(KeyboardInterrupt):
                train_quickly(scene_file, run, BRIEF, force=True, seed=seed)
            assert (run / "replaced-run/model.safetensors").read_bytes() == model
    assert cz.train(resume=run).metrics["seed"] == 2
    assert not (run / "replaced-run").exists()


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_format_1_run_is_known_as_ours(name):
    run = Path(shutil.copytree(Path(__file__).parents[1] / "stored/v1" / name, "run"))
    with files.claim_run(run, force=True):
        files.make_room(run)
    files.discard_previous(run)
    assert not snapshot()


@pytest.mark.parametrize(
    "words",
    [
        "train --split all --split random:5%",
        "inspect x --labels=a --labels b",
        "predict run --out a.npy --out b.npy",
        "train --set train.batch_size=4 --set Train.batch-size=8",
        "compare --seeds 1 --seeds 2",
        "train --labels=",
        "explain run --out=",
    ],
)
def test_an_option_that_is_empty_or_given_twice_is_refused(cli, words):
    result = cli(*words.split())
    assert (result.exit_code, "takes one value" in result.stderr) == (2, True)
