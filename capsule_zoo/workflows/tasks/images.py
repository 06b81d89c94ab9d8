"""Training and testing on images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import atomic_path
from capsule_zoo._base.progress import Progress
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.images.augmentation import ImageAugmentSettings
from capsule_zoo.images.samples import ImageSamples
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry.config import Sections
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.overlap import sign_images
from capsule_zoo.runs.saved import Classifier
from capsule_zoo.scenes.splits.split import split_indices
from capsule_zoo.sources.fingerprints import fingerprint, images_fingerprint
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.scoring import score_samples
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import top_classes
from capsule_zoo.training.world import World
from capsule_zoo.workflows.tasks.interface import Findings

DEFAULT_SPLIT = "random:80%"


class ImageTask:
    """Images, split. A source's own test set stays whole, and ``--split`` only thins training."""

    def __init__(
        self,
        images: ImageData,
        data: DataSettings,
        blueprint: Blueprint,
        sections: Sections,
        *,
        seed: int,
    ) -> None:
        if "refiner" in sections:
            raise InputError(f"{images.source}: holds images, and refiners need a scene. Drop it.")
        if "preprocess" in sections:
            raise InputError(f"{images.source}: holds images, and preprocess.* is for scenes.")
        if len(images.class_ids) < 2:
            raise InputError(f"{images.source}: holds one class, and a classifier needs two.")
        if data.split is None and not images.tests:
            notice(f"{images.source} has no test set, so --split {DEFAULT_SPLIT} makes one.")
        data = replace(data, split=data.split or ("all" if images.tests else DEFAULT_SPLIT))
        self.images, self.blueprint = images, blueprint
        self.indices = dict(
            zip(
                ("train", "validation", "test"),
                split_indices(
                    str(data.split), images.train.labels, seed=seed, validation=data.validation
                ),
                strict=True,
            )
        )
        self.fingerprint = images_fingerprint(images.train) + fingerprint(*self.indices.values())
        recipe = blueprint.model.cls.recipe(len(self.indices["train"]), len(images.class_ids))
        # A protocol that draws its own training images must not get a model's distortions too.
        usual = {} if images.train.redraw else recipe.get("image_augment", {})
        self.settings: dict[str, Any] = {
            "data": data.anchored(),
            "augment": settings_from(
                ImageAugmentSettings, "augment", usual, sections.get("augment", {})
            ),
            "train": settings_from(
                TrainSettings, "train", recipe.get("train", {}), sections.get("train", {})
            ),
        }

    def classifier(self, config: dict[str, Any]) -> Classifier:
        images = self.images
        return Classifier(
            self.blueprint.build(images.input_shape, len(images.class_ids), training=True),
            None,
            class_ids=images.class_ids,
            class_names=images.class_names,
            config=config,
            trained_on=images_fingerprint(images.train),
            held_out=fingerprint(np.sort(self.indices["test"])),
            signatures=np.delete(sign_images(images.train), self.indices["test"]),
        )

    def samples(self, classifier: Classifier, world: World) -> tuple[Samples, Samples | None]:
        def side(name: str) -> Samples:
            chosen = self.images.train.subset(self.indices[name])
            return ImageSamples(chosen, self.settings["augment"], world.device)

        return side("train"), side("validation") if len(self.indices["validation"]) else None

    def write_split(self, folder: Path) -> None:
        if not self.images.tests:
            everything = np.arange(len(self.images.train))
            masks: dict[str, Any] = {k: np.isin(everything, v) for k, v in self.indices.items()}
            with atomic_path(folder / files.SPLIT) as temporary:
                np.savez_compressed(temporary, **masks)

    def test(
        self, classifier: Classifier, folder: Path, world: World, progress: Progress
    ) -> Findings:
        tests = self.images.tests or {"test": self.images.train.subset(self.indices["test"])}
        findings = image_findings(classifier, tests, world, progress)
        sizes = {side: len(indices) for side, indices in self.indices.items()}
        findings.metrics["samples"] = sizes | {"test": len(tests["test"])}
        return findings


def image_findings(
    classifier: Classifier, tests: dict[str, ImageSet], world: World, progress: Progress
) -> Findings:
    """Score each test set under its own name."""
    findings, ids = Findings({"test": None}), np.array(classifier.class_ids)
    for name, images in tests.items():
        if len(images):
            stage = "Testing" if name == "test" else f"Testing on {name}"
            scores = score_images(classifier, images, world, progress, stage)
            best: NDArray[np.int64] = top_classes(scores, images.labels.shape).numpy()
            findings.metrics[name] = score(ids[images.labels], ids[best], classifier.class_names)
            if name == "test":
                findings.exhibits = {"images": images, "scores": scores.numpy()}
    return findings


def score_images(
    classifier: Classifier, images: ImageSet, world: World, progress: Progress, stage: str
) -> Tensor:
    """Return ``(images, classes)`` scores on the CPU."""
    plain = replace(images, targets=None, originals=None, redraw=None)
    samples = ImageSamples(plain, ImageAugmentSettings(), world.device)
    return score_samples(classifier.network, samples, world, progress, stage).cpu()


def require_fitting_images(classifier: Classifier, images: ImageData) -> None:
    """Refuse images that this model cannot take."""
    if classifier.sensor is not None:
        raise InputError(
            f"{images.source}: holds images, and this model was trained on a scene. Give it a cube."
        )
    if images.input_shape != classifier.input_shape:
        found, wanted = ("x".join(map(str, s.input_shape)) for s in (images, classifier))
        raise InputError(
            f"{images.source}: its images are {found} (channels x height x width), and the model "
            f"takes {wanted}. Resize or convert them."
        )
