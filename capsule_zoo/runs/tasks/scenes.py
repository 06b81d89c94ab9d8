"""A scene as a task."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import Claim, Output, StrPath, atomic_path, user_path
from capsule_zoo.evaluation.audit import audit
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.registry.config import saved_sections
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import Job, SceneClassifier
from capsule_zoo.runs.folder import LABELS, MAP, SPLIT
from capsule_zoo.runs.layers import Layers, list_layer_outputs, needs_gauge, write_layers
from capsule_zoo.runs.mapping import as_trained, map_scene, network_tiles, refine_tiles
from capsule_zoo.runs.reopening import (
    Flags,
    find_inherited_pixels,
    find_own_pixels,
    find_own_scene,
    match_class_ids,
    read_array,
    reopen_data,
    require_same_numbering,
)
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.saved import model_file
from capsule_zoo.runs.tasks.interface import (
    Findings,
    Recipe,
    Task,
    optional_step,
    tell_of_inherited,
)
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.features.teacher import choose_unlabelled, teach_patches
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.legend import read_legend
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.masks import SIDES, Split, read_masks, save_split
from capsule_zoo.scenes.splits.split import SPATIAL, make_split
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.scenes.transfer.recognition import find_training_pixels, sign_pixels
from capsule_zoo.scenes.transfer.training_scene import (
    Sensor,
    TrainingScene,
    choose_landmarks,
    measure_covariance,
)
from capsule_zoo.scenes.trust.calibration import fit_gauge
from capsule_zoo.sources.fingerprints import cube_fingerprint, fingerprint
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.training.batches import Samples
from capsule_zoo.training.settings import TrainSettings

DEFAULT_SPLIT = "random:10%"


@dataclass(frozen=True)
class SceneRecipe(Recipe):
    preprocess: PreprocessSettings
    augment: AugmentSettings


@dataclass(frozen=True, eq=False)
class SceneTask(Task[SceneRecipe, SceneClassifier]):
    """The model's classes and its recipe come from the training side alone."""

    kind = "scene"
    data: Scene
    asked: Mask | None = None  # The pixels that evaluate was given. A new run maps them all.
    may_be_misnumbered: bool = False  # Its labels are bare ids, and the run's ids are made up.
    is_audited: bool = True  # Several scenes have one audit between them.

    @property
    def labels(self) -> NDArray[Any]:
        """The class id of each pixel, in a scene that was opened with them."""
        assert self.data.labels is not None
        return self.data.labels

    @property
    def class_ids(self) -> list[int]:
        """Those of the training and validation pixels."""
        return np.unique(self.labels[self.split.train | self.split.validation]).tolist()

    @property
    def fingerprint(self) -> str:
        validation = np.flatnonzero(self.split.validation)
        return self._cube_fingerprint + fingerprint([self._list_known_pixels(), validation])

    @property
    def test_fingerprint(self) -> str | None:
        test = self.split.test
        return fingerprint([np.flatnonzero(test), self.labels[test]]) if test.any() else None

    def divide(self, request: RunRequest, blueprint: Blueprint) -> Self:
        usual = blueprint.model.cls.preprocessing
        window = request.override(PreprocessSettings, "preprocess", usual).span
        task = self._draw_split(request.source.settings, request.train.seed, window)
        if len(task.class_ids) < 2:
            raise InputError(
                f"{self.data.source}: the training pixels hold {len(task.class_ids)} class, and a "
                "classifier needs two. Label some pixels of another, such as the background."
            )
        legend = request.source.settings.legend
        return task._adopt_legend(legend) if legend else task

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
        return preprocessor.fit(self.data, self.split.train, recipe.train.seed)

    def build_classifier(
        self, preprocessor: Preprocessor, blueprint: Blueprint, config: dict[str, Any]
    ) -> SceneClassifier:
        scene, window, ids = self.data, preprocessor.settings.window, self.class_ids
        network = blueprint.build((preprocessor.features, window, window), len(ids), training=True)
        origin = self.describe_origin(preprocessor, config["train"]["seed"])
        origin.ids_from_names = scene.ids_from_names
        origin.colours = [[key, *colour] for key, colour in scene.class_colours.items()]
        return SceneClassifier(preprocessor, network, ids, scene.class_names, config, origin)

    def describe_origin(self, preprocessor: Preprocessor, seed: int) -> TrainingScene:
        """Return what the model is to remember of the cube and its training pixels."""
        scene, train, pixels = self.data, self.split.train, self._list_known_pixels()
        return TrainingScene(
            sensor=Sensor.from_scene(scene),
            trained_on=self._cube_fingerprint,
            training_pixels=pixels,
            band_covariance=measure_covariance(scene, train, preprocessor.settings.inductive, seed),
            landmarks=choose_landmarks(scene, train),
            signatures=sign_pixels(scene, preprocessor.used.numpy(), pixels),
        )

    def cut_patches(
        self, classifier: SceneClassifier, recipe: SceneRecipe, side: Mask, with_unlabelled: bool
    ) -> ScenePatches:
        """Cut one side's patches, and maybe those of unlabelled pixels too."""
        unlabelled = (
            choose_unlabelled(self.data, side, recipe.train.seed) if with_unlabelled else None
        )
        scene = replace(self.data, labels=np.where(side, self.labels, 0))  # Hide all other labels.
        return ScenePatches(
            scene, classifier.preprocessor, side, classifier.class_ids, recipe.augment, unlabelled
        )

    def cut_samples(self, job: Job[SceneClassifier], recipe: SceneRecipe, side: Mask) -> Samples:
        classifier, seed = job.classifier, recipe.train.seed
        with_unlabelled = side is self.split.train and not recipe.preprocess.inductive
        patches = self.cut_patches(classifier, recipe, side, with_unlabelled)
        if recipe.augment.unlabelled and len(patches.places) > len(patches):
            lesson = teach_patches(patches, classifier.preprocessor, seed)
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
        save_split(folder / SPLIT, self.split)
        with atomic_path(folder / LABELS) as temporary:
            np.savez_compressed(temporary, labels=self.labels)

    def score(self, job: Job[SceneClassifier]) -> Findings:
        scene, config = self.data, job.classifier.config
        mapped = map_scene(job, scene, self.asked)
        if not job.world.is_main:
            return Findings()
        split = replace(self.split, test=self.split.test & (mapped.ids > 0))
        if job.classifier.earlier and not job.assume_unseen:
            inherited = split.test & self._find_inherited(job.classifier)
            tell_of_inherited(int(inherited.sum()))
            split = replace(split, test=split.test & ~inherited)
        truth = self.labels[split.test]
        metrics: dict[str, Any] = {"samples": self.sizes | {"test": len(truth)}, "test": None}
        for name, ids in (("test", mapped.ids), ("refined", mapped.refined)):
            if len(truth) and ids is not None:
                metrics[name] = score(truth, ids[split.test], scene.class_names)
        if len(truth):
            metrics["reliability"] = mapped.measure_reliability(split.test, truth)
        if len(truth) and self.may_be_misnumbered:
            require_same_numbering(metrics["test"], job.classifier)
        if len(truth) and split.train.any() and self.is_audited:
            job.progress("Auditing the split", 0, None)
            with optional_step("audit", metrics):
                metrics |= audit(
                    scene,
                    split,
                    mapped.ids,
                    window=job.classifier.input_shape[1],
                    inductive=config["preprocess"]["inductive"],
                    split_spec=self.split_name,
                    seed=config["train"]["seed"],
                )
        exhibits = {"scene": scene, "split": split, "predicted": mapped.ids}
        exhibits |= {"confidence": mapped.confidence, "refined": mapped.refined}
        exhibits |= {"unknown": mapped.unknown, "refined_confidence": mapped.refined_confidence}
        title = f"{config['model']['name']} on {Path(scene.source).name}"

        def draw_map(path: Path) -> None:
            from capsule_zoo.maps.figure import save_map_figure

            save_map_figure(
                path, mapped.ids, scene.class_names, title=title, colours=job.classifier.colours
            )

        has_data = mapped.ids[self.split.test if self.asked is None else self.asked] > 0
        scorable = int(has_data.sum())
        left_out = {"trained_on": scorable - len(truth), "no_data": has_data.size - scorable}
        return Findings(metrics, exhibits, {MAP: draw_map}, left_out)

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
    def reopen_for_test(cls, run: StrPath, job: Job[SceneClassifier], flags: Flags) -> Self:
        classifier = job.classifier
        task = cls.reopen(classifier, flags)
        is_own = task.was_learned_by(classifier)
        if is_own and flags.get("labels") is None and flags.get("labels_key") is None:
            task = task.restore_split(run, classifier)
            if flags.get("data") is None or not task._is_relabelled(classifier, flags):
                return replace(task, data=as_trained(classifier, task.data), asked=task.split.test)
        return cls.reopen(classifier, flags, with_labels=True).leave_out_training(run, job)

    def leave_out_training(self, run: StrPath, job: Job[SceneClassifier]) -> Self:
        """Make all labelled pixels that the run never trained on the test side."""
        cls, scene, classifier, origin = (
            type(self),
            self.data,
            job.classifier,
            job.classifier.origin,
        )
        own_pixels = find_own_pixels(origin, scene)
        may_be_misnumbered = origin.ids_from_names and not scene.class_names
        scene = match_class_ids(scene, classifier)
        scene = as_trained(classifier, scene, familiar_only=not job.allow_unfamiliar)
        labels = np.array(scene.labels, np.int64)
        labelled, train = labels > 0, np.zeros(labels.shape, bool)
        test = labelled.copy()
        if own_pixels is not None:
            rows, cols, classes = own_pixels.T
            train[rows, cols], test[rows, cols] = True, False
            labels[rows, cols] = np.array(classifier.class_ids)[classes]
        if (own_pixels is None or origin.scenes) and not job.assume_unseen:
            if not len(origin.signatures):
                origin = cls.sign_origin(run, classifier)
            test &= ~find_training_pixels(scene, classifier.used_bands, labelled, origin)
        if unknown := sorted(set(labels[test].tolist()) - set(classifier.class_ids)):
            notice(f"The model never learned class ids {unknown}, so their pixels count as errors.")
        split = Split(train, np.zeros_like(train), test)
        return cls(replace(scene, labels=labels), labelled, may_be_misnumbered, split=split)

    def was_learned_by(self, classifier: SceneClassifier) -> bool:
        return find_own_scene(classifier.origin, self.data) is not None

    @classmethod
    def sign_origin(cls, run: StrPath, classifier: SceneClassifier) -> TrainingScene:
        own, origin = cls.reopen_to_sign(run, classifier).data, classifier.origin
        signatures = sign_pixels(own, classifier.used_bands, origin.training_pixels)
        return replace(origin, sensor=Sensor.from_scene(own), signatures=signatures)

    def restore_split(self, run: StrPath, classifier: SceneClassifier) -> Self:
        folder, config = model_file(run).parent, classifier.config
        if classifier.origin.scenes:
            return self._restore_part(folder, classifier)
        if (folder / SPLIT).is_file() and (folder / LABELS).is_file():
            scene = replace(self.data, labels=read_array(folder / LABELS, "labels"))
            split, _ = read_masks(str(folder / SPLIT), scene, ReadOptions())
            task = replace(self, data=scene, split=split, split_name=config["data"]["split"])
        else:
            saved = {key: config[key] for key in ("format_version", "data", "preprocess")}
            settings = settings_from(DataSettings, "data", saved_sections(saved, run)["data"])
            task = self if settings.has_mask else self.reopen(classifier, {}, with_labels=True)
            task = task._draw_split(settings, config["train"]["seed"], classifier.input_shape[1])
        if not np.array_equal(task._list_known_pixels(), classifier.origin.training_pixels):
            raise InputError(
                f"{run}: the split found for it is not the one it was trained with. Use the whole "
                "run folder, or pass --data and --labels."
            )
        names = task.data.class_names | classifier.class_names
        return replace(task, data=replace(task.data, class_names=names))

    def sample_test_side(self, job: Job[SceneClassifier], most: int) -> Samples:
        chosen = self.split.test.copy()
        chosen[self.split.test] = np.random.default_rng(0).permutation(self.sizes["test"]) < most
        scene = replace(self.data, labels=chosen)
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

    @cached_property
    def _cube_fingerprint(self) -> str:
        return cube_fingerprint(self.data)

    def _list_known_pixels(self) -> NDArray[np.int64]:
        """Return the row, column and class index of each training and validation pixel."""
        known = self.split.train | self.split.validation
        classes = np.searchsorted(self.class_ids, self.labels[known])
        return np.column_stack([np.argwhere(known), classes]).astype(np.int64)

    def _draw_split(self, settings: DataSettings, seed: int, window: int) -> Self:
        name = settings.split or DEFAULT_SPLIT
        split, scene = make_split(
            name,
            self.data,
            seed=seed,
            window=window,
            validation=settings.validation,
            buffer=settings.buffer,
            options=settings.read_options,
        )
        return replace(self, data=scene, split=split, split_name=name)

    def _restore_part(self, folder: Path, classifier: SceneClassifier) -> Self:
        if not (folder / SPLIT).is_file():
            raise InputError(
                f"{folder}: has no {SPLIT}. Use the whole run folder, or pass --labels."
            )
        index = find_own_scene(classifier.origin, self.data)
        labels = read_array(folder / LABELS, f"labels-{index}")
        split = Split(*(read_array(folder / SPLIT, f"{side}-{index}") for side in SIDES))
        scene = replace(self.data, labels=labels, class_names=classifier.class_names)
        return replace(self, data=scene, split=split, split_name=classifier.config["data"]["split"])

    def _adopt_legend(self, legend: str) -> Self:
        return self._colour_classes(legend, set(np.unique(self.labels).tolist()))

    def _colour_classes(self, legend: str, present: set[int]) -> Self:
        scene, path = self.data, user_path(legend)
        ids = {*present, *scene.class_names} - {0}
        names, given = read_legend(
            path, ids, scene.class_names, ids_from_names=scene.ids_from_names
        )
        colours = scene.class_colours | given
        return replace(self, data=replace(scene, class_names=names, class_colours=colours))

    def _find_inherited(self, classifier: SceneClassifier) -> Mask:
        """Return the pixels that earlier runs learned; in a spatial split, all in their reach."""
        found = find_inherited_pixels(self.data, self.labels > 0, classifier.earlier)
        found &= ~(self.split.train | self.split.validation)
        name = str(classifier.config.get("data", {}).get("split")).lower()
        is_spatial = name.startswith(SPATIAL) and self.split.train.any()
        return maximum_filter(found, classifier.input_shape[1]) if is_spatial else found

    def _is_relabelled(self, classifier: SceneClassifier, flags: Flags) -> bool:
        """Whether this copy of the run's cube comes with other labels than the run's."""
        with suppress(InputError):
            if not settings_from(DataSettings, "data", classifier.config["data"]).has_mask:
                found = self.reopen(classifier, flags, with_labels=True)
                return not np.array_equal(found.labels, self.labels)
        notice("This is the cube that was trained on, so the run's test pixels are scored.")
        return False
