"""`safe_unproject`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, registration
from numguard._core.router import Call, Inputs, Options
from numguard._torch.versions import public_op
from numguard.ops.geometry.camera_op import CAMERA_SCHEMA, CameraOp, fold_limits
from numguard.reference import distortion as distortions
from numguard.reference import unproject as reference
from numguard.reference.lenses import LENSES
from numguard.reference.outcome import Outcome
from numguard.typing import CameraModel, MaybeMasked, OnBad, Values

_DEPTH = 5  # its place among the inputs


@public_op
def safe_unproject(
    pixels: Values,
    depth: Values | None = None,
    camera: Values | None = None,
    princpt: Values | None = None,
    *,
    pose: Values | None = None,
    distortion: Values | None = None,
    model: CameraModel = "pinhole",
    image_size: Sequence[float] | None = None,
    max_angle: float | None = None,
    near: float | None = None,
    on_bad: OnBad = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """The inverse of `safe_project`: points from pixels and depths, or unit rays from pixels.

    A pixel is invalid where no valid ray reaches it, undistortion does not converge, the camera
    is singular, or a result is not finite. It gives `fill` and passes no gradient. Elsewhere the
    gradients are those of the exact inverse.

    Args:
        pixels: `(..., 2)`, as `(u, v)`.
        depth: `z` as `safe_project` gives it, `(...)` or `(..., 1)`. None asks for rays.
        camera: a focal length or a matrix, as for `safe_project`.
        princpt: the principal point, `(..., 2)`.
        pose: world to camera, as for `safe_project`. The result is then in the world's frame.
        distortion: the model's coefficients, `(..., n)`.
        model: the lens. `colmap_camera` picks it for a COLMAP camera.
        image_size: `(width, height)`. The mask is then also false outside the image and, without
            `near`, at a depth of 0 or less. That is not counted and changes no value.
        max_angle: for a wide lens, the widest angle from the axis that it sees, in radians.
        near: a depth up to this is invalid. 0.0 rejects the holes of a depth map.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        fill: each coordinate for an invalid pixel.
        return_mask: also return a bool for each pixel, false where it is invalid or outside.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Points or rays `(..., 3)`; with `return_mask`, `(points, mask)`.

    Example:
        >>> safe_unproject(torch.tensor([370.0, 240.0]), 2.0, 500, (320, 240))
        tensor([0.2000, 0.0000, 2.0000])
    """
    options = model, 0.0, near, fill, True, max_angle, image_size
    return _UNPROJECT.enter(
        None, on_bad, return_mask, name, *options, pixels, camera, princpt, pose, distortion, depth
    )


class _Unproject(CameraOp):
    rule, unit, shown = "unproject", "pixel", ("pixel", "depth")
    inputs_schema = f"Tensor pixels, {CAMERA_SCHEMA}, Tensor? depth"
    hint = (
        "No ray in view reaches that pixel and depth, or the camera is singular. If such pixels "
        'are expected, use on_bad="fill" with return_mask=True.'
    )

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        numpy, depth = arguments.wants_numpy(*inputs), inputs[_DEPTH]
        pixels = self.floats(inputs[0], 2, numpy)
        if isinstance(depth, arguments.NUMBERS):
            depth = pixels.new_full((), depth)
        elif depth is not None:
            depth = arguments.as_floats(self.name, "depth", depth, numpy)
            arguments.require_same_device(self.name, pixels=pixels, depth=depth)
            # A grid of whole pixels takes the dtype of its depths, if that can hold it.
            is_float = arguments.as_tensor(self.name, "pixels", inputs[0]).is_floating_point()
            dtype = torch.promote_types(pixels.dtype if is_float else torch.float32, depth.dtype)
            pixels, depth = pixels.to(dtype), depth.to(dtype)
            each = _for_each_pixel(pixels, depth)
            if (
                each.ndim >= pixels.ndim
                or arguments.broadcast(each.shape, pixels.shape[:-1]) is None
            ):
                raise ValueError(
                    f"{self.name}: depth has shape {tuple(depth.shape)}, which is not one number "
                    f"for each of the pixels {tuple(pixels.shape)}. For one grid and a batch of "
                    "depth maps, pass pixels[None]."
                )
        options, parts = self.tidy_camera(options, inputs, pixels.dtype)
        return options, [pixels, *parts, depth]

    def uses_a_series(self, inputs: Inputs) -> bool:
        return inputs[4] is not None

    def first(self, inputs: Inputs) -> Tensor:
        pixels, depth = inputs[0], inputs[_DEPTH]
        if depth is None:
            return pixels
        shape = arguments.broadcast(_for_each_pixel(pixels, depth).shape, pixels.shape[:-1])
        return pixels.expand(*(shape or ()), 2)

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        shape, pixels, depth = self.shape(inputs), inputs[0], inputs[_DEPTH]
        depths = [] if depth is None else [_for_each_pixel(pixels, depth).expand(shape)]
        return shape, [pixels.expand(*shape, 2), *depths]

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        pixels, camera, view, place = self.lined_up(call, inputs)
        depth = None if inputs[_DEPTH] is None else self.context(call, inputs)[1][1]
        return reference.unproject(pixels, depth, camera, view, lambda *x: _search(*x, place))

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        if place != _DEPTH:
            return super().reach(call, marks, inputs, place)
        shape = _for_each_pixel(inputs[0], inputs[place]).shape
        return marks.any(-1).sum_to_size(shape).reshape(inputs[place].shape) != 0


def _for_each_pixel(pixels: Tensor, depth: Tensor) -> Tensor:
    return depth[..., 0] if depth.ndim == pixels.ndim and depth.shape[-1] == 1 else depth


def _search_kernel(targets: Tensor, k: Tensor, place: int) -> Tensor:
    lens, limit = LENSES[place], fold_limits(k, place)
    assert lens.distortion is not None
    limit = limit.clamp(max=math.pi**2) if lens.is_wide else limit
    return distortions.search(lens.distortion, targets, k, limit).contiguous()


def _search_vmap(info: Any, dims: Any, targets: Tensor, k: Tensor, place: int) -> Any:
    k = k[None] if dims[1] is None else k.movedim(dims[1], 0)
    return _search(registration.batch_first(targets, dims[0], info.batch_size), k, place), 0


# An op of its own, since a compiler or a transform cannot follow a search that reads values.
_search: Any = registration.define(
    "undistort",
    "(Tensor targets, Tensor distortion, int lens) -> Tensor",
    _search_kernel,
    lambda targets, *_: targets.new_empty((*targets.shape[:-1], 7)),
    vmap=_search_vmap,
)
_UNPROJECT = _Unproject("safe_unproject")
