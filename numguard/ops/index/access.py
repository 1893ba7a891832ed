"""Bounds-checked reads and writes. Valid is `0 <= index < size`.

All take `padding_idx`, an index that is filled or dropped in every mode and is no event, and
`wrap_negative`, which gives negative indices Python's meaning. A mask has the index's shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.policy import choose
from numguard._torch import for_ops as internals
from numguard.ledger import Policy
from numguard.ops.finite import leaves
from numguard.ops.finite.report import dtype_name
from numguard.ops.index import moves
from numguard.reference.index import Addressing

READ_MODES = ("raise", "warn", "fill", "clip")
_WRITE_MODES = ("raise", "warn", "drop", "clip")
_REDUCTIONS = (None, "sum", "mean", "amax", "amin")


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
) -> Any:
    """`torch.index_select`. `on_bad` is "raise", "warn", "fill" or "clip"."""
    call = _Call(
        "safe_index_select",
        READ_MODES,
        on_bad,
        name,
        input,
        dim,
        (index,),
        False,
        wrap_negative,
        padding_idx,
    )
    call.require_vector()
    return call.read(fill, return_mask)


def safe_gather(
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
) -> Any:
    """`torch.gather`. `on_bad` is "raise", "warn", "fill" or "clip"."""
    call = _Call(
        "safe_gather",
        READ_MODES,
        on_bad,
        name,
        input,
        dim,
        (index,),
        True,
        wrap_negative,
        padding_idx,
    )
    call.require_pointwise()
    return call.read(fill, return_mask)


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
    call = _Call(
        "safe_index", READ_MODES, on_bad, name, input, 0, indices, False, wrap_negative, padding_idx
    )
    if not 0 < len(indices) <= call.input.ndim:
        raise ValueError(
            f"safe_index: a {call.input.ndim}-dim input cannot take {len(indices)} indices"
        )
    return call.read(fill, return_mask)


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
    """`input.index_add_`. `on_bad` is "raise", "warn", "drop" or "clip". Returns `input`."""
    call = _Call(
        "safe_index_add_",
        _WRITE_MODES,
        on_bad,
        name,
        input,
        dim,
        (index,),
        False,
        wrap_negative,
        padding_idx,
    )
    call.require_vector()
    slices, shape = call.source("source", source), call.how.flat_shape(call.table, call.indices)
    if slices.shape != shape:
        raise ValueError(
            f"{call.op}: source must have shape {shape}, a slice of input for each index, not "
            f"{tuple(slices.shape)}"
        )
    scaled = slices if alpha == 1 else slices * as_element(call.op, "alpha", alpha, slices.dtype)
    return call.write_(input, scaled, "sum", return_mask)


def safe_scatter_(
    input: Any,
    dim: int,
    index: Any,
    src: Any,
    *,
    reduce: str | None = None,
    padding_idx: int | None = None,
    wrap_negative: bool = False,
    on_bad: str = "raise",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`input.scatter_`, or `scatter_reduce_` with "sum", "mean", "amax" or "amin"."""
    call = _Call(
        "safe_scatter_",
        _WRITE_MODES,
        on_bad,
        name,
        input,
        dim,
        (index,),
        True,
        wrap_negative,
        padding_idx,
    )
    call.require_pointwise()
    table, shape = call.table, call.indices[0].shape
    if reduce not in _REDUCTIONS:
        raise ValueError(f"{call.op}: reduce must be one of {_REDUCTIONS}, not {reduce!r}")
    if (table.is_complex() and reduce in ("amax", "amin")) or (
        table.dtype is torch.bool and reduce == "mean"
    ):
        raise TypeError(f"{call.op}: input is {dtype_name(table.dtype)}, which has no {reduce}")
    if isinstance(src, (int, float, complex)):
        number = as_element(call.op, "src", src, table.dtype)
        values = torch.full((), number, dtype=table.dtype, device=table.device).expand(shape)
    else:
        values = call.source("src", src)
    if values.shape != shape:
        if values.ndim != len(shape) or any(
            have < need for have, need in zip(values.shape, shape, strict=True)
        ):
            raise ValueError(
                f"{call.op}: src {tuple(values.shape)} does not cover index {tuple(shape)}"
            )
        values = values[tuple(slice(size) for size in shape)]
    result = call.write_(
        input, values, "sum" if reduce == "mean" else reduce or "assign", return_mask
    )
    if reduce == "mean":
        _divide_by_counts(table, call.indices, call.how)
    return result


