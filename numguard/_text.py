"""Plurals and lists, for messages."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TextIO

MOST_LISTED = 8


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listing(names: Sequence[str]) -> str:
    """`a, b, c and 40 more`."""
    hidden = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")


def indented(lines: Sequence[str]) -> str:
    """The first few of `lines`, indented for the body of a message."""
    hidden = len(lines) - MOST_LISTED
    shown = [*lines[:MOST_LISTED], *([f"and {hidden} more"] if hidden > 0 else [])]
    return "\n".join(f"  {line}" for line in shown)


def wants_color(stream: TextIO | None = None) -> bool:
    """True for a terminal. `NO_COLOR` and `FORCE_COLOR` overrule it."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    stream = stream or sys.stdout
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
