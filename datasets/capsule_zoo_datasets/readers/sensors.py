"""The HDF5 layouts of NEON, PRISMA, EMIT and Tanager. Each returns nothing for another file."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import FileArray, Variable, crs_from_epsg, to_nanometres
from capsule_zoo_datasets.readers.entries import (
    Entries,
    attribute,
    nearest,
    number,
    numbers,
    parent,
    text,
)
from capsule_zoo_datasets.readers.map_info import parse_map_info
from capsule_zoo_datasets.readers.named_arrays import variables_of

_PRISMA_TOP = 65535


def _cubes(entries: Entries, pattern: str) -> dict[str, FileArray]:
    return {
        name: entry.data
        for name, entry in entries.items()
        if re.fullmatch(pattern, name) and isinstance(entry.data, FileArray)
        if len(entry.data.shape) == 3
    }


def neon(path: Path, entries: Entries) -> dict[str, Variable]:
    """Read a reflectance tile or flight line, and none of the ancillary images beside it."""
    variables = {}
    for name, data in _cubes(entries, r"(.*/)?Reflectance/Reflectance_Data").items():
        centres = numbers(nearest(entries, name, "wavelength"))
        wavelengths = None if centres is None else to_nanometres(centres)
        good = None
        for pattern in ("bandwindow1nanometers", "bandwindow2nanometers"):
            window = numbers(nearest(entries, name, pattern))
            if window is not None and wavelengths is not None:
                clear = (wavelengths < window.min()) | (wavelengths > window.max())
                good = clear if good is None else good & clear
        map_info = text(nearest(entries, name, "mapinfo"))
        transform, crs = parse_map_info(path, map_info) if map_info else (None, None)
        code = number(nearest(entries, name, "epsgcode"))
        wkt = text(nearest(entries, name, "coordinatesystemstring"))
        variables[name] = Variable(
            data,
            "rows,cols,bands",
            wavelengths=wavelengths,
            good_bands=good,
            scale=1 / (number(attribute(entries[name], "scalefactor")) or 1),
            nodata=number(attribute(entries[name], "dataignorevalue")),
            crs=crs_from_epsg(int(code)) if code else wkt or crs,
            transform=transform,
        )
    return variables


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


def prisma(path: Path, entries: Entries) -> dict[str, Variable]:
    """Join the VNIR and SWIR cubes in order of wavelength, without their unused bands."""
    found = _cubes(entries, r"HDFEOS/SWATHS/PRS_\w+_HCO/Data Fields/VNIR_Cube")
    if not found:
        return {}
    fields, root = parent(next(iter(found))), entries[""]
    parts, centres, scales, offsets = [], [], [], []
    for detector in ("vnir", "swir"):
        cubes = list(_cubes(entries, f"{fields}/{detector.upper()}_Cube").values())
        listed = numbers(attribute(root, f"listcw{detector}"))
        if not cubes or listed is None or cubes[0].shape[1] != len(listed):
            raise InputError(
                f"{path}: this PRISMA product lacks its {detector.upper()} cube, or a wavelength "
                f"for each of its bands (List_Cw_{detector.title()}). Download it again."
            )
        low, high = (number(attribute(root, f"l2scale{detector}{end}")) for end in ("min", "max"))
        if low is not None and high is not None:
            scale, offset = (high - low) / _PRISMA_TOP, low
        else:
            scale = 1 / (number(attribute(root, f"scalefactor{detector}")) or 1)
            offset = -(number(attribute(root, f"offset{detector}")) or 0)
        parts.append(cubes[0])
        centres.append(listed)
        scales.append(np.full(len(listed), scale))
        offsets.append(np.full(len(listed), offset, np.float64))
    wavelengths = np.concatenate(centres)
    bands = np.argsort(wavelengths, kind="stable")
    bands = bands[wavelengths[bands] > 0]
    cube = Variable(
        _JoinedBands(parts, bands),
        "rows,bands,cols",
        wavelengths=wavelengths[bands],
        scale=np.concatenate(scales)[bands],
        offset=np.concatenate(offsets)[bands],
        nodata=0.0,
    )
    return {f"{fields}/VNIR_Cube+SWIR_Cube": _on_prisma_grid(cube, entries)}


def _on_prisma_grid(cube: Variable, entries: Entries) -> Variable:
    """Only level 2D is on a map grid."""
    code = number(attribute(entries[""], "epsgcode"))
    corners = [
        number(attribute(entries[""], f"product{corner}corner{axis}"))
        for corner in ("ul", "lr")
        for axis in ("easting", "northing")
    ]
    rows, _, cols = cube.data.shape
    if not code or None in corners or min(rows, cols) < 2:
        return cube
    left, top, right, bottom = np.array(corners, np.float64).tolist()
    # The corners are pixel centres, unless only outer corners give the sensor's 30 m pixels.
    between = 0 if abs(right - left - 30 * cols) < 1 else 1
    dx, dy = (right - left) / (cols - between), (bottom - top) / (rows - between)
    transform = (left - between * dx / 2, dx, 0.0, top - between * dy / 2, 0.0, dy)
    return replace(cube, crs=crs_from_epsg(int(code)), transform=transform)


def emit(path: Path, entries: Entries) -> dict[str, Variable]:
    """Read the swath as it is. The file's transform describes another grid, so it is left out."""
    cubes = _cubes(entries, "reflectance|radiance|reflectance_uncertainty")
    if "sensor_band_parameters/wavelengths" not in entries or not cubes:
        return {}
    kept = {n: e for n, e in entries.items() if n in cubes or n.startswith("sensor_band_param")}
    return {
        name: replace(
            found,
            axes="rows,cols,bands",
            nodata=-9999.0 if found.nodata is None else found.nodata,
            crs=None,
            transform=None,
        )
        for name, found in variables_of(path, kept).items()
    }


def tanager(path: Path, entries: Entries) -> dict[str, Variable]:
    """Read the cubes of an HDF-EOS5 product without its masks, and its grid if it has one."""
    cubes = _cubes(entries, r"HDFEOS/(GRIDS|SWATHS)/HYP/Data Fields/[^/]+")
    structure = text(nearest(entries, "", "structmetadata0"))
    corners = numbers(re.findall(r"(?:UpperLeftPoint|LowerRight)Mtrs=(\S+)", structure))
    variables = variables_of(path, {name: entries[name] for name in cubes})
    for name, cube in variables.items():
        variables[name] = cube = replace(cube, axes="bands,rows,cols")
        code = number(attribute(entries[parent(parent(name))], "epsgcode"))
        if code and corners is not None:
            left, top, right, bottom = corners.tolist()
            _, rows, cols = cube.data.shape
            transform = (left, (right - left) / cols, 0.0, top, 0.0, (bottom - top) / rows)
            variables[name] = replace(cube, crs=crs_from_epsg(int(code)), transform=transform)
    return variables


LAYOUTS = (neon, prisma, emit, tanager)
