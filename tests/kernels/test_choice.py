"""Which backend runs, and what is refused."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import capsule_zoo as cz
from capsule_zoo.kernels import backends, native, trial, triton_sweep
from capsule_zoo.kernels.backends import choose_backend
from support.sweeps import problem

POSES, WEIGHT, TARGETS = problem(3, 5, 3, 7, 4)

WITHOUT_A_COMPILER = """
import sys
sys.modules["capsule_zoo.kernels._native"] = sys.modules["capsule_zoo.convolution._native"] = None
import torch, capsule_zoo as cz
model = cz.create_model("original-capsnet", decoder="none")
for _ in range(2):
    print(tuple(model(torch.rand(4, 1, 28, 28)).scores.shape))
cz.DenseCapsules(5, 4, 3, 7, backend="native")(torch.rand(1, 5, 4))
"""


def test_without_a_compiler_auto_uses_torch_and_says_so_once():
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_COMPILER], capture_output=True, text=True
    )
    assert done.stdout == "(4, 10)\n" * 2
    assert done.stderr.count("runs on the much slower torch backend") == 1
    assert "The native backend cannot run: the C kernel is not built" in done.stderr


def test_auto_is_native_on_a_cpu_but_not_for_float64(built):
    assert choose_backend("auto", POSES, WEIGHT) == "native"
    assert choose_backend("auto", POSES.double(), WEIGHT.double()) == "torch"


def with_tangent(function, poses):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(poses, poses))).tangent


@pytest.mark.parametrize(
    "use",
    [
        with_tangent,
        lambda function, poses: torch.func.grad(lambda x: function(x).sum())(poses),
        lambda function, poses: torch.vmap(function)(torch.stack([poses, 2 * poses])),
        lambda function, poses: torch.jit.trace(function, poses, check_trace=False)(2 * poses),
    ],
    ids=["forward-mode", "grad", "vmap", "trace"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_what_the_kernels_cannot_do_goes_to_torch_or_is_refused(built, use):
    layer = cz.DenseCapsules(5, 4, 3, 7).requires_grad_(False)
    layer.weight.copy_(WEIGHT)

    def on(backend):
        layer.backend = backend
        return use(lambda poses: layer(poses).pose, POSES)

    torch.testing.assert_close(on("auto"), on("reference"))
    with pytest.raises(cz.InputError, match="The native backend cannot run"):
        on("native")


def test_the_flop_counter_sees_the_votes_and_the_convolutions():
    layer, conv = cz.DenseCapsules(5, 4, 3, 7), cz.FastConv2d(64, 64, 9)
    with FlopCounterMode(display=False) as routing:
        layer(POSES)
    with FlopCounterMode(display=False) as convolving:
        conv(torch.zeros(4, 64, 20, 20))
    assert routing.get_total_flops() >= 2 * len(POSES) * layer.weight.numel()
    assert convolving.get_total_flops() == 2 * 4 * 12 * 12 * conv.weight.numel()


def test_a_vectorised_jacobian_equals_the_one_taken_row_by_row():
    layer = cz.DenseCapsules(5, 4, 3, 7)
    found = [
        torch.autograd.functional.jacobian(lambda x: layer(x).activation, POSES, vectorize=batched)
        for batched in (True, False)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: choose_backend("nativ", POSES, WEIGHT), "Did you mean 'native'"),
        (lambda: choose_backend("triton", POSES, WEIGHT), "needs a CUDA device"),
        (lambda: choose_backend("native", POSES.double(), WEIGHT), "was given torch.float64"),
        (lambda: cz.Sweep(POSES.double(), WEIGHT, "native"), "no float64"),
        (lambda: cz.Sweep(POSES, WEIGHT, "auto"), "not on 'auto'"),
        (lambda: cz.Sweep(POSES[:, 1:], WEIGHT, "native"), r"\(3, 4, 4\).*do not fit"),
        (lambda: cz.Sweep(POSES, WEIGHT, "native")(TARGETS[0, :1]), r"= \(3, 3, 7\)"),
        (lambda: cz.Sweep(POSES, WEIGHT, "native")(TARGETS[0].to("meta")), "is on meta"),
        (lambda: cz.Sweep(POSES, WEIGHT, "native")(None, normaliser="leak"), "'leaky'"),
        (lambda: cz.Sweep(POSES, WEIGHT, "native").fixed(torch.ones(3, 5)), r"= \(5, 3\)"),
        (
            lambda: triton_sweep.constants((1, 600, 16, 8), torch.float32, backward=False),
            "600x16x8",
        ),
    ],
)
def test_refusals(built, call, message):
    with pytest.raises(cz.InputError, match=message):
        call()


class TestOnAGpu:
    """The choice that a GPU gets, made on the CPU with the C kernels standing in for Triton's."""

    @pytest.fixture(autouse=True)
    def stand_in(self, built, monkeypatch):
        for name in ("sum_votes", "gradients"):

            def kernel(*arguments, name=name):
                return getattr(native.NativeKernels(*arguments[:2]), name)(*arguments)

            monkeypatch.setattr(triton_sweep, name, kernel)
        monkeypatch.setattr(backends, "_latest", {})
        yield
        backends._measure.cache_clear()
        backends._triton_is_sound.cache_clear()

    @pytest.fixture
    def timed(self, monkeypatch):
        times = {"triton": 1, "torch": 2, "reference": 3}
        clock = mock.Mock(
            side_effect=lambda problem, backend, training: times[backend], times=times
        )
        monkeypatch.setattr(backends, "_time", clock)
        return clock

    @pytest.mark.parametrize("winner", ["triton", "torch", "reference"])
    def test_the_fastest_wins_and_is_timed_once_per_shape(self, timed, winner):
        timed.times[winner] = 0
        for poses in (POSES, POSES, torch.zeros(4, 5, 4)):
            assert backends.choose_fastest(poses, WEIGHT, with_triton=True) == winner
        assert timed.call_count == 3
        backends.choose_fastest(torch.zeros(40, 5, 4), WEIGHT, with_triton=True)
        assert timed.call_count == 6

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            (lambda d_poses, d_weight: (d_poses, 1.01 * d_weight), "relative error 1.0e-02"),
            (lambda d_poses, d_weight: (d_poses * torch.nan, d_weight), "relative error nan"),
            (mock.Mock(side_effect=OSError("no ptxas")), "OSError: no ptxas"),
        ],
    )
    def test_faulty_kernels_are_left_out(self, timed, monkeypatch, caplog, fault, message):
        sound = triton_sweep.gradients
        monkeypatch.setattr(triton_sweep, "gradients", lambda *given: fault(*sound(*given)))
        assert backends.choose_fastest(POSES, WEIGHT, with_triton=True) == "torch"
        assert "failed their self-check" in caplog.text and message in caplog.text

    def test_deterministic_mode_times_nothing(self, timed, monkeypatch):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert backends.choose_fastest(POSES, WEIGHT, with_triton=True) == "triton"
        assert not timed.called

    def test_a_candidate_that_runs_out_of_memory_loses(self, monkeypatch):
        route = trial.route

        def only_torch_fits(poses, weight, backend):
            if backend != "torch":
                raise torch.OutOfMemoryError
            return route(poses, weight, backend)

        monkeypatch.setattr(trial, "route", only_torch_fits)
        assert backends.choose_fastest(POSES, WEIGHT, with_triton=False) == "torch"

    def test_the_trial_leaves_the_callers_state_alone(self, caplog):
        state = torch.get_rng_state()
        with torch.inference_mode():
            backends.choose_fastest(POSES, WEIGHT, with_triton=True)

        def block(weight):
            backends.choose_fastest(POSES, weight, with_triton=True)
            return weight.square().sum()

        weight = WEIGHT.clone().requires_grad_()
        checkpoint(block, weight, use_reentrant=False).backward()
        assert torch.equal(weight.grad, 2 * WEIGHT)
        assert torch.equal(torch.get_rng_state(), state)
        assert not caplog.text
