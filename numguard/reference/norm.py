"""The norm along one dimension, and the direction."""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reasons import DOMAIN, NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, RowSettings, arithmetic_type, first_reason, fits


def _measure(x: Tensor, dim: int, order: float) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Whether each vector is finite, and not zero; a unit; the vector and its length in it."""
    x = x.to(arithmetic_type(x.dtype))
    finite = x.isfinite().all(dim, keepdim=True)
    nonzero = finite & (x != 0).any(dim, keepdim=True)
    x = torch.where(nonzero, x, 1.0)
    if x.shape[dim] == 0:
        empty = x.sum(dim, keepdim=True)
        return finite, nonzero, torch.ones_like(empty), x, empty
    # The element that weighs most. A vector that needs no scaling gets none, so it rounds as the
    # plain op does.
    peak = (torch.amax if order > 0 else torch.amin)(x.detach().abs(), dim, keepdim=True)
    edge = 1e24 ** (1 / max(abs(order), 1))
    unit = torch.where(((peak > edge) | (peak < 1 / edge)) & (peak > 0) & (order != 0), peak, 1.0)
    scaled = x / unit
    if order == 2:
        return finite, nonzero, unit, scaled, scaled.square().sum(dim, keepdim=True).sqrt()
    return finite, nonzero, unit, scaled, torch.linalg.vector_norm(scaled, order, dim, keepdim=True)


def norm(x: Tensor, settings: RowSettings) -> Outcome:
    dim = settings.dim
    finite, nonzero, unit, _, length = _measure(x, dim, settings.order)
    plain = length.detach() * unit
    smooth = nonzero & fits(plain, x.dtype)
    if settings.order == 2:
        # The derivatives of `length * unit`, without passing a gradient through a huge unit.
        wide = torch.where(smooth, x.to(plain.dtype), 0.0)
        change = wide - wide.detach()
        start = torch.where(smooth, wide.detach() / unit, 1.0)
        now = start + change / unit
        mean = now.square().sum(dim, keepdim=True).sqrt() + length.detach()
        value = plain + (change * ((now + start) / mean)).sum(dim, keepdim=True)
    else:
        value = length * unit
    other = torch.where(nonzero, torch.full_like(plain, torch.finfo(x.dtype).max), 0.0)
    genuine = smooth | (finite & ~nonzero)
    event = ~smooth if settings.wanted else ~genuine
    codes = first_reason(event, DOMAIN, (~finite, NONFINITE_INPUT), (nonzero, OVERFLOW))
    return Outcome(torch.where(smooth, value, other).to(x.dtype), genuine, codes)


def normalize(x: Tensor, settings: RowSettings) -> Outcome:
    finite, nonzero, unit, scaled, length = _measure(x, settings.dim, settings.order)
    if settings.eps:
        length = torch.where(length * unit < settings.eps, settings.eps / unit, length)
    nonzero = nonzero & (length > 0)  # an order below 0 gives 0 for a vector with any zero
    plain = scaled.detach() / torch.where(nonzero, length.detach(), 1.0)
    # Below order 0 the length is less than the least entry, so a large one can overflow.
    fit = fits(plain, x.dtype) | ~nonzero
    largest = torch.full_like(plain, torch.finfo(x.dtype).max).copysign(plain)
    value = torch.where(fit, scaled, 0.0) / torch.where(nonzero, length, 1.0)
    value = torch.where(fit, torch.where(nonzero, value, 0.0), largest).to(x.dtype)
    genuine = nonzero & fit.all(settings.dim, keepdim=True)
    codes = first_reason(
        ~genuine, ZERO_DENOMINATOR, (~finite, NONFINITE_INPUT), (nonzero, OVERFLOW)
    )
    return Outcome(value, genuine, codes)
