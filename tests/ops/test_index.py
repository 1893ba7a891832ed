import pickle

import pytest
import torch

import numguard as ng
from tests.ops.support import (
    BITS,
    FLOATS,
    INF,
    NAN,
    assert_same_bits,
    check_derivatives,
    layouts,
    leaf,
)

DTYPES = [
    *FLOATS,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
    torch.complex128,
]
REDUCTIONS = [None, "sum", "prod", "mean", "amax", "amin"]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def small_numbers(shape, dtype, device):
    """Sums of these are exact in every dtype, and many of them tie."""
    return torch.randint(0 if dtype in (torch.uint8, torch.bool) else -2, 3, shape).to(
        device, dtype
    )


def plain_scatter(table, dim, index, source, reduce):
    return (
        table.scatter(dim, index, source)
        if reduce is None
        else table.scatter_reduce(dim, index, source, reduce)
    )


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float8_e5m2, torch.uint16], ids=str)
@pytest.mark.parametrize("index_type", [torch.int64, torch.int32], ids=str)
@pytest.mark.each_isa
def test_reads_equal_torch(device, dtype, index_type):
    start = torch.randint(0, 100, (6, 7, 13)).to(device, dtype)
    as_bits = start.cpu().view(BITS.get(dtype.itemsize, dtype))  # which every torch can index
    for table in layouts(start):
        for dim in range(3):
            index = torch.randint(6, (90,), device=device, dtype=index_type)[::2]
            assert_same_bits(
                ng.safe_index_select(table, dim, index), start.index_select(dim, index)
            )
            index = torch.randint(6, (5, 6, 9), device=device, dtype=index_type)
            exact = start.to(torch.complex128).gather(dim, index.long()).real.to(dtype)
            assert_same_bits(ng.safe_gather(table, dim - 3, index), exact)
        i, j, k = (
            torch.randint(6, shape, device=device, dtype=index_type) for shape in [(4, 1), (5,), ()]
        )
        for indices in [(i,), (i, j), (i, j, k), (2, j), (k,)]:
            assert_same_bits(
                ng.safe_index(table, *indices),
                as_bits[tuple(torch.as_tensor(x).cpu() for x in indices)].view(dtype),
            )


@each_dtype
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_equals_torch(device, dtype, reduce):
    start, source = small_numbers((9, 8, 5), dtype, device), small_numbers((9, 9, 9), dtype, device)
    if (dtype.is_complex and reduce in ("amax", "amin")) or (
        dtype is torch.bool and reduce == "mean"
    ):
        with pytest.raises(TypeError, match=f"has no {reduce}"):
            ng.safe_scatter_(
                start,
                0,
                torch.zeros(1, 1, 1, dtype=torch.int64, device=device),
                source,
                reduce=reduce,
            )
        return
    for dim in range(3):
        # An assignment to one place twice has no defined winner on a GPU.
        index = torch.rand(5, 5, 5).argsort(dim) if reduce is None else torch.randint(5, (5, 5, 5))
        expected = plain_scatter(start.cpu(), dim, index, source.cpu(), reduce)
        for table in layouts(start.clone()):
            assert (
                ng.safe_scatter_(table.copy_(start), dim, index.to(device), source, reduce=reduce)
                is table
            )
            torch.testing.assert_close(
                table.cpu(), expected, **({} if reduce == "mean" else {"rtol": 0, "atol": 0})
            )


