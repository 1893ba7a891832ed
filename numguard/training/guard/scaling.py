"""The guard's side of a `GradScaler`: unscaling, and moving the scale."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.training.guard.verdict import Decision

_owners: weakref.WeakKeyDictionary[GradScaler, weakref.ref[LossScale]] = weakref.WeakKeyDictionary()


class LossScale:
    """Does the work of `scaler.step` and `scaler.update`, for the one guard that owns `scaler`."""

    def __init__(self, scaler: GradScaler, minimum: float, optimizers: Sequence[Optimizer]) -> None:
        owner = _owners[scaler]() if scaler in _owners else None
        # A new guard over the same optimizers is a replacement, not a rival.
        if owner is not None and not set(map(id, owner._optimizers)) <= set(map(id, optimizers)):
            raise ValueError(
                "another StepGuard already owns this scaler, and each would move the scale under "
                "the other. Give one guard a list of all the optimizers, or delete the other first."
            )
        _owners[scaler] = weakref.ref(self)
        self.scaler = scaler
        self.minimum = minimum
        self._optimizers: Sequence[Optimizer] = optimizers

    def current(self, has_gradients: bool, device: torch.device) -> Tensor:
        """The live scale, which the gradients carry."""
        if internals.scale_tensor(self.scaler) is None:
            if has_gradients:
                raise RuntimeError(
                    "the guard has a scaler, but no loss has been scaled. Call "
                    "scaler.scale(loss).backward() before guard.step(loss)."
                )
            self.scaler.scale(torch.zeros((), device=device))  # makes the scaler create its state
        scale = internals.scale_tensor(self.scaler)
        assert scale is not None
        return scale

    def update(self, scale: Tensor, decision: Decision) -> None:
        """Grow after good steps, back off after an overflow, and hold still for any other skip."""
        tracker = internals.growth_tracker(self.scaler)
        if decision.skip is False:
            internals.update_scale_(self.scaler, scale, tracker, torch.zeros_like(scale))
        else:
            skip = torch.as_tensor(decision.skip, device=scale.device)
            back_off = torch.as_tensor(decision.back_off, device=scale.device)
            next_scale, next_tracker = scale.clone(), tracker.clone()
            internals.update_scale_(self.scaler, next_scale, next_tracker, back_off.float())
            next_scale = torch.where(back_off, next_scale.clamp(min=self.minimum), next_scale)
            hold = skip & ~back_off
            torch.where(hold, scale, next_scale, out=scale)
            torch.where(hold, tracker, next_tracker, out=tracker)
        internals.end_scaler_step(self.scaler)


def reciprocal(scale: Tensor) -> Tensor:
    """Rounded as the scaler rounds it, which is through float64 wherever that exists."""
    return scale.reciprocal() if scale.is_mps else scale.double().reciprocal().float()
