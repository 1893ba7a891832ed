"""What `DataLoader`s have handed out for the latest steps, kept to be handed out again."""

from __future__ import annotations

from typing import Any, NamedTuple

from numguard.training.replay.generators import States
from numguard.training.replay.items import KeptItem

_MOST_KEPT = 256  # of one step
# Batches that no backward pass has used yet. `Trainer` fetches a whole accumulation first, but
# those of a dataset that is not being trained on must not pile up: each may hold open files.
_MOST_UNUSED, _MOST_UNUSED_OF_ANOTHER = 64, 4
_PREFETCHED = 1  # Accelerate and Lightning fetch a batch while the step before it is still to come


class Batch(NamedTuple):
    dataset: Any
    item: KeptItem
    generators: States


class RecentBatches:
    def __init__(self) -> None:
        self._earlier: list[Batch] = []
        self._present: list[Batch] = []
        self._unused: list[Batch] = []
        self.to_repeat: list[Batch] = []

    def note(self, batch: Batch) -> None:
        self._unused.append(batch)
        is_trained_on = self._is_trained_on(batch.dataset)
        self._keep_last(batch.dataset, _MOST_UNUSED if is_trained_on else _MOST_UNUSED_OF_ANOTHER)

    def end_loader(self, dataset: Any) -> None:
        if self._earlier and not self._is_trained_on(dataset):
            self._keep_last(dataset, 0)

    def end_pass(self) -> None:
        self._present = [*self._present, *self._unused][-_MOST_KEPT:]
        self._unused.clear()

    def end_step(self) -> None:
        if self._present:
            self._earlier, self._present = self._present[-_PREFETCHED:], []

    def repeat(self) -> bool:
        """Returns whether they are still as they were. If not, none is handed out again."""
        batches = [*self._present, *self._earlier]
        is_intact = not any(each.item.was_changed() for each in batches)
        self.to_repeat = batches if is_intact else []
        return is_intact

    def again(self, dataset: Any) -> Batch | None:
        places = (at for at, each in enumerate(self.to_repeat) if each.dataset is dataset)
        return None if (place := next(places, None)) is None else self.to_repeat.pop(place)

    def _is_trained_on(self, dataset: Any) -> bool:
        return any(each.dataset is dataset for each in (*self._earlier, *self._present))

    def _keep_last(self, dataset: Any, count: int) -> None:
        own = [each for each in self._unused if each.dataset is dataset]
        dropped = set(map(id, own[: max(len(own) - count, 0)]))
        self._unused = [each for each in self._unused if id(each) not in dropped][-_MOST_KEPT:]
