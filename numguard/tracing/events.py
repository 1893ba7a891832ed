"""The record of one op that wrote a NaN or inf, with enough to run it again."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from numguard import ledger
from numguard._core.arrays import dense_values
from numguard.reference.finite import has_floats, is_bad
from numguard.tracing.ancestry import Summary
from numguard.tracing.elements import Geometry, numbers_of
from numguard.tracing.operators import Operator, map_call
from numguard.tracing.sites import Context

STAND_IN = 0.5  # for a bad element in a replay: inside the domain of nearly every op

_AS_IS = contextlib.nullcontext()
_serials = itertools.count()


class Write(NamedTuple):
    """One output of an event, as a region of a storage."""

    geometry: Geometry
    event: Event
    output: int


class Source(NamedTuple):
    """A tensor that holds bad values, and the writes to its storage so far, newest first."""

    geometry: Geometry
    writes: tuple[Write, ...]
    storage: weakref.ref[UntypedStorage]
    whole: Geometry  # the tensor of which it is a mere transpose or reshape, else itself

    def writer(self, position: int) -> tuple[Write, int] | None:
        """The write that left this element, and its position there."""
        address = self.geometry.address(position)
        for write in self.writes:
            # A view of the same bits as another type holds other numbers.
            if write.geometry.dtype.to_real() == self.geometry.dtype.to_real():
                there = write.geometry.position(address)
                if there is not None:
                    return write, there
        return None

    def spread(
        self, label: Callable[[int, Write], Tensor | int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """For each element, what `label(place, write)` gives it in the write that left it, or 0."""
        size = self.geometry.dtype.itemsize
        # Complex numbers seen as pairs, or the reverse, do not line up.
        layers = [
            each for each in enumerate(self.writes) if each[1].geometry.dtype.itemsize == size
        ]
        extent = max([self.geometry.extent, *(write.geometry.extent for _, write in layers)])
        flat = torch.zeros(extent, dtype=dtype, device=device)
        for place, write in reversed(layers):
            write.geometry.view_of(flat)[...] = label(place, write)
        return self.geometry.view_of(flat)


@dataclasses.dataclass(eq=False, slots=True)
class Operand:
    """A copy of a tensor as an op read it."""

    tensor: Tensor
    source: Source | None = None  # None if it is finite
    is_lost: bool = False  # the op overwrote it, and `tensor` is a finite stand-in

    @property
    def values(self) -> Tensor:
        return dense_values(self.tensor)

    def healed(self, where: Tensor | None = None, stand_in: float | Tensor = STAND_IN) -> Tensor:
        """A copy in which the marked elements, by default all bad ones, are finite."""
        tensor = self.tensor.clone()
        values = dense_values(tensor)
        values.copy_(torch.where(is_bad(values) if where is None else where, stand_in, values))
        return tensor


class ReplayError(Exception):
    """The op cannot be run again, or not on these operands."""


@dataclasses.dataclass(eq=False)
class Event:
    operator: Operator
    context: Context
    args: list[Any]  # as in the call, with an `Operand` for each tensor
    kwargs: dict[str, Any]
    operands: list[Operand]
    born: int = 0  # how many backward passes had ended
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))
    earliest: int = 0  # the serial of its oldest ancestor
    outputs: dict[int, Geometry] = dataclasses.field(default_factory=dict)  # the bad ones
    is_constant: bool = False  # it was given the bad value as a literal
    # For each output, the elements that only a loss scaler's overflow made bad; True for all.
    forgiven: dict[int, Tensor | bool] = dataclasses.field(default_factory=dict)
    # For each output, once the operands are dropped.
    summaries: dict[int, Summary] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        parents = (write.event for _, source in self.sources() for write in source.writes)
        self.earliest = min((parent.earliest for parent in parents), default=self.serial)

    def sources(self) -> Iterator[tuple[Operand, Source]]:
        return ((each, each.source) for each in self.operands if each.source is not None)

    def replay(
        self, choose: Callable[[Operand], Tensor] | None = None, *, wide: bool = False
    ) -> list[Tensor | None]:
        """The outputs, with `choose` supplying fresh tensors for the bad operands.

        `wide` computes in float64. Nothing that the program can see changes.
        """
        if not self.operator.is_replayable:
            raise ReplayError

        def prepare(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return _widened(value) if wide else value
            if not isinstance(value, Operand):
                return None if isinstance(value, torch.Generator) else value
            if choose is not None and value.source is not None:
                tensor = choose(value)
            else:
                tensor = value.tensor if self.operator.is_ordinary else value.tensor.clone()
            return tensor.to(_widened(tensor.dtype)) if wide and has_floats(tensor) else tensor

        try:
            with ledger.muted(), warnings.catch_warnings(), self._same_randomness():
                warnings.simplefilter("ignore")
                args, kwargs = map_call(prepare, self.args, self.kwargs)
                result = self.operator.op(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise ReplayError from error
        return [numbers_of(each) for each in self.operator.outputs(args, kwargs, result)]

    def size(self) -> int:
        """The bytes that its copies take."""
        return sum(each.values.nbytes for each in self.operands)

    def _same_randomness(self) -> contextlib.AbstractContextManager[Any]:
        if not self.operator.is_random:
            return _AS_IS
        devices = {each.tensor.device for each in self.operands}
        accelerators = [device for device in devices if device.type != "cpu"]
        kind = accelerators[0].type if accelerators else "cuda"
        return torch.random.fork_rng(accelerators, device_type=kind)


def _widened(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
