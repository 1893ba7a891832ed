"""Eigenvalues and singular values, with each matrix's results packed into one row.

torch gives the values. The derivatives are those of small turns of the vectors that make a changed
matrix diagonal again, but for the entries between tied values, which no turn can remove. Change and
turns are zero in value, and each round makes one more order of derivatives right. What a later
round adds is a product of such zeros, so its rounding cannot reach a lower order.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from numguard.reasons import DOMAIN, NONFINITE_INPUT, OVERFLOW
from numguard.reference.outcome import Outcome, first_reason, fits

_ORDERS = 3


def eigh(matrices: Tensor, dtype: torch.dtype, upper: bool, wanted: int) -> Outcome:
    read = matrices.detach().triu() if upper else matrices.detach().tril()
    finite = read.isfinite().all(-1).all(-1)
    read = torch.where(finite[..., None, None], read, 0.0)
    values, vectors = torch.linalg.eigh(read, "U" if upper else "L")
    genuine, unit, values, vectors = _in_range(finite, dtype, values, vectors)
    by_gap, tied = _divisors(values / unit, -1)
    change = _change(torch.where(matrices.isfinite() & genuine[..., None, None], matrices, 0.0))
    change = vectors.mT @ ((change + change.mT) / 2 / unit[..., None]) @ vectors
    sizes, turn = values / unit, torch.zeros_like(change)
    for _ in range(_ORDERS):
        stretch = -turn.mT @ turn / 2
        left_over = _beyond_linear(change, sizes, turn, turn) + _linear(sizes, stretch, stretch)
        turn = stretch + left_over * by_gap
    values = values + _diagonal(_turned(change, sizes, turn, turn)) * unit
    vectors = vectors + vectors @ turn
    return _packed([values, vectors], finite, genuine, tied, wanted)


def svd(
    matrices: Tensor, dtype: torch.dtype, full_matrices: bool, driver: str | None, wanted: int
) -> Outcome:
    finite = matrices.isfinite().all(-1).all(-1)
    tame = torch.where(finite[..., None, None], matrices.detach(), 0.0)
    all_u, values, all_vh = torch.linalg.svd(tame, full_matrices, driver=driver)
    genuine, unit, values, all_u, all_vh = _in_range(finite, dtype, values, all_u, all_vh)
    (rows, columns), rank = matrices.shape[-2:], values.shape[-1]
    u, v, sizes = all_u[..., :rank], all_vh.mT[..., :rank], values / unit
    change = _change(torch.where(genuine[..., None, None], matrices, 0.0)) / unit[..., None]
    if rows >= columns:
        u, growth, v, tied = _tall_svd(u, sizes, v, change)
    else:
        v, growth, u, tied = _tall_svd(v, sizes, u, change.mT)
    values = values + growth * unit
    # As in torch, the vectors that only complete a basis pass no gradient.
    all_u = torch.cat([u, all_u[..., rank:]], -1)
    all_vh = torch.cat([v.mT, all_vh[..., rank:, :]], -2)
    return _packed([all_u, values, all_vh], finite, genuine, tied, wanted)


def _tall_svd(u: Tensor, sizes: Tensor, v: Tensor, change: Tensor) -> tuple[Tensor, ...]:
    """The vectors after the change, the growth of the values, and whether any are tied."""
    (by_gap, tied), by_sum = _divisors(sizes, -1), _divisors(sizes, 1)[0]
    inner = u.mT @ change @ v
    left = right = torch.zeros_like(inner)
    # The longer vectors can also lean out of the space that they span.
    leans, is_zero = u.shape[-2] > u.shape[-1], _are_tied(sizes, torch.zeros_like(sizes))
    by_size = torch.where(is_zero, 0.0, 1 / sizes)[..., None, :]
    outer, lean = change @ v - u @ inner, torch.zeros_like(u)
    for _ in range(_ORDERS):
        rest = _beyond_linear(inner, sizes, left, right)
        left_stretch, right_stretch = -left.mT @ left / 2, -right.mT @ right / 2
        if leans:
            outside = outer + outer @ right
            rest, left_stretch = rest + lean.mT @ outside, left_stretch - lean.mT @ lean / 2
            lean = (outside - lean @ (rest + _linear(sizes, left, right))) * by_size
        half = (rest + _linear(sizes, left_stretch, right_stretch)) / 2
        together, apart = (half + half.mT) * by_gap, (half - half.mT) * by_sum
        left, right = left_stretch + together + apart, right_stretch + together - apart
    growth, u = _diagonal(_turned(inner, sizes, left, right)), u + u @ left
    if leans:
        growth = growth + (lean * (outer + outer @ right)).sum(-2)
        u, tied = u + lean, tied | is_zero.any(-1)
    return u, growth, v + v @ right, tied


def _change(x: Tensor) -> Tensor:
    return x - x.detach()


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _turned(change: Tensor, sizes: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`(1 + left).mT @ (D + change) @ (1 + right) - D`, where D has `sizes` on its diagonal."""
    return _linear(sizes, left, right) + _beyond_linear(change, sizes, left, right)


def _linear(sizes: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return left.mT * sizes[..., None, :] + sizes[..., None] * right


def _beyond_linear(change: Tensor, sizes: Tensor, left: Tensor, right: Tensor) -> Tensor:
    moved = change + change @ right
    return moved + left.mT @ (moved + sizes[..., None] * right)


def _in_range(finite: Tensor, dtype: torch.dtype, values: Tensor, *vectors: Tensor) -> list[Tensor]:
    """Where all fit the dtype, a unit for the values, and the results with zeros elsewhere."""
    genuine = finite & fits(values, dtype).all(-1)
    for each in vectors:
        genuine = genuine & each.isfinite().all(-1).all(-1)
    values = torch.where(genuine[..., None], values, 0.0)
    largest = torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)
    unit = torch.where(largest > 0, largest, 1.0)
    return [
        genuine,
        unit,
        values,
        *(torch.where(genuine[..., None, None], x, 0.0) for x in vectors),
    ]


def _are_tied(a: Tensor, b: Tensor) -> Tensor:
    """In units of the largest value. As `are_tied` in csrc/core/matrices.h."""
    return (a - b).abs() <= torch.finfo(a.dtype).eps * (64 * torch.maximum(a.abs(), b.abs()) + 8)


def _divisors(values: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """1 / (values[j] + sign * values[i]), or 0 where that is 1 / 0; and if any two are tied."""
    a, b = values[..., None, :], -sign * values[..., :, None]
    tied = _are_tied(a, b)
    return torch.where(tied, 0.0, 1 / (a - b)), tied.triu(1).any(-1).any(-1)


def _packed(
    parts: Sequence[Tensor], finite: Tensor, genuine: Tensor, tied: Tensor, wanted: int
) -> Outcome:
    row = torch.cat([part.flatten(finite.ndim) for part in parts], -1)
    event = ~genuine | tied if wanted else ~genuine
    codes = first_reason(event, OVERFLOW, (~finite, NONFINITE_INPUT), (genuine, DOMAIN))
    return Outcome(torch.where(genuine[..., None], row, 0.0), genuine, codes, ())
