"""Division."""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reasons import NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, Settings, first_reason, fits, moved, spared_by_half


def div(a: Tensor, b: Tensor, settings: Settings) -> Outcome:
    near_zero, plain = b.abs() <= settings.eps, a.detach() / b.detach()
    genuine = ~near_zero & fits(plain, settings.dtype)
    quotient = torch.where(genuine, a, 0.0) / torch.where(genuine, b, 1.0)
    value = torch.where(genuine, quotient, settings.replacement(plain, ~near_zero))
    return Outcome(value, genuine, _codes(a, b, genuine, near_zero), (a, b))


def rounded(a: Tensor, b: Tensor, mode: str, settings: Settings) -> Outcome:
    """From torch's own operands, since how it rounds depends on their dtypes and devices."""
    dtype = settings.dtype
    if dtype is torch.float16 and a.ndim == 0 and a.is_cpu:
        a, b = spared_by_half(a), b.to(dtype).float()
    else:
        a, b = a.to(dtype), b if b.ndim == 0 and b.is_cpu and a.ndim else b.to(dtype)
    given, device = (a, b), b.device if a.is_cpu else a.device
    a, b = moved(a, device), moved(b, device)
    near_zero = (
        b.abs() <= settings.eps
        if b.is_floating_point()
        else (b >= -int(settings.eps) * b.is_signed()) & (b <= int(settings.eps))
    )
    if dtype.is_floating_point:
        value = torch.div(*given, rounding_mode=mode).to(dtype)
        genuine = ~near_zero & value.isfinite()
        other = settings.replacement(value.detach(), ~near_zero)
    else:
        # Either of these would trap.
        overflows = (a == torch.iinfo(dtype).min) & (b == -1) & dtype.is_signed
        genuine = ~(near_zero | overflows)
        value = torch.div(a, torch.where(genuine, b, 1).to(dtype), rounding_mode=mode)
        other = torch.full_like(value, settings.fill).masked_fill(
            overflows & settings.saturates, torch.iinfo(dtype).max
        )
    codes = _codes(a, b, genuine, near_zero)
    return Outcome(
        torch.where(genuine, value, other), genuine, codes, (a.expand_as(codes), b.expand_as(codes))
    )


def _codes(a: Tensor, b: Tensor, genuine: Tensor, near_zero: Tensor) -> Tensor:
    nonfinite = ~(a.isfinite() & b.isfinite())
    return first_reason(
        ~genuine, OVERFLOW, (nonfinite, NONFINITE_INPUT), (near_zero, ZERO_DENOMINATOR)
    )
