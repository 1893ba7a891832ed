"""Eigenvalues and singular values, with each matrix's results packed into one row.

`decompose` gives the values, as torch's op does.
 The derivatives are those of small turns of the vectors that make a changed
matrix diagonal again, but for the entries between tied values, which no turn can remove. Change and
turns are zero in value, and each round makes one more order of derivatives right. What a later
round adds is a product of such zeros, so its rounding cannot reach a lower order.
ties.py adds what a loss that uses tied values needs beyond that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numguard._core.orders import ORDERS
from numguard.reasons import DOMAIN, NONFINITE_INPUT, OVERFLOW
from numguard.reference.outcome import Outcome, first_reason, fits

# Below this gap, in roundings of the larger value, torch's gradient can be off by 1%.
TIED_ROUNDINGS = 512


class Parts(NamedTuple):
    """Of a batch of decompositions, or of their gradients. Vectors are columns."""

    u: Tensor
    values: Tensor
    v: Tensor | None = None  # None for eigenvectors

    @property
    def is_symmetric(self) -> bool:
        return self.v is None

    @property
    def leans(self) -> bool:
        """Whether the matrices are not square, so that the longer vectors can leave their span."""
        return self.v is not None and self.v.shape[-2] != self.u.shape[-2]

    def vectors(self) -> list[Tensor]:
        return [self.u] if self.v is None else [self.u, self.v]

    def leading(self) -> tuple[Tensor, Tensor, Tensor]:
        """Without the vectors that only complete a basis."""
        rank = self.values.shape[-1]
        return self.u[..., :rank], self.values, self.vectors()[-1][..., :rank]

    def packed(self) -> Tensor:
        batch = self.values.shape[:-1]
        parts = [self.values, self.u] if self.v is None else [self.u, self.values, self.v.mT]
        return torch.cat([x.reshape(*batch, math.prod(x.shape[len(batch) :])) for x in parts], -1)


class Packing(NamedTuple):
    """The shapes of one matrix's results, in torch's order."""

    shapes: tuple[tuple[int, ...], ...]

    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def pieces(self, row: Tensor) -> list[Tensor]:
        return [
            each.reshape(row.shape[:-1] + form)
            for each, form in zip(row.split_with_sizes(self.sizes(), -1), self.shapes, strict=True)
        ]

    def parts(self, row: Tensor) -> Parts:
        x = self.pieces(row)
        return Parts(x[1], x[0]) if len(x) == 2 else Parts(x[0], x[1], x[2].mT)


Decompose = Callable[..., Sequence[Tensor]]


def eigh(
    matrices: Tensor, dtype: torch.dtype, upper: bool, decompose: Decompose, wanted: int
) -> Outcome:
    read = matrices.detach().triu() if upper else matrices.detach().tril()
    finite = read.isfinite().all(-1).all(-1)
    read = torch.where(finite[..., None, None], read, 0.0)
    values, vectors = decompose(read, "U" if upper else "L")
    genuine, unit, values, vectors = _in_range(finite, dtype, values, vectors)
    by_gap, tied = _divisors(values / unit, -1)
    change = _change(torch.where(matrices.isfinite() & genuine[..., None, None], matrices, 0.0))
    change = vectors.mT @ ((change + change.mT) / 2 / unit[..., None]) @ vectors
    sizes, turn = values / unit, torch.zeros_like(change)
    for _ in range(ORDERS):
        stretch = -turn.mT @ turn / 2
        left_over = _beyond_linear(change, sizes, turn, turn) + _linear(sizes, stretch, stretch)
        turn = stretch + left_over * by_gap
    values = values + diagonal(_turned(change, sizes, turn, turn)) * unit
    vectors = vectors + vectors @ turn
    return _packed(Parts(vectors, values), finite, genuine, tied, wanted)


def svd(matrices: Tensor, dtype: torch.dtype, decompose: Decompose, wanted: int) -> Outcome:
    finite = matrices.isfinite().all(-1).all(-1)
    tame = torch.where(finite[..., None, None], matrices.detach(), 0.0)
    all_u, values, all_vh = decompose(tame)
    genuine, unit, values, all_u, all_vh = _in_range(finite, dtype, values, all_u, all_vh)
    (rows, columns), rank = matrices.shape[-2:], values.shape[-1]
    u, v, sizes = all_u[..., :rank], all_vh.mT[..., :rank], values / unit
    change = _change(torch.where(genuine[..., None, None], matrices, 0.0)) / unit[..., None]
    if rows >= columns:
        u, growth, v, tied = _tall_svd(u, sizes, v, change)
    else:
        v, growth, u, tied = _tall_svd(v, sizes, u, change.mT)
    values = values + growth * unit
    parts = Parts(_completed(u, all_u[..., rank:]), values, _completed(v, all_vh.mT[..., rank:]))
    return _packed(parts, finite, genuine, tied, wanted)


def _completed(leading: Tensor, others: Tensor) -> Tensor:
    """With the vectors that complete a basis, which lean back as the leading ones lean out."""
    if others.shape[-1] == 0:
        return leading
    lean = _change(leading).mT @ others
    others = others - leading @ lean
    return torch.cat([leading, others + others @ lean.mT @ lean / 2], -1)


def _tall_svd(u: Tensor, sizes: Tensor, v: Tensor, change: Tensor) -> tuple[Tensor, ...]:
    """The vectors after the change, the growth of the values, and whether any are tied."""
    (by_gap, tied), by_sum = _divisors(sizes, -1), _divisors(sizes, 1)[0]
    inner = u.mT @ change @ v
    left = right = torch.zeros_like(inner)
    # The longer vectors can also lean out of the space that they span.
    leans, is_zero = u.shape[-2] > u.shape[-1], are_tied(sizes, torch.zeros_like(sizes))
    by_size = torch.where(is_zero, 0.0, 1 / sizes)[..., None, :]
    outer, lean = change @ v - u @ inner, torch.zeros_like(u)
    for _ in range(ORDERS):
        rest = _beyond_linear(inner, sizes, left, right)
        left_stretch, right_stretch = -left.mT @ left / 2, -right.mT @ right / 2
        if leans:
            outside = outer + outer @ right
            rest, left_stretch = rest + lean.mT @ outside, left_stretch - lean.mT @ lean / 2
            lean = (outside - lean @ (rest + _linear(sizes, left, right))) * by_size
        half = (rest + _linear(sizes, left_stretch, right_stretch)) / 2
        together, apart = (half + half.mT) * by_gap, (half - half.mT) * by_sum
        left, right = left_stretch + together + apart, right_stretch + together - apart
    growth, u = diagonal(_turned(inner, sizes, left, right)), u + u @ left
    if leans:
        growth = growth + (lean * (outer + outer @ right)).sum(-2)
        u, tied = u + lean, tied | is_zero.any(-1)
    return u, growth, v + v @ right, tied


def _change(x: Tensor) -> Tensor:
    return x - x.detach()


def diagonal(x: Tensor) -> Tensor:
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
    return [
        genuine,
        unit_of(values),
        values,
        *(torch.where(genuine[..., None, None], x, 0.0) for x in vectors),
    ]


def unit_of(values: Tensor) -> Tensor:
    largest = torch.nn.functional.pad(values.abs(), (0, 1)).amax(-1, keepdim=True)
    return torch.where(largest > 0, largest, 1.0)


def are_tied(a: Tensor, b: Tensor) -> Tensor:
    """In units of the largest value. As `are_tied` in csrc/core/matrices.h."""
    larger = torch.maximum(a.abs(), b.abs())
    return (a - b).abs() <= torch.finfo(a.dtype).eps * (TIED_ROUNDINGS * larger + 8)


def _divisors(values: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """1 / (values[j] + sign * values[i]), or 0 where that is 1 / 0; and if any two are tied."""
    a, b = values[..., None, :], -sign * values[..., :, None]
    tied = are_tied(a, b)
    return torch.where(tied, 0.0, 1 / (a - b)), tied.triu(1).any(-1).any(-1)


def _packed(parts: Parts, finite: Tensor, genuine: Tensor, tied: Tensor, wanted: int) -> Outcome:
    event = ~genuine | tied if wanted else ~genuine
    codes = first_reason(event, OVERFLOW, (~finite, NONFINITE_INPUT), (genuine, DOMAIN))
    return Outcome(torch.where(genuine[..., None], parts.packed(), 0.0), genuine, codes)
