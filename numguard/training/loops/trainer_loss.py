"""Dropping a skipped step from the loss and gradient norm that transformers' `Trainer` logs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.training.guard.result import StepResult


class TrainerLoss:
    """The `Trainer` adds each loss to a sum, which it may log after each step and each epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sum: Tensor | float = 0.0  # as it was after the last step
        self._is_new = self._is_bad = False  # of the latest step
        self._kept = self._dropped = 0
        self._padding = 0.0

    def seam(self) -> seams.Seam:
        plain = getattr(self._trainer, internals.AFTER_TRAINER_STEP)

        def log(total: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
            norm = None if self._is_bad else grad_norm
            return self._around_log(total, lambda: plain(total, norm, *args, **kwargs))

        return seams.replaced(self._trainer, internals.AFTER_TRAINER_STEP, log)

    def after_step(self, result: StepResult) -> None:
        self._is_new, self._is_bad = True, result.skipped and result.cause != "overflow"
        self._kept += not self._is_bad
        self._dropped += self._is_bad

    def _around_log(self, total: Tensor, log: Callable[[], Any]) -> Any:
        is_new, self._is_new = self._is_new, False
        if is_new and self._is_bad:
            total.zero_().add_(self._sum)
            internals.forget_trainer_step(self._trainer)
        returned = log()
        self._sum = total.clone()
        if not is_new and self._dropped and self._kept:
            # The final `train_loss` is divided by all steps, so skipped ones count as the mean.
            logged = internals.add_to_trainer_loss(self._trainer, -self._padding)
            self._padding = (logged + total.item()) * self._dropped / self._kept
            internals.add_to_trainer_loss(self._trainer, self._padding)
        return returned
