"""Writing a map as a tiled, compressed GeoTIFF."""

import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.files import WRITER, Output, begins_with, write_text
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.crs import map_crs
from capsule_zoo.maps.raster import Raster, Tiles

_BLOCK = 256
_SIDECARS = (".aux.xml", ".ovr", ".msk")
_CACHE_BYTES = 64 << 20


def write_geotiff(path: Path, raster: Raster, tiles: Tiles) -> None:
    """Write the values with their georeference, colours and names, and check them."""
    import rasterio

    scene, path = raster.scene, path.absolute()
    profile = {
        "height": raster.shape[0],
        "width": raster.shape[1],
        "count": len(raster.names) if raster.scores else 1,
        "dtype": raster.dtype.name,
        "nodata": raster.nodata,
        "crs": map_crs(scene.crs, path) if scene.crs else None,
        "transform": rasterio.Affine.from_gdal(*scene.transform) if scene.transform else None,
    }
    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "interleave": "band"}
    with (
        warnings.catch_warnings(),
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_PAM_ENABLED=False),
    ):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(
            path, "w", "GTiff", compress="deflate", bigtiff="if_safer", **profile, **layout
        ) as file:
            _describe(file, raster)
            for rows, values in tiles.strips(_BLOCK):
                file.write(_planes(values), window=((rows.start, rows.stop), (0, file.width)))
        # GDAL only logs a write that fails as the file closes, as on a full disk.
        with rasterio.open(path) as file:
            for rows, values in tiles.strips(_BLOCK):
                written = file.read(window=((rows.start, rows.stop), (0, file.width)))
                if not np.array_equal(written, _planes(values), equal_nan=raster.scores):
                    raise OSError("it does not read back as it was written")


def is_geotiff_map(path: Path) -> bool:
    """Whether ``write_geotiff`` wrote this. Earlier class maps are known by their band's tags."""
    import rasterio

    with warnings.catch_warnings(action="ignore"), rasterio.open(path.absolute()) as file:
        if file.tags().get("TIFFTAG_SOFTWARE") == WRITER:
            return True
        has_names = any(tag.startswith("CLASS_") for tag in file.tags(1))
        return bool(has_names and file.descriptions == ("class",) and file.profile["tiled"])


def list_sidecars(path: Path) -> list[Output]:
    """Return the names file, and what GDAL derives from a map, which goes when the map does."""
    is_derived = begins_with(rb"<PAMDataset|II[*+]\0|MM\0[*+]")
    is_names = begins_with(rb"<PAMDataset>.*<CategoryNames>\s*<Category>No data<")

    def recognise(sidecar: Path) -> bool:
        return is_names(sidecar) or (is_derived(sidecar) and is_geotiff_map(path))

    return [Output(Path(f"{path}{suffix}"), recognise) for suffix in _SIDECARS]


def replace_sidecars(path: Path, raster: Raster) -> None:
    """Write the ``.aux.xml`` in which GDAL looks for class names."""
    # Statistics, overviews and masks that a GIS left would show the earlier map.
    for suffix in _SIDECARS:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    if raster.indexed:
        write_text(f"{path}.aux.xml", _category_names(raster))


def _planes(values: NDArray[Any]) -> NDArray[Any]:
    return np.atleast_3d(values).transpose(2, 0, 1)


def _describe(file: Any, raster: Raster) -> None:
    file.update_tags(TIFFTAG_SOFTWARE=WRITER)
    if raster.scores:
        file.descriptions = [f"{class_id} {name}" for class_id, name in raster.names.items()]
        return
    file.descriptions = ["class"]
    file.update_tags(1, **{f"CLASS_{class_id}": name for class_id, name in raster.names.items()})
    if raster.indexed:
        colours = {class_id: (*rgb, 255) for class_id, rgb in palette(raster.names).items()}
        file.write_colormap(1, {0: (0, 0, 0, 0), **colours})


def _category_names(raster: Raster) -> str:
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in raster.name_table():
        ElementTree.SubElement(categories, "Category").text = name
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"
