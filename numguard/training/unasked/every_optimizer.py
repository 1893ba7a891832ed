"""Putting a guard behind each optimizer that the process makes."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from numguard._torch import seams, trials
from numguard._torch.between_graphs import between_graphs
from numguard._torch.for_training import never_compiled_method
from numguard._trees import NamePatterns
from numguard.errors import NumguardError
from numguard.optimizer_state.gathered import as_module
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard import wrappers
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.closures import Invocation
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import has_other_ranks
from numguard.training.loops import found_models
from numguard.training.loops.lightning_logs import LightningLogs
from numguard.training.loops.losses import LossObserver
from numguard.training.replay.incident import Incident
from numguard.training.unasked import company
from numguard.training.unasked.found_guard import FoundGuard
from numguard.training.unasked.looks import Looks
from numguard.training.unasked.tally import Tally

_SEARCH_SHARE = 0.005  # of the run's time, for searches of the heap after the first few
_ATTRIBUTE = "_numguard_place"


class Settings(NamedTuple):
    dump: Path | None = None
    rewind: int | None = None
    ignore: tuple[str, ...] = ()


@dataclasses.dataclass(eq=False)
class _Model:
    """What the guards of one model share. It is made early, since the first batch may be bad."""

    buffers: BufferKeeper
    logs: LightningLogs | None = None
    has_guard: bool = False
    was_sought: bool = True


@dataclasses.dataclass
class _Place:
    """What an optimizer holds."""

    owner: int  # a wrapper may take over the attributes of the optimizer inside it
    model: _Model | None
    guard: FoundGuard | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class EveryOptimizer:
    """From now until `close`, in all threads. A step inside another one is part of that one.

    Args:
        on_news: is called when the tally has something that must not be lost with the process.
    """

    def __init__(self, settings: Settings, on_news: Callable[[], None] = lambda: None) -> None:
        self._settings, self._on_news, self.is_paused = settings, on_news, False
        self.tally, self._told = Tally(), 0
        self._looks = Looks(settings.dump, self._publish)
        self._losses = LossObserver(on_pass=self._looks.end_pass)
        self._inside = threading.local()  # `.step` is set during one
        self._models: weakref.WeakSet[_Model] = weakref.WeakSet()
        self._steps: weakref.WeakSet[Any] = weakref.WeakSet()  # the methods that it has wrapped
        self._began, self._searches, self._seconds_searched = time.monotonic(), 0, 0.0
        self._seams = contextlib.ExitStack()
        self._seams.callback(self._losses.close)
        for seam in (
            seams.new_optimizers(never_compiled_method(self._new_optimizer, recursive=True)),
            seams.scaler_steps(between_graphs(self._scaler_step, self._note_whole_graph)),
            trials.if_alive(seams.batches, never_compiled_method(self._looks.next_batch, True)),
            seams.noted_indices(),
            company.announcements(),
        ):
            self._seams.enter_context(seam)

    def finish(self) -> Tally:
        """When the script has ended. Threads and exit handlers are still guarded."""
        with contextlib.suppress(RuntimeError):  # the GPU may be dead
            self._looks.end_look()
            self.tally.read_all()
        self.tally.backward_passes = self._looks.passes
        return self.tally

    def start_new_tally(self) -> None:
        """In a forked child. The guards that it has inherited count on in the same object."""
        vars(self.tally).update(vars(Tally()))
        self._told = self._looks.passes = 0

    def close(self) -> None:
        self.is_paused = True  # a scheduler may have kept a wrapped method
        self.finish()
        self._seams.close()

    def _new_optimizer(self, run: Callable[[], None], optimizer: Optimizer, *_: Any) -> None:
        run()
        if (kind := type(optimizer)).step not in self._steps:
            around = between_graphs(self._step, self._note_whole_graph)
            self._seams.enter_context(seams.wrapped(kind, "step", around, with_kwargs=True))
            self._steps.add(kind.step)
        if not vars(self._inside) and _has_parameters(optimizer):
            self._place_of(optimizer)

    def _step(self, run: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if (guard := self._guard_of(optimizer)) is None:
            return run()
        call = Invocation(args, kwargs, lambda *a, **k: run.func(optimizer, *a, **k))
        return self._guarded(guard.stand_in, optimizer, call)

    def _scaler_step(self, run: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs.pop("optimizer", None)
        if not scaler.is_enabled() or (guard := self._guard_of(optimizer)) is None:
            return run()
        call = Invocation(args[1:], kwargs)
        return self._guarded(guard.stand_in_for_scaler, scaler, optimizer, call, run)

    def _note_whole_graph(self) -> None:
        self.tally.unguarded["steps inside a function compiled with fullgraph=True"] = None
        self._on_news()

    def _guarded(self, stand_in: Callable[..., Any], *arguments: Any) -> Any:
        self._inside.step = True
        try:
            return stand_in(*arguments)
        except Exception as error:
            # A solver may refuse a NaN of its own making, which leaves nothing for a guard to see.
            if not isinstance(error, NumguardError):
                self.tally.raised = type(error).__name__
            raise
        finally:
            del self._inside.step
            # At the first step, and whenever the count of skips has doubled.
            if (news := 1 + self.tally.skipped_steps.bit_length()) != self._told:
                self._told = news
                self.tally.rank = dist.get_rank() if has_other_ranks() else None
                self._on_news()

    def _guard_of(self, optimizer: Any) -> FoundGuard | None:
        if self.is_paused or vars(self._inside) or not isinstance(optimizer, Optimizer):
            return None
        place = self._place_of(optimizer)
        if wrappers.is_claimed(optimizer):
            self.tally.own_guards += place.model is not None
            place.model = place.guard = None
            return None
        if place.guard is None:
            model = place.model = place.model or self._model_of(optimizer)
            is_first, model.has_guard, settings = not model.has_guard, True, self._settings
            if model.logs is None or model.logs.is_closed:
                model.logs = LightningLogs.if_in_training(model.buffers.model)
            shared = self._losses, self._looks, self.tally
            options = {"rewind": settings.rewind, "ignore": settings.ignore}
            place.guard = FoundGuard(
                optimizer, model.buffers, is_first, model.logs, shared, **options
            )
            place.guard.may_miss_buffers = not model.was_sought
        return place.guard

    def _place_of(self, optimizer: Optimizer) -> _Place:
        place = vars(optimizer).get(_ATTRIBUTE)
        if place is None or place.owner != id(optimizer):
            place = vars(optimizer)[_ATTRIBUTE] = _Place(id(optimizer), self._model_of(optimizer))
        return place

    def _model_of(self, optimizer: Optimizer) -> _Model:
        trained = set(map(id, parameters_of(optimizer)))
        for known in self._models:
            if trained.issubset(map(id, nn.Module.parameters(known.buffers.model))):
                return known
        roots = (sought := self._owners(optimizer)) or []
        names = [type(each).__name__ for each in roots]
        names = [x if names.count(x) == 1 else f"{x}{at}" for at, x in enumerate(names)]
        model = roots[0] if len(roots) == 1 else as_module(dict(zip(names, roots, strict=True)))
        ignore = NamePatterns([*self._settings.ignore, *found_models.too_large(model)])
        with torch.no_grad():
            keeper = BufferKeeper(model, ignore, {}, lenient=True)
        found = _Model(keeper, was_sought=sought is not None)
        if roots:
            self._models.add(found)
        return found

    def _owners(self, optimizer: Optimizer) -> list[nn.Module] | None:
        self._searches, began = self._searches + 1, time.monotonic()
        has_time = self._seconds_searched < _SEARCH_SHARE * (began - self._began)
        if self._searches > found_models.MOST_SEARCHES and not has_time:
            return None
        roots = found_models.owners(optimizer)
        self._seconds_searched += time.monotonic() - began
        return roots

    def _publish(self, incident: Incident) -> None:
        self.tally.incidents.append(incident)
        *told, news = (x.origin.line if x.origin else x.note for x in self.tally.incidents)
        # The rank that made the value names its line, and a line is worth naming once.
        if news not in told and (incident.origin is None or incident.origin.cause != "rank"):
            logger.warning("%s", incident)
        self._on_news()


def _has_parameters(optimizer: Optimizer) -> bool:
    """Not while pickle has yet to fill in the groups."""
    return all("params" in group for group in vars(optimizer).get("param_groups", [{}]))
