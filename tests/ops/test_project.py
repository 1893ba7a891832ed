import numpy as np
import pytest
import torch

import numguard as ng
from tests.ops.support import (
    INF,
    NAN,
    assert_near,
    assert_same_bits,
    assert_within_ulps,
    check_derivatives,
    each_float,
    layouts,
    leaf,
    random_bits,
    reasons,
)

LENS = [0.1, -0.02, 0.003, -0.002, 0.01, 0.05, 0.01, 0.002]


def cloud(*shape):
    return torch.rand(*shape, 3, dtype=torch.float64) * 2 - 1 + torch.tensor([0, 0, 3])


def cameras(form, *batch):
    """Random camera arguments, by keyword."""

    def near(values, noise):
        values = torch.as_tensor(values, dtype=torch.float64)
        return values + torch.randn(*batch, *values.shape, dtype=torch.float64) * torch.as_tensor(
            noise
        )

    intrinsics = near([[5, 0.1, 3], [0, 6, 2], [0, 0, 1]], [[0.1], [0.1], [0]])
    focal = {"camera": near([5, 6], 0.1), "princpt": near([3, 2], 0.1)}
    return {
        "bare": {},
        "focal": focal,
        "homography": {"camera": near(torch.eye(3), 0.05)},
        "matrix": {
            "camera": near(torch.eye(4)[:3], 0.05),
            "pose": near(torch.eye(4), 0.05 * torch.tensor([[1], [1], [1], [0]])),
        },
        "pinhole": {
            "camera": intrinsics,
            "pose": near(torch.eye(4)[:3], 0.05),
            "distortion": near(LENS, 1e-4),
        },
        "fisheye": {**focal, "distortion": near(LENS[:4], 1e-4)},
    }[form]


def project(points, form, camera, **options):
    return ng.safe_project(
        points, **camera, model="fisheye" if form == "fisheye" else "pinhole", **options
    )


def formula(points, form, camera):
    """For points (B, N, 3) and cameras (B, ...)."""

    def apply(matrix, p):
        p = p @ matrix[:, :3, :3].mT
        return p + matrix[:, None, :3, 3] if matrix.shape[-1] == 4 else p

    p = apply(camera["pose"], points) if "pose" in camera else points
    p = apply(camera["camera"], p) if form in ("homography", "matrix") else p
    ray, z = p[..., :2] / p[..., 2:], p[..., 2:]
    r2 = ray.square().sum(-1, keepdim=True)
    k = camera["distortion"][:, None, None].unbind(-1) if "distortion" in camera else None
    if form == "fisheye":
        angle = r2.sqrt().atan()
        ray = ray / r2.sqrt() * angle * (1 + sum(k[i] * angle ** (2 * i + 2) for i in range(4)))
    if form == "pinhole":
        radial = (1 + k[0] * r2 + k[1] * r2**2 + k[4] * r2**3) / (
            1 + k[5] * r2 + k[6] * r2**2 + k[7] * r2**3
        )
        tangent = torch.cat([k[3], k[2]], -1)
        ray = ray * radial + 2 * ray * (tangent * ray).sum(-1, keepdim=True) + tangent * r2
        ray = ray @ camera["camera"][:, :2, :2].mT + camera["camera"][:, None, :2, 2]
    if "princpt" in camera:
        ray = ray * camera["camera"][:, None] + camera["princpt"][:, None]
    return torch.cat([ray, z], -1)


def assert_same(backend, actual, expected):
    """The last bit of torch's own arc tangent depends on where a number lies in its tensor."""
    (torch.testing.assert_close if backend == "reference" else assert_same_bits)(actual, expected)


each_form = pytest.mark.parametrize(
    "form", ["bare", "focal", "homography", "matrix", "pinhole", "fisheye"]
)


@each_float
@each_form
@pytest.mark.parametrize(("batch", "count", "width"), [(1, 6001, 3), (3, 130, 2), (37, 2, 3)])
def test_values_and_gradients_equal_the_formula(device, dtype, form, batch, count, width):
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    points = leaf(cloud(batch, count), device, dtype)
    camera = {name: leaf(part, device, wide) for name, part in cameras(form, batch).items()}
    inputs = [points, *camera.values()]
    exact_inputs = [leaf(each.detach(), "cpu", torch.float64) for each in inputs]
    exact = formula(exact_inputs[0], form, dict(zip(camera, exact_inputs[1:], strict=True)))[
        ..., :width
    ]
    incoming = torch.randn(exact.shape).to(dtype)
    value = project(points, form, camera, keep_depth=width == 3, on_bad="raise")
    ours = [value, *torch.autograd.grad(value, inputs, incoming.to(device))]
    for actual, expected in zip(
        ours, [exact, *torch.autograd.grad(exact, exact_inputs, incoming.double())], strict=True
    ):
        tolerance = torch.finfo(actual.dtype).eps * (1 if actual.element_size() == 2 else 64)
        torch.testing.assert_close(
            actual.cpu().double(),
            expected,
            rtol=tolerance,
            atol=tolerance * expected.abs().max().item(),
        )


