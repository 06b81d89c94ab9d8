"""``predict`` for several scenes: a map for each, named after it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import claim_outputs
from capsule_zoo.maps.writers import SUFFIXES
from capsule_zoo.runs.layers import list_layer_outputs
from capsule_zoo.training.launch import is_main_process

NAME = "{name}"


def predict_each(
    predict: Callable[..., dict[str, Any]],
    scenes: Mapping[str, str],
    outputs: Mapping[str, Path],
    *,
    force: bool,
    inputs: Sequence[Path],
) -> dict[str, Any]:
    """Call ``predict`` for each named scene. One that is refused does not stop the others.

    ``outputs`` are its arguments that name files: here a folder, or a name with ``{name}`` in it.
    """
    files = {name: {k: _name_file(k, path, name) for k, path in outputs.items()} for name in scenes}
    every = [path.resolve() for own in files.values() for path in own.values()]
    if len(set(every)) < len(every):
        raise InputError(f"{outputs['out']}: two outputs would share a file. Name them apart.")
    for own in files.values() if is_main_process() else ():
        # So that no map is made before a later one turns out to be in the way.
        layers = {key: path for key, path in own.items() if key != "out"}
        with claim_outputs(list_layer_outputs(own["out"], layers), force=force, inputs=inputs):
            pass
    maps, refusals = [], []
    for name, scene in scenes.items():
        try:
            maps.append({"name": name, "data": scene, **predict(scene, **files[name])})
        except InputError as error:
            refusals.append(str(error))
    if refusals:
        written = "".join(f"\nSaved as {each['out']}" for each in maps)
        count = f"{len(refusals)} of the {len(scenes)} scenes could not be mapped."
        raise InputError("\n".join([count, *refusals]) + written)
    return {"maps": maps} if is_main_process() else {}


def _name_file(option: str, path: Path, name: str) -> Path:
    if NAME in str(path):
        return Path(str(path).replace(NAME, name))
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        raise InputError(
            f"{path}: is one file, and there are several scenes. Pass one scene to --data or, to "
            f"predict them all, give --{option} a folder or a name like 'maps/{NAME}{path.suffix}'."
        )
    return path / (f"{name}.tif" if option == "out" else f"{name}-{option}.tif")
