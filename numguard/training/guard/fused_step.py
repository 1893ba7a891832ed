"""A step whose check, decision and clipping are kernels of the extension: csrc/core/step.h."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from numguard._core import deferred
from numguard._core.arrays import dense_values
from numguard._trees import spell
from numguard.ops.finite.naming import describe_scan
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.huge import StepReport
from numguard.training.guard.step import Checks, Step
from numguard.training.guard.verdict import Decision, Flag, Measure, Verdict

_SKIP, _LOWERS_SCALE = range(2)  # the cells of a StepOutcome


class FusedStep(Step):
    """Whatever the extension declines, such as a sparse gradient, is left to `Step`."""

    _checked: Any = None
    _has_moved_scale = False

    def _inspect(self, checks: Checks, buffers: BufferKeeper, may_wait: bool) -> FiniteReport:
        verdict, scaling = self.verdict, None
        if self._loss_scale is not None:
            scaling = self._scale, self._loss_scale.minimum
        # The norm of a model's shards takes a collective.
        is_sharded = any(each.is_sharded for each in self._collected)
        as_they_are = [each for each in self._collected if each not in self._to_unscale]
        if buffers.table is not None and verdict.device == self.device:
            self._checked = buffers.table.check(
                checks.terms,
                [self._group(each, checks) for each in as_they_are],
                [self._group(each, checks) for each in self._to_unscale],
                *verdict.place,
                sum(1 << flag for flag in checks.raised),
                scaling,
                checks.limits,
                None if is_sharded else checks.max_norm,
            )
        if (checked := self._checked) is None:
            return super()._inspect(checks, buffers, may_wait)
        verdict.lie_in(checked.memory)
        if deferred.may_be_kept_beyond(self.device):
            deferred.raise_flag(verdict.flag(Flag.DEFERRED))
        if not (found := checked.scan):
            return FiniteReport(checked.checked, [])
        report = FiniteReport(checked.checked, partial(describe_scan, found, None))
        return StepReport(
            report, partial(_huge_names, verdict, found, checked.memory, checked.huge_at)
        )

    def settle(self, buffers: BufferKeeper, on_device: bool) -> Decision:
        if self._checked is None:
            return super().settle(buffers, on_device)
        rule = None if self._loss_scale is None else self._loss_scale.rule()
        buffers.note_outside_writes()
        if not self._checked.settle(buffers.table, rule):
            return super().settle(buffers, on_device)
        buffers.end_step()
        self._has_moved_scale = rule is not None
        if self._unscaled_in_kernel:  # the scaler's own tensor has moved on
            self._scale = self.verdict.flag(Measure.SCALE)
        if not on_device:
            return self.verdict.decide()
        self.verdict.start_reading()
        memory, outcome = self._checked.memory, self._checked.outcome_at
        is_needed = self._loss_scale is not None and rule is None
        lowers_scale = memory[outcome + _LOWERS_SCALE] if is_needed else None
        return Decision(memory[outcome + _SKIP], lowers_scale=lowers_scale)

    def clip(self, max_norm: float) -> Tensor:
        if self._checked is None or (norm := self._checked.norm) is None:
            return super().clip(max_norm)
        self._checked.clip()
        return norm

    def update_scale(self, decision: Decision | None) -> None:
        super().update_scale(None if self._has_moved_scale else decision)

    def _group(self, optimizer: Gradients, checks: Checks) -> tuple[Any, ...]:
        gradients = self._collected[optimizer]
        if optimizer.is_sharded:
            gradients = [None if each is None else dense_values(each) for each in gradients]
        return optimizer.names, gradients, *self._use(optimizer, checks)


def _huge_names(verdict: Verdict, scan: Any, memory: Tensor, start: int) -> list[str]:
    if not verdict.own(Flag.HUGE):
        return []
    marks = memory.cpu().view(torch.uint8)[start:]
    return [spell(scan.describe(place)[0]) for place in marks.nonzero().flatten().tolist()]
