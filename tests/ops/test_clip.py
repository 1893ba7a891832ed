import pytest
import torch

import numguard as ng
from tests.ops.support import INF, NAN, assert_same_bits, assert_within_ulps, each_float, layouts


def with_gradients(gradients):
    parameters = [
        torch.nn.Parameter(torch.zeros(each.shape, dtype=each.dtype, device=each.device))
        for each in gradients
    ]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


@pytest.mark.parametrize("order", [1, 2, "inf", 3, 0])
@pytest.mark.parametrize("limit", [0.5, 1e9])
@pytest.mark.each_isa
def test_equals_torch(device, order, limit):
    gradients = [
        *layouts(torch.randn(50, 301, device=device)),
        torch.randn((), device=device),
        torch.randn(99, device=device),
    ]
    ours, theirs = with_gradients(gradients), with_gradients([each.double() for each in gradients])
    expected = torch.nn.utils.clip_grad_norm_(theirs, limit, order)
    torch.testing.assert_close(ng.clip_grad_norm_(iter(ours), limit, order), expected.float())
    torch.testing.assert_close(
        [each.grad for each in ours], [each.grad.float() for each in theirs], atol=0, rtol=1e-6
    )


@each_float
def test_finite_gradients_never_overflow_the_norm(device, dtype):
    huge = torch.finfo(dtype).max / (40 if dtype is torch.float64 else 4)  # its square overflows
    (parameter,) = with_gradients([torch.full((100,), huge, dtype=dtype, device=device)])
    norm = ng.clip_grad_norm_(parameter, 1000.0)
    assert norm.dtype is (dtype if dtype is torch.float64 else torch.float32)
    assert norm.item() == pytest.approx(min(huge * 10, torch.finfo(norm.dtype).max))
    torch.testing.assert_close(parameter.grad, torch.full_like(parameter, 100))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [0, 1e-39, 1e-25, 1e-22, 1e-17, 1, 1e18, 1e36])
def test_no_square_is_lost_to_the_range_of_float32(device, dtype, size):
    values = (torch.randn(90, 201) * size).to(dtype)
    values[:45] *= 0  # whole tiles of zeros, of both signs
    for gradient in layouts(values.to(device)):
        parameters = with_gradients([gradient])
        for order in (1, 2, INF):
            exact = values.double().norm(order).clamp(max=torch.finfo().max)
            assert_within_ulps(ng.clip_grad_norm_(parameters, INF, order), exact, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("size", [1e-25, 1, 1e18])
def test_a_step_measures_tiny_and_huge_gradients(device, dtype, size):
    values = (torch.randn(90, 201, dtype=torch.promote_types(dtype, torch.float32)) * size).to(
        dtype
    )
    exact = values.to(torch.complex128).norm()
    for gradient in layouts(values.to(device)):
        model = torch.nn.ParameterList(with_gradients([gradient]))
        guard = ng.StepGuard(model, torch.optim.SGD(model.parameters(), 0), max_grad_norm=1e30)
        assert_within_ulps(guard.step().grad_norm, exact, 1)


@pytest.mark.parametrize("order", [2, "inf"])
@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_bad_norm_leaves_the_gradients_alone(device, poison, order):
    gradients = [torch.randn(100, device=device), torch.randn(9000, device=device)]
    gradients[1][40] = poison
    parameters = with_gradients([each.clone() for each in gradients])
    torch.testing.assert_close(
        ng.clip_grad_norm_(parameters, 0.1, order).item(), poison, equal_nan=True
    )
    with pytest.raises(RuntimeError, match=r"gradients\[1\]") as caught:  # as torch's raises
        ng.clip_grad_norm_(parameters, 0.1, order, error_if_nonfinite=True)
    assert isinstance(caught.value, ng.NonFiniteError)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        assert_same_bits(parameter.grad, gradient)


def test_sparse_complex_and_missing_gradients(device):
    sparse = torch.sparse_coo_tensor(
        [[1, 1]], [1.0, 2.0], (3,), device=device, check_invariants=True
    )
    parameters = with_gradients([sparse, torch.tensor([4j], device=device)])
    assert ng.clip_grad_norm_([*parameters, torch.nn.Parameter(torch.ones(1))], 1.0) == 5
    torch.testing.assert_close(parameters[0].grad.to_dense().cpu(), torch.tensor([0, 0.6, 0]))
    assert ng.clip_grad_norm_([], 1.0) == 0


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_norm_beyond_float64_still_clips_to_the_limit(device, order):
    x = torch.zeros(100, dtype=torch.float64, device=device, requires_grad=True)
    x.grad = torch.full_like(x, 1e308)
    assert ng.clip_grad_norm_(x, 1e3, order) == torch.finfo(x.dtype).max
    assert x.grad.norm(order).item() == pytest.approx(1e3, rel=1e-12)
