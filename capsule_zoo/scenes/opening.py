"""Opening a scene: from a path or a data set's name to a checked ``Scene``."""

import difflib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.registry import canonical, list_components, load_component
from capsule_zoo.registry.components import Component, resolve
from capsule_zoo.scenes.bands import drop_bands
from capsule_zoo.scenes.io.axes import USUAL, Order, choose_axes, orient_cube
from capsule_zoo.scenes.io.band_files import is_pattern, read_band_files
from capsule_zoo.scenes.io.fill import find_fill
from capsule_zoo.scenes.io.reader import ReadOptions, Variable, choose_cube, read_variables
from capsule_zoo.scenes.labels.classes import LabelMap
from capsule_zoo.scenes.labels.finding import LabelSource, find_labels, open_labels
from capsule_zoo.scenes.labels.points import find_own_options
from capsule_zoo.scenes.scene import Scene

# Two label maps that agree on this share of their common pixels number their classes alike.
_SAME_NUMBERING = 0.9


@dataclass(frozen=True)
class Opened:
    """A scene, and how it was read."""

    scene: Scene
    reader: str = "dataset"
    variables: dict[str, Variable] = field(default_factory=dict)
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
    known: Mapping[int, str] = {},
) -> Scene:
    """Open a file in any readable format, or a named data set. The cube stays on disk if it can.

    Args:
        source: A file, a folder or pattern of band files, the name of a data set, or a scene.
        options: Whatever the files leave open.
        data_dir: Where a named data set's files are, if not in the cache.
        need_labels: Refuse a scene that has no labelled pixel.
        with_labels: If false, labels are neither sought nor read.
        bands: How many bands a trained model expects, which may settle the order of axes.
        known: The classes that the answers in a file of ``sample`` refer to.
    """
    scene = open_and_explain(source, options, data_dir, with_labels, bands, known).scene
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
    known: Mapping[int, str] = {},
) -> Opened:
    """Do what ``open_scene`` does, and keep the choices that were made."""
    options = options or ReadOptions()
    if not with_labels:
        options = replace(options, labels=None, labels_key=None)
    labels = open_labels(user_path(options.labels)) if options.labels else None
    dataset = source if isinstance(source, Scene) else dataset_name(source)
    if dataset is None:
        opened, labels = _open_file(user_path(str(source)), options, labels, with_labels, bands)
    else:
        opened = _open_dataset(dataset, options, data_dir)
    scene = opened.scene if with_labels else replace(opened.scene, labels=None)
    scene = find_fill(drop_bands(scene, str(options.drop_bands)) if options.drop_bands else scene)
    if labels is None:
        return replace(opened, scene=scene)
    if labels.variables is None and (own := find_own_options(labels.path, options)):
        options, scene = own, replace(scene, class_names=dict(known or scene.class_names))
    scene = _attach_labels(scene, labels.read(scene, options, opened.axes))
    return replace(opened, scene=scene, labels_source=str(labels.path))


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
    nearest = difflib.get_close_matches(path.name, [p.name for p in path.parent.glob("*")] + names)
    raise InputError(
        f"{text}: no such file or data set. "
        + (f"Did you mean '{nearest[0]}'? " if nearest else "Check the name and the folder. ")
        + "`capsule-zoo list dataset` shows the data sets."
    )


def load_dataset(dataset: Component, name: str, data_dir: StrPath | None) -> Any:
    """Return a named data set's scene, or its images."""
    loaded = dataset.build(None if data_dir is None else user_path(data_dir)).load()
    return replace(loaded, source=name) if isinstance(loaded, Scene) else loaded


def _open_dataset(source: str | Scene, options: ReadOptions, data_dir: StrPath | None) -> Opened:
    if not isinstance(source, Scene):
        loaded = load_dataset(resolve("dataset", source), source, data_dir)
        if not isinstance(loaded, Scene):
            raise InputError(f"{source} is a set of images. Pass a cube or a scene's name.")
        source = loaded
    if options.cube_key or options.axes or (options.labels_key and not options.labels):
        raise InputError(
            f"{source.source} is a data set, whose layout is known. Leave out --cube-key, "
            "--labels-key and --axes, or pass the path of a file."
        )
    return Opened(source, labels_source=None if source.labels is None else source.source)


def _open_file(
    path: Path, options: ReadOptions, given: LabelSource | None, search: bool, bands: int | None
) -> tuple[Opened, LabelSource | None]:
    """Return the cube, and the labels that are ``given`` or else found in it or beside it."""
    is_split = path.is_dir() or is_pattern(path)
    reader, variables = ("band files", read_band_files(path)) if is_split else read_variables(path)
    key = choose_cube(path, variables, options.cube_key)
    own = LabelSource.beside(path, variables, key)
    labels = given or (find_labels(own, variables[key], options.labels_key) if search else None)
    shapes = (labels or own).list_grids(options.labels_key).values()
    order = choose_axes(path, variables[key], options.axes, shapes, bands)
    scene = orient_cube(path, variables[key], order)
    if given and scene.class_names and "labels" in own.list_grids():
        with suppress(InputError):  # These labels only tell whether their names carry over.
            scene = replace(scene, labels=own.read(scene, ReadOptions(labels_key="labels")).ids)
    return Opened(scene, reader, variables, key, order), labels


def _attach_labels(scene: Scene, found: LabelMap) -> Scene:
    names = found.names or scene.class_names
    if scene.labels is not None and not found.names:
        agrees = (scene.labels == found.ids)[(scene.labels > 0) & (found.ids > 0)]
        names = names if agrees.size and agrees.mean() >= _SAME_NUMBERING else {}
    scene = replace(scene, labels=found.ids, class_names=names, class_colours=found.colours)
    return replace(scene, ids_from_names=found.ids_from_names)
