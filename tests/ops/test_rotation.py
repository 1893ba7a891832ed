import math

import pytest
import torch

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
SINGULAR_ANGLES = [0, 1e-30, 1e-12, 1e-6, 1e-3, math.pi - 1e-3, math.pi - 1e-6, math.pi - 1e-12]
# Each op, and the last dimensions of its inputs.
OPS = {
    "axis_angle_to_matrix": (ng.safe_axis_angle_to_matrix, [(3,)]),
    "matrix_to_axis_angle": (ng.safe_matrix_to_axis_angle, [(3, 3)]),
    "quaternion_to_matrix": (ng.safe_quaternion_to_matrix, [(4,)]),
    "matrix_to_quaternion": (ng.safe_matrix_to_quaternion, [(3, 3)]),
    "angle of matrices": (ng.safe_rotation_angle, [(3, 3)] * 2),
    "angle of quaternions": (ng.safe_rotation_angle, [(4,)] * 2),
}
each_op = pytest.mark.parametrize("name", OPS)


def vectors(angles):
    angles = torch.as_tensor(angles, dtype=DOUBLE)
    axes = torch.randn(len(angles), 3, dtype=DOUBLE)
    return axes / axes.norm(dim=1, keepdim=True) * angles[:, None]


def exponential(vector):
    """The rotation by its definition, which is smooth everywhere."""
    basis = torch.eye(3, dtype=vector.dtype, device=vector.device)
    return torch.linalg.cross(*torch.broadcast_tensors(basis, vector[..., None, :])).matrix_exp()


def rotations(form, *batch):
    vector = torch.randn(*batch, 3, dtype=DOUBLE)
    return exponential(vector) if form == (3, 3) else torch.randn(*batch, *form, dtype=DOUBLE) * 2


@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32], ids=str)
def test_values_equal_scipy(device, dtype):
    scipy = pytest.importorskip("scipy.spatial.transform").Rotation
    short = SINGULAR_ANGLES[: 8 if dtype is DOUBLE else 6]
    vector = vectors(short * 8 + (torch.rand(300) * 3.1).tolist())
    theirs, other = scipy.from_rotvec(vector.numpy()), scipy.random(len(vector), 0)
    matrix = torch.tensor(theirs.as_matrix())
    quaternion = torch.tensor(theirs.as_quat(canonical=True)).roll(1, 1)
    far = vectors(torch.rand(100) * 20)

    def check(op, inputs, expected, ulps=4):
        found = op(*[torch.as_tensor(x).to(device, dtype) for x in inputs], on_bad="raise")
        assert_near(found, expected, ulps * torch.finfo(dtype).eps)

    check(ng.safe_axis_angle_to_matrix, [vector], matrix, 8)
    check(ng.safe_axis_angle_to_matrix, [far], scipy.from_rotvec(far.numpy()).as_matrix(), 40)
    check(ng.safe_quaternion_to_matrix, [quaternion * -3], matrix, 8)
    check(ng.safe_matrix_to_quaternion, [matrix], quaternion)
    check(ng.safe_matrix_to_axis_angle, [matrix], vector)
    check(ng.safe_rotation_angle, [matrix], theirs.magnitude())
    apart = (other.inv() * theirs).magnitude()
    check(ng.safe_rotation_angle, [matrix, other.as_matrix()], apart)
    check(ng.safe_rotation_angle, [quaternion, torch.tensor(other.as_quat()).roll(1, 1)], apart)


def of_matrices(matrix, other, **options):
    ops = ng.safe_matrix_to_quaternion, ng.safe_matrix_to_axis_angle, ng.safe_rotation_angle
    pairs = (matrix, other), (other, matrix)
    return [op(matrix, **options) for op in ops] + [ops[2](*pair, **options) for pair in pairs]


@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32], ids=str)
@pytest.mark.parametrize(("scale", "stretch"), [(0.1, 0), (1, 1e-5), (1e30, 0.3), (1e-30, 3)])
@pytest.mark.each_isa
def test_a_scaled_or_sheared_matrix_stands_for_its_nearest_rotation(device, dtype, scale, stretch):
    rotation, axes = exponential(vectors(torch.rand(70) * 2 + 0.2)), rotations((3, 3), 70)
    other = exponential(vectors([0.1]))
    sizes = (torch.rand(70, 1, 3, dtype=DOUBLE) * stretch).exp() * scale
    sizes[::3] = 1  # some lanes need no search
    matrix = leaf(rotation @ (axes * sizes @ axes.mT), device, dtype)
    exact = leaf(matrix.detach(), "cpu", DOUBLE)
    # Newton's iteration as the books have it, whose derivative holds at equal singular values too.
    nearest = exact / sizes.amax(2, keepdim=True)
    for _ in range(12):
        nearest = (nearest + nearest.inverse().mT) / 2
    assert_near(nearest, rotation, 1e-5)
    found = of_matrices(matrix, other.to(matrix), on_bad="raise")
    for ours, theirs in zip(found, of_matrices(nearest, other), strict=True):
        weights, tolerance = torch.randn_like(theirs), 300 * torch.finfo(dtype).eps
        assert_near(ours, theirs, tolerance)
        (gradient,) = torch.autograd.grad(ours, matrix, weights.to(ours))
        (expected,) = torch.autograd.grad(theirs, exact, weights, retain_graph=True)
        unit = sizes.amax(2, keepdim=True)
        assert_near(gradient.cpu() * unit, expected * unit, tolerance)


