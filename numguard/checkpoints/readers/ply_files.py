"""PLY files of splats, points or meshes, which the plyfile package parses."""

from __future__ import annotations

import io
import re
import warnings
from typing import Any, BinaryIO

import numpy as np

from numguard._text import counted
from numguard.checkpoints.errors import MALFORMED, UnreadableError
from numguard.checkpoints.readers.numpy_objects import dense_array
from numguard.checkpoints.spans import Span, SpanFile, memory_span
from numguard.checkpoints.tree import Node

# plyfile holds a text file's numbers in memory, and parses a few megabytes a second.
_LONGEST_TEXT = 1 << 30
_LONGEST_HEADER = 1 << 20
_HEADER = re.compile(rb"(.*?[\r\n])[ \t]*end_header[ \t]*(?:\r\n|\r|\n)", re.DOTALL)


def is_ply(head: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?ply[ \t]*[\r\n]", head) is not None


def read_ply(file: BinaryIO, whole: Span) -> Node:
    try:
        import plyfile
    except ImportError as error:
        raise UnreadableError("reading PLY needs a package: run `pip install plyfile`") from error
    header = _plain_header(whole)
    if whole.size > _LONGEST_TEXT and b"format ascii" in header:
        raise UnreadableError("an ASCII PLY file of more than 1 GiB; save it as binary")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy's, of a number that is too large and becomes inf
        try:
            ply = plyfile.PlyData.read(io.BufferedReader(_UnderHeader(header, whole, file)))
        except (plyfile.PlyParseError, *MALFORMED) as error:
            raise UnreadableError(f"cut off or damaged: {error}") from error
    root = Node([(element.name, _element(element.data, whole)) for element in ply.elements])
    if ply.text:
        _require_no_more_rows(whole.after(len(header)), sum(each.count for each in ply.elements))
    elif ply.elements and isinstance(last := ply.elements[-1].data, np.memmap):
        rest = whole.after(last.offset + last.nbytes)
        if rest.size > 2:  # some writers end with a newline
            root.children.append(("rest", Node.of_trailing(rest.size)))
    return root


def _plain_header(whole: Span) -> bytes:
    """As long as the real one. plyfile refuses a comment that is not ASCII, and mixed line ends."""
    found = _HEADER.match(whole.head(_LONGEST_HEADER))
    if found is None:
        raise UnreadableError("cut off or damaged: its PLY header does not end")
    lines = filter(None, map(bytes.strip, found[1].splitlines()[1:]))
    kept = [line for line in lines if not line.startswith((b"comment", b"obj_info"))]
    ending = b"\nend_header\n"
    return b"\n".join([b"ply", *kept]).ljust(found.end() - len(ending)) + ending


class _UnderHeader(SpanFile):
    """The file with another header, which can still be mapped."""

    def __init__(self, header: bytes, whole: Span, file: BinaryIO) -> None:
        super().__init__(whole)
        self._header, self._file = header, file

    def readinto(self, buffer: Any) -> int:
        start, size = self.tell(), super().readinto(buffer)
        replaced = self._header[start : start + size]
        buffer[: len(replaced)] = replaced
        return size

    def fileno(self) -> int:
        return self._file.fileno()


def _element(rows: np.ndarray, whole: Span) -> Any:
    if isinstance(rows, np.memmap):
        # Through its own mapping, each page that was read would stay resident.
        return dense_array(whole.part(rows.offset, rows.nbytes), rows.dtype, rows.shape, False)
    return Node([(name, _column(rows[name])) for name in rows.dtype.names or ()])


def _column(values: np.ndarray) -> Any:
    """The lists of a list property are joined end to end."""
    if values.dtype.hasobject:
        values = np.concatenate(list(values)) if len(values) else np.empty(0)
    return dense_array(memory_span(values.tobytes()), values.dtype, values.shape, False)


def _require_no_more_rows(body: Span, promised: int) -> None:
    """plyfile stops at the header's count, and rows after it would pass unread."""
    lines = io.TextIOWrapper(io.BufferedReader(SpanFile(body)), "latin-1")
    found = sum(not line.isspace() for line in lines)
    if found > promised:
        rows = counted(found, "row")
        raise UnreadableError(f"damaged: it has {rows}, and its header says {promised:,}")
