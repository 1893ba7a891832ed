"""The types in numguard's signatures, for annotating code that calls it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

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


class ColmapCamera(TypedDict, total=False):
    camera: Values
    princpt: Values
    distortion: Values
    model: CameraModel
