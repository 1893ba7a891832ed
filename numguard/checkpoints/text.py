"""Reports as lines of text. Whatever came from a file is escaped before it is shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from numguard.checkpoints.findings import FileReport, Finding

_LONGEST_TEXT = 500
_WIDEST_COLUMN = 60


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


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def error_line(report: FileReport) -> str:
    return f"{printable(report.path)}: unreadable: {printable(report.error or '')}"


def report_lines(report: FileReport, most: int | None) -> Iterator[str]:
    """A heading, then at most `most` faults and as many notes."""
    verdict = _counted(len(report.faults), "fault") if report.faults else "clean"
    scanned = f"{_counted(report.tensors, 'tensor')}, {size_text(report.bytes_scanned)} scanned"
    yield f"{printable(report.path)}: {verdict} ({report.format}, {scanned})"
    yield from _table("fault", report.faults, most)
    yield from _table("note", report.notes, most)


def _table(label: str, findings: Sequence[Finding], most: int | None) -> Iterator[str]:
    rows = [[printable(cell) for cell in _cells(finding)] for finding in findings[:most]]
    aligned = [row[:-1] for row in rows if len(row) == 3]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*aligned, strict=True)]
    for row in rows:
        cells = [*map(str.ljust, row, widths), row[-1]] if len(row) == 3 else [": ".join(row)]
        yield f"  {label:<5}  {'   '.join(cells)}"
    if len(findings) > len(rows):
        yield f"  and {_counted(len(findings) - len(rows), f'more {label}')}; --all lists them"


def _cells(finding: Finding) -> list[str]:
    if finding.values is None:
        return [finding.name, finding.message] if finding.name else [finding.message]
    layout = "float" if finding.values.dtype == "float" else finding.values.columns()[1]
    return [finding.name, layout, finding.message]


def summary_line(reports: Sequence[FileReport]) -> str:
    counts = Counter(report.status for report in reports)
    labels = {"clean": "clean", "faults": "with faults", "unreadable": "unreadable"}
    parts = [f"{counts[status]:,} {label}" for status, label in labels.items() if counts[status]]
    line = f"{_counted(len(reports) - counts['skipped'], 'file')}: {', '.join(parts)}"
    return (
        f"{line}; {counts['skipped']:,} skipped as not checkpoints" if counts["skipped"] else line
    )
