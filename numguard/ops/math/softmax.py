"""`safe_softmax`."""

from __future__ import annotations

from typing import Any

import torch

from numguard._core import arguments
from numguard._torch.versions import public_op
from numguard.ops.math.rows import RowOp
from numguard.reference import softmax as reference
from numguard.typing import MaybeMasked, OnBad, Overflow, Values

_SOFTMAX = RowOp(
    reference.softmax,
    "row",
    'Every entry of the row is masked. If that is expected, on_bad="fill" gives it zeros.',
)


@public_op
def safe_softmax(
    x: Values | None = None,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    overflow: Overflow = "saturate",
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> MaybeMasked:
    """`torch.softmax`, but zeros for a row that is all -inf, or holds a NaN.

    Args:
        x: scores, of any shape. -inf as a mask is not counted. Also spelled `input`.
        dim: the dimension of a row.
        dtype: convert `x` to this first.
        overflow: a row that holds +inf is shared among those entries. With `"fill"` it is zeros.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each row, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        Probabilities, shaped as `x`; with `return_mask`, `(result, mask)`, whose mask lacks `dim`.

    Example:
        >>> safe_softmax(torch.tensor([[0.0, -torch.inf], [-torch.inf, -torch.inf]]), 1)
        tensor([[1., 0.],
                [0., 0.]])
    """
    if spelled:
        (x,) = arguments.respell("safe_softmax", spelled, input=x)
    given = on_bad, return_mask, name, dim, False, 2.0, 0.0, overflow
    return (
        _SOFTMAX.enter(out, *given, x) if dtype is None else _SOFTMAX.run_as(dtype, out, *given, x)
    )
