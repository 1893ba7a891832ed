"""Loading a scheduler's state, which lists groups by position, after the groups have moved."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from numguard.errors import OptimizerStateError
from numguard.optimizer_state.parameters import parameters_of
from numguard.optimizer_state.saved import Group, as_plain, differing_options

Schedulers = Sequence[tuple[Any, Mapping[str, Any]]]

# Such as `base_lrs`, `_last_lr`, `lr_lambdas`, `max_momentums`, and timm's `base_values`.
_PER_GROUP_KEY = re.compile(r"(^|_)(lrs?|rates|lambdas|momentums|base_values)$")


class GroupOrder(NamedTuple):
    """For each of the optimizer's groups, the saved one that it continues, or None if it is new."""

    origins: list[int | None]
    saved_count: int

    def apply(self, saved: Sequence[Any], live: Sequence[Any]) -> list[Any]:
        return [live[at] if old is None else saved[old] for at, old in enumerate(self.origins)]


def drives(scheduler: Any, optimizer: Optimizer) -> bool:
    """By their parameters, since either may hold a wrapper. One that names no optimizer might."""
    own = getattr(scheduler, "optimizer", optimizer)
    return list(map(id, parameters_of(own))) == list(map(id, parameters_of(optimizer)))


def require_pairs(schedulers: Schedulers, optimizer: Optimizer) -> None:
    for pair in schedulers:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if not (is_pair and hasattr(pair[0], "load_state_dict") and isinstance(pair[1], Mapping)):
            raise TypeError("schedulers must be a list of pairs: [(scheduler, its saved state)]")
        if not drives(pair[0], optimizer):
            raise ValueError(f"this {type(pair[0]).__name__} belongs to another optimizer")


def refuse_moved_rates(optimizer: Optimizer, saved: Sequence[Group], order: GroupOrder) -> None:
    """A scheduler that the caller loads would give each position its old rate again."""
    moved = {at: old for at, old in enumerate(order.origins) if old not in (None, at)}
    if not moved or not any("initial_lr" in group for group in saved):  # a scheduler's mark
        return
    before = list(map(_rates, saved))
    now = order.apply(before, list(map(_rates, optimizer.param_groups)))
    if now != before and differing_options(before + now):
        moves = ", ".join(f"{old} is now {at}" for at, old in moved.items())
        raise OptimizerStateError(
            f"groups with different learning rates have moved (group {moves}), and nothing was "
            "loaded. A scheduler was in use, and its own load_state_dict would give the rates to "
            "the wrong groups. Pass schedulers=[(scheduler, saved_state)] in place of that call, "
            "or schedulers=[] if you load no scheduler."
        )


@contextlib.contextmanager
def loaded(schedulers: Schedulers, order: GroupOrder, dry_run: bool) -> Iterator[None]:
    """Loads them, and takes that back after a dry run, or if they or the block fail."""
    with contextlib.ExitStack() as undoing:
        for scheduler, saved in schedulers:
            live = scheduler.state_dict()
            undoing.callback(_put_back, scheduler, dict(vars(scheduler)), dict(live))
            try:
                scheduler.load_state_dict(_rearranged("", copy.deepcopy(saved), live, order))
            except Exception as error:
                raise OptimizerStateError(
                    f"{type(scheduler).__name__} refused its state, and nothing was loaded: "
                    f"{error!r}"
                ) from error
        yield
        if not dry_run:
            undoing.pop_all()


def _put_back(scheduler: Any, attributes: dict[str, Any], state: dict[str, Any]) -> None:
    scheduler.load_state_dict(state)  # for the schedulers inside it
    vars(scheduler).clear()
    vars(scheduler).update(attributes)


def _rates(group: Group) -> dict[str, Any]:
    return {key: as_plain(group[key]) for key in group if "lr" in key.split("_")}


def _rearranged(key: str, saved: Any, live: Any, order: GroupOrder) -> Any:
    """`saved` with its lists in the new order. `live` is the same part of the present state."""
    if isinstance(saved, dict) and isinstance(live, Mapping):
        for name in saved.keys() & live.keys():
            saved[name] = _rearranged(str(name), saved[name], live[name], order)
    elif type(saved) in (list, tuple) and isinstance(live, list | tuple):
        if _is_per_group(key, saved, live, order):
            return type(saved)(order.apply(saved, live))
        if len(saved) == len(live):
            pairs = zip(saved, live, strict=True)
            return type(saved)(_rearranged("", *pair, order) for pair in pairs)
    return saved


def _is_per_group(key: str, saved: Sequence[Any], live: Sequence[Any], order: GroupOrder) -> bool:
    """Milestones, phases and inner schedulers can be as many as the groups by chance."""
    if (len(saved), len(live)) != (order.saved_count, len(order.origins)):
        return False
    if _PER_GROUP_KEY.search(key):
        return True
    saved, live = as_plain(saved), as_plain(live)
    if not all(isinstance(each, int | float) for each in saved) or saved == live:
        return False
    # The live scheduler was built for the new order. Whole numbers are more often counts of steps.
    return order.apply(saved, live) == live or any(isinstance(each, float) for each in saved)
