"""Telling which losses an optimizer's gradients come from, when nobody says."""

from __future__ import annotations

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
_observers: weakref.WeakSet[LossObserver] = weakref.WeakSet()
_scaled = threading.local()  # `.latest`: what a `GradScaler` was given last, until the next pass
_UNSCALED = "_numguard_unscaled"  # an attribute of a scaled loss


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
        self._optimizers = {id(each): weakref.ref(each) for each in optimizers}
        # By the optimizer's id.
        self._losses: dict[int | None, list[Tensor]] = {x: [] for x in self._optimizers or [None]}
        # For one with no gradient after the last pass: its roots, whose graph may show why.
        self._unreached: dict[int | None, list[Tensor]] = {}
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
        key = None if optimizer is None else id(optimizer)
        losses, unreached = self._losses[key], self._unreached.pop(key, None)
        if optimizer and unreached and all(x.grad is None for x in parameters_of(optimizer)):
            losses = unreached
        return losses[0] if len(losses) == 1 else list(losses)

    def around_pass(self, roots: Sequence[Any], losses: list[Tensor]) -> Iterator[None]:
        """Runs up to its `yield` before the pass, and to its end after it."""
        alive = {key: reference() for key, reference in self._optimizers.items()}
        watched: dict[Any, list[Tensor]] = {key: parameters_of(x) for key, x in alive.items() if x}
        if watched and threading.get_ident() != self._thread:
            # The loop may change gradients meanwhile, so only the graph tells whose pass it is.
            reached = set(map(id, leaves_behind(roots)))
            watched = {key: x for key, x in watched.items() if not reached.isdisjoint(map(id, x))}
        if not watched and None not in self._losses:
            yield
            return
        if self._are_used:
            self._losses = {each: [] for each in self._losses}
        self._are_used, self._unreached = False, {}
        marks = {key: list(map(_mark, each)) for key, each in watched.items()}
        yield
        if self._are_used:  # by a step inside the pass
            self._on_pass()
            return
        for key in [None] if None in self._losses else watched:
            # A loop that has dropped its gradients has given up on the losses behind them.
            is_fresh = key is not None and not any(marks[key])
            if key is None or any(map(_has_changed, watched[key], marks[key])):
                kept = losses if is_fresh else self._losses[key] + losses
                is_long = len(kept) > _MOST_KEPT
                self._losses[key] = [all_finite(kept).float().log()] if is_long else kept
            elif is_fresh:
                self._losses[key] = []
                self._unreached[key] = [each for each in roots if isinstance(each, Tensor)]
        self._on_pass()


def _mark(parameter: Tensor) -> tuple[Tensor, int] | None:
    return None if (now := parameter.grad) is None else (now, internals.write_count(now))


def _has_changed(parameter: Tensor, mark: tuple[Tensor, int] | None) -> bool:
    now = _mark(parameter)
    return now is not None and (mark is None or now[0] is not mark[0] or now[1] != mark[1])


def _backward(run: Callable[[], Any], roots: Any, makes_graph: bool, accumulates: bool) -> Any:
    if internals.is_in_backward():  # a checkpoint's own pass
        return run()
    latest, observers = vars(_scaled).pop("latest", None), list(_observers)
    for each in observers if makes_graph else ():
        each.saw_scaled_gradients = True
    if not accumulates:
        return run()
    given = (getattr(each, _UNSCALED, each if latest is None else latest) for each in roots)
    tensors = (each for each in given if isinstance(each, Tensor))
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
    scaled = run()
    if given and isinstance(scaled, Tensor) and scaled is not given[0] and scaled.requires_grad:
        _scaled.latest = vars(scaled)[_UNSCALED] = given[0].detach()
    return scaled


_seams = seams.Shared(
    lambda: seams.together(
        seams.backward_passes(internals.never_compiled(_backward, recursive=False)),
        seams.overridden(GradScaler, "scale", internals.never_compiled(_scale, recursive=False)),
    )
)
