"""Derivatives of a decomposition at equal values.

Note [Ties]
torch's gradient between two vectors is a quotient by the gap between their values. At a tie it is
0 / 0. If the loss ignores those values, its limit is 0, and the ops themselves give that. But a
matrix root weighs each vector by its value, and then the limit is a slope of the user's function,
which the incoming gradient does not hold unless the values differ. So:

- Forward moves tied values apart by the root of epsilon, times their size. That balances the
  rounding in the quotient against the change to the result. Values at 0 have no size, and a
  whitening or a pseudo-inverse would notice any real move, so they part by far less than rounding.
- Backward asks of each matrix whether the loss has weighed tied vectors. If not, the op's own
  gradient stands, which is exact. If so, the quotient takes its place.
- A quotient is known only to within its rounding, which at 0 can be everything. But for a loss on
  one function of the matrix, the missing term also follows from the gradients of the two values.
  That estimate is taken where the quotient does not contradict it. It needs those gradients to
  differ, so forward also turns tied vectors a little off the axes.

An eigendecomposition is treated as an SVD whose two sets of vectors are one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from numguard.reference.spectral import TIED_ROUNDINGS, Parts, are_tied, diagonal, unit_of

_NOISE = 8  # roundings of a column of the incoming gradient, in the numerator of a quotient


class Untied(NamedTuple):
    """What forward has done to a batch. The masks have an entry for each pair of values."""

    parts: Parts
    unit: Tensor  # the largest value before the move, or 1
    turn: Tensor  # of the vectors, less the identity
    dropped: Tensor  # the op's own derivatives leave this pair out
    equal: Tensor  # and rounding hides which of the two is larger


def untie(parts: Parts, forward_mode: bool) -> Untied:
    """`parts` are detached. Forward mode cannot ask the loss, so values at 0 part like the rest."""
    u, values, v = parts.leading()
    eps, unit, count = torch.finfo(values.dtype).eps, unit_of(values), values.shape[-1]
    is_real = (u != 0).any(-2)[..., :1, None]  # and not the zeros of a bad matrix
    sizes, place = values / unit, torch.arange(count, device=values.device)
    side = (place - place[:, None]).sign()
    dropped = are_tied(*_pairs(sizes)) & (side != 0) & is_real
    # Rounding blurs a value by an epsilon of each one whose vector has entries in the same places.
    # So a diagonal matrix keeps its small values apart. The root allows for LAPACK's own rounding.
    overlap = ((u.abs().mT @ u.abs()) * (v.abs().mT @ v.abs())) ** 0.25
    blur = (overlap * sizes.abs()[..., None, :]).sum(-1) * eps
    a, b = _pairs(sizes)
    is_alike = (a - b).abs() <= TIED_ROUNDINGS * eps * torch.maximum(a.abs(), b.abs())
    equal = dropped & (is_alike | ((a - b).abs() <= 8 * sum(_pairs(blur))))

    # In a large cluster most pairs are far apart, so neighbours need less.
    members = equal.sum(-1).amax(-1, keepdim=True) + 1
    share = math.sqrt(eps) * (4 / members.to(values.dtype)).clamp(max=1).sqrt()
    order = slice(None) if parts.is_symmetric else place.flip(0)
    rising, beside = sizes[..., order], dropped[..., order, :][..., order].diagonal(1, -2, -1)
    moved = _parted(rising, beside, share, parts.leans, forward_mode)[..., order]
    largest = torch.finfo(values.dtype).max
    values = torch.where(
        is_real[..., 0] & (moved != sizes), (moved * unit).clamp(-largest, largest), values
    )
    # Uneven, so that no pattern in a loss cancels it.
    angles = side * (1 + (place * place[:, None] * 0.618034).frac()).to(values.dtype)
    turn = torch.where(equal, angles * (share / members.sqrt())[..., None], 0.0)
    turn = turn + turn @ turn / 2
    return Untied(turned(parts._replace(values=values), turn), unit, turn, dropped, equal)


def turned(parts: Parts, turn: Tensor) -> Parts:
    def of(vectors: Tensor) -> Tensor:
        change = vectors.narrow(-1, 0, turn.shape[-1]) @ turn
        return vectors + pad(change, (0, vectors.shape[-1] - turn.shape[-1]))

    return Parts(of(parts.u), parts.values, None if parts.v is None else of(parts.v))


def _parted(
    rising: Tensor, tied: Tensor, share: Tensor, counts_zero: bool, forward_mode: bool
) -> Tensor:
    """Sorted values, in units of the largest, of which those that are `tied` have moved apart."""
    eps = torch.finfo(rising.dtype).eps
    if counts_zero:
        tied = torch.cat([are_tied(rising[..., :1], rising[..., :1] * 0), tied], -1)
        rising = pad(rising, (1, 0))
    size = torch.maximum(rising[..., 1:].abs(), rising[..., :-1].abs())
    if forward_mode:
        lift = torch.where(tied & (size * TIED_ROUNDINGS < 8), share, 0.0)
    else:
        lift = (size == 0).to(size.dtype) * eps**2
    rising = _raised(rising, lift)[..., int(counts_zero) :]  # upwards, to keep a root real
    gap, step = rising.diff(), torch.maximum(rising[..., 1:].abs(), rising[..., :-1].abs()) * share
    tied = tied[..., int(counts_zero) :] | (gap * share <= TIED_ROUNDINGS * eps * step)
    # Other values give way, so that they keep their order and do not become a tie.
    gap = torch.where(tied, step, torch.minimum(gap, step / 2))
    both = _raised(rising, gap) - _raised(-rising.flip(-1), gap.flip(-1)).flip(-1)
    return both / 2  # which keeps their sum


def _raised(rising: Tensor, gaps: Tensor) -> Tensor:
    """Each value raised as little as gives neighbours at least these gaps."""
    place = torch.arange(rising.shape[-1], device=rising.device)
    is_above = place >= place[:, None]
    climb = (pad(gaps, (1, 0))[..., None, :] * (place > place[:, None])).cumsum(-1)
    return torch.where(is_above, rising[..., None] + climb, rising[..., :1, None]).amax(-2)


def missing_tangents(before: Tensor, untied: Untied, change: Tensor) -> Parts:
    """How much further a `change` of the matrices turns the vectors than the op itself says.

    `before` are the values as the op gave them.
    """
    parts, unit = untied.parts, untied.unit
    u, values, v = parts.leading()
    old, new, change = before / unit, values / unit, change / unit[..., None]
    inner = u.mT @ change @ v

    def gained(old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor]) -> Tensor:
        return _over(1, new[0] - new[1]) - _over(~are_tied(*old), old[0] - old[1])

    together = (inner + inner.mT) / 2 * gained(_pairs(old), _pairs(new))
    if parts.v is None:
        return Parts(u @ together, values * 0, None)
    apart = (inner - inner.mT) / 2 * gained(_pairs(old, -1), _pairs(new, -1))
    by_size = gained((old, old * 0), (new, new * 0))[..., None, :]

    def of(vectors: Tensor, own: Tensor, turn: Tensor, outside: Tensor) -> Tensor:
        if own.shape[-2] == own.shape[-1]:
            return own @ turn
        lean = outside * by_size
        return torch.cat([own @ turn + lean, -own @ (lean.mT @ vectors[..., own.shape[-1] :])], -1)

    return Parts(
        of(parts.u, u, together + apart, change @ v - u @ inner),
        values * 0,
        of(parts.v, v, together - apart, change.mT @ u - v @ inner.mT),
    )


class Pulled(NamedTuple):
    """The gradient of each matrix: `by_matrix` where the loss `weighs` ties, or else the op's."""

    weighs: Tensor
    by_matrix: Tensor
    by_values: Tensor  # for the op
    is_first_only: Tensor  # the next derivative would be wrong


