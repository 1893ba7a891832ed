"""Bounds-checked reads and writes. Valid is `0 <= index < size`.

All take `padding_idx`, an index that is filled or dropped in every mode and is no event, and
`wrap_negative`, which gives negative indices Python's meaning. A mask has the index's shape.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments
from numguard._core.messages import dtype_name
from numguard.ops.index import moves
from numguard.ops.index.moves import GATHER, INDEX, INDEX_ADD, INDEX_SELECT, SCATTER
from numguard.ops.index.operands import Operands
from numguard.reference import index as reference

_REDUCTIONS = (None, "sum", "prod", "mean", "amax", "amin")
_OLDER_NAMES = {"add": "sum", "multiply": "prod"}  # those of `Tensor.scatter_`


def safe_index_select(
    input: Any,
    dim: int,
    index: Any,
    *,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: str = "raise",
    fill: Any = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.index_select`. `on_bad` is "raise", "warn", "fill", "clip" or "defer"."""
    if out is None and not is_dynamo_compiling():
        result = INDEX_SELECT.native(
            on_bad, return_mask, name, dim, wrap_negative, padding_idx, fill, input, index
        )
        if result is not None:
            return result
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    return Operands(INDEX_SELECT, *given, input, [index]).read(fill, out)


def safe_gather(
    input: Any,
    dim: int,
    index: Any,
    *,
    sparse_grad: bool = False,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: str = "raise",
    fill: Any = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.gather`. `on_bad` is "raise", "warn", "fill", "clip" or "defer"."""
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    if out is None and not sparse_grad and not is_dynamo_compiling():
        result = GATHER.native(*given, fill, input, index)
        if result is not None:
            return result
    return Operands(GATHER, *given, input, [index]).read(fill, out, sparse_grad)


def safe_index(
    input: Any,
    *indices: Any,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: str = "raise",
    fill: Any = 0.0,
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`input[i]` or `input[i, j, k]`, for integer indices that broadcast together."""
    given = on_bad, return_mask, name, 0, wrap_negative, padding_idx
    result = None if is_dynamo_compiling() else INDEX.native(*given, fill, input, *indices)
    return Operands(INDEX, *given, input, indices).read(fill, None) if result is None else result


def safe_index_add_(
    input: Any,
    dim: int,
    index: Any,
    source: Any,
    *,
    alpha: Any = 1,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: str = "raise",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`input.index_add_`. `on_bad` is "raise", "warn", "drop", "clip" or "defer"."""
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    if alpha == 1 and not is_dynamo_compiling():
        result = INDEX_ADD.native(*given, "sum", input, source, index)
        if result is not None:
            return result
    call = Operands(INDEX_ADD, *given, input, [index])
    slices = call.source("source", source)
    if alpha != 1:
        alpha = arguments.as_element(call.name, "alpha", alpha, slices.dtype)
        slices = slices * (bool(alpha) if slices.dtype is torch.bool else alpha)
    return call.write_(slices, "sum")


def safe_scatter_(
    input: Any,
    dim: int,
    index: Any,
    src: Any = None,
    reduce: str | None = None,
    *,
    include_self: bool = True,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: str = "raise",
    return_mask: bool = False,
    name: str | None = None,
    **spelled: Any,
) -> Any:
    """`input.scatter_`, or `scatter_reduce_` with "sum", "prod", "mean", "amax" or "amin".

    `src` may be a number, which is also spelled `value`. Returns `input`.
    """
    if spelled:
        (src,) = arguments.respell("safe_scatter_", spelled, value=src)
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    reduce = _OLDER_NAMES.get(reduce, reduce)  # type: ignore[arg-type]
    is_mean = reduce == "mean"
    is_plain = not is_mean or (type(input) is Tensor and input.is_floating_point())
    if include_self and is_plain and not is_dynamo_compiling():
        result = SCATTER.native(*given, "sum" if is_mean else reduce, input, src, index)
        if result is not None:
            if is_mean:
                _divide_by_counts(input, index, given[3:], on_bad, True, SCATTER.native)
            return result
    call = Operands(SCATTER, *given, input, [index])
    table = call.table
    if reduce not in _REDUCTIONS:
        raise ValueError(f"{call.name}: reduce must be one of {_REDUCTIONS}, not {reduce!r}")
    if (table.is_complex() and reduce in ("amax", "amin")) or (
        table.dtype is torch.bool and is_mean
    ):
        raise TypeError(f"{call.name}: input is {dtype_name(table.dtype)}, which has no {reduce}")
    identity = None if include_self or reduce is None else reference.identity(reduce, table.dtype)
    result = call.write_(call.source("src", src), "sum" if is_mean else reduce, identity)
    if is_mean:
        _divide_by_counts(table, call.indices[0], call.call.options[:3], on_bad, include_self)
    return result


def _divide_by_counts(
    table: Tensor, index: Tensor, rule: Any, on_bad: str, counts_self: bool, native: Any = None
) -> None:
    """The second half of a mean. `rule` is dim, wrap_negative and padding_idx."""
    # Integer counts, since a 16-bit float stops counting at 256 or 2048.
    dtype = torch.int32 if index.shape[rule[0]] < 2**31 - 1 else torch.int64
    counts = torch.full_like(table, counts_self, dtype=dtype)
    ones = counts.new_ones(()).expand(index.shape)
    mode = "clip" if on_bad == "clip" else "fill"
    if native is None or native(mode, False, ..., *rule, "sum", counts, ones, index) is None:
        how = moves.Addressing(rule[0] % table.ndim, True, rule[1], mode == "clip", rule[2])
        moves.write_(counts, [index], ones, how, "sum")
    counts = counts if counts_self else counts.clamp(min=1)
    if not (table.is_floating_point() or table.is_complex()):
        table.copy_(table.div(counts, rounding_mode="floor"))
    elif table.element_size() == 2:
        table.copy_(table.float() / counts)
    else:
        table.div_(counts)
