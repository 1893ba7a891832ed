"""The two moves behind every indexing op, a read and a write. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core.router import Call, Inputs, Result
from numguard.ledger import Policy
from numguard.ops.index import bounds
from numguard.reference import index as reference
from numguard.reference.index import Addressing
from numguard.reference.outcome import arithmetic_type

_EXTREMES = ("amax", "amin")


class _Move(bounds.IndexOp):
    """Its options are dim, wrap_negative, padding_idx and one more. Its tensors come tidy."""

    first_index = 1

    def __init__(self, name: str, rule: str) -> None:
        self.rule, self.has_quiet_calls = rule, rule != "slices"
        super().__init__(name)

    def addressing(self, call: Call, ndim: int) -> Addressing:
        dim, wrap, padding, _ = call.options
        return Addressing(
            dim % ndim, self.rule == "points", wrap, call.policy.mode == "clip", padding
        )

    def check(self, call: Call, inputs: Inputs) -> Tensor | None:
        how, indices = self.addressing(call, inputs[0].ndim), inputs[self.first_index :]
        sizes = inputs[0].shape[how.dim :][: len(indices)]
        return bounds.check(indices, sizes, how.wrap, how.padding, call.policy, call.with_mask)

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        how, indices = self.addressing(call, inputs[0].ndim), inputs[self.first_index :]
        return bounds.shown(
            indices, inputs[0].shape[how.dim :][: len(indices)], how.wrap, how.padding
        )

    def empty_mask(self, call: Call, inputs: Inputs) -> Tensor | None:
        return inputs[0].new_empty(inputs[-1].shape, dtype=torch.bool) if call.with_mask else None


class Read(_Move):
    family, modes = "read", bounds.READ_MODES
    inputs_schema = "Tensor table, Tensor[] indices"
    options_schema = "int dim, bool wrap, SymInt? padding, Scalar fill"

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        table, *indices = inputs
        shape = self.addressing(call, table.ndim).flat_shape(table, indices)
        return table.new_empty(shape), self.empty_mask(call, inputs)

    def without_kernels(self, call: Call, inputs: Inputs) -> Result:
        (table, *indices), mask = inputs, self.check(call, inputs)
        fill = torch.full((), call.options[-1], dtype=table.dtype, device=table.device)
        return reference.read(table, indices, self.addressing(call, table.ndim), fill), mask

    transformed = unreadable = without_kernels

    def to_save(self, call: Call, inputs: Inputs) -> Inputs:
        call.shape = inputs[0].shape
        return None, *inputs[1:]

    def gradients(self, call: Call, gradient: Tensor, inputs: Inputs) -> list[Any]:
        indices = [
            x if isinstance(x, Tensor) else torch.full((), x, device=gradient.device)
            for x in inputs[1:]
        ]
        indices, how = torch.broadcast_tensors(*indices), self.addressing(call, len(call.shape))
        by_table = write_(gradient.new_zeros(call.shape), indices, gradient, how, "sum")
        return [by_table, *[None] * len(indices)]


class Write(_Move):
    """In place, but for the registered op. Its source has the addressing's flat shape."""

    family, modes, first_index = "write", bounds.WRITE_MODES, 2
    inputs_schema = "Tensor table, Tensor source, Tensor[] indices"
    options_schema = "int dim, bool wrap, SymInt? padding, str? reduce"

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        return inputs[0].new_empty(inputs[0].shape), self.empty_mask(call, inputs)

    def without_kernels(self, call: Call, inputs: Inputs) -> Result:
        (table, source, *indices), mask = inputs, self.check(call, inputs)
        return reference.written(
            table, indices, source, self.addressing(call, table.ndim), call.options[-1]
        ), mask

    def compute(self, call: Call, inputs: Inputs) -> Result:
        return super().compute(
            call, [inputs[0].clone(memory_format=torch.contiguous_format), *inputs[1:]]
        )

    def transformed(self, call: Call, inputs: Inputs) -> Result:
        value, mask = self.without_kernels(call, inputs)
        return inputs[0].copy_(value), mask

    unreadable = transformed

    def observed(self, call: Call, inputs: Inputs) -> Result:
        (table, source, *indices), reduce = inputs, call.options[-1]
        recorded = (table.requires_grad or source.requires_grad) and torch.is_grad_enabled()
        if recorded and reduce == "prod":  # whose gradient at a zero is best left to torch
            return self.transformed(call, inputs)
        before = table.clone() if recorded and reduce in _EXTREMES else table
        value, mask = super().observed(call, [before, source, *indices])
        return table.copy_(value), mask

    def to_save(self, call: Call, inputs: Inputs) -> Inputs:
        return inputs if call.options[-1] in _EXTREMES else (None, None, *inputs[2:])

    def gradients(self, call: Call, gradient: Tensor, inputs: Inputs) -> list[Any]:
        (before, source, *indices), reduce = inputs, call.options[-1]
        how, by_table = self.addressing(call, gradient.ndim), gradient
        others = [None] * len(indices)
        if reduce in _EXTREMES:
            # As in torch, everything that ties for the extreme gets an equal share.
            before, source = before.detach(), source.detach()
            after = write_(before.clone(), indices, source, how, reduce)
            table_won, source_won = before == after, source == read(after, indices, how)
            wide = arithmetic_type(gradient.dtype)
            winners = write_(table_won.to(wide), indices, source_won.to(wide), how, "sum")
            share = (gradient / winners).to(gradient.dtype)
            return [table_won * share, source_won * read(share, indices, how), *others]
        if call.wants(0) and reduce is None:
            zeros = gradient.new_zeros(()).expand(how.flat_shape(gradient, indices))
            by_table = write_(
                gradient.clone(memory_format=torch.contiguous_format), indices, zeros, how, None
            )
        elif call.wants(0):
            # Inductor would hand on the incoming tensor itself, and then mistake its strides.
            by_table = gradient.clone(memory_format=torch.contiguous_format)
        return [by_table, read(gradient, indices, how) if call.wants(1) else None, *others]


INDEX_SELECT, GATHER = Read("safe_index_select", "vector"), Read("safe_gather", "points")
INDEX = Read("safe_index", "slices")
INDEX_ADD, SCATTER = Write("safe_index_add_", "vector"), Write("safe_scatter_", "points")


def read(table: Tensor, indices: Sequence[Tensor], how: Addressing, fill: Any = 0) -> Tensor:
    """With nothing counted or raised. So is `write_`."""
    return (GATHER if how.pointwise else INDEX_SELECT).route(
        _quietly(how, fill), [table, *indices]
    )[0]


def write_(
    table: Tensor, indices: Sequence[Tensor], source: Tensor, how: Addressing, reduce: str | None
) -> Tensor:
    return (SCATTER if how.pointwise else INDEX_ADD).route(
        _quietly(how, reduce), [table, source, *indices]
    )[0]


def _quietly(how: Addressing, last: Any) -> Call:
    return Call(
        (how.dim, how.wrap, how.padding, last), Policy("", "", "clip" if how.clip else "fill")
    )
