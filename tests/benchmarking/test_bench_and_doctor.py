"""``bench`` and ``doctor``."""

import json
import os
import sys
from importlib import metadata

import pytest
import torch

from capsule_zoo import registry
from capsule_zoo.benchmarking import cases, meters
from capsule_zoo.convolution import FastConv2d
from capsule_zoo.convolution import native as convolution
from capsule_zoo.kernels import native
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
    assert "Skipped native at batch 2: too large for memory" in result.stdout


@pytest.mark.parametrize(("suite", "case"), [("step", "hybrid-capsnet"), ("convolution", "first")])
def test_other_benchmarks(bench, suite, case):
    state = torch.get_rng_state()
    result = bench(suite, "--case", case, *SMALL[2:], "--json")
    baseline, ours = json.loads(result.stdout)["rows"]
    assert (baseline["backend"], ours["backend"]) == ("baseline", "auto")
    assert ours["speedup"] == baseline["training_ms"] / ours["training_ms"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_steps_baseline_uses_none_of_the_fast_layers(monkeypatch):
    case = cases.step_case("original-capsnet", 1, CPU)
    for layer, method in ((FastConv2d, "_kernels_apply"), (DenseCapsules, "forward")):
        monkeypatch.setattr(layer, method, lambda *given: pytest.fail("a fast layer ran"))
    assert case.build(cases.BASELINE).forward().shape == (1, 10)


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
