"""One guarded step in plain ops: checking its gradients, deciding, and applying them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from numguard._core import deferred
from numguard._torch import for_training as internals
from numguard._torch.for_ops import is_dtensor
from numguard.ops.finite.clip import clip_grad_norm_
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard import huge, spikes
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.result import Terms, check_named
from numguard.training.guard.scaling import SMALLEST_SCALE, LossScale, reciprocal
from numguard.training.guard.verdict import Company, Decision, Flag, Measure, Verdict


class Checks(NamedTuple):
    terms: Terms
    raised: list[Flag]  # what the host has found already
    limits: tuple[float, float] | None  # above which the loss and the gradient norm are spikes
    max_norm: float | None  # if clipping to it is the next thing to happen to the gradients
    must_unscale: bool
    is_clipped: bool = False  # by the guard, which brings huge gradients down


class Step:
    """Lives for one call of `StepGuard.step`, so that no gradient is held beyond it."""

    def __init__(
        self,
        optimizers: Sequence[Gradients],
        loss_scale: LossScale | None,
        group: Company,
    ) -> None:
        self._collected = {each: each.collect() for each in optimizers}
        devices = (each.parameters[0].device for each in optimizers if each.parameters)
        self.device = next(devices, _CPU)
        self.verdict = Verdict(self.device, group)
        self._loss_scale = loss_scale
        self._scale: Tensor | None = None
        self._to_unscale: list[Gradients] = []
        self._unscaled_in_kernel: list[Gradients] = []

    def idle_optimizers(self) -> list[Optimizer]:
        return [
            each.optimizer
            for each, gradients in self._collected.items()
            if all(gradient is None for gradient in gradients)
        ]

    def is_fused(self) -> bool:
        return all(internals.is_fused(each.optimizer) for each in self._collected)

    def has_all_state(self) -> bool:
        return all(each.has_all_state() for each in self._collected)

    def check(self, checks: Checks, buffers: BufferKeeper, may_wait: bool) -> FiniteReport:
        """Unscale the gradients, and fill in this rank's row of the verdict."""
        earlier_findings = self._plan_unscaling(checks.must_unscale)
        report = self._inspect(checks, buffers, may_wait)
        for found_inf in earlier_findings:
            self.verdict.raise_if(Flag.GRADIENT, found_inf != 0)
        return report

    def settle(self, buffers: BufferKeeper, on_device: bool) -> Decision:
        """Decide from the shared verdict, and keep or restore the buffers."""
        decision = self.verdict.decide_on_device() if on_device else self.verdict.decide()
        buffers.settle(decision.roll_back)
        return decision

    def clip(self, max_norm: float) -> Tensor:
        """The norm takes a collective for each sharding, whichever gradients this rank lacks."""
        unique = {id(tensor): tensor for each in self._collected for tensor in each.parameters}
        if self.verdict.distributed:
            firsts: dict[Any, Any] = {}
            for tensor in unique.values():
                if tensor.requires_grad and is_dtensor(sharded := cast(Any, tensor)):
                    firsts.setdefault((sharded.device_mesh, sharded.placements), tensor)
            for tensor in firsts.values():
                if tensor.grad is None:
                    stand_in = unique[id(tensor)] = tensor.detach()
                    stand_in.grad = torch.zeros_like(stand_in)
        return clip_grad_norm_(list(unique.values()), max_norm)

    def apply(self, skip: Tensor | None, call: Callable[[Optimizer], None]) -> None:
        """Step the optimizers. `skip` is given only if all are fused."""
        scaler = None if self._loss_scale is None else self._loss_scale.scaler
        for each in self._collected:
            scale = self._scale if each in self._unscaled_in_kernel else None
            internals.step_plainly(each.optimizer, call, scaler, skip, scale)

    def apply_in_vain(self, call: Callable[[Optimizer], None]) -> None:
        """Have fused optimizers skip, and drop the uninitialised state that this creates."""
        stateless = [
            (each.optimizer, parameter)
            for each in self._collected
            for parameter in each.parameters
            if not each.optimizer.state.get(parameter)
        ]
        self.apply(torch.ones((), dtype=torch.float32, device=self.device), call)
        for optimizer, parameter in stateless:
            optimizer.state.pop(parameter, None)

    def update_scale(self, decision: Decision | None) -> None:
        """Without a decision, the scale stays."""
        if self._loss_scale is not None:
            self._loss_scale.end_step([each.optimizer for each in self._collected], decision)

    def _plan_unscaling(self, must_unscale: bool) -> list[Tensor]:
        """Choose who unscales. Returns the flags of those that the caller has unscaled, and may
        since have clipped an infinity out of sight.
        """
        if (loss_scale := self._loss_scale) is None:
            return []
        has_gradients = len(self.idle_optimizers()) < len(self._collected)
        self._scale = loss_scale.carried_by(list(self._collected), has_gradients, self.device)
        earlier_findings = []
        for each in self._collected:
            if (findings := loss_scale.findings_of(each)) is not None:
                earlier_findings += findings
            elif not must_unscale and internals.is_fused(each.optimizer):
                self._unscaled_in_kernel.append(each)
            else:
                self._to_unscale.append(each)
        loss_scale.note_waiting(list(self._collected))
        return earlier_findings

    def _inspect(self, checks: Checks, buffers: BufferKeeper, may_wait: bool) -> FiniteReport:
        verdict, values = self.verdict, [term for _, term in checks.terms]
        for each in self._collected if self._loss_scale is not None else ():
            each.refuse_float16()
        as_they_are = [each for each in self._collected if each not in self._to_unscale]
        reports = [
            check_named(checks.terms, verdict.flag(Flag.LOSS)),
            check_named(self._named(as_they_are), verdict.flag(Flag.GRADIENT)),
        ]
        if self._loss_scale is not None and self._scale is not None:
            verdict.flag(Measure.SCALE).copy_(self._scale.reshape(()))
            verdict.raise_if(Flag.HEADROOM, self._scale > self._loss_scale.minimum)
            verdict.raise_if(Flag.GRADIENT, self._scale < SMALLEST_SCALE)
            # One call for all, so that a parameter that two optimizers share is unscaled once.
            if scaled := self._named(self._to_unscale):
                found_inf = verdict.flag(Flag.GRADIENT)
                reports.append(check_named(scaled, found_inf, reciprocal(self._scale)))
        found = [
            group
            for each in self._collected
            for group in huge.find(self._named([each]), self._use(each, checks), self._scale)
        ]
        for _, marks in found:
            verdict.raise_if(Flag.HUGE, marks.any())
        if checks.limits is not None:
            unique = {id(each): each for _, each in self._named(list(self._collected))}
            spikes.compare(checks.limits, values, list(unique.values()), verdict)
        for flag in checks.raised:
            verdict.flag(flag).fill_(1.0)
        deferred.raise_flag(verdict.flag(Flag.DEFERRED))
        # Last, because it may wait for the device; but a bad loss spoils most gradients, and a
        # long report is cut short, so the buffers come before them.
        reports.insert(1, buffers.check(verdict.flag(Flag.BUFFER), may_wait))
        return huge.StepReport(FiniteReport.merge(*reports), partial(huge.names_in, found))

    def _use(self, each: Gradients, checks: Checks) -> huge.Use:
        squares = not checks.is_clipped and huge.squares_gradients(each.optimizer)
        return huge.Use(squares, each in self._unscaled_in_kernel)

    def _named(self, optimizers: Sequence[Gradients]) -> Terms:
        return [
            (name, gradient)
            for each in optimizers
            for name, gradient in zip(each.names, self._collected[each], strict=True)
            if gradient is not None
        ]


_CPU = torch.device("cpu")
