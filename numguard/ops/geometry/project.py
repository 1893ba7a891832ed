"""`safe_project`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway, messages, registration
from numguard._core.math_op import MathOp
from numguard._core.messages import Fault
from numguard._core.router import Call, Inputs, Options, Result
from numguard.errors import NonFiniteError, NumguardError
from numguard.ops.geometry import camera as cameras
from numguard.ops.geometry.camera import OP, PARTS
from numguard.reasons import FOLD_BACK
from numguard.reference import lens
from numguard.reference import project as reference
from numguard.reference.outcome import Outcome, arithmetic_type
from numguard.reference.project import DISTORTION, OWN_DIMS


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
    options = model, eps, near, fill, keep_depth
    return _PROJECT.enter(
        None, on_bad, return_mask, name, *options, points, camera, princpt, pose, distortion
    )


class _Project(MathOp):
    family, unit = "project", "point"
    inputs_schema = (
        "Tensor points, Tensor? camera, Tensor? princpt, Tensor? pose, Tensor? distortion"
    )
    options_schema = "str model, float eps, float near, float fill, bool keep_depth"

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        model, eps, near, fill, keep_depth = options
        points = arguments.as_floats(OP, "points", inputs[0], arguments.wants_numpy(*inputs))
        if points.ndim == 0 or points.shape[-1] != 3:
            raise ValueError(f"{OP}: points must have shape (..., 3), not {tuple(points.shape)}")
        if model not in ("pinhole", "fisheye"):
            raise ValueError(f"{OP}: model must be 'pinhole' or 'fisheye', not {model!r}")
        near = -math.inf if near is None else float(near)
        if not near < math.inf:
            raise ValueError(f"{OP}: near must be a finite number or None, not {near}")
        eps, fill = arguments.as_eps(OP, eps), arguments.as_finite_fill(OP, fill, points.dtype)
        options = model, eps, max(near, 0.0) if model == "fisheye" else near, fill, bool(keep_depth)
        parts = cameras.read(inputs[1:], model == "fisheye", arithmetic_type(points.dtype))
        return options, [points, *parts]

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        shape = cameras.line_up(inputs[0], inputs[1:])
        value = inputs[0].new_empty(*shape, 3 if call.options[-1] else 2)
        return value, value.new_empty(shape, dtype=torch.bool) if call.with_mask else None

    def _lined_up(self, call: Call, inputs: Inputs) -> tuple[Tensor, reference.Camera]:
        points, shape = inputs[0], cameras.line_up(inputs[0], inputs[1:])
        dtype, parts = arithmetic_type(points.dtype), dict.fromkeys(range(len(PARTS)))
        if call.options[0] == "fisheye":
            parts[DISTORTION] = torch.zeros(8, dtype=dtype, device=points.device)
        for place, x in zip(cameras.places(inputs[1:]), inputs[1:], strict=True):
            if x is not None:
                parts[place] = reference.flattened(
                    arguments.to_device(x, points.device).to(dtype), place, len(shape)
                )
        return points.expand(*shape, 3), reference.Camera(*parts.values())

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        model, eps, near, fill, keep_depth = call.options
        (points, camera), fisheye = self._lined_up(call, inputs), model == "fisheye"
        bends = camera.distortion
        limit = None if bends is None else _fold_limits_op(bends.detach(), fisheye)
        rule = {"eps": eps, "near": near, "fill": fill, "keep_depth": keep_depth}
        return reference.project(points, camera, limit, fisheye=fisheye, **rule)

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        x, by_point = inputs[place], marks.any(-1)
        if place == 0:
            return by_point[..., None].sum_to_size(*x.shape[:-1], 1) != 0
        part = cameras.places(inputs[1:])[place - 1]
        by_camera = by_point.sum_to_size(reference.batch_of(x, part, by_point.ndim))
        return (
            by_camera.reshape(x.shape[: -OWN_DIMS[part]] + (1,) * min(OWN_DIMS[part], x.ndim)) != 0
        )

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        points, camera = self._lined_up(call, inputs)
        return points.shape[:-1], reference.context(points, camera)

    def explain(self, label: str, fault: Fault) -> NumguardError:
        ahead, on, behind = reference.sides(fault.context)
        hint = f"  {ahead} points lie in front of the camera (z > 0), {on} on its plane "
        hint += f"and {behind} behind it\n"
        if fault.counts[FOLD_BACK - 1]:
            hint += "Rays past the peak of the distortion would fold back into the image. "
        if ahead and behind:
            hint += "The cloud straddles the camera plane, which usually means wrong extrinsics."
        else:
            hint += 'If such points are expected, use on_bad="fill" with return_mask=True.'
        depth = reference.depth(*(x[fault.position] for x in fault.context)).item()
        operands = [("point", fault.values[0]), ("z", depth)]
        return NonFiniteError(messages.describe(label, self.unit, fault, operands, hint))

    def for_kernel(
        self, part: Tensor, shape: tuple[int, ...], batch: tuple[int, ...], points: Tensor
    ) -> Tensor:
        """For the extension: a camera argument beside the points, with a row for each camera."""
        part = arguments.to_device(part.detach(), points.device).reshape(shape)
        return part.expand(batch + shape[len(batch) :]).contiguous()

    def refuse_last_row(self, *row: float) -> None:
        raise ValueError(
            f"{OP}: with a lens, camera must hold intrinsics, whose last row is [0, 0, 1], "
            f"not {list(row)}"
        )

    def refuse_host_camera(self, place: int) -> None:
        raise RuntimeError(
            f"{OP}: a CUDA graph would not see a change to {PARTS[place]}, which is on the CPU. "
            "Pass a tensor on the GPU, or plain numbers."
        )


def _fold_limits(distortion: Tensor, fisheye: bool) -> Tensor:
    limits = gateway.call("fold_limits", distortion.contiguous(), fisheye)
    return lens.fold_limits(distortion, fisheye) if limits is None else limits


_fold_limits_op: Any = registration.define(
    "fold_limits",
    "(Tensor distortion, bool fisheye) -> Tensor",
    _fold_limits,
    lambda distortion, _: distortion.new_empty((*distortion.shape[:-1], 1)),
    vmap=lambda info, dims, k, fisheye: (_fold_limits_op(k.movedim(dims[0], 0), fisheye), 0),
)
_PROJECT = _Project(OP)
