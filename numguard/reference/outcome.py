"""What the reference of a math op returns, and the helpers that they share.

Each replaces a bad input with a harmless one before computing, and the result afterwards. So
autograd through it gives zero at a replaced element, to every order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Outcome(NamedTuple):
    value: Tensor
    genuine: Tensor
    codes: Tensor  # of each element, vector or point: see numguard.reasons
    # What an error shows, if not the op's own `context`. Each has the dimensions of `codes` first.
    context: tuple[Tensor, ...] = ()


class Settings(NamedTuple):
    """Of an elementwise op. Its inputs come broadcast, in the type of the arithmetic."""

    dtype: torch.dtype  # of the result
    wanted: int  # bit k: input k needs a gradient
    eps: float
    fill: float
    saturates: bool

    def replacement(self, plain: Tensor, may_overflow: Tensor) -> Tensor | float:
        """What stands in for a result that is not genuine."""
        if not self.saturates:
            return self.fill
        largest = torch.full_like(plain, torch.finfo(self.dtype).max).copysign(plain)
        return torch.where(may_overflow & ~plain.isnan(), largest, self.fill)


class RowSettings(NamedTuple):
    """Of an op along a dimension. What its outcome has for each row keeps that dimension."""

    dim: int
    wanted: int
    order: float
    eps: float
    saturates: bool


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def fits(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the value is finite once it is stored as `dtype`."""
    # Not a cast, which a compiler may fuse away.
    limit = {torch.float16: 65520.0, torch.bfloat16: 2.0**128 - 2.0**119}.get(dtype)
    if value.dtype is torch.float64 and dtype is not torch.float64:
        # It is rounded to float32 first.
        limit = (limit or 2.0**128) * (1 - 2.0**-25)
    return value.isfinite() if limit is None else value.abs() < limit


def spared_by_half(number: Tensor) -> Tensor:
    """In float32: rounded to float16 as torch would, unless it lies outside the normal numbers."""
    size, wide = number.detach().abs(), number.float()
    return torch.where((size < 2.0**-14) | (size > 65504), wide, wide.half().float())


def moved(x: Tensor, device: torch.device) -> Tensor:
    """A 0-dim tensor of the host goes as the argument of a kernel, which does not wait."""
    return x if x.device == device else x * torch.ones((), dtype=x.dtype, device=device)


def nan_unless_finite(x: Tensor) -> Tensor:
    """0 where it is finite. Not a product with 0, which a compiler folds."""
    return x.detach() - x.detach()


def first_reason(event: Tensor, otherwise: int, *reasons: tuple[Tensor, int]) -> Tensor:
    """0 where there is no event; elsewhere the code of the first reason that applies."""
    codes = torch.full_like(event, otherwise, dtype=torch.uint8)
    for applies, code in reversed(reasons):
        codes = torch.where(applies, code, codes)
    return torch.where(event, codes, 0)


def wide_sum(full: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`sum_to_size`, safe from a partial sum that overflows; and where every term is finite."""
    if full.dtype is torch.float64:
        shrunk, plain = (full / 2.0**64).sum_to_size(shape), full.sum_to_size(shape)
        return torch.where(plain.isfinite(), plain, shrunk * 2.0**64), shrunk.isfinite()
    padded = (1,) * (full.ndim - len(shape)) + tuple(shape)
    dims = [dim for dim, size in enumerate(padded) if size != full.shape[dim]]
    total = (full.sum(dims, keepdim=True, dtype=torch.float64) if dims else full).reshape(shape)
    return total, total.isfinite()


def saturate(gradient: Tensor, incoming_finite: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient made finite wherever the incoming one was, and where that changed it."""
    # A float16 overflow passes, since a loss scaler must see it.
    bad = gradient.isnan() if gradient.dtype is torch.float16 else ~gradient.isfinite()
    repair = bad & incoming_finite
    return torch.where(repair, gradient.nan_to_num(0.0), gradient), repair


def pull_back(
    function: Callable[..., Tensor], inputs: list[Tensor], gradient: Tensor, functional: bool
) -> Sequence[Tensor]:
    """`functional` where plain autograd is switched off: in a transform, or inside an op."""
    if not functional:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep apart inputs that are the same, or depend on one another.
            aliases = [x.view_as(x) for x in inputs]
            # They have no graph in a `torch.func.vjp` that is pulled back after it has returned.
            if all(x.requires_grad for x in aliases):
                value = function(*aliases)
                return torch.autograd.grad(
                    value, aliases, gradient, create_graph=create_graph, materialize_grads=True
                )
    return torch.func.vjp(function, *inputs)[1](gradient)
