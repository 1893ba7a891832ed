"""Checks one file, and sorts what it finds into faults and notes."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from numguard.checkpoints import optimizers, values
from numguard.checkpoints.errors import ForeignFileError, UnreadableError
from numguard.checkpoints.findings import FileReport, Finding
from numguard.checkpoints.readers.formats import read_checkpoint
from numguard.checkpoints.stored import StoredTensor
from numguard.checkpoints.tree import Node, Place, walk
from numguard.ops.finite.report import BadTensor
from numguard.optimizer_state.names import NamePatterns, listing

# A record of the best or extreme value so far starts at infinity. Lightning's callbacks and
# quantization's observers keep theirs in tensors.
_RUNNING_EXTREME = re.compile(r"(^|[._])(best|worst|kth|min|max)(_[^.]*)?$")


def check_file(
    path: str | os.PathLike[str],
    *,
    ignore: str | Iterable[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> FileReport:
    """Check one file. If it cannot be read, the report's `error` says why.

    Args:
        ignore: names, prefixes or `*` patterns. A fault that matches one becomes a note.
        progress: called as the scan goes with the bytes done and the bytes in all.
    """
    ignored = NamePatterns(ignore)
    report = FileReport(os.fspath(path))
    try:
        # Opening a pipe could wait for ever.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ForeignFileError("not a regular file")
        with open(path, "rb") as file:
            report.format, root = read_checkpoint(file)
            _sort_findings(report, _findings(list(walk(root)), report, progress), ignored)
    except UnreadableError as error:
        report.error, report.foreign = str(error), isinstance(error, ForeignFileError)
    except OSError as error:
        report.error = error.strerror or str(error)
    except MemoryError:
        report.error = "it needs more memory than there is"
    return report


def _sort_findings(report: FileReport, findings: Iterable[Finding], ignore: NamePatterns) -> None:
    for finding in findings:
        if finding.kind not in ("nonfinite", "optimizer_mismatch"):
            report.notes.append(finding)
        elif finding.name in ignore:
            message = f"{finding.message}; ignored as asked"
            report.notes.append(replace(finding, kind="ignored", message=message))
        else:
            report.faults.append(finding)


def _findings(
    places: list[Place], report: FileReport, progress: Callable[[int, int], None] | None
) -> Iterator[Finding]:
    stored = [place.value for place in places if isinstance(place.value, StoredTensor)]
    report.tensors = len(stored)
    scannable = [each for each in dict.fromkeys(stored) if not values.overlaps_absurdly(each)]
    total = sum(map(values.bytes_to_scan, scannable))

    def advance(size: int) -> None:
        report.bytes_scanned += size
        if progress is not None:
            progress(report.bytes_scanned, total)

    counts = {tensor: values.count_bad(tensor, advance) for tensor in scannable}
    saved_optimizers = optimizers.find_optimizers(places)
    owners = optimizers.state_owners(saved_optimizers)
    for place in places:
        value = place.value
        if isinstance(value, Node) and value.unchecked:
            yield Finding("unchecked", place.name, f"not checked: {value.unchecked}")
        elif isinstance(value, float):
            yield from _judge(place, values.count_bad_float(value), {})
        elif isinstance(value, StoredTensor) and value not in counts:
            yield Finding("unchecked", place.name, "not checked: a vast view that overlaps itself")
        elif isinstance(value, StoredTensor):
            yield from _judge(place, counts[value], owners)
    yield from optimizers.check_optimizers(saved_optimizers, places)
    yield from _placeholder_note(places)


def _judge(place: Place, bad: BadTensor | None, owners: dict[int, str | None]) -> Iterator[Finding]:
    if bad is None:
        return
    bad = replace(bad, name=place.name)
    _, _, amounts, where = bad.columns()
    owner = owners.get(id(place.value))
    details = (amounts, where, owner and f"in the state of {owner}")
    # In optimizer state, zeros and -inf are no mask but a moment gone bad.
    excuse = None if id(place.value) in owners else _excuse(place.value, bad)
    kind, message = excuse or ("nonfinite", ", ".join(filter(None, details)))
    yield Finding(kind, bad.name, message, bad)


def _excuse(value: StoredTensor | float, bad: BadTensor) -> tuple[str, str] | None:
    """The kind and text of a note, if healthy code saves such infinities."""
    if bad.nan:
        return None
    if isinstance(value, float):
        return "infinity", "an infinite Python number"
    if value.shape in ((), (1,)) and _RUNNING_EXTREME.search(bad.name):
        return "infinity", "a running best or bound that is still infinite"
    if values.is_mask(value, bad):
        return "mask", "a mask: only 0 and -inf"
    return None


def _placeholder_note(places: list[Place]) -> Iterator[Finding]:
    nodes = (place.value for place in places if isinstance(place.value, Node))
    # Torch's own classes go last, where the list may be cut.
    kinds = sorted({node.kind for node in nodes if node.kind}, key=lambda x: ("torch." in x, x))
    if kinds:
        yield Finding("placeholders", "", f"read as plain data, never run: {listing(kinds)}")
