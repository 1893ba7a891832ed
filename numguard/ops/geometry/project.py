"""`safe_project`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numguard._core import arguments, messages
from numguard._core.messages import Fault
from numguard._core.router import Call, Inputs, Options
from numguard._text import plural
from numguard._torch.versions import public_op
from numguard.errors import NonFiniteError, NumguardError
from numguard.ops.geometry.camera_op import CAMERA_SCHEMA, CameraOp, fold_limits
from numguard.reasons import FOLD_BACK
from numguard.reference import project as reference
from numguard.reference.outcome import Outcome
from numguard.typing import CameraModel, MaybeMasked, OnBad, Values


@public_op
def safe_project(
    points: Values,
    camera: Values | None = None,
    princpt: Values | None = None,
    *,
    pose: Values | None = None,
    distortion: Values | None = None,
    model: CameraModel = "pinhole",
    image_size: Sequence[float] | None = None,
    max_angle: float | None = None,
    eps: float = 1e-08,
    near: float | None = None,
    keep_depth: bool = True,
    on_bad: OnBad = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """Project points through a pose, a lens and intrinsics, in one pass.

    A point is invalid where `|z| <= eps`, `z <= near`, its ray folds back, or a result is not
    finite. Its `u, v` become `fill` and pass no gradient. As `(0, 0)` is a pixel too, tell the
    points that you can use by the mask.

    Args:
        points: `(..., 3)`.
        camera: with `princpt`, the focal length: a number, `(..., 1)` or `(..., 2)`. Alone, a
            matrix `(..., 3, 3)`, `(..., 3, 4)` or `(..., 4, 4)`. The batch dimensions of every
            camera argument line up with the leading dimensions of `points`.
        princpt: the principal point, `(..., 2)`.
        pose: world to camera, `(..., 3, 4)` or `(..., 4, 4)`, applied first. A float64 pose or
            matrix is applied in float64.
        distortion: the model's coefficients, `(..., n)`. For a pinhole, 4, 5, 8, 12 or 14.
        model: the lens. `colmap_camera` picks it for a COLMAP camera.
        image_size: `(width, height)`. The mask is then also false outside the image and behind the
            camera, which is not counted and changes no value.
        max_angle: for a wide lens, the widest angle from the axis that it sees, in radians. Without
            it, all but a panorama see only what has `z > 0`.
        eps: the largest depth that counts as 0.
        near: a depth up to this is invalid. Without it, a point behind a pinhole is projected as
            the formula says, but is not in the image. An OpenGL camera passes `-math.inf`.
        keep_depth: give `[u, v, z]`, and not `[u, v]`.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        fill: the `u` and `v` of an invalid point.
        return_mask: also return a bool for each point, false where it is invalid or out of sight.
        name: a label for the counts in `events()` and for messages.

    Returns:
        `(..., 3)` or `(..., 2)` in the dtype of `points`; with `return_mask`, `(pixels, mask)`.

    Example:
        >>> points = torch.tensor([[0.1, 0.0, 1.0], [1.0, 2.0, 0.0], [5.0, 0.0, 1.0]])
        >>> pixels, seen = safe_project(
        ...     points, 500, (320, 240), image_size=(640, 480), return_mask=True
        ... )
        >>> pixels[seen]
        tensor([[370., 240.,   1.]])
    """
    options = model, eps, near, fill, keep_depth, max_angle, image_size
    return _PROJECT.enter(
        None, on_bad, return_mask, name, *options, points, camera, princpt, pose, distortion
    )


class _Project(CameraOp):
    rule, unit = "project", "point"
    inputs_schema = f"Tensor points, {CAMERA_SCHEMA}"

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        points = self.floats(inputs[0], 3, arguments.wants_numpy(*inputs))
        options, parts = self.tidy_camera(options, inputs, points.dtype)
        return options, [points, *parts]

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        points, camera, view, place = self.lined_up(call, inputs)
        limit = None
        if view.lens is not None and camera.distortion is not None:
            if view.lens.distortion is not None:
                limit = fold_limits(camera.distortion.detach(), place)[..., 0]
            if view.lens.is_wide and view.max_angle is None:
                view = view._replace(near=max(view.near, 0.0))
        return reference.project(points, camera, view, limit, call.options[4])

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        points, camera, *_ = self.lined_up(call, inputs)
        return points.shape[:-1], reference.context(points, camera)

    def explain(self, label: str, fault: Fault) -> NumguardError:
        ahead, on, behind = reference.sides(fault.context)
        hint = f"  {ahead} {plural(ahead, 'point lies', 'points lie')} in front of the camera "
        hint += f"(z > 0), {on} on its plane and {behind} behind it\n"
        if fault.counts[FOLD_BACK - 1]:
            hint += "Rays past the peak of the distortion would fold back into the image. "
        if ahead and behind:
            hint += "The cloud straddles the camera plane, which usually means wrong extrinsics."
        else:
            hint += 'If such points are expected, use on_bad="fill" with '
            hint += "image_size and return_mask=True."
        depth = reference.depth(*(x[fault.position] for x in fault.context)).item()
        operands = [("point", fault.values[0]), ("z", depth)]
        return NonFiniteError(messages.describe(label, self.unit, fault, operands, hint))


_PROJECT = _Project("safe_project")
