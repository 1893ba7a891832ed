"""What a check has to say about one file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numguard.ops.finite.report import BadTensor

EXIT_CODES = {"clean": 0, "skipped": 0, "faults": 1, "incomplete": 2, "unreadable": 2}


@dataclass(frozen=True)
class Finding:
    """A fault or a note in a `FileReport`.

    Attributes:
        kind: such as `nonfinite`, `optimizer_mismatch` or `mask`.
        name: the way to the value from the top of the file.
        message: what is wrong with it.
        values: a `BadTensor`, where it is about NaN or infinities.

    Example:
        >>> torch.save({"w": torch.ones(2) / 0}, "last.pt")
        >>> check_file("last.pt").faults[0].message
        '2 +inf, first at [0]'
    """

    kind: str
    name: str
    message: str
    values: BadTensor | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {"kind": self.kind, "name": self.name, "message": self.message}
        return fields if self.values is None else fields | vars(self.values)


@dataclass
class FileReport:
    """What `check_file` found.

    Attributes:
        status: "clean", "faults", "incomplete", "unreadable" or "skipped".
        faults, notes: lists of `Finding`.
        error: why the file could not be read, or None.
        foreign: whether that is because it is no checkpoint at all.
        unread: how many of its tensors have values that could not be read.

    Example:
        >>> check_file("absent.pt").status
        'unreadable'
    """

    path: str
    format: str | None = None
    tensors: int = 0
    bytes_scanned: int = 0
    faults: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    error: str | None = None
    foreign: bool = False
    skipped: bool = False
    unread: int = 0

    @property
    def status(self) -> str:
        if self.error is not None:
            return "skipped" if self.skipped else "unreadable"
        return "faults" if self.faults else "incomplete" if self.unread else "clean"

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "status": self.status,
            "format": self.format,
            "tensors": self.tensors,
            "bytes_scanned": self.bytes_scanned,
            "faults": [finding.to_json() for finding in self.faults],
            "notes": [finding.to_json() for finding in self.notes],
            "error": self.error,
        }
