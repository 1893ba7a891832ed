"""`safe_norm` and `safe_normalize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from numguard._core import arguments
from numguard._core.messages import HOW_TO_REPAIR
from numguard.ops.math.rows import RowOp
from numguard.reference import norm as reference

Dims = int | Sequence[int] | None

_NORM = RowOp(
    "safe_norm",
    "vector",
    reference.norm,
    f"The norm overflows, or is 0, where it has no gradient. {HOW_TO_REPAIR}",
)
_NORMALIZE = RowOp(
    "safe_normalize",
    "vector",
    reference.normalize,
    f"A zero vector has no direction. {HOW_TO_REPAIR}",
)


def safe_norm(
    x: Any = None,
    p: float | str | None = None,
    dim: Dims = -1,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> Any:
    """`torch.linalg.vector_norm` along the last dimension, with no under- or overflow inside.

    `x` is also spelled `input`, and the order `p`, which is 2 by default, `ord`. A zero vector has
    zero derivatives, a norm too large for the dtype saturates, and a NaN or inf gives 0.
    """
    if spelled:
        x, p = arguments.respell("safe_norm", spelled, input=x, ord=p)
    given = on_bad, return_mask, name, dim, keepdim, 2 if p is None else p, 0.0, "fill"
    return _NORM.enter(out, *given, x) if dtype is None else _NORM.run_as(dtype, out, *given, x)


def safe_normalize(
    x: Any = None,
    p: float = 2.0,
    dim: Dims = -1,
    eps: float = 0.0,
    out: Any = None,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    **spelled: Any,
) -> Any:
    """`x / |x|`, right for tiny and huge vectors. A zero or non-finite vector gives zeros.

    `x` is also spelled `input`. As in torch, a vector shorter than `eps` is divided by that. The
    mask has one entry a vector: the shape of `x` without `dim`.
    """
    if spelled:
        (x,) = arguments.respell("safe_normalize", spelled, input=x)
    return _NORMALIZE.enter(out, on_bad, return_mask, name, dim, False, p, eps, "fill", x)
