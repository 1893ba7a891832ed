"""Every lens in both directions, against COLMAP, OpenCV and finite differences."""

import math

import numpy as np
import pytest
import torch

import numguard as ng
from tests.ops.support import (
    NAN,
    assert_near,
    check_derivatives,
    each_float,
    layouts,
    leaf,
    random_bits,
    reasons,
)
from tests.ops.test_project import cameras, cloud, each_form

DOUBLE = torch.float64
BEST_ISA = ng.build_info()["cpu_isa"]
OPENCV = [0.1, -0.02, 0.003, -0.002, 0.01, 0.05, 0.01, 0.002, 2e-3, -1e-3, 3e-3, 1e-3, 0.04, -0.06]
FISH = [0.02, -0.003, 4e-4, 1e-5]
LENSES = {
    "none": ("pinhole", None),
    **{f"opencv {width}": ("pinhole", OPENCV[:width]) for width in (5, 8, 12, 14)},
    "fisheye": ("fisheye", FISH),
    "thin prism": ("thin_prism_fisheye", [*FISH[:2], 2e-3, -1e-3, *FISH[2:], 1e-3, -2e-3]),
    "fisheye624": ("fisheye624", [*FISH, 1e-6, 1e-7, 2e-3, -1e-3, 1e-3, 1e-4, -2e-3, 2e-4]),
    "fov": ("fov", [0.9]),
    "fov of 0": ("fov", [0.0]),
    "division": ("division", [-0.2]),
    "eucm": ("eucm", [0.6, 1.1]),
    "equirectangular": ("equirectangular", None),
}
each_lens = pytest.mark.parametrize("lens", LENSES)
WIDE = [name for name, (model, k) in LENSES.items() if model != "pinhole" and k != [0.0]]
COLMAP = {
    "SIMPLE_PINHOLE": [],
    "PINHOLE": [],
    "SIMPLE_RADIAL": [0.1],
    "RADIAL": [0.1, -0.02],
    "OPENCV": OPENCV[:4],
    "FULL_OPENCV": OPENCV[:8],
    "OPENCV_FISHEYE": FISH,
    "FOV": [0.9],
    "SIMPLE_RADIAL_FISHEYE": FISH[:1],
    "RADIAL_FISHEYE": FISH[:2],
    "THIN_PRISM_FISHEYE": LENSES["thin prism"][1],
    "RAD_TAN_THIN_PRISM_FISHEYE": LENSES["fisheye624"][1],
    "SIMPLE_DIVISION": [-0.2],
    "DIVISION": [0.2],
    "SIMPLE_FISHEYE": [],
    "FISHEYE": [],
    "EUCM": [0.6, 1.1],
    "EQUIRECTANGULAR": [],
}


def camera_of(lens, device, dtype, *batch):
    """Its tensors, and its other arguments."""
    model, k = LENSES[lens]
    parts = cameras("focal", *batch) | {"pose": cameras("matrix", *batch)["pose"]}
    if k is not None:
        parts["distortion"] = torch.tensor(k, dtype=DOUBLE).expand(*batch, -1)
    return {name: leaf(x, device, dtype) for name, x in parts.items()}, {"model": model}


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def test_every_colmap_model_is_known():
    models = pytest.importorskip("pycolmap").CameraModelId.__members__
    assert set(models) - {"INVALID"} == set(COLMAP)


@pytest.mark.parametrize("name", COLMAP)
def test_values_equal_pycolmap(device, name):
    pycolmap = pytest.importorskip("pycolmap")
    theirs = pycolmap.Camera.create_from_model_name(1, name, 500.0, 640, 480)
    params = theirs.params.copy()
    params[1] += 10 * (name != "EQUIRECTANGULAR")
    params[len(params) - len(COLMAP[name]) :] = COLMAP[name]
    theirs.params = params
    points = cloud(300)
    points = points[points[:, :2].norm(dim=1) > 0.1]  # nearer the axis, COLMAP's FOV approximates
    pixels = theirs.img_from_cam(points.numpy())
    for camera in (
        ng.colmap_camera(theirs.model, theirs.params),
        ng.colmap_camera(int(theirs.model), params.tolist()),
        ng.colmap_camera(name, torch.tensor(params, device=device)),
        ng.colmap_camera(name, np.tile(params, (len(points), 1))),
    ):
        assert_near(ng.safe_project(points.to(device), **camera, keep_depth=False), pixels, 1e-13)
        rays = ng.safe_unproject(torch.tensor(pixels, device=device), **camera, on_bad="raise")
        assert_near(rays[:, :2] / rays[:, 2:], theirs.cam_from_img(pixels), 1e-7)
        assert_near(rays, unit(points), 1e-13)


