"""Whole layers and models on the kernels."""

import copy
import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import capsule_zoo as cz
from capsule_zoo.kernels.operators import TARGET_SLOTS
from capsule_zoo.layers.routed import as_capsules
from support.components import built_in, randomised
from support.sweeps import assert_near, problem


def with_gradients(layer, poses, call=None):
    leaf = poses.to(layer.weight).requires_grad_()
    pose = call(leaf) if call else layer(leaf).pose
    upstream = torch.randn(pose.shape, generator=torch.Generator().manual_seed(1)).to(pose)
    return [pose, *torch.autograd.grad(pose, [leaf, *layer.parameters()], upstream)]


def exact(layer, poses):
    reference = copy.deepcopy(layer).to("cpu", torch.float64)
    reference.backend = "reference"
    return with_gradients(reference, poses)


@pytest.mark.parametrize("squash", built_in("squash"))
def test_every_squash(backend, squash):
    layer = cz.DenseCapsules(2, 4, 5, 7, squash=squash, backend=backend.name)
    poses = torch.randn(9, 2, 4)
    randomised(layer, 0.3).to(backend.device)
    assert_near(with_gradients(layer, poses), exact(layer, poses), 1e-4)


def test_bare_poses_have_their_lengths_as_activations():
    poses = torch.tensor([[[3.0, 4.0]]], requires_grad=True)
    children = as_capsules(poses)
    for each in (children, copy.copy(children), dataclasses.replace(children, grid=(1, 1))):
        (gradient,) = torch.autograd.grad(each.activation, poses)
        torch.testing.assert_close((each.activation.item(), gradient), (5.0, poses / 5))


@pytest.mark.usefixtures("built")
class TestNative:
    @pytest.fixture
    def layer(self):
        return randomised(cz.DenseCapsules(21, 8, 3, 16, backend="native"), 0.3)

    @pytest.mark.parametrize("batch", [1, 9])
    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, layer, batch, reentrant):
        poses = torch.randn(batch, 21, 8, requires_grad=True)
        expected = torch.autograd.grad(layer(poses).pose.sum(), [poses, layer.weight])
        checkpoint(lambda x: layer(x).pose, poses, use_reentrant=reentrant).sum().backward()
        torch.testing.assert_close((poses.grad, layer.weight.grad), expected, rtol=0, atol=0)

    def test_weights_changed_before_the_backward_pass_are_noticed(self, layer):
        pose = layer(torch.randn(1, 21, 8)).pose
        with torch.no_grad():
            layer.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pose.sum().backward()

    def test_float16_autocast_and_inference_mode_change_nothing(self, layer):
        poses = torch.randn(9, 21, 8)
        for mode in (torch.autocast("cpu", torch.float16), torch.inference_mode()):
            with mode:
                pose = layer(poses).pose
            assert torch.equal(pose, layer(poses).pose)

    def test_no_votes_are_kept_for_the_backward_pass(self):
        layer, sizes = cz.DenseCapsules(64, 4, 10, 16, backend="native"), []

        def keep(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            layer(torch.randn(32, 64, 4))
        assert max(sizes) == layer.weight.numel() < 32 * 64 * 10 * 16

    @pytest.mark.parametrize("targets", [0, 1])
    def test_opcheck(self, targets):
        poses, weight, operands = problem(3, 5, 3, 7, 4, passes=3)
        ops, options = torch.ops.capsule_zoo, ("softmax", "native")
        torch.library.opcheck(ops.sum_votes, (poses, weight, operands[: 2 * targets], *options))
        torch.library.opcheck(ops.gradients, (poses, weight, operands[: 1 + 2 * targets], *options))
        poses.requires_grad_(), weight.requires_grad_()
        slot = torch.zeros_like(operands[: targets + 1], requires_grad=True)
        target = operands[:targets].clone().requires_grad_(bool(targets))
        torch.library.opcheck(ops.sweep, (poses, weight, target, slot, *options))

    def test_compiled_layer_takes_any_batch_and_many_passes(self):
        routing = {"name": "dynamic", "iterations": TARGET_SLOTS + 2}
        layer = randomised(cz.DenseCapsules(5, 4, 3, 7, routing, backend="native"), 0.3)
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for batch in (9, 20):
            poses = torch.randn(batch, 5, 4)
            actual = with_gradients(layer, poses, lambda x: compiled(x).pose)
            assert_near(actual, exact(layer, poses), 1e-4)


@pytest.mark.parametrize("name", ["original-capsnet", "hybrid-capsnet"])
def test_models_compile_as_one_graph(name):
    model = cz.create_model(name)
    inputs, labels = torch.rand(8, *model.input_shape), torch.arange(8)

    def run(forward):
        torch.manual_seed(0)
        output = forward(inputs, labels)
        loss = model.loss(output, labels, 0.5)
        return output.scores, *torch.autograd.grad(
            loss, list(model.parameters()), materialize_grads=True
        )

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(model))


@pytest.mark.parametrize("name", ["auto", "torch", "native", "triton"])
def test_tensors_without_data(built, name):
    if name == "triton":
        pytest.importorskip("triton")
    layer = cz.DenseCapsules(5, 4, 3, 7, backend=name).to("meta")
    layer(torch.empty(9, 5, 4, device="meta")).pose.sum().backward()
    assert layer.weight.grad.shape == layer.weight.shape
    device = "cpu" if name == "native" else "cuda"
    with FakeTensorMode(), torch.device(device), torch.no_grad():
        pose = cz.DenseCapsules(5, 4, 3, 7, backend=name)(torch.empty(9, 5, 4)).pose
    assert (pose.shape, pose.device.type) == ((9, 3, 7), device)


@pytest.mark.gpu
@pytest.mark.parametrize("half", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["auto", "triton"])
def test_the_original_layer_on_a_gpu(name, half, caplog):
    layer = randomised(cz.DenseCapsules(1152, 8, 10, 16, backend=name), 0.3).cuda()
    poses = torch.randn(33, 1152, 8) / 4

    def call(leaf):
        with torch.autocast("cuda", half, enabled=half is not None):
            return layer(leaf).pose

    actual = with_gradients(layer, poses, call)
    assert_near(actual, exact(layer, poses), {None: 1e-4, torch.float16: 2e-2}.get(half, 1e-1))
    assert "failed their self-check" not in caplog.text
