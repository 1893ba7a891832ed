"""Inverses, systems and decompositions. Cholesky has a file of its own."""

import pytest
import torch
from torch import linalg

import numguard as ng
from tests.ops.support import (
    INF,
    NAN,
    assert_near,
    assert_same_bits,
    check_derivatives,
    each_float,
    layouts,
    leaf,
    random_bits,
    reasons,
)

DOUBLE = torch.float64
# A gradient at a distance d from a tie is off by 1e-16 / d, and a difference divides by d again.
OFF_A_TIE = 1e-4


def regular(*shape):
    return torch.randn(*shape, dtype=DOUBLE) + 2 * shape[-1] ** 0.5 * torch.eye(*shape[-2:])


def with_values(values, rows, columns):
    left, right = (
        linalg.qr(torch.randn(size, len(values), dtype=DOUBLE))[0] for size in (rows, columns)
    )
    return left * torch.tensor(values, dtype=DOUBLE) @ right.T


def with_gradients(value, inputs):
    return [value, *torch.autograd.grad(value.sin().sum(), inputs)]


def nearest_rotation(x, svd=ng.safe_svd):
    u, _, vh = svd(x, False)
    return u @ vh


def normal_of(points):
    normal = ng.safe_svd(points, False).Vh[-1]
    return normal.outer(normal)


def rank_one_part(x):
    u, s, vh = ng.safe_svd(x)
    return s[0] * u[:, 0].outer(vh[0])


@pytest.mark.parametrize("size", [1, 3, 5, 12])
def test_a_bad_matrix_is_filled_and_the_others_are_torchs(device, size):
    start = regular(6, size, size).float()
    start[1], start[3, 0, -1], start[4] = 0, NAN, torch.eye(size) * 1e-39
    good = [0, 2, 5]
    for x in layouts(start.to(device)):
        right = torch.ones(6, size, 2, device=device, requires_grad=True)
        inputs = x.requires_grad_(), right
        for ours, theirs, count in ((ng.safe_inv, linalg.inv, 1), (ng.safe_solve, linalg.solve, 2)):
            value, mask = ours(*inputs[:count], fill=7, return_mask=True)
            assert mask.nonzero()[:, 0].tolist() == good and value[~mask].eq(7).all()
            assert reasons() == {"zero_denominator": 1, "nonfinite_input": 1, "overflow": 1}
            mask &= False  # the caller's to change
            plain = theirs(*[each[good] for each in inputs[:count]])
            found, expected = (with_gradients(y, inputs[:count]) for y in (value, plain))
            torch.testing.assert_close([found[0][good], *found[1:]], expected)
    if size != 3:  # which is not torch's to invert
        assert_same_bits(ng.safe_inv(start.to(device))[good], linalg.inv(start.to(device)[good]))


@pytest.mark.parametrize(
    ("a", "b", "left"),
    [
        ((3, 3), (3,), True),
        ((4, 3, 3), (3,), True),
        ((4, 3, 3), (4, 3), True),
        ((3, 3, 3), (3, 3), True),
        ((3, 3), (4, 3, 2), True),
        ((4, 1, 3, 3), (5, 3, 2), True),
        ((4, 3, 3), (2, 3), False),
        ((0, 3, 3), (3, 2), True),
    ],
)
def test_systems_take_torchs_shapes(device, a, b, left):
    inputs = leaf(regular(*a), device, DOUBLE), leaf(torch.randn(b), device, DOUBLE)
    torch.testing.assert_close(
        *[with_gradients(op(*inputs, left=left), inputs) for op in (ng.safe_solve, linalg.solve)]
    )
    if a[0]:
        check_derivatives(lambda *given: ng.safe_solve(*given, left=left), inputs)


def test_a_shared_operand_gets_nothing_from_a_bad_system(device):
    a, b = leaf(regular(3, 3), device), leaf([[[1], [2], [3]], [[INF], [0], [0]]], device)
    value, mask = ng.safe_solve(a, b, return_mask=True)
    assert mask.tolist() == [True, False]
    torch.testing.assert_close(
        with_gradients(value, a)[1], with_gradients(linalg.solve(a, b[0]), a)[1]
    )


