"""A guard that takes the place of a loop's own `optimizer.step()` and `scaler.step()`."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.ops.finite.check import all_finite
from numguard.optimizer_state.gathered import Model
from numguard.optimizer_state.parameters import Optimizers, parameters_of
from numguard.training.guard import accelerated, surroundings
from numguard.training.guard.closures import Invocation
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.result import Request, StepResult, Taken
from numguard.training.guard.scaling import LentScale, LossScale
from numguard.training.guard.step_guard import StepGuard


class StandIn(StepGuard, abc.ABC):
    """What it cannot guard runs as it would, with one warning.

    Attributes:
        last_result: the `StepResult` of the latest step.
    """

    def __init__(self, model: Model, optimizer: Optimizers, **options: Any) -> None:
        super().__init__(model, optimizer, **{"lenient": True, **options})
        self.last_result: StepResult | None = None
        self._given_scale = self.parts.scale
        self._lent_scale: LentScale | None = None
        self._last_loss: Tensor | None = None  # that a step behind a copy has returned
        self._can_read: set[int] = set()  # the ids of the optimizers whose weights it has tried

    @internals.never_compiled
    def stand_in(self, optimizer: Optimizer, call: Invocation) -> Any:
        """For `optimizer.step`."""
        if obstacle := self._obstacle(optimizer):
            return self._unguarded(optimizer, obstacle, lambda: call(optimizer))
        self.parts.scale = self._given_scale
        return self._guarded(optimizer, call)

    @internals.never_compiled
    def stand_in_for_scaler(
        self, scaler: GradScaler, optimizer: Optimizer, call: Invocation, plain: Callable[[], Any]
    ) -> Any:
        """For `scaler.step(optimizer)`, which `plain` runs."""
        if obstacle := self._obstacle(optimizer) or _float16_weights(optimizer):
            return self._unguarded(optimizer, obstacle, plain)
        scales = (each for each in (self._given_scale, self._lent_scale) if each is not None)
        if (scale := next((each for each in scales if each.scaler is scaler), None)) is None:
            scale = LentScale(scaler, self._options.min_scale, self.parts.gradients)
            self._lent_scale = scale
        self.parts.use_scale(scale)
        unscales_itself = type(scaler).unscale_ is not GradScaler.unscale_  # as FSDP's does
        if unscales_itself and internals.unscale_findings(scaler, optimizer) is None:
            scaler.unscale_(optimizer)
        return self._guarded(optimizer, call)

    @abc.abstractmethod
    def _loss_of(self, optimizer: Optimizer) -> Any: ...

    def _guarded(self, optimizer: Optimizer, call: Invocation) -> Any:
        self.last_result = self.carry_out(call, optimizer, lambda _: self._loss_of(optimizer))
        return call.returned

    def _take_and_undo(self, request: Request) -> Taken:
        taken, call = super()._take_and_undo(request), request.call
        if isinstance(call.returned, Tensor):
            self._last_loss = call.returned.detach()
        elif call.returned is None and self._last_loss is not None and taken.result.skipped:
            # The solver has raised, and the loop goes on to read a loss.
            call.returned = self._last_loss * math.nan
        return taken

    def _unguarded(self, optimizer: Optimizer, obstacle: str, run: Callable[[], Any]) -> Any:
        name = type(optimizer).__name__
        self._warn_once(obstacle, f"these steps of {name} are not guarded: {obstacle}")
        with self.parts.applying():
            return run()

    def _obstacle(self, optimizer: Optimizer) -> str:
        if surroundings.is_capturing():
            return "a CUDA graph holds them"
        if vars(optimizer).get("grad_scale") is not None:
            return "their gradients carry a scale that it does not know"
        if id(optimizer) not in self._can_read:
            weights = parameters_of(optimizer)
            if kinds := {each.device.type for each in weights} & {"xla", "meta", "lazy"}:
                return f"reading a tensor on {kinds.pop()} would change how it runs"
            try:
                all_finite([each.grad for each in weights])
            except (TypeError, NotImplementedError) as error:
                return f"their gradients cannot be read ({error})"
            self._can_read.add(id(optimizer))
        return ""

    def _new_scale(self, scaler: GradScaler, gradients: list[Gradients]) -> LossScale:
        """The loop calls `scaler.update()` itself, unless Accelerate does that in its `step`."""
        if accelerated.choose_scaler(self.optimizers, None) is scaler:
            return super()._new_scale(scaler, gradients)
        return LentScale(scaler, self._options.min_scale, gradients)


def _float16_weights(optimizer: Optimizer) -> str:
    """torch's scaler takes them if the optimizer is fused, and the guard never does."""
    has_halves = any(
        each.dtype is torch.float16 and each.grad is not None for each in parameters_of(optimizer)
    )
    return "the weights are float16, so only the scaler checks them" * has_halves
