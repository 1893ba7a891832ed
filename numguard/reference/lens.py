"""OpenCV's two lens models. Coefficients lie along the last dimension, padded to 8."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _series(s: Tensor, coefficients: Sequence[Tensor | float]) -> Tensor:
    """1 + c[0] s + c[1] s^2 + ..."""
    total = s * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = s * (coefficient + total)
    return 1 + total


def distort(
    x: Tensor, y: Tensor, k: Tensor, fisheye: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bent ray, the model's squared radius, and a number that must be finite."""
    r2 = x * x + y * y
    if fisheye:
        # Near the axis a series stands in for atan(r) / r, whose derivatives are 0 / 0 there.
        off_axis = r2 > 1e-3
        r = torch.where(off_axis, r2, 1.0).sqrt()
        near = _series(
            torch.where(off_axis, 0.0, r2), [(-1) ** n / (2 * n + 1) for n in range(1, 7)]
        )
        shrink = torch.where(off_axis, r.atan() / r, near)
        angle2 = r2 * shrink * shrink
        scale = shrink * _series(angle2, k.unbind(-1)[:4])
        return x * scale, y * scale, angle2, r2
    k1, k2, p1, p2, k3, k4, k5, k6 = k.unbind(-1)
    below = _series(r2, [k4, k5, k6])
    radial = _series(r2, [k1, k2, k3]) / below
    xy2 = 2 * x * y
    bent_x = x * radial + p1 * xy2 + p2 * (r2 + 2 * x * x)
    return bent_x, y * radial + p1 * (r2 + 2 * y * y) + p2 * xy2, r2, below


def fold_limits(k: Tensor, fisheye: bool) -> Tensor:
    """The squared radius at which the distorted radius stops rising: `(..., 1)`."""
    wide = torch.nn.functional.pad(
        k.double().nan_to_num(0.0, 0.0, 0.0), (0, 8 - k.shape[-1])
    ).unbind(-1)
    if fisheye:
        return _first_root([(2 * n + 3) * wide[n] for n in range(4)]).to(k.dtype)
    one = torch.ones_like(wide[0])
    above, below = [one, wide[0], wide[1], wide[4]], [one, *wide[5:]]
    slope = [torch.zeros_like(one) for _ in range(7)]
    for i in range(4):
        for j in range(4):
            slope[i + j] = slope[i + j] + (1 + 2 * i - 2 * j) * above[i] * below[j]
    return torch.minimum(_first_root(slope[1:]), _first_root(below[1:])).to(k.dtype)


def _first_root(coefficients: list[Tensor]) -> Tensor:
    """Of 1 + c[0] s + ...: the companion matrix of its reverse has the eigenvalues 1 / s."""
    degree = len(coefficients)
    top = -torch.stack(coefficients, -1)[..., None, :].nan_to_num(0.0)
    shift = torch.eye(degree, dtype=top.dtype, device=top.device)[:-1]
    roots = torch.linalg.eigvals(torch.cat([top, shift.expand(*top.shape[:-2], -1, -1)], -2))
    largest = torch.where(roots.imag == 0, roots.real, 0.0).amax(-1, keepdim=True)
    return torch.where(largest > 0, 1 / largest, math.inf)
