"""The steps of gpu.py that are no command of capsule-zoo: gpu_checks.py WHAT DEVICE [ARGUMENT].

Each goes on after a failure, and exits with 1 if there was any.
"""

import copy
import itertools
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch.profiler import profile

import capsule_zoo as cz
from capsule_zoo.benchmarking.cases import model_case
from capsule_zoo.kernels.arithmetic import full_float32, repeatable
from capsule_zoo.kernels.trial import seconds
from capsule_zoo.layers.agreement import Results, run_backend
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.registry import load_component

LAYERS = {
    "dense": partial(cz.DenseCapsules, 105, 9, 5, 7),
    "matrix convolution": partial(cz.ConvCapsules, 3, 9, 5, 9, matrix=True),
}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}

failures: list[str] = []


@contextmanager
def attempt(name: str) -> Iterator[None]:
    """Say whether the block passed, and go on."""
    try:
        yield
    except Exception:
        traceback.print_exc(file=sys.stdout)
        failures.append(name)
        print(f"FAILED {name}")
    else:
        print(f"passed {name}")


def check_routings(device: str) -> None:
    """Hold every fused routing to float64. The backend is named, so it cannot fall back."""
    backend = "native" if device == "cpu" else "triton"
    for routing, kind in itertools.product(cz.list_components("routing"), LAYERS):
        torch.manual_seed(0)
        layer = LAYERS[kind](routing=routing)
        for parameter in layer.parameters():
            parameter.data.normal_(std=0.3)
        children = 0.3 * torch.randn(19, 105, 9), torch.rand(19, 105)
        for dtype in TOLERANCES if layer.fusable else ():
            with attempt(f"{routing}, {kind}, {dtype}"):
                run = partial(run_layer, layer, children)
                exact = run("reference", "cpu", torch.float64)
                error = measure_error(run(backend, device, dtype), exact)
                # Some routings magnify rounding on any backend.
                plain_error = measure_error(run("reference", device, dtype), exact)
                print(f"  error {error:.1e}, and {plain_error:.1e} on stored votes")
                assert error <= max(TOLERANCES[dtype], 3 * plain_error)


def run_layer(
    layer: RoutedLayer,
    children: tuple[torch.Tensor, ...],
    backend: str,
    device: str,
    dtype: torch.dtype,
) -> Results:
    wide = torch.promote_types(dtype, torch.float32)
    inputs = cz.Capsules(*(each.to(device, wide) for each in children), grid=(5, 7))
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=dtype != wide):
        return run_backend(copy.deepcopy(layer).to(device, wide), inputs, backend)


@torch.no_grad()
def measure_error(found: Results, exact: Results) -> float:
    """Return the worst relative error. A gradient that cancels is measured against the largest."""
    floor = 1e-2 * max(value.norm() for value in exact.values())
    errors = [
        (found[k].cpu() - value).norm() / (value.norm() + floor) for k, value in exact.items()
    ]
    return float(torch.stack(errors).max())


