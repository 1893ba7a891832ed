"""Sorts the files of a run's folder into checkpoints."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from numguard.checkpoints import file_names
from numguard.checkpoints.file_check import glance
from numguard.checkpoints.file_names import Position, SaveName, read_name
from numguard.checkpoints.findings import EXIT_CODES, FileReport
from numguard.checkpoints.folders import Target

Item = TypeVar("Item")
Label = tuple[str, ...]


@dataclass(eq=False)
class Checkpoint:
    """The files of one save: a folder, or those files of one that share a step or a tag."""

    folder: str
    is_whole_folder: bool
    name: SaveName = field(default_factory=SaveName)
    targets: list[Target] = field(default_factory=list)
    files: list[FileReport] = field(default_factory=list)
    weight_files: list[FileReport] = field(default_factory=list)
    # What an unfinished save lacks of a whole one.
    lacks: list[str] = field(default_factory=list)
    stored_position: Position = ()
    has_optimizer: bool = False
    # Weights that a trainer wrote for use elsewhere, and does not resume from.
    is_export: bool = False

    @property
    def path(self) -> str:
        if self.is_whole_folder:
            return self.folder
        read = [each for each in self.files if not each.skipped]
        # `model.pt` stands for the save, rather than `ema.pt`.
        paths = (each.path for each in self.weight_files or read or self.files)
        return min(paths, key=lambda path: len(read_name(os.path.basename(path)).role))

    @property
    def status(self) -> str:
        statuses = [each.status for each in self.files if not each.skipped]
        worst = max(statuses, key=EXIT_CODES.__getitem__, default="skipped")
        return "unfinished" if worst == "clean" and self.lacks else worst

    @property
    def is_sound(self) -> bool:
        return self.status == "clean" and bool(self.weight_files) and not self.is_export

    @property
    def home(self) -> str:
        """The folder in which the other saves of its run would be."""
        folder = os.path.abspath(self.folder)
        return os.path.dirname(folder) if self.is_whole_folder else folder

    @property
    def series(self) -> tuple[str, Label | None]:
        """Steps can be compared only within one: `pretrain_epoch9` is not `finetune_epoch9`."""
        name = self.name
        if name.position:
            return self.home, name.label
        if name.tag:
            return self.home, name.label_words
        if self.is_whole_folder:
            return os.path.abspath(self.folder), None  # most likely a run of its own
        return self.home, None if name.label_words else ()

    @property
    def is_data(self) -> bool:
        """Whether it is more likely a run's input or output than something to resume from."""
        is_step = self.is_whole_folder and self.name.position
        data_formats = ("npy", "npz") if is_step else ("npy", "npz", "ply")
        return all(each.format in data_formats for each in self.weight_files)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "status": self.status,
            "sound": self.is_sound,
            "files": [each.path for each in self.files if not each.skipped],
            "lacks": self.lacks,
        }


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def group(top: str, targets: Sequence[Target]) -> list[Checkpoint]:
    """In the order of their first files."""
    # accelerate numbers the models of one save, so its numbers are no steps.
    seeds = (each.path for each in targets if each.name.startswith("random_states_"))
    accelerated = set(map(os.path.dirname, seeds))

    def place(target: Target) -> tuple[str, bool]:
        if folder := _step_folder(top, target):
            return folder, True
        if target.error is None and os.path.isdir(target.path):
            return target.path, True
        return os.path.dirname(target.path), os.path.dirname(target.path) in accelerated

    found: dict[str, list[Checkpoint]] = defaultdict(list)
    for (folder, is_whole), members in grouped(targets, place).items():
        found[folder] += [_whole(folder, members)] if is_whole else _saves_in(folder, members)
    order = {target: number for number, target in enumerate(targets)}
    checkpoints = [each for saves in found.values() for each in _joined_folders(saves)]
    return sorted(checkpoints, key=lambda each: min(map(order.__getitem__, each.targets)))


def _whole(folder: str, targets: list[Target]) -> Checkpoint:
    return Checkpoint(folder, True, read_name(os.path.basename(os.path.abspath(folder))), targets)


def _joined_folders(saves: list[Checkpoint]) -> list[Checkpoint]:
    """A distributed checkpoint and the loose files in its folder are one save."""
    targets = [target for each in saves if each.is_whole_folder for target in each.targets]
    whole = [_whole(saves[0].folder, targets)] if targets else []
    return whole + [each for each in saves if not each.is_whole_folder]


