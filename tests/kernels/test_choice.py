"""Which backend runs, and what is refused."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import capsule_zoo as cz
from capsule_zoo.kernels import backends, native, trial, triton_sweep
from capsule_zoo.kernels.backends import choose_backend
from capsule_zoo.kernels.gaussian import operators as gaussian
from capsule_zoo.kernels.votes import Votes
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


def test_without_a_compiler_auto_uses_torch_and_says_so_once(warm_python):
    done = warm_python("-c", WITHOUT_A_COMPILER)
    assert done.stdout == "(4, 10)\n" * 2
    assert done.stderr.count("runs on the much slower torch backend") == 1
    assert "The native backend cannot run: the C kernel is not built" in done.stderr


def test_auto_is_native_on_a_cpu_but_not_for_float64(built):
    assert choose_backend("auto", Votes(POSES, WEIGHT)) == "native"
    assert choose_backend("auto", Votes(POSES.double(), WEIGHT.double())) == "torch"


def test_a_model_that_calibrates_itself_can_be_built_for_triton():
    pytest.importorskip("triton")
    model = cz.create_model("matrix-capsnet", input_shape=(1, 17, 17), backend="triton")
    assert {layer.backend for layer in model.layers} == {"triton"}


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
        (lambda: choose_backend("nativ", Votes(POSES, WEIGHT)), "Did you mean 'native'"),
        (lambda: choose_backend("triton", Votes(POSES, WEIGHT)), "needs a CUDA device"),
        (
            lambda: choose_backend("native", Votes(POSES.double(), WEIGHT)),
            "was given torch.float64",
        ),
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
        monkeypatch.setitem(gaussian.BACKENDS, "triton", gaussian.native)
        monkeypatch.setattr(backends, "_HAS_TRITON", True)
        monkeypatch.setattr(backends, "find_obstacle", lambda backend, device: "")
        yield
        backends._check_triton.cache_clear()

    def test_triton_is_checked_once_for_each_shape_and_type(self, monkeypatch):
        check = mock.Mock(wraps=trial.self_check)
        monkeypatch.setattr(trial, "self_check", check)
        for poses in (POSES, POSES, torch.zeros(40, 5, 4)):
            assert backends.choose_on_gpu(Votes(poses, WEIGHT)) == "triton"
        assert check.call_count == 1
        check.return_value = 0.0
        backends.choose_on_gpu(Votes(POSES, WEIGHT[:, :2]))
        backends.choose_on_gpu(Votes(POSES.half(), WEIGHT.half()))
        monkeypatch.setattr(backends, "allows_tf32", lambda: True)
        backends.choose_on_gpu(Votes(POSES, WEIGHT))
        assert check.call_count == 4

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            (lambda d_poses, d_weight: (d_poses, 1.01 * d_weight), "relative error 1.0e-02"),
            (lambda d_poses, d_weight: (d_poses, d_weight.half().float()), "e-04"),  # as TF32
            (lambda d_poses, d_weight: (d_poses * torch.nan, d_weight), "relative error nan"),
            (mock.Mock(side_effect=OSError("no ptxas")), "OSError: no ptxas"),
        ],
    )
    def test_faulty_kernels_are_left_out_or_refused(self, monkeypatch, caplog, fault, message):
        sound = triton_sweep.gradients
        monkeypatch.setattr(triton_sweep, "gradients", lambda *given: fault(*sound(*given)))
        assert backends.choose_on_gpu(Votes(POSES, WEIGHT)) == "torch"
        assert "failed their self-check" in caplog.text and message in caplog.text
        with pytest.raises(cz.InputError, match=f"failed their self-check.*{message}"):
            choose_backend("triton", Votes(POSES, WEIGHT))

    def test_the_gaussian_kernels_are_checked_in_the_layers_own_form(self, monkeypatch):
        sound = gaussian.native.gradients

        def wrong_for_matrices(votes, terms):
            return [(1 + votes.is_matrix) * each for each in sound(votes, terms)]

        monkeypatch.setattr(gaussian.native, "gradients", wrong_for_matrices)
        poses = torch.rand(2, 5, 4)
        cz.DenseCapsules(5, 4, 3, 4, "em", backend="triton")(poses)
        with pytest.raises(cz.InputError, match="failed their self-check"):
            cz.DenseCapsules(5, 4, 3, 4, "em", backend="triton", matrix=True)(poses)

    @pytest.mark.parametrize(("factor", "expected"), [(1, 1), (2, 0)], ids=["sound", "faulty"])
    def test_a_compiled_first_call_is_checked_too(self, monkeypatch, factor, expected):
        sound = triton_sweep.sum_votes
        monkeypatch.setattr(triton_sweep, "sum_votes", lambda *given: factor * sound(*given))

        def is_triton(poses, weight):
            return poses.new_full((), backends.choose_on_gpu(Votes(poses, weight)) == "triton")

        torch.compiler.reset()
        assert torch.compile(is_triton, backend="eager", fullgraph=True)(POSES, WEIGHT) == expected

    def test_the_trial_leaves_the_callers_state_alone(self, caplog):
        state = torch.get_rng_state()
        with torch.inference_mode():
            backends.choose_on_gpu(Votes(POSES, WEIGHT[:, :2]))

        def block(weight):
            backends.choose_on_gpu(Votes(POSES, weight))
            return weight.square().sum()

        weight = WEIGHT.clone().requires_grad_()
        checkpoint(block, weight, use_reentrant=False).backward()
        assert torch.equal(weight.grad, 2 * WEIGHT)
        assert torch.equal(torch.get_rng_state(), state)
        assert not caplog.text
