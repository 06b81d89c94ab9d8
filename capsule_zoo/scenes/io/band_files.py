"""A cube that comes band by band: finding each band's file, and stacking the bands."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.georeference import is_same_crs
from capsule_zoo.scenes.io.arrays import FileArray, Window, rearrange
from capsule_zoo.scenes.io.axes import USUAL, parse_axes
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.io.reader import Variable, choose_cube, read_variables
from capsule_zoo.scenes.scene import equals_stored

_RASTERS = (".tif", ".tiff", ".gtif", ".jp2", ".img", ".vrt", ".dat", ".bil", ".bsq", ".asc")
_PLACES = ("*", "R[126]0m/*", "**/IMG_DATA/**/*")
NOT_BANDS = re.compile(
    r"^\.|(?<![a-z\d])(qa|scl|tci|pvi|aot|wvp|msk|gm|mask|thumb\w*|preview|browse|labels?|gt|truth"
    r"|class\w*)(?![a-z])"
)
_NUMBERED = re.compile(r"(?:band|(?<![a-z\d])b)[-_ ]?(\d{1,4})(a|_vcid_\d)?(?![a-z\d])")
_COLOURS = "coastal blue green yellow red rededge rededge1 rededge2 rededge3 nir nir08 nir09 cirrus"
_COLOURS += " swir1 swir16 swir2 swir22 lwir11 lwir12"
_COLOURED = re.compile(rf"(?<![a-z])({_COLOURS.replace(' ', '|')})$")
_BAND_DETAIL = re.compile(r"[\d.]+ ?[nu]m|(ir|irs|edge)[-_ ]?\d+")
_RESOLUTION = re.compile(r"[-_]\d+m(?![a-z])")
# On this band's finer grid, copies of one pixel would fall on both sides of a split.
_PANCHROMATIC = re.compile(r"(?i)l[ceo]0?[789].*_b0?8")
# These products keep 0 for fill, and do not always declare it.
_ZERO_IS_FILL = re.compile(r"(?i)l[cotem]0\d_|t\d\d[a-z]{3}_\d{8}t|.*\.jp2$")


class _BandId(NamedTuple):
    """What a file's name says of its band. Bands are stacked in this order."""

    number: float
    suffix: str = ""
    colour: str = ""

    def __str__(self) -> str:
        return self.colour or f"{self.number:g}{self.suffix}"


def is_pattern(path: Path) -> bool:
    """Say whether a path has wildcards, and is not the name of a file as it stands."""
    return glob.has_magic(str(path)) and not path.exists()


def holds_bands(folder: Path) -> bool:
    """Say whether a folder's files are bands and not photos: single, and named so or on a map."""
    files = [file for file, *_ in find_bands(folder)]
    try:
        first = _read_band(files[0]) if len(files) > 1 else None
    except InputError:
        return False
    return first is not None and bool(first.transform or _NUMBERED.search(files[0].stem.lower()))


def read_band_files(path: Path) -> dict[str, Variable]:
    """Return the cube of a folder or a pattern. Of a band at several resolutions, the finest."""
    found = find_bands(path)
    if not found:
        raise InputError(
            f"{path}: found no band files in this folder or pattern. Name them like B2.tif, "
            "band_2.tif or red.tif, or pass the file that holds the cube."
        )
    versions: dict[_BandId, dict[int, tuple[Path, Variable]]] = {}
    for file, order, scene in found:
        band = _read_band(file)
        sizes = versions.setdefault(order, {})
        rival = sizes.get(band.data.shape[-1], found[0])[0]
        if scene != found[0][2] or band.data.shape[-1] in sizes:
            raise InputError(
                f"{path}: {rival.name} and {file.name} are not two bands of one scene and date, so "
                "the cube is ambiguous. Pass a quoted pattern that matches each band once, or give "
                "each scene a folder."
            )
        sizes[band.data.shape[-1]] = file, band
    chosen = dict(sizes[max(sizes)] for _, sizes in sorted(versions.items()))
    names = tuple(file.name for file in chosen)
    notice(f"{path}: its {len(names)} bands are {list_first(names, 15)}")
    cube, ids = stack_bands(path, list(chosen.values())), tuple(map(str, sorted(versions)))
    return {"bands": replace(cube, band_names=names, band_ids=ids)}


