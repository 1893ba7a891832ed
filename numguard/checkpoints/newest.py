"""Finds the newest sound checkpoint, and keeps track of what decided."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numguard.checkpoints.file_names import Position
from numguard.checkpoints.runs import Checkpoint, grouped

# What can decide, from the surest to the least sure.
GROUNDS = ("named_step", "stored_step", "named_number", "time", "name_order", "optimizer_state")

# Each round pits the winners of the last against each other, so that a weak ground never
# overrules a strong one by way of a third checkpoint.
_ROUNDS: tuple[Callable[[Checkpoint], Hashable], ...] = (
    lambda each: (each.series, tuple(dict(each.name.position)) or bool(each.stored_position)),
    lambda each: each.series,
    lambda each: each.series[0],
    lambda _: None,
)


def newest_sound(checkpoints: Sequence[Checkpoint]) -> tuple[Checkpoint | None, list[str]]:
    """With the grounds on which it was put before the other sound ones."""
    saves = [each for each in checkpoints if each.weight_files or each.status == "unreadable"]
    saves = [each for each in saves if not (each.weight_files and each.is_data)] or saves
    # The model that a trainer leaves beside its checkpoints cannot be resumed from.
    homes = {each.home for each in saves if each.name.position and each.is_whole_folder}
    sound = [
        each
        for each in saves
        if each.is_sound and (each.has_optimizer or os.path.abspath(each.path) not in homes)
    ]
    if not sound:
        return None, []
    newest, grounds = _newest(sound)
    if not newest.has_optimizer and (whole := [each for each in sound if each.has_optimizer]):
        newest, grounds = _newest(whole)
        grounds.add("optimizer_state")
    return newest, [ground for ground in GROUNDS if ground in grounds]


def _newest(checkpoints: list[Checkpoint]) -> tuple[Checkpoint, set[str]]:
    grounds: dict[Checkpoint, set[str]] = {each: set() for each in checkpoints}
    for key in _ROUNDS:
        heats, checkpoints = grouped(checkpoints, key), []
        for heat in heats.values():
            winner = functools.reduce(lambda one, other: _later(one, other)[0], heat)
            grounds[winner] |= {_later(winner, each)[1] for each in heat if each is not winner}
            checkpoints.append(winner)
    return checkpoints[0], grounds[checkpoints[0]]


def _later(one: Checkpoint, other: Checkpoint) -> tuple[Checkpoint, str]:
    """Where nothing tells them apart it is `other`, which is listed after `one`."""
    evidence: list[tuple[str, Any, Any]] = []
    if _are_of_one_run(one, other):
        stored = ("stored_step", *_in_common(one.stored_position, other.stored_position))
        named = _in_common(one.name.position, other.name.position)
        if one.name.has_step:
            evidence += [("named_step", *named), stored]
        else:
            evidence += [stored, ("named_number", *named)]
    evidence.append(("time", _written_at(one), _written_at(other)))
    for ground, first, second in evidence:
        if first != second:
            return one if first > second else other, ground
    return other, "name_order"


def _are_of_one_run(one: Checkpoint, other: Checkpoint) -> bool:
    """A plain `last.ckpt` belongs to whichever run is in its folder."""
    is_plain = any(each.series[1] == () and not each.name.position for each in (one, other))
    has_label = all(each.series[1] is not None for each in (one, other))
    return one.series == other.series or (one.home == other.home and is_plain and has_label)


def _in_common(one: Position, other: Position) -> tuple[list[float], list[float]]:
    first, second = dict(one), dict(other)
    shared = [unit for unit in first if unit in second]
    return [first[unit] for unit in shared], [second[unit] for unit in shared]


def _written_at(checkpoint: Checkpoint) -> int:
    try:
        return max(os.stat(each.path).st_mtime_ns for each in checkpoint.weight_files)
    except OSError:  # a running trainer has removed it since
        return 0