def test_a_sheared_matrix_has_scipys_rotation(device):
    scipy = pytest.importorskip("scipy.spatial.transform").Rotation
    matrix = torch.randn(300, 3, 3, dtype=DOUBLE)
    matrix = matrix * matrix.det().sign()[:, None, None]
    u, _, vh = torch.linalg.svd(matrix)  # which SciPy does itself from 1.15 on
    expected = scipy.from_matrix((u @ vh).numpy()).as_rotvec()
    assert_near(ng.safe_matrix_to_axis_angle(matrix.to(device), on_bad="raise"), expected, 1e-12)


@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32], ids=str)
def test_a_mirror_or_a_singular_matrix_is_no_rotation(device, dtype):
    sizes = torch.tensor([[1, 1, -1], [-2, -2, -2], [1, 1, 0], [3, 0, 0], [0, 0, 0]]).repeat(20, 1)
    matrix = leaf(rotations((3, 3), 100) * sizes[:, None] @ rotations((3, 3), 100), device, dtype)
    for value, mask in of_matrices(matrix, matrix.detach(), return_mask=True):
        assert not mask.any() and torch.autograd.grad(value.sum(), matrix)[0].eq(0).all()
    assert ng.events() == {
        ("safe_matrix_to_quaternion", "domain"): 100,
        ("safe_matrix_to_axis_angle", "domain"): 100,
        ("safe_rotation_angle", "domain"): 300,
    }
    with pytest.raises(ng.NonFiniteError, match="A mirror or a singular matrix"):
        ng.safe_matrix_to_quaternion(matrix, on_bad="raise")


def test_a_tiny_rotation_keeps_its_digits(device):
    vector = vectors([1e-30, 1e-20, 1e-10, 1e-4]).float().to(device)
    matrix = ng.safe_axis_angle_to_matrix(vector)
    exact = {"rtol": 1e-6, "atol": 0}
    torch.testing.assert_close(ng.safe_matrix_to_axis_angle(matrix), vector, **exact)
    torch.testing.assert_close(ng.safe_rotation_angle(matrix), ng.safe_norm(vector), **exact)


def test_the_gradient_at_the_identity(device):
    vector = leaf([0, 0, 0], device)
    ng.safe_axis_angle_to_matrix(vector, on_bad="raise")[1, 0].backward()
    assert vector.grad.tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32], ids=str)
def test_gradients_are_the_true_limits(device, dtype):
    start = vectors(SINGULAR_ANGLES[:6] * 3 + [1, 2, 3]).to(dtype)
    vector, exact = leaf(start, device, dtype), leaf(start, "cpu", DOUBLE)
    incoming, tolerance = torch.randn(len(start), 3, 3), 16 * torch.finfo(dtype).eps
    matrix = ng.safe_axis_angle_to_matrix(vector)

    def gradient(value, weights, x=vector):
        return torch.autograd.grad(value, x, weights.to(value), retain_graph=True)[0]

    expected = gradient(exponential(exact), incoming, exact)
    assert_near(gradient(matrix, incoming), expected, tolerance)
    again = ng.safe_quaternion_to_matrix(ng.safe_matrix_to_quaternion(matrix))
    assert_near(gradient(again, incoming), expected, tolerance)
    assert_near(
        gradient(ng.safe_matrix_to_axis_angle(matrix), incoming[:, 0]), incoming[:, 0], tolerance
    )
    turned = start.double().norm(dim=1) > 0
    axes = gradient(ng.safe_rotation_angle(matrix), torch.ones(len(start))).cpu()
    assert_near(axes[turned], torch.nn.functional.normalize(exact[turned], eps=0), tolerance)


