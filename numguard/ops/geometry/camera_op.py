"""What the Python halves of projection and unprojection share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway, registration
from numguard._core.math_op import MathOp
from numguard._core.router import Call, Inputs, Options, Result
from numguard.ops.geometry import camera as cameras
from numguard.ops.geometry.camera import PARTS
from numguard.reference import distortion
from numguard.reference.camera import (
    CENTRE,
    DISTORTION,
    FOCAL,
    MATRIX,
    OWN_DIMS,
    POSE,
    Camera,
    View,
    batch_of,
    flattened,
)
from numguard.reference.lenses import COEFFICIENTS, LENSES, PLACES, WIDTHS
from numguard.reference.outcome import arithmetic_type

CAMERA_SCHEMA = "Tensor? camera, Tensor? princpt, Tensor? pose, Tensor? distortion"


class CameraOp(MathOp):
    family = "project"
    options_schema = (
        "str model, float eps, float? near, float fill, bool keep_depth, float? max_angle, "
        "float[]? image_size"
    )

    def first(self, inputs: Inputs) -> Tensor:
        """The points or pixels, expanded over all but the cameras."""
        return inputs[0]

    def floats(self, value: Any, width: int, numpy: bool) -> Tensor:
        x = arguments.as_floats(self.name, f"{self.unit}s", value, numpy)
        arguments.require_shape(self.name, f"{self.unit}s", x, [(width,)])
        return x

    def tidy_camera(
        self, options: Options, inputs: Inputs, dtype: torch.dtype
    ) -> tuple[Options, list[Any]]:
        model, eps, near, fill, keep_depth, max_angle, size = options
        op = self.name
        arguments.as_choice(op, "model", model, tuple(WIDTHS))
        if near is not None and not (near := float(near)) < math.inf:
            raise ValueError(f"{op}: near must be a finite number or None, not {near}")
        if max_angle is not None:
            if model == "pinhole":
                raise ValueError(f"{op}: max_angle is for wide lenses. For a pinhole, use near.")
            if not (max_angle := float(max_angle)) > 0:
                raise ValueError(f"{op}: max_angle must be above 0, in radians, not {max_angle}")
        eps, fill = arguments.as_eps(op, eps), arguments.as_finite_fill(op, fill, dtype)
        options = model, eps, near, fill, bool(keep_depth), max_angle, _image_size(op, size)
        return options, cameras.read(op, inputs[1:5], model, arithmetic_type(dtype))

    def shape(self, inputs: Inputs) -> tuple[int, ...]:
        """Of the result, but for its last dimension."""
        return cameras.line_up(self.name, f"{self.unit}s", self.first(inputs), inputs[1:5])

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        shape, keep_depth = self.shape(inputs), call.options[4]
        value = inputs[0].new_empty(*shape, 3 if keep_depth else 2)
        return value, value.new_empty(shape, dtype=torch.bool) if call.with_mask else None

    def lined_up(self, call: Call, inputs: Inputs) -> tuple[Tensor, Camera, View, int]:
        """The first input over all cameras, what the reference needs, and the lens's place."""
        model, eps, near, fill, _, max_angle, size = call.options
        x, shape = inputs[0], self.shape(inputs)
        given = dict(zip(cameras.places(inputs[1:5]), inputs[1:5], strict=True))
        place = PLACES.get((model, 0 if inputs[4] is None else inputs[4].shape[-1]), -1)
        transforms = given[POSE], given.get(MATRIX) if place < 0 else None
        in_double = any(each is not None and each.dtype is torch.float64 for each in transforms)
        dtype = torch.float64 if in_double else arithmetic_type(x.dtype)
        if place >= 0 and inputs[4] is None:
            given[DISTORTION] = torch.zeros(COEFFICIENTS, dtype=dtype, device=x.device)
        if model == "equirectangular":
            max_angle = max_angle or math.pi
            if size is not None and inputs[1] is None:  # a panorama fills its image
                centre = torch.stack([x.new_full((), each / 2, dtype=dtype) for each in size])
                half_angles = math.pi / torch.arange(1, 3, dtype=dtype, device=x.device)
                given[FOCAL], given[CENTRE], size = centre / half_angles, centre, None
        parts: list[Any] = [None] * len(PARTS)
        for part, value in given.items():
            if value is not None:
                moved = arguments.to_device(value, x.device).to(dtype)
                parts[part] = flattened(moved, part, len(shape))
        nearest_seen = 0.0 if near is None and max_angle is None else -math.inf
        lens, near = LENSES[place] if place >= 0 else None, -math.inf if near is None else near
        view = View(lens, eps, near, fill, max_angle, size, call.wanted, nearest_seen, dtype)
        return x.expand(*shape, x.shape[-1]), Camera(*parts), view, place

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        x, by_point = inputs[place], marks.any(-1)
        if place == 0:
            return by_point[..., None].sum_to_size(*x.shape[:-1], 1) != 0
        part = cameras.places(inputs[1:5])[place - 1]
        by_camera = by_point.sum_to_size(batch_of(x, part, by_point.ndim))
        return (
            by_camera.reshape(x.shape[: -OWN_DIMS[part]] + (1,) * min(OWN_DIMS[part], x.ndim)) != 0
        )

    def for_kernel(
        self, part: Tensor, shape: tuple[int, ...], batch: tuple[int, ...], points: Tensor
    ) -> Tensor:
        """For the extension: a camera argument beside the points, with a row for each camera."""
        part = arguments.to_device(part.detach(), points.device).reshape(shape)
        return part.expand(batch + shape[len(batch) :]).contiguous()

    def refuse_matrix(self, numbers: list[float]) -> None:
        if numbers[12:] != [0, 0, 0, 1]:
            raise ValueError(
                f"{self.name}: the last row of a 4 x 4 camera must be [0, 0, 0, 1], not "
                f"{numbers[12:]}. If it is an OpenGL projection, pass its rows 0, 1 and 3; if it "
                "is stored for row vectors, transpose it first."
            )
        raise ValueError(
            f"{self.name}: with a lens, camera must hold intrinsics, whose last row is [0, 0, 1], "
            f"not {numbers[8:11]}"
            if numbers[8:11] != [0, 0, 1]
            else f"{self.name}: with a lens, camera must hold intrinsics alone, but it translates "
            f"by {numbers[3:12:4]}. Pass extrinsics as pose."
        )

    def refuse_pose(self, *row: float) -> None:
        raise ValueError(
            f"{self.name}: the last row of a 4 x 4 pose must be [0, 0, 0, 1], not {list(row)}. It "
            "may be transposed: if it is stored for row vectors, pass pose.mT."
        )

    def refuse_host_camera(self, place: int) -> None:
        raise RuntimeError(
            f"{self.name}: a CUDA graph would not see a change to {PARTS[place]}, which is on the "
            "CPU. Pass a tensor on the GPU, or plain numbers."
        )


