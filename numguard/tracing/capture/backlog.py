"""The ops whose scans a GPU has yet to answer, and their tensors as they were at the time."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from numguard.tracing.capture.event_builder import FinishedOp, Identity, identity_of
from numguard.tracing.record.elements import Geometry, is_plain
from numguard.tracing.record.events import Operand
from numguard.tracing.record.operators import Args, Kwargs, Operator, map_call, tensors_in
from numguard.tracing.record.sites import Context, Moment

# By a tensor's id: how many entries there were, a view of it as it was, and the tensor itself,
# which keeps the id from being used again.
_OldShapes = dict[int, list[tuple[int, Tensor, Tensor]]]
Overwritten = Sequence[tuple[Tensor, Tensor]]  # each target, and a copy from before


class Seen(NamedTuple):
    """A tensor that a look found bad."""

    place: int  # among those that it looked at
    tensor: Tensor
    operand: Operand  # as it was then
    reader: Context


class Look(NamedTuple):
    """A scan of tensors that no op has just written, such as a module's result."""

    then: Callable[[Seen], None]
    first: bool


_Taken = tuple[FinishedOp, Look | None]


class Entry(NamedTuple):
    """One op of the backlog. It lies there as a plain tuple, which is quicker to make."""

    slot: int  # of its first output; the others follow
    operator: Operator
    args: Args
    kwargs: Kwargs
    result: Any
    moment: Moment
    look: Look | None = None
    overwritten: Overwritten = ()


class Backlog:
    def __init__(self) -> None:
        self.entries: list[tuple[Any, ...]] = []  # the extension appends to it too
        self._old_shapes: _OldShapes = {}

    def note_reshape(self, tensor: Tensor) -> None:
        """An op is about to change the shape of a tensor that entries may hold."""
        if self.entries and is_plain(tensor):
            then = len(self.entries), tensor.detach(), tensor
            self._old_shapes.setdefault(id(tensor), []).append(then)

    def clear(self) -> None:
        self.entries.clear()
        self._old_shapes = {}

    def take(self, faults: Sequence[int]) -> list[_Taken]:
        """Empties it. Returns the calls with bad outputs, and all that wrote in place."""
        entries, old_shapes = self.entries.copy(), self._old_shapes
        self.clear()
        bad: dict[int, list[int]] = {}
        for slot in faults:
            at = bisect.bisect_right(entries, slot, key=lambda entry: entry[0]) - 1
            bad.setdefault(at, []).append(slot - entries[at][0])
        chosen = [
            (_as_shaped_then(Entry(*entry), at, old_shapes), bad.get(at, ()))
            for at, entry in enumerate(entries)
            if at in bad or len(entry) == len(Entry._fields)
        ]
        return list(_rewound(chosen))[::-1]


def _as_shaped_then(entry: Entry, at: int, old_shapes: _OldShapes) -> Entry:
    def then(value: Any) -> Any:
        return next((old for since, old, _ in old_shapes.get(id(value), ()) if since > at), value)

    if not old_shapes:
        return entry
    (args, result, overwritten), kwargs = map_call(
        then, (entry.args, entry.result, entry.overwritten), entry.kwargs
    )
    return entry._replace(args=args, kwargs=kwargs, result=result, overwritten=overwritten)


def _rewound(chosen: Sequence[tuple[Entry, Sequence[int]]]) -> Iterator[_Taken]:
    """From the last to the first, undoing their writes in copies of the storages that matter."""
    first_need: dict[int, int] = {}
    for at, (entry, bad) in enumerate(chosen):
        touched = [entry.args, list(entry.kwargs.values()), entry.result] if bad else []
        for tensor in filter(is_plain, tensors_in(touched)):
            first_need.setdefault(id(tensor.untyped_storage()), at)
    copies: dict[int, UntypedStorage] = {}

    def changed(tensors: list[Tensor]) -> dict[Identity | None, Tensor]:
        identities = filter(None, map(identity_of, filter(is_plain, tensors))) if copies else ()
        return {
            (storage, geometry): geometry.view_in(copies[storage]).clone()
            for storage, geometry in identities
            if storage in copies
        }

    for at, (entry, bad) in reversed(list(enumerate(chosen))):
        _, operator, args, kwargs, result, moment, look, overwritten = entry
        outputs = operator.outputs(args, kwargs, result) if bad else []
        after = changed(outputs)
        for target, old in reversed(overwritten) if first_need else ():
            storage = target.untyped_storage()
            if first_need.get(id(storage), len(chosen)) <= at and is_plain(target):
                if id(storage) not in copies:
                    copies[id(storage)] = storage.clone()
                with contextlib.suppress(RuntimeError):  # an `out` that the op has resized
                    Geometry.of(target).view_in(copies[id(storage)]).copy_(old)
        before = changed(tensors_in([args, list(kwargs.values())])) if bad else {}
        ids = {id(outputs[place]) for place in bad}
        yield FinishedOp(operator, args, kwargs, result, Moment(*moment), ids, before, after), look