def test_colmap_parameters_get_gradients_and_errors():
    params = leaf([500, 320, 240, 0.1], "cpu", DOUBLE)
    check_derivatives(
        lambda p: ng.safe_project(torch.ones(3).double(), **ng.colmap_camera("SIMPLE_RADIAL", p)),
        [params],
    )
    with pytest.raises(ValueError, match=r"OPENCV has 8 parameters.*\(4,\)"):
        ng.colmap_camera("OPENCV", params)
    with pytest.raises(ValueError, match="'opencv' is none of COLMAP's models, SIMPLE_PINHOLE"):
        ng.colmap_camera("opencv", params)


@pytest.mark.parametrize("width", [4, 5, 8, 12, 14])
def test_values_equal_opencv(device, width):
    cv2 = pytest.importorskip("cv2")
    points, still = cloud(200), np.zeros(3)
    matrix = np.array([[500, 0, 320], [0, 510, 240], [0, 0, 1.0]])
    lens = np.array([OPENCV[:width]])  # a row, as `calibrateCamera` gives it
    pixels = cv2.projectPoints(points.numpy(), still, still, matrix, lens)[0]
    ours = ng.safe_project(points.to(device), matrix, distortion=lens, keep_depth=False)
    assert_near(ours, pixels[:, 0], 1e-13)
    undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
    rays = undistort(
        pixels, matrix, lens, R=None, P=None, criteria=(cv2.TERM_CRITERIA_COUNT, 100, 0)
    )
    ours = ng.safe_unproject(torch.tensor(pixels, device=device), 1.0, matrix, distortion=lens)
    assert_near(ours[..., :2], rays, 1e-12)


@each_lens
@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32], ids=str)
@pytest.mark.parametrize(("batch", "count"), [(1, 1100), (3, 70), (37, 2)])
def test_the_two_undo_each_other_and_so_do_their_gradients(device, lens, dtype, batch, count):
    parts, rest = camera_of(lens, device, dtype, batch)
    points, tolerance = leaf(cloud(batch, count), device, dtype), 32 * torch.finfo(dtype).eps
    seen = ng.safe_project(points, **parts, **rest, on_bad="raise")
    again = ng.safe_unproject(seen[..., :2], seen[..., 2], **parts, **rest, on_bad="raise")
    assert_near(again, points, tolerance)
    incoming = torch.randn_like(points)
    by_points, *by_camera = torch.autograd.grad(again, [points, *parts.values()], incoming)
    assert_near(by_points, incoming, tolerance)
    assert all(each.abs().max() < 8 * tolerance * count**0.5 for each in by_camera)
    pose = parts["pose"].detach()
    origins = torch.linalg.solve(pose[:, :3, :3], -pose[:, :3, 3])[:, None]
    assert_near(
        ng.safe_unproject(seen[..., :2], **parts, **rest), unit(points - origins), tolerance
    )


@each_lens
def test_derivatives_on_and_around_the_axis(device, lens):
    for function, inputs in calls_around_the_axis(lens, device):
        check_derivatives(function, inputs, first_order_only=True)
    assert ng.events() == {}


@each_lens
@pytest.mark.parametrize("call", range(3), ids=["project", "rays", "points"])
@pytest.mark.parametrize("backend", ["reference", BEST_ISA, "cuda"])
@pytest.mark.exhaustive(on=["reference", "cuda"])
@pytest.mark.sample(2)
def test_higher_derivatives_on_and_around_the_axis(device, lens, call):
    check_derivatives(*list(calls_around_the_axis(lens, device))[call])
    assert ng.events() == {}


def calls_around_the_axis(lens, device):
    parts, rest = camera_of(lens, device, DOUBLE, 1)
    parts["pose"] = leaf(torch.eye(4)[None], device, DOUBLE)
    points = torch.tensor([[[0, 0, 2], [1e-9, 0, 1], [1e-4, -1e-4, 3], [0.3, 0.2, 2], [1, -1, 2]]])
    points = leaf(points, device, DOUBLE)
    seen = ng.safe_project(points, **parts, **rest).detach()
    pixels, depth = (leaf(x, device, DOUBLE) for x in (seen[..., :2], seen[..., 2]))
    for op, inputs in [
        (ng.safe_project, [points]),
        (ng.safe_unproject, [pixels]),
        (ng.safe_unproject, [pixels, depth]),
    ]:

        def function(*given, op=op):
            count = len(given) - len(parts)
            return op(*given[:count], **dict(zip(parts, given[count:], strict=True)), **rest)

        yield function, [*inputs, *parts.values()]