@each_dtype
@pytest.mark.each_isa
def test_index_add_equals_torch(device, dtype):
    start = small_numbers((6, 7, 20), dtype, device)
    for dim in range(3):
        index = torch.randint(6, (25,), device=device)
        source = small_numbers(start.index_select(dim, index).shape, dtype, device)
        for table in layouts(start.clone()):
            assert torch.equal(
                ng.safe_index_add_(table.copy_(start), dim, index, source),
                start.index_add(dim, index, source),
            )


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((700,), 0), ((700, 33), 0), ((20, 700), 1), ((3, 700, 4), 1), ((40, 400), 0)],
)
def test_sizes_that_are_split_between_threads(device, shape, dim):
    table = small_numbers(shape, torch.float32, device)
    index = torch.randint(
        -2, shape[dim] + 2, (100_000 * shape[dim] // table.numel(),), device=device
    )
    good = (index >= 0) & (index < shape[dim])
    rows = ng.safe_index_select(table, dim, index, on_bad="fill", fill=8)
    assert torch.equal(rows.movedim(dim, 0)[good], table.movedim(dim, 0)[index[good]])
    assert rows.movedim(dim, 0)[~good].eq(8).all()
    expected = table.index_add(dim, index[good], rows.index_select(dim, good.nonzero()[:, 0]))
    assert torch.equal(ng.safe_index_add_(table.clone(), dim, index, rows, on_bad="drop"), expected)
    spread = index.reshape(-1, *[1] * (len(shape) - dim - 1)).expand(rows.shape)
    for each in (spread, spread.contiguous()):
        assert torch.equal(
            ng.safe_scatter_(table.clone(), dim, each, rows, reduce="sum", on_bad="drop"), expected
        )
    bad = int((~good).sum())
    counts = {op: count for (op, _), count in ng.events().items()}
    assert counts == {
        "safe_index_select": bad,
        "safe_index_add_": bad,
        "safe_scatter_": 2 * bad * rows.numel() // len(index),
    }


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients_equal_torch_with_duplicates_and_ties(device, reduce):
    table, source = (
        leaf(small_numbers(shape, torch.float32, device), device) for shape in [(4, 6), (10, 7)]
    )
    index, incoming = torch.randint(4, (9, 6), device=device), torch.randn(4, 6, device=device)
    ours = ng.safe_scatter_(table.clone(), 0, index, source, reduce=reduce)
    theirs = plain_scatter(table, 0, index, source[:9, :6], reduce)
    torch.testing.assert_close(
        *[torch.autograd.grad(each, (table, source), incoming) for each in (ours, theirs)]
    )


def test_derivatives(device):
    rows, index = (
        torch.tensor([2, 9, 0, 2], device=device),
        torch.tensor([[0, 9], [1, 0], [9, 2]], device=device),
    )
    table, source = (leaf(torch.randn(shape), device, torch.float64) for shape in [(3, 2), (4, 2)])
    for on_bad in ("fill", "clip"):
        check_derivatives(lambda x, m=on_bad: ng.safe_index_select(x, 0, rows, on_bad=m), [table])
        check_derivatives(lambda x, m=on_bad: ng.safe_gather(x, 0, index, on_bad=m), [table])
        check_derivatives(lambda x, m=on_bad: ng.safe_index(x, index, rows[2], on_bad=m), [table])
    check_derivatives(
        lambda x, s: ng.safe_index_add_(x.clone(), 0, rows, s, alpha=2, on_bad="drop"),
        [table, source],
    )
    for reduce in REDUCTIONS:

        def scatter(x, s, reduce=reduce):
            return ng.safe_scatter_(x.clone(), 0, index, s, reduce=reduce, on_bad="drop")

        if reduce != "prod":
            check_derivatives(scatter, [table, source])
            continue
        assert torch.autograd.gradcheck(scatter, [table, source], nondet_tol=1e-12)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(scatter, (table, source), (table, source))


def test_writing_to_a_view_that_needs_a_gradient(device):
    base, source = torch.zeros(2, 3, device=device), leaf([1, 2], device)
    _, mask = ng.safe_index_add_(base[1], 0, [2, 5], source, on_bad="drop", return_mask=True)
    base.square().sum().backward()
    assert source.grad.tolist() == [2, 0] and mask.tolist() == [True, False]


def test_modes_of_a_read(device):
    table, index = (
        torch.tensor([10, 20, 30], device=device),
        torch.tensor([0, -1, 3, 2, -4], device=device),
    )

    def read(**options):
        value, mask = ng.safe_index_select(table, 0, index, return_mask=True, **options)
        return value.tolist(), mask.int().tolist(), sum(ng.events(reset=True).values())

    assert read(on_bad="fill", fill=7) == ([10, 7, 7, 30, 7], [1, 0, 0, 1, 0], 3)
    assert read(on_bad="clip") == ([10, 10, 30, 30, 10], [1, 0, 0, 1, 0], 3)
    assert read(on_bad="clip", padding_idx=-1) == ([10, 0, 30, 30, 10], [1, 0, 0, 1, 0], 2)
    assert read(on_bad="fill", padding_idx=2) == ([10, 0, 0, 0, 0], [1, 0, 0, 0, 0], 3)
    assert read(on_bad="fill", wrap_negative=True) == ([10, 30, 0, 30, 0], [1, 1, 0, 1, 0], 2)
    with pytest.warns(ng.NumguardWarning, match=r"index -1 at position \[1\]"):
        assert read(on_bad="warn") == ([10, 0, 0, 30, 0], [1, 0, 0, 1, 0], 3)
    with ng.strict(), pytest.raises(ng.IndexOutOfBoundsError):
        read(on_bad="clip")
    with pytest.raises(ng.IndexOutOfBoundsError):
        ng.safe_index_select(table[:0], 0, index, on_bad="clip")
    with pytest.raises(ng.IndexOutOfBoundsError):
        ng.safe_index_select(torch.ones(3, 0, device=device), 0, index)


def test_a_token_one_past_the_table(device):
    with pytest.raises(
        IndexError, match=r"index 8 at position \[1, 0\] is out of bounds for size 8"
    ) as caught:
        ng.safe_index(
            torch.ones(8, 4, device=device), torch.tensor([[1, 2], [8, 9]], device=device)
        )
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.value, error.position, error.size, error.count) == (8, (1, 0), 8, 2)


