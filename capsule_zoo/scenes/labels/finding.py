"""Finding a scene's labels: in its own file, in a file that is named, or in one beside it."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import numpy as np

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes.io.axes import USUAL, Order, parse_axes
from capsule_zoo.scenes.io.limits import file_head, list_first, reading, shape_text
from capsule_zoo.scenes.io.reader import (
    NoCubeError,
    ReadOptions,
    Variable,
    list_variables,
    match_key,
    read_variables,
)
from capsule_zoo.scenes.labels.classes import Ids, LabelMap
from capsule_zoo.scenes.labels.rasters import (
    find_plane,
    fit_raster,
    looks_like_classes,
    read_picture,
)
from capsule_zoo.scenes.labels.tables import read_points
from capsule_zoo.scenes.labels.vectors import is_vector_file, read_vectors
from capsule_zoo.scenes.scene import Scene

_LABEL_WORDS = "gt|labels?|(ground)?truth|class|classes"
_OTHER_WORDS = (
    "mask|quality|qa|flags?|cloud|dem|dsm|elev(ation)?|lat(itude)?|lon(gitude)?|glt|valid|lidar"
    "|height|nodata|cirrus|shadow|haze|snow|scl|saturation|count|angle|zenith|azimuth|slope|aspect"
    "|time|error|uncertainty"
)
_CUBE_SUFFIX = r"(?i)[-_. ](corrected|cube|data|hsi|image|img|refl|reflectance)$"
_SIDECARS = r"hdr|dbf|shx|prj|cpg|qix|qm[ld]|sb[nx]|tfw|pgw|wld|ovr|xml|sta|enp|clr|jpe?g|pdf"
_LABEL_SUFFIX = rf"[-_. ]?(gt|labels?|(ground[-_ ]?)?truth)(\.(?!({_SIDECARS})$)\w+)?"


@dataclass(frozen=True)
class LabelSource:
    """A file that may hold labels, with its arrays, or None if it lists points or polygons."""

    path: Path
    variables: dict[str, Variable] | None
    holds_cube: bool = False

    @classmethod
    def beside(cls, path: Path, variables: dict[str, Variable], cube_key: str) -> "LabelSource":
        """Return the rest of a cube's file. Its maps share its grid and its order of axes."""
        cube, others = variables[cube_key], {n: v for n, v in variables.items() if n != cube_key}
        order = parse_axes(cube.axes) or ()
        grid = {axis: n for axis, n in zip(order, cube.data.shape, strict=False) if axis != "bands"}
        for name, other in others.items():
            axes = ",".join(grid) if other.data.shape == tuple(grid.values()) else None
            others[name] = replace(other, axes=other.axes or axes, transform=None)
        return cls(path, others, holds_cube=True)

    def list_grids(self, key: str | None = None) -> dict[str, tuple[int, ...]]:
        """Return the rows and columns of each array that could be a label map."""
        variables = self.variables or {}
        asked = [match_key(self.path, variables, key, "--labels-key")] if key and variables else []
        planes = {name: find_plane(variables[name]) for name in asked or variables}
        return {name: plane.shape[:2] for name, plane in planes.items() if plane is not None}

    def find_maps(self, shapes: Collection[tuple[int, ...]]) -> list[str]:
        """Return the arrays of these shapes that are called labels or hold classes."""
        variables, grids = self.variables or {}, self.list_grids()
        fitting = [name for name, grid in grids.items() if grid in shapes]
        titled = _with_word(grids, _LABEL_WORDS)
        excluded = _with_word(grids, _OTHER_WORDS) if self.holds_cube else []
        found = [
            name
            for name in fitting
            if name in titled
            or (name not in excluded and looks_like_classes(variables[name], self.holds_cube))
        ]
        called = [name for name in found if name in titled and name not in _find_pair(found)]
        # A map that is called labels but does not fit is an error to report, not one to pass by.
        found = called or found or [name for name in titled if min(grids[name]) > 1]
        return ["labels"] if "labels" in found else found

    def read(self, scene: Scene, options: ReadOptions, order: Order = USUAL) -> LabelMap:
        """Return the labels on the scene's grid. A training and a test map are joined."""
        with reading(self.path):
            if self.variables is None:
                read = read_vectors if is_vector_file(self.path) else read_points
                return read(self.path, scene, options)
            keys = self._choose_maps(self.variables, scene.shape[:2], options.labels_key)
            variables = (self.variables[key] for key in keys)
            first, *rest = (fit_raster(self.path, v, scene, options, order) for v in variables)
        if not rest:
            return first
        train, test = first.ids, rest[0].ids
        if clashes := int(((train > 0) & (test > 0) & (train != test)).sum()):
            raise InputError(
                f"{self.path}: '{keys[0]}' and '{keys[1]}' give {clashes} pixels different "
                f"classes. Correct them, or use one, as in --labels-key {keys[0]}."
            )
        notice(
            f"{self.path}: the labels are '{keys[0]}' and '{keys[1]}' together. To train on the "
            f"first and test on the second, pass --split mask:{self.path}."
        )
        names, colours = first.names | rest[0].names, first.colours | rest[0].colours
        return LabelMap(np.maximum(train, test), names, colours=colours)

    def _choose_maps(
        self, variables: dict[str, Variable], grid: tuple[int, int], key: str | None
    ) -> list[str]:
        if key is not None:
            return [match_key(self.path, variables, key, "--labels-key")]
        if len(variables) == 1 and not self.holds_cube:
            return list(variables)
        keys = self.find_maps([grid, grid[::-1]])
        if len(keys) == len(_find_pair(keys)) == 2:
            return _find_pair(keys)
        if len(keys) != 1:
            listed = list_variables({name: variables[name] for name in keys or variables})
            raise InputError(
                f"{self.path}: {'more than one' if keys else 'no'} array could be a label map of "
                f"{shape_text(grid)}, among: {listed}. Name one with --labels-key."
            )
        if keys not in (["labels"], _with_word(self.list_grids(), _LABEL_WORDS)):
            notice(f"{self.path}: '{keys[0]}' is taken as the labels; --labels-key changes that.")
        return keys


