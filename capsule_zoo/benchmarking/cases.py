"""What ``bench`` measures: each case is one job, done by plain torch and by this library."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo.benchmarking.meters import Work
from capsule_zoo.contracts import Capsules, RoutingShape
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.functional import length
from capsule_zoo.kernels import trial
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.models.assembly import create_model
from capsule_zoo.models.model import Model
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World

BASELINE = "baseline"
MODELS = ("original-capsnet", "hybrid-capsnet")
_LAYERS = {"mnist": "1152x8:10x16", "4608-children": "4608x8:10x16", "100-parents": "1152x8:100x16"}
LAYERS = ("mnist", "hybrid", "4608-children", "100-parents")
# Channels in and out, kernel, stride, and the image's side: the original CapsNet's two.
CONVOLUTIONS = {"first": (1, 256, 9, 1, 28), "primary": (256, 256, 9, 2, 20)}


@dataclass
class Contender:
    """One way to do a case. ``forward`` keeps no graph, and returns the result."""

    forward: Callable[[], Tensor]
    training: Work


@dataclass
class Case:
    """A job at one batch size.

    Attributes:
        build: Makes the contender for a backend or for ``BASELINE``, all on the same numbers.
        floats: Roughly the most that a backend holds at once.
        flops: The arithmetic of the plain method's forward and backward passes, if it is known.
    """

    name: str
    shape: str
    batch: int
    build: Callable[[str], Contender]
    floats: Callable[[str], int]
    flops: int | None = None


class EinsumCapsules(nn.Module):
    """Dynamic routing as it is usually written: einsum, with every vote in memory."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: Capsules) -> Capsules:
        pose = trial.route(inputs.pose, self.weight, "reference")
        return Capsules(pose, length(pose))


def layer_case(name: str, batch: int, device: torch.device) -> Case:
    """Return three passes of dynamic routing, for a shape's name or one such as 1152x8:10x16."""
    shape = _layer_shape(name)
    children, in_dim, parents, out_dim = shape
    votes = batch * children * parents * out_dim
    own = children * in_dim * (batch + parents * out_dim)

    def build(backend: str) -> Contender:
        sizes = (batch, children, parents, out_dim, in_dim)
        poses, weight, upstream = trial.random_problem(sizes, device, torch.float32)
        leaves = poses.requires_grad_(), nn.Parameter(weight)
        if backend == BASELINE:
            return _contender(lambda: trial.route(*leaves, "reference"), leaves, upstream)
        layer = DenseCapsules(*shape, backend=backend).to(device)
        layer.weight = leaves[1]
        return _contender(lambda: layer(poses).pose, leaves, upstream)

    def floats(backend: str) -> int:
        fused = backend in ("native", "triton") or (backend == "auto" and device.type == "cpu")
        return 4 * own + (0 if fused else 6 * votes)

    # The votes, three sums and two agreements; each has a product forward and two backward.
    flops = 6 * votes * (in_dim + 2 * trial.PASSES - 1)
    return Case(name, "{}x{}:{}x{}".format(*shape), batch, build, floats, flops)


def convolution_case(name: str, batch: int, device: torch.device) -> Case:
    """Return one of the original CapsNet's convolutions. The first includes its ReLU."""
    _require_known("convolution", name, list(CONVOLUTIONS))
    before, after, kernel, stride, side = CONVOLUTIONS[name]
    first, out_side = before == 1, (side - kernel) // stride + 1

    def build(backend: str) -> Contender:
        torch.manual_seed(0)
        conv = (nn.Conv2d if backend == BASELINE else FastConv2d)(before, after, kernel, stride)
        conv.to(device)
        images = torch.rand(batch, before, side, side, device=device)
        upstream = torch.randn(batch, after, out_side, out_side, device=device)
        if not first:
            leaves = [images.requires_grad_(), *conv.parameters()]
            return _contender(lambda: conv(images), leaves, upstream)
        rectified = conv.rectified if isinstance(conv, FastConv2d) else lambda x: conv(x).relu()
        # A gradient arrives laid out as the result is.
        upstream = torch.empty_like(rectified(images)).copy_(upstream)
        return _contender(lambda: rectified(images), list(conv.parameters()), upstream)

    shape = f"{before}x{side}x{side}:{after}x{out_side}x{out_side}"
    maps = batch * (before * side**2 + after * out_side**2)
    return Case(name, shape, batch, build, lambda backend: 6 * maps)


def step_case(name: str, batch: int, device: torch.device) -> Case:
    """Return a model's whole training step, with its loss and optimiser, as ``train`` takes it."""
    _require_known("model", name, MODELS)
    torch.manual_seed(0)
    model = create_model(name)
    widest = max(layer.weight[..., 0].numel() for layer in _dense_layers(model))

    def build(backend: str) -> Contender:
        network = copy.deepcopy(model).to(device)
        if backend == BASELINE:
            _make_plain(network)
        for layer in _dense_layers(network):
            layer.backend = backend
        torch.manual_seed(0)
        inputs = torch.rand(batch, *model.input_shape, device=device)
        samples = Batch(inputs, torch.randint(model.num_classes, (batch,), device=device))
        # So small a rate leaves every round the same work.
        stepper = Stepper(network, TrainSettings(learning_rate=1e-8), World(device))

        def forward() -> Tensor:
            with torch.no_grad():
                return network.eval()(inputs).scores

        def step() -> object:
            network.train()
            return stepper(samples, 0.5)

        return Contender(forward, step)

    shape = "x".join(map(str, model.input_shape))
    return Case(name, shape, batch, build, lambda backend: 10 * batch * widest)


def _contender(run: Callable[[], Tensor], leaves: Sequence[Tensor], upstream: Tensor) -> Contender:
    return Contender(torch.no_grad()(run), lambda: torch.autograd.grad(run(), leaves, upstream))


def _make_plain(module: nn.Module) -> None:
    """Put torch's convolution and the einsum routing in the place of this library's."""
    for name, child in module.named_children():
        if isinstance(child, DenseCapsules):
            setattr(module, name, EinsumCapsules(child.weight))
        elif isinstance(child, FastConv2d):
            child.__class__ = nn.Conv2d  # type: ignore[assignment]
        else:
            _make_plain(child)


def _dense_layers(model: Model) -> list[DenseCapsules]:
    return [module for module in model.modules() if isinstance(module, DenseCapsules)]


def _layer_shape(name: str) -> RoutingShape:
    if name == "hybrid":
        return _dense_layers(create_model(MODELS[1]))[-1].shape
    size = r"([1-9]\d*)"
    found = re.fullmatch(f"{size}x{size}:{size}x{size}", _LAYERS.get(name, name))
    if found is None:
        raise InputError(
            f"--case {name}: not a layer. Give sizes above zero as in 1152x8:10x16 (children x "
            f"their dimension : parents x theirs), or a name. {choices(name, LAYERS)}"
        )
    return RoutingShape(*map(int, found.groups()))


def _require_known(kind: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise InputError(f"--case {name}: not a {kind} that is timed. {choices(name, known)}")