@pytest.mark.parametrize("shape", [(1, 1), (5, 4, 4), (2, 3, 7, 4), (2, 4, 5), (12, 9), (0, 3, 3)])
@pytest.mark.parametrize("full", [False, True])
def test_a_healthy_decomposition_is_torchs(device, shape, full):
    x = leaf(torch.randn(shape), device, DOUBLE)
    square = x[..., : min(shape[-2:]), : min(shape[-2:])]
    for ours, theirs in [
        (ng.safe_svd(x, full, on_bad="raise"), linalg.svd(x, full)),
        (ng.safe_eigh(square, "UL"[full], on_bad="raise"), linalg.eigh(square, "UL"[full])),
    ]:
        assert all(torch.equal(getattr(ours, name), getattr(theirs, name)) for name in ours._fields)
        weights = [torch.randn_like(part) for part in theirs]
        if len(weights) == 3:  # torch ignores the vectors that complete a basis
            weights[0][..., min(shape[-2:]) :], weights[2][..., min(shape[-2:]) :, :] = 0, 0
        torch.testing.assert_close(
            *[torch.autograd.grad(each, x, weights, retain_graph=True) for each in (ours, theirs)]
        )


@pytest.mark.parametrize("shape", [(3, 3), (5, 2, 2), (2, 3, 7, 3), (2, 2, 5)])
@pytest.mark.parametrize("upper", [False, True])
def test_a_small_decomposition_is_torchs_but_for_signs(device, shape, upper):
    def signed(vectors):
        return vectors * vectors.detach()[..., :1, :].sign()

    def results(svd, eigh):
        (u, s, vh), (w, v) = svd(x, False), eigh(square, "UL"[upper])
        parts = [signed(u), s, signed(vh.mT), w, signed(v)]
        return parts, torch.autograd.grad(sum(each.sin().sum() for each in parts), x)

    x = leaf(torch.randn(shape), device, DOUBLE)
    square = x[..., : min(shape[-2:]), : min(shape[-2:])]
    torch.testing.assert_close(results(ng.safe_svd, ng.safe_eigh), results(linalg.svd, linalg.eigh))


@pytest.mark.parametrize("shape", [(8, 9), (2, 5), (5, 3)])
def test_a_null_space_has_its_gradient(device, shape):
    def projector(x):
        u, _, vh = ng.safe_svd(x)
        basis = (u.T if shape[0] > shape[1] else vh)[min(shape) :]
        return basis.T @ basis

    check_derivatives(projector, [leaf(torch.randn(shape), device, DOUBLE)])


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)
@pytest.mark.parametrize("size", [2, 3, 6, 20])
def test_singular_to_working_precision_whatever_the_scale(device, dtype, size):
    count = 2400 // size
    thin = torch.randn(count, size, size - 1, dtype=dtype)
    rows, columns = (10 ** (8 * torch.rand(2, count, size, 1) - 4)).to(dtype)
    hard = torch.logspace(0, -4 if dtype is torch.float32 else -12, size, dtype=DOUBLE).tolist()
    for matrices, is_regular in [
        (thin @ thin.mT, False),
        (regular(count, size, size).to(dtype) * rows * columns.mT, True),
        (torch.stack([with_values(hard, size, size) for _ in range(20)]).to(dtype), True),
    ]:
        x, right = matrices.to(device), torch.ones(size, dtype=dtype, device=device)
        for _, mask in ng.safe_inv(x, return_mask=True), ng.safe_solve(x, right, return_mask=True):
            assert mask.tolist() == [is_regular] * len(x)
        assert reasons() == ({} if is_regular else {"zero_denominator": count})
    # Such scales spoil LAPACK's pivoting, whose errors can then hide the odd one by chance.
    for scales in rows, columns.mT:
        x = (thin @ torch.randn_like(thin).mT * scales).to(device)
        for _, mask in ng.safe_inv(x, return_mask=True), ng.safe_solve(x, right, return_mask=True):
            assert mask.sum() <= 2


