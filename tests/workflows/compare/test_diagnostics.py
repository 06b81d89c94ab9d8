import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import capsule_zoo as cz
from capsule_zoo.workflows.compare.diagnostics import diagnose


class Stack(nn.Module):
    def __init__(self, routing):
        super().__init__()
        self.layer = cz.DenseCapsules(10, 4, 3, 5, routing=routing)
        nn.init.normal_(self.layer.weight)
        self.eval()

    def forward(self, poses):
        return cz.Output(self.layer(poses).activation)


@pytest.fixture
def poses():
    poses = torch.randn(60, 10, 4) / 2
    poses[:, :3] *= 1e-3
    poses[7, 2] = 0.5  # Active once, so two of the ten children are dead.
    return poses


def test_dynamic_routing_against_plain_formulas(poses):
    network, one_pass = Stack("dynamic"), Stack({"name": "dynamic", "iterations": 1})
    one_pass.load_state_dict(network.state_dict())
    with torch.no_grad(), network.layer.recording() as recording:
        flipped = network(poses).scores.argmax(1) != one_pass(poses).scores.argmax(1)
    couplings = recording.passes[-1].double().numpy()
    assert flipped.any()
    assert diagnose(network, poses.split(25)) == pytest.approx(
        {
            "coupling_entropy": stats.entropy(couplings, base=3, axis=2).mean(),
            "input_dependence": np.std(couplings, axis=0).mean(),
            "dead_capsules": 0.2,
            "flip_rate": flipped.double().mean().item(),
        },
        abs=1e-6,
    )
    assert network.layer.routing.iterations == 3


def test_uniform_routing_does_nothing(poses):
    found = diagnose(Stack("uniform"), [poses])
    assert (found["coupling_entropy"], found["input_dependence"]) == pytest.approx((1, 0), abs=1e-7)
    assert found["flip_rate"] is None


def test_couplings_are_clipped_and_renormalised(poses):
    class Unnormalised(cz.Routing):
        def forward(self, votes, inputs, compete):
            couplings = torch.tensor([3.0, 3.0, -1.0]).expand(votes.shape[:3])
            return cz.Routed(votes.mean(1), votes.mean((1, 3)), couplings)

    entropy = diagnose(Stack(Unnormalised), [poses])["coupling_entropy"]
    assert entropy == pytest.approx(np.log(2) / np.log(3))


@pytest.mark.parametrize("routing", cz.list_components("routing"))
def test_every_routing_can_be_diagnosed(poses, routing):
    found = diagnose(Stack(routing), [poses])
    assert 0 <= found["coupling_entropy"] <= 1 + 1e-9
    assert 0 <= found["input_dependence"] <= 0.5
