"""An optimizer as the guard sees it: its gradients by name, and whether it can skip by itself."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numguard._core.arrays import dense_values
from numguard._torch import for_training as internals
from numguard._torch.for_ops import is_dtensor
from numguard.optimizer_state.parameters import HeldParameter, held_parameters

_gradient_of = operator.attrgetter("grad")
_parameters_in = operator.itemgetter("params")


class Gradients:
    """The gradients that `optimizer` would use now. `collect` again after each backward pass.

    What runs at every step loops in C, since a model may have a thousand parameters.
    """

    _with_state: list[Tensor]
    _stateless: list[Tensor]

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # it may be the one that holds the guard
        self._model = model
        self.parameters: list[Tensor] = []
        self.rename()
        self.follow_parameters()

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def collect(self) -> list[Tensor | None]:
        """One for each parameter. The guard keeps none past the step."""
        self.follow_parameters()
        return list(map(_gradient_of, self.parameters))

    def has_all_state(self) -> bool:
        """A fused step that is skipped on the device leaves the state it creates uninitialised."""
        state = self.optimizer.state
        if not (state and _are_same(state, self._with_state) and all(state.values())):
            self._with_state = list(state) if all(state.values()) else []
            self._stateless = [each for each in self.parameters if not state.get(each)]
        if not self._stateless:
            return True
        if isinstance(self.optimizer, torch.optim.SGD):
            needing = (group for group in self.optimizer.param_groups if group["momentum"] != 0)
            held = itertools.chain.from_iterable(map(_parameters_in, needing))
            return all(each.grad is None or state.get(each) for each in held)
        return all(each.grad is None for each in self._stateless)

    def refuse_float16(self) -> None:
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if parameter.grad is not None and parameter.grad.dtype is torch.float16:
                raise ValueError(
                    f"{name} is float16, and would underflow when unscaled. With a scaler, keep "
                    "the weights in float32 and use autocast."
                )

    def stamp(self) -> Any:
        """Something by which to tell later whether the gradients are still the present ones."""
        present = [each for each in self.collect() if each is not None]
        shards = map(dense_values, present) if self.is_sharded else ()  # FSDP adds to these
        counts = list(map(internals.write_count, itertools.chain(present, shards)))
        return list(map(weakref.ref, present)), counts

    def has_stamp(self, stamp: Any) -> bool:
        now = self.stamp()
        return now[1] == stamp[1] and _are_same(*([x() for x in each[0]] for each in (now, stamp)))

    def follow_parameters(self) -> None:
        # Groups can be added and parameters replaced at any time, but naming them is slow.
        groups = map(_parameters_in, self.optimizer.param_groups)
        now = list(itertools.chain.from_iterable(groups))
        if not _are_same(now, self.parameters):
            self.parameters = now
            self.rename()

    def rename(self) -> None:
        self.held: list[HeldParameter] = held_parameters(self._model, self.optimizer)
        self.names = [f"{each.name}.grad" for each in self.held]
        self.is_sharded = any(is_dtensor(each.tensor) for each in self.held)
        self._with_state = []
        self._stateless = self.parameters


def _are_same(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
