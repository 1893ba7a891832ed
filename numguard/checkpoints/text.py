"""Reports as lines of text. Whatever came from a file is escaped before it is shown."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from numguard._text import counted, listing, table
from numguard.checkpoints import file_names
from numguard.checkpoints.findings import FileReport, Finding
from numguard.checkpoints.folder_check import FolderReport
from numguard.checkpoints.runs import Checkpoint

_LONGEST_TEXT = 500
_WIDEST_COLUMN = 60
_MOST_FILES = 3
_GROUNDS = {
    "stored_step": "the step stored in the files",
    "named_number": "the number in the names, taken for a step",
    "time": "the time of writing",
    "name_order": "the order of the names, as the times of writing are equal",
}


def printable(text: str, limit: int = _LONGEST_TEXT) -> str:
    """One line that cannot move the cursor, recolour a terminal or reverse the text around it."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[len(text) - limit // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def error_line(report: FileReport) -> str:
    return f"{printable(report.path)}: unreadable: {printable(report.error or '')}"


def unread_line(report: FileReport) -> str:
    return f"{printable(report.path)}: not all values were read; --ignore excuses them by name"


def report_lines(report: FileReport, most: int | None) -> Iterator[str]:
    """A heading, then at most `most` faults and as many notes."""
    if report.format == "shard-index":
        yield f"{printable(report.path)}: clean (every tensor is in its shard)"
        return
    yield f"{printable(report.path)}: {_verdict([report])} ({report.format}, {_scanned([report])})"
    yield from _table("fault", report.faults, most)
    yield from _table("note", report.notes, most)


def checkpoint_lines(checkpoint: Checkpoint) -> Iterator[str]:
    """A heading, and the first fault of each of its first few files that have any."""
    files = [each for each in checkpoint.files if not each.skipped]
    verdict = "unreadable" if checkpoint.status == "unreadable" else _verdict(files)
    if checkpoint.status == "unfinished":
        verdict = f"unfinished: it lacks {listing(checkpoint.lacks)}"
    elif checkpoint.status == "clean" and checkpoint.is_export:
        verdict = "clean, but only weights: its trainer does not resume from it"
    sizes = f"{counted(len(files), 'file')}, {_scanned(files)}"
    yield f"{printable(checkpoint.path)}: {verdict} ({sizes})"
    for file in [each for each in files if each.faults or each.unread][:_MOST_FILES]:
        unchecked = (note for note in file.notes if note.kind == "unchecked")
        first = file.faults[0] if file.faults else next(unchecked)
        more = f"; and {len(file.faults) - 1:,} more" if len(file.faults) > 1 else ""
        cells = "   ".join(map(printable, _cells(first)))
        yield f"  {printable(os.path.basename(file.path))}: {cells}{more}"


def _verdict(reports: Sequence[FileReport]) -> str:
    if faults := sum(len(each.faults) for each in reports):
        return counted(faults, "fault")
    unread = sum(each.unread for each in reports)
    return f"incomplete: {counted(unread, 'tensor')} could not be read" if unread else "clean"


def _scanned(reports: Sequence[FileReport]) -> str:
    tensors = counted(sum(each.tensors for each in reports), "tensor")
    return f"{tensors}, {size_text(sum(each.bytes_scanned for each in reports))} scanned"


def passed_over_lines(reports: Sequence[FileReport]) -> Iterator[str]:
    """Names the skipped files that a user could take to have been checked."""
    for report in (each for each in reports if each.skipped):
        if report.format == "shard-index":
            yield f"{printable(report.path)}: skipped: {printable(report.error or '')}"
        elif file_names.is_other_weights(os.path.basename(report.path)):
            yield f"{printable(report.path)}: skipped: numguard does not read this format"


def newest_lines(folder: FolderReport) -> Iterator[str]:
    """The verdict comes last, where a script can take it from."""
    if folder.newest_sound is None:
        yield f"no sound checkpoint in {printable(folder.path)}"
        return
    if "optimizer_state" in folder.decided_by:
        yield "newer weights were passed over, as they have no optimizer state"
    if grounds := [_GROUNDS[each] for each in folder.decided_by if each in _GROUNDS]:
        yield f"the names do not show which is newest; decided by {', and by '.join(grounds)}"
    yield f"newest sound checkpoint: {printable(folder.newest_sound)}"


def _table(label: str, findings: Sequence[Finding], most: int | None) -> Iterator[str]:
    cells = (list(map(printable, _cells(finding))) for finding in findings[:most])
    rows = [row if len(row) == 3 else [": ".join(row)] for row in cells]
    yield from (f"  {label:<5}  {line}" for line in table(rows, widest=_WIDEST_COLUMN))
    if len(findings) > len(rows):
        yield f"  and {counted(len(findings) - len(rows), f'more {label}')}; --all lists them"


def _cells(finding: Finding) -> list[str]:
    if finding.values is None:
        return [finding.name, finding.message] if finding.name else [finding.message]
    layout = "float" if finding.values.dtype == "float" else finding.values.columns()[1]
    return [finding.name, layout, finding.message]


def summary_line(reports: Sequence[FileReport]) -> str:
    counts = Counter(report.status for report in reports)
    labels = {"clean": "clean", "faults": "with faults"}
    labels |= {status: status for status in ("incomplete", "unreadable")}
    parts = [f"{counts[status]:,} {label}" for status, label in labels.items() if counts[status]]
    line = f"{counted(len(reports) - counts['skipped'], 'file')}: {', '.join(parts)}"
    skipped = counts["skipped"]
    return f"{line}; {skipped:,} skipped as not checkpoints" if skipped else line
