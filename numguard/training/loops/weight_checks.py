"""Looking now and then at every optimizer's weights, which finite gradients do not vouch for."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

from torch.optim import Optimizer

from numguard.ops.finite.check import all_finite
from numguard.training.guard.good_copies import copyable_values, unless_mask

_EVERY = 100


class WeightChecks:
    """At an optimizer's first step, at every hundredth, and when it is freed or the script ends.

    Attributes:
        sound_at: how many steps had been taken at the last check that found the weights sound.
    """

    def __init__(self) -> None:
        self.sound_at = 0
        self._has_found = False
        self._pid = os.getpid()
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def are_bad(self, optimizer: Optimizer, steps_taken: int) -> bool:
        """Before a step. It looks only if a check is due."""
        own_steps = self._steps[optimizer] = self._steps.get(optimizer, -1) + 1
        if own_steps == 0:
            weakref.finalize(optimizer, self._check, optimizer.param_groups).atexit = False
        if own_steps % _EVERY == 0:
            self._check(optimizer.param_groups)
            self.sound_at = self.sound_at if self._has_found else steps_taken
        return self._has_found

    def are_bad_at_end(self) -> bool:
        for optimizer in list(self._steps):
            self._check(optimizer.param_groups)
        return self._has_found

    def _check(self, groups: list[dict[str, Any]]) -> None:
        with contextlib.suppress(RuntimeError):  # the GPU may be dead
            self._has_found |= os.getpid() == self._pid and has_bad_weight(groups)


def has_bad_weight(groups: list[dict[str, Any]]) -> bool:
    """A parameter that holds only 0 and -inf is a mask."""
    weights = [each.detach() for group in groups for each in group["params"] if each.requires_grad]
    if all_finite(weights):
        return False
    return not all_finite([unless_mask(x) for x in map(copyable_values, weights) if x is not None])