def pull_back(untied: Untied, by: Parts, eps: float, keeps_graph: bool) -> Pulled:
    """`eps` is that of the dtype in which the loss has seen the results."""
    incoming, dropped = _Incoming(untied, by, eps, keeps_graph), untied.dropped
    is_pulled, is_distinct = incoming.noise > 0, dropped & ~untied.equal
    # torch's own quotient between near values has derivatives, so a graph keeps it.
    replaced = dropped if keeps_graph else dropped | incoming.is_near
    weighs = ((replaced & incoming.differ | is_distinct) & is_pulled).any(-1)
    is_first_only = (dropped & incoming.differ | is_distinct & is_pulled).any(-1)
    if untied.parts.leans:
        at_zero = are_tied(incoming.sizes, incoming.sizes * 0)
        at_zero = at_zero & (by.values != 0) & (incoming.pulls > 0)
        weighs, is_first_only = weighs | at_zero, is_first_only | at_zero
    by_values = by.values + _evened(by.values, untied.equal, eps)
    return Pulled(
        weighs.any(-1) | incoming.is_idle, incoming.by_matrix(), by_values, is_first_only.any(-1)
    )


class _Incoming:
    """The gradients of an untied batch, and what they say of the loss. Values are in units."""

    def __init__(self, untied: Untied, by: Parts, eps: float, keeps_graph: bool) -> None:
        self.untied, self.by, self.eps = untied, by, eps
        self.sizes, self.slopes = untied.parts.values / untied.unit, by.values * untied.unit
        self.gap, self.differ = torch.sub(*_pairs(self.sizes)), torch.ne(*_pairs(self.slopes))
        self.is_near = self.gap.abs() <= min(TIED_ROUNDINGS * eps, 2 * math.sqrt(eps))
        # How hard the loss pulls at each vector, and so how much rounding a numerator holds.
        pulls = [x.abs().amax(-2).narrow(-1, 0, self.sizes.shape[-1]) for x in by.vectors()]
        self.pulls = torch.stack(pulls).sum(0)
        self.noise = _NOISE * eps * torch.add(*_pairs(self.pulls))
        # The largest gradient among each value's ties. Since forward turned their vectors, a smooth
        # loss has no term above `most`. A larger one is of a loss with no gradient at the tie.
        own = self.slopes.abs()
        self.steepest = torch.where(untied.dropped, *_pairs(own)).amax(-1)
        members = untied.equal.sum(-1) + 1
        self.most = self.steepest * members / math.sqrt(torch.finfo(own.dtype).eps)
        # With no incoming gradient a graph serves to differentiate by that gradient. So the
        # result must be linear in it, and cannot depend on what the loss seems to be.
        self.is_idle = (by.packed() == 0).all(-1) & untied.dropped.any(-1).any(-1) & keeps_graph
        self.is_judged = ~self.is_idle[..., None, None]

    def by_matrix(self) -> Tensor:
        parts, rank = self.untied.parts, self.sizes.shape[-1]
        u, _, v = parts.leading()
        left, outside_u = _split(parts.u, self.by.u, rank)
        if parts.v is None or self.by.v is None:
            return u @ self._together(left) @ v.mT / self.untied.unit[..., None]
        right, outside_v = _split(parts.v, self.by.v, rank)
        apart = ((left - right) - (left - right).mT) / 2
        sums, most = torch.add(*_pairs(self.sizes)), torch.add(*_pairs(self.most))
        inner = self._together(left + right) + self._over_sizes(apart, sums, self.noise, most)
        found = u @ inner @ v.mT
        noise = 4 * _NOISE * self.eps * self.pulls
        by_column = [x[..., None, :] for x in (self.sizes, noise, self.most)]
        if outside_u is not None:
            found = found + self._over_sizes(outside_u, *by_column) @ v.mT
        if outside_v is not None:
            found = found + u @ self._over_sizes(outside_v, *by_column).mT
        return found / self.untied.unit[..., None]

    def _together(self, turns: Tensor) -> Tensor:
        """The symmetric part of the gradient, in the basis of the vectors."""
        skew, spread = (turns - turns.mT) / 2, torch.sub(*_pairs(diagonal(turns)))
        # For a loss on V f(w) V^T, `turns` and the gradient are one matrix times f and times f'.
        ratio = _over(torch.sub(*_pairs(self.slopes)), spread * (spread.abs() > self.noise))
        estimate = ratio * (turns + turns.mT) / 2
        # Where noise could swamp the quotient, that gets no benefit of the doubt.
        is_swamped = self.noise > 16 * self.gap.abs() * torch.add(*_pairs(self.steepest))
        doubt = torch.where(is_swamped, self.noise, self.noise / 8)
        agrees = self.is_near & ((skew - estimate * self.gap).abs() <= doubt) & self.is_judged
        term = torch.where(agrees, estimate, _over(skew, self.gap))
        is_blurred = self.gap.abs() <= 8 * torch.finfo(self.gap.dtype).eps
        has_none = ~self.differ | is_blurred & (term.abs() > torch.add(*_pairs(self.most)))
        has_none = self.untied.equal & torch.where(self.is_judged, has_none, is_blurred)
        term = torch.where(has_none, 0.0, term)
        return term + torch.diag_embed(self.slopes - diagonal(term))

    def _over_sizes(self, terms: Tensor, sizes: Tensor, noise: Tensor, most: Tensor) -> Tensor:
        """A quotient by singular values, which may be all but 0."""
        is_smooth = (terms.abs() > noise) & (terms.abs() <= most * sizes) & self.is_judged
        return _over(terms, sizes * (is_smooth | ~are_tied(sizes, sizes * 0)))


