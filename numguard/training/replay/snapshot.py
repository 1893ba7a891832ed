"""The buffers and weights with which a bad step began."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from numguard._torch import for_training as internals
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.good_copies import copyable_values, overwrite


class Snapshot:
    """Copies on the host. Make it after the bad step is skipped, and before the next is settled."""

    def __init__(self, keepers: Iterable[BufferKeeper]) -> None:
        self._assigned: list[tuple[Any, str, Any]] = []  # a module's dict of buffers, key, tensor
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._has_weights = False
        for buffer in (each for keeper in keepers for each in keeper):
            if buffer.values is not None and buffer.good is not None and buffer.same_layout:
                if not buffer.is_parameter:
                    own = internals.own_buffers(buffer.module)
                    self._assigned.append((own, buffer.key, buffer.live))
                self._copies.append((buffer.values, buffer.good.to("cpu", copy=True)))

    def keep_weights(self, parameters: Iterable[Tensor]) -> None:
        """Before a later step moves them. If none comes before the replay, no copy is needed."""
        if not self._has_weights:
            self._has_weights = True
            for values in (copyable_values(each.detach()) for each in parameters):
                if values is not None:
                    self._copies.append((values, values.to("cpu", copy=True)))

    def put_in_place(self) -> None:
        """Once, in a `Rerun`, which takes this back too."""
        for own, key, tensor in self._assigned:
            own[key] = tensor
        while self._copies:  # each is freed as the `Rerun` copies what it replaces
            target, values = self._copies.pop()
            if target.shape == values.shape:
                overwrite(target.data, values)  # unseen by autograd and by the keepers
