"""What type checkers see of `numguard`. The code and its docstrings are in numguard/ops.

An op has three overloads: a tensor or an array gives its own kind; with `return_mask=True` a pair
of those; and anything else gives `Any`. tests/test_help.py holds them to the real signatures.
"""

from typing import Any, Literal, Protocol, TypeAlias, overload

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
    AddOptions,
    CameraOptions,
    CholeskyOptions,
    Data,
    Dims,
    DivOptions,
    FillOptions,
    GatherOptions,
    Interpolation,
    MathOptions,
    NormOptions,
    OnMiss,
    OutOptions,
    OverflowOptions,
    Padding,
    ProjectOptions,
    ReadOptions,
    Reduction,
    ScatterOptions,
    SelectOptions,
    SolveOptions,
    SpreadOptions,
    SvdOptions,
    ToIndexOptions,
    Triangle,
    Values,
)

__version__: str
_No: TypeAlias = Literal[False]
_Yes: TypeAlias = Literal[True]

# Ops of one signature share their overloads.
class _Unary(Protocol):
    @overload
    def __call__(
        self, input: Data, *, return_mask: _No = ..., **kw: Unpack[OutOptions]
    ) -> Data: ...
    @overload
    def __call__(
        self, input: Data, *, return_mask: _Yes, **kw: Unpack[OutOptions]
    ) -> tuple[Data, Data]: ...
    @overload
    def __call__(
        self, input: Values, *, return_mask: bool = ..., **kw: Unpack[OutOptions]
    ) -> Any: ...

safe_sqrt: _Unary
safe_log: _Unary
safe_exp: _Unary
safe_acos: _Unary
safe_asin: _Unary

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
        **kw: Unpack[SpreadOptions],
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
        **kw: Unpack[SpreadOptions],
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
        **kw: Unpack[SpreadOptions],
    ) -> Any: ...

safe_var: _Spread
safe_std: _Spread

class _FromMatrix(Protocol):
    @overload
    def __call__(
        self, matrix: Data, *, return_mask: _No = ..., **kw: Unpack[MathOptions]
    ) -> Data: ...
    @overload
    def __call__(
        self, matrix: Data, *, return_mask: _Yes, **kw: Unpack[MathOptions]
    ) -> tuple[Data, Data]: ...
    @overload
    def __call__(
        self, matrix: Values, *, return_mask: bool = ..., **kw: Unpack[MathOptions]
    ) -> Any: ...

safe_matrix_to_axis_angle: _FromMatrix
safe_matrix_to_quaternion: _FromMatrix

