"""`safe_softmax`."""

from __future__ import annotations

from typing import Any

import torch

from numguard._core import arguments
from numguard.ops.math.rows import RowOp
from numguard.reference import softmax as reference

_SOFTMAX = RowOp(
    "safe_softmax",
    "row",
    reference.softmax,
    'Every entry of the row is masked. If that is expected, on_bad="fill" gives it zeros.',
)


def safe_softmax(
    x: Any = None,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    overflow: str = "fill",
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> Any:
    """`torch.softmax`, but zeros for a row that is all -inf, or holds a NaN or +inf.

    -inf as a mask is no event. With `overflow="saturate"`, a row that holds +inf is shared among
    those entries. `x` is also spelled `input`. The mask has the shape of `x` without `dim`.
    """
    if spelled:
        (x,) = arguments.respell("safe_softmax", spelled, input=x)
    given = on_bad, return_mask, name, dim, False, 2.0, 0.0, overflow
    return (
        _SOFTMAX.enter(out, *given, x) if dtype is None else _SOFTMAX.run_as(dtype, out, *given, x)
    )
