"""Training on one scene or several. They are opened in turn, and no window leaves its scene."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo._base.files import user_path
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import LABELS, SPLIT
from capsule_zoo.runs.joined_patches import JoinedPatches
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.tasks.interface import Findings, Recipe, Task
from capsule_zoo.runs.tasks.scene_test import score_scenes
from capsule_zoo.scenes.features import spectra
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.features.teacher import MOST_TAUGHT, choose_unlabelled, teach_patches
from capsule_zoo.scenes.labels.legend import read_legend
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import SIDES, Split
from capsule_zoo.scenes.splits.overlaps import mark_ground
from capsule_zoo.scenes.splits.sheets import Sheet, save_sheets
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.scenes.transfer.familiarity import require_same_band_ids
from capsule_zoo.scenes.transfer.recognition import sign_pixels, thin_out
from capsule_zoo.scenes.transfer.resampling import match_bands, sample_spectra
from capsule_zoo.scenes.transfer.training_scene import (
    LANDMARKS,
    Sensor,
    TrainingScene,
    choose_landmarks,
)
from capsule_zoo.scenes.trust.calibration import fit_gauge
from capsule_zoo.sources.fingerprints import cube_fingerprint, fingerprint
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.settings import TrainSettings

# Ground does not differ by this much on average, but units do: percent, or 10,000 for 1.
_OTHER_UNITS = 30


@dataclass(frozen=True)
class SceneRecipe(Recipe):
    preprocess: PreprocessSettings
    augment: AugmentSettings


@dataclass(frozen=True, eq=False)
class SceneTask(Task[SceneRecipe, SceneClassifier]):
    """The model's classes and its recipe come from the training side alone.

    Once it is divided, ``split`` marks the sheets that have pixels on each side, and ``data`` is
    the first that trains. All others are brought to its bands.
    """

    kind = "scene"
    data: Scene
    sheets: Sequence[Sheet]

    @property
    def sizes(self) -> dict[str, int]:
        return {side: sum(sheet.count(side) for sheet in self.sheets) for side in SIDES}

    @property
    def class_ids(self) -> list[int]:
        """Those of the training and validation pixels."""
        known = (sheet.counts["train"] | sheet.counts["validation"] for sheet in self.sheets)
        return sorted(set().union(*known))

    @property
    def fingerprint(self) -> str:
        digests = []
        for sheet, cube in zip(self.sheets, self._cubes, strict=True):
            validation = np.flatnonzero(sheet.split.validation)
            digests += [cube, fingerprint([sheet.list_known_pixels(self.class_ids), validation])]
        return "".join(digests)

    @property
    def test_fingerprint(self) -> str | None:
        tested = (sheet.labels * sheet.split.test for sheet in self.sheets)
        return fingerprint(tested) if self.split.test.any() else None

    def divide(self, request: RunRequest, blueprint: Blueprint) -> Self:
        settings, usual = request.source.settings, blueprint.model.cls.preprocessing
        window = request.override(PreprocessSettings, "preprocess", usual).span
        name = settings.divide_scenes(self.sheets, request.train.seed, window)
        if len(self.class_ids) < 2:
            raise InputError(
                f"{self.data.source}: the training pixels hold {len(self.class_ids)} class, and a "
                "classifier needs two. Label some pixels of another, such as the background."
            )
        if settings.legend:
            self._adopt_legend(user_path(settings.legend))
        split = Split(*(np.array([s.count(side) > 0 for s in self.sheets]) for side in SIDES))
        first = next(compress(self.sheets, split.train))
        task = replace(self, data=first.open(), split=split, split_name=name)
        task._require_alike()
        return task

    def choose_recipe(self, request: RunRequest, blueprint: Blueprint) -> SceneRecipe:
        model = blueprint.model.cls
        usual = model.recipe(self.sizes["train"], len(self.class_ids))
        return SceneRecipe(
            train=request.override(TrainSettings, "train", usual.get("train", {})),
            preprocess=request.override(PreprocessSettings, "preprocess", model.preprocessing),
            augment=request.override(AugmentSettings, "augment", usual.get("scene_augment", {})),
        )

    def adapt_model(
        self, request: RunRequest, blueprint: Blueprint, recipe: SceneRecipe
    ) -> Blueprint:
        """Tell a front end that can keep groups of channels apart how many scales there are."""
        frontend, given = blueprint.components.get("frontend"), request.sections.get("frontend", {})
        if frontend is None or "scales" not in frontend.options or "scales" in given:
            return blueprint
        options = {**frontend.options, "scales": len(recipe.preprocess.kept_passes)}
        chosen = {**blueprint.parts.components, "frontend": replace(frontend, options=options)}
        return replace(blueprint, parts=replace(blueprint.parts, components=chosen))

    def fit_features(self, recipe: SceneRecipe) -> Preprocessor:
        preprocessor = Preprocessor(self.data.shape[2], recipe.preprocess)
        sample = self._draw_sample(recipe.preprocess.inductive, recipe.train.seed)
        return preprocessor.fit(self.data, sample)

    def build_classifier(
        self, preprocessor: Preprocessor, blueprint: Blueprint, config: dict[str, Any]
    ) -> SceneClassifier:
        window, ids = preprocessor.settings.window, self.class_ids
        network = blueprint.build((preprocessor.features, window, window), len(ids), training=True)
        origin = self._describe_origin(preprocessor, config["train"]["seed"])
        return SceneClassifier(preprocessor, network, ids, self.data.class_names, config, origin)

    def cut_samples(self, job: Job[SceneClassifier], recipe: SceneRecipe, side: Mask) -> Samples:
        classifier, is_training = job.classifier, side is self.split.train
        sheets = compress(self.sheets, side)
        parts = (self._cut_patches(sheet, classifier, recipe, is_training) for sheet in sheets)
        patches = JoinedPatches(parts) if side.sum() > 1 else next(parts)
        if recipe.augment.unlabelled and len(patches.places) > len(patches):
            lesson = teach_patches(patches, classifier.preprocessor, recipe.train.seed)
            classifier.config["chosen"] = asdict(lesson)
            notice(lesson.describe())
        return patches.to(job.world.device)

    def calibrate(self, job: Job[SceneClassifier], recipe: SceneRecipe, train: Samples) -> None:
        assert isinstance(train, ScenePatches)
        classifier, settings = job.classifier, recipe.train
        parts = classifier.preprocessor, classifier.network
        job.progress("Calibrating", 0, None)
        gauge = fit_gauge(train, *parts, settings.epochs, settings.seed)
        classifier.gauge = gauge.to(job.world.device)
        job.world.copy_from_main(gauge)

    def write_split(self, folder: Path) -> None:
        save_sheets(self.sheets, folder / SPLIT, folder / LABELS)

    def score(self, job: Job[SceneClassifier]) -> Findings:
        return score_scenes(job, self.sheets, self.split_name, maps_all=True)

    @property
    def _training(self) -> list[Sheet]:
        return list(compress(self.sheets, self.split.train))

    @cached_property
    def _cubes(self) -> list[str]:
        return [cube_fingerprint(sheet.open()) for sheet in self.sheets]

    @cached_property
    def _reference(self) -> tuple[Sensor, Any, Any]:
        """The bands of ``data``, with their mean and covariance."""
        sample, usable = spectra.sample_scene(self.data), self.data.usable_bands
        mean = np.where(usable, sample.spectra.mean(axis=0, dtype=float), 0)
        return Sensor.from_scene(self.data), mean, sample.measure_covariance(usable)

    def _open(self, sheet: Sheet) -> Scene:
        if sheet is self._training[0]:
            return self.data
        with without_notices():
            return match_bands(sheet.open(), *self._reference)

    def _adopt_legend(self, path: Path) -> None:
        grid = self.sheets[0].grid
        ids = set(grid.class_names).union(*(sheet.class_ids for sheet in self.sheets)) - {0}
        names, given = read_legend(path, ids, grid.class_names, ids_from_names=grid.ids_from_names)
        colours = grid.class_colours | given
        for sheet in self.sheets:
            sheet.grid = replace(sheet.grid, class_names=names, class_colours=colours)

    def _require_alike(self) -> None:
        """Refuse a scene that is a copy of another, or has other bands or units than ``data``."""
        first = self.data.source
        for sheet, cube in zip(self.sheets, self._cubes, strict=True):
            source, twin = sheet.grid.source, self.sheets[self._cubes.index(cube)]
            if twin is not sheet:
                raise InputError(f"{source}: is a copy of {twin.grid.source}. Give it only once.")
            if sheet is self._training[0] or not sheet.class_ids:
                continue
            sensor, mean, covariance = self._reference
            try:
                scene = match_bands(sheet.open(), sensor, mean, covariance)
                require_same_band_ids(scene, sensor, "Pass the same bands of each scene.")
            except InputError as error:
                raise InputError(f"The run takes its bands from {first}. {error}") from error
            found = sample_spectra(scene)
            ratio = np.abs(found.mean(axis=0)).sum() / np.abs(mean).sum() if len(found) else 1
            if not 1 / _OTHER_UNITS < ratio < _OTHER_UNITS:
                raise InputError(
                    f"{source}: its values are about {ratio:.2g} times those of {first}, so "
                    "their units differ. Declare each one's scale factor, or convert one."
                )

    def _draw_sample(self, inductive: bool, seed: int) -> spectra.Sample:
        """Draw as many spectra from each training scene as from any other."""
        most = spectra.SAMPLE_PIXELS // len(self._training)
        samples = [
            spectra.draw_sample(self._open(sheet), sheet.split.train, inductive, seed, most)
            for sheet in self._training
        ]
        return spectra.join_samples(samples)

    def _describe_origin(self, preprocessor: Preprocessor, seed: int) -> TrainingScene:
        """Return what the model is to remember of the cubes and their training pixels."""
        pixels, signatures, landmarks = {}, {}, []
        used, share = preprocessor.used.numpy(), 1 / len(self._training)
        for sheet in self._training:
            scene = self._open(sheet)
            pixels[sheet] = sheet.list_known_pixels(self.class_ids)
            signatures[sheet] = sign_pixels(scene, used, pixels[sheet], share)
            landmarks.append(choose_landmarks(scene, sheet.split.train))
        records = [
            {
                "name": sheet.name,
                "trained_on": cube,
                "crs": sheet.grid.crs,
                "transform": Sensor.from_scene(sheet.grid).transform,
                "test": sheet.count("test"),
                "pixels": len(pixels.get(sheet, ())),
                "signatures": len(signatures.get(sheet, ())),
            }
            for sheet, cube in zip(self.sheets, self._cubes, strict=True)
        ]
        is_several = len(records) > 1
        sample = self._draw_sample(preprocessor.settings.inductive, seed)
        return TrainingScene(
            sensor=Sensor.from_scene(self.data),
            trained_on=fingerprint([np.array(self._cubes)]) if is_several else self._cubes[0],
            training_pixels=np.concatenate(list(pixels.values())),
            band_covariance=sample.measure_covariance(self.data.usable_bands),
            landmarks=thin_out(np.concatenate(landmarks), 4 * LANDMARKS).copy(),
            signatures=np.concatenate(list(signatures.values())),
            ids_from_names=self.data.ids_from_names,
            colours=[[key, *colour] for key, colour in self.data.class_colours.items()],
            scenes=records if is_several else [],
        )

    def _cut_patches(
        self, sheet: Sheet, classifier: SceneClassifier, recipe: SceneRecipe, is_training: bool
    ) -> ScenePatches:
        """Cut one side's patches and, for the teacher, those of some unlabelled pixels."""
        side = sheet.split.train if is_training else sheet.split.validation
        scene = replace(self._open(sheet), labels=sheet.labels * side)  # Hide all other labels.
        unlabelled = None
        if is_training and not recipe.preprocess.inductive:
            most = MOST_TAUGHT // len(self._training)
            held_out = list(compress(self.sheets, ~self.split.train))
            unlabelled = choose_unlabelled(scene, side, recipe.train.seed, most)
            unlabelled &= ~mark_ground(sheet, held_out, "test")
        return ScenePatches(
            scene, classifier.preprocessor, side, classifier.class_ids, recipe.augment, unlabelled
        )
