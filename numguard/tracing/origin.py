"""What tracing finds: plain data that holds no tensor and survives pickling."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import torch

from numguard.tracing import report

Phase = Literal["forward", "backward", "input"]
Cause = Literal["singular", "overflow", "constant", "mask", "uninitialised", "input", "rank"]


class Frame(NamedTuple):
    filename: str
    lineno: int
    function: str


@dataclasses.dataclass(frozen=True)
class Step:
    """One op on the way from an origin, and the value that it passed on."""

    op: str
    phase: Phase
    filename: str | None
    lineno: int | None
    module: str | None
    value: Any
    became_nan: bool = False  # it took an infinity and gave NaN

    def __str__(self) -> str:
        return "  ".join(cell for cell in report.step_cells(self) if cell)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The op that made a NaN or inf. `str(origin)` is the full report.

    Attributes:
        op: the forward op's name, such as `div`; `input` for a value from outside the block.
        phase: `"forward"`, `"backward"`, or `"input"` if no traced op computed the value.
        filename, lineno: the line in the user's code; for backward, the forward line behind it.
        module: the name of the innermost module that was running, or None.
        dtype, shape, index, value: the op's result, and the bad element in it.
        operands: the numbers that went into that element. None stands for one that an in-place
            op overwrote, and for a tensor that has no single matching element.
        path: the ops from this one to the harm.
        hint: what to try.
        cause: why the op gave such a value.
        harm: what the value reached, if it did harm.
        stack: the calls that led to the op, outermost first.
        notes: further lines of the report.
    """

    op: str
    phase: Phase
    filename: str | None
    lineno: int | None
    module: str | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    index: tuple[int, ...]
    value: Any
    operands: tuple[Any, ...]
    cause: Cause
    hint: str
    path: tuple[Step, ...] = dataclasses.field(repr=False)
    harm: str | None = None
    stack: tuple[Frame, ...] = dataclasses.field(default=(), repr=False)
    notes: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)

    def format(self, *, color: bool | None = None) -> str:
        """The report. By default it is in colour if standard output is a terminal."""
        return report.render(self, report.wants_color() if color is None else color)

    def __str__(self) -> str:
        return self.format(color=False)