@pytest.mark.parametrize("gap", [0, 1e-15, 1e-7, 1e-3])
@pytest.mark.parametrize(
    ("function", "values", "shape"),
    [
        (nearest_rotation, [1, 1, 1], (3, 3)),
        (nearest_rotation, [3, 2, 2], (5, 3)),
        (nearest_rotation, [2, 2, 1], (3, 4)),
        (normal_of, [1, 1, 0], (6, 3)),
        (rank_one_part, [2, 0, 0], (3, 3)),
        (rank_one_part, [2, 0, 0], (3, 5)),
        (rank_one_part, [2, 1, 1], (4, 3)),
    ],
)
@pytest.mark.each_value_once
def test_derivatives_at_and_around_equal_singular_values(device, gap, function, values, shape):
    x = leaf(
        with_values([each + gap * (3 - k) for k, each in enumerate(values)], *shape), device, DOUBLE
    )
    function(x)
    assert reasons() == ({"domain": 1} if gap < 1e-10 else {})
    if gap == 1e-7:  # where terms of 1 / gap^2 cancel in a second derivative, as in torch's
        assert torch.autograd.gradcheck(function, [x], check_forward_ad=True)
    else:
        check_derivatives(function, [x], eps=OFF_A_TIE)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (3, 3)])
@pytest.mark.torch_from(2, 6)
def test_small_singular_values_cost_the_reference_no_digits(shape):
    x = with_values([2, 2e-4, 1e-4], *shape)
    exact, found = (torch.func.jacrev(rank_one_part)(each) for each in (x, x.float()))
    assert_near(found, exact, 1e-5)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (2, 2)])
@pytest.mark.torch_from(2, 6)
def test_third_derivatives_equal_torchs(shape):
    def third(svd, eigh):
        def function(x):
            (u, s, vh), (w, v) = svd(x, False), eigh(x @ x.T)
            return (u**2).sum(1).sin() @ w + (s * vh.T**2).sin().sum() + (v**2)[0] @ w

        return torch.func.jacrev(torch.func.jacrev(torch.func.grad(function)))(x)

    x = torch.randn(shape, dtype=DOUBLE)
    torch.testing.assert_close(third(ng.safe_svd, ng.safe_eigh), third(linalg.svd, linalg.eigh))


@pytest.mark.parametrize("gap", [0, 1e-15, 1e-3])
def test_derivatives_at_and_around_equal_eigenvalues(device, gap):
    def normal(x):
        values, vectors = ng.safe_eigh(x + x.T)
        return vectors[:, 0].outer(vectors[:, 0]) * values[0].exp() * values[1:].sum()

    basis = linalg.qr(torch.randn(3, 3, dtype=DOUBLE))[0]
    x = leaf(basis * torch.tensor([0, 1, 1 + gap], dtype=DOUBLE) @ basis.T, device, DOUBLE)
    normal(x)
    assert reasons() == ({"domain": 1} if gap < 1e-10 else {})
    check_derivatives(normal, [x], eps=OFF_A_TIE)


def test_the_nearest_rotation_of_a_rotation_in_float32(device):
    rotation = leaf(nearest_rotation(torch.randn(200, 3, 3, dtype=DOUBLE)), device)
    incoming = torch.randn_like(rotation)
    (gradient,) = torch.autograd.grad(nearest_rotation(rotation), rotation, incoming)
    assert_near(gradient, (incoming - rotation @ incoming.mT @ rotation) / 2, 1e-5)
    assert reasons() == {"domain": 200}
    ng.safe_svd(rotation.detach(), on_bad="raise")  # with no gradient, a tie is no fault


def test_a_large_matrix_is_read_to_its_last_number(device):
    """A GPU's block takes a row in runs of 256 numbers, and a packed result in runs of 2,048."""
    size, places = 290, [(0, 0), (255, 255), (289, 224), (256, 256), (289, 289)]
    x = torch.randn(size, size, dtype=DOUBLE)
    x = (x @ x.T / size + torch.eye(size)).repeat(len(places) + 1, 1, 1)
    for item, place in enumerate(places, 1):
        x[item][place] = INF
    x, good = leaf(x, device, DOUBLE), [True] + [False] * len(places)
    for ours, theirs, loss in [
        (ng.safe_inv, linalg.inv, lambda inverse: inverse),
        (ng.safe_cholesky, linalg.cholesky, lambda factor: factor),
        (ng.safe_eigh, linalg.eigh, lambda parts: parts[1] * parts[0][..., None, :] @ parts[1].mT),
    ]:
        value, mask = ours(x, return_mask=True)
        assert mask.tolist() == good and reasons() == {"nonfinite_input": len(places)}
        found, expected = with_gradients(loss(value), x), with_gradients(loss(theirs(x[0])), x)
        torch.testing.assert_close([found[0][0], found[1]], expected)
        assert found[0].isfinite().all()


