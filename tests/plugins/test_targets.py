"""Targets as indices, and as one-hot, multi-hot and soft rows."""

import pytest
import torch
from torch.nn import functional as F

import capsule_zoo as cz
from capsule_zoo.functional import class_mask
from capsule_zoo.registry.components import resolve


def cost(loss, scores, targets):
    return resolve("loss", loss).build()(cz.Output(scores), targets, 0.0)


@pytest.mark.parametrize("loss", cz.list_components("loss"))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int64, torch.uint8])
@pytest.mark.parametrize("indices", [[0, 3, 1], [[0, 2], [1, 3], [0, 1]]], ids=["one", "two"])
def test_rows_cost_what_their_indices_do(loss, dtype, indices):
    scores, indices = torch.rand(3, 4), torch.tensor(indices)
    rows = F.one_hot(indices.reshape(3, -1), 4).sum(dim=1).to(dtype)
    torch.testing.assert_close(cost(loss, scores, rows), cost(loss, scores, indices))


@pytest.mark.parametrize("loss", ["margin", "cross-entropy"])
def test_a_mixture_of_targets_costs_the_mixture(loss):
    scores, first, second = torch.rand(2, 3), torch.tensor([0, 1]), torch.tensor([2, 0])
    soft = 0.3 * F.one_hot(first, 3) + 0.7 * F.one_hot(second, 3)
    expected = 0.3 * cost(loss, scores, first) + 0.7 * cost(loss, scores, second)
    torch.testing.assert_close(cost(loss, scores, soft), expected)


def test_spread_weighs_each_pair_by_soft_targets():
    found = cost("spread", torch.tensor([[0.5, 0.4]]), torch.tensor([[0.7, 0.3]]))
    assert float(found) == pytest.approx(0.7 * 0.7 * 0.1**2 + 0.3 * 0.3 * 0.3**2)


@pytest.mark.parametrize(
    ("targets", "classes"),
    [([[0, 1]], 2), ([3], 3), ([-1], 3), ([0.5], 3), ([[0, 1, 0]], 4), ([[2.0, 0, 0]], 3)],
)
def test_unclear_targets_are_refused(targets, classes):
    with pytest.raises(cz.InputError, match="argets"):
        class_mask(torch.tensor(targets), classes)


def test_the_decoder_rebuilds_the_same_from_one_hot_rows():
    model, poses = cz.create_model("efficient-capsnet"), torch.rand(2, 10, 16)
    labels = torch.tensor([7, 2])
    expected = model.decode(poses, labels)
    torch.testing.assert_close(model.decode(poses, F.one_hot(labels, 10)), expected)
