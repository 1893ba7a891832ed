"""Projection. No matmul, which autocast and TF32 would round."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from numguard import reasons
from numguard.reference import lens
from numguard.reference.outcome import Outcome, arithmetic_type, first_reason, fits

Coordinates = tuple[Tensor, Tensor, Tensor]


class Camera(NamedTuple):
    """Each part is flattened to one last dimension; the others broadcast against the points'."""

    focal: Tensor | None
    centre: Tensor | None
    matrix: Tensor | None  # 12 numbers
    pose: Tensor | None  # 12 numbers
    distortion: Tensor | None  # 8 numbers

    def only_at(self, keep: Tensor) -> Camera:
        """A copy for each point, of zeros where `keep` is false, so that no NaN flows back."""
        return Camera(
            *[None if part is None else torch.where(keep[..., None], part, 0.0) for part in self]
        )


def _transform(matrix: Tensor | None, point: Coordinates) -> Coordinates:
    if matrix is None:
        return point
    m = matrix.unbind(-1)
    x, y, z = [
        m[i] * point[0] + m[i + 1] * point[1] + m[i + 2] * point[2] + m[i + 3] for i in (0, 4, 8)
    ]
    return x, y, z


def _seen(points: Tensor, camera: Camera) -> Coordinates:
    """The coordinates that are divided."""
    local = _transform(camera.pose, (points[..., 0], points[..., 1], points[..., 2]))
    return _transform(camera.matrix if camera.distortion is None else None, local)


def _pixel(
    x: Tensor, y: Tensor, camera: Camera, fisheye: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    radius2 = guard = torch.zeros_like(x)
    if camera.distortion is not None:
        x, y, radius2, guard = lens.distort(x, y, camera.distortion, fisheye)
        if camera.matrix is not None:
            m = camera.matrix.unbind(-1)
            x, y = x * m[0] + y * m[1] + m[2], y * m[5] + x * m[4] + m[6]
    if camera.focal is not None and camera.centre is not None:
        x = x * camera.focal[..., 0] + camera.centre[..., 0]
        y = y * camera.focal[..., -1] + camera.centre[..., 1]
    return x, y, radius2, guard


def project(
    points: Tensor,
    camera: Camera,
    fold_limit: Tensor | None,
    *,
    fisheye: bool,
    eps: float,
    near: float,
    fill: float,
    keep_depth: bool,
) -> Outcome:
    """`points` is already expanded over the cameras."""
    dtype = points.dtype
    world = points.to(arithmetic_type(dtype))
    finite = world.isfinite().all(-1)
    for part in camera:
        if part is not None:
            finite = finite & part.isfinite().all(-1)
    usable = finite
    if camera.distortion is not None and camera.matrix is not None:
        row = camera.matrix[..., 8:11]
        usable = usable & (row[..., 0] == 0) & (row[..., 1] == 0) & (row[..., 2] == 1)

    # A first pass, outside autograd, finds the valid points.
    fixed = Camera(*[None if part is None else part.detach() for part in camera])
    x, y, depth = _seen(world.detach(), fixed)
    u, v, radius2, guard = _pixel(x / depth, y / depth, fixed, fisheye)
    folded = torch.zeros_like(finite) if fold_limit is None else radius2 > fold_limit[..., 0]
    on_plane, behind = depth.abs() <= eps, depth.isfinite() & (depth <= near)
    has_depth = finite & fits(depth, dtype)
    valid = (
        usable
        & has_depth
        & ~(on_plane | behind | folded)
        & fits(u, dtype)
        & fits(v, dtype)
        & guard.isfinite()
    )
    codes = first_reason(
        ~valid,
        reasons.OVERFLOW,
        (~finite, reasons.NONFINITE_INPUT),
        (~usable, reasons.DOMAIN),
        (on_plane, reasons.ZERO_DENOMINATOR),
        (behind, reasons.BEHIND_CAMERA),
        (folded, reasons.FOLD_BACK),
    )

    own = camera.only_at(has_depth)
    x, y, z = _seen(torch.where(has_depth[..., None], world, 0.0), own)
    divisor = torch.where(valid, z, 1.0)
    u, v, _, _ = _pixel(
        torch.where(valid, x, 0.0) / divisor, torch.where(valid, y, 0.0) / divisor, own, fisheye
    )
    columns = [torch.where(valid, u, fill), torch.where(valid, v, fill)]
    if keep_depth:
        columns.append(torch.where(has_depth, z, fill))
    return Outcome(torch.stack(columns, -1).to(dtype), valid, codes, (points, depth))
