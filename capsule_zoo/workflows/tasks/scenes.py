"""Training and testing on a scene."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import atomic_path
from capsule_zoo._base.progress import Progress
from capsule_zoo.evaluation.audit import audit
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.maps import save_map_figure
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry.components import Component
from capsule_zoo.registry.config import Sections
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.mapping import SceneMap, map_scene
from capsule_zoo.runs.overlap import sign_pixels
from capsule_zoo.runs.saved import Classifier, Sensor
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.split import Split, make_split, save_split
from capsule_zoo.scenes.transfer.band_estimation import band_covariance
from capsule_zoo.scenes.transfer.familiarity import choose_landmarks
from capsule_zoo.sources.fingerprints import cube_fingerprint, fingerprint
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World
from capsule_zoo.workflows.tasks.interface import Findings, optional_step

DEFAULT_SPLIT = "random:10%"


class SceneTask:
    """A scene, split. The model's classes and its recipe come from the training side alone."""

    def __init__(
        self,
        scene: Scene,
        data: DataSettings,
        blueprint: Blueprint,
        sections: Sections,
        *,
        seed: int,
        refiner: Component | None = None,
    ) -> None:
        model, data = blueprint.model.cls, replace(data, split=data.split or DEFAULT_SPLIT)
        self.blueprint, self.seed = blueprint, seed
        self.refiner = refiner.build() if refiner else None
        preprocess = settings_from(
            PreprocessSettings, "preprocess", model.preprocessing, sections.get("preprocess", {})
        )
        self.preprocessor = Preprocessor(scene.shape[2], preprocess)
        split, scene = make_split(
            str(data.split),
            scene,
            seed=seed,
            window=preprocess.window + 2 * self.preprocessor.margin,
            validation=data.validation,
            buffer=data.buffer,
            options=data.read_options,
        )
        assert scene.labels is not None
        self.scene, self.split, self.labels = scene, split, scene.labels
        known = split.train | split.validation
        self.class_ids, indices = np.unique(self.labels[known], return_inverse=True)
        if len(self.class_ids) < 2:
            raise InputError(
                f"{scene.source}: the training pixels hold {len(self.class_ids)} class, and a "
                "classifier needs two. Label some pixels of another, such as the background."
            )
        self.pixels = np.column_stack([*np.nonzero(known), indices]).astype(np.int64)
        self.cube = cube_fingerprint(scene)
        self.fingerprint = self.cube + fingerprint(self.pixels, np.flatnonzero(split.validation))
        recipe = model.recipe(int(split.train.sum()), len(self.class_ids))
        self.settings: dict[str, Any] = {
            "data": data.anchored(),
            "preprocess": preprocess,
            "augment": settings_from(
                AugmentSettings,
                "augment",
                recipe.get("scene_augment", {}),
                sections.get("augment", {}),
            ),
            "train": settings_from(
                TrainSettings, "train", recipe.get("train", {}), sections.get("train", {})
            ),
        }

    def classifier(self, config: dict[str, Any]) -> Classifier:
        scene, side = self.scene, self.settings["preprocess"].window
        shape = (self.preprocessor.features, side, side)
        network = self.blueprint.build(shape, len(self.class_ids), training=True)
        self.preprocessor.fit(scene, self.split.train, self.seed)
        facts = (scene.wavelengths, scene.good_bands, scene.scale, scene.offset, scene.nodata)
        place = (scene.crs, scene.transform)
        classifier = Classifier(
            network,
            self.preprocessor,
            class_ids=self.class_ids.tolist(),
            class_names=scene.class_names,
            config=config,
            sensor=Sensor(scene.shape[2], *(np.asarray(fact).tolist() for fact in facts + place)),
            trained_on=self.cube,
            training_pixels=self.pixels,
            band_covariance=band_covariance(
                scene,
                self.split.train,
                inductive=self.settings["preprocess"].inductive,
                seed=self.seed,
            ),
            landmarks=choose_landmarks(scene, self.split.train),
        )
        classifier.signatures = sign_pixels(classifier, scene)
        return classifier

    def samples(self, classifier: Classifier, world: World) -> tuple[Samples, Samples | None]:
        def patches(mask: NDArray[np.bool_]) -> Samples:
            return ScenePatches(
                replace(self.scene, labels=np.where(mask, self.labels, 0)),
                self.preprocessor,
                self.settings["preprocess"],
                mask,
                classifier.class_ids,
                self.settings["augment"],
                world.device,
            )

        validation = self.split.validation
        return patches(self.split.train), patches(validation) if validation.any() else None

    def write_split(self, folder: Path) -> None:
        save_split(folder / files.SPLIT, self.split)
        with atomic_path(folder / files.LABELS) as temporary:
            np.savez_compressed(temporary, labels=self.labels)

    def test(
        self, classifier: Classifier, folder: Path, world: World, progress: Progress
    ) -> Findings:
        mapped = map_scene(classifier, self.scene, world, progress, refiner=self.refiner)
        if not world.is_main:
            return Findings()
        progress("Auditing the split", 0, None)
        metrics = scene_metrics(classifier, self.scene, self.split, mapped)
        title = f"{self.blueprint.model.name} on {Path(self.scene.source).name}"
        with optional_step(files.MAP, metrics):
            save_map_figure(folder / files.MAP, mapped.ids, self.scene.class_names, title=title)
        exhibits = {
            "scene": self.scene,
            "split": self.split,
            "predicted": mapped.ids,
            "confidence": mapped.confidence,
            "refined": mapped.refined,
        }
        return Findings(metrics, exhibits)


def scene_metrics(
    classifier: Classifier, scene: Scene, split: Split, mapped: SceneMap
) -> dict[str, Any]:
    """Score a map on the test pixels, with the audit if the scene has training pixels too."""
    assert scene.labels is not None
    sizes = {side: int(getattr(split, side).sum()) for side in ("train", "validation", "test")}
    if not sizes["test"]:
        return {"samples": sizes, "test": None}
    truth, config = scene.labels[split.test], classifier.config
    metrics = {"samples": sizes, "test": score(truth, mapped.ids[split.test], scene.class_names)}
    if mapped.refined is not None:
        metrics["refined"] = score(truth, mapped.refined[split.test], scene.class_names)
    if sizes["train"]:
        with optional_step("audit", metrics):
            metrics |= audit(
                scene,
                split,
                mapped.ids,
                window=classifier.input_shape[1],
                inductive=config["preprocess"]["inductive"],
                split_spec=config["data"]["split"],
                seed=config["train"]["seed"],
            )
    return metrics