@pytest.mark.each_isa
def test_the_focal_form_is_the_plain_formula_in_every_layout(device):
    start = cloud(2, 3, 173).float().to(device)
    f, c = (
        torch.tensor([1500.0, 1400.0], device=device),
        torch.tensor([320.0, 240.0], device=device),
    )
    plain = torch.cat([start[..., :2] / start[..., 2:] * f + c, start[..., 2:]], -1)
    for points in layouts(start):
        assert_same_bits(ng.safe_project(points, f, c), plain)
    assert_same_bits(ng.safe_project(start, (1500, 1400), [320, 240]), plain)


@each_float
@each_form
@pytest.mark.parametrize("shape", [(2, 700), (300, 3)])
@pytest.mark.each_isa
def test_random_bits_stay_finite_and_spare_the_healthy(device, dtype, form, shape):
    values = torch.where(
        torch.rand(*shape, 1) < 0.5, random_bits((*shape, 3), dtype), cloud(*shape).to(dtype)
    )
    points = leaf(values, device, dtype)
    camera = {name: leaf(part, device) for name, part in cameras(form, shape[0]).items()}
    value, mask = project(points, form, camera, fill=-1, return_mask=True)
    assert value.isfinite().all() and value[~mask][:, :2].eq(-1).all()
    assert sum(ng.events().values()) == (~mask).sum()
    assert ng.events()["safe_project", "nonfinite_input"] == (~values.isfinite().all(-1)).sum()
    assert mask.cpu()[(values[..., :2].abs() < 1).all(-1) & ((values[..., 2] - 3).abs() < 1)].all()
    value.backward(random_bits(value.shape, dtype).nan_to_num().to(device))
    assert not points.grad.isnan().any() if dtype is torch.float16 else points.grad.isfinite().all()
    assert all(part.grad.isfinite().all() for part in camera.values())


@each_form
def test_an_invalid_point_does_not_spoil_a_cameras_gradient(device, form):
    points = cloud(1, 50).to(device)
    camera = {name: leaf(part, device, torch.float64) for name, part in cameras(form, 1).items()}
    bad = torch.tensor(
        [[[NAN, 0, 1], [0, INF, 1], [1, 1, -5], [1e300, 0, -1e300]]],
        dtype=torch.float64,
        device=device,
    )

    def gradients(p):
        value = project(p.requires_grad_(), form, camera, near=0.0, keep_depth=False)
        return torch.autograd.grad(value.sum(), [p, *camera.values()])

    clean, mixed = gradients(points.clone()), gradients(torch.cat([bad, points], 1))
    assert mixed[0][:, :4].eq(0).all()
    torch.testing.assert_close([mixed[0][:, 4:], *mixed[1:]], list(clean))


@each_float
@pytest.mark.each_isa
def test_a_bad_point_at_every_head_tail_and_tile_edge(device, dtype):
    for count in (1, 7, 9, 31, 32, 33, 1023, 1025, 2049):
        points = torch.ones(2, count, 3, dtype=dtype, device=device)
        points[:, [i for i in (0, 3, 4, 8, 1023, 1024, 2047, 2048, count - 1) if i < count], 2] = 0
        value, mask = ng.safe_project(
            points, torch.ones(2, 1, device=device), (0, 0), return_mask=True
        )
        assert torch.equal(value, points * points[..., 2:]) and torch.equal(
            mask, points[..., 2] == 1
        )
        assert ng.events(reset=True) == {("safe_project", "zero_denominator"): int((~mask).sum())}


