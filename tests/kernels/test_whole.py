"""A whole routing, and a squash, in one call, against the same in float64 torch operations."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.functional import Curve, length, squash_and_measure
from capsule_zoo.kernels import native, whole
from capsule_zoo.kernels.curves import SHAPES
from capsule_zoo_plugins.squash import StandardSquash
from support.sweeps import assert_near, plain_sweep, problem, threads

pytestmark = pytest.mark.usefixtures("built")

STANDARD = Curve("rational")
curves = st.builds(Curve, st.sampled_from(SHAPES), st.sampled_from([1.0, 0.5]))


@pytest.fixture
def calls(monkeypatch):
    """The names of the C functions that run."""
    names, real = [], native.call
    monkeypatch.setattr(native, "call", lambda *given: names.append(given[0]) or real(*given))
    return names


def with_gradients(function, tensors, dtype=torch.float32, **options):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
    outputs, generator = function(*leaves), torch.Generator().manual_seed(1)
    upstream = [torch.randn(each.shape, generator=generator).to(dtype) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream, **options)]


def routings(squash=STANDARD, passes=3, normaliser="softmax", guide=None):
    """The kernel's routing, and the same on stored votes."""

    def fused(poses, weight, bias=None):
        sweep = cz.Sweep(poses, weight, "native")
        return sweep.iterate(squash, passes, normaliser=normaliser, bias=bias, guide=guide)

    def plain(poses, weight, bias=0):
        target = 0 * plain_sweep(poses, weight, None).detach()
        for _ in range(passes):
            total = plain_sweep(poses, weight, target, normaliser) + bias
            target = guide(total) if guide else target + squash(total)
        return squash(total), length(squash(total))

    return fused, plain


def inputs(*sizes):
    """Poses, weights and a bias whose totals are near length 1, where a squash bends."""
    _, children, _, out_dim, in_dim = sizes
    generator = torch.Generator().manual_seed(0)
    poses, weight, bias = (torch.randn(t.shape, generator=generator) for t in problem(*sizes))
    return [poses, weight / (children * out_dim * in_dim) ** 0.5, bias[0, 0] / out_dim]


def check(fused, plain, tensors, tolerance=1e-4):
    expected = with_gradients(plain, tensors, torch.float64)
    assert_near(with_gradients(fused, tensors), expected, tolerance, floor=0.1)


@settings(max_examples=20)
@given(
    sizes=st.tuples(
        st.integers(1, 8) | st.integers(9, 40),
        st.integers(1, 37),
        st.integers(1, 11),
        st.sampled_from([16, 8]) | st.integers(2, 21),
        st.sampled_from([8, 4, 16]) | st.integers(1, 19),
    ),
    squash=curves,
    passes=st.integers(1, 6),
    normaliser=st.sampled_from(["softmax", "leaky", "sigmoid"]),
    guide=st.none() | curves,
    has_bias=st.booleans(),
)
def test_any_routing(instruction_set, sizes, squash, passes, normaliser, guide, has_bias):
    check(*routings(squash, passes, normaliser, guide), inputs(*sizes)[: 2 + has_bias], 1e-3)


@pytest.mark.parametrize("batch", [1, 19])
@pytest.mark.parametrize("name", ["dynamic", "sigmoid", "max-min", "k-means", "uniform"])
def test_built_in_routings_take_one_call_each_way(name, batch, calls):
    def run(backend, dtype):
        layer = cz.DenseCapsules(21, 8, 3, 16, name, backend=backend)

        def routed(poses, weight):
            found = torch.func.functional_call(layer, {"weight": weight}, poses)
            return found.pose, found.activation

        return with_gradients(routed, inputs(batch, 21, 3, 16, 8)[:2], dtype)

    assert_near(run("native", torch.float32), run("reference", torch.float64), 1e-4)
    assert calls == ["route", "route"]


@pytest.mark.parametrize(
    "sizes",
    [(37, 203, 7, 13, 9), (3, 411, 10, 16, 8), (1, 3283, 10, 16, 8), (1601, 19, 5, 7, 4)],
)
def test_slabs_and_threads_get_the_answer_and_repeat_it(instruction_set, sizes, monkeypatch):
    monkeypatch.setattr(whole, "MAX_WORKSPACE", 160_000)
    monkeypatch.setattr(whole, "_prepare_dense", whole.RoutingKernel)
    (fused, plain), tensors = routings(), inputs(*sizes)
    with threads(3):
        first, second = with_gradients(fused, tensors), with_gradients(fused, tensors)
    assert_near(first, with_gradients(plain, tensors, torch.float64), 1e-4)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def convolve(layer, backend, poses, weight, bias):
    layer.backend = backend
    found = torch.func.functional_call(layer, {"weight": weight, "routing.bias": bias}, poses)
    return found.pose, found.activation


@settings(max_examples=12)
@given(
    images=st.sampled_from([1, 2, 5]),
    grid=st.tuples(st.integers(3, 12), st.integers(3, 12)),
    types=st.integers(1, 4),
    dim=st.sampled_from([4, 8, 16, 5]),
    window=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 1)),
    count=st.integers(1, 3),
)
def test_windows_are_read_by_index(instruction_set, images, grid, types, dim, window, count):
    layer = cz.ConvCapsules(types, dim, 3, 6, *window, routing={"name": "dynamic", "bias": True})
    generator, sizes = torch.Generator().manual_seed(0), []
    poses = torch.randn(images, types, *grid, dim, generator=generator)
    _, weight, bias = inputs(1, *layer.weight.shape)
    routed = partial(convolve, layer)
    with threads(count):
        check(partial(routed, "native"), partial(routed, "reference"), [poses, weight, bias])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape), lambda _: None):
        routed("native", poses.requires_grad_(), weight, bias)
    padded = types * math.prod(side + 2 * window[2] for side in grid)
    assert max(size.numel() for size in sizes if len(size) == 3) == images * padded * dim


