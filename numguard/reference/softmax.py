"""Softmax, with zeros for a row that has no finite maximum."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from numguard.reasons import NONFINITE_INPUT, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, first_reason


def row_codes(x: Tensor, dim: int) -> Tensor:
    """The code of each row, with `dim` kept."""
    peak = x.detach().amax(dim, keepdim=True) if x.shape[dim] else x.detach().sum(dim, keepdim=True)
    return first_reason(~peak.isfinite(), NONFINITE_INPUT, (peak == -math.inf, ZERO_DENOMINATOR))


def softmax(x: Tensor, dim: int) -> Outcome:
    codes = row_codes(x, dim)
    genuine = codes == 0
    value = torch.where(genuine, torch.where(genuine, x, 0.0).softmax(dim), 0.0)
    return Outcome(value, genuine, codes.squeeze(dim), (x.movedim(dim, -1),))
