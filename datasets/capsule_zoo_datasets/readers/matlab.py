"""MATLAB's v5 files (also saved by -v6 and -v7) and its v7.3, which is HDF5 with reversed axes."""

import math
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.scenes.io.arrays import rearrange
from capsule_zoo.scenes.io.limits import require_room
from capsule_zoo_datasets.readers.hdf5 import HDF5Array, is_elsewhere, list_nodes, open_file
from capsule_zoo_datasets.readers.named_arrays import (
    Entries,
    Entry,
    list_rasters,
    nearest,
    simplify,
)

_VALUE_TYPES, _MATRIX, _COMPRESSED = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}, 14, 15
_CHAR, _SPARSE, _LAST_NUMERIC, _COMPLEX = 4, 5, 15, 0x800
# Longer cell and struct arrays hold records, not cubes or class names.
_MAX_ITEMS, _MAX_LETTERS = 1_001, 1 << 20
_NUMBER_CLASSES = ("double", "single", "logical", "int", "uint")


class MatlabReader(Reader):
    """MATLAB v5 to v7.3 with any variable names, structs, and bands x pixels cubes."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        # Repacking a v7.3 file drops its header, but leaves its axes reversed.
        with suppress(OSError), open_file(path) as file:
            own = (key for key in file if isinstance(file.get(key, getlink=True), h5py.HardLink))
            return any("MATLAB_class" in file[key].attrs for key in own)
        return head[124:128] in (b"\x00\x01IM", b"\x01\x00MI")

    def read(self, path: Path) -> dict[str, Variable]:
        entries: Entries = {}
        for name, value in (_load_v73 if h5py.is_hdf5(path) else _load_v5)(path).items():
            entries |= {} if name.startswith("__") else _list_value(name, value)
        return list_rasters(path, _unflatten(entries))


def _unflatten(entries: Entries) -> Entries:
    """Give a cube of bands x pixels, and any label vector, the grid that nRow and nCol state."""
    sizes = {name: entry.lengths for name, entry in entries.items()}
    table = next((name for name in sizes if len(sizes[name]) == 2), "")
    rows, cols = (int(nearest(entries, table, key).number() or 0) for key in ("nrow", "ncol"))
    pixels = rows * cols
    largest = max((math.prod(size) for size in sizes.values() if len(size) > 2), default=0)
    flat = [n for n, s in sizes.items() if len(s) == 2 and pixels in s and math.prod(s) > largest]
    if not flat or min(rows, cols) < 2:
        return entries
    # Abundances are materials x pixels too, so a cube goes by its name if it can.
    cubes = [name for name in flat if simplify(name) in ("y", "v", "x", "cube", "data", "hsi")]
    restored = {name: entry for name, entry in entries.items() if name not in flat}
    for name in (cubes or flat) + [name for name in sizes if sizes[name] == (pixels,)]:
        values = entries[name].data[...].reshape(sizes[name])
        spectra = values.T if values.shape[-1] == pixels else values
        image = spectra.reshape(rows, cols, *spectra.shape[1:], order="F")
        restored[name] = Entry(image, dimensions=("rows", "cols", "bands")[: image.ndim])
    return restored


def _list_value(name: str, value: Any) -> Entries:
    """List an array, or what a struct or a cell holds, as ``name/field``."""
    if hasattr(value, "tocsc"):  # Some label maps are saved as sparse matrices.
        value.tocsc().check_format(full_check=True)
        return {name: Entry(value.toarray())} if math.prod(value.shape) <= 1 << 25 else {}
    if not hasattr(value, "dtype") or not value.dtype.hasobject:
        return {name: Entry(value)} if hasattr(value, "dtype") else {}
    items = list(enumerate(np.asarray(value).ravel("F"), 1)) if value.size <= _MAX_ITEMS else []
    entries: Entries = {}
    for number, item in items:
        prefix = name if value.size == 1 and value.dtype.names else f"{name}/{number}"
        for field in value.dtype.names or [""]:
            entries |= _list_value(f"{prefix}/{field}".rstrip("/"), item[field] if field else item)
    filled = [entry.data.dtype.kind for entry in entries.values() if all(entry.data.shape)]
    if set(filled) == {"U"} and not value.dtype.names:  # A cell of strings is one list of them.
        return {
            name: Entry(np.array([entries.get(f"{name}/{n}", Entry()).text() for n, _ in items]))
        }
    return entries


def _load_v5(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    require_room(path, path.stat().st_size)
    with path.open("rb") as file:
        order = "<" if file.read(128).endswith(b"IM") else ">"
        _check_tags(path, memoryview(file.read()), order)
        return dict(loadmat(file))


def _check_tags(path: Path, content: memoryview, order: str) -> list[memoryview]:
    """Return the values in ``content``. SciPy trusts their tags, and crashes on a damaged one."""
    values = []
    while len(content) >= 8:
        kind, size = struct.unpack_from(f"{order}II", content)
        if kind >> 16:  # A value of up to four bytes shares the eight of its tag.
            kind, size = kind & 0xFFFF, 0
        body = content[8 : 8 + size]
        content = content[8 + size + (0 if kind == _COMPRESSED else -size % 8) :]
        if len(body) < size or kind not in (*_VALUE_TYPES, _MATRIX, _COMPRESSED):
            raise ValueError(f"a value is cut short or has the unknown type {kind}")
        if kind == _COMPRESSED:
            claimed = 8 + struct.unpack(f"{order}II", zlib.decompressobj().decompress(body, 8))[1]
            require_room(path, claimed)
            _check_tags(path, memoryview(zlib.decompressobj().decompress(body, claimed)), order)
        elif kind != _MATRIX:
            values.append(body)
        elif parts := _check_tags(path, body, order):
            flags, _ = struct.unpack(f"{order}II", parts[0])
            form, count = flags & 0xFF, math.prod(np.frombuffer(parts[1], f"{order}u4").tolist())
            needed = 4 + 2 * (form == _SPARSE) + bool(flags & _COMPLEX)
            is_incomplete = _CHAR <= form <= _LAST_NUMERIC and len(parts) != needed
            if is_incomplete or (form <= _CHAR and count > max(size, _MAX_ITEMS)):
                raise ValueError("a variable lacks some of its values")
    return values


def _load_v73(path: Path) -> dict[str, Any]:
    """Return the variables as SciPy does those of v5, with numbers left on disk."""
    with open_file(path) as file:
        return {name: _load_node(path, node) for name, node in list_nodes(path, file).items()}


def _load_node(path: Path, node: Any) -> Any:
    if "MATLAB_sparse" in node.attrs and "data" in node:
        from scipy.sparse import csc_array

        values, rows, starts = (node[key][()] for key in ("data", "ir", "jc"))
        shape = int(np.ravel(node.attrs["MATLAB_sparse"])[0]), len(starts) - 1
        return csc_array((values, rows, starts), shape)
    if not isinstance(node, h5py.Dataset) or is_elsewhere(node) or "MATLAB_empty" in node.attrs:
        return None
    if h5py.check_ref_dtype(node.dtype) and node.size <= _MAX_ITEMS:
        cells = (_load_node(path, node.file[cell]) for cell in node[()].ravel() if cell)
        return np.fromiter(cells, object)
    # The class is needed as well as the type, since text is stored as 16-bit numbers.
    kind = Entry(np.ravel(node.attrs.get("MATLAB_class", "double"))).text()
    if kind == "char" and node.ndim == 2 and node.size <= _MAX_LETTERS:
        lines = node[()].T.astype("<u2")
        return np.array([line.tobytes().decode("utf-16-le", "replace") for line in lines])
    if node.dtype.kind in "biuf" and kind.startswith(_NUMBER_CLASSES):
        return rearrange(HDF5Array(path, node), range(node.ndim)[::-1])
    return None
