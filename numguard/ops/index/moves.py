"""The two moves behind every indexing op, `read` and `write_`. Each is the other's gradient.

They take the routes of Note [Routes] in guarded.py. A policy of None neither counts nor raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import gateway, registration
from numguard._core.policy import settle
from numguard._torch import for_ops as internals
from numguard.ledger import Counts, Policy
from numguard.ops.index import bounds
from numguard.reference import index as reference
from numguard.reference.index import Addressing

Indices = Sequence[Tensor]
Result = tuple[Tensor, Tensor | None]  # with the mask, if it is wanted

# As `Move` in csrc/core/index.h.
_MOVES = {"read": 1, "assign": 2, "sum": 3, "amax": 4, "amin": 5}


def read(
    table: Tensor,
    indices: Indices,
    how: Addressing,
    fill: Any = 0,
    policy: Policy | None = None,
    with_mask: bool = False,
) -> Result:
    if internals.is_transformed():
        mask = bounds.check(
            indices, _sizes(table, indices, how), how.wrap, how.padding, policy, with_mask
        )
        return reference.read(table, indices, how, _fill_on_device(fill, table)), mask
    if _needs_dispatch(table):
        return _read_op(policy, with_mask, table, indices, *how, fill)
    if table.requires_grad and torch.is_grad_enabled():
        return _Read.apply(table, (how, fill, policy, with_mask), *indices)
    return _read_now(table, indices, how, fill, policy, with_mask)


def write_(
    table: Tensor,
    indices: Indices,
    source: Tensor,
    how: Addressing,
    reduce: str,
    policy: Policy | None = None,
    with_mask: bool = False,
) -> Result:
    """`reduce` is "assign", "sum", "amax" or "amin". `source` has the addressing's flat shape."""
    if internals.is_transformed():
        mask = bounds.check(
            indices, _sizes(table, indices, how), how.wrap, how.padding, policy, with_mask
        )
        return table.copy_(reference.written(table, indices, source, how, reduce)), mask
    recorded = (table.requires_grad or source.requires_grad) and torch.is_grad_enabled()
    keeps_table = recorded and reduce in ("amax", "amin")  # as it was, for the gradient
    if keeps_table or _needs_dispatch(table):
        before = table.clone() if keeps_table else table
        value, mask = _written_op(policy, with_mask, before, source, indices, *how, reduce)
        return table.copy_(value), mask
    if recorded:
        # autograd allows a function that changes a view in place only one result.
        mask = bounds.check(
            indices, _sizes(table, indices, how), how.wrap, how.padding, None, with_mask
        )
        return _Write.apply(table, source, (how, reduce, policy), *indices), mask
    mask = _write_now(table, indices, source, how, reduce, policy, with_mask)
    torch.autograd.graph.increment_version(table)
    return table, mask


def gradient_of_read(
    gradient: Tensor, shape: Sequence[int], indices: Indices, how: Addressing
) -> Tensor:
    return write_(gradient.new_zeros(shape), indices, gradient, how, "sum")[0]


def fill_on_host(fill: Any, dtype: torch.dtype) -> Tensor | None:
    """As the kernels take it: None for zero."""
    is_zero = not fill and (type(fill) is int or str(fill) == "0.0")
    return None if is_zero else torch.full((), fill, dtype=dtype, device="cpu")


def _fill_on_device(fill: Any, like: Tensor) -> Tensor:
    return torch.full((), fill, dtype=like.dtype, device=like.device)


def _needs_dispatch(table: Tensor) -> bool:
    return internals.is_observed() or type(table) not in gateway.PLAIN_TYPES or table.is_meta


def _sizes(table: Tensor, indices: Indices, how: Addressing) -> Sequence[int]:
    return table.shape[how.dim : how.dim + len(indices)]


def _settle(
    counts: Counts | None, policy: Policy | None, table: Tensor, indices: Indices, how: Addressing
) -> None:
    if counts is not None and policy is not None:
        sizes = _sizes(table, indices, how)
        settle(
            policy,
            counts,
            lambda: bounds.error(policy.label, indices, sizes, how.wrap, how.padding),
        )


