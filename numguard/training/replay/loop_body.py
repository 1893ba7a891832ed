"""Telling whether a program is still inside the loop that was handed a replay's item.

A `for` loop that is left drops its iterator, which ends the replay. But a program may hold the
iterator in a variable, and then nothing tells that the next ops and steps are real ones.
"""

from __future__ import annotations

import dis
import sys
import traceback
from types import CodeType, FrameType


def lines_on_stack() -> dict[CodeType, int]:
    return {frame.f_code: line for frame, line in traceback.walk_stack(sys._getframe())}


class LoopBody:
    """The innermost loop on the stack that also holds the call of `guard.step`.

    Args:
        step_lines: `lines_on_stack()` at such a call.
    """

    def __init__(self, step_lines: dict[CodeType, int]) -> None:
        self._frame: FrameType | None = None
        self._lines = range(0)
        for frame, line in traceback.walk_stack(sys._getframe()):
            if (step_line := step_lines.get(frame.f_code)) is not None:
                loops = [x for x in _loops_in(frame.f_code) if line in x and step_line in x]
                if loops:
                    self._frame, self._lines = frame, min(loops, key=len)
                    return

    def is_left(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        if frame is None:
            return self._frame is not None
        return frame.f_lineno is not None and frame.f_lineno not in self._lines


def _loops_in(code: CodeType) -> list[range]:
    """The lines from each target of a backward jump to the last jump to it."""
    jumps = (
        each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel + dis.hasjabs
    )
    ends = {each.argval: each.offset for each in jumps if each.argval < each.offset}
    loops = []
    for start, end in ends.items():
        lines = [
            line for low, high, line in code.co_lines() if line and low <= end and high > start
        ]
        loops.append(range(min(lines), max(lines) + 1))
    return loops
