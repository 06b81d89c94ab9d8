"""A routing's loss term and figures, and outputs as nn.DataParallel merges them."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import scatter_gather

import capsule_zoo as cz
from capsule_zoo.layers import conv


class Energy(cz.Routing):
    def __init__(self, shape, squash, *, form: str = "rows"):
        super().__init__(shape, squash)
        self.form = form

    def forward(self, votes, inputs, compete):
        energy = votes.square()
        loss = {"rows": energy, "scalar": energy.mean(), "number": 1.0, "wrong": energy.sum(0)}
        pose = self.squash(votes.sum(dim=1))
        return cz.Routed.from_pose(pose, loss=loss[self.form], figures={"energy": energy})


def build_stack(form="rows"):
    routing = {"name": Energy, "form": form}
    return nn.Sequential(
        cz.ConvCapsules(2, 4, 3, 4, routing=routing),
        cz.ConvCapsules(3, 4, 2, 4, kernel_size=1, routing="uniform"),
        cz.DenseCapsules(12, 4, 5, 6, routing=routing),
    )


POSES = torch.randn(7, 2, 4, 5, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", ["rows", "scalar"])
def test_an_empty_batch_has_empty_terms(form):
    out = build_stack(form)(POSES[:0])
    assert out.loss.shape == out.figures["energy_2"].shape == (0,)


@pytest.mark.parametrize("form", ["rows", "scalar"])
def test_terms_add_up_through_a_stack(form):
    layers = build_stack(form)
    with layers[0].recording() as first, layers[2].recording() as last:
        out = layers(POSES)
    energies = [each.votes.square().reshape(7, -1).mean(dim=1) for each in (first, last)]
    torch.testing.assert_close(out.figures, {"energy": energies[0], "energy_2": energies[1]})
    assert out.loss.shape == (7,)
    torch.testing.assert_close(out.loss.mean(), sum(energies).mean())
    found, wanted = (
        torch.autograd.grad(term.mean(), layers[0].weight, retain_graph=True)
        for term in (out.loss, sum(energies))
    )
    torch.testing.assert_close(found, wanted)
    assert not out.figures["energy"].requires_grad


def test_a_batch_routed_in_pieces_keeps_its_terms(monkeypatch):
    layer = build_stack()[0].eval()
    whole = layer(POSES)
    monkeypatch.setattr(conv, "_VOTES_AT_ONCE", 1)
    with torch.no_grad():
        torch.testing.assert_close(vars(layer(POSES)), vars(whole))


@pytest.mark.parametrize("form", ["number", "wrong"])
def test_a_term_that_is_not_by_sample_is_refused(form):
    with pytest.raises(cz.InputError, match="loss must be a tensor: a scalar, or with the batch"):
        build_stack(form)(POSES)


def test_terms_survive_compilation():
    layers = build_stack()
    compiled = torch.compile(layers, backend="eager", fullgraph=True)
    torch.testing.assert_close(vars(compiled(POSES)), vars(layers(POSES)))


@pytest.mark.parametrize("kind", ["primary", "conv", "dense", "capsule model", "plain model"])
def test_data_parallel_merges_outputs(kind, monkeypatch):
    # Only the joining of tensors needs a GPU. The walk through the output is torch's own.
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda _, dim, *ts: torch.cat(ts, dim))
    images = torch.rand(7, 1, 13, 14)
    small = {"input_shape": (1, 13, 14), "frontend": {"channels": [4], "kernel_size": [5]}}
    build, inputs = {
        "primary": (lambda: cz.PrimaryCapsules(1, 2, 4), images),
        "conv": (lambda: build_stack()[0], POSES),
        "dense": (build_stack, POSES),
        "capsule model": (
            lambda: cz.create_model("original-capsnet", routing=Energy, **small),
            images,
        ),
        "plain model": (lambda: cz.create_model("baseline-cnn", **small), images),
    }[kind]
    module = build().eval()
    merged, whole = (
        scatter_gather.gather([module(x) for x in inputs.chunk(2)], "cpu"),
        module(inputs),
    )
    assert type(merged) is type(whole)
    torch.testing.assert_close(vars(merged), vars(whole))


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": (3, 2), "stride": (1, 2), "padding": (2, 1), "dilation": (2, 3)},
        {"kernel_size": 3, "stride": 1, "padding": "same", "dilation": 2},
        {"kernel_size": 4, "stride": 3, "padding": "valid"},
    ],
)
def test_primary_capsules_take_the_sizes_of_a_convolution(window):
    layer, plain = (
        cz.PrimaryCapsules(3, 1, 4, squash="identity", **window),
        nn.Conv2d(3, 4, **window),
    )
    plain.load_state_dict(layer.conv.state_dict())
    features = torch.randn(2, 3, 9, 11)
    out, maps = layer(features), plain(features)
    assert out.grid == layer.output_grid(9, 11) == maps.shape[2:]
    torch.testing.assert_close(out.pose, maps.flatten(2).mT)
