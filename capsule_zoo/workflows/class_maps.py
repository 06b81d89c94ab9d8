"""The map that ``sample`` and ``evaluate`` work on: a raster, or what a run predicts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from capsule_zoo._base.errors import InputError, without_notices
from capsule_zoo._base.files import Output, StrPath, user_path
from capsule_zoo._base.progress import Progress
from capsule_zoo.evaluation.class_map import ClassMap, open_class_map
from capsule_zoo.runs.classifier import SceneClassifier
from capsule_zoo.runs.folder import is_model_file
from capsule_zoo.runs.reopening import find_source
from capsule_zoo.runs.saved import load
from capsule_zoo.workflows.predict import predict

_UNSET = (None, False, "auto")


def is_map(run: StrPath) -> bool:
    """Whether a path names a file that is no model."""
    path = user_path(run)
    if not path.is_file() or path.suffix in (".safetensors", ".pt", ".pth"):
        return False
    return not Output(path, is_model_file).is_ours()


def refuse_nodata(run: StrPath, nodata: float | None) -> None:
    """Refuse for a run the option that only a raster takes."""
    if nodata is not None:
        raise InputError(f"{run}: is a run, and --nodata is for finished maps. Drop it.")


@contextmanager
def open_map(
    run: StrPath, nodata: float | None, progress: Progress, mapping: Mapping[str, Any]
) -> Iterator[ClassMap]:
    """Open a classified raster, or have a run predict one with the options in ``mapping``."""
    if is_map(run):
        for name in (name for name, value in mapping.items() if value not in _UNSET):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{run}: is a finished map, and {flag} is for runs. Drop it.")
        progress("Counting pixels", 0, None)
        yield open_class_map(user_path(run), nodata)
        return
    refuse_nodata(run, nodata)
    if not isinstance(classifier := load(run), SceneClassifier):
        raise InputError(f"{run}: classifies images, so it has no map. Pass a run on a scene.")
    with without_notices():
        find_source(classifier, {"data": mapping.get("data")}).require_one()
    with TemporaryDirectory() as folder:
        path = Path(folder, "map.h5")
        predict(run, out=path, progress=progress, **mapping)
        yield open_class_map(path, source=str(run))
