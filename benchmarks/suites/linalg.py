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


def _with_sign_fixed(matrices: Tensor) -> Tensor:
    u, _, vh = linalg.svd(matrices)
    with torch.no_grad():
        signs = torch.ones_like(u[..., :1, :])
        signs[..., 0, 2] = (u @ vh).det().sign()
    return u * signs @ vh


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


# What the kernels for small matrices aim at, at 3 x 3, and the largest size that they take.
SMALL = {
    "safe_inv": (8, 4),
    "safe_solve": (8, 4),
    "safe_cholesky": (20, 4),
    "safe_svd": (20, 3),
    "safe_eigh": (20, 3),
}


def cases(device: torch.device) -> Iterator[Case]:
    def draw(count: int, batch: int, size: int, is_definite: bool = True) -> list[Tensor]:
        x = torch.randn(batch, size, size, device=device)
        matrices = x @ x.mT + torch.eye(size, device=device) if is_definite else x
        return [matrices, x[..., :1].clone()][:count]

    def case(op: str, functions: Any, batch: int, size: int, make: Any, aim: float) -> Case:
        found = on_inputs(
            f"{op}, {batch:,} of {size} x {size}, forward and backward",
            dict(zip(["numguard", "torch"], map(with_backward, functions), strict=True)),
            partial(needing_gradients, make),
            {"torch": aim},
        )
        found.fits_a_graph = False  # torch's own calls wait
        return found

    for op, (count, *functions) in OPS.items():
        aim, largest = SMALL[op]
        shapes: list[tuple[int, int, float]]
        shapes = [(10**6, 3, aim), (10**5, 3, aim), (24, 3, 1), (10**5, 2, 1)]
        shapes += [(10**5, 4, 1)] * (largest == 4)
        if op == "safe_eigh" and device.type == "cuda":
            shapes = [(10**4, 3, aim)]  # torch asks for 260 KB of workspace a matrix
        shapes.append((256, 64, 0.85))
        if device.type == "cuda":
            shapes.append((1, 1024, 0.85))  # hard to spread over a GPU
        for batch, size, target in shapes:
            yield case(op, functions, batch, size, partial(draw, count, batch, size), target)
    functions = [numguard.safe_nearest_rotation, _with_sign_fixed]
    for batch, aim in (10**6, 25), (10**5, 25), (24, 1):
        make = partial(draw, 1, batch, 3, is_definite=False)
        yield case("safe_nearest_rotation", functions, batch, 3, make, aim)
