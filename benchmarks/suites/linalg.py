"""Inverses, systems and decompositions of healthy batches, beside torch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, linalg

import numguard
from benchmarks.harness import Case, needing_gradients, on_inputs, with_backward


def _nearest_rotation(svd: Callable[..., Any], matrices: Tensor) -> Tensor:
    u, _, vh = svd(matrices)
    return u @ vh


def _normal(eigh: Callable[..., Any], matrices: Tensor) -> Tensor:
    return eigh(matrices)[1][..., 0]


# Each op's number of inputs, numguard's version and torch's.
OPS: dict[str, tuple[int, Any, Any]] = {
    "safe_inv": (1, numguard.safe_inv, linalg.inv),
    "safe_solve": (2, numguard.safe_solve, linalg.solve),
    "safe_cholesky": (1, numguard.safe_cholesky, linalg.cholesky),
    "safe_svd": (
        1,
        partial(_nearest_rotation, numguard.safe_svd),
        partial(_nearest_rotation, linalg.svd),
    ),
    "safe_eigh": (1, partial(_normal, numguard.safe_eigh), partial(_normal, linalg.eigh)),
}


def cases(device: torch.device) -> Iterator[Case]:
    def draw(count: int, batch: int, size: int) -> list[Tensor]:
        x = torch.randn(batch, size, size, device=device)
        definite = x @ x.mT + torch.eye(size, device=device)
        return [definite, x[..., :1].clone()][:count]

    shapes = [(10**6, 3), (256, 64)]
    if device.type == "cuda":
        shapes.append((1, 1024))  # hard to spread over a GPU
    for op, (count, ours, theirs) in OPS.items():
        for batch, size in shapes:
            if op == "safe_eigh" and device.type == "cuda":
                batch = min(batch, 10**4)  # torch asks for 260 KB of workspace a matrix
            case = on_inputs(
                f"{op}, {batch:,} of {size} x {size}, forward and backward",
                {"numguard": with_backward(ours), "torch": with_backward(theirs)},
                partial(needing_gradients, partial(draw, count, batch, size)),
                {"torch": 0.85},
            )
            case.fits_a_graph = False  # torch's own calls wait
            yield case
