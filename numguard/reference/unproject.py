"""Unprojection. No matmul, which autocast and TF32 would round."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numguard import reasons
from numguard.reference.camera import Camera, Coordinates, View, largest_of
from numguard.reference.outcome import (
    Outcome,
    first_reason,
    fits,
    nan_unless_finite,
)


def _inverse(matrix: Tensor) -> list[Tensor]:
    """Of the left 3 x 3, row by row."""
    m = matrix.unbind(-1)

    def cofactor(i: int, j: int) -> Tensor:
        a, b, c, d = 4 * ((i + 1) % 3), 4 * ((i + 2) % 3), (j + 1) % 3, (j + 2) % 3
        return m[a + c] * m[b + d] - m[a + d] * m[b + c]

    determinant = m[0] * cofactor(0, 0) + m[1] * cofactor(0, 1) + m[2] * cofactor(0, 2)
    spoilt = nan_unless_finite(determinant)  # an overflow would otherwise pass for zeros
    return [cofactor(j, i) / determinant + spoilt for i in range(3) for j in range(3)]


def _undo(matrix: Tensor | None, point: Coordinates, translates: bool) -> Coordinates:
    if matrix is None:
        return point
    x, y, z = (
        each - matrix[..., 4 * i + 3] if translates else each for i, each in enumerate(point)
    )
    m = _inverse(matrix)
    x, y, z = (m[i] * x + m[i + 1] * y + m[i + 2] * z for i in (0, 3, 6))
    return x, y, z


def _on_plane(pixels: Tensor, camera: Camera) -> tuple[Tensor, Tensor]:
    """With the intrinsics undone, unless they are a matrix with no lens."""
    x, y = pixels.unbind(-1)
    if camera.focal is not None and camera.centre is not None:
        x = (x - camera.centre[..., 0]) / camera.focal[..., 0]
        y = (y - camera.centre[..., 1]) / camera.focal[..., -1]
    elif camera.matrix is not None and camera.distortion is not None:
        m = camera.matrix.unbind(-1)
        x, y, determinant = x - m[2], y - m[6], m[0] * m[5] - m[1] * m[4]
        determinant = determinant + nan_unless_finite(determinant)
        x, y = (m[5] * x - m[1] * y) / determinant, (m[0] * y - m[4] * x) / determinant
    return x, y


def _trace(
    pixels: Tensor, depth: Tensor | None, camera: Camera, view: View, state: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The points or rays, where the lens has a ray, and where that is in view."""
    x, y = _on_plane(pixels, camera)
    z = torch.ones_like(x)
    found = torch.ones_like(x, dtype=torch.bool)
    in_view = found if depth is None else depth > view.near
    if view.lens is not None and camera.distortion is not None:
        (x, y, z), found = view.lens.ray(x, y, camera.distortion.unbind(-1), state)
        if view.lens.is_wide:
            size = largest_of((x, y, z))
            x, y, z = x / size, y / size, z / size
            ahead = ~(z <= 0) if view.max_angle is None else view.is_within_angle((x, y, z))
            in_view = in_view & ahead if depth is None else in_view & ahead & ~(depth / z < 0)
    point = (x, y, z) if depth is None else (x * (depth / z), y * (depth / z), depth)
    for matrix in camera.matrix if view.lens is None else None, camera.pose:
        point = _undo(matrix, point, depth is not None)
    world = torch.stack(point, -1)
    if depth is None:
        length = world.square().sum(-1, keepdim=True).sqrt()
        world = world / length + nan_unless_finite(length)
    return world, found, in_view


def unproject(
    pixels: Tensor, depth: Tensor | None, camera: Camera, view: View, search: Callable[..., Any]
) -> Outcome:
    """`pixels` and `depth` are already expanded over the cameras.

    `search(targets, coefficients)` is `distortion.search` for the lens.
    """
    dtype, wide = pixels.dtype, pixels.to(view.arithmetic)
    depth = None if depth is None else depth.to(wide.dtype)
    finite = wide.isfinite().all(-1)
    finite, usable = camera.judge(finite if depth is None else finite & depth.isfinite())

    # A first pass, outside autograd, finds the valid pixels.
    fixed, state, invertible = camera.detached(), None, usable
    for matrix in fixed.matrix, fixed.pose:
        if matrix is not None:
            invertible = invertible & torch.stack(_inverse(matrix), -1).isfinite().all(-1)
    if fixed.focal is not None:
        invertible = invertible & (fixed.focal != 0).all(-1)
    if view.lens is not None and view.lens.distortion is not None:
        state = search(torch.stack(_on_plane(wide.detach(), fixed), -1), fixed.distortion)
    plain, found, in_view = _trace(
        wide.detach(), None if depth is None else depth.detach(), fixed, view, state
    )
    valid = invertible & found & in_view & fits(plain, dtype).all(-1)
    codes = first_reason(
        ~valid,
        reasons.OVERFLOW,
        (~finite, reasons.NONFINITE_INPUT),
        (~usable, reasons.DOMAIN),
        (~invertible, reasons.ZERO_DENOMINATOR),
        (~found, reasons.FOLD_BACK),
        (~in_view, reasons.BEHIND_CAMERA),
    )

    keep = valid[..., None]
    value = _trace(
        torch.where(keep, wide, 0.0),
        None if depth is None else torch.where(valid, depth, 1.0),
        camera.only_at(valid),
        view,
        None if state is None else torch.where(keep, state, 0.0),
    )[0]
    mask = view.mask(valid, wide[..., 0], wide[..., 1], depth)
    return Outcome(torch.where(keep, value, view.fill).to(dtype), mask, codes)
