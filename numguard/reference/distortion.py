"""Polynomial distortions of the image plane, where each folds back, and how to undo one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numguard.reference.trigonometry import series

Numbers = Sequence[Tensor]
Bent = tuple[Tensor, Tensor, Tensor]  # x, y, and whether the arithmetic stayed in range
MOST_STEPS = 48  # as `kMostSearchSteps` in csrc/core/distortion.h


class Distortion(NamedTuple):
    bend: Callable[[Tensor, Tensor, Numbers], Bent]  # also of complex points
    above: tuple[int, ...]  # the places of the radial coefficients, by rising power
    below: tuple[int, ...] = ()


def _decentred(
    x: Tensor, y: Tensor, scale: Tensor | float, along_x: Tensor, along_y: Tensor
) -> tuple[Tensor, Tensor]:
    r2, xy2 = x * x + y * y, 2 * x * y
    return (
        x * scale + along_y * xy2 + along_x * (r2 + 2 * x * x),
        y * scale + along_y * (r2 + 2 * y * y) + along_x * xy2,
    )


def _rational(x: Tensor, y: Tensor, k: Numbers) -> Bent:
    r2 = x * x + y * y
    below = series(r2, k[5:8])
    return *_decentred(x, y, series(r2, [k[0], k[1], k[4]]) / below, k[3], k[2]), below.isfinite()


def _tilted(x: Tensor, y: Tensor, k: Numbers) -> Bent:
    r2, (x, y, in_range) = x * x + y * y, _rational(x, y, k)
    x, y = x + r2 * (k[8] + r2 * k[9]), y + r2 * (k[10] + r2 * k[11])
    cos_x, sin_x, cos_y, sin_y = k[12].cos(), k[12].sin(), k[13].cos(), k[13].sin()
    depth = sin_y * x + cos_y * (cos_x - sin_x * y)
    ahead = torch.real(depth) > 0
    return cos_x * x / depth, (cos_y * y - sin_x * sin_y * x) / depth, in_range & ahead


def _four_radial(x: Tensor, y: Tensor, k: Numbers) -> Bent:
    scale = series(x * x + y * y, k[:4])
    return x * scale, y * scale, scale.isfinite()


def _thin_prism(x: Tensor, y: Tensor, k: Numbers) -> Bent:
    r2 = x * x + y * y
    scale = series(r2, [k[0], k[1], k[4], k[5]])
    x, y = _decentred(x, y, scale, k[3], k[2])
    return x + r2 * k[6], y + r2 * k[7], scale.isfinite()


def _six_two_four(x: Tensor, y: Tensor, k: Numbers) -> Bent:
    scale = series(x * x + y * y, k[:6])
    x, y = x * scale, y * scale
    r2, (x, y) = x * x + y * y, _decentred(x, y, 1.0, k[6], k[7])
    return x + r2 * (k[8] + r2 * k[9]), y + r2 * (k[10] + r2 * k[11]), scale.isfinite()


RATIONAL = Distortion(_rational, (0, 1, 4), (5, 6, 7))
TILTED = RATIONAL._replace(bend=_tilted)
FOUR_RADIAL = Distortion(_four_radial, (0, 1, 2, 3))
THIN_PRISM = Distortion(_thin_prism, (0, 1, 4, 5))
SIX_TWO_FOUR = Distortion(_six_two_four, (0, 1, 2, 3, 4, 5))


def fold_limits(distortion: Distortion, k: Tensor) -> Tensor:
    """The squared radius at which the distorted radius stops rising: `(..., 1)`."""
    wide = k.double().nan_to_num(0.0, 0.0, 0.0).unbind(-1)
    one = torch.ones_like(wide[0])
    above, below = ([one, *(wide[i] for i in part)] for part in distortion[1:3])
    slope = [torch.zeros_like(one) for _ in range(len(above) + len(below) - 1)]
    for i, top in enumerate(above):
        for j, bottom in enumerate(below):
            slope[i + j] = slope[i + j] + (1 + 2 * i - 2 * j) * top * bottom
    limit = _first_root(slope[1:])
    return (torch.minimum(limit, _first_root(below[1:])) if below[1:] else limit).to(k.dtype)


def _first_root(coefficients: list[Tensor]) -> Tensor:
    """Of 1 + c[0] s + ...: the companion matrix of its reverse has the eigenvalues 1 / s."""
    degree = len(coefficients)
    top = -torch.stack(coefficients, -1)[..., None, :].nan_to_num(0.0)
    shift = torch.eye(degree, dtype=top.dtype, device=top.device)[:-1]
    roots = torch.linalg.eigvals(torch.cat([top, shift.expand(*top.shape[:-2], -1, -1)], -2))
    largest = torch.where(roots.imag == 0, roots.real, 0.0).amax(-1, keepdim=True)
    return torch.where(largest > 0, 1 / largest, math.inf)


def search(distortion: Distortion, target: Tensor, k: Tensor, limit: Tensor) -> Tensor:
    """For each target `(..., 2)`, seven numbers: the point that is bent onto it, the inverse of the
    Jacobian there, and 1. They are zeros if there is none within the squared radius `limit`.

    Newton's method from the centre. A step that leaves the limit, or misses by more, is halved.
    """
    numbers, tolerance = k.unbind(-1), 2.0 ** (-60 if k.dtype is torch.float64 else -28)
    point, step, least = torch.zeros_like(target), target, target.square().sum(-1)
    found, searching = torch.zeros_like(least, dtype=torch.bool), least.isfinite()
    for _ in range(MOST_STEPS):
        if target.is_cpu and not searching.any():  # on a GPU, asking would wait
            break
        trial = point + step
        bent, inverse, regular = _linearised(distortion, trial, numbers)
        miss, r2 = target - bent, trial.square().sum(-1)
        newton, error = (inverse * miss[..., None, :]).sum(-1), miss.square().sum(-1)
        sound = searching & regular & (r2 <= limit[..., 0])
        arrived = sound & (newton.square().sum(-1) <= tolerance * r2)
        better = arrived | (sound & (error < least))
        point, least = (
            torch.where(better[..., None], trial, point),
            torch.where(better, error, least),
        )
        step = torch.where(better[..., None], newton, torch.where(found[..., None], step, step / 2))
        found, searching = found | arrived, searching & ~arrived
    inverse = _linearised(distortion, point := point + step, numbers)[1].flatten(-2)
    state = torch.cat([point, inverse, torch.ones_like(point[..., :1])], -1)
    return torch.where(found[..., None], state, 0.0)


def _linearised(distortion: Distortion, point: Tensor, k: Numbers) -> tuple[Tensor, Tensor, Tensor]:
    """The bent point, the inverse of the Jacobian, and where that is of use."""
    x, y = point.unbind(-1)
    # An imaginary step gives a derivative with no cancellation.
    step = 2.0**-40
    bent_x, bent_y, in_range = distortion.bend(x, y, k)
    xx, yx = (each.imag / step for each in distortion.bend(x + step * 1j, y + 0j, k)[:2])
    xy, yy = (each.imag / step for each in distortion.bend(x + 0j, y + step * 1j, k)[:2])
    determinant = xx * yy - xy * yx
    inverse = (
        torch.stack([yy, -xy, -yx, xx], -1).unflatten(-1, (2, 2)) / determinant[..., None, None]
    )
    regular = in_range & (determinant > 0) & determinant.isfinite()
    return torch.stack([bent_x, bent_y], -1), inverse, regular


def undone(
    distortion: Distortion, target_x: Tensor, target_y: Tensor, k: Numbers, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The point of a `search`, with the derivatives of the exact inverse up to the third.

    Each correction is zero in value, and makes one more order right.
    """
    x, y, xx, xy, yx, yy, _ = state.unbind(-1)
    for _ in range(3):
        bent_x, bent_y, _ = distortion.bend(x, y, k)
        miss_x, miss_y = (each - each.detach() for each in (target_x - bent_x, target_y - bent_y))
        x, y = x + xx * miss_x + xy * miss_y, y + yx * miss_x + yy * miss_y
    return x, y
