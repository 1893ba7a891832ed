"""Reading the camera arguments, and lining their batches up with the points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.arguments import require_shape
from numguard.reference.camera import CENTRE, DISTORTION, FOCAL, MATRIX, POSE, batch_of
from numguard.reference.lenses import WIDTHS

# As `Part` in csrc/bindings/camera_argument.h.
PARTS = ("the focal length", "princpt", "the camera matrix", "pose", "distortion")


def read(op: str, given: Sequence[Any], model: str, dtype: torch.dtype) -> list[Any]:
    """Camera, princpt, pose and distortion as tensors or None. `dtype` is for numbers."""
    names = "camera", "princpt", "pose", "distortion"
    # Python's numbers are doubles, and in a transform their last digits can matter.
    transforms = "pose", "camera" if given[1] is None else ""
    camera, centre, pose, lens = (
        None if x is None else _tensor(op, name, x, torch.float64 if name in transforms else dtype)
        for name, x in zip(names, given, strict=True)
    )
    if centre is not None:
        if camera is None:
            raise ValueError(f"{op}: princpt needs a focal length, as the second argument")
        require_shape(op, "the focal length", camera if camera.ndim else camera[None], ((1,), (2,)))
        require_shape(op, "princpt", centre, ((2,),))
        if centre.ndim > 1 and camera.shape == (2,) and centre.shape[0] == 2:
            raise ValueError(
                f"{op}: a focal length of shape (2,) beside two cameras is ambiguous. Pass (1, 2) "
                "for one fx and fy, or (2, 1) for a focal length for each camera."
            )
    elif camera is not None:
        if lens is not None or model != "pinhole":
            hint = " With a lens it holds intrinsics; pass extrinsics as pose."
            require_shape(op, "camera", camera, ((3, 3), (4, 4)), hint)
        require_shape(
            op, "camera", camera, ((3, 3), (3, 4), (4, 4)), " A focal length needs princpt too."
        )
    if pose is not None:
        require_shape(op, "pose", pose, ((3, 4), (4, 4)))
    widths = [(width,) for width in WIDTHS[model] if width]
    if lens is None and 0 not in WIDTHS[model]:
        raise ValueError(f"{op}: model={model!r} needs distortion, of shape (..., {widths[0][0]})")
    if lens is not None:
        if not widths:
            raise ValueError(f"{op}: model={model!r} takes no distortion")
        if lens.ndim == 2 and lens.shape[1] == 1 and (1,) not in widths:
            lens = lens[:, 0]  # OpenCV's column
        lens = lens if lens.ndim else lens[None]
        require_shape(op, "distortion", lens, widths, f" The model is {model!r}.")
    return [camera, centre, pose, lens]


def places(tensors: Sequence[Any]) -> tuple[int, ...]:
    """Which of PARTS each of the four is."""
    return MATRIX if tensors[1] is None else FOCAL, CENTRE, POSE, DISTORTION


def line_up(op: str, noun: str, points: Tensor, tensors: Sequence[Any]) -> tuple[int, ...]:
    """The result's shape but for its last dimension."""
    shape = tuple(points.shape)[:-1]
    for place, part in zip(places(tensors), tensors, strict=True):
        batch = () if part is None else batch_of(part, place)
        joint = (
            arguments.broadcast(shape[: len(batch)], batch) if len(batch) <= len(shape) else None
        )
        if joint is None:
            raise ValueError(
                f"{op}: {PARTS[place]} has batch shape {batch}, which does not line up with the "
                f"leading dimensions of {noun} {tuple(points.shape)} and the other camera "
                f"arguments. To take all {noun} through every camera, pass {noun}[None]."
            )
        shape = joint + shape[len(batch) :]
    return shape


def _tensor(op: str, argument: str, value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, (list, tuple)):
        if all(isinstance(item, (int, float)) for item in value):
            return torch.tensor(value, dtype=dtype, device="cpu")
        # Stacking keeps the gradients of items that are tensors.
        items = [_tensor(op, argument, item, dtype).to(dtype) for item in value]
        if any(item.shape != items[0].shape for item in items):
            raise ValueError(f"{op}: the items of {argument} differ in shape")
        device = next((item.device for item in items if not item.is_cpu), items[0].device)
        return torch.stack([arguments.to_device(item, device) for item in items])
    tensor = arguments.as_tensor(op, argument, value)
    arguments.require_real(op, argument, tensor)
    return tensor if tensor.is_floating_point() else tensor.to(dtype)
