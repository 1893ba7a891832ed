"""`safe_svd` and `safe_eigh`. Inside, a matrix's results are one row, as every op has one value."""

from __future__ import annotations

import math
from collections import namedtuple
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments
from numguard._core.policy import choose
from numguard._core.router import Call, Inputs, Options, Result
from numguard._torch import for_ops as internals
from numguard._torch.versions import public_op
from numguard.ops.linalg import small, ties
from numguard.ops.linalg.matrices import MatrixOp
from numguard.reference import spectral as reference
from numguard.reference.outcome import Outcome
from numguard.reference.spectral import TIED_ROUNDINGS, Packing
from numguard.typing import Data, OnBad, Triangle, Values

_HINT = (
    "The values overflow, or two are equal, so that their vectors have no gradient of their own. "
    'on_bad="fill" moves them apart a little, which gives any smooth loss its gradient.'
)


if TYPE_CHECKING:  # before Python 3.11 a named tuple cannot be generic

    class SVD(NamedTuple, Generic[Data]):
        U: Data
        S: Data
        Vh: Data

    class Eigh(NamedTuple, Generic[Data]):
        eigenvalues: Data
        eigenvectors: Data

else:
    SVD, Eigh = namedtuple("SVD", "U S Vh"), namedtuple("Eigh", "eigenvalues eigenvectors")


class _Decomposition(MatrixOp):
    """The first option is whether the op itself moves ties, as the kernels of small matrices do.

    Otherwise `ties` does so on top of it. Those kernels also give an eager call its parts unpacked.
    """

    result: Any

    def decompose(
        self, out: Any, on_bad: str, return_mask: bool, name: str | None, *given: Any
    ) -> Any:
        """A whole public function, in one frame. `given` is two options and the input."""
        full, _, matrices = given
        is_eager, found = not is_dynamo_compiling(), None
        if is_eager and out is None:
            found = self.native(on_bad, return_mask, name, True, *given)
        is_plain, is_untied = found is not None, False
        if found is None:
            may_untie = not internals.is_transformed()
            found = self.run(None, on_bad, return_mask, name, may_untie, *given)
            matrices = self.matrices([matrices])
            is_untied = may_untie and self._can_untie(matrices)
        row = found[0] if return_mask else found
        if isinstance(row, tuple):
            result = tuple.__new__(self.result, row)
            return (result, found[1]) if return_mask else result
        *batch, rows, columns = matrices.shape
        rank, is_svd = min(rows, columns), self.result is SVD
        height, width = (columns, rows) if full else (rank, rank)
        shapes = [(rows, width), (rank,), (height, columns)] if is_svd else [(rows,), (rows, rows)]
        sizes, parts = [*map(math.prod, shapes)], []
        is_array = isinstance(row, np.ndarray)
        may_be_tied = not (is_untied or is_array or rank == 0)
        if may_be_tied and (row.requires_grad if is_plain else _is_differentiated(row)):
            near = None
            if is_plain or (_can_be_read(row) and (not row.is_cuda or self.waits([matrices]))):
                # Which matrices hold a tie, or a gap whose rounding would be 1% of the gradient.
                values = row.detach().narrow(-1, is_svd * sizes[0], rank)
                values = values.movedim(-1, 0).contiguous()
                values = values if rows == columns else torch.cat([values, values[:1] * 0])
                gaps, values = values.diff(dim=0).abs_(), values.abs()
                floor = torch.maximum(values[0], values[-1]) * max(8, 3 * TIED_ROUNDINGS / rank)
                reach = floor.add(torch.maximum(values[1:], values[:-1]), alpha=TIED_ROUNDINGS)
                near = (gaps <= reach.mul_(torch.finfo(row.dtype).eps)).any(0)
            if near is None or near.any():
                policy = choose(self.name, on_bad, name, self.modes)
                row = ties.untie(row, matrices, near, Packing(tuple(shapes)), policy)
        pieces = (
            np.split(row, np.cumsum(sizes[:-1]), -1)
            if is_array
            else row.split_with_sizes(sizes, -1)
        )
        for piece, shape in zip(pieces, shapes, strict=True):
            part: Any = piece.reshape((*batch, *shape))
            parts.append(part.copy() if is_array else part.clone())
        if out is not None:
            if not isinstance(out, (tuple, list)) or len(out) != len(parts):
                raise TypeError(f"{self.name}: out must be a tuple of {len(parts)} tensors")
            parts = arguments.write_all(self.name, [*map(torch.as_tensor, parts)], out)
        result = tuple.__new__(self.result, parts) if is_eager else self.result(*parts)
        return (result, found[1]) if return_mask else result

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        x, (unties, flag, last) = self.matrices(inputs), options
        return (unties and self._can_untie(x), bool(flag), last), [x]

    def _can_untie(self, matrices: Tensor) -> bool:
        return small.is_small(self.rule, matrices) and matrices.dtype.itemsize >= 4

    def waits(self, inputs: Inputs) -> bool:
        return not small.is_small(self.rule, inputs[0])

    def eagerly(self, call: Call, inputs: Inputs) -> Result:
        value, mask = super().eagerly(call, inputs)
        return self._packed(inputs[0], value) if isinstance(value, tuple) else value, mask

    def resume_backward(
        self, state: Any, saved: Inputs, *gradients: Tensor | None
    ) -> tuple[Any, ...]:
        is_packed = len(gradients) == 1
        gradient = gradients[0] if is_packed else self._packed(saved[0], gradients)
        return super().resume_backward(state, saved, gradient)

    def _packed(self, matrices: Tensor, parts: Sequence[Tensor | None]) -> Tensor:
        """Of small matrices. None stands for zeros."""
        batch, sizes = matrices.shape[:-2], small.packing(self.rule, matrices).sizes()
        pieces = [
            matrices.new_zeros(*batch, size) if part is None else part.reshape(*batch, size)
            for part, size in zip(parts, sizes, strict=True)
        ]
        return torch.cat(pieces, -1)

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        found, (matrices,) = super().reference(call, inputs), inputs
        if not (call.options[0] and call.wanted):
            return found
        packing = small.packing(self.rule, matrices)
        return found._replace(
            value=ties.untie_as_kernels_do(found.value, matrices, packing, call.policy)
        )

    def uses_a_series(self, inputs: Inputs) -> bool:
        return True

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        *batch, rows, columns = inputs[0].shape
        rank, full = min(rows, columns), call.options[1]
        if self.result is SVD:
            vectors = rows * rows + columns * columns if full else rank * (rows + columns)
        else:
            vectors = rows * rows
        return self.with_mask(call, inputs, inputs[0].new_empty(*batch, rank + vectors))


