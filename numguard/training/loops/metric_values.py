"""What a torchmetrics `Metric` has gathered, and taking one step's share out of it."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from numguard._torch import for_training as internals
from numguard._torch.for_training import COMPUTED_VALUE, STEP_VALUE, UPDATE_COUNT

Values = dict[str, Any]  # the attributes of a metric, or a copy of those that an update changes


def metrics_among(objects: Iterable[object]) -> list[Any]:
    package = sys.modules.get("torchmetrics")
    return [each for each in objects if package and isinstance(each, package.Metric)]


def mark_of(metric: Any) -> tuple[Any, ...]:
    """Changes whenever the metric does. It reads no tensor."""
    states = (getattr(metric, key) for key in internals.metric_defaults(metric))
    marks = [(id(each), _writes_to(each)) for each in states]
    return getattr(metric, UPDATE_COUNT), id(getattr(metric, STEP_VALUE)), marks


def values_of(metric: Any) -> Values:
    states = {key: _copy(getattr(metric, key)) for key in internals.metric_defaults(metric)}
    return states | {key: getattr(metric, key) for key in (UPDATE_COUNT, STEP_VALUE)}


class Share:
    """What one step has added to a metric. Make it as the step ends.

    If the step's verdict is known, `take_out` is all it needs. If not, the next step will add to
    the same sums before it is. So `take_out_if` lets the device choose between the old and the new
    tensors at once, and leaves only lists and counts to a later `take_out`.
    """

    def __init__(self, metric: Any, before: Values | None) -> None:
        """`before` is None for a metric that the step has made."""
        self.metric = metric
        defaults = internals.metric_defaults(metric)
        now = {key: getattr(metric, key) for key in (*defaults, UPDATE_COUNT, STEP_VALUE)}
        if before is None or now[UPDATE_COUNT] < before[UPDATE_COUNT]:  # the step has reset it
            before = {key: _copy(each, now[key]) for key, each in defaults.items()}
            before |= {UPDATE_COUNT: 0, STEP_VALUE: None}
        self._before, self._count, self._step_value = before, now[UPDATE_COUNT], now[STEP_VALUE]
        lists = [key for key in defaults if type(before[key]) is type(now[key]) is list]
        self._lengths = {key: len(now[key]) for key in lists}
        self._tensors = [key for key in defaults if key not in self._lengths]

    def take_out_if(self, is_bad: Tensor) -> None:
        """Tensors that grow, or lie on another device, are left to `take_out` too."""
        if not all(self._can_choose(key, is_bad) for key in self._tensors):
            return
        for key in self._tensors + [STEP_VALUE] * self._can_choose(STEP_VALUE, is_bad):
            old, now = self._before[key].detach(), getattr(self.metric, key)
            setattr(self.metric, key, torch.where(is_bad, old.to(now.dtype), now))
        self._tensors, self._step_value = [], getattr(self.metric, STEP_VALUE)

    def take_out(self, values: Values) -> None:
        """From the metric's own attributes, or from a copy that was made since the step."""
        if values[UPDATE_COUNT] < self._count:  # it has been reset since
            return
        before = self._before
        if self._tensors:  # what a later step has added cannot be told apart, and goes too
            values.update({key: _copy(before[key]) for key in [*self._tensors, *self._lengths]})
            values[UPDATE_COUNT] = before[UPDATE_COUNT]
        else:
            for key, length in self._lengths.items():
                values[key] = before[key] + values[key][length:]
            values[UPDATE_COUNT] -= self._count - before[UPDATE_COUNT]
        if values[STEP_VALUE] is self._step_value:
            values[STEP_VALUE] = before[STEP_VALUE]
        values[COMPUTED_VALUE] = None

    def _can_choose(self, key: str, is_bad: Tensor) -> bool:
        old, now = self._before[key], getattr(self.metric, key)
        return (
            isinstance(old, Tensor)
            and isinstance(now, Tensor)
            and old.device == now.device == is_bad.device
            and old.shape in ((), now.shape)
        )


def _writes_to(state: Any) -> int:
    if isinstance(state, Tensor):
        return internals.write_count(state)
    return len(state) if isinstance(state, list) else 0


def _copy(state: Any, beside: Any = None) -> Any:
    if not isinstance(state, Tensor):
        return copy.copy(state)
    device = beside.device if isinstance(beside, Tensor) else state.device
    return state.detach().to(device, copy=True, non_blocking=device.type != "cpu")
