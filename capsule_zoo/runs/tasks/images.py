"""Images as a task."""

import csv
import io
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import Claim, Output, StrPath, begins_with, write_text
from capsule_zoo._base.text import as_spreadsheet_text
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.images.samples import ImageAugmentSettings, ImageSamples
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry.config import merge
from capsule_zoo.runs.classifier import Classifier, ImageClassifier, Job, TrainingImages
from capsule_zoo.runs.folder import SPLIT
from capsule_zoo.runs.layers import Layers
from capsule_zoo.runs.reopening import Flags, read_array, reopen_data
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.saved import model_file
from capsule_zoo.runs.tasks.interface import Findings, Recipe, ReopenedTask, Task, tell_of_inherited
from capsule_zoo.scenes.splits.masks import save_split
from capsule_zoo.scenes.splits.split import split_images
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.sources.fingerprints import fingerprint, images_fingerprint, sign_images
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.scoring import score_samples
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import top_classes

DEFAULT_SPLIT = "random:80%"
# Published sets hold a few copies, and their figures are for the whole test set.
_MOST_COPIES = 0.01


@dataclass(frozen=True)
class ImageRecipe(Recipe):
    augment: ImageAugmentSettings


@dataclass(frozen=True, eq=False)
class ImageTask(Task[ImageRecipe, ImageClassifier], ReopenedTask[ImageClassifier]):
    """A source's own test sets stay whole, and the split then only thins its training set."""

    kind = "image"
    data: ImageData

    @property
    def test_sets(self) -> dict[str, ImageSet]:
        """By name; "test" is the headline one."""
        return self.data.tests or {"test": self.data.train.subset(self.split.test)}

    @property
    def fingerprint(self) -> str:
        return images_fingerprint(self.data.train) + _digest_masks(*vars(self.split).values())

    @property
    def test_fingerprint(self) -> str | None:
        if self.data.tests:
            return images_fingerprint(self.data.tests["test"])
        return _digest_masks(self.split.test) if self.split.test.any() else None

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
        is_bounded = self.data.train.is_bounded
        augment = request.override(
            ImageAugmentSettings, "augment", distortions if is_bounded else {}
        )
        if not is_bounded and augment != ImageAugmentSettings():
            raise InputError(
                "augment.* options need images in [0, 1], and these lie outside it. Scale them "
                "so, or distort them in your Dataset."
            )
        return ImageRecipe(
            request.override(TrainSettings, "train", usual.get("train", {})), augment
        )

    def adapt_model(
        self, request: RunRequest, blueprint: Blueprint, recipe: ImageRecipe
    ) -> Blueprint:
        """Standardised images need the parts that a scene's standardised features do."""
        if request.start and request.start.origin.trained_on:
            _require_same_scale(self.data, request.start)
        if not self.data.train.is_standardised:
            return blueprint
        sections = merge(request.inherited, request.sections) | {"model": blueprint.model}
        return Blueprint.from_sections(sections, data_kind="scene", backend=request.train.backend)

    def build_classifier(
        self, preprocessor: nn.Module, blueprint: Blueprint, config: dict[str, Any]
    ) -> ImageClassifier:
        data, ids, test = self.data, self.data.class_ids, self.split.test
        network = blueprint.build(data.input_shape, len(ids), training=True)
        signatures = sign_images(data.train)[~test]
        origin = TrainingImages(images_fingerprint(data.train), _digest_masks(test), signatures)
        origin.standardised = data.train.is_standardised
        return ImageClassifier(preprocessor, network, ids, data.class_names, config, origin)

    def cut_samples(self, job: Job[ImageClassifier], recipe: ImageRecipe, side: Mask) -> Samples:
        return ImageSamples(self.data.train.subset(side), recipe.augment, job.world.device)

    def calibrate(self, job: Job[ImageClassifier], recipe: ImageRecipe, train: Samples) -> None:
        """The scores of images stay as they are."""

    def write_split(self, folder: Path) -> None:
        if not self.data.tests:
            save_split(folder / SPLIT, self.split)

    def score(self, job: Job[ImageClassifier]) -> Findings:
        _refuse_scene_options({"--refiner": job.refiner})
        tests, repeated = self._keep_unseen(job)
        ids = np.array(job.classifier.class_ids)
        findings = Findings({"samples": self.sizes | {"test": len(tests["test"])}, "test": None})
        findings.left_out = {"trained_on": repeated, "no_data": 0}
        for name, images in tests.items():
            if not len(images):
                continue
            stage = "Testing" if name == "test" else f"Testing on {name}"
            scores, truth = score_images(job, images, stage), ids[images.labels]
            best = top_classes(torch.from_numpy(scores), truth.shape).numpy()
            findings.metrics[name] = score(truth, ids[best], job.classifier.class_names)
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
        if classifier.origin.trained_on:
            _require_same_scale(data, classifier)
        return cls(data)

    @classmethod
    def test(cls, run: StrPath, job: Job[ImageClassifier], flags: Flags) -> tuple[str, Findings]:
        classifier, origin = job.classifier, job.classifier.origin
        task = cls.reopen(classifier, flags, with_labels=True)
        if task.was_learned_by(classifier):
            task = task.restore_split(run, classifier)
        else:
            data = task.data.for_classes(classifier.class_ids, classifier.class_names)
            task = cls(replace(data, tests=data.tests or {"test": data.train}))
            if origin.trained_on and not len(origin.signatures) and not job.assume_unseen:
                classifier.origin = cls.sign_origin(run, classifier)
        return task.data.source, task.score(job)

    @classmethod
    def sign_origin(cls, run: StrPath, classifier: ImageClassifier) -> TrainingImages:
        own = cls.reopen_to_sign(run, classifier).restore_split(run, classifier)
        return replace(classifier.origin, signatures=sign_images(own.data.train)[~own.split.test])

    def restore_split(self, run: StrPath, classifier: ImageClassifier) -> Self:
        saved, seed = classifier.config["data"], classifier.config["train"]["seed"]
        task = self._draw_split(saved["split"], seed, saved["validation"])
        path = model_file(run).parent / SPLIT
        test, held_out = task.split.test, classifier.origin.held_out
        # Another NumPy may draw another split from the seed, and the folder's may be another run's.
        if _digest_masks(test) != held_out and path.is_file():
            test = read_array(path, "test")
        if _digest_masks(test) != held_out and not self.data.tests:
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
    def list_outputs(out: Path, layers: Layers) -> list[Output]:
        if out.suffix.lower() != ".csv":
            raise InputError(f"{out}: predictions for images are a table. Name a .csv file.")
        _refuse_scene_options({f"--{name}": path for name, path in layers.items()})
        return [Output(out, begins_with(rb"image,class,name,score_"))]

    def predict(
        self, job: Job[ImageClassifier], out: Path, layers: Layers, claim: Claim
    ) -> dict[str, Any]:
        _refuse_scene_options({"--refiner": job.refiner, "--map-unknown": job.map_unknown or None})
        images = self.data.tests.get("test", self.data.train)
        if self.data.tests:
            notice(
                f"{self.data.source} has a test set, so its {len(images):,} images are predicted."
            )
        scores = score_images(job, images, "Predicting")
        return _write_table(job.classifier, images, scores, out) if job.world.is_main else {}

    def _keep_unseen(self, job: Job[ImageClassifier]) -> tuple[dict[str, ImageSet], int]:
        """Return the test sets without the images that were learned from, and their number."""
        tests, is_own = self.test_sets, bool(self.split_name)
        if job.assume_unseen:
            return tests, 0
        fresh = _leave_out(tests, job.classifier.origin.signatures)
        copies = _count_images(tests) - _count_images(fresh)
        if is_own and copies <= _MOST_COPIES * _count_images(tests):
            fresh, copies = tests, 0
        elif is_own:
            notice(f"{copies:,} test images are also training images, so they are not scored.")
        for origin in job.classifier.earlier:
            fresh = _leave_out(fresh, origin.signatures)
        left_out = _count_images(tests) - _count_images(fresh)
        tell_of_inherited(left_out - copies)
        return fresh, left_out

    def _draw_split(self, name: str, seed: int, validation: str | None) -> Self:
        split = split_images(name, self.data.train.labels, seed=seed, validation=validation)
        return replace(self, split=split, split_name=name)


