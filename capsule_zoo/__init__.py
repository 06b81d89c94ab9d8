"""Capsule networks from interchangeable parts, for images and hyperspectral scenes.

Names are imported when first used, so importing the package does not import torch.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capsule_zoo._base.errors import InputError as InputError
    from capsule_zoo._base.errors import RunError as RunError
    from capsule_zoo._base.errors import TooSmallError as TooSmallError
    from capsule_zoo._base.errors import notice as notice
    from capsule_zoo.contracts import Capsules as Capsules
    from capsule_zoo.contracts import Compete as Compete
    from capsule_zoo.contracts import Decoder as Decoder
    from capsule_zoo.contracts import Frontend as Frontend
    from capsule_zoo.contracts import InputShape as InputShape
    from capsule_zoo.contracts import Loss as Loss
    from capsule_zoo.contracts import Output as Output
    from capsule_zoo.contracts import Routed as Routed
    from capsule_zoo.contracts import Routing as Routing
    from capsule_zoo.contracts import RoutingShape as RoutingShape
    from capsule_zoo.contracts import Squash as Squash
    from capsule_zoo.convolution import FastConv2d as FastConv2d
    from capsule_zoo.estimator.classifier import CapsuleClassifier as CapsuleClassifier
    from capsule_zoo.estimator.splitter import SpatialBlockSplit as SpatialBlockSplit
    from capsule_zoo.kernels import Sweep as Sweep
    from capsule_zoo.layers.calibration import calibrate as calibrate
    from capsule_zoo.layers.conv import ConvCapsules as ConvCapsules
    from capsule_zoo.layers.dense import DenseCapsules as DenseCapsules
    from capsule_zoo.layers.primary import PrimaryCapsules as PrimaryCapsules
    from capsule_zoo.layers.residual import ResidualCapsules as ResidualCapsules
    from capsule_zoo.maps.refiner import Refiner as Refiner
    from capsule_zoo.models.model import Model as Model
    from capsule_zoo.models.network import CapsuleNetwork as CapsuleNetwork
    from capsule_zoo.models.parts import Parts as Parts
    from capsule_zoo.registry import list_components as list_components
    from capsule_zoo.registry import register as register
    from capsule_zoo.runs.creating import create_model as create_model
    from capsule_zoo.runs.saved import load as load
    from capsule_zoo.scenes.io.reader import Reader as Reader
    from capsule_zoo.sources.dataset import Dataset as Dataset
    from capsule_zoo.workflows.compare.comparison import compare as compare
    from capsule_zoo.workflows.evaluate import evaluate as evaluate
    from capsule_zoo.workflows.explain import explain as explain
    from capsule_zoo.workflows.export import export_onnx as export_onnx
    from capsule_zoo.workflows.predict import predict as predict
    from capsule_zoo.workflows.sample import sample as sample
    from capsule_zoo.workflows.save import save as save
    from capsule_zoo.workflows.train import train as train

__version__ = "0.1.0"

# The imports above are the one list of public names, for type checkers and for run time alike.
_MODULES = {
    node.names[0].name: node.module or ""
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.names[0].asname
}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("functional", "images", "reports", "scenes", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return globals().setdefault(name, getattr(importlib.import_module(_MODULES[name]), name))
