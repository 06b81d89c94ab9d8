"""Starting from weights that have been trained before, and remembering on what."""

from typing import Any

from torch import nn

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import Model
from capsule_zoo.registry import default_name
from capsule_zoo.registry.components import resolve
from capsule_zoo.registry.config import Sections
from capsule_zoo.runs.classifier import Classifier, find_classifier
from capsule_zoo.runs.saved import load, saved_model_sections

PRETRAINED = "pretrained"


def find_start(
    init: str | None, sections: Sections, module: nn.Module | None
) -> tuple[Classifier | None, Sections]:
    """Return the trained model that a new run goes on from, and the options that it hands down."""
    if module is None and init is None:
        return None, {}
    if module is None:
        start = load_pretrained(sections) if init == PRETRAINED else load(str(init))
        own = start.network.built_from["model"]["name"]
        asked = resolve("model", sections.get("model", {}).get("name"), default=own)
        if asked.entry.qualified_name != own:
            raise InputError(f"--init {init}: holds another model than {asked.name}. Drop --model.")
        return start, inherit_sections(start)
    known = next(filter(None, map(find_classifier, module.modules())), None)
    if known is None or "preprocess" not in known.config:
        return known, {}
    return known, {"preprocess": inherit_sections(known)["preprocess"]}


def load_pretrained(sections: Sections) -> Classifier:
    """Load the weights that come with the model that these sections name."""
    model = resolve("model", sections.get("model"), default=default_name("image model"))
    if model.cls.pretrained_file is None:
        raise InputError(
            f"The model '{model.name}' comes with no pretrained weights. Train it, or start from "
            "a run of your own with --init RUN."
        )
    return load(model.cls.pretrained_file)


def inherit_sections(start: Classifier) -> Sections:
    """Return the sections that build a saved model again, without downloading any weights."""
    sections = saved_model_sections(start.config, "--init")
    for kind, built in start.network.built_from.items():
        sections[kind] = sections.get(kind, {}) | built
    return sections


def copy_weights(start: Model, network: Model, *, same_classes: bool) -> None:
    """Copy each tensor that has its name and shape. The head is copied only for the same classes.

    The head is whatever would have another shape for another number of classes.
    """
    own, given = network.state_dict(), start.state_dict()
    blueprint = Blueprint.from_sections(network.built_from)
    wider = blueprint.rebuild(network.input_shape, network.num_classes + 1).state_dict()
    head = [name for name in own if name not in wider or wider[name].shape != own[name].shape]
    wanted = [name for name in own if same_classes or name not in head]
    taken = [name for name in wanted if name in given and given[name].shape == own[name].shape]
    if not any(own[name].ndim > 1 for name in taken):
        raise InputError(
            "None of the saved model's weights fits this model and its input. Leave out the "
            "options that change its layers, or train from scratch."
        )
    network.load_state_dict({name: given[name] for name in taken}, strict=False)
    if not same_classes:
        notice(f"The classes are new, so the head starts afresh: {_list_layers(head)}.")
    if unfit := [name for name in wanted if name not in taken]:
        notice(
            f"The saved model has no weights that fit {_list_layers(unfit)}, which start afresh."
        )


def _list_layers(tensors: list[str]) -> str:
    return ", ".join(dict.fromkeys(name.rpartition(".")[0] or name for name in tensors))


def list_classes(classifier: Classifier) -> list[tuple[int, str]]:
    """Return each class's id and name."""
    return [(key, classifier.class_names.get(key, str(key))) for key in classifier.class_ids]


def inherit_origins(start: Classifier, classifier: Classifier) -> None:
    """Have ``classifier`` remember all that ``start`` has learned from, each training set once."""
    if type(start) is not type(classifier):
        raise InputError("A model for images cannot go on with a scene, nor the other way round.")

    def identify(origin: Any) -> object:
        return origin.trained_on, origin.split_key, origin.signatures.tobytes()

    found = {identify(each): each for each in [*start.earlier, start.origin] if each.trained_on}
    found.pop(identify(classifier.origin), None)
    classifier.earlier = list(found.values())