def score_images(job: Job[ImageClassifier], images: ImageSet, stage: str) -> NDArray[np.float32]:
    """Return ``(images, classes)`` scores."""
    samples = _as_tested(images, job.world.device)
    scores = score_samples(job.classifier.network, samples, job.world, job.progress, stage)
    return scores.cpu().numpy()


def _write_table(
    classifier: ImageClassifier, images: ImageSet, scores: NDArray[np.float32], out: Path
) -> dict[str, Any]:
    """Write each image's class and scores. Return how many images each class has."""
    ids, names, text = classifier.class_ids, classifier.class_names, io.StringIO()
    best = [ids[index] for index in scores.argmax(axis=1)]
    writer = csv.writer(text)
    writer.writerow(["image", "class", "name", *(f"score_{key}" for key in ids)])
    for name, key, row in zip(images.names or range(len(images)), best, scores, strict=True):
        image, label = as_spreadsheet_text(str(name)), as_spreadsheet_text(names.get(key, ""))
        writer.writerow([image, key, label, *(f"{value:.6f}" for value in row)])
    write_text(out, text.getvalue())
    counts = Counter(best)
    return {"classes": [{"id": key, "name": names.get(key), "images": counts[key]} for key in ids]}


def _leave_out(tests: dict[str, ImageSet], known: NDArray[np.int64]) -> dict[str, ImageSet]:
    return {name: s.subset(~np.isin(sign_images(s), known)) for name, s in tests.items()}


def _count_images(sets: dict[str, ImageSet]) -> int:
    return sum(map(len, sets.values()))


def _digest_masks(*masks: Mask) -> str:
    return fingerprint(map(np.flatnonzero, masks))


def _require_same_scale(data: ImageData, classifier: Classifier) -> None:
    scales = ("in [0, 1]", "standardised")
    learned = getattr(classifier.origin, "standardised", data.train.is_standardised)
    if data.train.is_standardised != learned:
        raise InputError(
            f"{data.source}: its images are {scales[not learned]}, and those that the model "
            f"learned from were {scales[learned]}. Pass them from Python, scaled as those were."
        )


def _as_tested(images: ImageSet, device: torch.device) -> Samples:
    plain = replace(images, targets=None, originals=None, redraw=None)
    return ImageSamples(plain, ImageAugmentSettings(), device)


def _refuse_scene_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"These are images, and {name} options need a scene. Leave them out.")
