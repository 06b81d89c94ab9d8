"""Finding a scene's labels: in its own file, in a file that is named, or in one beside it."""

import re
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.scenes.io.arrays import whole
from capsule_zoo.scenes.io.axes import USUAL, Order, swapped
from capsule_zoo.scenes.io.limits import reading, shape_text
from capsule_zoo.scenes.io.read_options import ReadOptions
from capsule_zoo.scenes.io.reader import Variable
from capsule_zoo.scenes.io.variables import (
    file_head,
    find_reader,
    listing,
    named,
    words,
)
from capsule_zoo.scenes.labels.classes import Ids, LabelMap
from capsule_zoo.scenes.labels.grids import regrid_labels
from capsule_zoo.scenes.labels.points import read_table
from capsule_zoo.scenes.labels.polygons import read_vectors
from capsule_zoo.scenes.labels.rasters import (
    label_plane,
    looks_like_classes,
    raster_labels,
    read_picture,
)
from capsule_zoo.scenes.labels.vectors import is_vector_file
from capsule_zoo.scenes.scene import Scene

_LABEL_WORDS = {"gt", "label", "labels", "truth", "groundtruth", "class", "classes"}
_OTHER_WORDS = {"mask", "quality", "qa", "flag", "flags", "cloud", "dem", "dsm", "elev", "lat"}
_OTHER_WORDS |= {"elevation", "latitude", "lon", "longitude", "glt", "valid", "lidar", "height"}
_OTHER_WORDS |= {"nodata", "cirrus", "shadow", "haze", "snow", "scl", "saturation", "count"}
_OTHER_WORDS |= {"angle", "zenith", "azimuth", "slope", "aspect", "time", "error", "uncertainty"}
_SPLIT_WORDS = ({"tr", "train", "training"}, {"te", "ts", "test", "testing"})
_LABEL_SUFFIX = r"[-_. ]?(gt|labels?|ground[-_ ]?truth|truth)"
_CUBE_SUFFIX = r"[-_. ](corrected|cube|data|hsi|image|img|refl|reflectance)$"
_SIDECARS = {".dbf", ".shx", ".prj", ".cpg", ".qix", ".qml", ".qmd", ".sbn", ".sbx", ".tfw"}
_SIDECARS |= {".pgw", ".wld", ".ovr", ".xml", ".sta", ".enp", ".clr", ".jpg", ".jpeg", ".pdf"}


class LabelSource:
    """A file that may hold labels. Arrays are listed at once, as their shapes tell of the axes."""

    def __init__(self, path: Path, variables: dict[str, Variable] | None = None) -> None:
        self.path = path
        self.beside_cube = variables is not None
        self.variables = _list_rasters(path) if variables is None else variables

    def grids(self, key: str | None = None) -> dict[str, tuple[int, ...]]:
        """Return the rows and columns of each array that could be a label map."""
        variables = self.variables or {}
        if key is not None and variables:
            key = named(self.path, variables, key, "--labels-key")
            variables = {key: variables[key]}
        planes = {name: label_plane(found) for name, found in variables.items()}
        return {name: plane.shape[:2] for name, plane in planes.items() if plane is not None}

    def may_label(self, cube: Variable) -> bool:
        """Say whether some array has two of the cube's three lengths."""
        return not set(self.grids().values()).isdisjoint(permutations(cube.data.shape, 2))

    def read(self, scene: Scene, options: ReadOptions, order: Order = USUAL) -> LabelMap | None:
        """Return the labels on the scene's grid. Only the cube's own file may have none."""
        with reading(self.path):
            if self.variables is None:
                read = read_vectors if is_vector_file(self.path) else read_table
                return read(self.path, scene, options)
            keys = self._choose(self.variables, scene, options.labels_key)
            maps = [self._read_raster(self.variables[key], scene, options, order) for key in keys]
        return _joined(self.path, keys, maps) if len(maps) == 2 else next(iter(maps), None)

    def _choose(self, variables: dict[str, Variable], scene: Scene, key: str | None) -> list[str]:
        """Return the label map's name, a training and a test map's, or none."""
        if key is not None:
            return [named(self.path, variables, key, "--labels-key")]
        if len(variables) == 1 and not self.beside_cube:
            return list(variables)
        grids, grid = self.grids(), scene.shape[:2]
        titled = [name for name in grids if _LABEL_WORDS & set(words(name))]
        fitting = [
            name
            for name in grids
            if grids[name] in (grid, grid[::-1])
            and (name in titled or self._holds_classes(name, variables[name]))
        ]
        pair = split_pair(fitting)
        # A map that is called labels but does not fit is an error to report, not one to pass by.
        keys = [name for name in fitting if name in titled and name not in pair] or fitting
        keys = keys or [name for name in titled if min(grids[name]) > 1]
        if "labels" in keys:
            keys = ["labels"]
        if pair and set(keys) == set(pair):
            return pair
        if len(keys) > 1:
            raise InputError(
                f"{self.path}: more than one array could be the labels: "
                f"{listing({name: variables[name] for name in keys})}. Choose one, for example "
                f"--labels-key {keys[0]}."
            )
        if not keys and not self.beside_cube:
            raise InputError(
                f"{self.path}: no array in it is a label map of {shape_text(grid)}, the size of "
                f"{scene.source}. It holds: {listing(variables) or 'no 2-D array'}."
            )
        if keys and (len(fitting) > 1 or keys[0] not in titled) and keys != ["labels"]:
            notice(f"{self.path}: '{keys[0]}' is taken as the labels; --labels-key changes that.")
        return keys

    def _holds_classes(self, name: str, variable: Variable) -> bool:
        """Say whether an array that is not called labels may be; beside a cube, no mask is."""
        plane = label_plane(variable)
        if plane is None or (self.beside_cube and _OTHER_WORDS & set(words(name))):
            return False
        if not looks_like_classes(variable, plane):
            return False
        return not self.beside_cube or bool(whole(plane).max() != 1)

    def _read_raster(
        self, variable: Variable, scene: Scene, options: ReadOptions, order: Order
    ) -> LabelMap:
        plane, grid = label_plane(variable), scene.shape[:2]
        if plane is not None and variable.transform and scene.transform and not self.beside_cube:
            crs = options.labels_crs or variable.crs
            return regrid_labels(self.path, replace(variable, crs=crs), plane.shape[:2], scene)
        if plane is not None and plane.shape[:2] != grid:
            advice = "Labels of another size need a georeference, and so does the cube."
            if plane.shape[:2] == grid[::-1]:
                advice = (
                    f"They fit only when transposed. Pass --axes {swapped(order)} to turn the "
                    "cube to match, or transpose the labels."
                )
            raise InputError(
                f"{self.path}: the labels are {shape_text(plane.shape[:2])}, but the cube in "
                f"{scene.source} is {shape_text(grid)} (rows x cols). {advice}"
            )
        return raster_labels(self.path, variable, scene.class_names)


