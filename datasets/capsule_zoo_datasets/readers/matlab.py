"""MATLAB's v5 files (also saved by -v6 and -v7) and its v7.3, which is HDF5 with reversed axes."""

import math
import struct
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from capsule_zoo.scenes import Reader, Variable, rearranged, require_memory
from capsule_zoo_datasets.readers import hdf5_files
from capsule_zoo_datasets.readers.entries import MAX_METADATA_VALUES, Entries, Entry, text
from capsule_zoo_datasets.readers.named_arrays import variables_of

_V5, _V73 = (b"\x00\x01IM", b"\x01\x00MI"), (b"\x00\x02IM", b"\x02\x00MI")
_VALUE_TYPES, _MATRIX, _COMPRESSED = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}, 14, 15
_CHAR, _SPARSE, _LAST_NUMERIC, _COMPLEX = 4, 5, 15, 0x800
# Longer cell and struct arrays hold records, not cubes or class names.
_MAX_ITEMS = 1_001
_MAX_SPARSE_BYTES = 256 << 20


class MatlabReader(Reader):
    """MATLAB v5 to v7.3 with any variable names, structs, and bands x pixels cubes."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        is_hdf5 = head.startswith(b"MATLAB") and head.startswith(hdf5_files.SIGNATURE, 512)
        return is_hdf5 or head[124:128] in _V5 + _V73

    def read(self, path: Path) -> dict[str, Variable]:
        read = read_v73 if h5py.is_hdf5(path) else _read_v5
        return variables_of(path, read(path), column_major=True)


def _read_v5(path: Path) -> Entries:
    from scipy.io import loadmat

    require_memory(path, path.stat().st_size)
    with path.open("rb") as file:
        order = "<" if file.read(128).endswith(b"IM") else ">"
        _check_tags(path, memoryview(file.read()), order)
        variables = loadmat(file)
    entries: Entries = {}
    for name, value in variables.items():
        if not name.startswith("__"):
            entries |= _list_value(name, value)
    return entries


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
            require_memory(path, claimed)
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


def _list_value(name: str, value: Any) -> Entries:
    """List an array, or what a struct or a cell holds, as ``name/field``."""
    if hasattr(value, "tocsc"):
        return {name: _densify(value.tocsc())}
    if not isinstance(value, np.ndarray) or not value.dtype.hasobject:
        return {name: Entry(np.asarray(value))}
    items = list(enumerate(value.ravel("F"), 1)) if value.size <= _MAX_ITEMS else []
    if value.dtype.names is None:
        return _join_cell(name, [_list_value(f"{name}/{n}", item) for n, item in items])
    entries: Entries = {}
    for number, record in items:
        prefix = name if value.size == 1 else f"{name}/{number}"
        for field in value.dtype.names:
            entries |= _list_value(f"{prefix}/{field}", record[field])
    return entries


def read_v73(path: Path) -> Entries:
    """List the variables, and what their structs and cells hold, as ``name/field``."""
    entries: Entries = {}
    with hdf5_files.open_file(path) as file:
        nodes = dict(hdf5_files.walk(path, file))
        for name, node in nodes.items():
            if "MATLAB_sparse" in node.attrs and f"{name}/data" in nodes:
                from scipy.sparse import csc_array

                values, rows, starts = (nodes[f"{name}/{n}"][()] for n in ("data", "ir", "jc"))
                shape = int(np.ravel(node.attrs["MATLAB_sparse"])[0]), len(starts) - 1
                entries[name] = _densify(csc_array((values, rows, starts), shape))
            elif isinstance(node, h5py.Dataset) and h5py.check_ref_dtype(node.dtype):
                references = node[()].ravel() if node.size <= _MAX_ITEMS else []
                cells = enumerate(filter(None, references), 1)
                items = [_list_node(path, f"{name}/{n}", file[cell]) for n, cell in cells]
                entries |= _join_cell(name, items)
            else:
                entries |= _list_node(path, name, node)
    return entries


def _list_node(path: Path, name: str, node: Any) -> Entries:
    """The class is needed as well as the type, since text is stored as 16-bit numbers."""
    is_array = isinstance(node, h5py.Dataset) and node.dtype.kind in "biuf"
    if not is_array or hdf5_files.is_elsewhere(node) or "MATLAB_empty" in node.attrs:
        return {}
    kind = text(node.attrs.get("MATLAB_class")) or "double"
    if kind == "char" and node.ndim == 2 and node.size <= MAX_METADATA_VALUES:
        lines = [line.tobytes().decode("utf-16-le", "replace") for line in node[()].T.astype("<u2")]
        return {name: Entry(np.array(lines))}
    if not kind.startswith(("double", "single", "logical", "int", "uint")):
        return {}
    return {name: Entry(rearranged(hdf5_files.HDF5Array(path, node), range(node.ndim)[::-1]))}


def _join_cell(name: str, items: list[Entries]) -> Entries:
    """Return what the items of a cell hold; a cell of strings becomes one list of them."""
    held = {key: entry for item in items for key, entry in item.items() if entry.lengths != (0, 0)}
    if held and all(e.data is not None and e.data.dtype.kind == "U" for e in held.values()):
        strings = [text([entry.data for entry in item.values()][:1]) for item in items]
        return {name: Entry(np.array(strings))}
    return held


def _densify(matrix: Any) -> Entry:
    """Some label maps are saved as sparse matrices."""
    if math.prod(matrix.shape) * matrix.dtype.itemsize > _MAX_SPARSE_BYTES:
        return Entry()
    matrix.check_format(full_check=True)
    return Entry(matrix.toarray())
