"""The guard's side of a `GradScaler`: unscaling, and moving the scale."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.verdict import Decision, Flag, Measure, Verdict
from numguard.training.guard.waiting import WaitingGradients

SMALLEST_SCALE = 2.0**-126  # below this, unscaling breaks
_LEAST_USABLE = 2.0**-30  # at a smaller scale, float16 gradients are zero in any real run
_SKIPS_BEFORE_SUSPECTING = 2
_owners: weakref.WeakKeyDictionary[GradScaler, weakref.ref[LossScale]] = weakref.WeakKeyDictionary()


class LossScale:
    """Does the work of `scaler.step` and `scaler.update`, for the one guard that owns `scaler`."""

    def __init__(
        self, scaler: GradScaler, min_scale: float | None, guarded: Sequence[Gradients]
    ) -> None:
        self.scaler = scaler
        self._min_scale = min_scale
        self._guarded = guarded
        self._waiting = WaitingGradients(scaler)
        self._carried: Tensor | None = None  # in a step of gradients that have waited
        # While bad losses lower the scale: where it stood, and where it is to go back to.
        self._suspected_at = self._to_restore = 0.0
        self._is_cleared = self._has_offended = False
        # By the optimizers that step: where their overflows in a row began, and where the scale is
        # held if those went on at the smallest one.
        self._fell_from: dict[tuple[int, ...], float] = {}
        self._held_at: dict[tuple[int, ...], float] = {}
        self._claim()

    @property
    def minimum(self) -> float:
        """The scale backs off only from above this, so it never gets below the smallest."""
        lowest = SMALLEST_SCALE / self.scaler.get_backoff_factor()
        return max(self._min_scale or 0, lowest, *self._held_at.values())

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
        waiting = self._waiting.get(stepping[0])
        self._carried = None if waiting is None else waiting.scale
        return self._live() if waiting is None else waiting.scale

    def findings_of(self, gradients: Gradients) -> list[Tensor] | None:
        """The flags of the caller's `scaler.unscale_` of these gradients, or None if none ran."""
        findings = internals.unscale_findings(self.scaler, gradients.optimizer)
        if findings is None and (waiting := self._waiting.get(gradients)) is not None:
            return waiting.findings
        return findings

    def note_waiting(self, stepping: Sequence[Gradients]) -> None:
        """The first step after a backward pass moves the scale under all other optimizers."""
        others = [each for each in self._guarded if each not in stepping]
        scale = self._live().clone() if others and self._carried is None else None
        for each in others:
            if scale is not None and self._waiting.get(each) is None:
                self._waiting.add(each, scale)
            if (waiting := self._waiting.get(each)) is not None:
                waiting.findings = self.findings_of(each)
        for each in stepping:
            self._waiting.discard(each)

    def is_suspect(self, skips_in_a_row: int) -> bool:
        """A loss can hold scaled gradients, as a gradient penalty does, and then overflows with
        them. So only the first bad losses in a row are put down to their batches, and none once
        a lower scale has been the cure.
        """
        is_persistent = skips_in_a_row >= _SKIPS_BEFORE_SUSPECTING
        return (is_persistent or self._has_offended) and not self._is_cleared

    def review(self, stepping: Sequence[int], verdict: Verdict) -> None:
        """A scale that has come down in vain goes back to where it was."""
        # Ranks that decide alone must keep one scale, whichever of them replays.
        if verdict.ranks_with(Flag.ALONE) or not verdict.ranks_with(Flag.REPLAY):
            self._review_loss(verdict)
            if self._min_scale is None:
                self._review_gradients(tuple(stepping), verdict)

    def give_back(self) -> None:
        """When the guard gives up: leave the scale as it was before the trouble."""
        hopeless = (self._fell_from[each] for each in self._held_at)
        self._to_restore = max(self._to_restore, self._suspected_at, *hopeless)
        self._suspected_at, self._held_at = 0.0, {}
        self._restore()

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
        self._restore()
        self.pass_over(stepping)

    def pass_over(self, stepping: Sequence[Optimizer]) -> None:
        """End the scaler's step, and leave the scale where it is."""
        internals.end_scaler_step(self.scaler)

    def _review_loss(self, verdict: Verdict) -> None:
        """A loss that is still bad at a scale of 1, or at `min_scale`, clears the scale."""
        if verdict.cause() != "loss":
            self._has_offended |= bool(self._suspected_at)
            self._suspected_at, self._is_cleared = 0.0, False
            return
        scale = verdict.largest(Measure.SCALE)
        if verdict.decide().lowers_scale:
            self._suspected_at = self._suspected_at or scale
        is_lowest = scale <= (self._min_scale or 1) or not verdict.ranks_with(Flag.HEADROOM)
        if self._suspected_at and is_lowest:
            self._to_restore, self._suspected_at, self._is_cleared = self._suspected_at, 0.0, True
            self._has_offended = False

    def _review_gradients(self, key: tuple[int, ...], verdict: Verdict) -> None:
        """Once the smallest scale has failed, a usable one is held, so that the skips count."""
        decision, scale = verdict.decide(), verdict.largest(Measure.SCALE)
        if scale < SMALLEST_SCALE:  # it was loaded so
            self._to_restore = 1.0
        elif decision.back_off:
            start = self._fell_from.setdefault(key, scale if scale > _LEAST_USABLE else 1.0)
            if not (decision.lowers_scale or key in self._held_at):
                held = min(1.0, start * self.scaler.get_backoff_factor())
                self._to_restore = self._held_at[key] = held
        elif not decision.skip:
            start = self._fell_from.pop(key, 0.0)
            if self._held_at.pop(key, None) or scale < _LEAST_USABLE:
                self._to_restore = start

    def _restore(self) -> None:
        if self._to_restore:
            self._live().fill_(self._to_restore)
            self._to_restore = 0.0

    def _move(self, scale: Tensor, tracker: Tensor, decision: Decision) -> None:
        if decision.skip is False:
            internals.update_scale_(self.scaler, scale, tracker, torch.zeros_like(scale))
            return
        skip = torch.as_tensor(decision.skip, device=scale.device)
        back_off = torch.as_tensor(decision.back_off, device=scale.device)
        next_scale, next_tracker = scale.clone(), tracker.clone()
        internals.update_scale_(self.scaler, next_scale, next_tracker, back_off.float())
        lowered = next_scale.masked_fill(scale < SMALLEST_SCALE, 1.0)  # as in the kernel
        next_scale = torch.where(back_off, lowered.clamp(min=self.minimum), next_scale)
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

    _update: contextlib.ExitStack | None = None  # while the next `update` is to be corrected

    def note_waiting(self, stepping: Sequence[Gradients]) -> None:
        """The scale stays until all have stepped."""

    def rule(self) -> None:
        return None

    def end_step(self, stepping: Sequence[Optimizer], decision: Decision | None) -> None:
        scale = self._live()
        lowers = False if decision is None else decision.lowers_scale
        found_inf = torch.zeros_like(scale).add_(lowers)
        skip = False if decision is None else decision.skip
        if skip is not False and not internals.has_scaler_stepped(self.scaler):
            # Unless it backs off, `update` will count this skip toward the scale's growth.
            internals.growth_tracker(self.scaler).sub_(torch.as_tensor(skip).int())
        for optimizer in stepping:
            internals.note_scaler_step(self.scaler, optimizer, found_inf)
        # Other optimizers may yet need the scale, so nothing may move it before `update` does.
        may_sink = lowers is not False and self._min_scale is not None
        if (self._to_restore or may_sink) and self._update is None:
            self._update = contextlib.ExitStack()
            self._update.enter_context(seams.wrapped(type(self.scaler), "update", self._correct))

    def pass_over(self, stepping: Sequence[Optimizer]) -> None:
        self.end_step(stepping, None)

    def _correct(self, run: Callable[[], None], scaler: GradScaler, *_: Any) -> None:
        run()
        if scaler is self.scaler and self._update is not None:
            self._update.close()
            self._update = None
            self._live().clamp_(min=self.minimum)
            self._restore()

    def _claim(self) -> None:
        """Any number of guards can share it."""


def reciprocal(scale: Tensor) -> Tensor:
    """Rounded as the scaler rounds it, which is through float64 wherever that exists."""
    return scale.reciprocal() if scale.is_mps else scale.double().reciprocal().float()