@each_form
@each_float
@pytest.mark.parametrize("has_depth", [False, True])
@pytest.mark.parametrize("shape", [(2, 301), (40, 3)])
def test_unprojection_equals_the_reference_in_float64(device, form, dtype, has_depth, shape):
    rest = {"model": "fisheye" if form == "fisheye" else "pinhole"}
    parts = cameras(form, shape[0])
    seen = ng.safe_project(cloud(*shape), **parts, **rest).to(dtype)
    wide = DOUBLE if dtype is DOUBLE else torch.float32
    start = {"pixels": seen[..., :2].contiguous()} | {name: x.to(wide) for name, x in parts.items()}
    start |= {"depth": seen[..., 2].contiguous()} if has_depth else {}

    def function(given):
        return ng.safe_unproject(**given, **rest, on_bad="raise")

    expected, pull = torch.func.vjp(function, {name: x.double() for name, x in start.items()})
    incoming = torch.randn(expected.shape).to(dtype)
    (gradients,) = pull(incoming.double())
    inputs = {name: leaf(x, device, x.dtype) for name, x in start.items()}
    (value := function(inputs)).backward(incoming.to(device))
    for actual, right in [
        (value, expected),
        *((inputs[name].grad, gradients[name]) for name in inputs),
    ]:
        assert_near(
            actual, right, torch.finfo(actual.dtype).eps * (1 if actual.element_size() == 2 else 64)
        )


@pytest.mark.parametrize("lens", WIDE)
@pytest.mark.sample(3)
def test_rays_past_90_degrees_where_they_are_asked_for(device, lens):
    model, k = LENSES[lens]
    angles = torch.tensor([60, 89, 91, 109, 111], dtype=DOUBLE).deg2rad()
    rays = torch.stack([0.6 * angles.sin(), 0.8 * angles.sin(), angles.cos()], 1).to(device)
    camera = {"model": model, "distortion": k, "return_mask": True}
    ahead = [True, True] + [model == "equirectangular"] * 3
    assert ng.safe_project(rays, **camera)[1].tolist() == ahead
    pixels = ng.safe_project(rays, **camera, max_angle=math.pi)[0][:, :2]
    assert ng.safe_unproject(pixels, **camera)[1].tolist() == ahead
    ng.events(reset=True)
    camera["max_angle"] = math.radians(110)
    assert ng.safe_project(rays, **camera)[1].tolist() == [True] * 4 + [False]
    found, mask = ng.safe_unproject(pixels, **camera)
    assert mask.tolist() == [True] * 4 + [False] and reasons() == {"behind_camera": 1}
    assert_near(found[:4], rays[:4], 1e-14)
    assert_near(ng.safe_unproject(pixels, 2 * rays[:, 2], **camera)[0][:4], 2 * rays[:4], 1e-12)
    assert not ng.safe_unproject(pixels, -rays[:, 2], **camera)[1].any()
    sideways = leaf([[3, 4, 0], [1, 1, -0.3]], device, DOUBLE)
    check_derivatives(lambda x: ng.safe_project(x, **camera)[0], [sideways])
    check_derivatives(
        lambda x: ng.safe_unproject(x, **camera)[0], [leaf(pixels[:4], device, DOUBLE)]
    )


def test_a_panorama_fills_its_image_and_has_poles(device):
    camera = {"model": "equirectangular", "image_size": (640, 480), "return_mask": True}
    rays = leaf([[0, 0, 1], [1, 0, 0], [0, 0, -1], [0, -1, 0], [0, 1, 0]], device)
    pixels, mask = ng.safe_project(rays, **camera, keep_depth=False)
    assert_near(pixels, [[320, 240], [480, 240], [640, 240], [320, 0], [320, 480]], 1e-6)
    pixels.sum().backward()
    assert mask.all() and rays.grad[3:].eq(0).all() and reasons() == {"domain": 2}
    found, mask = ng.safe_unproject(pixels := leaf(pixels.detach(), device), **camera)
    assert_near(found, rays, 1e-6)
    found[:, 2].sum().backward()
    assert_near(pixels.grad[3:], [[0, math.pi / 480], [0, -math.pi / 480]], 1e-5)
    assert mask.all() and not ng.safe_unproject(pixels[2] + 1, **camera)[1]


