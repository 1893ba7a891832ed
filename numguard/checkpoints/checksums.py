"""Verifies a CRC-32 from the bytes that the scan fetches anyway."""

from __future__ import annotations

import zlib
from collections.abc import Callable

from numguard.checkpoints.errors import UnreadableError
from numguard.checkpoints.spans import Span
from numguard.checkpoints.stored import PIECE_BYTES


class Checksum:
    """Read through `span()`, then call `finish`. A wrong sum raises once the last byte is seen."""

    def __init__(self, name: str, source: Span, expected: int) -> None:
        self._name, self._source, self._expected = name, source, expected
        self._summed = self._crc = 0

    @property
    def size(self) -> int:
        return self._source.size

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
