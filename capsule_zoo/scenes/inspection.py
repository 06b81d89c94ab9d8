"""What ``inspect`` does."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.scenes.bands import band_ranges
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.io.variables import NoCubeError
from capsule_zoo.scenes.labels.classes import LabelMap
from capsule_zoo.scenes.labels.finding import LabelSource
from capsule_zoo.scenes.labels.rasters import looks_like_classes, raster_labels
from capsule_zoo.scenes.opening import Opened, open_and_explain

_STRIP_BYTES = 16 << 20


def inspect_scene(
    source: StrPath, options: ReadOptions | None = None, *, data_dir: StrPath | None = None
) -> dict[str, Any]:
    """Describe what is in a file and how it will be read, as a dictionary fit for JSON.

    A file that holds only label maps is described too, with ``kind`` set to ``labels``.
    """
    try:
        opened = open_and_explain(source, options, data_dir)
    except NoCubeError:
        described = _label_file(user_path(source), options or ReadOptions())
        if described is None:
            raise
        return described
    scene = opened.scene
    labels = None if scene.labels is None else LabelMap(scene.labels, scene.class_names)
    nodata = scene.nodata
    return {
        "kind": "scene",
        "source": scene.source,
        "reader": opened.reader,
        "arrays": _arrays(opened.variables),
        "cube_key": opened.cube_key,
        "axes": ",".join(opened.axes),
        "shape": list(scene.shape),
        "dtype": scene.cube.dtype.name,
        "wavelengths": _listed(scene.wavelengths),
        "bad_bands": band_ranges(~scene.usable_bands) or None,
        "bands": _describe_bands(opened),
        "scale": _listed(scene.scale),
        "offset": _listed(scene.offset),
        "nodata": nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        "crs": scene.crs,
        "transform": _listed(scene.transform),
        "labels": labels and _classes(labels, opened.labels_source),
        "as_labels": _as_labels(opened),
    }


def _describe_bands(opened: Opened) -> list[dict[str, Any]]:
    """Give each band's range of stored values and its share of no-data, over the whole cube."""
    scene, cube = opened.scene, opened.variables.get(opened.cube_key or "")
    rows, cols, bands = scene.shape
    low, high, missing = np.full(bands, np.inf), np.full(bands, -np.inf), np.zeros(bands, int)
    for strip in scene.strips(_STRIP_BYTES):
        block = scene.read(strip).reshape(-1, bands)
        gaps = scene.gaps(block) | scene.blank(block)[:, None]
        missing += gaps.sum(axis=0)
        low = np.minimum(low, np.where(gaps, np.inf, block).min(axis=0))
        high = np.maximum(high, np.where(gaps, -np.inf, block).max(axis=0))
    return [
        {
            "band": band + 1,
            "name": cube.band_names[band] if cube and cube.band_names else None,
            "min": float(low[band]) if low[band] <= high[band] else None,
            "max": float(high[band]) if low[band] <= high[band] else None,
            "nodata_share": float(missing[band] / (rows * cols)),
        }
        for band in range(bands)
    ]


def _listed(values: Any) -> Any:
    return None if values is None else np.asarray(values, np.float64).tolist()


def _arrays(variables: dict[str, Variable]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(found.data.shape), "dtype": found.data.dtype.name}
        for name, found in variables.items()
    ]


def _classes(labels: LabelMap, source: str | None) -> dict[str, Any]:
    ids, counts = np.unique(labels.ids[labels.ids > 0], return_counts=True)
    classes = [
        {"id": class_id, "name": labels.names.get(class_id), "pixels": count}
        for class_id, count in zip(ids.tolist(), counts.tolist(), strict=True)
    ]
    return {"source": source, "pixels": int(counts.sum()), "classes": classes}


def _as_labels(opened: Opened) -> dict[str, Any] | None:
    """Describe a raster of one band as the label map that it may be."""
    scene = opened.scene
    if scene.shape[2] > 1 or scene.labels is not None or opened.cube_key is None:
        return None
    try:
        found = raster_labels(Path(scene.source), opened.variables[opened.cube_key], {})
    except InputError:
        return None
    return _classes(found, scene.source)


def _label_file(path: Path, options: ReadOptions) -> dict[str, Any] | None:
    source = LabelSource(path)
    variables = source.variables or {}
    for name, grid in source.grids(options.labels_key).items():
        found = variables[name]
        if min(grid) > 1 and (len(found.data.shape) == 3 or looks_like_classes(found, found.data)):
            return {
                "kind": "labels",
                "source": str(path),
                "arrays": _arrays(variables),
                "shape": [*grid, 1],
                "dtype": found.data.dtype.name,
                "labels": _classes(raster_labels(path, found, {}), name),
            }
    return None
