"""HDF5, netCDF-4 and sensors' layouts of them. Nothing that leads out of the file is followed."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import FileArray, Reader, Variable
from capsule_zoo.scenes.georeference import crs_from_epsg
from capsule_zoo.scenes.io.limits import require_plausible, require_room
from capsule_zoo_datasets.readers.envi import parse_map_info
from capsule_zoo_datasets.readers.named_arrays import (
    MAX_METADATA_VALUES,
    Entries,
    Entry,
    list_rasters,
    nearest,
    parent,
)

Cubes = dict[str, Variable]


class HDF5Reader(Reader):
    """HDF5 and netCDF-4 with any names and order of axes, and NEON, PRISMA, EMIT and Tanager."""

    priority = -2

    def recognises(self, path: Path, head: bytes) -> bool:
        return bool(h5py.is_hdf5(path))

    def read(self, path: Path) -> dict[str, Variable]:
        with open_file(path) as file:
            entries = {name: _describe(path, node) for name, node in list_nodes(path, file).items()}
        sensors = (_read_neon, _read_prisma, _read_emit, _read_tanager)
        found = (read_sensor(path, entries) for read_sensor in sensors)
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


def _list_cubes(path: Path, entries: Entries, pattern: str, axes: str) -> Cubes:
    """Return the cubes of this name, and none of the masks and ancillary images beside them."""
    cubes = [n for n, e in entries.items() if re.fullmatch(pattern, n) and len(e.lengths) == 3]
    kept = {name: e for name, e in entries.items() if name in cubes or len(e.lengths) <= 1}
    found = list_rasters(path, kept) if cubes else {}
    return {name: replace(found[name], axes=axes) for name in cubes}


def _read_neon(path: Path, entries: Entries) -> Cubes:
    """Read a reflectance tile or flight line, whose scale factor divides."""
    cubes = _list_cubes(path, entries, "(.*/)?Reflectance/Reflectance_Data", "rows,cols,bands")
    for name, cube in cubes.items():
        centres, good = cube.wavelengths, np.ones(cube.data.shape[2], bool)
        for water in (nearest(entries, name, f"bandwindow{n}nanometers").numbers() for n in (1, 2)):
            if water.size and centres is not None:
                good &= (centres < water.min()) | (centres > water.max())
        map_info = nearest(entries, name, "mapinfo").text()
        transform, crs = parse_map_info(path, map_info) if map_info else (None, None)
        code = nearest(entries, name, "epsgcode").number()
        wkt = nearest(entries, name, "coordinatesystemstring").text()
        crs = crs_from_epsg(int(code)) if code else wkt or crs
        cube = replace(cube, scale=1 / cube.scale, good_bands=good)
        cubes[name] = replace(cube, crs=crs, transform=transform)
    return cubes


class _JoinedBands(FileArray):
    """Cubes of (rows, bands, cols) side by side, with their bands picked and reordered."""

    def __init__(self, parts: list[FileArray], bands: NDArray[np.intp]) -> None:
        rows, _, cols = parts[0].shape
        super().__init__(parts[0].path, (rows, len(bands), cols), parts[0].dtype)
        self.parts, self.bands = parts, bands

    def read(self, window: tuple[slice, ...]) -> NDArray[Any]:
        rows, bands, cols = window
        joined = np.concatenate([part[rows, :, cols] for part in self.parts], axis=1)
        return joined[:, self.bands[bands]]


def _read_prisma(path: Path, entries: Entries) -> Cubes:
    """Join the VNIR and SWIR cubes in order of wavelength, without their unused bands."""
    pattern = r"HDFEOS/SWATHS/PRS_\w+_HCO/Data Fields/VNIR_Cube"
    fields = next((parent(name) for name in entries if re.fullmatch(pattern, name)), None)
    if fields is None:
        return {}
    fact, parts, table = entries[""].attribute, [], []
    for detector in ("vnir", "swir"):
        part = entries.get(f"{fields}/{detector.upper()}_Cube", Entry()).data
        centres = fact(f"listcw{detector}").numbers()
        if part is None or part.shape[1:2] != centres.shape:
            raise InputError(f"{path}: it lacks its {detector} cube or bands. Download it again.")
        low, high = (fact(f"l2scale{detector}{end}").number() for end in ("min", "max"))
        if low is not None and high is not None:
            scale, offset = (high - low) / 65535, low
        else:
            scale = 1 / (fact(f"scalefactor{detector}").number() or 1)
            offset = -(fact(f"offset{detector}").number() or 0)
        parts.append(part)
        table += [(centre, scale, offset) for centre in centres]
    listed = np.array(table)
    bands = np.argsort(listed[:, 0], kind="stable")[(listed[:, 0] <= 0).sum() :]
    centres, scales, offsets = listed[bands].T
    data = _JoinedBands(parts, bands)
    cube = Variable(data, "rows,bands,cols", wavelengths=centres, scale=scales, offset=offsets)
    rows, _, cols = data.shape
    ends = [f"product{end}corner{axis}ing" for end in ("ul", "lr") for axis in ("east", "north")]
    code, corners = fact("epsgcode").number(), np.hstack([fact(end).numbers() for end in ends])
    if code and corners.size == 4 and min(rows, cols) > 1:  # Only level 2D is on a map grid.
        # The corners are pixel centres, unless only outer corners give the sensor's 30 m pixels.
        if abs(corners[2] - corners[0] - 30 * cols) >= 1:
            half = (corners[2:] - corners[:2]) / (cols - 1, rows - 1) / 2
            corners += [*-half, *half]
        cube = _place(cube, code, corners, rows, cols)
    return {f"{fields}/VNIR_Cube+SWIR_Cube": replace(cube, nodata=0.0)}


def _read_emit(path: Path, entries: Entries) -> Cubes:
    """Read the swath as it is. The file's transform describes another grid, so it is left out."""
    if "sensor_band_parameters/wavelengths" not in entries:
        return {}
    cubes = _list_cubes(path, entries, "reflectance(_uncertainty)?|radiance", "rows,cols,bands")
    return {name: replace(cube, crs=None, transform=None) for name, cube in cubes.items()}


def _read_tanager(path: Path, entries: Entries) -> Cubes:
    """Read the cubes of an HDF-EOS5 product, and its grid if it has one."""
    cubes = _list_cubes(path, entries, r"HDFEOS/\w+/HYP/Data Fields/[^/]+", "bands,rows,cols")
    structure = nearest(entries, "", "structmetadata0").text()
    corners = Entry(np.array(re.findall(r"(?:UpperLeftPoint|LowerRight)Mtrs=(\S+)", structure)))
    for name, cube in cubes.items():
        code = entries[parent(parent(name))].attribute("epsgcode").number()
        if code and corners.numbers().size == 4:
            cubes[name] = _place(cube, code, corners.numbers(), *cube.data.shape[1:])
    return cubes


def _place(cube: Variable, code: float, corners: NDArray[Any], rows: int, cols: int) -> Variable:
    left, top, right, bottom = corners.tolist()
    transform = (left, (right - left) / cols, 0.0, top, 0.0, (bottom - top) / rows)
    return replace(cube, crs=crs_from_epsg(int(code)), transform=transform)
