"""Smooth losses on decompositions at and near equal values, beside float64 finite differences."""

import pytest
import torch
from torch import linalg

import numguard as ng
from tests.ops.support import assert_near, leaf, reasons

DOUBLE = torch.float64
FUNCTIONS = {
    "rebuilt": lambda w: w,
    "root": lambda w: (w + 0.01).sqrt(),
    "whitening": lambda w: (w + 0.01).rsqrt(),
    "exp": torch.exp,
    "log": lambda w: (w / 2 + 0.5).log(),  # which is 0 at the tie
}
SPECTRA = [
    [1, 1],
    [1, 1, 1],
    [2, 2, 1],
    [1, 1 + 1e-6, 3],
    [1, 1 + 3e-5, 1 + 1e-4],
    [1e-3, 1e-3, 1],
    [0, 0, 1],
    [0, 0, 0],
    [1] * 6 + [0] * 3,
]


def basis(size, rank, on_axes):
    return (torch.eye(size) if on_axes else linalg.qr(torch.randn(size, size))[0])[
        :, :rank
    ].double()


def symmetric(values, on_axes=False):
    vectors = linalg.qr(basis(len(values), len(values), on_axes))[0]
    return vectors * torch.tensor(values, dtype=DOUBLE) @ vectors.T


def function_of(x, function, eigh=ng.safe_eigh):
    values, vectors = eigh((x + x.mT) / 2)
    return vectors * function(values)[..., None, :] @ vectors.mT


def differences(loss, x, step=1e-6):
    x = x.detach().cpu().double()
    steps = step * torch.eye(x.numel(), dtype=DOUBLE).reshape(-1, *x.shape)
    return ((loss(x + steps) - loss(x - steps)) / (2 * step)).reshape(x.shape)


def weighed(x, weights):
    return (x * weights.to(x)).sum((-1, -2))


def assert_right(ours, theirs, x):
    """Value and gradient, to 1% of the gradient's largest entry in float32."""
    tolerance, value = 1e-2 if x.dtype is torch.float32 else 1e-4, ours(x)
    expected = differences(theirs, x)
    assert_near(torch.autograd.grad(value, x)[0], expected, tolerance)
    exact = theirs(x.detach().cpu().double())
    assert abs(value.item() - exact) <= tolerance * max(abs(exact), expected.abs().max())


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)
@pytest.mark.parametrize("values", SPECTRA, ids=str)
@pytest.mark.parametrize("on_axes", [False, True])
def test_a_function_of_a_symmetric_matrix(device, dtype, values, on_axes):
    x = leaf(symmetric(values, on_axes), device, dtype)
    for function in FUNCTIONS.values():
        weights = torch.randn(x.shape)
        if on_axes:  # then the values' own gradients say nothing
            weights.fill_diagonal_(0)
        assert_right(
            lambda x: weighed(function_of(x, function), weights),  # noqa: B023
            lambda x: weighed(function_of(x, function, linalg.eigh), weights),  # noqa: B023
            x,
        )


@pytest.mark.parametrize("values", SPECTRA[:5], ids=str)
def test_a_loss_that_mixes_functions_and_values(device, values):
    weights = torch.randn(2, len(values), len(values))

    def loss(x, eigh=ng.safe_eigh):
        w, v = eigh((x + x.mT) / 2)
        root, inverse = (v * each[..., None, :] @ v.mT for each in (w.sqrt(), 1 / w))
        return weighed(root, weights[0]) + weighed(inverse, weights[1]) + w.log().sum(-1)

    assert_right(loss, lambda x: loss(x, linalg.eigh), leaf(symmetric(values), device))


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)
@pytest.mark.parametrize("values", [[1, 1, 1], [2, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0]], ids=str)
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 4)])
@pytest.mark.parametrize("on_axes", [False, True])
@pytest.mark.sample(30)
def test_a_function_of_singular_values(device, dtype, values, shape, on_axes):
    u, v = (linalg.qr(basis(size, 3, on_axes))[0] for size in shape)
    x, weights = leaf(u * torch.tensor(values) @ v.T, device, dtype), torch.randn(shape)
    for function in (lambda s: s.clamp(max=3), torch.tanh):

        def loss(x, svd=ng.safe_svd):
            u, s, vh = svd(x, False)
            return weighed(u * function(s)[..., None, :] @ vh, weights)  # noqa: B023

        assert_right(loss, lambda x: loss(x, linalg.svd), x)


def test_a_matrix_root_is_fitted_from_the_identity(device):
    x, target = leaf(torch.eye(2), device), torch.tensor([[1, 0.5], [0.5, 1]], device=device)
    optimizer = torch.optim.SGD([x], lr=0.5)
    for _ in range(80):
        optimizer.zero_grad()
        (function_of(x, torch.sqrt) - target).square().sum().backward()
        optimizer.step()
    assert_near(x, target @ target, 1e-3)


