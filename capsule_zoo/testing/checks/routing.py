"""The checks of a routing."""

from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Capsules, Routed
from capsule_zoo.functional import length
from capsule_zoo.kernels.backends import obstacle
from capsule_zoo.layers.conv import ConvCapsules
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.layers.routed import compete_locally, has_fast_path
from capsule_zoo.registry.components import Component, resolve
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import Results, attempt, gradients, require_same, shaped
from capsule_zoo.testing.results import Checks, Limitation, NotApplicable, require

# All different, from each other and from the batch sizes, so that swapped axes cannot agree.
CHILDREN, IN_DIM, PARENTS, OUT_DIM = 11, 4, 5, 6


def checks(routing: Component) -> Checks:
    subject = _Routing(routing)
    return modules.checks(subject) | {
        "declarations": subject.declarations,
        "couplings": subject.couplings,
        "activations": subject.activations,
        "layer-sizes": subject.layer_sizes,
        "convolutional": subject.convolutional,
        "fast-path": subject.fast_path,
    }


class _Routing(modules.Subject):
    def __init__(self, routing: Component) -> None:
        self.routing = routing

    def build(self) -> DenseCapsules:
        layer = DenseCapsules(CHILDREN, IN_DIM, PARENTS, OUT_DIM, self.routing, backend="reference")
        # Votes long enough to agree: on those that training starts with, routing does little.
        nn.init.normal_(layer.weight)
        return layer

    def inputs(self, batch: int) -> Tensor:
        poses = torch.randn(batch, CHILDREN, IN_DIM)
        return poses / (1 + length(poses, keepdim=True))

    def run(self, module: DenseCapsules, inputs: Tensor) -> Results:
        votes = torch.einsum("ijdk,bik->bijd", module.weight, inputs)
        routed = module.routing(votes, _children(inputs), compete_locally)
        require(
            isinstance(routed, Routed),
            f"forward must return capsule_zoo.Routed, but gave {type(routed).__name__}.",
        )
        batch, children, parents, dim = votes.shape
        results = shaped("pose", routed.pose, (batch, parents, dim), "batch, parent, out_dim")
        results |= shaped("activation", routed.activation, (batch, parents), "batch, parent")
        if routed.couplings is not None:
            shape = (batch, children, parents)
            results |= shaped("couplings", routed.couplings, shape, "batch, child, parent")
        if routed.logits is not None:
            results |= shaped("logits", routed.logits, (batch, parents), "batch, parent")
        return results

    def declarations(self) -> None:
        cls, routing = self.routing.cls, self.build().routing
        require(
            cls.competition in ("window", "positions"),
            f"competition must be 'window' or 'positions', but is {cls.competition!r}.",
        )
        if cls.default_loss is not None:
            with attempt("Its default_loss cannot be built."):
                provider = self.routing.entry.provider
                resolve("loss", None, default=cls.default_loss, prefer=provider).build()
        weight = torch.full((CHILDREN, PARENTS, OUT_DIM, IN_DIM), torch.nan)
        routing.init_weight(weight)
        require(weight.isfinite().all(), "init_weight must fill the whole weight, in place.")

    @torch.no_grad()
    def couplings(self) -> None:
        couplings = self.run(self.build().eval(), self.inputs(3)).get("couplings")
        if couplings is None:
            raise Limitation(
                "forward returns no couplings, so they cannot be checked, drawn or compared. "
                "Return Routed(pose, activation, couplings)."
            )
        over_children = (couplings.sum(dim=1) - 1).abs().max() < 1e-3
        over_parents = (couplings.sum(dim=2) - 1).abs().max() < 1e-3
        require(
            over_parents or not over_children,
            "Its couplings sum to 1 over the children of each parent, and not over the parents of "
            "each child: the softmax is on the wrong axis. Use compete(logits), with logits shaped "
            "(batch, child, parent).",
        )

    @torch.no_grad()
    def activations(self) -> None:
        layer = self.trained()
        if not layer.bounded:
            raise NotApplicable("Its squash is not bounded, so classes are read from its poses.")
        layer.weight.mul_(5)
        found = self.run(layer, self.inputs(7))["activation"]
        low, high = float(found.min()), float(found.max())
        require(
            low >= 0 and high <= 1 + 1e-4,
            f"Its activations become class scores and must lie in [0, 1], but span {low:.3g} to "
            f"{high:.3g}. Take the length of the squashed pose, or a sigmoid.",
        )

    @torch.no_grad()
    def layer_sizes(self) -> None:
        for sizes in ((2, 8, 16, 16), (37, 16, 2, 4)):
            with attempt("It fails in a layer of {}x{} -> {}x{}.".format(*sizes)):
                layer = DenseCapsules(*sizes, self.routing).eval()
                self.run(layer, 0.2 * torch.randn(3, *sizes[:2]))

    def convolutional(self) -> None:
        layer = ConvCapsules(2, IN_DIM, 3, OUT_DIM, 3, stride=2, padding=1, routing=self.routing)
        poses = (0.3 * torch.randn(3, 2 * 4 * 5, IN_DIM)).requires_grad_()
        children = Capsules(poses, length(poses), grid=(4, 5))
        with attempt("It fails in a convolutional layer, where padding gives children of zeros."):
            with layer.recording() as record:
                out = layer(children)
            results = {"pose": out.pose, "activation": out.activation}
            modules.require_finite(results | gradients(layer, poses, results))
        require(
            record.passes or self.routing.cls.competition == "window",
            "It declares competition = 'positions' but never calls compete, which is what "
            "normalises across positions.",
        )

    def fast_path(self) -> None:
        if not has_fast_path(self.routing.cls):
            if getattr(self.routing.cls, "route", None) is not None:
                raise Limitation("It overrides forward but not route, so it stores the votes.")
            raise NotApplicable("It has no route(sweep, inputs), so it stores the votes.")
        layer, inputs = self.trained(), self.inputs(3)
        expected = _through(layer, "reference", inputs)
        for backend, device in (("torch", "cpu"), ("native", "cpu"), ("triton", "cuda")):
            at_hand = device == "cpu" or torch.cuda.is_available()
            if at_hand and not obstacle(backend, torch.device(device)):
                with attempt(f"route fails on the {backend} backend."):
                    actual = _through(layer.to(device), backend, inputs.to(device))
                    at_zero = _through(layer, backend, torch.zeros_like(inputs, device=device))
                    modules.require_finite(at_zero, " The input was all zeros.")
                require_same(
                    actual, expected, f"route and forward disagree on the {backend} backend."
                )


def _children(poses: Tensor) -> Capsules:
    # Unlike `length`, this is exactly 0 for a zero pose, as a padded child's activation is.
    return Capsules(poses, torch.linalg.vector_norm(poses, dim=-1))


def _through(layer: Any, backend: str, inputs: Tensor) -> Results:
    layer.backend, inputs = backend, inputs.detach().requires_grad_()
    out = layer(_children(inputs))
    results = shaped("pose", out.pose, (3, PARENTS, OUT_DIM), "batch, parent, out_dim")
    results |= shaped("activation", out.activation, (3, PARENTS), "batch, parent")
    if out.logits is not None:
        results["logits"] = out.logits
    return results | gradients(layer, inputs, results)
