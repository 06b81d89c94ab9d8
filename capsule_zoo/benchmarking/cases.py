"""What ``bench`` measures: each case is one job, done by plain torch and by this library."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.memory import measure_sample_bytes
from capsule_zoo.contracts import Capsules
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.functional import length
from capsule_zoo.kernels import trial
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.layers.routed import RoutedLayer, as_capsules
from capsule_zoo.models.model import Model
from capsule_zoo.models.summary import list_routed_layers
from capsule_zoo.registry import default_name
from capsule_zoo.runs.creating import create_model
from capsule_zoo.training.batches import Batch
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.step import Stepper
from capsule_zoo.training.world import World

BASELINE, COMPILED = "baseline", "compiled"
MODELS = (default_name("image model"), default_name("scene model"))
_LAYERS = {"mnist": "1152x8:10x16", "4608-children": "4608x8:10x16", "100-parents": "1152x8:100x16"}
_ROUTING_SIZES = (1152, 8, 10, 16)
LAYERS = ("mnist", "hybrid", "4608-children", "100-parents")
# Channels in and out, kernel, stride, and the image's side: the original CapsNet's two.
CONVOLUTIONS = {"first": (1, 256, 9, 1, 28), "primary": (256, 256, 9, 2, 20)}


class Contender(NamedTuple):
    """One way to do a case.

    Attributes:
        forward: Keeps no graph, and returns the result.
        layers: Its capsule layers, which say where they ran.
    """

    forward: Callable[[], Tensor]
    training: Callable[[], object]
    layers: Sequence[RoutedLayer] = ()


class Case(NamedTuple):
    """A job at one batch size.

    Attributes:
        build: Makes the contender for a backend, ``BASELINE`` or ``COMPILED`` (the baseline under
            ``torch.compile``), all on the same numbers.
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
        name = shape.format(*list_routed_layers(create_model(MODELS[1]))[-1].shape)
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
        if backend in (BASELINE, COMPILED):
            route = _compile_for(backend, trial.route)
            return _make_contender(lambda: route(*leaves, "reference"), leaves, upstream)
        layer = DenseCapsules(children, in_dim, parents, out_dim, backend=backend, rescale=False)
        layer.to(device).weight = leaves[1]
        return _make_contender(lambda: layer(poses).pose, leaves, upstream, [layer])

    votes = batch * children * parents * out_dim
    # The votes, three sums and two agreements; each has a product forward and two backward.
    flops = 6 * votes * (in_dim + 2 * trial.PASSES - 1)
    floats = 4 * children * in_dim * (batch + parents * out_dim)
    return Case(found[0], build, floats, 6 * votes, flops)


def routing_case(name: str, batch: int, device: torch.device) -> Case:
    """Return the original CapsNet's routing layer with this routing, at its default options."""
    children, in_dim, parents, out_dim = _ROUTING_SIZES

    def build(backend: str) -> Contender:
        where = "reference" if backend in (BASELINE, COMPILED) else backend
        layer = DenseCapsules(*_ROUTING_SIZES, routing=name, backend=where, rescale=False)
        layer.to(device)
        sizes = (batch, children, parents, out_dim + 1, in_dim)
        poses, _, upstream = trial.random_problem(sizes, device, torch.float32)
        learned = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        leaves, call = [poses.requires_grad_(), *learned], _compile_for(backend, layer)

        def run() -> Tensor:
            layer.train(torch.is_grad_enabled())
            routed = call(poses)
            return torch.cat([routed.pose, routed.activation[..., None]], dim=2)

        return _make_contender(run, leaves, upstream, [layer])

    floats = 4 * children * in_dim * (batch + parents * out_dim)
    return Case(_LAYERS["mnist"], build, floats, 20 * batch * children * parents * out_dim)


def convolution_case(name: str, batch: int, device: torch.device) -> Case:
    """Return one of the original CapsNet's convolutions. The first includes its ReLU."""
    before, after, kernel, stride, side = CONVOLUTIONS[name]
    out_side = (side - kernel) // stride + 1

    def build(backend: str) -> Contender:
        kind = nn.Conv2d if backend in (BASELINE, COMPILED) else FastConv2d
        conv = kind(before, after, kernel, stride).to(device)
        images = torch.rand(batch, before, side, side, device=device)
        upstream = torch.randn(batch, after, out_side, out_side, device=device)
        if name != "first":
            leaves = [images.requires_grad_(), *conv.parameters()]
            call = _compile_for(backend, conv)
            return _make_contender(lambda: call(images), leaves, upstream)
        rectified = conv.rectified if isinstance(conv, FastConv2d) else lambda x: conv(x).relu()
        rectified = _compile_for(backend, rectified)
        # A gradient arrives laid out as the result is.
        upstream = torch.empty_like(rectified(images)).copy_(upstream)
        return _make_contender(lambda: rectified(images), list(conv.parameters()), upstream)

    shape = f"{before}x{side}x{side}:{after}x{out_side}x{out_side}"
    return Case(shape, build, 6 * batch * (before * side**2 + after * out_side**2))


def model_case(name: str, batch: int, device: torch.device, *, einsum: bool = False) -> Case:
    """Return a model's whole training step, with its loss and optimiser, as ``train`` takes it.

    The baseline has torch's convolutions and the reference backend, or else ``einsum`` routing.
    """
    model = create_model(name)

    def build(backend: str) -> Contender:
        network = _copy_for(backend, model, einsum).to(device)
        inputs = torch.rand(batch, *model.input_shape, device=device)
        samples = Batch(inputs, torch.randint(model.num_classes, (batch,), device=device))
        # So small a rate leaves every round the same work.
        settings = TrainSettings(learning_rate=1e-8, compile=backend == COMPILED)
        stepper, call = Stepper(network, settings, World(device)), _compile_for(backend, network)

        @torch.no_grad()
        def forward() -> Tensor:
            network.eval()
            return call(inputs).scores

        def step() -> object:
            network.train()
            return stepper(samples, 0.5)

        return Contender(forward, step, list_routed_layers(network))

    def count_floats(backend: str) -> int:
        sample = torch.rand(1, *model.input_shape), torch.zeros(1, dtype=torch.long)
        kept = measure_sample_bytes(_copy_for(backend, model, einsum).eval(), *sample) // 4
        return 2 * batch * kept  # with their gradients

    shape = "x".join(map(str, model.input_shape))
    return Case(shape, build, count_floats("auto"), count_floats("reference"))


def _copy_for(backend: str, model: Model, einsum: bool) -> Model:
    network, is_plain = copy.deepcopy(model), backend in (BASELINE, COMPILED)
    for layer in network.modules():
        if isinstance(layer, RoutedLayer):
            layer.backend = "reference" if is_plain else backend
        if is_plain and type(layer) is FastConv2d:
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
        if is_plain and einsum and type(layer) is DenseCapsules:
            layer.__class__ = _EinsumCapsules
    return network


class _EinsumCapsules(DenseCapsules):
    """Routing by agreement as it is usually written: einsum, with every vote in memory."""

    def forward(self, inputs: Tensor | Capsules) -> Capsules:
        pose = trial.route(as_capsules(inputs).pose, self.weight, "reference")
        return Capsules(pose, length(pose))


def _compile_for(backend: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function) if backend == COMPILED else function


def _make_contender(
    run: Callable[[], Tensor],
    leaves: Sequence[Tensor],
    upstream: Tensor,
    layers: Sequence[RoutedLayer] = (),
) -> Contender:
    def training() -> object:
        return torch.autograd.grad(run(), leaves, upstream, allow_unused=True)

    return Contender(torch.no_grad()(run), training, layers)
