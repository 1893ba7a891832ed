"""Ranges of bytes that are fetched only when needed, and a piece at a time."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from numguard._text import counted
from numguard.checkpoints.errors import UnreadableError

PIECE_BYTES = 32 << 20
# Below this size, copying is cheaper than setting up a mapping.
_SMALLEST_MAPPING = 1 << 18


@dataclass(frozen=True)
class Span:
    """`size` bytes of a source. `fetch(start, size)` gives a writable view, as torch requires."""

    fetch: Callable[[int, int], memoryview]
    start: int
    size: int

    def part(self, start: int, size: int) -> Span:
        if start < 0 or size < 0:
            raise UnreadableError("damaged: it gives a negative size or offset")
        if start + size > self.size:
            needed = counted(start + size, "byte")
            raise UnreadableError(f"cut off or damaged: it needs {needed}, and has {self.size:,}")
        return Span(self.fetch, self.start + start, size)

    def after(self, start: int) -> Span:
        return self.part(start, max(self.size - start, 0))

    def view(self) -> memoryview:
        data = self.fetch(self.start, self.size)
        if len(data) != self.size:
            raise UnreadableError("cut off: its data ended early; is it still being written?")
        return data

    def read(self) -> bytes:
        return bytes(self.view())

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or as many as there are."""
        return self.part(0, min(size, self.size)).read()

    def integer(self, start: int, size: int) -> int:
        """The unsigned little-endian integer at `start`."""
        return int.from_bytes(self.part(start, size).view(), "little")


def file_span(file: BinaryIO) -> Span:
    """A whole file. Each fetch maps its own window, so memory use does not grow with the file."""

    def fetch(start: int, size: int) -> memoryview:
        if size >= _SMALLEST_MAPPING:
            # Some network file systems cannot map, and a file may have shrunk since it was opened.
            with contextlib.suppress(OSError, ValueError):
                return _map_window(file, start, size)
        file.seek(start)
        return memoryview(bytearray(file.read(size)))

    return Span(fetch, 0, os.fstat(file.fileno()).st_size)


def path_span(path: str) -> Span:
    """A file that is open only during a fetch, since a checkpoint may have thousands."""

    def fetch(start: int, size: int) -> memoryview:
        with open(path, "rb") as file:
            return file_span(file).fetch(start, size)

    return Span(fetch, 0, os.path.getsize(path))


def _map_window(file: BinaryIO, start: int, size: int) -> memoryview:
    lead = start % mmap.ALLOCATIONGRANULARITY
    window = mmap.mmap(file.fileno(), lead + size, offset=start - lead, access=mmap.ACCESS_COPY)
    return memoryview(window)[lead:]


def memory_span(data: bytes | bytearray) -> Span:
    whole = memoryview(data)
    return Span(
        lambda start, size: memoryview(bytearray(whole[start : start + size])), 0, len(data)
    )


class SpanFile(io.RawIOBase):
    """A span as a file, for a library that wants one."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        if position < 0:
            raise OSError("cut off or damaged: it points to before its start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._span.after(min(self._position, self._span.size)).head(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class Checksum:
    """Verifies a CRC-32 from the bytes that the scan fetches anyway.

    Read through `span()`, then call `finish`. A wrong sum raises once the last byte is seen.
    """

    def __init__(self, name: str, source: Span, expected: int) -> None:
        self._name, self._source, self._expected = name, source, expected
        self.size = source.size
        self._summed = self._crc = 0

    def span(self) -> Span:
        return Span(self._fetch, 0, self.size)

    def finish(self, advance: Callable[[int], None]) -> None:
        """Reads what no tensor has asked for, such as integer data."""
        while self._summed < self.size:
            advance(self._catch_up(self.size))
        self._add(memoryview(b""))  # an empty member has a sum too

    def _fetch(self, start: int, size: int) -> memoryview:
        while self._summed < start:
            self._catch_up(start)
        data = self._source.part(start, size).view()
        if self._summed < start + size:
            self._add(data[self._summed - start :])
        return data

    def _catch_up(self, end: int) -> int:
        size = min(end - self._summed, PIECE_BYTES)
        self._add(self._source.part(self._summed, size).view())
        return size

    def _add(self, data: memoryview) -> None:
        self._crc = zlib.crc32(data, self._crc)
        self._summed += len(data)
        if self._summed == self.size and self._crc != self._expected:
            raise UnreadableError(f"damaged: {self._name} does not match its checksum")
