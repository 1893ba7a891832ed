"""Checked reads and writes. No bad index ever reaches one of torch's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numguard._torch import for_ops as internals
from numguard.reasons import NONFINITE_INPUT, OUT_OF_BOUNDS
from numguard.reference.outcome import Outcome, Settings, first_reason

# torch's gather and scatter lack these dtypes, but can move their bits.
_AS_BITS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}
SHORT_FLOATS = (torch.float16, torch.bfloat16)
# A sum in which one side has 16 bits and the other 32. See Note [Wide sums] in csrc/core/index.h.
WIDE_SUM = "wide sum"
_WIDER = {**dict.fromkeys(SHORT_FLOATS, torch.float32), torch.complex32: torch.complex64}


class Addressing(NamedTuple):
    """How indices, all of one shape, choose places in a table from dimension `dim` on."""

    dim: int
    pointwise: bool  # as in gather, an element for each index; else as in index_select, a slice
    wrap: bool
    clip: bool
    padding: int | None

    def flat_shape(self, table: Tensor, indices: Sequence[Tensor]) -> tuple[int, ...]:
        """The shape of what is read, or of what is to be written."""
        if self.pointwise:
            return indices[0].shape
        shape, dim = tuple(table.shape), self.dim
        return (*shape[:dim], *indices[0].shape, *shape[dim + len(indices) :])


class Resolved(NamedTuple):
    place: Tensor  # row-major over the indexed dimensions, and never outside them
    moves: Tensor
    bad: Tensor


def resolve(
    indices: Sequence[Tensor],
    sizes: Sequence[int | Tensor],
    wrap: bool,
    clip: bool,
    padding: int | None,
) -> Resolved:
    place = torch.zeros_like(indices[0], dtype=torch.int64)
    moves, bad = place == 0, place != 0
    for index, size in zip(indices, sizes, strict=True):
        value = index.long()
        counted = torch.ones_like(moves) if padding is None else value != padding
        if wrap:
            value = torch.where(value < 0, value + size, value)
        inside = (value >= 0) & (value < size)
        nearest = torch.where(value > 0, torch.zeros_like(value) + size - 1, 0).clamp(min=0)
        place = place * size + torch.where(inside, value, nearest)
        moves = moves & counted if clip and size > 0 else moves & counted & inside
        bad = bad | (counted & ~inside)
    return Resolved(place, moves, bad)


def _flattened(
    table: Tensor, indices: Sequence[Tensor], how: Addressing
) -> tuple[Tensor, Resolved]:
    sizes = table.shape[how.dim : how.dim + len(indices)]
    found = resolve(indices, sizes, how.wrap, how.clip, how.padding)
    after = table.shape[how.dim + len(indices) :]
    return table.reshape(*table.shape[: how.dim], math.prod(sizes), *after), found


def _with_spare_slice(table: Tensor, dim: int) -> Tensor:
    return torch.cat([table, table.new_zeros(*table.shape[:dim], 1, *table.shape[dim + 1 :])], dim)


def read(table: Tensor, indices: Sequence[Tensor], how: Addressing, fill: Tensor) -> Tensor:
    if table.dtype in _AS_BITS:
        bits = _AS_BITS[table.dtype]
        return read(table.view(bits), indices, how, fill.view(bits)).view(table.dtype)
    if table.dtype in _WIDER and (table.requires_grad or internals.in_func_transform()):
        wide = _WIDER[table.dtype]  # for the sums of its gradient
        return read(table.to(wide), indices, how, fill.to(wide)).to(table.dtype)
    shape = how.flat_shape(table, indices)
    table, (place, moves, _) = _flattened(table, indices, how)
    if table.shape[how.dim] == 0:
        table, place = _with_spare_slice(table, how.dim), torch.zeros_like(place)
    if how.pointwise:
        return torch.where(moves, table.gather(how.dim, place), fill)
    slices = table.index_select(how.dim, place.reshape(-1)).reshape(shape)
    return torch.where(moves.reshape(moves.shape + (1,) * (table.ndim - how.dim - 1)), slices, fill)


def written(
    table: Tensor, indices: Sequence[Tensor], source: Tensor, how: Addressing, reduce: str | None
) -> Tensor:
    """A copy of the table after the write. What is dropped lands in a spare slice."""
    if table.dtype in _AS_BITS and (
        reduce is None or (reduce == "sum" and not table.is_floating_point())
    ):
        bits = _AS_BITS[table.dtype]
        return written(table.view(bits), indices, source.view(bits), how, reduce).view(table.dtype)
    if reduce == WIDE_SUM:
        return written(table.float(), indices, source.float(), how, "sum").to(table.dtype)
    if table.dtype in _WIDER and reduce is not None:  # an extreme's gradient counts its ties
        wide = _WIDER[table.dtype]
        return written(table.to(wide), indices, source.to(wide), how, reduce).to(table.dtype)
    if table.dtype is torch.bool and reduce in ("amax", "amin", "prod"):  # which CUDA lacks
        return written(table.byte(), indices, source.byte(), how, reduce).bool()
    if reduce == "prod" and internals.in_forward_ad():  # where torch's own gives zeros, silently
        raise NotImplementedError('safe_scatter_: reduce="prod" has no forward-mode derivative')
    flat, (place, moves, _) = _flattened(table, indices, how)
    size = flat.shape[how.dim]
    flat, place = _with_spare_slice(flat, how.dim), torch.where(moves, place, size)
    if not how.pointwise:
        slices = source.reshape(*flat.shape[: how.dim], place.numel(), *flat.shape[how.dim + 1 :])
        flat = flat.index_add(how.dim, place.reshape(-1), slices)
    elif reduce is None:
        flat = flat.scatter(how.dim, place, source)
    elif reduce == "sum":
        flat = flat.scatter_add(how.dim, place, source)
    elif reduce == "prod" and table.is_complex() and not table.is_cpu:  # which CUDA lacks
        flat = _multiplied(flat, how.dim, place, source)
    else:
        flat = flat.scatter_reduce(
            how.dim, place, torch.where(moves, source, source.new_zeros(())), reduce
        )
    return flat.narrow(how.dim, 0, size).reshape(table.shape)


def _multiplied(table: Tensor, dim: int, place: Tensor, source: Tensor) -> Tensor:
    """A scattered product, by a scan over the sorted places. The table ends in a spare slice."""
    place, order = place.movedim(dim, -1).sort(stable=True)
    table, products, reach = table.movedim(dim, -1), source.movedim(dim, -1).gather(-1, order), 1
    while reach < place.shape[-1]:
        is_same, later = place[..., reach:] == place[..., :-reach], products[..., reach:]
        joined = torch.where(is_same, later * products[..., :-reach], later)
        products, reach = torch.cat([products[..., :reach], joined], -1), reach * 2
    is_last = place != torch.cat([place[..., 1:], torch.full_like(place[..., :1], -1)], -1)
    place = torch.where(is_last, place, table.shape[-1] - 1)
    return table.scatter(-1, place, table.gather(-1, place) * products).movedim(-1, dim)


def read_sparsely(table: Tensor, index: Tensor, how: Addressing, fill: Tensor) -> Tensor:
    """`read` through torch's gather with a sparse gradient."""
    place, moves, _ = resolve([index], [table.shape[how.dim]], how.wrap, how.clip, how.padding)
    value = table.gather(how.dim, place, sparse_grad=True)
    if table.dtype in _WIDER and internals.is_plain_eager() and value.grad_fn is not None:
        # Whoever took the gradient next would add up its repeated places in 16 bits.
        wide, dtype = _WIDER[table.dtype], table.dtype
        value.grad_fn.register_hook(
            lambda found, _: (found[0].to(wide).coalesce().to(dtype), *found[1:])
        )
    return torch.where(moves, value, fill)


def to_index(x: Tensor, size: Tensor, settings: Settings) -> Outcome:
    """An infinite size means anything that fits an int64."""
    cell = x.floor()
    lowest = torch.where(size == math.inf, -(2.0**63), 0.0)
    genuine = (cell >= lowest) & (cell < size) & (cell < 2.0**63)
    other = (
        torch.where(cell > 0, size - 1, 0.0).long() if settings.saturates else int(settings.fill)
    )
    value = torch.where(genuine, torch.where(genuine, cell, 0.0).long(), other)
    codes = first_reason(~genuine, OUT_OF_BOUNDS, (~x.isfinite(), NONFINITE_INPUT))
    return Outcome(value, genuine, codes, (x, size))


def identity(reduce: str, dtype: torch.dtype) -> float:
    """What a reduction starts from when it leaves out the table's own element."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    if dtype is torch.bool:
        return reduce == "amin"
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min
