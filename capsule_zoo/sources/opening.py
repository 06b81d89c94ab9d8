"""From ``--data`` to a scene or a set of images."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, list_paths, name_paths, user_path
from capsule_zoo.images import ImageData
from capsule_zoo.images.opening import is_image_source, open_images
from capsule_zoo.registry.components import Component, resolve
from capsule_zoo.scenes.io.band_files import is_pattern
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.joining import join_labels
from capsule_zoo.scenes.opening import dataset_name, load_dataset, open_scene
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.pixels import divide_scenes
from capsule_zoo.scenes.splits.sheets import Sheet
from capsule_zoo.sources.memory import IN_MEMORY
from capsule_zoo.sources.several import list_labels, list_scenes, name_scenes, pair_labels


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReadOptions):
    """The ``data`` section of a config: which data, how it is read, and how it is split.

    Args:
        labels: A label file in place of the scene's own, or a list: one for each scene, or any
            number for one scene.
        source: A file, a folder, a pattern or a data set's name; or a list of scenes.
        directory: Where a named data set's files are, if not in the cache.
        split: How labelled samples are divided into training and test.
        validation: The share of the training side to keep for validation, such as "10%".
        buffer: The gap in pixels of ``blocks:`` and ``scenes:``; the model's reach by default.
        legend: A table or QGIS style with the classes' colours, in place of the label file's.
        image_size: The height and width to resize a folder's pictures to; one number for a square.
    """

    labels: str | tuple[str, ...] | None = None  # type: ignore[assignment]
    source: str | tuple[str, ...] | None = None
    directory: str | None = None
    split: str | None = None
    validation: str | None = None
    buffer: int | None = None
    legend: str | None = None
    image_size: int | tuple[int, int] | None = None

    @property
    def read_options(self) -> ReadOptions:
        """The part that says how a scene's files are read."""
        return ReadOptions(**{f.name: getattr(self, f.name) for f in fields(ReadOptions)})

    @property
    def title(self) -> str:
        """What messages call the data."""
        return name_paths(self.source or "")

    def open_scene(self, source: StrPath | Scene, **how: Any) -> Scene:
        """Open one scene, and join its labels if they are in several files."""
        files = list_paths(self.labels) if how.get("with_labels", True) else []
        first, *later = (replace(self.read_options, labels=file) for file in files or (None,))
        how["data_dir"] = self.directory
        scene = open_scene(source, first, **how)
        for index, options in enumerate(later, 1):
            added = open_scene(source, options, known=scene.class_names, **how)
            scene = join_labels(name_paths(files[:index]), scene, files[index], added)
        return scene

    def divide_scenes(self, sheets: Sequence[Sheet], seed: int, window: int) -> str:
        """Give each sheet its split, and return the name of that."""
        name = self.split or "random:10%"
        divide_scenes(
            name,
            sheets,
            seed=seed,
            window=window,
            validation=self.validation,
            buffer=self.buffer,
            options=self.read_options,
        )
        return name

    def expanded(self) -> "DataSettings":
        """Return a copy that names each scene and label file; a tuple means several."""
        labels = list_labels(list_paths(self.labels))
        scenes = list_scenes(list_paths(self.source), labels, self.cube_key)
        return replace(self, source=_one_or_all(scenes), labels=_one_or_all(labels))

    @property
    def has_mask(self) -> bool:
        """Whether the split is read from files, which may bring the labels too."""
        return (self.split or "").lower().startswith("mask:")

    def anchored(self) -> "DataSettings":
        """Return a copy whose paths hold from any working directory."""
        split = self.split
        if split and self.has_mask:
            files = split[len("mask:") :]
            names = [files] if Path(files).exists() else files.split(",")
            split = "mask:" + ",".join(str(_absolute(name.strip())) for name in names)
        scenes = list_paths(self.source)
        if self.source != IN_MEMORY:
            scenes = [dataset_name(name) or str(_absolute(name)) for name in scenes]
        labels = [str(_absolute(name)) for name in list_paths(self.labels)]
        paths = replace(self, source=_one_or_all(scenes), labels=_one_or_all(labels), split=split)
        return replace(paths, directory=_absolute(self.directory), legend=_absolute(self.legend))


