"""What a right answer costs where the plain op loses its digits: 16-bit sums, maps and ties."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import numguard
from benchmarks.harness import Case, on_inputs, with_backward
from benchmarks.suites.linalg import OPS
from numguard.typing import OnBadWrite


def cases(device: torch.device) -> Iterator[Case]:
    # On the CPU, the default mode. On a GPU that one waits, which the unchecked op does not.
    mode: OnBadWrite = "raise" if device.type == "cpu" else "drop"

    def terms(count: int, rows: int, *row: int) -> list[Tensor]:
        table, source = (torch.randn(n, *row, device=device).bfloat16() for n in (rows, count))
        return [table, torch.randint(rows, (count,), device=device), source]

    add = {
        "numguard": lambda x, i, s: numguard.safe_index_add_(x, 0, i, s, on_bad=mode),
        "unchecked": lambda x, i, s: x.index_add_(0, i, s),
    }
    scatter = {
        "numguard": lambda x, i, s: numguard.safe_scatter_(x, 0, i, s, "sum", on_bad=mode),
        "unchecked": lambda x, i, s: x.scatter_add_(0, i, s),
    }

    def summing(name: str, functions: dict[str, Any], *sizes: int) -> Case:
        case = on_inputs(name, functions, partial(terms, *sizes), {"unchecked": 0.8})
        return dataclasses.replace(case, bytes_moved=0)  # most of a large table is not touched

    for count, rows in (50_000, 100), (10_000, 1), (100_000, 100_000), (2000, 500_000):
        name = f"safe_index_add_, {count:,} rows of 64 into {rows:,}, bfloat16"
        yield summing(name, add, count, rows, 64)
    for op, functions in ("safe_index_add_", add), ("safe_scatter_ sum", scatter):
        for count in 10**6, 10**4:
            name = f"{op}, {count:,} elements into 1M, bfloat16"
            yield summing(name, functions, count, 10**6)

    def in_double(points: Tensor, pose: Tensor) -> Tensor:
        local = points.double() @ pose[:, :3].T + pose[:, 3]
        return (local[:, :2] / local[:, 2:]).float()

    yield on_inputs(
        "safe_project, 1M points, float64 pose",
        {
            "numguard": lambda x, pose: numguard.safe_project(x, pose=pose, keep_depth=False),
            "unguarded": in_double,
            "numguard in float32": lambda x, pose: numguard.safe_project(
                x, pose=pose.float(), keep_depth=False
            ),
        },
        lambda: [torch.rand(10**6, 3, device=device), torch.rand(3, 4, device=device).double()],
    )

    def rotations() -> list[Tensor]:
        quaternions = torch.randn(10**5, 4, device=device)
        return [numguard.safe_quaternion_to_matrix(quaternions).requires_grad_()]

    _, ours, theirs = OPS["safe_svd"]
    case = on_inputs(
        "safe_svd, 100,000 rotations, forward and backward",  # where torch's gradient is NaN
        {"numguard": with_backward(ours), "torch": with_backward(theirs)},
        rotations,
    )
    case.fits_a_graph = False  # torch's own calls wait
    yield case
