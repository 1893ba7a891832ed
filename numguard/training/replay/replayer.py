"""Choosing which of a guard's skipped steps to replay, and leading the loop through it."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from numguard._torch import for_training as internals
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard import accelerated
from numguard.training.guard.first_call import OnTrainingCall, entry_points
from numguard.training.guard.parts import Parts
from numguard.training.guard.result import Request, StepResult, Taken, detached
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Alone, Flag, has_other_ranks
from numguard.training.replay import incident as incidents
from numguard.training.replay import rounds
from numguard.training.replay.diagnosis import Diagnosis
from numguard.training.replay.generators import Generators
from numguard.training.replay.incident import Incident
from numguard.training.replay.items import KeptItem
from numguard.training.replay.loop_body import LoopBody, lines_on_stack
from numguard.training.replay.rerun import Rerun
from numguard.training.replay.rounds import Round, Run, StepCall, Turn
from numguard.training.replay.snapshot import Snapshot

_RARER = 4  # after `limit` replays, the next comes when the count of faults has grown this much
_SPARE_CALLS = 4  # with more calls than this beyond a round's own, the loop has been left
_REPLACED = (
    " The replay replaced parameters, which cannot be undone: put such code under "
    "`if not guard.replaying`."
)


class Settings(NamedTuple):
    """What a loop says about itself when it begins."""

    folder: Path | None
    limit: int
    generators: dict[str, Any]  # its own, by name
    # A trainer and its kin. If there are any, the caller runs each `Turn` itself.
    drivers: Sequence[object] = ()


class _Fault(NamedTuple):
    round: Round
    call: StepCall
    incident: Incident
    start: Snapshot


@dataclasses.dataclass
class _Replay:
    fault: _Fault
    rerun: Rerun
    diagnosis: Diagnosis
    scene: dict[str, Any] | None = None  # for the dump
    # Of the round that is being handed out.
    calls: collections.deque[StepCall] = dataclasses.field(default_factory=collections.deque)
    items_given: int = 0
    spare_calls: int = 0


@dataclasses.dataclass
class Loop:
    """One watched loop. A step is `unjudged`, then if bad a `fault`, and then in `replay`."""

    settings: Settings
    generators: Generators
    round: Round | None = None  # the latest
    unjudged: tuple[Round, StepCall] | None = None
    fault: _Fault | None = None
    replay: _Replay | None = None
    step_lines: dict[CodeType, int] | None = None  # where it calls `guard.step`


class Replayer:
    """Keeps the items of a loop's latest steps, and hands those of a skipped one out again.

    The loop calls `begin_loop`, then `note` before each item and `replays` after it. The guard
    sends each step through `observe`, or in a replay through `answer`, which takes no step.

    A deferred verdict is read only when the next step has its gradients. That step is taken as
    usual, after the weights have been copied for the replay. Its items are then handed out again
    too, so that a variable such as a prefetched batch ends as it was.
    """

    def __init__(self, parts: Parts, found: list[Incident]) -> None:
        self._parts, self._incidents = parts, found
        self.loop: Loop | None = None
        self._faults = collections.Counter[bool]()  # by whether the step was skipped
        self._is_unfinished = False  # whether the last loop ended with gradients half gathered
        # They stay between loops, or a compiled model would be compiled again for each.
        for module in entry_points(parts.model):
            hook = internals.add_unlisted_pre_hook(module, OnTrainingCall(self._note_inputs), True)
            weakref.finalize(self, hook.remove)

    @property
    def is_watching(self) -> bool:
        loop = self.loop
        return loop is not None and (loop.replay is None or self.is_replaying())

    @property
    def is_step_due(self) -> bool:
        """In a replay, whether a step followed the item that was handed out last."""
        replay = self.loop and self.loop.replay
        return bool(replay and replay.calls and replay.calls[0].items_before == replay.items_given)

    def is_replaying(self) -> bool:
        if (loop := self.loop) is None or loop.replay is None:
            return False
        is_left = loop.replay.rerun.is_over() or loop.replay.spare_calls > _SPARE_CALLS
        if is_left and not internals.is_in_backward():  # where no mode can be taken off
            self.end_loop()
        return not is_left

    # For the loop.

    def begin_loop(self, settings: Settings) -> Loop:
        self.end_loop()
        self.loop = Loop(settings, Generators(settings.generators))
        return self.loop

    def end_loop(self) -> None:
        if (loop := self.loop) is None:
            return
        self._end_replay(loop)
        self._judge(loop)
        if loop.fault is not None:
            self._publish(loop.fault.incident, "was not replayed: the loop ended first.")
        if loop.round is not None:
            has_gradients = any(each.grad is not None for each in self._parts.parameters())
            self._is_unfinished = has_gradients and not loop.round.calls
        self.loop = loop.round = loop.unjudged = loop.fault = None

    def note(self, item: Any, run: Run | None = None) -> None:
        loop = self.loop
        assert loop is not None
        if loop.round is None or loop.round.calls:
            loop.round = Round("its gradients were begun in an earlier loop" * self._is_unfinished)
            self._is_unfinished = False
        if len(loop.round.turns) == rounds.MOST_ITEMS:
            loop.round.problem = f"it has more than {rounds.MOST_ITEMS} items"
        if loop.round.problem or not loop.settings.limit:
            loop.round.turns.clear()
        else:
            position = accelerated.loader_position(self._parts.optimizers)
            loop.round.turns.append(
                Turn(KeptItem(item), loop.generators.save(), None, position, run)
            )

    def fetch(self, source: object, get: Callable[[], Any], is_first: bool = False) -> Any:
        """For a batch that the loop's body gets from `source`. A replay is given the same one."""
        is_replaying, loop = self.is_replaying(), self.loop
        if is_replaying and loop is not None and loop.replay is not None:
            turn = loop.replay.rerun.next_from(source)
            return get() if turn is None else loop.replay.rerun.hand_out(turn)
        if loop is None or loop.round is None or not loop.round.turns:
            return get()
        present = loop.round
        try:
            batch = get()
        except StopIteration:  # as after an evaluation, which a replay begins afresh
            present.fetched = [each for each in present.fetched if each.source is not source]
            raise
        if present.has_room_for(source, is_first):
            present.fetched.append(Turn(KeptItem(batch), loop.generators.save(), source))
        return batch

    def replays(self, is_last: bool = False) -> Generator[tuple[Any, Turn], None, None]:
        """The items to run again now. Nearly always there are none."""
        while (loop := self.loop) is not None and loop.round is not None:
            self._judge(loop)
            if loop.fault is None or not (loop.round.calls or is_last):
                return
            fault, loop.fault = loop.fault, None
            is_late = loop.round is not fault.round and not loop.settings.drivers
            repeated = [fault.round, loop.round] if is_late else [fault.round]
            if obstacle := self._obstacle_on_any_rank(repeated):
                self._publish(fault.incident, f"was not replayed: {obstacle}.")
            else:
                yield from self._replay(loop, fault, repeated)

    # For the guard.

    def observe(self, request: Request, take: Callable[[Request], Taken]) -> StepResult:
        loop = self.loop
        assert loop is not None
        self._judge(loop)
        if loop.fault is not None:
            loop.fault.start.keep_weights(self._parts.parameters())
        nodes = loop.round.nodes_so_far() if loop.round else 0
        taken = take(request)  # a trainer's closure may note its batch only now
        if (present := loop.round) is None:
            return taken.result
        loop.step_lines = loop.step_lines or lines_on_stack()
        call = StepCall(taken, detached(request.terms), len(present.turns), nodes)
        if len(present.calls) == rounds.MOST_ITEMS:
            present.problem, present.calls = f"its item has over {rounds.MOST_ITEMS} steps", []
        present.calls.append(call)
        loop.unjudged = present, call
        self._judge(loop)
        return call.taken.result

    def answer(self, request: Request) -> StepResult:
        """What this call returned the first time, so that the loop takes the same branches."""
        assert self.loop is not None and self.loop.replay is not None
        replay, parts = self.loop.replay, self._parts
        if replay.calls:
            call = replay.calls.popleft()
            if call is replay.fault.call and call.items_before == replay.items_given:
                replay.diagnosis.judge(request)
                replay.rerun.undo_tensors()
            result = call.taken.result
        else:
            replay.spare_calls += 1
            skipped = replay.fault.call.taken
            result = StepResult(skipped.result.step, skipped.verdict, FiniteReport(0, []), None)
        parts.pass_over(request.stepping, result.skipped)
        return result

    def forget_steps(self) -> None:
        """The run has gone back to a checkpoint."""
        if self.loop is not None:
            self.loop.unjudged = self.loop.fault = None

    def _note_inputs(self, *arguments: Any) -> None:
        if self.is_watching and (loop := self.loop) and loop.round and loop.round.turns:
            present = loop.round if loop.replay is None else loop.replay.diagnosis.again
            present.inputs.note(arguments)

    def _judge(self, loop: Loop) -> None:
        """Choose whether to replay the last step, once all ranks have read its verdict."""
        if loop.unjudged is None or not self._parts.is_flushed:
            return
        (bad, call), loop.unjudged = loop.unjudged, None
        is_past = call.taken.result.step <= self._parts.rewound_at
        if not _is_worth_replaying(call.taken) or bad.has_fault or is_past:
            return
        # A step that was taken with a bad loss never costs a skipped one its replay.
        result = call.taken.result
        if loop.fault is not None and (loop.fault.call.taken.result.skipped or not result.skipped):
            return
        bad.has_fault = result.skipped
        self._faults[result.skipped] = count = self._faults[result.skipped] + 1
        if is_due_for_replay(count, loop.settings.limit):
            incident = Incident(result.step, result.cause or "loss", result.report)
            loop.fault = _Fault(bad, call, incident, Snapshot([self._parts.buffers]))

    def _obstacle_on_any_rank(self, repeated: list[Round]) -> str:
        if self._parts.group is Alone.ALONE and has_other_ranks():
            return "after join() the ranks cannot agree on a replay"
        obstacle = next(filter(None, map(Round.obstacle, repeated)), "")
        verdict = self._parts.ask_all_ranks(bool(obstacle))
        if verdict.ranks_with(Flag.STATE):
            return obstacle or f"it could not be{verdict.where(Flag.STATE)}"
        return ""

    def _replay(
        self, loop: Loop, fault: _Fault, repeated: list[Round]
    ) -> Generator[tuple[Any, Turn], None, None]:
        parts, drivers = self._parts, loop.settings.drivers
        parts.follow_model()
        others = parts, *parts.observers, *drivers, *([parts.scale.scaler] if parts.scale else [])
        body = LoopBody({} if drivers else loop.step_lines or {})
        rerun = Rerun([parts.buffers], parts.optimizers, loop.generators, others, body.is_left)
        restore_loader = accelerated.loader_position(parts.optimizers)
        diagnosis = Diagnosis(parts, fault.round, fault.call, fault.incident)
        loop.replay = replay = _Replay(fault, rerun, diagnosis)
        try:
            rerun.begin(fault.start)
            replay.scene = self._scene_of(fault) if loop.settings.folder else None
            diagnosis.begin()
            for each in repeated:
                parts.earlier_terms = []
                replay.calls, replay.items_given = collections.deque(each.calls), 0
                rerun.expect_fetches(each.fetched)
                for turn in each.turns:
                    replay.items_given += 1
                    turn.restore_loader()
                    yield rerun.hand_out(turn), turn
                    if not self.is_replaying() or loop.replay is not replay:
                        return
                rerun.undo_all()
        finally:
            if loop.replay is replay:
                restore_loader()
                self._end_replay(loop)

    def _end_replay(self, loop: Loop) -> None:
        if (replay := loop.replay) is None:
            return
        loop.replay, incident = None, replay.fault.incident
        try:
            note = replay.diagnosis.end()
        finally:
            replay.rerun.end()
        incident.note = note + _REPLACED * replay.rerun.has_replaced_parameters()
        if replay.scene is not None and (folder := loop.settings.folder) is not None:
            incidents.save_if_possible(incident, replay.scene, folder)
        self._publish(incident, incident.note)

    def _scene_of(self, fault: _Fault) -> dict[str, Any] | None:
        items = [turn.item.as_it_was() for turn in fault.round.turns]
        states = [turn.generators for turn in fault.round.turns]
        return incidents.scene_if_possible(fault.incident.step, self._parts.model, items, states)

    def _publish(self, incident: Incident, note: str) -> None:
        incident.note = note
        self._incidents.append(incident)
        logger.warning("%s", incident)


def is_due_for_replay(faults: int, limit: int) -> bool:
    threshold = limit
    while 0 < threshold < faults:
        threshold *= _RARER
    return faults <= limit or faults == threshold


def _is_worth_replaying(taken: Taken) -> bool:
    """Not if the loss scale has come down since, which alone could make the replay clean."""
    cause = taken.verdict.cause()
    if cause is None:
        return bool(taken.verdict.ranks_with(Flag.LOSS))
    if cause == "loss":
        return not taken.verdict.decide().lowers_scale
    return cause in ("buffer", "gradient", "spike")
