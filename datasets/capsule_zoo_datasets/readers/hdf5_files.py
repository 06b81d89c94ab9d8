"""Listing an HDF5 file without following anything that leads out of it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import FileArray, require_memory
from capsule_zoo_datasets.readers.entries import MAX_METADATA_VALUES, Entry, text, texts

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MAX_OBJECTS = 20_000
_MAX_TEXT_BYTES = 16 << 20
_DEFLATE_RATIO = 1032


def open_file(path: Path) -> h5py.File:
    """Open for reading. Without a lock, as network and read-only drives often refuse one."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        # This process has it open already, with a lock.
        return h5py.File(path, "r")


class HDF5Array(FileArray):
    """A dataset. Its file is open only during a read, so it can be replaced or shared."""

    def __init__(self, path: Path, dataset: h5py.Dataset) -> None:
        is_unsigned = text(dataset.attrs.get("_Unsigned")).lower() == "true"
        dtype = dataset.dtype.str.replace("i", "u") if is_unsigned else dataset.dtype
        super().__init__(path, dataset.shape, dtype)
        self.name = dataset.name
        self.chunk_bytes = math.prod(dataset.chunks or ()) * self.dtype.itemsize

    def read(self, window: tuple[slice, ...]) -> NDArray[Any]:
        require_memory(self.path, self.chunk_bytes)
        with open_file(self.path) as file:
            return np.asarray(file[self.name][window])


def walk(path: Path, file: h5py.File) -> Iterator[tuple[str, h5py.Group | h5py.Dataset]]:
    """Yield each group and dataset once, by its path, starting with the root."""
    queue, seen = [("", file)], {file.id}
    for prefix, group in queue:
        yield prefix, group
        for key in group:
            name = f"{prefix}/{texts(key)[0]}".lstrip("/")
            kind = group.id.links.get_info(key if isinstance(key, bytes) else key.encode()).type
            # A soft link only gives another name to what is listed anyway, or leads outside.
            if kind == h5py.h5l.TYPE_SOFT or name.startswith("#"):
                continue
            if kind != h5py.h5l.TYPE_HARD or is_elsewhere(child := group[key]):
                notice(f"{path}: '{name}' is a link to another file, and is not followed.")
                continue
            if child.id in seen:
                continue
            seen.add(child.id)
            if len(seen) > MAX_OBJECTS:
                raise InputError(
                    f"{path}: it holds over {MAX_OBJECTS:,} objects, which is the limit. Save the "
                    "cube and its labels in a file of their own."
                )
            if isinstance(child, h5py.Group):
                queue.append((name, child))
            elif isinstance(child, h5py.Dataset):
                yield name, child


def is_elsewhere(node: object) -> bool:
    """Say whether a dataset keeps its values in other files."""
    return isinstance(node, h5py.Dataset) and bool(node.is_virtual or node.external)


def entry_of(path: Path, node: h5py.Group | h5py.Dataset) -> Entry:
    """Describe a group or a dataset. Numbers stay on disk; short text is read."""
    attributes = {}
    for key in node.attrs:
        # h5py cannot convert every type, and none of those describes a cube.
        with suppress(OSError, TypeError):
            if key != "REFERENCE_LIST":
                attributes[texts(key)[0]] = node.attrs[key]
    if isinstance(node, h5py.Group) or node.shape is None:
        return Entry(None, attributes)
    if node.dtype.kind in "biuf":
        return Entry(HDF5Array(path, node), attributes, _dimensions(node, attributes))
    is_short = node.size <= MAX_METADATA_VALUES and node.nbytes <= _MAX_TEXT_BYTES
    is_written = node.nbytes <= _DEFLATE_RATIO * node.id.get_storage_size()
    is_text = h5py.check_string_dtype(node.dtype) is not None and is_written
    return Entry(np.asarray(node[()]) if is_text and is_short else None, attributes)


def _dimensions(dataset: h5py.Dataset, attributes: dict[str, Any]) -> tuple[str, ...]:
    """Return the paths of netCDF's dimensions, or HDF5's labels of them."""
    names = texts(attributes.get("DIMENSION_LABELS"))
    with suppress(KeyError, TypeError, ValueError):
        scales = attributes["DIMENSION_LIST"]
        labels = names or [""] * len(scales)
        names = [
            dataset.file[scale[0]].name.lstrip("/") if len(scale) and not label else label
            for scale, label in zip(scales, labels, strict=True)
        ]
    return tuple(names) if len(names) == dataset.ndim else ()
