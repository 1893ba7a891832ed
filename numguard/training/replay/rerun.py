"""Running a part of a training program again, so that it leaves no mark on the run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from numguard._torch import for_tracing, seams
from numguard._torch import for_training as internals
from numguard.optimizer_state.parameters import parameters_of
from numguard.tracing.capture import hooks
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.replay.generators import Generators
from numguard.training.replay.rounds import Turn
from numguard.training.replay.snapshot import Snapshot
from numguard.training.replay.undo import Contents, TensorWrites


class Rerun:
    """From `begin` to `end`, the program runs as usual, and what it changes is then put back.

    That covers every tensor that existed before, the gradients, the random generators, and the
    attributes of the modules, the optimizers and `others`. Schedulers do not move at all.

    Args:
        keepers: those of the models that the program trains.
        others: further objects, such as a trainer, whose attributes are put back.
        has_left: whether the program has gone on to other work without ending the replay. From
            the first op at which it has, nothing more is noted.
    """

    def __init__(
        self,
        keepers: Sequence[BufferKeeper],
        optimizers: Sequence[Optimizer],
        generators: Generators,
        others: Iterable[object] = (),
        has_left: Callable[[], bool] = bool,
    ) -> None:
        self._keepers, self._optimizers, self._generators = keepers, optimizers, generators
        self._has_left, self._thread = has_left, threading.get_ident()
        self._to_fetch: list[Turn] = []
        self._writes = TensorWrites(self.is_over)
        self._seams = contextlib.ExitStack()
        self._is_running = False
        # As things stand now.
        modules: list[nn.Module] = [
            x for each in keepers for x in internals.all_modules(each.model)
        ]
        self._states = generators.save()
        self._gradients = [(each, each.grad) for each in self._parameters()]
        self._buffers = Contents(map(internals.own_buffers, modules))
        # FSDP swaps a module's parameters by a record of its own, so those stay as they are.
        tables = [x for each in modules for x in for_tracing.own_parameters_and_buffers(each)]
        owners = *modules, *map(internals.innermost, optimizers), *others
        self._attributes = Contents(map(vars, owners), but_not=tables)

    def begin(self, start: Snapshot) -> None:
        """Go back to `start`, with no gradients."""
        self._set_running(True)
        self._seams.enter_context(hooks.held)  # compiled code runs eagerly, so its writes are seen
        self._seams.enter_context(self._writes.data_assignments())
        self._seams.enter_context(seams.overridden(LRScheduler, "step", self._unless_replaying))
        self._seams.enter_context(for_tracing.left_in_any_order(self._writes))
        with torch.no_grad():
            start.put_in_place()
            for parameter, gradient in self._gradients:
                if gradient is not None and gradient.layout is torch.strided:
                    gradient.zero_()  # DDP's buckets and CUDA graphs write into these very tensors
                else:
                    parameter.grad = None

    def hand_out(self, turn: Turn) -> Any:
        """Its item as it was, with the generators as they were just after it was fetched."""
        self._generators.restore(turn.generators)
        return turn.item.as_it_was()

    def expect_fetches(self, turns: Iterable[Turn]) -> None:
        self._to_fetch = list(turns)

    @property
    def has_fetches(self) -> bool:
        return bool(self._to_fetch)

    def next_from(self, source: object) -> Turn | None:
        """The next expected batch of `source`, to hand out in place of a new one."""
        places = (at for at, each in enumerate(self._to_fetch) if each.source is source)
        return None if (place := next(places, None)) is None else self._to_fetch.pop(place)

    def undo_tensors(self) -> None:
        """Back to the present weights and buffers, so that a checkpoint saved now is sound."""
        self._writes.undo()
        self._buffers.put_back()

    def has_replaced_parameters(self) -> bool:
        return list(map(id, self._parameters())) != [id(each) for each, _ in self._gradients]

    def undo_all(self) -> None:
        # New parameters may be held where no replay reaches, so the optimizer must keep them too.
        if self.has_replaced_parameters():
            self._writes.undo()
        else:
            self.undo_tensors()
            self._attributes.put_back()
            for parameter, gradient in self._gradients:
                if gradient is None or gradient.shape == parameter.shape:
                    parameter.grad = gradient
        self._generators.restore(self._states)

    def is_over(self) -> bool:
        if self._is_running and threading.get_ident() == self._thread and self._has_left():
            # The program may have set attributes and seeds since it left, but no op has run yet.
            self._set_running(False)
            self.undo_tensors()
        return not self._is_running

    def end(self) -> None:
        with self._seams:
            if self._is_running:
                self._set_running(False)
                self.undo_all()

    def _set_running(self, is_running: bool) -> None:
        self._is_running = is_running
        for each in self._keepers:
            each.is_paused = is_running

    def _parameters(self) -> list[Tensor]:
        return [parameter for each in self._optimizers for parameter in parameters_of(each)]

    def _unless_replaying(self, run: Callable[[], Any], *_: Any) -> Any:
        return run() if threading.get_ident() != self._thread or self.is_over() else None
