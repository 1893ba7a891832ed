"""What type checkers see of `numguard`. The code and its docstrings are in numguard/ops.

An op has three overloads: a tensor or an array gives its own kind; with `return_mask=True` a pair
of those; and anything else gives `Any`. tests/test_help.py holds them to the real signatures.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, overload

import torch
from typing_extensions import Unpack

from numguard._core.deferred import raise_deferred as raise_deferred
from numguard._core.gateway import build_info as build_info
from numguard.errors import IndexOutOfBoundsError as IndexOutOfBoundsError
from numguard.errors import MissingGradientError as MissingGradientError
from numguard.errors import NonFiniteError as NonFiniteError
from numguard.errors import NumguardError as NumguardError
from numguard.errors import NumguardWarning as NumguardWarning
from numguard.errors import OptimizerStateError as OptimizerStateError
from numguard.errors import SparseStructureError as SparseStructureError
from numguard.errors import TrainingStalledError as TrainingStalledError
from numguard.ledger import events as events
from numguard.ledger import strict as strict
from numguard.ops.finite.check import all_finite as all_finite
from numguard.ops.finite.check import check_finite_ as check_finite_
from numguard.ops.finite.clip import clip_grad_norm_ as clip_grad_norm_
from numguard.ops.finite.report import BadTensor as BadTensor
from numguard.ops.finite.report import FiniteReport as FiniteReport
from numguard.ops.geometry.colmap import colmap_camera as colmap_camera
from numguard.ops.index import coordinates
from numguard.ops.index.bounds import check_index as check_index
from numguard.ops.index.coordinates import sparse_add as sparse_add
from numguard.ops.index.sparse import check_sparse as check_sparse
from numguard.ops.linalg.decompositions import SVD, Eigh
from numguard.tracing import Origin as Origin
from numguard.tracing import Trace as Trace
from numguard.tracing import trace as trace
from numguard.training import CheckedDataset as CheckedDataset
from numguard.training import Incident as Incident
from numguard.training import LoadReport as LoadReport
from numguard.training import MissingGrad as MissingGrad
from numguard.training import StepGuard as StepGuard
from numguard.training import StepResult as StepResult
from numguard.training import check_optimizer_state as check_optimizer_state
from numguard.training import load_incident as load_incident
from numguard.training import load_optimizer_state as load_optimizer_state
from numguard.training import missing_grads as missing_grads
from numguard.training import optimizer_state_dict as optimizer_state_dict
from numguard.training import protect as protect
from numguard.training import remap_optimizer_rows as remap_optimizer_rows
from numguard.typing import (
    CameraModel,
    Data,
    Dims,
    Interpolation,
    OnBad,
    OnBadRead,
    OnBadWrite,
    OnMiss,
    Overflow,
    Padding,
    Reduction,
    Rounding,
    Triangle,
    Values,
)

__version__: str
_No: TypeAlias = Literal[False]
_Yes: TypeAlias = Literal[True]

# The keyword arguments that an op's overloads have in common.
class _MathKw(TypedDict, total=False):
    on_bad: OnBad
    name: str | None

class _OutKw(_MathKw, total=False):
    out: Any

class _FillKw(_OutKw, total=False):
    fill: float

class _OverflowKw(_OutKw, total=False):
    overflow: Overflow

class _DivKw(_OverflowKw, _FillKw, total=False):
    rounding_mode: Rounding | None
    eps: float

class _NormKw(_OutKw, total=False):
    dtype: torch.dtype | None
    ord: float | str

class _MeanKw(_OutKw, total=False):
    mask: Values | None
    dtype: torch.dtype | None

class _SpreadKw(_OutKw, total=False):
    correction: float | None

class _SolveKw(_FillKw, total=False):
    left: bool

class _CholeskyKw(_FillKw, total=False):
    max_jitter: float | None

class _SvdKw(_OutKw, total=False):
    driver: str | None

class _CameraKw(_MathKw, total=False):
    pose: Values | None
    distortion: Values | None
    model: CameraModel
    image_size: Sequence[float] | None
    max_angle: float | None
    near: float | None
    fill: float

class _ProjectKw(_CameraKw, total=False):
    eps: float
    keep_depth: bool

class _IndexKw(TypedDict, total=False):
    padding_idx: int | None
    wrap_negative: bool
    name: str | None

class _ReadKw(_IndexKw, total=False):
    on_bad: OnBadRead
    fill: Any

class _SelectKw(_ReadKw, total=False):
    out: Any

class _GatherKw(_SelectKw, total=False):
    sparse_grad: bool

class _AddKw(_IndexKw, total=False):
    on_bad: OnBadWrite
    alpha: Any

class _ScatterKw(_IndexKw, total=False):
    on_bad: OnBadWrite
    include_self: bool
    value: Any

class _ToIndexKw(TypedDict, total=False):
    on_bad: OnBadRead
    fill: int
    name: str | None

# Ops of one signature share their overloads.
class _Unary(Protocol):
    @overload
    def __call__(self, input: Data, *, return_mask: _No = ..., **kw: Unpack[_OutKw]) -> Data: ...
    @overload
    def __call__(
        self, input: Data, *, return_mask: _Yes, **kw: Unpack[_OutKw]
    ) -> tuple[Data, Data]: ...
    @overload
    def __call__(self, input: Values, *, return_mask: bool = ..., **kw: Unpack[_OutKw]) -> Any: ...

safe_sqrt: _Unary
safe_log: _Unary
safe_exp: _Unary
safe_acos: _Unary
safe_asin: _Unary

@overload
def safe_mean(
    input: Data,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_MeanKw],
) -> Data: ...
@overload
def safe_mean(
    input: Data,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_MeanKw],
) -> tuple[Data, Data]: ...
@overload
def safe_mean(
    input: Values,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_MeanKw],
) -> Any: ...

class _Spread(Protocol):
    @overload
    def __call__(
        self,
        input: Data,
        dim: Dims | bool = ...,
        unbiased: bool | None = ...,
        keepdim: bool = ...,
        *,
        return_mask: _No = ...,
        **kw: Unpack[_SpreadKw],
    ) -> Data: ...
    @overload
    def __call__(
        self,
        input: Data,
        dim: Dims | bool = ...,
        unbiased: bool | None = ...,
        keepdim: bool = ...,
        *,
        return_mask: _Yes,
        **kw: Unpack[_SpreadKw],
    ) -> tuple[Data, Data]: ...
    @overload
    def __call__(
        self,
        input: Values,
        dim: Dims | bool = ...,
        unbiased: bool | None = ...,
        keepdim: bool = ...,
        *,
        return_mask: bool = ...,
        **kw: Unpack[_SpreadKw],
    ) -> Any: ...

safe_var: _Spread
safe_std: _Spread

class _FromMatrix(Protocol):
    @overload
    def __call__(self, matrix: Data, *, return_mask: _No = ..., **kw: Unpack[_MathKw]) -> Data: ...
    @overload
    def __call__(
        self, matrix: Data, *, return_mask: _Yes, **kw: Unpack[_MathKw]
    ) -> tuple[Data, Data]: ...
    @overload
    def __call__(
        self, matrix: Values, *, return_mask: bool = ..., **kw: Unpack[_MathKw]
    ) -> Any: ...

safe_matrix_to_axis_angle: _FromMatrix
safe_matrix_to_quaternion: _FromMatrix
safe_nearest_rotation: _FromMatrix

@overload
def safe_div(
    a: Data | float, b: Data | float, *, return_mask: _No = ..., **kw: Unpack[_DivKw]
) -> Data: ...
@overload
def safe_div(
    a: Data | float, b: Data | float, *, return_mask: _Yes, **kw: Unpack[_DivKw]
) -> tuple[Data, Data]: ...
@overload
def safe_div(
    a: Values | None = ...,
    b: Values | None = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    other: Values = ...,
    **kw: Unpack[_DivKw],
) -> Any: ...
@overload
def safe_logit(
    input: Data, eps: float | None = ..., *, return_mask: _No = ..., **kw: Unpack[_OutKw]
) -> Data: ...
@overload
def safe_logit(
    input: Data, eps: float | None = ..., *, return_mask: _Yes, **kw: Unpack[_OutKw]
) -> tuple[Data, Data]: ...
@overload
def safe_logit(
    input: Values, eps: float | None = ..., *, return_mask: bool = ..., **kw: Unpack[_OutKw]
) -> Any: ...
@overload
def safe_atan2(
    input: Data | float, other: Data | float, *, return_mask: _No = ..., **kw: Unpack[_OutKw]
) -> Data: ...
@overload
def safe_atan2(
    input: Data | float, other: Data | float, *, return_mask: _Yes, **kw: Unpack[_OutKw]
) -> tuple[Data, Data]: ...
@overload
def safe_atan2(
    input: Values, other: Values, *, return_mask: bool = ..., **kw: Unpack[_OutKw]
) -> Any: ...
@overload
def safe_pow(
    input: Data | float,
    exponent: Data | float,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_OverflowKw],
) -> Data: ...
@overload
def safe_pow(
    input: Data | float, exponent: Data | float, *, return_mask: _Yes, **kw: Unpack[_OverflowKw]
) -> tuple[Data, Data]: ...
@overload
def safe_pow(
    input: Values, exponent: Values, *, return_mask: bool = ..., **kw: Unpack[_OverflowKw]
) -> Any: ...
@overload
def safe_softmax(
    x: Data,
    dim: int | None = ...,
    dtype: torch.dtype | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_OverflowKw],
) -> Data: ...
@overload
def safe_softmax(
    x: Data,
    dim: int | None = ...,
    dtype: torch.dtype | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_OverflowKw],
) -> tuple[Data, Data]: ...
@overload
def safe_softmax(
    x: Values | None = ...,
    dim: int | None = ...,
    dtype: torch.dtype | None = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    **kw: Unpack[_OverflowKw],
) -> Any: ...
@overload
def safe_norm(
    x: Data,
    p: float | str | None = ...,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_NormKw],
) -> Data: ...
@overload
def safe_norm(
    x: Data,
    p: float | str | None = ...,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_NormKw],
) -> tuple[Data, Data]: ...
@overload
def safe_norm(
    x: Values | None = ...,
    p: float | str | None = ...,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    **kw: Unpack[_NormKw],
) -> Any: ...
@overload
def safe_normalize(
    x: Data,
    p: float = ...,
    dim: Dims = ...,
    eps: float = ...,
    out: Any = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_MathKw],
) -> Data: ...
@overload
def safe_normalize(
    x: Data,
    p: float = ...,
    dim: Dims = ...,
    eps: float = ...,
    out: Any = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_MathKw],
) -> tuple[Data, Data]: ...
@overload
def safe_normalize(
    x: Values | None = ...,
    p: float = ...,
    dim: Dims = ...,
    eps: float = ...,
    out: Any = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    **kw: Unpack[_MathKw],
) -> Any: ...
@overload
def safe_logsumexp(
    input: Data, dim: Dims, keepdim: bool = ..., *, return_mask: _No = ..., **kw: Unpack[_OutKw]
) -> Data: ...
@overload
def safe_logsumexp(
    input: Data, dim: Dims, keepdim: bool = ..., *, return_mask: _Yes, **kw: Unpack[_OutKw]
) -> tuple[Data, Data]: ...
@overload
def safe_logsumexp(
    input: Values,
    dim: Dims,
    keepdim: bool = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_OutKw],
) -> Any: ...
@overload
def safe_inv(A: Data, *, return_mask: _No = ..., **kw: Unpack[_FillKw]) -> Data: ...
@overload
def safe_inv(A: Data, *, return_mask: _Yes, **kw: Unpack[_FillKw]) -> tuple[Data, Data]: ...
@overload
def safe_inv(A: Values, *, return_mask: bool = ..., **kw: Unpack[_FillKw]) -> Any: ...
@overload
def safe_solve(A: Data, B: Values, *, return_mask: _No = ..., **kw: Unpack[_SolveKw]) -> Data: ...
@overload
def safe_solve(
    A: Data, B: Values, *, return_mask: _Yes, **kw: Unpack[_SolveKw]
) -> tuple[Data, Data]: ...
@overload
def safe_solve(A: Values, B: Values, *, return_mask: bool = ..., **kw: Unpack[_SolveKw]) -> Any: ...
@overload
def safe_cholesky(
    x: Data, upper: bool = ..., *, return_mask: _No = ..., **kw: Unpack[_CholeskyKw]
) -> Data: ...
@overload
def safe_cholesky(
    x: Data, upper: bool = ..., *, return_mask: _Yes, **kw: Unpack[_CholeskyKw]
) -> tuple[Data, Data]: ...
@overload
def safe_cholesky(
    x: Values | None = ...,
    upper: bool = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    **kw: Unpack[_CholeskyKw],
) -> Any: ...
@overload
def safe_svd(
    A: Data, full_matrices: bool = ..., *, return_mask: _No = ..., **kw: Unpack[_SvdKw]
) -> SVD[Data]: ...
@overload
def safe_svd(
    A: Data, full_matrices: bool = ..., *, return_mask: _Yes, **kw: Unpack[_SvdKw]
) -> tuple[SVD[Data], Data]: ...
@overload
def safe_svd(
    A: Values, full_matrices: bool = ..., *, return_mask: bool = ..., **kw: Unpack[_SvdKw]
) -> Any: ...
@overload
def safe_eigh(
    A: Data, UPLO: Triangle = ..., *, return_mask: _No = ..., **kw: Unpack[_OutKw]
) -> Eigh[Data]: ...
@overload
def safe_eigh(
    A: Data, UPLO: Triangle = ..., *, return_mask: _Yes, **kw: Unpack[_OutKw]
) -> tuple[Eigh[Data], Data]: ...
@overload
def safe_eigh(
    A: Values, UPLO: Triangle = ..., *, return_mask: bool = ..., **kw: Unpack[_OutKw]
) -> Any: ...
@overload
def safe_project(
    points: Data,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_ProjectKw],
) -> Data: ...
@overload
def safe_project(
    points: Data,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_ProjectKw],
) -> tuple[Data, Data]: ...
@overload
def safe_project(
    points: Values,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_ProjectKw],
) -> Any: ...
@overload
def safe_unproject(
    pixels: Data,
    depth: Values | None = ...,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_CameraKw],
) -> Data: ...
@overload
def safe_unproject(
    pixels: Data,
    depth: Values | None = ...,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_CameraKw],
) -> tuple[Data, Data]: ...
@overload
def safe_unproject(
    pixels: Values,
    depth: Values | None = ...,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_CameraKw],
) -> Any: ...
@overload
def safe_axis_angle_to_matrix(
    axis_angle: Data, *, return_mask: _No = ..., **kw: Unpack[_MathKw]
) -> Data: ...
@overload
def safe_axis_angle_to_matrix(
    axis_angle: Data, *, return_mask: _Yes, **kw: Unpack[_MathKw]
) -> tuple[Data, Data]: ...
@overload
def safe_axis_angle_to_matrix(
    axis_angle: Values, *, return_mask: bool = ..., **kw: Unpack[_MathKw]
) -> Any: ...
@overload
def safe_quaternion_to_matrix(
    quaternions: Data, *, return_mask: _No = ..., **kw: Unpack[_MathKw]
) -> Data: ...
@overload
def safe_quaternion_to_matrix(
    quaternions: Data, *, return_mask: _Yes, **kw: Unpack[_MathKw]
) -> tuple[Data, Data]: ...
@overload
def safe_quaternion_to_matrix(
    quaternions: Values, *, return_mask: bool = ..., **kw: Unpack[_MathKw]
) -> Any: ...
@overload
def safe_rotation_angle(
    a: Data, b: Values | None = ..., *, return_mask: _No = ..., **kw: Unpack[_MathKw]
) -> Data: ...
@overload
def safe_rotation_angle(
    a: Data, b: Values | None = ..., *, return_mask: _Yes, **kw: Unpack[_MathKw]
) -> tuple[Data, Data]: ...
@overload
def safe_rotation_angle(
    a: Values, b: Values | None = ..., *, return_mask: bool = ..., **kw: Unpack[_MathKw]
) -> Any: ...
@overload
def safe_grid_sample(
    input: Data,
    grid: Values,
    mode: Interpolation = ...,
    padding_mode: Padding = ...,
    align_corners: bool | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_MathKw],
) -> Data: ...
@overload
def safe_grid_sample(
    input: Data,
    grid: Values,
    mode: Interpolation = ...,
    padding_mode: Padding = ...,
    align_corners: bool | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_MathKw],
) -> tuple[Data, Data]: ...
@overload
def safe_grid_sample(
    input: Values,
    grid: Values,
    mode: Interpolation = ...,
    padding_mode: Padding = ...,
    align_corners: bool | None = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_MathKw],
) -> Any: ...
@overload
def safe_index_select(
    input: Data, dim: int, index: Values, *, return_mask: _No = ..., **kw: Unpack[_SelectKw]
) -> Data: ...
@overload
def safe_index_select(
    input: Data, dim: int, index: Values, *, return_mask: _Yes, **kw: Unpack[_SelectKw]
) -> tuple[Data, Data]: ...
@overload
def safe_index_select(
    input: Values, dim: int, index: Values, *, return_mask: bool = ..., **kw: Unpack[_SelectKw]
) -> Any: ...
@overload
def safe_gather(
    input: Data, dim: int, index: Values, *, return_mask: _No = ..., **kw: Unpack[_GatherKw]
) -> Data: ...
@overload
def safe_gather(
    input: Data, dim: int, index: Values, *, return_mask: _Yes, **kw: Unpack[_GatherKw]
) -> tuple[Data, Data]: ...
@overload
def safe_gather(
    input: Values, dim: int, index: Values, *, return_mask: bool = ..., **kw: Unpack[_GatherKw]
) -> Any: ...
@overload
def safe_index(
    input: Data, *indices: Values, return_mask: _No = ..., **kw: Unpack[_ReadKw]
) -> Data: ...
@overload
def safe_index(
    input: Data, *indices: Values, return_mask: _Yes, **kw: Unpack[_ReadKw]
) -> tuple[Data, Data]: ...
@overload
def safe_index(
    input: Values, *indices: Values, return_mask: bool = ..., **kw: Unpack[_ReadKw]
) -> Any: ...
@overload
def safe_index_add_(
    input: Data,
    dim: int,
    index: Values,
    source: Values,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_AddKw],
) -> Data: ...
@overload
def safe_index_add_(
    input: Data,
    dim: int,
    index: Values,
    source: Values,
    *,
    return_mask: _Yes,
    **kw: Unpack[_AddKw],
) -> tuple[Data, Data]: ...
@overload
def safe_index_add_(
    input: Values,
    dim: int,
    index: Values,
    source: Values,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_AddKw],
) -> Any: ...
@overload
def safe_scatter_(
    input: Data,
    dim: int,
    index: Values,
    src: Values | None = ...,
    reduce: Reduction | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[_ScatterKw],
) -> Data: ...
@overload
def safe_scatter_(
    input: Data,
    dim: int,
    index: Values,
    src: Values | None = ...,
    reduce: Reduction | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[_ScatterKw],
) -> tuple[Data, Data]: ...
@overload
def safe_scatter_(
    input: Values,
    dim: int,
    index: Values,
    src: Values | None = ...,
    reduce: Reduction | None = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[_ScatterKw],
) -> Any: ...
@overload
def to_index(
    x: Data, size: Values | None = ..., *, return_mask: _No = ..., **kw: Unpack[_ToIndexKw]
) -> Data: ...
@overload
def to_index(
    x: Data, size: Values | None = ..., *, return_mask: _Yes, **kw: Unpack[_ToIndexKw]
) -> tuple[Data, Data]: ...
@overload
def to_index(
    x: Values, size: Values | None = ..., *, return_mask: bool = ..., **kw: Unpack[_ToIndexKw]
) -> Any: ...

class CoordinateMap(coordinates.CoordinateMap):
    @overload
    def lookup(
        self, query: Data, on_bad: OnMiss = ..., *, return_mask: _No = ..., name: str | None = ...
    ) -> Data: ...
    @overload
    def lookup(
        self, query: Data, on_bad: OnMiss = ..., *, return_mask: _Yes, name: str | None = ...
    ) -> tuple[Data, Data]: ...
    @overload
    def lookup(
        self,
        query: Values,
        on_bad: OnMiss = ...,
        *,
        return_mask: bool = ...,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def gather(
        self,
        features: Data,
        query: Values,
        on_bad: OnMiss = ...,
        *,
        return_mask: _No = ...,
        fill: Any = ...,
        name: str | None = ...,
    ) -> Data: ...
    @overload
    def gather(
        self,
        features: Data,
        query: Values,
        on_bad: OnMiss = ...,
        *,
        return_mask: _Yes,
        fill: Any = ...,
        name: str | None = ...,
    ) -> tuple[Data, Data]: ...
    @overload
    def gather(
        self,
        features: Values,
        query: Values,
        on_bad: OnMiss = ...,
        *,
        return_mask: bool = ...,
        fill: Any = ...,
        name: str | None = ...,
    ) -> Any: ...
