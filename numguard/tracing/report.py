"""An `Origin` as text."""

from __future__ import annotations

import linecache
import os
import sys
import textwrap
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, TextIO

from numguard.errors import NonFiniteError
from numguard.ops.report import dtype_name
from numguard.tracing.elements import kind_of

if TYPE_CHECKING:
    from numguard.tracing.origin import Origin, Step

Paint = Callable[[str, str], str]

_RED, _BOLD, _DIM, _GREEN, _YELLOW = "1;31", "1", "2", "32", "33"
_LABEL_WIDTH = 10
_TEXT_WIDTH = 86
_STEPS_AT_EACH_END = 6


def wants_color(stream: TextIO | None = None) -> bool:
    """True for a terminal. `NO_COLOR` and `FORCE_COLOR` overrule it."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    stream = stream or sys.stdout
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def number(value: Any) -> str:
    if isinstance(value, float):
        return kind_of(value) or f"{value:.6g}"
    return str(value)


def short_place(filename: str | None, lineno: int | None) -> str:
    return "" if filename is None else f"{os.path.basename(filename)}:{lineno}"


def step_cells(step: Step) -> tuple[str, ...]:
    return (
        step.op + (" (backward)" if step.phase == "backward" else ""),
        short_place(step.filename, step.lineno),
        step.module or "",
        number(step.value),
        "<- inf became NaN" if step.became_nan else "",
    )


def render(origin: Origin, color: bool) -> str:
    def paint(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if color and text else text

    lines = [paint(_headline(origin), _RED)]
    for frame in origin.stack:
        is_blamed = frame[:2] == (origin.filename, origin.lineno)
        place = f'  File "{frame.filename}", line {frame.lineno}, in {frame.function}'
        lines.append(place if is_blamed else paint(place, _DIM))
        if source := linecache.getline(frame.filename, frame.lineno).strip():
            lines.append("    " + paint(source, _BOLD if is_blamed else _DIM))
    sections = [
        ("module", [origin.module] if origin.module else []),
        ("element", [_element(origin)]),
        *((label, [text]) for label, text in origin.notes),
        ("path", _path(origin.path, paint) if len(origin.path) > 1 else []),
        ("harm", [origin.harm] if origin.harm else []),
        ("try", [paint(line, _GREEN) for line in textwrap.wrap(origin.hint, _TEXT_WIDTH)]),
    ]
    previous = None
    for label, texts in sections:
        for text in texts:
            heading = "" if label == previous else label
            lines.append(f"  {paint(heading.ljust(_LABEL_WIDTH), _BOLD)}{text}")
            previous = label
    return "\n".join(lines)


def color_uncaught_errors() -> None:
    """Colour the report of an error that ends the program. Its message stays plain for logs."""
    if sys.excepthook is sys.__excepthook__ and wants_color(sys.stderr):
        sys.excepthook = _print_uncaught


def _print_uncaught(
    cls: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if not isinstance(error, NonFiniteError) or error.origin is None:
        sys.__excepthook__(cls, error, frames)
        return
    text = "".join(traceback.format_exception(cls, error, frames))
    sys.stderr.write(text.replace(str(error.origin), render(error.origin, color=True)))


def _headline(origin: Origin) -> str:
    value = number(origin.value)
    if origin.cause == "rank":
        return f"{value} came from another rank, through {origin.op}"
    if origin.phase == "input":
        return f"{value} came in with the data: no traced op computed it"
    if origin.cause == "uninitialised":
        return f"{value} was left in memory that {origin.op} handed out and nothing wrote"
    verb = "overflowed to" if origin.cause == "overflow" else "made"
    return f"{origin.op} {verb} {value} in the {origin.phase} pass"


def _element(origin: Origin) -> str:
    dtype = dtype_name(origin.dtype)
    if not origin.index:
        return f"a {dtype} scalar"
    row = f", batch row {origin.index[0]}" if len(origin.index) > 1 else ""
    return f"{list(origin.index)} of {dtype} {origin.shape}{row}"


def _path(path: tuple[Step, ...], paint: Paint) -> list[str]:
    shown = {
        place: step_cells(step)
        for place, step in enumerate(path)
        if step.became_nan or min(place, len(path) - 1 - place) < _STEPS_AT_EACH_END
    }
    widths = [max(map(len, column)) for column in zip(*shown.values(), strict=True)]
    lines = []
    expected = 0
    for place, cells in shown.items():
        if place > expected:
            lines.append(paint(f"... {place - expected} more", _DIM))
        padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=True) if width)
        line = "  ".join(padded).rstrip()
        lines.append(paint(line, _YELLOW) if path[place].became_nan else line)
        expected = place + 1
    return lines
