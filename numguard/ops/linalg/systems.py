"""`safe_inv` and `safe_solve`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.messages import HOW_TO_REPAIR
from numguard._core.router import Call, Inputs, Options, Result
from numguard._torch.versions import public_op
from numguard.ops.linalg import small
from numguard.ops.linalg.matrices import MatrixOp
from numguard.reference import systems as reference
from numguard.reference.outcome import Outcome
from numguard.typing import MaybeMasked, OnBad, Values


class _Inverse(MatrixOp):
    def factored(self, call: Call, dtype: torch.dtype, *wide: Tensor) -> Outcome:
        return reference.inv(wide[0], dtype, call.options[0], _judge(wide[0]))


class _Solve(MatrixOp):
    unit, inputs_schema = "system", "Tensor A, Tensor B"

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        numpy = arguments.wants_numpy(*inputs)
        a, b = self.floats("A", inputs[0], numpy), self.floats("B", inputs[1], numpy)
        arguments.require_same_device(self.name, A=a, B=b)
        dtype = torch.promote_types(a.dtype, b.dtype)
        options, (a,) = super().tidy(options, [a.to(dtype)])
        left, right = options[1], b[..., None] if _is_vector(a, b) else b
        if (
            right.ndim < 2
            or right.shape[-2 if left else -1] != a.shape[-1]
            or (not left and right is not b)
            or arguments.broadcast(a.shape[:-2], right.shape[:-2]) is None
        ):
            raise ValueError(
                f"{self.name}: A has shape {tuple(a.shape)} and B has {tuple(b.shape)}, which do "
                f"not fit {'A X = B' if left else 'X A = B'}"
            )
        return options, [a, b.to(dtype)]

    def route(self, call: Call, inputs: Inputs) -> Result:
        (fill, left, last), (a, b) = call.options, inputs
        if left:
            return super().route(call, inputs)
        call.options = fill, True, last
        b = b.mT.expand(*(arguments.broadcast(a.shape[:-2], b.shape[:-2]) or ()), -1, -1)
        value, mask = super().route(call, [a.mT, b])
        return value.mT, mask

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        shape = _lined_up(*inputs)[1].shape
        value = inputs[1].new_empty(shape[:-1] if _is_vector(*inputs) else shape)
        return self.with_mask(call, inputs, value)

    def lined_up(self, inputs: Inputs) -> Tensor:
        return _lined_up(*inputs)[0]

    def factored(self, call: Call, dtype: torch.dtype, *wide: Tensor) -> Outcome:
        found = reference.solve(*_lined_up(*wide), dtype, call.options[0], _judge(wide[0]))
        return found._replace(value=found.value[..., 0]) if _is_vector(*wide) else found

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        is_vector, x = _is_vector(*inputs), inputs[place]
        by_system = marks.any(-1, keepdim=True)
        if is_vector and place == 1:
            return by_system.sum_to_size(*x.shape[:-1], 1) != 0
        by_system = by_system[..., None] if is_vector else by_system.any(-2, keepdim=True)
        return by_system.sum_to_size(*x.shape[:-2], 1, 1) != 0


def _judge(matrices: Tensor) -> reference.Judge:
    return small.is_lost if small.is_small("inv", matrices) else reference.is_lost


def _is_vector(a: Tensor, b: Tensor) -> bool:
    """torch's rule."""
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])


def _lined_up(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    b = b[..., None] if _is_vector(a, b) else b
    batch = arguments.broadcast(a.shape[:-2], b.shape[:-2]) or ()
    return a.expand(*batch, *a.shape[-2:]), b.expand(*batch, *b.shape[-2:])


_INVERSE = _Inverse(
    "safe_inv", f"The matrix is singular, or its inverse overflows. {HOW_TO_REPAIR}"
)
_SOLVE = _Solve("safe_solve", f"A is singular, or the solution overflows. {HOW_TO_REPAIR}")


@public_op
def safe_inv(
    A: Values,
    *,
    on_bad: OnBad = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.linalg.inv`, but a singular or non-finite matrix gives `fill` and raises nothing.

    The other matrices of the batch keep torch's result and gradient. It never waits for a GPU.

    Args:
        A: matrices, `(..., n, n)`. Singular means to working precision, however it is scaled.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        fill: every entry of the result for a bad matrix. Its gradient is 0.
        return_mask: also return a bool for each matrix, false where it was filled.
        name: a label for the counts in `events()` and for messages.
        out: where to write the inverses.

    Returns:
        The inverses, `(..., n, n)`; with `return_mask`, `(inverses, mask)`.

    Example:
        >>> safe_inv(torch.stack([torch.eye(2), torch.ones(2, 2)]), return_mask=True)[1]
        tensor([ True, False])
    """
    return _INVERSE.enter(out, on_bad, return_mask, name, fill, False, 0.0, A)


@public_op
def safe_solve(
    A: Values,
    B: Values,
    *,
    left: bool = True,
    on_bad: OnBad = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.linalg.solve`, but a singular or non-finite system gives `fill` and raises nothing.

    The other systems of the batch keep their solution and gradient. It never waits for a GPU.

    Args:
        A: matrices, `(..., n, n)`. Singular means to working precision, however it is scaled.
        B: right sides, `(..., n, k)`; or vectors, `(n,)` or of the shape `A.shape[:-1]`.
        left: solve `A X = B`. If false, solve `X A = B`.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        fill: every entry of the solution of a bad system. Its gradients are 0.
        return_mask: also return a bool for each system, false where it was filled.
        name: a label for the counts in `events()` and for messages.
        out: where to write the solutions.

    Returns:
        The solutions, shaped as `B` over the common batch; with `return_mask`, `(solutions, mask)`.

    Example:
        >>> safe_solve(torch.stack([2 * torch.eye(2), torch.ones(2, 2)]), torch.ones(2))
        tensor([[0.5000, 0.5000],
                [0.0000, 0.0000]])
    """
    return _SOLVE.enter(out, on_bad, return_mask, name, fill, left, 0.0, A, B)
