"""Shows how far a long scan has come. A short one shows nothing."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from typing import TextIO

from numguard.checkpoints.text import printable, size_text

_SECONDS_BETWEEN_REDRAWS = 0.5
_SECONDS_BETWEEN_LOG_LINES = 5.0


class Progress:
    """One line that is redrawn on a terminal; now and then a new line in a log."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream
        self._clock = clock
        self._redraws = stream.isatty()
        self._pause = _SECONDS_BETWEEN_REDRAWS if self._redraws else _SECONDS_BETWEEN_LOG_LINES
        self._due = clock() + self._pause
        self._drawn = 0

    def update(self, path: str, number: int, files: int, done: int, total: int) -> None:
        if self._clock() < self._due:
            return
        self._due = self._clock() + self._pause
        line = f"[{number}/{files}] {done / total:.0%} of {size_text(total)}: {printable(path)}"
        if self._redraws:
            # A line that wraps could not be overwritten.
            line = line[: shutil.get_terminal_size().columns - 1]
            self._write(f"\r{line.ljust(self._drawn)}")
            self._drawn = len(line)
        else:
            self._write(f"{line}\n")

    def clear(self) -> None:
        if self._drawn:
            self._write(f"\r{' ' * self._drawn}\r")
            self._drawn = 0

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
