"""The learning rates that an optimizer was loaded with, kept until its first guarded step."""

from __future__ import annotations

import weakref

from torch.optim import Optimizer

from numguard import ledger
from numguard._text import indented
from numguard._torch.for_training import innermost

_NEAR = 2.0  # a factor; the second step of a linear warm-up doubles the rate
_loaded: weakref.WeakKeyDictionary[Optimizer, list[float]] = weakref.WeakKeyDictionary()


def remember(optimizer: Optimizer) -> None:
    _loaded[innermost(optimizer)] = _rates(optimizer)


def warn_if_changed(optimizer: Optimizer) -> None:
    """Warns at most once for each load."""
    if not _loaded or (saved := _loaded.pop(innermost(optimizer), None)) is None:
        return
    changes = [
        f"group {index}: saved {old:.3g}, now {now:.3g}"
        for index, (old, now) in enumerate(zip(saved, _rates(optimizer), strict=False))
        if old > 0 and not old / _NEAR <= now <= old * _NEAR
    ]
    if changes:
        ledger.warn(
            f"{type(optimizer).__name__} resumes with another learning rate than it was saved "
            f"with:\n{indented(changes)}\nIf that is not meant, check the scheduler: building "
            "one resets the rate, so build it before loading the optimizer's state."
        )


def _rates(optimizer: Optimizer) -> list[float]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [0.0 if rate is None else float(rate) for rate in rates]
