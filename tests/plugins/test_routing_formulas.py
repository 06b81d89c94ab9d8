"""The routings against their formulas, written out independently."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import capsule_zoo as cz
from support.components import built_in, randomised, routed
from support.loop_routings import LOOPS, dot

VARIANTS = [
    ("dynamic", {"iterations": 1}),
    ("dynamic", {"iterations": 5, "leaky": True}),
    ("dynamic", {"bias": True, "detach": True}),
    ("sigmoid", {"iterations": 2}),
    ("max-min", {"iterations": 1}),
    ("max-min", {"iterations": 4, "lower": 0.1, "upper": 0.7}),
    ("k-means", {"iterations": 1}),
    ("em", {"iterations": 1}),
    ("em", {"inverse_temperature": 1.0, "variance_floor": 0.02, "data_per_parent": None}),
    ("variational-bayes", {"iterations": 2}),
    ("inverted-attention", {"iterations": 3}),
    ("heinsen", {"iterations": 2}),
]


def float64(values):
    return torch.tensor(values, dtype=torch.float64)


def batch_norm(values, over):
    centred = values - values.mean(over, keepdim=True)
    return centred / (centred.square().mean(over, keepdim=True) + 1e-5).sqrt()


def by_loops(name, options, layer, children):
    learned = {key: value.tolist() for key, value in layer.routing.named_parameters()}
    weight, results = layer.weight.tolist(), []
    for u, a in zip(children.pose.tolist(), children.activation.tolist(), strict=True):
        votes = [[[dot(row, u[i]) for row in w] for w in weight[i]] for i in range(len(u))]
        results.append(LOOPS[name](votes, u, a, learned, **options))
    pose, activation, couplings = map(float64, zip(*results, strict=True))
    if name == "variational-bayes":
        pose, activation = batch_norm(pose, (0, 2)), batch_norm(activation, 0).sigmoid()
    return pose, activation, couplings


def assert_matches_loops(name, options, sizes):
    layer = randomised(cz.DenseCapsules(*sizes, routing={"name": name, **options}).double())
    children = cz.Capsules(
        torch.randn(3, *sizes[:2]).double(), 0.1 + 0.9 * torch.rand(3, sizes[0]).double()
    )
    expected = by_loops(name, options, layer, children)
    stored, fused = routed(layer, children), layer(children)
    close = {"rtol": 1e-6, "atol": 1e-6}
    torch.testing.assert_close(
        (stored.pose, stored.activation, stored.couplings), expected, **close
    )
    torch.testing.assert_close((fused.pose, fused.activation), expected[:2], **close)


def test_every_routing_has_a_loop_version():
    assert sorted(LOOPS) == built_in("routing")


@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in LOOPS] + VARIANTS, ids=str)
def test_routing_matches_its_loops(name, options):
    assert_matches_loops(name, options, (7, 3, 4, 5))


@pytest.mark.parametrize("name", LOOPS)
@settings(max_examples=8)
@given(st.tuples(st.integers(1, 6), st.integers(1, 4), st.integers(1, 5), st.integers(2, 4)))
def test_routing_matches_its_loops_at_any_size(name, sizes):
    torch.manual_seed(1)
    assert_matches_loops(name, {}, sizes)


@pytest.mark.parametrize("name", LOOPS)
def test_gradients_match_finite_differences(name):
    layer = randomised(cz.DenseCapsules(5, 2, 3, 3, routing=name).double()).eval()

    def run(poses, weight):
        out = torch.func.functional_call(layer, {"weight": weight}, (poses,))
        return out.pose, out.activation

    poses = (0.4 * torch.randn(2, 5, 2)).double().requires_grad_()
    assert torch.autograd.gradcheck(run, (poses, layer.weight), fast_mode=True)


def worked_example(routing, backend="reference"):
    layer = cz.DenseCapsules(3, 2, 2, 2, routing=routing, backend=backend).double()
    weight = [
        [[[1, 0], [2, 1]], [[0, 1], [-1, 0]]],
        [[[0, 1], [1, 1]], [[1, 1], [0, 2]]],
        [[[2, 1], [1, -2]], [[-1, 2], [1, 0.5]]],
    ]
    with torch.no_grad():
        layer.weight.copy_(float64(weight))
    return layer, float64([[[1, 0], [0, 1], [0.6, 0.8]]])


# By pass: each child's coupling to the first parent, the poses, and their lengths.
WORKED = {
    1: ([0.5, 0.5, 0.5], [[0.745356, 0.372678], [0.471405, 0.471405]], [0.833333, 0.666667]),
    2: (
        [0.876762, 0.426492, 0.543694],
        [[0.737352, 0.504694], [0.436788, 0.627766]],
        [0.893535, 0.764770],
    ),
    3: (
        [0.987088, 0.321595, 0.520159],
        [[0.715244, 0.540654], [0.441519, 0.695203]],
        [0.896594, 0.823557],
    ),
}


@pytest.mark.parametrize("backend", ["reference", "torch", "native"])
@pytest.mark.parametrize(
    ("routing", "passes"),
    [
        ({"name": "dynamic", "iterations": 1}, 1),
        ({"name": "dynamic", "iterations": 2}, 2),
        ("dynamic", 3),
        ("uniform", 1),
        ("learned", 1),
    ],
    ids=str,
)
def test_worked_example(routing, passes, backend):
    layer, poses = worked_example(routing, backend)
    if backend == "native":
        layer, poses = layer.float(), poses.float()
    first, pose, lengths = map(float64, WORKED[passes])
    out = layer(poses)
    actual = [t[0].double() for t in (routed(layer, poses).couplings, out.pose, out.activation)]
    expected = [torch.stack([first, 1 - first], dim=1), pose, lengths]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("squared", "expected"), [(True, 0.261779), (False, 0.365185)])
def test_margin_of_the_worked_example(squared, expected):
    layer, poses = worked_example("dynamic")
    loss = cz.registry.load_component("loss", "margin")(squared=squared)
    value = loss(cz.Output(layer(poses).activation), torch.tensor([0]), 0.0)
    assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("backend", ["reference", "torch", "native"])
def test_detaching_holds_the_couplings_constant(backend):
    layer, poses = worked_example({"name": "dynamic", "detach": True}, backend)
    layer, poses = layer.float(), poses.float().requires_grad_()
    first = torch.tensor(WORKED[3][0])
    couplings = torch.stack([first, 1 - first], dim=1)
    held = layer.routing.squash(torch.einsum("ij,ijdk,bik->bjd", couplings, layer.weight, poses))
    actual, expected = (
        (pose, *torch.autograd.grad(pose.sum(), (poses, layer.weight)))
        for pose in (layer(poses).pose, held)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("learned", 70),
        ("em", 20),
        ("variational-bayes", 20),
        ("self-routing", 70 * 8 + 70),
        ("self-attention", 70),
        ("inverted-attention", 32),
        ("heinsen", 70 * 2 + 70 * 16),
        *((name, 0) for name in ("dynamic", "uniform", "sigmoid", "max-min", "k-means")),
    ],
)
def test_parameters_besides_the_transforms(name, extra):
    layer = cz.DenseCapsules(7, 8, 10, 16, routing=name)
    assert sum(p.numel() for p in layer.routing.parameters()) == extra


def test_variational_bayes_trains_on_a_batch_of_one():
    layer = cz.DenseCapsules(7, 3, 4, 5, routing="variational-bayes")
    poses = torch.randn(1, 7, 3)
    torch.testing.assert_close(layer.train()(poses).activation, layer.eval()(poses).activation)


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        *(({"name": name, "iterations": 0}, "at least 1") for name in sorted(dict(VARIANTS))),
        ({"name": "max-min", "lower": 1}, "lower < upper"),
        ({"name": "em", "variance_floor": 0}, "variance_floor must be positive"),
    ],
    ids=str,
)
def test_impossible_options_are_refused(routing, message):
    with pytest.raises(cz.InputError, match=message):
        cz.DenseCapsules(7, 3, 4, 5, routing=routing)
