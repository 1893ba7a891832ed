"""Thousands of 16-bit terms into one place, through every op that adds: rounded only once."""

import pytest
import torch

import numguard as ng
from tests.ops.support import assert_same_bits, assert_within_ulps, layouts, leaf

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
COUNT = 5000
ONCE = 0.51  # of the last place


def terms(dtype, *shape):
    return (torch.rand(COUNT, *shape) + 0.5).to(dtype)


def ones(count, *shape, device):
    return torch.ones(count, *shape, dtype=torch.int64, device=device)


@pytest.mark.parametrize("rows", [3, 10 * COUNT], ids=["whole", "few"])
@pytest.mark.parametrize("width", [1, 19])
@pytest.mark.parametrize("alpha", [1, 1e-4])
@pytest.mark.each_isa
def test_index_add(device, dtype, rows, width, alpha):
    start, source = torch.rand(rows, width).to(dtype), terms(dtype, width) * min(1, alpha * 100)
    index = ones(COUNT, device=device)
    index[::7], start[1], start[2] = rows, 0, -0.0
    table = start.to(device, copy=True)
    ng.safe_index_add_(table, 0, index, source.to(device), alpha=alpha, on_bad="drop")
    assert_within_ulps(table[1], source[index.cpu() == 1].double().sum(0) * alpha, ONCE)
    assert torch.equal(table[2:].cpu(), start[2:]) and torch.equal(table[0].cpu(), start[0])
    assert ng.events() == {("safe_index_add_", "out_of_bounds"): len(index[::7])}


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_scattered_places_each_keep_their_own_sum(device, dtype, width, index_dtype):
    """A few writes to a long table. In the small calls, a search may pass the last slot."""
    for places in [2000, *[3] * 40]:
        rows = 64 * places
        index = torch.randint(rows, (places,)).repeat(2)
        # One term is lost in a rounding to 16 bits, and two are not.
        start = 1 + torch.randint(64, (rows, width)) / 64
        source = torch.full((len(index), width), 0.375 * torch.finfo(dtype).eps)
        exact = start.index_add(0, index, source).to(dtype)
        table, index = start.to(device, dtype), index.to(device, index_dtype)
        ng.safe_index_add_(table, 0, index, source.to(device, dtype))
        assert_same_bits(table.cpu(), exact)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod"])
@pytest.mark.parametrize("include_self", [True, False])
def test_scatter(device, dtype, reduce, include_self):
    # The sum behind this mean does not fit a float16.
    source = {"sum": terms(dtype, 3), "mean": terms(dtype, 3) * 100}.get(reduce)
    source = 1 + (terms(dtype, 3) - 1) / 20 if source is None else source
    start, index = torch.ones(2, 3, dtype=dtype), ones(COUNT, 3, device="cpu")
    exact = start.double().scatter_reduce(
        0, index, source.double(), reduce, include_self=include_self
    )
    for table in layouts(start.to(device, copy=True)):
        given = table.copy_(start), 0, index.to(device), source.to(device), reduce
        assert_within_ulps(ng.safe_scatter_(*given, include_self=include_self), exact, 0.6)


@pytest.mark.parametrize("rows", [3, 500])
def test_an_error_leaves_the_table_alone(device, dtype, rows):
    table, index = torch.rand(rows, 2).to(device, dtype), torch.tensor([1, rows], device=device)
    before, source = table.clone(), torch.ones(2, 2, dtype=dtype, device=device)
    for write in [
        lambda: ng.safe_index_add_(table, 0, index, source),
        lambda: ng.safe_index_add_(table, 0, index, source, alpha=3),
        lambda: ng.safe_scatter_(table, 0, index[:, None], source, "mean", include_self=False),
    ]:
        with pytest.raises(ng.IndexOutOfBoundsError):
            write()
        assert_same_bits(table, before)


def by_coordinate(x, index):
    return ng.CoordinateMap(torch.arange(len(x), device=x.device)[:, None]).gather(
        x, index[:, None]
    )


def sampled(x, index):
    """Row 1 of three, as a pixel of an image with two channels."""
    grid = x.new_zeros(1, 1, len(index), 2)
    return ng.safe_grid_sample(x[:3].T[None, :, None], grid, align_corners=True)[0, :, 0].T


def projected(x, index):
    """Row 1 is the principal point."""
    return ng.safe_project(x.new_ones(len(index), 3), 1, x[1], keep_depth=False)


READS = {
    "index_select": lambda x, index: ng.safe_index_select(x, 0, index),
    "gather": lambda x, index: ng.safe_gather(x, 0, index[:, None].expand(-1, 2)),
    "index": ng.safe_index,
    "two indices": lambda x, i: ng.safe_index(x, i[:, None], torch.arange(2, device=x.device)),
    "coordinates": by_coordinate,
    "grid_sample": sampled,
    "project": projected,
    "broadcast": lambda x, index: ng.safe_div(x[1], x.new_ones(len(index), 2)),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("rows", [3, 10 * COUNT], ids=["whole", "few"])
@pytest.mark.parametrize("route", ["backward", "with a graph", "vjp"])
@pytest.mark.each_value_once
def test_the_gradient_of_a_read(device, dtype, name, rows, route):
    x, incoming = leaf(torch.rand(rows, 2), device, dtype), terms(dtype, 2).to(device)
    index = ones(COUNT, device=device)
    if route == "vjp":
        (gradient,) = torch.func.vjp(lambda x: READS[name](x, index), x)[1](incoming)
    else:
        value = READS[name](x, index)
        (gradient,) = torch.autograd.grad(value, x, incoming, create_graph=route != "backward")
    assert_within_ulps(gradient[1], incoming.cpu().double().sum(0), ONCE)
    assert not gradient[0].any() and not gradient[2:].any()


def test_a_sparse_gradient(dtype):
    x, incoming = leaf(torch.rand(3, 2), "cpu", dtype), terms(dtype, 2)
    ng.safe_gather(x, 0, ones(COUNT, 2, device="cpu"), sparse_grad=True).backward(incoming)
    assert_within_ulps(x.grad.to_dense()[1], incoming.double().sum(0), ONCE)


@pytest.mark.parametrize("reduce", ["amax", "mean"])
def test_a_gradient_is_shared_among_more_terms_than_float16_can_count(device, dtype, reduce):
    source, table = leaf(torch.ones(70_000), device, dtype), torch.zeros(2).to(device, dtype)
    value = ng.safe_scatter_(
        table, 0, ones(70_000, device=device), source, reduce, include_self=False
    )
    (value.float() * 1000).sum().backward()
    assert value.tolist() == [0, 1]
    assert_within_ulps(source.grad, torch.full((70_000,), 1 / 70, dtype=torch.float64), ONCE)


def test_reductions_along_a_dimension(device, dtype):
    x = terms(dtype, 2)
    for ours, theirs in [
        (lambda x: ng.safe_norm(x, 1, 0), lambda x: x.sum(0)),
        (lambda x: ng.safe_norm(x, 2, 0), lambda x: x.norm(dim=0)),
        (lambda x: ng.safe_normalize(x, 1, 0), lambda x: x / x.sum(0)),
        (lambda x: ng.safe_softmax(x, 0), lambda x: x.softmax(0)),
        (lambda x: ng.safe_logsumexp(x, 0), lambda x: x.logsumexp(0)),
        (lambda x: ng.safe_var(x, 0), lambda x: x.var(0)),
        (lambda x: ng.safe_std(x, 0), lambda x: x.std(0)),
    ]:
        # torch's own softmax, which the reference calls, rounds twice.
        assert_within_ulps(ours(x.to(device)), theirs(x.double()), 2 * ONCE)