def test_a_large_cluster():
    x, weights = leaf(symmetric([1] * 150), "cpu"), torch.randn(150, 150)
    (gradient,) = torch.autograd.grad(weighed(function_of(x, torch.sqrt), weights), x)
    expected = (weights + weights.T) / 4
    assert (gradient - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("on_axes", [False, True])
def test_what_ignores_the_tie_stays_exact(device, on_axes):
    x = leaf(symmetric([0, 0, 0.5, 2, 2], on_axes), device)
    weights = torch.randn(5, 5)
    for loss in [
        lambda w, v: w.square().sum(-1) + (w + 1).log().sum(-1),
        lambda w, v: weighed(v[..., :2] @ v[..., :2].mT, weights),
        lambda w, v: weighed(v[..., 3:] @ v[..., 3:].mT, weights) * w.sum(-1),
        lambda w, v: weighed(v[..., 2:3] @ v[..., 2:3].mT, weights) * w[..., 2],
    ]:
        found = loss(*ng.safe_eigh((x + x.T) / 2))
        expected = differences(lambda x: loss(*linalg.eigh((x + x.mT) / 2)), x)  # noqa: B023
        assert_near(torch.autograd.grad(found, x)[0], expected, 1e-5)
    assert_near(ng.safe_eigh(x).eigenvalues[:3], [0, 0, 0.5], 2e-6)  # as a pseudo-inverse needs


def test_small_values_that_differ_keep_torchs_gradient(device):
    x = leaf(torch.tensor([1e-7, 6e-7, 1]).diag(), device)
    ours, theirs = (
        torch.autograd.grad(v[0, 0] * v[1, 0], x) for _, v in (ng.safe_eigh(x), linalg.eigh(x))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("values", [[0, 0, 1], [0, 0, 0]], ids=str)
def test_a_loss_with_no_gradient_gets_no_huge_one(device, values):
    x = leaf(torch.stack([symmetric(values, on_axes=k == 0) for k in range(30)]), device)
    w, v = ng.safe_eigh(x)
    (v[..., 0] @ torch.ones(3, device=device) + w[..., 0]).sum().backward()
    assert x.grad.abs().max() < 10


def test_only_a_tie_that_needs_a_gradient_is_moved_and_counted(device):
    x = torch.stack([torch.eye(2), torch.tensor([1.0, 2]).diag(), torch.eye(2) * torch.nan])
    assert ng.safe_eigh(x.to(device)).eigenvalues.tolist() == [[1, 1], [1, 2], [0, 0]]
    assert reasons() == {"nonfinite_input": 1}
    (moved, *others), _ = ng.safe_eigh(leaf(x, device))
    assert moved[0] < moved[1] and moved.tolist() == pytest.approx([1, 1], abs=2e-4)
    assert torch.stack(others).tolist() == [[1, 2], [0, 0]]
    assert reasons() == {"nonfinite_input": 1, "domain": 1}


def root_and_slope():
    weights = torch.randn(3, 3, dtype=DOUBLE)
    return lambda x: weighed(function_of(x, torch.sqrt), weights), (weights + weights.T) / 4


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def by_backward(loss, x, **options):
    return torch.autograd.grad(loss(x.requires_grad_()), x, **options)[0]


def by_double_backward(loss, x):
    steps = torch.eye(9, dtype=DOUBLE).reshape(9, 3, 3)
    return torch.stack([torch.autograd.functional.jvp(loss, x, y)[1] for y in steps]).reshape(3, 3)


def traced(loss, x):
    with ng.trace():
        return by_backward(loss, x)


ROUTES = {
    "with a graph": lambda loss, x: by_backward(loss, x, create_graph=True),
    "grad": lambda loss, x: torch.func.grad(loss)(x),
    "vmap": lambda loss, x: torch.vmap(torch.func.grad(loss))(x[None])[0],
    "forward mode": lambda loss, x: torch.func.jacfwd(loss)(x),
    "double backward": by_double_backward,
    "compiled": lambda loss, x: by_backward(compiled(loss), x),
    "traced": traced,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.torch_from(2, 10)
def test_every_route_has_the_gradient_at_a_tie(route):
    loss, slope = root_and_slope()
    assert_near(ROUTES[route](loss, torch.eye(3, dtype=DOUBLE)), slope, 1e-6)


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (2, 4)])
@pytest.mark.torch_from(2, 6)
def test_forward_mode_at_singular_values_of_zero(shape):
    def rebuilt(x):
        u, s, vh = ng.safe_svd(x)
        return u[:, : len(s)] * s @ vh[: len(s)]

    x = torch.randn(shape[0], 1, dtype=DOUBLE) @ torch.randn(1, shape[1], dtype=DOUBLE)
    change = torch.randn_like(x)
    assert_near(torch.func.jvp(rebuilt, (x,), (change,))[1], change, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_results_have_the_gradient_to_their_own_rounding(device, dtype):
    weights = torch.tensor([[1, 0.5], [0.5, -1]])
    x = leaf(torch.eye(2), device, dtype)
    weighed(function_of(x, torch.sqrt), weights).backward()
    assert_near(x.grad, weights / 2, 4 * torch.finfo(dtype).eps)


@pytest.mark.torch_from(2, 10)
def test_a_derivative_that_would_be_wrong_is_refused():
    (loss, _), x, func = root_and_slope(), torch.eye(3, dtype=DOUBLE), torch.func
    for derive, words in [
        (lambda: torch.autograd.functional.hessian(loss, x), "only its first derivative"),
        (lambda: func.hessian(loss)(x), "only its first derivative"),
        (lambda: func.jacfwd(func.jacfwd(loss))(x), "Use reverse mode"),
        (lambda: compiled(func.grad(loss))(x), "Use reverse mode"),
    ]:
        with pytest.raises(ng.NumguardError, match=words):
            derive()
