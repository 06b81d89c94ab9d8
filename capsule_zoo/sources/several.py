"""Which scenes a list, a pattern or a folder names, which labels each has, and its name."""

import glob
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from capsule_zoo._base.errors import InputError, notice, without_notices
from capsule_zoo._base.files import user_path
from capsule_zoo.scenes.io.band_files import NOT_BANDS, find_bands, holds_bands, is_pattern
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.io.reader import (
    FEW_BANDS,
    NoCubeError,
    ReadOptions,
    Variable,
    choose_cube,
    read_variables,
)
from capsule_zoo.scenes.labels.classes import sort_key
from capsule_zoo.scenes.labels.points import find_own_options

_SIDECARS = re.compile(r"(?i)^\.|\.(xml|ovr|msk|prj|tfw|wld|sta|enp|dbf|shx|cpg|qix|qml|clr)$")
_CUBE_FILES = re.compile(r"(?i)\.(tiff?|hdr|h5|he5|hdf5|nc|mat|jp2|vrt)")
_AS_BANDS = "For the bands of one scene, pass their folder, or a quoted pattern that fits no more."


def list_scenes(given: Sequence[str], labels: Sequence[str], cube_key: str | None) -> list[str]:
    """Return the scenes that ``--data`` names. Band files count as one, as does anything else."""
    scenes = [scene for name in given for scene in _expand(name, labels, cube_key)]
    if len(scenes) < 2:
        return scenes
    planes: dict[object, str] = {}
    for scene, count in Counter(user_path(scene).resolve() for scene in scenes).items():
        if count > 1:
            raise InputError(f"{scene}: is given {count} times to --data. Give each scene once.")
        cube = _probe(scene, cube_key)
        if cube and min(cube.data.shape) == 1:
            corner = cube.transform[::3] if cube.transform else cube.data.shape
            if (rival := planes.setdefault(corner, scene.name)) != scene.name:
                raise InputError(
                    f"{rival} and {scene.name} have one band each and lie in the same place, so "
                    f"they may be two scenes or two bands. {_AS_BANDS}"
                )
    return scenes


def list_labels(given: Sequence[str]) -> list[str]:
    """Return the label files that ``--labels`` names."""
    return [file for name in given for file in _match(user_path(name)) or [name]]


def pair_labels(scenes: Sequence[str], labels: Sequence[str]) -> Sequence[str | None]:
    """Return each scene's label file: none, the one for all, or the one in its place."""
    if len(labels) < 2:
        return [labels[0] if labels else None] * len(scenes)
    drawn = [file for file in labels if find_own_options(user_path(file), ReadOptions())]
    if 0 < len(drawn) < len(labels):
        raise InputError(
            f"{drawn[0]}: holds points from `sample`. With several scenes each has one label file, "
            "so they would replace a scene's labels. Copy them into that scene's file."
        )
    if len(labels) != len(scenes):
        raise InputError(
            f"--labels: {len(labels)} files are given for {len(scenes)} scenes. Give one for all, "
            "or one for each in the same order, and leave out any scene that has none."
        )
    names, others = name_scenes(scenes), name_scenes(labels)
    for index, other in enumerate(others):
        pattern = r"(?i)(?<![^\W_]){}(?![^\W_])".format
        fitting = [name for name in names if re.search(pattern(re.escape(name)), other)]
        if fitting and names[index] not in fitting:
            raise InputError(
                f"{labels[index]}: is named after {fitting[0]}, but stands in the place of "
                f"{names[index]}. Give --labels in the order of --data, or quote both patterns."
            )
    return labels


def name_scenes(scenes: Sequence[str]) -> list[str]:
    """Return a name for each that no other has: its file's, with as many folders as that takes."""
    paths = [user_path(scene).absolute() for scene in scenes]
    for depth in range(1, max(len(path.parts) for path in paths)):
        for suffix in (False, True):
            kept = (path if suffix or path.is_dir() else path.with_suffix("") for path in paths)
            names = [re.sub(r"[*?[\]]", "", "-".join(path.parts[1:][-depth:])) for path in kept]
            if len({name.casefold() for name in names}) == len(names):
                return names
    return [f"{path.stem}-{number}" for number, path in enumerate(paths, 1)]


def _expand(name: str, labels: Sequence[str], cube_key: str | None) -> list[str]:
    path = user_path(name)
    if not (path.is_dir() or is_pattern(path)):
        return [name]
    for file, *_ in find_bands(path)[:1]:
        if (first := _probe(file, cube_key)) and min(first.data.shape) == 1:
            return [name]
    matches = _match(path)
    if path.is_dir():  # It may hold photographs, which have few bands.
        matches = _match(Path(glob.escape(str(path)), "*"))
        matches = [file for file in matches if _CUBE_FILES.fullmatch(Path(file).suffix)]
        cubes = (_probe(Path(file), cube_key) for file in matches[:3])
        if not any(cube and min(cube.data.shape) > FEW_BANDS for cube in cubes):
            return [name]
    scenes, planes = dict[object, str](), []
    label_files = {user_path(file).resolve() for file in labels}
    for file in map(Path, matches):
        cube = _probe(file, cube_key)
        bands = min(cube.data.shape) if cube else 0
        is_other = file.resolve() in label_files or NOT_BANDS.search(file.stem.lower())
        if cube and (bands > FEW_BANDS or not is_other):
            planes += [file.name] * (bands == 1)
            # A header and its binary are one scene.
            scenes.setdefault(getattr(cube.data, "path", file), str(file))
        elif file.is_dir() and holds_bands(file):
            scenes[file] = str(file)
    if len(planes) == len(scenes):
        return [name]
    if planes:
        raise InputError(
            f"{name}: it has files of several bands, and {list_first(planes)} of one, so it may "
            f"be one scene or several. For several, narrow it to their files. {_AS_BANDS}"
        )
    notice(f"{name}: its scenes are {list_first(name_scenes([*scenes.values()]), 15)}.")
    return list(scenes.values())


def _match(pattern: Path) -> list[str]:
    """Return what a pattern fits, without side files, and with line2 before line10."""
    found = glob.glob(str(pattern), recursive=True) if is_pattern(pattern) else []  # noqa: PTH207
    return sorted((name for name in found if not _SIDECARS.search(Path(name).name)), key=sort_key)


def _probe(file: Path, cube_key: str | None) -> Variable | None:
    if file.is_file():
        with suppress(NoCubeError), without_notices():
            _, variables = read_variables(file)
            return variables[choose_cube(file, variables, cube_key)]
    return None
