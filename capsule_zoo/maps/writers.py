"""Writing maps tile by tile. A file appears whole, or the one that was there stays."""

import json
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import WRITER, Output, StrPath, atomic_path, begins_with, user_path
from capsule_zoo._base.text import class_name
from capsule_zoo.maps import envi
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.crs import map_crs
from capsule_zoo.maps.geotiff import is_geotiff_map, list_sidecars, replace_sidecars, write_geotiff
from capsule_zoo.maps.raster import Raster, Tiles
from capsule_zoo.scenes.scene import Scene

SUFFIXES = (".tif", ".tiff", ".hdr", ".h5", ".npy", ".png")
_LARGEST_16_BIT = 65_535
# A .npy header has no room for a name, so a map is known by an order of keys and a length that
# NumPy reads but never writes.
_NPY_HEADER_BYTES = 310
_NPY_START = b"\x93NUMPY\x01\x00" + _NPY_HEADER_BYTES.to_bytes(2, "little") + b"{'shape': "


def list_map_outputs(path: Path) -> list[Output]:
    """Return the files that writing a map or scores to ``path`` would write or remove."""
    suffix = path.suffix.lower()
    if suffix == ".hdr":
        return envi.list_outputs(path)
    if suffix in (".tif", ".tiff"):
        return [Output(path, is_geotiff_map), *list_sidecars(path)]
    recognise = {
        ".npy": begins_with(re.escape(_NPY_START)),
        ".png": begins_with(rb"\x89PNG.*iTXtclass_names\0{5}\{"),
        ".h5": _is_hdf5_map,
    }
    return [Output(path, recognise[suffix])]


def check_map_path(
    path: StrPath,
    *,
    confidence: bool = False,
    scene: Scene | None = None,
    class_ids: Collection[int] = (),
) -> None:
    """Refuse now what the format that ``path`` names could not hold.

    Args:
        path: Where the map is to go.
        confidence: Whether it holds scores and not ids.
        scene: The scene, whose georeference is considered.
        class_ids: The ids that it must be able to hold.
    """
    path = user_path(path)
    suffix = path.suffix.lower()
    allowed = [known for known in SUFFIXES if not (confidence and known == ".png")]
    if suffix not in allowed or path.is_dir():
        raise InputError(
            f"{path}: {'scores are' if confidence else 'a map is'} written in the format "
            f"that the file's name ends in. Give one that ends in {', '.join(allowed)}."
        )
    if suffix == ".png" and max(class_ids, default=0) > _LARGEST_16_BIT:
        raise InputError(f"{path}: a PNG holds ids up to 65,535 only. Write a .tif instead.")
    if suffix in (".tif", ".tiff") and scene is not None and scene.crs:
        map_crs(scene.crs, path)
    if suffix == ".hdr" and scene is not None:
        envi.georeference(path, scene)


def map_writer(
    path: StrPath, scene: Scene, class_ids: Iterable[int], class_names: Mapping[int, str]
) -> AbstractContextManager[Tiles]:
    """Open a class map. ``write(rows, cols, ids)`` takes (height, width) ids, 0 for no data."""
    return _writing(user_path(path), Raster(scene, _names(class_ids, class_names)))


def confidence_writer(
    path: StrPath, scene: Scene, class_ids: Iterable[int], class_names: Mapping[int, str]
) -> AbstractContextManager[Tiles]:
    """Open a file of scores. ``write`` takes (height, width, classes), NaN for no data."""
    raster = Raster(scene, _names(class_ids, class_names), scores=True)
    return _writing(user_path(path), raster)


def _names(class_ids: Iterable[int], class_names: Mapping[int, str]) -> dict[int, str]:
    """Name every class, without the control characters that headers and XML cannot hold."""
    return {
        i: "".join(letter if letter.isprintable() else " " for letter in class_name(i, class_names))
        for i in sorted(map(int, class_ids))
    }


@contextmanager
def _writing(path: Path, raster: Raster) -> Iterator[Tiles]:
    check_map_path(path, confidence=raster.scores, scene=raster.scene, class_ids=raster.names)
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff", ".hdr") and not raster.scores and not raster.indexed:
        notice(f"{path}: with ids above 65,535 the map can have no table of colours.")
    if suffix == ".npy":
        with atomic_path(path) as temporary, temporary.open("w+b") as file:
            header = f"{raster.shape}, 'fortran_order': False, 'descr': '{raster.dtype.str}', }}"
            file.write((_NPY_START + header.encode()).ljust(_NPY_HEADER_BYTES + 9) + b"\n")
            yield Tiles(file, raster)
    elif suffix == ".hdr":
        binary = envi.binary_path(path)
        with atomic_path(path) as temporary_header, atomic_path(binary) as temporary:
            temporary_header.write_bytes(envi.header_text(path, raster).encode("utf-8"))
            with temporary.open("w+b") as file:
                yield Tiles(file, raster)
        Path(f"{binary}.aux.xml").unlink(missing_ok=True)
    else:
        # Compressed formats are written in one pass at the end, so tiles may come in any order.
        finish = {".h5": _write_hdf5, ".png": _write_png}.get(suffix, write_geotiff)
        with atomic_path(path) as temporary, tempfile.TemporaryFile(dir=temporary.parent) as file:
            tiles = Tiles(file, raster)
            yield tiles
            finish(temporary, raster, tiles)
        if finish is write_geotiff:
            replace_sidecars(path, raster)


def _is_hdf5_map(path: Path) -> bool:
    import h5py

    with h5py.File(path) as file:
        return bool(file.attrs.get("writer") == f"{WRITER} predict" and len(file) == 3)


def _write_hdf5(path: Path, raster: Raster, tiles: Tiles) -> None:
    import h5py

    scene = raster.scene
    # Through a Python file, a full disk is an OSError and not a failure inside HDF5's clean-up.
    with path.open("w+b") as output, h5py.File(output, "w") as file:
        file.attrs["writer"] = f"{WRITER} predict"
        name = "scores" if raster.scores else "labels"
        values = file.create_dataset(name, raster.shape, raster.dtype)
        for rows, strip in tiles.strips():
            values[rows] = strip
        attributes = {"nodata": raster.nodata, "crs": scene.crs, "transform": scene.transform}
        values.attrs.update({key: value for key, value in attributes.items() if value is not None})
        file["class_ids"] = list(raster.names)
        file["class_names"] = np.array(list(raster.names.values()), h5py.string_dtype())


def _write_png(path: Path, raster: Raster, tiles: Tiles) -> None:
    """Write the ids themselves: as palette indices, or as 16-bit grey if one is above 255."""
    from PIL import Image, PngImagePlugin

    ids = np.empty(raster.shape, raster.dtype)
    for rows, strip in tiles.strips():
        ids[rows] = strip
    image = Image.fromarray(ids)
    if raster.dtype.itemsize == 1:
        colours = palette(raster.names)
        image.putpalette([level for i in range(256) for level in colours.get(i, (0, 0, 0))])
    else:
        notice("With ids above 255 the PNG is 16-bit grey and looks dark; a .tif has colours.")
    text = PngImagePlugin.PngInfo()
    text.add_itxt("class_names", json.dumps(raster.names, ensure_ascii=False))
    image.save(path, "PNG", pnginfo=text, transparency=0)
