"""The guard's options, and the checks of them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

import torch.distributed as dist
from torch.amp import GradScaler

from numguard._text import listing
from numguard._trees import as_names


@dataclasses.dataclass
class Options:
    """The keyword arguments of `StepGuard`, which describes them."""

    scaler: GradScaler | None
    max_grad_norm: float | None
    max_consecutive_skips: int | None
    min_scale: float | None
    allow_idle: bool
    ignore: list[str]
    process_group: dist.ProcessGroup | None
    check_every: int
    defer: bool | None
    spikes: float | None
    rows: list[str]
    max_skip_rate: float | None
    check_loss: bool
    rewind: int | None = None
    lenient: bool = False

    def require_valid(self) -> None:
        for name in (
            "max_grad_norm",
            "max_consecutive_skips",
            "spikes",
            "max_skip_rate",
            "min_scale",
        ):
            if getattr(self, name) is not None:
                _require_positive(name, getattr(self, name))
        _require_positive("check_every", self.check_every)
        if self.rewind is not None:
            if isinstance(self.rewind, bool) or not isinstance(self.rewind, numbers.Integral):
                raise TypeError(f"rewind is a number of steps, such as 100, not {self.rewind!r}")
            _require_positive("rewind", self.rewind)
        if isinstance(self.spikes, bool):
            raise TypeError("spikes is a number of deviations, such as 6.0")
        if (rate := self.max_skip_rate) is not None and rate >= 1:
            raise ValueError(f"max_skip_rate is a share, and must be below 1, not {rate}")
        if math.isinf(self.min_scale or 0):
            raise ValueError("min_scale must be finite")
        if self.scaler is not None and not isinstance(self.scaler, GradScaler):
            raise TypeError(f"scaler must be a GradScaler, not {type(self.scaler).__name__}")


def kept_for_later(options: dict[str, Any]) -> dict[str, Any]:
    """For a callback, which builds its guard only when training starts."""
    if unknown := options.keys() - {each.name for each in dataclasses.fields(Options)}:
        raise TypeError(f"StepGuard has no option called {listing(sorted(unknown))}")
    return options | {key: as_names(options[key]) for key in options.keys() & {"ignore", "rows"}}


def _require_positive(argument: str, value: Any) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    if not float(value) > 0:
        raise ValueError(f"{argument} must be above 0, not {value}")