def check_workflows(device: str, model: str) -> None:
    """Train, resume, predict, explain and export, and open each device's run on the other."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, is_scene = Path(scratch), load_component("model", model).for_scenes
        data = write_scene(folder) if is_scene else write_images(folder)
        train = partial(cz.train, **data, model=model, epochs=2, batch_size=8)
        run, predicted = folder / "plain", folder / ("map.npy" if is_scene else "classes.csv")
        with attempt("train"), full_float32():
            backend = train(out=run, device=device).metrics["backend"]
            print(f"  routing ran on {backend}")
            assert "torch" not in backend
        with attempt("a resumed run has the same weights"):
            with suppress(KeyboardInterrupt):
                train(out=folder / "resumed", device=device, progress=interrupt)
            assert (folder / "resumed" / "checkpoint.safetensors").exists()
            cz.train(resume=folder / "resumed")
            require_same_weights(folder / "resumed", run)
        with attempt("allowing TF32 changes no weight"), full_float32():
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
            require_same_weights(train(out=folder / "tf32", device=device).folder, run)
        with attempt("predict"):
            cz.predict(run, data["data"], out=predicted, device=device)
        with attempt("explain"):
            cz.explain(run)
        with attempt("export"):
            cz.export_onnx(run, folder / "model.onnx")
        with attempt("its run opens on the CPU"):
            require_same_scores(run, device)
        with attempt("a CPU's run opens on it"):
            require_same_scores(train(out=folder / "cpu", device="cpu").folder, device)


def write_images(folder: Path) -> dict[str, object]:
    digits = load_digits()
    images = np.kron(digits.images[:40] / 16, np.ones((1, 3, 3)))
    np.savez(folder / "digits.npz", images=images, labels=digits.target[:40])
    return {"data": folder / "digits.npz"}


def write_scene(folder: Path) -> dict[str, object]:
    """Three stripes, each with a noisy spectrum of its own."""
    generator, labels = np.random.default_rng(0), np.tile(np.arange(18) // 6 + 1, (14, 1))
    cube = generator.random((4, 40))[labels] + 0.05 * generator.random((*labels.shape, 40))
    np.save(folder / "cube.npy", cube.astype(np.float32))
    np.save(folder / "labels.npy", labels)
    files = {"data": folder / "cube.npy", "labels": folder / "labels.npy"}
    return files | {"split": "per-class:12", "options": {"augment.min_epoch": 64}}


def interrupt(stage: str, done: int, *_: object) -> None:
    if (stage, done) == ("Training", 3):
        signal.raise_signal(signal.SIGINT)


def require_same_weights(*runs: Path) -> None:
    first, second = (load_file(run / "model.safetensors") for run in runs)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
@full_float32()
def require_same_scores(run: Path, device: str) -> None:
    on_cpu = cz.load(run)
    inputs = on_cpu.draw_inputs(5)
    found = cz.load(run, device=device)(inputs.to(device)).scores
    torch.testing.assert_close(found.cpu(), on_cpu(inputs).scores, rtol=1e-3, atol=1e-4)
    cz.evaluate(run, device=device)


def count_launches(device: str, batch: str) -> None:
    """Show what bounds a small step: its launches, any wait for the GPU, and a graph's gain."""
    where = torch.device(device)
    for model in ("original-capsnet", "hybrid-capsnet", "matrix-capsnet"):
        with attempt(model), full_float32(), repeatable(where):
            step = model_case(model, int(batch), where).build("auto").training
            step()
            with profile() as profiler:
                seconds(step, where)
            kind = getattr(torch.autograd.DeviceType, where.type.upper())
            events = [event for event in profiler.events() if event.device_type == kind]
            print(f"  a step is {len(events)} events on {where}, in {time_ms(step, where):.2f} ms")
            print(profiler.key_averages().table(f"self_{where.type}_time_total", row_limit=12))
            if where.type == "cuda":
                require_no_wait(step)
    if where.type == "cuda":  # Last, as a capture that fails may spoil the process.
        with attempt("CUDA graph"), full_float32():
            time_graph(where, int(batch))


def require_no_wait(step: Callable[[], object]) -> None:
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def time_graph(device: torch.device, batch: int) -> None:
    """Time the original CapsNet's forward and backward, launched one by one and as a graph."""
    model = cz.create_model("original-capsnet").to(device)
    images = torch.rand(batch, *model.input_shape, device=device)
    labels = torch.randint(model.num_classes, (batch,), device=device)

    def work() -> None:
        output = model(images, labels)
        loss = output.scores.sum() + output.reconstruction.sum()
        torch.autograd.grad(loss, list(model.parameters()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        eager = time_ms(work, device)
    with torch.cuda.graph(graph, stream=stream):
        work()
    print(f"  {eager:.2f} ms launched one by one, {time_ms(graph.replay, device):.2f} as a graph")


def time_ms(work: Callable[[], object], device: torch.device) -> float:
    return 1e3 * median(seconds(work, device) for _ in range(7))


if __name__ == "__main__":
    steps = {"routings": check_routings, "workflows": check_workflows, "launches": count_launches}
    steps[sys.argv[1]](*sys.argv[2:])
    sys.exit(f"Failed: {'; '.join(failures)}" if failures else 0)