@pytest.mark.parametrize("angle", [0, 1e-9, 1e-4, 0.2, 1, math.pi - 1e-4, math.pi, 2 * math.pi, 7])
@pytest.mark.sample(4)
def test_derivatives_at_and_around_each_singular_point(device, angle):
    vector = vectors([angle] * 3)
    quaternion = torch.cat(
        [torch.full((3, 1), math.cos(angle / 2), dtype=DOUBLE), vectors([math.sin(angle / 2)] * 3)],
        1,
    )
    matrix = exponential(vector)
    cases = [(ng.safe_axis_angle_to_matrix, [vector]), (ng.safe_quaternion_to_matrix, [quaternion])]
    if angle == math.pi:  # where the sign of these two flips, but not the rotation
        cases += [
            (lambda m: ng.safe_quaternion_to_matrix(ng.safe_matrix_to_quaternion(m)), [matrix]),
            (lambda m: ng.safe_axis_angle_to_matrix(ng.safe_matrix_to_axis_angle(m)), [matrix]),
        ]
    else:
        cases += [
            (ng.safe_matrix_to_quaternion, [matrix]),
            (ng.safe_matrix_to_axis_angle, [matrix]),
        ]
    if abs(math.sin(angle)) > 0.1 or angle == math.pi - 1e-4:
        first = rotations((3, 3), 3)
        cases += [
            (ng.safe_rotation_angle, [first, first @ matrix]),
            (ng.safe_rotation_angle, [quaternion, torch.tensor([2.0, 0, 0, 0])]),
        ]
    for function, inputs in cases:
        check_derivatives(function, [leaf(x, device, DOUBLE) for x in inputs])
    assert ng.events() == {}


def test_exactly_half_a_turn_is_the_limit_from_one_side(device):
    axis = torch.tensor([0.0, 0.6, 0.8], dtype=DOUBLE)
    exactly, nearly = 2 * axis.outer(axis) - torch.eye(3), exponential(axis * (math.pi - 1e-9))
    for op in (ng.safe_matrix_to_axis_angle, ng.safe_matrix_to_quaternion):
        at, near = (
            (op(x.to(device)), torch.autograd.functional.jacobian(op, x.to(device)))
            for x in (exactly, nearly)
        )
        torch.testing.assert_close(at, near)


@pytest.mark.parametrize("form", [(3, 3), (4,)])
def test_the_angle_has_no_gradient_at_its_two_kinks(device, form):
    some = rotations(form, 40).float()
    identity = torch.eye(3) if form == (3, 3) else torch.eye(4)[0]
    half = torch.tensor([1.0, -1, -1]).diag() if form == (3, 3) else torch.eye(4)[1]
    a, b = (torch.cat([some, each[None]]).to(device) for each in (identity, half))
    assert ng.safe_rotation_angle(a, b, on_bad="raise").tolist() == pytest.approx(
        [0] * 40 + [math.pi], abs=0, rel=1e-7
    )
    angle, mask = ng.safe_rotation_angle(a.requires_grad_(), b, return_mask=True)
    angle.sum().backward()
    assert mask.all() and a.grad.eq(0).all() and reasons() == {"domain": 41}


@each_op
@each_float
@pytest.mark.each_isa
def test_every_layout_and_size_equals_the_reference_in_float64(device, name, dtype):
    op, forms = OPS[name]
    for batch in ((1,), (2, 35), (2100,)):
        start = [rotations(form, *batch).to(dtype) for form in forms]
        exact = [x.double() for x in start]
        expected, pull = torch.func.vjp(op, *exact)  # a transform takes the reference
        incoming = torch.randn(expected.shape).to(dtype)
        tolerance = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 32)
        results = []
        for *inputs, weights in zip(
            *(layouts(x.to(device)) for x in (*start, incoming)), strict=True
        ):
            value = op(*[x.requires_grad_() for x in inputs])
            results.append([value, *torch.autograd.grad(value, inputs, weights)])
            assert value.dtype is dtype
            if batch[0] > 2 and len(results) == 2:  # the emulator is slow
                break
        for result in results:
            for actual, right in zip(result, [expected, *pull(incoming.double())], strict=True):
                assert_near(actual, right, tolerance)


@each_op
@each_float
@pytest.mark.each_isa
def test_random_bits_stay_finite_and_spare_the_healthy(device, name, dtype):
    op, forms = OPS[name]
    clean = [rotations(form, 1500).to(dtype) for form in forms]
    spoilt = torch.rand(1500) < 0.5
    inputs = [x.clone() for x in clean]
    for x in inputs:
        x[spoilt] = random_bits(x.shape, dtype)[spoilt]
    finite = torch.stack([x.flatten(1).isfinite().all(1) for x in inputs]).all(0)
    inputs = [leaf(x, device, dtype) for x in inputs]
    value, mask = op(*inputs, return_mask=True)
    counts, mask = reasons(), mask.cpu()
    assert value.isfinite().all() and mask[~spoilt].all() and not mask[~finite].any()
    assert counts["nonfinite_input"] == (~finite).sum()
    kinks = (mask & ((value == 0) | (value >= 3.14)).cpu()).sum() if "angle of" in name else 0
    assert 0 <= sum(counts.values()) - (~mask).sum() <= kinks
    assert_same_bits(value.cpu()[~spoilt], op(*[x.to(device) for x in clean]).cpu()[~spoilt])
    value.backward(random_bits(value.shape, dtype).nan_to_num().to(device))
    for x in inputs:
        assert x.grad.cpu()[~mask].eq(0).all()
        assert not x.grad.isnan().any() if dtype is torch.float16 else x.grad.isfinite().all()


