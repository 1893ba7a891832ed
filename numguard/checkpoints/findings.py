"""What a check has to say about one file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numguard.ops.finite.report import BadTensor

EXIT_CODES = {"clean": 0, "skipped": 0, "faults": 1, "unreadable": 2}


@dataclass(frozen=True)
class Finding:
    """A fault or a note. `values` is set where it is about NaN or infinities."""

    kind: str
    name: str
    message: str
    values: BadTensor | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {"kind": self.kind, "name": self.name, "message": self.message}
        return fields if self.values is None else fields | vars(self.values)


@dataclass
class FileReport:
    """`error` says why the file could not be read; `foreign`, that it is no checkpoint at all."""

    path: str
    format: str | None = None
    tensors: int = 0
    bytes_scanned: int = 0
    faults: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    error: str | None = None
    foreign: bool = False
    skipped: bool = False

    @property
    def status(self) -> str:
        if self.error is not None:
            return "skipped" if self.skipped else "unreadable"
        return "faults" if self.faults else "clean"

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
