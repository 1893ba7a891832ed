"""Plurals, lists, tables and colour, for every message and report."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import TextIO

MOST_LISTED = 8
RED, BOLD, DIM, GREEN, YELLOW = "1;31", "1", "2", "32", "33"
_IRREGULAR = {"is": "are", "index": "indices", "matrix": "matrices", "entry": "entries"}


def plural(count: int, one: str, many: str = "") -> str:
    """The form of a word that goes with `count`. Give `many` for a verb other than `is`."""
    return one if count == 1 else many or _IRREGULAR.get(one, one + "e" * one.endswith("s") + "s")


def counted(count: int, noun: str) -> str:
    """`1 step`, or `2,000 steps`."""
    return f"{count:,} {plural(count, noun)}"


def listing(names: Sequence[str]) -> str:
    """`a, b, c and 40 more`."""
    hidden = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")


def indented(lines: Sequence[str]) -> str:
    """The first few of `lines`, indented for the body of a message."""
    hidden = len(lines) - MOST_LISTED
    shown = [*lines[:MOST_LISTED], *([f"and {hidden} more"] if hidden > 0 else [])]
    return "\n".join(f"  {line}" for line in shown)


def table(rows: Sequence[Sequence[str]], gap: str = "   ", widest: int = sys.maxsize) -> list[str]:
    """A line for each row. An empty column is left out, and a row's last cell widens none."""
    columns = zip_longest(*(row[:-1] for row in rows), fillvalue="")
    widths = [min(max(map(len, column)), widest) for column in columns]
    lines = []
    for *cells, last in rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False) if width]
        lines.append(gap.join([*padded, last]).rstrip())
    return lines


def painted(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if text else text


def wants_color(stream: TextIO | None = None) -> bool:
    """True for a terminal. `NO_COLOR` and `FORCE_COLOR` overrule it."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    stream = stream or sys.stdout
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
