"""The Triton kernels without a GPU: run in the interpreter, and compiled for real ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from capsule_zoo.kernels import trial, triton_kernels, triton_sweep  # noqa: E402
from capsule_zoo.kernels.gaussian import trial as gaussian_trial  # noqa: E402
from capsule_zoo.kernels.gaussian import triton_kernels as gaussian_kernels  # noqa: E402
from capsule_zoo.kernels.gaussian import triton_sweep as gaussian_sweep  # noqa: E402
from capsule_zoo.kernels.votes import Votes  # noqa: E402

POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
SHARED_MEMORY = 64 << 10  # what the smallest GPUs that Triton supports allow a program
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("tests", "least"),
    [
        (["test_sweep.py::test_each_normaliser", "test_gaussian.py::test_a_small_window"], 7),
        pytest.param(["test_gaussian.py"], 19, marks=EXHAUSTIVE),
        pytest.param(["test_sweep.py", "test_layers.py::test_every_squash"], 41, marks=EXHAUSTIVE),
    ],
)
def test_the_sweeps_tests_pass_in_the_interpreter(tests, least):
    # Triton reads the variable as it is imported, so this takes a process of its own.
    tests = [Path(__file__).parent / test for test in tests]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= least


def compile_kernel(name, weight_shape, dtype, operands, capability):
    kernel = getattr(triton_kernels, f"{name}_kernel")
    constants = triton_sweep.constants(weight_shape, dtype, backward=name == "gradients")
    if name == "sum_votes":
        constants["OPERANDS"] = operands
    return compile_for(capability, kernel, constants, dtype)


def compile_for(capability, kernel, constants, dtype=torch.float32):
    options = {option: constants.pop(option) for option in ("num_warps", "num_stages")}
    types = dict.fromkeys(kernel.do_not_specialize, "i32") | {"windows": "*i64"}
    types |= dict.fromkeys(["poses", "weight"], POINTERS[dtype])
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@pytest.mark.parametrize("capability", [pytest.param(80, marks=EXHAUSTIVE), 90])
@pytest.mark.parametrize(
    ("name", "operands", "dtype", "weight_shape", "product"),
    [
        pytest.param(
            "sum_votes", 0, torch.bfloat16, (1152, 10, 16, 8), "f32.bf16.bf16", marks=EXHAUSTIVE
        ),
        ("sum_votes", 1, torch.float32, (1152, 10, 16, 8), "f32.tf32.tf32"),
        pytest.param("sum_votes", 2, torch.float16, (7, 2, 3, 5), None, marks=EXHAUSTIVE),
        ("gradients", None, torch.float16, (1152, 10, 16, 8), "f32.f16.f16"),
        pytest.param("gradients", None, torch.float32, (1152, 10, 16, 8), None, marks=EXHAUSTIVE),
    ],
)
def test_compiles(name, operands, dtype, weight_shape, product, capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_kernel(name, weight_shape, dtype, operands, capability)
    assert compiled.asm["cubin"] and f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    tensor_core_types = re.findall(r"mma\S*\.(f32\.\w+\.\w+)", compiled.asm["ptx"])
    assert set(tensor_core_types) == ({product} if product else set())


@pytest.mark.parametrize(
    ("name", "matrices"),
    [
        ("gradients", (10, 16, 4)),
        pytest.param("gradients", (16, 16, 16), marks=EXHAUSTIVE),
        pytest.param("sum_votes", (64, 16, 1), marks=EXHAUSTIVE),
    ],
)
def test_a_float32_product_is_never_turned_into_a_dot(name, matrices, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_kernel(name, (9, *matrices), torch.float32, 1, 90)
    assert "tt.dot" not in compiled.asm["ttir"] and "mma" not in compiled.asm["ptx"]


@pytest.mark.parametrize("sums", [False, True, None], ids=["quadratic", "sums", "gradients"])
@pytest.mark.parametrize(
    ("matrices", "in_dim"),
    [
        ((5, 4, 4), 16),
        *(pytest.param(*form, marks=EXHAUSTIVE) for form in gaussian_trial.CHECKED_FORMS),
        pytest.param((1, 3, 3), 9, marks=EXHAUSTIVE),
        pytest.param((10, 16, 4), 4, marks=EXHAUSTIVE),
        pytest.param((100, 16, 8), 8, marks=EXHAUSTIVE),
    ],
)
def test_the_gaussian_kernels_compile(matrices, in_dim, sums, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    votes = Votes(torch.empty(1, 1, in_dim), torch.empty(1, *matrices))
    constants = gaussian_sweep.constants(votes, backward=sums is None)
    precision = constants["PRECISION"]
    if sums is None:
        compiled = compile_for(90, gaussian_kernels.gradients_kernel, constants)
    else:
        compiled = compile_for(90, gaussian_kernels.sweep_kernel, constants | {"SUMS": sums})
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
    dots = re.findall(r"tt\.dot .*", compiled.asm["ttir"])
    assert bool(dots) == bool(precision) and all("tf32x3" in dot for dot in dots)


@EXHAUSTIVE
def test_a_layer_passes_its_first_use_check_in_the_interpreter():
    layer = "cz.DenseCapsules(3, 4, 2, 4, 'em', backend='triton', matrix=True)"
    code = f"import torch, capsule_zoo as cz; {layer}(torch.rand(2, 3, 4)).pose.sum().backward()"
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_doctors_shapes_reach_every_kind_of_launch():
    kinds = [
        triton_sweep.constants((1, *matrices), torch.float32, backward=backward)
        for matrices in trial.CHECKED_MATRICES
        for backward in (False, True)
    ]
    assert {kind["num_warps"] for kind in kinds} == {4, 8}
    assert {kind["PRECISION"] for kind in kinds} == {"", "tf32x3"}


@pytest.mark.parametrize("matrices", [*trial.CHECKED_MATRICES, (2, 3, 2), (100, 16, 8)])
def test_the_self_check_makes_each_kernel_loop_in_several_chunks(matrices, monkeypatch):
    launches = set()

    def launch(kernel, sizes, tensors, chunk_size, normaliser):
        chunks = len(tensors[-1])
        launches.add((sizes.get("OPERANDS"), chunks > 1 and chunk_size > 2))

    monkeypatch.setattr(triton_sweep, "_launch", launch)
    trial.self_check("triton", torch.device("cpu"), torch.float32, [matrices])
    assert {operands for operands, loops in launches if loops} == {0, 1, 2, None}
