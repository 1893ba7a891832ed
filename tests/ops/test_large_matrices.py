"""On a GPU a matrix has a warp, a block or, from about 128 x 128, many blocks."""

import pytest
import torch
from torch import linalg

import numguard as ng
from tests.ops.support import INF, NAN, assert_near, layouts, leaf, reasons

DOUBLE = torch.float64
each_size = pytest.mark.parametrize("size", [9, 33, 131])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)


def definite(size, dtype):
    x = torch.randn(size, size, dtype=DOUBLE)
    return (x @ x.T / size + torch.eye(size)).to(dtype)


def solve(x, **options):
    return ng.safe_solve(x, x.new_ones(x.shape[-1], 3), **options)


@each_size
@each_dtype
@pytest.mark.parametrize("op", [ng.safe_inv, solve, ng.safe_eigh, ng.safe_svd])
@pytest.mark.each_value_once
def test_one_bad_number_fills_its_whole_matrix_and_counts_once(device, op, size, dtype):
    places = [(0, 0), (size // 2, 1), (size - 1, 0), (size - 1, size - 1)]
    start = definite(size, dtype).repeat(len(places) + 1, 1, 1)
    for item, place in enumerate(places, 1):
        start[item][place] = NAN
    for x in layouts(start.to(device)):
        value, mask = op(x, return_mask=True)
        assert mask.tolist() == [True] + [False] * len(places)
        assert reasons() == {"nonfinite_input": len(places)}
        for part in value if isinstance(value, tuple) else [value]:
            assert part[1:].eq(0).all() and part[0].ne(0).all()


@each_size
@pytest.mark.parametrize("triangle", ["L", "U"])
def test_the_other_triangle_is_not_read(device, size, triangle):
    start = definite(size, torch.float32)
    unread = torch.ones(size, size, dtype=torch.bool).triu(1)
    start[unread if triangle == "L" else unread.T] = INF
    for x in start, start.T.contiguous().T:
        ng.safe_eigh(x.to(device), triangle, on_bad="raise")


@pytest.mark.parametrize("size", [9, 33, 131, 270])
@each_dtype
@pytest.mark.each_value_once
def test_a_large_matrix_is_singular_to_working_precision(device, size, dtype):
    left, right = linalg.qr(torch.randn(2, size, size, dtype=DOUBLE))[0]
    values = torch.ones(3, size, dtype=DOUBLE)
    values[1, -1], values[2, -1] = 1e4 * torch.finfo(dtype).eps, 0
    x = (left * values[:, None] @ right).to(dtype)
    # A pivot in the middle is lost, and those after it are sound.
    half = size // 2
    split = torch.eye(size, dtype=dtype)
    split[:half, :half] = (left[:half, : half - 1] @ right[: half - 1, :half]).to(dtype)
    x = torch.cat([x, split[None]]).to(device)
    for op in ng.safe_inv, solve:
        assert op(x, return_mask=True)[1].tolist() == [True, True, False, False]
        assert reasons() == {"zero_denominator": 2}


@each_size
def test_a_gradient_saturates_unless_its_matrix_took_a_nan(device, size):
    x = leaf(torch.eye(size).repeat(4, 1, 1) * 2**-20, device)
    with torch.no_grad():
        x[3, 1, 2] = NAN
    incoming = torch.ones(4, size, size)
    incoming[1:, -1, -1], incoming[2, 0, 0] = 1e30, NAN
    ng.safe_inv(x).backward(incoming.to(device))
    expected = torch.full((2, size, size), -(2.0**40))
    expected[1, -1, -1] = torch.finfo().min
    assert torch.equal(x.grad[:2].cpu(), expected) and x.grad[3].eq(0).all()
    assert x.grad[2, 0, 0].isnan() and not x.grad[2, -1, -1].isfinite()
    assert reasons() == {"nonfinite_input": 1, "saturated_gradient": 1}


@pytest.mark.parametrize("shape", [(2, 33, 33), (131, 140), (3, 70, 37)])
def test_gradients_of_the_vectors_are_torchs(device, shape):
    x = leaf(torch.randn(shape), device, DOUBLE)
    ours, theirs = ng.safe_svd(x, False, on_bad="raise"), linalg.svd(x, False)
    weights = [torch.randn_like(part) for part in theirs]
    assert_near(*[torch.autograd.grad(each, x, weights)[0] for each in (ours, theirs)], 1e-9)


@pytest.mark.parametrize("place", [0, 129])
def test_a_tie_anywhere_counts_once(device, place):
    values = torch.arange(1.0, 132)
    values[place + 1] = values[place]
    ng.safe_eigh(leaf(values.diag(), device))
    assert reasons() == {"domain": 1}
