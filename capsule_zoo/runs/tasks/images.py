"""Images as a task."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import Claim, Output, StrPath
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.images.samples import ImageAugmentSettings, ImageSamples
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.runs.classifier import ImageClassifier, Job, TrainingImages
from capsule_zoo.runs.folder import SPLIT
from capsule_zoo.runs.predictions import PredictRequest, is_prediction_table, write_table
from capsule_zoo.runs.reopening import Flags, read_array, recovering_signatures, reopen_data
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.saved import model_file
from capsule_zoo.runs.tasks.interface import EvaluateRequest, Findings, Recipe, Task
from capsule_zoo.scenes.splits.masks import Split, save_split
from capsule_zoo.scenes.splits.split import split_indices
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.sources.fingerprints import fingerprint, images_fingerprint, sign_images
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.scoring import score_samples
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import top_classes

DEFAULT_SPLIT = "random:80%"


@dataclass(frozen=True)
class ImageRecipe(Recipe):
    augment: ImageAugmentSettings


@dataclass(frozen=True, eq=False)
class ImageTask(Task[ImageRecipe, ImageClassifier]):
    """A source's own test sets stay whole, and the split then only thins its training set."""

    kind = "image"
    data: ImageData
    repeated: int = 0  # The copies of training images that were taken out of the test sets.

    @property
    def test_sets(self) -> dict[str, ImageSet]:
        """By name; "test" is the headline one."""
        return self.data.tests or {"test": self.data.train.subset(self.split.test)}

    @property
    def fingerprint(self) -> str:
        sides = [np.flatnonzero(mask) for mask in vars(self.split).values()]
        return images_fingerprint(self.data.train) + fingerprint(*sides)

    @property
    def test_fingerprint(self) -> str | None:
        if self.data.tests:
            return images_fingerprint(self.data.tests["test"])
        return fingerprint(np.flatnonzero(self.split.test)) if self.split.test.any() else None

    def divide(self, request: RunRequest, blueprint: Blueprint) -> Self:
        data, settings = self.data, request.source.settings
        if len(data.class_ids) < 2:
            raise InputError(f"{data.source}: holds one class, and a classifier needs two.")
        if settings.split is None and not data.tests:
            notice(f"{data.source} has no test set, so --split {DEFAULT_SPLIT} makes one.")
        name = settings.split or ("all" if data.tests else DEFAULT_SPLIT)
        return self._draw_split(name, request.train.seed, settings.validation)

    def choose_recipe(self, request: RunRequest, blueprint: Blueprint) -> ImageRecipe:
        _refuse_scene_options({key: request.sections.get(key) for key in ("refiner", "preprocess")})
        usual = blueprint.model.cls.recipe(self.sizes["train"], len(self.data.class_ids))
        # A protocol that draws its own training images must not get a model's distortions too.
        distortions = {} if self.data.train.redraw else usual.get("image_augment", {})
        return ImageRecipe(
            train=request.override(TrainSettings, "train", usual.get("train", {})),
            augment=request.override(ImageAugmentSettings, "augment", distortions),
        )

    def fit_features(self, recipe: ImageRecipe) -> nn.Module:
        return nn.Identity()

    def build_classifier(
        self, preprocessor: nn.Module, blueprint: Blueprint, config: dict[str, Any]
    ) -> ImageClassifier:
        data = self.data
        network = blueprint.build(data.input_shape, len(data.class_ids), training=True)
        origin = TrainingImages(
            trained_on=images_fingerprint(data.train),
            held_out=fingerprint(np.flatnonzero(self.split.test)),
            signatures=sign_images(data.train)[~self.split.test],
        )
        return ImageClassifier(
            preprocessor, network, data.class_ids, data.class_names, config, origin
        )

    def cut_samples(self, job: Job[ImageClassifier], recipe: ImageRecipe, side: Mask) -> Samples:
        return ImageSamples(self.data.train.subset(side), recipe.augment, job.world.device)

    def write_split(self, folder: Path) -> None:
        if not self.data.tests:
            save_split(folder / SPLIT, self.split)

    def score(self, job: Job[ImageClassifier]) -> Findings:
        _refuse_scene_options({"--refiner": job.refiner})
        tests, ids = self.test_sets, np.array(job.classifier.class_ids)
        findings = Findings({"samples": self.sizes | {"test": len(tests["test"])}, "test": None})
        findings.left_out = {"trained_on": self.repeated, "no_data": 0}
        for name, images in tests.items():
            if not len(images):
                continue
            scores = score_images(
                job, images, "Testing" if name == "test" else f"Testing on {name}"
            )
            best = top_classes(torch.from_numpy(scores), images.labels.shape).numpy()
            findings.metrics[name] = score(
                ids[images.labels], ids[best], job.classifier.class_names
            )
            if name == "test":
                findings.exhibits = {"images": images, "scores": scores}
        return findings

    @classmethod
    def reopen(
        cls, classifier: ImageClassifier, flags: Flags, *, with_labels: bool = False
    ) -> Self:
        data = reopen_data(
            classifier,
            flags,
            with_labels=with_labels or flags.get("data") is None,  # Its own are known by them.
            channels=classifier.input_shape[0],
            size=classifier.config.get("data", {}).get("image_size"),
        )
        if not isinstance(data, ImageData):
            raise InputError(
                f"{data.source}: is a scene, and this model was not trained on one. Give it images."
            )
        if data.input_shape != classifier.input_shape:
            found, wanted = ("x".join(map(str, each.input_shape)) for each in (data, classifier))
            raise InputError(
                f"{data.source}: its images are {found} (channels x height x width), and the model "
                f"takes {wanted}. Resize or convert them."
            )
        return cls(data)

    @classmethod
    def reopen_for_test(cls, classifier: ImageClassifier, request: EvaluateRequest) -> Self:
        task = cls.reopen(classifier, request.flags, with_labels=True)
        if task.was_learned_by(classifier):
            return task.restore_split(request.run, classifier)
        data = task.data.for_classes(classifier.class_ids, classifier.class_names)
        tests, known = data.tests or {"test": data.train}, classifier.origin.signatures
        if request.assume_unseen or classifier.origin.trained_on is None:
            return cls(replace(data, tests=tests))
        if not len(known):
            with recovering_signatures(request.run, classifier):
                own = cls.reopen(classifier, {}).restore_split(request.run, classifier)
            known = sign_images(own.data.train)[~own.split.test]
        fresh = {name: s.subset(~np.isin(sign_images(s), known)) for name, s in tests.items()}
        repeated = sum(len(tests[name]) - len(fresh[name]) for name in tests)
        return cls(replace(data, tests=fresh), repeated=repeated)

    def restore_split(self, run: StrPath, classifier: ImageClassifier) -> Self:
        saved, path = classifier.config["data"], model_file(run).parent / SPLIT
        task = self._draw_split(
            saved["split"], classifier.config["train"]["seed"], saved["validation"]
        )
        test, held_out = task.split.test, classifier.origin.held_out
        # Another NumPy may draw another split from the seed, and the folder's may be another run's.
        if fingerprint(np.flatnonzero(test)) != held_out and path.is_file():
            test = read_array(path, "test")
        if fingerprint(np.flatnonzero(test)) != held_out and not self.data.tests:
            raise InputError(
                f"{run}: its test images cannot be told. Use its own run folder, whole."
            )
        data = self.data.for_classes(classifier.class_ids, classifier.class_names)
        return replace(task, data=data, split=replace(task.split, test=test))

    def sample_test_side(self, job: Job[ImageClassifier], most: int) -> Samples:
        images = self.test_sets["test"]
        chosen = np.random.default_rng(0).permutation(len(images))[:most]
        return _as_tested(images.subset(chosen), job.world.device)

    @staticmethod
    def list_outputs(request: PredictRequest) -> list[Output]:
        if request.out.suffix.lower() != ".csv":
            raise InputError(
                f"{request.out}: predictions for images are a table. Name a .csv file."
            )
        _refuse_scene_options({"--confidence": request.confidence})
        return [Output(request.out, is_prediction_table)]

    def predict(
        self, job: Job[ImageClassifier], request: PredictRequest, claim: Claim
    ) -> dict[str, Any]:
        _refuse_scene_options({"--refiner": job.refiner})
        images = self.data.tests.get("test", self.data.train)
        if self.data.tests:
            notice(
                f"{self.data.source} has a test set, so its {len(images):,} images are predicted."
            )
        scores = score_images(job, images, "Predicting")
        return write_table(job.classifier, images, scores, request.out) if job.world.is_main else {}

    def _draw_split(self, name: str, seed: int, validation: str | None) -> Self:
        labels = self.data.train.labels
        sides = split_indices(name, labels, seed=seed, validation=validation)
        train, held, test = (np.isin(np.arange(len(labels)), side) for side in sides)
        return replace(self, split=Split(train, held, test), split_name=name)


def score_images(job: Job[ImageClassifier], images: ImageSet, stage: str) -> NDArray[np.float32]:
    """Return ``(images, classes)`` scores."""
    samples = _as_tested(images, job.world.device)
    scores = score_samples(job.classifier.network, samples, job.world, job.progress, stage)
    return scores.cpu().numpy()


def _as_tested(images: ImageSet, device: torch.device) -> Samples:
    plain = replace(images, targets=None, originals=None, redraw=None)
    return ImageSamples(plain, ImageAugmentSettings(), device)


def _refuse_scene_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"These are images, and {name} options need a scene. Leave them out.")
