"""Finding a loss or gradient norm that is finite, but far above its recent history."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core.arrays import dense_values
from numguard.ops.finite.clip import local_norm
from numguard.training.guard.verdict import Flag, Measure, Verdict

_WINDOW = 100
_WARM_UP = 20
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution
_LEAST_DEVIATION = 0.05  # relative; a level that hardly moves would make any wobble a spike
_RECURRENCES = 3  # a level that the window holds this often is no spike any more
_MARGIN = 2.0  # in deviations, above such a level
_ROUNDING = 0.1  # the share by which an eager replay may fall short of a spike
_LARGEST = torch.finfo(torch.float32).max
_WATCHED = {
    "loss": (Measure.LOSS_LEVEL, Flag.LOSS_SPIKE),
    "grad_norm": (Measure.NORM_LEVEL, Flag.NORM_SPIKE),
}


class SpikeDetector:
    """The host keeps the histories, from shared verdicts; the device compares with the limits."""

    def __init__(self, deviations: float) -> None:
        self._deviations = deviations
        # Optimizers that take turns have losses of their own, so a key is as `loss of 0,2`.
        self.levels: dict[str, list[float]] = {}

    def limits(self, stepping: Sequence[int]) -> tuple[float, float]:
        loss, norm = (self.levels.get(_key(name, stepping), []) for name in _WATCHED)
        return limit(loss, self._deviations), limit(norm, self._deviations)

    def record(self, stepping: Sequence[int], verdict: Verdict) -> None:
        """Spikes are recorded too, which is how a new level comes to be accepted."""
        for name, (measure, _) in _WATCHED.items() if verdict.cause() in (None, "spike") else ():
            if math.isfinite(level := verdict.largest(measure)):
                history = self.levels.setdefault(_key(name, stepping), [])
                history.append(level)
                del history[:-_WINDOW]


def compare(
    limits: tuple[float, float], terms: list[Any], gradients: list[Tensor], verdict: Verdict
) -> None:
    total = verdict.flag(Measure.LOSS_LEVEL)
    for values in map(dense_values, terms):
        if values.numel():
            mean = values.real.float().mean()
            total.add_(mean if mean.is_cpu else mean.to(total.device))
    if gradients:
        verdict.flag(Measure.NORM_LEVEL).copy_(local_norm(gradients))
    for highest, (measure, flag) in zip(limits, _WATCHED.values(), strict=True):
        if highest < _LARGEST:
            is_spike = verdict.flag(measure) > highest
            if flag is Flag.LOSS_SPIKE:  # an infinite loss is a finding of its own
                is_spike &= verdict.flag(Flag.LOSS) == 0
            verdict.raise_if(flag, is_spike)


def is_as_high(again: Verdict, earlier: Verdict, scale: float) -> bool:
    """Whether a replay, whose gradients still carry `scale`, has the spike that this rank had."""
    for (measure, flag), factor in zip(_WATCHED.values(), (1.0, scale), strict=True):
        level = earlier.own(measure)
        if earlier.own(flag) and not again.own(measure) / factor < level - _ROUNDING * abs(level):
            return True
    return False


def limit(history: Sequence[float], deviations: float) -> float:
    """The highest level that is no spike."""
    if len(history) < _WARM_UP:
        return math.inf
    # Positive levels fall by factors and have long upper tails, so they are compared as logarithms.
    ordered = sorted(history)
    positive, half = ordered[0] > 0, len(ordered) // 2
    level: Callable[[float], float] = math.log if positive else float
    middle = level(ordered[half])

    # The half of the history that is nearest the middle is a run of it, whose reach is the median
    # absolute deviation.
    def reaches(start: int) -> tuple[float, float]:
        return middle - level(ordered[start]), level(ordered[start + half]) - middle

    last = len(ordered) - half - 1
    start = bisect.bisect(range(last), False, key=lambda at: operator.le(*reaches(at)))
    spread = _MAD_TO_DEVIATION * min(max(reaches(start)), max(reaches(max(start - 1, 0))))
    spread = max(spread, _LEAST_DEVIATION * (1 if positive else abs(middle)))
    if spread == 0:  # mostly zeros, which give no scale to judge by
        return math.inf
    highest = max(middle + deviations * spread, level(ordered[-_RECURRENCES]) + _MARGIN * spread)
    if not positive:
        return highest
    return math.exp(highest) if highest < math.log(_LARGEST) else math.inf


def _key(name: str, stepping: Sequence[int]) -> str:
    return f"{name} of {','.join(map(str, sorted(stepping)))}"