def test_the_error_names_the_axis(device):
    with pytest.raises(ng.IndexOutOfBoundsError, match=r"index 2 .* of index 1 .* size 2"):
        ng.safe_index(torch.ones(5, 2, device=device), [1, 4], [0, 2])


def test_padded_neighbours_are_filled_and_get_no_gradient(device):
    points = leaf([[1], [2], [3]], device)
    neighbours = ng.safe_index(points, torch.tensor([0, -1, -1], device=device), padding_idx=-1)
    neighbours.sum().backward()
    assert neighbours.tolist() == points.grad.tolist() == [[1], [0], [0]] and ng.events() == {}


def test_an_edge_into_the_next_graph_of_a_batch(device):
    edges, nodes = (
        torch.tensor([[0, 1, 0], [1, 3, 3]], device=device),
        torch.tensor([3, 3, 4], device=device),
    )
    with pytest.raises(ng.IndexOutOfBoundsError) as caught:
        ng.check_index(edges, nodes, name="edges")
    assert (caught.value.value, caught.value.position, caught.value.size, caught.value.count) == (
        3,
        (1, 1),
        3,
        1,
    )
    labels = torch.tensor([0, 255], dtype=torch.uint8, device=device)
    assert ng.check_index(labels, 10, ignore_index=255) is labels


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_write_that_raises_leaves_its_target_untouched(device, reduce):
    table = torch.full((5,), 2.0, device=device)
    index = torch.zeros(9000, dtype=torch.int64, device=device)
    index[-1], value = 5, 1.0 if reduce == "amin" else 3.0
    with pytest.raises(ng.IndexOutOfBoundsError):
        ng.safe_scatter_(table, 0, index, value, reduce=reduce)
    assert table.eq(2).all() and table._version == 0
    ng.safe_scatter_(table, 0, index, value, reduce=reduce, on_bad="clip")
    assert table.ne(2).tolist() == [True, False, False, False, True] and table._version > 0


def test_a_source_that_overlaps_its_target_is_read_first(device):
    table = torch.tensor([1, 2, 4], device=device)
    assert ng.safe_index_add_(table, 0, [1, 2], table[:2]).tolist() == [1, 3, 6]


def test_nan_wins_an_extreme(device):
    for reduce in ("amax", "amin"):
        table = ng.safe_scatter_(
            torch.tensor([0, NAN], device=device),
            0,
            [0, 0, 1],
            torch.tensor([NAN, 1, 1], device=device),
            reduce=reduce,
        )
        assert table.isnan().all()


