"""Guarding optimizers that each step one parameter inside the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numguard._torch import seams
from numguard.ops.finite.check import all_finite


class Layerwise(Optimizer):
    """Stands for all of them before a guard, which counts, logs and replays whole steps.

    Each gradient is checked just before its own optimizer steps. From the first bad one on, none
    steps. The gradients are gone when the pass ends, so that one is kept for the guard to find.
    """

    def __init__(self, optimizers: Mapping[Tensor, Optimizer]) -> None:
        super().__init__(list(optimizers), {})
        self._optimizers = optimizers
        self._bad: tuple[Tensor, Tensor] | None = None  # a parameter, and its gradient

    def checks(self, is_replaying: Callable[[], bool]) -> seams.Seam:
        def step(parameter: Tensor, run: Callable[[], Any], *_: Any) -> Any:
            gradient = parameter.grad
            if self._bad is None and gradient is not None and not all_finite(gradient):
                self._bad = parameter, gradient
            return None if self._bad is not None or is_replaying() else run()

        return seams.together(
            *(
                seams.wrapped(optimizer, "step", functools.partial(step, parameter))
                for parameter, optimizer in self._optimizers.items()
            )
        )

    def show_bad_gradient(self) -> None:
        """Until the loop clears the model's gradients."""
        if self._bad is not None:
            parameter, gradient = self._bad
            parameter.grad, self._bad = gradient, None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """The backward pass has taken it."""
