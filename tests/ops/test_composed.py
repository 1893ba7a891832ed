"""Each op inside a smooth function, at and near its singular point, beside finite differences.

Where the op itself has no derivative, the function around it is chosen so that the whole has the
derivative 0, which is all that a chain rule can deliver there. test_ties.py has the decompositions.
"""

import math

import pytest
import torch
from torch.nn import functional

import numguard as ng
from tests.ops.support import leaf

DOUBLE = torch.float64
INF = math.inf


def eye(x):
    return torch.eye(3, dtype=x.dtype, device=x.device)


def skew(x):
    return torch.linalg.cross(eye(x), x[:3].expand(3, 3))


def turn(x):
    return skew(x).matrix_exp()


def polar(matrix):
    u, _, vh = torch.linalg.svd(matrix)
    return u @ vh


def spoilt(x, at):
    """A rotation by `at` about z, then sheared and scaled by nine more numbers."""
    return turn(x.new_tensor([0, 0, at])) @ (eye(x) + x.reshape(3, 3)) * 0.7


def angle(matrix):
    return torch.atan2((matrix - matrix.T).norm() / 2**0.5, matrix.trace() - 1)


def masked(x):
    """A row that is all -inf, beside one that is partly."""
    return x[:6].reshape(2, 3) + x.new_tensor([[-INF] * 3, [0, -INF, 0]])


def stacked(x):
    """A singular matrix beside one that is badly scaled."""
    scales = x.new_tensor([1e-6, 1, 1e6])
    return torch.stack([x[:3].cos().outer(x[3:6].cos()), (eye(x) + x.reshape(3, 3)) * scales])


def gram(x):
    return (eye(x) + x.reshape(3, 3)) @ (eye(x) + x.reshape(3, 3)).T


def on_axis(x):
    return x[:3] + eye(x)[2]


def fisheye(x):
    point = on_axis(x)
    radius = point[:2].norm().clamp(min=1e-30)
    return point[:2] * torch.atan2(radius, point[2]) / radius


def from_fisheye(x):
    size = x[:2].norm()
    return torch.cat([x[:2] * torch.sinc(size / math.pi), size.cos()[None]])


def at_a_border(x):
    return (x[:2] + x.new_tensor([1e9, 0.2])).reshape(1, 1, 1, 2)


def image(x):
    return (x.exp() * torch.arange(9, device=x.device)).reshape(1, 1, 3, 3)


