"""The members of a zip file as spans: mapped if stored, streamed if compressed."""

from __future__ import annotations

import functools
import zipfile
from typing import IO

from numguard.checkpoints.errors import MALFORMED, UnreadableError
from numguard.checkpoints.spans import Span, SpanFile

_LOCAL_HEADER_BYTES = 30
_END_RECORD_BYTES = 22
_ENCRYPTED = 1
_SEVERAL = "several archives in one file; if it is a distributed checkpoint's, check its folder"


def zip_members(whole: Span) -> dict[str, Span]:
    try:
        archive = zipfile.ZipFile(SpanFile(whole))
    except (zipfile.BadZipFile, NotImplementedError, *MALFORMED) as error:
        if _ends_archive(whole, comment=b""):  # a recent zipfile refuses these itself
            raise UnreadableError(f"damaged, or {_SEVERAL}") from error
        raise UnreadableError(
            "cut off or damaged: the index at the end of its zip archive is missing or broken"
        ) from error
    entries = archive.infolist()
    if min((entry.header_offset for entry in entries), default=0) > 0:
        # zipfile would show only the last archive, and the rest would pass as clean.
        raise UnreadableError(_SEVERAL)
    if not _ends_archive(whole, archive.comment):
        raise UnreadableError("damaged: more data follows its zip archive")

    # Members are read in turn, so one decompressor at a time is enough.
    @functools.lru_cache(maxsize=1)
    def stream(entry: zipfile.ZipInfo) -> IO[bytes]:
        return archive.open(entry)

    def inflate(entry: zipfile.ZipInfo, start: int, size: int) -> memoryview:
        try:
            stream(entry).seek(start)
            return memoryview(bytearray(stream(entry).read(size)))
        except Exception as error:  # each compression method has an error type of its own
            raise UnreadableError(f"damaged: cannot unpack {entry.filename}: {error}") from error

    def locate(entry: zipfile.ZipInfo) -> Span:
        if entry.flag_bits & _ENCRYPTED:
            raise UnreadableError("its zip archive is encrypted")
        if entry.compress_type != zipfile.ZIP_STORED:
            return Span(functools.partial(inflate, entry), 0, entry.file_size)
        member = whole.after(entry.header_offset)
        if member.head(4) != b"PK\x03\x04":
            raise UnreadableError(f"damaged: {entry.filename} is not where the zip index says")
        name_and_extra = member.integer(26, 2) + member.integer(28, 2)
        return member.part(_LOCAL_HEADER_BYTES + name_and_extra, entry.file_size)

    return {entry.filename: locate(entry) for entry in entries if entry.filename[-1:] != "/"}


def _ends_archive(whole: Span, comment: bytes) -> bool:
    start = max(whole.size - _END_RECORD_BYTES - len(comment), 0)
    return whole.after(start).head(4) == b"PK\x05\x06"
