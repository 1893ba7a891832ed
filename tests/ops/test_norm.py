import pytest
import torch

import numguard as ng
from tests.ops.support import (
    assert_same_bits,
    assert_within_ulps,
    check_derivatives,
    each_float,
    layouts,
    leaf,
    random_bits,
    reasons,
)


def unit(x, dim):
    return x / torch.linalg.vector_norm(x, dim=dim, keepdim=True)


@each_float
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((70, 3), -1),
        ((3, 2100), 0),
        ((9, 64), 1),
        ((5, 131), 1),
        ((2, 5000), 1),
        ((2, 20, 19), 1),
        ((4, 5, 6), (0, 2)),
        ((4, 5), None),
    ],
)
@pytest.mark.each_isa
def test_values_and_gradients_equal_torch(device, dtype, shape, dim):
    start = torch.randn(shape).to(device, dtype)
    wide = leaf(start, "cpu", torch.float64)
    eps = torch.finfo(dtype).eps
    for ours, theirs in ((ng.safe_norm, torch.linalg.vector_norm), (ng.safe_normalize, unit)):
        plain = theirs(wide, dim=dim)
        incoming = torch.randn(plain.shape).to(dtype)
        (expected,) = torch.autograd.grad(plain, wide, incoming.double())
        for x in layouts(start):
            value = ours(x := x.detach().requires_grad_(), dim=dim)
            assert_within_ulps(value, plain.detach(), 8)
            (gradient,) = torch.autograd.grad(value, x, incoming.to(device))
            torch.testing.assert_close(
                gradient.cpu().double(),
                expected,
                rtol=8 * eps,
                atol=8 * eps * expected.abs().max().item(),
            )


@each_float
@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.each_isa
def test_random_bits(device, dtype, width):
    values = random_bits((600, width), dtype)
    values[::3] = values[::3].nan_to_num()
    values[1::50] = 0
    values[2::50] = (
        torch.finfo(dtype).tiny
        * torch.finfo(dtype).eps
        * torch.randint(1, 9, (12, width), dtype=torch.float64)
    )
    finite = values.isfinite().all(1, keepdim=True)
    wide = torch.where(finite, values.double(), 0)
    peak = wide.abs().amax(1, keepdim=True)
    length = (wide / peak).norm(dim=1, keepdim=True)
    x = leaf(values, device, dtype)
    norm, (direction, mask) = ng.safe_norm(x, keepdim=True), ng.safe_normalize(x, return_mask=True)
    assert_within_ulps(norm, (length * peak).nan_to_num(0).clamp(max=torch.finfo(dtype).max), 4)
    torch.testing.assert_close(
        direction.cpu().double(),
        (wide / peak / length).nan_to_num(0),
        rtol=0,
        atol=4 * torch.finfo(dtype).eps,
    )
    assert torch.equal(mask.cpu(), peak[:, 0] > 0)
    assert ng.events()["safe_normalize", "nonfinite_input"] == (~finite).sum()
    for value in (norm, direction):
        (gradient,) = torch.autograd.grad(
            value, x, random_bits(value.shape, dtype).nan_to_num().to(device)
        )
        assert gradient[~mask].eq(0).all()
        assert not gradient.isnan().any() if dtype is torch.float16 else gradient.isfinite().all()