@dataclass(frozen=True)
class Source:
    """Where data comes from: files, a named data set, or the program's memory."""

    settings: DataSettings
    dataset: Component | None = None
    in_memory: Scene | ImageData | None = None

    @classmethod
    def resolve(cls, settings: DataSettings, dataset_section: Mapping[str, Any]) -> "Source":
        """Find out which it is, and refuse the options of the other."""
        if settings.source == IN_MEMORY:
            raise InputError(
                "This run's data was passed from Python, and is not kept. Pass it again, as data."
            )
        settings = settings.expanded() if settings.source else settings
        source = settings.source
        if not source:
            raise InputError("--data is empty. Give a file, a folder or a data set's name.")
        name = dataset_name(source) if isinstance(source, str) else None
        if name is None or not isinstance(source, str):
            if settings.directory or dataset_section:
                option = "--data-dir" if settings.directory else "dataset.*"
                raise InputError(
                    f"{settings.title}: is a path, and {option} is for named data sets."
                )
            return cls(settings)
        if "name" not in dataset_section and not settings.directory and is_image_source(source):
            raise InputError(
                f"'{source}' is both a data set and a folder of pictures. Write ./{source} for "
                f"the folder, or add --set dataset.name={name} for the data set."
            )
        saved = registry.canonical(str(dataset_section.get("name", "")))
        qualified = saved if name == saved.rpartition(":")[2] else name
        dataset = resolve("dataset", {**dataset_section, "name": qualified})
        return cls(replace(settings, source=name), dataset)

    @property
    def is_several(self) -> bool:
        """Whether it is several scenes."""
        return isinstance(self.settings.source, tuple)

    def list_scenes(self) -> dict[str, DataSettings]:
        """Return the settings of each of several scenes by its name."""
        settings, scenes = self.settings, list_paths(self.settings.source)
        labels = pair_labels(scenes, list_paths(settings.labels))
        each = zip(name_scenes(scenes), scenes, labels, strict=True)
        return {name: replace(settings, source=scene, labels=own) for name, scene, own in each}

    def require_one(self) -> None:
        """Refuse several scenes."""
        if self.is_several:
            raise InputError(
                f"{self.settings.title}: are several scenes, and this works on one at a time. "
                "Name one with --data."
            )

    def open(
        self,
        *,
        with_labels: bool = True,
        bands: int | None = None,
        channels: int | None = None,
        size: tuple[int, int] | None = None,
    ) -> Scene | ImageData:
        """Return the data. ``bands``, ``channels`` and ``size`` are a trained model's."""
        self.require_one()
        settings, source = self.settings, str(self.settings.source)
        need_labels = with_labels and not settings.has_mask
        path = user_path(source)
        found: Scene | ImageData | Path = path
        if self.in_memory is not None:
            found = self.in_memory
            if with_labels and isinstance(found, ImageData) and not found.class_ids:
                raise InputError("These images have no labels. Pass the pair (images, labels).")
        elif self.dataset is None and (is_image_source(path) or (channels and path.is_dir())):
            side = size or settings.image_size
            found = open_images(path, need_labels=with_labels, channels=channels, size=side)
        elif settings.image_size is not None:
            raise InputError(f"{source}: is no folder of pictures, so drop data.image_size.")
        elif self.dataset is not None:
            found = load_dataset(self.dataset, source, settings.directory)
        if not isinstance(found, ImageData):
            return settings.open_scene(
                found, need_labels=need_labels, with_labels=with_labels, bands=bands
            )
        for name in (*(f.name for f in fields(ReadOptions)), "buffer", "legend"):
            if getattr(settings, name) is not None:
                flag = "--" + name.replace("_", "-")
                raise InputError(f"{source}: holds images, and {flag} is for scenes. Drop it.")
        return found


def _one_or_all(names: list[str]) -> str | tuple[str, ...] | None:
    return tuple(names) if len(names) > 1 else next(iter(names), None)


def _absolute(path: str | None) -> str | None:
    if path is not None and is_pattern(user_path(path)):
        return str(glob.escape(str(Path.cwd())) / user_path(path))
    if path is None or not user_path(path).exists():
        return path
    return str(user_path(path).absolute())
