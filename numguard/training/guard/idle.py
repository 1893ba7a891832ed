"""The error for an optimizer that has no gradient at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from numguard.errors import MissingGradientError
from numguard.training.guard.gradients import Gradients
from numguard.training.missing import describe_missing, missing_grads


def idle_error(
    step: int, model: nn.Module, guarded: Sequence[Gradients], idle: list[Optimizer], loss: Any
) -> MissingGradientError | None:
    if not idle:
        return None
    optimizers = [each.optimizer for each in guarded]
    # What a busy optimizer holds is neither missing nor unheld, whatever its gradient.
    theirs = {
        each.name
        for gradients in guarded
        if gradients.optimizer not in idle
        for each in gradients.held
    }
    missing = [each for each in missing_grads(model, optimizers, loss) if each.name not in theirs]
    return MissingGradientError(
        f"at step {step}, {_describe(optimizers, idle)} no gradient at all, so nothing would be "
        f"trained.\n{describe_missing(missing)}\n"
        "If an optimizer is meant to sit out some steps, pass allow_idle=True.",
        missing=missing,
    )


def _describe(optimizers: list[Optimizer], idle: list[Optimizer]) -> str:
    if len(optimizers) == 1:
        return f"{type(idle[0]).__name__} has"
    labels = [f"optimizer {optimizers.index(each)} ({type(each).__name__})" for each in idle]
    return " and ".join(labels) + (" has" if len(idle) == 1 else " have")
