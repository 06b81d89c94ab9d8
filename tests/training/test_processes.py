import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import distributed as dist

import capsule_zoo as cz
from capsule_zoo._base.errors import RunError
from capsule_zoo.training import launch
from capsule_zoo.training.world import World
from support import warm
from support.runs import QUICK, as_flags, train_quickly
from support.scenes import make_scene, write_scene


def run_together(commands):
    """Return what each process printed; all must succeed."""
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for command in commands
    ]
    try:
        said = [process.communicate(timeout=500) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(processes), said
    return [stdout for stdout, _ in said]


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_two_processes_give_the_gradients_and_scores_of_one(tmp_path, port, warm_python):
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    command = [sys.executable, Path(__file__).with_name("one_step.py"), tmp_path]
    streams = {"stdout": sys.__stdout__, "stderr": sys.__stderr__}
    with warm.Popen(command, env=job | {"RANK": "1"}, **streams) as other:
        main = warm_python(*command[1:], env=job | {"RANK": "0"})
    assert (main.returncode, other.poll()) == (0, 0), main.stderr
    together, alone = load_file(tmp_path / "together"), load_file(tmp_path / "alone")
    assert all(tensor.any() for tensor in alone.values())
    for name, expected in alone.items():
        assert (together[name] - expected).abs().max() <= 1e-5 * expected.abs().max(), name


@pytest.mark.exhaustive
def test_two_torchrun_nodes_finish_one_run(scene_file, tmp_path, port):
    def node(rank):
        place = f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        train = ["train", "--data", scene_file, "--out", tmp_path, "--device", "cpu", "--json"]
        launch = ["-m", "torch.distributed.run", *place.split(), "-m", "capsule_zoo_cli"]
        return [*launch, *train, *as_flags(QUICK)]

    main, other = run_together([node(0), node(1)])
    metrics = json.loads(main)
    assert other == ""
    assert metrics["processes"] == 2
    assert metrics["test"]["overall_accuracy"] > 0.9
    assert np.sum(metrics["test"]["confusion"]) == np.load(tmp_path / "split.npz")["test"].sum()


@pytest.mark.usefixtures("warm_python")
def test_dead_worker_ends_the_job_and_leaves_a_resumable_run(scene_file, tmp_path, monkeypatch):
    aborted = threading.Event()
    monkeypatch.setattr(dist.ProcessGroup, "abort", lambda group: aborted.set())

    def kill_worker(stage, done, total, note=""):
        if (stage, done) == ("Training", 11):
            (worker,) = multiprocessing.active_children()
            worker.kill()
            assert aborted.wait(20)  # as a step waits for NCCL

    with pytest.raises(RunError, match="died.*--resume"):
        train_quickly(scene_file, tmp_path, device="cpu", devices=2, progress=kill_worker)
    metrics = cz.train(resume=tmp_path, devices=2).metrics
    assert (metrics["epochs"], metrics["processes"]) == (3, 2)
    assert metrics["test"]["overall_accuracy"] > 0.9


def test_only_a_failed_job_aborts_its_messages_and_it_does_so_first(tmp_path, monkeypatch):
    aborts = []
    monkeypatch.setattr(dist.ProcessGroup, "abort", lambda _: aborts.append(dist.is_initialized()))
    with launch._form_group(World(torch.device("cpu")), str(tmp_path)):
        pass
    assert not aborts
    with pytest.raises(KeyError), launch._form_group(World(torch.device("cpu")), str(tmp_path)):
        raise KeyError
    assert aborts == [True] and not dist.is_initialized()


@pytest.mark.exhaustive
def test_a_waiting_worker_ends_with_the_main_process(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(["time:sleep", [600], {}]))
    command = [sys.executable, "-m", "capsule_zoo.training.launch", tmp_path / "job.json"]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=100)
    assert (done.returncode, done.stderr) == (1, b"")


def test_tiles_shared_out_give_the_same_scores(scene_run, tmp_path):
    """Without ``warm_python``, so that one worker starts as those of users do."""
    data = write_scene(tmp_path / "wide.h5", make_scene(rows=6, cols=1400))
    stages = []
    for devices in (1, 2):
        cz.predict(
            scene_run,
            data,
            out=tmp_path / f"map-{devices}.npy",
            confidence=tmp_path / f"{devices}.npy",
            device="cpu",
            devices=devices,
            progress=lambda *step: stages.append(step[:3]),
        )
    assert ("Mapping", 3) in [stage[:2] for stage in stages]
    torch.testing.assert_close(np.load(tmp_path / "1.npy"), np.load(tmp_path / "2.npy"))
