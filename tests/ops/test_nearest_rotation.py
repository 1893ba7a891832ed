"""`safe_nearest_rotation`. test_small_matrices.py compares its gradient with torch's."""

import pytest
import torch
from scipy.spatial.transform import Rotation
from torch import linalg

import numguard as ng
from tests.ops.support import (
    NAN,
    assert_near,
    check_derivatives,
    each_float,
    leaf,
    random_bits,
    reasons,
)
from tests.ops.test_small_matrices import (
    DOUBLE,
    assert_orthogonal,
    assert_roundings,
    draw,
    each_dtype,
    each_kind,
    rotations,
    wide,
    with_sign_fixed,
)


def with_values(values, count=100):
    left, right = (x * x.det()[:, None, None] for x in rotations(3, 2 * count).chunk(2))
    return left * torch.tensor(values, dtype=DOUBLE) @ right.mT, left @ right.mT


@each_kind
@each_dtype
@pytest.mark.each_isa
def test_no_rotation_is_nearer(device, kind, dtype):
    x, unit = draw(kind, 3, dtype)
    (found,), x = wide(ng.safe_nearest_rotation(x.to(device))), x.double() / unit
    assert_orthogonal(found, dtype)
    assert (found.det() > 0).all()
    shortfall = ((with_sign_fixed(x) - found) * x).sum((1, 2))
    assert_roundings(
        shortfall / linalg.matrix_norm(x).clamp(min=1e-300), dtype, 24
    )  # of both sides


@pytest.mark.parametrize(
    "values", [[1, 1, 1], [2, 1, 1], [1, 1, 0], [3, 1, 0], [2, 2, -1]], ids=str
)
def test_value_and_derivatives_where_the_svds_are_not_finite(device, values):
    x, expected = with_values(values, 3)
    x = leaf(x, device, DOUBLE)
    assert_near(ng.safe_nearest_rotation(x, on_bad="raise"), expected, 1e-14)
    check_derivatives(ng.safe_nearest_rotation, [x])


def test_the_gradient_at_the_identity_is_exact(device):
    x, incoming = leaf(torch.eye(3), device), torch.randint(-9, 9, (3, 3), device=device).float()
    value = ng.safe_nearest_rotation(x)
    assert torch.equal(value, x)
    assert torch.equal(torch.autograd.grad(value, x, incoming)[0], (incoming - incoming.T) / 2)
    assert reasons() == {}


@pytest.mark.torch_from(2, 6)
def test_third_derivatives_equal_those_through_torchs_svd():
    def third(function):
        gradient = torch.func.grad(lambda x: function(x).sin()[0].sum())
        return torch.func.jacrev(torch.func.jacrev(gradient))(x)

    x = with_values([3, 2, -1], 1)[0][0]
    torch.testing.assert_close(third(ng.safe_nearest_rotation), third(with_sign_fixed))


@each_dtype
@pytest.mark.parametrize("values", [[0, 0, 0], [1, 0, 0], [2, 1, -1], [1, 1, -1]], ids=str)
def test_one_of_several_is_masked_and_passes_no_gradient(device, dtype, values):
    x = leaf(with_values(values)[0], device, dtype)
    value, mask = ng.safe_nearest_rotation(x, return_mask=True)
    assert not mask.any() and reasons() == {"domain": len(x)}
    assert_near((value * x).sum((1, 2)), [sum(values)] * len(x), 1e-5)
    assert_orthogonal(*wide(value), dtype)
    assert not torch.autograd.grad(value, x, torch.randn_like(x))[0].any()
    with pytest.raises(ng.NonFiniteError, match="equally near"):
        ng.safe_nearest_rotation(x, on_bad="raise")


def test_every_route_masks_the_same_marginal_matrices(device):
    x = leaf(with_values([1, 1e-6, -5e-7], 1000)[0], device)
    value, mask = ng.safe_nearest_rotation(x, return_mask=True)
    assert 100 < mask.sum() < 900
    (gradient,) = torch.autograd.grad(value, x, torch.randn_like(x), create_graph=True)
    assert torch.equal(gradient.flatten(1).any(1), mask)


def test_a_needle_along_an_axis_has_one(device):
    x = leaf(torch.tensor([[1, 0, 0], [0, 0, -2e-12], [0, 1e-12, 0]]), device)
    value = ng.safe_nearest_rotation(x, on_bad="raise")
    assert_near(value, x.sign(), 1e-7)
    assert_near(torch.autograd.grad(value[1, 1], x)[0].diagonal(), [0, 1 / 3e-12, 1 / 3e-12], 1e-5)


def test_it_aligns_points_as_scipy_does(device):
    source = torch.randn(20, 3, dtype=DOUBLE) * torch.tensor([1, 1, 0.01])
    for target in source.roll(1, 1), -source + 0.1 * torch.randn_like(source):
        expected = Rotation.align_vectors(target.numpy(), source.numpy())[0].as_matrix()
        assert_near(ng.safe_nearest_rotation((target.T @ source).to(device)), expected, 1e-12)


@each_float
@pytest.mark.each_isa
def test_random_bits_give_rotations_and_finite_gradients(device, dtype):
    x = random_bits((1000, 3, 3), dtype)
    x[0, 1, 1] = NAN
    x = leaf(x, device, dtype)
    value, mask = ng.safe_nearest_rotation(x, return_mask=True)
    assert_orthogonal(*wide(value), dtype)
    assert sum(reasons().values()) == (~mask).sum() and value[0].equal(torch.eye(3).to(value))
    (gradient,) = torch.autograd.grad(value, x, random_bits(x.shape, dtype).nan_to_num().to(device))
    assert not gradient[~mask].any()
    assert not gradient.isnan().any() if dtype is torch.float16 else gradient.isfinite().all()
