"""Choosing the ranks that skip a step together, for a script that has not said.

A rank that issues a collective waits for all the others, and a script may step on one rank only.
So by default each rank decides alone, by its gradients, which replicas share. It asks the others
only where the step itself needs them, and where all of them have announced that they are guarded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard._torch.for_ops import is_dtensor
from numguard.optimizer_state.parameters import parameters_of

Group = dist.ProcessGroup


def announcements() -> seams.Seam:
    """Has this rank announce itself before any collective of a training step."""

    def around(run: Callable[[], Any], *_: Any) -> None:
        run()
        _announce()

    _announce()
    return seams.first_process_groups(around) if dist.is_available() else seams.together()


def is_all_guarded(group: Group) -> bool:
    """Ask after a collective in which all took part. It waits for nobody."""
    ranks = dist.get_process_group_ranks(group)
    return internals.shared_store().check(list(map(_key, ranks)))


def group_of_shards(optimizer: Optimizer) -> Group | None:
    """The ranks over which the optimizer's parameters are split, if they are."""
    parameters: list[Any] = parameters_of(optimizer)
    if any(map(internals.is_flat_shard, parameters)):
        return dist.group.WORLD
    meshes = {each.device_mesh for each in parameters if is_dtensor(each)}
    if (mesh := max(meshes, key=lambda each: each.size(), default=None)) is None:
        return None
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    return max(map(mesh.get_group, range(mesh.ndim)), key=dist.get_world_size)


def group_that_ran(counts_before: dict[Group, int]) -> Group | None:
    """The largest that has issued a collective since `collectives_by_group()` gave these."""
    counts = internals.collectives_by_group()
    used = (each for each, count in counts.items() if count != counts_before.get(each))
    return max(used, key=dist.get_world_size, default=None)


def _announce() -> None:
    if dist.is_available() and dist.is_initialized():
        internals.shared_store().set(_key(dist.get_rank()), "1")


def _key(rank: int) -> str:
    return f"numguard/guarded/{rank}"
