"""Keeping the items of the latest steps, and handing those of a bad one out again.

Note [Rounds]
A round is the items from one step to the next, with the calls of `StepGuard.step` among them. A
deferred verdict comes when the next step has its gradients. That step is then held back, so that
the weights are still those of the bad one, and its round runs again after the replay.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from numguard._torch import for_tracing as tracing_internals
from numguard._torch import for_training as internals
from numguard.tracing.session import Trace
from numguard.training.guard import accelerated
from numguard.training.guard.result import Request, StepResult, copied
from numguard.training.guard.scaling import LentScale
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Flag
from numguard.training.replay import incident as incidents
from numguard.training.replay.generators import Generators, States
from numguard.training.replay.holding import HeldGradients
from numguard.training.replay.incident import Incident
from numguard.training.replay.items import KeptItem
from numguard.training.replay.loop_state import Progress, Schedulers

MOST_ITEMS = 1024
_HELD = "held_back"
_RARER = 4  # after `limit` replays, the next comes when the count of faults has grown this much
_CHANGED = (
    "its batch was changed in place, so it is no longer what went in. Write batch = batch / 255 "
    "in place of batch /= 255, or change a clone"
)


class Turn(NamedTuple):
    item: KeptItem
    context: Any  # whatever else the loop needs to run it again
    generators: States
    restore_loader: Callable[[], None]


class Call(NamedTuple):
    items_before: int
    result: StepResult


@dataclasses.dataclass
class Round:
    progress: Progress  # at its start
    turns: list[Turn] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    problem: str = ""  # why it cannot be replayed

    def obstacle(self) -> str:
        return self.problem or _CHANGED * any(turn.item.was_changed() for turn in self.turns)


class _Replay:
    """A bad round while it runs again. Its trace ends where the bad step is reached."""

    def __init__(self, bad: Round, incident: Incident, model: nn.Module) -> None:
        self.incident, self.calls, self.items_given = incident, iter(bad.calls), 0
        self._stack = contextlib.ExitStack()
        self.trace = self._stack.enter_context(Trace([model], None, first_step=incident.step - 1))
        self._mode = tracing_internals.innermost_mode()

    def reach_bad_step(self, request: Request) -> None:
        terms = (term for _, term in request.terms if isinstance(term, Tensor))
        self.incident.origin = next(filter(None, map(self.trace.origin, terms)), None)
        if tracing_internals.innermost_mode() is self._mode:
            self.end()

    def end(self) -> None:
        self._stack.close()
        self.incident.origin = self.trace.harm or self.incident.origin


class Replayer:
    """A loop calls `begin_loop`, then `note` before each item and `replays` after it."""

    def __init__(self, guard: Any) -> None:
        self._guard = weakref.proxy(guard)
        self._schedulers = Schedulers(guard.optimizers)
        self._generators = Generators()
        self._folder: Path | None = None
        self._limit = self._faults = 0
        self._round: Round | None = None
        self._is_unfinished = False  # whether the last loop ended with gradients half gathered
        self._unjudged: tuple[Round, StepResult] | None = None
        self._fault: tuple[Round, Incident] | None = None
        self._held: list[Callable[[], None]] = []  # each takes a step that was held back
        self._replay: _Replay | None = None
        self._owed = 0  # how many of the held steps the present replay is yet to make again
        self.is_replaying = False
        self.loop: object = None

    def begin_loop(self, folder: Path | None, limit: int, generators: dict[str, Any]) -> object:
        self.end_loop()
        self.finish_held()
        self._folder, self._limit, self._generators = folder, limit, Generators(generators)
        self.loop = loop = object()
        return loop

    def end_loop(self) -> None:
        if self._replay is not None:
            self._replay.end()
        if self.loop is not None and self._guard._is_flushed and not self._is_distributed():
            self._judge()
        if self._fault is not None:
            self._publish(self._fault[1], "was not replayed: the loop ended first.")
        if self._round is not None:
            self._is_unfinished = not self._round.calls and bool(self._gradients())
        self._round = self._unjudged = self._fault = self._replay = self.loop = None
        self._owed, self.is_replaying = 0, False
        if self._held and not self._is_distributed():  # where one rank may have left alone
            self.finish_held()

    def finish_held(self) -> None:
        """Take the steps that were held back for a replay that did not come."""
        if self._held and self.loop is None:
            held, self._held = self._held, []
            for finish in held:
                finish()

    def forget_steps(self) -> None:
        """The run has gone back to a checkpoint."""
        self._unjudged = self._fault = None
        self._held, self._owed = [], 0

    def note(self, item: Any, context: Any = None) -> None:
        if self._round is None or self._round.calls:
            self._round = Round(self._progress())
            if self._is_unfinished:
                self._round.problem = "its gradients were begun in an earlier loop"
            self._is_unfinished = False
        if len(self._round.turns) == MOST_ITEMS:
            self._round.problem = f"it has more than {MOST_ITEMS} items"
        if self._round.problem or not self._limit:
            self._round.turns.clear()
        else:
            restore_loader = accelerated.loader_position(self._guard.optimizers)
            self._round.turns.append(
                Turn(KeptItem(item), context, self._generators.save(), restore_loader)
            )

    @property
    def items_a_step(self) -> int:
        """How many the last round had, if the next item begins a new one."""
        return len(self._round.turns) if self._round is not None and self._round.calls else 0

    def step(self, request: Request) -> StepResult:
        """Do what `StepGuard.step` is to do at this point of the loop."""
        present = self._round
        if present is None:
            return self._take(request)
        self._judge()
        earlier = None if self._replay is None else next(self._replay.calls, None)
        is_new = self._replay is None or (earlier is not None and earlier.result.cause == _HELD)
        if is_new and self._owed:
            self._owed -= 1
            del self._held[0]
        if not is_new:
            result = self._step_again(request, earlier)
        elif self._fault is not None:
            result = self._hold_back(request)
        else:
            result = self._take(request)
            is_explained = self._replay is not None and self._replay.incident.reproduced
            self._unjudged = None if is_explained else (present, result)
        present.calls.append(Call(len(present.turns), result))
        return result

    def replays(self, waits: bool = False) -> Generator[tuple[Any, Any], None, None]:
        """The items to run again now, with their contexts. Nearly always there are none."""
        while True:
            if waits:
                self._guard.flush()
            if self._guard._is_flushed:
                self._judge()
            if self._fault is None or self._round is None or not self._round.calls:
                return
            (bad, incident), self._fault = self._fault, None
            yield from self._go_back(bad, incident, self._round)

    def _take(self, request: Request) -> StepResult:
        result: StepResult = self._guard._take(request)
        return result

    def _hold_back(self, request: Request) -> StepResult:
        guard, request = self._guard, request._replace(loss=None, terms=copied(request.terms))
        with torch.no_grad():
            held = HeldGradients([guard._gradients[at] for at in request.stepping], guard._scale)

        def finish() -> None:
            guard.flush()
            with held.in_place():
                guard._take(request)

        self._held.append(finish)
        guard._pass_over(request, skipped=True)
        return StepResult.unchecked(guard.steps + len(self._held), guard._new_verdict(), True)

    def _judge(self) -> None:
        """Choose whether to replay the last step, whose verdict all ranks have read."""
        if self._unjudged is None:
            return
        (bad, result), self._unjudged = self._unjudged, None
        if not result.skipped or not _is_worth_replaying(result) or not self._is_due():
            return
        incident = Incident(result.step, result.cause, result.report)
        obstacle = bad.obstacle() or (self._round.obstacle() if self._round is not None else "")
        verdict = self._guard._new_verdict()
        verdict.flag(Flag.STATE).fill_(bool(obstacle))
        verdict.share()
        if verdict.ranks_with(Flag.STATE):
            elsewhere = f"it could not be{verdict.where(Flag.STATE)}"
            self._publish(incident, f"was not replayed: {obstacle or elsewhere}.")
        else:
            self._fault = bad, incident

    def _is_due(self) -> bool:
        self._faults += 1
        threshold = self._limit
        while 0 < threshold < self._faults:
            threshold *= _RARER
        return self._faults <= self._limit or self._faults == threshold

    def _go_back(self, bad: Round, incident: Incident, latest: Round) -> Iterator[Any]:
        self._guard._rewind_buffers()
        self._schedulers.search()
        generators, progress = self._generators.save(), self._progress()
        restore_loader = accelerated.loader_position(self._guard.optimizers)
        self._owed, self.is_replaying, loop = len(self._held), True, self.loop
        is_whole = False
        try:
            yield from self._traced(bad, incident)
            after = progress if latest is bad else latest.progress
            was_idle = incident.reproduced and not any(c.result.cause == _HELD for c in bad.calls)
            after.restore() if was_idle else after.catch_up(bad.progress)
            if latest is not bad:
                yield from self._again(latest)
                progress.catch_up(latest.progress)
            is_whole = True
        finally:
            self.is_replaying = False
            if self.loop is loop:
                self._generators.restore(generators)
                restore_loader()
            if self.loop is loop and not is_whole:
                progress.restore()
        if self._round is not None and not self._round.calls:
            self._clear_gradients()  # the loop did not step where it had before
            self._round = None
        for _ in range(self._owed):
            self._held.pop(0)()
        self._owed = 0

    def _traced(self, bad: Round, incident: Incident) -> Iterator[Any]:
        bad.progress.restore()
        scene = None
        if self._folder is not None:
            items = [turn.item.as_it_was() for turn in bad.turns]
            states = [turn.generators for turn in bad.turns]
            try:
                scene = incidents.scene_of(self._guard.model, items, states)
            except (MemoryError, RuntimeError) as error:
                logger.warning("step %d cannot be saved: %s", incident.step, error)
        self._clear_gradients()
        self._replay = replay = _Replay(bad, incident, self._guard.model)
        try:
            for item in self._again(bad):
                replay.items_given += 1
                yield item
        finally:
            self._replay = None
            replay.end()
            if incident.reproduced is None and incident.origin is not None:
                incident.reproduced = True
            self._publish(incident, _meaning(incident, replay.trace.unseen), scene)

    def _again(self, earlier: Round) -> Iterator[Any]:
        self._round = None
        for turn in earlier.turns:
            self._generators.restore(turn.generators)
            turn.restore_loader()
            self.note(item := turn.item.as_it_was(), turn.context)
            yield item, turn.context

    def _step_again(self, request: Request, earlier: Call | None) -> StepResult:
        """Only a step that was skipped may be taken, and only from the same items."""
        replay = self._replay
        assert replay is not None
        is_bad_step = earlier is not None and earlier.result.step == replay.incident.step
        if is_bad_step:
            replay.reach_bad_step(request)
        if earlier is None or earlier.items_before != replay.items_given:
            result = StepResult.unchecked(self._guard.steps, self._guard._new_verdict(), True)
        elif not earlier.result.skipped or not _is_worth_replaying(earlier.result):
            result = earlier.result
        else:
            result = self._guard._take(request, earlier.result)
            if is_bad_step:
                replay.incident.reproduced = result.skipped
            return result
        self._guard._pass_over(request, result.skipped)
        self._guard._rewind_buffers()
        return result

    def _publish(self, incident: Incident, note: str, scene: Any = None) -> None:
        incident.note = note
        if incident.reproduced is False:
            incident.origin = None  # a harm that the guard excuses, as in an ignored buffer
        self._guard.incidents.append(incident)
        if scene is not None and self._folder is not None:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
            try:
                incident.path = incidents.save(incident, scene, self._folder, rank)
            except (OSError, RuntimeError) as error:  # a full disk must not end the run
                incident.note += f" It could not be saved in {self._folder}: {error}"
        logger.warning("%s", incident)

    def _progress(self) -> Progress:
        self._guard._buffers.find_outside_writes()
        buffers = self._guard._buffers.set_outside.values()
        scale = self._guard._scale
        is_lent = isinstance(scale, LentScale)  # the loop moves it, in a replay too
        others = internals.scaler_places(scale.scaler) if is_lent else []
        return Progress(self._guard.optimizers, self._schedulers, buffers, others)

    def _gradients(self) -> list[Tensor]:
        gradients = (gradient for each in self._guard._gradients for gradient in each.collect())
        return [each for each in gradients if each is not None]

    def _clear_gradients(self) -> None:
        for gradient in self._gradients():
            gradient.detach().zero_()

    def _is_distributed(self) -> bool:
        return bool(self._guard._new_verdict().distributed)


def _is_worth_replaying(result: StepResult) -> bool:
    """Not if the loss scale has come down since, which alone could make the replay clean."""
    cause = result.cause
    if cause == "loss":
        return not result._verdict.decide().lowers_scale
    return cause in ("buffer", "gradient", "spike")


def _meaning(incident: Incident, unseen: list[str]) -> str:
    gaps = "".join(f" In the replay, {each}." for each in unseen)
    if incident.reproduced is None:
        return "was replayed, but the loop did not reach guard.step after the same items."
    if not incident.reproduced:
        return (
            "was clean when replayed, so it has been taken after all. The fault was transient, "
            "as from hardware, a race or uninitialised memory, or it came from something that a "
            f"replay cannot put back, such as another iterator.{gaps}"
        )
    if incident.origin is not None:
        return "went bad again when replayed:"
    if incident.cause == "spike":
        return "spiked again when replayed, so the batch is the cause. All its values are finite."
    return f"went bad again when replayed, but no traced op made the value.{gaps}"
