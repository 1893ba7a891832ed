import contextlib
import math

import pytest
import torch

import numguard as ng
from numguard._core import gateway

NAN, INF = math.nan, math.inf
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def random_bits(shape, dtype):
    """Every bit pattern is equally likely; zeros, infinities and limits are then mixed in."""
    count = math.prod(shape)
    values = torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    info = torch.finfo(dtype)
    special = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        2.0,
        -3.0,
        INF,
        -INF,
        NAN,
        info.max,
        -info.max,
        info.tiny,
        info.tiny * info.eps,
    ]
    chosen = torch.tensor(special, dtype=dtype)[torch.randint(len(special), (count,))]
    return torch.where(torch.rand(count) < 0.2, chosen, values).reshape(shape)


def every_value(dtype):
    half = 2 ** (8 * dtype.itemsize - 1)
    return torch.arange(-half, half).to(BITS[dtype.itemsize]).view(dtype)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_bytes = [
        each.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        for each in (actual, expected)
    ]
    assert torch.equal(*as_bytes)


def assert_within_ulps(actual, exact, ulps):
    """`exact` is float64."""
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        exact,
        rtol=ulps * info.eps,
        atol=ulps * info.tiny * info.eps,
    )


def layouts(tensor):
    """The same values in different memory: misaligned, with gaps, and transposed."""
    yield tensor
    yield tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    yield tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)
    yield tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 3)[..., 1:-2].copy_(tensor)
    backwards = tuple(reversed(range(tensor.ndim)))
    yield tensor.permute(backwards).contiguous().permute(backwards)


@contextlib.contextmanager
def kernel_log():
    """Gets the name of each op that reaches the extension, and then those of its kernels."""
    log = []
    gateway.call("log_kernels", True)
    try:
        yield log
    finally:
        log += gateway.call("log_kernels", False) or []


def leaf(values, device, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).to(device, copy=True).requires_grad_()


def assert_near(actual, expected, tolerance):
    """Relative to the largest expected number."""
    expected = torch.as_tensor(expected).detach().cpu().double()
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, rtol=0, atol=tolerance * (scale or 1)
    )


def reasons():
    """The counts since the last time, by reason."""
    return {reason: count for (_, reason), count in ng.events(reset=True).items()}


# Forward mode and the second order come from the reference formula on every back end, so the
# short run has them on one. See conftest.py.
checks_higher_orders = True


def check_derivatives(function, inputs, eps=1e-6, first_order_only=False):
    """First and second order, reverse and forward, batched and not."""
    tolerance = {"eps": eps, "nondet_tol": 1e-12, "fast_mode": True}
    higher = checks_higher_orders and not first_order_only
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=higher, check_batched_grad=True, **tolerance
    )
    if higher:
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **tolerance)