def _allocate(table: Tensor, indices: Indices, how: Addressing, with_mask: bool) -> Result:
    shape = how.flat_shape(table, indices)
    value = table.new_empty(*shape) if shape else table.new_empty(())  # unpacked, it parses faster
    return value, bounds.empty_mask(indices[0]) if with_mask else None


def _read_now(
    table: Tensor,
    indices: Indices,
    how: Addressing,
    fill: Any,
    policy: Policy | None,
    with_mask: bool,
) -> Result:
    value, mask = _allocate(table, indices, how, with_mask)
    try:
        counts = gateway.kernels_for(table).run(
            "move_rows",
            policy,
            _MOVES["read"],
            table,
            value,
            indices,
            *how,
            fill_on_host(fill, table.dtype),
            mask,
            policy is not None,
        )
    except gateway.Unreadable:
        if policy is not None or with_mask:
            mask = bounds.check_now(
                indices, _sizes(table, indices, how), how.wrap, how.padding, policy, with_mask
            )
        return reference.read(table, indices, how, _fill_on_device(fill, table)).contiguous(), mask
    _settle(counts, policy, table, indices, how)
    return value, mask


def _write_now(
    table: Tensor,
    indices: Indices,
    source: Tensor,
    how: Addressing,
    reduce: str,
    policy: Policy | None,
    with_mask: bool,
) -> Tensor | None:
    sizes, mask = _sizes(table, indices, how), None
    # Whatever may raise, a warning too, comes before the first write.
    if with_mask or (policy is not None and policy.mode != "fill"):
        mask = bounds.check_now(indices, sizes, how.wrap, how.padding, policy, with_mask)
        policy = None
    try:
        kernels = gateway.kernels_for(table)
        # The GPU's atomics land in any order. torch has a sorting kernel for this mode.
        if not kernels.on_host and torch.are_deterministic_algorithms_enabled():
            raise gateway.Unreadable
        counts = kernels.run(
            "move_rows",
            policy,
            _MOVES[reduce],
            table,
            source,
            indices,
            *how,
            None,
            None,
            policy is not None,
        )
    except gateway.Unreadable:
        if policy is not None:
            bounds.check_now(indices, sizes, how.wrap, how.padding, policy, False)
        table.copy_(reference.written(table, indices, source, how, reduce))
    else:
        _settle(counts, policy, table, indices, how)
    return mask


def _gradients_of_write(
    gradient: Tensor,
    indices: Indices,
    how: Addressing,
    reduce: str,
    needed: Sequence[bool],
    values: Sequence[Tensor] = (),
) -> tuple[Tensor | None, Tensor | None]:
    """For the table and the source. An extreme needs `values`: table, source and result."""
    by_table, by_source = gradient, None
    if reduce in ("amax", "amin"):
        # As in torch, everything that ties for the extreme gets an equal share.
        before, source, after = (each.detach() for each in values)
        table_won, source_won = before == after, source == read(after, indices, how)[0]
        winners, _ = write_(
            table_won.to(gradient.dtype), indices, source_won.to(gradient.dtype), how, "sum"
        )
        share = gradient / winners
        return table_won * share, source_won * read(share, indices, how)[0]
    if needed[0] and reduce == "assign":
        zeros = gradient.new_zeros(()).expand(how.flat_shape(gradient, indices))
        by_table = write_(
            gradient.clone(memory_format=torch.contiguous_format), indices, zeros, how, "assign"
        )[0]
    if needed[1]:
        by_source = read(gradient, indices, how)[0]
    return by_table, by_source


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, settings: tuple[Any, ...], *indices: Tensor) -> Result:
        ctx.shape, ctx.how = table.shape, settings[0]
        ctx.save_for_backward(*indices)
        return _read_now(table, indices, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
        indices = ctx.saved_tensors
        return gradient_of_read(gradient, ctx.shape, indices, ctx.how), None, *[None] * len(indices)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, source: Tensor, settings: tuple[Any, ...], *indices: Tensor
    ) -> Tensor:
        ctx.how, ctx.reduce, policy = settings
        _write_now(table, indices, source, ctx.how, ctx.reduce, policy, False)
        ctx.mark_dirty(table)
        ctx.save_for_backward(*indices)
        return table

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        indices = ctx.saved_tensors
        found = _gradients_of_write(gradient, indices, ctx.how, ctx.reduce, ctx.needs_input_grad)
        return *found, None, *[None] * len(indices)


