"""What `DataLoader`s have handed out for the latest steps, kept to be handed out again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numguard._torch import seams
from numguard.ops.finite.check import all_finite
from numguard.training.replay.generators import Generators, States
from numguard.training.replay.items import KeptItem
from numguard.training.replay.rounds import Turn

_MOST_KEPT = 256  # of one step
# Batches that no backward pass has used yet. `Trainer` fetches a whole accumulation first, but
# those of a dataset that is not being trained on must not pile up: each may hold open files.
_MOST_UNUSED, _MOST_UNUSED_OF_ANOTHER = 64, 4
_PREFETCHED = 1  # Accelerate and Lightning fetch a batch while the step before it is still to come


class RecentBatches:
    """Nobody says which batches make a step, so it takes those before its backward passes."""

    def __init__(self) -> None:
        self._earlier: list[Turn] = []  # of the last step
        self._present: list[Turn] = []
        self._unused: list[Turn] = []  # by any backward pass
        self.to_repeat: list[Turn] = []

    def note(
        self, run: Callable[[], Any], iterator: Any, generators: Generators, at_last_step: States
    ) -> Any:
        """Fetch a batch with `run`, and keep it."""
        dataset = seams.dataset_of(iterator)
        before = generators.save() if self._present or self._unused else at_last_step
        is_trained_on = any(each.source is dataset for each in (*self._earlier, *self._present))
        try:
            batch = run()
        except StopIteration:
            if self._earlier and not is_trained_on:
                self._keep_last(dataset, 0)
            raise
        indices = seams.indices_of_last_batch(iterator)
        load = seams.loader_of(iterator, indices) if indices else None

        def fetch_again() -> Any:
            generators.restore(before)
            return load and load()

        self._unused.append(Turn(KeptItem(batch), generators.save(), dataset, fetch=fetch_again))
        self._keep_last(dataset, _MOST_UNUSED if is_trained_on else _MOST_UNUSED_OF_ANOTHER)
        return batch

    def end_pass(self) -> None:
        self._present = [*self._present, *self._unused][-_MOST_KEPT:]
        self._unused.clear()

    def end_step(self) -> None:
        if self._present:
            self._earlier, self._present = self._present[-_PREFETCHED:], []

    def choose_for_replay(self) -> bool:
        """Returns whether they are still as they were. If not, none is handed out again."""
        batches = [*self._present, *self._earlier]
        is_intact = not any(each.item.was_changed() for each in batches)
        self.to_repeat = batches if is_intact else []
        return is_intact

    @staticmethod
    def traced_to_source(turn: Turn) -> Turn:
        """A batch that came with a NaN is loaded again, so that the trace sees it being made."""
        if turn.fetch is None or all_finite(turn.item.leaves):
            return turn
        again = KeptItem(turn.fetch())
        return turn if all_finite(again.leaves) else turn._replace(item=again)

    def _keep_last(self, dataset: Any, count: int) -> None:
        own = [each for each in self._unused if each.source is dataset]
        dropped = set(map(id, own[: max(len(own) - count, 0)]))
        self._unused = [each for each in self._unused if id(each) not in dropped][-_MOST_KEPT:]
