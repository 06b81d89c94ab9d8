"""Writing maps tile by tile: the choice of format, and the formats that are not made for GIS."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from PIL import Image, PngImagePlugin

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import WRITER, Output, atomic_path, begins_with
from capsule_zoo._base.text import class_name, one_line
from capsule_zoo.maps import envi, geotiff
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.raster import Raster
from capsule_zoo.scenes.scene import Colour, Scene

# A .npy header has no room for a name, so a map is known by an order of keys and a length that
# NumPy reads but never writes.
_NPY_HEADER_BYTES = 310
_NPY_START = b"\x93NUMPY\x01\x00" + _NPY_HEADER_BYTES.to_bytes(2, "little") + b"{'shape': "
_HDF5_STRIP_ROWS = 64

_is_npy_map = begins_with(re.escape(_NPY_START))
_is_png_map = begins_with(rb"\x89PNG.*iTXtclass_names\0{5}\{")


def list_map_outputs(path: Path, *, scores: bool = False) -> list[Output]:
    """Return the files that a map at ``path`` would write or remove; refuse an unknown format."""
    allowed = [suffix for suffix in _FORMATS if not (scores and suffix == ".png")]
    if path.suffix.lower() not in allowed or path.is_dir():
        raise InputError(
            f"{path}: {'scores are' if scores else 'a map is'} written in the format "
            f"that the file's name ends in. Give one that ends in {', '.join(allowed)}."
        )
    _, list_outputs = _FORMATS[path.suffix.lower()]
    return list_outputs(path)


def map_writer(
    path: Path,
    scene: Scene,
    ids: Iterable[int],
    names: Mapping[int, str],
    *,
    colours: Mapping[int, Colour] = {},
    scores: bool = False,
) -> AbstractContextManager[Raster]:
    """Open a map of the classes ``ids``, 0 for no data; or of their ``scores``, NaN for no data."""
    named = {key: one_line(class_name(key, names)) for key in sorted(map(int, ids))}
    open_writer, _ = _FORMATS[path.suffix.lower()]
    return open_writer(path, Raster(scene, named, palette(named, names, colours), scores=scores))


def _is_hdf5_map(path: Path) -> bool:
    """Whether ``_open_hdf5`` wrote this, and nothing was added since."""
    import h5py

    with h5py.File(path) as file:
        return bool(file.attrs.get("writer") == f"{WRITER} predict" and len(file) == 3)


@contextmanager
def _open_npy(path: Path, raster: Raster) -> Iterator[Raster]:
    """Write the values alone."""
    header = f"{raster.shape}, 'fortran_order': False, 'descr': '{raster.dtype.str}', }}"
    with atomic_path(path) as temporary, temporary.open("w+b") as file:
        file.write((_NPY_START + header.encode()).ljust(_NPY_HEADER_BYTES + 9) + b"\n")
        yield raster.keep_in(file)


@contextmanager
def _open_hdf5(path: Path, raster: Raster) -> Iterator[Raster]:
    """Write the values with their georeference, and the classes' ids and names."""
    import h5py

    scene, name = raster.scene, "scores" if raster.scores else "labels"
    attributes = {"nodata": raster.nodata, "crs": scene.crs, "transform": scene.transform}
    with atomic_path(path) as temporary, TemporaryFile(dir=temporary.parent) as tiles:
        yield raster.keep_in(tiles)
        # Through a Python file, a full disk is an OSError and no failure inside HDF5's clean-up.
        with temporary.open("w+b") as output, h5py.File(output, "w") as file:
            file.attrs["writer"] = f"{WRITER} predict"
            values = file.create_dataset(name, raster.shape, raster.dtype)
            for rows, strip in raster.read_strips(_HDF5_STRIP_ROWS):
                values[rows] = strip
            values.attrs.update({k: v for k, v in attributes.items() if v is not None})
            file["class_ids"] = list(raster.names)
            file["class_names"] = np.array(list(raster.names.values()), h5py.string_dtype())


@contextmanager
def _open_png(path: Path, raster: Raster) -> Iterator[Raster]:
    """Write the ids themselves: as palette indices, or as 16-bit grey if one is above 255."""
    if not raster.indexed:
        raise InputError(f"{path}: a PNG holds ids up to 65,535 only. Write a .tif instead.")
    with atomic_path(path) as temporary, TemporaryFile(dir=temporary.parent) as tiles:
        yield raster.keep_in(tiles)
        _, ids = next(raster.read_strips(raster.shape[0]))
        image, colours = Image.fromarray(ids), raster.colours
        if raster.dtype.itemsize == 1:
            image.putpalette([level for i in range(256) for level in colours.get(i, (0, 0, 0))])
        else:
            notice("With ids above 255 the PNG is 16-bit grey and looks dark; a .tif has colours.")
        text = PngImagePlugin.PngInfo()
        text.add_itxt("class_names", json.dumps(raster.names, ensure_ascii=False))
        image.save(temporary, "PNG", pnginfo=text, transparency=0)


# By suffix: what opens a writer, and what lists the files that it would write or remove.
_FORMATS = {
    ".tif": (geotiff.open_writer, geotiff.list_outputs),
    ".tiff": (geotiff.open_writer, geotiff.list_outputs),
    ".hdr": (envi.open_writer, envi.list_outputs),
    ".h5": (_open_hdf5, lambda path: [Output(path, _is_hdf5_map)]),
    ".npy": (_open_npy, lambda path: [Output(path, _is_npy_map)]),
    ".png": (_open_png, lambda path: [Output(path, _is_png_map)]),
}
SUFFIXES = tuple(_FORMATS)
