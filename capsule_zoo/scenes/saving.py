"""Writing a scene in the library's own HDF5 layout."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import WRITER, Output, StrPath, atomic_path, claim_outputs, user_path
from capsule_zoo.scenes.io.axes import USUAL
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.opening import open_and_explain
from capsule_zoo.scenes.scene import Scene


def convert_scene(
    source: StrPath,
    destination: StrPath,
    options: ReadOptions | None = None,
    *,
    data_dir: StrPath | None = None,
    force: bool = False,
) -> Scene:
    """Write any readable scene with its labels to an ``.h5`` file, unchanged, and return it."""
    path = user_path(destination)
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise InputError(f"{path}: a scene is written as HDF5. Give a name that ends in .h5.")
    with claim_outputs([Output(path, _is_converted)], force=force, inputs=[source]) as claim:
        opened = open_and_explain(source, options, data_dir)
        claim.add_inputs([opened.labels_source or source])
        _write_scene(opened.scene, path)
    return opened.scene


def _is_converted(path: Path) -> bool:
    """A file to which someone has since added arrays, such as labels, is no longer just ours."""
    import h5py

    with h5py.File(path) as file:
        return bool(file.attrs.get("writer") == _sign(file))


def _sign(names: Iterable[str]) -> str:
    return f"{WRITER} convert: {', '.join(sorted(names))}"


def _write_scene(scene: Scene, path: Path) -> None:
    import h5py

    # Through a Python file, a full disk is an OSError and not a failure inside HDF5's clean-up.
    with (
        atomic_path(path) as temporary,
        temporary.open("w+b") as output,
        h5py.File(output, "w") as file,
    ):
        cube = file.create_dataset("cube", scene.shape, scene.cube.dtype.newbyteorder("="))
        for rows in scene.strips():
            cube[rows] = scene.read(rows)
        for dimension, name in zip(cube.dims, USUAL, strict=True):
            dimension.label = name
        cube.attrs.update(_cube_attributes(scene))
        if scene.labels is not None:
            smallest = np.min_scalar_type(int(scene.labels.max()))
            file.create_dataset("labels", data=scene.labels.astype(smallest), compression="gzip")
            file["labels"].attrs["nodata"] = 0
        if scene.wavelengths is not None:
            file["wavelengths"] = scene.wavelengths
            file["wavelengths"].attrs["units"] = "nm"
        if scene.good_bands is not None:
            file["good_bands"] = scene.good_bands
        if scene.class_names:
            ids = sorted(scene.class_names)
            names = [_storable(scene.class_names[class_id]) for class_id in ids]
            file["class_ids"], file["class_names"] = ids, np.array(names, h5py.string_dtype())
        if scene.class_colours and scene.labels is not None:
            table = [(key, *colour) for key, colour in scene.class_colours.items()]
            file["labels"].attrs["colours"] = table
        file.attrs["writer"] = _sign(file)


def _cube_attributes(scene: Scene) -> dict[str, object]:
    attributes = {
        "scale_factor": scene.scale if np.any(scene.scale != 1) else None,
        "add_offset": scene.offset if np.any(scene.offset != 0) else None,
        "nodata": scene.nodata,
        "missing_value": scene.fills if scene.fills and scene.nodata is not None else None,
        "has_alpha": scene.has_alpha or None,
        "crs": scene.crs and _storable(scene.crs),
        "transform": scene.transform,
    }
    for key, value in scene.envi_georeference.items():
        attributes[f"envi_{key.replace(' ', '_')}"] = _storable(value)
    return {key: value for key, value in attributes.items() if value is not None}


def _storable(text: str) -> str:
    """HDF5 strings can hold neither NUL nor a lone surrogate."""
    return text.replace("\x00", "").encode("utf-8", "replace").decode("utf-8")
