"""Telling which losses an optimizer's gradients come from, when nobody says."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from numguard._torch import for_training as internals
from numguard.training.guard.gradients import Gradients

_MOST_KEPT = 1024


class Losses:
    """The roots of the backward passes that have changed some optimizers' gradients.

    It looks at a few parameters only. A loss that it misses is just not checked.
    """

    def __init__(self, optimizers: Sequence[Gradients]) -> None:
        self._optimizers = optimizers
        self._roots: list[Tensor] = []
        self._are_used = False

    def before_pass(self) -> list[Any]:
        marks = [(each, each.grad) for each in self._probes()]
        # A loop that has dropped its gradients has given up on the losses behind them.
        if all(gradient is None for _, gradient in marks):
            self._are_used = True
        return [
            (each, None if grad is None else (weakref.ref(grad), internals.write_count(grad)))
            for each, grad in marks
        ]

    def after_pass(self, before: list[Any], roots: list[Tensor]) -> None:
        if self._are_used:
            self._roots, self._are_used = [], False
        if any(_has_changed(parameter.grad, mark) for parameter, mark in before):
            self._roots += [each.detach() for each in roots if each.numel() == 1]
            del self._roots[:-_MOST_KEPT]

    def take(self) -> list[Tensor]:
        """They stay until the next pass, since one may serve several optimizers' steps."""
        self._are_used = True
        return self._roots

    def _probes(self) -> list[Tensor]:
        for each in self._optimizers:
            each.follow_parameters()
        return [
            probe
            for each in self._optimizers
            for ends in (each.parameters, reversed(each.parameters))
            if (probe := next((one for one in ends if one.requires_grad), None)) is not None
        ]


def _has_changed(gradient: Tensor | None, mark: Any) -> bool:
    if gradient is None or mark is None:
        return gradient is not None
    return mark[0]() is not gradient or mark[1] != internals.write_count(gradient)
