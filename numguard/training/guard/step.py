"""One guarded step: checking its gradients, applying them, and its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.containers import named_leaves
from numguard.ops.finite.report import FiniteReport
from numguard.training.buffers import BufferKeeper
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.scaling import LossScale, reciprocal
from numguard.training.guard.verdict import Decision, Flag, Verdict


class StepResult:
    """What `StepGuard.step` did. Reading `skipped`, or what is in `report`, waits for a GPU.

    Attributes:
        step: the number of this step, from 1.
        report: this rank's findings in the loss, the buffers and the gradients.
        grad_norm: with `max_grad_norm`, the norm before clipping; meaningless if skipped.
    """

    def __init__(
        self, step: int, verdict: Verdict, report: FiniteReport, grad_norm: Tensor | None
    ) -> None:
        self.step = step
        self.report = report
        self.grad_norm = grad_norm
        self._verdict = verdict

    @property
    def skipped(self) -> bool:
        """The same on every rank."""
        return self._verdict.decide().skip

    def __repr__(self) -> str:
        return f"StepResult(step={self.step}, skipped={self.skipped})"


class Step:
    """Lives for one call of `StepGuard.step`, so that no gradient is held beyond it."""

    def __init__(
        self,
        optimizers: Sequence[Gradients],
        loss_scale: LossScale | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._collected = {each: each.collect() for each in optimizers}
        devices = (each.parameters[0].device for each in optimizers if each.parameters)
        self.device = next(devices, torch.device("cpu"))
        self.verdict = Verdict(self.device, group)
        self._loss_scale = loss_scale
        self._scale: Tensor | None = None
        self._unscaled_in_kernel: list[Gradients] = []

    def parameters(self) -> list[Tensor]:
        unique = {id(tensor): tensor for each in self._collected for tensor in each.parameters}
        return list(unique.values())

    def idle_optimizers(self) -> list[Optimizer]:
        return [each.optimizer for each, (names, _) in self._collected.items() if not names]

    def is_fused(self) -> bool:
        return all(internals.is_fused(each.optimizer) for each in self._collected)

    def has_all_state(self) -> bool:
        return all(each.has_all_state() for each in self._collected)

    def check(
        self, loss: Any, buffers: BufferKeeper, clipping: bool, may_wait: bool
    ) -> FiniteReport:
        """Unscale the gradients, and fill in this rank's row of the verdict."""
        terms = [("loss", loss)] if isinstance(loss, Tensor) else named_leaves({"loss": loss})
        to_unscale = self._plan_unscaling(clipping)
        as_they_are = [each for each in self._collected if each not in to_unscale]
        reports = [
            self._check(Flag.LOSS, [name for name, _ in terms], [term for _, term in terms]),
            self._check_gradients(as_they_are, None),
        ]
        if to_unscale and self._scale is not None:
            reports.append(self._check_gradients(to_unscale, reciprocal(self._scale)))
        # Last, because it may wait for the device; but a bad loss spoils most gradients, and a
        # long report is cut short, so the buffers come before them.
        reports.insert(1, buffers.check(self.verdict.flag(Flag.BUFFER), may_wait))
        return FiniteReport.merge(*reports)

    def apply(self, skip: Tensor | None) -> None:
        """Step the optimizers. `skip` is given only if all are fused."""
        for each in self._collected:
            scale = self._scale if each in self._unscaled_in_kernel else None
            if skip is None and scale is None:
                each.optimizer.step()
            else:
                with internals.fused_inputs(each.optimizer, skip, scale):
                    each.optimizer.step()

    def update_scale(self, decision: Decision) -> None:
        if self._loss_scale is not None and self._scale is not None:
            self._loss_scale.update(self._scale, decision)

    def _plan_unscaling(self, clipping: bool) -> list[Gradients]:
        """The optimizers whose gradients the check itself must unscale."""
        if self._loss_scale is None:
            return []
        has_gradients = len(self.idle_optimizers()) < len(self._collected)
        self._scale = self._loss_scale.current(has_gradients, self.device)
        self.verdict.raise_if(Flag.HEADROOM, self._scale > self._loss_scale.minimum)
        to_unscale = []
        for each, (names, gradients) in self._collected.items():
            _refuse_float16(names, gradients)
            findings = internals.unscale_findings(self._loss_scale.scaler, each.optimizer)
            if findings is not None:
                # The caller has unscaled, and may since have clipped an infinity out of sight.
                for found_inf in findings:
                    self.verdict.raise_if(Flag.GRADIENT, found_inf != 0)
            elif (
                not clipping
                and self._loss_scale.minimum >= 1
                and internals.is_fused(each.optimizer)
            ):
                self._unscaled_in_kernel.append(each)
            else:
                to_unscale.append(each)
        if self._unscaled_in_kernel:
            # The kernel divides after the check, which is safe only for a scale of 1 or more. A
            # smaller one can only have been loaded, and this skip lifts it to the minimum.
            self.verdict.raise_if(Flag.GRADIENT, self._scale < 1)
        return to_unscale

    def _check_gradients(
        self, optimizers: Sequence[Gradients], inv_scale: Tensor | None
    ) -> FiniteReport:
        # One call for all, so that a parameter that two optimizers share is unscaled once.
        names = [name for each in optimizers for name in self._collected[each][0]]
        gradients = [gradient for each in optimizers for gradient in self._collected[each][1]]
        return self._check(Flag.GRADIENT, names, gradients, inv_scale)

    def _check(
        self, flag: Flag, names: list[str], values: list[Any], inv_scale: Tensor | None = None
    ) -> FiniteReport:
        if not values:
            return FiniteReport(0, [])
        found_inf = self.verdict.flag(flag)
        return check_finite_(
            values, on_bad="report", found_inf=found_inf, inv_scale=inv_scale, names=names
        )


def _refuse_float16(names: Sequence[str], gradients: Sequence[Tensor]) -> None:
    for name, gradient in zip(names, gradients, strict=True):
        if gradient.dtype is torch.float16:
            raise ValueError(
                f"{name} is float16, and would underflow when unscaled. With a scaler, keep the "
                "weights in float32 and use autocast."
            )
