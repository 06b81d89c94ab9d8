"""Write the sample of the current format version. Run it once, when that version is introduced."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

import capsule_zoo as cz
from capsule_zoo.registry.config import FORMAT_VERSION
from capsule_zoo.workflows.build import build
from support.scenes import make_scene, write_scene

SCENE = {
    "preprocess.components": 6,
    "preprocess.detail": 2,
    "frontend.channels": 8,
    "model.primary_types": 4,
    "model.class_dim": 4,
    "augment.min_epoch": 256,
    "train.epochs": 4,
    "train.average": 0.9,
    "data.split": "random:40%",
    "data.validation": "25%",
}
SMALL = {"frontend.channels": [4], "model.class_dim": 4, "model.primary_types": 2}
POINTWISE = SMALL | {"frontend.kernel_size": [1], "model.primary_kernel": 1}
MODELS = {
    "original-capsnet": ("original-capsnet", (1, 17, 17), SMALL | {"decoder.hidden": [4]}),
    **{
        f"routing-{name}": (
            "original-capsnet",
            (2, 3, 3),
            POINTWISE | {"routing": name, "decoder": "none"},
        )
        for name in cz.list_components("routing")
    },
}


def stop_midway(stage, done, total, note=""):
    if stage == "Training" and done == total // 2 + 1:
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    folder.mkdir()
    os.chdir(folder)
    write_scene("scene.h5", make_scene(12, 15, 8, (2, 7, 9)))
    # Relative paths let the sample be used wherever the checkout is.
    with mock.patch("capsule_zoo.sources.opening._absolute", lambda path: path):
        cz.train("scene.h5", options=SCENE, out="finished")
        with suppress(KeyboardInterrupt):
            cz.train("scene.h5", options=SCENE, out="unfinished", progress=stop_midway)
    for picture in ("report.html", "map.png"):
        Path("finished", picture).unlink()
    cz.predict("finished", out="map.npy", confidence="scores.npy", raw_scores=True)
    expected = {}
    for name, (model, shape, options) in MODELS.items():
        out = Path(f"models/{name}.safetensors")
        build(model, input_shape=shape, num_classes=3, options=options, out=out)
        inputs = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
        expected |= {
            f"{name}.inputs": inputs,
            f"{name}.scores": cz.load(out)(inputs).scores.detach(),
        }
    save_file({name: t.contiguous() for name, t in expected.items()}, "expected.safetensors")
