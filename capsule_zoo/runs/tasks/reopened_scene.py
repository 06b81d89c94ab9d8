"""A scene for a saved run: to map, to explain, or to test on what the run never learned from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo._base.files import Claim, Output, StrPath
from capsule_zoo.evaluation.truth import require_same_numbering
from capsule_zoo.registry.config import saved_sections
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import LABELS, SPLIT
from capsule_zoo.runs.layers import Layers, list_layer_outputs, needs_gauge, write_layers
from capsule_zoo.runs.mapping import as_trained, network_tiles, refine_tiles
from capsule_zoo.runs.reopening import (
    Flags,
    find_own_pixels,
    find_own_scene,
    find_source,
    match_class_ids,
    read_array,
    reopen_data,
)
from capsule_zoo.runs.saved import model_file
from capsule_zoo.runs.tasks.interface import Findings, ReopenedTask
from capsule_zoo.runs.tasks.scene_test import score_scenes
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import SIDES, Split
from capsule_zoo.scenes.splits.sheets import Sheet
from capsule_zoo.scenes.transfer.recognition import find_training_pixels, sign_pixels
from capsule_zoo.scenes.transfer.training_scene import Sensor, TrainingScene
from capsule_zoo.scenes.windows import keep_valid
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.sources.survey import list_sheets, survey_scenes
from capsule_zoo.training.batches import Samples


@dataclass(frozen=True, eq=False)
class ReopenedScene(ReopenedTask[SceneClassifier]):
    """One scene, with the bands of its file. Only ``test`` takes several."""

    data: Scene

    @property
    def labels(self) -> NDArray[Any]:
        """The class id of each pixel, or 0."""
        labels = self.data.labels
        return np.zeros(self.data.shape[:2], np.int32) if labels is None else labels

    @classmethod
    def reopen(
        cls, classifier: SceneClassifier, flags: Flags, *, with_labels: bool = False
    ) -> Self:
        bands = classifier.origin.sensor.bands
        data = reopen_data(classifier, flags, with_labels=with_labels, bands=bands)
        if not isinstance(data, Scene):
            raise InputError(
                f"{data.source}: holds images, and this model was trained on a scene. Pass a cube."
            )
        return cls(data)

    @classmethod
    def test(cls, run: StrPath, job: Job[SceneClassifier], flags: Flags) -> tuple[str, Findings]:
        """The run's own scenes keep their split, unless they come with other labels."""
        classifier = job.classifier
        if flags.get("labels") is None and flags.get("labels_key") is None:
            title, sheets = _open_sheets(classifier, flags, with_labels=False)
            is_own = all(_restore_if_own(sheet, run, classifier) for sheet in sheets)
            if is_own and (flags.get("data") is None or _keep_labels(sheets, classifier, flags)):
                return title, score_scenes(job, sheets, classifier.config["data"]["split"])
        title, sheets = _open_sheets(classifier, flags, with_labels=True)
        has_bare_ids = not sheets[0].grid.class_names
        trained_on = sum(_leave_out_training(s, run, job) for s in sheets if s.class_ids)
        findings = score_scenes(job, sheets, "")
        findings.left_out["trained_on"] += trained_on
        test = findings.metrics["test"]
        if test and has_bare_ids and classifier.origin.ids_from_names and not job.same_ids:
            require_same_numbering(flags.get("labels") or title, test)
        return title, findings

    def was_learned_by(self, classifier: SceneClassifier) -> bool:
        return find_own_scene(classifier.origin, self.data) is not None

    @classmethod
    def sign_origin(cls, run: StrPath, classifier: SceneClassifier) -> TrainingScene:
        own, origin = cls.reopen_to_sign(run, classifier).data, classifier.origin
        signatures = sign_pixels(own, classifier.used_bands, origin.training_pixels)
        return replace(origin, sensor=Sensor.from_scene(own), signatures=signatures)

    def restore_split(self, run: StrPath, classifier: SceneClassifier) -> Self:
        sheet = Sheet(self.data)
        _restore_if_own(sheet, run, classifier)
        return replace(self, data=sheet.open(), split=sheet.split)

    def sample_test_side(self, job: Job[SceneClassifier], most: int) -> Samples:
        chosen = self.split.test.copy()
        chosen[self.split.test] = np.random.default_rng(0).permutation(self.sizes["test"]) < most
        scene = replace(as_trained(job.classifier, self.data), labels=chosen)
        patches = ScenePatches(scene, job.classifier.preprocessor, chosen, [1], AugmentSettings())
        return patches.to(job.world.device)

    @staticmethod
    def list_outputs(out: Path, layers: Layers) -> list[Output]:
        return list_layer_outputs(out, layers)

    def predict(
        self, job: Job[SceneClassifier], out: Path, layers: Layers, claim: Claim
    ) -> dict[str, Any]:
        claim.add_inputs(getattr(self.data.cube, "paths", ()))
        gauged = needs_gauge(job, layers)
        scene = as_trained(job.classifier, self.data, familiar_only=not job.allow_unfamiliar)
        tiles = refine_tiles(job, scene, network_tiles(job, scene, gauged=gauged))
        if not job.world.is_main:
            list(tiles)
            return {}
        return write_layers(job, self.data, tiles, out, layers, claim)


