"""From ``--data`` to a scene or a set of images."""

import glob
from dataclasses import dataclass, fields, replace
from pathlib import Path

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import user_path
from capsule_zoo.images import ImageData
from capsule_zoo.images.opening import is_image_source, open_images
from capsule_zoo.registry.components import Component, resolve
from capsule_zoo.registry.config import Sections
from capsule_zoo.scenes.io.band_files import is_pattern
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.opening import dataset_name, open_scene
from capsule_zoo.scenes.scene import Scene


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReadOptions):
    """The ``data`` section of a config: which data, how it is read, and how it is split.

    Args:
        source: A file, a folder, a pattern of band files or a data set's name.
        directory: Where a named data set's files are, if not in the cache.
        split: How labelled samples are divided into training and test.
        validation: The share of the training side to keep for validation, such as "10%".
        buffer: The gap in pixels that a ``blocks:`` split leaves; one window by default.
        image_size: The height and width to resize a folder's pictures to; one number for a square.
    """

    source: str | None = None
    directory: str | None = None
    split: str | None = None
    validation: str | None = None
    buffer: int | None = None
    image_size: int | tuple[int, int] | None = None

    @property
    def read_options(self) -> ReadOptions:
        """The part that says how a scene's files are read."""
        return ReadOptions(**{f.name: getattr(self, f.name) for f in fields(ReadOptions)})

    def anchored(self) -> "DataSettings":
        """Return a copy whose paths hold from any working directory."""
        split = self.split
        if split is not None and split.lower().startswith("mask:"):
            files = split[len("mask:") :]
            names = [files] if Path(files).exists() else files.split(",")
            split = "mask:" + ",".join(str(_absolute(name.strip())) for name in names)
        source = dataset_name(self.source or "") or _absolute(self.source)
        labels, directory = _absolute(self.labels), _absolute(self.directory)
        return replace(self, source=source, labels=labels, directory=directory, split=split)


def open_data(
    settings: DataSettings,
    sections: Sections | None = None,
    *,
    with_labels: bool = True,
    need_labels: bool = True,
    bands: int | None = None,
    channels: int | None = None,
    image_size: int | tuple[int, int] | None = None,
) -> tuple[Scene | ImageData, Component | None]:
    """Return the data, and the data set that gave it if it was named.

    ``bands``, ``channels`` and ``image_size`` are those that a trained model was given.
    """
    is_pictures = False
    source, options = settings.source or "", dict((sections or {}).get("dataset", {}))
    folder = user_path(settings.directory) if settings.directory else None
    path, dataset = user_path(source), None
    found: Scene | ImageData | Path = path
    if name := dataset_name(source):
        if path.is_dir() and folder is None:
            notice(f"'{source}' means the data set. For the folder of that name, write ./{source}")
        saved = registry.canonical(str(options.pop("name", "")))
        same = name in (saved, saved.rpartition(":")[2])
        dataset = resolve("dataset", options | {"name": saved if same else name})
        found = dataset.build(folder).load()
        found = replace(found, source=name) if isinstance(found, Scene) else found
    elif folder is not None:
        raise InputError(f"{source}: is a path, and --data-dir is for named data sets. Drop it.")
    elif options:
        raise InputError(f"{source}: is no named data set, so dataset.* options do not apply.")
    elif is_image_source(path) or (path.is_dir() and channels and not bands):
        is_pictures, size = True, settings.image_size if image_size is None else image_size
        found = open_images(
            path, need_labels=need_labels and with_labels, channels=channels, size=size
        )
    if settings.image_size is not None and not is_pictures:
        raise InputError(f"{source}: is no folder of pictures, so drop data.image_size.")
    if isinstance(found, ImageData):
        _refuse_scene_options(settings, found)
        return found, dataset
    scene = open_scene(
        found,
        settings.read_options,
        need_labels=need_labels and with_labels,
        with_labels=with_labels,
        bands=bands,
    )
    return scene, dataset


def _absolute(path: str | None) -> str | None:
    if path is not None and is_pattern(user_path(path)):
        return str(glob.escape(str(Path.cwd())) / user_path(path))
    if path is None or not user_path(path).exists():
        return path
    return str(user_path(path).absolute())


def _refuse_scene_options(settings: DataSettings, images: ImageData) -> None:
    for name in (*(f.name for f in fields(ReadOptions)), "buffer"):
        if getattr(settings, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{images.source}: holds images, and {flag} is for scenes. Drop it.")
