"""`CoordinateMap` and `sparse_add`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway, messages, registration
from numguard._core.policy import choose, counts_of, settle, settle_tensor
from numguard._torch import for_ops as internals
from numguard.errors import IndexOutOfBoundsError
from numguard.ledger import Policy
from numguard.ops.index import moves
from numguard.ops.index.access import as_element
from numguard.reasons import MISSING_KEY
from numguard.reference import coordinates as reference
from numguard.reference.index import Addressing

_OP = "CoordinateMap"
_MODES = ("raise", "warn", "fill")
_WIDEST = 8
_SLOTS_PER_ROW = 4  # three in four misses then end at their first slot
_ROWS = Addressing(dim=0, pointwise=False, wrap=False, clip=False, padding=-1)


class CoordinateMap:
    """A hash table from `(N, D)` integer coordinates, D <= 8, to their rows, on their device.

    It compares whole coordinates over the full int32 range, and takes `4 * D + 16` bytes for each.
    A duplicate is a `ValueError`.
    """

    def __init__(self, coords: Any) -> None:
        self._numpy = arguments.wants_numpy(coords)
        coords = arguments.as_integers(_OP, "coords", coords)
        if coords.ndim != 2 or not 1 <= coords.shape[1] <= _WIDEST:
            raise ValueError(
                f"{_OP}: coords must have shape (N, D) with 1 <= D <= {_WIDEST}, not "
                f"{tuple(coords.shape)}"
            )
        self._coords, self._slots = _build_op(coords)

    def __len__(self) -> int:
        return self._coords.shape[0]

    def __repr__(self) -> str:
        return f"CoordinateMap(shape={tuple(self._coords.shape)}, device={self._coords.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The table's layout is not a stored format.
        return CoordinateMap, (self._coords.numpy() if self._numpy else self._coords,)

    @property
    def nbytes(self) -> int:
        return self._coords.nbytes + self._slots.nbytes

    def lookup(
        self,
        query: Any,
        on_bad: str = "raise",
        *,
        return_mask: bool = False,
        name: str | None = None,
    ) -> Any:
        """The int64 row of each coordinate in `query` `(..., D)`, or -1 for a repaired miss."""
        policy = choose(f"{_OP}.lookup", on_bad, name, _MODES)
        rows = self._rows(self._query(policy.op, query), policy)
        return arguments.deliver(rows, rows >= 0 if return_mask else None, self._gives_numpy(query))

    def gather(
        self,
        features: Any,
        query: Any,
        on_bad: str = "raise",
        *,
        fill: Any = 0.0,
        return_mask: bool = False,
        name: str | None = None,
    ) -> Any:
        """`features[self.lookup(query)]` in one kernel, with `fill` for a miss. Differentiable."""
        policy = choose(f"{_OP}.gather", on_bad, name, _MODES)
        numpy = self._gives_numpy(features, query)
        table, query = (
            arguments.as_tensor(policy.op, "features", features),
            self._query(policy.op, query),
        )
        arguments.require_same_device(policy.op, map=self._coords, features=table)
        if table.ndim == 0 or table.shape[0] != len(self._coords):
            raise ValueError(
                f"{policy.op}: features has shape {tuple(table.shape)}, but the map has "
                f"{len(self)} rows. "
                "The map is stale: build it again from the coordinates that belong to these "
                "features."
            )
        fill = as_element(policy.op, "fill", fill, table.dtype)
        if not self._is_direct(query) or type(table) not in gateway.PLAIN_TYPES:
            rows = self._rows(query, policy)
            value = moves.read(table, [rows], _ROWS, fill)[0]
        elif table.requires_grad and torch.is_grad_enabled():
            value, rows = _Gather.apply(table, self, query, fill, policy)
        else:
            value, rows = self._gather(table, query, fill, policy, return_mask)
        return arguments.deliver(value, rows >= 0 if return_mask else None, numpy)

    def _gives_numpy(self, *values: Any) -> bool:
        return arguments.wants_numpy(*values) or (
            self._numpy and not any(isinstance(x, Tensor) for x in values)
        )

    def _query(self, op: str, value: Any) -> Tensor:
        query = arguments.as_integers(op, "query", value)
        if isinstance(value, (list, tuple)):
            query = query.to(self._coords.device, non_blocking=True)
        arguments.require_same_device(op, map=self._coords, query=query)
        if query.ndim == 0 or query.shape[-1] != self._coords.shape[1]:
            raise ValueError(
                f"{op}: query must have shape (..., {self._coords.shape[1]}), not "
                f"{tuple(query.shape)}"
            )
        return query

    @staticmethod
    def _is_direct(query: Tensor) -> bool:
        return (
            internals.is_plain_eager() and type(query) in gateway.PLAIN_TYPES and not query.is_meta
        )

    def _rows(self, query: Tensor, policy: Policy | None) -> Tensor:
        return _lookup_op(self._coords, self._slots, query, *registration.pack_policy(policy))

    def _gather(
        self, table: Tensor, query: Tensor, fill: Any, policy: Policy, with_rows: bool
    ) -> tuple[Tensor, Any]:
        rows = _empty_rows(query) if with_rows else None
        value = torch.empty(
            (*query.shape[:-1], *table.shape[1:]), dtype=table.dtype, device=table.device
        )
        flat = table if table.ndim == 2 else table.reshape(len(table), math.prod(table.shape[1:]))
        try:
            _search(
                self._coords,
                self._slots,
                query,
                policy,
                rows,
                flat,
                value,
                moves.fill_on_host(fill, table.dtype),
            )
        except gateway.Unreadable:
            rows = self._rows(query, policy)
            value = moves.read(table, [rows], _ROWS, fill)[0]
        return value, rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, where: CoordinateMap, query: Tensor, fill: Any, policy: Policy
    ) -> tuple[Tensor, Tensor]:
        value, rows = where._gather(table, query, fill, policy, True)
        ctx.shape = table.shape
        ctx.save_for_backward(rows)
        return value, rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
        return moves.gradient_of_read(gradient, ctx.shape, ctx.saved_tensors, _ROWS), *[None] * 4


def sparse_add(coords_a: Any, features_a: Any, coords_b: Any, features_b: Any) -> tuple[Any, Any]:
    """The sum of two sparse tensors, as `(coords, features)`: a's rows, then b's new ones.

    Differentiable in both features. On a GPU it waits, since the result's size depends on the data.
    """
    op = "sparse_add"
    numpy = arguments.wants_numpy(coords_a, features_a, coords_b, features_b)
    at_a, at_b = (
        arguments.as_integers(op, "coords_a", coords_a),
        arguments.as_integers(op, "coords_b", coords_b),
    )
    a, b = (
        arguments.as_tensor(op, "features_a", features_a),
        arguments.as_tensor(op, "features_b", features_b),
    )
    arguments.require_same_device(op, coords_a=at_a, features_a=a, coords_b=at_b, features_b=b)
    for side, coords, features in (("a", at_a, a), ("b", at_b, b)):
        if coords.ndim != 2 or features.ndim == 0 or features.shape[0] != coords.shape[0]:
            raise ValueError(
                f"{op}: coords_{side} {tuple(coords.shape)} and features_{side} "
                f"{tuple(features.shape)} must be (N, D) and (N, ...)"
            )
    if at_a.shape[1] != at_b.shape[1] or a.shape[1:] != b.shape[1:]:
        raise ValueError(
            f"{op}: coords_a {tuple(at_a.shape)} and coords_b {tuple(at_b.shape)}, and features_a "
            f"{tuple(a.shape)} "
            f"and features_b {tuple(b.shape)}, may differ only in their first dimension"
        )
    CoordinateMap(at_b)  # refuses duplicates, which would otherwise become two rows
    rows = CoordinateMap(at_a)._rows(at_b, None)
    is_new, dtype = rows < 0, torch.promote_types(a.dtype, b.dtype)
    new = is_new.nonzero()[:, 0]
    rows = torch.where(is_new, is_new.cumsum(0) + (a.shape[0] - 1), rows)
    total = torch.cat([a.to(dtype), b.new_zeros((new.shape[0], *b.shape[1:]), dtype=dtype)])
    moves.write_(total, [rows], b.to(dtype), _ROWS, "sum")
    return arguments.deliver(torch.cat([at_a, at_b[new]]), None, numpy), arguments.deliver(
        total, None, numpy
    )


def _empty_rows(query: Tensor) -> Tensor:
    return torch.empty(query.shape[:-1], dtype=torch.int64, device=query.device)


def _search(
    coords: Tensor, slots: Tensor, query: Tensor, policy: Policy | None, *results: Tensor | None
) -> None:
    flat = query if query.ndim == 2 else query.reshape(-1, query.shape[-1])
    counts = gateway.kernels_for(coords).run("coordinates", policy, slots, coords, flat, *results)
    if counts is not None and policy is not None:
        settle(
            policy,
            counts,
            lambda: _miss(policy.label, coords, query, _lookup(coords, slots, query, "")),
        )


def _lookup(coords: Tensor, slots: Tensor, query: Tensor, *strings: str) -> Tensor:
    policy, rows = registration.unpack_policy(strings), _empty_rows(query)
    try:
        _search(coords, slots, query, policy, rows, None, None, None)
    except gateway.Unreadable:
        rows.copy_(reference.lookup(coords, query.reshape(-1, query.shape[-1])).reshape(rows.shape))
        if policy is not None:
            settle_tensor(
                policy,
                counts_of(MISSING_KEY, (rows < 0).sum()),
                lambda: _miss(policy.label, coords, query, rows),
            )
    return rows


def _miss(label: str, coords: Tensor, query: Tensor, rows: Tensor) -> IndexOutOfBoundsError:
    position, count = messages.first_index(rows < 0), int((rows < 0).sum())
    value = tuple(query[position].tolist())
    return IndexOutOfBoundsError(
        f"{label}: coordinate {value} at position {list(position)} is not among the map's "
        f"{len(coords)} "
        f"({count} of {rows.numel()} are missing)\n"
        "If the coordinates have changed, the map is stale: build it again. If misses are "
        'expected, pass on_bad="fill".',
        value=value,
        position=position,
        size=len(coords),
        count=count,
    )


def _empty_table(coords: Tensor) -> tuple[Tensor, Tensor]:
    slots = coords.new_zeros(_SLOTS_PER_ROW * coords.shape[0] + 1, dtype=torch.int32)
    return coords.new_empty(coords.shape, dtype=torch.int32), slots


def _build(given: Tensor) -> tuple[Tensor, Tensor]:
    if len(given) >= 2**31 - 1:
        raise ValueError(f"{_OP}: coords has {len(given)} rows, more than an int32 can count")
    policy = Policy(_OP, _OP, "raise")
    gateway.refuse_capture(policy, given.device)
    coords, slots = _empty_table(given)
    coords.copy_(given)
    if given.dtype is torch.int64 and len(given):
        lowest, highest = given.aminmax()
        if lowest < -(2**31) or highest >= 2**31:
            row = messages.first_index(coords != given)[0]
            raise ValueError(
                f"{_OP}: coordinate {tuple(given[row].tolist())} in row {row} is outside the "
                "int32 range"
            )
    try:
        if (
            gateway.kernels_for(coords).run("coordinates", policy, slots, coords, *[None] * 5)
            is None
        ):
            return coords, slots
    except gateway.Unreadable:
        pass
    first = _lookup(coords, slots, coords, "")
    repeated = first != torch.arange(len(coords), device=coords.device)
    if count := int(repeated.sum()):
        (row,) = messages.first_index(repeated)
        raise ValueError(
            f"{_OP}: coordinate {tuple(coords[row].tolist())} is a duplicate, in rows "
            f"{int(first[row])} and {row} "
            f"({count} in all). Merge them first, with torch.unique(coords, dim=0, "
            "return_inverse=True)."
        )
    return coords, slots


def _refuse_vmap(*_: Any) -> Any:
    raise RuntimeError(
        f"{_OP} cannot be built under vmap. Give each sample's coordinates a batch column instead."
    )


_build_op = registration.define(
    "coordinate_table(Tensor coords) -> (Tensor, Tensor)",
    _build,
    _empty_table,
    checks=True,
    vmap=_refuse_vmap,
)
_lookup_op: Any = registration.define(
    "lookup(Tensor coords, Tensor slots, Tensor query, str op, str label, str on_bad) -> Tensor",
    _lookup,
    lambda coords, slots, query, *_: _empty_rows(query),
    checks=True,
    vmap=lambda info, dims, coords, slots, query, *rest: (
        _lookup_op(coords, slots, query.movedim(dims[2], 0), *rest),
        0,
    ),
)
