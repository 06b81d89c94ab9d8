import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from capsule_zoo.training.loop import Trainer
from support.runs import contents
from support.scenes import make_scene, write_scene

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.fixture
def desk(tmp_path, monkeypatch, scene_run):
    """A working folder with an earlier run and faulty files, in which nothing may train."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("training began"))
    scene = make_scene()
    whole = write_scene(tmp_path / "scene.h5", scene).read_bytes()
    (tmp_path / "cut.h5").write_bytes(whole[: len(whole) // 2])
    write_scene(tmp_path / "bare.h5", replace(scene, labels=None, class_names={}))
    write_scene(tmp_path / "one.h5", replace(scene, labels=scene.labels.clip(max=1)))
    np.save(tmp_path / "wrong.npy", np.ones((7, 9), int))
    np.savez(tmp_path / "tiny.npz", images=np.full((20, 8, 8), 200, "u1"), labels=np.arange(20) % 2)
    save_file({"a": torch.ones(1)}, tmp_path / "foreign.safetensors")
    model = (scene_run / "model.safetensors").read_bytes()
    (tmp_path / "cut.safetensors").write_bytes(model[:-100])
    return shutil.copytree(scene_run, tmp_path / "earlier")


def refusal(cli, desk, words):
    before, listed = contents(desk), set(desk.parent.iterdir())
    result = cli(*words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.count("Error:") == 1
    assert (contents(desk), set(desk.parent.iterdir())) == (before, listed)
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data scenes.h5", "Did you mean 'scene.h5'"),
        ("--data cut.h5", "cut.h5"),
        ("--data ~scene.h5", "no such file"),
        ("--data bare.h5", "--labels"),
        ("--data one.h5", "needs two"),
        ("--data scene.h5 --labels wrong.npy", "wrong.npy"),
        ("--data tiny.npz", "at least 17x17"),
        ("--data scene.h5 --routing dinamic", "Did you mean 'dynamic'"),
        ("--data scene.h5 --set train.epoch=3", "Did you mean 'epochs'"),
        ("--data scene.h5 --set routing.iterations=0", "iterations"),
        ("--data scene.h5 --set routing.iterations=many", "whole number"),
        ("--data scene.h5 --set model.primary_types=1000000000", "memory"),
        ("--data scene.h5 --set train.patience=2", "--validation"),
        ("--data scene.h5 --data-dir earlier", "named data sets"),
        ("--data=", "empty"),
        ("--data scene.h5 --epochs 0", "train.epochs"),
        ("--data scene.h5 --split random:150%", "150"),
        ("--data scene.h5 --squash identity --loss margin", "--loss cross-entropy"),
        ("--data scene.h5 --routing em --squash tanh", "uses no squash"),
        ("--data scene.h5 --backend fast", "train.backend"),
        ("--data scene.h5 --devices 0", "--devices"),
        ("--data scene.h5 --config absent.yaml", "absent.yaml"),
        ("--data digits --refiner majority", "need a scene"),
        ("--data digits --drop-bands 1-3", "is for scenes"),
        ("--data mnist", "--data-dir"),
        pytest.param("--data scene.h5 --device cuda", "--device cpu", marks=no_gpu),
        pytest.param("--data scene.h5 --backend triton", "CUDA", marks=no_gpu),
    ],
)
def test_train_refuses_before_it_touches_even_a_forced_folder(cli, desk, flags, expected):
    assert expected in refusal(cli, desk, ["train", *flags.split(), "--out", desk, "--force"])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --data cut.h5", "cut.h5"),
        ("train --data scene.h5 --out scene.h5/run", "cannot be written"),
        ("train --data scene.h5 --out scene.h5", "cannot be written"),
        ("train --data scene.h5 --out earlier", "--force"),
        ("train --resume nowhere", "no run to resume"),
        ("evaluate nowhere", "no such run"),
        ("evaluate cut.safetensors", "damaged"),
        ("evaluate foreign.safetensors", "not written by capsule-zoo"),
        ("evaluate earlier --data digits", "trained on a scene"),
        ("evaluate earlier --set routing.iterations=1", "only refiner"),
        ("predict earlier --out map.jpg", ".tif"),
        ("export earlier --out model.pt", ".onnx"),
        ("build original-capsnet --input-shape 1,8,8", "too small"),
        ("build original-capsnet --out earlier", "--force"),
        ("build capsnet", "original-capsnet"),
        ("list routings", "Did you mean 'routing'"),
    ],
)
def test_other_refusals(cli, desk, command, expected):
    assert expected in refusal(cli, desk, command.split())
