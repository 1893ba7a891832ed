"""What a loop moves on besides the weights: schedules, and buffers that it writes itself."""

from __future__ import annotations

import gc
import numbers
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from numguard._torch import for_training as internals


class Schedulers:
    """Finds the schedulers of some optimizers, which do not know them."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._found: list[weakref.ref[LRScheduler]] | None = None

    def search(self) -> None:
        ours = {id(internals.innermost(each)) for each in self._optimizers}
        kinds = [LRScheduler]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # An instance refers to its class. `gc.get_objects()` would also hold tensors that another
        # thread is about to free, at which an older torch warns.
        schedulers = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
        self._found = [
            weakref.ref(each)
            for each in schedulers
            if "optimizer" in vars(each) and id(internals.innermost(each.optimizer)) in ours
        ]

    def __iter__(self) -> Iterator[LRScheduler]:
        if self._found is None:
            # The search takes tens of milliseconds, so it waits for a sign of a scheduler.
            if not any("initial_lr" in each.param_groups[0] for each in self._optimizers):
                return iter(())
            self.search()
        alive = [each() for each in self._found or ()]
        if None in alive:
            self._found = None
            return iter(self)
        return iter(alive)  # type: ignore[arg-type]


class Progress:
    """A snapshot of some entries of dicts. Those that are tensors may be changed in place."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Schedulers,
        buffers: Iterable[tuple[Any, str, Any]],
        other_tensors: Iterable[tuple[Any, str]],
    ) -> None:
        """`buffers` is a live view. One that joins it later comes with what it has been so far."""
        self._buffers = buffers
        groups = [group for each in optimizers for group in each.param_groups]
        self._copies = [(table, dict(table)) for table in (*groups, *map(vars, schedulers))]
        places = [*((table, key) for table, key, _ in buffers), *other_tensors]
        places += [(each, "lr") for each in groups if type(each.get("lr")) is Tensor]
        self._tensors = [
            (table, key, (table[key], table[key].detach().clone()))
            for table, key in places
            if key in table and table[key] is not None
        ]

    def restore(self) -> None:
        for entry in self._entries().values():
            _put(*entry)

    def catch_up(self, start: Progress) -> None:
        """Make the changes from `start` to this, wherever nothing has changed since `start`."""
        earlier = start._entries()
        for place, (table, key, value) in self._entries().items():
            if place not in earlier or _holds(*earlier[place]):
                _put(table, key, value)

    def _entries(self) -> dict[tuple[int, str], tuple[Any, str, Any]]:
        entries = [
            (table, key, (value, None))
            for table, copy in self._copies
            for key, value in copy.items()
            if _is_numbers(value)
        ]
        return {
            (id(entry[0]), entry[1]): entry for entry in (*entries, *self._buffers, *self._tensors)
        }


def _is_numbers(value: Any) -> bool:
    members = value if isinstance(value, (list, tuple)) and value else [value]
    return all(isinstance(each, numbers.Real) for each in members)


def _holds(table: Any, key: str, saved: tuple[Any, Tensor | None]) -> bool:
    (value, numbers_then), now = saved, table.get(key)
    if numbers_then is None:
        return _is_numbers(now) and now == value
    return now is value and numbers_then.equal(value)


def _put(table: Any, key: str, saved: tuple[Any, Tensor | None]) -> None:
    (value, numbers_then), now = saved, table.get(key)
    are_tensors = numbers_then is not None and isinstance(now, Tensor)
    if are_tensors and (now.dtype, now.device) != (value.dtype, value.device):
        value = value.to(now)  # the model has been moved since, and stays so
    table[key] = value
    if numbers_then is not None and value.shape == numbers_then.shape:
        with torch.no_grad():
            if not torch.equal(value, numbers_then.to(value)):
                value.copy_(numbers_then)
