"""Telling which losses an optimizer's gradients come from, when nobody says."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard._torch.for_tracing import leaves_behind
from numguard.ops.finite.check import all_finite
from numguard.optimizer_state.parameters import parameters_of

_MOST_KEPT = 1024
_gradient_of = operator.attrgetter("grad")
_observers: weakref.WeakSet[LossObserver] = weakref.WeakSet()
_scaled = threading.local()  # `.losses`: what a `GradScaler` was given since the last pass


class LossObserver:
    """Notes what `backward()` is called on, unscaled, until `close()` or until it is freed.

    Args:
        optimizers: each gets the losses whose passes changed its gradients. Without any, every loss
            of the process is noted.
        on_pass: is called after each backward pass that a loss began.

    Attributes:
        saw_scaled_gradients: whether a pass has made a graph of scaled gradients, as for a gradient
            penalty. A loss then overflows with the scale.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer] = (), on_pass: Callable[[], object] = bool
    ) -> None:
        keys: list[Optimizer | None] = [*optimizers] or [None]
        self._losses: dict[Optimizer | None, list[Tensor]] = {each: [] for each in keys}
        # For one with no gradient after the last pass: its roots, whose graph may show why.
        self._unreached: dict[Optimizer | None, list[Tensor]] = {}
        self._on_pass = on_pass
        self._are_used = False  # by a step; they stay until the next pass, for other steps
        self._thread = threading.get_ident()  # the one that steps
        self.saw_scaled_gradients = False
        _seams.__enter__()
        self._release = weakref.finalize(self, _seams.__exit__)
        _observers.add(self)

    def close(self) -> None:
        _observers.discard(self)
        self._release()

    @property
    def has_new(self) -> bool:
        return not self._are_used and any(self._losses.values())

    def take(self, optimizer: Optimizer | None = None) -> Tensor | list[Tensor]:
        """The loss for a step, or one for each of its micro-batches."""
        self._are_used, self._thread = True, threading.get_ident()
        losses = self._unreached.pop(optimizer, None) or self._losses[optimizer]
        return losses[0] if len(losses) == 1 else list(losses)

    def around_pass(self, roots: Sequence[Any], losses: list[Tensor]) -> Iterator[None]:
        """Runs up to its `yield` before the pass, and to its end after it."""
        watched = {each: parameters_of(each) for each in self._losses if each is not None}
        before = {each: list(map(_gradient_of, watched[each])) for each in watched}
        writes = {
            each: [None if x is None else internals.write_count(x) for x in before[each]]
            for each in watched
        }
        yield
        changed: list[Optimizer | None] = [] if watched else [None]
        for each, parameters in watched.items():
            if any(map(_has_changed, parameters, before[each], writes[each])):
                changed.append(each)
        if watched and threading.get_ident() != self._thread:  # the loop may have changed them
            reached = set(map(id, leaves_behind(roots)))
            changed = [x for x in changed if x and not reached.isdisjoint(map(id, watched[x]))]
        elif watched:
            idle = (x for x in watched if x not in changed and set(writes[x]) <= {None})
            self._unreached = {
                x: [each for each in roots if isinstance(each, Tensor)] for x in idle
            }
        if self._are_used and (changed or threading.get_ident() == self._thread):
            self._losses, self._are_used = {each: [] for each in self._losses}, False
        for key in changed:
            # A loop that has dropped its gradients has given up on the losses behind them.
            is_fresh = key is not None and writes[key].count(None) == len(writes[key])
            kept = losses if is_fresh else self._losses[key] + losses
            self._losses[key] = (
                kept if len(kept) <= _MOST_KEPT else [all_finite(kept).float().log()]
            )
        self._on_pass()


def _has_changed(parameter: Tensor, gradient: Tensor | None, writes: int | None) -> bool:
    now = parameter.grad
    return now is not None and (now is not gradient or internals.write_count(now) != writes)


def _backward(run: Callable[[], Any], roots: Any, makes_graph: bool, accumulates: bool) -> Any:
    if internals.is_in_backward():  # a checkpoint's own pass
        return run()
    unscaled, observers = vars(_scaled).pop("losses", ()), list(_observers)
    for each in observers if makes_graph else ():
        each.saw_scaled_gradients = True
    if not accumulates:
        return run()
    tensors = (each for each in unscaled or roots if isinstance(each, Tensor))
    losses = [each.detach() for each in tensors if each.numel() == 1]
    passes = [each.around_pass(roots, losses) for each in observers]
    for begun in passes:
        next(begun)
    try:
        return run()
    finally:
        for begun in passes:
            next(begun, None)


def _scale(run: Callable[[], Any], _: GradScaler, *given: Any) -> Any:
    """The product may overflow, which is the scale's fault and not the loss's."""
    if given and isinstance(given[0], Tensor) and given[0].requires_grad:
        _scaled.losses = [*getattr(_scaled, "losses", ())[-_MOST_KEPT:], given[0].detach()]
    return run()


_seams = seams.Shared(
    lambda: seams.together(
        seams.backward_passes(internals.never_compiled(_backward, recursive=False)),
        seams.overridden(GradScaler, "scale", internals.never_compiled(_scale, recursive=False)),
    )
)
