"""The members of a zip file as spans: mapped if stored, streamed if compressed."""

from __future__ import annotations

import functools
import struct
import zipfile
from typing import IO

from numguard.checkpoints.errors import MALFORMED, UnreadableError
from numguard.checkpoints.spans import Checksum, Span, SpanFile

_LOCAL_HEADER_BYTES = 30
_INDEX_ENTRY_BYTES = 46
# Each has disk numbers, counts of members, and the size and place of the index.
_END_RECORD = struct.Struct("<4s4H2L2x")
_WIDE_END_RECORD = struct.Struct("<4sQ4x2L4Q")
_WIDE_LOCATOR = struct.Struct("<4sLQL")
_ENCRYPTED = 1 | 1 << 6 | 1 << 13
_FOLDER_ATTRIBUTE = 0x10
_SEVERAL = "several archives in one file; if it is a distributed checkpoint's, check its folder"


def zip_members(whole: Span) -> tuple[dict[str, Span], list[Checksum]]:
    """The members by name, and the checksums that reading them adds up."""
    archive = _opened(whole)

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

    entries = archive.infolist()
    # torch.save can be told to leave every checksum at zero.
    is_torch = any(entry.filename.endswith("/data.pkl") for entry in entries)
    has_checksums = not is_torch or any(entry.CRC for entry in entries)
    spans, checksums, reached = {}, [], 0
    for entry in sorted(entries, key=lambda entry: entry.header_offset):
        if entry.header_offset < reached:
            raise UnreadableError(f"damaged: {entry.filename} overlaps another member")
        span = _packed_data(archive, entry, whole)
        reached = span.start - whole.start + span.size
        if entry.compress_type != zipfile.ZIP_STORED:
            span = Span(functools.partial(inflate, entry), 0, entry.file_size)
        if has_checksums:
            checksums.append(Checksum(entry.filename, span, entry.CRC))
            span = checksums[-1].span()
        spans[entry] = span
    members = {entry.filename: spans[entry] for entry in entries if entry.filename[-1:] != "/"}
    return members, checksums


def _opened(whole: Span) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(SpanFile(whole))
    except (zipfile.BadZipFile, NotImplementedError, *MALFORMED) as error:
        if _end_record(whole, comment=b"") is not None:  # a recent zipfile refuses these itself
            raise UnreadableError(f"damaged, or {_SEVERAL}") from error
        raise UnreadableError(
            "cut off or damaged: the index at the end of its zip archive is missing or broken"
        ) from error
    if min((entry.header_offset for entry in archive.infolist()), default=0) > 0:
        # zipfile would show only the last archive, and the rest would pass as clean.
        raise UnreadableError(_SEVERAL)
    end = _end_record(whole, archive.comment)
    if end is None:
        raise UnreadableError("damaged: more data follows its zip archive")
    if not _index_adds_up(archive, whole, end):
        raise UnreadableError("damaged: the index of its zip archive contradicts itself")
    return archive


def _end_record(whole: Span, comment: bytes) -> int | None:
    start = max(whole.size - _END_RECORD.size - len(comment), 0)
    return start if whole.after(start).head(4) == b"PK\x05\x06" else None


def _index_adds_up(archive: zipfile.ZipFile, whole: Span, end: int) -> bool:
    """zipfile passes over these fields, and torch's reader refuses a file for them."""

    def record(layout: struct.Struct, start: int) -> tuple[int, ...]:
        return layout.unpack(whole.part(start, layout.size).view())[1:]

    count, start = len(archive.infolist()), archive.start_dir
    narrow = record(_END_RECORD, end)
    locator = end - _WIDE_LOCATOR.size
    if locator >= 0 and whole.after(locator).head(4) == b"PK\x06\x07":
        end = locator - _WIDE_END_RECORD.size
        if record(_WIDE_LOCATOR, locator) != (0, end, 1):
            return False
        own_size = _WIDE_END_RECORD.size - 12
        if record(_WIDE_END_RECORD, end) != (own_size, 0, 0, count, count, end - start, start):
            return False
        # A field that is too narrow for its value is filled with ones.
        full = (0xFFFF,) * 4 + (0xFFFFFFFF,) * 2
        triples = zip(narrow, (0, 0, count, count, end - start, start), full, strict=True)
        if any(found not in (expected, ones) for found, expected, ones in triples):
            return False
    elif narrow != (0, 0, count, count, end - start, start):
        return False
    # zipfile stops silently at the index's end, even within an entry.
    for _ in range(count):
        start += _INDEX_ENTRY_BYTES + sum(struct.unpack("<3H", whole.part(start + 28, 6).view()))
    return start == end


def _packed_data(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, whole: Span) -> Span:
    if entry.flag_bits & _ENCRYPTED:
        raise UnreadableError("its zip archive is encrypted or damaged")
    try:
        archive.open(entry).close()  # holds the member's own header against the index
    except (zipfile.BadZipFile, RuntimeError, OSError, *MALFORMED) as error:
        raise UnreadableError(f"damaged: cannot open {entry.filename}: {error}") from error
    # torch reads nothing from a member that is marked as a folder, and leaves the tensor unset.
    is_hidden = entry.file_size and entry.external_attr & _FOLDER_ATTRIBUTE
    is_resized = (
        entry.compress_type == zipfile.ZIP_STORED and entry.compress_size != entry.file_size
    )
    if is_hidden or is_resized or entry.volume:
        raise UnreadableError(f"damaged: the zip index misdescribes {entry.filename}")
    member = whole.after(entry.header_offset)
    name_and_extra = member.integer(26, 2) + member.integer(28, 2)
    return member.part(_LOCAL_HEADER_BYTES + name_and_extra, entry.compress_size)
