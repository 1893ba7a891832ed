"""What a save lacks, judged by the other saves of its run.

A trainer that is killed while it saves leaves whole files, but not all of them.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from numguard.checkpoints import file_names
from numguard.checkpoints.file_names import read_name
from numguard.checkpoints.runs import Checkpoint, grouped

Role = tuple[tuple[str, ...], ...]

_SETTINGS = re.compile(r"(adapter_)?config\.json|.*state\.json|latest")


@dataclass(frozen=True)
class _Member:
    """A file that a resume may need."""

    name: str  # from the checkpoint's folder
    role: Role
    is_state: bool
    is_familiar: bool  # named with words such as `ema` or `discriminator` alone
    size: int
    written_at: int


def mark_unfinished(checkpoints: Iterable[Checkpoint]) -> None:
    members = {each: list(_members(each)) for each in checkpoints if _is_routine(each)}
    saves = (each for each in members if members[each])
    for run in grouped(saves, _run_of).values():
        run.sort(key=lambda each: _ended_at(members[each]))
        run.sort(key=lambda each: (not each.name.position, each.name.position))
        _compare({each: members[each] for each in run})


def _is_routine(checkpoint: Checkpoint) -> bool:
    """A `best` or `final` one is often saved with less, on purpose."""
    name = checkpoint.name
    if checkpoint.is_whole_folder:
        return name.tag in ("last", "latest") or bool(name.position and not name.tag)
    return not name.tag and bool(name.position or name.label != name.label_words)


def _run_of(checkpoint: Checkpoint) -> tuple[object, ...]:
    name = checkpoint.name
    label = name.label if name.position else name.label_words
    return checkpoint.home, checkpoint.is_whole_folder, label


def _ended_at(members: list[_Member]) -> int:
    return max(each.written_at for each in members)


def _members(checkpoint: Checkpoint) -> Iterator[_Member]:
    for target in checkpoint.targets:
        is_folder = target.error is None and os.path.isdir(target.path)
        is_settings = checkpoint.is_whole_folder and _SETTINGS.fullmatch(target.name)
        if not (is_folder or is_settings or file_names.may_be_saved_state(target.name)):
            continue
        path = os.path.relpath(target.path, checkpoint.folder)
        names = [read_name(part) for part in path.split(os.sep)]
        if any(each.is_output or each.tag in ("best", "final") for each in names):
            continue
        try:
            status = os.stat(target.path)
        except OSError:
            continue  # the check of that file says why
        role = (*(each.role for each in names), (target.name,) * bool(is_settings))
        is_state = names[-1].is_state or file_names.is_companion(target.name)
        is_familiar = all(each.parts and not each.label for each in names)
        yield _Member(path, role, is_state, is_familiar, status.st_size, status.st_mtime_ns)


def _compare(run: dict[Checkpoint, list[_Member]]) -> None:
    """State to resume from is asked of every save, if any has it beside its weights.

    Another file may have been added by hand. It is asked for only if most earlier saves have it,
    this one has nothing new in its place, and its name is familiar or it is older than this save.
    """
    with_weights = (files for files in run.values() if not all(each.is_state for each in files))
    state = {each.role: each for files in with_weights for each in files if each.is_state}
    usual: dict[Role, _Member] = {}
    holders: Counter[Role] = Counter()
    whole_sets: dict[str, list[_Member]] = {}
    for earlier, (checkpoint, members) in enumerate(run.items()):
        own, ended_at = {each.role: each for each in members}, _ended_at(members)
        usual = {role: each for role, each in usual.items() if 2 * holders[role] > earlier}
        missing = [each for role, each in usual.items() if role not in own]
        missing = [each for each in missing if each.is_familiar or each.written_at <= ended_at]
        others = {role: each for role, each in own.items() if not each.is_state}
        if len(missing) <= sum(role not in holders for role in others):
            missing = []
        missing += [each for role, each in state.items() if role not in own]
        lacks = [_renamed(each.name, checkpoint) for each in missing]
        checkpoint.lacks = sorted([*lacks, *_short_sets(members, whole_sets)])
        holders.update(others.keys())
        usual = others | usual


def _short_sets(members: list[_Member], whole_sets: dict[str, list[_Member]]) -> Iterator[str]:
    """For files that differ only in a number. `whole_sets` learns from each save in turn."""
    sets = grouped(filter(_is_one_of_a_set, members), lambda each: re.sub(r"\d+", "*", each.name))
    for pattern, files in sets.items():
        if _lacks_some(files, whole := whole_sets.get(pattern, [])):
            yield f"{len(whole) - len(files)} of the {len(whole)} files {pattern}"
        else:
            whole_sets[pattern] = files


def _renamed(name: str, checkpoint: Checkpoint) -> str:
    """A sibling's `optim_100.pt` as this save would call it."""
    own = dict(checkpoint.name.position)
    numbers = [*own.values()] or checkpoint.name.label_numbers
    if checkpoint.is_whole_folder or not numbers:
        return name
    steps = {step: own.get(unit, numbers[-1]) for unit, step in read_name(name).position}

    def renumber(found: re.Match[str]) -> str:
        width = len(found[0]) if found[0].startswith("0") else 1
        return f"{steps.get(int(found[0]), int(found[0])):0{width}.0f}"

    return re.sub(r"\d+", renumber, name)


def _is_one_of_a_set(member: _Member) -> bool:
    """Shards that say how many they are have a check of their own. Fewer ranks save fewer seeds."""
    is_random = "rng" in read_name(os.path.basename(member.name)).parts
    return not (is_random or file_names.SHARD.search(member.name))


def _lacks_some(files: list[_Member], whole: list[_Member]) -> bool:
    """A run that resumed on fewer ranks writes fewer files, but as many bytes."""
    if len(files) >= len(whole):
        return False
    lost = sum(each.size for each in whole) - sum(each.size for each in files)
    return 2 * lost > min(each.size for each in whole)
