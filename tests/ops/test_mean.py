"""`safe_mean` with a mask. Without one it is among the ops of test_statistics.py."""

import ctypes

import numpy as np
import pytest
import torch

import numguard as ng
from tests.mock_gpu.journal import no_wait
from tests.ops.support import (
    INF,
    NAN,
    assert_near,
    check_derivatives,
    each_float,
    kernel_log,
    layouts,
    leaf,
    reasons,
)

DOUBLE = torch.float64


def plain(x, dim, mask):
    mask = mask.expand_as(x)
    return torch.where(mask, x, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def assert_as_plain(x, dim, mask):
    exact = plain(wide := leaf(x.detach(), "cpu", DOUBLE), dim, mask.cpu())
    incoming = (torch.rand(exact.shape) * 100 + 100).to(x.dtype)
    (gradient,) = torch.autograd.grad(exact, wide, incoming.double())
    tolerance = torch.finfo(x.dtype).eps * (1 if x.dtype.itemsize == 2 else 32)
    value, genuine = ng.safe_mean(x.requires_grad_(), dim, mask=mask, return_mask=True)
    (found,) = torch.autograd.grad(value, x, incoming.to(x.device))
    assert_near(value, exact, tolerance), assert_near(found, gradient, tolerance)
    assert value.dtype is x.dtype and found[~mask.expand_as(x)].eq(0).all()
    assert torch.equal(genuine, mask.expand_as(x).sum(dim) > 0)
    assert reasons() == ({} if genuine.all() else {"zero_denominator": int((~genuine).sum())})


@each_float
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((70, 3), 1), ((5, 37), 1), ((3, 3001), None), ((7, 40), 0), ((3, 4, 5), (0, 2))],
)
@pytest.mark.each_isa
def test_masked_entries_give_nothing_in_every_layout(device, dtype, shape, dim):
    mask = torch.rand(shape) < 0.5
    junk = torch.tensor([NAN, INF, -INF, 6e4])[torch.randint(4, shape)]
    start = torch.where(mask, torch.randn(shape) + 5, junk).to(device, dtype)
    masks = list(layouts(mask.to(device)))
    for place, x in enumerate(layouts(start)):
        for each in {masks[place], masks[-1]}:
            assert_as_plain(x, dim, each)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1030, 5), (45, 197), (2, 3, 1032), (2, 21, 264)], ids=str)
@pytest.mark.each_value_once
def test_a_mask_follows_its_rows_through_a_gpus_tiles(device, dtype, shape):
    mask = torch.rand(shape) < 0.5
    start = torch.where(mask, torch.randn(shape) + 5, NAN).to(device, dtype)
    for x in layouts(start):
        assert_as_plain(x, 1, mask.to(device))
    assert_as_plain(start.detach().nan_to_num(), 1, mask[:1].to(device))


@pytest.mark.parametrize("dim", [None, 0, -1, (1, 2)])
@pytest.mark.parametrize("shape", [(), (5,), (4, 1), (3, 1, 1), (3, 4, 1)])
def test_a_mask_broadcasts(device, shape, dim):
    assert_as_plain(torch.randn(3, 4, 5).to(device) + 5, dim, (torch.rand(shape) < 0.7).to(device))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_long_row_on_any_number_of_threads(device, threads, dtype):
    """The sum and the count are beyond float16."""
    x, mask = (torch.rand(140_003) + 1).to(device, dtype), (torch.rand(140_003) < 0.9).to(device)
    before = torch.get_num_threads()
    # After torch's own setter, MKL's LU of a batch of large matrices fails in later tests.
    set_threads = ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    set_threads(threads)
    try:
        assert torch.get_num_threads() == threads
        assert_near(ng.safe_mean(x), x.double().mean(), 2 * torch.finfo(dtype).eps)
        x[-2], mask[-2] = NAN, False
        assert_as_plain(x, None, mask)
        assert_as_plain(x, None, mask & False)
        with pytest.warns(ng.NumguardWarning):
            value, genuine = ng.safe_mean(x, return_mask=True, on_bad="warn")
        assert value == 0 and not genuine and reasons() == {"nonfinite_input": 1}
        assert torch.autograd.grad(value, x)[0].eq(0).all()
        huge = torch.full_like(x, torch.finfo(dtype).max / 2)
        assert_near(ng.safe_mean(huge, on_bad="raise"), huge[0], 1e-5)
    finally:
        set_threads(before)


