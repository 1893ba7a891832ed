"""Sorts the files of a run's folder into checkpoints, and finds the newest sound one."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numguard.checkpoints import file_names
from numguard.checkpoints.findings import EXIT_CODES, FileReport
from numguard.checkpoints.folders import Target


@dataclass(eq=False)
class Checkpoint:
    """The files of one save: a folder, or those files of one that share a step or a tag."""

    folder: str
    is_whole_folder: bool
    numbers: tuple[int, ...]
    targets: list[Target] = field(default_factory=list)
    files: list[FileReport] = field(default_factory=list)
    weight_files: list[FileReport] = field(default_factory=list)
    # What an unfinished save lacks of the one before it.
    lacks: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        if self.is_whole_folder:
            return self.folder
        read = [each for each in self.files if not each.skipped]
        return (self.weight_files or read or self.files)[0].path

    @property
    def status(self) -> str:
        statuses = [each.status for each in self.files if not each.skipped]
        worst = max(statuses, key=EXIT_CODES.__getitem__, default="skipped")
        return "unfinished" if worst == "clean" and self.lacks else worst

    @property
    def is_sound(self) -> bool:
        return self.status == "clean" and bool(self.weight_files)

    @property
    def series(self) -> str:
        """Numbers can be compared only within one."""
        if not self.numbers:
            return self.path
        return os.path.join(
            os.path.dirname(self.folder) if self.is_whole_folder else self.folder, ""
        )

    @property
    def is_data(self) -> bool:
        """Whether it is more likely a run's input or output than something to resume from."""
        is_step = self.is_whole_folder and self.numbers
        data_formats = ("npy", "npz") if is_step else ("npy", "npz", "ply")
        return all(each.format in data_formats for each in self.weight_files)

    def to_json(self) -> dict[str, Any]:
        files = [each.path for each in self.files if not each.skipped]
        return {"path": self.path, "status": self.status, "files": files, "lacks": self.lacks}


def group(top: str, targets: Iterable[Target]) -> list[Checkpoint]:
    found: dict[tuple[Any, ...], Checkpoint] = {}
    for target in targets:
        if folder := _step_folder(top, target):
            name = os.path.basename(os.path.abspath(folder))
            key: tuple[Any, ...] = (folder, True, file_names.numbers_in(name), "")
        elif target.error is None and os.path.isdir(target.path):
            key = (target.path, True, (), "")
        else:
            numbers = file_names.numbers_in(target.name)
            tag = "" if numbers else file_names.tag_in(target.name)
            key = (os.path.dirname(target.path), not (numbers or tag), numbers, tag)
        found.setdefault(key, Checkpoint(*key[:3])).targets.append(target)
    return list(found.values())


def _step_folder(top: str, target: Target) -> str | None:
    """The outermost folder around the file that is named for its step, as `checkpoint-500` is.

    A run's own name may hold a step too, as `lego_iter30000` does, so the innermost step counts.
    """
    below = [part for part in os.path.relpath(target.path, top).split(os.sep) if part != "."]
    names = [os.path.basename(os.path.abspath(top)), *below]
    folders = len(names) if os.path.isdir(target.path) else len(names) - 1
    steps = list(map(file_names.steps_in, names))
    if folders > 1 and names[folders - 1].isdecimal() and not file_names.numbers_in(target.name):
        steps[folders - 1] = (int(names[folders - 1]),)
    own = next(filter(None, reversed(steps)), None)
    depth = steps.index(own) if own else folders
    return os.path.join(top, *below[:depth]) if depth < folders else None


def mark_unfinished(checkpoints: Iterable[Checkpoint]) -> None:
    """A trainer that is killed while it saves leaves whole files, but not all of them."""
    for series in _by_series(each for each in checkpoints if each.is_whole_folder and each.numbers):
        before: set[str] = set()
        for checkpoint in series:
            # A resume on fewer ranks saves fewer generators.
            names = (each.name for each in checkpoint.targets if file_names.is_companion(each.name))
            own = {name for name in names if not any(map(str.isdigit, name))}
            checkpoint.lacks, before = sorted(before - own), own


def newest_sound(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """By number within a series, and by the time of writing among series."""
    saves = [each for each in checkpoints if each.weight_files or each.status == "unreadable"]
    saves = [each for each in saves if not (each.weight_files and each.is_data)] or saves
    # The model that a trainer leaves beside its checkpoints cannot be resumed from.
    parents = {each.series for each in saves if each.numbers and each.is_whole_folder}
    saves = [each for each in saves if os.path.join(each.path, "") not in parents]
    latest = [series[-1] for series in _by_series(each for each in saves if each.is_sound)]
    return max(latest, key=_written_at, default=None)


def _by_series(checkpoints: Iterable[Checkpoint]) -> list[list[Checkpoint]]:
    series = defaultdict(list)
    for checkpoint in checkpoints:
        series[checkpoint.series].append(checkpoint)
    return [sorted(members, key=lambda each: each.numbers) for members in series.values()]


def _written_at(checkpoint: Checkpoint) -> float:
    try:
        return max(os.path.getmtime(each.path) for each in checkpoint.weight_files)
    except OSError:  # a running trainer has removed it since
        return 0.0
