"""Finding the modules that an optimizer trains, and keeping good copies of their buffers."""

from __future__ import annotations

import gc
import itertools
import weakref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numguard._torch import for_tracing
from numguard._torch import for_training as internals
from numguard._trees import NamePatterns
from numguard.ops.finite.check import all_finite
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.good_copies import copyable_values

MOST_SEARCHES = 8  # each walks the whole heap, and a program may make an optimizer for each image
_MOST_BYTES = 2**26  # of a model's buffers; nobody has asked for these copies


class FoundModels:
    def __init__(self) -> None:
        self.keepers: weakref.WeakSet[BufferKeeper] = weakref.WeakSet()
        self._searches = 0

    def add(self, optimizer: Optimizer) -> None:
        """After its first good step."""
        self._searches += 1
        for model in owners(optimizer) if self._searches <= MOST_SEARCHES else ():
            if any(True for _ in model.buffers()) and all(
                x.model is not model for x in self.keepers
            ):
                left_out = [
                    *too_large(model),
                    *(name for name, x in _buffers(model).items() if not all_finite(x)),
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


def too_large(model: nn.Module) -> list[str]:
    """The names of the buffers to do without, so that the others can be copied at each step."""
    sizes = sorted((each.nbytes, name) for name, each in _buffers(model).items())
    totals = itertools.accumulate(size for size, _ in sizes)
    return [name for (_, name), total in zip(sizes, totals, strict=True) if total > _MOST_BYTES]


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    named = ((name, copyable_values(each)) for name, each in nn.Module.named_buffers(model))
    return {name: values for name, values in named if values is not None}


def owners(optimizer: Optimizer) -> list[nn.Module]:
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
