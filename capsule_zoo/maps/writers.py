"""Writing maps tile by tile. A file appears whole, or the one that was there stays."""

import json
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from capsule_zoo.errors import InputError, notice
from capsule_zoo.evaluation.metrics import class_name
from capsule_zoo.files import StrPath, atomic_path, require_writable, user_path
from capsule_zoo.maps import envi
from capsule_zoo.maps.colours import palette
from capsule_zoo.maps.crs import map_crs
from capsule_zoo.maps.geotiff import replace_sidecars, write_geotiff
from capsule_zoo.maps.raster import Raster, Tiles
from capsule_zoo.scenes.labels import find_siblings
from capsule_zoo.scenes.limits import shape_text
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.variables import read_variables

SUFFIXES = (".tif", ".tiff", ".hdr", ".h5", ".npy", ".png")
_SELF_DESCRIBING = (".tif", ".tiff", ".h5", ".hdf5", ".he5", ".nc", ".mat", ".npy", ".npz")
_LARGEST_16_BIT = 65_535


def check_map_path(
    path: StrPath,
    *,
    confidence: bool = False,
    scene: Scene | None = None,
    class_ids: Collection[int] = (),
    keep: Iterable[StrPath] = (),
) -> None:
    """Refuse now what could not be written later, or would destroy an input.

    Args:
        path: Where the map is to go.
        confidence: Whether it holds scores and not ids.
        scene: The scene, whose files and georeference are considered.
        class_ids: The ids that it must be able to hold.
        keep: Other files that must survive, such as the labels.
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
    require_writable(path.parent)
    inputs = [*(user_path(name) for name in keep), *_scene_files(scene)]
    inputs += [labels for source in inputs for labels in find_siblings(source)]
    for target in (path, envi.binary_path(path)) if suffix == ".hdr" else (path,):
        for source in inputs:
            if any(_same(target, part) for part in _with_headers(source)):
                raise InputError(
                    f"{path}: writing it would destroy the input {source}. Choose another name, "
                    f"such as {path.with_stem(path.stem + '_map').name}."
                )
    _require_no_cube(path, len(class_ids) if confidence else 1)
    if suffix == ".hdr":
        _require_free_envi_name(path)
        if scene is not None:
            envi.georeference(path, scene)


def _require_no_cube(path: Path, bands: int) -> None:
    """An earlier map, with as many bands, may be replaced. A scene may be someone's only copy."""
    try:
        variables = read_variables(path)[1] if path.is_file() else {}
    except InputError:
        return
    for shape in (variable.data.shape for variable in variables.values()):
        if len(shape) == 3 and bands not in shape:
            raise InputError(
                f"{path}: holds a cube of {shape_text(shape)}, which writing would destroy. Choose "
                "another name, or delete it first."
            )


def _scene_files(scene: Scene | None) -> list[Path]:
    names = () if scene is None else (scene.source, getattr(scene.cube, "path", None))
    return [Path(name) for name in names if name and Path(name).is_file()]


def _with_headers(source: Path) -> list[Path]:
    if source.suffix.lower() in _SELF_DESCRIBING or not source.is_file():
        return [source]
    return [source, source.with_suffix(".hdr"), Path(f"{source}.hdr")]


def _same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _require_free_envi_name(header: Path) -> None:
    """A header finds its values by name, so a namesake would be read, or replaced, by mistake."""
    binary = envi.binary_path(header)
    rivals = {header.with_suffix(""), Path(f"{binary}.hdr"), binary.with_suffix(".hdr")}
    rivals -= {header, binary}
    if header.exists() != binary.exists():
        rivals |= {header, binary}
    if taken := sorted(rival for rival in rivals if rival.is_file()):
        raise InputError(
            f"{header}: the map would be {header.name} and {binary.name}, but {taken[0].name} is "
            "there already and is not half of such a pair. Choose another name, or move that file."
        )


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
            header = {"descr": raster.dtype.str, "fortran_order": False, "shape": raster.shape}
            np.lib.format.write_array_header_1_0(file, header)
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


def _write_hdf5(path: Path, raster: Raster, tiles: Tiles) -> None:
    import h5py

    scene = raster.scene
    # Through a Python file, a full disk is an OSError and not a failure inside HDF5's clean-up.
    with path.open("w+b") as output, h5py.File(output, "w") as file:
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
