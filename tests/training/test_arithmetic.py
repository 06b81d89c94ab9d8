"""What makes a GPU's float32 whole and its runs repeat, as far as a CPU can show it."""

from dataclasses import replace

import pytest
import torch
from torch.backends import cuda, cudnn

import capsule_zoo as cz
from capsule_zoo.kernels import arithmetic
from capsule_zoo.layers import routed
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.training import loop
from capsule_zoo.training.world import World
from capsule_zoo.workflows.train import plan_run
from support.runs import SMALL_IMAGES

SMALL = {"frontend": {"channels": [4], "stride": [2]}, "decoder": {"hidden": [8]}}
HAS_NEW_SWITCHES = hasattr(cuda.matmul, "fp32_precision")


def read_tf32():
    convolutions = cudnn.conv.fp32_precision == "tf32" if HAS_NEW_SWITCHES else cudnn.allow_tf32
    return arithmetic.allows_tf32(), convolutions


@pytest.fixture
def tf32():
    with arithmetic.full_float32():  # It puts every switch back.
        torch.set_float32_matmul_precision("high")
        cudnn.allow_tf32 = True
        yield


@pytest.fixture
def seen(tf32):
    """The settings under which any model ran on more than a trial batch."""
    found = set()

    def note(module, inputs):
        if isinstance(module, cz.Model) and not inputs[0].is_meta and len(inputs[0]) > 2:
            found.add(read_tf32())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield found


def test_the_older_switches_agree_inside_and_all_are_put_back(tf32):
    with arithmetic.full_float32():
        assert read_tf32() == (cuda.matmul.allow_tf32, cudnn.allow_tf32) == (False, False)
    assert read_tf32() == (cuda.matmul.allow_tf32, cudnn.allow_tf32) == (True, True)


@pytest.mark.skipif(not HAS_NEW_SWITCHES, reason="this torch has only the older switches")
def test_tf32_that_was_allowed_through_the_newer_switches():
    with arithmetic.full_float32():
        cuda.matmul.fp32_precision = cudnn.conv.fp32_precision = "tf32"
        with arithmetic.full_float32():
            assert read_tf32() == (False, False)
        assert read_tf32() == (True, True)


def test_no_command_runs_a_model_with_tf32(image_run, scene_run, seen, tmp_path):
    cz.train("digits", options=SMALL_IMAGES | {"train.epochs": 1}, out=tmp_path / "run")
    cz.evaluate(image_run)
    cz.predict(scene_run, out=tmp_path / "map.npy")
    cz.evaluate(scene_run)
    assert seen == {(False, False)} and read_tf32() == (True, True)


def test_a_loaded_model_whitens_without_tf32(scene_run, tf32, monkeypatch):
    classifier, found = cz.load(scene_run), []
    inputs, reduce = classifier.draw_inputs(2), classifier.preprocessor.reduce
    spy = lambda spectra: found.append(read_tf32()) or reduce(spectra)  # noqa: E731
    monkeypatch.setattr(classifier.preprocessor, "reduce", spy)
    classifier(inputs)
    assert found == [(False, False)]


def test_a_gpu_trains_in_deterministic_mode(monkeypatch):
    monkeypatch.setattr(loop, "repeatable", lambda _: arithmetic.repeatable(torch.device("cuda")))
    monkeypatch.setattr(cudnn, "benchmark", True)
    found = set()

    def read():
        return torch.are_deterministic_algorithms_enabled(), cudnn.benchmark

    def note(stage, *_):
        found.update([read()] if stage == "Training" else [])

    plan = make_plan("digits", "original-capsnet", SMALL)
    settings = replace(plan.recipe.train, epochs=1, batch_size=1024)
    trainer = loop.Trainer(plan.job.classifier.network, settings, plan.job.world, note)
    trainer.fit(plan.cut_training_set().train)
    assert found == {(True, False)} and read() == (False, True)


def make_plan(source, model, sections):
    request = RunRequest.from_sections(
        {"model": {"name": model}, "data": {"source": source}} | sections
    )
    cpu = World(torch.device("cpu"))
    return plan_run(open_task(request.source, cpu), request, cpu)


@pytest.mark.parametrize("kind", ["images", "scene"])
def test_the_order_is_drawn_on_the_cpu_whatever_the_device(kind, scene_file):
    source = "digits" if kind == "images" else str(scene_file)
    plan = make_plan(source, "baseline-cnn", {})
    states = []
    for device in ("cpu", "meta"):
        job = replace(plan.job, world=World(torch.device(device)))
        samples = plan.task.cut_samples(job, plan.recipe, plan.task.split.train)
        torch.manual_seed(0)
        assert samples.order().device.type == device
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_the_backend_is_chosen_under_the_runs_autocast(monkeypatch):
    plan = make_plan("digits", "original-capsnet", SMALL | {"train": {"precision": "bf16"}})

    def choose(*given):
        return "torch" if torch.is_autocast_enabled("cpu") else "reference"

    monkeypatch.setattr(routed, "choose_backend", choose)
    assert plan.cut_training_set().backend == "torch"
