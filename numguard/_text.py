"""Plurals and lists, for messages."""

from __future__ import annotations

from collections.abc import Sequence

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
