import copy
from itertools import product

import pytest
import torch
from einops import rearrange
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.functional import length
from capsule_zoo.kernels.votes import Votes
from capsule_zoo.layers import conv
from capsule_zoo.layers.agreement import compare_methods
from capsule_zoo.layers.windows import Windows

ROUTINGS = cz.list_components("routing")


def children(batch, types, grid, dim, dtype=torch.float64):
    pose = 0.5 * torch.randn(batch, types * grid[0] * grid[1], dim, dtype=dtype)
    return cz.Capsules(pose, torch.rand(pose.shape[:2], dtype=dtype), grid=grid)


def cells_seen(grid, kernel, stride, padding):
    """For each position, the cell under each tap. Cells of the padding lie outside the grid."""
    tops, lefts = (range(-padding, side + padding - kernel + 1, stride) for side in grid)
    taps = list(product(range(kernel), repeat=2))
    return [[(top + r, left + c) for r, c in taps] for top, left in product(tops, lefts)]


def compete_locally(logits, leak=False):
    return cz.functional.normalise(logits, "leaky" if leak else "softmax")


def compete_by_loops(windows, types):
    def compete(logits, leak=False):
        logits = logits.unflatten(0, (-1, len(windows))).unflatten(2, (-1, types))
        couplings = torch.zeros_like(logits)
        for cell in {cell for window in windows for cell in window}:
            claims = [(p, w.index(cell)) for p, w in enumerate(windows) if cell in w]
            rivals = torch.cat([logits[:, p, tap] for p, tap in claims], dim=-1)
            if leak:
                rivals = torch.cat([rivals, torch.zeros_like(rivals[..., :1])], dim=-1)
            total = rivals.logsumexp(dim=-1, keepdim=True)
            for p, tap in claims:
                couplings[:, p, tap] = (logits[:, p, tap] - total).exp()
        return couplings.flatten(2, 3).flatten(0, 1)

    return compete


def convolve_by_loops(layer, inputs):
    (rows, cols), types, batch = inputs.grid, layer.in_types, len(inputs.pose)
    windows = cells_seen(inputs.grid, layer.kernel_size, layer.stride, layer.padding)
    pose = inputs.pose.new_zeros(batch, len(windows), layer.shape.in_capsules, layer.shape.in_dim)
    activation = pose.new_zeros(pose.shape[:3])
    for p, window in enumerate(windows):
        for child, ((r, c), t) in enumerate(product(window, range(types))):
            if 0 <= r < rows and 0 <= c < cols:
                pose[:, p, child] = inputs.pose[:, (t * rows + r) * cols + c]
                activation[:, p, child] = inputs.activation[:, (t * rows + r) * cols + c]
    seen = cz.Capsules(pose.flatten(0, 1), activation.flatten(0, 1))
    if layer.matrix:
        votes = (seen.pose.unflatten(2, (4, 4))[:, :, None] @ layer.weight).flatten(3)
    else:
        votes = (layer.weight @ seen.pose[:, :, None, :, None])[..., 0]
    across = layer.routing.competition == "positions"
    routed = layer.routing(
        votes, seen, compete_by_loops(windows, types) if across else compete_locally
    )
    order = list(product(range(layer.shape.out_capsules), range(len(windows))))
    return cz.Capsules(
        *(
            torch.stack([values[p :: len(windows), t] for t, p in order], dim=1)
            for values in (routed.pose, routed.activation)
        )
    )


def results_and_gradients(layer, inputs, run):
    dtype = layer.weight.dtype
    leaves = [t.to(dtype, copy=True).requires_grad_() for t in (inputs.pose, inputs.activation)]
    out = run(cz.Capsules(*leaves, grid=inputs.grid))
    total = (out.pose * 3).sin().sum() + (out.activation * 3).sin().sum()
    gradients = torch.autograd.grad(total, [*leaves, *layer.parameters()], materialize_grads=True)
    return [t.double() for t in (out.pose, out.activation, *gradients)]


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("matrix", [False, True], ids=["vectors", "matrices"])
def test_every_routing_matches_a_convolution_by_loops(routing, matrix):
    dims = (16, 16) if matrix else (5, 6)
    layer = cz.ConvCapsules(2, dims[0], 3, dims[1], 3, 2, 1, routing, matrix=matrix).double()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    inputs = children(2, 2, (4, 5), dims[0])
    torch.testing.assert_close(
        results_and_gradients(layer, inputs, layer),
        results_and_gradients(layer, inputs, lambda given: convolve_by_loops(layer, given)),
        rtol=1e-6,
        atol=1e-8,
    )


