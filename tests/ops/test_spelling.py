"""torch's own arguments, and `overflow`."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import numguard as ng
from tests.ops.support import (
    INF,
    NAN,
    assert_same_bits,
    check_derivatives,
    each_float,
    layouts,
    leaf,
    random_bits,
)


def test_both_names_of_an_argument():
    x, index = torch.rand(2, 3) + 1, torch.tensor([[1, 0, 1]])
    for ours in (ng.safe_div(a=x, b=2), ng.safe_div(input=x, other=2), ng.safe_div(x, other=2)):
        assert torch.equal(ours, x / 2)
    for key in ("x", "input"):
        torch.testing.assert_close(ng.safe_softmax(**{key: x}, dim=0), x.softmax(0))
        torch.testing.assert_close(ng.safe_normalize(**{key: x}, p=1), functional.normalize(x, 1))
        torch.testing.assert_close(ng.safe_norm(**{key: x}, ord=1), x.sum(1))
    assert torch.equal(
        ng.safe_scatter_(x.clone(), 0, index, value=2, reduce="add"),
        x.scatter(0, index, 2, reduce="add"),
    )
    for call, words in [
        (lambda: ng.safe_div(x, 2, input=x), "multiple values for argument 'input'"),
        (lambda: ng.safe_norm(x, p=1, ord=1), "multiple values"),
        (lambda: ng.safe_softmax(x, axis=0), "unexpected keyword argument 'axis'"),
        (lambda: ng.safe_div(x), "b must be a tensor"),
        (lambda: ng.safe_softmax(x), "dim must be an integer"),
    ]:
        with pytest.raises(TypeError, match=words):
            call()


def test_out(device):
    x, index = torch.tensor([[4.0, 0.0]], device=device), torch.tensor([[1, 0]], device=device)
    for call in [
        lambda **options: ng.safe_div(1, x, **options),
        lambda **options: ng.safe_log(x, **options),
        lambda **options: ng.safe_pow(x, -1, **options),
        lambda **options: ng.safe_norm(x, **options),
        lambda **options: ng.safe_normalize(x, **options),
        lambda **options: ng.safe_softmax(x, 1, **options),
        lambda **options: ng.safe_gather(x, 1, index, **options),
        lambda **options: ng.safe_index_select(x, 1, index[0], **options),
    ]:
        out = torch.empty(0, device=device)
        assert call(out=out, return_mask=True)[0] is out and torch.equal(out, call())
    with pytest.raises(ng.NonFiniteError):
        ng.safe_div(1, x, out=x, on_bad="raise")
    assert x.tolist() == [[4, 0]] and ng.safe_div(1, x, out=x).tolist() == [[0.25, 0]]


def test_an_out_that_would_lose_something_is_refused():
    x, array = torch.ones(2), np.zeros(2)
    assert ng.safe_div(np.ones(2), 4, out=array) is array and array.tolist() == [0.25, 0.25]
    for given, out, error, words in [
        (x, x.half(), TypeError, "cannot hold float32"),
        (x.clone().requires_grad_(), x, RuntimeError, "autograd"),
        (x, [0, 0], TypeError, "out must be"),
        (np.ones(3), array, ValueError, "out has shape"),
        (np.ones(2), np.broadcast_to(array, (2,)), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=words):
            ng.safe_sqrt(given, out=out)


@pytest.mark.parametrize("mode", ["trunc", "floor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8], ids=str)
def test_rounding_modes(device, mode, dtype):
    a, b = (torch.tensor(each, dtype=dtype, device=device) for each in ([7, -7, 5], [-2, 2, 0]))
    value, mask = ng.safe_div(a, b, rounding_mode=mode, fill=9, return_mask=True)
    assert_same_bits(value[:2], torch.div(a[:2], b[:2], rounding_mode=mode))
    assert (value[2], mask.tolist()) == (9, [True, True, False])
    assert ng.events() == {("safe_div", "zero_denominator"): 1}
    with pytest.raises(ng.NonFiniteError, match=r"first at \[2\]: a = 5, b = 0"):
        ng.safe_div(a, b, rounding_mode=mode, on_bad="raise")


def test_the_one_integer_quotient_that_overflows():
    lowest = torch.tensor([-(2**63)])
    assert ng.safe_div(lowest, -1, rounding_mode="trunc", overflow="saturate").item() == 2**63 - 1
    assert ng.events() == {("safe_div", "overflow"): 1}
    with pytest.raises(ValueError, match="rounding_mode"):
        ng.safe_div(lowest, 1, rounding_mode="round")


@each_float
@pytest.mark.parametrize("order", [1, 3, 0.5, INF])
@pytest.mark.parametrize(("shape", "dim"), [((40, 3), 1), ((3, 700), 1), ((2, 20, 33), 1)])
def test_other_orders_equal_torch(device, dtype, order, shape, dim):
    start = (torch.randn(shape) / 50).to(dtype)
    x, wide = leaf(start, device, dtype), leaf(start, "cpu", torch.float64)
    for ours, theirs in (
        (ng.safe_norm, torch.linalg.vector_norm),
        (ng.safe_normalize, functional.normalize),
    ):
        value, plain = ours(x, order, dim), theirs(wide, order, dim)
        incoming = torch.randn(plain.shape).to(dtype)
        found = [value, *torch.autograd.grad(value, x, incoming.to(device))]
        for actual, expected in zip(
            found, [plain, *torch.autograd.grad(plain, wide, incoming.double())], strict=True
        ):
            tolerance = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 32)
            slack = tolerance * expected.abs().max().item() + torch.finfo(dtype).tiny
            torch.testing.assert_close(
                actual.cpu().double(), expected.to(dtype).double(), rtol=tolerance, atol=slack
            )


@pytest.mark.parametrize("order", [1, 3, 0.5, INF])
def test_other_orders_are_guarded_too(device, order):
    x = leaf([[0, 0], [NAN, 1], [3e37, -3e37], [1e-44, 0], [1, INF]], device)
    norm, (direction, mask) = ng.safe_norm(x, order), ng.safe_normalize(x, order, return_mask=True)
    torch.testing.assert_close(
        norm.cpu(), torch.tensor([0, 0, 3e37 * 2 ** (1 / order), 1e-44, 0]), rtol=1e-6, atol=0
    )
    assert mask.tolist() == [False, False, True, True, False] and direction[3].tolist() == [1, 0]
    (norm.sum() + direction.sum()).backward()
    assert x.grad.isfinite().all() and x.grad[~mask].eq(0).all()
    assert ng.events()["safe_norm", "nonfinite_input"] == 2
    x = leaf(random_bits((300, 5), torch.float32), device)
    for value in (ng.safe_norm(x, order), ng.safe_normalize(x, order)):
        assert value.isfinite().all() and torch.autograd.grad(value.sum(), x)[0].isfinite().all()
    check_derivatives(
        lambda y: ng.safe_normalize(y, order), [leaf(torch.randn(2, 3), device, torch.float64)]
    )


@pytest.mark.parametrize("order", [1, 2])
def test_a_vector_shorter_than_eps_is_divided_by_it(device, order):
    x = leaf([[3e-4, 4e-4], [3, 4]], device)
    ours, plain = ng.safe_normalize(x, order, 1, 1e-2), functional.normalize(x, order, 1, 1e-2)
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each[:, 0].sum(), x)) for each in (ours, plain)]
    )


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_leaving_out_the_tables_own_value(device, reduce):
    table, source = leaf([10, 20, 30], device), leaf([1, 2, 3, 4], device)
    index = torch.tensor([0, 0, 2, 7], device=device)
    target = table.clone()
    with pytest.raises(ng.IndexOutOfBoundsError):
        ng.safe_scatter_(target, 0, index, source, reduce, include_self=False)
    ours = ng.safe_scatter_(target, 0, index, source, reduce, include_self=False, on_bad="drop")
    plain = table.scatter_reduce(0, index[:3], source[:3], reduce, include_self=False)
    torch.testing.assert_close(
        *[
            (each, torch.autograd.grad(each.square().sum(), (table, source)))
            for each in (ours, plain)
        ]
    )
    assert ng.events() == {("safe_scatter_", "out_of_bounds"): 1}


def test_a_sparse_gradient(device):
    table = leaf([1, 2, 3], device)
    ng.safe_gather(
        table, 0, torch.tensor([2, 9], device=device), sparse_grad=True, on_bad="fill"
    ).sum().backward()
    assert table.grad.is_sparse and table.grad.to_dense().tolist() == [0, 0, 1]


def test_an_index_on_the_cpu_is_taken_as_by_torch():
    assert ng.safe_index(torch.ones(4, 2, device="meta"), torch.tensor([0, 1, 1])).shape == (3, 2)


def test_a_cold_temperature_keeps_the_best_token(device):
    logits = leaf([8, 3, 1, -8, -INF], device, torch.float16)
    value, mask = ng.safe_div(logits, 1e-4, overflow="saturate", return_mask=True)
    assert value.tolist() == [65504, 30000, 10000, -65504, -65504]
    value.backward(torch.full_like(value, 1e-3))
    assert mask.tolist() == logits.grad.ne(0).tolist() == [False, True, True, False, False]
    assert ng.events() == {("safe_div", "overflow"): 2, ("safe_div", "nonfinite_input"): 1}


@each_float
@pytest.mark.parametrize("name", ["div", "pow"])
def test_saturation_changes_only_overflows(device, dtype, name):
    a, b = (random_bits((40, 90), dtype).to(device) for _ in "ab")
    op, plain = getattr(ng, f"safe_{name}"), getattr(torch, name)(a.double(), b.double()).to(dtype)
    overflows = plain.isinf() & ((b if name == "div" else a) != 0)
    for x in layouts(a):
        expected = torch.where(overflows, plain.nan_to_num(), op(x, b))
        assert torch.equal(op(x, b, overflow="saturate"), expected)
    with pytest.raises(ValueError, match="overflow must be"):
        op(a, b, overflow="clip")


@each_float
@pytest.mark.parametrize("width", [4, 300, 40_000])
def test_a_softmax_row_is_shared_among_its_infinities(device, dtype, width):
    x = torch.zeros(4, width, dtype=dtype, device=device)
    x[0, [0, -1]], x[1, 1], x[1, 2], x[2] = INF, INF, NAN, -INF
    value, mask = ng.safe_softmax(x.requires_grad_(), 1, overflow="saturate", return_mask=True)
    assert value[0, [0, -1]].tolist() == [0.5, 0.5] and value[:3].sum() == 1
    assert mask.tolist() == [False, False, False, True]
    torch.testing.assert_close(value[3], x[3].softmax(0))
    assert torch.autograd.grad(value, x, torch.rand_like(x))[0][:3].eq(0).all()
    assert ng.events() == {
        ("safe_softmax", "nonfinite_input"): 2,
        ("safe_softmax", "zero_denominator"): 1,
    }
