"""What ``bench`` measures: each case is one job, done by plain torch and by this library."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo.contracts import Capsules
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.functional import length
from capsule_zoo.kernels import trial
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.layers.routed import as_capsules
from capsule_zoo.models.assembly import create_model
from capsule_zoo.registry import default_name
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World

BASELINE = "baseline"
MODELS = (default_name("image model"), default_name("scene model"))
_LAYERS = {"mnist": "1152x8:10x16", "4608-children": "4608x8:10x16", "100-parents": "1152x8:100x16"}
LAYERS = ("mnist", "hybrid", "4608-children", "100-parents")
# Channels in and out, kernel, stride, and the image's side: the original CapsNet's two.
CONVOLUTIONS = {"first": (1, 256, 9, 1, 28), "primary": (256, 256, 9, 2, 20)}


class Contender(NamedTuple):
    """One way to do a case. ``forward`` keeps no graph, and returns the result."""

    forward: Callable[[], Tensor]
    training: Callable[[], object]


class Case(NamedTuple):
    """A job at one batch size.

    Attributes:
        build: Makes the contender for a backend or for ``BASELINE``, all on the same numbers.
        floats: Roughly the most that any backend holds at once.
        stored_votes: What a backend that is not fused holds besides.
        flops: The arithmetic of the plain method's forward and backward passes, if it is known.
    """

    shape: str
    build: Callable[[str], Contender]
    floats: int
    stored_votes: int = 0
    flops: int | None = None


def layer_case(name: str, batch: int, device: torch.device) -> Case:
    """Return three passes of routing by agreement, for a named shape or one like 1152x8:10x16."""
    shape = "{}x{}:{}x{}"
    if name == "hybrid":
        name = shape.format(*_find_dense_layers(create_model(MODELS[1]))[-1].shape)
    found = re.fullmatch(shape.replace("{}", r"([1-9]\d*)"), _LAYERS.get(name, name))
    if found is None:
        raise InputError(
            f"--case {name}: not a layer. Give sizes above zero as in 1152x8:10x16 (children x "
            f"their dimension : parents x theirs), or a name. {choices(name, LAYERS)}"
        )
    children, in_dim, parents, out_dim = map(int, found.groups())

    def build(backend: str) -> Contender:
        sizes = (batch, children, parents, out_dim, in_dim)
        poses, weight, upstream = trial.random_problem(sizes, device, torch.float32)
        leaves = poses.requires_grad_(), nn.Parameter(weight)
        if backend == BASELINE:
            return _make_contender(lambda: trial.route(*leaves, "reference"), leaves, upstream)
        layer = DenseCapsules(children, in_dim, parents, out_dim, backend=backend).to(device)
        layer.weight = leaves[1]
        return _make_contender(lambda: layer(poses).pose, leaves, upstream)

    votes = batch * children * parents * out_dim
    # The votes, three sums and two agreements; each has a product forward and two backward.
    flops = 6 * votes * (in_dim + 2 * trial.PASSES - 1)
    floats = 4 * children * in_dim * (batch + parents * out_dim)
    return Case(found[0], build, floats, 6 * votes, flops)


def convolution_case(name: str, batch: int, device: torch.device) -> Case:
    """Return one of the original CapsNet's convolutions. The first includes its ReLU."""
    before, after, kernel, stride, side = CONVOLUTIONS[name]
    out_side = (side - kernel) // stride + 1

    def build(backend: str) -> Contender:
        conv = (nn.Conv2d if backend == BASELINE else FastConv2d)(before, after, kernel, stride)
        conv.to(device)
        images = torch.rand(batch, before, side, side, device=device)
        upstream = torch.randn(batch, after, out_side, out_side, device=device)
        if name != "first":
            leaves = [images.requires_grad_(), *conv.parameters()]
            return _make_contender(lambda: conv(images), leaves, upstream)
        rectified = conv.rectified if isinstance(conv, FastConv2d) else lambda x: conv(x).relu()
        # A gradient arrives laid out as the result is.
        upstream = torch.empty_like(rectified(images)).copy_(upstream)
        return _make_contender(lambda: rectified(images), list(conv.parameters()), upstream)

    shape = f"{before}x{side}x{side}:{after}x{out_side}x{out_side}"
    return Case(shape, build, 6 * batch * (before * side**2 + after * out_side**2))


def step_case(name: str, batch: int, device: torch.device) -> Case:
    """Return a model's whole training step, with its loss and optimiser, as ``train`` takes it."""
    model = create_model(name)

    def build(backend: str) -> Contender:
        network = copy.deepcopy(model).to(device)
        for layer in network.modules():
            if isinstance(layer, DenseCapsules):
                layer.backend = backend
            if backend == BASELINE and type(layer) in _PLAIN:
                layer.__class__ = _PLAIN[type(layer)]
        inputs = torch.rand(batch, *model.input_shape, device=device)
        samples = Batch(inputs, torch.randint(model.num_classes, (batch,), device=device))
        # So small a rate leaves every round the same work.
        stepper = Stepper(network, TrainSettings(learning_rate=1e-8), World(device))

        def step() -> object:
            network.train()
            return stepper(samples, 0.5)

        return Contender(torch.no_grad()(lambda: network.eval()(inputs).scores), step)

    widest = max(layer.weight[..., 0].numel() for layer in _find_dense_layers(model))
    return Case("x".join(map(str, model.input_shape)), build, 10 * batch * widest)


class _EinsumCapsules(DenseCapsules):
    """Routing by agreement as it is usually written: einsum, with every vote in memory."""

    def forward(self, inputs: Tensor | Capsules) -> Capsules:
        pose = trial.route(as_capsules(inputs).pose, self.weight, "reference")
        return Capsules(pose, length(pose))


_PLAIN: dict[type, type] = {DenseCapsules: _EinsumCapsules, FastConv2d: nn.Conv2d}


def _make_contender(run: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> Contender:
    return Contender(torch.no_grad()(run), lambda: torch.autograd.grad(run(), leaves, grad))


def _find_dense_layers(model: nn.Module) -> list[DenseCapsules]:
    return [module for module in model.modules() if isinstance(module, DenseCapsules)]
