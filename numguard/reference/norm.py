"""The L2 norm along one dimension, which is kept, and the direction."""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reasons import DOMAIN, NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, arithmetic_type, first_reason, fits


def _measure(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Whether each vector is finite, and not zero; a unit; the vector and its length in it."""
    x = x.to(arithmetic_type(x.dtype))
    finite = x.isfinite().all(dim, keepdim=True)
    nonzero = finite & (x != 0).any(dim, keepdim=True)
    x = torch.where(nonzero, x, 1.0)
    peak = (
        x.detach().abs().amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True) + 1
    )
    # A vector that needs no scaling gets none, so it rounds as the plain op does.
    unit = torch.where((peak > 1e12) | (peak < 1e-12), peak, 1.0)
    scaled = x / unit
    return finite, nonzero, unit, scaled, scaled.square().sum(dim, keepdim=True).sqrt()


def norm(x: Tensor, dim: int, wanted: int) -> Outcome:
    finite, nonzero, unit, _, length = _measure(x, dim)
    plain = length.detach() * unit
    smooth = nonzero & fits(plain, x.dtype)
    # This has the derivatives of `length * unit`, without passing a gradient through a huge unit.
    wide = torch.where(smooth, x.to(plain.dtype), 0.0)
    change = wide - wide.detach()
    start = torch.where(smooth, wide.detach() / unit, 1.0)
    now = start + change / unit
    growth = (
        change * ((now + start) / (now.square().sum(dim, keepdim=True).sqrt() + length.detach()))
    ).sum(dim, keepdim=True)
    other = torch.where(nonzero, torch.full_like(plain, torch.finfo(x.dtype).max), 0.0)
    genuine = smooth | (finite & ~nonzero)
    codes = first_reason(
        ~smooth if wanted else ~genuine, DOMAIN, (~finite, NONFINITE_INPUT), (nonzero, OVERFLOW)
    )
    value = torch.where(smooth, plain + growth, other).to(x.dtype)
    return Outcome(value, genuine, codes.squeeze(dim), (x.movedim(dim, -1),))


def normalize(x: Tensor, dim: int, wanted: int) -> Outcome:
    finite, nonzero, _, scaled, length = _measure(x, dim)
    codes = first_reason(~nonzero, ZERO_DENOMINATOR, (~finite, NONFINITE_INPUT))
    value = torch.where(nonzero, scaled / length, 0.0).to(x.dtype)
    return Outcome(value, nonzero, codes.squeeze(dim), (x.movedim(dim, -1),))
