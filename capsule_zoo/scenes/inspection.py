"""What ``inspect`` does."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.scenes.bands import band_ranges
from capsule_zoo.scenes.io.reader import NoCubeError, ReadOptions, Variable
from capsule_zoo.scenes.labels.classes import LabelMap
from capsule_zoo.scenes.labels.finding import open_labels
from capsule_zoo.scenes.labels.rasters import looks_like_classes, read_raster
from capsule_zoo.scenes.opening import Opened, open_and_explain
from capsule_zoo.scenes.scene import Scene


def inspect_scene(
    source: StrPath, options: ReadOptions | None = None, *, data_dir: StrPath | None = None
) -> dict[str, Any]:
    """Describe what is in a file and how it will be read, as a dictionary fit for JSON.

    A file that holds only label maps is described too, with ``kind`` set to ``labels``.
    """
    try:
        return _describe_scene(open_and_explain(source, options, data_dir))
    except NoCubeError:
        labels = open_labels(user_path(source))
        variables = labels.variables or {}
        for name, grid in labels.list_grids(options.labels_key if options else None).items():
            found = variables[name]
            if min(grid) > 1 and (len(found.data.shape) == 3 or looks_like_classes(found)):
                return {
                    "kind": "labels",
                    "source": str(labels.path),
                    "arrays": _describe_arrays(variables),
                    "shape": [*grid, 1],
                    "dtype": found.data.dtype.name,
                    "labels": _count_classes(read_raster(labels.path, found, {}), name),
                }
        raise


def _describe_scene(opened: Opened) -> dict[str, Any]:
    scene, cube = opened.scene, opened.variables.get(opened.cube_key or "")
    nodata, labels, as_labels = scene.nodata, None, None
    if scene.labels is not None:
        labels = _count_classes(LabelMap(scene.labels, scene.class_names), opened.labels_source)
    elif cube and scene.shape[2] == 1:
        with suppress(InputError):
            as_labels = _count_classes(read_raster(Path(scene.source), cube, {}), scene.source)
    return {
        "kind": "scene",
        "source": scene.source,
        "reader": opened.reader,
        "arrays": _describe_arrays(opened.variables),
        "cube_key": opened.cube_key,
        "axes": ",".join(opened.axes),
        "shape": list(scene.shape),
        "dtype": scene.cube.dtype.name,
        "wavelengths": np.asarray(scene.wavelengths).tolist(),
        "bad_bands": band_ranges(~scene.usable_bands) or None,
        "bands": _describe_bands(scene, cube.band_names if cube else ()),
        "scale": np.asarray(scene.scale).tolist(),
        "offset": np.asarray(scene.offset).tolist(),
        "nodata": nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        "crs": scene.crs,
        "transform": np.asarray(scene.transform).tolist(),
        "labels": labels,
        "as_labels": as_labels,
    }


def _describe_bands(scene: Scene, names: tuple[str, ...]) -> list[dict[str, Any]]:
    """Give each band's range of stored values and its share of no-data, over the whole cube."""
    rows, cols, bands = scene.shape
    low, high, missing = np.full(bands, np.inf), np.full(bands, -np.inf), np.zeros(bands, int)
    for strip in scene.strips(16 << 20):
        block = scene.read(strip).reshape(-1, bands)
        gaps = scene.gaps(block) | scene.blank(block)[:, None]
        missing += gaps.sum(axis=0)
        low = np.minimum(low, np.where(gaps, np.inf, block).min(axis=0))
        high = np.maximum(high, np.where(gaps, -np.inf, block).max(axis=0))
    return [
        {
            "band": band + 1,
            "name": names[band] if names else None,
            "min": float(low[band]) if low[band] <= high[band] else None,
            "max": float(high[band]) if low[band] <= high[band] else None,
            "nodata_share": float(missing[band] / (rows * cols)),
        }
        for band in range(bands)
    ]


def _describe_arrays(variables: dict[str, Variable]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(found.data.shape), "dtype": found.data.dtype.name}
        for name, found in variables.items()
    ]


def _count_classes(labels: LabelMap, source: str | None) -> dict[str, Any]:
    ids, counts = np.unique(labels.ids[labels.ids > 0], return_counts=True)
    classes = [
        {"id": class_id, "name": labels.names.get(class_id), "pixels": count}
        for class_id, count in zip(ids.tolist(), counts.tolist(), strict=True)
    ]
    return {"source": source, "pixels": int(counts.sum()), "classes": classes}