def _is_differentiated(row: Tensor) -> bool:
    if internals.is_compiling():
        return row.requires_grad or internals.in_forward_ad()
    return internals.needs_derivative(row) or internals.is_tracked(row)


def _can_be_read(row: Tensor) -> bool:
    is_recorded = internals.is_compiling() or internals.is_transformed() or torch.jit.is_tracing()
    return not is_recorded and type(row) is Tensor and internals.has_values(row)


class _Svd(_Decomposition):
    options_schema = "bool unties, bool full_matrices, str? driver"
    is_square, result = False, SVD

    def factored(self, call: Call, dtype: torch.dtype, *wide: Tensor) -> Outcome:
        if small.is_small(self.rule, wide[0]):
            return reference.svd(wide[0], dtype, small.svd, call.wanted)
        _, full, driver = call.options
        return reference.svd(
            wide[0], dtype, lambda x: torch.linalg.svd(x, full, driver=driver), call.wanted
        )


class _Eigh(_Decomposition):
    options_schema = "bool unties, bool upper, float unused"
    result = Eigh

    def factored(self, call: Call, dtype: torch.dtype, *wide: Tensor) -> Outcome:
        decompose = small.eigh if small.is_small(self.rule, wide[0]) else torch.linalg.eigh
        return reference.eigh(wide[0], dtype, call.options[1], decompose, call.wanted)


_SVD, _EIGH = _Svd("safe_svd", _HINT), _Eigh("safe_eigh", _HINT)


@public_op
def safe_svd(
    A: Values,
    full_matrices: bool = True,
    *,
    driver: str | None = None,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> SVD[Any] | tuple[SVD[Any], Any]:
    """`torch.linalg.svd`, with the right gradient at equal or zero singular values too.

    If a gradient is required, such values are moved apart a little, and the matrix is counted. A
    matrix that is not finite gives zeros. At 2 x 2 and 3 x 3 it never waits for a GPU, and a
    vector's sign may differ from torch's. Otherwise it waits as torch's op does, and with a
    gradient once more.

    Args:
        A: matrices, `(..., m, n)`.
        full_matrices: give square `U` and `Vh`. Unlike torch's, the extra vectors pass gradients.
        driver: torch's choice of a CUDA routine.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each matrix, false where it gave zeros.
        name: a label for the counts in `events()` and for messages.
        out: three tensors to write the results to.

    Returns:
        The named tuple `(U, S, Vh)`; with `return_mask`, `((U, S, Vh), mask)`.

    Example:
        >>> matrix = torch.eye(3, requires_grad=True)  # torch's gradient is NaN here
        >>> U, S, Vh = safe_svd(matrix)
        >>> torch.autograd.grad((U @ Vh)[0, 1], matrix)[0][0, 1]
        tensor(0.5000)
    """
    return _SVD.decompose(out, on_bad, return_mask, name, full_matrices, driver, A)


@public_op
def safe_eigh(
    A: Values,
    UPLO: Triangle = "L",
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Eigh[Any] | tuple[Eigh[Any], Any]:
    """`torch.linalg.eigh`, with the right gradient at equal eigenvalues too.

    If a gradient is required, such values are moved apart a little, and the matrix is counted. A
    matrix that is not finite gives zeros. At 2 x 2 and 3 x 3 it never waits for a GPU, and a
    vector's sign may differ from torch's. Otherwise it waits as torch's op does, and with a
    gradient once more.

    Args:
        A: symmetric matrices, `(..., n, n)`.
        UPLO: `"L"` reads the lower triangle, and `"U"` the upper.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each matrix, false where it gave zeros.
        name: a label for the counts in `events()` and for messages.
        out: two tensors to write the results to.

    Returns:
        The named tuple `(eigenvalues, eigenvectors)`, in rising order; with `return_mask`,
        `((eigenvalues, eigenvectors), mask)`.

    Example:
        >>> disc = torch.diag(torch.tensor([1.0, 1.0, 0.0])).requires_grad_()
        >>> normal = safe_eigh(disc).eigenvectors[:, 0]
        >>> torch.autograd.grad(normal[0] * normal[2], disc)[0][0, 2]
        tensor(-0.5000)
    """
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"safe_eigh: UPLO must be 'L' or 'U', not {UPLO!r}")
    return _EIGH.decompose(out, on_bad, return_mask, name, UPLO in "Uu", 0.0, A)
