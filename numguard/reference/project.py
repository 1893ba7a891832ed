"""Projection. No matmul, which autocast and TF32 would round."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from numguard import reasons
from numguard.reference import lens
from numguard.reference.outcome import Outcome, arithmetic_type, first_reason, fits

Coordinates = tuple[Tensor, Tensor, Tensor]
FOCAL, CENTRE, MATRIX, POSE, DISTORTION = range(5)
OWN_DIMS = (1, 1, 2, 2, 1)
_POINTS_AT_A_TIME = 2**18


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


def context(points: Tensor, camera: Camera) -> tuple[Tensor, Tensor, Tensor]:
    """The points, and views of the two matrices that give their depth; empty if there is none."""
    matrices = camera.pose, camera.matrix if camera.distortion is None else None
    pose, matrix = (
        points[..., :0] if m is None else m.expand(*points.shape[:-1], 12) for m in matrices
    )
    return points, pose, matrix


def depth(points: Tensor, *matrices: Tensor) -> Tensor:
    """From a `context`, or from the same part of each of its tensors."""
    x, y, z = points.to(arithmetic_type(points.dtype)).unbind(-1)
    for matrix in matrices:
        x, y, z = _transform(matrix if matrix.shape[-1] else None, (x, y, z))
    return z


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
    x, y, distance = _seen(world.detach(), fixed)
    u, v, radius2, guard = _pixel(x / distance, y / distance, fixed, fisheye)
    folded = torch.zeros_like(finite) if fold_limit is None else radius2 > fold_limit[..., 0]
    on_plane, behind = distance.abs() <= eps, distance.isfinite() & (distance <= near)
    has_depth = finite & fits(distance, dtype)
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
    return Outcome(torch.stack(columns, -1).to(dtype), valid, codes, context(points, camera))


def batch_of(part: Tensor, place: int, ndim: int = 0) -> tuple[int, ...]:
    """The part's batch shape, without ones at its end, and then padded with ones to `ndim`."""
    shape = tuple(part.shape[: -OWN_DIMS[place]])
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape + (1,) * (ndim - len(shape))


def flattened(part: Tensor, place: int, ndim: int) -> Tensor:
    """As `Camera` wants it."""
    batch = batch_of(part, place, ndim)
    if place in (MATRIX, POSE):
        return pad(part[..., :3, :], (0, 4 - part.shape[-1])).reshape(*batch, 12)
    part = pad(part, (0, 8 - part.shape[-1])) if place == DISTORTION else part
    return part.reshape(*batch, part.shape[-1] if part.ndim else 1)


def sides(context: Sequence[Tensor]) -> list[int]:
    """How many of the points lie in front of the camera's plane, on it, and behind it."""
    whole, counts = [x[None] for x in context], [0, 0, 0]
    dim = max(range(whole[0].ndim - 1), key=whole[0].size)
    pieces = -(-whole[0].numel() // (3 * _POINTS_AT_A_TIME))
    for piece in zip(*(x.chunk(pieces, dim) for x in whole), strict=True):
        z = depth(*piece)
        for place, side in enumerate((z > 0, z == 0, z < 0)):
            counts[place] += int(side.sum())
    return counts