def test_deterministic_mode_repeats_bit_for_bit(device):
    index, source = (
        torch.randint(-1, 4, (5000,), device=device),
        torch.randn(5000, 16, device=device),
    )
    torch.use_deterministic_algorithms(True)
    try:
        runs = [
            ng.safe_index_add_(torch.zeros(4, 16, device=device), 0, index, source, on_bad="drop")
            for _ in range(3)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    assert ng.events() == {("safe_index_add_", "out_of_bounds"): 3 * int((index < 0).sum())}


def test_zero_dimensional_tensors_follow_torch(device):
    number, vector, zero = (
        torch.tensor(5.0, device=device),
        torch.ones(3, device=device),
        torch.tensor(0, device=device),
    )
    for table, index in [(number, zero), (number, zero[None]), (vector, zero)]:
        assert torch.equal(ng.safe_index_select(table, 0, index), table.index_select(0, index))
        assert torch.equal(ng.safe_gather(table, 0, index), table.gather(0, index))
    assert ng.safe_index_add_(number.clone(), 0, zero, number) == 10


def test_bad_arguments():
    table, index = torch.zeros(4, 2), torch.tensor([0, 1])
    for call, error, words in [
        (lambda: ng.safe_index_select(table, 2, index), ValueError, "dim=2"),
        (lambda: ng.safe_index_select(table, 0, index.float()), TypeError, "to_index"),
        (lambda: ng.safe_index_select(table, 0, index[None]), ValueError, "one dimension"),
        (lambda: ng.safe_index_select(table.int(), 0, index, fill=0.5), ValueError, "fill=0.5"),
        (lambda: ng.safe_index_select(table, 0, index.to("meta")), ValueError, "index is on meta"),
        (lambda: ng.safe_index(table, True), TypeError, "not bool"),
        (lambda: ng.safe_index(table, index.bool()), TypeError, "not bool"),
        (lambda: ng.safe_index(table, index, index, index), ValueError, "3 indices"),
        (lambda: ng.safe_gather(table, 0, index), ValueError, "as many dimensions"),
        (
            lambda: ng.safe_index_add_(table, 0, index, torch.ones(3, 2)),
            ValueError,
            "source must have shape",
        ),
        (
            lambda: ng.safe_index_add_(table, 0, index, table[:2].double()),
            TypeError,
            "source is float64",
        ),
        (
            lambda: ng.safe_scatter_(table[0].expand(4, 2), 0, index[None], 1),
            ValueError,
            "share one place",
        ),
        (lambda: ng.safe_scatter_(table, 0, index[None], 1, on_bad="fill"), ValueError, "on_bad"),
        (
            lambda: ng.safe_scatter_(table.clone().requires_grad_(), 0, index[None], 1),
            RuntimeError,
            "leaf",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_to_index(device, dtype):
    x = torch.tensor([0.5, 2.75, -0.25, 3, NAN, INF, -7.5], dtype=dtype, device=device)
    assert ng.to_index(x, on_bad="fill", fill=-9).tolist() == [0, 2, -1, 3, -9, -9, -8]
    assert ng.to_index(x, 3, on_bad="clip").tolist() == [0, 2, 0, 2, 0, 2, 0]
    ng.events(reset=True)
    value, mask = ng.to_index(x, 3, on_bad="fill", return_mask=True)
    assert value.tolist() == [0, 2, -1, -1, -1, -1, -1] and torch.equal(mask, value >= 0)
    assert ng.events() == {("to_index", "nonfinite_input"): 2, ("to_index", "out_of_bounds"): 3}
    with pytest.raises(ng.IndexOutOfBoundsError) as caught:
        ng.to_index(x, 3)
    assert (caught.value.value, caught.value.position, caught.value.size, caught.value.count) == (
        -0.25,
        (2,),
        3,
        5,
    )
    assert ng.to_index(x[:2], (1, 2), on_bad="fill").tolist() == [0, -1]


def test_to_index_at_the_limits(device):
    x = torch.tensor([2.0**63, -(2.0**63), 2.0**24], device=device)
    assert ng.to_index(x, on_bad="fill").tolist() == [-1, -(2**63), 2**24]
    assert ng.to_index(x, 2**24 + 1, on_bad="fill").tolist() == [-1, -1, 2**24]
    assert ng.to_index(
        torch.tensor([2**60 + 1, -1], device=device), 2**61, on_bad="clip"
    ).tolist() == [2**60 + 1, 0]


@pytest.mark.large
@pytest.mark.not_on("reference")  # which needs several copies of this size
def test_a_table_of_more_than_2_to_the_31_elements(device):
    table = torch.empty(2**31 + 8, dtype=torch.uint8, device=device)
    index = torch.tensor([2**31 + 7, 2**31 + 8], device=device)
    ng.safe_scatter_(table, 0, index, 9, on_bad="drop")
    assert table[-1] == 9 and ng.safe_index(table, index, on_bad="fill").tolist() == [9, 0]


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_operands_that_reach_beyond_32_bits(gpu, shape):
    """Only their few elements are touched, so they take no memory."""

    def far_apart(values):
        strides = (2**30 + 8, 8) if shape[0] == 3 else (8, 2**30 + 8)
        memory = torch.empty(2**31 + 64, dtype=torch.uint8).view(values.dtype)
        return memory.as_strided(shape, [n // values.itemsize for n in strides]).copy_(values)

    table, source, index = torch.rand(shape), torch.rand(shape), torch.randint(3, shape)
    index[2, 0] = index[1, 2] = 9
    good = index < 9
    far_table, far_source, far_index = map(far_apart, (table, source, index))
    for dim in range(2):
        value = ng.safe_gather(far_table, dim, far_index, on_bad="fill", fill=7)
        assert torch.equal(value, torch.where(good, table.gather(dim, index * good), 7))
        ng.safe_scatter_(far_table, dim, far_index, far_source, "sum", on_bad="drop")
        torch.testing.assert_close(far_table, table.scatter_add(dim, index * good, source * good))
        far_table.copy_(table)
    assert sum(ng.events().values()) == 8
    mask = ng.safe_gather(table, 0, far_index, on_bad="fill", return_mask=True)[1]
    assert torch.equal(mask, good)
    with pytest.raises(IndexError, match=r"\[1, 2\]"):
        ng.safe_gather(far_table, 0, far_index)


@pytest.mark.parametrize("index_type", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("row", [(), (3,)])
@pytest.mark.each_isa
def test_a_bad_index_at_every_head_tail_and_block_edge(device, index_type, row):
    table = small_numbers((50, *row), torch.float32, device)
    for length in (1, 5, 257, 1024, 1027):
        index = torch.randint(50, (length,), device=device, dtype=index_type)
        index[[place for place in (2, 255, 256, 342, 1023, length - 1) if place < length]] = 50
        good = index < 50
        value = ng.safe_index_select(table, 0, index, on_bad="fill", fill=8)
        assert torch.equal(value[good], table[index[good]]) and value[~good].eq(8).all()
        sums = ng.safe_index_add_(table.clone(), 0, index, value, on_bad="drop")
        assert torch.equal(sums, table.index_add(0, index[good], value[good]))
        assert list(ng.events(reset=True).values()) == [(~good).sum()] * 2


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("count", [0, 1, 2, 13])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_product_of_complex_numbers(device, dim, count, include_self):
    table, source = (torch.randn(n, 3, dtype=torch.complex128) for n in (4, count + 1))
    index, expected = torch.randint(-1, 4, (count, 2)), table.clone()
    for column in range(2):
        for row in set(index[:, column].tolist()) - {-1}:
            product = source[:count, column][index[:, column] == row].prod()
            expected[row, column] = product * (table[row, column] if include_self else 1)
    table, index, source = (x.transpose(0, dim).to(device) for x in (table, index, source))
    ng.safe_scatter_(table, dim, index, source, "prod", include_self=include_self, on_bad="drop")
    torch.testing.assert_close(table.transpose(0, dim).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_sum_leaves_its_neighbours_bits_alone(device, dtype):
    table, index = torch.full((8,), -0.0, dtype=dtype, device=device), torch.tensor([2, 5])
    ng.safe_index_add_(table, 0, index.to(device), torch.ones(2, dtype=dtype, device=device))
    assert table.signbit().tolist() == [place not in (2, 5) for place in range(8)]


def test_a_uint8_mask_is_not_read_as_rows(device):
    x, mask = torch.arange(4.0, device=device), torch.tensor([1, 0, 1, 0], dtype=torch.uint8)
    for given in mask, mask.numpy():
        with pytest.raises(TypeError, match="torch reads as a mask"):
            ng.safe_index(x, given)
    assert ng.safe_index(x.cpu().numpy(), mask.numpy()).tolist() == [1, 0, 1, 0]  # as NumPy has it
