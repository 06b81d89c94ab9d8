"""``create_model``: a model by its name, perhaps with the weights that come with it."""

from collections.abc import Sequence
from typing import Any

from capsule_zoo._base.files import StrPath
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import Model
from capsule_zoo.registry import SLOTS
from capsule_zoo.registry.components import Spec
from capsule_zoo.registry.config import merge, model_sections, sections_from
from capsule_zoo.runs import inheriting
from capsule_zoo.runs.classifier import ImageClassifier, attach_classifier


def create_model(
    name: Spec | StrPath,
    *,
    pretrained: bool = False,
    input_shape: Sequence[int] | None = None,
    num_classes: int | None = None,
    frontend: Spec | None = None,
    routing: Spec | None = None,
    squash: Spec | None = None,
    decoder: Spec | None = None,
    loss: Spec | None = None,
    backend: str = "auto",
    **options: Any,
) -> Model:
    """Assemble a model from the registry.

    Args:
        name: A model's name or class, or a YAML file that describes one.
        pretrained: Give it the weights that come with it, and put it in evaluation mode. Another
            ``num_classes`` than theirs gets a new head.
        input_shape: Channels, height and width. Like ``num_classes``, the model's own by default.
        frontend: Like ``routing``, ``squash``, ``decoder`` and ``loss``: a name, a mapping with
            ``name`` and options, or a class, in place of the model's default.
        backend: Where the routing runs.
        options: The model's own options.
    """
    parts = dict(zip(SLOTS, (frontend, routing, squash, decoder, loss), strict=True))
    sections = merge(model_sections(name), sections_from({"model": options, **parts}))
    blueprint = Blueprint.from_sections(sections, backend=backend)
    if pretrained and "pretrained" in blueprint.model.options:
        own = merge(sections, {"model": {"pretrained": True}})
        return Blueprint.from_sections(own, backend=backend).build(input_shape, num_classes)
    if not pretrained:
        return blueprint.build(input_shape, num_classes)
    start = inheriting.load_pretrained(sections)
    sections = merge(inheriting.inherit_sections(start), sections)
    blueprint, known = Blueprint.from_sections(sections, backend=backend), len(start.class_ids)
    network = blueprint.build(input_shape or start.input_shape, num_classes or known)
    inheriting.copy_weights(start.network, network, same_classes=network.num_classes == known)
    classifier = ImageClassifier.from_network(network, blueprint, sections)
    inheriting.inherit_origins(start, classifier)
    attach_classifier(network, classifier)
    return network.eval()
