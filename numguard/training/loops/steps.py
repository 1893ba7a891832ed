"""Seeing each optimizer step of the process, however the program makes it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from numguard._torch import seams
from numguard._torch.for_training import never_compiled_method
from numguard.optimizer_state.parameters import parameters_of


class StepListener(Protocol):
    @property
    def is_active(self) -> bool: ...

    @property
    def hides_gradients(self) -> bool:
        """Whether the present step is to leave the weights as they are."""

    def check(self, optimizer: Optimizer, scaler: GradScaler | None, evaluations: int) -> None:
        """When gradients are ready. `evaluations` counts the step's earlier calls of a closure."""

    def end_step(self, optimizer: Optimizer, has_run: bool) -> None:
        """`has_run` is false if a scaler has skipped the step."""


class StepObserver:
    """Tells `listener` of plain steps, of `scaler.step`, and of each call of a step's closure."""

    def __init__(self, listener: StepListener) -> None:
        self._listener = listener
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._steps_in_scaler: int | None = None  # while `scaler.step` runs
        self._seams = contextlib.ExitStack()
        around = never_compiled_method(self._scaler_step)
        self._seams.enter_context(seams.wrapped(GradScaler, "step", around))
        for register, hook in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            self._seams.callback(register(never_compiled_method(hook, recursive=True)).remove)

    def close(self) -> None:
        """Not inside a step, where torch is going through the hooks, nor inside a trace."""
        self._seams.close()

    def _scaler_step(self, run: Callable[[], Any], scaler: GradScaler, *given: Any) -> Any:
        if not (self._listener.is_active and scaler.is_enabled() and given):
            return run()
        self._listener.check(given[0], scaler, 0)
        self._steps_in_scaler = 0
        try:
            result = run()
        finally:
            steps, self._steps_in_scaler = self._steps_in_scaler, None
        self._listener.end_step(given[0], steps > 0)
        return result

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._listener.is_active or seams.in_inner_step():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._check(optimizer, 0)
            return None
        evaluations = itertools.count()

        def checked() -> Any:
            loss = closure()
            self._check(optimizer, next(evaluations))
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _check(self, optimizer: Optimizer, evaluations: int) -> None:
        if self._steps_in_scaler is None:
            self._listener.check(optimizer, None, evaluations)
        for parameter in parameters_of(optimizer) if self._listener.hides_gradients else ():
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._listener.is_active or seams.in_inner_step():
            return
        hidden, self._hidden = self._hidden, []
        for parameter, gradient in hidden:
            parameter.grad = gradient.detach().zero_()
        if self._steps_in_scaler is None:
            self._listener.end_step(optimizer, True)
        else:
            self._steps_in_scaler += 1