def as_element(op: str, argument: str, value: Any, dtype: torch.dtype) -> Any:
    """A number that `dtype` can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"{op}: {argument} must be a number, not {type(value).__name__}")
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif dtype.is_floating_point or dtype.is_complex:
        fits = value == 0 or abs(value) == math.inf or not abs(value) > torch.finfo(dtype).max
    else:
        lowest, highest = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fits = lowest <= value <= highest and value == int(value)
        value = int(value) if fits else value
    if not fits:
        raise ValueError(f"{op}: {argument}={value} is not a value of {dtype_name(dtype)}")
    return value


class _Call:
    """The arguments that all five ops share, checked, with 0-dim tensors given one dimension."""

    def __init__(
        self,
        op: str,
        modes: tuple[str, ...],
        on_bad: str,
        name: str | None,
        input: Any,
        dim: int,
        indices: Sequence[Any],
        pointwise: bool,
        wrap: bool,
        padding: int | None,
    ) -> None:
        self.op, self.policy = op, choose(op, on_bad, name, modes)
        self.numpy = not isinstance(input, Tensor) and arguments.wants_numpy(input, *indices)
        self.input = arguments.as_tensor(op, "input", input)
        self.table = table = self.input if self.input.ndim else self.input[None]
        dim = arguments.as_dim(op, dim, table.ndim)
        self.indices = [self._index(index) for index in indices]
        if len(indices) > 1:
            self._broadcast_indices()
        self.index_shape = self.indices[0].shape if indices else ()
        padding = None if padding is None else arguments.as_int(op, "padding_idx", padding)
        self.how = Addressing(dim, pointwise, bool(wrap), on_bad == "clip", padding)
        if on_bad == "clip" and 0 in table.shape[dim : dim + len(indices)]:  # nothing to clip to
            self.policy = Policy(op, self.policy.label, "raise")

    def _index(self, value: Any) -> Tensor:
        if type(value) is Tensor and value.is_cpu and self.table.is_cpu:
            return arguments.as_integers(self.op, "index", value)
        if type(value) is int:
            return torch.full(
                (), arguments.as_int(self.op, "index", value), device=self.table.device
            )
        index = arguments.as_integers(self.op, "index", value)
        if isinstance(value, (list, tuple, range)):
            return index.to(self.table.device, non_blocking=True)
        arguments.require_same_device(self.op, input=self.table, index=index)
        return index

    def _broadcast_indices(self) -> None:
        shape: Any = ()
        for index in self.indices:
            if (shape := arguments.broadcast(shape, index.shape)) is None:
                shapes = ", ".join(str(tuple(each.shape)) for each in self.indices)
                raise ValueError(f"{self.op}: indices of shapes {shapes} do not broadcast")
        self.indices = [
            each if each.shape == shape else each.expand(shape) for each in self.indices
        ]

    def require_vector(self) -> None:
        if len(self.index_shape) > 1:
            raise ValueError(
                f"{self.op}: index must have one dimension, not shape {tuple(self.index_shape)}"
            )
        if not self.index_shape:
            self.indices = [self.indices[0][None]]

    def require_pointwise(self) -> None:
        if not self.index_shape:
            self.indices = [self.indices[0][None]]
        shape, limit = self.indices[0].shape, self.table.shape
        if len(shape) != len(limit) or any(
            size > limit[k] for k, size in enumerate(shape) if k != self.how.dim
        ):
            raise ValueError(
                f"{self.op}: index {tuple(shape)} must have as many dimensions as input "
                f"{tuple(limit)}, "
                f"and be no larger except in dim {self.how.dim}"
            )

    def source(self, argument: str, value: Any) -> Tensor:
        source = arguments.as_tensor(self.op, argument, value)
        arguments.require_same_device(self.op, input=self.table, **{argument: source})
        if source.dtype is not self.table.dtype:
            raise TypeError(
                f"{self.op}: input is {dtype_name(self.table.dtype)}, but {argument} is "
                f"{dtype_name(source.dtype)}"
            )
        return source if source.ndim else source[None]

    def read(self, fill: Any, with_mask: bool) -> Any:
        fill = (
            0
            if type(fill) is float and fill == 0
            else as_element(self.op, "fill", fill, self.table.dtype)
        )
        value, mask = moves.read(self.table, self.indices, self.how, fill, self.policy, with_mask)
        if not self.index_shape or not self.input.ndim:
            mask = None if mask is None else mask.reshape(self.index_shape)
            if self.how.pointwise or (not self.input.ndim and value.numel() == 1):
                value = value.reshape(self.index_shape if self.how.pointwise else ())
        return arguments.deliver(value, mask, self.numpy)

    def write_(self, original: Any, source: Tensor, reduce: str, with_mask: bool) -> Any:
        table, eager = self.table, internals.is_plain_eager()
        if eager or not isinstance(original, Tensor):
            leaves.require_writable(original, f"{self.op}: input")
        if eager and not (type(table) is Tensor and table.is_contiguous()):
            leaves.require_distinct_elements(table, f"{self.op}: input")
        if source.requires_grad and torch.is_grad_enabled() and not isinstance(original, Tensor):
            raise TypeError(
                f"{self.op}: input is an array, so it cannot take a source that requires grad"
            )
        _, mask = moves.write_(
            table, self.indices, source, self.how, reduce, self.policy, with_mask
        )
        if mask is None:
            return original
        return original, arguments.deliver(mask.reshape(self.index_shape), None, self.numpy)


def _divide_by_counts(table: Tensor, indices: Sequence[Tensor], how: Addressing) -> None:
    """The second half of a mean, in which the table's own value counts as one."""
    is_integer = not (table.is_floating_point() or table.is_complex())
    # Integer counts, since a 16-bit float stops counting at 256 or 2048.
    counts = torch.ones_like(
        table, dtype=torch.int32 if indices[0].shape[how.dim] < 2**31 - 1 else torch.int64
    )
    moves.write_(counts, indices, counts.new_ones(()).expand(indices[0].shape), how, "sum")
    if is_integer:
        table.copy_(table.div(counts, rounding_mode="floor"))
    elif table.element_size() == 2:
        table.copy_(table.float() / counts)
    else:
        table.div_(counts)
