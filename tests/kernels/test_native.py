"""The C sweep among threads and processes."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from capsule_zoo import InputError, Sweep
from capsule_zoo.kernels import native
from support.sweeps import assert_near, problem, results, threads

pytestmark = [pytest.mark.usefixtures("built"), pytest.mark.filterwarnings("ignore:.*fork")]

# Enough work for three threads.
WIDE, NARROW, MANY_BLOCKS = (21, 203, 7, 13, 9), (3, 411, 10, 16, 8), (1601, 19, 5, 7, 4)


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [WIDE, NARROW, MANY_BLOCKS])
def test_threads_get_the_answer_and_repeat_it(instruction_set, sizes):
    tensors = problem(*sizes, passes=1)
    expected = results(tensors)
    for count in (2, 3):
        with threads(count):
            actual = results(tensors, "native")
            assert_near(actual, expected)
            identical(results(tensors, "native"), actual)


@pytest.mark.parametrize("in_dim", [4, 8, 16])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_few_samples_at_each_pose_size(instruction_set, batch, in_dim):
    tensors = problem(batch, 21, 3, 32, in_dim, passes=2)
    assert_near(results(tensors, "native"), results(tensors))


@pytest.mark.parametrize("passes", [1, 4, 6])
@pytest.mark.parametrize("sizes", [WIDE, (149, 19, 5, 7, 4)])
def test_kept_coefficients_give_the_gradients_of_recomputed_ones(
    instruction_set, sizes, passes, monkeypatch
):
    tensors, real, used = problem(*sizes, passes=passes), native._extension.gradients, []

    def counting(*arguments):
        used.append(sum(count > 0 for _, count in arguments[8:12]))
        real(*arguments)

    monkeypatch.setattr(native._extension, "gradients", counting)
    assert_near(results(tensors, "native"), results(tensors))
    assert sum(used) == passes
    monkeypatch.setattr(native, "MAX_COEFFICIENTS", 0)
    assert_near(results(tensors, "native"), results(tensors))
    assert sum(used) == passes


@pytest.mark.skipif(sys.platform != "linux", reason="torch may be built without OpenMP")
def test_it_follows_torchs_number_of_threads():
    for count in (1, 3):
        with threads(count):
            assert native.threads() == count


@pytest.mark.parametrize("sizes", [WIDE, NARROW])
def test_concurrent_callers_get_the_same_bits(sizes):
    tensors = problem(*sizes, passes=1)
    with threads(2), ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: results(tensors, "native"), range(6))
    identical(others, [first] * 5)


def test_other_python_threads_run_meanwhile(monkeypatch):
    poses, weight, targets = problem(*WIDE)
    real, entered, seen = native._extension.sum_votes, threading.Event(), []
    watcher = threading.Thread(target=lambda: entered.wait() and seen.append("watcher"))

    def until_the_watcher_has_run(*arguments):
        entered.set()
        for _ in range(5000):
            real(*arguments)
            if seen:
                break
        seen.append("kernel")

    monkeypatch.setattr(native._extension, "sum_votes", until_the_watcher_has_run)
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now only a thread that lets go of the GIL loses it
    try:
        Sweep(poses, weight, "native")(targets[0])
    finally:
        sys.setswitchinterval(interval)
        watcher.join()
    assert seen == ["watcher", "kernel"]


def routed(_=None):
    poses, weight, targets = TENSORS
    return Sweep(poses, weight, "native")(targets[0]).tolist()


TENSORS = problem(*WIDE)


def test_a_forked_process_does_not_wait_for_its_parents_threads():
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    with threads(2):
        expected = routed()
        child = context.Process(target=lambda: sender.send(routed()), daemon=True)
        child.start()
    try:
        assert receiver.poll(120), "the child hangs"
        torch.testing.assert_close(receiver.recv(), expected, rtol=1e-4, atol=1e-4)
    finally:
        child.kill()
        child.join()


def test_data_loader_workers():
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=routed, multiprocessing_context="fork", timeout=120
    )
    with threads(2):
        expected = routed()
        torch.testing.assert_close(list(loader), [expected], rtol=1e-4, atol=1e-4)
        assert routed() == expected


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, "portabel")
    with pytest.raises(InputError, match="CAPSULE_ZOO_ISA=portabel.*Did you mean 'portable'"):
        routed()


@pytest.mark.parametrize("operands", [torch.zeros(1, 3, 3, 6), torch.zeros(3, 3, 3, 7)])
def test_arrays_of_the_wrong_size_never_reach_the_kernels(operands):
    poses, weight, _ = problem(3, 5, 3, 7, 4)
    with pytest.raises(ValueError, match="do not (go together|match)"):
        torch.ops.capsule_zoo.sum_votes(poses, weight, operands, "softmax", "native")
