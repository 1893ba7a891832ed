"""`safe_project`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from numguard._core import arguments, gateway, messages, registration, saturation
from numguard._core.policy import choose
from numguard._core.router import Call, GuardedOp, Inputs
from numguard.errors import NonFiniteError, NumguardError
from numguard.ledger import Counts
from numguard.ops.geometry import camera as cameras
from numguard.ops.geometry.camera import DISTORTION, FOCAL, MATRIX, OP, OWN_DIMS, POSE
from numguard.reasons import FOLD_BACK
from numguard.reference import lens
from numguard.reference import project as reference
from numguard.reference.outcome import Outcome, arithmetic_type


def safe_project(
    points: Any,
    camera: Any = None,
    princpt: Any = None,
    *,
    pose: Any = None,
    distortion: Any = None,
    model: str = "pinhole",
    eps: float = 1e-8,
    near: float | None = None,
    keep_depth: bool = True,
    on_bad: str = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """Project points `(..., 3)` to `[u, v, z]`, or to `[u, v]` without `keep_depth`.

    A point is invalid where `|z| <= eps`, `z <= near`, its ray folds back, or a result is not
    finite. Its `u, v` become `fill` and pass no gradient. The mask has one entry a point.

    Args:
        camera: with `princpt` `(..., 2)`, the focal length: a number, `(..., 1)` or `(..., 2)`.
            Alone, a matrix `(..., 3, 3)` or `(..., 3, 4)`. The batch dimensions of every camera
            argument line up with the leading dimensions of `points`.
        pose: world to camera, `(..., 3, 4)` or `(..., 4, 4)`, applied first.
        distortion: OpenCV's 4, 5 or 8 coefficients; for `model="fisheye"`, its 4.
        near: 0.0 rejects points behind the camera. None projects them as the formula says.
    """
    policy = choose(OP, on_bad, name)
    numpy = not isinstance(points, Tensor) and arguments.wants_numpy(
        points, camera, princpt, pose, distortion
    )
    points = arguments.as_floats(OP, "points", points, numpy)
    if points.ndim == 0 or points.shape[-1] != 3:
        raise ValueError(f"{OP}: points must have shape (..., 3), not {tuple(points.shape)}")
    if model not in ("pinhole", "fisheye"):
        raise ValueError(f"{OP}: model must be 'pinhole' or 'fisheye', not {model!r}")
    fisheye = model == "fisheye"
    near = -math.inf if near is None else float(near)
    if not near < math.inf:
        raise ValueError(f"{OP}: near must be a finite number or None, not {near}")
    parts = cameras.read_parts(
        camera, princpt, pose, distortion, fisheye, arithmetic_type(points.dtype)
    )
    options = (
        fisheye,
        arguments.as_eps(OP, eps),
        max(near, 0.0) if fisheye else near,
        arguments.as_finite_fill(OP, fill, points.dtype),
        bool(keep_depth),
    )
    return arguments.deliver(*_PROJECT((points, *parts), options, policy, return_mask), numpy)


class _Project(GuardedOp):
    unit = "point"

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return self._allocate(call, inputs[0], cameras.line_up(inputs[0], inputs[1:])[0])

    def _allocate(
        self, call: Call, points: Tensor, shape: tuple[int, ...]
    ) -> tuple[Tensor, Tensor | None]:
        value = points.new_empty(*shape, 3 if call.options[-1] else 2)
        return value, value.new_empty(shape, dtype=torch.bool) if call.with_mask else None

    def forward(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None, Counts | None]:
        points, parts = inputs[0], inputs[1:]
        if parts[MATRIX] is not None and (call.options[0] or parts[DISTORTION] is not None):
            matrix = parts[MATRIX]
            if matrix.is_cpu and type(matrix) in gateway.PLAIN_TYPES:
                cameras.require_intrinsics(matrix)
        shape, batch_dims = cameras.line_up(points, parts)
        value, mask = self._allocate(call, points, shape)
        return value, mask, self._launch(call, inputs, shape, batch_dims, value, mask)

    def backward(
        self, call: Call, gradient: Tensor, inputs: Inputs
    ) -> tuple[list[Any], Counts | None]:
        points, parts = inputs[0], inputs[1:]
        shape, batch_dims = cameras.line_up(points, parts)
        by_point = points.new_empty((*shape, 3)) if call.wants(0) else None
        by_camera: list[Any] = [None] * len(parts)
        for place, part in enumerate(parts):
            if call.wants(place + 1):
                own = (2,) if place == FOCAL else part.shape[-OWN_DIMS[place] :]
                # Zeros, for the last row of a 4 x 4 pose.
                by_camera[place] = points.new_zeros(
                    shape[:batch_dims] + own, dtype=arithmetic_type(points.dtype)
                )
        counts = self._launch(
            call, inputs, shape, batch_dims, by_point, None, gradient, tuple(by_camera)
        )
        found = [
            None
            if by_point is None
            else saturation.reduce_to(by_point, points.shape, points, call.policy)
        ]
        for place, (part, full) in enumerate(zip(parts, by_camera, strict=True)):
            if full is not None:
                took_part = (
                    cameras.batch_of(part, place, batch_dims) + part.shape[-OWN_DIMS[place] :]
                )
                full = saturation.reduce_to(full, took_part, part, call.policy)
            found.append(full)
        return found, counts

    def _launch(
        self,
        call: Call,
        inputs: Inputs,
        shape: tuple[int, ...],
        batch_dims: int,
        out: Tensor | None,
        mask: Tensor | None,
        gradient: Tensor | None = None,
        by_camera: tuple[Any, ...] = (),
    ) -> Counts | None:
        points = inputs[0]
        kernels = gateway.kernels_for(points)
        if type(points) not in gateway.PLAIN_TYPES:
            raise gateway.Unreadable
        batch, dtype, device = shape[:batch_dims], arithmetic_type(points.dtype), points.device
        parts = [
            None if x is None else cameras.for_kernel(x, k, batch, dtype, device)
            for k, x in enumerate(inputs[1:])
        ]
        lens_part = parts[DISTORTION]
        parts.append(None if lens_part is None else _fold_limits(lens_part, call.options[0]))
        scratch = None
        if not kernels.on_host and gradient is not None and call.wanted > 1:
            size = kernels.module.project_scratch(math.prod(batch), math.prod(shape[batch_dims:]))
            scratch = torch.empty(size, dtype=torch.float64, device=device)
        middle = tuple(parts), batch_dims, *call.options[:-1], out, mask
        try:
            return kernels.run(
                "project", call.policy, points, *middle, gradient, by_camera, scratch
            )
        except gateway.Unreadable:
            # The kernel takes one stride between cameras and one between points.
            points = points.expand(*shape, 3).contiguous()
            gradient = None if gradient is None else gradient.contiguous()
            return kernels.run(
                "project", call.policy, points, *middle, gradient, by_camera, scratch
            )

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        points = inputs[0]
        fisheye, eps, near, fill, keep_depth = call.options
        shape, _ = cameras.line_up(points, inputs[1:])
        dtype = arithmetic_type(points.dtype)
        parts = [
            None if x is None else _flattened(x.to(points.device, dtype), k, len(shape))
            for k, x in enumerate(inputs[1:])
        ]
        if fisheye and parts[DISTORTION] is None:
            parts[DISTORTION] = torch.zeros(8, dtype=dtype, device=points.device)
        lens_part = parts[DISTORTION]
        limit = None if lens_part is None else _fold_limits_op(lens_part.detach(), fisheye)
        return reference.project(
            points.expand(*shape, 3),
            reference.Camera(*parts),
            limit,
            fisheye=fisheye,
            eps=eps,
            near=near,
            fill=fill,
            keep_depth=keep_depth,
        )

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        x, by_point = inputs[place], marks.any(-1)
        if place == 0:
            return by_point[..., None].sum_to_size(*x.shape[:-1], 1) != 0
        own = OWN_DIMS[place - 1]
        by_camera = by_point.sum_to_size(cameras.batch_of(x, place - 1, by_point.ndim))
        return by_camera.reshape(x.shape[:-own] + (1,) * own) != 0

    def explain(self, label: str, codes: Tensor, context: Sequence[Tensor]) -> NumguardError:
        depth = context[1]
        ahead, on, behind = int((depth > 0).sum()), int((depth == 0).sum()), int((depth < 0).sum())
        hint = f"  {ahead} points lie in front of the camera (z > 0), {on} on its plane "
        hint += f"and {behind} behind it\n"
        if (codes == FOLD_BACK).any():
            hint += "Rays past the peak of the distortion would fold back into the image. "
        if ahead and behind:
            hint += "The cloud straddles the camera plane, which usually means wrong extrinsics."
        else:
            hint += 'If such points are expected, use on_bad="fill" with return_mask=True.'
        operands = [("point", context[0]), ("z", depth)]
        return NonFiniteError(messages.describe(label, self.unit, codes, operands, hint))


def _flattened(part: Tensor, place: int, ndim: int) -> Tensor:
    """As `reference.Camera` wants it."""
    batch = cameras.batch_of(part, place, ndim)
    if place in (MATRIX, POSE):
        return pad(part[..., :3, :], (0, 4 - part.shape[-1])).reshape(*batch, 12)
    part = pad(part, (0, 8 - part.shape[-1])) if place == DISTORTION else part
    return part.reshape(*batch, part.shape[-1])


def _empty_limits(distortion: Tensor, fisheye: bool) -> Tensor:
    return distortion.new_empty((*distortion.shape[:-1], 1))


def _fold_limits(distortion: Tensor, fisheye: bool) -> Tensor:
    limits = _empty_limits(distortion, fisheye)
    try:
        gateway.kernels_for(distortion).run(
            "fold_limits", None, distortion.contiguous(), fisheye, limits
        )
    except gateway.Unreadable:
        return lens.fold_limits(distortion, fisheye)
    return limits


_fold_limits_op: Any = registration.define(
    "fold_limits(Tensor distortion, bool fisheye) -> Tensor",
    _fold_limits,
    _empty_limits,
    vmap=lambda info, dims, distortion, fisheye: (
        _fold_limits_op(distortion.movedim(dims[0], 0), fisheye),
        0,
    ),
)
_PROJECT = _Project(
    "project",
    "Tensor points, Tensor? focal, Tensor? princpt, Tensor? matrix, Tensor? pose, Tensor? "
    "distortion",
    "bool fisheye, float eps, float near, float fill, bool keep_depth",
    ["point", "z"],
)
