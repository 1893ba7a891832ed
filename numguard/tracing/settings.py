"""What a trace was asked to do."""

from __future__ import annotations

from typing import NamedTuple

from numguard.tracing import stacks

DEFAULT_MEMORY_LIMIT = 2**30


class Settings(NamedTuple):
    outputs: bool = False
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    has_scaler: bool = False
    finds_models: bool = False  # and loss scalers, by itself
    first_step: int = 0

    def is_scaling(self) -> bool:
        return self.has_scaler or (self.finds_models and stacks.saw_scaler)
