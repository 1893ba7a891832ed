"""Grid sampling that torch's kernel can take any coordinate through."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from numguard.reasons import NONFINITE_INPUT, OVERFLOW
from numguard.reference.outcome import (
    Outcome,
    arithmetic_type,
    first_reason,
    fits,
    nan_unless_finite,
)

# In half images. Farther out, torch's pixel arithmetic can overflow and then index wildly.
FARTHEST = 2.0**24
_REFLECTION_PERIOD = 4


def _tamed(grid: Tensor, padding: str) -> Tensor:
    """Coordinates within `FARTHEST` that give the same samples, and 0 for a NaN or inf."""
    grid = torch.where(grid.isfinite(), grid, 0.0)
    if padding == "reflection":
        periods = (grid.detach() / _REFLECTION_PERIOD).floor()
        return torch.where(grid.abs() > FARTHEST, grid - periods * _REFLECTION_PERIOD, grid)
    return grid.clamp(-FARTHEST, FARTHEST)


def grid_sample(image: Tensor, grid: Tensor, mode: str, padding: str, corners: bool) -> Outcome:
    dtype = image.dtype
    image, wide_grid = image.to(arithmetic_type(dtype)), grid.to(arithmetic_type(dtype))
    placed = grid.isfinite().all(-1)
    tame = _tamed(wide_grid, padding)
    known = image.isfinite()
    value = functional.grid_sample(torch.where(known, image, 0.0), tame, mode, padding, corners)
    # Sampling NaN markers shows which samples touch a bad pixel, even with a weight of 0.
    markers = nan_unless_finite(image)
    touched = functional.grid_sample(markers, tame.detach(), mode, padding, corners).isnan()
    nonfinite = touched | ~placed[:, None]
    genuine = ~nonfinite & fits(value.detach(), dtype)
    codes = first_reason(~genuine, OVERFLOW, (nonfinite, NONFINITE_INPUT))
    return Outcome(torch.where(genuine, value, 0.0).to(dtype), genuine, codes)
