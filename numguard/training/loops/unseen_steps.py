"""Saying so when a loop trains, but never calls the `step` that the guard stands behind."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch.optim import Optimizer

from numguard._text import counted, listing
from numguard._torch import for_training as internals
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard.skip_log import logger


class UnseenSteps:
    """Any number of passes may come before a step. So it speaks when the weights have moved
    between two of them, or at the end.

    Attributes:
        passes: how many backward passes have given gradients before any step was seen.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(map(weakref.ref, optimizers))
        self._names = listing(list(dict.fromkeys(type(each).__name__ for each in optimizers)))
        self._marks: dict[int, int] = {}
        self.passes, self.is_over = 0, False

    def note_step(self) -> None:
        self.is_over = True

    def note_pass(self) -> None:
        if self.is_over:
            return
        alive = filter(None, (each() for each in self._optimizers))
        reached = [x for each in alive for x in parameters_of(each) if x.grad is not None]
        marks = {id(x): internals.write_count(x) for x in reached}
        has_moved = any(marks.get(key, mark) != mark for key, mark in self._marks.items())
        self._marks, self.passes = marks, self.passes + bool(reached)
        if has_moved:
            self.end()

    def end(self) -> None:
        if self.passes and not self.is_over:
            logger.warning(
                "the guard has seen %s and no call of step() on %s, so it guards nothing. If the "
                "loop steps another optimizer, such as one inside this one, protect that instead.",
                counted(self.passes, "backward pass"),
                self._names,
            )
        self.is_over = True
