"""`safe_norm` and `safe_normalize`."""

from __future__ import annotations

from typing import Any

import torch

from numguard._core import arguments
from numguard._core.messages import HOW_TO_REPAIR
from numguard._torch.versions import public_op
from numguard.ops.math.rows import RowOp
from numguard.reference import norm as reference
from numguard.typing import Dims, MaybeMasked, OnBad, Values

_NORM = RowOp(
    reference.norm,
    "vector",
    f"The norm overflows, or is 0, where it has no gradient. {HOW_TO_REPAIR}",
)
_NORMALIZE = RowOp(
    reference.normalize, "vector", f"A zero vector has no direction. {HOW_TO_REPAIR}"
)


@public_op
def safe_norm(
    x: Values | None = None,
    p: float | str | None = None,
    dim: Dims = -1,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> MaybeMasked:
    """`torch.linalg.vector_norm` along the last dimension, with no under- or overflow inside.

    A zero vector has zero derivatives, a norm too large for the dtype becomes its largest number,
    and a vector with a NaN or inf gives 0.

    Args:
        x: vectors, such as `(..., n)`. Also spelled `input`.
        p: the order, which is 2 by default. Also spelled `ord`.
        dim: the dimensions of a vector. None takes all.
        keepdim: keep those dimensions, with size 1.
        dtype: convert `x` to this first.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each vector, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The norms, shaped as `x` without `dim`; with `return_mask`, `(norms, mask)`.

    Example:
        >>> safe_norm(torch.tensor([3e30, 4e30]))  # the squares would overflow
        tensor(5.0000e+30)
    """
    if spelled:
        x, p = arguments.respell("safe_norm", spelled, input=x, ord=p)
    given = on_bad, return_mask, name, dim, keepdim, 2 if p is None else p, 0.0, "fill"
    return _NORM.enter(out, *given, x) if dtype is None else _NORM.run_as(dtype, out, *given, x)


@public_op
def safe_normalize(
    x: Values | None = None,
    p: float = 2.0,
    dim: Dims = -1,
    eps: float = 0.0,
    out: Any = None,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    **spelled: Any,
) -> MaybeMasked:
    """`x / |x|`, right for tiny and huge vectors. A zero or non-finite vector gives zeros.

    Args:
        x: vectors, such as `(..., n)`. Also spelled `input`.
        p: the order of the norm.
        dim: the dimensions of a vector. The default is the last, where `F.normalize` takes 1.
        eps: as in torch, a shorter vector is divided by this.
        out: where to write the result.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each vector, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Unit vectors, shaped as `x`; with `return_mask`, `(vectors, mask)`, whose mask lacks `dim`.

    Example:
        >>> safe_normalize(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    if spelled:
        (x,) = arguments.respell("safe_normalize", spelled, input=x)
    return _NORMALIZE.enter(out, on_bad, return_mask, name, dim, False, p, eps, "fill", x)