@pytest.mark.parametrize("matrix", [False, True], ids=["vectors", "matrices"])
def test_the_native_sweep_matches_stored_votes(matrix):
    native = cz.ConvCapsules(3, 16, 5, 16, 2, padding=1, backend="native", matrix=matrix)
    reference = cz.ConvCapsules(3, 16, 5, 16, 2, padding=1, backend="reference", matrix=matrix)
    reference.double().load_state_dict(native.state_dict())
    inputs = children(3, 3, (3, 4), 16)
    torch.testing.assert_close(
        results_and_gradients(native, inputs, native),
        results_and_gradients(reference, inputs, reference),
        rtol=1e-3,
        atol=1e-4,
    )


@given(
    grid=st.tuples(st.integers(3, 7), st.integers(3, 7)),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 4),
    padding=st.integers(0, 2),
    leak=st.booleans(),
    scale=st.sampled_from([1, 1e4]),
)
def test_parents_at_all_positions_share_each_child(grid, kernel, stride, padding, leak, scale):
    geometry = grid, kernel, stride, min(padding, kernel - 1)
    windows = Windows(*geometry[1:], 1)
    poses = windows.pad(torch.zeros(2, 2 * grid[0] * grid[1], 1), grid)
    cells = windows.find_cells(grid, poses.device)
    votes = Votes(poses, torch.zeros(kernel**2 * 2, 3, 1, 1), None, cells, across=True)
    logits = scale * torch.randn(2 * len(cells), kernel**2 * 2, 3, dtype=torch.float64)
    upstream, results = torch.randn_like(logits.requires_grad_()), []
    for compete in (votes.compete, compete_by_loops(cells_seen(*geometry), 2)):
        couplings = compete(logits, leak)
        results.append([couplings, *torch.autograd.grad(couplings, logits, upstream)])
    torch.testing.assert_close(*results)


def test_em_starts_from_one_over_parents_times_covering_positions():
    layer = cz.ConvCapsules(1, 4, 5, 4, 2, routing="em").double()
    with layer.recording() as record:
        layer(children(1, 1, (3, 3), 4))
    # The first window holds a corner, two edges and the centre of the grid.
    expected = 1 / (5 * torch.tensor([1.0, 2, 2, 4], dtype=torch.float64))
    torch.testing.assert_close(record.passes[0][0], expected[:, None].expand(4, 5))


