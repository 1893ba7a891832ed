"""Checking and tidying what users pass to the five indexing ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.arrays import require_writable
from numguard._core.messages import dtype_name
from numguard._core.policy import choose
from numguard._core.router import Call
from numguard._torch import for_ops as internals
from numguard.ops.finite.writes import require_distinct_elements
from numguard.ops.index import moves
from numguard.reference import index as reference

_BYTES = (torch.uint8, np.uint8)


class Operands:
    """The arguments that all five share, with 0-dim tensors given one dimension."""

    def __init__(
        self, op: Any, on_bad: str, with_mask: bool, name: str | None,
        dim: int, wrap: bool, padding: int | None, input: Any, indices: Sequence[Any],
        source: Any = None,
    ) -> None:  # fmt: skip
        self.op, self.name, self.original = op, op.name, input
        policy = choose(op.name, on_bad, name, op.modes)
        self.numpy = arguments.wants_numpy(input, *indices)
        self.input = arguments.as_tensor(op.name, "input", input)
        self.table = table = self.input if self.input.ndim else self.input[None]
        if op.rule == "slices" and not 0 < len(indices) <= self.input.ndim:
            raise ValueError(
                f"{op.name}: a {self.input.ndim}-dim input cannot take {len(indices)} indices"
            )
        dim = arguments.as_dim(op.name, dim, table.ndim)
        self._source, *indices = arguments.snapshots([source, *indices], [input])
        self.indices = self._broadcast([self._index(index) for index in indices])
        self.index_shape = self.indices[0].shape
        if on_bad == "clip" and 0 in table.shape[dim : dim + len(indices)]:  # nothing to clip to
            policy = policy._replace(mode="raise")
        padding = None if padding is None else arguments.as_int(op.name, "padding_idx", padding)
        self.call = Call((dim, bool(wrap), padding, None), policy, bool(with_mask))
        self.how = op.addressing(self.call, table.ndim)
        if op.rule != "slices":
            self.indices = [
                self._fitted(self.indices[0] if self.index_shape else self.indices[0][None])
            ]

    def _index(self, value: Any) -> Tensor:
        if type(value) is int:
            return torch.full(
                (), arguments.as_int(self.name, "index", value), device=self.table.device
            )
        is_bytes = isinstance(value, (Tensor, np.ndarray)) and value.dtype in _BYTES
        if is_bytes and self.op.rule == "slices" and not self.numpy:
            raise TypeError(
                f"{self.name}: index is uint8, which torch reads as a mask. Pass index.long() for "
                "row numbers, or use input[index.bool()] for a mask"
            )
        index = arguments.as_integers(self.name, "index", value)
        # `x[i]` takes an index on the CPU, too.
        if index.is_cpu and (self.op.rule == "slices" or isinstance(value, (list, tuple, range))):
            return arguments.to_device(index, self.table.device)
        arguments.require_same_device(self.name, input=self.table, index=index)
        return index

    def _broadcast(self, indices: list[Tensor]) -> list[Tensor]:
        shape: Any = ()
        for index in indices:
            if (shape := arguments.broadcast(shape, index.shape)) is None:
                shapes = ", ".join(str(tuple(each.shape)) for each in indices)
                raise ValueError(f"{self.name}: indices of shapes {shapes} do not broadcast")
        return [each if each.shape == shape else each.expand(shape) for each in indices]

    def _fitted(self, index: Tensor) -> Tensor:
        shape, limit = tuple(index.shape), tuple(self.table.shape)
        if not self.how.pointwise:
            if len(shape) > 1:
                raise ValueError(f"{self.name}: index must have one dimension, not shape {shape}")
        elif len(shape) != len(limit) or any(
            size > limit[k] for k, size in enumerate(shape) if k != self.how.dim
        ):
            if index.numel() == 0:  # which torch takes in any shape
                return index.reshape([0] * len(limit))
            raise ValueError(
                f"{self.name}: index {shape} must have as many dimensions as input {limit}, and be "
                f"no larger except in dim {self.how.dim}"
            )
        return index

    def source(self, argument: str) -> Tensor:
        """With the shape of what is to be written."""
        value = self._source
        table, shape = self.table, tuple(self.how.flat_shape(self.table, self.indices))
        if self.how.pointwise and isinstance(value, (int, float, complex)):
            return table.new_full(
                (), arguments.as_element(self.name, argument, value, table.dtype)
            ).expand(shape)
        source = arguments.as_tensor(self.name, argument, value)
        arguments.require_same_device(self.name, input=table, **{argument: source})
        if source.dtype is not table.dtype:
            raise TypeError(
                f"{self.name}: input is {dtype_name(table.dtype)}, but {argument} is "
                f"{dtype_name(source.dtype)}"
            )
        source = source if source.ndim else source[None]
        if source.shape == shape:
            return source
        if not self.how.pointwise:
            raise ValueError(
                f"{self.name}: source must have shape {shape}, a slice of input for each index, "
                f"not {tuple(source.shape)}"
            )
        if 0 in shape:
            return source.flatten()[:0].reshape(shape)
        if source.ndim != len(shape) or any(
            have < need for have, need in zip(source.shape, shape, strict=True)
        ):
            raise ValueError(f"{self.name}: src {tuple(source.shape)} does not cover index {shape}")
        return source[tuple(slice(size) for size in shape)]

    def read(self, fill: Any, out: Any, sparse_grad: bool = False) -> Any:
        table, call = self.table, self.call
        is_default = isinstance(fill, float) and fill == 0 and not table.is_floating_point()
        fill = 0 if is_default else arguments.as_element(self.name, "fill", fill, table.dtype)
        call.options = *call.options[:-1], fill
        if sparse_grad and table.requires_grad and table.numel():
            mask = self.op.check(call, [table, *self.indices])
            value = reference.read_sparsely(
                table, self.indices[0], self.how, table.new_full((), fill)
            )
        else:
            value, mask = self.op.route(call, [table, *self.indices])
        if self.how.pointwise or (not self.input.ndim and value.numel() == 1):
            shape = self.index_shape if self.how.pointwise else ()
            value = value if value.shape == shape else value.reshape(shape)
        mask = None if mask is None else mask.reshape(self.index_shape)
        return arguments.deliver(value, mask, self.numpy, self.name, out)

    def write_(
        self, source: Tensor, reduce: str | None, identity: Any = None, twin: Tensor | None = None
    ) -> Any:
        """With an `identity`, that first replaces each element that is to be written.

        A `twin` of the table, in float32, is written in its place.
        """
        table, is_array = self.table, not isinstance(self.original, Tensor)
        if (eager := internals.is_plain_eager()) or is_array:
            require_writable(self.original, f"{self.name}: input")
        if eager:
            require_distinct_elements(table, f"{self.name}: input")
        if is_array and source.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{self.name}: input is an array, so it cannot take a source that requires grad"
            )
        table = table if twin is None else twin
        reduce = reduce if source.dtype is table.dtype else reference.WIDE_SUM
        if identity is not None:  # the source may be a part of the table
            later, source = source.clone(), table.new_full((), identity).expand(source.shape)
        self.call.options = *self.call.options[:-1], reduce if identity is None else None
        _, mask = self.op.route(self.call, [table, source, *self.indices])
        if identity is not None:
            moves.write_(table, self.indices, later, self.how, reduce)
        if mask is None:
            return self.original
        return self.original, arguments.deliver(mask.reshape(self.index_shape), None, self.numpy)
