"""The rules of the ops that cut a tensor into pieces by offsets or lengths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._torch.for_ops import base_of
from numguard._torch.versions import NARROW_REPEATS, dtype_named
from numguard.tracing.asserts.demands import (
    INT_OR_LONG,
    Bounds,
    Condition,
    Demands,
    is_index_for,
)
from numguard.tracing.asserts.indices import INDEX, ROW

_MAX_MODE = 2
_IF_LENGTHS = "Offsets are running totals. If these are lengths, add them up with cumsum."
_GROUP_ALIGNMENT = 16  # bytes


def _places(offsets: Tensor) -> Tensor:
    return torch.arange(offsets.shape[-1], device=offsets.device)


def _steps(offsets: Tensor) -> Tensor:
    """From each offset's predecessor, and from 0 to the first."""
    return offsets.long().diff(prepend=torch.zeros_like(offsets[..., :1], dtype=torch.int64))


def _ascending(argument: str, offsets: Tensor, test: Callable[[Tensor], Tensor]) -> Condition:
    return Condition(argument, offsets, test, "offset {value}{at} is out of order", _IF_LENGTHS)


def _within(argument: str, offsets: Tensor, size: int, read: slice = slice(None)) -> Condition:
    def test(values: Tensor) -> Tensor:
        holds = torch.ones_like(values, dtype=torch.bool)
        holds[..., read] = ((values >= 0) & (values.long() <= size))[..., read]
        return holds

    text = "offset {value}{at} is outside the range from 0 to {size}"
    return Condition(argument, offsets, test, text, size=size)


def _starting_at_zero(argument: str, offsets: Tensor) -> Condition:
    text = "offset {value}{at} is the first, and is not 0"
    return Condition(argument, offsets, lambda x: (x == 0) | (_places(x) > 0), text)


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scales_gradient: bool = False,
    mode: int = 0,
    _is_sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
    **_: Any,
) -> Demands:
    bags = offsets.numel() - include_last_offset
    if table.ndim != 2 or offsets.ndim != 1 or indices.ndim not in (1, 2) or bags < 1:
        return ()
    if indices.dtype not in INT_OR_LONG and offsets.dtype not in INT_OR_LONG:
        return ()
    if indices.is_floating_point() or offsets.is_floating_point():
        return ()
    if not table.device == indices.device == offsets.device:
        return ()
    if weights is not None and weights.numel() != indices.numel():
        return ()

    def given_shape() -> Sequence[int]:
        # torch flattens a matrix that has a bag in each row.
        given = base_of(indices)
        is_whole = given.is_contiguous() and given.numel() == indices.numel()
        return given.shape if is_whole and given.shape[:-1] == (bags,) else indices.shape

    rows = Bounds("indices", indices, table.shape[0], ROW, RuntimeError, given_shape=given_shape)
    if table.is_cpu:
        # The CPU takes offsets in any order, and its fast path stops at the last one.
        is_fast = table.dtype is not torch.float64 and table.stride(1) == 1 and padding_idx < 0
        if include_last_offset and is_fast and mode != _MAX_MODE and indices.ndim == 1:
            rows.read = lambda: _places(indices) < offsets[-1]
        within = _within("offsets", offsets, indices.numel())
        return _starting_at_zero("offsets", offsets), within, rows

    # On CUDA the first bag starts at 0 and the last ends with the indices, whatever offsets say.
    def is_in_order(values: Tensor) -> Tensor:
        places = _places(values)
        return (_steps(values) >= 0) | (places < 2) | (places >= bags)

    within = _within("offsets", offsets, indices.numel(), slice(1, bags))
    return (within, _ascending("offsets", offsets, is_in_order), rows) if table.shape[1] else ()


def repeat_interleave(repeats: Tensor, output_size: int | None = None, **_: Any) -> Demands:
    dtypes = (*INT_OR_LONG, *(NARROW_REPEATS if repeats.is_cpu else ()))
    if repeats.ndim != 1 or repeats.dtype not in dtypes or repeats.numel() == 0:
        return ()
    signs = Condition("repeats", repeats, lambda x: x >= 0, "count {value}{at} is negative")
    if output_size is None:
        return (signs,)
    return signs, Condition(
        "repeats",
        repeats,
        lambda total: total == output_size,
        "the repeats add up to {value}, but output_size is {size}",
        "Pass their sum as output_size, or leave it out.",
        output_size,
        measure=Tensor.sum,
    )


def segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    unsafe: bool = False,
    **_: Any,
) -> Demands:
    cuts = lengths if offsets is None else offsets
    if cuts is None or not 1 <= cuts.ndim <= data.ndim or not is_index_for(data, cuts):
        return ()
    # CUDA reduces a vector with a library that takes a negative length for an empty segment.
    is_lenient = not data.is_cpu and data.ndim == 1 and reduce != "mean"
    if data.numel() == 0 or (is_lenient and (unsafe or offsets is not None)):
        return ()
    if offsets is None:
        return (Condition("lengths", cuts, lambda x: x >= 0, "length {value}{at} is negative"),)
    return (_ascending("offsets", cuts, lambda x: (_steps(x) >= 0) | (_places(x) == 0)),)


