"""Checks of the guard's arguments."""

from __future__ import annotations

import inspect
import math
import numbers
from typing import Any

from torch.amp import GradScaler

from numguard._text import listing


def require_valid(
    scaler: Any,
    max_grad_norm: Any,
    max_consecutive_skips: Any,
    min_scale: Any,
    check_every: Any,
    spikes: Any,
    max_skip_rate: Any,
) -> None:
    require_positive("max_grad_norm", max_grad_norm, optional=True)
    require_positive("max_consecutive_skips", max_consecutive_skips, optional=True)
    require_positive("min_scale", min_scale)
    require_positive("check_every", check_every)
    require_positive("spikes", spikes, optional=True)
    if isinstance(spikes, bool):
        raise TypeError("spikes is a number of deviations, such as 6.0")
    require_positive("max_skip_rate", max_skip_rate, optional=True)
    if max_skip_rate is not None and max_skip_rate >= 1:
        raise ValueError(f"max_skip_rate is a share, and must be below 1, not {max_skip_rate}")
    if math.isinf(min_scale):
        raise ValueError("min_scale must be finite")
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")


def kept_for_later(guard_class: type, options: dict[str, Any]) -> dict[str, Any]:
    """For a callback, which builds its guard only when training starts."""
    if unknown := options.keys() - inspect.signature(guard_class).parameters.keys():
        raise TypeError(f"StepGuard has no option called {listing(sorted(unknown))}")
    are_names = options.keys() & {"ignore", "rows"}
    lists = {key: options[key] for key in are_names if not isinstance(options[key], str)}
    return options | {key: list(names) for key, names in lists.items()}


def require_positive(argument: str, value: Any, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    if not float(value) > 0:
        raise ValueError(f"{argument} must be above 0, not {value}")
