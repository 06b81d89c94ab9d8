import errno
import os
import signal

import pytest
import torch

import capsule_zoo as cz
from capsule_zoo._base.errors import RunError
from capsule_zoo.runs.saved import read_tensors
from support.runs import QUICK, as_flags, start, train_quickly, wait_for, weights
from support.scenes import make_scene, write_scene

# Everything that a checkpoint has to carry: averaged weights, and the best on the validation set.
STATEFUL = {"train.average": 0.6, "data.validation": "20%", "train.device": "cpu"}


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def at_step(step, action):
    def progress(stage, done, total, note=""):
        if (stage, done) == ("Training", step):
            action()

    return progress


def interrupt(scene_file, out, step, number=signal.SIGINT):
    stop = at_step(step, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt, match="--resume") as stopped:
        train_quickly(scene_file, out, STATEFUL, progress=stop)
    return stopped.value.exit_code


@pytest.fixture(scope="module")
def unbroken(scene_file, tmp_path_factory):
    return train_quickly(scene_file, tmp_path_factory.mktemp("unbroken"), STATEFUL)


@pytest.mark.parametrize(
    ("step", "number"), [(1, signal.SIGINT), (8, signal.SIGTERM), (19, signal.SIGINT), (24, 15)]
)
def test_signal_saves_and_resume_gives_the_same_run(scene_file, unbroken, tmp_path, step, number):
    assert interrupt(scene_file, tmp_path, step, number) == 128 + number
    with pytest.raises(cz.InputError, match="unfinished"):
        cz.load(tmp_path)
    resumed = cz.train(resume=tmp_path)
    assert_same_weights(tmp_path, unbroken.folder)
    assert resumed.metrics["test"] == unbroken.metrics["test"]
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 4
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.exhaustive
def test_killed_process_resumes_to_the_same_weights(scene_file, tmp_path):
    options = STATEFUL | {"train.epochs": 12}
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    out = tmp_path / "killed"
    words = ("train", "--data", scene_file, "--out", out, *as_flags(QUICK | options))
    with start(*words, env=os.environ | threads) as process:
        wait_for(process, (out / "history.csv").exists)
        process.kill()
    assert not (out / "metrics.json").exists()
    cz.train(resume=out)
    assert_same_weights(out, train_quickly(scene_file, tmp_path / "whole", options).folder)


def test_resume_refuses_other_options_or_data_and_follows_a_moved_file(unbroken, tmp_path):
    scene, out = make_scene(), tmp_path / "run"
    interrupt(write_scene(tmp_path / "first.h5"), out, 10)
    with pytest.raises(cz.InputError, match="train.epochs is 3 in this run"):
        cz.train(resume=out, epochs=5)
    with pytest.raises(cz.InputError, match="unfinished run"):
        train_quickly(tmp_path / "first.h5", out)
    scene.cube[1, 2, 3] += 1
    write_scene(tmp_path / "first.h5", scene)
    with pytest.raises(cz.InputError, match="other data"):
        cz.train(resume=out)
    cz.train(write_scene(tmp_path / "moved.h5"), resume=out)
    assert_same_weights(out, unbroken.folder)


def test_resuming_a_finished_run_changes_nothing(unbroken):
    stamp = (unbroken.folder / "model.safetensors").stat().st_mtime_ns
    assert cz.train(resume=unbroken.folder).metrics == unbroken.metrics
    assert (unbroken.folder / "model.safetensors").stat().st_mtime_ns == stamp


def test_a_run_under_way_is_not_taken_over(scene_file, tmp_path):
    def take_over():
        with pytest.raises(cz.InputError, match="another process"):
            train_quickly(scene_file, tmp_path, force=True)

    assert (
        train_quickly(scene_file, tmp_path, progress=at_step(9, take_over)).metrics["epochs"] == 3
    )


def test_full_disk_keeps_the_last_checkpoint(scene_file, unbroken, tmp_path, monkeypatch):
    def no_space(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = at_step(12, lambda: monkeypatch.setattr(os, "fsync", no_space))
    with pytest.raises(cz.InputError, match="No space left.*--resume"):
        train_quickly(scene_file, tmp_path, STATEFUL, progress=fill)
    monkeypatch.undo()
    assert not list(tmp_path.glob(".*"))
    cz.train(resume=tmp_path)
    assert_same_weights(tmp_path, unbroken.folder)


def test_nan_loss_stops_and_keeps_the_last_good_checkpoint(scene_file, tmp_path, own_registry):
    class Souring(cz.Loss):
        def forward(self, output, targets, progress):
            return output.scores.mean() * (1 if progress < 0.5 else float("nan"))

    with pytest.raises(RunError, match="NaN or infinite in epoch 2.*last good checkpoint"):
        train_quickly(scene_file, tmp_path, loss=Souring)
    tensors, header = read_tensors(tmp_path / "checkpoint.safetensors")
    assert len(header["facts"]["history"]) == 1
    assert all(tensor.isfinite().all() for tensor in tensors.values())
