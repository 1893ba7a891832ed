"""An optimizer as the guard sees it: its gradients by name, and whether it can skip by itself."""

from __future__ import annotations

import inspect
import operator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numguard.optimizer_state.parameters import HeldParameter, held_parameters, parameters_of


class Gradients:
    """The gradients that `optimizer` would use now. `collect` again after each backward pass."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        arguments = inspect.signature(type(optimizer).step).parameters
        if "closure" in arguments and arguments["closure"].default is inspect.Parameter.empty:
            raise ValueError(
                f"{type(optimizer).__name__} needs a closure, and moves the weights between its "
                "own evaluations, so there is no one point at which to check and skip. Call "
                "numguard.check_finite_ inside the closure instead."
            )
        self.optimizer = optimizer
        self._model = model
        self.parameters: list[Tensor] = []
        self.held: list[HeldParameter] = []
        self._names: list[str] = []
        self._follow_parameters()

    def collect(self) -> tuple[list[str], list[Tensor]]:
        """The names and the gradients. The guard keeps neither past the step."""
        self._follow_parameters()
        gradients = [parameter.grad for parameter in self.parameters]
        names = [
            name for name, each in zip(self._names, gradients, strict=True) if each is not None
        ]
        return names, [each for each in gradients if each is not None]

    def has_all_state(self) -> bool:
        """A fused step that is skipped on the device leaves the state it creates uninitialised."""
        state = self.optimizer.state
        stateless = isinstance(self.optimizer, torch.optim.SGD)
        return all(
            parameter.grad is None or state.get(parameter)
            for group in self.optimizer.param_groups
            if not (stateless and group["momentum"] == 0)
            for parameter in group["params"]
        )

    def _follow_parameters(self) -> None:
        # Groups can be added and parameters replaced at any time, but naming them is slow.
        now = parameters_of(self.optimizer)
        if len(now) != len(self.parameters) or not all(map(operator.is_, now, self.parameters)):
            self.parameters = now
            self.rename()

    def rename(self) -> None:
        self.held = held_parameters(self._model, self.optimizer)
        self._names = [f"{each.name}.grad" for each in self.held]
