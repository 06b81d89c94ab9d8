"""Finding a saved run's own data again, or other data for its model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo._base.files import list_paths, user_path
from capsule_zoo.images import ImageData
from capsule_zoo.registry.config import merge, same_source
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.runs.request import sections_from_flags
from capsule_zoo.scenes.labels.classes import fold_name
from capsule_zoo.scenes.labels.joining import renumber
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import Mask
from capsule_zoo.scenes.transfer.recognition import (
    find_training_pixels,
)
from capsule_zoo.scenes.transfer.resampling import MixedCube
from capsule_zoo.scenes.transfer.training_scene import TrainingScene
from capsule_zoo.sources.fingerprints import cube_fingerprint, is_fingerprint_of
from capsule_zoo.sources.memory import IN_MEMORY, is_in_memory, open_in_memory, open_unlabelled
from capsule_zoo.sources.opening import DataSettings, Source

Flags = Mapping[str, Any]
"""``data``, and the options that say how it is read."""


def find_source(classifier: Classifier, flags: Flags) -> Source:
    """Return what ``flags`` name, or else the run's data. Its own is read as it was in training."""
    if is_in_memory(flags.get("data")):
        given = sections_from_flags({**flags, "data": IN_MEMORY}, reading_only=True)["data"]
        values, channels = flags["data"], classifier.input_shape[0]
        if isinstance(values, np.ndarray | Tensor):
            held = open_unlabelled(values, isinstance(classifier.origin, TrainingScene), channels)
        else:
            held = open_in_memory(values, channels=channels)
        return Source(settings_from(DataSettings, "data", given), in_memory=held)
    own, asked = classifier.config.get("data", {}), sections_from_flags(flags, reading_only=True)
    named = asked.get("data", {}).get("source")
    if named is None and not own:
        raise InputError("This model was built but not trained, so it has no data. Pass --data.")
    if named is not None and isinstance(own.get("source"), list):
        own = _narrow(own, settings_from(DataSettings, "data", asked["data"]))
        named = asked["data"]["source"] = own["source"] if own else named
    is_own = named is None or (own and same_source(named, own["source"]))
    data = merge({"data": own}, asked)["data"] if is_own else asked["data"]
    settings = settings_from(DataSettings, "data", data)
    with _advising_if(named is None):
        return Source.resolve(settings, classifier.config.get("dataset", {}) if is_own else {})


def _narrow(own: Mapping[str, Any], asked: DataSettings) -> dict[str, Any]:
    """Return a run's section for just the scenes that are asked for; nothing if one is not its."""
    with without_notices():
        named = list_paths(asked.expanded().source)
    places = {user_path(scene).resolve(): index for index, scene in enumerate(own["source"])}
    indices = [places.get(user_path(scene).resolve(), -1) for scene in named]
    lists = {key: own[key] for key in ("source", "labels") if isinstance(own[key], list)}
    chosen = {key: [paths[index] for index in indices] for key, paths in lists.items()}
    return {} if -1 in indices else {**own, **chosen}


@contextmanager
def _advising_if(is_own: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not is_own:
            raise
        raise InputError(f"{error} If the run's data has moved, pass it to --data.") from error


def find_own_scene(origin: TrainingScene, scene: Scene) -> int | None:
    """Return which of a run's scenes this is, if any. One of several may have been converted."""
    if not origin.scenes:
        return 0 if is_fingerprint_of(origin.trained_on, scene) else None
    while isinstance(scene.cube, MixedCube):
        scene = scene.cube.scene
    cubes = {each["trained_on"]: index for index, each in enumerate(origin.scenes)}
    return cubes.get(cube_fingerprint(scene))


def find_own_pixels(origin: TrainingScene, scene: Scene) -> NDArray[np.int64] | None:
    """Return the ``training_pixels`` of this very cube; None if it was not trained on."""
    index = find_own_scene(origin, scene)
    pixels = None if index is None else origin.list_parts()[index].training_pixels
    return pixels if pixels is not None and len(pixels) else None


def find_inherited_pixels(scene: Scene, asked: Mask, earlier: Sequence[TrainingScene]) -> Mask:
    """Return the ``asked`` pixels that any of these runs learned from, in this cube or another."""
    found = np.zeros_like(asked)
    for origin in earlier:
        own, used = find_own_pixels(origin, scene), origin.band_covariance.diagonal() > 0
        # The grain is read in wide groups of bands, which need not be quite the same.
        bands = used if scene.shape[2] == len(used) else scene.usable_bands
        if own is not None:
            found[own[:, 0], own[:, 1]] = True
        if own is None or origin.scenes:
            found |= find_training_pixels(scene, bands, asked, origin)
    return found & asked


def reopen_data(classifier: Classifier, flags: Flags, **how: Any) -> Scene | ImageData:
    """Open the data that ``flags`` name, or else the run's own, which must be unchanged.

    ``how`` holds the arguments of ``Source.open``. Of several own scenes, the most tested opens.
    """
    source, is_own = find_source(classifier, flags), flags.get("data") is None
    trained_on = classifier.origin.trained_on
    if is_own and source.is_several and isinstance(classifier.origin, TrainingScene):
        pairs = zip(source.list_scenes().values(), classifier.origin.scenes, strict=True)
        settings, record = max(pairs, key=lambda pair: (pair[1]["test"], pair[1]["pixels"]))
        notice(f"Of the run's scenes, {record['name']} is used; --data names another.")
        source, trained_on = Source(settings), record["trained_on"]
    with _advising_if(is_own and not (how.get("with_labels") and flags.get("labels"))):
        found = source.open(**how)
    if is_own and not is_fingerprint_of(trained_on, found):
        raise InputError(
            f"{found.source}: is not the data that this run was trained on; it has changed since. "
            "Pass it to --data to use it anyway."
        )
    return found


def read_array(path: Path, name: str) -> NDArray[Any]:
    """Return one array of a run's ``.npz`` file."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
        raise InputError(f"{path}: is damaged ({error}). Copy it again from its run.") from error


def match_class_ids(scene: Scene, classifier: Classifier) -> Scene:
    """Renumber classes by name: ids that were made from names differ from file to file."""
    assert scene.labels is not None
    known = classifier.class_names
    if scene.ids_from_names and not known:
        examples = ", ".join(list(scene.class_names.values())[:3])
        raise InputError(
            f"{scene.source}: its labels give only class names (like {examples}), and the run "
            f"knows only ids {list(classifier.class_ids)}, so nothing links them. Add a column "
            "with each class's id."
        )
    by_name = {fold_name(name): key for key, name in known.items()}
    spare = max(*classifier.class_ids, *known, *scene.class_names, int(scene.labels.max())) + 1
    moves = {
        key: by_name.get(fold_name(name), spare + offset if key in known else key)
        for offset, (key, name) in enumerate(scene.class_names.items())
    }
    if all(old == new for old, new in moves.items()) or len(by_name) < len(known):
        return replace(scene, class_names=scene.class_names | known)
    notice("The labels' classes differ from the run's, so they are matched by name.")
    labels = renumber(scene.labels, {key: key for key in np.unique(scene.labels).tolist()} | moves)
    names = {moves[key]: name for key, name in scene.class_names.items()} | known
    return replace(scene, labels=labels, class_names=names)
