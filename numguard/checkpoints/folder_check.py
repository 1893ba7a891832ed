"""Judges a folder as a whole: its files, what is missing among them, and whether they fit."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numguard._trees import NamePatterns
from numguard.checkpoints import file_names, newest, optimizers, runs, shards, trainers
from numguard.checkpoints.file_check import Examined, add_findings, examine
from numguard.checkpoints.file_names import OPTIMIZER_WORDS, read_name
from numguard.checkpoints.findings import EXIT_CODES, FileReport
from numguard.checkpoints.folders import Target, files_under, read_json
from numguard.checkpoints.runs import Checkpoint
from numguard.checkpoints.unfinished import mark_unfinished

FolderProgress = Callable[[str, int, int], None]

_LONGEST_CONFIG = 1 << 24


@dataclass
class FolderReport:
    """What `check_folder` found.

    Attributes:
        files: a `FileReport` for each file, and for each thing that is missing.
        checkpoints: the saves in it, each with a `path`, a `status` and its `files`.
        newest_sound: the path of the newest one that is whole and has no fault, or None.
        decided_by: what put it before the other sound ones, such as "named_step" or "time".
        exit_code: 0 if the weights were read and are clean, 1 for faults, 2 for anything unread.

    Example:
        >>> os.mkdir("empty")
        >>> check_folder("empty").exit_code
        2
    """

    path: str
    files: list[FileReport] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    newest_sound: str | None = None
    decided_by: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return max(EXIT_CODES[report.status] for report in self.files)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "checkpoints": [each.to_json() for each in self.checkpoints],
            "newest_sound": self.newest_sound,
            "decided_by": self.decided_by,
        }


def check_folder(
    path: str | os.PathLike[str],
    *,
    ignore: str | Iterable[str] = (),
    progress: FolderProgress | None = None,
) -> FolderReport:
    """Check every file under a folder, and that each checkpoint in it is whole.

    Args:
        path: one checkpoint's folder, or a run's.
        ignore: as for `check_file`.
        progress: called as the scan goes with a file's path, its bytes done and its bytes in all.

    Returns:
        A `FolderReport`. Nothing is raised for a file that cannot be read.

    Example:
        >>> os.mkdir("run")
        >>> torch.save({"w": torch.ones(2)}, "run/epoch9.pt")
        >>> torch.save({"w": torch.ones(2) / 0}, "run/epoch10.pt")
        >>> report = check_folder("run")
        >>> report.exit_code, report.newest_sound
        (1, 'run/epoch9.pt')
    """
    check = FolderCheck(os.fspath(path), NamePatterns(ignore))
    for _ in check.each_checkpoint(progress):
        pass
    return check.report


class FolderCheck:
    """Goes one checkpoint at a time, so that only the shapes of that one are in memory."""

    def __init__(self, top: str, ignore: NamePatterns) -> None:
        self.report = FolderReport(top)
        self._top = top.rstrip(os.sep) or top
        self._ignore = ignore
        self.targets = list(files_under(self._top))
        self._groups = runs.group(self._top, self.targets)
        mark_unfinished(self._groups)
        self._settings = trainers.SettingsCheck()
        promising = [each for each in self._groups if any(map(_may_be_weights, each.targets))]
        self.is_run = len(promising) > 1
        self._have_saves_below = {
            str(parent)
            for each in promising
            for parent in (Path(each.folder) / ("" if each.is_whole_folder else "file")).parents
        }

    def each_checkpoint(self, progress: FolderProgress | None) -> Iterator[Checkpoint]:
        report = self.report
        for checkpoint in self._groups:
            self._check(checkpoint, progress)
            report.files += checkpoint.files
            if checkpoint.weight_files or checkpoint.status not in ("clean", "skipped"):
                report.checkpoints.append(checkpoint)
            yield checkpoint
        order = {target.path: place for place, target in enumerate(self.targets)}
        report.files.sort(key=lambda each: order.get(each.path, len(order)))
        best, report.decided_by = newest.newest_sound(report.checkpoints)
        report.newest_sound = None if best is None else best.path
        if not report.checkpoints:
            is_empty = all(each.skipped for each in report.files)
            error = f"there {'is no checkpoint' if is_empty else 'are no weights'} in this folder"
            whole = Checkpoint(report.path, True, files=[FileReport(report.path, error=error)])
            report.files += whole.files
            yield whole

    def _check(self, checkpoint: Checkpoint, progress: FolderProgress | None) -> None:
        indexes = [each for each in checkpoint.targets if shards.is_index(each.name)]
        files = {
            os.path.normpath(target.path): self._examine(target, progress)
            for target in checkpoint.targets
            if not shards.is_index(target.name)
        }
        weights = [each for each in files.values() if _holds_weights(each)]
        checkpoint.files = [each.report for each in files.values()]
        checkpoint.weight_files = [each.report for each in weights]
        self._read_state(checkpoint, files, weights)
        verdicts = [shards.check_index(each.path, files, bool(weights)) for each in indexes]
        indexed = {os.path.dirname(each.path) for each in verdicts if not each.skipped}
        read = [each.path for each in checkpoint.files if not each.skipped]
        verdicts += shards.missing_by_name([p for p in read if os.path.dirname(p) not in indexed])
        checkpoint.files += [*verdicts, *shards.missing_ranks(files.values())]
        if any(each.status == "unreadable" for each in checkpoint.files):
            return  # with weights unread, their state would seem not to fit
        if weights:
            self._compare_optimizers(files.values(), weights)
        elif sign := self._sign_of_weights(checkpoint):
            error = f"it has {sign}, but no weights that numguard reads"
            checkpoint.files.append(FileReport(checkpoint.folder, error=error))

    def _read_state(
        self, checkpoint: Checkpoint, files: dict[str, Examined], weights: list[Examined]
    ) -> None:
        """How far its run had come, and whether its trainer could go on from it."""
        read = [each for each in files.values() if not each.report.skipped]
        checkpoint.has_optimizer = any(map(_holds_optimizer, read))
        positions = (each.facts.position for each in (*weights, *read))
        checkpoint.stored_position = next(filter(None, positions), ())
        if any(each.outline.has_optimizer for each in weights):
            checkpoint.lacks = [name for name in checkpoint.lacks if not _names_optimizer(name)]
        if not weights:
            return
        for path, error in self._settings.read(checkpoint).items():
            if file := files.get(os.path.normpath(path)):
                file.report.error, file.report.skipped = error, False
        trainers.hold_to_its_trainer(checkpoint, [each.facts for each in read])

    def _examine(self, target: Target, progress: FolderProgress | None) -> Examined:
        if target.error is not None:
            examined = Examined(FileReport(target.path, error=target.error, foreign=True))
        else:
            update = progress and functools.partial(progress, target.path)
            examined = examine(target.path, self._ignore, update)
        is_suspect = examined.lacks_content and file_names.suggests_checkpoint(target.name)
        report = examined.report
        report.skipped = report.foreign and not (target.must_be_checkpoint or is_suspect)
        return examined

    def _compare_optimizers(self, files: Iterable[Examined], weights: list[Examined]) -> None:
        models: dict[str, optimizers.Weights] = {}
        for each in weights:
            whole = file_names.SHARD.sub("", each.report.path)
            for name, model in each.outline.models.items():
                models.setdefault(f"{whole}:{name}", {}).update(model)
        for file in files:
            report = file.report
            if file_names.RANK.search(os.path.basename(report.path)):
                continue  # one rank's share of the state has shapes of its own
            for name, state in file.outline.lone_optimizers.items():
                alone = (name, optimizers.NO_WEIGHTS)
                report.notes = [each for each in report.notes if (each.name, each.message) != alone]
                add_findings(
                    report, optimizers.judge(name, state, models, apart=True), self._ignore
                )

    def _sign_of_weights(self, checkpoint: Checkpoint) -> str | None:
        """The name of a file that is only ever saved beside weights."""
        if not checkpoint.is_whole_folder or str(Path(checkpoint.folder)) in self._have_saves_below:
            return None
        signs = (
            each.name
            for each in checkpoint.targets
            if file_names.is_companion(each.name) or _describes_a_model(each)
        )
        return next(signs, None)


def _may_be_weights(target: Target) -> bool:
    is_named_so = target.must_be_checkpoint or file_names.suggests_checkpoint(target.name)
    return is_named_so and not file_names.is_companion(target.name)


def _holds_weights(file: Examined) -> bool:
    name = os.path.basename(file.report.path)
    if file.report.error is not None or file_names.is_companion(name):
        return False
    tensors = [tensor for weights in file.outline.models.values() for tensor in weights]
    if read_name(name).is_state and not read_name(name).label_words:
        return any(tensor.endswith(("weight", "bias")) for tensor in tensors)
    return bool(tensors)


def _names_optimizer(path: str) -> bool:
    return not OPTIMIZER_WORDS.isdisjoint(read_name(os.path.basename(path)).parts)


def _holds_optimizer(file: Examined) -> bool:
    """A sharded optimizer has a layout of its own, so its file's name counts too."""
    return file.outline.has_optimizer or _names_optimizer(file.report.path)


def _describes_a_model(target: Target) -> bool:
    """Whether it is the configuration that transformers, diffusers or peft save with weights."""
    is_config = target.name in ("config.json", "adapter_config.json")
    try:
        config = read_json(target.path, _LONGEST_CONFIG) if is_config else None
    except ValueError:
        return False
    keys = {"architectures", "_class_name", "peft_type"}
    return isinstance(config, dict) and not keys.isdisjoint(config)
