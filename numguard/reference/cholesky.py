"""Cholesky factors, with the least jitter that each matrix of a batch needs."""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reasons import DOMAIN, NONFINITE_INPUT, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, first_reason
from numguard.reference.spectral import diagonal

BEYOND_REPAIR = -1.0  # in place of a jitter


def attempt(matrices: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """torch's factors, and which of them are sound."""
    factors, info = torch.linalg.cholesky_ex(matrices, upper=upper)
    # An infinity can pass for a positive pivot. Any bad entry ends up on the diagonal.
    return factors, (info == 0) & diagonal(factors.detach()).isfinite().all(-1)


def least_jitter(matrices: Tensor, upper: bool, max_jitter: float) -> Tensor:
    """For each matrix 0, what its diagonal must gain, or `BEYOND_REPAIR`. Waits for a device."""
    failing = ~attempt(matrices, upper)[1]
    jitter = matrices.new_zeros(failing.shape)
    if not failing.any():
        return jitter
    most = diagonal(matrices).amax(-1) * max_jitter
    jitter[failing] = _bisect(matrices[failing], upper, most[failing])
    # A batch of another size may take another algorithm, which rounds a marginal pivot otherwise.
    while (short := (jitter > 0) & ~attempt(_shifted(matrices, jitter), upper)[1]).any():
        more = torch.where(jitter < most, torch.minimum(jitter * 2, most), BEYOND_REPAIR)
        jitter = torch.where(short, more, jitter)
    return jitter


def cholesky(matrices: Tensor, jitter: Tensor, upper: bool, fill: float) -> Outcome:
    """`jitter` is from `least_jitter`, and is a constant to autograd."""
    filled = jitter == BEYOND_REPAIR
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    tame = torch.where(filled[..., None, None], identity, _shifted(matrices, jitter))
    factors = torch.linalg.cholesky_ex(tame, upper=upper)[0]
    # A subtraction hands on the factors and the incoming gradient in their own layouts, on which
    # the last bits of a product can depend. A filled matrix's factor is exactly the identity.
    marks = filled[..., None, None].to(factors.dtype)
    value = factors - marks * identity - torch.where(marks > 0, marks * -fill, 0)
    return _outcome(value, matrices, jitter, upper)


def mended(matrices: Tensor, max_jitter: float) -> tuple[Tensor, Tensor]:
    """The lower factors and the jitters, both infinite where there is none."""
    jitter = least_jitter(matrices, False, max_jitter)
    filled = jitter == BEYOND_REPAIR
    factors = attempt(_shifted(matrices, jitter), False)[0]
    return factors.masked_fill(filled[..., None, None], torch.inf), jitter.masked_fill(
        filled, torch.inf
    )


def from_factors(
    matrices: Tensor, lower: Tensor, jitter: Tensor, upper: bool, fill: float
) -> Outcome:
    """Gives derivatives to what `mended` or a kernel has found, without factoring it again.

    With L those factors, L L^T + change has the factor L C, where C is that of
    1 + L^-1 change L^-T. The change is 0 in value, so no rounding can make that fail.
    """
    kept = jitter.isfinite()[..., None, None]
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    lower = torch.where(kept, lower, identity)
    change = torch.where(kept & matrices.isfinite(), matrices, 0.0)
    change = (change - change.detach()).mT if upper else change - change.detach()
    for _ in range(2):
        change = torch.linalg.solve_triangular(lower, change, upper=False).mT
    lower = lower + lower @ (torch.linalg.cholesky_ex(identity + change)[0] - identity)
    value = torch.where(kept, lower.mT if upper else lower, fill)
    return _outcome(value, matrices, jitter.nan_to_num(posinf=BEYOND_REPAIR), upper)


def _outcome(value: Tensor, matrices: Tensor, jitter: Tensor, upper: bool) -> Outcome:
    given, filled = matrices.detach(), jitter == BEYOND_REPAIR
    read = (given.triu() if upper else given.tril()).flatten(-2)
    largest = read.gather(-1, read.abs().argmax(-1, keepdim=True)).squeeze(-1)
    codes = first_reason(
        jitter != 0, ZERO_DENOMINATOR, (~largest.isfinite(), NONFINITE_INPUT), (filled, DOMAIN)
    )
    return Outcome(value, jitter == 0, codes, (diagonal(given), largest, jitter))


def _bisect(matrices: Tensor, upper: bool, most: Tensor) -> Tensor:
    """The last of `most`, `most / 2`, `most / 4`, ... that works."""
    entries, limits = diagonal(matrices), torch.finfo(matrices.dtype)
    # Less than this is lost in rounding on every positive entry of the diagonal.
    smallest = torch.where(entries > 0, entries, limits.max).amin(-1)
    least = (smallest * limits.eps / 2).clamp(min=limits.tiny)

    def halved(times: Tensor) -> Tensor:
        return most * (-times / 2).floor().exp2() * (-times / 2).ceil().exp2()  # no underflow

    mendable = (most > 0) & attempt(_shifted(matrices, most), upper)[1]
    working = torch.zeros_like(most)
    too_many = torch.where(mendable, (most.log2() - least.log2()).floor().clamp(min=0), 0) + 1
    while (too_many - working > 1).any():
        middle = ((working + too_many) / 2).floor()
        works = attempt(_shifted(matrices, halved(middle)), upper)[1]
        working = torch.where(works, middle, working)
        too_many = torch.where(works, too_many, middle)
    return torch.where(mendable, halved(working), BEYOND_REPAIR)


def _shifted(matrices: Tensor, jitter: Tensor) -> Tensor:
    # Subtracting 0 keeps every bit of an entry, where adding it would lose the sign of a zero.
    amounts = torch.where(jitter > 0, -jitter, 0)[..., None].expand(matrices.shape[:-1])
    return matrices - torch.diag_embed(amounts)
