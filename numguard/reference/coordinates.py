"""Coordinate lookup by sorting."""

from __future__ import annotations

import torch
from torch import Tensor


def lookup(coordinates: Tensor, queries: Tensor) -> Tensor:
    """The lowest row of `(N, D)` coordinates that equals each of `(M, D)` queries, or -1."""
    count = len(coordinates)
    if count == 0 or len(queries) == 0:
        return torch.full((len(queries),), -1, device=queries.device)
    everything = torch.cat([coordinates.long(), queries.long()])
    groups = torch.unique(everything, dim=0, return_inverse=True)[1]
    rows = torch.arange(count, device=groups.device)
    lowest = torch.full_like(groups, -1).scatter_reduce(
        0, groups[:count], rows, "amin", include_self=False
    )
    return lowest[groups[count:]]
