import copy

import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.kernels import buffers

COUNT = buffers.MIN_BYTES // 4


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(buffers, "_idle", {})


def test_a_released_buffer_is_used_again():
    buffers.floats(COUNT)[5] = 7
    assert buffers.floats(COUNT)[5] == 7


@pytest.mark.parametrize(
    "share",
    [lambda t: t[3:], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage],
)
def test_a_buffer_is_not_reused_while_anything_shares_it(share):
    first = buffers.empty((2, 4, 8, COUNT // 64), torch.channels_last)
    address, holder = first.data_ptr(), share(first)
    del first
    second = buffers.floats(COUNT)
    assert second.data_ptr() != address
    del holder
    assert buffers.floats(COUNT).data_ptr() == address


def test_idle_memory_is_bounded():
    held = [buffers.floats(COUNT * n) for n in range(1, 40)]
    del held
    assert 0 < sum(len(block) for block in buffers._idle.values()) <= buffers.MAX_IDLE_BYTES


def test_a_gradient_in_a_kept_buffer_is_an_ordinary_one(built):
    layer, poses = cz.DenseCapsules(1152, 8, 10, 16, backend="native"), torch.randn(1, 1152, 8)
    layer(poses).pose.sum().backward()
    first, values = layer.weight.grad, layer.weight.grad.clone()
    assert first.nbytes >= buffers.MIN_BYTES
    layer.zero_grad()
    for _ in range(2):
        (-layer(poses).pose.sum()).backward()
    assert torch.equal(layer.weight.grad, -2 * values)
    assert torch.equal(copy.deepcopy(first), values)
    assert torch.equal(first.share_memory_(), values)
