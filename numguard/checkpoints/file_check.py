"""Checks one file, and sorts what it finds into faults and notes."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numguard._text import listing
from numguard._trees import NamePatterns
from numguard.checkpoints import optimizers, values
from numguard.checkpoints.errors import ForeignFileError, MissingContentError, UnreadableError
from numguard.checkpoints.findings import FileReport, Finding
from numguard.checkpoints.readers import distributed
from numguard.checkpoints.readers.formats import Content, read_checkpoint
from numguard.checkpoints.run_facts import RunFacts, read_facts
from numguard.checkpoints.spans import PIECE_BYTES, Checksum
from numguard.checkpoints.stored import StoredTensor
from numguard.checkpoints.tree import Node, Place, walk
from numguard.ops.finite.report import BadTensor

Progress = Callable[[int, int], None]

# A record of the best or extreme value so far starts at infinity. Lightning's callbacks and
# quantization's observers keep theirs in tensors.
_RUNNING_EXTREME = re.compile(
    r"(^|[._])(best|worst|kth|min|max)(_[^.]*)?$|^callbacks\..*\.(current_score$|best_k_models\.)"
)


@dataclass
class Examined:
    """A file's report, and the shapes in it, by which it is compared with the files beside it."""

    report: FileReport
    outline: optimizers.Outline = field(default_factory=optimizers.Outline)
    facts: RunFacts = field(default_factory=RunFacts)
    lacks_content: bool = False


def check_file(
    path: str | os.PathLike[str],
    *,
    ignore: str | Iterable[str] = (),
    progress: Progress | None = None,
) -> FileReport:
    """Scan a saved file for NaN, infinities and optimizer state that does not fit its weights.

    Args:
        path: a torch, safetensors, NumPy or PLY file, or a torch.distributed.checkpoint folder.
        ignore: names, prefixes or `*` patterns. A fault that matches one becomes a note.
        progress: called as the scan goes with the bytes done and the bytes in all.

    Returns:
        A `FileReport`. If the file cannot be read, its `error` says why; nothing is raised.

    Example:
        >>> torch.save({"w": torch.tensor([1.0, torch.nan])}, "last.pt")
        >>> report = check_file("last.pt")
        >>> report.status, report.faults[0].name
        ('faults', 'w')
    """
    return examine(os.fspath(path), NamePatterns(ignore), progress).report


def examine(path: str, ignore: NamePatterns, progress: Progress | None) -> Examined:
    report = FileReport(path)
    examined = Examined(report)
    try:
        with _opened(path) as (report.format, root, checksums):
            places = list(walk(root))
            counts = _scan(places, checksums, report, progress)
            add_findings(report, _findings(places, counts, examined), ignore)
            examined.facts = read_facts(root)
            packed = list(values.packed_objects(places, report.bytes_scanned))
            report.notes += packed
            unread = [place.name for place in places if _is_unread(place.value)]
            unread += [note.name for note in packed]
            report.unread = sum(name not in ignore for name in unread)
    except UnreadableError as error:
        report.error, report.foreign = str(error), isinstance(error, ForeignFileError)
        examined.lacks_content = isinstance(error, MissingContentError)
    except OSError as error:
        report.error = error.strerror or str(error)
    except MemoryError:
        report.error = "it needs more memory than there is"
    return examined


def glance(path: str) -> Examined | None:
    """A file's outline and facts, without a scan. None if it cannot be read."""
    try:
        with _opened(path) as content:
            places = list(walk(content.root))
            outline = optimizers.outline_of(optimizers.find_optimizers(places), places)
            return Examined(FileReport(path), outline, read_facts(content.root))
    except (UnreadableError, OSError, MemoryError):
        return None


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Content]:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode) and distributed.own_files(os.listdir(path)):
        yield distributed.read_folder(path)
    elif stat.S_ISREG(mode):
        with open(path, "rb") as file:
            yield read_checkpoint(file)
    else:
        raise ForeignFileError("not a regular file")  # opening a pipe could wait for ever


def _is_unread(value: Any) -> bool:
    if isinstance(value, StoredTensor):
        return values.overlaps_absurdly(value)
    return isinstance(value, Node) and bool(value.unchecked) and value.shape is not None


def add_findings(report: FileReport, findings: Iterable[Finding], ignore: NamePatterns) -> None:
    for finding in findings:
        # An optimizer's name would excuse a NaN in its state too, so the kind can be named.
        is_ignored_kind = finding.kind == "optimizer_mismatch" and finding.kind in ignore
        if finding.kind not in ("nonfinite", "optimizer_mismatch"):
            report.notes.append(finding)
        elif finding.name in ignore or is_ignored_kind:
            message = f"{finding.message}; ignored as asked"
            report.notes.append(replace(finding, kind="ignored", message=message))
        else:
            report.faults.append(finding)


def _scan(
    places: list[Place],
    checksums: Sequence[Checksum],
    report: FileReport,
    progress: Progress | None,
) -> dict[StoredTensor, BadTensor | None]:
    stored = [place.value for place in places if isinstance(place.value, StoredTensor)]
    report.tensors = len(stored)
    scannable = [each for each in dict.fromkeys(stored) if not values.overlaps_absurdly(each)]
    done, total = 0, sum(map(values.bytes_to_scan, scannable))
    # What only the checksums read is part of the progress if it takes any time, as int8 weights do.
    if (summed := sum(checksum.size for checksum in checksums)) > total + PIECE_BYTES:
        total = summed

    def advance(size: int) -> None:
        nonlocal done
        if progress is not None and done < total:
            progress(min(done + size, total), total)
        done += size

    counts = {tensor: values.count_bad(tensor, advance) for tensor in scannable}
    report.bytes_scanned = done
    for checksum in checksums:
        checksum.finish(advance)
    return counts


def _findings(
    places: list[Place], counts: dict[StoredTensor, BadTensor | None], examined: Examined
) -> Iterator[Finding]:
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
    findings, examined.outline = optimizers.check_optimizers(saved_optimizers, places)
    yield from findings
    kinds = {each.value.kind for each in places if isinstance(each.value, Node)}
    # Torch's own classes go last, where the list may be cut.
    if named := sorted(filter(None, kinds), key=lambda kind: ("torch." in kind, kind)):
        yield Finding("placeholders", "", f"read as plain data, never run: {listing(named)}")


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
