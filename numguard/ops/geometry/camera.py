"""Reading the camera arguments of `safe_project`, and lining their batches up with the points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments

OP = "safe_project"
# The camera's parts in the order of the op's inputs, after the points.
PARTS = ("the focal length", "princpt", "the camera matrix", "pose", "distortion")
FOCAL, CENTRE, MATRIX, POSE, DISTORTION = range(len(PARTS))
OWN_DIMS = (1, 1, 2, 2, 1)

Parts = Sequence[Any]  # a tensor, or None, for each of PARTS


def read_parts(
    camera: Any, princpt: Any, pose: Any, distortion: Any, fisheye: bool, dtype: torch.dtype
) -> list[Any]:
    """Checks the shapes. `dtype` is for numbers and sequences."""
    parts: list[Any] = [None] * len(PARTS)
    if princpt is not None:
        if camera is None:
            raise ValueError(f"{OP}: princpt needs a focal length, as the second argument")
        focal, centre = _tensor("camera", camera, dtype), _tensor("princpt", princpt, dtype)
        if not focal.shape == centre.shape == (2,):
            focal = focal if focal.ndim else focal[None]
            _require_shape("the focal length", focal, ((1,), (2,)))
            _require_shape("princpt", centre, ((2,),))
        if centre.ndim > 1 and focal.shape == (2,) and centre.shape[0] == 2:
            raise ValueError(
                f"{OP}: a focal length of shape (2,) beside two cameras is ambiguous. Pass (1, 2) "
                "for one fx and fy, or (2, 1) for a focal length for each camera."
            )
        parts[FOCAL], parts[CENTRE] = focal, centre
    elif camera is not None:
        parts[MATRIX] = _tensor("camera", camera, dtype)
        if distortion is not None or fisheye:
            _require_shape(
                "camera",
                parts[MATRIX],
                ((3, 3),),
                " With a lens it holds intrinsics; pass extrinsics as pose.",
            )
        _require_shape(
            "camera", parts[MATRIX], ((3, 3), (3, 4)), " A focal length needs princpt too."
        )
    if pose is not None:
        parts[POSE] = _tensor("pose", pose, dtype)
        _require_shape("pose", parts[POSE], ((3, 4), (4, 4)))
    if distortion is not None:
        lens = _tensor("distortion", distortion, dtype)
        lens = lens[:, 0] if lens.ndim == 2 and lens.shape[1] == 1 else lens  # OpenCV's column
        _require_shape("distortion", lens, ((4,),) if fisheye else ((4,), (5,), (8,)))
        parts[DISTORTION] = lens
    return parts


def batch_of(part: Tensor, place: int, ndim: int = 0) -> tuple[int, ...]:
    """The part's batch shape, without ones at its end, and then padded with ones to `ndim`."""
    shape = tuple(part.shape[: part.ndim - OWN_DIMS[place]])
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape + (1,) * (ndim - len(shape))


def line_up(points: Tensor, parts: Parts) -> tuple[tuple[int, ...], int]:
    """The result's shape but for its last dimension, and how many leading ones count cameras."""
    shape, batch_dims = tuple(points.shape)[:-1], 0
    for place, part in enumerate(parts):
        if part is None or part.ndim == OWN_DIMS[place]:
            continue
        batch = batch_of(part, place)
        joint = (
            arguments.broadcast(shape[: len(batch)], batch) if len(batch) <= len(shape) else None
        )
        if joint is None:
            raise ValueError(
                f"{OP}: {PARTS[place]} has batch shape {batch}, which does not line up with the "
                "leading "
                f"dimensions of points {tuple(points.shape)} and the other camera arguments. To "
                "see "
                "all points from every camera, pass points[None]."
            )
        shape, batch_dims = joint + shape[len(batch) :], max(batch_dims, len(batch))
    return shape, batch_dims


def for_kernel(
    part: Tensor, place: int, cameras: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Contiguous, with one row for all cameras or a row for each."""
    if (
        part.ndim == 1
        and part.dtype is dtype
        and part.device == device
        and part.numel() > 1
        and type(part) is Tensor
    ):
        return part.contiguous()
    if part.device != device:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{OP}: a CUDA graph cannot capture the copy of {PARTS[place]} to {device}. Pass "
                "a tensor there."
            )
        # From pageable memory this returns once the data is staged, without waiting for the GPU.
        part = part.to(device, non_blocking=part.is_cpu and not part.is_pinned())
    if part.dtype is not dtype or type(part) not in (Tensor, torch.nn.Parameter):
        part = part.to(dtype, copy=True)
    if place == FOCAL and part.shape[-1] == 1:
        part = part.expand(*part.shape[:-1], 2)
    if part.ndim > OWN_DIMS[place]:
        batch, own = batch_of(part, place, len(cameras)), part.shape[-OWN_DIMS[place] :]
        if batch != cameras and math.prod(batch) != 1:
            part = part.reshape(batch + own).expand(cameras + own)
    return part.contiguous()


def require_intrinsics(matrix: Tensor) -> None:
    """On the CPU only. On a GPU this would wait, so there the kernel marks the points invalid."""
    for row in matrix[..., 2, :].reshape(-1, 3).tolist():
        if row != [0, 0, 1] and all(map(math.isfinite, row)):
            raise ValueError(
                f"{OP}: with a lens, camera must hold intrinsics, whose last row is [0, 0, 1], "
                f"not {row}"
            )


def _tensor(argument: str, value: Any, dtype: torch.dtype) -> Tensor:
    if arguments.is_dense_float(value):
        return value
    if isinstance(value, (list, tuple)):
        if all(isinstance(item, (int, float)) for item in value):
            return torch.tensor(value, dtype=dtype, device="cpu")
        # Stacking keeps the gradients of items that are tensors.
        items = [_tensor(argument, item, dtype).to(dtype) for item in value]
        if any(item.shape != items[0].shape for item in items):
            raise ValueError(f"{OP}: the items of {argument} differ in shape")
        device = next((item.device for item in items if not item.is_cpu), items[0].device)
        return torch.stack([item.to(device, non_blocking=True) for item in items])
    tensor = arguments.as_tensor(OP, argument, value)
    arguments.require_real(OP, argument, tensor)
    return tensor


def _require_shape(
    argument: str, tensor: Tensor, endings: Sequence[tuple[int, ...]], hint: str = ""
) -> None:
    if tuple(tensor.shape)[-len(endings[0]) :] not in endings:
        forms = " or ".join(f"(..., {', '.join(map(str, ending))})" for ending in endings)
        raise ValueError(
            f"{OP}: {argument} must have shape {forms}, not {tuple(tensor.shape)}.{hint}"
        )