@each_float
def test_the_largest_numbers_have_a_mean(device, dtype):
    largest = torch.finfo(dtype).max
    x = leaf([[largest] * 7, [-largest] * 7], device, dtype)
    value = ng.safe_mean(x, 1, on_bad="raise")
    assert_near(value.double() / largest, [1, -1], 4 * torch.finfo(dtype).eps)
    assert_near(torch.autograd.grad(value.sum(), x)[0], torch.full((2, 7), 1 / 7), 0.01)


def test_an_empty_mean_is_0_and_counted(device):
    x, none = leaf([[1, NAN], [3, 5]], device), torch.zeros(2, dtype=torch.bool, device=device)
    for value in (ng.safe_mean(x[:0]), ng.safe_mean(x[:, :0], 1), ng.safe_mean(x, mask=none)):
        assert value.eq(0).all() and torch.autograd.grad(value.sum(), x)[0].eq(0).all()
    assert reasons() == {"zero_denominator": 4}
    with pytest.raises(ng.NonFiniteError, match=r"1 of 1 row is invalid(.|\n)*mask is false"):
        ng.safe_mean(x, mask=none, on_bad="raise")


def test_an_incoming_inf_passes_to_the_chosen_entries_only(device):
    x, mask = leaf([1, 2, NAN], device), torch.tensor([True, True, False], device=device)
    for create_graph in (False, True):
        value = ng.safe_mean(x, mask=mask)
        (found,) = torch.autograd.grad(value, x, value.detach() * INF, create_graph=create_graph)
        assert found.tolist() == [INF, INF, 0] and reasons() == {}


@pytest.mark.parametrize("dim", [None, 1])
def test_derivatives(device, dim):
    mask = torch.tensor([[True, False, True], [False] * 3], device=device)
    x = leaf(torch.randn(2, 3), device, DOUBLE)
    check_derivatives(lambda x: ng.safe_mean(x * x, dim, mask=mask), [x])


def test_a_whole_loss_takes_the_kernels_and_never_waits(cuda_device):
    x = leaf(torch.rand(4, 5), cuda_device)
    with no_wait(), kernel_log() as log:
        ng.safe_mean(x, mask=x > 0.5).backward()
        ng.safe_mean(x, mask=x[:, :1] > 2).backward()
    assert log.count("streamed rows") == 4


def test_shapes_dtypes_and_arrays():
    x = torch.randn(2, 3)
    assert ng.safe_mean(x, keepdim=True).shape == (1, 1) and ng.safe_mean(x[0, 0]) == x[0, 0]
    assert ng.safe_mean(x.half(), dtype=DOUBLE) == x.half().double().mean()
    assert ng.safe_mean(x, mask=(x > -9).numpy()) == ng.safe_mean(x)
    found = ng.safe_mean(np.array([1, 2, 9]), mask=np.array([True, True, False]))
    assert type(found) is np.float64 and found == 1.5


def test_a_mask_that_could_be_misread_is_refused():
    x = torch.ones(2, 3)
    for weights in (x, x.long(), x.byte()):
        with pytest.raises(TypeError, match="mask must hold bools"):
            ng.safe_mean(x, mask=weights)
    for shape in ((2,), (4, 2, 3)):
        with pytest.raises(ValueError, match="does not broadcast"):
            ng.safe_mean(x, mask=torch.ones(shape, dtype=torch.bool))
    with pytest.raises(ValueError, match="does not broadcast"):
        ng.safe_mean(x[:, :1], mask=x > 0)
