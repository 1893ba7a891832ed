"""Reading the camera arguments of `safe_project`, and lining their batches up with the points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments
from numguard.reference.project import CENTRE, DISTORTION, FOCAL, MATRIX, POSE, batch_of

OP = "safe_project"
# As `Part` in csrc/bindings/project.cpp.
PARTS = ("the focal length", "princpt", "the camera matrix", "pose", "distortion")


def read(given: Sequence[Any], fisheye: bool, dtype: torch.dtype) -> list[Any]:
    """Camera, princpt, pose and distortion as tensors or None. `dtype` is for numbers."""
    names = "camera", "princpt", "pose", "distortion"
    camera, centre, pose, lens = (
        None if x is None else _tensor(name, x, dtype) for name, x in zip(names, given, strict=True)
    )
    if centre is not None:
        if camera is None:
            raise ValueError(f"{OP}: princpt needs a focal length, as the second argument")
        _require_shape("the focal length", camera if camera.ndim else camera[None], ((1,), (2,)))
        _require_shape("princpt", centre, ((2,),))
        if centre.ndim > 1 and camera.shape == (2,) and centre.shape[0] == 2:
            raise ValueError(
                f"{OP}: a focal length of shape (2,) beside two cameras is ambiguous. Pass (1, 2) "
                "for one fx and fy, or (2, 1) for a focal length for each camera."
            )
    elif camera is not None:
        if lens is not None or fisheye:
            hint = " With a lens it holds intrinsics; pass extrinsics as pose."
            _require_shape("camera", camera, ((3, 3),), hint)
        _require_shape("camera", camera, ((3, 3), (3, 4)), " A focal length needs princpt too.")
    if pose is not None:
        _require_shape("pose", pose, ((3, 4), (4, 4)))
    if lens is not None:
        lens = lens[:, 0] if lens.ndim == 2 and lens.shape[1] == 1 else lens  # OpenCV's column
        _require_shape("distortion", lens, ((4,),) if fisheye else ((4,), (5,), (8,)))
    return [camera, centre, pose, lens]


def places(tensors: Sequence[Any]) -> tuple[int, ...]:
    """Which of PARTS each of the four is."""
    return MATRIX if tensors[1] is None else FOCAL, CENTRE, POSE, DISTORTION


def line_up(points: Tensor, tensors: Sequence[Any]) -> tuple[int, ...]:
    """The result's shape but for its last dimension."""
    shape = tuple(points.shape)[:-1]
    for place, part in zip(places(tensors), tensors, strict=True):
        batch = () if part is None else batch_of(part, place)
        joint = (
            arguments.broadcast(shape[: len(batch)], batch) if len(batch) <= len(shape) else None
        )
        if joint is None:
            raise ValueError(
                f"{OP}: {PARTS[place]} has batch shape {batch}, which does not line up with the "
                f"leading dimensions of points {tuple(points.shape)} and the other camera "
                "arguments. To see all points from every camera, pass points[None]."
            )
        shape = joint + shape[len(batch) :]
    return shape


def _tensor(argument: str, value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, (list, tuple)):
        if all(isinstance(item, (int, float)) for item in value):
            return torch.tensor(value, dtype=dtype, device="cpu")
        # Stacking keeps the gradients of items that are tensors.
        items = [_tensor(argument, item, dtype).to(dtype) for item in value]
        if any(item.shape != items[0].shape for item in items):
            raise ValueError(f"{OP}: the items of {argument} differ in shape")
        device = next((item.device for item in items if not item.is_cpu), items[0].device)
        return torch.stack([arguments.to_device(item, device) for item in items])
    tensor = arguments.as_tensor(OP, argument, value)
    arguments.require_real(OP, argument, tensor)
    return tensor if tensor.is_floating_point() else tensor.to(dtype)


def _require_shape(
    argument: str, tensor: Tensor, endings: Sequence[tuple[int, ...]], hint: str = ""
) -> None:
    if tuple(tensor.shape)[-len(endings[0]) :] not in endings:
        forms = " or ".join(f"(..., {', '.join(map(str, ending))})" for ending in endings)
        raise ValueError(
            f"{OP}: {argument} must have shape {forms}, not {tuple(tensor.shape)}.{hint}"
        )
