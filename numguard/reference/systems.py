"""Inverses and linear systems. Each is factored twice: to judge it, and then for autograd."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from numguard.reasons import NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, first_reason, fits

_LOST_SHARE = 1 / 16
Judge = Callable[[Tensor, Tensor], Tensor]  # as `is_lost`


def inv(matrices: Tensor, dtype: torch.dtype, fill: float, judge: Judge) -> Outcome:
    plain, info = torch.linalg.inv_ex(matrices.detach())
    genuine, codes = _judge(
        _all(matrices.isfinite()), (info != 0) | judge(matrices, plain), plain, dtype
    )
    value = torch.linalg.inv_ex(_or_identity(matrices, genuine))[0]
    return Outcome(torch.where(genuine[..., None, None], value, fill), genuine, codes)


def solve(
    matrices: Tensor, right: Tensor, dtype: torch.dtype, fill: float, judge: Judge
) -> Outcome:
    """The two have one batch shape, and `right` holds matrices."""
    plain, info = _solved(matrices.detach(), right.detach())
    singular = (info != 0) | judge(matrices, torch.linalg.inv_ex(matrices.detach())[0])
    finite = _all(matrices.isfinite()) & _all(right.isfinite())
    genuine, codes = _judge(finite, singular, plain, dtype)
    keep = genuine[..., None, None]
    value = _solved(_or_identity(matrices, genuine), torch.where(keep, right, 0.0))[0]
    return Outcome(torch.where(keep, value, fill), genuine, codes)


def _solved(matrices: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    factors, pivots, info = torch.linalg.lu_factor_ex(matrices)
    return torch.linalg.lu_solve(factors, pivots, right), info


def is_lost(matrices: Tensor, inverses: Tensor) -> Tensor:
    """Whether each is singular to working precision, as csrc/core/conditioning.h explains."""
    changes = matrices.detach() * inverses.mT
    share = changes.square().sum((-1, -2)).sqrt() * torch.finfo(changes.dtype).eps
    falls_short = (changes.sum((-1, -2)) - matrices.shape[-1]).abs() > _LOST_SHARE
    return _all(inverses.isfinite()) & ((share > _LOST_SHARE) | falls_short)


def _judge(
    finite: Tensor, singular: Tensor, plain: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    genuine = finite & ~singular & _all(fits(plain, dtype))
    return genuine, first_reason(
        ~genuine, OVERFLOW, (~finite, NONFINITE_INPUT), (singular, ZERO_DENOMINATOR)
    )


def _all(flags: Tensor) -> Tensor:
    return flags.all(-1).all(-1)


def _or_identity(matrices: Tensor, keep: Tensor) -> Tensor:
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    return torch.where(keep[..., None, None], matrices, identity)
