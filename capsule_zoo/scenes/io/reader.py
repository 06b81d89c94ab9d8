"""Readers: their contract, finding the one for a file, and picking among the arrays it lists."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.registry import list_components, load_component
from capsule_zoo.scenes.io.limits import file_head, list_first, reading, shape_text
from capsule_zoo.scenes.scene import Array, Metadata

# More bands than a colour preview or a set of quality masks has.
FEW_BANDS = 4

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".geojson", ".json", ".shp", ".gpkg")
_RESHAPE = "Reshape a flattened cube, unless it is MATLAB's, with nRow and nCol beside it."
_ADVICE = {
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` to get the data",
    b"<!doctype html|<html": "it is a web page, so its download failed. Download it again",
    b"pk\x03\x04|\x1f\x8b": "it is a zip or gzip archive. Unpack it and pass the file inside",
    b"\x0e\x03\x13\x01": "it is HDF4. Convert it with `gdal_translate` or `h4toh5`",
    b"\xff\xd8\xff": "it is a JPEG, which alters values. Export it as PNG or GeoTIFF",
    b"\x89png": "it is a picture. If it is a label map, pass it to --labels",
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Settles what a file leaves open. Most files need none of it.

    Args:
        labels: A label file, which takes the place of any labels in the scene's own file.
        cube_key: The variable that holds the cube.
        labels_key: The variable, table column or polygon property that holds the classes.
        axes: The order of the cube's axes in the file, such as ``bands,rows,cols``.
        drop_bands: Bands to leave out, counted from 1 or in nm: ``1-4,103,1340-1445nm``.
        index_base: What a label table calls the first row and column: 0 or 1.
        labels_crs: The coordinate system of labelled points or polygons, such as ``EPSG:4326``,
            or ``scene`` for the scene's own.
    """

    labels: str | None = None
    cube_key: str | None = None
    labels_key: str | None = None
    axes: str | None = None
    drop_bands: str | None = None
    index_base: int | None = None
    labels_crs: str | None = None


@dataclass(frozen=True, eq=False)
class Variable(Metadata):
    """A 2-D or 3-D numeric array in a file, with whatever ``Metadata`` the file has for it.

    Attributes:
        data: The values: a NumPy array, or a ``FileArray`` to leave them on disk.
        axes: The order of the axes, such as ``"bands,rows,cols"``, if the file says.
        usual_axes: The order to assume for a 3-D array if nothing settles it.
        band_names: What ``inspect`` calls each band.
    """

    data: Array
    axes: str | None = None
    usual_axes: str = "rows,cols,bands"
    band_names: tuple[str, ...] = ()


class Reader(ABC):
    """Lists the arrays in one kind of file.

    Choosing the cube and the labels among them, settling the order of axes and checking the
    result are done for every reader alike, by ``open_scene``.

    Attributes:
        priority: Of the readers that recognise a file, the highest reads it. The built-in ones
            are below 0, so a reader of one sensor's HDF5 layout comes before the general one.
    """

    priority: ClassVar[int] = 0

    @abstractmethod
    def recognises(self, path: Path, head: bytes) -> bool:
        """Say whether the file, whose first 4096 bytes are ``head``, is of this kind."""

    @abstractmethod
    def read(self, path: Path) -> dict[str, Variable]:
        """Return the file's possible cubes and label maps by name, or raise ``InputError``."""


class NoCubeError(InputError):
    """The file holds no cube, though it may hold labels."""


def _find_reader(path: Path) -> tuple[str, Reader]:
    head, readers = file_head(path), {}
    for name in list_components("reader"):
        try:
            readers[name] = load_component("reader", name)()
        except Exception as error:
            notice(f"The reader '{name}' cannot be loaded and is skipped: {error}")
    for name, reader in sorted(readers.items(), key=lambda pair: -pair[1].priority):
        try:
            if reader.recognises(path, head):
                return name, reader
        except Exception as error:
            notice(f"The reader '{name}' failed and is skipped: {error}")
    raise NoCubeError(explain_unknown_format(path))


def read_variables(path: Path) -> tuple[str, dict[str, Variable]]:
    """Return the name of the reader that recognises the file, and the arrays that it finds."""
    name, reader = _find_reader(path)
    with reading(path):
        variables = reader.read(path)
    if any("\ufffd" in "".join(found.class_names.values()) for found in variables.values()):
        raise InputError(f"{path}: its class names are not UTF-8. Save them as UTF-8.")
    return name, variables


def explain_unknown_format(path: Path) -> str:
    """Return the message for a file that nothing reads, with advice if it is a known kind."""
    head = file_head(path).lstrip().lower()
    for magic, advice in _ADVICE.items():
        if re.match(magic, head):
            return f"{path}: {advice}."
    if path.suffix.lower() in _LABEL_SUFFIXES:
        return f"{path}: it is not a cube. If it holds points or polygons, pass it to --labels."
    return (
        f"{path}: none of the readers ({', '.join(list_components('reader'))}) recognises its "
        f"content. If it is a raw ENVI binary, put its header beside it as {path.stem}.hdr; "
        "otherwise it is damaged, or must be exported in one of those formats."
    )


def list_variables(variables: Mapping[str, Variable]) -> str:
    """Return the names and shapes of some variables, for a message."""
    entries = (f"{name} ({shape_text(found.data.shape)})" for name, found in variables.items())
    return list_first(entries) or "none"


def match_key(path: Path, names: Collection[str], key: str, flag: str) -> str:
    """Return the name that ``key`` means, in full or by its last parts, however it is spelt."""

    def simplify(name: str) -> str:
        return "/" + re.sub(r"[^\w/]|_", "", name.replace(".", "/").casefold()).strip("/")

    found = [key] if key in names else [n for n in names if simplify(n).endswith(simplify(key))]
    if len(found) != 1:
        raise InputError(f"{path}: it has no one '{key}' ({flag}). {choices(key, names)}")
    return found[0]


def choose_cube(path: Path, variables: dict[str, Variable], key: str | None) -> str:
    """Return the name of the cube: the one asked for, or the only one that can be meant."""
    depths = {name: min(v.data.shape) for name, v in variables.items() if len(v.data.shape) == 3}
    if not depths:
        raise NoCubeError(
            f"{path}: found no 3-D array of real numbers (its arrays: {list_variables(variables)})"
            f". If it is a label map, pass it to --labels. {_RESHAPE}"
        )
    if key is not None:
        return match_key(path, depths, key, "--cube-key")
    deep = [name for name in depths if depths[name] > 1] or list(depths)
    chosen, *rivals = [name for name in deep if depths[name] > FEW_BANDS] or deep
    listed = list_variables({name: variables[name] for name in deep})
    pixels = math.prod(variables[chosen].data.shape) // max(1, depths[chosen])
    tables = [v.data.shape for v in variables.values() if len(v.data.shape) == 2]
    if depths[chosen] <= FEW_BANDS and any(pixels in s and min(s) > FEW_BANDS for s in tables):
        raise InputError(f"{path}: '{chosen}' may be only a preview (--cube-key). {_RESHAPE}")
    if rivals:
        raise InputError(
            f"{path}: found {len(deep)} 3-D arrays, so the cube is ambiguous: {listed}. "
            f"Choose one, for example --cube-key {chosen}."
        )
    if len(deep) > 1:
        notice(f"{path}: of {listed}, the cube is '{chosen}'; --cube-key changes that.")
    return chosen
