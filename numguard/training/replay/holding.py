"""Gradients that are set aside, so that their step can be taken later."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from numguard.training.guard.gradients import Gradients
from numguard.training.guard.scaling import LossScale


class HeldGradients:
    """Copies, as backward left them, with the learning rates that they were meant for."""

    def __init__(self, optimizers: Sequence[Gradients], loss_scale: LossScale | None) -> None:
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        for each in optimizers:
            is_unscaled = loss_scale is not None and loss_scale.findings_of(each) is not None
            factor = loss_scale.carried_by([each], True, _CPU) if loss_scale and is_unscaled else 1
            copies = [
                None if gradient is None else gradient * factor for gradient in each.collect()
            ]
            self._gradients += zip(each.parameters, copies, strict=True)
        groups = [group for each in optimizers for group in each.optimizer.param_groups]
        self._rates = [(group, group["lr"]) for group in groups if "lr" in group]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        present = [(parameter, parameter.grad) for parameter, _ in self._gradients]
        rates = [(group, group["lr"]) for group, _ in self._rates]
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for group, rate in self._rates:
            group["lr"] = rate
        self._gradients, self._rates = present, rates


_CPU = torch.device("cpu")
