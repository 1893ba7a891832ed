"""The order of a guarded step, from its check to the reading of its verdict."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from numguard._core import deferred
from numguard._torch import for_training as internals
from numguard.errors import MissingGradientError, NumguardError
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state import loaded_rates
from numguard.training.guard import accelerated, surroundings
from numguard.training.guard.audit import Auditor
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.fused_step import FusedStep
from numguard.training.guard.gathered import Gathered
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.idle import idle_error
from numguard.training.guard.result import Request, StepResult
from numguard.training.guard.row_repair import RowRepair
from numguard.training.guard.scaling import LossScale
from numguard.training.guard.skip_log import SkipLog
from numguard.training.guard.spikes import SpikeDetector
from numguard.training.guard.step import Checks, Step
from numguard.training.guard.verdict import Decision, Flag, Measure, Verdict


class Stepper:
    """The inside of a `StepGuard`, which sets these attributes. Replay works on this much of it."""

    model: nn.Module
    optimizers: list[Optimizer]
    max_grad_norm: float | None
    _allow_idle: bool
    _defer: bool | None
    _group: dist.ProcessGroup | None
    _gradients: list[Gradients]
    _scale: LossScale | None
    _buffers: BufferKeeper
    _auditor: Auditor
    _log: SkipLog
    _steps: int
    _unread: tuple[StepResult, list[int], Verdict, NumguardError | None] | None
    _error: NumguardError | None
    # Defaults on the class also serve a guard that an earlier release pickled.
    _spikes: SpikeDetector | None = None
    _rows: RowRepair | None = None
    _replayer: Any = None
    _is_flushed = True  # unlike `_unread`, the same on every rank
    _is_applying = False

    def flush(self) -> None:
        """Log the last step and raise its error, if that was deferred. Call it on every rank."""
        if self._replayer is not None:
            self._replayer.finish_held()
        self._read_last_step()
        error, self._error, self._is_flushed = self._error, None, True
        if error is not None:
            raise error

    def _take(self, request: Request, earlier: StepResult | None = None) -> StepResult:
        """`earlier` is the skipped step that this one replays. If bad again, it leaves no mark."""
        stepping, number = request.stepping, self._steps + 1 if earlier is None else earlier.step
        gradients = [self._gradients[index] for index in stepping]
        for each in gradients:
            loaded_rates.warn_if_changed(each.optimizer)
        self._follow_model()
        if earlier is not None and earlier.cause == "spike" and self._spikes is not None:
            self._spikes.forget_spike(stepping)
        with torch.no_grad():
            step = (FusedStep if earlier is None else Step)(gradients, self._scale, self._group)
            idle_ones = [] if self._allow_idle else step.idle_optimizers()
            idle = idle_error(number, self.model, self._gradients, idle_ones, request.loss)
            if idle is not None and not step.verdict.distributed:
                raise idle
            audit = self._auditor.is_due(number, stepping)
            # Whether errors come late must not depend on anything that can differ between ranks:
            # one that raised alone would leave the others waiting in the next collective.
            late = not audit and earlier is None and self._can_defer(step)
            same_buffers = self._buffers.refresh()
            on_device = late and same_buffers and step.has_all_state()
            report = self._check(step, request, idle is not None, may_wait=not on_device)
            self._steps = max(number, self._steps)
            step.verdict.share()
            decision = step.settle(self._buffers, on_device)
            if self._rows is not None:
                self._rows.settle(decision.skip)
        # Clipping and step hooks may hold collectives, so a rank that had to decide on the host
        # runs them whenever the others, which may not know yet, do.
        norm = self._apply(step, request, decision) if late or not decision.skip else None
        is_bad_again = earlier is not None and decision.skip
        step.update_scale(None if is_bad_again else decision)
        for optimizer in accelerated.prepared(each.optimizer for each in gradients):
            internals.tell_accelerate(optimizer, decision.skip)

        result = StepResult(number, step.verdict, report, norm)
        if is_bad_again:
            if earlier is not None and earlier.cause == "spike" and self._spikes is not None:
                self._spikes.record(stepping, earlier._verdict)
            return result
        if earlier is not None:
            self._log.take_back(number)
        self._unread, self._is_flushed = (result, stepping, step.verdict, idle), False
        if not late:
            self.flush()
        if audit and not decision.skip:
            self._auditor.run(number, stepping, Verdict(step.device, self._group))
        return result

    def _check(self, step: Step, request: Request, is_idle: bool, may_wait: bool) -> FiniteReport:
        stepping, zeroed = request.stepping, None
        if self._rows is not None:
            zeroed = self._rows.zero_bad_rows([self._gradients[at] for at in stepping], step.device)
        is_persistent = self._scale is not None and self._scale.is_suspect(
            self._log.run_of(stepping)
        )
        raised = [Flag.IDLE] * is_idle + [Flag.PERSISTENT] * is_persistent
        limits = None if self._spikes is None else self._spikes.limits(stepping)
        max_norm = None if self.max_grad_norm is None else float(self.max_grad_norm)
        must_unscale = not (request.clip is None and max_norm is None and limits is None)
        max_norm = max_norm if request.clip is None else None
        checks = Checks(request.terms, raised, limits, max_norm, must_unscale)
        report = step.check(checks, self._buffers, may_wait)
        if zeroed is not None:
            step.verdict.flag(Measure.ZEROED_ROWS).copy_(zeroed)
        return report

    def _apply(self, step: Step, request: Request, decision: Decision) -> Tensor | None:
        """Clip and step. Returns the norm before clipping."""
        if request.clip is not None:
            request.clip()
        norm = None if self.max_grad_norm is None else step.clip(self.max_grad_norm)
        self._is_applying = True
        try:
            if decision.skip is True:
                step.apply_in_vain(request.step_kwargs)
            else:
                skip = None if decision.skip is False else decision.skip.float()
                step.apply(skip, request.step_kwargs)
        finally:
            self._is_applying = False
        return norm

    def _can_defer(self, step: Step) -> bool:
        if not (step.device.type == "cuda" if self._defer is None else self._defer):
            return False
        if not (is_fused := step.is_fused()):
            surroundings.suggest_fused(self.optimizers)
        return is_fused

    def _pass_over(self, request: Request, skipped: bool) -> None:
        """End a step that is not to be taken now, and is not counted."""
        optimizers = [self.optimizers[index] for index in request.stepping]
        if self._scale is not None:
            self._scale.end_step(optimizers, None)
        for optimizer in accelerated.prepared(optimizers):
            internals.tell_accelerate(optimizer, skipped)

    def _rewind_buffers(self) -> None:
        """Take back what the model has written since the last step."""
        self._buffers.begin_step()
        self._follow_model()
        with torch.no_grad():
            self._buffers.refresh()
            self._buffers.settle(True)

    def _follow_model(self) -> None:
        if isinstance(self.model, Gathered):
            self.model.refresh()

    def _new_verdict(self) -> Verdict:
        parameters = (each.parameters[0] for each in self._gradients if each.parameters)
        return Verdict(next(parameters, torch.empty(0)).device, self._group)

    def _read_last_step(self) -> None:
        """Never raises, since one rank may read a counter that the others do not."""
        if self._unread is None:
            return
        (result, stepping, verdict, idle), self._unread = self._unread, None
        if self._spikes is not None:
            self._spikes.record(stepping, verdict)
        if self._scale is not None:
            self._scale.review(verdict)
        if self._rows is not None:
            self._rows.record(result.step, verdict)
        is_skipped = verdict.decide().skip
        if is_skipped and verdict.ranks_with(Flag.IDLE):
            where = f"at step {result.step}, an optimizer had no gradient{verdict.where(Flag.IDLE)}"
            self._error = idle or MissingGradientError(f"{where}. The error there has the names.")
        elif is_skipped and verdict.ranks_with(Flag.DEFERRED):
            self._log.skipped += 1
            where = (
                f"step {result.step} was skipped for a deferred fault{verdict.where(Flag.DEFERRED)}"
            )
            self._error = deferred.take() or NumguardError(
                f"{where}. The error there has the details."
            )
        else:
            self._error = self._log.record(result.step, stepping, verdict, result.report)