def test_only_the_triangle_that_is_read_must_be_finite(device):
    x = torch.tensor([[2, NAN], [0, 1]], device=device)
    (values, _), mask = ng.safe_eigh(torch.stack([x, x.T]), return_mask=True)
    assert values.tolist() == [[1, 2], [0, 0]] and mask.tolist() == [True, False]
    assert ng.safe_eigh(x.T, "U").eigenvalues.tolist() == [1, 2]


@each_float
@pytest.mark.parametrize(
    "op", [ng.safe_inv, ng.safe_solve, ng.safe_svd, ng.safe_eigh, ng.safe_cholesky]
)
@pytest.mark.parametrize("size", [3, 9])
def test_random_bits_stay_finite(device, dtype, op, size):
    shape = (300 // size, size, size)
    spared = torch.rand(shape[0]) < 0.3
    wild = (torch.rand(shape) < 2 / size**2) & ~spared[:, None, None]
    start = regular(*shape)
    x = leaf(
        torch.where(wild, random_bits(shape, dtype), (start @ start.mT).to(dtype)), device, dtype
    )
    inputs = [x, leaf(x[..., 0].detach(), device, dtype)][: 1 + (op is ng.safe_solve)]
    value, mask = op(*inputs, return_mask=True)
    parts = value if isinstance(value, tuple) else [value]
    assert all(part.isfinite().all() and part.dtype is dtype for part in parts)
    assert mask.cpu()[spared].all() and sum(reasons().values()) >= (~mask).sum() > 0
    incoming = [random_bits(part.shape, dtype).nan_to_num().to(device) for part in parts]
    for gradient in torch.autograd.grad(parts, inputs, incoming):
        assert op is ng.safe_cholesky or gradient[~mask].eq(0).all()
        assert not gradient.isnan().any() if dtype is torch.float16 else gradient.isfinite().all()


@pytest.mark.parametrize(
    "op", [ng.safe_inv, lambda x: ng.safe_svd(x).U, lambda x: ng.safe_eigh(x)[1]]
)
def test_an_incoming_nan_passes_at_a_valid_matrix_only(device, op):
    x = leaf(torch.stack([torch.eye(2), torch.full((2, 2), NAN)]), device)
    op(x).backward(torch.full_like(x, NAN))
    assert x.grad[0].isnan().any() and x.grad[1].eq(0).all()


def test_out_and_errors():
    x, out = torch.randn(3, 3), (torch.empty(0), torch.empty(0), torch.empty(0))
    assert all(a is b for a, b in zip(ng.safe_svd(x, out=out), out, strict=True))
    torch.testing.assert_close(out[0] * out[1] @ out[2], x)
    with pytest.raises(
        ng.NonFiniteError, match=r"1 of 2 matrices is invalid(.|\n)*\[1\]: diagonal = \(1, 1\)"
    ):
        ng.safe_inv(torch.stack([torch.eye(2), torch.ones(2, 2)]), on_bad="raise")
    for call, words in [
        (lambda: ng.safe_inv(torch.ones(2, 3)), r"A must have shape \(..., n, n\), not \(2, 3\)"),
        (lambda: ng.safe_svd(torch.ones(3)), r"\(..., m, n\)"),
        (lambda: ng.safe_eigh(x, "X"), "UPLO"),
        (lambda: ng.safe_solve(x, torch.ones(2)), "do not fit A X = B"),
        (lambda: ng.safe_solve(x, torch.ones(3, 2), left=False), "do not fit X A = B"),
        (lambda: ng.safe_inv(x, fill=NAN), "fill"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
