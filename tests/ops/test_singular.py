import math

import pytest
import torch

import numguard as ng
from tests.ops.support import (
    INF,
    NAN,
    assert_within_ulps,
    check_derivatives,
    each_float,
    every_value,
    layouts,
    leaf,
    random_bits,
)

UNARY = ["sqrt", "log", "acos", "asin"]


def exact_unary(name, x, dtype):
    """The value in float64, and where the op is smooth."""
    smooth = x.isfinite() & (x > 0 if name in ("sqrt", "log") else x.abs() < 1)
    info = torch.finfo(dtype)
    lowest, highest = {"sqrt": (0, INF), "log": (info.tiny * info.eps, INF)}.get(name, (-1, 1))
    return torch.where(x.isfinite(), getattr(torch, name)(x.clamp(lowest, highest)), 0), smooth


@each_float
@pytest.mark.parametrize("name", UNARY)
@pytest.mark.each_isa
def test_unary_ops_on_every_16_bit_value_and_on_random_bits(device, dtype, name):
    near_one = torch.rand(8000, dtype=dtype) * 2.5 - 1.1
    values = (
        every_value(dtype)
        if dtype.itemsize == 2
        else torch.cat([random_bits((8000,), dtype), near_one])
    )
    x, wide = leaf(values, device, dtype), leaf(values, "cpu", torch.float64)
    value = getattr(ng, f"safe_{name}")(x)
    exact, smooth = exact_unary(name, wide.detach(), dtype)
    assert_within_ulps(value, exact, 0.51 if dtype.itemsize == 2 else 2)
    assert ng.events() == {
        (f"safe_{name}", "nonfinite_input"): int((~values.isfinite()).sum()),
        (f"safe_{name}", "domain"): int((values.isfinite() & ~smooth).sum()),
    }
    value.backward(torch.ones_like(value))
    getattr(torch, name)(wide).sum().backward()
    slope = torch.where(smooth, wide.grad, 0)
    limit = torch.finfo(dtype).max
    slope = slope.half().double() if dtype is torch.float16 else slope.clamp(-limit, limit)
    # torch's own 1 - x * x loses digits next to the ends.
    sharp = (
        (values.abs() < 0.9)
        | (values.abs() >= 1)
        | (dtype.itemsize == 2)
        | (name in ("sqrt", "log"))
    )
    assert_within_ulps(x.grad.cpu()[sharp], slope[sharp], 4)


@pytest.mark.parametrize(
    ("name", "edge"), [("sqrt", 0.0), ("acos", 1.0), ("asin", -1.0), ("norm", 0.0)]
)
def test_a_boundary_is_an_event_only_when_a_gradient_is_required(device, name, edge):
    op, x = getattr(ng, f"safe_{name}"), leaf([edge], device)
    with torch.no_grad():
        assert op(x, on_bad="raise", return_mask=True)[1].all()
    assert ng.events() == {}
    op(x).sum().backward()
    assert x.grad == 0 and ng.events() == {(f"safe_{name}", "domain"): 1}


@each_float
@pytest.mark.parametrize("name", ["pow", "atan2"])
@pytest.mark.each_isa
def test_binary_ops_on_random_bits(device, dtype, name):
    pairs = torch.cat(
        [
            random_bits((2, 6000), dtype),
            (torch.randn(2, 6000) * 4).to(dtype),
            (torch.randn(2, 500) * 3).round().to(dtype),
        ],
        1,
    )
    a, b = leaf(pairs[0], device, dtype), leaf(pairs[1], device, dtype)
    exact = getattr(torch, name)(*pairs.double())
    keep = exact.to(dtype).isfinite() & ((name == "pow") | (pairs != 0).any(0))
    value = getattr(ng, f"safe_{name}")(a, b)
    overflows = exact.to(dtype).isinf() & (pairs[0] != 0)
    other = torch.where(overflows, exact.sign() * torch.finfo(dtype).max, 0)
    assert_within_ulps(value, torch.where(keep, exact, other), 0.51 if dtype.itemsize == 2 else 2)
    value.backward(random_bits(value.shape, dtype).nan_to_num().to(device))
    for gradient in (a.grad.cpu(), b.grad.cpu()):
        assert gradient[~keep].eq(0).all()
        assert not gradient.isnan().any() if dtype is torch.float16 else gradient.isfinite().all()


