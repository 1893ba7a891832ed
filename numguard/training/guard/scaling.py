"""The guard's side of a `GradScaler`: unscaling, and moving the scale."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.verdict import Decision, Flag, Measure, Verdict

SMALLEST_SCALE = 2.0**-126  # below this, unscaling breaks
_SKIPS_BEFORE_SUSPECTING = 2
_owners: weakref.WeakKeyDictionary[GradScaler, weakref.ref[LossScale]] = weakref.WeakKeyDictionary()


class _Waiting(NamedTuple):
    """Gradients that were there when another optimizer stepped, and so moved the scale."""

    stamp: Any
    scale: Tensor
    findings: list[Tensor] | None


class LossScale:
    """Does the work of `scaler.step` and `scaler.update`, for the one guard that owns `scaler`."""

    def __init__(self, scaler: GradScaler, minimum: float, guarded: Sequence[Gradients]) -> None:
        self.scaler = scaler
        self.minimum = minimum
        self._guarded = guarded
        self._waiting: dict[Gradients, _Waiting] = {}
        self._carried: Tensor | None = None  # in a step of gradients that have waited
        # While bad losses lower the scale: where it stood, and where it is to go back to.
        self._suspected_at = self._to_restore = 0.0
        self._is_cleared = self._has_offended = False
        self._claim()

    def carried_by(
        self, stepping: Sequence[Gradients], has_gradients: bool, device: torch.device
    ) -> Tensor:
        """The scale that these optimizers' gradients carry."""
        if internals.scale_tensor(self.scaler) is None:
            if has_gradients:
                raise RuntimeError(
                    "the guard has a scaler, but no loss has been scaled. Call "
                    "scaler.scale(loss).backward() before guard.step(loss)."
                )
            self.scaler.scale(torch.zeros((), device=device))  # makes the scaler create its state
        waiting = self._still_waiting(stepping[0])
        self._carried = None if waiting is None else waiting.scale
        return self._live() if waiting is None else waiting.scale

    def findings_of(self, gradients: Gradients) -> list[Tensor] | None:
        """The flags of the caller's `scaler.unscale_` of these gradients, or None if none ran."""
        findings = internals.unscale_findings(self.scaler, gradients.optimizer)
        if findings is None and (waiting := self._still_waiting(gradients)) is not None:
            return waiting.findings
        return findings

    def lets_unscale(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's own kernel may unscale, after the check."""
        return self.minimum >= 1 and internals.is_fused(optimizer)

    def note_waiting(self, stepping: Sequence[Gradients]) -> None:
        others = [each for each in self._guarded if each not in stepping]
        scale = self._live().clone() if others else None
        self._waiting = {
            each: self._still_waiting(each) or _Waiting(each.stamp(), scale, self.findings_of(each))
            for each in others
            if scale is not None
        }

    def is_suspect(self, skips_in_a_row: int) -> bool:
        """A loss can hold scaled gradients, as a gradient penalty does, and then overflows with
        them. So only the first bad losses in a row are put down to their batches, and none once
        a lower scale has been the cure.
        """
        is_persistent = skips_in_a_row >= _SKIPS_BEFORE_SUSPECTING
        return (is_persistent or self._has_offended) and not self._is_cleared

    def review(self, verdict: Verdict) -> None:
        """A loss that stays bad at the lowest scale clears the scale, which then goes back."""
        if verdict.ranks_with(Flag.REPLAY):
            return
        if verdict.cause() != "loss":
            self._has_offended |= bool(self._suspected_at)
            self._suspected_at, self._is_cleared = 0.0, False
        elif verdict.decide().lowers_scale:
            self._suspected_at = self._suspected_at or verdict.largest(Measure.SCALE)
        elif self._suspected_at and not verdict.ranks_with(Flag.HEADROOM):
            self._to_restore, self._suspected_at, self._is_cleared = self._suspected_at, 0.0, True
            self._has_offended = False

    def rule(self) -> tuple[Any, ...] | None:
        """What a kernel needs to move the scale, if that is all there is to do."""
        if self._carried is not None:
            return None
        scaler = self.scaler
        factors = scaler.get_growth_factor(), scaler.get_backoff_factor()
        tracker = internals.growth_tracker(scaler)
        return self._live(), tracker, *factors, scaler.get_growth_interval(), self.minimum

    def end_step(self, stepping: Sequence[Optimizer], decision: Decision | None) -> None:
        """Grow after good steps, back off after an overflow, and hold still for any other skip."""
        if decision is not None:
            move = self._move if self._carried is None else self._move_again
            move(self._live(), internals.growth_tracker(self.scaler), decision)
        if self._to_restore:
            self._live().fill_(self._to_restore)
            self._to_restore = 0.0
        self.pass_over(stepping)

    def pass_over(self, stepping: Sequence[Optimizer]) -> None:
        """End the scaler's step, and leave the scale where it is."""
        internals.end_scaler_step(self.scaler)

    def _move(self, scale: Tensor, tracker: Tensor, decision: Decision) -> None:
        if decision.skip is False:
            internals.update_scale_(self.scaler, scale, tracker, torch.zeros_like(scale))
            return
        skip = torch.as_tensor(decision.skip, device=scale.device)
        back_off = torch.as_tensor(decision.back_off, device=scale.device)
        next_scale, next_tracker = scale.clone(), tracker.clone()
        internals.update_scale_(self.scaler, next_scale, next_tracker, back_off.float())
        next_scale = torch.where(back_off, next_scale.clamp(min=self.minimum), next_scale)
        hold = skip & ~back_off
        torch.where(hold, scale, next_scale, out=scale)
        torch.where(hold, tracker, next_tracker, out=tracker)

    def _move_again(self, scale: Tensor, tracker: Tensor, decision: Decision) -> None:
        """One backward pass moves the scale once, however many optimizers step after it."""
        assert self._carried is not None
        lowers = torch.as_tensor(decision.lowers_scale, device=scale.device).bool()
        lowered = (self._carried * self.scaler.get_backoff_factor()).clamp(min=self.minimum)
        torch.where(lowers, lowered, scale, out=scale)
        tracker.masked_fill_(lowers, 0)

    def _live(self) -> Tensor:
        scale = internals.scale_tensor(self.scaler)
        assert scale is not None
        return scale

    def _still_waiting(self, gradients: Gradients) -> _Waiting | None:
        waiting = self._waiting.get(gradients)
        return waiting if waiting is not None and gradients.has_stamp(waiting.stamp) else None

    def _claim(self) -> None:
        owner = _owners[self.scaler]() if self.scaler in _owners else None
        # A new guard over the same optimizers is a replacement, not a rival.
        ours = {id(each.optimizer) for each in self._guarded}
        if owner is not None and any(id(each.optimizer) not in ours for each in owner._guarded):
            raise ValueError(
                "another StepGuard already owns this scaler, and each would move the scale under "
                "the other. Give one guard a list of all the optimizers, or delete the other first."
            )
        _owners[self.scaler] = weakref.ref(self)


class LentScale(LossScale):
    """For a program that calls `scaler.update()` itself, perhaps for other optimizers too."""

    def lets_unscale(self, optimizer: Optimizer) -> bool:
        return False  # as after `scaler.step`, at any scale

    def note_waiting(self, stepping: Sequence[Gradients]) -> None:
        """The scale stays until all have stepped."""

    def rule(self) -> None:
        return None

    def end_step(self, stepping: Sequence[Optimizer], decision: Decision | None) -> None:
        scale = self._live()
        lowers = False if decision is None else decision.lowers_scale
        found_inf = torch.zeros_like(scale).add_(lowers)
        for optimizer in stepping:
            internals.note_scaler_step(self.scaler, optimizer, found_inf)

    def pass_over(self, stepping: Sequence[Optimizer]) -> None:
        self.end_step(stepping, None)

    def _claim(self) -> None:
        """Any number of guards can share it."""


def reciprocal(scale: Tensor) -> Tensor:
    """Rounded as the scaler rounds it, which is through float64 wherever that exists."""
    return scale.reciprocal() if scale.is_mps else scale.double().reciprocal().float()
