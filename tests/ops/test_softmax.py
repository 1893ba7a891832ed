import numpy as np
import pytest
import torch

import numguard as ng
from tests.ops.support import (
    INF,
    NAN,
    assert_same_bits,
    assert_within_ulps,
    check_derivatives,
    each_float,
    layouts,
    leaf,
    random_bits,
    reasons,
)


@each_float
def test_masks_are_no_event_and_bad_rows_are_zero(device, dtype):
    x = leaf([[1, -INF, 2], [-INF, -INF, -INF], [1, 2, NAN], [1, INF, 2]], device, dtype)
    plain = x[:1].softmax(1)
    if device.type == "cuda":  # torch divides there, where its CPU kernel and ours multiply
        weights = (x[:1].to(torch.promote_types(dtype, torch.float32)) - 2).exp()
        plain = (weights * weights.sum().reciprocal()).to(dtype)
    assert_same_bits(ng.safe_softmax(x[:1], 1, on_bad="raise"), plain)
    value, mask = ng.safe_softmax(x.t(), 0, overflow="fill", return_mask=True)
    assert mask.tolist() == [True, False, False, False] and value[:, 1:].eq(0).all()
    assert ng.events() == {
        ("safe_softmax", "zero_denominator"): 1,
        ("safe_softmax", "nonfinite_input"): 2,
    }
    incoming = torch.randn_like(value)
    incoming[:, 1] = NAN
    (gradient,) = torch.autograd.grad(value, x, incoming)
    (expected,) = torch.autograd.grad(x[0].softmax(0), x, incoming[:, 0])
    torch.testing.assert_close(gradient, expected)


@pytest.mark.each_isa
def test_random_bits_stay_finite(device):
    x = leaf(random_bits((500, 3), torch.float32), device)
    value = ng.safe_softmax(x, -1)
    value.backward(random_bits((500, 3), torch.float32).nan_to_num().to(device))
    assert value.isfinite().all() and x.grad.isfinite().all()


def test_derivatives(device):
    check_derivatives(
        lambda x: ng.safe_softmax(x, 0), [leaf(torch.randn(3, 4), device, torch.float64)]
    )


def exact_gradient(x, incoming, dim):
    """In extended precision, since torch's own float64 is off by 20 ulps in a long row."""
    x, incoming = (each.double().numpy().astype(np.longdouble) for each in (x, incoming))
    weights = np.exp(x - x.max(dim, keepdims=True))
    weights /= weights.sum(dim, keepdims=True)
    gradient = weights * (incoming - (weights * incoming).sum(dim, keepdims=True))
    return torch.from_numpy(gradient.astype(np.float64))


@each_float
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1100, 3), 1),
        ((37, 10), 1),
        ((9, 197), 1),
        ((3, 4096), 1),
        ((2, 9001), 1),
        ((1, 70_000), 1),
        ((2, 300, 35), 1),
        ((2, 7, 40), 1),
    ],
)
@pytest.mark.each_isa
def test_values_and_gradients_equal_torch(device, backend, dtype, shape, dim):
    start = (torch.randn(shape) * 5).masked_fill(torch.rand(shape) < 0.1, -INF).to(dtype)
    start.select(dim, 0).zero_()
    incoming = torch.randn(shape).to(dtype)
    plain, expected = start.double().softmax(dim), exact_gradient(start, incoming, dim)
    slack = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 16)
    for x in layouts(start.to(device)):
        value = ng.safe_softmax(x := x.detach().requires_grad_(), dim)
        if backend == "reference":  # torch's own op, whose sum drifts further in a long row
            assert torch.equal(value, x.softmax(dim))
            (expected,) = torch.autograd.grad(x.softmax(dim), x, incoming)
            expected = expected.double()
        else:
            assert_within_ulps(value, plain, 1 if dtype.itemsize == 2 else 24)
        (gradient,) = torch.autograd.grad(value, x, incoming.to(device))
        torch.testing.assert_close(
            gradient.cpu().double(), expected, rtol=slack, atol=slack * expected.abs().max().item()
        )
    assert ng.events() == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.each_isa
def test_the_exponential_holds_down_to_the_subnormals(device, dtype):
    scores = torch.linspace(-110 if dtype is torch.float32 else -750, 0, 3000, dtype=dtype)
    x = torch.stack([scores, torch.zeros_like(scores)], 1)
    assert_within_ulps(ng.safe_softmax(x.to(device), 1), x.double().softmax(1), 3)


def test_many_rows_that_outgrow_the_cache(device):
    """A GPU walks these both ways. Fewer it would split into short pieces."""
    x = torch.randn(257, 8195)
    assert_within_ulps(ng.safe_softmax(x.to(device), 1), x.double().softmax(1), 24)


@pytest.mark.parametrize("length", [9001, 40_001])
@pytest.mark.parametrize("rise", [0.9, 60, -60, 1e30])
def test_long_rows_whose_peak_keeps_moving(device, length, rise):
    """A GPU finds the peak and the total in one pass, and splits the longer rows."""
    x = torch.linspace(0, rise, length).mul(256).round().div(256).repeat(2, 1)
    x[1, : length // 2] = -INF
    assert_within_ulps(ng.safe_softmax(x.to(device), 1), x.double().softmax(1), 24)
    assert_within_ulps(ng.safe_logsumexp(x[0].to(device), 0), x[0].double().logsumexp(0), 4)


@pytest.mark.parametrize("length", [9001, 40_001])
def test_long_rows_that_are_masked_or_infinite(device, length):
    x = torch.full((4, length), -INF)
    x[1, -2:] = torch.finfo(x.dtype).min
    x[2, [5, -1]] = INF
    x[3, [5, -1]] = torch.tensor([INF, NAN])
    expected = torch.zeros_like(x)
    expected[1, -2:] = expected[2, [5, -1]] = 0.5
    assert ng.safe_softmax(x.to(device), 1).cpu().equal(expected)
    assert reasons() == {"zero_denominator": 1, "nonfinite_input": 2}