@pytest.mark.parametrize("exponent", [2, 3, 1, 0, -1, -2, 0.5, -0.5, 0.4, 4, 1.5])
def test_pow_with_a_number_equals_torch(device, exponent):
    x, wide = (
        leaf([-2.5, -1, 0, 0.3, 1, 7], device, dtype) for dtype in (torch.float32, torch.float64)
    )
    value, plain = ng.safe_pow(x, exponent), wide**exponent
    torch.testing.assert_close(value, plain.nan_to_num(0, 0, 0).float())
    (value.sum() + plain.sum()).backward()
    torch.testing.assert_close(x.grad, wide.grad.nan_to_num(0, 0, 0).float())


def test_pow_zeroes_only_the_undefined_partial(device):
    base, exponent = leaf([-2, 0, 0], device), leaf([3, 0.4, 1], device)
    value = ng.safe_pow(base, exponent)
    value.sum().backward()
    assert (value.tolist(), base.grad.tolist(), exponent.grad.tolist()) == (
        [-8, 0, 0],
        [12, 0, 1],
        [0, 0, 0],
    )
    assert ng.events() == {("safe_pow", "domain"): 2}


def test_pow_in_the_unused_branch_of_where(device):
    x = leaf([0.0], device)
    torch.where(x > 0.003, ng.safe_pow(x, 0.4), 12.92 * x).backward()
    assert x.grad.item() == pytest.approx(12.92)


def test_integer_powers_stay_integers():
    assert torch.equal(ng.safe_pow(torch.arange(4), 2), torch.arange(4) ** 2)


def test_atan2_of_tiny_huge_and_singular_points(device):
    y, x = leaf([1e-30, 1e30, 0, 0, 1, NAN], device), leaf([1e-30, 1e30, 0, -0.0, -INF, 1], device)
    value, mask = ng.safe_atan2(y, x, return_mask=True)
    value.sum().backward()
    assert value.tolist() == pytest.approx(
        [math.pi / 4, math.pi / 4, 0, 0, math.pi, 0], rel=1e-6, abs=0
    )
    assert y.grad.tolist() == pytest.approx([5e29, 5e-31, 0, 0, 0, 0], rel=1e-6, abs=0)
    assert mask.tolist() == [True, True, True, False, True, False]


@pytest.mark.parametrize("name", [*UNARY, "pow", "atan2"])
def test_derivatives(device, name):
    inputs = [
        leaf(torch.rand(5) * 0.8 + 0.1, device, torch.float64)
        for _ in range(1 if name in UNARY else 2)
    ]
    check_derivatives(getattr(ng, f"safe_{name}"), inputs)


def test_derivatives_of_a_negative_base(device):
    check_derivatives(
        lambda x: ng.safe_pow(x, 3) + ng.safe_pow(x, 1) + ng.safe_pow(x, 2),
        [leaf([-2, 0, 1], device, torch.float64)],
    )


@pytest.mark.parametrize(("base", "exponent"), [(1.18e-38, -0.01844), (1e-44, 0.11), (1e-39, 1e-3)])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_slope_that_fits_is_not_saturated(device, base, exponent, as_tensor):
    x, y = leaf([base], device), torch.tensor([exponent], device=device)
    wide = leaf(x.detach(), "cpu", torch.float64)
    (ng.safe_pow(x, y if as_tensor else y.item()).sum() + (wide ** y.item()).sum()).backward()
    torch.testing.assert_close(x.grad.cpu().double(), wide.grad, rtol=1e-5, atol=0)
    assert ng.events() == {}


@pytest.mark.parametrize("exponent", [0.4, 2.2, -1.7, 15.9, 1e-3])
@pytest.mark.each_isa
def test_common_powers_are_good_to_an_ulp_or_so(device, exponent):
    x = torch.cat(
        [torch.rand(6000) * 2, torch.randn(6000).mul(70 / max(abs(exponent), 1) / 4).exp()]
    ).to(device)
    exact = x.cpu().double() ** torch.tensor(exponent).item()
    assert_within_ulps(
        ng.safe_pow(x, exponent), torch.where(exact.float().isfinite(), exact, 0), 1.5
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("exponent", [0.4, -1.7, 5, 15.9])
def test_powers_of_every_16_bit_value_depend_on_no_neighbour(device, dtype, exponent):
    x = every_value(dtype)
    exact = x.double() ** torch.tensor(exponent, dtype=dtype).item()
    fits = exact.to(dtype).isfinite()
    value = ng.safe_pow(x.to(device), exponent).cpu()
    assert_within_ulps(value[fits], exact[fits], 0.51)
    order = torch.randperm(len(x))[:9000]
    for shuffled in layouts(x[order].view(90, 100).to(device)):
        assert torch.equal(ng.safe_pow(shuffled, exponent).cpu().flatten(), value[order])