def _list_rasters(path: Path) -> dict[str, Variable] | None:
    """Return the arrays of a raster file, or None for points and polygons."""
    if path.is_dir():
        return None
    head = file_head(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path}: it is a spreadsheet. Save the sheet of labels as CSV.")
    with reading(path):
        if head.startswith((b"\x89PNG", b"GIF8")) or (head[:2], head[6:10]) == (b"BM", bytes(4)):
            return {"picture": read_picture(path)}
        found = find_reader(path)
        return found[1].read(path) if found else None


def split_pair(names: list[str]) -> list[str]:
    """Return the names of a training and a test map, such as TR and TE, or nothing."""
    found = [[name for name in names if marks & set(words(name))] for marks in _SPLIT_WORDS]
    train, test = found
    return train + test if len(train) == len(test) == 1 and train != test else []


def _joined(path: Path, keys: list[str], maps: list[LabelMap]) -> LabelMap:
    train, test = maps[0].ids, maps[1].ids
    if clashes := int(((train > 0) & (test > 0) & (train != test)).sum()):
        raise InputError(
            f"{path}: '{keys[0]}' and '{keys[1]}' give {clashes} pixels different classes. "
            f"Correct them, or use one, as in --labels-key {keys[0]}."
        )
    notice(
        f"{path}: the labels are '{keys[0]}' and '{keys[1]}' together. To train on the first and "
        f"test on the second, pass --split mask:{path}."
    )
    return LabelMap(np.maximum(train, test), maps[0].names | maps[1].names)


def find_siblings(path: Path) -> list[Path]:
    """Return the label files beside a cube that are named after it, as ``X_gt`` is after ``X``."""
    stems = {path.stem, Path(path.stem).stem} if path.suffix.lower() == ".hdr" else {path.stem}
    stems |= {re.sub(_CUBE_SUFFIX, "", stem, flags=re.IGNORECASE) for stem in stems}
    pattern = f"({'|'.join(map(re.escape, stems))}){_LABEL_SUFFIX}(\\.\\w+)?"
    try:
        files = sorted(other for other in path.parent.iterdir() if other != path)
    except OSError:
        return []
    found = [
        other
        for other in files
        if re.fullmatch(pattern, other.name, re.IGNORECASE)
        and other.suffix.lower() not in _SIDECARS
        and other.is_file()
    ]
    # An ENVI header and its binary count as one file.
    found = [other for other in found if other.suffix.lower() != ".hdr"]
    same_kind = [other for other in found if other.suffix.lower() == path.suffix.lower()]
    return same_kind or found


def read_label_map(path: StrPath, scene: Scene, options: ReadOptions | None = None) -> Ids:
    """Read any kind of label file as class ids on the scene's grid, with 0 for unlabelled.

    Classes given by name or colour get the ids that they have in ``scene.class_names``.
    """
    source = LabelSource(user_path(path))
    options = options or ReadOptions()
    if source.variables is not None and len(source.variables) == 1:
        options = replace(options, labels_key=None)
    labels = source.read(scene, options)
    assert labels is not None
    return labels.ids


def read_split_maps(path: StrPath, scene: Scene) -> tuple[Ids, Ids]:
    """Read the training and the test label map of a file that holds both, such as TR and TE."""
    source = LabelSource(user_path(path))
    pair = split_pair(list(source.grids()))
    if not pair:
        raise InputError(
            f"{path}: found no pair of maps with names like train and test, or TR and TE. It "
            f"holds: {listing(source.variables or {}) or 'no 2-D array'}."
        )
    train, test = (source.read(scene, ReadOptions(labels_key=key)) for key in pair)
    assert train is not None and test is not None
    return train.ids, test.ids
