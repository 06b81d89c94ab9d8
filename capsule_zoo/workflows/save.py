"""``save``: write a model that a program holds, for ``load`` and the commands."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import nn

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, StrPath, claim_outputs, user_path
from capsule_zoo._base.yamlfiles import write_yaml
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.instances import Wrapper, count_classes, name_module, put_in_place
from capsule_zoo.registry.config import MODEL_SECTIONS
from capsule_zoo.runs import folder as files
from capsule_zoo.runs import saved
from capsule_zoo.runs.classifier import Classifier, ImageClassifier, find_classifier


def save(
    model: nn.Module,
    out: StrPath,
    *,
    input_shape: tuple[int, int, int] | None = None,
    class_names: Sequence[str] | None = None,
    force: bool = False,
) -> Path:
    """Write a folder or a ``.safetensors`` file that ``load`` opens, and return its path.

    Args:
        model: Any module that ``train`` takes. If ``train`` or ``load`` has seen it, its classes,
            its preprocessing and the record of its training samples are kept.
        input_shape: Channels, height and width, for a module that does not know them.
        class_names: One for each of its scores.
        force: Replace an earlier model or run.
    """
    module = model.network if isinstance(model, Classifier) else model
    known = find_classifier(module) or (model if isinstance(model, Classifier) else None)
    if known is not None and isinstance(known.network, Wrapper):
        module = known.network
    shape = input_shape or getattr(module, "input_shape", None)
    if shape is None:
        raise InputError("This module does not say what it takes. Pass input_shape=(1, 28, 28).")
    sections, classes = name_module(module), count_classes(module, shape)
    blueprint = Blueprint.from_sections(sections)
    network = put_in_place(module, blueprint.rebuild(shape, classes))
    classifier: Classifier = ImageClassifier.from_network(network, blueprint, sections)
    if known is not None:
        fresh, classifier = classifier, copy.copy(known)
        classifier._modules = known._modules | {"network": network}
        rest = {key: value for key, value in known.config.items() if key not in MODEL_SECTIONS}
        classifier.config = rest | fresh.config
        if len(known.class_ids) != classes:
            classifier.class_ids, classifier.class_names = fresh.class_ids, {}
    if class_names is not None:
        if len(class_names) != classes:
            raise InputError(f"There are {len(class_names)} class names for {classes} scores.")
        classifier.class_names = dict(zip(classifier.class_ids, map(str, class_names), strict=True))
    write_model(classifier, user_path(out), force, files.is_model_file)
    return user_path(out)


def write_model(
    classifier: Classifier,
    out: Path,
    force: bool,
    is_replaceable: Callable[[Path], bool],
    inputs: Sequence[StrPath] = (),
) -> None:
    """Write the model's file, or a folder with that and its config."""
    if out.suffix.lower() in (".pt", ".pth", ".ckpt", ".onnx"):
        raise InputError(f"{out}: a model is saved as a folder or a .safetensors file. Rename it.")
    if out.suffix.lower() == ".safetensors":
        with claim_outputs([Output(out, is_replaceable)], force=force):
            saved.save(classifier, out)
        return
    with files.claim_run(out, force=force, inputs=inputs):
        files.make_room(out)
        write_yaml(out / files.CONFIG, classifier.config)
        saved.save(classifier, out / files.MODEL)
        files.discard_previous(out)
