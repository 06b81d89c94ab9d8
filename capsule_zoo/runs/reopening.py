"""Finding a saved run's own data again, or other data for its model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.registry.config import Sections, merge, same_source
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.flags import sections_from_flags
from capsule_zoo.runs.overlap import sign_images, sign_pixels
from capsule_zoo.runs.saved import Classifier, model_file
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.split import Split, load_split, make_split, split_indices
from capsule_zoo.sources.fingerprints import (
    fingerprint,
    images_fingerprint,
    is_same_cube,
    is_same_data,
)
from capsule_zoo.sources.opening import DataSettings, open_data
from capsule_zoo.workflows.tasks.images import require_fitting_images


def reopen(
    classifier: Classifier, flags: Mapping[str, Any], *, with_labels: bool
) -> Scene | ImageData:
    """Open the data that ``flags`` name, or else the run's own, which must be unchanged."""
    asked = sections_from_flags(flags, reading_only=True)
    source = asked.get("data", {}).get("source")
    own: Sections = {k: classifier.config[k] for k in ("data", "dataset") if k in classifier.config}
    if source is None and not own:
        raise InputError("This model was built but not trained, so it has no data. Pass --data.")
    is_own = source is None or (own and same_source(source, own["data"]["source"]))
    sections = merge(own, asked) if is_own else asked
    if is_own and "dataset" in own:
        sections["dataset"] = own["dataset"]
    settings = settings_from(DataSettings, "data", sections["data"])
    bands = classifier.sensor.bands if classifier.sensor else None
    # Images carry their labels in their layout, and the run's own are always known by them.
    labelled = with_labels or (bands is None and source is None)
    try:
        found, _ = open_data(
            settings,
            sections,
            with_labels=labelled,
            bands=bands,
            channels=classifier.input_shape[0],
            image_size=own.get("data", {}).get("image_size"),
        )
    except InputError as error:
        if source is not None:
            raise
        raise InputError(f"{error} If the run's data has moved, pass it to --data.") from error
    if isinstance(found, ImageData):
        require_fitting_images(classifier, found)
    if source is None and not was_trained_on(classifier, found):
        raise InputError(
            f"{found.source}: is not the data that this run was trained on; it has changed since. "
            "Pass it to --data to use it anyway."
        )
    return found


def was_trained_on(classifier: Classifier, data: Scene | ImageData) -> bool:
    """Whether this is the cube or set of images that the model learned from."""
    if isinstance(data, Scene):
        return is_same_cube(classifier.trained_on, data)
    return is_same_data(classifier.trained_on, images_fingerprint(data.train))


def own_split(run: StrPath, classifier: Classifier, scene: Scene) -> tuple[Split, Scene]:
    """Return the run's split, and its cube with the labels that the run used."""
    folder = model_file(run).parent
    if (folder / files.SPLIT).is_file() and (folder / files.LABELS).is_file():
        split = load_split(folder / files.SPLIT)
        scene = replace(scene, labels=_read_arrays(folder / files.LABELS, "labels")[0])
    else:
        data = settings_from(DataSettings, "data", classifier.config["data"])
        if scene.labels is None and not str(data.split).startswith("mask:"):
            labelled = reopen(classifier, {}, with_labels=True)
            assert isinstance(labelled, Scene)
            scene = labelled
        split, scene = make_split(
            str(data.split),
            scene,
            seed=classifier.config["train"]["seed"],
            window=classifier.input_shape[1],
            validation=data.validation,
            buffer=data.buffer,
            options=data.read_options,
        )
    assert classifier.training_pixels is not None
    known = np.argwhere(split.train | split.validation)
    if not np.array_equal(known, classifier.training_pixels[:, :2]):
        raise InputError(
            f"{run}: the split found for it is not the one it was trained with. Use the whole run "
            "folder, or pass --data and --labels."
        )
    names = scene.class_names | classifier.class_names
    return split, replace(scene, class_names=names)


def held_out_images(run: StrPath, classifier: Classifier, images: ImageData) -> dict[str, ImageSet]:
    """Return the source's test sets, else those of its images that the run did not train on."""
    seen = was_trained_on(classifier, images)
    images = images.for_classes(classifier.class_ids, classifier.class_names)
    if images.tests or not seen:
        return images.tests or {"test": images.train}
    return {"test": images.train.subset(_held_out_indices(run, classifier, images))}


def _held_out_indices(run: StrPath, classifier: Classifier, images: ImageData) -> NDArray[Any]:
    data, seed = classifier.config["data"], classifier.config["train"]["seed"]
    indices = split_indices(
        data["split"], images.train.labels, seed=seed, validation=data["validation"]
    )
    test, path = indices[2], model_file(run).parent / files.SPLIT
    # Another NumPy may draw another split from the seed, and the folder's may be another run's.
    if fingerprint(np.sort(test)) != classifier.held_out and path.is_file():
        test = np.flatnonzero(_read_arrays(path, "test")[0])
    if fingerprint(np.sort(test)) != classifier.held_out:
        raise InputError(f"{run}: its test images cannot be told. Use its own run folder, whole.")
    return test


def recover_signatures(run: StrPath, classifier: Classifier) -> None:
    """Give a format 1 run the signatures that it did not store, from its own data."""
    if classifier.signatures is not None or classifier.trained_on is None:
        return
    try:
        own = reopen(classifier, {}, with_labels=False)
    except InputError as error:
        raise InputError(
            f"{run}: its training samples cannot be told from others, as this older run needs its "
            f"own data for that, and {classifier.config['data']['source']} is gone or has changed. "
            "Put that back, or add --assume-unseen if none of these samples was trained on."
        ) from error
    if isinstance(own, Scene):
        assert classifier.sensor is not None
        classifier.sensor = replace(classifier.sensor, crs=own.crs, transform=own.transform)
        classifier.signatures = sign_pixels(classifier, own)
    else:
        classifier.signatures = np.delete(
            sign_images(own.train), _held_out_indices(run, classifier, own)
        )


def _read_arrays(path: Path, *names: str) -> list[Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return [archive[name] for name in names]
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
        raise InputError(f"{path}: is damaged ({error}). Copy it again from its run.") from error
