"""Division."""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reasons import NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, first_reason, fits


def div(a: Tensor, b: Tensor, dtype: torch.dtype, wanted: int, eps: float, fill: float) -> Outcome:
    near_zero = b.abs() <= eps
    genuine = ~near_zero & fits(a.detach() / b.detach(), dtype)
    quotient = torch.where(genuine, a, 0.0) / torch.where(genuine, b, 1.0)
    nonfinite = ~(a.isfinite() & b.isfinite())
    codes = first_reason(
        ~genuine, OVERFLOW, (nonfinite, NONFINITE_INPUT), (near_zero, ZERO_DENOMINATOR)
    )
    return Outcome(torch.where(genuine, quotient, fill), genuine, codes, (a, b))
