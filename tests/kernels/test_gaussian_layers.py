"""Layers whose routings run on the Gaussian sweep, against their ``forward`` in float64."""

import copy

import pytest
import torch
from einops import einsum

import capsule_zoo as cz
from capsule_zoo.layers.agreement import run_backend


class Sinkhorn(cz.Routing):
    """Balances the parents' masses, which needs a bias and a mass for each."""

    def forward(self, votes, inputs, compete):
        logits = einsum(votes, self.squash(votes.mean(dim=1)), "b i j d, b j d -> b i j")
        for _ in range(3):
            logits = logits - compete(logits).sum(dim=1, keepdim=True).log()
        couplings = compete(logits)
        total = einsum(couplings, votes, "b i j, b i j d -> b j d")
        return cz.Routed.from_pose(self.squash(total / couplings.sum(dim=1)[..., None]), couplings)

    def route(self, sweep, inputs):
        target = self.squash(sweep(None) * (self.shape.out_capsules / self.shape.in_capsules))
        bias = torch.zeros_like(target[..., 0])
        for _ in range(3):
            bias = bias - sweep.moments(target=target, bias=bias).mass.log()
        return cz.Routed.from_pose(self.squash(sweep.moments(target=target, bias=bias).mean))


ROUTINGS = ["em", "variational-bayes", "heinsen", "self-routing", "dynamic", Sinkhorn]
LAYERS = {
    "dense": lambda routing: cz.DenseCapsules(60, 16, 3, 6, routing),
    "conv": lambda routing: cz.ConvCapsules(3, 16, 2, 5, (3, 2), 2, 1, routing, dilation=(1, 2)),
    "matrix-conv": lambda routing: cz.ConvCapsules(3, 16, 4, 16, routing=routing, matrix=True),
    "coordinates": lambda routing: cz.DenseCapsules(
        60, 16, 3, 16, routing, matrix=True, grid=(4, 5), coordinates=True
    ),
}


def draw_children(batch):
    return cz.Capsules(0.3 * torch.randn(batch, 60, 16), torch.rand(batch, 60), grid=(4, 5))


def converted(children, *to):
    return cz.Capsules(children.pose.to(*to), children.activation.to(*to), grid=children.grid)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_outputs_and_gradients_match_the_reference(backend, routing, kind):
    layer, children = LAYERS[kind](routing), draw_children(5)
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.3)
    expected = run_backend(
        copy.deepcopy(layer).double(), converted(children, torch.float64), "reference"
    )
    found = run_backend(layer.to(backend.device), converted(children, backend.device), backend.name)
    assert found.keys() == expected.keys()
    # Batch norm cancels some parameters, whose gradients are then only rounding.
    largest = max(value.norm() for value in expected.values())
    for name, wanted in expected.items():
        assert (found[name].cpu() - wanted).norm() <= 1e-3 * wanted.norm() + 1e-5 * largest, name


@pytest.mark.parametrize("routing", ["em", "variational-bayes", "heinsen", "dynamic"])
def test_neither_votes_nor_windows_are_kept_for_backward(built, routing):
    layer = cz.ConvCapsules(3, 16, 2, 16, padding=1, routing=routing, matrix=True)
    children, sizes = draw_children(4), []
    children.pose.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        layer(children)
    unfolded = 4 * 20 * 27 * 16
    assert max(sizes) < unfolded / 4


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_compiled_layer_trains_as_the_plain_one(built, compiler):
    routing = {"name": "em", "iterations": 2}
    layer, children = LAYERS["matrix-conv"](routing), draw_children(3)
    leaves = [children.pose.requires_grad_(), *layer.parameters()]

    def run(module):
        out = module(children)
        return out.pose, *torch.autograd.grad(out.pose.sin().sum() + out.logits.sum(), leaves)

    expected = run(layer)
    found = run(torch.compile(layer, backend=compiler, fullgraph=True))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_routing_without_route_is_refused_on_a_fused_backend():
    class Plain(Sinkhorn):
        route = None

    with pytest.raises(cz.InputError, match="needs the stored votes"):
        cz.DenseCapsules(3, 4, 2, 4, Plain, backend="torch")
