"""``evaluate``: test a saved run, never on the samples that it learned from."""

from dataclasses import replace
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.registry.components import Spec, resolve
from capsule_zoo.runs.mapping import as_trained, map_scene
from capsule_zoo.runs.overlap import find_training_pixels, sign_images
from capsule_zoo.runs.reopening import (
    held_out_images,
    own_split,
    recover_signatures,
    reopen,
    was_trained_on,
)
from capsule_zoo.runs.saved import Classifier, load
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.split import Split
from capsule_zoo.training.devices import choose_device
from capsule_zoo.training.world import World
from capsule_zoo.workflows.tasks.images import image_findings
from capsule_zoo.workflows.tasks.scenes import scene_metrics


def evaluate(
    run: StrPath,
    data: StrPath | None = None,
    *,
    refiner: Spec | None = None,
    allow_unfamiliar: bool = False,
    assume_unseen: bool = False,
    device: str = "auto",
    backend: str = "auto",
    progress: Progress = silent,
    **flags: Any,
) -> dict[str, Any]:
    """Return the figures of metrics.json for the run's own test set, or for ``data``.

    Nothing is written. ``left_out`` counts the labelled samples that are not scored.

    Args:
        allow_unfamiliar: Score a scene even if its spectra lie far from the training scene's.
        assume_unseen: Do not look for training samples in ``data``.
        flags: Options that say how data is read, such as ``labels`` and ``data_dir``.
    """
    world = World(choose_device(device))
    classifier = load(run, device=device, backend=backend)
    chosen = resolve("refiner", refiner).build() if refiner is not None else None
    relabelled = any(flags.get(name) is not None for name in ("labels", "labels_key"))
    found = reopen(classifier, {"data": data, **flags}, with_labels=classifier.sensor is None)
    seen = was_trained_on(classifier, found)
    if seen or assume_unseen:
        classifier.signatures = None
    else:
        recover_signatures(run, classifier)
    if isinstance(found, ImageData):
        if chosen is not None:
            raise InputError(f"{found.source}: holds images, and refiners need a scene. Drop it.")
        tests, repeated = _drop_training_images(classifier, held_out_images(run, classifier, found))
        metrics = image_findings(classifier, tests, world, progress).metrics
        metrics["left_out"] = {"trained_on": repeated, "no_data": 0}
    else:
        if seen and not relabelled:
            split, scene = own_split(run, classifier, found)
            scene, repeated = as_trained(classifier, scene), 0
            if data is not None:
                notice("This is the cube that was trained on, so the run's test pixels are scored.")
        else:
            labelled = reopen(classifier, {"data": data, **flags}, with_labels=True)
            assert isinstance(labelled, Scene)
            scene = _with_model_ids(classifier, labelled)
            scene = as_trained(classifier, scene, familiar_only=not allow_unfamiliar)
            split, scene, repeated = _every_other_label(classifier, scene, seen=seen)
        mapped = map_scene(classifier, scene, world, progress, refiner=chosen, only=split.test)
        scored = split.test & (mapped.ids > 0)
        metrics = scene_metrics(classifier, scene, replace(split, test=scored), mapped)
        no_data = int(split.test.sum() - scored.sum())
        metrics["left_out"] = {"trained_on": repeated, "no_data": no_data}
    if metrics["test"] is None:
        raise InputError(
            f"{run}: there is nothing to test on in {found.source}, as no labelled sample both has "
            "data and was held out of training. Pass other labelled data to --data or --labels."
        )
    return {"model": classifier.config["model"]["name"], "data": found.source, **metrics}


def _drop_training_images(
    classifier: Classifier, tests: dict[str, ImageSet]
) -> tuple[dict[str, ImageSet], int]:
    """Return the test sets without copies of training images, and how many those were."""
    known = classifier.signatures
    if known is None:
        return tests, 0
    kept = {name: s.subset(~np.isin(sign_images(s), known)) for name, s in tests.items()}
    return kept, sum(len(tests[name]) - len(kept[name]) for name in tests)


def _every_other_label(
    classifier: Classifier, scene: Scene, *, seen: bool
) -> tuple[Split, Scene, int]:
    """Test on all labelled pixels but those that were trained on, which are counted."""
    labels, train = np.array(scene.labels, np.int64), np.zeros(scene.shape[:2], bool)
    labelled = labels > 0
    if seen and classifier.training_pixels is not None:
        rows, cols, classes = classifier.training_pixels.T
        train[rows, cols], labels[rows, cols] = True, np.array(classifier.class_ids)[classes]
    test = labelled & ~train & ~find_training_pixels(classifier, scene, labelled)
    if unknown := sorted(set(np.unique(labels[test]).tolist()) - set(classifier.class_ids)):
        notice(f"The model never learned class ids {unknown}, so their pixels count as errors.")
    repeated = int(labelled.sum() - test.sum())
    return Split(train, np.zeros_like(train), test), replace(scene, labels=labels), repeated


def _with_model_ids(classifier: Classifier, scene: Scene) -> Scene:
    """Renumber classes by name: ids that were made from names differ from file to file."""
    assert scene.labels is not None
    known = classifier.class_names
    if scene.ids_from_names and not known:
        names = ", ".join(list(scene.class_names.values())[:3])
        raise InputError(
            f"{scene.source}: its labels give only class names (such as {names}), and the run "
            f"knows only ids {list(classifier.class_ids)}, so nothing links them. Add a column "
            "with each class's id."
        )
    by_name = {name.casefold(): key for key, name in known.items()}
    spare = max(*classifier.class_ids, *known, *scene.class_names, int(scene.labels.max())) + 1
    moves = {
        key: by_name.get(name.casefold(), spare + offset if key in known else key)
        for offset, (key, name) in enumerate(scene.class_names.items())
    }
    if all(old == new for old, new in moves.items()) or len(by_name) < len(known):
        return replace(scene, class_names=scene.class_names | known)
    notice(f"{scene.source}: its classes differ from the run's, so they are matched by name.")
    labels = np.array(scene.labels, np.int64)
    for old, new in moves.items():
        labels[scene.labels == old] = new
    names = {moves[key]: name for key, name in scene.class_names.items()} | known
    return replace(scene, labels=labels, class_names=names)
