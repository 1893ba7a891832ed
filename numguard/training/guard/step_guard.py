"""`StepGuard`: an optimizer step that a bad batch cannot get through."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._core import deferred
from numguard._torch import for_training as internals
from numguard.errors import MissingGradientError, NumguardError
from numguard.ops.finite.clip import clip_grad_norm_
from numguard.optimizer_state.names import NamePatterns
from numguard.optimizer_state.parameters import Optimizers, as_optimizers, require_model
from numguard.optimizer_state.saved import FORMAT_KEY, FORMAT_VERSION, require_known_format
from numguard.training.buffers import BufferKeeper
from numguard.training.guard.audit import Auditor
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.scaling import LossScale
from numguard.training.guard.skip_log import SkipLog
from numguard.training.guard.step import Step, StepResult
from numguard.training.guard.verdict import Flag, Verdict
from numguard.training.missing import describe_missing, missing_grads


class StepGuard:
    """Checks the loss, the gradients and the buffers, then clips and steps, or skips.

    Args:
        model: the module whose names are used and whose buffers are protected.
        optimizer: one optimizer, or a list that steps and skips together.
        scaler: a `GradScaler`, whose `step` and `update` the guard then does itself.
        max_grad_norm: clip the unscaled gradients of all stepping optimizers to this 2-norm.
        max_consecutive_skips: raise `TrainingStalledError` at this many in a row; None never does.
        min_scale: the loss scale does not back off below this.
        allow_idle: let an optimizer have no gradient at all.
        ignore: buffers and parameters that may be non-finite. Such buffers are not restored.
        process_group: the ranks that skip together; by default all of them.
        check_every: how many steps lie between checks of parameters and optimizer state.
        defer: whether fused optimizers skip on the device, with logs and errors one step late.
            By default they do on CUDA.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        *,
        scaler: GradScaler | None = None,
        max_grad_norm: float | None = None,
        max_consecutive_skips: int | None = 25,
        min_scale: float = 1.0,
        allow_idle: bool = False,
        ignore: str | Iterable[str] = (),
        process_group: dist.ProcessGroup | None = None,
        check_every: int = 100,
        defer: bool | None = None,
    ) -> None:
        require_model(model)
        self.model = model
        self.optimizers = as_optimizers(optimizer)
        _require_positive("max_grad_norm", max_grad_norm, optional=True)
        _require_positive("max_consecutive_skips", max_consecutive_skips, optional=True)
        _require_positive("min_scale", min_scale)
        _require_positive("check_every", check_every)
        if math.isinf(min_scale):
            raise ValueError("min_scale must be finite")
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
        if defer and not all(map(internals.is_fused, self.optimizers)):
            raise ValueError(
                "defer=True needs optimizers that can skip on the device, as Adam, AdamW and SGD "
                "can with fused=True"
            )
        patterns = NamePatterns(ignore)
        self.max_grad_norm = max_grad_norm
        self._allow_idle = allow_idle
        self._group = process_group
        self._defer = defer
        self._gradients = [Gradients(model, each) for each in self.optimizers]
        self._scale = None
        if scaler is not None and scaler.is_enabled():
            self._scale = LossScale(scaler, min_scale, self.optimizers)
        with torch.no_grad():
            self._buffers = BufferKeeper(model, patterns)
        self._auditor = Auditor(self._gradients, check_every, patterns)
        self._log = SkipLog(len(self.optimizers), max_consecutive_skips)
        self._steps = 0
        self._unread: tuple[StepResult, list[int], Verdict, NumguardError | None] | None = None
        self._error: NumguardError | None = None

    @property
    def steps(self) -> int:
        """How many times `step` was called, skipped steps included."""
        return self._steps

    @property
    def skipped_steps(self) -> int:
        self._read_last_step()
        return self._log.skipped

    @property
    def consecutive_skips(self) -> int:
        """The skips since the last good step, other than a scaler's routine ones."""
        self._read_last_step()
        return max(self._log.runs)

    @internals.never_compiled
    def step(
        self,
        loss: Any = None,
        *,
        only: Optimizers | None = None,
        clip: Callable[[], object] | None = None,
    ) -> StepResult:
        """Take the place of `optimizer.step()`, or of `scaler.step()` and `scaler.update()`.

        Args:
            loss: the unscaled loss: a tensor, a dict of named terms or a list of micro-batches'.
            only: which of the guard's optimizers step this time; by default all.
            clip: the caller's own clipping, run on unscaled gradients once they are checked.
        """
        stepping = self._select(only)
        self.flush()
        with torch.no_grad():
            step = Step([self._gradients[index] for index in stepping], self._scale, self._group)
            number = self._steps + 1
            idle = self._idle_error(number, step, loss)
            if idle is not None and not step.verdict.distributed:
                raise idle
            audit = self._auditor.is_due(number, stepping)
            # Whether errors come late must not depend on anything that can differ between ranks:
            # one that raised alone would leave the others waiting in the next collective.
            late = not audit and self._can_defer(step)
            same_buffers = self._buffers.refresh()
            on_device = late and same_buffers and step.has_all_state()

            clipping = clip is not None or self.max_grad_norm is not None
            report = step.check(loss, self._buffers, clipping, may_wait=not on_device)
            self._steps = number
            if idle is not None:
                step.verdict.flag(Flag.IDLE).fill_(1.0)
            deferred.raise_flag(step.verdict.flag(Flag.DEFERRED))
            step.verdict.share()
            decision = step.verdict.decide_on_device() if on_device else step.verdict.decide()
            self._buffers.settle(decision.roll_back)
        norm = None
        if on_device or not decision.skip:
            norm = self._clip(step, clip)
            step.apply(decision.skip.float() if on_device else None)
        step.update_scale(decision)

        result = StepResult(number, step.verdict, report, norm)
        self._unread = result, stepping, step.verdict, idle
        if not late:
            self.flush()
        if audit and not decision.skip:
            self._auditor.run(number, stepping, Verdict(step.device, self._group))
        return result

    def flush(self) -> None:
        """Log the last step and raise its error, if that was deferred. Call it on every rank."""
        self._read_last_step()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def state_dict(self) -> dict[str, Any]:
        """The counters, as plain integers. The scaler and the optimizers are saved as usual."""
        return {
            FORMAT_KEY: FORMAT_VERSION,
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "consecutive_skips": self.consecutive_skips,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the counters, and take the model's present buffers as the good ones."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a StepGuard's state_dict, not {type(state).__name__}")
        require_known_format(state, ValueError)
        for key in ("steps", "skipped_steps", "consecutive_skips"):
            if not isinstance(state.get(key), int) or state[key] < 0:
                raise ValueError(f"this is not a StepGuard's state: {key} is {state.get(key)!r}")
        self._unread = self._error = None
        self._steps = state["steps"]
        self._log.skipped = state["skipped_steps"]
        self._log.runs = [state["consecutive_skips"]] * len(self.optimizers)
        self._auditor.make_due()
        with torch.no_grad():
            self._buffers.start_from(None)

    def _select(self, only: Optimizers | None) -> list[int]:
        if only is None:
            return list(range(len(self.optimizers)))
        chosen = as_optimizers(only)
        if any(optimizer not in self.optimizers for optimizer in chosen):
            raise ValueError("only names an optimizer that this guard was not built with")
        return [self.optimizers.index(optimizer) for optimizer in chosen]

    def _can_defer(self, step: Step) -> bool:
        wanted = step.device.type == "cuda" if self._defer is None else self._defer
        return wanted and step.is_fused()

    def _clip(self, step: Step, clip: Callable[[], object] | None) -> Tensor | None:
        if clip is not None:
            clip()
        if self.max_grad_norm is None:
            return None
        return clip_grad_norm_(step.parameters(), self.max_grad_norm)

    def _idle_error(self, number: int, step: Step, loss: Any) -> MissingGradientError | None:
        if self._allow_idle or not (idle := step.idle_optimizers()):
            return None
        # What a busy optimizer holds is neither missing nor unheld, whatever its gradient.
        theirs = {
            each.name
            for gradients in self._gradients
            if gradients.optimizer not in idle
            for each in gradients.held
        }
        missing = missing_grads(self.model, self.optimizers, loss)
        missing = [each for each in missing if each.name not in theirs]
        return MissingGradientError(
            f"at step {number}, {self._describe(idle)} no gradient at all, so nothing would be "
            f"trained.\n{describe_missing(missing)}\n"
            "If an optimizer is meant to sit out some steps, pass allow_idle=True.",
            missing=missing,
        )

    def _describe(self, idle: list[Optimizer]) -> str:
        if len(self.optimizers) == 1:
            return f"{type(idle[0]).__name__} has"
        labels = [
            f"optimizer {self.optimizers.index(each)} ({type(each).__name__})" for each in idle
        ]
        return " and ".join(labels) + (" has" if len(idle) == 1 else " have")

    def _read_last_step(self) -> None:
        """Never raises, since one rank may read a counter that the others do not."""
        if self._unread is None:
            return
        (result, stepping, verdict, idle), self._unread = self._unread, None
        if verdict.ranks_with(Flag.IDLE):
            where = f"at step {result.step}, an optimizer had no gradient{verdict.where(Flag.IDLE)}"
            self._error = idle or MissingGradientError(f"{where}. The error there has the names.")
        elif verdict.ranks_with(Flag.DEFERRED):
            self._log.skipped += 1
            where = (
                f"step {result.step} was skipped for a deferred fault{verdict.where(Flag.DEFERRED)}"
            )
            self._error = deferred.take() or NumguardError(
                f"{where}. The error there has the details."
            )
        else:
            self._error = self._log.record(result.step, stepping, verdict, result.report)


def _require_positive(argument: str, value: Any, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    if not float(value) > 0:
        raise ValueError(f"{argument} must be above 0, not {value}")
