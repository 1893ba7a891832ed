"""What each op would cost a GPU: launches, waits, bytes and torch's own ops.

A path that is slow there shows here as another kernel or launch, or more or narrower accesses.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import numguard as ng
from tests.emulator.loading import Meters
from tests.ops.support import kernel_log

HALF, BFLOAT = torch.float16, torch.bfloat16
ALLOCATIONS = {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty"}


@contextlib.contextmanager
def metered(gpu):
    cost, names = SimpleNamespace(), Meters.NAMES.split()
    before = {name: getattr(gpu.meters, name) for name in names}
    with kernel_log() as log, profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield cost
    vars(cost).update({name: getattr(gpu.meters, name) - before[name] for name in names})
    cost.kernels = [each for each in log if "_" not in each and "." not in each]
    names = {each.name for each in profiler.events() if each.name.startswith("aten::")}
    cost.torch_ops = names - ALLOCATIONS


def draw(*shape, dtype=torch.float32):
    if shape[1:] == (3, 3):
        return ng.safe_quaternion_to_matrix(torch.randn(shape[0], 4))
    return (torch.rand(shape) * 0.9 + 0.05).to(dtype)


ROW = torch.linspace(0.1, 0.9, 256)


def places(size, *shape):
    return torch.randint(size, shape)


def project(points, **camera):
    return ng.safe_project(points, (500, 500), (320, 240), **camera)


# A call, its inputs, its kernels and those of its backward, and the least bytes an access may move.
STREAMING = {
    "div": (ng.safe_div, lambda: [draw(5000), draw(5000)], ["stream"], ["stream"], 16),
    "div of halves": (
        ng.safe_div,
        lambda: [draw(9000, dtype=HALF) for _ in "ab"],
        ["stream"],
        ["stream"],
        16,
    ),
    "div by a number": (
        lambda x: ng.safe_div(x, 3),
        lambda: [draw(9000, dtype=BFLOAT)],
        ["stream"],
        ["stream"],
        16,
    ),
    "div by a column": (
        ng.safe_div,
        lambda: [draw(4000, 3), draw(4000, 1)],
        ["broadcast"],
        ["broadcast"],
        7,
    ),
    "div by a row": (
        lambda x: ng.safe_div(x, ROW),
        lambda: [draw(32, 256)],
        ["broadcast"],
        ["broadcast"],
        16,
    ),
    "sqrt": (ng.safe_sqrt, lambda: [draw(9000, dtype=BFLOAT)], ["stream"], ["stream"], 16),
    "log": (ng.safe_log, lambda: [draw(5000)], ["stream"], ["stream"], 16),
    "acos": (ng.safe_acos, lambda: [draw(5000)], ["stream"], ["stream"], 16),
    "asin": (ng.safe_asin, lambda: [draw(5000)], ["stream"], ["stream"], 16),
    "atan2": (ng.safe_atan2, lambda: [draw(5000), draw(5000)], ["stream"], ["stream"], 16),
    "pow": (lambda x: ng.safe_pow(x, 0.4), lambda: [draw(5000)], ["stream"], ["stream"], 16),
    "to_index": (
        lambda x: ng.to_index(x, 1, on_bad="fill"),
        lambda: [draw(5000)],
        ["stream"],
        None,
        16,
    ),
    "norm of 3-vectors": (
        ng.safe_norm,
        lambda: [draw(4096, 3)],
        ["fixed rows"],
        ["fixed rows"],
        16,
    ),
    "normalize 3-vectors": (
        ng.safe_normalize,
        lambda: [draw(4096, 3, dtype=HALF)],
        ["fixed rows"],
        ["fixed rows"],
        16,
    ),
    **{
        name: (
            call,
            lambda shapes=shapes: [draw(4096, *each) for each in shapes],
            *[[kernel]] * 2,
            16,
        )
        for name, call, shapes, kernel in [
            ("exp", ng.safe_exp, [()], "stream"),
            ("logit", ng.safe_logit, [()], "stream"),
            ("softmax of four", lambda x: ng.safe_softmax(x, 1), [(4,)], "short rows"),
            ("softmax of ten", lambda x: ng.safe_softmax(x, 1), [(10,)], "short rows"),
            ("normalize six", ng.safe_normalize, [(6,)], "short rows"),
            ("axis-angle to matrix", ng.safe_axis_angle_to_matrix, [(3,)], "fixed rows"),
            ("matrix to axis-angle", ng.safe_matrix_to_axis_angle, [(3, 3)], "fixed rows"),
            ("quaternion to matrix", ng.safe_quaternion_to_matrix, [(4,)], "fixed rows"),
            ("matrix to quaternion", ng.safe_matrix_to_quaternion, [(3, 3)], "fixed rows"),
            ("nearest rotation", ng.safe_nearest_rotation, [(3, 3)], "fixed rows"),
            ("angle of matrices", ng.safe_rotation_angle, [(3, 3)] * 2, "fixed rows"),
            ("angle of quaternions", ng.safe_rotation_angle, [(4,)] * 2, "fixed rows"),
            (
                "unproject",
                lambda *x: ng.safe_unproject(*x, 500, (1, 2)),
                [(2,), ()],
                "linear points",
            ),
        ]
    },
    "logsumexp": (
        lambda x: ng.safe_logsumexp(x, 1),
        lambda: [draw(32, 256)],
        *[["held rows"]] * 2,
        11,
    ),
    "std": (lambda x: ng.safe_std(x, 1), lambda: [draw(32, 256)], *[["held rows"]] * 2, 9),
    "norm of rows": (ng.safe_norm, lambda: [draw(32, 256)], ["held rows"], ["held rows"], 11),
    "normalize rows": (
        ng.safe_normalize,
        lambda: [draw(32, 256)],
        ["held rows"],
        ["held rows"],
        16,
    ),
    "normalize channels": (
        lambda x: ng.safe_normalize(x, dim=1),
        lambda: [draw(2, 256, 4, 4)],
        ["held rows"],
        ["held rows"],
        4,
    ),
    "normalize colours": (
        lambda x: ng.safe_normalize(x, dim=1),
        lambda: [draw(2, 3, 32, 32)],
        *[["short rows"]] * 2,
        16,
    ),
    "softmax": (
        lambda x: ng.safe_softmax(x, 1),
        lambda: [draw(32, 256)],
        ["held rows"],
        ["held rows"],
        16,
    ),
    "softmax of 4,096": (
        lambda x: ng.safe_softmax(x, 1),
        lambda: [draw(2, 4096, dtype=BFLOAT)],
        ["held rows"],
        ["held rows"],
        16,
    ),
    "project": (project, lambda: [draw(4096, 3)], ["plain points"], ["plain points"], 16),
    "project halves": (
        project,
        lambda: [draw(4096, 3, dtype=HALF)],
        ["plain points"],
        ["plain points"],
        16,
    ),
    "project with a pose": (
        lambda x: project(x, pose=[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]),
        lambda: [draw(4096, 3)],
        ["linear points"],
        ["linear points"],
        16,
    ),
    "project with a lens": (
        lambda x: project(x, distortion=[0.1] * 4),
        lambda: [draw(16384, 3)],
        ["bent points"],
        ["bent points"],
        16,
    ),
}
# A thread fetches the one number of a row or column by itself, which the cache then serves.
REREAD = {
    "div by a column": 1.3,
    "div by a row": 1.5,
    "norm of rows": 1.15,
    "logsumexp": 1.15,
    "std": 1.2,
}


@pytest.mark.parametrize("name", STREAMING)
def test_a_streaming_op_is_one_launch_that_moves_each_byte_once(gpu, name):
    call, make, forward, backward, width = STREAMING[name]
    inputs = [x.requires_grad_(backward is not None) for x in make()]
    size = sum(x.nbytes for x in inputs)

    def judge(cost, kernels, least):
        assert (cost.kernels, cost.launches, cost.waits, cost.atomics, cost.torch_ops) == (
            kernels,
            1,
            0,
            0,
            set(),
        )
        assert least <= cost.bytes <= least * REREAD.get(name, 1)
        assert cost.bytes >= width * cost.accesses

    with metered(gpu) as cost:
        value = call(*inputs)
    judge(cost, forward, size + value.nbytes)
    if backward:
        incoming = torch.ones_like(value)
        with metered(gpu) as cost:
            torch.autograd.grad(value, inputs, incoming)
        judge(cost, backward, 2 * size + value.nbytes)


@pytest.mark.parametrize(("shape", "blocks"), [((1, 2**17), 32), ((2**14, 8), 16)])
def test_few_long_rows_fill_many_blocks_and_are_read_once(gpu, shape, blocks):
    x = draw(*shape)
    with metered(gpu) as cost:
        value = ng.safe_norm(x, dim=int(shape[0] == 1))
    assert cost.kernels == ["split rows"] * 3 and cost.blocks == 3 * blocks and not cost.torch_ops
    assert x.nbytes <= cost.bytes <= 1.05 * x.nbytes
    torch.testing.assert_close(value, x.double().norm(dim=int(shape[0] == 1)).float())


def test_long_rows_of_an_odd_length_move_in_packets(gpu):
    x = draw(8, 5001, dtype=BFLOAT)
    with metered(gpu) as cost:
        ng.safe_softmax(x, 1)
    assert (cost.kernels, cost.bytes) == (["streamed rows"], 3 * x.nbytes)
    assert cost.bytes >= 15 * cost.accesses


@pytest.mark.parametrize(("length", "kernel"), [(5, "short rows"), (256, "streamed rows")])
def test_the_gradient_of_a_mean_reads_its_rows_once(gpu, length, kernel):
    x = draw(512, length).requires_grad_()
    value = ng.safe_mean(x, 1)
    incoming = torch.ones_like(value)
    with metered(gpu) as cost:
        torch.autograd.grad(value, x, incoming)
    assert cost.kernels == [kernel] and 2 * x.nbytes < cost.bytes <= 2.2 * x.nbytes


@pytest.mark.parametrize(("side", "kernel"), [(4, "held rows"), (7, "streamed rows")])
def test_many_channels_are_held_only_where_that_wastes_no_sector(gpu, side, kernel):
    x = draw(1, 512, side, side)
    with metered(gpu) as cost:
        ng.safe_normalize(x, dim=1)
    assert cost.kernels == [kernel]


def test_16_bits_beside_float32_move_in_packets(gpu):
    a, b = draw(4096, dtype=BFLOAT), draw(4096)
    with metered(gpu) as cost:
        ng.safe_div(a, b)
    assert (cost.kernels, cost.torch_ops) == (["broadcast"], set())
    assert (cost.bytes, cost.accesses) == (a.nbytes + 2 * b.nbytes, 3 * 1024)


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT], ids=str)
def test_a_gradient_along_rows_that_fit_a_tile_takes_one_launch(gpu, dtype):
    a, b = draw(32, 768, dtype=dtype).requires_grad_(), draw(32, 1).requires_grad_()
    value, incoming = ng.safe_div(a, b), draw(32, 768)
    with metered(gpu) as cost:
        torch.autograd.grad(value, (a, b), incoming)
    assert (cost.kernels, cost.waits, cost.torch_ops) == (["broadcast"], 0, set())


def test_a_gradient_over_long_rows_takes_one_more_launch(gpu):
    a, b = draw(32, 256), draw(256).requires_grad_()
    value, incoming = ng.safe_div(a, b), draw(32, 256)
    with metered(gpu) as cost:
        torch.autograd.grad(value, b, incoming)
    assert (cost.kernels, cost.waits, cost.torch_ops) == (["broadcast", "held rows"], 0, set())


@pytest.mark.parametrize(
    ("shape", "kernels", "blocks"),
    [((3, 12, 12), ["large matrices"], 3), ((256, 256), ["large matrices", "repair matrices"], 64)],
)
def test_a_large_matrix_is_judged_by_many_blocks(gpu, shape, kernels, blocks):
    x = torch.eye(shape[-1]).expand(shape).contiguous()
    with metered(gpu) as cost:
        ng.safe_inv(x)
    assert (cost.kernels, cost.blocks, cost.waits, cost.atomics) == (kernels, blocks, 0, 0)


@pytest.mark.parametrize(
    ("shape", "kernels", "blocks"),
    [((64, 24), ["single points"], 16), ((1, 1024), ["single points", "finish cameras"], 9)],
)
def test_camera_gradients_take_a_second_launch_only_for_many_points(gpu, shape, kernels, blocks):
    focal = draw(shape[0], 2).requires_grad_()
    value = ng.safe_project(draw(*shape, 3), focal, torch.zeros(shape[0], 2))
    incoming = torch.ones_like(value)
    with metered(gpu) as cost:
        torch.autograd.grad(value, focal, incoming)
    assert (cost.kernels, cost.blocks, cost.waits, cost.atomics) == (kernels, blocks, 0, 0)


def test_grid_sampling(gpu):
    image, grid = draw(2, 9, 16, 16).requires_grad_(), (draw(2, 16, 16, 2) - 0.5).requires_grad_()
    with metered(gpu) as cost:
        value = ng.safe_grid_sample(image, grid)
    assert (cost.kernels, cost.waits, cost.torch_ops) == (["sample"], 0, set())
    assert cost.bytes == 5 * value.nbytes + grid.nbytes  # four pixels in, and a sample out
    incoming = torch.ones_like(value)
    with metered(gpu) as cost:
        torch.autograd.grad(value, (image, grid), incoming)
    assert (cost.kernels, cost.waits, cost.torch_ops) == (["memset", "sample"], 0, set())
    assert (cost.bytes, cost.swaps) == (9 * value.nbytes + 2 * grid.nbytes, 0)


def test_a_row_of_points_leaves_no_thread_idle(gpu):
    image, points = draw(1, 2, 4, 4), draw(1, 1, 1024, 2)
    with metered(gpu) as cost:
        ng.safe_grid_sample(image, points)
    assert cost.blocks == 4


@pytest.mark.parametrize(
    ("on_bad", "read", "write", "waits"),
    [
        ("fill", ["read"], ["write"], 0),
        ("defer", ["read", "defer"], ["write", "defer"], 0),
        ("raise", ["read"], ["check", "write"], 1),
    ],
)
def test_indexing(gpu, on_bad, read, write, waits):
    table, rows, source, points = draw(64, 32), places(32, 100), draw(100, 32), places(64, 100, 32)
    dropping = {"on_bad": "drop" if on_bad == "fill" else on_bad}
    for call, kernels, moved, width in [
        (lambda: ng.safe_index_select(table, 0, rows, on_bad=on_bad), read, source.nbytes, 16),
        (lambda: ng.safe_index_select(table, 1, rows, on_bad=on_bad), read, 2 * source.nbytes, 4),
        (lambda: ng.safe_index(table, rows, on_bad=on_bad), read, source.nbytes, 16),
        (lambda: ng.safe_index(table, rows, rows, on_bad=on_bad), read, 400, 4),
        (lambda: ng.safe_gather(table, 0, points, on_bad=on_bad), read, source.nbytes, 4),
        (lambda: ng.safe_index_add_(table, 0, rows, source, **dropping), write, source.nbytes, 4),
        (lambda: ng.safe_scatter_(table, 0, points, source, **dropping), write, source.nbytes, 4),
    ]:
        with metered(gpu) as cost:
            call()
        assert (cost.kernels, cost.waits, cost.torch_ops) == (kernels, waits, set())
        assert (cost.bytes, cost.accesses * width, cost.swaps) == (2 * moved, 2 * moved, 0)


@pytest.mark.parametrize("name", ["inv", "solve", "cholesky", "eigh", "svd"])
@pytest.mark.parametrize("size", [2, 3])
def test_small_matrices_take_one_launch_and_one_pass(gpu, name, size):
    x = torch.arange(1.0, 5).diag().repeat(300, 1, 1)[:, :size, :size].requires_grad_()
    inputs = [x, draw(300, size, 2).requires_grad_()][: 1 + (name == "solve")]
    with metered(gpu) as forward:
        found = getattr(ng, f"safe_{name}")(*inputs)
    results = found if isinstance(found, tuple) else [found]
    incoming = [torch.ones_like(each) for each in results]
    with metered(gpu) as backward:
        torch.autograd.grad(results, inputs, incoming)
    read, made = (sum(each.nbytes for each in side) for side in (inputs, results))
    for cost, moved in (forward, read + made), (backward, 2 * read + made):
        assert (cost.kernels, cost.waits, cost.bytes) == (["small matrices"], 0, moved)
        assert cost.torch_ops == set()


def test_checks_and_lookups(gpu):
    index, features = places(9, 500), draw(9, 8)
    table, query = ng.CoordinateMap(torch.arange(9)[:, None]), index[:, None]
    for call, kernels, waits, moved in [
        (lambda: ng.check_index(index, 9), ["check"], 1, 0),
        (lambda: ng.check_index(index, 9, on_bad="defer"), ["check", "defer"], 0, 0),
        (lambda: table.lookup(query, "fill"), ["find"], 0, 500 * 8),
        (lambda: table.gather(features, query, "fill"), ["find"], 0, 500 * 64),
    ]:
        with metered(gpu) as cost:
            call()
        assert (cost.kernels, cost.waits, cost.bytes, cost.torch_ops) == (
            kernels,
            waits,
            moved,
            set(),
        )


@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize(
    ("rows", "kernels", "moved"), [(3, ["write"], 6), (5000, ["widen", "write", "narrow"], 18)]
)
def test_16_bit_sums_take_no_swap_and_spare_a_large_table(gpu, dtype, rows, kernels, moved):
    table, source = torch.zeros(rows, 3, dtype=dtype), torch.ones(200, 3, dtype=dtype)
    with metered(gpu) as cost:
        ng.safe_index_add_(table, 0, torch.ones(200, dtype=torch.int64), source, on_bad="drop")
    assert (cost.kernels, cost.atomics, cost.swaps, cost.bytes) == (kernels, 600, 0, 600 * moved)
    assert table[:3, 0].tolist() == [0, 200, 0] and ("aten::copy_" in cost.torch_ops) == (rows == 3)


def test_a_maximum_that_changes_nothing_takes_no_swap(gpu):
    table, index, source = torch.ones(4), places(4, 1000), draw(1000)
    with metered(gpu) as cost:
        ng.safe_scatter_(table, 0, index, source, "amax", on_bad="drop")
    assert (cost.launches, cost.atomics) == (1, 0)


@pytest.mark.parametrize(
    ("on_bad", "kernels", "waits"),
    [
        ("report", ["memset", "scan"], 0),
        ("fill", ["memset", "scan"], 0),
        ("defer", ["memset", "scan", "defer"], 0),
        ("raise", ["scan"], 1),
    ],
)
def test_a_finite_check_of_160_tensors(gpu, on_bad, kernels, waits):
    tensors = {str(i): draw(64 * (1 + i % 3)) for i in range(160)}
    with metered(gpu) as cost:
        ng.check_finite_(tensors, on_bad=on_bad)
    assert (cost.kernels, cost.waits, cost.atomics, cost.torch_ops) == (kernels, waits, 0, set())
    assert cost.bytes == 16 * cost.accesses == sum(x.nbytes for x in tensors.values())
    assert cost.parameter_bytes < 10_000


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT], ids=str)
def test_a_half_bad_tensor_is_read_once(gpu, dtype):
    x = (draw(20_000) - 0.5).sqrt().to(dtype)
    with metered(gpu) as cost:
        report = ng.check_finite_(x, on_bad="report")
    assert cost.bytes <= 1.01 * x.nbytes and report.bad[0].nan == x.isnan().sum()


@pytest.mark.parametrize(("limit", "passes"), [(1e9, 1), (1e-3, 3)])
def test_clipping_reads_again_only_if_it_clips(gpu, limit, passes):
    parameter = torch.nn.Parameter(draw(20_000))
    parameter.grad = draw(20_000)
    with metered(gpu) as cost:
        ng.clip_grad_norm_(parameter, limit)
    assert (cost.launches, cost.waits, cost.bytes, cost.torch_ops) == (
        3,
        0,
        passes * parameter.nbytes,
        set(),
    )
