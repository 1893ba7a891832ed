"""Finding the modules that an optimizer trains, and keeping good copies of their buffers."""

from __future__ import annotations

import gc
import weakref

import torch
from torch import nn
from torch.optim import Optimizer

from numguard._torch import for_tracing
from numguard._torch import for_training as internals
from numguard._trees import NamePatterns
from numguard.ops.finite.check import all_finite
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.good_copies import copyable_values

_MOST_SEARCHES = 8  # each walks the whole heap, and a program may make an optimizer for each image
_LARGEST_BUFFER = 2**26  # in bytes; nobody has asked for these copies


class FoundModels:
    def __init__(self) -> None:
        self.keepers: weakref.WeakSet[BufferKeeper] = weakref.WeakSet()
        self._searches = 0

    def add(self, optimizer: Optimizer) -> None:
        """After its first good step."""
        self._searches += 1
        for model in _owners(optimizer) if self._searches <= _MOST_SEARCHES else ():
            buffers = {name: copyable_values(each) for name, each in model.named_buffers()}
            if buffers and not any(each.model is model for each in self.keepers):
                left_out = [
                    name
                    for name, each in buffers.items()
                    if each is not None and (each.nbytes > _LARGEST_BUFFER or not all_finite(each))
                ]
                with torch.no_grad():
                    self.keepers.add(keeper := BufferKeeper(model, NamePatterns(left_out), {}))
                # Only the optimizer holds it, so that a model is freed as it would be without it.
                vars(optimizer).setdefault("_numguard_keepers", []).append(keeper)

    def refresh(self) -> None:
        with torch.no_grad():
            for keeper in self.keepers:
                keeper.refresh()

    def settle(self, roll_back: bool) -> None:
        with torch.no_grad():
            for keeper in self.keepers:
                keeper.settle(roll_back)


def _owners(optimizer: Optimizer) -> list[nn.Module]:
    """The outermost modules that hold any of its parameters."""
    trained = set(map(id, parameters_of(optimizer)))
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    inner = {id(child) for each in modules for _, child in for_tracing.own_submodules(each)}
    return [
        root
        for root in modules
        if id(root) not in inner and internals.is_built(root)
        if not trained.isdisjoint(map(id, nn.Module.parameters(root)))
    ]