@each_float
@pytest.mark.parametrize(
    ("op", "reason"), [(ng.safe_norm, "domain"), (ng.safe_normalize, "zero_denominator")]
)
def test_a_zero_vector_is_zero_to_second_order(device, dtype, op, reason):
    x = leaf([0, 0, 0, 0], device, dtype)
    value = op(x)
    (first,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad((first - 1).square().sum(), x)
    assert value.eq(0).all() and first.eq(0).all() and second.eq(0).all()
    assert ng.events() == {(op.__name__, reason): 1}


@pytest.mark.parametrize("op", [ng.safe_norm, ng.safe_normalize])
def test_derivatives(device, op):
    check_derivatives(op, [leaf(torch.randn(3, 4), device, torch.float64)])


def test_empty_and_scalar_inputs(device):
    assert ng.safe_norm(torch.ones(2, 0, device=device)).tolist() == [0, 0]
    assert ng.safe_normalize(torch.ones(0, 3, device=device)).shape == (0, 3)
    assert (
        ng.safe_norm(torch.tensor(-3.0, device=device)),
        ng.safe_normalize(torch.tensor(-3.0, device=device)),
    ) == (3, -1)
    with pytest.raises(ValueError, match="dim=2"):
        ng.safe_norm(torch.ones(2, 2), dim=2)


def test_a_small_entry_beside_a_huge_one_keeps_its_digits(device):
    x = torch.tensor([1e20, 1e-17], device=device)
    assert_within_ulps(ng.safe_normalize(x), unit(x.cpu().double(), 0), 2)


@pytest.mark.parametrize(("shape", "dim"), [((2, 50_001), 1), ((20_000, 5), 0)])
def test_few_long_vectors_that_are_zero_tiny_huge_or_bad(device, shape, dim):
    for factor in (1, 0, 1e-30, 1e30, torch.nan):
        start = torch.randn(shape)
        start.movedim(dim, -1)[1] *= factor
        x, wide = leaf(start, device), leaf(start.nan_to_num(), "cpu", torch.float64)
        for ours, theirs in ((ng.safe_norm, torch.linalg.vector_norm), (ng.safe_normalize, unit)):
            value, plain = ours(x, dim=dim), theirs(wide, dim=dim)
            assert_within_ulps(value, plain.detach().nan_to_num(), 8)
            assert sum(ng.events(reset=True).values()) == (not factor > 0)
            gradient, expected = (
                torch.autograd.grad(y.sum(), z)[0].cpu().double().nan_to_num()
                for y, z in ((value, x), (plain, wide))
            )
            scale = expected.abs().amax(dim, keepdim=True) + 1e-300
            torch.testing.assert_close(gradient / scale, expected / scale, rtol=0, atol=1e-5)


def test_a_direction_below_order_zero_can_overflow(device):
    x = leaf([[6e4, -6e4, 1e-3], [1, 2, 4]], device, torch.float16)
    value, mask = ng.safe_normalize(x, p=-1, return_mask=True)
    assert value.tolist() == [[65504, -65504, 1], [1.75, 3.5, 7]] and mask.tolist() == [False, True]
    assert ng.events() == {("safe_normalize", "overflow"): 1}
    assert not torch.autograd.grad(value.sum(), x)[0].isnan().any()


@each_float
@pytest.mark.parametrize("op", ["normalize", "softmax"])
@pytest.mark.parametrize("shape", [(2, 7, 301), (1, 130, 83)], ids=str)
@pytest.mark.each_isa
@pytest.mark.each_value_once
def test_an_images_pixels_equal_the_same_vectors_as_rows(device, dtype, op, shape):
    image = torch.randn(shape).to(device, dtype)
    image[0, 3, 40], image[-1, :, 70] = torch.nan, 0
    incoming = torch.randn(shape).to(image).mT.contiguous().mT
    results = []
    for x in image, image.mT.contiguous().mT:
        value, mask = getattr(ng, f"safe_{op}")(x.requires_grad_(), dim=1, return_mask=True)
        gradients = [
            torch.autograd.grad(value, x, each, retain_graph=True)[0]
            for each in (incoming, incoming.contiguous())
        ]
        results.append([value, mask, *gradients, ng.events(reset=True)])
    assert results[0].pop() == results[1].pop()
    torch.testing.assert_close(*results, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(600, 5), (40, 197), (20, 72), (2, 21, 264), (3, 5003), (1, 33_001), (1, 1030, 33)]
)
def test_only_the_gradients_that_overflow_are_repaired(device, dtype, shape):
    """Where the input is 0, the gradient is the incoming one over the norm."""
    start = (torch.rand(shape) + 1) * 1e-10 * (torch.rand(shape) < 0.9)
    start[:, 0] = start[:, -1] = 0
    start[:, 1] = 1e-10
    too_large = start == 0
    incoming = torch.where(too_large, -1e35, torch.randn(shape)).to(device, dtype)
    x = leaf(start, device, dtype)
    value = ng.safe_normalize(x, dim=1)
    (found,) = torch.autograd.grad(value, x, incoming, retain_graph=True)
    assert reasons() == {"saturated_gradient": too_large.sum()}
    (calm,) = torch.autograd.grad(value, x, incoming.masked_fill(too_large.to(device), 0))
    assert found.equal(calm.masked_fill(too_large.to(device), torch.finfo(dtype).min))


@pytest.mark.parametrize("width", [6, 72, 5000])
def test_a_direction_is_rounded_as_a_division_is(device, backend, width):
    x = torch.randn(30, width, device=device).mul(3).round()  # whose squares add up exactly
    x[:, 0] = 1
    plain = x / x.double().square().sum(1, keepdim=True).sqrt().float()
    if backend == "reference":  # torch's own root, which may be off in the last place
        assert_within_ulps(ng.safe_normalize(x), plain.cpu().double(), 2)
    else:
        assert_same_bits(ng.safe_normalize(x), plain)  # the sign of each zero too


def test_a_tiny_vector_under_a_huge_eps(device):
    x = torch.full((2, 6), 1e-30, device=device)
    assert ng.safe_normalize(x, eps=1e30).eq(0).all()