@pytest.mark.parametrize(("images", "count"), [(5, 2), (5, 3), (1, 3)])
def test_threads_share_the_images_or_the_children(images, count):
    layer = cz.ConvCapsules(3, 8, 4, 6, padding=1, routing={"name": "dynamic", "bias": True})
    poses = torch.randn(images, 3, 13, 11, 8, generator=torch.Generator().manual_seed(0))
    tensors = [poses, *inputs(1, *layer.weight.shape)[1:]]
    with threads(count):
        first, second = (with_gradients(partial(convolve, layer, "native"), tensors) for _ in "12")
    assert_near(first, with_gradients(partial(convolve, layer, "reference"), tensors, torch.double))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("in_dim", [8, 16, 5])
def test_autocast_may_round_the_votes_to_bfloat16(instruction_set, in_dim):
    (fused, plain), tensors = routings(), inputs(19, 11, 3, 7, in_dim)
    cast = torch.autocast("cpu", torch.bfloat16)(fused)
    check(cast, plain, tensors, 2e-2)
    # Nothing else is rounded, so numbers that bfloat16 holds give float32's result.
    rounded = [tensor.bfloat16().float() for tensor in tensors]
    rounded[0][1, 2, 3] = math.nan
    check(cast, plain, rounded)


@pytest.mark.parametrize("dim", [3, 8, 16])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_curve_from_zero_to_saturation(instruction_set, shape, dim, calls):
    curve, sizes = Curve(shape, 0.5), torch.tensor([0, *torch.logspace(-5, 3, 36)])
    poses = torch.randn(37, dim, generator=torch.Generator().manual_seed(0)) * sizes[:, None]
    actual = with_gradients(lambda poses: squash_and_measure(curve, poses), [poses])
    expected = with_gradients(lambda poses: squash_and_measure(curve, poses), [poses], torch.double)
    assert calls == ["squash", "squash"]
    for got, want in zip(actual, expected, strict=True):
        error = (got - want).reshape(37, -1).norm(dim=1)
        assert (error <= 1e-4 * want.reshape(37, -1).norm(dim=1)).all()


@pytest.mark.parametrize("batch", [3, 19])
def test_nan_stays_in_its_sample(instruction_set, batch):
    tensors = inputs(batch, 5, 3, 16, 8)
    tensors[0][1, 2, 3] = math.nan
    check(*routings(), tensors)


@pytest.mark.parametrize("batch", [1, 20])
def test_calls_of_one_shape_share_nothing(instruction_set, batch):
    options = [{}, {}, {"passes": 2}, {"normaliser": "leaky"}, {"squash": Curve("rational", 0.5)}]

    def chain(functions):
        return lambda poses, *rest: [
            result for n, route in enumerate(functions, 1) for result in route(n * poses, *rest)
        ]

    fused, plain = zip(*(routings(**each) for each in options), strict=True)
    check(chain(fused), chain(plain), inputs(batch, 20, 3, 16, 8))


def test_second_and_batched_derivatives():
    def differentiate(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs(3, 5, 3, 4, 2)]
        squashed, _ = squash_and_measure(STANDARD, leaves[0])
        _, lengths = function(squashed, *leaves[1:])
        rows = torch.eye(9, dtype=dtype).view(9, 3, 3)

        def back(upstream, **options):
            return torch.autograd.grad(lengths, leaves, upstream, retain_graph=True, **options)

        penalty = sum(each.square().sum() for each in back(lengths, create_graph=True))
        batched = *back(rows, is_grads_batched=True), *torch.vmap(back)(rows)
        return *batched, *torch.autograd.grad(penalty, leaves)

    fused, plain = routings()
    assert_near(differentiate(fused, torch.float32), differentiate(plain, torch.float64), 1e-4)


class Doubled(StandardSquash):
    def forward(self, poses):
        return 2 * super().forward(poses)


@pytest.mark.parametrize("how", ["subclass", "instance", "hook", "global hook"])
def test_a_squash_that_does_more_than_its_curve_is_called(how, request):
    def double(module, _, output):
        return 2 * output

    squash = Doubled(4) if how == "subclass" else StandardSquash(4)
    if how == "instance":
        squash.forward = Doubled(4).forward
    elif how == "hook":
        squash.register_forward_hook(double)
    elif how == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(double).remove)
    tensors = inputs(3, 5, 3, 4, 4)
    check(routings(squash)[0], routings(lambda total: 2 * STANDARD(total))[1], tensors)
    assert squash_and_measure(squash, tensors[0])[0].equal(2 * STANDARD(tensors[0]))


def test_bad_curves_and_passes_are_refused():
    with pytest.raises(cz.InputError, match="Did you mean 'rational'"):
        Curve("rationl")
    with pytest.raises(cz.InputError, match="knee must be positive"):
        Curve("rational", 0)
    with pytest.raises(cz.InputError, match="at least 1 pass"):
        routings(passes=0)[0](*inputs(3, 5, 3, 4, 4))


@pytest.mark.parametrize("dim", [8, 16, 5])
def test_a_samples_result_does_not_depend_on_its_place_in_the_batch(instruction_set, dim):
    poses, weight, _ = inputs(21, 9, 3, dim, 4)
    fused, _ = routings()
    for found, reversed_ in zip(fused(poses, weight), fused(poses.flip(0), weight), strict=True):
        assert torch.equal(found, reversed_.flip(0))