@pytest.mark.parametrize("form", ["matrix", "pinhole", "fisheye"])
@pytest.mark.parametrize(
    ("batch", "count"), [(261, 1), (131, 2), (70, 3), (9, 24), (3, 65), (2, 300), (1, 17001)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.each_value_once
def test_a_camera_in_a_batch_acts_as_it_does_alone(device, backend, form, batch, count, dtype):
    """On a GPU a camera has a thread, part of a warp, a block or many blocks."""
    start = cloud(batch, count)
    start[0, 0], start[-1, -1, 2] = NAN, -50
    parts = cameras(form, batch)
    parts["camera"] = parts["camera"].float()  # beside float64, a part of another dtype
    incoming = torch.randn(batch, count, 3).to(device, dtype)

    def results(chosen, layout):
        points = leaf(start[chosen], device, dtype)
        camera = {
            name: leaf(part[chosen], device, min(dtype, part.dtype, key=lambda x: x.itemsize))
            for name, part in parts.items()
        }
        value, mask = project(layout(points), form, camera, near=0.0, return_mask=True)
        gradients = torch.autograd.grad(value, [points, *camera.values()], incoming[chosen])
        return value, mask, *gradients

    together = results(slice(None), lambda x: x)
    assert reasons() == {"nonfinite_input": 1, "behind_camera": 1}
    for item in {0, batch // 2, batch - 1}:
        alone = results(slice(item, item + 1), lambda x: x.mT.contiguous().mT)
        for found, expected in zip(together[:3], alone, strict=False):
            assert_same(backend, found[item], expected[0])
        for found, expected in zip(together[3:], alone[3:], strict=True):
            assert_near(found[item], expected[0], 64 * torch.finfo(found.dtype).eps)


@pytest.mark.parametrize(("batch", "count"), [(150, 1), (5, 24), (2, 300)])
def test_a_cameras_gradient_saturates_unless_an_incoming_one_was_not_finite(device, batch, count):
    points, incoming = torch.ones(batch, count, 3), torch.ones(batch, count, 2)
    points[:, -1, 0], incoming[-1, -1, 0], incoming[0, -1, 0] = 1e30, 1e30, INF
    focal = leaf(torch.ones(batch, 2), device)
    value = ng.safe_project(points.to(device), focal, torch.zeros(batch, 2), keep_depth=False)
    value.backward(incoming.to(device))
    expected = torch.tensor([1e30, count]).repeat(batch, 1)
    expected[0, 0], expected[-1, 0] = INF, torch.finfo().max
    assert torch.equal(focal.grad.cpu(), expected) and reasons() == {"saturated_gradient": 1}


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        ("pinhole", (3, 5463)),
        ("fisheye", (3, 5463)),
        ("matrix", (601, 221)),
        pytest.param("matrix", (1025, 1027), marks=pytest.mark.exhaustive(on=["reference"])),
    ],
)
def test_many_points_act_as_few_do(device, backend, form, shape):
    """A GPU's thread then takes packets of them, or several in turn."""
    period, camera = (
        127,
        {name: part.float().to(device) for name, part in cameras(form, shape[0]).items()},
    )
    few, incoming = cloud(shape[0], period).float(), torch.randn(shape[0], period, 3)
    few[:, 5], few[:, -1, 2] = NAN, -50
    places = torch.arange(shape[1]) % period

    def results(chosen):
        points = leaf(few[:, chosen], device)
        value, mask = project(points, form, camera, near=0.0, return_mask=True)
        return value, mask, *torch.autograd.grad(value, points, incoming[:, chosen].to(device))

    found = results(places)
    assert reasons() == {
        "nonfinite_input": shape[0] * (places == 5).sum(),
        "behind_camera": shape[0] * (places == period - 1).sum(),
    }
    for many, expected in zip(found, results(slice(None)), strict=True):
        assert_same(backend, many, expected[:, places])


def test_what_an_invalid_point_keeps(device):
    points = leaf([[1, 2, 0], [1, 2, -4], [NAN, 2, 4], [1e38, 0, 1e-3], [1, 2, INF]], device)
    assert ng.safe_project(points)[1].tolist() == [-0.25, -0.5, -4]
    ng.events(reset=True)
    value = ng.safe_project(points, near=0.0, fill=9)
    assert torch.equal(
        value.cpu(), torch.tensor([[9, 9, 0], [9, 9, -4], [9, 9, 9], [9, 9, 1e-3], [9, 9, 9]])
    )
    value.sum().backward()
    assert points.grad.tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert {reason: count for (_, reason), count in ng.events().items()} == {
        "zero_denominator": 1,
        "behind_camera": 1,
        "nonfinite_input": 2,
        "overflow": 1,
    }


def test_an_incoming_nan_reaches_the_camera_from_valid_points_only(device):
    points, focal = (
        torch.tensor([[[1.0, 1, 1]], [[1, 1, 0]]], device=device).repeat(1, 40, 1),
        leaf([[2.0], [2.0]], device),
    )
    ng.safe_project(points, focal, (0, 0), keep_depth=False).backward(
        torch.full((2, 40, 2), NAN, device=device)
    )
    torch.testing.assert_close(focal.grad.tolist(), [[NAN], [0.0]], equal_nan=True)


@each_form
def test_derivatives(device, form):
    camera = cameras(form, 2)
    last_row = camera["camera"][:, 2:].to(device) if form == "pinhole" else None
    if form == "pinhole":
        camera["camera"] = camera["camera"][:, :2]

    def function(points, *parts):
        given = dict(zip(camera, parts, strict=True))
        if last_row is not None:
            given["camera"] = torch.cat([given["camera"], last_row], 1)
        return project(points, form, given)

    points = cloud(1, 3)
    points[0, 0, :2] = 0  # on the axis, where a fisheye's formula is 0 / 0
    check_derivatives(
        function, [leaf(each, device, torch.float64) for each in (points, *camera.values())]
    )


def test_batches_line_up_with_leading_dimensions(device):
    points = leaf(cloud(1, 1, 40), device)
    focal, centre = leaf(torch.rand(4, 1) + 1, device), leaf(torch.rand(1, 5, 2), device)
    value = ng.safe_project(points, focal, centre, keep_depth=False)
    plain = points[..., :2] / points[..., 2:] * focal[:, None, None] + centre[:, :, None]
    assert value.shape == (4, 5, 40, 2)
    torch.testing.assert_close(value, plain)
    torch.testing.assert_close(
        *[
            torch.autograd.grad(each.square().sum(), (points, focal, centre))
            for each in (value, plain)
        ]
    )


def test_a_sequence_of_tensors_keeps_its_gradients(device):
    fx = leaf(2.0, device)
    ng.safe_project(torch.tensor([3, 1, 2], device=device), (fx, 1.0), (0, 0))[0].backward()
    assert fx.grad == 1.5
    assert ng.safe_project(torch.ones(0, 3, device=device), fx, (0, 0)).shape == (0, 3)


def test_a_ray_that_would_fold_back_into_the_image(device):
    rays = torch.tensor([[1.8, 0, 1], [1.05, 0, 1], [1.06, 0, 1]], device=device)
    assert ng.safe_project(rays, distortion=[-0.3, 0, 0, 0], return_mask=True)[1].tolist() == [
        False,
        True,
        False,
    ]
    assert ng.events() == {("safe_project", "fold_back"): 2}


@pytest.mark.parametrize("model", ["pinhole", "fisheye"])
def test_fold_back_starts_where_the_radius_stops_rising(device, model):
    k = torch.randn(60, 8, dtype=torch.float64) * 0.3 * (torch.rand(60, 8) < 0.7)
    r = torch.linspace(0, 1.5, 1500, dtype=torch.float64)
    s, c = r * r, k[:, :, None].unbind(1)
    if model == "fisheye":
        k, x, radius = k[:, :4], r.tan(), r * (1 + sum(c[i] * s ** (i + 1) for i in range(4)))
    else:
        x, radius = (
            r,
            r
            * (1 + c[0] * s + c[1] * s**2 + c[4] * s**3)
            / (1 + c[5] * s + c[6] * s**2 + c[7] * s**3),
        )
    rays = torch.stack([x, 0 * x, 0 * x + 1], -1)[None].to(device)
    mask = ng.safe_project(rays, distortion=k.to(device), model=model, return_mask=True)[1].cpu()
    rising = (radius.diff() > 0).cumprod(1).sum(1) + 1
    assert (mask.sum(1) - rising).abs().max() <= 1 and 10 < (rising < 1500).sum() < 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [40, 1100])
