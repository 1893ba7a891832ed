"""Steps with a closure, and steps that can only be judged once they have moved the weights."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.optimizer_state.parameters import parameters_of

Closure = Callable[[], Any]


@dataclasses.dataclass
class Invocation:
    """A call of an optimizer's `step`, which the guard makes or leaves out."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    step: Callable[..., Any] | None = None  # by default, each optimizer's own
    must_undo: bool = False  # whatever the optimizer
    returned: Any = None  # what the caller is to get

    def __call__(self, optimizer: Optimizer) -> Any:
        self.returned = (self.step or optimizer.step)(*self.args, **self.kwargs)
        return self.returned

    @property
    def closure(self) -> Closure | None:
        return self.kwargs.get("closure") or next(filter(_is_closure, self.args), None)

    def use_closure(self, closure: Closure) -> None:
        given = self.closure
        self.args = tuple(closure if each is given else each for each in self.args)
        if self.kwargs.get("closure") is given:
            self.kwargs = {**self.kwargs, "closure": closure}


class Habits:
    """Learns which optimizers call their closure just once, before they move the weights.

    The guard can call that closure for them, and then check and skip as usual. Any other step is
    taken behind a copy of the state. torch's own optimizers are known. The first step of any other
    is taken behind a copy too, and watched.
    """

    def __init__(self) -> None:
        self._is_plain: dict[type, bool] = {}

    def must_undo(self, optimizers: Sequence[Optimizer], call: Invocation) -> bool:
        if call.must_undo:
            return True
        if call.closure is not None:
            return not all(map(self._evaluates_first, optimizers))
        # Levenberg-Marquardt is given the data, and differentiates the model itself.
        has_arguments = any(each is not None for each in (*call.args, *call.kwargs.values()))
        held = (parameter for each in optimizers for parameter in parameters_of(each))
        if not has_arguments or any(each.grad is not None for each in held):
            return False
        return not any(map(_is_torchs, (x for each in optimizers for x in type(each).__mro__)))

    def is_new(self, optimizer: Optimizer) -> bool:
        return self._evaluates_first(optimizer) is None

    def learn(self, optimizer: Optimizer, is_plain: bool) -> None:
        self._is_plain[type(internals.innermost(optimizer))] = is_plain

    def evaluate_first(self, optimizers: Sequence[Optimizer], call: Invocation) -> Any:
        """Call the closure now. Each optimizer gets its value, since some step by the loss."""
        closure = call.closure
        assert closure is not None
        with torch.enable_grad():
            loss = call.returned = closure()
        answers = [loss] * len(optimizers)

        def answer() -> Any:
            if answers:
                return answers.pop()
            for each in optimizers:
                self.learn(each, is_plain=False)
            return closure()

        call.use_closure(answer)
        return loss

    def _evaluates_first(self, optimizer: Optimizer) -> bool | None:
        kind = type(internals.innermost(optimizer))
        if kind not in self._is_plain:
            closure = inspect.signature(kind.step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                self._is_plain[kind] = False
            elif has_torchs_step(optimizer):
                self._is_plain[kind] = True
        return self._is_plain.get(kind)


def has_torchs_step(optimizer: Optimizer) -> bool:
    return type(internals.innermost(optimizer)).step.__module__.startswith("torch.optim.")


def _is_torchs(kind: type) -> bool:
    return kind is not Optimizer and kind.__module__.startswith("torch.optim.")


def _is_closure(argument: Any) -> bool:
    return callable(argument) and not isinstance(argument, nn.Module)
