"""``FastConv2d`` as a stand-in for ``nn.Conv2d``."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.utils import prune

from capsule_zoo.convolution import FastConv2d, native


@pytest.fixture
def calls(kernels, monkeypatch):
    """The names of the kernels that have run."""
    names, run = [], native.run

    def record(name, *arguments, **tensors):
        names.append(name)
        run(name, *arguments, **tensors)

    monkeypatch.setattr(native, "run", record)
    return names


class Stack(nn.Module):
    """The original CapsNet's two convolutions, narrower."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = FastConv2d(1, 128, 9), FastConv2d(128, 64, 9, 2)

    def forward(self, images):
        return self.second(self.first.rectified(images))


def pair(*arguments, **options):
    layers = []
    for kind in (FastConv2d, nn.Conv2d):
        torch.manual_seed(0)
        layers.append(kind(*arguments, **options))
    return layers


def with_gradients(function, module, images):
    output = function(images)
    return output, *torch.autograd.grad(output.square().mean(), list(module.parameters()))


def test_same_initial_state_as_conv2d():
    fast, plain = pair(3, 5, 9, stride=2)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_training_step_matches_float64_and_repeats(calls):
    stack, images = Stack(), torch.rand(24, 1, 28, 28)
    actual = with_gradients(stack, stack, images)
    assert calls == [
        "rectified_forward",
        "winograd_forward",
        "winograd_backward",
        "rectified_backward",
    ]
    twin = copy.deepcopy(stack)
    torch.testing.assert_close(with_gradients(twin, twin, images), actual, rtol=0, atol=0)
    expected = with_gradients(twin.double(), twin, images.double())
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()


@pytest.mark.parametrize(
    ("shape", "options", "fast"),
    [
        ((12, 64, 20, 20), {"kernel_size": 9, "stride": 2}, True),
        ((4, 64, 28, 32), {"kernel_size": 9, "stride": 2, "padding": (1, 3), "bias": False}, True),
        ((4, 64, 24, 24), {"kernel_size": 5, "padding": "same"}, True),
        ((4, 64, 24, 24), {"kernel_size": 5, "padding": "valid"}, True),
        ((4, 64, 24, 24), {"kernel_size": 4, "padding": "same"}, False),
        ((4, 64, 24, 24), {"kernel_size": 5, "padding": 2, "padding_mode": "reflect"}, False),
        ((4, 64, 32, 32), {"kernel_size": 5, "dilation": 2}, False),
        ((8, 64, 24, 24), {"kernel_size": 5, "groups": 2}, False),
        ((8, 64, 24, 24), {"kernel_size": (5, 4)}, False),
        ((8, 64, 24, 24), {"kernel_size": 5, "stride": (1, 2)}, False),
        ((4, 64, 20, 20), {"kernel_size": 9}, False),
        ((1, 64, 20, 20), {"kernel_size": 9, "stride": 2}, False),
        ((0, 64, 20, 20), {"kernel_size": 9, "stride": 2}, False),
        ((64, 20, 20), {"kernel_size": 9, "stride": 2}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_rule_and_result(calls, shape, options, fast):
    layer, plain = pair(64, 64, **options)
    images = torch.randn(shape)
    output, expected = layer(images), plain(images)
    assert bool(calls) == fast
    torch.testing.assert_close(output, expected, rtol=0, atol=2e-5, check_stride=True)
    torch.testing.assert_close(layer.rectified(images), expected.relu(), rtol=0, atol=2e-5)


def test_channels_last_input_gives_channels_last_output(calls):
    layer, plain = pair(64, 64, 9, 2)
    images = torch.randn(12, 64, 20, 20).contiguous(memory_format=torch.channels_last)
    assert layer(images).stride() == plain(images).stride()
    assert calls


@pytest.mark.parametrize("has_matrix_unit", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_kernels_unless_torch_has_amx(
    calls, dtype, has_matrix_unit, monkeypatch
):
    monkeypatch.setattr("capsule_zoo.convolution.layer._HAS_MATRIX_UNIT", has_matrix_unit)
    images, results = torch.randn(12, 64, 20, 20, dtype=dtype, requires_grad=True), []
    for layer in pair(64, 64, 9, 2):
        with torch.autocast("cpu"):
            output = layer(images)
        results.append([output, *torch.autograd.grad(output.sum(), images)])
    torch.testing.assert_close(*results, rtol=2e-2, atol=2e-2)
    assert bool(calls) != has_matrix_unit


def with_tangent(layer, images):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(images, images))).tangent


@pytest.mark.parametrize(
    "use",
    [
        with_tangent,
        lambda layer, images: layer.double()(images.double()),
        lambda layer, images: torch.func.grad(lambda x: layer(x).sum())(images),
        lambda layer, images: torch.export.export(layer, (images,)).module()(images),
        lambda layer, images: torch.jit.trace(layer, images, check_trace=False)(images),
        lambda layer, images: torch.jit.script(layer)(images),
    ],
    ids=["forward-mode", "float64", "func", "export", "trace", "script"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_uses_get_torchs_convolution(calls, use):
    layer, plain = pair(64, 64, 9, 2)
    images = torch.randn(12, 64, 20, 20)
    torch.testing.assert_close(use(layer, images), use(plain, images), rtol=0, atol=0)
    assert not calls


def test_tensors_without_data():
    assert Stack().to("meta")(torch.empty(24, 1, 28, 28, device="meta")).shape == (24, 64, 6, 6)
    with FakeTensorMode():
        assert Stack()(torch.empty(24, 1, 28, 28)).shape == (24, 64, 6, 6)


def test_portable_instruction_set_uses_torch(calls, monkeypatch):
    monkeypatch.setenv("CAPSULE_ZOO_ISA", "portable")
    assert Stack()(torch.rand(24, 1, 28, 28)).shape == (24, 64, 6, 6)
    assert not calls


def test_wrong_input_gets_torchs_error():
    with pytest.raises(RuntimeError, match="to have 64 channels"):
        FastConv2d(64, 64, 9, 2)(torch.zeros(12, 65, 20, 20))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        FastConv2d(64, 64, 9, 2)(torch.zeros(12, 64, 8, 20))


def test_rectified_runs_hooks():
    layer, images = FastConv2d(1, 128, 9, bias=False), torch.rand(24, 1, 28, 28)
    prune.identity(layer, "weight")
    layer.weight_mask.zero_()
    assert not layer.rectified(images).any()


def test_rectified_runs_a_subclasses_forward():
    class Negated(FastConv2d):
        def forward(self, images):
            return -super().forward(images)

    layer, images = Negated(1, 128, 9), torch.rand(24, 1, 28, 28)
    assert torch.equal(layer.rectified(images), layer(images).relu())


def test_compiles_as_one_graph_for_any_batch(calls):
    stack = Stack()
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    for batch in (24, 25, 2):
        images = torch.rand(batch, 1, 28, 28)
        calls.clear()
        actual = with_gradients(compiled, stack, images)
        assert len(calls) == (4 if batch > 2 else 0)
        torch.testing.assert_close(actual, with_gradients(stack, stack, images))
