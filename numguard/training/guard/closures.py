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
Situation = tuple[type[Optimizer], bool]  # and whether the step begins with gradients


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
    is taken behind a copy too, and watched. So is its first with gradients left from before, or
    with none, since SAM shows what it is only when it has one to climb along.
    """

    def __init__(self) -> None:
        self._is_plain: dict[Situation, bool] = {}

    def must_undo(self, optimizers: Sequence[Optimizer], call: Invocation) -> bool:
        if call.must_undo:
            return True
        if call.closure is not None:
            return not all(self._evaluates_first(situation_of(each)) for each in optimizers)
        # Levenberg-Marquardt is given the data, and differentiates the model itself.
        has_arguments = any(each is not None for each in (*call.args, *call.kwargs.values()))
        held = (parameter for each in optimizers for parameter in parameters_of(each))
        if not has_arguments or any(each.grad is not None for each in held):
            return False
        return not any(map(_is_torchs, (x for each in optimizers for x in type(each).__mro__)))

    def is_new(self, situation: Situation) -> bool:
        return self._evaluates_first(situation) is None

    def learn(self, situations: Sequence[Situation], is_plain: bool) -> None:
        self._is_plain.update(dict.fromkeys(situations, is_plain))

    def evaluate_first(self, optimizers: Sequence[Optimizer], call: Invocation) -> Any:
        """Call the closure now. Each optimizer gets its value, since some step by the loss."""
        closure, situations = call.closure, list(map(situation_of, optimizers))
        assert closure is not None
        with torch.enable_grad():
            loss = call.returned = closure()
        answers = [loss] * len(optimizers)

        def answer() -> Any:
            if answers:
                return answers.pop()
            self.learn(situations, is_plain=False)
            return closure()

        call.use_closure(answer)
        return loss

    def _evaluates_first(self, situation: Situation) -> bool | None:
        if situation not in self._is_plain:
            step = situation[0].step
            closure = inspect.signature(step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                self._is_plain[situation] = False
            elif step.__module__.startswith("torch.optim."):
                self._is_plain[situation] = True
        return self._is_plain.get(situation)


def situation_of(optimizer: Optimizer) -> Situation:
    has_gradients = any(each.grad is not None for each in parameters_of(optimizer))
    return type(internals.innermost(optimizer)), has_gradients


def has_torchs_step(optimizer: Optimizer) -> bool:
    return type(internals.innermost(optimizer)).step.__module__.startswith("torch.optim.")


def _is_torchs(kind: type) -> bool:
    return kind is not Optimizer and kind.__module__.startswith("torch.optim.")


def _is_closure(argument: Any) -> bool:
    return callable(argument) and not isinstance(argument, nn.Module)
