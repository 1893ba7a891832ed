"""Softmax, with zeros for a row that has no finite maximum."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from numguard.reasons import NONFINITE_INPUT, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, RowSettings, arithmetic_type, first_reason


def softmax(x: Tensor, settings: RowSettings) -> Outcome:
    dim, fixed = settings.dim, x.detach()
    peak = fixed.amax(dim, keepdim=True) if x.shape[dim] else fixed.sum(dim, keepdim=True)
    genuine = peak.isfinite()
    codes = first_reason(~genuine, NONFINITE_INPUT, (peak == -math.inf, ZERO_DENOMINATOR))
    other = torch.zeros_like(peak)
    if settings.saturates:
        shares = (fixed == math.inf) & (peak == math.inf)
        other = (
            shares.to(arithmetic_type(x.dtype)) / shares.sum(dim, keepdim=True).clamp(min=1)
        ).to(x.dtype)
    value = torch.where(genuine, torch.where(genuine, x, 0.0).softmax(dim), other)
    return Outcome(value, genuine, codes)