def test_a_fold_is_found_to_the_last_bits(device, dtype, count):
    """On a GPU a warp searches for each of a few, and a thread for each of many."""
    k = torch.zeros(count, 8, dtype=dtype)
    k[:, 0], k[:, 1] = -torch.logspace(-6, 6, count), torch.rand(count) * 0.44
    k[:, 1] *= k[:, 0] ** 2
    b, a = 3 * k[:, 0].double(), 5 * k[:, 1].double()
    exact = 2 / (-b + (b * b - 4 * a).sqrt())  # where 1 + b s + a s^2 first is 0
    found = torch.ops.numguard.fold_limits(k.to(device), 0)[:, 0]
    assert_within_ulps(found, exact, 0.501 if dtype is torch.float32 else 32)


def test_the_error_names_the_vertex_and_the_straddle(device):
    mesh = cloud(6890).float().to(device)
    mesh[4794] = torch.tensor([-0.5, 0.25, 0])
    mesh[:10, 2] = -1
    with pytest.raises(ng.NonFiniteError) as caught:
        ng.safe_project(mesh, (1500, 1500), (320, 240), on_bad="raise")
    for words in (
        "1 of 6890",
        "[4794]",
        "(-0.5, 0.25, 0)",
        "6879 points lie in front",
        "10 behind",
        "straddles",
        "extrinsics",
    ):
        assert words in str(caught.value)