def open_labels(path: Path) -> LabelSource:
    """Open a label file. Its arrays are listed at once, as their shapes tell of the cube's axes."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path}: it is a spreadsheet. Save the sheet of labels as CSV.")
    if not path.is_dir():
        if re.match(rb"(?s)\x89PNG|GIF8|BM.{4}\0{4}", file_head(path)):
            return LabelSource(path, {"picture": read_picture(path)})
        with suppress(NoCubeError):
            return LabelSource(path, read_variables(path)[1])
    return LabelSource(path, None)


def find_labels(own: LabelSource, cube: Variable, key: str | None) -> LabelSource | None:
    """Return the cube's own file if it has labels, or else the one label file beside it."""
    shapes = list(permutations(cube.data.shape, 2))
    maps = own.list_grids() if key else own.find_maps(shapes)
    if any(own.list_grids()[name] in shapes for name in maps):
        return own
    found = find_siblings(own.path)
    if len(found) == 1:
        notice(f"{own.path}: its labels are taken from {found[0].name}; --labels changes that.")
        return open_labels(found[0])
    if found:
        listed = list_first(other.name for other in found)
        notice(f"{own.path}: {listed} could each hold its labels. Choose one with --labels.")
    return own if maps or key else None


def find_siblings(path: Path) -> list[Path]:
    """Return the label files beside a cube that are named after it, as ``X_gt`` is after ``X``."""
    stems = {path.stem, Path(path.stem).stem} if path.suffix.lower() == ".hdr" else {path.stem}
    stems |= {re.sub(_CUBE_SUFFIX, "", stem) for stem in stems}
    pattern = re.compile(f"(?i)({'|'.join(map(re.escape, stems))}){_LABEL_SUFFIX}")
    found = [p for p in sorted(path.parent.glob("*")) if pattern.fullmatch(p.name) and p.is_file()]
    return [other for other in found if other.suffix.lower() == path.suffix.lower()] or found


def read_split_maps(path: Path, scene: Scene) -> tuple[Ids, Ids]:
    """Read the training and the test label map of a file that holds both, such as TR and TE."""
    source = open_labels(path)
    pair = _find_pair(source.list_grids())
    if not pair:
        raise InputError(
            f"{path}: found no pair of maps with names like train and test, or TR and TE. Its "
            f"arrays: {list_variables(source.variables or {})}."
        )
    train, test = (source.read(scene, ReadOptions(labels_key=key)).ids for key in pair)
    return train, test


def _find_pair(names: Collection[str]) -> list[str]:
    """Return the names of a training and a test map, such as TR and TE, or nothing."""
    train, test = _with_word(names, "tr|train(ing)?"), _with_word(names, "te|ts|test(ing)?")
    return train + test if len(train) == len(test) == 1 and train != test else []


def _with_word(names: Collection[str], pattern: str) -> list[str]:
    """Return the names that have such a word, as ``trainLabels_2`` has "train" and "labels"."""
    words = {name: re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name) for name in names}
    return [name for name in names if any(re.fullmatch(pattern, w.lower()) for w in words[name])]
