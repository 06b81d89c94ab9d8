"""The kernels against float64 ``F.conv2d``, in outputs and every gradient."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from capsule_zoo.convolution import native
from capsule_zoo.kernels import buffers
from support.sweeps import threads

pytestmark = pytest.mark.usefixtures("kernels")
properties = settings(max_examples=60)


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("CAPSULE_ZOO_ISA", request.param)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fill fresh buffers with NaN, so that reading one before writing it shows."""
    with mock.patch.object(buffers, "floats", lambda count: torch.full((count,), math.nan)):
        yield


def winograd_conv2d(*arguments):
    return native.conv2d(*arguments, False)


def rectified_conv2d(*arguments):
    return native.conv2d(*arguments, True)


def relu_conv2d(*arguments):
    return F.conv2d(*arguments).relu()


def problem(batch, channels, filters, height, width, side):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, channels, height, width), (filters, channels, side, side), (filters,)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def results(function, tensors, stride, padding=(0, 0), need=(True,) * 3, dtype=torch.float32):
    leaves = [
        None if tensor is None else tensor.detach().to(dtype).requires_grad_(wanted)
        for tensor, wanted in zip(tensors, need, strict=True)
    ]
    output = function(*leaves, stride, list(padding))
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    return [output.detach(), *(torch.autograd.grad(output, wanted, upstream) if wanted else ())]


def assert_matches(function, reference, tensors, *geometry, tolerance=3e-5):
    expected = results(reference, tensors, *geometry, dtype=torch.float64)
    for got, want in zip(results(function, tensors, *geometry), expected, strict=True):
        scale = max(float(want.abs().max()), 1) if want.numel() else 1
        torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance * scale)


@st.composite
def cases(draw, geometries, channels):
    side, stride = draw(geometries)
    padding = draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    height, width = (max(side - 2 * pad, 1) + draw(st.integers(0, 17)) for pad in padding)
    batch, filters = draw(st.sampled_from([2, 1, 3, 9, 0])), draw(st.integers(1, 70))
    images, weight, bias = problem(batch, draw(channels), filters, height, width, side)
    layout = draw(st.sampled_from(["contiguous", "channels-last", "strided"]))
    if layout == "channels-last":
        images, weight = (t.contiguous(memory_format=torch.channels_last) for t in (images, weight))
    elif layout == "strided":
        images, weight, bias = (torch.stack([t, t], -1)[..., 0] for t in (images, weight, bias))
    need = draw(st.tuples(*[st.sampled_from([True, True, False])] * 3))
    return [images, weight, draw(st.sampled_from([bias, None]))], stride, padding, need


WINOGRAD = [(side, s) for s in (2, 1) for side in range(11) if native.has_transforms(side, s)]


@properties
@given(cases(st.sampled_from(WINOGRAD), st.integers(1, 70)), st.sampled_from([1, 2, 3]))
def test_winograd_matches_float64(instruction_set, case, count):
    with threads(count):
        assert_matches(winograd_conv2d, F.conv2d, *case)


@properties
@given(
    cases(st.tuples(st.integers(1, 11), st.integers(1, 3)), st.integers(1, 4)),
    st.sampled_from([1, 2, 3]),
)
def test_rectified_matches_float64(instruction_set, case, count):
    (images, weight, bias), *geometry = case
    # Whole numbers sum exactly, so rounding cannot move an output across the ReLU's corner.
    tensors = [images.round_(), weight.round_(), None if bias is None else bias.round_()]
    with threads(count):
        assert_matches(rectified_conv2d, relu_conv2d, tensors, *geometry)


@pytest.mark.parametrize(("batch", "size"), [(401, 20), (51, 28), (1, 190)])
def test_more_tiles_than_one_chunk(instruction_set, batch, size):
    assert_matches(winograd_conv2d, F.conv2d, problem(batch, 5, 3, size, size, 9), 2)


@pytest.mark.parametrize("size", [20, 28])
def test_error_at_the_size_of_the_original_capsnet(size):
    images, weight, bias = problem(2, 256, 256, size, size, 9)
    tensors = [images.relu(), weight, bias]
    expected = results(F.conv2d, tensors, 2, dtype=torch.float64)
    for got, want in zip(results(winograd_conv2d, tensors, 2), expected, strict=True):
        assert (got - want).norm() < 3e-6 * want.norm()


def test_winograd_bits_do_not_depend_on_threads():
    tensors = [*problem(19, 64, 40, 20, 20, 9)[:2], None]
    with threads(1):
        expected = results(winograd_conv2d, tensors, 2)
    for count in (2, 3, 9):
        with threads(count):
            actual = results(winograd_conv2d, tensors, 2)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("function", [winograd_conv2d, rectified_conv2d])
def test_concurrent_callers_get_the_same_bits(function):
    tensors = problem(9, 3, 40, 20, 20, 9)

    def call(_):
        return results(function, tensors, 2, need=(False, True, True))

    with threads(2), ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(call, range(6))
    torch.testing.assert_close(others, [first] * 5, rtol=0, atol=0)


@pytest.mark.parametrize("function", [winograd_conv2d, rectified_conv2d])
def test_nan_stays_in_its_sample(function):
    images, weight, bias = problem(3, 2, 4, 20, 20, 9)
    images[1, 0, 9, 9] = math.nan
    images[2, :, 19] = math.nan  # a row that no output sees
    output = function(images, weight, bias, 2, [0, 0])
    assert output[F.conv2d(images, weight, bias, 2).isnan()].isnan().all()
    assert output.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("function", "reference"), [(winograd_conv2d, F.conv2d), (rectified_conv2d, relu_conv2d)]
)
def test_second_derivatives(function, reference):
    def gradient_of(convolve):
        def gradient(images, *rest):
            output = convolve(images, *rest)
            return torch.autograd.grad(output.square().sum(), images, create_graph=True)[0]

        return gradient

    assert_matches(gradient_of(function), gradient_of(reference), problem(2, 3, 4, 12, 13, 5), 1)


def test_opcheck():
    images, weight, bias = problem(2, 3, 4, 13, 14, 9)
    grad = torch.randn(2, 4, 3, 3)
    for need in ([True, True], [False, True], [True, False]):
        arguments = grad, images, weight, 2, [0, 0], need
        torch.library.opcheck(native.winograd_backward, arguments)
    arguments = grad, images, weight, 2, [0, 0], grad.relu()
    torch.library.opcheck(native.rectified_backward, arguments)
    weight.requires_grad_(), bias.requires_grad_()
    torch.library.opcheck(native.conv2d, (images, weight, bias, 2, [1, 0], True))
    torch.library.opcheck(native.conv2d, (images.requires_grad_(), weight, bias, 2, [1, 0], False))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(2, 3, 20, 20).double(), "float64"),
        (0, torch.zeros(2, 5, 20, 20), r"shape \(4, 5, 9, 9\)"),
        (0, torch.zeros(2, 3, 8, 20), "Cannot convolve"),
        (1, torch.zeros(4, 3, 11, 11), "kernel 11 with stride 2"),
        (2, torch.zeros(3), r"shape \(4,\)"),
        (4, [-1, 0], "Cannot convolve"),
    ],
)
def test_bad_arguments_never_reach_the_kernels(position, value, message):
    arguments = [*problem(2, 3, 4, 20, 20, 9), 2, [0, 0]]
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        winograd_conv2d(*arguments)
