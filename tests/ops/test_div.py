import itertools

import pytest
import torch

import numguard as ng
from tests.mock_gpu.journal import IS_MOCK
from tests.ops.support import (
    FLOATS,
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
@pytest.mark.each_isa
def test_random_bits_equal_torch_or_are_filled_and_counted(device, dtype):
    a, b = random_bits((61, 150), dtype).to(device), random_bits((61, 150), dtype).to(device)
    plain = a / b
    good, finite = plain.isfinite(), a.isfinite() & b.isfinite()
    for x, y in zip(layouts(a), reversed(list(layouts(b))), strict=True):
        value, mask = ng.safe_div(x, y, fill=7, overflow="fill", return_mask=True)
        assert_same_bits(value, torch.where(good, plain, 7))
        assert torch.equal(mask, good)
    ng.events(reset=True)
    assert_same_bits(ng.safe_div(a, b), torch.where(b != 0, plain.nan_to_num(0.0), 0))
    assert ng.events() == {
        ("safe_div", "nonfinite_input"): int((~good & ~finite).sum()),
        ("safe_div", "zero_denominator"): int((finite & (b == 0)).sum()),
        ("safe_div", "overflow"): int((~good & finite & (b != 0)).sum()),
    }


@each_float
@pytest.mark.each_isa
def test_a_zero_at_every_head_tail_and_tile_edge(device, dtype):
    for length in (1, 7, 8, 9, 16, 17, 511, 512, 513, 2047, 2048, 2049, 40_003):
        a, b = torch.ones(2, length, dtype=dtype, device=device)
        edges = [
            place for edge in (0, 8, 512, 1024, 2048, 20_032, length) for place in (edge - 1, edge)
        ]
        b[[place for place in edges if 0 <= place < length]] = 0
        value, mask = ng.safe_div(a.clone(), b.clone(), return_mask=True)
        assert torch.equal(value, b) and torch.equal(mask, b == 1)
        assert ng.events(reset=True) == {("safe_div", "zero_denominator"): int((b == 0).sum())}


@pytest.mark.parametrize(
    "shapes",
    [
        ((300, 3), (300, 1)),
        ((5, 1, 200), (7, 1)),
        ((), (9,)),
        ((9,), ()),
        ((), ()),
        ((0, 3), (3,)),
        ((2,) * 10, (2, 1) * 5),
    ],
)
@pytest.mark.each_isa
def test_broadcasting(device, shapes):
    a, b = (leaf(torch.rand(shape) + 0.5, device) for shape in shapes)
    value, plain = ng.safe_div(a, b), a / b
    assert_same_bits(value, plain)
    incoming = torch.randn_like(plain)
    torch.testing.assert_close(
        torch.autograd.grad(value, (a, b), incoming),
        torch.autograd.grad(plain, (a, b), incoming),
        rtol=1e-4,
        atol=1e-5,
    )


def test_promotion_is_torchs(device):
    dtypes = [*FLOATS, torch.int64, torch.uint8]
    operands = [
        (torch.rand(shape) * 200 + 1).to(device, dtype) for dtype in dtypes for shape in [(), (20,)]
    ]
    for a, b in itertools.product([*operands, 3, 0.1, True], repeat=2):
        # The mock's torch has the CPU's formula for a single denominator, and CUDA's is another.
        differs = IS_MOCK and device.type == "cuda" and getattr(b, "ndim", 0) == 0
        compare = torch.testing.assert_close if differs else assert_same_bits
        compare(ng.safe_div(a, b), torch.div(a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("other", [(700, 6), (700, 1), (6,)], ids=str)
def test_16_bits_beside_float32_are_widened_first(device, dtype, other):
    def results(a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        value, mask = ng.safe_div(a, b, return_mask=True)
        return value, mask, ng.events(reset=True), torch.autograd.grad(value, (a, b), incoming)

    incoming = torch.rand(700, 6).to(device)
    a, b = ((torch.rand(shape) + 0.5).to(device, dtype) for shape in [(700, 6), other])
    a[-1, -1], b.view(-1)[3] = INF, 0
    *expected, gradients = results(a.float(), b.float())
    pairs = [(x, b.float()) for x in layouts(a)] + [(a.float(), x) for x in layouts(b)]
    for pair in pairs:
        value, mask, events, found = results(*pair)
        assert_same_bits(value, expected[0])
        assert torch.equal(mask, expected[1]) and events == expected[2]
        torch.testing.assert_close(
            found, [y.to(x.dtype) for x, y in zip(pair, gradients, strict=True)]
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(70, 33), (70, 1)], ids=str)
def test_a_gradient_that_overflows_only_16_bits(device, dtype, shape):
    size = 7e4 if dtype is torch.float16 else 3.4e38
    incoming, expected = torch.zeros(70, 33, device=device), torch.zeros(shape)
    incoming[[0, 40, 50, 69], [0, 5, 6, 32]] = torch.tensor([size, NAN, 3, -size], device=device)
    top = INF if dtype is torch.float16 else torch.finfo(dtype).max
    columns = [0, 5, 6, 32] if shape[1] > 1 else 0
    expected[[0, 40, 50, 69], columns] = torch.tensor([top, NAN, 3, -top])
    for a in layouts(torch.zeros(shape, dtype=dtype, device=device)):
        a = a.detach().requires_grad_()
        ng.safe_div(a, torch.ones_like(incoming)).backward(incoming)
        torch.testing.assert_close(a.grad.cpu(), expected.to(dtype), rtol=0, atol=0, equal_nan=True)
        assert reasons() == ({} if dtype is torch.float16 else {"saturated_gradient": 2})


@pytest.mark.parametrize("spread", [1, 12, 30])
@pytest.mark.not_on("reference")  # which differentiates another formula
@pytest.mark.each_isa
def test_gradients_have_the_bits_of_their_quotients(device, spread):
    a, b, incoming = (torch.randn(3, 8000) * (torch.randn(3, 8000) * spread).exp()).to(device)
    a[::7] *= 0
    incoming[::5] *= 0
    value = a / b
    expected = incoming / b, -incoming * (value / b)
    plain = value.isfinite() & expected[0].isfinite() & expected[1].isfinite()
    inputs = leaf(a, device), leaf(b, device)
    found = torch.autograd.grad(ng.safe_div(*inputs), inputs, incoming)
    for actual, exact in zip(found, expected, strict=True):
        assert_same_bits(actual[plain], exact[plain])


@pytest.mark.not_on("reference")  # which has no kernel
def test_the_kernels_keep_the_layout_of_the_input(device):
    image = torch.rand(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert ng.safe_div(image, image[:, :1] + 1).stride() == image.stride()


def test_derivatives(device):
    check_derivatives(
        ng.safe_div,
        [leaf(torch.rand(shape) + 0.5, device, torch.float64) for shape in [(3, 4), (4,)]],
    )
    check_derivatives(lambda x: ng.safe_div(x * x, x), [leaf([1.0, 2.0], device, torch.float64)])


@each_float
@pytest.mark.parametrize("b_shape", [(40, 50), (40, 1)])
@pytest.mark.each_isa
def test_finite_incoming_gradients_give_finite_ones(device, dtype, b_shape):
    a, b = (
        leaf(random_bits((40, 50), dtype), device, dtype),
        leaf(random_bits(b_shape, dtype), device, dtype),
    )
    value, mask = ng.safe_div(a, b, return_mask=True)
    value.backward(random_bits((40, 50), dtype).nan_to_num().to(device))
    assert a.grad[~mask].eq(0).all() and not a.grad.isnan().any()
    if dtype is not torch.float16:
        assert a.grad.isfinite().all() and b.grad.isfinite().all()
        assert ng.events()["safe_div", "saturated_gradient"] > 0


def test_what_a_loss_scaler_must_see_passes_through(device):
    a = leaf([1, 1, 1, 1], device, torch.float16)
    b = torch.tensor([1, 1, 0, 1e-3], dtype=torch.float16, device=device)
    ng.safe_div(a, b).backward(torch.tensor([NAN, -INF, NAN, 1e3], device=device).half())
    torch.testing.assert_close(a.grad.tolist(), [NAN, -INF, 0.0, INF], equal_nan=True)


def test_a_saturated_gradient_keeps_its_sign_and_is_strict(device):
    b = leaf([1e-30], device)
    ng.safe_div(1.0, b).backward()
    assert b.grad.item() == -torch.finfo(torch.float32).max
    assert ng.events() == {("safe_div", "saturated_gradient"): 1}
    with ng.strict():
        value = ng.safe_div(1.0, b)
    with pytest.raises(ng.NonFiniteError, match="overflowed in backward"):
        value.backward()


def test_a_ray_of_zero_weight(device):
    value, mask = ng.safe_div(
        torch.zeros(1, device=device), torch.zeros(1, device=device), return_mask=True
    )
    assert (value.item(), mask.item()) == (0, False)


def test_a_zero_denominator_passes_zero_gradient(device):
    z = leaf([0.0, 2.0], device)
    ng.safe_div(3, z).sum().backward()
    assert z.grad.tolist() == [0, -0.75]


def test_tiny_denominators_are_exact_until_eps_says_otherwise(device):
    z = torch.tensor([3e-8, -3e-8], device=device)
    assert torch.equal(ng.safe_div(torch.ones_like(z), z), torch.ones_like(z) / z)
    assert ng.safe_div(1.0, z, eps=3e-8).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("b", "options", "error", "words"),
    [
        (torch.ones(2), {}, ValueError, r"a has shape \(3,\) and b has \(2,\)"),
        (torch.ones(3, device="meta"), {}, ValueError, "b is on meta"),
        (torch.ones(3) * 1j, {}, TypeError, "b is complex64"),
        (torch.ones(3).to_sparse(), {}, TypeError, "b must be a dense"),
        ("1", {}, TypeError, "b must be a tensor"),
        (1, {"fill": 1e6}, ValueError, "not finite in float16"),
        (1, {"fill": NAN}, ValueError, "fill"),
        (1, {"eps": -1}, ValueError, "eps"),
        (1, {"on_bad": "clip"}, ValueError, "on_bad"),
    ],
)
def test_bad_arguments(b, options, error, words):
    with pytest.raises(error, match=words):
        ng.safe_div(torch.ones(3).half(), b, **options)


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    b = torch.ones(2**15 + 1, 1, dtype=torch.float16)
    b[-1] = 0
    value = ng.safe_div(torch.full((2**16,), 3, dtype=torch.float16), b, fill=5)
    assert value[-2:, -1].tolist() == [3, 5]
    assert ng.events() == {("safe_div", "zero_denominator"): 2**16}


@each_float
@pytest.mark.parametrize(
    ("full", "small"),
    [
        ((1500, 3), (1500, 1)),
        ((300, 16), (300, 1)),
        ((9, 40), (9, 1)),
        ((25, 197), (25, 1)),
        ((7, 768), (7, 1)),
        ((3, 2048), (3, 1)),
        ((3, 1027), (3, 1)),
        ((40, 24), (24,)),
        ((9000,), (1,)),
        ((3, 4, 5, 8), (3, 1, 5, 8)),
        ((3, 4, 5, 6), (4, 1, 1)),
    ],
)
def test_a_broadcast_gradient_is_summed(device, dtype, full, small):
    start = [(torch.rand(shape) + 0.5).to(dtype) for shape in (full, small)]
    incoming = torch.rand(full).to(dtype)
    for order in (1, -1):
        wide = [leaf(each, "cpu", torch.float64) for each in start][::order]
        exact = torch.autograd.grad(wide[0] / wide[1], wide, incoming.double())
        for x in layouts(start[0].to(device)):
            inputs = [x.detach().requires_grad_(), leaf(start[1], device, dtype)][::order]
            value = ng.safe_div(*inputs)
            assert_same_bits(value, inputs[0] / inputs[1])
            for actual, expected in zip(
                torch.autograd.grad(value, inputs, incoming.to(device)), exact, strict=True
            ):
                assert_within_ulps(actual, expected, 8)


@pytest.mark.parametrize("width", [4, 40, 300])
def test_a_sum_of_gradients_overflows_only_if_the_whole_does(device, backend, width):
    a, incoming = leaf([[1], [1]], device), torch.zeros(2, width, device=device)
    incoming[:, :3] = torch.tensor([[3e38, 3e38, -3e38], [3e38, 3e38, 0]])
    ng.safe_div(a, torch.ones(2, width, device=device)).backward(incoming)
    assert a.grad[1] == torch.finfo().max and a.grad.isfinite().all()
    assert backend == "reference" or a.grad[0].item() == pytest.approx(3e38)


@pytest.mark.parametrize(("a", "b"), [(1e5, 10.0), (1e-8, 1e-4), (-7e4, 3.0)])
@pytest.mark.parametrize("rounding", [None, "trunc"])
def test_a_number_need_not_fit_float16(device, a, b, rounding):
    half = torch.tensor([b], dtype=torch.float16, device=device)
    exact = torch.div(a, half.double(), rounding_mode=rounding).half()
    assert_same_bits(ng.safe_div(a, half, rounding_mode=rounding, on_bad="raise"), exact)
    assert ng.safe_div(a, half.cpu().numpy(), rounding_mode=rounding).item() == exact.item()


def test_an_overflow_keeps_its_sign_and_rank(device):
    x = torch.tensor([6e4, 3e4, -6e4], dtype=torch.float16, device=device)
    assert ng.safe_div(x, 0.5).tolist() == [65504, 60000, -65504]
    assert ng.safe_pow(x, 3).tolist() == [65504, 65504, -65504]
    assert ng.safe_softmax(x / 0.5, 0).tolist() == [1, 0, 0]


def test_cuda_takes_a_numbers_reciprocal_for_the_gradient_too(cuda_device):
    x, incoming = leaf(torch.randn(3000), cuda_device), torch.randn(3000, device=cuda_device)
    ng.safe_div(x, 3.0).backward(incoming)
    assert_same_bits(x.grad, incoming * (1 / 3))


def test_overflows_of_both_signs_in_one_gradient_are_counted(device):
    a, b = torch.tensor([1.0, -1.0], device=device), leaf([1e-30], device)
    ng.safe_div(a, b).sum().backward()
    assert b.grad.item() == 0 and ng.events()["safe_div", "saturated_gradient"] > 0
    with pytest.raises(ng.NonFiniteError, match="overflowed in backward"):
        ng.safe_div(a, b, on_bad="raise").sum().backward()


def test_a_tangent_that_overflows_shows_it(device):
    b = torch.tensor([1e-30], device=device)
    assert torch.func.jvp(lambda b: ng.safe_div(1.0, b), (b,), (b / b,))[1].item() == -INF
