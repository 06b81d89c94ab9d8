"""A map as a cloud-optimised GeoTIFF."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from xml.sax.saxutils import escape

import numpy as np

from capsule_zoo._base.files import WRITER, Output, atomic_path, begins_with, write_text
from capsule_zoo.maps.raster import Raster

_BLOCK = 256
_LAYOUT = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "interleave": "band"}
_CLOUD_LAYOUT = {"blocksize": _BLOCK, "compress": "deflate", "overviews": "force_use_existing"}
_SIDECARS = (".aux.xml", ".ovr", ".msk")
_CACHE_BYTES = 64 << 20


def list_outputs(path: Path) -> list[Output]:
    """Return the map, its names file, and what GDAL derives from a map, which goes when it does."""
    is_derived = begins_with(rb"<PAMDataset|II[*+]\0|MM\0[*+]")
    is_names = begins_with(rb"<PAMDataset>.*<CategoryNames>\s*<Category>No data<")

    def is_sidecar(file: Path) -> bool:
        return is_names(file) or (is_derived(file) and _is_map(path))

    return [Output(path, _is_map), *(Output(Path(f"{path}{s}"), is_sidecar) for s in _SIDECARS)]


@contextmanager
def open_writer(path: Path, raster: Raster) -> Iterator[Raster]:
    """Write the GeoTIFF, and the ``.aux.xml`` in which GDAL looks for class names."""
    from rasterio._err import CPLE_BaseError

    raster.parse_crs()  # One that GDAL does not know is refused before any work is done.
    with atomic_path(path) as temporary, TemporaryFile(dir=temporary.parent) as file:
        yield raster.keep_in(file)
        # Under this name the draft is cleared like any temporary file that a killed process left.
        draft = temporary.absolute().with_suffix(".draft")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*geotransform")
                _compress(temporary.absolute(), draft, raster)
        except CPLE_BaseError as error:
            raise OSError(str(error)) from error
        finally:
            draft.unlink(missing_ok=True)
    # Statistics, overviews and masks that a GIS left would show the earlier map.
    for suffix in _SIDECARS:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    if raster.indexed:
        names = "".join(f"<Category>{escape(name)}</Category>\n" for name in raster.list_names())
        band = f'<PAMRasterBand band="1"><CategoryNames>\n{names}</CategoryNames></PAMRasterBand>'
        write_text(f"{path}.aux.xml", f"<PAMDataset>{band}</PAMDataset>\n")


def _compress(path: Path, draft: Path, raster: Raster) -> None:
    """Only a copy can be cloud-optimised, as its overviews come first in the file."""
    import rasterio.shutil

    transform, names = raster.scene.transform, raster.names
    profile = {
        "height": raster.shape[0],
        "width": raster.shape[1],
        "count": len(raster.band_names),
        "dtype": raster.dtype.name,
        "compress": "deflate",
        "zlevel": 1,
        "nodata": raster.nodata,
        "crs": raster.parse_crs(),
        "transform": rasterio.Affine.from_gdal(*transform) if transform else None,
    }

    def read_planes() -> Iterator[tuple[object, np.ndarray]]:
        for rows, values in raster.read_strips(_BLOCK):
            window = (rows.start, rows.stop), (0, raster.shape[1])
            yield window, np.atleast_3d(values).transpose(2, 0, 1)

    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_PAM_ENABLED=False):
        with rasterio.open(draft, "w", "GTiff", bigtiff="if_safer", **profile, **_LAYOUT) as file:
            file.update_tags(TIFFTAG_SOFTWARE=WRITER)
            file.descriptions = raster.band_names
            if not raster.scores:
                file.update_tags(1, **{f"CLASS_{key}": name for key, name in names.items()})
            if raster.indexed:
                file.write_colormap(1, {0: (0, 0, 0, 0), **raster.colours})
            for window, planes in read_planes():
                file.write(planes, window=window)
            # A mean of ids would be some other class.
            method = rasterio.enums.Resampling["average" if raster.scores else "mode"]
            halvings = math.ceil(math.log2(max(raster.shape[:2]) / _BLOCK))
            file.build_overviews([2 << level for level in range(halvings)], method)
        rasterio.shutil.copy(draft, path, "COG", bigtiff="if_safer", **_CLOUD_LAYOUT)
        # GDAL only logs a write that fails as the file closes, as on a full disk.
        with rasterio.open(path) as file:
            for window, planes in read_planes():
                if not np.array_equal(file.read(window=window), planes, equal_nan=raster.scores):
                    raise OSError("it does not read back as it was written")


def _is_map(path: Path) -> bool:
    """Class maps of version 0.1 name no software, and are known by their band's tags."""
    import rasterio

    with warnings.catch_warnings(action="ignore"), rasterio.open(path.absolute()) as file:
        has_names = any(tag.startswith("CLASS_") for tag in file.tags(1))
        is_earlier = has_names and file.descriptions == ("class",) and file.profile["tiled"]
        return bool(file.tags().get("TIFFTAG_SOFTWARE") == WRITER or is_earlier)
