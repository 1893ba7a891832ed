"""Checked indexing and the coordinate map."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

import numguard
from benchmarks.harness import Case, compiled, on_inputs
from numguard.typing import OnBadRead, OnBadWrite, Reduction


def _clamp_and_mask(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The usual guard by hand. It zeroes the values that are written, or those that were read."""

    def run(table: Tensor, index: Tensor, *source: Tensor) -> Tensor:
        fine = ((index >= 0) & (index < len(table))).reshape(-1, *[1] * (table.ndim - 1))
        index = index.clamp(0, len(table) - 1)
        return (
            op(table, index, where(fine, source[0], 0))
            if source
            else where(fine, op(table, index), 0)
        )

    return run


def _packed_lookup(coords: Tensor, queries: Tensor) -> Tensor:
    def pack(each: Tensor) -> Tensor:
        batch, x, y, z = each.unbind(-1)
        return z.long().add_(y, alpha=2**16).add_(x, alpha=2**32).add_(batch, alpha=2**48)

    keys, order = pack(coords).sort()
    wanted = pack(queries)
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return where(keys[places] == wanted, order[places], -1)


def neighbours(count: int, device: torch.device) -> Case:
    side = round((4 * count) ** (1 / 3))  # a quarter of the grid is occupied
    cells = torch.randperm(side**3, device=device)[:count]
    coords = torch.stack([0 * cells, cells // side**2, cells // side % side, cells % side], 1).int()
    steps = torch.arange(-1, 2, device=device)
    queries = coords[:, None] + torch.cartesian_prod(steps[1:2], steps, steps, steps).int()
    return Case(
        f"CoordinateMap, build {count // 10**6}M and look up 27 neighbours",
        lambda: numguard.CoordinateMap(coords).lookup(queries, "fill"),
        {"sort and searchsorted": lambda: _packed_lookup(coords, queries)},
        queries.nbytes * 3 // 2,
        {"sort and searchsorted": 3} if device.type == "cpu" else {},
    )


def cases(device: torch.device) -> Iterator[Case]:
    on_cpu = device.type == "cpu"
    # On the CPU, the default mode. On a GPU that one waits, which the unchecked op does not.
    read: OnBadRead = "raise" if on_cpu else "fill"
    write: OnBadWrite = "raise" if on_cpu else "drop"

    def draw(
        count: int,
        *row: int,
        writes: bool = False,
        dtype: torch.dtype = torch.float32,
        spread: int = 1,
    ) -> list[Tensor]:
        table, index = (
            torch.randn(count, *row, device=device).to(dtype),
            torch.randint(count * spread, (count,), device=device),
        )
        return [table, index, table.clone()] if writes else [table, index]

    def functions(ours: Any, plain: Any) -> dict[str, Any]:
        return {"numguard": ours, "unchecked": plain, "clamp and mask": _clamp_and_mask(plain)}

    def select(mode: OnBadRead = read) -> dict[str, Any]:
        found = functions(
            lambda x, i: numguard.safe_index_select(x, 0, i, on_bad=mode),
            lambda x, i: x.index_select(0, i),
        )
        return found | {"compile": compiled(found["clamp and mask"])}

    level: dict[str, float] = (
        {"unchecked": 0.9, "clamp and mask": 3} if on_cpu else {"unchecked": 0.95}
    )
    targets = level | {"unchecked": 2, "x[i]": 10} if on_cpu else level
    yield on_inputs(
        "safe_index_select, 200,000 rows of 32",
        select() | {"x[i]": lambda x, i: x[i]},
        partial(draw, 200_000, 32),
        targets,
    )
    for dtype in ("float16", "float64"):
        yield on_inputs(
            f"safe_index_select, 200,000 rows of 32, {dtype}",
            select(),
            partial(draw, 200_000, 32, dtype=getattr(torch, dtype)),
        )
    guarded = {name: function for name, function in select("fill").items() if name != "unchecked"}
    yield on_inputs(
        "safe_index_select, 200,000 rows of 32, half bad",
        guarded,
        partial(draw, 200_000, 32, spread=2),
    )
    yield on_inputs(
        "safe_index_select, 2M rows of 32", select(), partial(draw, 2_000_000, 32), level
    )

    def scatter(reduce: Reduction | None) -> dict[str, Any]:
        return functions(
            lambda x, i, s: numguard.safe_scatter_(x, 0, i, s, reduce=reduce, on_bad=write),
            lambda x, i, s: (
                x.scatter_(0, i, s) if reduce is None else x.scatter_reduce_(0, i, s, reduce)
            ),
        )

    add = functions(
        lambda x, i, s: numguard.safe_index_add_(x, 0, i, s, on_bad=write),
        lambda x, i, s: x.index_add_(0, i, s),
    )
    index = functions(partial(numguard.safe_index, on_bad=read), lambda x, i: x[i])
    gather = functions(
        lambda x, i: numguard.safe_gather(x, 0, i, on_bad=read), lambda x, i: x.gather(0, i)
    )
    eager = {name: function for name, function in select().items() if name != "compile"}
    small = {"unchecked": 0.65} if on_cpu else {}
    yield on_inputs("safe_index_select, 8 elements", eager, partial(draw, 8), small)
    if not on_cpu:
        for mode in ("defer", "raise"):
            name = f'safe_index_select, 3,125 rows of 32, on_bad="{mode}"'
            case = on_inputs(name, select(mode), partial(draw, 3125, 32))
            yield dataclasses.replace(case, fits_a_graph=mode == "defer")
    yield on_inputs("safe_index_select, 3,125 rows of 32", select(), partial(draw, 3125, 32), level)
    yield on_inputs("safe_index, 200,000 rows of 3", index, partial(draw, 200_000, 3), level)
    for rows in (3125, 200_000):
        yield on_inputs(
            f"safe_index_add_, {rows:,} rows of 32",
            add,
            partial(draw, rows, 32, writes=True),
            level,
        )

    for count in (100_000, 1_000_000, 10_000_000):
        yield on_inputs(f"safe_gather, {count:,} elements", gather, partial(draw, count), level)
        for reduce in (None, "sum", "amax", "mean") if count < 10**7 else ("sum",):
            yield on_inputs(
                f"safe_scatter_ {reduce or 'assign'}, {count:,} elements",
                scatter(reduce),
                partial(draw, count, writes=True),
                level,
            )
    pairs: dict[str, Any] = {
        "numguard": partial(numguard.safe_index, on_bad=read),
        "unchecked": lambda x, i, j: x[i, j],
    }
    yield on_inputs(
        "safe_index, 1M pairs",
        pairs,
        lambda: [
            torch.randn(1000, 1000, device=device),
            *torch.randint(1000, (2, 10**6), device=device),
        ],
        {"unchecked": level["unchecked"]},
    )
    yield neighbours(1_000_000, device)
