"""`CoordinateMap` and `sparse_add`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments, gateway, messages, registration
from numguard._core.messages import Fault
from numguard._core.policy import choose, require_no_capture
from numguard._core.router import Call, Inputs, Result
from numguard._text import plural
from numguard._torch.versions import public_op
from numguard.errors import IndexOutOfBoundsError
from numguard.ledger import Policy
from numguard.ops.index import bounds, moves
from numguard.reasons import MISSING_KEY
from numguard.reference import coordinates as reference
from numguard.reference.index import Addressing
from numguard.typing import Data, MaybeMasked, OnMiss, Values

_OP = "CoordinateMap"
_QUIET = Policy(_OP, "", "fill")
_WIDEST = 8
_SLOTS_PER_ROW = 4  # three in four misses then end at their first slot
_ROWS = Addressing(dim=0, pointwise=False, wrap=False, clip=False, padding=-1)


class CoordinateMap:
    """A hash table from integer coordinates to their rows, on their device.

    It compares whole coordinates over the full int32 range, and takes `4 * D + 16` bytes for each.

    Args:
        coords: integers `(N, D)`, with `D <= 8`. A duplicate is a `ValueError`.

    Example:
        >>> voxels = CoordinateMap(torch.tensor([[0, 0, 0], [1024, 0, 0]]))
        >>> voxels.lookup(torch.tensor([[1024, 0, 0], [5, 5, 5]]), "fill")
        tensor([ 1, -1])
    """

    @public_op
    def __init__(self, coords: Values) -> None:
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

    @public_op
    def lookup(
        self,
        query: Values,
        on_bad: OnMiss = "raise",
        *,
        return_mask: bool = False,
        name: str | None = None,
    ) -> MaybeMasked:
        """The row of each coordinate.

        Args:
            query: integers `(..., D)`.
            on_bad: `"raise"` raises `IndexOutOfBoundsError` at a miss. `"fill"` counts it, `"warn"`
                also warns, and `"defer"` leaves the error to `raise_deferred()`.
            return_mask: also return a bool for each coordinate, false for a miss.
            name: a label for the counts in `events()` and for messages.

        Returns:
            int64 `(...)`, with -1 for a miss; with `return_mask`, `(rows, mask)`.
        """
        if not is_dynamo_compiling():
            result = _LOOKUP.native(
                on_bad, return_mask, name, 0, query, self._coords, self._slots, None
            )
            if result is not None:
                return result
        policy = choose(_LOOKUP.name, on_bad, name, _LOOKUP.modes)
        rows = self._rows(self._query(policy.op, query), policy)
        return arguments.deliver(rows, rows >= 0 if return_mask else None, self._gives_numpy(query))

    @public_op
    def gather(
        self,
        features: Values,
        query: Values,
        on_bad: OnMiss = "raise",
        *,
        fill: Any = 0.0,
        return_mask: bool = False,
        name: str | None = None,
    ) -> MaybeMasked:
        """`features[self.lookup(query)]` in one kernel, with a gradient.

        Args:
            features: `(N, ...)`, with a row for each of the map's coordinates.
            query: integers `(..., D)`.
            on_bad, return_mask, name: as for `lookup`.
            fill: what a miss reads.

        Returns:
            The row of `features` for each coordinate; with `return_mask`, `(rows, mask)`.
        """
        if not is_dynamo_compiling():
            given = on_bad, return_mask, name, fill, query, self._coords, self._slots
            result = _GATHER.native(*given, features)
            if result is not None:
                return result
            # Backward needs the rows, so then they are found first and read as any index is.
            if (
                isinstance(features, Tensor)
                and features.shape[:1] == self._coords.shape[:1]
                and features.device == self._coords.device
                and not return_mask
                and (rows := _GATHER.native(*given, None)) is not None
            ):
                result = moves.INDEX.native("fill", False, ..., 0, False, -1, fill, features, rows)
                return self._read(features, rows, fill) if result is None else result
        policy = choose(_GATHER.name, on_bad, name, _GATHER.modes)
        table = arguments.as_tensor(policy.op, "features", features)
        arguments.require_same_device(policy.op, map=self._coords, features=table)
        if table.ndim == 0 or table.shape[0] != len(self._coords):
            raise ValueError(
                f"{policy.op}: features has shape {tuple(table.shape)}, but the map has "
                f"{len(self)} rows. The map is stale: build it again from the coordinates that "
                "belong to these features."
            )
        rows = self._rows(self._query(policy.op, query), policy)
        value, mask = self._read(table, rows, fill), rows >= 0 if return_mask else None
        return arguments.deliver(value, mask, self._gives_numpy(features, query))

    @staticmethod
    def _read(table: Tensor, rows: Tensor, fill: Any) -> Tensor:
        return moves.read(
            table, [rows], _ROWS, arguments.as_element(_GATHER.name, "fill", fill, table.dtype)
        )

    def _gives_numpy(self, *values: Any) -> bool:
        return arguments.wants_numpy(*values) or (
            self._numpy and not any(isinstance(x, Tensor) for x in values)
        )

    def _query(self, op: str, value: Any) -> Tensor:
        query = arguments.as_integers(op, "query", value)
        if isinstance(value, (list, tuple)):
            query = arguments.to_device(query, self._coords.device)
        arguments.require_same_device(op, map=self._coords, query=query)
        arguments.require_shape(op, "query", query, [(self._coords.shape[1],)])
        return query

    def _rows(self, query: Tensor, policy: Policy) -> Tensor:
        return _LOOKUP.route(Call((0,), policy), [query, self._coords, self._slots, None])[0]


class _Lookup(bounds.IndexOp):
    """Only its entry takes features. A fault's values are the coordinate and the map's size."""

    family, differentiable, has_quiet_calls = "lookup", False, True
    modes = ("raise", "warn", "fill", "defer")
    inputs_schema = "Tensor query, Tensor coords, Tensor slots, Tensor? features"
    options_schema = "int fill"

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        return torch.empty(inputs[0].shape[:-1], dtype=torch.int64, device=inputs[0].device), None

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        return inputs[0].shape[:-1], [*inputs[0].unbind(-1), len(inputs[1])]

    def without_kernels(self, call: Call, inputs: Inputs) -> Result:
        query, coords, *_ = inputs
        rows = reference.lookup(coords, query.reshape(-1, query.shape[-1])).reshape(
            query.shape[:-1]
        )
        self.settle_marks(call, inputs, MISSING_KEY, rows < 0)
        return rows, None

    def explain(self, label: str, fault: Fault) -> IndexOutOfBoundsError:
        *value, size = fault.values
        return IndexOutOfBoundsError(
            f"{label}: coordinate {tuple(value)} at position {list(fault.position)} is not among "
            f"the map's {size} ({fault.bad} of {fault.total} {plural(fault.bad, 'is')} missing)\n"
            "If the coordinates have changed, the map is stale: build it again. If misses are "
            'expected, pass on_bad="fill".',
            value=tuple(value),
            position=fault.position,
            size=size,
            count=fault.bad,
        )

    def vmap(self, info: Any, dims: Any, query: Tensor, *rest: Any) -> Any:
        rows, _ = self.observed(*self.from_schema((query.movedim(dims[0], 0), *rest)))
        return (rows, rows.new_empty(0, dtype=torch.bool)), (0, None)


_LOOKUP = _Lookup(f"{_OP}.lookup", "lookup")
_GATHER = _Lookup(f"{_OP}.gather", "lookup", registers=False)


@public_op
def sparse_add(
    coords_a: Values, features_a: Data, coords_b: Values, features_b: Data
) -> tuple[Data, Data]:
    """The sum of two sparse tensors whose coordinates differ, with gradients for both.

    On a GPU it waits, since the result's size depends on the data.

    Args:
        coords_a: distinct integer coordinates, `(N, D)`.
        features_a: their values, `(N, ...)`.
        coords_b: those of the other tensor, `(M, D)`.
        features_b: their values, `(M, ...)`.

    Returns:
        `(coords, features)`: the rows of a, then those that only b has.

    Example:
        >>> a, b = torch.tensor([[0], [1]]), torch.tensor([[1], [2]])
        >>> sparse_add(a, torch.ones(2), b, torch.ones(2))[1]
        tensor([1., 2., 1.])
    """
    op = "sparse_add"
    numpy = arguments.wants_numpy(coords_a, features_a, coords_b, features_b)
    at_a = arguments.as_integers(op, "coords_a", coords_a)
    at_b = arguments.as_integers(op, "coords_b", coords_b)
    a = arguments.as_tensor(op, "features_a", features_a)
    b: Tensor = arguments.as_tensor(op, "features_b", features_b)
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
    rows = CoordinateMap(at_a)._rows(at_b, _QUIET)
    is_new, dtype = rows < 0, torch.promote_types(a.dtype, b.dtype)
    new = is_new.nonzero()[:, 0]
    rows = torch.where(is_new, is_new.cumsum(0) + (a.shape[0] - 1), rows)
    total = torch.cat([a.to(dtype), b.new_zeros((new.shape[0], *b.shape[1:]), dtype=dtype)])
    moves.write_(total, [rows], b.to(dtype), _ROWS, "sum")
    coords = torch.cat([at_a, at_b[new]])
    return arguments.deliver(coords, None, numpy), arguments.deliver(total, None, numpy)


def _empty_table(coords: Tensor) -> tuple[Tensor, Tensor]:
    slots = coords.new_zeros(_SLOTS_PER_ROW * coords.shape[0] + 1, dtype=torch.int32)
    return coords.new_empty(coords.shape, dtype=torch.int32), slots


def _build(given: Tensor) -> tuple[Tensor, Tensor]:
    if len(given) >= 2**31 - 1:
        raise ValueError(f"{_OP}: coords has {len(given)} rows, more than an int32 can count")
    require_no_capture(Policy(_OP, _OP, "raise"), given.device)
    coords, slots = _empty_table(given)
    coords.copy_(given)
    if given.dtype is torch.int64 and len(given):
        lowest, highest = given.aminmax()
        if lowest < -(2**31) or highest >= 2**31:
            row = messages.first_marked(coords != given) // given.shape[1]
            raise ValueError(
                f"{_OP}: coordinate {tuple(given[row].tolist())} in row {row} is outside the "
                "int32 range"
            )
    if gateway.call("insert_keys", slots, coords):
        return coords, slots
    first = _LOOKUP.compute(Call((0,), _QUIET), [coords, coords, slots, None])[0]
    repeated = first != torch.arange(len(coords), device=coords.device)
    if count := int(repeated.sum()):
        row = messages.first_marked(repeated)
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
    "coordinate_table",
    "(Tensor coords) -> (Tensor, Tensor)",
    _build,
    _empty_table,
    checks=True,
    waits=True,
    vmap=_refuse_vmap,
)