def _image_size(op: str, size: Any) -> list[float] | None:
    if size is None:
        return None
    is_pair = hasattr(size, "__len__") and getattr(size, "ndim", 1) == 1 and len(size) == 2
    if is_pair and not all(getattr(each, "is_cpu", True) for each in size):
        raise ValueError(
            f"{op}: image_size is on a GPU, where reading it would wait at every call. Read it "
            "once, with .tolist(), and pass the two numbers"
        )
    if is_pair and not any(isinstance(each, str) for each in size):
        width, height = float(size[0]), float(size[1])
        if width > 0 and height > 0:
            return [width, height]
    raise ValueError(
        f"{op}: image_size must be two positive numbers, (width, height), not {size!r}"
    )


def _fold_limits(k: Tensor, lens: int) -> Tensor:
    limits = gateway.call("fold_limits", k.contiguous(), lens)
    return distortion.fold_limits(LENSES[lens].distortion, k) if limits is None else limits  # type: ignore[arg-type]


fold_limits: Any = registration.define(
    "fold_limits",
    "(Tensor distortion, int lens) -> Tensor",
    _fold_limits,
    lambda k, _: k.new_empty((*k.shape[:-1], 1)),
    vmap=lambda info, dims, k, lens: (fold_limits(k.movedim(dims[0], 0), lens), 0),
)
