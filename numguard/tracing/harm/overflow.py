"""Telling the overflows that a gradient scaler expects from real faults, element by element.

A bad element is forgiven if it would be finite had the scaled part of the step run in float64. That
is decided for each op as the backward pass runs. So a division by zero cannot hide among overflows,
and no gradient has to be traced back.
"""

from __future__ import annotations

import torch
from torch import Tensor

from numguard.reference.finite import is_bad
from numguard.tracing.record.events import Event, Operand, ReplayError


def forgive(event: Event, outputs: dict[int, Tensor]) -> None:
    """Fill in `event.forgiven`, for the outputs that the op has just written."""
    inherits = any(parent.forgiven for parent in event.parents())
    inherited = event.forgiven_operands() if inherits else {}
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
    elif _is_likely_overflow(event, inherited, outputs):
        event.forgiven = dict.fromkeys(outputs, True)


def _is_likely_overflow(
    event: Event, inherited: dict[Operand, Tensor], outputs: dict[int, Tensor]
) -> bool:
    """For an op that cannot be tested, such as a collective or a kernel with no float64 form."""
    for operand, source in event.sources():
        # What backward reads from forward, such as a mask, has already left the loss finite.
        is_saved = all(write.event.context.phase != "backward" for write in source.writes)
        if operand in inherited:
            if (is_bad(operand.values) & ~inherited[operand]).any():
                return False
        elif not (is_saved and event.context.phase == "backward"):
            return False
    is_narrow = all(values.dtype is torch.float16 for values in outputs.values())
    return bool(inherited) or is_narrow or event.operator.is_collective
