"""The iterator that `StepGuard.watch` returns."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from numguard.training.replay.replayer import Replayer

Item = TypeVar("Item")


def checked_options(dump: str | os.PathLike[str] | None, limit: int) -> Path | None:
    """The folder for dumps, made now and not hours later, and safe from a `chdir`."""
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be a whole number of replays, not {type(limit).__name__}")
    if limit < 0:
        raise ValueError(f"limit must be 0 or more, not {limit}")
    if dump is None:
        return None
    folder = Path(dump).absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"dump must be a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"dump: cannot write in {folder}")
    return folder


def watched(guard: Any, replayer: Replayer, items: Iterable[Item], *options: Any) -> Iterator[Item]:
    """`guard` is here to be kept alive. `options` are those of `Replayer.begin_loop`."""
    loop, remaining = None, operator.length_hint(items, -1)
    try:
        for item in items:
            if loop is None or replayer.loop is not loop:  # an inner loop may have taken over
                loop = replayer.begin_loop(*options)
            replayer.note(item)
            yield item
            del item
            remaining -= 1
            # If no whole step follows, a deferred verdict would come too late for a replay.
            yield from _again(replayer, waits=0 <= remaining < replayer.items_a_step)
        yield from _again(replayer, waits=True)
    finally:
        if replayer.loop is loop:
            replayer.end_loop()


def _again(replayer: Replayer, waits: bool) -> Iterator[Any]:
    with contextlib.closing(replayer.replays(waits)) as replays:
        for item, _ in replays:
            yield item
