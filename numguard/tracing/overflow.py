"""Telling a loss scaler's routine overflow from a fault, element by element.

A bad element is forgiven if it would be finite had the scaled part of the step been computed in
float64. That is decided op by op as the pass runs, so a singular point cannot hide among
overflows, and no gradient has to be traced back.
"""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reference.finite import is_bad
from numguard.tracing.events import Event, Operand, ReplayError, Source, Write


def forgiven_in(source: Source, device: torch.device) -> Tensor | None:
    """Marks the forgiven elements of a tensor, and perhaps finite ones. None if there are none."""
    if not any(write.event.forgiven for write in source.writes):
        return None
    return source.spread(_verdict, torch.bool, device)


def _verdict(_: int, write: Write) -> Tensor | bool:
    return write.event.forgiven.get(write.output, False)


def forgiven_operands(event: Event) -> dict[Operand, Tensor]:
    """Marks the forgiven bad elements of each operand that has some."""
    marks = {each: forgiven_in(source, each.tensor.device) for each, source in event.sources()}
    return {each: mark & is_bad(each.values) for each, mark in marks.items() if mark is not None}


def forgive(event: Event, outputs: dict[int, Tensor]) -> None:
    """Fill in `event.forgiven`, for the outputs that the op has just written."""
    inherited = forgiven_operands(event)
    is_scaled = event.context.phase == "backward" or event.context.scales_loss
    if not (inherited or is_scaled) or event.operator.is_uninitialised:
        return

    def without_overflow(operand: Operand) -> Tensor:
        marks = inherited.get(operand)
        return operand.tensor.clone() if marks is None else operand.healed(marks)

    faults: dict[int, Tensor] | None = None
    # The op's own precision comes first: it is faster, and enough for an op that only passes on.
    for wide in [False] * bool(inherited) + [True] * is_scaled:
        try:
            replayed = event.replay(without_overflow, wide=wide)
        except ReplayError:
            if wide or not is_scaled:
                faults = None
            continue
        faults = {
            output: is_bad(values) & is_bad(again)
            for output, values in outputs.items()
            if (again := replayed[output]) is not None
        }
        if not any(marks.any() for marks in faults.values()):
            break
    if faults is not None:
        event.forgiven = {out: ~marks if marks.any() else True for out, marks in faults.items()}
    elif all(_is_wholly_forgiven(each, inherited) for each, _ in event.sources()):
        # With no way to test the op, as for a collective, a false alarm is the greater evil.
        event.forgiven = dict.fromkeys(outputs, True)


def _is_wholly_forgiven(operand: Operand, inherited: dict[Operand, Tensor]) -> bool:
    return operand in inherited and not (is_bad(operand.values) & ~inherited[operand]).any()
