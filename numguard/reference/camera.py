"""A camera as the references of projection and unprojection take it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from numguard.reference.lenses import COEFFICIENTS, Lens

Coordinates = tuple[Tensor, Tensor, Tensor]
FOCAL, CENTRE, MATRIX, POSE, DISTORTION = range(5)
OWN_DIMS = (1, 1, 2, 2, 1)
POSE_ROUNDING = 2.0**-17  # as `kPoseRounding` in csrc/core/camera.h


class Camera(NamedTuple):
    """Each part is flattened to one last dimension; the others broadcast against the points'."""

    focal: Tensor | None
    centre: Tensor | None
    matrix: Tensor | None  # 16 numbers
    pose: Tensor | None  # 16 numbers
    distortion: Tensor | None  # 14 numbers, if there is a lens

    def detached(self) -> Camera:
        return Camera(*[None if part is None else part.detach() for part in self])

    def only_at(self, keep: Tensor) -> Camera:
        """A copy for each point, which does nothing where `keep` is false: no NaN flows back."""
        parts = []
        for place, part in enumerate(self):
            if part is not None:
                neutral: Any = float(place == FOCAL)
                if place in (MATRIX, POSE):
                    neutral = (torch.arange(part.shape[-1], device=part.device) % 5 == 0).to(
                        part.dtype
                    )
                part = torch.where(keep[..., None], part, neutral)
            parts.append(part)
        return Camera(*parts)

    def judge(self, finite: Tensor) -> tuple[Tensor, Tensor]:
        """Where the points, which are `finite`, have a finite camera too; and a usable one."""
        for part in self:
            if part is not None:
                finite = finite & part.isfinite().all(-1)
        usable = finite
        if self.pose is not None:
            off = self.pose[..., 12:15].abs().sum(-1) + (self.pose[..., 15] - 1).abs()
            usable = usable & (off <= POSE_ROUNDING)
        if self.matrix is not None:
            # A lens needs nothing but intrinsics.
            for place in (3, 7, 8, 9, 10, 11) * (self.distortion is not None) + (12, 13, 14, 15):
                usable = usable & (self.matrix[..., place] == (place % 5 == 0))
        return finite, usable


class View(NamedTuple):
    """The rest of a call."""

    lens: Lens | None
    eps: float
    near: float
    fill: float
    max_angle: float | None  # None if the sign of z limits a ray instead
    image_size: Any
    wanted: int
    nearest_seen: float  # the depth up to which a valid point is not in the image
    arithmetic: torch.dtype

    def is_within_angle(self, ray: Coordinates) -> Tensor:
        x, y, z = ray
        assert self.max_angle is not None
        least = math.cos(self.max_angle) if self.max_angle < math.pi else -2.0
        return ~(z < least * (x * x + y * y + z * z).sqrt())

    def mask(self, valid: Tensor, u: Tensor, v: Tensor, depth: Tensor | None) -> Tensor:
        if self.image_size is None:
            return valid
        if depth is not None:
            valid = valid & (depth > self.nearest_seen)
        return valid & (u >= 0) & (u < self.image_size[0]) & (v >= 0) & (v < self.image_size[1])


def largest_of(point: Coordinates) -> Tensor:
    x, y, z = (each.detach().abs() for each in point)
    return torch.maximum(torch.maximum(x, y), z)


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
        rows = pad(part, (0, 4 - part.shape[-1])).reshape(*batch, 4 * part.shape[-2])
        return rows if part.shape[-2] == 4 else pad(pad(rows, (0, 3)), (0, 1), value=1.0)
    part = pad(part, (0, COEFFICIENTS - part.shape[-1])) if place == DISTORTION else part
    return part.reshape(*batch, part.shape[-1] if part.ndim else 1)
