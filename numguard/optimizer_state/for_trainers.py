"""Names for the optimizer state in a trainer's checkpoint, used only where the model has changed.

A trainer saves and resumes any optimizer, whatever its state looks like. Adding numguard must not
change that, so state that is in its place already is left to the trainer's own loader.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from numguard._trees import without_wrappers
from numguard.errors import OptimizerStateError
from numguard.optimizer_state.parameters import HeldParameter, held_parameters
from numguard.optimizer_state.resume import LoadReport, load_optimizer_state
from numguard.optimizer_state.saved import (
    SavedParameter,
    read_saved_parameters,
    with_names_aside,
    without_additions,
)
from numguard.optimizer_state.schedulers import Schedulers
from numguard.typing import OnMismatch

logger = logging.getLogger("numguard")


class Plan(NamedTuple):
    report: LoadReport
    load: Callable[[], object] | None = None  # None if the trainer's own loader is right


def with_names(model: nn.Module, optimizer: Optimizer, state: Any) -> Any:
    """`state` with the model's names beside its groups, or as it is if they cannot be given."""
    held = held_parameters(model, optimizer)
    is_sharded = hasattr(optimizer, "consolidate_state_dict")
    if is_sharded or not all(each.model_names for each in held):
        return state
    if not (_is_readable(state) and _has_same_groups(optimizer, state)):
        return state
    groups = range(len(optimizer.param_groups))
    return with_names_aside(state, [[x.name for x in held if x.group == at] for at in groups])


def plan_resume(
    model: nn.Module,
    optimizer: Optimizer,
    state: Any,
    weights: Mapping[str, Any],
    schedulers: Schedulers,
    rename: Mapping[str, str] | None,
    on_mismatch: OnMismatch,
) -> Plan:
    """Loads nothing. Raises if the state fits neither by name nor by position."""
    has_changed = _has_changed(model, weights)
    if not _is_readable(without_additions(state)):
        return _by_position(optimizer, "its state has a layout of its own" * has_changed)
    saved = read_saved_parameters(state)
    held = list({id(each.tensor): each for each in held_parameters(model, optimizer)}.values())
    has_changed |= len(saved) != len(held)
    places = _places(saved, held)
    has_names = all(old.name for old in saved)
    fits = _has_same_groups(optimizer, state) and not rename
    # Only for torch's own optimizers is it certain what their state should look like.
    is_known = type(optimizer).__module__.startswith("torch.optim.")
    is_in_place = places == list(range(len(held))) if has_names else not has_changed
    if fits and is_in_place and not is_known and _are_saved(held, weights):
        return Plan(LoadReport(verified=has_names))

    # If the model is unchanged, key order is no evidence: the optimizer may have its own order.
    load = functools.partial(
        load_optimizer_state,
        model,
        optimizer,
        state,
        saved_names=weights if has_changed else None,
        rename=rename,
        on_mismatch=on_mismatch,
        schedulers=schedulers,
    )
    try:
        report = load(dry_run=True, schedulers=[])
    except OptimizerStateError:
        is_unmoved = all(place in (None, at) for at, place in enumerate(places))
        if not (fits and is_unmoved and _fits_by_position(model, optimizer, state)):
            raise
        return _by_position(optimizer, "its parameters have other names now (see rename)")
    if fits and report == LoadReport(report.verified):
        return Plan(report)
    return Plan(load(dry_run=True), load)


def _by_position(optimizer: Optimizer, doubt: str) -> Plan:
    if doubt:
        logger.warning(
            "the model has changed since the checkpoint, but %s is resumed by position, "
            "unverified: %s.",
            type(optimizer).__name__,
            doubt,
        )
    return Plan(LoadReport(verified=False))


def _is_readable(state: Any) -> bool:
    try:
        read_saved_parameters(state)
    except OptimizerStateError:
        return False
    return True


def _has_same_groups(optimizer: Optimizer, state: Mapping[str, Any]) -> bool:
    saved = [len(group["params"]) for group in state["param_groups"]]
    return saved == [len(group["params"]) for group in optimizer.param_groups]


def _has_changed(model: nn.Module, weights: Mapping[str, Any]) -> bool:
    saved_keys = dict.fromkeys(map(without_wrappers, weights))
    # A checkpoint may leave out frozen weights.
    keys = [key for key in map(without_wrappers, model.state_dict()) if key in saved_keys]
    return keys != list(saved_keys)


def _are_saved(held: Sequence[HeldParameter], weights: Mapping[str, Any]) -> bool:
    """A weight that was left out as it loaded, such as a new head, may have another shape."""
    keys = set(map(without_wrappers, weights))
    trained = (each for each in held if each.tensor.requires_grad and each.model_names)
    return not any(keys.isdisjoint(map(without_wrappers, each.model_names)) for each in trained)


def _places(saved: Sequence[SavedParameter], held: Sequence[HeldParameter]) -> list[int | None]:
    """For each saved parameter, where the optimizer now has the one of that name."""
    places = {
        without_wrappers(name): at
        for at, each in enumerate(held)
        for name in (*each.model_names, each.given_name)
        if name
    }
    return [places.get(without_wrappers(old.name or "")) for old in saved]


def _fits_by_position(model: nn.Module, optimizer: Optimizer, state: Mapping[str, Any]) -> bool:
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        for group in state["param_groups"]
    ]
    nameless = {**without_additions(state), "param_groups": groups}
    try:
        return not load_optimizer_state(model, optimizer, nameless, dry_run=True).moved
    except OptimizerStateError:
        return False
