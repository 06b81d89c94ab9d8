"""Time the parts of one training step of hybrid-capsnet on Indian Pines."""

from collections.abc import Callable

import numpy as np
import torch
from torch.utils.benchmark import Timer

import capsule_zoo as cz
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.opening import open_scene
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World
from capsule_zoo_plugins.frontend.conv3d import FoldedConv3d, MergingConv2d
from capsule_zoo_plugins.model.hybrid_capsnet import HybridCapsNet


def report(name: str, work: Callable[[], object]) -> None:
    """Print the median time of ``work``."""
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    print(f"{1000 * timer.blocked_autorange(min_run_time=1).median:8.2f} ms  {name}")


def main() -> None:
    """Time each part beside the plain way to do it."""
    scene, network = open_scene("indian-pines"), cz.create_model("hybrid-capsnet")
    assert scene.labels is not None
    mask = scene.labels > 0
    recipe = HybridCapsNet.recipe(int(mask.sum()), network.num_classes)
    settings = PreprocessSettings(**HybridCapsNet.preprocessing)
    train, augment = TrainSettings(**recipe["train"]), AugmentSettings(**recipe["scene_augment"])
    preprocessor = Preprocessor(scene.shape[2], settings).fit(scene, mask)
    class_ids = np.unique(scene.labels[mask]).tolist()
    samples = ScenePatches(scene, preprocessor, settings, mask, class_ids, augment, "cpu")
    indices = samples.order()[: train.batch_size]
    batch = samples.batch(indices, augment=True)
    side = settings.window + 2 * preprocessor.margin
    stored = preprocessor.mean + torch.randn(train.batch_size, side, side, scene.shape[2])
    step = Stepper(network, train, World(torch.device("cpu")))

    report("cut and augment a batch", lambda: samples.batch(indices, augment=True))
    report("preprocess a batch patch by patch", lambda: preprocessor(stored.permute(0, 3, 1, 2)))
    for way in ("as shipped", "with torch's convolutions"):
        report(f"front end {way}", lambda: network.frontend(batch.inputs).sum().backward())
        report(f"whole step {way}", lambda: step(batch, 1.0))
        for module in network.modules():
            if isinstance(module, FoldedConv3d):
                module.folds = False
            elif isinstance(module, MergingConv2d):
                module.eval()


if __name__ == "__main__":
    main()
