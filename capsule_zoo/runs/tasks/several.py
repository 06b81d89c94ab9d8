"""Several scenes as one task. No more than two are ever open, and no window leaves its scene."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo._base.files import StrPath
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import LABELS, SPLIT
from capsule_zoo.runs.joined_patches import JoinedPatches
from capsule_zoo.runs.mapping import as_trained
from capsule_zoo.runs.reopening import Flags, find_own_scene
from capsule_zoo.runs.tasks.interface import Findings
from capsule_zoo.runs.tasks.pooling import score_scenes
from capsule_zoo.runs.tasks.scenes import DEFAULT_SPLIT, SceneRecipe, SceneTask
from capsule_zoo.scenes.features import spectra
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.features.teacher import MOST_TAUGHT, choose_unlabelled
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import SIDES, Split
from capsule_zoo.scenes.splits.several import divide_scenes, mark_ground
from capsule_zoo.scenes.splits.sheets import Sheet, save_sheets
from capsule_zoo.scenes.splits.split import find_usable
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
from capsule_zoo.sources.fingerprints import cube_fingerprint, fingerprint
from capsule_zoo.sources.opening import DataSettings, Source
from capsule_zoo.sources.survey import survey_scenes

# Ground does not differ by this much on average, but units do: percent, or 10,000 for 1.
_OTHER_UNITS = 30
# This was said before the training began.
_BANDS_MATCHED = "so they are (matched by wavelength|estimated)"


@dataclass(frozen=True, eq=False, kw_only=True)
class SeveralScenesTask(SceneTask):
    """``split`` marks the scenes that have pixels on each side; ``data`` is the first that trains.

    Attributes:
        cubes: The fingerprint of each sheet's cube.
    """

    sheets: Sequence[Sheet]
    cubes: Sequence[str]

    @classmethod
    def open(cls, source: Source) -> Self:
        """Read each scene's labels, and keep those that have data."""
        sheets, cubes = survey_scenes(source), list[str]()
        for sheet in sheets:
            scene = sheet.open()
            cubes.append(cube_fingerprint(scene))
            if cubes[-1] in cubes[:-1]:
                twin = sheets[cubes.index(cubes[-1])].grid.source
                raise InputError(f"{scene.source}: is a copy of {twin}. Give each scene once.")
            if sheet.labels.any():
                sheet.labels = sheet.labels * find_usable(scene, may_be_none=True)
        return cls(
            replace(sheets[0].grid, source=source.settings.title), sheets=sheets, cubes=cubes
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {side: sum(sheet.count(side) for sheet in self.sheets) for side in SIDES}

    @property
    def class_ids(self) -> list[int]:
        return sorted({key for sheet in self.sheets for key in sheet.counts["train"]})

    @property
    def fingerprint(self) -> str:
        return fingerprint([np.array(self.cubes)]) + self._digest("train", "validation")

    @property
    def test_fingerprint(self) -> str | None:
        return self._digest("test") if self.split.test.any() else None

    def fit_features(self, recipe: SceneRecipe) -> Preprocessor:
        preprocessor = Preprocessor(self.data.shape[2], recipe.preprocess)
        sample = self._draw_sample(recipe.preprocess.inductive, recipe.train.seed)
        return preprocessor.fit_sample(self.data, sample)

    def describe_origin(self, preprocessor: Preprocessor, seed: int) -> TrainingScene:
        pixels, signatures, landmarks, records = [], [], [], []
        share = 1 / int(self.split.train.sum())
        for sheet, cube in zip(self.sheets, self.cubes, strict=True):
            record = {"name": sheet.name, "trained_on": cube, "test": sheet.count("test")}
            sensor = Sensor.from_scene(sheet.grid)
            record |= {"crs": sensor.crs, "transform": sensor.transform}
            records.append(record | {"pixels": sheet.count("train", "validation"), "signatures": 0})
            if sheet.count("train"):
                scene, split = self._open(sheet), sheet.split
                known = split.train | split.validation
                classes = np.searchsorted(self.class_ids, sheet.labels[known])
                pixels.append(np.column_stack([np.argwhere(known), classes]))
                signatures.append(sign_pixels(scene, preprocessor.used.numpy(), pixels[-1], share))
                landmarks.append(choose_landmarks(scene, split.train))
                records[-1]["signatures"] = len(signatures[-1])
        sample = self._draw_sample(preprocessor.settings.inductive, seed)
        return TrainingScene(
            sensor=Sensor.from_scene(self.data),
            trained_on=fingerprint([np.array(self.cubes)]),
            training_pixels=np.concatenate(pixels).astype(np.int64),
            band_covariance=sample.measure_covariance(self.data.usable_bands),
            landmarks=thin_out(np.concatenate(landmarks), 4 * LANDMARKS).copy(),
            signatures=np.concatenate(signatures),
            scenes=records,
        )

    def cut_patches(
        self, classifier: SceneClassifier, recipe: SceneRecipe, side: Mask, with_unlabelled: bool
    ) -> ScenePatches:
        held_out = [sheet for sheet in self.sheets if not sheet.count("train")]

        def cut(sheet: Sheet) -> ScenePatches:
            mask = sheet.split.train if side is self.split.train else sheet.split.validation
            scene, unlabelled = replace(self._open(sheet), labels=sheet.labels * mask), None
            if with_unlabelled:
                most = MOST_TAUGHT // int(side.sum())
                unlabelled = choose_unlabelled(scene, mask, recipe.train.seed, most)
                unlabelled &= ~mark_ground(sheet, held_out, "test")
            ids = classifier.class_ids
            return ScenePatches(
                scene, classifier.preprocessor, mask, ids, recipe.augment, unlabelled
            )

        return JoinedPatches(cut(sheet) for sheet in compress(self.sheets, side))

    def write_split(self, folder: Path) -> None:
        save_sheets(self.sheets, folder / SPLIT, folder / LABELS)

    def score(self, job: Job[SceneClassifier]) -> Findings:
        def prepare(sheet: Sheet) -> tuple[str, SceneTask]:
            scene = replace(sheet.open(), class_names=self.data.class_names)
            return sheet.name, SceneTask(_as_predicted(job, scene), split=sheet.split)

        used = [sheet for sheet in self.sheets if sheet.count(*SIDES)]
        return score_scenes(job, map(prepare, used), len(used), is_own=True)

    def _draw_split(self, settings: DataSettings, seed: int, window: int) -> Self:
        name, sheets = settings.split or DEFAULT_SPLIT, self.sheets
        if not any(sheet.labels.any() for sheet in sheets):
            raise InputError(f"{self.data.source}: no scene has data at a labelled pixel.")
        how: dict[str, Any] = {"validation": settings.validation, "buffer": settings.buffer}
        divide_scenes(name, sheets, seed=seed, window=window, **how)
        split = Split(*(np.array([bool(s.count(side)) for s in sheets]) for side in SIDES))
        data = replace(next(compress(sheets, split.train)).grid, source=self.data.source)
        task = replace(self, data=data, split=split, split_name=name)
        task._require_same_bands()
        return task

    def _adopt_legend(self, legend: str) -> Self:
        ids = {key for s in self.sheets for counts in s.counts.values() for key in counts}
        return self._colour_classes(legend, ids)

    def _digest(self, *sides: str) -> str:
        return fingerprint(s.labels * getattr(s.split, side) for s in self.sheets for side in sides)

    @cached_property
    def _reference(self) -> tuple[Sensor, Any, Any]:
        """The bands that all scenes are brought to, with their mean and covariance."""
        scene = next(compress(self.sheets, self.split.train)).open()
        sample = spectra.sample_scene(scene)
        mean = np.where(scene.usable_bands, sample.spectra.mean(axis=0, dtype=float), 0)
        return Sensor.from_scene(scene), mean, sample.measure_covariance(scene.usable_bands)

    def _open(self, sheet: Sheet) -> Scene:
        with without_notices():
            return match_bands(sheet.open(), *self._reference)

    def _require_same_bands(self) -> None:
        sensor, mean, _ = self._reference
        first = next(compress(self.sheets, self.split.train)).grid.source
        for sheet in (sheet for sheet in self.sheets if sheet.count(*SIDES)):
            try:
                scene = match_bands(sheet.open(), *self._reference)
                require_same_band_ids(scene, sensor, "Pass the same bands of each scene.")
            except InputError as error:
                raise InputError(f"The run takes its bands from {first}. {error}") from error
            ratio = np.abs(sample_spectra(scene).mean(axis=0)).sum() / np.abs(mean).sum()
            if not 1 / _OTHER_UNITS < ratio < _OTHER_UNITS:
                raise InputError(
                    f"{scene.source}: its values are about {ratio:.2g} times those of {first}, so "
                    "their units differ. Declare each one's scale factor, or convert one."
                )

    def _draw_sample(self, inductive: bool, seed: int) -> spectra.Sample:
        """Draw as many spectra from each training scene as from any other."""
        sheets = [sheet for sheet in self.sheets if sheet.count("train")]
        most = spectra.SAMPLE_PIXELS // len(sheets)
        return spectra.join_samples(
            [
                spectra.draw_sample(self._open(s), s.split.train, inductive, seed, most)
                for s in sheets
            ]
        )


@dataclass(frozen=True)
class ScenesToTest:
    """What ``evaluate`` scores if it is given several scenes, or a run that had several."""

    data: Scene
    score: Callable[[Job[SceneClassifier]], Findings]

    @classmethod
    def reopen(cls, run: StrPath, job: Job[SceneClassifier], source: Source, flags: Flags) -> Self:
        """Take the run's own split for its own scenes, unless other labels are named."""
        classifier, scenes = job.classifier, source.list_scenes()
        title = Scene(np.empty((0, 0, 0)), source=source.settings.title)
        bands = classifier.origin.sensor.bands

        def reopen_cube(settings: DataSettings) -> Scene:
            return settings.open_scene(str(settings.source), with_labels=False, bands=bands)

        def restore() -> Iterator[tuple[str, SceneTask]]:
            for name, settings in scenes.items():
                with without_notices():
                    task = SceneTask(reopen_cube(settings)).restore_split(run, classifier)
                if task.labels.any():
                    scene = _as_predicted(job, task.data)
                    yield name, replace(task, data=scene, asked=task.split.test)

        if flags.get("labels") is None and flags.get("labels_key") is None:
            found = {
                n: find_own_scene(classifier.origin, reopen_cube(s)) for n, s in scenes.items()
            }
            if None not in found.values():
                is_whole = len(set(found.values())) == len(classifier.origin.scenes)
                return cls(title, lambda job: score_scenes(job, restore(), len(scenes), is_whole))
            if flags.get("data") is None:
                changed = next(scenes[name].source for name in found if found[name] is None)
                raise InputError(
                    f"{changed}: has changed since this run was trained on it. Pass the scenes to "
                    "--data to use them anyway."
                )
        sheets = [sheet for sheet in survey_scenes(source, bands) if sheet.labels.any()]
        tasks = ((s.name, SceneTask(s.open()).leave_out_training(run, job)) for s in sheets)
        return cls(title, lambda job: score_scenes(job, tasks, len(sheets), is_own=False))


def _as_predicted(job: Job[SceneClassifier], scene: Scene) -> Scene:
    """Treat one of the run's scenes as ``predict`` would, so that its accuracy is that map's."""
    with without_notices(_BANDS_MATCHED):
        try:
            return as_trained(job.classifier, scene, familiar_only=not job.allow_unfamiliar)
        except InputError as error:
            matched = as_trained(job.classifier, scene)
            notice(f"This scene is tested, though predict will refuse it. {error}")
            return matched
