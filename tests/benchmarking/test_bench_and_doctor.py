"""``bench`` and ``doctor``."""

import json
import os
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch

from capsule_zoo import registry
from capsule_zoo.benchmarking import cases, meters
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.convolution import native as convolution
from capsule_zoo.kernels import native
from capsule_zoo.kernels.gaussian import native as gaussian
from capsule_zoo.kernels.whole import RoutingKernel
from capsule_zoo.layers.dense import DenseCapsules

pytestmark = pytest.mark.skipif(bool(native.missing), reason=native.missing)
CPU = torch.device("cpu")
SMALL = ("--case", "12x4:3x5", "--batch", 2, "--rounds", 1, "--device", "cpu")


@pytest.fixture
def bench(cli, monkeypatch):
    monkeypatch.setattr(meters, "gemm_rate", lambda device: 1e9)
    return lambda *arguments: cli("bench", *arguments)


@pytest.fixture
def wrong_sums(monkeypatch):
    right = native.NativeKernels.sum_votes
    monkeypatch.setattr(native.NativeKernels, "sum_votes", lambda *given: 1.1 * right(*given))
    whole = RoutingKernel.forward

    def wrong_whole(*given):
        poses, *others = whole(*given)
        return 1.1 * poses, *others

    monkeypatch.setattr(RoutingKernel, "forward", wrong_whole)


def test_bench_derives_its_figures_from_the_times(bench, monkeypatch):
    times = iter([[[1, 1], [1, 1], [1, 1], [2, 4]], [[7, 9], [4, 4], [4, 4], [1, 3]]])
    monkeypatch.setattr(meters, "time_in_turns", lambda *given: next(times))
    rows = json.loads(bench(*SMALL, "--json").stdout)["rows"]
    assert [row["backend"] for row in rows] == ["baseline", "reference", "torch", "native"]
    assert [row["speedup"] for row in rows] == [1, 2, 2, 4]
    assert (rows[3]["forward_ms"], rows[3]["training_ms"]) == (3000, 2000)
    assert rows[3]["training_ms_range"] == [1000, 3000]
    votes = 2 * 12 * 3 * 5
    assert rows[3]["gemm_share"] == pytest.approx(3 * (2 * votes * 4 + 5 * 2 * votes) / 2 / 1e9)


def test_bench_prints_a_table_and_skips_what_cannot_fit(bench):
    result = bench(*SMALL, "--case", "9000000x64:9000x160", "--backend", "native")
    assert result.exit_code == 0
    assert "Speed-up" in result.stdout and "1.0x" in result.stdout
    assert (
        "Skipped native for 9000000x64:9000x160 at batch 2: too large for memory" in result.stdout
    )


@pytest.mark.parametrize(("suite", "case"), [("step", "hybrid-capsnet"), ("convolution", "first")])
def test_other_benchmarks(bench, suite, case):
    state = torch.get_rng_state()
    result = bench(suite, "--case", case, *SMALL[2:], "--json")
    baseline, ours = json.loads(result.stdout)["rows"]
    assert (baseline["backend"], ours["backend"]) == ("baseline", "auto")
    assert ours["speedup"] == baseline["training_ms"] / ours["training_ms"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_steps_baseline_uses_none_of_the_fast_layers(monkeypatch):
    case = cases.model_case("original-capsnet", 1, CPU, einsum=True)
    for layer, method in ((FastConv2d, "_kernels_apply"), (DenseCapsules, "forward")):
        monkeypatch.setattr(layer, method, lambda *given: pytest.fail("a fast layer ran"))
    assert case.build(cases.BASELINE).forward().shape == (1, 10)


@pytest.fixture
def untimed(monkeypatch):
    """Every contender takes a second less than the one before it."""
    monkeypatch.setattr(meters, "peak_bytes", lambda work, device: 0)
    monkeypatch.setattr(
        meters, "time_in_turns", lambda works, *_: [[len(works) - n] for n in range(len(works))]
    )


@pytest.mark.parametrize("kind", ["routing", pytest.param("model", marks=pytest.mark.exhaustive)])
def test_every_registered_one_is_held_against_its_reference(bench, untimed, kind):
    rows = json.loads(bench(kind, *SMALL[2:], "--json").stdout)["rows"]
    assert [row["case"] for row in rows[::2]] == registry.list_components(kind)
    assert {row["ran_on"] for row in rows[::2]} <= {"reference", None}
    assert {(row["backend"], row["speedup"]) for row in rows[1::2]} == {("auto", 2)}
    assert "native" in {row["ran_on"] for row in rows[1::2]}


def test_a_plugin_that_cannot_load_stops_no_other(bench, untimed, monkeypatch, caplog):
    point = metadata.EntryPoint("lost", "no_such_module:Lost", "capsule_zoo.model")
    entry = registry.Entry("model", "lost", "lost-plugin", "1", point)
    kept = registry.entries("model")["hybrid-capsnet"]
    monkeypatch.setitem(registry._registered, ("model", "lost"), entry)
    monkeypatch.setattr(
        registry,
        "_installed",
        lambda kind, rest=registry._installed: (kept,) if kind == "model" else rest(kind),
    )
    result = bench("model", *SMALL[2:])
    assert result.exit_code == 0 and "hybrid-capsnet" in result.stdout
    assert "lost is left out" in caplog.text + result.stderr


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        ("layer", "12x4:3x5"),
        ("routing", "EM"),
        ("model", "hybrid-capsnet"),
        ("convolution", "first"),
    ],
)
def test_the_compiled_baseline(bench, untimed, monkeypatch, suite, case):
    modes = set()

    def compile_(function):
        return lambda *given: modes.add(torch.is_grad_enabled()) or function(*given)

    monkeypatch.setattr(torch, "compile", compile_)
    rows = json.loads(bench(suite, "--case", case, *SMALL[2:], "--compile", "--json").stdout)[
        "rows"
    ]
    assert modes == {False, True} and rows[1]["backend"] == "compiled"
    assert rows[-1]["over_compiled"] == len(rows) - 1


