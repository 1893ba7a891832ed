"""Functions of an angle whose usual formulas are 0 / 0 at 0. Near there, a series stands in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(1, 9)]
_SINC = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_ARC_TANGENT = [(-1) ** n / (2 * n + 1) for n in range(1, 10)]


def series(s: Tensor, coefficients: Sequence[Tensor | float]) -> Tensor:
    """1 + c[0] s + c[1] s^2 + ..."""
    total = s * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = s * (coefficient + total)
    return 1 + total


def turn(square: Tensor) -> tuple[Tensor, Tensor]:
    """cos(a) and sin(a) / a, from the square of a."""
    is_small = square < 0.25
    near, angle = torch.where(is_small, square, 0.0), torch.where(is_small, 1.0, square).sqrt()
    return (
        torch.where(is_small, series(near, _COSINE), angle.cos()),
        torch.where(is_small, series(near, _SINC), angle.sin() / angle),
    )


def angle_ratio(r2: Tensor, z: Tensor) -> Tensor:
    """atan2(r, z) / r, from the square of r."""
    is_small = (r2 < 0.01 * z * z) & (z > 0)
    ahead, r = torch.where(is_small, z, 1.0), torch.where(is_small, 1.0, r2).sqrt()
    near = series(torch.where(is_small, r2, 0.0) / (ahead * ahead), _ARC_TANGENT) / ahead
    return torch.where(is_small, near, torch.atan2(r, z) / r)
