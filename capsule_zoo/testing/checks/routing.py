"""The checks of a routing."""

from typing import Any

import torch
from torch import Tensor, nn

from capsule_zoo.contracts import Capsules, Routed
from capsule_zoo.functional import length
from capsule_zoo.kernels.backends import find_obstacle
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.layers.agreement import Results, add_gradients, compare_methods, run_backend
from capsule_zoo.layers.calibration import calibrate
from capsule_zoo.layers.conv import ConvCapsules
from capsule_zoo.layers.dense import DenseCapsules
from capsule_zoo.layers.routed import has_fast_path
from capsule_zoo.registry.components import resolve
from capsule_zoo.testing.checks import modules
from capsule_zoo.testing.checks.modules import require_finite, require_shape
from capsule_zoo.testing.checks.suite import Finding, attempt, require

# All different, from each other and from the batch sizes, so that swapped axes cannot agree.
CHILDREN, IN_DIM, PARENTS, OUT_DIM = 11, 4, 5, 6
# By how much the gradient may grow or shrink through six layers.
_MOST_GAIN = 100


class RoutingChecks(modules.ModuleChecks):
    def build(self) -> DenseCapsules:
        layer = DenseCapsules(CHILDREN, IN_DIM, PARENTS, OUT_DIM, self.component, rescale=False)
        # Votes long enough to agree: on those that training starts with, routing does little.
        nn.init.normal_(layer.weight)
        return layer

    def draw_inputs(self, batch: int = 3) -> Tensor:
        poses = torch.randn(batch, CHILDREN, IN_DIM)
        return poses / (1 + length(poses, keepdim=True))

    def run(self, module: DenseCapsules, inputs: Tensor) -> Results:
        described = Votes(inputs, module.weight)
        votes = described.compute()
        out = module.routing(votes, _make_children(inputs), described.compete)
        otherwise = f"forward must return capsule_zoo.Routed, but gave {type(out).__name__}."
        require(isinstance(out, Routed), otherwise)
        batch, child, parent, out_dim = votes.shape
        results = require_shape("pose", out.pose, batch=batch, parent=parent, out_dim=out_dim)
        results |= require_shape("activation", out.activation, batch=batch, parent=parent)
        if out.couplings is not None:
            axes = {"batch": batch, "child": child, "parent": parent}
            results |= require_shape("couplings", out.couplings, **axes)
        if out.logits is not None:
            results |= require_shape("logits", out.logits, batch=batch, parent=parent)
        if isinstance(out.loss, Tensor) and module.training:
            results["loss"] = out.loss
        return results

    def check_declarations(self) -> None:
        cls, provider = self.component.cls, self.component.entry.provider
        otherwise = f"competition must be 'window' or 'positions', but is {cls.competition!r}."
        require(cls.competition in ("window", "positions"), otherwise)
        if cls.default_loss is not None:
            with attempt("Its default_loss cannot be built."):
                resolve("loss", None, default=cls.default_loss, prefer=provider).build()
        weight = torch.full((CHILDREN, PARENTS, OUT_DIM, IN_DIM), torch.nan)
        self.build().routing.init_weight(weight)
        require(weight.isfinite().all(), "init_weight must fill the whole weight, in place.")

    def check_couplings(self) -> None:
        couplings = self.run(self.build().eval(), self.draw_inputs()).get("couplings")
        if couplings is None:
            raise Finding("forward returns no couplings to check, draw or compare.", "warning")
        over_children = (couplings.sum(dim=1) - 1).abs().max() < 1e-3
        over_parents = (couplings.sum(dim=2) - 1).abs().max() < 1e-3
        require(
            over_parents or not over_children,
            "Its couplings sum to 1 over the children, and not over the parents: the softmax is on "
            "the wrong axis. Use compete(logits), with logits shaped (batch, child, parent).",
        )

    def check_activations(self) -> None:
        layer = self.copy_trained()
        require(layer.bounded, "Its squash is unbounded, so poses give the classes.", "skipped")
        layer.weight.mul_(5)
        found = self.run(layer, self.draw_inputs(7))["activation"]
        advice = "They become class scores: take the length of the squashed pose, or a sigmoid."
        modules.require_unit_range("activations", found, advice)

    def check_layer_sizes(self) -> None:
        for sizes in ((2, 8, 16, 16), (37, 16, 2, 4)):
            with attempt("It fails in a layer of {}x{} -> {}x{}.".format(*sizes)):
                layer = DenseCapsules(*sizes, self.component).eval()
                self.run(layer, 0.2 * torch.randn(3, *sizes[:2]))

    @torch.enable_grad()
    def check_convolutional(self) -> None:
        layer = ConvCapsules(2, IN_DIM, 3, OUT_DIM, stride=2, padding=1, routing=self.component)
        poses = (0.3 * torch.randn(3, 2, 4, 5, IN_DIM)).requires_grad_()
        with attempt("It fails in a convolutional layer, where padding gives children of zeros."):
            with layer.recording() as record:
                out = layer(poses)
            results = {"pose": out.pose, "activation": out.activation}
            require_finite(add_gradients(results, layer, {"input": poses}))
        otherwise = "It declares competition = 'positions' but never calls compete."
        require(record.passes or self.component.cls.competition == "window", otherwise)

    @torch.enable_grad()
    def check_stack(self) -> None:
        options: dict[str, Any] = {"routing": self.component, "rescale": False}
        stack = nn.Sequential(
            *(ConvCapsules(4, 8, 4, 8, padding=1, **options) for _ in range(2)),
            *(DenseCapsules(children, 8, 8, 8, **options) for children in (4 * 2 * 2, 8, 8, 8)),
        )
        poses = (0.25 * torch.randn(8, 4, 2, 2, 8)).requires_grad_()
        with attempt("It fails in a stack of six layers."):
            calibrate(stack, poses)
            last = stack(poses).pose
            (slope,) = torch.autograd.grad(last, poses, torch.randn_like(last))
        gain = float(slope.norm() * poses.detach().square().mean().sqrt() / last.detach().norm())
        require(
            1 / _MOST_GAIN < gain < _MOST_GAIN,
            f"Six layers multiply a relative change of their input by {gain:.1g}, so a deep stack "
            "will hardly learn. Couplings should be nearly even while the votes are short, and "
            "poses should follow the votes.",
            "warning",
        )

    def check_fast_path(self) -> None:
        cls = self.component.cls
        require(getattr(cls, "route", None), "It has no route, so it stores the votes.", "skipped")
        require(has_fast_path(cls), "It overrides forward but not route, so is slow.", "warning")
        for backend, device in (("torch", "cpu"), ("native", "cpu"), ("triton", "cuda")):
            at_hand = device == "cpu" or torch.cuda.is_available()
            if at_hand and not find_obstacle(backend, torch.device(device)):
                layer, poses = self.copy_trained().to(device), self.draw_inputs().to(device)
                with attempt(f"route fails on the {backend} backend, perhaps only on zeros."):
                    difference = compare_methods(layer, _make_children(poses), backend)
                    require_finite(run_backend(layer, _make_children(0 * poses), backend))
                require(not difference, f"route and forward disagree on {backend}: {difference}.")


def _make_children(poses: Tensor) -> Capsules:
    # Unlike `length`, this is exactly 0 for a zero pose, as a padded child's activation is.
    return Capsules(poses, torch.linalg.vector_norm(poses, dim=-1))
