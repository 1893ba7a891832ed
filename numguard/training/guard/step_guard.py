"""`StepGuard`: an optimizer step that a bad batch cannot get through."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler

from numguard._core import deferred
from numguard._torch import for_training as internals
from numguard._trees import NamePatterns, as_names
from numguard.errors import (
    MissingGradientError,
    NumguardError,
    OptimizerStateError,
    TrainingStalledError,
)
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state import loaded_rates
from numguard.optimizer_state.gathered import Model, as_given, as_module
from numguard.optimizer_state.parameters import Optimizers, as_optimizers
from numguard.optimizer_state.saved import FORMAT_KEY, FORMAT_VERSION, require_known_format
from numguard.training.guard import accelerated, surroundings, wrappers
from numguard.training.guard.audit import Auditor
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.closures import Invocation
from numguard.training.guard.counters import Stored
from numguard.training.guard.fused_step import FusedStep
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.idle import idle_error
from numguard.training.guard.migration import migrated
from numguard.training.guard.options import Options
from numguard.training.guard.parts import Parts
from numguard.training.guard.result import (
    Request,
    StepResult,
    Taken,
    copied,
    loss_terms,
)
from numguard.training.guard.rewind import Rewinder, advise
from numguard.training.guard.row_repair import RowRepair
from numguard.training.guard.scaling import LossScale
from numguard.training.guard.skip_log import SkipLog, logger
from numguard.training.guard.spikes import SpikeDetector
from numguard.training.guard.state_copy import StateCopy
from numguard.training.guard.step import Checks, Step
from numguard.training.guard.undone_step import UndoableStep
from numguard.training.guard.verdict import Alone, Decision, Flag, Measure, has_other_ranks

if TYPE_CHECKING:
    from numguard.training.guard.joins import Joins
    from numguard.training.replay.incident import Incident
    from numguard.training.replay.replayer import Replayer

Item = TypeVar("Item")
_CURED_BY_REWINDING = TrainingStalledError, OptimizerStateError


class StepGuard:
    """Checks the loss, the gradients and the buffers, then clips and steps, or skips.

    Args:
        model: the module whose names are used and whose buffers are protected; or a dict of
            modules and parameters, or a function that returns one, which is read at every step.
        optimizer: one optimizer, or a list or dict that steps and skips together.
        scaler: a `GradScaler`, whose `step` and `update` the guard then does itself.
        max_grad_norm: clip the unscaled gradients of all stepping optimizers to this 2-norm.
        max_consecutive_skips: raise `TrainingStalledError` at this many in a row; None never does.
        min_scale: the loss scale does not back off below this. By default it has no floor.
        allow_idle: let an optimizer have no gradient at all.
        ignore: buffers and parameters that may be non-finite. Such buffers are not restored.
        process_group: the ranks that skip together; by default all of them.
        check_every: how many steps lie between checks of parameters and optimizer state.
        defer: whether fused optimizers skip on the device, with logs and errors one step late.
            By default they do on CUDA.
        spikes: also skip a loss or gradient norm this many robust deviations above recent ones.
        rows: parameters whose rows are independent. Their bad gradient rows are zeroed.
        max_skip_rate: raise `TrainingStalledError` if a larger share of recent steps is skipped.
        check_loss: skip a step whose loss is not finite, even if its gradients are.
        rewind: where the guard would give up, go back at least this many good steps instead.
        lenient: warn and go on wherever plain torch would train on, as `protect` does.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = StepGuard(model, optimizer)
        >>> (loss := model(torch.tensor([1.0, torch.nan]))).backward()
        >>> guard.step(loss).skipped  # in place of optimizer.step()
        True
        >>> all_finite(model.weight)
        tensor(True)
    """

    incidents: list[Incident]  # the skipped steps that `watch` has looked into, in order
    _unread: Taken | None  # the last step, until its verdict is logged
    _error: NumguardError | None  # its error, until every rank can raise it
    _first_skip: int | None  # its number, if it began a row of skips, until the weights are seen
    _replayer: Replayer | None

    def __init__(
        self,
        model: Model,
        optimizer: Optimizers,
        *,
        scaler: GradScaler | None = None,
        max_grad_norm: float | None = None,
        max_consecutive_skips: int | None = 25,
        min_scale: float | None = None,
        allow_idle: bool = False,
        ignore: str | Iterable[str] = (),
        process_group: dist.ProcessGroup | None = None,
        check_every: int = 100,
        defer: bool | None = None,
        spikes: float | None = None,
        rows: str | Iterable[str] = (),
        max_skip_rate: float | None = None,
        check_loss: bool = False,
        rewind: int | None = None,
        lenient: bool = False,
    ) -> None:
        self.model, self.optimizers = as_module(model), as_optimizers(optimizer)
        options = Options(
            scaler, max_grad_norm, max_consecutive_skips, min_scale, allow_idle, as_names(ignore),
            process_group, check_every, defer, spikes, as_names(rows), max_skip_rate, check_loss,
            rewind, lenient,
        )  # fmt: skip
        options.require_valid()
        options.scaler = accelerated.choose_scaler(self.optimizers, scaler)
        if defer and not all(map(internals.is_fused, self.optimizers)):
            raise ValueError(
                "defer=True needs optimizers that can skip on the device, as Adam, AdamW and SGD "
                "can with fused=True"
            )
        self._start(options)
        self.parts = self._build_parts({})
        self._warned_of_anomaly_mode = surroundings.warn_of_anomaly_mode()

    @property
    def replaying(self) -> bool:
        """Whether `watch` has handed out the present item before."""
        return self._replayer is not None and self._replayer.is_replaying()

    @property
    def steps(self) -> int:
        """How many times `step` was called, skipped steps included."""
        return self._steps

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped."""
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
        step_kwargs: Mapping[str, Any] | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> StepResult:
        """Take the place of `optimizer.step()`, or of `scaler.step()` and `scaler.update()`.

        Args:
            loss: the unscaled loss: a tensor, a dict of named terms or a list of micro-batches'.
            only: which of the guard's optimizers step this time; by default all.
            clip: the caller's own clipping, run on unscaled gradients once they are checked.
            step_kwargs: keyword arguments for the `step` of each optimizer that steps.
            closure: as for `optimizer.step`. It clears the gradients, runs the forward and backward
                passes, and returns the loss.

        Returns:
            A `StepResult`, which says whether the step was skipped, and why.
        """
        arguments = {**(step_kwargs or {}), **({} if closure is None else {"closure": closure})}
        call = Invocation((), arguments)
        return self.carry_out(call, only, lambda x: _returned(x) if loss is None else loss, clip)

    def flush(self) -> None:
        """Log the last step and raise its error, if that was deferred. Call it on every rank."""
        self._read_last_step()
        error, self._error, self.parts.is_flushed = self._error, None, True
        if error is not None or self._first_skip is not None:
            self._follow_joins()  # a rank with no input at all does not get here
        if (skipped := self._first_skip) is not None:
            self._first_skip, parts = None, self.parts
            with torch.no_grad():
                found = parts.auditor.after_first_skip(
                    skipped, parts.weights(), parts.new_verdict()
                )
            error = found or error
        if error is not None:
            if self.parts.scale is not None:
                self.parts.scale.give_back()
            self._give_up(error)

    def watch(
        self, items: Iterable[Item], *, dump: str | os.PathLike[str] | None = None, limit: int = 3
    ) -> Iterator[Item]:
        """Yield `items`, and those of a skipped step once more under `trace`, to name its line.

        Args:
            items: a `DataLoader` or any other iterable. Put `enumerate` inside, not around.
            dump: a folder in which each replayed step is saved, for `load_incident`.
            limit: after this many replays they become rare. 0 turns them off.
        """
        from numguard.training.replay import generators, watch

        if not hasattr(items, "__iter__") and not hasattr(items, "__getitem__"):
            raise TypeError(f"watch needs something to loop over, not {type(items).__name__}")
        folder = watch.checked_options(dump, limit)
        own = generators.within_reach(sys._getframe(1), self.model)
        settings = watch.Settings(folder, limit, own)
        return watch.Watch(watch.WatchedItems(items, self.replayer, self.flush, settings))

    def metrics(self) -> dict[str, float]:
        """Numbers to log. It never waits, so a deferred step shows in them one step late."""
        rows = {} if self.parts.rows is None else {"zeroed_rows": float(self.parts.rows.zeroed)}
        rewinds = {} if self._rewinder is None else {"rewinds": float(self._rewinder.rewinds)}
        return {"steps": float(self._steps), **self._log.metrics(), **rows, **rewinds}

    def bad_rows(self, name: str, *, reset: bool = False) -> Tensor:
        """A bool mask of the rows of `name` that were zeroed in any step taken. It never waits.

        It starts afresh when the parameter is replaced or resized, and after a call with `reset`.
        """
        if self.parts.rows is None:
            raise ValueError("bad_rows needs a guard that was built with rows")
        self.parts.follow_model()
        for gradients in self.parts.gradients:
            gradients.follow_parameters()
        return self.parts.rows.bad_rows(name, reset)

    def state_dict(self) -> dict[str, Any]:
        """The counters, as plain numbers. The scaler and the optimizers are saved as usual."""
        return self._counters(with_recent_skips=self._log.max_rate is not None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the counters, and take the model's present buffers as the good ones."""
        stored = Stored.from_dict(state)
        if self.replaying:  # the loop did this the first time round, and a replay changes nothing
            return
        self._set_counters(stored)
        self._unread = self._error = self._first_skip = None
        if self._replayer is not None:
            self._replayer.forget_steps()
        if self._rewinder is not None:
            self._rewinder.forget()
        self.parts.earlier_terms = []
        self.parts.auditor.start_afresh()
        self.parts.follow_model()
        with torch.no_grad():
            self.parts.buffers.start_from(None)

    # Building and pickling.

    @functools.cached_property
    def parts(self) -> Parts:
        """For numguard's own adapters. An unpickled guard builds them once its model is whole."""
        stored = vars(self).pop("_stored")
        parts = self._build_parts(stored["good_buffers"])
        parts.earlier_terms = stored["earlier_terms"]
        if parts.rows is not None:
            parts.rows.zeroed = stored["zeroed_rows"]
        return parts

    @property
    def replayer(self) -> Replayer:
        """For numguard's own adapters."""
        if self._replayer is None:
            from numguard.training.replay.replayer import Replayer  # it loads the tracer

            self._replayer = Replayer(self.parts, self.incidents)
        return self._replayer

    def __getstate__(self) -> dict[str, Any]:
        state, parts = self._counters(with_recent_skips=True), self.parts
        current = {
            "scaler": parts.scale and parts.scale.scaler,
            "max_grad_norm": self.max_grad_norm,
        }
        return {
            FORMAT_KEY: FORMAT_VERSION,
            "model": as_given(self.model),
            "optimizers": self.optimizers,
            "options": vars(self._options) | current,
            "state": state,
            "good_buffers": parts.buffers.good_values(),
            "earlier_terms": parts.earlier_terms,
            "incidents": self.incidents,
            "zeroed_rows": 0 if parts.rows is None else parts.rows.zeroed,
            "loss_scale": self._log.loss_scale,
            "error": self._error,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state if FORMAT_KEY in state else migrated(state)
        require_known_format(stored, ValueError)
        self.model, self.optimizers = as_module(stored["model"]), stored["optimizers"]
        self._start(Options(**stored["options"]))
        self._set_counters(Stored.from_dict(stored["state"]))
        self.incidents, self._error = stored["incidents"], stored["error"]
        self._log.loss_scale, self._unread = stored["loss_scale"], stored.get("unread")
        self._stored = stored
        # A model that holds its guard is filled in only after this.
        if internals.is_built(self.model) and all(map(vars, self.optimizers)):
            self.parts  # noqa: B018

    def _start(self, options: Options) -> None:
        self._options, self.max_grad_norm = options, options.max_grad_norm
        self.incidents = []
        limits = options.max_consecutive_skips, options.max_skip_rate
        self._log = SkipLog(len(self.optimizers), *limits, options.min_scale)
        self._spikes = None if options.spikes is None else SpikeDetector(options.spikes)
        self._steps = 0
        self._unread = self._error = self._replayer = self._first_skip = None
        self._rewinder = None if options.rewind is None else Rewinder(options.rewind)
        self._before_step = StateCopy()
        self._warned_of_anomaly_mode = False
        self._warnings: set[str] = set()

    def _claim_optimizers(self) -> None:
        wrappers.claim(self.optimizers, self)

    def _warn_once(self, topic: str, message: object) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            logger.warning("%s", message)

    @functools.cached_property
    def _joins(self) -> Joins:
        from numguard.training.guard.joins import Joins  # not every build of torch has its ranks

        return Joins(self.optimizers)

    def _follow_joins(self) -> None:
        """Before asking the other ranks."""
        is_settled = self.parts.group is Alone.ALONE and self._rewinder is None
        if is_settled or not (has_other_ranks() and self._joins.has_begun()):
            return
        self.parts.group = Alone.ALONE
        if self._rewinder is not None and self._rewinder.is_on:
            self._rewinder.switch_off()
            logger.warning("rewind is off: after join(), ranks would go back to different steps")

    def _build_parts(self, good_buffers: Mapping[str, Tensor | None]) -> Parts:
        options, ignore = self._options, NamePatterns(self._options.ignore)
        gradients = [Gradients(self.model, each) for each in self.optimizers]
        self._claim_optimizers()
        rows = RowRepair(options.rows, gradients) if options.rows else None
        buffers = self._new_buffers(ignore, good_buffers)
        auditor = Auditor(gradients, options.check_every, ignore, options.lenient)
        parts = Parts(self.model, gradients, buffers, auditor, rows, options.process_group)
        if options.scaler is not None and options.scaler.is_enabled():
            parts.use_scale(self._new_scale(options.scaler, gradients))
        return parts

    def _new_buffers(self, ignore: NamePatterns, good: Mapping[str, Tensor | None]) -> BufferKeeper:
        with torch.no_grad():
            return BufferKeeper(self.model, ignore, good, lenient=self._options.lenient)

    def _new_scale(self, scaler: GradScaler, gradients: list[Gradients]) -> LossScale:
        return LossScale(scaler, self._options.min_scale, gradients)

    def _counters(self, with_recent_skips: bool) -> dict[str, Any]:
        state = Stored(self.steps, self.skipped_steps, self.consecutive_skips)
        if with_recent_skips:
            state.recent_skips = list(self._log.recent_skips())
        if self._spikes is not None:
            state.levels = copy.deepcopy(self._spikes.levels)
        return state.to_dict()

    def _set_counters(self, stored: Stored) -> None:
        self._steps = self._log.last_step = stored.steps
        self._log.skipped = stored.skipped_steps
        self._log.runs = [stored.consecutive_skips] * len(self.optimizers)
        self._log.recent = tuple(stored.recent_skips)
        if self._spikes is not None:
            self._spikes.levels = copy.deepcopy(stored.levels)

    # One step, from its check to the reading of its verdict.

    def _select(self, only: Optimizers | None) -> list[int]:
        if only is None:
            return list(range(len(self.optimizers)))
        chosen = as_optimizers(only)
        if any(optimizer not in self.optimizers for optimizer in chosen):
            raise ValueError("only names an optimizer that this guard was not built with")
        return [self.optimizers.index(optimizer) for optimizer in chosen]

    def carry_out(
        self,
        call: Invocation,
        only: Optimizers | None,
        loss_of: Callable[[Any], Any],
        clip: Callable[[], object] | None = None,
    ) -> StepResult:
        """For numguard's own adapters. `loss_of` is given what a closure returned, or None."""
        surroundings.refuse_capture()
        if not self._warned_of_anomaly_mode:
            self._warned_of_anomaly_mode = surroundings.warn_of_anomaly_mode()
        stepping, parts, replayer = self._select(only), self.parts, self._replayer
        is_replay = self.replaying
        optimizers = [parts.gradients[index].optimizer for index in stepping]
        is_accumulating = accelerated.is_accumulating(optimizers)
        must_undo = not (is_replay or is_accumulating) and parts.habits.must_undo(optimizers, call)
        if call.closure is None:
            loss = loss_of(None)
        else:  # an undoable step reads its closure's loss itself
            loss = None if must_undo else loss_of(parts.habits.evaluate_first(optimizers, call))
        if not is_replay:
            rewound_at = parts.rewound_at
            self.flush()
            # These gradients belong to the weights that have just been given up.
            parts.must_skip |= parts.rewound_at != rewound_at and not must_undo
        terms = loss_terms(loss)
        if is_accumulating:
            parts.earlier_terms += copied(terms, " (earlier micro-batch)")
            return StepResult(self._steps + 1, parts.new_verdict(), FiniteReport(0, []), None)
        if parts.earlier_terms:
            terms, parts.earlier_terms = parts.earlier_terms + terms, []
        request = Request(stepping, loss, terms, clip, call)
        take = self._take_and_undo if must_undo else self._take
        is_watched = replayer is not None and replayer.is_watching
        self._log.is_watched = is_watched or parts.is_unasked
        if replayer is None or not is_watched:
            result = take(request).result
        else:
            result = replayer.answer(request) if is_replay else replayer.observe(request, take)
        if must_undo:
            loss_of(None)  # or an observer would give the closure's losses to the next step
        return result

    def _begin_step(self, stepping: list[int]) -> tuple[int, bool]:
        """Returns the step's number, and whether weights and state are looked at after it."""
        parts, number = self.parts, self._steps + 1
        for index in stepping:
            loaded_rates.warn_if_changed(parts.gradients[index].optimizer)
        parts.follow_model()
        self._follow_joins()
        is_copy_due = self._rewinder is not None and self._rewinder.wants_copy(parts)
        return number, parts.auditor.is_due(number, stepping) or is_copy_due

    def _take(self, request: Request) -> Taken:
        parts, stepping = self.parts, request.stepping
        gradients = [parts.gradients[index] for index in stepping]
        number, audit = self._begin_step(stepping)
        with torch.no_grad():
            step = FusedStep(gradients, parts.scale, parts.group)
            idle = self._idle_error(number, step, request.loss)
            if idle is not None and not step.verdict.distributed:
                raise idle
            # Whether errors come late must not depend on anything that can differ between ranks:
            # one that raised alone would leave the others waiting in the next collective.
            late = not audit and self._can_defer(step)
            same_buffers = parts.buffers.refresh()
            on_device = late and same_buffers and step.has_all_state()
            report = self._check(step, request, idle is not None, may_wait=not on_device)
            self._steps, parts.must_skip = number, False
            step.verdict.share()
            decision = step.settle(parts.buffers, on_device)
            if parts.rows is not None:
                parts.rows.settle(decision.skip)
        # Clipping and step hooks may hold collectives, so a rank that had to decide on the host
        # runs them whenever the others, which may not know yet, do.
        is_applied = late or not decision.skip
        # A scaler calls a fused optimizer also when it overflows, and Accelerate counts that call.
        is_plain_overflow = self._options.lenient and decision.routine is True
        is_applied = is_applied or (is_plain_overflow and step.is_fused())
        norm = self._apply(step, request, decision, audit) if is_applied else None
        step.update_scale(decision)
        for optimizer in accelerated.prepared(each.optimizer for each in gradients):
            internals.tell_accelerate(optimizer, decision.skip)
            if is_plain_overflow and internals.is_fused(internals.innermost(optimizer)):
                internals.hide_overflow(optimizer)
        taken = Taken(StepResult(number, step.verdict, report, norm), stepping, step.verdict, idle)
        return self._end_step(taken, late, audit)

    def _take_and_undo(self, request: Request) -> Taken:
        step = UndoableStep(self.parts, request, self.max_grad_norm)
        number, audit = self._begin_step(request.stepping)
        verdict, report = step.take(self._before_step, self._raised_by_host())
        self._steps, self.parts.must_skip = number, False
        for optimizer in accelerated.prepared(step.optimizers):
            internals.tell_accelerate(optimizer, verdict.decide().skip)
        request.call.must_undo = False
        if step.was_plain or not self.parts.habits.must_undo(step.optimizers, request.call):
            self._before_step = StateCopy()  # its memory will not be needed again
        elif self._spikes or self.parts.rows:
            name = type(step.optimizers[0]).__name__
            self._warn_once("undo", f"spikes and rows do not apply to the steps of {name}")
        result = StepResult(number, verdict, report, next(iter(step.norms), None))
        return self._end_step(Taken(result, request.stepping, verdict, None), False, audit)

    def _end_step(self, taken: Taken, late: bool, audit: bool) -> Taken:
        parts, number = self.parts, taken.result.step
        self._unread, parts.is_flushed = taken, False
        if not late:
            self.flush()
        if not audit or taken.result.skipped:
            return taken
        with torch.no_grad():
            if not parts.auditor.knows_frozen:
                parts.auditor.note_frozen(parts.weights())
            if error := parts.auditor.after_good_step(number, taken.stepping, parts.new_verdict()):
                self._give_up(error)
            elif self._rewinder is not None:
                self._rewinder.keep(parts, number)
        return taken

    def _give_up(self, error: NumguardError) -> None:
        """Raise it, unless going back to an earlier state may help."""
        if not isinstance(error, _CURED_BY_REWINDING):
            raise error
        if self._rewinder is None:
            has_trained = self._steps > self._log.skipped
            advise(error, self.incidents, self.parts.is_unasked, has_trained)
            raise error
        with torch.no_grad():
            self._rewinder.go_back(self.parts, self._steps, error)
        self._log.recent, self._log.runs = (), [0] * len(self.parts.gradients)

    def _idle_error(self, number: int, step: Step, loss: Any) -> MissingGradientError | None:
        # With a scaler plain torch fails too, unless the optimizer is fused.
        goes_on = self._options.lenient and (self.parts.scale is None or step.is_fused())
        if self._options.allow_idle or (goes_on and "idle" in self._warnings):
            return None
        error = idle_error(number, self.model, self.parts.gradients, step.idle_optimizers(), loss)
        if error is not None and goes_on:
            self._warn_once("idle", error)
        return None if goes_on else error

    def _raised_by_host(self) -> list[Flag]:
        raised = [Flag.LOSS_EXCUSED] * (not self._options.check_loss)
        raised += [Flag.ALONE] * (self.parts.group is Alone.ALONE and has_other_ranks())
        return raised + [Flag.REPLAY] * self.parts.must_skip

    def _check(self, step: Step, request: Request, is_idle: bool, may_wait: bool) -> FiniteReport:
        parts, stepping, zeroed = self.parts, request.stepping, None
        if parts.rows is not None:
            zeroed = parts.rows.zero_bad_rows([parts.gradients[at] for at in stepping], step.device)
        is_persistent = parts.scale is not None and parts.scale.is_suspect(
            self._log.run_of(stepping)
        )
        raised = [Flag.IDLE] * is_idle + [Flag.PERSISTENT] * is_persistent
        raised += self._raised_by_host()
        limits = None if self._spikes is None else self._spikes.limits(stepping)
        max_norm = None if self.max_grad_norm is None else float(self.max_grad_norm)
        is_clipped = request.clip is not None or max_norm is not None
        must_unscale = is_clipped or limits is not None
        max_norm = max_norm if request.clip is None else None
        checks = Checks(request.terms, raised, limits, max_norm, must_unscale, is_clipped)
        report = step.check(checks, parts.buffers, may_wait)
        if zeroed is not None:
            step.verdict.flag(Measure.ZEROED_ROWS).copy_(zeroed)
        return report

    def _apply(
        self, step: Step, request: Request, decision: Decision, audit: bool
    ) -> Tensor | None:
        """Clip and step. Returns the norm before clipping."""
        if request.clip is not None:
            request.clip()
        norm = None if self.max_grad_norm is None else step.clip(self.max_grad_norm)
        if norm is not None and audit and step.verdict.distributed and not decision.skip:
            surroundings.refuse_partial_norm(norm, self.parts.new_verdict())
        with self.parts.applying():
            if decision.skip is True:
                step.apply_in_vain(request.call)
            else:
                skip = None if decision.skip is False else decision.skip.float()
                step.apply(skip, request.call)
        return norm

    def _can_defer(self, step: Step) -> bool:
        defer = self._options.defer
        if not (step.device.type == "cuda" if defer is None else defer):
            return False
        if not (is_fused := step.is_fused()) and not self.parts.is_unasked:
            surroundings.suggest_fused(self.optimizers)
        return is_fused

    def _read_last_step(self) -> None:
        """Never raises, since one rank may read a counter that the others do not."""
        if self._unread is None:
            return
        (result, stepping, verdict, idle), self._unread = self._unread, None
        if self._spikes is not None:
            self._spikes.record(stepping, verdict)
        if self.parts.scale is not None:
            self.parts.scale.review(stepping, verdict)
        self.parts.buffers.review((id(self), *stepping), verdict, result.report)
        if self.parts.rows is not None:
            self.parts.rows.record(result.step, verdict)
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
            run = self._log.run_of(stepping)
            self._error = self._log.record(result.step, stepping, verdict, result.report)
            if run == 0 and self._log.run_of(stepping) > 0 and result.cause != "spike":
                self._first_skip = result.step
            if self._rewinder is not None and not is_skipped:
                self._rewinder.count_good_step()


def _returned(loss: Any) -> Any:
    """The tensors and numbers that a closure has returned."""
    return loss if isinstance(loss, Tensor) else [x for _, x in loss_terms(loss, True)] or None
