"""HDF5 and netCDF-4, without following anything that leads out of the file."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import notice
from capsule_zoo.scenes import FileArray, Reader, Variable
from capsule_zoo.scenes.io.limits import require_plausible, require_room
from capsule_zoo_datasets.readers.hdf5_sensors import SENSORS
from capsule_zoo_datasets.readers.shared.entries import MAX_METADATA_VALUES, Entry
from capsule_zoo_datasets.readers.shared.named_arrays import list_rasters


class HDF5Reader(Reader):
    """HDF5 and netCDF-4 with any names and order of axes, and NEON, PRISMA, EMIT and Tanager."""

    priority = -2

    def recognises(self, path: Path, head: bytes) -> bool:
        return bool(h5py.is_hdf5(path))

    def read(self, path: Path) -> dict[str, Variable]:
        with open_file(path) as file:
            entries = {name: _describe(path, node) for name, node in list_nodes(path, file).items()}
        found = (read_sensor(path, entries) for read_sensor in SENSORS)
        return next(filter(None, found), None) or list_rasters(path, entries)


def open_file(path: Path) -> h5py.File:
    """Open for reading. Without a lock, as network and read-only drives often refuse one."""
    with suppress(OSError):  # This process may have it open already, with a lock.
        return h5py.File(path, "r", locking=False)
    return h5py.File(path, "r")


class HDF5Array(FileArray):
    """A dataset. Its file is open only during a read, so it can be replaced or shared."""

    def __init__(self, path: Path, dataset: h5py.Dataset) -> None:
        is_unsigned = Entry(np.ravel(dataset.attrs.get("_Unsigned"))).text().lower() == "true"
        dtype = dataset.dtype.str.replace("i", "u") if is_unsigned else dataset.dtype
        super().__init__(path, dataset.shape, dtype)
        self.name = dataset.name
        self.chunk_bytes = math.prod(dataset.chunks or ()) * self.dtype.itemsize

    def read(self, window: tuple[slice, ...]) -> NDArray[Any]:
        require_plausible(self.path, self.nbytes)
        require_room(self.path, self.chunk_bytes)
        with open_file(self.path) as file:
            return np.asarray(file[self.name][window])


def list_nodes(path: Path, file: h5py.File) -> dict[str, Any]:
    """Return each group and dataset once, by its path, the shallowest first."""
    nodes, links = {"": file}, {}
    file.visititems(lambda name, node: nodes.update({Entry(np.array(name)).text(): node}))
    file.id.links.visit(lambda name, link: links.update({name: link.type}), info=True)
    if h5py.h5l.TYPE_EXTERNAL in links.values() or any(map(is_elsewhere, nodes.values())):
        notice(f"{path}: its links to other files are not followed.")
    names = sorted(nodes, key=lambda name: name.count("/"))
    return {n: nodes[n] for n in names if not n.startswith("#") and not is_elsewhere(nodes[n])}


def is_elsewhere(node: object) -> bool:
    """Say whether a dataset keeps its values in other files."""
    return isinstance(node, h5py.Dataset) and bool(node.is_virtual or node.external)


def _describe(path: Path, node: Any) -> Entry:
    """Numbers stay on disk; short text is read."""
    attributes = {}
    for key in (key for key in node.attrs if key != "REFERENCE_LIST"):
        with suppress(OSError, TypeError):  # No type that h5py cannot convert describes a cube.
            attributes[Entry(np.array(key)).text()] = node.attrs[key]
    if not isinstance(node, h5py.Dataset) or node.shape is None:
        return Entry(None, attributes)
    if node.dtype.kind not in "biuf":
        is_text = h5py.check_string_dtype(node.dtype) and node.id.get_storage_size()
        is_short = node.nbytes <= 16 * MAX_METADATA_VALUES
        return Entry(np.asarray(node[()]) if is_text and is_short else None, attributes)
    # A dimension has HDF5's label, or the path of netCDF's coordinate.
    names = Entry(np.ravel(attributes.get("DIMENSION_LABELS", [""] * node.ndim))).texts()
    with suppress(KeyError, TypeError, ValueError):
        scales = [node.file[s[0]].name[1:] if len(s) else "" for s in attributes["DIMENSION_LIST"]]
        names = [label or scale for label, scale in zip(names, scales, strict=True)]
    return Entry(HDF5Array(path, node), attributes, tuple(names) if len(names) == node.ndim else ())
