"""A saved run as an ONNX file, checked against PyTorch before it is kept."""

import importlib
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, StrPath, atomic_path, claim_outputs, user_path
from capsule_zoo.contracts import Capsules
from capsule_zoo.layers.routed import RoutedLayer, compete_locally
from capsule_zoo.registry import entry_for_class
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.runs.saved import load

TOLERANCE = 1e-4
_TRACED_BATCH = 3
_CHECKED_BATCHES = (1, 7)
_NOISY_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "torch.fx", "onnxscript")


class _Scores(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classifier.network(self.classifier.features(inputs)).scores


class _RoutingAlone(nn.Module):
    def __init__(self, layer: RoutedLayer) -> None:
        super().__init__()
        self.routing, self.in_dim = layer.routing, layer.shape.in_dim

    def forward(self, inputs: Tensor) -> Tensor:
        activation = inputs[:, :, 0, 0].sigmoid()
        children = Capsules(activation[..., None].expand(-1, -1, self.in_dim), activation)
        routed = self.routing(inputs, children, compete_locally)
        return routed.pose * routed.activation[..., None]


def export_onnx(run: StrPath, out: StrPath, *, force: bool = False) -> dict[str, Any]:
    """Write the loaded model, preprocessing included, with ``scores`` as its output.

    Only the batch axis is dynamic. The file's metadata holds ``class_ids`` and ``class_names``.
    Returns the input's shape, and the largest difference that onnxruntime showed from PyTorch.
    """
    out = user_path(out)
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: is not an ONNX file's name. End it in .onnx.")
    runtime = _require_extra()
    with claim_outputs([Output(out, _is_exported)], force=force):
        return _export(run, out, runtime)


def _is_exported(path: Path) -> bool:
    model = importlib.import_module("onnx").load(path, load_external_data=False)
    has_classes = {entry.key for entry in model.metadata_props} >= {"class_ids", "class_names"}
    return has_classes and [output.name for output in model.graph.output] == ["scores"]


def _export(run: StrPath, out: Path, runtime: Any) -> dict[str, Any]:
    classifier = load(run, backend="reference")
    scores = _Scores(classifier).eval()
    try:
        program = _convert(scores, classifier.draw_inputs(_TRACED_BATCH))
    except Exception as error:  # The exporter has errors of many types.
        raise InputError(f"{run}: {_blame(classifier, error)}") from error
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces: megabytes of them, with this machine's paths.
    program.model.metadata_props["class_ids"] = json.dumps(classifier.class_ids)
    program.model.metadata_props["class_names"] = json.dumps(classifier.class_names)
    with atomic_path(out) as temporary:
        program.save(temporary, external_data=False)
        try:
            difference = _difference(runtime.InferenceSession(str(temporary)), scores)
        except Exception as error:  # So has onnxruntime.
            raise InputError(f"{run}: {_blame(classifier, error)}") from error
        if not difference <= TOLERANCE:
            routing = classifier.config.get("routing", {}).get("name")
            raise InputError(
                f"{run}: with the routing '{routing}', the exported model's scores differ from "
                f"PyTorch's by {difference:.1e}, so nothing was written. Use capsule_zoo.load."
            )
    return {"out": str(out), "input_shape": list(classifier.input_shape), "difference": difference}


def _require_extra() -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise InputError(
            f"Exporting needs {error.name}. Install capsule-zoo with its 'onnx' extra, or run: "
            "pip install onnx onnxscript onnxruntime"
        ) from error


def _convert(module: nn.Module, example: Tensor) -> Any:
    with _quiet():
        return torch.onnx.export(
            module,
            (example,),
            dynamo=True,
            input_names=["inputs"],
            output_names=["scores"],
            dynamic_shapes={"inputs": {0: torch.export.Dim("batch")}},
            optimize=False,  # It would double the time, and runtimes do the same on loading.
            verbose=False,
        )


@torch.no_grad()
def _difference(session: Any, scores: _Scores) -> float:
    gaps = []
    for batch in _CHECKED_BATCHES:
        inputs = scores.classifier.draw_inputs(batch)
        theirs = session.run(None, {"inputs": inputs.numpy()})[0]
        gaps.append(np.abs(theirs - scores(inputs).numpy()).max())
    return float(np.max(gaps))


def _blame(classifier: Classifier, error: BaseException) -> str:
    """Name the routing if it fails to convert on its own, and the model otherwise."""
    culprit = f"the model '{classifier.config['model']['name']}'"
    for layer in classifier.modules():
        if isinstance(layer, RoutedLayer):
            children, _, parents, dim = layer.shape
            votes = torch.ones(_TRACED_BATCH, children, parents, dim)
            try:
                _convert(_RoutingAlone(layer).eval(), votes)
            except Exception as own:
                name = entry_for_class("routing", type(layer.routing)).name
                culprit, error = f"the routing '{name}'", own
                break
    while error.__cause__ is not None:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0][:200]
    return (
        f"{culprit} cannot be exported to ONNX ({cause}). Train with another, or predict with "
        "capsule_zoo.load."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's advice to PyTorch's developers; its result is checked instead."""
    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(action="ignore"):
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
