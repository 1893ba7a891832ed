"""What is kept of an event once its copies are dropped: one answer for each group of elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from numguard.reference.finite import classify, is_bad
from numguard.tracing.origin import kind_of
from numguard.tracing.record.elements import first_of_each_kind, value_at
from numguard.tracing.record.events import Event, Explanation, Operand, ReplayError, Summary, Write

_MOST_GROUPS = 10


def summarise(
    event: Event, output: int, explain: Callable[[int, Any], Explanation | None]
) -> Summary:
    """`explain` gives the explanation of the element that has a certain position and value."""
    try:
        values = event.replay()[output]
        if values is None or not is_bad(values).any():
            raise ReplayError
        groups = _groups_by_cause(event, output, values)
        samples = [
            (group, at, value_at(values, at))
            for group in groups.unique().tolist()
            for at in first_of_each_kind(values, groups == group).values()
        ]
    except ReplayError:
        groups, samples = None, _guess_samples(event, output)
    explanations = {
        (group, kind_of(value) or ""): explanation
        for group, position, value in samples
        if (explanation := explain(position, value)) is not None
    }
    origins = {(kind, each.serial, each.origin.cause) for (_, kind), each in explanations.items()}
    by_kind = {(0, kind): each for (_, kind), each in explanations.items()}
    return Summary(None, by_kind) if len(origins) == len(by_kind) else Summary(groups, explanations)


def _groups_by_cause(event: Event, output: int, values: Tensor) -> Tensor:
    """Numbers each element by the first cause that is enough for it: none, then each strand."""
    groups = torch.zeros_like(values, dtype=torch.uint8)
    strands = list(itertools.islice(_strands(event), _MOST_GROUPS - 2))
    if not strands:
        return groups
    kinds = classify(values)
    for number, (operand, kept) in reversed(list(enumerate([(None, None), *strands], start=1))):
        again = event.replay(functools.partial(_keeping_only, operand, kept))[output]
        if again is None or again.shape != values.shape:
            raise ReplayError
        for before, after in zip(kinds, classify(again), strict=True):
            groups.masked_fill_(before & after, number)
    return groups


def _keeping_only(owner: Operand | None, kept: Tensor | None, operand: Operand) -> Tensor:
    return operand.healed(is_bad(operand.values) & ~kept if operand is owner else None)  # type: ignore[operator]


def _strands(event: Event) -> Iterator[tuple[Operand, Tensor]]:
    """Each strand: a set of bad elements of one operand that are known to share an origin."""
    for operand, source in event.sources():
        labels = source.spread(_label, torch.int32, operand.tensor.device)
        for marks in classify(operand.values):
            for label in labels[marks].unique().tolist():
                yield operand, marks & (labels == label)


def _label(place: int, write: Write) -> Tensor | int:
    summary = write.event.summaries.get(write.output)
    first = (place + 1) * _MOST_GROUPS
    return first if summary is None or summary.groups is None else summary.groups.int() + first


def _guess_samples(event: Event, output: int) -> list[tuple[int, int, Any]]:
    """Failing a replay, a bad operand is the best likeness of the output."""
    size = event.outputs[output].numel
    for operand, _ in event.sources():
        positions = first_of_each_kind(operand.values).values()
        return [(0, at % size, value_at(operand.values, at)) for at in positions]
    return [(0, 0, math.nan)]