def _step_folder(top: str, target: Target) -> str | None:
    """The outermost folder around the file that is named for its step, as `checkpoint-500` is.

    A run's own name may hold a step too, as `lego_iter30000` does, so the innermost step counts.
    """
    below = [part for part in os.path.relpath(target.path, top).split(os.sep) if part != "."]
    names = [os.path.basename(os.path.abspath(top)), *below]
    folders = len(names) if os.path.isdir(target.path) else len(names) - 1
    # Lightning's sharded strategies write a folder in place of the file.
    depth = next((at for at in range(folders) if names[at].endswith(".ckpt")), None)
    if depth is not None:
        return os.path.join(top, *below[:depth])
    saves = list(map(read_name, names))
    own_name = saves[-1] if folders < len(names) else SaveName()
    if own_name.tag in ("last", "latest") and not own_name.label and is_main_file(target):
        return None
    steps = [tuple(step for _, step in each.position) if each.has_step else () for each in saves]
    if folders > 1 and names[folders - 1].isdecimal() and not own_name.position:
        steps[folders - 1] = (float(names[folders - 1]),)
    own = next(filter(None, reversed(steps)), None)
    depth = steps.index(own) if own else folders
    return os.path.join(top, *below[:depth]) if depth < folders else None


def is_main_file(target: Target) -> bool:
    """Whether it is named like weights, around which the other files of a save gather."""
    name = read_name(target.name)
    is_beside = name.is_state or name.is_output or file_names.is_companion(target.name)
    return file_names.may_be_saved_state(target.name) and not is_beside


def _moment(target: Target) -> tuple[Any, ...]:
    """What the names of one save's files have in common."""
    name = read_name(target.name)
    numbers = tuple(each for each in name.label if not each.isalpha())
    return name.position or numbers or name.scores or name.tag, name.copy


def _adopt_lone_state(by_moment: dict[Any, list[Target]]) -> None:
    """`optim_epoch3.pt` goes with `model_epoch3_step90.pt`, if no other weights are of epoch 3."""
    homes = defaultdict(set)
    lone = {}
    for moment, targets in by_moment.items():
        names = [read_name(each.name) for each in targets if is_main_file(each)]
        for name in names:
            numbers = [step for _, step in name.position] + name.label_numbers
            for step in (*name.position, *(("number", each) for each in numbers)):
                homes[step].add(moment)
        name = read_name(targets[0].name)
        if not names and name.is_state and len(name.position) == 1 and not name.copy:
            lone[moment] = name.position[0]
    for moment, step in lone.items():
        if len(homes[step]) == 1:
            (home,) = homes[step]
            by_moment[home] += by_moment.pop(moment)


def _saves_in(folder: str, targets: list[Target]) -> list[Checkpoint]:
    by_moment = grouped(targets, _moment)
    _adopt_lone_state(by_moment)
    moments: defaultdict[Label, set[Any]] = defaultdict(set)
    for target in filter(is_main_file, targets):
        moments[read_name(target.name).label_words].add(_moment(target))
    saves = []
    one_run: dict[Label, Label] = {}  # the parts of a save, under the label of the first
    for moment, members in by_moment.items():
        for files in _told_apart(members, moments):
            mains = list(filter(is_main_file, files)) or files[:1]
            first, *others = (read_name(each.name) for each in mains)
            one_run |= {each.label: first.label for each in others if each.label != first.label}
            saves.append(Checkpoint(folder, moment == ("", ""), first, files))
    holders = sum(any(map(is_main_file, each.targets)) for each in saves)
    for save in saves:
        save.name = replace(save.name, label=one_run.get(save.name.label, save.name.label))
        if holders > 1 and any(map(is_main_file, save.targets)):
            save.is_whole_folder = False
    return saves


def _told_apart(targets: list[Target], moments: dict[Label, set[Any]]) -> Iterator[list[Target]]:
    """Files that share a step are one save, unless their names and contents show several."""

    def identity(target: Target) -> tuple[Label, Label, str]:
        name = read_name(target.name)
        return name.label, name.scores, name.tag

    mains = grouped(filter(is_main_file, targets), identity)
    if len(mains) < 2 or not _are_rivals([files[0] for files in mains.values()], moments):
        yield targets
        return
    by_label = {key[0]: files for key, files in reversed(mains.items())}
    others: list[Target] = []
    for target in (each for each in targets if not is_main_file(each)):
        key = identity(target)
        mains.get(key, by_label.get(key[0], others)).append(target)
    yield from filter(None, [*mains.values(), others])


def _are_rivals(mains: list[Target], moments: dict[Label, set[Any]]) -> bool:
    labels = [read_name(each.name).label_words for each in mains]
    if len(set(labels)) < len(labels):
        return True
    # The parts of one run are saved equally often, but for a save that was cut short.
    counts = [len(moments[label]) for label in labels]
    if max(counts) - min(counts) > 1:
        return True
    seen, positions = set(), set()
    for file in filter(None, (glance(each.path) for each in mains)):
        tensors = (item for weights in file.outline.models.values() for item in weights.items())
        names = frozenset(name for name, tensor in tensors if tensor.shape)
        positions |= {file.facts.position} - {()}
        if len(positions) > 1 or (names and (file.outline.has_optimizer or hash(names) in seen)):
            return True
        seen.add(hash(names))
    return False
