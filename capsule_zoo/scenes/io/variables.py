"""Finding the reader of a file by its content, and picking among the arrays that it lists."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from capsule_zoo._base.errors import InputError, choices, notice
from capsule_zoo.registry import list_components, load_component
from capsule_zoo.scenes.io.limits import reading, shape_text
from capsule_zoo.scenes.io.reader import Reader, Variable

HEAD_BYTES = 4096
# More bands than a colour preview or a set of quality masks has.
FEW_BANDS = 4

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".geojson", ".json", ".shp", ".gpkg")
_PNG = b"\x89png"
_ADVICE = {
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` to get the data",
    b"<!doctype html": "it is a web page, so its download failed. Download it again",
    b"<html": "it is a web page, so its download failed. Download it again",
    b"pk\x03\x04": "it is a zip archive. Unpack it and pass the file inside",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x0e\x03\x13\x01": "it is HDF4. Convert it with `gdal_translate` or `h4toh5`",
    b"\xff\xd8\xff": "it is a JPEG, which alters values. Export it as PNG or GeoTIFF",
    _PNG: "it is a picture. If it is a label map, pass it to --labels",
}


class NoCubeError(InputError):
    """The file holds no cube, though it may hold labels."""


def file_head(path: Path) -> bytes:
    """Return the first bytes of a file, or say why there are none."""
    with reading(path):
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Pass the file in it that holds the data.")
        if not path.exists():
            raise InputError(f"{path}: no such file. Check the name and the folder.")
        if not path.is_file():
            raise InputError(f"{path}: is not a regular file. Save the data to one first.")
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    if not head:
        raise InputError(f"{path}: the file is empty. Copy or export it again.")
    return head


def find_reader(path: Path) -> tuple[str, Reader] | None:
    """Return the name of the reader that recognises the file, and that reader."""
    head = file_head(path)
    readers = {}
    for name in list_components("reader"):
        with _skipping(name):
            readers[name] = load_component("reader", name)()
    for name, reader in sorted(readers.items(), key=lambda pair: -pair[1].priority):
        with _skipping(name):
            if reader.recognises(path, head):
                return name, reader
    return None


@contextmanager
def _skipping(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notice(f"The reader '{name}' failed and is skipped: {error}")


def read_variables(path: Path) -> tuple[str, dict[str, Variable]]:
    """Return the name of the file's reader, and the arrays that it finds."""
    found = find_reader(path)
    if found is None:
        raise unknown_format(path)
    with reading(path):
        return found[0], found[1].read(path)


def unknown_format(path: Path) -> InputError:
    """Return the error for a file that nothing reads, with advice if it is a known kind."""
    head = file_head(path).lstrip().lower()
    for magic, advice in _ADVICE.items():
        if head.startswith(magic):
            return (NoCubeError if magic == _PNG else InputError)(f"{path}: {advice}.")
    if path.suffix.lower() in _LABEL_SUFFIXES:
        return InputError(
            f"{path}: it is not a cube. If it holds labelled points or polygons, give the cube "
            "and pass this file to --labels."
        )
    return InputError(
        f"{path}: none of the readers ({', '.join(list_components('reader'))}) recognises its "
        f"content. If it is a raw ENVI binary, put its header beside it as {path.stem}.hdr; "
        "otherwise it is damaged, or must be exported in one of those formats."
    )


def listing(variables: dict[str, Variable]) -> str:
    """Return the names and shapes of some variables, for a message."""
    entries = [f"{key} ({shape_text(found.data.shape)})" for key, found in variables.items()]
    return ", ".join(entries[:12]) + (", ..." if len(entries) > 12 else "")


def words(name: str) -> list[str]:
    """Split a name such as ``trainLabels_2`` into lower-case words."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def named(path: Path, variables: dict[str, Variable], key: str, flag: str) -> str:
    """Return the variable that ``key`` names, in full or by its last parts, in any case."""
    if key in variables:
        return key
    wanted = "/" + key.replace(".", "/").strip("/").lower()
    found = [name for name in variables if f"/{name.replace('.', '/').lower()}".endswith(wanted)]
    if len(found) != 1:
        raise InputError(f"{path}: {flag} {key} names no one array. {choices(key, variables)}")
    return found[0]


def choose_cube(path: Path, variables: dict[str, Variable], key: str | None) -> str:
    """Return the name of the cube: the one asked for, or the only one that can be meant."""
    cubes = {name: found for name, found in variables.items() if len(found.data.shape) == 3}
    if key is not None:
        key = named(path, variables, key, "--cube-key")
        if key not in cubes:
            raise InputError(
                f"{path}: --cube-key must name a 3-D array, not {listing({key: variables[key]})}. "
                f"Its 3-D arrays: {listing(cubes) or 'none'}."
            )
        return key
    if not cubes:
        raise NoCubeError(
            f"{path}: found no 3-D array of real numbers"
            + (f", only {listing(variables)}" if variables else "")
            + ". If it is a label map, pass it to --labels. A flattened cube (bands x pixels) "
            "needs the scalars nRow and nCol beside it."
        )
    deep = {name: found for name, found in cubes.items() if min(found.data.shape) > 1} or cubes
    spectral = [name for name, found in deep.items() if min(found.data.shape) > FEW_BANDS]
    if len(deep) > 1 and len(spectral) != 1:
        raise InputError(
            f"{path}: found {len(deep)} 3-D arrays, so the cube is ambiguous: {listing(deep)}. "
            f"Choose one, for example --cube-key {next(iter(deep))}."
        )
    if len(deep) > 1:
        notice(f"{path}: of {listing(deep)}, the cube is '{spectral[0]}'; --cube-key changes that.")
        return spectral[0]
    return next(iter(deep))
