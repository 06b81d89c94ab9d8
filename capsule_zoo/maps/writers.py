"""Writing maps tile by tile. A file appears whole, or the one that was there stays."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output
from capsule_zoo._base.text import class_name, one_line
from capsule_zoo.maps import arrays, envi, geotiff
from capsule_zoo.maps.raster import Raster
from capsule_zoo.scenes.scene import Scene

# By suffix: what opens a writer, and what lists the files that it would write or remove.
_FORMATS = {
    ".tif": (geotiff.open_writer, geotiff.list_outputs),
    ".tiff": (geotiff.open_writer, geotiff.list_outputs),
    ".hdr": (envi.open_writer, envi.list_outputs),
    ".h5": (arrays.open_hdf5, lambda path: [Output(path, arrays.is_hdf5_map)]),
    ".npy": (arrays.open_npy, lambda path: [Output(path, arrays.is_npy_map)]),
    ".png": (arrays.open_png, lambda path: [Output(path, arrays.is_png_map)]),
}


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
    path: Path, scene: Scene, ids: Iterable[int], names: Mapping[int, str], *, scores: bool = False
) -> AbstractContextManager[Raster]:
    """Open a map of the classes ``ids``, 0 for no data; or of their ``scores``, NaN for no data."""
    named = {key: one_line(class_name(key, names)) for key in sorted(map(int, ids))}
    open_writer, _ = _FORMATS[path.suffix.lower()]
    return open_writer(path, Raster(scene, named, scores=scores))
