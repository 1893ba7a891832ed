import pickle

import pytest
import torch

import numguard as ng
from tests.ops.support import check_derivatives, leaf


@pytest.mark.parametrize(
    ("step", "start"), [(1, 0), (1024, -8192), (2**26, -(2**31)), (1, 2**31 - 20)]
)
def test_grids_strides_and_the_int32_limits(device, step, start):
    axis = torch.arange(20, device=device) * step + start
    coords = torch.cartesian_prod(axis[:2], axis, axis, axis)
    table, order = ng.CoordinateMap(coords), torch.randperm(len(coords), device=device)
    assert torch.equal(table.lookup(coords[order].int().reshape(40, -1, 4)), order.reshape(40, -1))
    assert len(table) == len(coords) and table.nbytes <= 64 * len(coords)


@pytest.mark.parametrize(("step", "start"), [(1, 0), (1024, 0), (2**25, -(2**31)), (1, 2**31 - 64)])
def test_regular_coordinates_do_not_cluster(step, start):
    axis = torch.arange(64) * step + start
    occupied = ng.CoordinateMap(torch.cartesian_prod(axis[:1], axis, axis, axis))._slots != 0
    longest_probe = (~occupied).nonzero()[:, 0].diff().max()
    assert longest_probe < 32  # a random hash gives about 18 at this size and load


def test_voxels_whose_int32_keys_would_collide(device):
    coords = torch.tensor([[0, 0, 0], [1024, 0, 0]], device=device)
    assert ng.CoordinateMap(coords).lookup(coords).tolist() == [0, 1]


def test_bad_coordinates_are_named(device):
    coords = torch.arange(6000, device=device).reshape(-1, 2)
    coords[2000:] = coords[7]
    with pytest.raises(
        ValueError, match=r"\(14, 15\) is a duplicate, in rows 7 and 2000 \(1000 in all\)"
    ):
        ng.CoordinateMap(coords)
    with pytest.raises(ValueError, match=r"\(0, 2147483648\) in row 0 is outside"):
        ng.CoordinateMap(torch.tensor([[0, 2**31]], device=device))
    with pytest.raises(ValueError, match="D <= 8"):
        ng.CoordinateMap(torch.zeros(1, 9, dtype=torch.int32))


def test_a_miss_and_a_stale_map(device):
    coords = torch.tensor([[0, 1], [2, 3]], device=device)
    table, query = ng.CoordinateMap(coords), torch.tensor([[2, 3], [5, -6], [7, 7]], device=device)
    coords.zero_()  # the map has its own copy
    features = torch.tensor([[1.0], [2.0]], device=device)
    for call in (lambda: table.lookup(query), lambda: table.gather(features, query)):
        with pytest.raises(ng.IndexOutOfBoundsError, match="stale") as caught:
            call()
        assert (
            caught.value.value,
            caught.value.position,
            caught.value.size,
            caught.value.count,
        ) == ((5, -6), (1,), 2, 2)
    value, mask = pickle.loads(pickle.dumps(table)).gather(
        features, query, "fill", return_mask=True
    )
    assert value.tolist() == [[2], [0], [0]] and mask.tolist() == [True, False, False]
    assert ng.events() == {("CoordinateMap.gather", "missing_key"): 2}
    with pytest.raises(ValueError, match="stale"):
        table.gather(torch.ones(3, 1, device=device), query)


def test_derivatives(device):
    table = ng.CoordinateMap(torch.tensor([[0], [5], [9]], device=device))
    query = torch.tensor([[[9], [1]], [[9], [0]]], device=device)
    check_derivatives(
        lambda x: table.gather(x, query, "fill"),
        [leaf(torch.randn(3, 2, 2), device, torch.float64)],
    )
    check_derivatives(
        lambda x: table.gather(x.t(), query, "fill"),
        [leaf(torch.randn(2, 3), device, torch.float64)],
    )


def test_adding_twice_in_a_row_equals_the_dense_sum(device):
    cells = torch.cartesian_prod(*[torch.arange(6, device=device)] * 3)
    coords = [cells[torch.randperm(216)[:count]] for count in (80, 100, 0, 60)]
    features = [leaf(torch.randn(len(each), 4), device) for each in coords]

    def dense(at, values):
        return values.new_zeros(6, 6, 6, 4).index_put(tuple(at.t()), values)

    at, total = coords[0], features[0]
    for other in zip(coords[1:], features[1:], strict=True):
        at, total = ng.sparse_add(at, total, *other)
    known = set(map(tuple, coords[0].tolist()))
    new = [each for each in coords[1].tolist() if tuple(each) not in known]
    assert at[: 80 + len(new)].tolist() == coords[0].tolist() + new
    ours, plain = dense(at, total), sum(map(dense, coords, features))
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *[torch.autograd.grad(each.square().sum(), features) for each in (ours, plain)]
    )
    with pytest.raises(ValueError, match="duplicate"):
        ng.sparse_add(cells[:1], total[:1], cells[[1, 1]], total[:2])


@pytest.mark.torch_from(2, 6)
def test_queries_can_be_mapped_over_but_coordinates_cannot():
    coords = torch.arange(4).reshape(2, 2, 1)
    table = ng.CoordinateMap(coords[0])
    assert torch.vmap(lambda query: table.lookup(query, "fill"))(coords).tolist() == [
        [0, 1],
        [-1, -1],
    ]
    with pytest.raises(RuntimeError, match="cannot be built under vmap"):
        torch.vmap(lambda each: ng.CoordinateMap(each).lookup(each))(coords)
