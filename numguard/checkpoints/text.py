"""Reports and progress as text. Whatever came from a file is escaped before it is shown."""

from __future__ import annotations

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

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

_SECONDS_BETWEEN_REDRAWS = 0.5
_SECONDS_BETWEEN_LOG_LINES = 5.0


def printable(text: str) -> str:
    """One line that cannot move the cursor, recolour a terminal or reverse the text around it."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}...{text[-_LONGEST_TEXT // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def error_line(report: FileReport) -> str:
    """Why it is unreadable, skipped or incomplete."""
    if report.error is None:
        return f"{printable(report.path)}: not all values were read; --ignore excuses them by name"
    return f"{printable(report.path)}: {report.status}: {printable(report.error)}"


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
            yield error_line(report)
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


class Progress:
    """For a long scan: one line that is redrawn on a terminal, or now and then a line in a log."""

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
            print(f"\r{line.ljust(self._drawn)}", end="", file=self._stream, flush=True)
            self._drawn = len(line)
        else:
            print(line, file=self._stream, flush=True)

    def clear(self) -> None:
        if self._drawn:
            print(f"\r{' ' * self._drawn}\r", end="", file=self._stream, flush=True)
            self._drawn = 0