def _split(vectors: Tensor, by_vectors: Tensor, rank: int) -> tuple[Tensor, Tensor | None]:
    """The gradient of turns among the leading vectors, and of their leaning out of their span."""
    sizes = [rank, vectors.shape[-1] - rank]
    (own, rest), (by_own, by_rest) = vectors.split(sizes, -1), by_vectors.split(sizes, -1)
    within = own.mT @ by_own
    if own.shape[-2] == rank:
        return within, None
    return within, by_own - own @ within - rest @ (by_rest.mT @ own)


def _evened(by_values: Tensor, equal: Tensor, eps: float) -> Tensor:
    """What undoes the move in the gradient of a loss that treats equal values alike."""
    a, b = _pairs(by_values)
    is_alike = equal & ((a - b).abs() <= 16 * math.sqrt(eps) * (a + b).abs())
    return torch.where(is_alike, a - b, 0.0).sum(-1) / (is_alike.sum(-1) + 1)


def _pairs(x: Tensor, sign: int = 1) -> tuple[Tensor, Tensor]:
    """Entries j and i, at [i, j]."""
    return x[..., None, :], x[..., :, None] if sign > 0 else -x[..., :, None]


def _over(a: Tensor | int, b: Tensor) -> Tensor:
    """0 where `b` is."""
    return torch.where(b != 0, a / torch.where(b != 0, b, 1.0), 0.0)
