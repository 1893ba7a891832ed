"""Gradients that wait for their step while another optimizer's step moves the loss scale."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.training.guard.gradients import Gradients

_rooms: weakref.WeakSet[WaitingGradients] = weakref.WeakSet()


@dataclasses.dataclass
class Waiting:
    scale: Tensor  # that they were made with
    findings: list[Tensor] | None = None  # those of the caller's `unscale_`, if it has run
    is_rescaled: bool = False  # whether a loss has been scaled since
    stamp: Any = None  # from then until the end of a backward pass


class WaitingGradients:
    """Remembers the scale of each optimizer's gradients, until new ones take their place.

    Gradients with the new scale need a call of `scaler.scale`. So a write or a replacement counts
    only between such a call and the end of a backward pass. Any other, such as clipping, does not.
    """

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler
        self._waiting: dict[Gradients, Waiting] = {}

    def add(self, gradients: Gradients, scale: Tensor) -> None:
        if self not in _rooms:
            _rooms.add(self)
            _seams.__enter__()
            weakref.finalize(self, _seams.__exit__)
        self._waiting[gradients] = Waiting(scale)

    def get(self, gradients: Gradients) -> Waiting | None:
        waiting = self._waiting.get(gradients)
        if waiting and waiting.stamp is not None and not gradients.has_stamp(waiting.stamp):
            self.discard(gradients)
        return self._waiting.get(gradients)

    def discard(self, gradients: Gradients) -> None:
        self._waiting.pop(gradients, None)


def _all_waiting(scaler: GradScaler | None = None) -> Iterator[tuple[Gradients, Waiting]]:
    for room in list(_rooms):
        for gradients in list(room._waiting) if scaler in (None, room._scaler) else ():
            if (waiting := room.get(gradients)) is not None:
                yield gradients, waiting


def _scale(run: Callable[[], Any], scaler: GradScaler, *_: Any) -> Any:
    for gradients, waiting in _all_waiting(scaler):
        waiting.is_rescaled, waiting.stamp = True, waiting.stamp or gradients.stamp()
    return run()


def _backward(run: Callable[[], Any], roots: Any, makes_graph: bool, accumulates: bool) -> Any:
    if not accumulates or internals.is_in_backward():
        return run()
    for gradients, waiting in _all_waiting():
        if waiting.is_rescaled:
            waiting.stamp = waiting.stamp or gradients.stamp()
    result = run()
    for _, waiting in _all_waiting():  # those that the pass did not reach
        waiting.stamp = None
    return result


def _unscale(run: Any, scaler: GradScaler, *given: Any) -> Any:
    """The caller's own `scaler.unscale_`, which would take the scale as it is now."""
    optimizer = internals.innermost(given[0] if given else run.keywords["optimizer"])
    for gradients, waiting in _all_waiting(scaler):
        if internals.innermost(gradients.optimizer) is optimizer:
            if waiting.findings is not None:
                return None
            with internals.at_scale(scaler, waiting.scale):
                return run()
    return run()


_seams = seams.Shared(
    lambda: seams.together(
        seams.backward_passes(internals.never_compiled(_backward, recursive=False)),
        seams.overridden(GradScaler, "scale", internals.never_compiled(_scale, recursive=False)),
        seams.overridden(
            GradScaler, "unscale_", internals.never_compiled(_unscale, recursive=False)
        ),
    )
)
