"""``build``: assemble a model, try it on one batch, and perhaps save it untrained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath
from capsule_zoo.kernels import require_backend
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.summary import summarise
from capsule_zoo.registry.components import Spec
from capsule_zoo.registry.config import MODEL_SECTIONS, merge, sections_from
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.classifier import ImageClassifier
from capsule_zoo.runs.request import layers_from_arguments
from capsule_zoo.runs.saved import read_tensors
from capsule_zoo.training.world import choose_device, own_randomness, reseed
from capsule_zoo.workflows.save import write_model


def build(
    model: Spec | StrPath,
    *,
    config: StrPath | None = None,
    options: Mapping[str, Any] | None = None,
    input_shape: Sequence[int] | str | None = None,
    num_classes: int | None = None,
    seed: int = 0,
    device: str = "auto",
    backend: str = "auto",
    out: Path | None = None,
    force: bool = False,
    **parts: Spec,
) -> dict[str, Any]:
    """Return the model's summary. ``out`` is a folder or a ``.safetensors`` file for ``load``."""
    arguments = {"model": model, "config": config, "options": options, **parts}
    sections = merge(*layers_from_arguments(arguments))
    if others := sorted(set(sections_from(options or {})) - set(MODEL_SECTIONS)):
        raise InputError(f"--set {others[0]}.*: changes nothing in a model. It is for train.")
    blueprint, place = Blueprint.from_sections(sections, backend=backend), choose_device(device)
    require_backend(backend, place)
    with own_randomness(place):
        reseed(place, seed, "weights")
        network = blueprint.build(input_shape, num_classes).to(place)
        summary = summarise(network)
    if out is not None:
        read = [] if config is None or files.has_weights(out) else [config]
        classifier = ImageClassifier.from_network(network, blueprint, sections)
        write_model(classifier, out, force, _is_untrained, read)
    names = {k: blueprint.components[k].name for k in MODEL_SECTIONS if k in blueprint.components}
    return {"model": names.pop("model"), "components": names, **summary}


def _is_untrained(path: Path) -> bool:
    return read_tensors(path)[1]["trained_on"] is None
