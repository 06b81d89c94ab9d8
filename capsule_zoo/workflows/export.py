"""A saved run as an ONNX file, checked against PyTorch before it is kept."""

import importlib
import json
import logging
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import Output, StrPath, atomic_path, claim_outputs, user_path
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.runs.classifier import Classifier
from capsule_zoo.runs.saved import load

TOLERANCE = 1e-4
_TRACED_BATCH = 3
_CHECKED_BATCHES = (1, 7)


class _Scores(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classifier.network(self.classifier.features(inputs)).scores


def export_onnx(
    run: StrPath, out: StrPath, *, force: bool = False, progress: Progress = silent
) -> dict[str, Any]:
    """Write the loaded model, preprocessing included, with ``scores`` as its output.

    Only the batch axis is dynamic. The file's metadata holds ``class_ids`` and ``class_names``.
    Returns the input's shape, and the largest difference that onnxruntime showed from PyTorch.
    """
    out = user_path(out)
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: is not an ONNX file's name. End it in .onnx.")
    try:
        importlib.import_module("onnxscript")
        runtime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise InputError(
            f"Exporting needs {error.name}. Install capsule-zoo with its 'onnx' extra, or run: "
            "pip install onnx onnxscript onnxruntime"
        ) from error
    with claim_outputs([Output(out, _is_exported)], force=force), atomic_path(out) as temporary:
        progress("Exporting", 0, None)
        classifier = load(run, backend="reference")
        scores = _Scores(classifier).eval()
        try:
            _convert(scores).save(temporary, external_data=False)
            difference = _measure_difference(runtime.InferenceSession(str(temporary)), scores)
            if not difference <= TOLERANCE:
                raise ValueError(f"its scores would differ from PyTorch's by {difference:.1e}")
        except OSError:
            raise
        except Exception as error:  # The exporter and the runtime have errors of many types.
            raise InputError(f"{run}: {_explain_failure(classifier.config, error)}") from error
    return {"out": str(out), "input_shape": list(classifier.input_shape), "difference": difference}


def _is_exported(path: Path) -> bool:
    model = importlib.import_module("onnx").load(path, load_external_data=False)
    has_classes = {entry.key for entry in model.metadata_props} >= {"class_ids", "class_names"}
    return has_classes and [output.name for output in model.graph.output] == ["scores"]


def _convert(scores: _Scores) -> Any:
    # The exporter's advice is for PyTorch's developers; its result is checked instead.
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        program: Any = torch.onnx.export(
            scores,
            (scores.classifier.draw_inputs(_TRACED_BATCH),),
            dynamo=True,
            input_names=["inputs"],
            output_names=["scores"],
            dynamic_shapes={"inputs": {0: torch.export.Dim("batch")}},
            optimize=False,  # In full it would double the time, and runtimes do it on loading.
            verbose=False,
        )
    # onnxruntime warns of each constant that it cannot fold itself, whenever it loads the file.
    optimizer = importlib.import_module("onnxscript.optimizer")
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces: megabytes of them, with this machine's paths.
    for name in ("class_ids", "class_names"):
        program.model.metadata_props[name] = json.dumps(getattr(scores.classifier, name))
    return program


@torch.no_grad()
def _measure_difference(session: Any, scores: _Scores) -> float:
    batches = [scores.classifier.draw_inputs(count) for count in _CHECKED_BATCHES]
    theirs = np.vstack([session.run(None, {"inputs": inputs.numpy()})[0] for inputs in batches])
    return float(np.abs(theirs - scores(torch.cat(batches)).numpy()).max())


def _explain_failure(config: dict[str, Any], error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0][:200]
    parts = [f"the {k} '{config[k]['name']}'" for k in ("model", "routing") if k in config]
    return (
        f"{' with '.join(parts)} cannot be exported to ONNX ({cause}). Train with another, or "
        "predict with capsule_zoo.load."
    )
