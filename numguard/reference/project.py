"""Projection. No matmul, which autocast and TF32 would round."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard import reasons
from numguard.reference.camera import Camera, Coordinates, View, largest_of
from numguard.reference.lenses import Image
from numguard.reference.outcome import Outcome, arithmetic_type, first_reason, fits

_POINTS_AT_A_TIME = 2**18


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
        points[..., :0] if m is None else m[..., :12].expand(*points.shape[:-1], 12)
        for m in matrices
    )
    return points, pose, matrix


def depth(points: Tensor, *matrices: Tensor) -> Tensor:
    """From a `context`, or from the same part of each of its tensors."""
    x, y, z = points.to(arithmetic_type(points.dtype)).unbind(-1)
    for matrix in matrices:
        x, y, z = _transform(matrix if matrix.shape[-1] else None, (x, y, z))
    return z


def _ray(point: Coordinates, view: View) -> Coordinates:
    """As a lens wants it."""
    x, y, z = point
    if view.lens is None or not view.lens.is_wide:
        return x / z, y / z, torch.ones_like(z)
    size = largest_of(point)
    return x / size, y / size, z / size


def _pixel(ray: Coordinates, camera: Camera, view: View, fold_limit: Any) -> Image:
    image = Image(ray[0], ray[1], torch.zeros_like(ray[0], dtype=torch.bool))
    if view.lens is not None and camera.distortion is not None:
        image = view.lens.image(ray, camera.distortion.unbind(-1), fold_limit)
    x, y = image.x, image.y
    if camera.distortion is not None and camera.matrix is not None:
        m = camera.matrix.unbind(-1)
        x, y = x * m[0] + y * m[1] + m[2], y * m[5] + x * m[4] + m[6]
    if camera.focal is not None and camera.centre is not None:
        x = x * camera.focal[..., 0] + camera.centre[..., 0]
        y = y * camera.focal[..., -1] + camera.centre[..., 1]
    return Image(x, y, image.folded, image.in_range, image.smooth)


def project(
    points: Tensor, camera: Camera, view: View, fold_limit: Any, keep_depth: bool
) -> Outcome:
    """`points` is already expanded over the cameras."""
    dtype = points.dtype
    world = points.to(view.arithmetic)
    finite, usable = camera.judge(world.isfinite().all(-1))

    # A first pass, outside autograd, finds the valid points.
    fixed = camera.detached()
    seen = _seen(world.detach(), fixed)
    ray, distance = _ray(seen, view), seen[2]
    plain = _pixel(ray, fixed, view, fold_limit)
    gap, in_view = distance.abs(), distance > view.near
    if view.max_angle is not None:
        gap, in_view = largest_of(seen), in_view & view.is_within_angle(ray)
    has_depth = finite & fits(distance, dtype)
    valid = usable & has_depth & (gap > view.eps) & in_view & ~plain.folded & plain.in_range
    valid = valid & fits(plain.x, dtype) & fits(plain.y, dtype)
    if view.lens is not None:
        valid = valid & ray[0].isfinite() & ray[1].isfinite()
    smooth = valid & plain.smooth
    codes = first_reason(
        ~smooth if view.wanted else ~valid,
        reasons.OVERFLOW,
        (~finite, reasons.NONFINITE_INPUT),
        (valid | ~usable, reasons.DOMAIN),
        (gap <= view.eps, reasons.ZERO_DENOMINATOR),
        (distance.isfinite() & ~in_view, reasons.BEHIND_CAMERA),
        (plain.folded, reasons.FOLD_BACK),
    )

    x, y, z = _seen(torch.where(has_depth[..., None], world, 0.0), camera.only_at(has_depth))
    tame = torch.where(smooth, x, 0.0), torch.where(smooth, y, 0.0), torch.where(smooth, z, 1.0)
    image = _pixel(_ray(tame, view), camera.only_at(smooth), view, fold_limit)
    columns = [
        torch.where(smooth, ours, torch.where(valid, constant, view.fill))
        for ours, constant in ((image.x, plain.x), (image.y, plain.y))
    ]
    if keep_depth:
        columns.append(torch.where(has_depth, z, view.fill))
    mask = view.mask(valid, plain.x, plain.y, distance)
    return Outcome(torch.stack(columns, -1).to(dtype), mask, codes, context(points, camera))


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
