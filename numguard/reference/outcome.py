"""What the reference of a math op returns, and the helpers that they share.

Each replaces a bad input with a harmless one before computing, and the result afterwards. So
autograd through it gives zero at a replaced element, to every order.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Outcome(NamedTuple):
    value: Tensor
    genuine: Tensor
    codes: Tensor  # of each element, vector or point: see numguard.reasons
    context: tuple[Tensor, ...]  # what an error shows; each has the dimensions of `codes` first


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def fits(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the value is finite once it is stored as `dtype`."""
    # Not a cast, which a compiler may fuse away.
    limit = {torch.float16: 65520.0, torch.bfloat16: 2.0**128 - 2.0**119}.get(dtype)
    return value.isfinite() if limit is None else value.abs() < limit


def first_reason(event: Tensor, otherwise: int, *reasons: tuple[Tensor, int]) -> Tensor:
    """0 where there is no event; elsewhere the code of the first reason that applies."""
    codes = torch.full_like(event, otherwise, dtype=torch.uint8)
    for applies, code in reversed(reasons):
        codes = torch.where(applies, code, codes)
    return torch.where(event, codes, 0)


def saturate(gradient: Tensor, incoming_finite: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient made finite wherever the incoming one was, and where that changed it."""
    # A float16 overflow passes, since a loss scaler must see it.
    bad = gradient.isnan() if gradient.dtype is torch.float16 else ~gradient.isfinite()
    repair = bad & incoming_finite
    return torch.where(repair, gradient.nan_to_num(0.0), gradient), repair