# What follows the tensors of a registered op: addressing, one setting, `with_mask` and the policy.
_SETTINGS = (
    "int dim, bool pointwise, bool wrap, bool clip, SymInt? padding, {}, bool with_mask, "
    "str op, str label, str on_bad"
)


def _unpack(settings: Sequence[Any]) -> tuple[Addressing, Any, Policy | None, bool]:
    return (
        Addressing(*settings[:5]),
        settings[5],
        registration.unpack_policy(settings[7:]),
        settings[6],
    )


def _both(value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return value, registration.no_mask(value) if mask is None else mask


def _keep_read(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    table, indices, *settings = inputs
    ctx.shape, ctx.how = table.shape, _unpack(settings)[0]
    ctx.save_for_backward(*indices)


def _read_backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    indices = ctx.saved_tensors
    return (
        gradient_of_read(gradient, ctx.shape, indices, ctx.how),
        [None] * len(indices),
        *[None] * 10,
    )


def _written(
    table: Tensor, source: Tensor, indices: Indices, *settings: Any
) -> tuple[Tensor, Tensor]:
    value = table.clone(memory_format=torch.contiguous_format)
    return _both(value, _write_now(value, indices, source, *_unpack(settings)))


def _written_fake(
    table: Tensor, source: Tensor, indices: Indices, *settings: Any
) -> tuple[Tensor, Tensor]:
    return _both(
        table.new_empty(table.shape),
        bounds.empty_mask(indices[0]) if _unpack(settings)[3] else None,
    )


def _keep_written(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    table, source, indices, *settings = inputs
    ctx.how, ctx.reduce, _, _ = _unpack(settings)
    ctx.count = len(indices)
    ctx.save_for_backward(
        *indices, *((table, source, output[0]) if ctx.reduce in ("amax", "amin") else ())
    )


def _written_backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    found = _gradients_of_write(
        gradient, saved[: ctx.count], ctx.how, ctx.reduce, ctx.needs_input_grad, saved[ctx.count :]
    )
    return *found, [None] * ctx.count, *[None] * 10


def _define(name: str, signature: str, kernel: Any, fake: Any, autograd: Any) -> Any:
    """Two ops, chosen by the policy. Gradients use the one that checks nothing: a compiler keeps
    every checking op, and for the sake of one in backward would run the forward's check again.
    """
    schema = f"({signature}) -> (Tensor, Tensor)"
    checking = registration.define(name + schema, kernel, fake, checks=True, autograd=autograd)
    quiet = registration.define(f"{name}_quietly{schema}", kernel, fake, autograd=autograd)

    def call(policy: Policy | None, with_mask: bool, *arguments: Any) -> Result:
        op = quiet if policy is None else checking
        value, mask = op(*arguments, with_mask, *registration.pack_policy(policy))
        return value, mask if with_mask else None

    return call


_read_op = _define(
    "read",
    f"Tensor table, Tensor[] indices, {_SETTINGS.format('Scalar fill')}",
    lambda table, indices, *settings: _both(*_read_now(table, indices, *_unpack(settings))),
    lambda table, indices, *settings: _both(
        *_allocate(table, indices, _unpack(settings)[0], settings[6])
    ),
    (_keep_read, _read_backward),
)
_written_op = _define(
    "written",
    f"Tensor table, Tensor source, Tensor[] indices, {_SETTINGS.format('str reduce')}",
    _written,
    _written_fake,
    (_keep_written, _written_backward),
)
