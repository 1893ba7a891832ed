"""What the guards of a process have done, for the end of the run."""

from __future__ import annotations

import dataclasses

from numguard.training.guard.verdict import Flag, Verdict
from numguard.training.replay.incident import Incident

COUNTS = "steps", "skipped_steps", "replayed_steps", "overflows", "bad_losses", "rewinds"
_MOST_UNREAD = 1024


@dataclasses.dataclass
class Tally:
    """Each optimizer's step counts as one.

    Attributes:
        skipped_steps: the bad ones and the `replayed_steps`, but not a scaler's `overflows`.
        bad_losses: steps that were taken, since the gradients were finite.
        sound_steps: how many `run --start` may leave untraced, to meet the first bad value.
    """

    steps: int = 0
    skipped_steps: int = 0
    replayed_steps: int = 0
    overflows: int = 0
    bad_losses: int = 0
    rewinds: int = 0
    backward_passes: int = 0
    sound_steps: int | None = None
    gave_up: str = ""
    raised: str = ""  # the kind of the last error that came out of an optimizer's step
    logged: tuple[int, int] = (0, 0)  # faults and bad losses; the log thins out for all guards
    last_row: int = 0  # of skips, with which the latest step's optimizer stands
    rank: int | None = None
    incidents: list[Incident] = dataclasses.field(default_factory=list)
    unguarded: dict[str, None] = dataclasses.field(default_factory=dict)
    own_guards: int = 0  # optimizers that the script guards itself
    # By guard: its last verdict if that is still on a GPU, and the count of steps before it.
    _unread: dict[int, tuple[Verdict, int]] = dataclasses.field(default_factory=dict)
    _steps_at_last: dict[int, int] = dataclasses.field(default_factory=dict)

    def note_step(self, guard: int, verdict: Verdict, is_late: bool) -> None:
        if guard in self._unread:
            self._read(*self._unread.pop(guard))
        earlier = self._steps_at_last.pop(guard, 0)
        self.steps += 1
        self._steps_at_last[guard] = self.steps - self.overflows
        if is_late:
            self._unread[guard] = verdict, earlier
        else:
            self._read(verdict, earlier)
        if len(self._steps_at_last) > _MOST_UNREAD:  # a script may make an optimizer for each image
            self.read_all()
            self._steps_at_last.clear()

    def read_all(self) -> None:
        while self._unread:
            self._read(*self._unread.popitem()[1])

    def _read(self, verdict: Verdict, earlier: int) -> None:
        cause, has_bad_loss = verdict.fault(), bool(verdict.ranks_with(Flag.LOSS))
        if cause == "overflow":
            self.overflows += 1
        elif cause is not None or has_bad_loss:
            # A rank that has only been told of the fault has no line to name.
            faults = {*verdict.faults(), Flag.LOSS} - {Flag.REPLAY}
            if self.sound_steps is None and any(map(verdict.own, faults)):
                self.sound_steps = earlier
            self.skipped_steps += cause is not None
            self.bad_losses += cause is None
            self.replayed_steps += bool(verdict.ranks_with(Flag.REPLAY))