def test_a_failed_compilation_costs_only_its_row(bench, untimed, monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("no g++\nmore")))
    result = bench(*SMALL, "--compile")
    assert result.exit_code == 0 and "native" in result.stdout
    assert result.stdout.endswith("at batch 2: torch.compile failed: no g++\n")


def test_bench_does_not_time_a_wrong_answer(bench, wrong_sums):
    result = bench(*SMALL)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "native differs from baseline" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["layers"], "Did you mean 'layer'"),
        (["--case", "mnst"], "Did you mean 'mnist'"),
        (["--case", "0x8:10x16"], "sizes above zero"),
        (["step", "--case", "mnist"], "original-capsnet"),
        (["convolution", "--backend", "torch"], "Leave it out"),
        (["--batch", 0], "--batch must be at least 1"),
        (["--rounds", 0], "--rounds must be at least 1"),
        (["--backend", "triton"], "needs a CUDA device"),
    ],
)
def test_bench_refuses(bench, arguments, message):
    result = bench(*arguments, "--device", "cpu")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_works_take_turns_and_a_quick_ones_first_call_is_left_out(monkeypatch):
    monkeypatch.setattr(meters, "seconds", lambda work, device: work())
    times = iter([0.15, 0.03, 0.04, 5, 0.19, 0.02, 6])
    assert meters.time_in_turns([times.__next__] * 2, CPU, 2) == [[0.03, 0.04, 0.02], [5, 6]]


def test_gemm_rate_is_that_of_the_quickest_product(monkeypatch):
    times = iter([2, 0.5] + [4] * 18)
    monkeypatch.setattr(meters, "seconds", lambda work, device: next(times))
    assert meters.gemm_rate(CPU) == 2 * 1024**3 / 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports it")
def test_peak_memory_sees_a_passing_allocation():
    torch.ones(50_000_000)  # an earlier, higher peak does not count
    peak = meters.peak_bytes(lambda: torch.ones(20_000_000).sum(), CPU)
    if peak is None:
        pytest.skip("this system keeps no high-water mark")
    assert peak == pytest.approx(80e6, rel=0.15)


def statuses(result):
    checks = json.loads(result.stdout)["checks"]
    return {(c["kernel"], c["variant"]): c["status"] for c in checks if c["device"] == "cpu"}


def test_doctor_checks_every_instruction_set(cli, monkeypatch):
    monkeypatch.delenv(native.ISA_VARIABLE, raising=False)
    result = cli("doctor", "--json")
    found = statuses(result)
    assert result.exit_code == 0
    assert {found["native", name] for name in native.INSTRUCTION_SETS} == {"passed"}
    for kernel in ("whole routing", "gaussian"):
        assert {found[kernel, name] for name in native.INSTRUCTION_SETS} == {"passed"}
    assert all(found["convolution", name] == "passed" for name in convolution.INSTRUCTION_SETS)
    assert found["triton", ""] == "unavailable"
    assert native.ISA_VARIABLE not in os.environ


def test_doctor_fails_on_a_wrong_kernel(cli, wrong_sums):
    result = cli("doctor", "--json")
    assert result.exit_code == 1
    assert (statuses(result)["native", "portable"], statuses(result)["torch", ""]) == (
        "failed",
        "passed",
    )


def test_doctor_fails_on_a_wrong_gaussian_gradient(cli, monkeypatch):
    right = gaussian.gradients
    monkeypatch.setattr(gaussian, "gradients", lambda *given: [1.001 * x for x in right(*given)])
    found = statuses(cli("doctor", "--json"))
    assert (found["gaussian", "portable"], found["native", "portable"]) == ("failed", "passed")


def test_doctor_explains_a_missing_kernel_and_a_broken_plugin(cli, monkeypatch):
    point = metadata.EntryPoint("lost", "no_such_module:Lost", "capsule_zoo.squash")
    entry = registry.Entry("squash", "lost", "lost-plugin", "1", point)
    monkeypatch.setitem(registry._registered, ("squash", "lost"), entry)
    monkeypatch.setattr(native, "missing", "the C kernel is not built")
    result = cli("doctor")
    assert result.exit_code == 0
    assert "no C kernels" in result.stdout and "the C kernel is not built" in result.stdout
    assert "'lost' from lost-plugin" in result.stdout and "no_such_module" in result.stdout


@pytest.mark.gpu
def test_on_a_gpu(cli):
    checks = json.loads(cli("doctor", "--json").stdout)["checks"]
    assert {check["status"] for check in checks if check["device"] != "cpu"} == {"passed"}
    rows = json.loads(cli("bench", "--case", "mnist", "--rounds", 1, "--json").stdout)["rows"]
    assert [row["batch"] for row in rows if row["backend"] == "triton" and row["speedup"]] == [
        1,
        16,
        128,
    ]