@pytest.mark.parametrize("model", ["pinhole", "fisheye"])
def test_a_pixel_is_valid_exactly_where_a_valid_ray_reaches_it(device, model):
    k = torch.randn(60, 4, dtype=DOUBLE) * 0.4 * torch.tensor([1, 1, *[model == "fisheye"] * 2])
    camera = {"distortion": k.to(device), "model": model, "return_mask": True}
    slopes = torch.linspace(0, 1.5, 300, dtype=DOUBLE)
    slopes = slopes.tan() if model == "fisheye" else 2 * slopes
    rays = torch.stack([slopes, 0 * slopes, 0 * slopes + 1], 1).to(device).expand(60, -1, -1)
    seen, valid = ng.safe_project(rays, **camera)
    found, mask = ng.safe_unproject(seen[..., :2], 1.0, **camera)
    folds = ~valid.all(1)
    assert mask[valid].all() and 10 < folds.sum() < 60
    assert_near(found[valid], rays[valid], 1e-9)
    ng.events(reset=True)
    beyond = seen[..., :2].amax(1) * 1.01
    assert not ng.safe_unproject(beyond, **camera)[1][folds].any()
    assert reasons()["fold_back"] >= folds.sum()


@each_lens
@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("op", ["project", "points", "rays"])
@pytest.mark.each_isa
def test_random_bits_stay_finite_and_spare_the_healthy(device, lens, dtype, op):
    parts, rest = camera_of(lens, device, torch.float32, 2)
    clean = cloud(2, 150)
    if op != "project":
        clean = ng.safe_project(clean.to(device), **parts, **rest).detach().cpu()
    spared = torch.rand(2, 150) < 0.5
    x = leaf(
        torch.where(spared[..., None], clean.to(dtype), random_bits(clean.shape, dtype)),
        device,
        dtype,
    )
    inputs = [x] if op == "project" else [x[..., :2], x[..., 2] if op == "points" else None]
    function = ng.safe_project if op == "project" else ng.safe_unproject
    rest |= {} if rest["model"] == "pinhole" else {"max_angle": 3}
    value, mask = function(*inputs, **parts, **rest, fill=-1, return_mask=True)
    counts = reasons()
    assert value.isfinite().all() and value[~mask][:, :2].eq(-1).all() and mask.cpu()[spared].all()
    assert sum(counts.values()) - counts.get("domain", 0) == (~mask).sum()
    value.backward(random_bits(value.shape, dtype).nan_to_num().to(device))
    assert not x.grad.isnan().any() if dtype is torch.float16 else x.grad.isfinite().all()
    assert op == "project" or x.grad[~mask].eq(0).all()
    assert all(part.grad.isfinite().all() for part in parts.values())


@each_lens
def test_a_bad_pixel_or_camera_spoils_no_other_gradient(device, lens):
    parts, rest = camera_of(lens, device, DOUBLE, 3)
    pixels = ng.safe_project(cloud(3, 40).to(device), **parts, **rest).detach()[..., :2]

    def gradients(pixels):
        rays = ng.safe_unproject(pixels, **parts, **rest)
        return torch.autograd.grad(rays.sum(), list(parts.values()))

    clean = gradients(pixels[:, 1:])
    pixels[:, 0] = NAN
    with torch.no_grad():
        parts["camera"][1, 0], parts["pose"][2, 1] = 0, 0
    for actual, expected in zip(gradients(pixels), clean, strict=True):
        assert actual[1:].eq(0).all()
        torch.testing.assert_close(actual[0], expected[0])
    assert reasons() == {"nonfinite_input": 3, "zero_denominator": 78}


