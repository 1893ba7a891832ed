"""The iterator that `StepGuard.watch` returns."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.training.replay.replayer import Loop, Replayer, Settings

Item = TypeVar("Item")


def checked_options(dump: str | os.PathLike[str] | None, limit: int) -> Path | None:
    """The folder for dumps, made now and not hours later, and safe from a `chdir`."""
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be a whole number of replays, not {type(limit).__name__}")
    if limit < 0:
        raise ValueError(f"limit must be 0 or more, not {limit}")
    if dump is None:
        return None
    folder = Path(dump).absolute()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"dump must be a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"dump: cannot write in {folder}")
    return folder


class Watch(Iterator[Item]):
    """Each `for` loop over it gets a generator of its own, which goes on where the last one ended.

    Only the loop holds that generator. So leaving the loop closes it, which ends any replay, even
    if this object is kept in a variable.
    """

    def __init__(self, source: WatchedItems[Item]) -> None:
        self._source = source
        self._own: Generator[Item, None, None] | None = None  # for `next`

    def __iter__(self) -> Iterator[Item]:
        return self._source.watched()

    def __next__(self) -> Item:
        self._own = self._own or self._source.watched()
        return next(self._own)

    def close(self) -> None:
        if self._own is not None:
            self._own.close()


class WatchedItems(Generic[Item]):
    """The items of a loop, with those of a skipped step in between once more."""

    def __init__(
        self,
        items: Iterable[Item],
        replayer: Replayer,
        flush: Callable[[], None],
        settings: Settings,
    ) -> None:
        self._replayer, self._flush, self._settings = replayer, flush, settings
        self._remaining = operator.length_hint(items, -1)
        self._items = itertools.chain(items)  # which starts a loader only at the first item
        self._body_thread: int | None = None  # while the loop's body has an item

    def watched(self) -> Generator[Item, None, None]:
        replayer, loop = self._replayer, None
        try:
            with seams.batches(_around_batch(weakref.WeakMethod(self._fetch))):
                for item in self._items:
                    if loop is None or replayer.loop is not loop:  # an inner loop may take over
                        loop = replayer.begin_loop(self._settings)
                    replayer.note(item)
                    self._remaining -= 1
                    self._body_thread = threading.get_ident()
                    yield item
                    del item
                    # Accelerate's loader must not be exhausted before its last step is replayed.
                    yield from self._again(0 <= self._remaining < _items_a_step(loop))
                    self._body_thread = None
                yield from self._again(is_last=True)
        finally:
            self._body_thread = None
            if replayer.loop is loop:
                replayer.end_loop()

    def _again(self, is_last: bool) -> Iterator[Item]:
        if is_last:
            self._flush()  # or a deferred verdict would come too late for a replay
        self._body_thread = threading.get_ident()
        with contextlib.closing(self._replayer.replays(is_last)) as replays:
            for item, _ in replays:
                yield item

    def _fetch(self, run: Callable[[], Any], iterator: Any) -> Any:
        if self._body_thread != threading.get_ident():
            return run()
        is_first = seams.batches_given(iterator) == 0
        return self._replayer.fetch(seams.dataset_of(iterator), run, is_first)


def _around_batch(fetch: weakref.WeakMethod[Callable[..., Any]]) -> Callable[..., Any]:
    """Weak, or torch would keep alive a loop that was neither finished nor closed."""

    def around(run: Callable[[], Any], iterator: Any) -> Any:
        return run() if (method := fetch()) is None else method(run, iterator)

    return internals.never_compiled(around, recursive=False)


def _items_a_step(loop: Loop) -> int:
    """How many the last step had, if the next item begins a new one."""
    return len(loop.round.turns) if loop.round is not None and loop.round.calls else 0
