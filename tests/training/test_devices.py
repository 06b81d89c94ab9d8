from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import capsule_zoo as cz
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World, choose_device
from capsule_zoo.workflows.train import plan_run
from support.runs import train_quickly

MODELS = ["original-capsnet", "hybrid-capsnet"]


@pytest.mark.parametrize("name", MODELS)
def test_forward_on_fake_cuda_tensors(name):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        model = cz.create_model(name)
        inputs = torch.empty(3, *model.input_shape)
        with torch.device("cpu"):  # A tensor that forward makes without a device would clash.
            scores = model(inputs).scores
    assert (scores.device.type, scores.shape) == ("cuda", (3, model.num_classes))


@pytest.mark.parametrize("name", MODELS)
def test_whole_training_step_stays_on_the_device_and_reads_no_value(name, scene_file):
    """On ``meta``, a stray CPU tensor and any wait for a value both raise."""
    source = "digits" if name == MODELS[0] else str(scene_file)
    request = RunRequest.from_sections({"model": {"name": name}, "data": {"source": source}})
    cpu, world = World(torch.device("cpu")), World(torch.device("meta"))
    plan = plan_run(open_task(request.source, cpu), request, cpu)
    samples = plan.task.cut_samples(
        replace(plan.job, world=world), plan.recipe, plan.task.split.train
    )
    network = plan.job.classifier.network.to("meta")
    batch = samples.batch(samples.order()[:5], augment=True)
    totals = Stepper(network, plan.recipe.train, world)(batch, 0.5)
    assert (totals.device.type, totals.shape) == ("meta", (3,))
    assert all(parameter.grad.is_meta for parameter in network.parameters())


def test_auto_takes_one_gpu_per_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_device("auto", processes=2, local_rank=1) == torch.device("cuda", 1)
    with pytest.raises(cz.InputError, match="needs 3 GPUs"):
        choose_device("auto", processes=3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_both_models_train_on_cuda_and_evaluate_on_the_cpu(scene_file, tmp_path, precision):
    runs = [
        train_quickly(scene_file, tmp_path / "scene", precision=precision),
        cz.train("digits", epochs=3, precision=precision, out=tmp_path / "digits"),
    ]
    for run in runs:
        accuracy = run.metrics["test"]["overall_accuracy"]
        assert run.metrics["device"] == "cuda"
        assert accuracy > 0.85
        on_cpu = cz.evaluate(run.folder, device="cpu")["test"]["overall_accuracy"]
        assert on_cpu == pytest.approx(accuracy, abs=0.01)
