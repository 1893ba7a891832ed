"""What is kept of each step of a watched loop, in case it turns out to be bad."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from numguard._torch import for_tracing
from numguard.training.guard.result import Taken, Terms
from numguard.training.replay.generators import States
from numguard.training.replay.inputs import ModelInputs
from numguard.training.replay.items import KeptItem

MOST_ITEMS = 1024
# A loader that the loop's body has just begun is most likely an evaluation's, and each of its
# batches may hold open files.
_MOST_OF_A_NEW_LOADER = 16
_CHANGED = (
    "its batch was changed in place, so it is no longer what went in. Write batch = batch / 255 "
    "in place of batch /= 255, or change a clone"
)


# A trainer's forward and backward passes over a batch, and whether a step is to follow them.
Run = Callable[[Any, bool], object]


class Turn(NamedTuple):
    """One item, and the random generators just after it was fetched."""

    item: KeptItem
    generators: States
    source: object = None  # for a batch that the loop's body fetched: its dataset
    restore_loader: Callable[[], None] = lambda: None
    run: Run | None = None
    fetch: Callable[[], Any] | None = None  # loads it from its dataset once more


class StepCall(NamedTuple):
    """One call of `guard.step`."""

    taken: Taken
    terms: Terms  # of the loss, detached
    items_before: int
    nodes_before: int  # how many autograd nodes the round had made


@dataclasses.dataclass
class Round:
    """The items from one step to the next, and the calls of `guard.step` after the last of them."""

    problem: str = ""  # why it cannot be replayed
    turns: list[Turn] = dataclasses.field(default_factory=list)
    fetched: list[Turn] = dataclasses.field(default_factory=list)
    room: dict[int, int] = dataclasses.field(default_factory=dict)  # for more, by source
    calls: list[StepCall] = dataclasses.field(default_factory=list)
    inputs: ModelInputs = dataclasses.field(default_factory=ModelInputs)
    first_node: int = dataclasses.field(default_factory=for_tracing.next_node_number)
    has_fault: bool = False  # so a second bad step in it needs no replay of its own

    def nodes_so_far(self) -> int:
        return for_tracing.next_node_number() - self.first_node

    def has_room_for(self, source: object, is_first: bool) -> bool:
        room = self.room.get(id(source), _MOST_OF_A_NEW_LOADER if is_first else MOST_ITEMS)
        self.room[id(source)] = room - 1
        return room > 0

    def obstacle(self) -> str:
        turns = *self.turns, *self.fetched
        return self.problem or _CHANGED * any(each.item.was_changed() for each in turns)