def _open_sheets(
    classifier: SceneClassifier, flags: Flags, *, with_labels: bool
) -> tuple[str, list[Sheet]]:
    """Return what to call the scenes, and each of them. The run's own must be unchanged."""
    source, origin = find_source(classifier, flags), classifier.origin
    if not source.is_several:
        scene = ReopenedScene.reopen(classifier, flags, with_labels=with_labels).data
        return scene.source, [Sheet(scene)]
    sheets = (survey_scenes if with_labels else list_sheets)(source, origin.sensor.bands)
    for sheet in sheets if flags.get("data") is None else ():
        if find_own_scene(origin, sheet.open()) is None:
            raise InputError(
                f"{sheet.grid.source}: has changed since this run was trained on it. Pass the "
                "scenes to --data to use them anyway."
            )
    return source.settings.title, sheets


def _restore_if_own(sheet: Sheet, run: StrPath, classifier: SceneClassifier) -> bool:
    """Give one of the run's scenes the labels and split that it had. Return False for any other."""
    folder, origin, scene = model_file(run).parent, classifier.origin, sheet.open()
    index = find_own_scene(origin, scene)
    if index is None:
        return False
    not_found = InputError(
        f"{run}: the split that it was trained with cannot be found. Use its own run folder, "
        "whole, or pass --data and --labels."
    )
    if (folder / SPLIT).is_file() and (folder / LABELS).is_file():
        suffix = f"-{index}" if origin.scenes else ""
        labels = read_array(folder / LABELS, f"labels{suffix}")
        sides = [read_array(folder / SPLIT, f"{side}{suffix}") for side in SIDES]
        if any(array.shape != scene.shape[:2] for array in (labels, *sides)):
            raise not_found
        sheet.adopt(replace(scene, labels=labels), Split(*sides))
    elif origin.scenes:
        raise not_found
    else:
        _draw_split_again(sheet, run, classifier)
    trained = origin.list_parts()[index].training_pixels
    if not np.array_equal(sheet.list_known_pixels(classifier.class_ids), trained):
        raise not_found
    sheet.grid = replace(sheet.grid, class_names=classifier.class_names)
    return True


def _draw_split_again(sheet: Sheet, run: StrPath, classifier: SceneClassifier) -> None:
    config = classifier.config
    saved = {key: config[key] for key in ("format_version", "data", "preprocess")}
    settings = settings_from(DataSettings, "data", saved_sections(saved, run)["data"])
    if not settings.has_mask:
        sheet.labels = ReopenedScene.reopen(classifier, {}, with_labels=True).labels
    settings.divide_scenes([sheet], config["train"]["seed"], classifier.input_shape[1])


def _keep_labels(sheets: Sequence[Sheet], classifier: SceneClassifier, flags: Flags) -> bool:
    """Whether these copies of the run's scenes come with the run's labels, or with none."""
    if not settings_from(DataSettings, "data", classifier.config["data"]).has_mask:
        with suppress(InputError), without_notices():
            _, given = _open_sheets(classifier, flags, with_labels=True)
            return all(
                np.all(match_class_ids(new.open(), classifier).labels == old.labels)
                for new, old in zip(given, sheets, strict=True)
                if new.class_ids
            )
    notice("This is the cube that was trained on, so the run's test pixels are scored.")
    return True


def _leave_out_training(sheet: Sheet, run: StrPath, job: Job[SceneClassifier]) -> int:
    """Test the labelled pixels that the run never trained on. Return the number of the others."""
    classifier, origin = job.classifier, job.classifier.origin
    scene = match_class_ids(sheet.open(), classifier)
    matched = as_trained(classifier, scene, familiar_only=not job.allow_unfamiliar)
    labels = np.array(scene.labels)
    labelled, train = labels > 0, np.zeros(labels.shape, bool)
    own_pixels = find_own_pixels(origin, scene)
    if own_pixels is not None:
        rows, cols, classes = own_pixels.T
        train[rows, cols] = True
        labels[rows, cols] = np.array(classifier.class_ids)[classes]
    test = labelled & ~train
    if (own_pixels is None or origin.scenes) and not job.assume_unseen:
        if not len(origin.signatures):
            origin = ReopenedScene.sign_origin(run, classifier)
        learned = find_training_pixels(matched, classifier.used_bands, labelled, origin)
        test &= ~keep_valid(matched, learned)  # The others count as gaps.
    if unknown := np.setdiff1d(labels[test], classifier.class_ids).tolist():
        notice(f"The model never learned class ids {unknown}, so their pixels count as errors.")
    sheet.adopt(replace(scene, labels=labels), Split.without_validation(train, test))
    return int(labelled.sum() - test.sum())
