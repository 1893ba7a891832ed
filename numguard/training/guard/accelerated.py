"""Optimizers that Accelerate has prepared, which bring a scaler and accumulate by themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer


def prepared(optimizers: Iterable[Optimizer]) -> list[Any]:
    module = sys.modules.get("accelerate.optimizer")
    if module is None:
        return []
    return [each for each in optimizers if isinstance(each, module.AcceleratedOptimizer)]


def choose_scaler(optimizers: Iterable[Optimizer], given: GradScaler | None) -> GradScaler | None:
    """The scaler whose scale the gradients carry."""
    for optimizer in prepared(optimizers):
        if given is None:
            given = optimizer.scaler
        elif optimizer.scaler not in (None, given):
            raise ValueError(
                "this optimizer was prepared with another scaler. Leave out scaler, and the "
                "guard uses Accelerate's."
            )
    return given


def loader_position(optimizers: Iterable[Optimizer]) -> Callable[[], None]:
    """Returns what restores whether the batch is a loader's last, which ends an accumulation."""
    loaders = [each.gradient_state.active_dataloader for each in prepared(optimizers)]
    ends = [(loader, loader.end_of_dataloader) for loader in loaders if loader is not None]

    def restore() -> None:
        for loader, is_at_end in ends:
            loader.end_of_dataloader = is_at_end

    return restore


def is_accumulating(optimizers: Iterable[Optimizer]) -> bool:
    """Whether `step` would do nothing now, as more micro-batches are to come."""
    return any(not each.gradient_state.sync_gradients for each in prepared(optimizers))