def test_backward_keeps_only_the_inputs(device):
    inputs = {
        name: leaf(part, device)
        for name, part in {"points": cloud(9), **cameras("pinhole")}.items()
    }
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ng.safe_project(**inputs)
    assert {id(each) for each in saved} == {id(each) for each in inputs.values()}


@pytest.mark.parametrize(
    ("camera", "words"),
    [
        ({"camera": torch.ones(2), "princpt": torch.ones(2, 2)}, "ambiguous"),
        ({"camera": torch.ones(3, 3, 3)}, "does not line up"),
        ({"camera": 500.0}, "needs princpt"),
        ({"princpt": (1, 2)}, "needs a focal length"),
        ({"pose": torch.eye(3)}, "pose must have shape"),
        ({"distortion": [0.0] * 6}, "distortion must have shape"),
        ({"distortion": [0.0] * 5, "model": "fisheye"}, "distortion must have shape"),
        ({"camera": torch.ones(3, 4), "distortion": [0.0] * 4}, "intrinsics"),
        ({"camera": torch.ones(3, 3), "distortion": [0.0] * 4}, "last row"),
        ({"model": "omni"}, "model"),
        ({"near": NAN}, "near"),
    ],
)
def test_bad_arguments(camera, words):
    with pytest.raises(ValueError, match=words):
        ng.safe_project(torch.ones(2, 5, 3), **camera)


@pytest.mark.parametrize(
    ("model", "coefficients"), [("pinhole", 4), ("pinhole", 5), ("pinhole", 8), ("fisheye", 4)]
)
def test_values_equal_opencv(model, coefficients):
    cv2 = pytest.importorskip("cv2")
    points, rotation, shift = (
        cloud(500).numpy(),
        np.array([0.1, -0.2, 0.3]),
        np.array([0.1, 0.2, 0.3]),
    )
    matrix, lens = (
        np.array([[500, 0, 320], [0, 510, 240], [0, 0, 1.0]]),
        np.array(LENS[:coefficients]),
    )
    theirs = (cv2.fisheye if model == "fisheye" else cv2).projectPoints(
        points[:, None], rotation, shift, matrix, lens
    )[0]
    pose = np.column_stack([cv2.Rodrigues(rotation)[0], shift])
    ours = ng.safe_project(
        points,
        matrix,
        pose=pose,
        distortion=lens[:, None],
        model=model,
        keep_depth=False,
        on_bad="raise",
    )
    np.testing.assert_allclose(ours, theirs.reshape(-1, 2), atol=1e-9)


@pytest.mark.parametrize("model", ["pinhole", "fisheye"])
def test_values_and_gradients_equal_kornia(device, model):
    geometry = pytest.importorskip("kornia.geometry")
    start = (
        cloud(1, 200),
        [[500.0, 510.0]],
        [[320.0, 240.0]],
        torch.eye(4)[None] + 0.1 * torch.eye(4).roll(1, 1) * torch.tensor([[1], [1], [1], [0]]),
        [LENS[: 4 if model == "fisheye" else 8]],
    )
    points, focal, centre, pose, lens = inputs = [
        leaf(each, device, torch.float64) for each in start
    ]
    local = geometry.transform_points(pose, points)
    if model == "fisheye":
        theirs = geometry.camera.distort_points_kannala_brandt(
            geometry.camera.project_points_z1(local), torch.cat([focal, centre, lens], 1)[:, None]
        )
    else:
        matrix = torch.cat(
            [
                torch.cat([torch.diag_embed(focal), centre[..., None]], 2),
                focal.new_tensor([[[0, 0, 1]]]),
            ],
            1,
        )
        theirs = geometry.calibration.distort_points(
            geometry.project_points(local, matrix[:, None]), matrix, lens
        )
    ours = ng.safe_project(
        points, focal, centre, pose=pose, distortion=lens, model=model, keep_depth=False
    )
    incoming = torch.randn_like(ours)
    found = [[each, *torch.autograd.grad(each, inputs, incoming)] for each in (ours, theirs)]
    for each in found:
        each[4] = each[4][:, :3]  # kornia also divides by the pose's last row
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "seen", "events"),
    [
        ({}, [True, False], {}),
        ({"near": -INF}, [True, True], {}),
        ({"near": -0.5}, [True, False], {"behind_camera": 1}),
        ({"model": "fisheye", "max_angle": 3.1}, [True, True], {}),
    ],
)
def test_a_point_behind_the_camera_is_not_in_the_image(device, options, seen, events):
    points = torch.tensor([[0.1, 0, 1], [0.1, 0, -1]], device=device)
    camera = {"camera": 50, "princpt": (320, 240), **options}
    uvz, mask = ng.safe_project(points, **camera, image_size=(640, 480), return_mask=True)
    assert mask.tolist() == seen and reasons() == events
    assert torch.equal(uvz, ng.safe_project(points, **camera))
    back = ng.safe_unproject(
        uvz[:, :2], uvz[:, 2], **camera, image_size=(640, 480), return_mask=True
    )
    assert back[1].tolist() == seen


