"""The types in numguard's signatures, for annotating code that calls it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]
# A tensor in gives a tensor out, and an array an array.
Data = TypeVar("Data", Tensor, Array)
# Anything that an op takes as numbers.
Values: TypeAlias = Tensor | Array | float | Sequence[Any]
# The value, or with `return_mask` the value and its mask.
MaybeMasked: TypeAlias = Tensor | Array | tuple[Any, Any]
Dims: TypeAlias = int | Sequence[int] | None

OnBad: TypeAlias = Literal["fill", "warn", "raise"]
OnBadRead: TypeAlias = Literal["raise", "warn", "fill", "clip", "defer"]
OnBadWrite: TypeAlias = Literal["raise", "warn", "drop", "clip", "defer"]
OnMiss: TypeAlias = Literal["raise", "warn", "fill", "defer"]
OnNonFinite: TypeAlias = Literal["raise", "warn", "report", "fill", "defer"]
OnMismatch: TypeAlias = Literal["raise", "reset"]
Overflow: TypeAlias = Literal["fill", "saturate"]
Rounding: TypeAlias = Literal["trunc", "floor"]
Reduction: TypeAlias = Literal["sum", "prod", "mean", "amax", "amin", "add", "multiply"]
Interpolation: TypeAlias = Literal["bilinear", "nearest", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]
Triangle: TypeAlias = Literal["L", "U", "l", "u"]
CameraModel: TypeAlias = Literal[
    "pinhole",
    "fisheye",
    "thin_prism_fisheye",
    "fisheye624",
    "fov",
    "division",
    "eucm",
    "equirectangular",
]


# The keyword arguments that an op's overloads have in common.
class MathOptions(TypedDict, total=False):
    on_bad: OnBad
    name: str | None


class OutOptions(MathOptions, total=False):
    out: Any


class FillOptions(OutOptions, total=False):
    fill: float


class OverflowOptions(OutOptions, total=False):
    overflow: Overflow


class DivOptions(OverflowOptions, FillOptions, total=False):
    rounding_mode: Rounding | None
    eps: float


class NormOptions(OutOptions, total=False):
    dtype: torch.dtype | None
    ord: float | str


class SpreadOptions(OutOptions, total=False):
    correction: float | None


class SolveOptions(FillOptions, total=False):
    left: bool


class CholeskyOptions(FillOptions, total=False):
    max_jitter: float | None


class SvdOptions(OutOptions, total=False):
    driver: str | None


class ColmapCamera(TypedDict, total=False):
    camera: Values
    princpt: Values
    distortion: Values
    model: CameraModel


class CameraOptions(MathOptions, total=False):
    pose: Values | None
    distortion: Values | None
    model: CameraModel
    image_size: Sequence[float] | None
    max_angle: float | None
    near: float | None
    fill: float


class ProjectOptions(CameraOptions, total=False):
    eps: float
    keep_depth: bool


class IndexOptions(TypedDict, total=False):
    padding_idx: int | None
    wrap_negative: bool
    name: str | None


class ReadOptions(IndexOptions, total=False):
    on_bad: OnBadRead
    fill: Any


class SelectOptions(ReadOptions, total=False):
    out: Any


class GatherOptions(SelectOptions, total=False):
    sparse_grad: bool


class AddOptions(IndexOptions, total=False):
    on_bad: OnBadWrite
    alpha: Any


class ScatterOptions(IndexOptions, total=False):
    on_bad: OnBadWrite
    include_self: bool
    value: Any


class ToIndexOptions(TypedDict, total=False):
    on_bad: OnBadRead
    fill: int
    name: str | None