def test_what_is_no_rotation_becomes_the_identity(device):
    def tensor(values):
        return torch.tensor(values, device=device)

    identity, bad = torch.eye(3).tolist(), torch.full((3, 3), NAN, device=device)
    assert (
        ng.safe_axis_angle_to_matrix(tensor([[INF, 0, 0], [1e30, 0, 0]])).tolist() == [identity] * 2
    )
    assert reasons() == {"nonfinite_input": 1, "overflow": 1}
    assert ng.safe_quaternion_to_matrix(tensor([0.0] * 4)).tolist() == identity
    assert reasons() == {"zero_denominator": 1}
    for size in (1e-44, 1e38):
        assert_near(
            ng.safe_quaternion_to_matrix(tensor([0, size, 0, 0])),
            tensor([1.0, -1, -1]).diag(),
            1e-6,
        )
    assert reasons() == {}
    assert ng.safe_matrix_to_quaternion(bad).tolist() == [1, 0, 0, 0]
    assert (
        ng.safe_matrix_to_axis_angle(bad).tolist() == [0, 0, 0] and ng.safe_rotation_angle(bad) == 0
    )


@each_op
def test_an_incoming_nan_passes_at_a_valid_rotation_only(device, name):
    op, forms = OPS[name]
    inputs = [rotations(form, 2) for form in forms]
    inputs[0][1] = NAN
    value = op(*(inputs := [leaf(x, device) for x in inputs]))
    value.backward(torch.full_like(value, NAN))
    assert all(x.grad[0].isnan().any() and x.grad[1].eq(0).all() for x in inputs)


@pytest.mark.parametrize("form", [(3, 3), (4,)])
def test_angles_broadcast(device, form):
    a, b = (leaf(rotations(form, *batch), device, DOUBLE) for batch in ((5, 1), (20,)))
    ours = ng.safe_rotation_angle(a, b)
    whole = ng.safe_rotation_angle(*[x.contiguous() for x in torch.broadcast_tensors(a, b)])
    assert ours.shape == (5, 20) and ng.safe_rotation_angle(a[:0], b).shape == (0, 20)
    torch.testing.assert_close(
        *[[x, *torch.autograd.grad(x.square().sum(), (a, b))] for x in (ours, whole)]
    )


def test_values_and_gradients_equal_kornia(device):
    kornia = pytest.importorskip("kornia.geometry.conversions")
    vector = leaf(vectors(torch.rand(50) * 2 + 0.5), device, DOUBLE)
    quaternion, matrix = kornia.axis_angle_to_quaternion(vector), exponential(vector)
    for ours, theirs, x in [
        (ng.safe_axis_angle_to_matrix, kornia.axis_angle_to_rotation_matrix, vector),
        (ng.safe_quaternion_to_matrix, kornia.quaternion_to_rotation_matrix, quaternion),
        (ng.safe_matrix_to_axis_angle, kornia.rotation_matrix_to_axis_angle, matrix),
    ]:
        found = [
            [y, *torch.autograd.grad(y.sin().sum(), vector, retain_graph=True)]
            for y in (ours(x), theirs(x))
        ]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)  # kornia adds an epsilon


def test_errors_name_the_rotation_and_the_argument():
    matrices = torch.eye(3).repeat(4, 5, 1, 1)
    matrices[2, 3, 1, 1] = NAN
    with pytest.raises(ng.NonFiniteError, match=r"1 of 20 rotations(.|\n)*\[2, 3\].*\(0, nan, 0\)"):
        ng.safe_matrix_to_quaternion(matrices, on_bad="raise")
    for call, words in [
        (
            lambda: ng.safe_axis_angle_to_matrix(torch.ones(4)),
            r"axis_angle must have shape \(..., 3\)",
        ),
        (lambda: ng.safe_matrix_to_quaternion(torch.eye(4)), r"\(..., 3, 3\), not \(4, 4\)"),
        (lambda: ng.safe_rotation_angle(torch.ones(5, 3), torch.ones(5, 3)), r"3\) or \(..., 4\)"),
        (lambda: ng.safe_rotation_angle(torch.eye(3), torch.ones(4)), "b must have shape"),
        (lambda: ng.safe_rotation_angle(torch.ones(2, 4), torch.ones(3, 4)), "do not broadcast"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
