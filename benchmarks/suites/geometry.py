"""Rotations and unprojection, forward and backward, beside the formulas that 3D code holds."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import numguard
from benchmarks.harness import Case, compiled, on_inputs, with_backward

_UNDISTORT_STEPS = 5  # OpenCV's default, which stops short of the exact inverse
_IN_KORNIA = {
    "safe_axis_angle_to_matrix": "axis_angle_to_rotation_matrix",
    "safe_quaternion_to_matrix": "quaternion_to_rotation_matrix",
    "safe_matrix_to_quaternion": "rotation_matrix_to_quaternion",
    "safe_matrix_to_axis_angle": "rotation_matrix_to_axis_angle",
}


def _matrix_of(w: Tensor, x: Tensor, y: Tensor, z: Tensor, scale: Tensor | float) -> Tensor:
    entries = [
        1 - scale * (y * y + z * z), scale * (x * y - z * w), scale * (x * z + y * w),
        scale * (x * y + z * w), 1 - scale * (x * x + z * z), scale * (y * z - x * w),
        scale * (x * z - y * w), scale * (y * z + x * w), 1 - scale * (x * x + y * y),
    ]  # fmt: skip
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def _quaternion_to_matrix(quaternions: Tensor) -> Tensor:
    w, x, y, z = quaternions.unbind(-1)
    return _matrix_of(w, x, y, z, 2 / (w * w + x * x + y * y + z * z))


def _axis_angle_to_matrix(vectors: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-1)
    angle = (x * x + y * y + z * z).sqrt()
    scale = (angle / 2).sin() / angle
    return _matrix_of((angle / 2).cos(), x * scale, y * scale, z * scale, 2.0)


def _skew_and_trace(m: Tensor) -> tuple[Tensor, Tensor]:
    a, b, c, d, e, f, g, h, i = m.flatten(-2).unbind(-1)
    return torch.stack([h - f, c - g, d - b], -1), a + e + i


def _matrix_to_quaternion(matrices: Tensor) -> Tensor:
    """The formula of one branch, which fails near half a turn."""
    skew, trace = _skew_and_trace(matrices)
    w = (1 + trace).sqrt()[..., None] / 2
    return torch.cat([w, skew / (4 * w)], -1)


def _matrix_to_axis_angle(matrices: Tensor) -> Tensor:
    skew, trace = _skew_and_trace(matrices)
    angle = ((trace - 1) / 2).acos()[..., None]
    return skew * (angle / (2 * angle.sin()))


def _rotation_angle(a: Tensor, b: Tensor) -> Tensor:
    trace = (a @ b.mT).diagonal(dim1=-2, dim2=-1).sum(-1)
    return ((trace - 1) / 2).acos()


def _pinhole(pixels: Tensor, depth: Tensor, focal: Tensor, centre: Tensor) -> Tensor:
    return torch.cat([(pixels - centre) / focal * depth[..., None], depth[..., None]], -1)


def _rays(pixels: Tensor, focal: Tensor, centre: Tensor, pose: Tensor) -> Tensor:
    local = torch.cat([(pixels - centre) / focal, torch.ones_like(pixels[..., :1])], -1)
    world = local @ pose[:, :3]
    return world / world.norm(dim=-1, keepdim=True)


def _through_a_lens(
    pixels: Tensor, depth: Tensor, focal: Tensor, centre: Tensor, lens: Tensor
) -> Tensor:
    u, v = x, y = ((pixels - centre) / focal).unbind(-1)
    k1, k2, p1, p2, k3 = lens
    for _ in range(_UNDISTORT_STEPS):
        r2, xy2 = x * x + y * y, 2 * x * y
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        x, y = (
            (u - p1 * xy2 - p2 * (r2 + 2 * x * x)) / radial,
            (v - p1 * (r2 + 2 * y * y) - p2 * xy2) / radial,
        )
    return torch.stack([x * depth, y * depth, depth], -1)


def cases(device: torch.device) -> Iterator[Case]:
    on_cpu = device.type == "cpu"
    millions = 1 if on_cpu else 16  # enough to fill a GPU
    count = millions * 10**6

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return ((torch.rand(count, *shape, device=device) + 0.1) * scale).requires_grad_()

    def matrices(many: int) -> list[Tensor]:
        return [_axis_angle_to_matrix(draw(3).detach()).requires_grad_() for _ in range(many)]

    def camera(*more: list[Any]) -> list[Tensor]:
        parts = [500.0, 510.0], [320.0, 240.0], *more
        return [torch.tensor(each, device=device) for each in parts]

    def case(name: str, ours: Any, formula: Any, make: Callable[[], list[Tensor]]) -> Case:
        functions = {"numguard": ours, "unguarded": formula, "compile": compiled(formula)}
        if name in _IN_KORNIA and importlib.util.find_spec("kornia"):
            conversions = importlib.import_module("kornia.geometry.conversions")
            functions["kornia"] = getattr(conversions, _IN_KORNIA[name])
        return on_inputs(
            f"{name}, {millions}M, forward and backward",
            {peer: with_backward(function) for peer, function in functions.items()},
            make,
            {"unguarded": 8, "compile": 1} if on_cpu else {},
        )

    rotations: list[tuple[Any, Any, Callable[[], list[Tensor]]]] = [
        (numguard.safe_axis_angle_to_matrix, _axis_angle_to_matrix, lambda: [draw(3)]),
        (numguard.safe_quaternion_to_matrix, _quaternion_to_matrix, lambda: [draw(4)]),
        (numguard.safe_matrix_to_quaternion, _matrix_to_quaternion, partial(matrices, 1)),
        (numguard.safe_matrix_to_axis_angle, _matrix_to_axis_angle, partial(matrices, 1)),
        (numguard.safe_rotation_angle, _rotation_angle, partial(matrices, 2)),
    ]
    for ours, formula, make in rotations:
        yield case(ours.__name__, ours, formula, make)
    yield case(
        "safe_unproject, depth map",
        numguard.safe_unproject,
        _pinhole,
        lambda: [draw(2, scale=450), draw(), *camera()],
    )
    yield case(
        "safe_unproject, rays with a pose",
        lambda pixels, focal, centre, pose: numguard.safe_unproject(
            pixels, None, focal, centre, pose=pose
        ),
        _rays,
        lambda: [draw(2, scale=450), *camera(torch.eye(3, 4).tolist())],
    )
    yield case(
        "safe_unproject, with a lens",
        lambda *given: numguard.safe_unproject(*given[:4], distortion=given[4]),
        _through_a_lens,
        lambda: [draw(2, scale=450), draw(), *camera([0.1, -0.02, 0.003, -0.002, 0.01])],
    )
