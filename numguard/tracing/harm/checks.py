"""Deciding when a NaN or inf has done harm."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable

from torch import Tensor

from numguard._core.messages import dtype_name
from numguard.tracing.explain.walk_back import WalkBack, most_to_blame
from numguard.tracing.harm.findings import MOST_LISTED, Findings
from numguard.tracing.origin import Origin, kind_of, number, short_place
from numguard.tracing.record.elements import first_of_each_kind
from numguard.tracing.record.events import Event, Explanation, Operand
from numguard.tracing.record.history import History
from numguard.tracing.record.models import Models, State
from numguard.tracing.record.sites import Context

# One fault spoils every gradient and then every weight, and tracing each back is slow.
_MOST_REPEATS = 4


class Checks:
    """Its methods expect to be `unobserved`, and the history to be up to date."""

    def __init__(
        self, models: Models, history: History, walk_back: WalkBack, findings: Findings
    ) -> None:
        self._models, self._history = models, history
        self._walk_back, self._findings = walk_back, findings
        self._checked: weakref.WeakSet[Event] = weakref.WeakSet()
        self._guards_seen: set[tuple[object, ...]] = set()
        self._repeats = 0

    def begin_afresh(self) -> None:
        """From here on, bad gradients and weights may have a new cause."""
        self._repeats = 0

    def explain_kinds(self, operand: Operand | None, reader: Context) -> list[Explanation]:
        """One for each kind of bad value that is not excused."""
        found = self._walk_back.explain_kinds(operand, reader, forgiving=True)
        return [each for each in found if each.origin not in self._findings.ignored]

    def fault_in(
        self, operands: Iterable[Operand | None], reader: Context, *, masks_too: bool = False
    ) -> Origin | None:
        """The origin of the first bad value."""
        for operand in operands:
            found = self.explain_kinds(operand, reader)
            if faults := [each for each in found if masks_too or not each.is_mask]:
                return most_to_blame(faults).origin
        return None

    def has_fault(self, operand: Operand, reader: Context) -> bool:
        return not all(each.is_mask for each in self._walk_back.explain_kinds(operand, reader))

    def require_finite(self, operand: Operand | None, what: str, reader: Context) -> bool:
        """Returns whether that found a new harm."""
        explanations = self.explain_kinds(operand, reader)
        return bool(explanations) and self.report_harm(
            most_to_blame(explanations).origin, what, reader
        )

    def report_harm(self, origin: Origin, what: str, reader: Context) -> bool:
        return self._findings.add_harm(having_reached(origin, what, reader))

    def check_gradient(self, leaf: Tensor, reader: Context) -> None:
        gradient = self._history.reading(leaf.grad)
        if self._repeats < _MOST_REPEATS:
            found = self._walk_back.explain_kinds(gradient, reader, forgiving=True)
            self._report_one_of_many(found, self.gradient_name(leaf) if found else "", reader)

    def gradient_name(self, leaf: Tensor) -> str:
        unnamed = f"a {dtype_name(leaf.dtype)} {tuple(leaf.shape)} leaf"
        return f"the gradient of {self._models.name_of_parameter(leaf) or unnamed}"

    def check_write(self, values: Tensor, writer: Context) -> None:
        """An op has left bad values in `values`, in place."""
        for state in self._models.state_in(values.untyped_storage()):
            self._check_state(state, writer, in_place=True)

    def check_all_state(self, reader: Context) -> None:
        """For parameters and buffers that were replaced, and not written in place."""
        for state in self._models.all_state() if self._history else ():
            self._check_state(state, reader, in_place=False)

    def state_name(self, values: Tensor) -> str | None:
        """If the tensor lies in a watched parameter or buffer."""
        return next(map(self._name_of, self._models.state_in(values.untyped_storage())), None)

    def note_swallowed(self, guard: str, operand: Operand, reader: Context) -> None:
        """A `safe_*` op has read it. Each line is traced once for each kind of value."""
        swallowed, line = self._findings.swallowed, reader.site.line
        for kind, position in first_of_each_kind(operand.values).items():
            if len(swallowed) < MOST_LISTED and (line, guard, kind) not in self._guards_seen:
                self._guards_seen.add((line, guard, kind))
                explanation = self._walk_back.explain(operand, position, reader)
                if not explanation.is_mask and explanation.origin not in self._findings.ignored:
                    ending = f"{guard} at {short_place(*line)}"
                    swallowed.append(explanation.origin.noted("ended in", ending))

    def _name_of(self, state: State) -> str:
        noun = "buffer" if state.is_buffer else "parameter"
        return f"the {noun} {self._models.name_of_state(state)}"

    def _check_state(self, state: State, reader: Context, *, in_place: bool) -> None:
        event = self._history.latest_event(state.values)
        if event is None or (event in self._checked and not in_place):
            return
        self._checked.add(event)

        def is_meant(explanation: Explanation) -> bool:
            cause, kind = explanation.origin.cause, kind_of(explanation.origin.path[-1].value) or ""
            if explanation.is_mask or (cause == "uninitialised" and not in_place):
                return True
            was_computed = cause in ("singular", "overflow", "mask")
            return not was_computed and self._models.held_from_the_start(state, kind)

        if self._repeats < _MOST_REPEATS:
            found = self._walk_back.explain_kinds(self._history.reading(state.values), reader)
            faults = [each for each in found if not is_meant(each)]
            self._report_one_of_many(faults, self._name_of(state), reader)

    def _report_one_of_many(self, faults: list[Explanation], what: str, reader: Context) -> None:
        counting = [each for each in faults if each.origin not in self._findings.ignored]
        is_news = bool(counting) and self.report_harm(most_to_blame(counting).origin, what, reader)
        self._repeats += bool(faults) and not is_news


def having_reached(origin: Origin, what: str, reader: Context) -> Origin:
    place = short_place(*reader.site.line)
    harm = f"{number(origin.path[-1].value)} reached {what}" + (f", at {place}" if place else "")
    return dataclasses.replace(origin, harm=harm)