def test_depths_in_every_shape_and_layout(device):
    grid = torch.cartesian_prod(torch.arange(5), torch.arange(7)).view(5, 7, 2).to(device)
    depths = leaf(torch.rand(4, 5, 7) + 1, device, DOUBLE)
    plain = (
        torch.cat([(grid - 3).double() / 2, torch.ones_like(grid[..., :1])], -1) * depths[..., None]
    )
    for depth in (*layouts(depths), depths[..., None]):
        points = ng.safe_unproject(grid[None], depth, 2, (3, 3))
        torch.testing.assert_close(
            *[
                [x, *torch.autograd.grad(x.square().sum(), depths, retain_graph=True)]
                for x in (points, plain)
            ]
        )
    for depth in (depths[0, 0, 0], depths[0, 0], depths[:, :1, :1]):
        check_derivatives(
            lambda d: ng.safe_unproject(grid[None].double(), d, 2, (3, 3)),
            [leaf(depth.detach(), device, DOUBLE)],
        )
    holes = torch.tensor([0.0, -1, 2], device=device)
    assert ng.safe_unproject(holes.new_ones(3, 2), holes, on_bad="raise")[:, 0].tolist() == [
        0,
        -1,
        2,
    ]
    assert ng.safe_unproject(holes.new_ones(3, 2), holes, near=0, return_mask=True)[1].tolist() == [
        False,
        False,
        True,
    ]
    with pytest.raises(ValueError, match=r"depth has shape \(4, 5, 7\).*pixels\[None\]"):
        ng.safe_unproject(grid, depths)


def test_the_mask_knows_the_image_and_counts_nothing_for_it(device):
    pixels = torch.tensor(
        [[0, 0], [639.9, 479.9], [640, 0], [0, 480], [-0.1, 5], [5, -0.1]]
    ).repeat(7, 1)
    points = leaf(torch.cat([pixels, torch.ones(42, 1)], 1), device)
    size = {"image_size": (640, 480), "return_mask": True, "on_bad": "raise"}
    for value, mask in (
        ng.safe_project(points, **size),
        ng.safe_unproject(points[:, :2], 1.0, **size),
    ):
        assert mask.tolist() == [True, True, False, False, False, False] * 7
        assert (
            torch.equal(value, points)
            and torch.autograd.grad(value.sum(), points)[0][:, 0].eq(1).all()
        )
    on_the_plane = torch.tensor([1.0, 2, 0], device=device)
    assert not ng.safe_project(
        on_the_plane, 500, (240, 240), image_size=(480, 480), return_mask=True
    )[1]


@pytest.mark.parametrize("lens", [None, OPENCV[:5]])
def test_a_4_by_4_camera(device, lens):
    matrix = torch.tensor([[5, 0.1, 3, 0], [0, 6, 2, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    matrix[:3, 3] = 0.5 * (lens is None)
    matrix, points = leaf(matrix, device), cloud(50).float().to(device)
    for op, given in (
        (ng.safe_project, [points]),
        (ng.safe_unproject, [points[:, :2], points[:, 2]]),
    ):
        found = [op(*given, m, distortion=lens) for m in (matrix, matrix[:3, : 3 if lens else 4])]
        torch.testing.assert_close(*[[x, *torch.autograd.grad(x.sum(), matrix)] for x in found])


@pytest.mark.torch_from(2, 6)
def test_a_matrix_that_would_be_misread_is_refused_or_invalid():
    opengl = torch.tensor([[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -0.1], [0, 0, 1, 0]])
    stereo = torch.eye(4).index_put([torch.tensor(0), torch.tensor(3)], torch.tensor(0.5))
    for camera, words in [
        ({"camera": opengl}, "OpenGL projection, pass its rows 0, 1 and 3"),
        ({"camera": stereo, "distortion": [0.0] * 4}, r"translates by \[0.5, 0.0, 0.0\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            ng.safe_project(torch.ones(3), **camera)
        torch.func.vmap(lambda x, camera=camera: ng.safe_project(x, **camera))(torch.ones(2, 3))
        assert reasons() == {"domain": 2}


@pytest.mark.parametrize(
    ("camera", "words"),
    [
        ({"model": "fisheye624"}, r"needs distortion, of shape \(..., 12\)"),
        ({"model": "eucm", "distortion": [0.5]}, r"distortion must have shape \(..., 2\)"),
        ({"model": "equirectangular", "distortion": [0.0] * 4}, "takes no distortion"),
        ({"max_angle": 2.0}, "for wide lenses"),
        ({"model": "fisheye", "max_angle": 0}, "max_angle must be above 0"),
        *[
            ({"image_size": size}, "image_size must be two")
            for size in (640, (1, 2, 3), (0, 5), "ab")
        ],
    ],
)
def test_bad_arguments(camera, words):
    for op, width in ((ng.safe_project, 3), (ng.safe_unproject, 2)):
        with pytest.raises(ValueError, match=f"^{op.__name__}: .*{words}"):
            op(torch.ones(5, width), **camera)
