"""Bad values that leave torch with no backward pass, and the last one that the program saw."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from typing import NamedTuple

from numguard.tracing.explain.walk_back import most_to_blame
from numguard.tracing.harm.checks import Checks, having_reached
from numguard.tracing.harm.findings import Findings
from numguard.tracing.origin import KINDS, Origin, kind_of, number, short_place
from numguard.tracing.record.elements import first_of_each_kind
from numguard.tracing.record.events import Explanation, Operand
from numguard.tracing.record.sites import Context

# An error counts as the program's answer to a bad value for this many ops after it saw that.
_RECENT_OPS = 100
_ALWAYS_TRACED = 8  # escapes at one line. After that, ever fewer are
_MOST_LINES = 4096


class _Sighting(NamedTuple):
    operand: Operand
    what: str
    reader: Context
    ops: int


class Escapes:
    """Its methods expect to be `unobserved`, and the history to be up to date."""

    def __init__(
        self, checks: Checks, findings: Findings, are_harm: bool, count_ops: Callable[[], int]
    ) -> None:
        self._checks, self._findings, self._are_harm = checks, findings, are_harm
        self._count_ops = count_ops
        self._counts: collections.Counter[object] = collections.Counter()
        self._sightings: collections.deque[_Sighting] = collections.deque(maxlen=4)

    def note(
        self, operand: Operand, what: str, reader: Context, kinds: Collection[str] = KINDS
    ) -> None:
        """These `kinds` of value in the operand have left torch through `what`."""
        found = [kind for kind in first_of_each_kind(operand.values) if kind in kinds]
        if not found:
            return
        self.note_sighting(operand, what, reader)
        if len(self._counts) > _MOST_LINES:
            self._counts.clear()
        key = reader.site.stack, what, *found
        count = self._counts[key] = self._counts[key] + 1
        if self._are_harm or count <= _ALWAYS_TRACED or count.bit_count() == 1:
            faults = [each for each in self._faults(operand, reader) if _kind(each) in kinds]
            if faults:
                self.add(most_to_blame(faults).origin, what, reader)

    def add(self, origin: Origin, what: str, reader: Context) -> None:
        place = short_place(*reader.site.line)
        text = f"{number(origin.path[-1].value)} left torch through {what}"
        self._findings.add_escape(origin.noted("escape", text + (f", at {place}" if place else "")))
        if self._are_harm:
            self._checks.report_harm(origin, what, reader)

    def note_sighting(self, operand: Operand, what: str, reader: Context) -> None:
        """The program has learnt that the operand is bad, and may be about to stop over it."""
        self._sightings.appendleft(_Sighting(operand, what, reader, self._count_ops()))

    def forget_sightings(self) -> None:
        self._sightings.clear()

    def recent(self) -> Origin | None:
        """The origin of a bad value that the program has just seen."""
        for operand, what, reader, ops in self._sightings:
            is_recent = self._count_ops() - ops <= _RECENT_OPS
            if is_recent and (faults := self._faults(operand, reader)):
                return having_reached(most_to_blame(faults).origin, what, reader)
        return None

    def _faults(self, operand: Operand, reader: Context) -> list[Explanation]:
        return [
            each for each in self._checks.explain_kinds(operand, reader) if not _is_constant(each)
        ]


def _kind(explanation: Explanation) -> str | None:
    return kind_of(explanation.origin.path[-1].value)


def _is_constant(explanation: Explanation) -> bool:
    """A mask, or an infinity such as `torch.tensor([0.0, inf])` that nothing in torch computed."""
    origin = explanation.origin
    was_given = origin.cause == "input" and (origin.op == "tensor" or len(origin.path) == 1)
    return explanation.is_mask or (was_given and _kind(explanation) != "NaN")