@overload
def safe_div(
    a: Data | float, b: Data | float, *, return_mask: _No = ..., **kw: Unpack[DivOptions]
) -> Data: ...
@overload
def safe_div(
    a: Data | float, b: Data | float, *, return_mask: _Yes, **kw: Unpack[DivOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_div(
    a: Values | None = ...,
    b: Values | None = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    other: Values = ...,
    **kw: Unpack[DivOptions],
) -> Any: ...
@overload
def safe_logit(
    input: Data, eps: float | None = ..., *, return_mask: _No = ..., **kw: Unpack[OutOptions]
) -> Data: ...
@overload
def safe_logit(
    input: Data, eps: float | None = ..., *, return_mask: _Yes, **kw: Unpack[OutOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_logit(
    input: Values, eps: float | None = ..., *, return_mask: bool = ..., **kw: Unpack[OutOptions]
) -> Any: ...
@overload
def safe_atan2(
    input: Data | float, other: Data | float, *, return_mask: _No = ..., **kw: Unpack[OutOptions]
) -> Data: ...
@overload
def safe_atan2(
    input: Data | float, other: Data | float, *, return_mask: _Yes, **kw: Unpack[OutOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_atan2(
    input: Values, other: Values, *, return_mask: bool = ..., **kw: Unpack[OutOptions]
) -> Any: ...
@overload
def safe_pow(
    input: Data | float,
    exponent: Data | float,
    *,
    return_mask: _No = ...,
    **kw: Unpack[OverflowOptions],
) -> Data: ...
@overload
def safe_pow(
    input: Data | float, exponent: Data | float, *, return_mask: _Yes, **kw: Unpack[OverflowOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_pow(
    input: Values, exponent: Values, *, return_mask: bool = ..., **kw: Unpack[OverflowOptions]
) -> Any: ...
@overload
def safe_softmax(
    x: Data,
    dim: int | None = ...,
    dtype: torch.dtype | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[OverflowOptions],
) -> Data: ...
@overload
def safe_softmax(
    x: Data,
    dim: int | None = ...,
    dtype: torch.dtype | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[OverflowOptions],
) -> tuple[Data, Data]: ...
@overload
def safe_softmax(
    x: Values | None = ...,
    dim: int | None = ...,
    dtype: torch.dtype | None = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    **kw: Unpack[OverflowOptions],
) -> Any: ...
@overload
def safe_norm(
    x: Data,
    p: float | str | None = ...,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[NormOptions],
) -> Data: ...
@overload
def safe_norm(
    x: Data,
    p: float | str | None = ...,
    dim: Dims = ...,
    keepdim: bool = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[NormOptions],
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
    **kw: Unpack[NormOptions],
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
    **kw: Unpack[MathOptions],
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
    **kw: Unpack[MathOptions],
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
    **kw: Unpack[MathOptions],
) -> Any: ...
@overload
def safe_logsumexp(
    input: Data, dim: Dims, keepdim: bool = ..., *, return_mask: _No = ..., **kw: Unpack[OutOptions]
) -> Data: ...
@overload
def safe_logsumexp(
    input: Data, dim: Dims, keepdim: bool = ..., *, return_mask: _Yes, **kw: Unpack[OutOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_logsumexp(
    input: Values,
    dim: Dims,
    keepdim: bool = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[OutOptions],
) -> Any: ...
@overload
def safe_inv(A: Data, *, return_mask: _No = ..., **kw: Unpack[FillOptions]) -> Data: ...
@overload
def safe_inv(A: Data, *, return_mask: _Yes, **kw: Unpack[FillOptions]) -> tuple[Data, Data]: ...
@overload
def safe_inv(A: Values, *, return_mask: bool = ..., **kw: Unpack[FillOptions]) -> Any: ...
@overload
def safe_solve(
    A: Data, B: Values, *, return_mask: _No = ..., **kw: Unpack[SolveOptions]
) -> Data: ...
@overload
def safe_solve(
    A: Data, B: Values, *, return_mask: _Yes, **kw: Unpack[SolveOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_solve(
    A: Values, B: Values, *, return_mask: bool = ..., **kw: Unpack[SolveOptions]
) -> Any: ...
@overload
def safe_cholesky(
    x: Data, upper: bool = ..., *, return_mask: _No = ..., **kw: Unpack[CholeskyOptions]
) -> Data: ...
@overload
def safe_cholesky(
    x: Data, upper: bool = ..., *, return_mask: _Yes, **kw: Unpack[CholeskyOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_cholesky(
    x: Values | None = ...,
    upper: bool = ...,
    *,
    return_mask: bool = ...,
    input: Values = ...,
    **kw: Unpack[CholeskyOptions],
) -> Any: ...
@overload
def safe_svd(
    A: Data, full_matrices: bool = ..., *, return_mask: _No = ..., **kw: Unpack[SvdOptions]
) -> SVD[Data]: ...
@overload
def safe_svd(
    A: Data, full_matrices: bool = ..., *, return_mask: _Yes, **kw: Unpack[SvdOptions]
) -> tuple[SVD[Data], Data]: ...
@overload
def safe_svd(
    A: Values, full_matrices: bool = ..., *, return_mask: bool = ..., **kw: Unpack[SvdOptions]
) -> Any: ...
@overload
def safe_eigh(
    A: Data, UPLO: Triangle = ..., *, return_mask: _No = ..., **kw: Unpack[OutOptions]
) -> Eigh[Data]: ...
@overload
def safe_eigh(
    A: Data, UPLO: Triangle = ..., *, return_mask: _Yes, **kw: Unpack[OutOptions]
) -> tuple[Eigh[Data], Data]: ...
@overload
def safe_eigh(
    A: Values, UPLO: Triangle = ..., *, return_mask: bool = ..., **kw: Unpack[OutOptions]
) -> Any: ...
@overload
def safe_project(
    points: Data,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[ProjectOptions],
) -> Data: ...
@overload
def safe_project(
    points: Data,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[ProjectOptions],
) -> tuple[Data, Data]: ...
@overload
def safe_project(
    points: Values,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[ProjectOptions],
) -> Any: ...
@overload
def safe_unproject(
    pixels: Data,
    depth: Values | None = ...,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _No = ...,
    **kw: Unpack[CameraOptions],
) -> Data: ...
@overload
def safe_unproject(
    pixels: Data,
    depth: Values | None = ...,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: _Yes,
    **kw: Unpack[CameraOptions],
) -> tuple[Data, Data]: ...
@overload
def safe_unproject(
    pixels: Values,
    depth: Values | None = ...,
    camera: Values | None = ...,
    princpt: Values | None = ...,
    *,
    return_mask: bool = ...,
    **kw: Unpack[CameraOptions],
) -> Any: ...
@overload
def safe_axis_angle_to_matrix(
    axis_angle: Data, *, return_mask: _No = ..., **kw: Unpack[MathOptions]
) -> Data: ...
@overload
def safe_axis_angle_to_matrix(
    axis_angle: Data, *, return_mask: _Yes, **kw: Unpack[MathOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_axis_angle_to_matrix(
    axis_angle: Values, *, return_mask: bool = ..., **kw: Unpack[MathOptions]
) -> Any: ...
@overload
def safe_quaternion_to_matrix(
    quaternions: Data, *, return_mask: _No = ..., **kw: Unpack[MathOptions]
) -> Data: ...
@overload
def safe_quaternion_to_matrix(
    quaternions: Data, *, return_mask: _Yes, **kw: Unpack[MathOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_quaternion_to_matrix(
    quaternions: Values, *, return_mask: bool = ..., **kw: Unpack[MathOptions]
) -> Any: ...
@overload
def safe_rotation_angle(
    a: Data, b: Values | None = ..., *, return_mask: _No = ..., **kw: Unpack[MathOptions]
) -> Data: ...
@overload
def safe_rotation_angle(
    a: Data, b: Values | None = ..., *, return_mask: _Yes, **kw: Unpack[MathOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_rotation_angle(
    a: Values, b: Values | None = ..., *, return_mask: bool = ..., **kw: Unpack[MathOptions]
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
    **kw: Unpack[MathOptions],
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
    **kw: Unpack[MathOptions],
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
    **kw: Unpack[MathOptions],
) -> Any: ...
@overload
def safe_index_select(
    input: Data, dim: int, index: Values, *, return_mask: _No = ..., **kw: Unpack[SelectOptions]
) -> Data: ...
@overload
def safe_index_select(
    input: Data, dim: int, index: Values, *, return_mask: _Yes, **kw: Unpack[SelectOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_index_select(
    input: Values, dim: int, index: Values, *, return_mask: bool = ..., **kw: Unpack[SelectOptions]
) -> Any: ...
@overload
def safe_gather(
    input: Data, dim: int, index: Values, *, return_mask: _No = ..., **kw: Unpack[GatherOptions]
) -> Data: ...
@overload
def safe_gather(
    input: Data, dim: int, index: Values, *, return_mask: _Yes, **kw: Unpack[GatherOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_gather(
    input: Values, dim: int, index: Values, *, return_mask: bool = ..., **kw: Unpack[GatherOptions]
) -> Any: ...
@overload
def safe_index(
    input: Data, *indices: Values, return_mask: _No = ..., **kw: Unpack[ReadOptions]
) -> Data: ...
@overload
def safe_index(
    input: Data, *indices: Values, return_mask: _Yes, **kw: Unpack[ReadOptions]
) -> tuple[Data, Data]: ...
@overload
def safe_index(
    input: Values, *indices: Values, return_mask: bool = ..., **kw: Unpack[ReadOptions]
) -> Any: ...
@overload
def safe_index_add_(
    input: Data,
    dim: int,
    index: Values,
    source: Values,
    *,
    return_mask: _No = ...,
    **kw: Unpack[AddOptions],
) -> Data: ...
@overload
def safe_index_add_(
    input: Data,
    dim: int,
    index: Values,
    source: Values,
    *,
    return_mask: _Yes,
    **kw: Unpack[AddOptions],
) -> tuple[Data, Data]: ...
@overload
def safe_index_add_(
    input: Values,
    dim: int,
    index: Values,
    source: Values,
    *,
    return_mask: bool = ...,
    **kw: Unpack[AddOptions],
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
    **kw: Unpack[ScatterOptions],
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
    **kw: Unpack[ScatterOptions],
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
    **kw: Unpack[ScatterOptions],
) -> Any: ...
@overload
def to_index(
    x: Data, size: Values | None = ..., *, return_mask: _No = ..., **kw: Unpack[ToIndexOptions]
) -> Data: ...
@overload
def to_index(
    x: Data, size: Values | None = ..., *, return_mask: _Yes, **kw: Unpack[ToIndexOptions]
) -> tuple[Data, Data]: ...
@overload
def to_index(
    x: Values, size: Values | None = ..., *, return_mask: bool = ..., **kw: Unpack[ToIndexOptions]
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
