"""Matrices so small that numguard's own kernels factor them, with no wait for a GPU.

A reference starts from those kernels' factors too. Otherwise the sign of a vector, or a marginal
pivot, could differ between a result and its second derivative, or between eager code and `vmap`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core import gateway, registration
from numguard.reference import cholesky as cholesky_reference
from numguard.reference import systems
from numguard.reference.spectral import Packing, Parts

# As `SmallRules` in csrc/core/small/rules.h.
_LARGEST = {"inv": 4, "cholesky": 4, "eigh": 3, "svd": 3}


def is_small(rule: str, matrices: Tensor) -> bool:
    rows, columns = matrices.shape[-2:]
    return bool(rows == columns and 2 <= rows <= _LARGEST[rule])


def eigh(matrices: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    """As torch's, for detached matrices."""
    values, vectors = _factors("eigh", matrices.mT if triangle == "U" else matrices)
    return values, vectors


def svd(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, values, vh = _factors("svd", matrices)
    return u, values, vh


def cholesky(matrices: Tensor, upper: bool, max_jitter: float) -> tuple[Tensor, Tensor]:
    """The lower factors and the jitters, both infinite where there is none."""
    factors, jitter = _factors("cholesky", matrices.mT if upper else matrices, max_jitter)
    return factors, jitter


def is_lost(matrices: Tensor, inverses: Tensor) -> Tensor:
    """Which of those that torch has inverted the kernels find singular to working precision."""
    (own,) = _factors("inv", matrices.detach())
    return inverses.isfinite().all(-1).all(-1) & own.isinf().any(-1).any(-1)


def packing(rule: str, matrices: Tensor) -> Packing:
    size = matrices.shape[-1]
    vector, matrix = (size,), (size, size)
    if rule in ("inv", "cholesky"):
        return Packing((matrix,) if rule == "inv" else (matrix, ()))
    return Packing((matrix, vector, matrix) if rule == "svd" else (vector, matrix))


def _factors(rule: str, matrices: Tensor, max_jitter: float = 0.0) -> list[Tensor]:
    return packing(rule, matrices).pieces(_packed_factors(matrices, rule, max_jitter))


def _allocate(matrices: Tensor, rule: str, _: float) -> Tensor:
    count = sum(packing(rule, matrices).sizes())
    return matrices.new_empty(*matrices.shape[:-2], count)


def _factor(matrices: Tensor, rule: str, max_jitter: float) -> Tensor:
    listed = matrices.as_subclass(Tensor).reshape(-1, *matrices.shape[-2:]).resolve_neg()
    packed = gateway.call("small_factors", rule, listed, max_jitter)
    if packed is None:
        packed = _by_lapack(listed, rule, max_jitter).contiguous()
    return packed.reshape(*matrices.shape[:-2], packed.shape[-1])


def _by_lapack(matrices: Tensor, rule: str, max_jitter: float) -> Tensor:
    """On a device that has no kernels."""
    if rule == "inv":
        inverses = torch.linalg.inv_ex(matrices)[0]
        return inverses.flatten(1).masked_fill(
            systems.is_lost(matrices, inverses)[:, None], torch.inf
        )
    if rule == "cholesky":
        factors, jitter = cholesky_reference.mended(matrices, max_jitter)
        return torch.cat([factors.flatten(1), jitter[:, None]], 1)
    if rule == "eigh":
        values, vectors = torch.linalg.eigh(matrices)
        return Parts(vectors, values).packed()
    u, values, vh = torch.linalg.svd(matrices)
    return Parts(u, values, vh.mT).packed()


_packed_factors: Any = registration.define(
    "small_factors",
    "(Tensor matrices, str rule, float max_jitter) -> Tensor",
    _factor,
    _allocate,
    vmap=registration.as_a_batch(lambda: _packed_factors),
)
