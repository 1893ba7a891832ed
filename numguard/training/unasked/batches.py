"""Telling which of a loader's batches made which step, and handing some out again."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from numguard._torch import seams
from numguard.ops.finite.check import all_finite
from numguard.tracing.capture.fetch import beneath_subsets
from numguard.training.replay.generators import Generators, States, are_equal
from numguard.training.replay.items import KeptItem

# Of a loader that has fed no step. It may be an evaluation's, and each batch may hold open files.
_KEPT_AT_FIRST = 4
_MOST_KEPT = 256
_MOST_AHEAD = 4  # a loop that seems to fetch further ahead has rather passed over some batches
_ATTRIBUTE = "_numguard_batches"


class Batch(NamedTuple):
    item: KeptItem
    before: States | None  # the random generators, if it was made in this process
    after: States
    indices: list[Any] | None
    load: Callable[[], Any] | None
    dataset: Any

    def samples(self) -> list[Any]:
        """Their indices in the whole dataset, as a trace gives them."""
        return beneath_subsets(self.dataset, self.indices or [])[1]

    def traced_to_source(self, generators: Generators) -> Any:
        """One that came with a NaN is loaded again, so that a trace sees it being made."""
        if self.load is not None and not all_finite(self.item.leaves):
            generators.restore(self.before or {})
            with contextlib.suppress(Exception):  # the script never asked for this
                if not all_finite((again := KeptItem(self.load())).leaves):
                    return again.as_it_was()
        return self.item.as_it_was()


class Span(NamedTuple):
    """What one step has fetched from one loader. It has used the batches `ahead` before these."""

    source: weakref.ref[Batches]
    start: int
    stop: int


class Batches:
    """The latest of one pass over a loader. They live on its iterator, and go with it.

    A trainer may fetch ahead. It shows in the first step, which then fetches more than the others.

    Attributes:
        due: by the number of a coming batch, the one to hand out in its place.
        states: by the number of a coming batch, what to set the generators to after its fetch.
        on_drop: is called if the loop lets go of the iterator before its end.
        round: the last in which it was fetched from.
        is_in_eval_mode: whether the model was, at the latest fetch.
    """

    def __init__(self) -> None:
        self._kept: collections.deque[Batch] = collections.deque(maxlen=_KEPT_AT_FIRST)
        self.given = self._given_at_step = self._first = self._usual = 0
        self.is_exhausted = False
        self._only_torch_draws: bool | None = None  # between a step and the next batch
        self.due: dict[int, Batch] = {}
        self.states: dict[int, States] = {}
        self.on_drop: Callable[[], None] | None = None
        self.round, self.is_in_eval_mode = -1, False

    def __del__(self) -> None:
        if self.on_drop is not None and not self.is_exhausted:
            self.on_drop()

    @classmethod
    def of(cls, iterator: Any) -> Batches:
        """Persistent workers keep their iterator from one epoch to the next."""
        if _ATTRIBUTE not in vars(iterator) or seams.batches_given(iterator) == 0:
            vars(iterator)[_ATTRIBUTE] = cls()
        return vars(iterator)[_ATTRIBUTE]

    def fetch(
        self, run: Callable[[], Any], iterator: Any, generators: Generators, at_step: States | None
    ) -> Any:
        """`at_step` is the generators' state at the last step, if nothing was fetched since."""
        _, has_workers = seams.loader_facts(iterator)
        # A GPU may stand idle here, and not during a step.
        before = None if has_workers else (self.given and at_step) or generators.save()
        try:
            batch = run()
        except StopIteration:
            self.is_exhausted = True
            self._kept.clear()
            raise
        indices = seams.indices_of_last_batch(iterator)
        # A file that the dataset opened here would be shared by the next epoch's workers.
        load = seams.loader_of(iterator, indices, has_workers) if indices else None
        after = self._states_now(generators, at_step)
        self._kept.append(
            Batch(KeptItem(batch), before, after, indices, load, seams.dataset_of(iterator))
        )
        self.given += 1
        return batch

    def end_step(self, passes: int) -> Span:
        """`passes` counts the step's backward passes, which is a first guess at its batches."""
        span = Span(weakref.ref(self), self._given_at_step, self.given)
        count, self._given_at_step = span.stop - span.start, self.given
        self._usual = count if self._first else min(count, max(passes, 1))
        self._first = self._first or count
        if (room := min(2 * count + self._ahead, _MOST_KEPT)) != self._kept.maxlen:
            self._kept = collections.deque(self._kept, room)
        return span

    def used_in(self, span: Span) -> list[Batch] | None:
        """None if one is gone, or has been changed in place."""
        batches = self._between(max(span.start - self._ahead, 0), span.stop - self._ahead)
        return None if not batches or any(x.item.was_changed() for x in batches) else batches

    def take_due(self) -> Batch | None:
        """What is to stand in for the latest batch. It is that batch from now on."""
        if (repeated := self.due.pop(self.given - 1, None)) is not None:
            self._kept[-1] = repeated
        return repeated

    @property
    def steps_ahead(self) -> int:
        """How many coming steps use a batch that has been fetched already."""
        return math.ceil(self._ahead / self._usual)

    def repeat(self, span: Span, steps_between: int) -> None:
        """Have the step after `steps_between` others use what that of `span` did."""
        start = self.given + steps_between * self._usual
        self.due = dict(enumerate(self.used_in(span) or (), start - self._ahead))
        fetched = self._between(span.start, span.stop)[-self._usual :]
        self.states = {number: each.after for number, each in enumerate(fetched, start)}

    def _states_now(self, generators: Generators, at_step: States | None) -> States:
        """Python's and NumPy's are slow to read, and most loaders leave them as they were."""
        if at_step is not None and self._only_torch_draws:
            return at_step | generators.save(only_torchs=True)
        now = generators.save()
        if at_step is not None and self._only_torch_draws is None:
            self._only_torch_draws = are_equal(now, at_step | generators.save(only_torchs=True))
        return now

    @property
    def _ahead(self) -> int:
        ahead = self._first - self._usual
        return ahead if 0 < ahead <= _MOST_AHEAD else 0

    def _between(self, start: int, stop: int) -> list[Batch]:
        oldest = self.given - len(self._kept)
        return list(self._kept)[start - oldest : stop - oldest] if start >= oldest else []