def find_bands(path: Path) -> list[tuple[Path, _BandId, list[str]]]:
    """Return each band's file, its place in the order, and the other numbers in its name."""
    if path.is_dir():
        files = [file for place in _PLACES for file in path.glob(place)]
        files = [file for file in files if not _PANCHROMATIC.fullmatch(file.stem)]
    else:
        files = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    stems = {
        file: _RESOLUTION.sub("", file.stem.lower())
        for file in sorted(files)
        if file.suffix.lower() in _RASTERS and not NOT_BANDS.search(file.stem.lower())
    }
    # The last resort is a closing number, as in 450nm.tif, but never one as long as a date.
    for naming in (_NUMBERED, _COLOURED, re.compile(r"(?<![\d.])(\d{1,4}(?:\.\d+)?)(?: ?nm)?$")):
        found = []
        for file, stem in stems.items():
            for match in list(naming.finditer(stem))[-1:]:
                if naming is _COLOURED:
                    band = _BandId(_COLOURS.split().index(match[1]), colour=match[1])
                else:
                    band = _BandId(float(match[1]), "".join(match.groups("")[1:]))
                rest = _BAND_DETAIL.sub("", f"{stem[: match.start()]} {stem[match.end() :]}")
                scene = re.findall(r"\d+" if naming is _NUMBERED else r"\w+", rest)
                found.append((file, band, scene))
        if len(found) > 1:
            return found
    return []


def _read_band(file: Path) -> Variable:
    _, variables = read_variables(file)
    band = variables[choose_cube(file, variables, None)]
    order = parse_axes(band.axes) or USUAL
    data = rearrange(band.data, [order.index(axis) for axis in ("bands", "rows", "cols")])
    if data.shape[0] != 1:
        raise InputError(f"{file}: it holds several bands, where one is expected. Pass it alone.")
    if band.nodata is None and band.data.dtype.kind == "u" and _ZERO_IS_FILL.match(file.name):
        band = replace(band, nodata=0.0)
    return replace(band, data=data)


class BandStack(FileArray):
    """Bands of (rows, cols) or (1, rows, cols) on the finest one's grid, by nearest neighbour.

    Unless all share a type and a no-data value other than 0, no-data is read as NaN.
    """

    def __init__(self, path: Path, bands: Sequence[Variable]) -> None:
        self.bands = bands
        self.paths = [getattr(band.data, "path", path) for band in bands]
        self.finest = max(bands, key=lambda band: np.prod(band.data.shape))
        forms = {(band.data.dtype, str(band.nodata)) for band in bands}
        self.is_uniform = len(forms) == 1 and bands[0].nodata != 0
        dtype = np.result_type(np.float32, *(dtype for dtype, _ in forms))
        shape = (*self.finest.data.shape[-2:], len(bands))
        super().__init__(path, shape, bands[0].data.dtype if self.is_uniform else dtype)
        self.indices = [self._locate(*pair) for pair in zip(self.paths, bands, strict=True)]

    def _locate(self, path: Path, band: Variable) -> list[NDArray[np.intp]]:
        """Return the band's row under each row of the grid, and its column under each column."""
        own, fine, lengths = band.transform, self.finest.transform, band.data.shape[-2:]
        fits = is_same_crs(band.crs or "", self.finest.crs or "")
        if fits and own == fine and lengths == self.shape[:2]:
            return [np.arange(length) for length in lengths]
        indices = []
        if fits and own and fine and not any((own[2], own[4], fine[2], fine[4])):
            for axis, (start, step) in enumerate(((3, 5), (0, 1))):
                centres = fine[start] + fine[step] * (np.arange(self.shape[axis]) + 0.5)
                under = np.floor((centres - own[start]) / own[step]).astype(np.intp)
                if abs(under.min()) <= 1 and abs(under.max() + 1 - lengths[axis]) <= 1:
                    indices.append(under.clip(0, lengths[axis] - 1))
        if len(indices) < 2:
            raise InputError(
                f"{path}: its extent or coordinate system is not that of the other bands. Give "
                "the bands of one scene, or warp them to one grid."
            )
        return indices

    def read(self, window: Window) -> NDArray[Any]:
        planes = []
        for band, (down, across) in list(zip(self.bands, self.indices, strict=True))[window[2]]:
            rows, cols = down[window[0]], across[window[1]]
            stored = band.data[..., rows.min() : rows.max() + 1, cols.min() : cols.max() + 1]
            stored = stored.reshape(stored.shape[-2:])[rows - rows.min()][:, cols - cols.min()]
            planes.append(stored.astype(self.dtype))
            if not self.is_uniform and band.nodata is not None:
                planes[-1][equals_stored(stored, band.nodata)] = np.nan
        return np.stack(planes, axis=-1)


def stack_bands(path: Path, bands: Sequence[Variable]) -> Variable:
    """Return the cube of these bands, left on disk."""
    stack = BandStack(path, bands)
    centres = [band.wavelengths[0] for band in bands if band.wavelengths is not None]
    return Variable(
        stack,
        "rows,cols,bands",
        wavelengths=np.array(centres) if len(centres) == len(bands) else None,
        scale=np.hstack([band.scale for band in bands]),
        offset=np.hstack([band.offset for band in bands]),
        nodata=bands[0].nodata if stack.is_uniform else None,
        fills=tuple({fill for band in bands for fill in band.fills}),
        crs=stack.finest.crs,
        transform=stack.finest.transform,
    )
