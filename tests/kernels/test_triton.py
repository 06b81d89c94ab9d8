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

POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
SHARED_MEMORY = 64 << 10  # what the smallest GPUs that Triton supports allow a program
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("tests", "least"),
    [
        (["test_sweep.py::test_each_normaliser"], 6),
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
    options = {option: constants.pop(option) for option in ("num_warps", "num_stages")}
    types = dict.fromkeys(["batch", "children", "chunk_size", "normaliser", "count"], "i32")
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
