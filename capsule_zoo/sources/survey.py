"""Reading the labels of several scenes, one scene at a time."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from capsule_zoo._base.errors import InputError, each_notice_once, notice, without_notices
from capsule_zoo._base.files import name_paths, user_path
from capsule_zoo.scenes.georeference import is_same_crs
from capsule_zoo.scenes.io.reader import ReadOptions
from capsule_zoo.scenes.labels.classes import NoOverlapError, check_ids
from capsule_zoo.scenes.labels.finding import open_labels
from capsule_zoo.scenes.labels.joining import give_classes, list_classes, number_alike, renumber
from capsule_zoo.scenes.splits.sheets import Sheet
from capsule_zoo.sources.opening import Source

# Of a file for all scenes, each one misses a part.
_PARTLY_OUTSIDE = "points lie outside the scene|features label no pixel"
_NOTHING = "(?!)"
_RARE_SYSTEM = "EPSG:3031"


def list_sheets(source: Source, bands: int) -> list[Sheet]:
    """Return a sheet without labels for each scene."""
    sheets = []
    for name, settings in source.list_scenes().items():
        reopen = partial(settings.open_scene, str(settings.source), with_labels=False, bands=bands)
        sheets.append(Sheet(reopen(), name, reopen))
    return sheets


def survey_scenes(source: Source, bands: int | None = None) -> list[Sheet]:
    """Return a sheet for each scene, with the classes of all numbered alike."""
    shared = source.settings.labels if isinstance(source.settings.labels, str) else None
    sheets, files = [], {}
    with each_notice_once(), without_notices(_PARTLY_OUTSIDE if shared else _NOTHING):
        for name, settings in source.list_scenes().items():
            path = str(settings.source)
            opening = partial(settings.open_scene, path)
            try:
                scene = opening(bands=bands)
            except NoOverlapError:
                if shared is None:
                    raise
                scene = opening(with_labels=False, bands=bands)
            if scene.labels is None or not scene.labels.any():
                notice(f"{path}: has no labels, so it is neither trained nor tested on.")
                scene = replace(scene, labels=None, class_names={}, class_colours={})
            reopen = partial(opening, with_labels=False, bands=scene.shape[2])
            sheets.append(Sheet(scene, name, reopen))
            if scene.labels is not None:
                files[sheets[-1]] = name_paths(settings.labels or path), list_classes(scene)
    if not files:
        raise InputError(
            f"{shared or source.settings.title}: no scene has any labels. Pass --labels once for "
            "all, or once for each; --labels-crs names their coordinate system."
        )
    if shared:
        _require_placed(shared, next(iter(files)), sheets, source.settings.read_options)
    classes, moves = number_alike(list(files.values()))
    # In a scene that lies wholly on a background such as 255, nothing shows that it is one.
    kept = check_ids(Path(shared or source.settings.title), classes.ids, classes.names)
    for sheet, move in zip(files, moves, strict=True):
        labels = renumber(sheet.labels, move)
        sheet.labels = labels * np.isin(labels, kept)
    for sheet in sheets:
        sheet.grid = give_classes(sheet.grid, classes)
    return sheets


def _require_placed(path: str, sheet: Sheet, sheets: list[Sheet], options: ReadOptions) -> None:
    """Refuse one file for all scenes if it would label this one alike wherever that lay."""
    scene = sheet.open()

    def stay_put(**elsewhere: Any) -> bool:
        with suppress(InputError), without_notices():
            found = open_labels(user_path(path)).read(replace(scene, **elsewhere), options)
            return np.array_equal(found.ids, sheet.labels)
        return False

    x, x_col, x_row, y, y_col, y_row = scene.transform or (0,) * 6
    far = 10 * sum(scene.shape[:2])
    moved = (x + far * x_col, x_col, x_row, y + far * y_col, y_col, y_row)
    if scene.transform is None or stay_put(transform=moved):
        raise InputError(
            f"{path}: it places its labels by row and column, which does not say on which scene "
            "they lie. Give map coordinates, or pass --labels once for each scene."
        )
    systems = {other.grid.crs or "" for other in sheets}
    is_mixed = not all(is_same_crs(crs, scene.crs or "") for crs in systems)
    if is_mixed and not options.labels_crs and stay_put(crs=_RARE_SYSTEM):
        raise InputError(
            f"{path}: it names no coordinate system, and the scenes have several. Name its own, "
            "as in --labels-crs EPSG:32616."
        )
