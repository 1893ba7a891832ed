"""Which bad operand element made one bad result: found by replay, so it holds for any op."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from numguard.reference.finite import classify, is_bad
from numguard.tracing.origin import KINDS, kind_of
from numguard.tracing.record.elements import broadcast_position, value_at
from numguard.tracing.record.events import STAND_IN, Event, Operand, ReplayError


class BadOperand(NamedTuple):
    operand: Operand
    position: int


class _Candidates(NamedTuple):
    """Elements of one operand that hold the same kind of value."""

    operand: Operand
    kind: str
    positions: Tensor


def find_causes(event: Event, output: int, position: int) -> list[BadOperand] | None:
    """The operand elements without which that element of the output would not be what it is.

    Empty if the op made the value itself. None if the op leaves the element finite, so that
    something unseen must have written it since.
    """
    if not event.operands:
        return []
    candidates = sorted(_candidates(event, output, position), key=_precedence)
    try:
        return _Bisection(event, output, position).causes(candidates)
    except ReplayError:
        return _guess(event, output, position, candidates)


def _candidates(event: Event, output: int, position: int) -> Iterator[_Candidates]:
    verdict = event.forgiven.get(output, False)
    is_forgiven = verdict if isinstance(verdict, bool) else value_at(verdict, position)
    # A fault is not to be explained by an overflow that happens to lie on top of it.
    forgiven = event.forgiven_operands() if event.forgiven and not is_forgiven else {}
    for operand, source in event.sources():
        values = operand.values
        matching = broadcast_position(position, event.outputs[output].shape, source.geometry.shape)
        if event.operator.is_elementwise and matching is not None:
            kind = kind_of(value_at(values, matching))
            if kind and not (operand in forgiven and value_at(forgiven[operand], matching)):
                yield _Candidates(operand, kind, torch.tensor([matching], device=values.device))
            continue
        for kind, marks in zip(KINDS, classify(values), strict=True):
            marks = marks & ~forgiven[operand] if operand in forgiven else marks
            if marks.any():
                yield _Candidates(operand, kind, marks.reshape(-1).nonzero()[:, 0])


def _precedence(candidates: _Candidates) -> tuple[bool, int]:
    """Where either of two would do, NaN goes before inf, and the older before the newer."""
    assert candidates.operand.source is not None
    found = candidates.operand.source.writer(int(candidates.positions[0]))
    return candidates.kind != "NaN", -1 if found is None else found.event.earliest


class _Bisection:
    """Replays one op with some bad elements kept and the others made finite."""

    def __init__(self, event: Event, output: int, position: int) -> None:
        self._event, self._output, self._position = event, output, position
        self._bad = {each: is_bad(each.values).reshape(-1) for each, _ in event.sources()}
        self._stand_in: float | None = STAND_IN

    def causes(self, candidates: list[_Candidates]) -> list[BadOperand] | None:
        wanted = self._kind_with(candidates)
        if wanted is None:
            if self._event.operator.is_random:
                raise ReplayError
            return [] if any(each.is_lost for each in self._event.operands) else None
        if not candidates or self._is_self_made(wanted):
            return []
        needed = candidates
        for group in reversed(candidates):
            rest = [each for each in needed if each is not group]
            if rest and self._kind_with(rest) == wanted:
                needed = rest
        causes = []
        for group in needed:
            others = [each for each in needed if each is not group]
            place = self._deciding_place(group, others, wanted)
            causes.append(BadOperand(group.operand, int(group.positions[place])))
            if place > 0 and wanted == "NaN" != group.kind:
                # It may take several infinities, as a row of a softmax does: name the first too.
                group = group._replace(positions=group.positions[: place + 1].flip(0))
                place = self._deciding_place(group, others, wanted)
                causes.append(BadOperand(group.operand, int(group.positions[place])))
        return causes

    def _is_self_made(self, wanted: str) -> bool:
        """Whether finite operands give the same. No one stand-in suits acos, acosh and inverse."""
        for stand_in in (STAND_IN, 2.0, None):
            self._stand_in = stand_in
            if self._kind_with([]) != wanted:
                return False
        return True

    def _deciding_place(self, group: _Candidates, others: list[_Candidates], wanted: str) -> int:
        """The place in the group at which its elements, added in order, first suffice."""

        def suffices(place: int) -> bool:
            kept = group._replace(positions=group.positions[: place + 1])
            return self._kind_with([kept, *others]) == wanted

        # The first bad result usually comes from one of the first bad operands.
        low, high, last = 0, 0, len(group.positions) - 1
        while high < last and not suffices(high):
            low, high = high + 1, min(last, 16 * high + 15)
        return bisect.bisect_left(range(high), True, lo=low, key=suffices)

    def _kind_with(self, kept: list[_Candidates]) -> str | None:
        def choose(operand: Operand) -> Tensor:
            healed = self._bad[operand].clone()
            for group in kept:
                if group.operand is operand:
                    healed[group.positions] = False
            values = operand.values
            stand_in = _scattered(values) if self._stand_in is None else self._stand_in
            return operand.healed(healed.view(values.shape), stand_in)

        result = self._event.replay(choose)[self._output]
        if result is None or result.shape != self._event.outputs[self._output].shape:
            raise ReplayError
        return kind_of(value_at(result, self._position))


def _scattered(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(like.shape, generator=generator, device="cpu").to(like)


def _guess(
    event: Event, output: int, position: int, candidates: list[_Candidates]
) -> list[BadOperand]:
    """For an op that cannot be replayed: a bad element at the same place or row, or any."""
    shape = event.outputs[output].shape
    alike = [each for each in candidates if each.operand.values.shape == shape]
    for group in alike:
        if (group.positions == position).any():
            return [BadOperand(group.operand, position)]
    if event.operator.is_collective:  # between tensors of one shape, it works element by element
        candidates = [each for each in candidates if each.operand.values.shape != shape]
    for group in candidates:  # a kernel over points or splats keeps to its row
        theirs = group.operand.values.shape
        if shape and theirs[:1] == shape[:1]:
            rows = group.positions // math.prod(theirs[1:])
            if len(found := group.positions[rows == position // math.prod(shape[1:])]):
                return [BadOperand(group.operand, int(found[0]))]
    return [BadOperand(group.operand, int(group.positions[0])) for group in candidates[:1]]
