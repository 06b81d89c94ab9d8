"""Opening a scene: from a path or a data set's name to a checked ``Scene``."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.registry import canonical, list_components, load_component
from capsule_zoo.scenes.bands import drop_bands
from capsule_zoo.scenes.io.axes import USUAL, Order, oriented, settle_axes, stored_like
from capsule_zoo.scenes.io.band_files import is_pattern, read_band_files
from capsule_zoo.scenes.io.fill import survey
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.io.variables import choose_cube, read_variables
from capsule_zoo.scenes.labels.classes import LabelMap
from capsule_zoo.scenes.labels.finding import LabelSource, find_siblings
from capsule_zoo.scenes.scene import Scene

# Two label maps that agree on this share of their common pixels number their classes alike.
_SAME_NUMBERING = 0.9


@dataclass(frozen=True)
class Opened:
    """A scene, and how it was read."""

    scene: Scene
    reader: str
    variables: dict[str, Variable]
    cube_key: str | None = None
    axes: Order = USUAL
    labels_source: str | None = None


def open_scene(
    source: StrPath | Scene,
    options: ReadOptions | None = None,
    *,
    data_dir: StrPath | None = None,
    need_labels: bool = False,
    with_labels: bool = True,
    bands: int | None = None,
    class_names: Mapping[int, str] | None = None,
) -> Scene:
    """Open a file in any readable format, or a named data set. The cube stays on disk if it can.

    Args:
        source: A file, a folder or pattern of band files, the name of a data set, or a scene.
        options: Whatever the files leave open.
        data_dir: Where a named data set's files are, if not in the cache.
        need_labels: Refuse a scene that has no labelled pixel.
        with_labels: If false, labels are neither sought nor read.
        bands: How many bands a trained model expects, which may settle the order of axes.
        class_names: A trained model's classes, so that labels given by name get the same ids.
    """
    scene = open_and_explain(source, options, data_dir, with_labels, bands, class_names).scene
    if need_labels and scene.labels is None:
        raise InputError(
            f"{scene.source}: found no labels in it or beside it. Pass a label map, a table of "
            "points or polygons with --labels, or name an array of this file with --labels-key."
        )
    if need_labels and not np.any(scene.labels):
        raise InputError(
            f"{(options and options.labels) or scene.source}: every label is 0, which means "
            "unlabelled. Pass labels whose classes are numbered from 1 with --labels."
        )
    return scene


def open_and_explain(
    source: StrPath | Scene,
    options: ReadOptions | None = None,
    data_dir: StrPath | None = None,
    with_labels: bool = True,
    bands: int | None = None,
    class_names: Mapping[int, str] | None = None,
) -> Opened:
    """Do what ``open_scene`` does, and keep the choices that were made."""
    options = options or ReadOptions()
    if not with_labels:
        options = replace(options, labels=None, labels_key=None)
    given = LabelSource(user_path(options.labels)) if options.labels else None
    name = source if isinstance(source, Scene) else dataset_name(source)
    if name is None:
        path = user_path(str(source))
        opened = _open_file(path, options, given, with_labels, bands, class_names)
    else:
        opened = _as_loaded(name if isinstance(name, Scene) else _load(name, data_dir), options)
        if given is not None:
            opened = _labelled(opened, given, options, class_names)
    scene = opened.scene if with_labels else replace(opened.scene, labels=None)
    if options.drop_bands:
        scene = drop_bands(scene, str(options.drop_bands))
    return replace(opened, scene=survey(scene))


def dataset_name(source: StrPath) -> str | None:
    """Return the data set that ``source`` means, or None if it is a file.

    A data set may declare, as ``stands_in_for``, a file name that means it when that is missing.
    """
    text, names = os.fspath(source), list_components("dataset")
    path = user_path(text)
    is_named = canonical(text).rpartition(":")[2] in {name.rpartition(":")[2] for name in names}
    if (os.path.lexists(path) or is_pattern(path)) and not (path.is_dir() and is_named):
        return None
    if is_named:
        return canonical(text)
    name = canonical(path.stem)
    if name in names and getattr(load_component("dataset", name), "stands_in_for", None) == text:
        notice(f"There is no file {text} here, so the bundled data set '{name}' is used.")
        return name
    try:
        neighbours = [other.name for other in path.parent.iterdir()]
    except OSError:
        neighbours = []
    nearest = difflib.get_close_matches(path.name, neighbours + names, n=1)
    raise InputError(
        f"{text}: no such file or data set. "
        + (f"Did you mean '{nearest[0]}'? " if nearest else "Check the name and the folder. ")
        + "`capsule-zoo list dataset` shows the data sets."
    )


def _load(name: str, data_dir: StrPath | None) -> Scene:
    scene = load_component("dataset", name)(None if data_dir is None else Path(data_dir)).load()
    if not isinstance(scene, Scene):
        raise InputError(f"{name} is a set of images, not a scene. Pass a cube or a scene's name.")
    return replace(scene, source=name)


def _as_loaded(scene: Scene, options: ReadOptions) -> Opened:
    if options.cube_key or options.axes or (options.labels_key and not options.labels):
        raise InputError(
            f"{scene.source} is a data set, whose layout is known. Leave out --cube-key, "
            "--labels-key and --axes, or pass the path of a file."
        )
    source = None if scene.labels is None else scene.source
    return Opened(scene, "dataset", {}, labels_source=source)


def _open_file(
    path: Path,
    options: ReadOptions,
    given: LabelSource | None,
    with_labels: bool,
    bands: int | None,
    class_names: Mapping[int, str] | None,
) -> Opened:
    if path.is_dir() or is_pattern(path):
        reader, variables = "band files", {"bands": read_band_files(path)}
    else:
        reader, variables = read_variables(path)
    key = choose_cube(path, variables, options.cube_key)
    others = {n: stored_like(variables[key], found) for n, found in variables.items() if n != key}
    own = LabelSource(path, others)
    shapes = [*(given.grids(options.labels_key) if given else own.grids()).values()]
    sibling, has_own = None, own.may_label(variables[key])
    if with_labels and given is None and not has_own:
        sibling = _sibling(path)
        shapes = [*sibling.grids(options.labels_key).values()] if sibling else shapes
    order = settle_axes(path, variables[key], options.axes, shapes, bands)
    opened = Opened(oriented(path, variables[key], order), reader, variables, key, order)
    if not with_labels:
        return opened
    if given is not None and opened.scene.class_names and "labels" in own.grids():
        opened = _own_labels_if_sound(opened, own)
    opened = _labelled(opened, given or sibling or own, options, class_names)
    if has_own and opened.labels_source is None and (sibling := _sibling(path)):
        opened = _labelled(opened, sibling, options, class_names)
    return opened


def _own_labels_if_sound(opened: Opened, own: LabelSource) -> Opened:
    """Labels that are about to be replaced only tell whether their names carry over."""
    try:
        return _labelled(opened, own, ReadOptions(labels_key="labels"), None)
    except InputError:
        return opened


def _sibling(path: Path) -> LabelSource | None:
    found = find_siblings(path)
    if len(found) > 1:
        notice(
            f"{path}: {', '.join(other.name for other in found)} could each hold its labels, so "
            f"none is used. Choose one, for example --labels {found[0]}."
        )
    if len(found) != 1:
        return None
    notice(f"{path}: its labels are taken from {found[0].name} beside it; --labels changes that.")
    return LabelSource(found[0])


def _labelled(
    opened: Opened, source: LabelSource, options: ReadOptions, known: Mapping[int, str] | None
) -> Opened:
    scene = opened.scene
    naming = replace(scene, class_names=dict(known or scene.class_names))
    labels = source.read(naming, options, opened.axes)
    if labels is None:
        return opened
    names = labels.names or (scene.class_names if _same_numbering(scene, labels) else {})
    scene = replace(
        scene, labels=labels.ids, class_names=names, ids_from_names=labels.ids_from_names
    )
    return replace(opened, scene=scene, labels_source=str(source.path))


def _same_numbering(scene: Scene, labels: LabelMap) -> bool:
    if scene.labels is None:
        return True
    both = (scene.labels > 0) & (labels.ids > 0)
    return bool(both.any() and (scene.labels == labels.ids)[both].mean() >= _SAME_NUMBERING)
