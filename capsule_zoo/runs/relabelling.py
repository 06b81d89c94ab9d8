"""Giving other labels the class ids of a saved run."""

from dataclasses import replace

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.scenes.scene import Scene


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
