"""`protect`: a `StepGuard` behind a loop's own `optimizer.step()` and `scaler.step()`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.optimizer_state.gathered import Model
from numguard.optimizer_state.parameters import Optimizers
from numguard.training.guard import accelerated
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.result import StepResult
from numguard.training.guard.scaling import LentScale, LossScale
from numguard.training.guard.step_guard import StepGuard
from numguard.training.loops.losses import LossObserver

_guards: weakref.WeakSet[Protection] = weakref.WeakSet()


def protect(model: Model, optimizer: Optimizers, **options: Any) -> Protection:
    """Guard a loop that you cannot edit: its `optimizer.step()` becomes `guard.step(loss)`.

    The loss is what `backward()` was called on. A `GradScaler` is found at its first `step`.

    Args:
        model, optimizer, options: as for `StepGuard`.

    Returns:
        The `StepGuard`. Its `last_result` is the latest step's, and `remove()` takes it off again.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = protect(model, optimizer)
        >>> model(torch.tensor([1.0, torch.nan])).backward()
        >>> optimizer.step()
        >>> guard.skipped_steps
        1
        >>> guard.remove()
    """
    return Protection(model, optimizer, **options)


class Protection(StepGuard):
    """What `protect` returns. Its optimizers keep it alive.

    Attributes:
        last_result: the `StepResult` of the latest step.
    """

    def __init__(self, model: Model, optimizer: Optimizers, **options: Any) -> None:
        super().__init__(model, optimizer, **{"lenient": True, **options})
        if any(map(_guard_of, self.optimizers)):
            raise ValueError("this optimizer is protected already: call remove() on its guard")
        self.last_result: StepResult | None = None
        self._losses = LossObserver(self.optimizers)
        self.parts.observers.append(self._losses)
        self._overrides = contextlib.ExitStack()
        for each in self.optimizers:
            self._overrides.enter_context(seams.replaced(each, "step", self._guarded_step(each)))
        _scaler_steps.__enter__()
        self._release_scalers = weakref.finalize(self, _scaler_steps.__exit__)
        _guards.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has optimizers of its own, which are not protected."""
        return {**super().__getstate__(), "last_result": self.last_result}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.last_result = state["last_result"]

    def _new_scale(self, scaler: GradScaler, gradients: list[Gradients]) -> LossScale:
        """The loop calls `scaler.update()` itself, unless Accelerate does that in its `step`."""
        if accelerated.choose_scaler(self.optimizers, None) is scaler:
            return super()._new_scale(scaler, gradients)
        return LentScale(scaler, self._options.min_scale, gradients)

    def remove(self) -> None:
        """Give the optimizers their own `step` back, and raise any deferred error."""
        if self in _guards:
            _guards.remove(self)
            self._overrides.close()
            self._release_scalers()
            self._losses.close()
            self.flush()

    def _guarded_step(self, optimizer: Optimizer) -> Any:
        plain = optimizer.step

        @functools.wraps(plain)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self.parts.is_applying or self not in _guards:
                return plain(*args, **kwargs)
            return self._step_for(optimizer, *args, **kwargs)

        return types.MethodType(internals.never_compiled(step), optimizer)  # as schedulers expect

    def _step_for(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            _, *names = inspect.signature(type(optimizer).step).parameters
            kwargs.update(zip(names, args, strict=False))
        closure, returned = kwargs.pop("closure", None), None
        if closure is not None:
            with torch.enable_grad():
                returned = closure()
        loss = self._losses.take(optimizer)
        self.last_result = self.step(loss, only=optimizer, step_kwargs=kwargs)
        return returned

    def _adopt(self, scaler: GradScaler) -> None:
        if self.parts.scale is None or self.parts.scale.scaler is not scaler:
            self.parts.use_scale(LentScale(scaler, self._options.min_scale, self.parts.gradients))


def _guard_of(optimizer: Optimizer) -> Protection | None:
    return next((each for each in _guards if optimizer in each.optimizers), None)


def _scaler_step(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        guard = _guard_of(optimizer) if scaler.is_enabled() else None
        if guard is None:
            return original(scaler, optimizer, *args, **kwargs)
        guard._adopt(scaler)
        return optimizer.step(*args, **kwargs)

    return internals.never_compiled(step, recursive=False)


_scaler_steps = seams.Shared(
    lambda: seams.replaced(GradScaler, "step", _scaler_step(GradScaler.step))
)
