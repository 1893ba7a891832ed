"""For an op that is differentiated by a series: an error in place of a wrong fourth derivative."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._torch import for_ops as internals
from numguard.errors import NumguardError

ORDERS = 3


def require_few_levels(label: str) -> None:
    if not internals.is_compiling() and len(internals.derivative_levels()) > ORDERS:
        raise _error(label)


def limited(gradient: Tensor, x: Tensor, label: str) -> Tensor:
    """`gradient` is a first derivative by `x`, which plain autograd has recorded."""
    return gradient + _Countdown.apply(x, ORDERS - 1, label)


class _Countdown(torch.autograd.Function):
    """Zeros that have `left` derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, left: int, label: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.left, ctx.label = left, label
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Any, ...]:
        if ctx.left == 0:
            raise _error(ctx.label)
        return _Countdown.apply(*ctx.saved_tensors, ctx.left - 1, ctx.label), None, None


def _error(label: str) -> NumguardError:
    return NumguardError(f"{label}: derivatives past the third are not supported")
