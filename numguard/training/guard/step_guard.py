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

from numguard._torch import for_training as internals
from numguard._trees import NamePatterns
from numguard.optimizer_state.parameters import Optimizers, as_optimizers
from numguard.training.guard import accelerated, options, surroundings
from numguard.training.guard.audit import Auditor
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.counters import Stored
from numguard.training.guard.gathered import Model, as_module
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.result import Request, StepResult, Terms, copied, loss_terms
from numguard.training.guard.row_repair import RowRepair
from numguard.training.guard.scaling import LossScale
from numguard.training.guard.skip_log import SkipLog
from numguard.training.guard.spikes import SpikeDetector
from numguard.training.guard.stepper import Stepper

if TYPE_CHECKING:
    from numguard.training.replay.incident import Incident

Item = TypeVar("Item")


class StepGuard(Stepper):
    """Checks the loss, the gradients and the buffers, then clips and steps, or skips.

    Args:
        model: the module whose names are used and whose buffers are protected; or a dict of
            modules and parameters, or a function that returns one, which is read at every step.
        optimizer: one optimizer, or a list or dict that steps and skips together.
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
        spikes: also skip a loss or gradient norm this many robust deviations above recent ones.
        rows: parameters whose rows are independent. Their bad gradient rows are zeroed.
        max_skip_rate: raise `TrainingStalledError` if a larger share of recent steps is skipped.
        check_loss: skip a step whose loss is not finite, even if its gradients are.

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

    # Defaults on the class also serve a guard that an earlier release pickled.
    _earlier_terms: tuple[tuple[str, Any], ...] = ()
    _warned_of_anomaly_mode = False
    _check_loss = True

    def __init__(
        self,
        model: Model,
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
        spikes: float | None = None,
        rows: str | Iterable[str] = (),
        max_skip_rate: float | None = None,
        check_loss: bool = True,
    ) -> None:
        self.model = model = as_module(model)
        self.optimizers = as_optimizers(optimizer)
        options.require_valid(
            scaler,
            max_grad_norm,
            max_consecutive_skips,
            min_scale,
            check_every,
            spikes,
            max_skip_rate,
        )
        scaler = accelerated.choose_scaler(self.optimizers, scaler)
        if defer and not all(map(internals.is_fused, self.optimizers)):
            raise ValueError(
                "defer=True needs optimizers that can skip on the device, as Adam, AdamW and SGD "
                "can with fused=True"
            )
        patterns = NamePatterns(ignore)
        self.max_grad_norm = max_grad_norm
        self._allow_idle, self._check_loss = allow_idle, check_loss
        self._group = process_group
        self._defer = defer
        self._gradients = [Gradients(model, each) for each in self.optimizers]
        rows = [rows] if isinstance(rows, str) else list(rows)
        self._rows = RowRepair(rows, self._gradients) if rows else None
        self._scale = None
        if scaler is not None and scaler.is_enabled():
            self._use_scale(LossScale(scaler, min_scale, self._gradients))
        with torch.no_grad():
            self._buffers = BufferKeeper(model, patterns)
        self._auditor = Auditor(self._gradients, check_every, patterns)
        self._log = SkipLog(len(self.optimizers), max_consecutive_skips, max_skip_rate)
        self._spikes = None if spikes is None else SpikeDetector(spikes)
        self._steps = 0
        self._unread = self._error = None
        self._warned_of_anomaly_mode = surroundings.warn_of_anomaly_mode()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replayer": None}

    @functools.cached_property
    def incidents(self) -> list[Incident]:
        """The skipped steps that `watch` has looked into, in order."""
        return []

    @property
    def replaying(self) -> bool:
        """Whether `watch` has handed out the present item before."""
        return self._replayer is not None and self._replayer.is_replaying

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
    ) -> StepResult:
        """Take the place of `optimizer.step()`, or of `scaler.step()` and `scaler.update()`.

        Args:
            loss: the unscaled loss: a tensor, a dict of named terms or a list of micro-batches'.
            only: which of the guard's optimizers step this time; by default all.
            clip: the caller's own clipping, run on unscaled gradients once they are checked.
            step_kwargs: keyword arguments for the `step` of each optimizer that steps.

        Returns:
            A `StepResult`, which says whether the step was skipped, and why.
        """
        step_kwargs = dict(step_kwargs or {})
        if step_kwargs.get("closure") is not None:
            raise ValueError("a closure would make new gradients after the check: call it first")
        surroundings.refuse_capture()
        if not self._warned_of_anomaly_mode:
            self._warned_of_anomaly_mode = surroundings.warn_of_anomaly_mode()
        stepping = self._select(only)
        self.flush()
        terms = loss_terms(loss) if self._check_loss else []
        if accelerated.is_accumulating(self.optimizers[index] for index in stepping):
            return self._accumulate(terms)
        if self._earlier_terms:
            terms, self._earlier_terms = [*self._earlier_terms, *terms], ()
        request = Request(stepping, loss, terms, clip, step_kwargs)
        self._log.is_watched = self._replayer is not None and self._replayer.loop is not None
        result: StepResult = self._replayer.step(request) if self._replayer else self._take(request)
        return result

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
        return watch.watched(self, self._open_replayer(), items, folder, limit, own)

    def metrics(self) -> dict[str, float]:
        """Numbers to log. It never waits, so a deferred step shows in them one step late."""
        rows = {} if self._rows is None else {"zeroed_rows": float(self._rows.zeroed)}
        return {"steps": float(self._steps), **self._log.metrics(), **rows}

    def bad_rows(self, name: str, *, reset: bool = False) -> Tensor:
        """A bool mask of the rows of `name` that were zeroed in any step taken. It never waits.

        It starts afresh when the parameter is replaced or resized, and after a call with `reset`.
        """
        if self._rows is None:
            raise ValueError("bad_rows needs a guard that was built with rows")
        self._follow_model()
        for gradients in self._gradients:
            gradients.follow_parameters()
        return self._rows.bad_rows(name, reset)

    def state_dict(self) -> dict[str, Any]:
        """The counters, as plain numbers. The scaler and the optimizers are saved as usual."""
        state = Stored(self.steps, self.skipped_steps, self.consecutive_skips)
        if self._log.max_rate is not None:
            state.recent_skips = list(self._log.recent_skips())
        if self._spikes is not None:
            state.levels = copy.deepcopy(self._spikes.levels)
        return state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the counters, and take the model's present buffers as the good ones."""
        stored = Stored.from_dict(state)
        self._unread = self._error = None
        if self._replayer is not None:
            self._replayer.forget_steps()
        self._earlier_terms = ()
        self._steps = self._log.last_step = stored.steps
        self._log.skipped = stored.skipped_steps
        self._log.runs = [stored.consecutive_skips] * len(self.optimizers)
        self._log.recent = tuple(stored.recent_skips)
        if self._spikes is not None:
            self._spikes.levels = copy.deepcopy(stored.levels)
        self._auditor.make_due()
        self._follow_model()
        with torch.no_grad():
            self._buffers.start_from(None)

    def _select(self, only: Optimizers | None) -> list[int]:
        if only is None:
            return list(range(len(self.optimizers)))
        chosen = as_optimizers(only)
        if any(optimizer not in self.optimizers for optimizer in chosen):
            raise ValueError("only names an optimizer that this guard was not built with")
        return [self.optimizers.index(optimizer) for optimizer in chosen]

    def _use_scale(self, loss_scale: LossScale) -> None:
        if self._rows is not None:
            raise ValueError(
                "rows cannot be used with a scaler: zeroing the rows that overflow would hide "
                "that the scale is too high. Train in float32 or bfloat16."
            )
        self._scale = loss_scale

    def _accumulate(self, terms: Terms) -> StepResult:
        """Keep a micro-batch's loss for the step that ends its accumulation."""
        self._earlier_terms += tuple(copied(terms, " (earlier micro-batch)"))
        return StepResult.unchecked(self._steps + 1, self._new_verdict())

    def _open_replayer(self) -> Any:
        from numguard.training.replay.replayer import Replayer  # it loads the tracer

        self._replayer = self._replayer or Replayer(self)
        return self._replayer

    def _begin_step(self) -> None:
        """For a trainer, which knows better than the model's first call when a step begins."""
        self._buffers.begin_step()
