"""Telling whether ranks with uneven inputs may have taken unequal numbers of steps."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence

from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.optimizer_state.parameters import parameters_of


class Joins:
    """Make it at the first step, by when the model is wrapped. The guard may hold only its inside.

    A rank that has run out of inputs under `Join` takes no more steps, so it would miss the guard's
    collectives, and count differently ever after.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        trained = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        wrappers = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), DistributedDataParallel) and internals.is_built(each)
            if not trained.isdisjoint(map(id, each.parameters()))
        ]
        found = (each for each in (*wrappers, *optimizers) if isinstance(each, Joinable))
        self._joinables = list(map(weakref.ref, found))

    def has_begun(self) -> bool:
        return any(internals.has_joined(each()) for each in self._joinables)
