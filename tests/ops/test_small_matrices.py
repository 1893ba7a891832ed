"""The kernels for matrices of two to four rows, beside LAPACK in the same dtype and in float64."""

import pytest
import torch
from torch import linalg

import numguard as ng
from numguard._core import gateway
from tests.mock_gpu.journal import no_wait
from tests.ops.support import NAN, assert_near, assert_same_bits, layouts, leaf, reasons

DOUBLE = torch.float64
COUNT = 150  # more than a GPU's block takes, and no multiple of a CPU's lanes
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)
KINDS = ["random", "tied", "deficient", "integers", "tiny", "huge", "needle", "graded"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def rotations(size, count=COUNT):
    return linalg.qr(torch.randn(count, size, size, dtype=DOUBLE))[0]


def spectra(kind, size, count=COUNT):
    values = torch.rand(count, size, dtype=DOUBLE) + 0.5
    if kind == "tied":
        nudge = 10 ** (-17 * torch.rand(count, 1, dtype=DOUBLE)) * torch.arange(size)
        return torch.where(torch.rand(count, size) < 0.8, 1 + nudge, values)
    if kind == "deficient":
        return values * (torch.rand(count, size) < 0.5)
    if kind == "needle":
        return values * 10 ** (-12 * torch.rand(count, size, dtype=DOUBLE))
    return values


def draw(kind, size, dtype, symmetric=False, count=COUNT):
    """The matrices in units of their largest entry, in float64, and those units."""
    left = rotations(size, count)
    right = left if symmetric else rotations(size, count)
    x = left * spectra(kind, size, count)[:, None] @ right.mT
    if kind == "integers":
        x = torch.randint(-1, 2, x.shape).double()
        x = x @ x.mT if symmetric else x
    if kind == "graded":
        scales = 10 ** (-6 * torch.rand(2, count, size, 1, dtype=DOUBLE))
        x = x * scales[0] * scales[int(not symmetric)].mT
    limits = torch.finfo(dtype)
    unit = {"tiny": limits.tiny * 2**12, "huge": (limits.max / 4)}.get(kind, 1.0)
    x = (((x + x.mT) / 2 if symmetric else x) * unit).to(dtype)
    return x, unit


def size_of(x):
    return x.detach().cpu().double().abs().amax((-1, -2))


def wide(*tensors):
    return [x.detach().cpu().double() for x in tensors]


def assert_roundings(errors, dtype, most):
    is_lapacks = gateway.kernels is None  # whose SVD is off by up to 50 in float64
    assert errors.max() <= most * torch.finfo(dtype).eps * (5 if is_lapacks else 1)


def assert_orthogonal(vectors, dtype):
    assert_roundings(size_of(vectors @ vectors.mT - torch.eye(vectors.shape[-1])), dtype, 12)


@each_kind
@each_dtype
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.each_isa
def test_an_svd_rebuilds_its_matrix(device, kind, dtype, size):
    x, unit = draw(kind, size, dtype)
    u, s, vh = wide(*ng.safe_svd(x.to(device), on_bad="raise"))
    x, s = x.double() / unit, s / unit
    largest = linalg.svdvals(x)[:, 0].clamp(min=1e-300)
    assert_roundings(size_of(u * s[:, None] @ vh - x) / largest, dtype, 12)
    assert_orthogonal(u, dtype), assert_orthogonal(vh, dtype)
    assert (s.diff() <= 0).all() and not s.signbit().any()


@each_kind
@each_dtype
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.each_isa
def test_eigenvectors_rebuild_their_matrix(device, kind, dtype, size):
    x, unit = draw(kind, size, dtype, symmetric=True)
    x[::2] -= 0.75 * x[::2, :1, :1] * torch.eye(size)
    w, v = wide(*ng.safe_eigh(x.to(device), on_bad="raise"))
    x, w = x.double() / unit, w / unit
    largest = linalg.eigvalsh(x).abs().amax(1).clamp(min=1e-300)
    assert_roundings(size_of(v * w[:, None] @ v.mT - x) / largest, dtype, 12)
    assert_orthogonal(v, dtype)
    assert (w.diff() >= 0).all()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.not_on("reference")
def test_the_small_values_of_a_graded_matrix_keep_their_digits(device, size):
    x = draw("graded", size, torch.float32, symmetric=True)[0]
    exact = linalg.cholesky(x.double()).diagonal(0, 1, 2).prod(1).square()
    found = wide(ng.safe_eigh(x.to(device)).eigenvalues, ng.safe_svd(x.to(device)).S)
    for values in found:
        torch.testing.assert_close(values.prod(1), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["random", "tied", "tiny", "huge", "needle", "graded"])
@each_dtype
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.each_isa
def test_a_system_leaves_the_residual_of_rounding(device, kind, dtype, size):
    x, unit = draw(kind, size, dtype)
    right = (x.double() @ (torch.rand(COUNT, size, 2, dtype=DOUBLE) / size)).to(dtype)
    solution, solved = ng.safe_solve(x.to(device), right.to(device), return_mask=True)
    inverse, inverted = ng.safe_inv(x.to(device), return_mask=True)
    (x, right, solution, inverse), solved = wide(x, right, solution, inverse), solved.cpu()
    x, right, inverse = x / unit, right / unit, inverse * unit
    is_regular = linalg.cond(x) * torch.finfo(dtype).eps < 0.01
    assert solved[is_regular].all() and inverted.cpu()[is_regular].all()
    assert solved.all() or kind == "needle"
    for found, wanted in (solution, right), (inverse, torch.eye(size)):
        errors = size_of(x @ found - wanted) / (size_of(x) * size_of(found))
        # The inverse of a huge matrix is partly subnormal.
        assert_roundings(errors[solved & inverted.cpu()], dtype, 4 * size)


@each_kind
@each_dtype
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.each_isa
def test_a_cholesky_factor_rebuilds_its_matrix(device, kind, dtype, size):
    x, unit = draw(kind, size, dtype, symmetric=True)
    factor, untouched = wide(*ng.safe_cholesky(x.to(device), return_mask=True))
    x, factor, untouched = x.double() / unit, factor / unit**0.5, untouched.bool()
    errors = size_of(factor @ factor.mT - x) / size_of(x).clamp(min=1e-300)
    assert_roundings(errors * untouched, dtype, 4), assert_roundings(errors, dtype, 8 * size + 4)
    assert untouched[linalg.cond(x) * torch.finfo(dtype).eps < 0.01].all()
    assert torch.equal(factor, factor.tril())


def polar_and_values(svd):
    def function(x):
        u, s, vh = svd(x)
        return u @ vh + u[..., :1] @ vh[..., :1, :] + (s / s.detach()[..., :1])[..., None]

    return function


def projector_and_values(eigh):
    def function(x):
        w, v = eigh(x)
        return v[..., -1:] @ v[..., -1:].mT + (w / w.detach()[..., -1:])[..., None]

    return function


def solved_by(solve):
    return lambda x: solve(x, x.detach().flip(-1)[..., :2] / 4 + x[..., :1] / 4)


def with_sign_fixed(x):
    u, _, vh = linalg.svd(x)
    sign = (u @ vh).det().detach()[..., None, None]
    return torch.cat([u[..., :2], u[..., 2:] * sign], -1) @ vh


# Ours, torch's, whether the matrices are symmetric, and the sizes.
FUNCTIONS = {
    "inv": (ng.safe_inv, linalg.inv, False, [2, 3, 4]),
    "solve": (solved_by(ng.safe_solve), solved_by(linalg.solve), False, [2, 3, 4]),
    "cholesky": (ng.safe_cholesky, linalg.cholesky, True, [2, 3, 4]),
    "eigh": (projector_and_values(ng.safe_eigh), projector_and_values(linalg.eigh), True, [2, 3]),
    "svd": (polar_and_values(ng.safe_svd), polar_and_values(linalg.svd), False, [2, 3]),
    "nearest_rotation": (ng.safe_nearest_rotation, with_sign_fixed, False, [3]),
}
each_function = pytest.mark.parametrize(
    ("name", "size"), [(name, size) for name, each in FUNCTIONS.items() for size in each[3]]
)


def gradient_of(function, x, incoming, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, incoming.to(x), **options)[0]


@each_function
@pytest.mark.parametrize("condition", [1e1, 1e4])
@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_a_gradient_is_as_near_to_float64s_as_torchs(device, name, size, condition, scale):
    ours, theirs, symmetric, _ = FUNCTIONS[name]
    values = scale * condition ** -torch.linspace(0, 1, size, dtype=DOUBLE)
    left = rotations(size)
    x = (left * values @ (left if symmetric else rotations(size)).mT).float()
    x = (x + x.mT) / 2 if symmetric else x
    incoming = torch.randn_like(theirs(x)) * min(scale, 1)
    exact = gradient_of(theirs, x.double(), incoming)
    mine, torchs = (
        size_of(each.cpu() - exact) / size_of(exact)
        for each in (gradient_of(ours, x.to(device), incoming), gradient_of(theirs, x, incoming))
    )
    assert mine.median() <= 2 * torchs.median() and mine.max() <= 4 * torchs.max()


@each_function
def test_a_gradient_at_a_condition_of_1e12(device, name, size):
    ours, theirs, symmetric, _ = FUNCTIONS[name]
    left, values = rotations(size), torch.logspace(0, -12, size, dtype=DOUBLE)
    x = left * values @ (left if symmetric else rotations(size)).mT
    x = (x + x.mT) / 2 if symmetric else x
    incoming = torch.randn_like(theirs(x))
    found, expected = gradient_of(ours, x.to(device), incoming), gradient_of(theirs, x, incoming)
    assert (size_of(found.cpu() - expected) / size_of(expected)).max() < 1e12 * 2**-52 * 50


@pytest.mark.parametrize("op", [ng.safe_svd, ng.safe_eigh])
@pytest.mark.parametrize("kind", ["random", "tied", "deficient", "integers", "needle", "graded"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.torch_from(2, 6)
def test_every_route_has_the_same_vectors_and_moves_a_tie_alike(device, op, kind, size):
    x = leaf(draw(kind, size, DOUBLE, symmetric=op is ng.safe_eigh)[0], device, DOUBLE)
    weights = torch.randn_like(x)

    def loss(x):
        parts = op(x)
        u, values, vh = parts if op is ng.safe_svd else (parts[1], parts[0], parts[1].mT)
        return (u * values.tanh()[:, None] @ vh * weights).sum(), parts

    (value, parts), counted = loss(x), reasons()
    transformed, theirs = torch.func.grad(loss, has_aux=True)(x)
    torch.testing.assert_close(parts, theirs, rtol=0, atol=1e-13)
    assert reasons() == counted
    tolerance = 1e-2 if kind == "tied" else 1e-5  # just beside a tie, a quotient is that rough
    for other in transformed, torch.autograd.grad(value, x, create_graph=True)[0]:
        assert_near(other, torch.autograd.grad(value, x, retain_graph=True)[0], tolerance)


@pytest.mark.parametrize("name", ["inv", "solve", "cholesky"])
def test_every_route_fills_the_same_marginal_matrices(device, name):
    left, values = rotations(3, 1000), torch.ones(1000, 1, 3, dtype=DOUBLE)
    least, spread = (-4e-6, 4e-6) if name == "cholesky" else (0, 2e-6)
    values[..., 2] = least + spread * torch.rand(1000, 1)
    x = leaf(left * values @ left.mT, device)
    right = [torch.ones(3, device=device)] * (name == "solve")
    value = getattr(ng, f"safe_{name}")(x, *right)
    is_kept = value.flatten(1).any(1)
    assert 100 < is_kept.sum() < 900
    (gradient,) = torch.autograd.grad(value, x, torch.randn_like(value), create_graph=True)
    assert torch.equal(gradient.flatten(1).any(1), is_kept)


@pytest.mark.parametrize("op", [ng.safe_svd, ng.safe_eigh])
def test_every_kind_of_input_has_the_same_vectors(op):
    class Subclass(torch.Tensor):
        pass

    x = draw("random", 3, torch.bfloat16, symmetric=True)[0].float()
    for other in x.as_subclass(Subclass), x.flip(0).numpy()[::-1], x.bfloat16():
        for found, expected in zip(op(other), op(x), strict=True):
            found = torch.as_tensor(found).as_subclass(torch.Tensor)
            assert_same_bits(found, expected.to(found.dtype))


@each_function
@pytest.mark.each_isa
def test_a_matrix_gets_the_same_whatever_its_neighbours_and_layout(device, name, size):
    function, _, symmetric, _ = FUNCTIONS[name]
    x = torch.cat([draw(kind, size, torch.float32, symmetric, 19)[0] for kind in KINDS]).to(device)
    x[5, -1, 0] = NAN
    incoming, order = torch.randn_like(function(x)), torch.randperm(len(x), device=device)
    op = getattr(ng, f"safe_{name}")

    def results(x, incoming):
        found = op(x, x[..., 0]) if name == "solve" else op(x)
        gradient = gradient_of(lambda x: function(x).nan_to_num(), x, incoming)
        return [*(found if isinstance(found, tuple) else [found]), gradient]

    expected = [each[order] for each in results(x, incoming)]
    for both in zip(layouts(x[order]), layouts(incoming[order]), strict=True):
        torch.testing.assert_close(results(*both), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [2, 3])
def test_what_is_exact_stays_exact(device, size):
    values = torch.tensor([41.0, 3.0, 1e-12], device=device)[:size]
    x, identity = values.diag(), torch.eye(size, device=device)
    assert torch.equal(ng.safe_svd(x).S, values)
    assert torch.equal(ng.safe_eigh(x).eigenvalues, values.flip(0))
    for part in *ng.safe_svd(identity)[::2], ng.safe_eigh(identity)[1], ng.safe_inv(identity):
        assert torch.equal(part, identity)
    pose = torch.eye(4, device=device).repeat(50, 1, 1)
    pose[:, :3] = torch.randn(50, 3, 4)
    assert torch.equal(ng.safe_inv(pose)[:, 3], pose[:, 3])


@pytest.mark.not_on("reference")
def test_a_quotient_that_should_be_exact_is(device):
    numbers = torch.arange(1.0, 401, device=device).reshape(-1, 2)
    assert ng.safe_solve(numbers.diag_embed(), numbers).eq(1).all()


@pytest.mark.parametrize("sides", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("wanted", [[0], [1], [0, 1]], ids=str)
def test_one_bad_right_side_fills_its_system(device, sides, wanted):
    inputs = (
        draw("random", 3, DOUBLE)[0].to(device),
        torch.randn(COUNT, 3, sides).double().to(device),
    )
    good = torch.arange(COUNT, device=device) != 140
    inputs[1][140, 1, -1] = NAN
    chosen = [inputs[k].requires_grad_() for k in wanted]
    value, mask = ng.safe_solve(*inputs, fill=7, return_mask=True)
    assert torch.equal(mask, good) and value[140].eq(7).all()
    assert reasons() == {"nonfinite_input": 1}
    plain = linalg.solve(inputs[0][good], inputs[1][good])
    torch.testing.assert_close(value[good], plain)
    torch.testing.assert_close(
        *[torch.autograd.grad(y.sin().sum(), chosen) for y in (value, plain)]
    )


@pytest.mark.parametrize("op", [ng.safe_svd, ng.safe_eigh])
def test_each_part_can_be_changed_in_place_or_left_unused(device, op):
    x = leaf(draw("random", 3, DOUBLE, symmetric=True)[0], device, DOUBLE)
    for place in range(len(op(x))):
        parts, untouched = op(x), op(x)
        parts[place][..., -1] *= -1
        assert_same_bits(
            *[torch.autograd.grad(y[place].pow(4).sum(), x)[0] for y in (parts, untouched)]
        )
        found, with_graph = (
            torch.autograd.grad(op(x)[place].sin().sum(), x, create_graph=graph)[0]
            for graph in (False, True)
        )
        assert_near(found, with_graph, 1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_graph_captures_both_passes_at_ties_and_faults(cuda_device, name, dtype):
    function = FUNCTIONS[name][0]
    hard = torch.stack([torch.eye(3), torch.ones(3, 3), torch.full((3, 3), NAN), -torch.eye(3)])
    hard, x = hard.to(cuda_device, dtype), torch.zeros(4, 3, 3, device=cuda_device, dtype=dtype)
    incoming = torch.randn_like(function(x))
    with no_wait():
        expected = gradient_of(function, hard, incoming)
        gradient_of(function, hard, incoming, create_graph=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradient_of(function, x, incoming)
    x.copy_(hard), graph.replay()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