def compressed_tensor(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    shape: Sequence[int] | None = None,
    layout: torch.layout | None = None,
    **_: Any,
) -> Demands:
    """A CSR, CSC, BSR or BSC tensor's constructor reads them only when it is asked to check."""
    if not torch.sparse.check_sparse_tensor_invariants.is_enabled():
        return ()
    by_rows, size = layout in (torch.sparse_csr, torch.sparse_bsr), None
    if shape is not None:
        dim = offsets.ndim - 1 + by_rows
        has_blocks = layout in (torch.sparse_bsr, torch.sparse_bsc)
        size = shape[dim] // (values.shape[dim + 1] if has_blocks else 1)
    lines, stored = offsets.shape[-1] - 1, indices.shape[-1]
    return compressed_indices(by_rows, offsets, indices, lines, size, stored)


def compressed_indices(
    by_rows: bool, offsets: Tensor, indices: Tensor, lines: int, size: int | None, stored: int
) -> Demands:
    names = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
    if offsets.shape != (*indices.shape[:-1], lines + 1) or indices.shape[-1] != stored:
        return ()
    if not is_index_for(indices, offsets) or indices.dtype is not offsets.dtype:
        return ()

    def is_sorted(values: Tensor) -> Tensor:
        starts = values.new_zeros((*values.shape[:-1], stored + 1), dtype=torch.bool)
        starts.scatter_(-1, offsets.long().clamp(0, stored), True)
        return starts[..., :-1] | (_steps(values) > 0)

    return (
        _starting_at_zero(names[0], offsets),
        _ascending(names[0], offsets, lambda x: _steps(x) >= 0),
        Condition(
            names[0],
            offsets,
            lambda x: (x == stored) | (_places(x) < lines),
            "offset {value}{at} is the last, and is not the number of values, {size}",
            size=stored,
        ),
        Condition(names[1], indices, lambda x: x >= 0, "index {value}{at} is negative")
        if size is None
        else Bounds(names[1], indices, size, INDEX, RuntimeError, indices.ndim - 1 + by_rows),
        Condition(names[1], indices, is_sorted, "index {value}{at} is repeated or out of order"),
    )


def _group_ends(left: Tensor, right: Tensor, ends: Tensor | None) -> Demands:
    """Only the kernels of Hopper and Blackwell assert. Elsewhere torch slices, and takes any."""
    if ends is None or ends.ndim != 1 or not is_index_for(left, ends, (torch.int32,)):
        return ()
    if left.is_cpu or torch.cuda.get_device_capability(left.device)[0] not in (9, 10):
        return ()
    sizes = {(2, 3): left.shape[0], (3, 2): right.shape[1], (2, 2): left.shape[1]}
    size = sizes[left.ndim, right.ndim]
    if left.dtype is dtype_named("float4_e2m1fn_x2") and right.ndim == left.ndim:
        size *= 2  # an element holds two numbers
    return _ascending("offs", ends, lambda x: _steps(x) >= 0), _within("offs", ends, size)


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor | None = None, *_: Any) -> Demands:
    demands = _group_ends(left, right, ends) if left.dtype is torch.bfloat16 else ()
    if ends is None or not demands:
        return ()
    cuts_adjacent_elements = {
        (2, 3): left.stride(-1) != 1,
        (3, 2): True,  # those of the result
        (2, 2): left.stride(-1) == 1 or right.stride(-1) != 1,
    }
    if not cuts_adjacent_elements[left.ndim, right.ndim]:
        return demands
    multiple = _GROUP_ALIGNMENT // left.itemsize
    return *demands, Condition(
        "offs",
        ends,
        lambda x: (x % multiple == 0) | (_places(x) == len(x) - 1),
        f"offset {{value}}{{at}} is not a multiple of {multiple}",
        f"In this layout, pad each group to a multiple of {multiple}.",
    )


def _with_ends_at(place: int) -> Callable[..., Demands]:
    def rule(*args: Any) -> Demands:
        return _group_ends(args[0], args[1], args[place]) if place < len(args) else ()

    return rule


RULES: dict[str, Callable[..., Demands]] = {
    "_embedding_bag": embedding_bag,
    "_embedding_bag_forward_only": embedding_bag,
    "_grouped_mm": grouped_mm,
    "_scaled_grouped_mm": _with_ends_at(4),
    "_scaled_grouped_mm_v2": _with_ends_at(8),
    "_validate_compressed_sparse_indices": compressed_indices,
    "repeat_interleave.Tensor": repeat_interleave,
    "repeat_interleave.Tensor_out": repeat_interleave,
    "segment_reduce": segment_reduce,
    "sparse_compressed_tensor": compressed_tensor,
}
