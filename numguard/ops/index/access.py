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
from numguard._torch.versions import public_op
from numguard.ops.index import moves
from numguard.ops.index.moves import GATHER, INDEX, INDEX_ADD, INDEX_SELECT, SCATTER
from numguard.ops.index.operands import Operands
from numguard.reference import index as reference
from numguard.typing import (
    MaybeMasked,
    OnBadRead,
    OnBadWrite,
    Reduction,
    Values,
)

_REDUCTIONS = (None, "sum", "prod", "mean", "amax", "amin")
_OLDER_NAMES: dict[Any, Reduction | None] = {
    "add": "sum",
    "multiply": "prod",
}  # those of `Tensor.scatter_`


@public_op
def safe_index_select(
    input: Values,
    dim: int,
    index: Values,
    *,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: OnBadRead = "raise",
    fill: Any = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.index_select`, where a bad index is a Python error and not a device-side assert.

    Args:
        input: the table, of any shape and dtype.
        dim: the dimension to index.
        index: integers, `(k,)`.
        padding_idx: an index that is filled or dropped in every mode, and is not counted.
        wrap_negative: count a negative index from the end. By default it is bad.
        on_bad: `"raise"` raises `IndexOutOfBoundsError`. `"fill"` gives `fill` and counts, and
            `"warn"` also warns. `"clip"` uses the nearer end. `"defer"` fills without waiting for a
            GPU, and `raise_deferred()` raises.
        fill: what a bad index or padding reads.
        return_mask: also return a bool for each index, false where it was bad or padding.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        `input` with `k` slices along `dim`; with `return_mask`, `(slices, mask)`.

    Example:
        >>> safe_index_select(torch.tensor([5.0, 6.0]), 0, torch.tensor([1, 2]), on_bad="fill")
        tensor([6., 0.])
    """
    if out is None and not is_dynamo_compiling():
        result = INDEX_SELECT.native(
            on_bad, return_mask, name, dim, wrap_negative, padding_idx, fill, input, index
        )
        if result is not None:
            return result
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    return Operands(INDEX_SELECT, *given, input, [index]).read(fill, out)


@public_op
def safe_gather(
    input: Values,
    dim: int,
    index: Values,
    *,
    sparse_grad: bool = False,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: OnBadRead = "raise",
    fill: Any = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.gather`, where a bad index is a Python error and not a device-side assert.

    Args:
        input: the table, of any shape and dtype.
        dim: the dimension to index.
        index: integers, with as many dimensions as `input`.
        sparse_grad: give `input` a sparse gradient, as in torch.
        padding_idx: an index that is filled or dropped in every mode, and is not counted.
        wrap_negative: count a negative index from the end. By default it is bad.
        on_bad: `"raise"` raises `IndexOutOfBoundsError`. `"fill"` gives `fill` and counts, and
            `"warn"` also warns. `"clip"` uses the nearer end. `"defer"` fills without waiting for a
            GPU, and `raise_deferred()` raises.
        fill: what a bad index or padding reads.
        return_mask: also return a bool for each index, false where it was bad or padding.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The elements, shaped as `index`; with `return_mask`, `(elements, mask)`.

    Example:
        >>> safe_gather(torch.tensor([[5.0, 6.0]]), 1, torch.tensor([[1, -100]]), padding_idx=-100)
        tensor([[6., 0.]])
    """
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    if out is None and not sparse_grad and not is_dynamo_compiling():
        result = GATHER.native(*given, fill, input, index)
        if result is not None:
            return result
    return Operands(GATHER, *given, input, [index]).read(fill, out, sparse_grad)


@public_op
def safe_index(
    input: Values,
    *indices: Values,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: OnBadRead = "raise",
    fill: Any = 0.0,
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """`input[i]` or `input[i, j, k]`, where a bad or negative index is a Python error.

    Args:
        input: the table, of any shape and dtype.
        indices: integers that broadcast together, one for each leading dimension.
        padding_idx: an index that is filled or dropped in every mode, and is not counted.
        wrap_negative: count a negative index from the end. By default it is bad.
        on_bad: `"raise"` raises `IndexOutOfBoundsError`. `"fill"` gives `fill` and counts, and
            `"warn"` also warns. `"clip"` uses the nearer end. `"defer"` fills without waiting for a
            GPU, and `raise_deferred()` raises.
        fill: what a bad index or padding reads.
        return_mask: also return a bool for each index, false where it was bad or padding.
        name: a label for the counts in `events()` and for messages.

    Returns:
        The common shape of the indices, followed by the remaining dimensions of `input`; with
        `return_mask`, `(values, mask)`.

    Example:
        >>> safe_index(torch.tensor([5.0, 6.0]), torch.tensor([0, -1]), padding_idx=-1)
        tensor([5., 0.])
    """
    given = on_bad, return_mask, name, 0, wrap_negative, padding_idx
    result = None if is_dynamo_compiling() else INDEX.native(*given, fill, input, *indices)
    return Operands(INDEX, *given, input, indices).read(fill, None) if result is None else result


@public_op
def safe_index_add_(
    input: Values,
    dim: int,
    index: Values,
    source: Values,
    *,
    alpha: Any = 1,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: OnBadWrite = "raise",
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """`input.index_add_`, where a bad index is a Python error and writes nothing.

    Args:
        input: the table, which is changed in place.
        dim: the dimension to index.
        index: integers, `(k,)`.
        source: shaped as `input`, but with `k` slices along `dim`.
        alpha: a factor for `source`.
        padding_idx: an index that is filled or dropped in every mode, and is not counted.
        wrap_negative: count a negative index from the end. By default it is bad.
        on_bad: `"raise"` raises `IndexOutOfBoundsError` before it writes. `"drop"` leaves that
            write out and counts, and `"warn"` also warns. `"clip"` uses the nearer end. `"defer"`
            drops without waiting for a GPU, and `raise_deferred()` raises.
        return_mask: also return a bool for each index, false where it was bad or padding.
        name: a label for the counts in `events()` and for messages.

    Returns:
        `input`; with `return_mask`, `(input, mask)`.

    Example:
        >>> index = torch.tensor([1, 1, 7])
        >>> safe_index_add_(torch.zeros(2), 0, index, torch.ones(3), on_bad="drop")
        tensor([0., 2.])
    """
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    if alpha == 1 and not is_dynamo_compiling():
        result = INDEX_ADD.native(*given, "sum", input, source, index)
        if result is not None:
            return result
    call = Operands(INDEX_ADD, *given, input, [index], source)
    slices = call.source("source")
    if alpha == 1:
        return call.write_(slices, "sum")
    alpha = arguments.as_element(call.name, "alpha", alpha, slices.dtype)
    if slices.dtype not in reference.SHORT_FLOATS or alpha == -1:
        return call.write_(slices * (bool(alpha) if slices.dtype is torch.bool else alpha), "sum")
    # In 16 bits each product would round or underflow. So widen the smaller of the two sides.
    if slices.numel() <= call.table.numel():
        return call.write_(slices.float().mul_(alpha), "sum")
    sums = torch.zeros_like(call.table, dtype=torch.float32)
    result = call.write_(slices, "sum", twin=sums)
    call.table.copy_(sums.mul_(alpha).add_(call.table))
    return result


@public_op
def safe_scatter_(
    input: Values,
    dim: int,
    index: Values,
    src: Values | None = None,
    reduce: Reduction | None = None,
    *,
    include_self: bool = True,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: OnBadWrite = "raise",
    return_mask: bool = False,
    name: str | None = None,
    **spelled: Any,
) -> MaybeMasked:
    """`input.scatter_` or `scatter_reduce_`, where a bad index is a Python error.

    Args:
        input: the table, which is changed in place.
        dim: the dimension to index.
        index: integers, with as many dimensions as `input`.
        src: the values, at least as large as `index`; or a number, also spelled `value`.
        reduce: `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`. None assigns.
        include_self: whether the table's own value joins the reduction.
        padding_idx: an index that is filled or dropped in every mode, and is not counted.
        wrap_negative: count a negative index from the end. By default it is bad.
        on_bad: `"raise"` raises `IndexOutOfBoundsError` before it writes. `"drop"` leaves that
            write out and counts, and `"warn"` also warns. `"clip"` uses the nearer end. `"defer"`
            drops without waiting for a GPU, and `raise_deferred()` raises.
        return_mask: also return a bool for each index, false where it was bad or padding.
        name: a label for the counts in `events()` and for messages.

    Returns:
        `input`; with `return_mask`, `(input, mask)`.

    Example:
        >>> depths, pixels = torch.tensor([3.0, 2.0, 1.0]), torch.tensor([0, 0, 9])
        >>> safe_scatter_(torch.full((2,), 10.0), 0, pixels, depths, "amin", on_bad="drop")
        tensor([ 2., 10.])
    """
    if spelled:
        (src,) = arguments.respell("safe_scatter_", spelled, value=src)
    given = on_bad, return_mask, name, dim, wrap_negative, padding_idx
    reduce = _OLDER_NAMES.get(reduce, reduce)
    is_mean = reduce == "mean"
    is_plain = not is_mean or (
        type(input) is Tensor and input.dtype in (torch.float32, torch.float64)
    )
    if include_self and is_plain and not is_dynamo_compiling():
        result = SCATTER.native(*given, "sum" if is_mean else reduce, input, src, index)
        if result is not None:
            if is_mean:
                _divide_by_counts(input, index, given[3:], on_bad, True, SCATTER.native)
            return result
    call = Operands(SCATTER, *given, input, [index], src)
    table = call.table
    arguments.as_choice(call.name, "reduce", reduce, _REDUCTIONS)
    if (table.is_complex() and reduce in ("amax", "amin")) or (
        table.dtype is torch.bool and is_mean
    ):
        raise TypeError(f"{call.name}: input is {dtype_name(table.dtype)}, which has no {reduce}")
    identity = None if include_self or reduce is None else reference.identity(reduce, table.dtype)
    if not is_mean:
        return call.write_(call.source("src"), reduce, identity)
    twin = table.float() if table.dtype in reference.SHORT_FLOATS else None
    result = call.write_(call.source("src"), "sum", identity, twin)
    rule = call.call.options[:3]
    _divide_by_counts(table if twin is None else twin, call.indices[0], rule, on_bad, include_self)
    if twin is not None:
        table.copy_(twin)
    return result


def _divide_by_counts(
    table: Any, index: Any, rule: Any, on_bad: str, counts_self: bool, native: Any = None
) -> None:
    """The second half of a mean. `rule` is dim, wrap_negative and padding_idx."""
    # Integer counts, since a float stops counting at 2^24.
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
    else:
        table.div_(counts)
