"""Following one bad element back through the recorded events to the op that made it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from numguard.tracing import hints
from numguard.tracing.ancestry import Lineage
from numguard.tracing.blame import blame_input, blame_op, step_at
from numguard.tracing.culprits import find_culprits
from numguard.tracing.elements import Geometry, kind_of, value_at
from numguard.tracing.events import Event, Source
from numguard.tracing.models import Models
from numguard.tracing.origin import Origin, Step
from numguard.tracing.sites import Site
from numguard.tracing.summaries import summarise

_LONGEST_PATH = 512
_LEFT_OUT = ("note", f"the path had more than {_LONGEST_PATH} steps; its middle is left out")
_SUMMARISED = ("note", "older ops were summarised, so the element may be another from the same op")


class _Reading(NamedTuple):
    """One bad element as something read it."""

    source: Source
    values: Tensor
    position: int
    site: Site


class _Element(NamedTuple):
    """One bad element as an op wrote it."""

    event: Event
    output: int
    position: int
    value: Any
    reader: Geometry


def most_to_blame(lineages: Iterable[Lineage]) -> Lineage:
    return min(lineages, key=lambda each: (each.is_mask, each.serial))


class Genealogist:
    def __init__(self, models: Models) -> None:
        self._models = models

    def lineage(self, source: Source, values: Tensor, position: int, site: Site) -> Lineage:
        """`site` is where `values` is being read."""
        return self._follow(_Reading(source, values, position, site))

    def summarise(self, event: Event) -> None:
        """Answer now for a sample of its bad elements, so that the event can drop its operands."""
        event.summaries = {
            output: summarise(event, output, functools.partial(self._explain, event, output))
            for output in event.outputs
        }
        event.operands, event.args, event.kwargs = [], [], {}

    def _follow(self, reading: _Reading) -> Lineage:
        # A loop, since a chain can be longer than the stack is deep. Only a fork recurses.
        passed: list[_Element] = []
        while True:
            element = _written_element(reading)
            found = None if element is None else self._look_behind(element)
            if element is None or found is None:
                source, values, position, site = reading
                found = Lineage(blame_input(self._models, site, source, position, values), -1)
            elif not isinstance(found, Lineage):
                passed.append(element)
                if len(found) == 1:
                    reading = found[0]
                    continue
                found = most_to_blame(map(self._follow, found))
            for element in reversed(passed):
                found = self._extend(found, element)
            return found

    def _explain(self, event: Event, output: int, position: int, value: Any) -> Lineage | None:
        element = _Element(event, output, position, value, event.outputs[output])
        found = self._look_behind(element)
        if isinstance(found, list):
            found = self._extend(most_to_blame(map(self._follow, found)), element)
        return found and found._replace(origin=_noted(found.origin, _SUMMARISED))

    def _look_behind(self, element: _Element) -> Lineage | list[_Reading] | None:
        """The answer, or the readings that caused the element. None if the op did not write it."""
        event, output, position, value, _ = element
        if event.summaries:
            return event.summaries[output].lineage(position, value)
        culprits = find_culprits(event, output, position)
        if culprits is None:
            return None
        if not culprits:
            return Lineage(blame_op(self._models, *element), event.serial)
        site = event.context.site
        return [
            _Reading(each.source, each.values, at, site) for each, at in culprits if each.source
        ]

    def _extend(self, lineage: Lineage, element: _Element) -> Lineage:
        """The lineage of an op's result, from that of the operand that caused it."""
        origin, event = lineage.origin, element.event
        last = origin.path[-1]
        became_nan = kind_of(element.value) == "NaN" != kind_of(last.value)
        if became_nan and lineage.is_mask:
            return Lineage(blame_op(self._models, *element, mask=origin), event.serial)
        step = step_at(self._models, event.context, element.value, became_nan)
        is_same_op = (step.op, step.filename, step.lineno) == (last.op, last.filename, last.lineno)
        if is_same_op and step.phase == "backward" != last.phase and len(origin.path) == 1:
            # The forward value went nowhere; it is the op's own derivative that fails.
            last = dataclasses.replace(last, phase="backward")
            hint = f"{origin.hint} {hints.DISCARDED}"
            origin = dataclasses.replace(origin, phase="backward", hint=hint)
        path = origin.path
        is_one_call = step.phase == "backward" or event.context.numerator is not None
        if is_same_op and is_one_call and (step.phase, step.module) == (last.phase, last.module):
            step = dataclasses.replace(step, became_nan=became_nan or last.became_nan)
            path = path[:-1]
        if len(path) >= _LONGEST_PATH:
            origin, path = _noted(origin, _LEFT_OUT), _shortened(path)
        return lineage._replace(origin=dataclasses.replace(origin, path=(*path, step)))


def _written_element(reading: _Reading) -> _Element | None:
    found = reading.source.writer(reading.position)
    if found is None:
        return None
    write, position = found
    value = value_at(reading.values, reading.position)
    return _Element(write.event, write.output, position, value, reading.source.geometry)


def _noted(origin: Origin, note: tuple[str, str]) -> Origin:
    if note in origin.notes:
        return origin
    return dataclasses.replace(origin, notes=(*origin.notes, note))


def _shortened(path: tuple[Step, ...]) -> tuple[Step, ...]:
    middle = len(path) // 2
    dropped = middle + path[middle].became_nan
    return path[:dropped] + path[dropped + 1 :]