@pytest.mark.parametrize("form", ["pose", "matrix", "numbers", "batch", "lens"])
@pytest.mark.parametrize("count", [3, 70])
@pytest.mark.each_isa
def test_a_float64_transform_is_applied_in_float64(device, form, count):
    """As for map coordinates, where a float32 has steps of half a metre."""
    pose = torch.eye(4, dtype=torch.float64)
    pose[:3, :3] = ng.safe_axis_angle_to_matrix(torch.tensor([0.1, 0.2, 0.3]).double())
    centre = torch.tensor([4200000.3, 500000.7, 100.1], dtype=torch.float64)
    pose[:3, 3] = -pose[:3, :3] @ centre
    start = (centre + torch.rand(2, count, 3) * 4 + torch.tensor([0, 0, 6])).float()
    pose = pose.to(device).requires_grad_()
    camera = {
        "pose": {"pose": pose},
        "matrix": {"camera": pose[:3]},
        "numbers": {"pose": pose.tolist()},
        "batch": {"pose": pose.expand(2, 4, 4)},
        "lens": {"pose": pose, "distortion": [0.1, 0, 0, 0]},
    }[form]

    def results(dtype):
        x = leaf(start, device, dtype)
        uvz = ng.safe_project(x, **camera, on_bad="raise")
        seen = uvz.detach().float().to(dtype).requires_grad_()
        back = ng.safe_unproject(seen[..., :2], seen[..., 2], **camera, on_bad="raise")
        wanted = [x, seen] if form == "numbers" else [x, seen, pose]
        return [uvz, back, *torch.autograd.grad(uvz.sum() + back.sum(), wanted, retain_graph=True)]

    for found, exact in zip(results(torch.float32), results(torch.float64), strict=True):
        assert found.dtype is (torch.float64 if found.shape == (4, 4) else torch.float32)
        torch.testing.assert_close(found, exact.to(found.dtype), rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_what_fits_float64_but_not_the_points_dtype_is_an_overflow(device, dtype):
    pose = torch.eye(3, 4, dtype=torch.float64).repeat(2, 1, 1)
    pose[:, 0, 3] = torch.tensor([3, 1e39], dtype=torch.float64)
    points = torch.ones(2, 3, dtype=dtype, device=device)
    uvz, mask = ng.safe_project(points, pose=pose.to(device), return_mask=True)
    assert uvz.tolist() == [[4, 1, 1], [0, 0, 1]] and mask.tolist() == [True, False]
    assert reasons() == {"overflow": 1}


@pytest.mark.parametrize("op", [ng.safe_project, ng.safe_unproject])
def test_a_transposed_pose_is_never_applied(device, backend, op):
    poses = torch.eye(4).repeat(2, 1, 1)
    poses[:, :3, 3], poses[0, 3] = 1, torch.tensor([1e-7, 0, 0, 1 - 1e-7])  # as after an inversion
    poses[1] = poses[1].T.clone()
    x = torch.ones(2, 3 if op is ng.safe_project else 2, device=device)
    if backend in ("reference", "cuda"):  # which cannot look first
        assert op(x, pose=poses.to(device), return_mask=True)[1].tolist() == [True, False]
        assert reasons() == {"domain": 1}
    if backend != "reference":
        with pytest.raises(ValueError, match=r"not \[1.0, 1.0, 1.0, 1.0\]. It may be transposed"):
            op(x, pose=poses)
