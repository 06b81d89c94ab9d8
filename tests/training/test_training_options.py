import csv

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.training.loop import split_batches
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import learning_rate
from support.runs import train_quickly, weights
from support.scenes import make_scene, write_scene


def column(run, name):
    with (run / "history.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_and_saves_float32(scene_file, scene_run, tmp_path, precision):
    run = train_quickly(scene_file, tmp_path, precision=precision)
    assert run.metrics["test"]["overall_accuracy"] > 0.9
    assert column(tmp_path, "loss") != column(scene_run, "loss")
    assert {t.dtype for t in weights(tmp_path).values() if t.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_named_backend_is_used_and_follows_the_same_loss(scene_file, scene_run, tmp_path, backend):
    assert train_quickly(scene_file, tmp_path, backend=backend).metrics["backend"] == backend
    assert column(tmp_path, "loss")[0] == pytest.approx(column(scene_run, "loss")[0], rel=0.02)


def test_compiled_training_follows_the_same_loss(scene_file, scene_run, tmp_path, monkeypatch):
    graphs, compile_with = [], torch.compile

    def keep(graph, example):
        graphs.append(graph)
        return graph

    # Tracing is what this project can get wrong; generating code would only take minutes.
    monkeypatch.setattr(torch, "compile", lambda call: compile_with(call, backend=keep))
    train_quickly(scene_file, tmp_path, compile=True)
    assert len(graphs) == 1
    assert column(tmp_path, "loss")[0] == pytest.approx(column(scene_run, "loss")[0], rel=0.02)
    assert weights(tmp_path).keys() == weights(scene_run).keys()


def test_tensorboard_gets_each_epoch(scene_file, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_quickly(scene_file, tmp_path, tensorboard=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(column(tmp_path, "loss"))


def test_validation_comes_out_of_the_training_budget_and_stops_early(scene_run, tmp_path):
    data = write_scene(tmp_path / "scene.h5", make_scene())
    options = {"train.epochs": 30, "train.patience": 2}
    run = train_quickly(data, tmp_path / "run", options, validation="25%")
    sizes, plain = run.metrics["samples"], cz.evaluate(scene_run)["samples"]
    assert sizes["train"] + sizes["validation"] == plain["train"] > sizes["train"]
    accuracy = column(run.folder, "validation_accuracy")
    assert len(accuracy) == accuracy.index(max(accuracy)) + 3 < 30


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 4))
def test_batches_hold_each_sample_once_and_none_is_a_runt(samples, size, processes):
    batches = split_batches(torch.arange(samples), size, processes)
    assert torch.cat(batches).tolist() == list(range(samples))
    assert min(map(len, batches)) >= min(samples, size, 2 * processes)


def test_one_cycle_rises_to_the_rate_and_falls_to_zero():
    settings = TrainSettings(learning_rate=2.0, warmup=0.2)
    rates = [learning_rate(settings, progress) for progress in (0, 0.2, 0.6, 1)]
    assert rates == pytest.approx([0.08, 2, 1, 0])
