"""Flight lines cut from one stretch of ground, with labels in several forms."""

import json

import numpy as np
import rasterio
from rasterio import warp

from support.scenes import make_scene

CRS, WEST, NORTH, PIXEL = "EPSG:32616", 500_000, 4_400_000, 10
NAMES = {1: "water", 2: "forest", 3: "urban"}
GROUND = make_scene(120, 30, 8, (1, 2, 3), noise=0)
# Turned, so that every stretch of twelve columns or more holds each class.
CUBE, LABELS = (np.concatenate([x[::5]] * 4, axis=1) for x in (GROUND.cube, GROUND.labels))


def write_raster(path, values, left=0, crs=CRS, west=WEST, names=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    planes = np.atleast_3d(values).transpose(2, 0, 1)
    grid = rasterio.Affine(PIXEL, 0, west + PIXEL * left, 0, -PIXEL, NORTH)
    count, height, width = planes.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, grid, planes.dtype) as file:
        file.write(planes)
        file.update_tags(1, **{f"CLASS_{key}": name for key, name in (names or {}).items()})
    return path


def cut_line(left, width=30):
    """Each line has noise of its own, so that its overlap with another is no copy."""
    part = CUBE[:, left : left + width]
    return (part + np.random.default_rng(left).normal(0, 40, part.shape)).astype(np.float32)


def write_line(path, left, width=30, **where):
    return write_raster(path, cut_line(left, width), left, **where)


def write_points(path, columns=90):
    """Write every labelled pixel of the first columns: as a table, or as GeoJSON in degrees."""
    rows, cols = np.nonzero(LABELS[:, :columns])
    x, y = WEST + PIXEL * (cols + 0.5), NORTH - PIXEL * (rows + 0.5)
    names = [NAMES[key] for key in LABELS[rows, cols]]
    if path.suffix == ".csv":
        path.write_text("x,y,class\n" + "".join(map("{},{},{}\n".format, x, y, names)))
        return path
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Point", "coordinates": place},
            "properties": {"class": name},
        }
        for name, *place in zip(names, *warp.transform(CRS, "EPSG:4326", x, y), strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
