"""Signal and gradient through stacks of capsule layers, as they are initialised."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import capsule_zoo as cz

ROUTINGS = cz.list_components("routing")


def draw_poses(*shape):
    return 0.5 * F.normalize(torch.randn(*shape, 8), dim=-1)


def make_stack(kind, routing):
    if kind == "dense":
        layers = [cz.DenseCapsules(16, 8, 16, 8, routing) for _ in range(6)]
        return nn.Sequential(*layers), draw_poses(8, 16)
    layers = [cz.ConvCapsules(4, 8, 4, 8, padding=1, routing=routing) for _ in range(6)]
    return nn.Sequential(*layers), draw_poses(2, 4, 5, 5)


def measure_gain(stack, poses):
    """How many times larger a relative change of the input is in the output."""
    last = stack(poses.requires_grad_()).pose
    (slope,) = torch.autograd.grad(last, poses, torch.randn_like(last))
    return (slope.norm() * poses.square().mean().sqrt() / last.norm()).item()


@pytest.mark.parametrize("kind", ["dense", pytest.param("conv", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_six_bare_layers_keep_the_signal_and_calibrated_ones_the_gradient(routing, kind):
    stack, poses = make_stack(kind, routing)
    assert 0.1 < stack(poses).pose.norm(dim=-1).mean() < 8
    assert 0.1 < measure_gain(stack, poses) < 2000
    cz.calibrate(stack, poses)
    assert 0.1 < measure_gain(stack, poses) < 20


def test_three_bare_layers_learn_with_a_plain_optimiser():
    sizes = (32, 16), (16, 16), (16, 4)
    layers = nn.Sequential(*(cz.DenseCapsules(n, 8, m, 8) for n, m in sizes))
    poses, labels = draw_poses(16, 32), torch.arange(16) % 4
    optimiser = torch.optim.Adam(layers.parameters(), lr=0.01)
    for _ in range(100):
        optimiser.zero_grad()
        F.mse_loss(layers(poses).activation, F.one_hot(labels).float()).backward()
        optimiser.step()
    assert (layers(poses).activation.argmax(dim=1) == labels).float().mean() > 0.9


def test_the_original_class_layer_keeps_its_small_start():
    weight = cz.create_model("original-capsnet", decoder="none").layers[0].weight
    assert weight.std().item() == pytest.approx(0.0147, rel=0.02)


def test_calibrate_fits_any_module_and_leaves_its_statistics_and_mode():
    network = nn.Sequential(
        nn.BatchNorm2d(1),
        cz.PrimaryCapsules(1, 4, 8, kernel_size=3),
        cz.DenseCapsules(16, 8, 8, 8, "em"),
        cz.DenseCapsules(8, 8, 3, 8),
    ).eval()
    images, statistics = torch.rand(8, 1, 5, 5), copy.deepcopy(network[0].state_dict())
    factors = cz.calibrate(network, images)
    assert not any(module.training for module in network.modules())
    torch.testing.assert_close(network[0].state_dict(), statistics)
    assert set(factors) == {name for name, _ in network[1:].named_parameters()} - {"1.conv.bias"}
    # beta_a is multiplied by an inverse temperature of about a thousandth.
    assert factors["2.routing.beta_a"] > 100 * factors["2.routing.beta_u"]
    means = [network[:end].train()(images).activation.mean().item() for end in (2, 3, 4)]
    assert means == pytest.approx([0.75, 0.5, 0.2], abs=0.05)


def test_a_residual_connection_adds_its_input_and_keeps_the_grid():
    layer, poses = cz.ConvCapsules(2, 8, 2, 8, padding=1), draw_poses(3, 2, 4, 5)
    plain, summed = layer(poses), cz.ResidualCapsules(layer)(poses)
    torch.testing.assert_close(summed.pose, plain.pose + poses.flatten(1, 3))
    torch.testing.assert_close(summed.activation, (plain.activation + 0.5) / 2)
    assert summed.grid == (4, 5)
    with pytest.raises(cz.InputError, match="4x8 becomes 1x8"):
        cz.ResidualCapsules(cz.DenseCapsules(4, 8, 1, 8))(draw_poses(3, 4))
