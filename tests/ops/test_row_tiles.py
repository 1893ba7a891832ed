"""The ops along one dimension, at the edges of the tiles and packets in which a GPU takes rows."""

import re

import pytest
import torch
from torch.nn import functional

import numguard as ng
from tests.ops.support import NAN, assert_near, layouts, leaf, reasons

OPS = {
    "softmax": (ng.safe_softmax, torch.softmax),
    "logsumexp": (ng.safe_logsumexp, torch.logsumexp),
    "mean": (ng.safe_mean, torch.mean),
    "std": (ng.safe_std, torch.std),
    "norm": (ng.safe_norm, torch.linalg.vector_norm),
    "normalize": (ng.safe_normalize, functional.normalize),
}
pytestmark = [
    pytest.mark.parametrize("name", OPS),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
]


def check(name, x):
    """Along dimension 1: healthy, and then with a NaN at each end of the last row in turn."""
    ours, theirs = OPS[name]
    exact = theirs(wide := leaf(x.detach(), "cpu", torch.float64), dim=1)
    incoming = torch.randn(exact.shape).to(x.dtype)
    (gradient,) = torch.autograd.grad(exact, wide, incoming.double())
    tolerance = torch.finfo(x.dtype).eps * (2 if x.dtype.itemsize == 2 else 32)
    value = ours(x := x.detach().requires_grad_(), dim=1, on_bad="raise")
    assert_near(value, exact, tolerance)
    assert_near(torch.autograd.grad(value, x, incoming.to(x.device))[0], gradient, tolerance)
    x, last = x.detach(), [size - 1 for size in x[:, 0].shape]
    for end in 0, -1:
        place = (-1, end, *[-1] * (x.ndim - 2))
        kept, x[place] = x[place].clone(), NAN
        value, mask = ours(x, dim=1, return_mask=True)
        assert torch.equal(mask, x.isfinite().all(1)) and value.isfinite().all()
        assert reasons() == {"nonfinite_input": 1}
        with pytest.raises(ng.NonFiniteError, match=re.escape(f"first at {last}")):
            ours(x, dim=1, on_bad="raise")
        x[place] = kept


@pytest.mark.parametrize(
    "shape", [(2049, 3), (513, 7), (257, 15), (300, 31), (2, 3, 1032), (3, 15, 257)], ids=str
)
def test_short_rows_fill_a_tile_and_begin_another(device, name, dtype, shape):
    for x in layouts(torch.randn(shape).to(device, dtype)):
        check(name, x)


def test_short_rows_in_runs_with_gaps(device, name, dtype):
    check(name, torch.randn(3, 604, 5).to(device, dtype)[:, 1:-2].mT)


@pytest.mark.parametrize("shape", [(8, 4097), (8, 16_391), (2, 65_535)], ids=str)
def test_long_rows_that_begin_inside_a_packet(device, name, dtype, shape):
    x = torch.randn(shape)
    x[:, :8] += 5  # so that no end of a row can go missing unseen
    x[:, -8:] += 5
    check(name, x.to(device, dtype))


@pytest.mark.parametrize(
    "shape",
    [(70, 197), (9, 577), (3, 4095), (2, 21, 264), (2, 150, 40), (1, 512, 24), (1, 2, 4104)],
    ids=str,
)
@pytest.mark.each_value_once
def test_a_group_of_threads_shares_each_row_of_a_tile(device, name, dtype, shape):
    for x in layouts(torch.randn(shape).to(device, dtype)):
        check(name, x)


@pytest.mark.parametrize("shape", [(2, 1030, 33), (5, 16, 6)], ids=str)
@pytest.mark.each_value_once
def test_rows_across_memory_that_fit_no_tile(device, name, dtype, shape):
    check(name, torch.randn(shape).to(device, dtype))


# Each is one kernel's, or one of its layouts.
EVERY_PATH = [(600, 5), (40, 197), (20, 72), (2, 21, 264), (3, 5003), (1, 33_001), (1, 1030, 33)]


@pytest.mark.parametrize("shape", EVERY_PATH, ids=str)
@pytest.mark.each_value_once
def test_one_gradient_for_every_element(device, name, dtype, shape):
    x = leaf(torch.randn(shape), device, dtype)
    value = OPS[name][0](x, dim=1)
    one = torch.tensor(0.5, device=device, dtype=dtype).expand_as(value)
    (found,) = torch.autograd.grad(value, x, one, retain_graph=True)
    (expected,) = torch.autograd.grad(value, x, one.contiguous())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", EVERY_PATH, ids=str)
@pytest.mark.each_value_once
def test_a_bad_row_leaves_its_neighbours_alone(device, name, dtype, shape):
    ours = OPS[name][0]
    x = torch.randn(shape[0] + 2, *shape[1:]).to(device, dtype)
    healthy = ours(x, dim=1)
    x[1] = NAN
    value = ours(x := x.requires_grad_(), dim=1)
    assert reasons() == {"nonfinite_input": x[1, 0].numel()}
    assert value[1].eq(0).all() and value[0].equal(healthy[0]) and value[2:].equal(healthy[2:])
    assert torch.autograd.grad(value, x, torch.randn_like(value))[0][1].eq(0).all()