# From nine numbers that are 0 at the singular point: numguard's function, and the true one.
CASES = {
    "div": (lambda x: ng.safe_div(x**3, x), lambda x: x**2),
    "sqrt": (lambda x: ng.safe_sqrt(x**2) ** 3, lambda x: x.abs() ** 3),
    "log": (lambda x: x**3 * ng.safe_log(x**2), lambda x: torch.xlogy(x**3, x**2)),
    "exp": (lambda x: 1 / (1 + ng.safe_exp(ng.safe_pow(x**2 + 1e-20, -1))), lambda x: x * 0),
    "logit": (lambda x: ng.safe_logit(x**2).sigmoid(), lambda x: x**2),
    "pow": (lambda x: ng.safe_pow(x**2, 0.75) * x, lambda x: x.abs() ** 1.5 * x),
    "asin": (lambda x: ng.safe_asin(1 - x**2).sin() + x, lambda x: 1 - x**2 + x),
    "acos": (lambda x: ng.safe_acos(x**2 - 1).cos() + x, lambda x: x**2 - 1 + x),
    "atan2": (
        lambda x: ng.safe_atan2(x[0], x[1]).sin() * ng.safe_norm(x[:2]) ** 3,
        lambda x: x[0] * x[:2].square().sum(),
    ),
    "norm": (lambda x: ng.safe_norm(x) ** 2, lambda x: x.square().sum()),
    "normalize": (lambda x: ng.safe_normalize(x) * ng.safe_norm(x) ** 3, lambda x: x * (x @ x)),
    "std": (lambda x: ng.safe_std(x) ** 2, lambda x: x.var()),
    "var": (lambda x: ng.safe_var(x) + ng.safe_var(x[:1]), lambda x: x.var()),
    "softmax": (lambda x: ng.safe_softmax(masked(x), 1).sum(0), lambda x: masked(x)[1].softmax(0)),
    "logsumexp": (
        lambda x: ng.safe_logsumexp(masked(x), 1).exp().sum(),
        lambda x: masked(x).exp().sum(),
    ),
    "axis_angle_to_matrix": (lambda x: ng.safe_axis_angle_to_matrix(x[:3]), turn),
    "quaternion_to_matrix": (
        lambda x: ng.safe_quaternion_to_matrix(torch.cat([x[:1] + 1, x[1:4]]) * 1e-25),
        lambda x: (eye(x) + (y := skew(x[1:] / (x[0] + 1)))) @ (eye(x) - y).inverse(),
    ),
    **{
        f"{name} at {at:.2}": (
            lambda x, at=at, there=there, back=back: back(there(spoilt(x, at))),
            lambda x, at=at: polar(spoilt(x, at)),
        )
        for at in (0.0, math.pi)
        for name, there, back in [
            ("matrix_to_axis_angle", ng.safe_matrix_to_axis_angle, ng.safe_axis_angle_to_matrix),
            ("matrix_to_quaternion", ng.safe_matrix_to_quaternion, ng.safe_quaternion_to_matrix),
        ]
    },
    "rotation_angle": (
        lambda x: ng.safe_rotation_angle(spoilt(x, 0.0)) ** 2,
        lambda x: angle(polar(spoilt(x, 0.0))) ** 2,
    ),
    "inv": (
        lambda x: ng.safe_inv(stacked(x)).sum(0) * x.new_tensor([[1e-6], [1], [1e6]]),
        lambda x: (eye(x) + x.reshape(3, 3)).inverse(),
    ),
    "solve": (
        lambda x: ng.safe_solve(stacked(x), x[:3] + 1).sum(0) * x.new_tensor([1e-6, 1, 1e6]),
        lambda x: torch.linalg.solve(eye(x) + x.reshape(3, 3), x[:3] + 1),
    ),
    "cholesky": (
        lambda x: (y := ng.safe_cholesky(gram(x)[[0, 1, 0]][:, [0, 1, 0]]))[:, :2] @ y.T[:2],
        lambda x: gram(x)[[0, 1, 0]][:, [0, 1, 0]],
    ),
    "project": (lambda x: ng.safe_project(on_axis(x), model="fisheye")[:2], fisheye),
    "unproject": (lambda x: ng.safe_unproject(x[:2], model="fisheye"), from_fisheye),
    "grid_sample": (
        lambda x: ng.safe_grid_sample(image(x), at_a_border(x), "bilinear", "border", True),
        lambda x: functional.grid_sample(image(x), at_a_border(x), "bilinear", "border", True),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)
def test_value_and_gradient_at_and_near_the_singular_point(device, name, dtype):
    ours, true = CASES[name]
    tolerance = 2e-3 if dtype is torch.float32 else 1e-6
    for distance in (0, 1e-12, 1e-6, 1e-3, 0.03):
        x = leaf(torch.randn(9) * distance, device, dtype)
        exact, value = x.detach().cpu().double(), ours(x)
        weights = torch.randn(value.shape, dtype=DOUBLE)
        slopes = [
            ((true(exact + step) - true(exact - step)) * weights).sum() / 2e-6
            for step in torch.eye(9, dtype=DOUBLE) * 1e-6
        ]
        (gradient,) = torch.autograd.grad(value, x, weights.to(value))
        for found, expected in (value, true(exact)), (gradient, torch.stack(slopes)):
            most = tolerance * max(expected.abs().max().item(), 0.1)
            torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=most)
