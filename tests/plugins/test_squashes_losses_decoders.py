import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.registry.components import resolve
from support.components import built_in, randomised
from support.loop_routings import norm, standardised, with_length

LENGTHS = {
    "standard": (lambda n: n * n / (1 + n * n), 0.961538),
    "efficient": (lambda n: 1 - math.exp(-n), 0.993262),
    "half": (lambda n: n * n / (0.5 + n * n), 0.980392),
    "tanh": (math.tanh, 0.999909),
    "unit": (lambda n: 1, 1),
    "identity": (lambda n: n, 5),
}


def build(kind, name, *arguments, **options):
    return resolve(kind, {"name": name, **options}).build(*arguments)


def loss_of(name, scores, targets, progress=0.0, logits=None, **options):
    output = cz.Output(torch.tensor(scores, dtype=torch.float64), logits=logits)
    return build("loss", name, **options)(output, torch.tensor(targets), progress).item()


def test_every_squash_has_a_formula_here():
    assert sorted([*LENGTHS, "layer-norm"]) == built_in("squash")


@pytest.mark.parametrize("name", LENGTHS)
def test_length_of_three_four(name):
    squashed = build("squash", name, 2)(torch.tensor([3.0, 4.0], dtype=torch.float64))
    assert squashed.norm().item() == pytest.approx(LENGTHS[name][1], abs=1e-6)


@pytest.mark.parametrize("name", LENGTHS)
@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=6).filter(lambda s: norm(s) > 1e-2))
def test_squash_keeps_the_direction_and_replaces_the_length(name, s):
    squashed = build("squash", name, len(s))(torch.tensor(s, dtype=torch.float64))
    assert squashed.tolist() == pytest.approx(with_length(s, LENGTHS[name][0](norm(s))), abs=1e-7)


def test_layer_norm():
    squash = build("squash", "layer-norm", 3).double()
    s = torch.tensor([1.0, -2.0, 7.0], dtype=torch.float64)
    plain = torch.tensor(standardised(s.tolist()), dtype=torch.float64)
    torch.testing.assert_close(squash(s), plain)
    torch.testing.assert_close(randomised(squash)(s), squash.weight * plain + squash.bias)


@pytest.mark.parametrize("name", built_in("squash"))
def test_zero_stays_zero_and_float16_does_not_overflow(name):
    squash, poses = build("squash", name, 2), torch.tensor([[0.0, 0.0], [300.0, 0.0]])
    assert not squash(poses)[0].any()
    torch.testing.assert_close(squash(poses.half()), squash(poses).half())


@pytest.mark.parametrize(("length", "expected"), [(0.0, 0.81), (1.0, 3.645)])
def test_margin_when_stuck(length, expected):
    assert loss_of("margin", [[length] * 10] * 2, [3, 4]) == pytest.approx(expected)


def test_margin_with_two_objects():
    expected = 0.1**2 + 0.5 * 0.2**2 + 0.4**2
    assert loss_of("margin", [[0.8, 0.3, 0.5]], [[0, 2]]) == pytest.approx(expected)


@pytest.mark.parametrize(("progress", "margin"), [(0.0, 0.2), (0.5, 0.55), (1.0, 0.9)])
@pytest.mark.parametrize("targets", [[1, 3], [[0, 1], [3, 2]]], ids=["one", "two"])
def test_spread(progress, margin, targets):
    scores, total = torch.rand(2, 4).tolist(), 0.0
    for a, present in zip(scores, torch.tensor(targets).reshape(2, -1).tolist(), strict=True):
        for t in present:
            total += sum(max(0, margin - (a[t] - a[k])) ** 2 for k in range(4) if k not in present)
    assert loss_of("spread", scores, targets, progress) == pytest.approx(total / 2)


def test_cross_entropy_prefers_logits():
    logits = torch.tensor([[1.0, 2.0, -1.0]])
    expected = math.log(math.e + math.e**2 + 1 / math.e) - 2
    assert loss_of("cross-entropy", [[0.5] * 3], [1], logits=logits) == pytest.approx(expected)


def test_cross_entropy_on_lengths_can_reach_zero():
    assert loss_of("cross-entropy", [[0.6, 0.2, 0.4]], [0]) == pytest.approx(math.log(2))
    assert loss_of("cross-entropy", [[1.0] + [0.0] * 9], [0]) < 1e-6


def test_cross_entropy_shares_the_target():
    scores, costs = [[0.5, 0.3, 0.2]], [-math.log(p) for p in (0.5, 0.3, 0.2)]
    assert loss_of("cross-entropy", scores, [[0, 2]]) == pytest.approx((costs[0] + costs[2]) / 2)
    smoothed = loss_of("cross-entropy", scores, [0], label_smoothing=0.3)
    assert smoothed == pytest.approx(0.7 * costs[0] + 0.1 * sum(costs))


@pytest.mark.parametrize("name", ["mlp", "deconv"])
@given(st.tuples(st.integers(1, 9), st.integers(1, 13), st.integers(1, 13)))
def test_decoders_rebuild_any_shape(name, shape):
    rebuilt = build("decoder", name, 3, 4, shape)(torch.randn(2, 3, 4))
    assert rebuilt.shape == (2, *shape)
    assert rebuilt.min() >= 0 and rebuilt.max() <= 1


@pytest.mark.parametrize("name", ["mlp", "deconv"])
def test_decoders_learn_a_patch_outside_zero_to_one(name):
    decoder = resolve("decoder", name, data_kind="scene").build(3, 4, (6, 5, 5))
    poses, patches = torch.randn(2, 3, 4), 2 * torch.randn(2, 6, 5, 5)
    optimizer = torch.optim.Adam(decoder.parameters(), lr=5e-3, fused=True)
    for _ in range(100):
        optimizer.zero_grad()
        error = (decoder(poses) - patches).square().mean()
        error.backward()
        optimizer.step()
    assert error < 0.05 * patches.square().mean()


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("loss", "margin", {"lower": 0.95}),
        ("loss", "spread", {"first_margin": 0.95}),
        ("loss", "cross-entropy", {"label_smoothing": 1}),
        ("decoder", "mlp", {"hidden": [0]}),
        ("decoder", "deconv", {"channels": []}),
    ],
)
def test_impossible_options_are_refused(kind, name, options):
    arguments = (3, 4, (1, 8, 8)) if kind == "decoder" else ()
    with pytest.raises(cz.InputError, match=next(iter(options))):
        build(kind, name, *arguments, **options)
