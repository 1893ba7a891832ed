"""Whether reports are coloured."""

from __future__ import annotations

import os
import sys
import traceback
from types import TracebackType
from typing import Any, TextIO


def wants_color(stream: TextIO | None = None) -> bool:
    """True for a terminal. `NO_COLOR` and `FORCE_COLOR` overrule it."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    stream = stream or sys.stdout
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def color_uncaught_errors() -> None:
    """Colour the report of an error that ends the program. Its message stays plain for logs."""
    if sys.excepthook is sys.__excepthook__ and wants_color(sys.stderr):
        sys.excepthook = _print_uncaught


def _print_uncaught(
    cls: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    origin: Any = vars(error).get("origin")
    if not hasattr(origin, "format"):
        sys.__excepthook__(cls, error, frames)
        return
    text = "".join(traceback.format_exception(cls, error, frames))
    sys.stderr.write(text.replace(str(origin), origin.format(color=True)))