@pytest.mark.parametrize("routing", ["em", "heinsen"])
def test_inference_in_pieces_gives_the_same_capsules(routing, monkeypatch):
    monkeypatch.setattr(conv, "_VOTES_AT_ONCE", 2 * 6 * 18 * 3 * 4)
    layer = cz.ConvCapsules(2, 4, 3, 4, routing=routing, backend="reference").double().eval()
    inputs, batches = children(5, 2, (4, 5), 4), []
    layer.routing.register_forward_pre_hook(lambda _, given: batches.append(len(given[0]) // 6))
    whole = layer(inputs)
    with torch.no_grad():
        pieces = layer(inputs)
    assert batches == [5, 2, 2, 1]
    torch.testing.assert_close(vars(pieces), vars(whole))


def test_poses_may_come_as_one_tensor_with_their_grid():
    layer, poses = cz.ConvCapsules(2, 4, 3, 6, 2), torch.randn(3, 2, 4, 5, 4)
    flat = poses.flatten(1, 3)
    out = layer(poses)
    assert (out.pose.shape, out.grid) == ((3, 3 * 3 * 4, 6), (3, 4))
    assert torch.equal(out.pose, layer(cz.Capsules(flat, length(flat), grid=(4, 5))).pose)


@pytest.mark.parametrize("routing", ["dynamic", "em"])
def test_it_is_an_ordinary_module(routing):
    layer = cz.ConvCapsules(2, 4, 3, 4, padding=1, routing=routing, matrix=True)
    poses = torch.randn(1, 2, 3, 4, 4)
    expected = layer(poses).activation
    assert torch.equal(copy.deepcopy(layer)(poses).activation, expected)
    with torch.autocast("cpu", torch.bfloat16):
        halved = layer(poses).activation
    torch.testing.assert_close(halved.float(), expected, atol=0.03, rtol=0)
    assert layer(poses[:0]).pose.shape == (0, 36, 4)
    layer.to("meta")(poses.to("meta")).activation.sum().backward()
    assert layer.weight.grad.is_meta


def test_it_compiles_as_one_graph():
    layer = cz.ConvCapsules(2, 4, 3, 4, routing={"name": "em", "iterations": 2}, matrix=True)
    poses = torch.randn(2, 2, 3, 4, 4)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(poses).pose, layer(poses).pose)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.zeros(1, 18, 4), "no grid"),
        (torch.zeros(1, 3, 3, 3, 4), r"\(batch, 2, rows, cols, 4\)"),
        (cz.Capsules(torch.zeros(1, 18, 4), torch.zeros(1, 18), grid=(3, 4)), "grid of"),
        (torch.zeros(1, 2, 2, 5, 4), "meets a 2x5 grid"),
    ],
)
def test_children_that_do_not_fit_are_refused(inputs, message):
    with pytest.raises(cz.InputError, match=message):
        cz.ConvCapsules(2, 4, 3, 4)(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "at least 1"),
        ({"padding": -1}, "at least 0, or 'same'"),
        ({"kernel_size": (1, 2, 3)}, "one or two whole numbers"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"matrix": True}, "Matrix poses are square"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(cz.InputError, match=message):
        cz.ConvCapsules(2, 8, 3, 8, **options)


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("options", [{}, {"leaky": True}, {"detach": True}], ids=str)
def test_a_linear_sweep_can_compete_across_positions(options, backend):
    from capsule_zoo_plugins.routing.dynamic import DynamicRouting

    class Across(DynamicRouting):
        competition = "positions"

    layer, inputs = cz.ConvCapsules(2, 4, 3, 4, 2, routing=Across), children(2, 2, (3, 3), 4)
    vars(layer.routing).update(options)
    torch.nn.init.normal_(layer.weight)
    single = cz.Capsules(inputs.pose.float(), inputs.activation.float(), grid=inputs.grid)
    assert not compare_methods(layer, single, backend)
    torch.testing.assert_close(layer.double()(inputs).pose, convolve_by_loops(layer, inputs).pose)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    stride=st.integers(1, 2) | st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.sampled_from(["same", "valid", 4, (0, 2)]),
    dilation=st.integers(1, 2) | st.tuples(st.integers(1, 2), st.integers(1, 2)),
)
def test_windows_lie_as_those_of_torchs_convolution(kernel, stride, padding, dilation):
    stride = 1 if padding == "same" else stride
    options = {"routing": "uniform", "squash": "identity", "dilation": dilation}
    layer = cz.ConvCapsules(2, 3, 1, 5, kernel, stride, padding, **options)
    poses = torch.randn(2, 2, 6, 7, 3)
    filters = rearrange(layer.weight, "(h w t) 1 d k -> d (t k) h w", h=kernel[0], w=kernel[1])
    maps = rearrange(poses, "b t h w k -> b (t k) h w")
    expected = torch.nn.functional.conv2d(maps, filters, None, stride, padding, dilation)
    found = layer(poses)
    assert found.grid == expected.shape[2:] == layer.output_grid(6, 7)
    torch.testing.assert_close(found.pose, expected.flatten(2).mT)
