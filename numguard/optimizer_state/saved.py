"""What numguard writes into checkpoints, and how it reads an optimizer's `state_dict`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim

from numguard._text import counted, listing
from numguard.errors import NumguardError, OptimizerStateError

FORMAT_KEY = "numguard_format"
FORMAT_VERSION = 1
NAMES_KEY = "numguard_names"

Group = Mapping[str, Any]

_MEMBERSHIP = frozenset({"params", "param_names"})
# How a step is computed on this machine, not what it computes.
_IMPLEMENTATION = frozenset({"foreach", "fused", "capturable", "differentiable"})
# Switches that older versions of torch did not write.
_ADDED_LATER = frozenset({"maximize", "decoupled_weight_decay", "amsgrad"})
_ADAM_STATE = ("exp_avg", "exp_avg_sq")
# These optimizers have the same options as one another, so only their state tells them apart.
_REQUIRED_STATE: dict[type, tuple[str, ...]] = {
    optim.Adam: _ADAM_STATE,
    optim.AdamW: _ADAM_STATE,
    optim.RAdam: _ADAM_STATE,
    optim.SparseAdam: _ADAM_STATE,
    optim.NAdam: (*_ADAM_STATE, "mu_product"),
    optim.Adamax: ("exp_avg", "exp_inf"),
}


def require_known_format(state: Mapping[str, Any], error: type[NumguardError | ValueError]) -> None:
    """Refuse what a later release wrote. State that plain torch wrote has no version."""
    version = state.get(FORMAT_KEY, FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise error(
            f"this state has format version {version!r}, and this numguard reads versions up to "
            f"{FORMAT_VERSION}. Upgrade numguard to load it."
        )


@dataclass(frozen=True)
class SavedParameter:
    """One parameter of a saved optimizer. `entry` is its state, empty if it never stepped."""

    key: Hashable
    group: int
    name: str | None
    entry: Mapping[str, Any]

    @property
    def label(self) -> str:
        return self.name or f"saved parameter {self.key}"


def is_optimizer_state(candidate: object) -> bool:
    """Whether `candidate` has the layout of `Optimizer.state_dict()`."""
    if not isinstance(candidate, Mapping):
        return False
    groups = candidate.get("param_groups")
    return (
        isinstance(candidate.get("state"), Mapping)
        and isinstance(groups, Sequence)
        and all(
            isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)
            for group in groups
        )
    )


def with_names_aside(state: Mapping[str, Any], names: list[list[str]]) -> dict[str, Any]:
    """`state` with the names of each group's parameters, where torch's loader does not see them.

    An optimizer that has loaded `param_names` refuses any later group that has none.
    """
    aside = {FORMAT_KEY: FORMAT_VERSION, "groups": names}
    return {**state, FORMAT_KEY: FORMAT_VERSION, NAMES_KEY: aside}


def without_additions(state: Any) -> Any:
    """The state as its optimizer gave it."""
    if not isinstance(state, Mapping) or FORMAT_KEY not in state:
        return state
    return {key: state[key] for key in state if key not in (FORMAT_KEY, NAMES_KEY)}


def _named_groups(state: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    groups, aside = state["param_groups"], state.get(NAMES_KEY)
    if aside is None:
        return groups
    if isinstance(aside, Mapping):
        require_known_format(aside, OptimizerStateError)
        names = aside.get("groups")
        if isinstance(names, list) and [type(each) for each in names] == [list] * len(groups):
            return [
                {**group, "param_names": each} for group, each in zip(groups, names, strict=True)
            ]
    raise OptimizerStateError(
        f"{NAMES_KEY} does not list the names of {counted(len(groups), 'saved group')}, so it "
        "cannot be trusted. Delete it from the state to load without."
    )


def read_saved_parameters(state: Mapping[str, Any]) -> list[SavedParameter]:
    """The parameters of an optimizer's `state_dict`, in order. All have names, or none has."""
    if not is_optimizer_state(state):
        found = f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else type(state)
        raise OptimizerStateError(
            f"expected an optimizer's state_dict, with 'state' and 'param_groups', but got {found}."
            " If this is a whole checkpoint, pass the optimizer's part of it."
        )
    require_known_format(state, OptimizerStateError)
    places: dict[Hashable, tuple[int, str | None]] = {}
    for index, group in enumerate(_named_groups(state)):
        keys = group["params"]
        names = group.get("param_names", [None] * len(keys))
        if len(names) != len(keys):
            raise OptimizerStateError(
                f"saved group {index} has {counted(len(keys), 'parameter')} but "
                f"{counted(len(names), 'name')} in param_names, so the names cannot be trusted. "
                "Delete them from the state to load without."
            )
        for key, name in zip(keys, names, strict=True):
            # torch.distributed.checkpoint keys the state by name, where torch counts.
            places.setdefault(key, (index, key if isinstance(key, str) else name))
    # Groups made from the named_parameters() of several submodules repeat names like `weight`.
    named = len({name for _, name in places.values() if isinstance(name, str)}) == len(places)
    saved = []
    for key, (index, name) in places.items():
        entry = state["state"].get(key, {})
        if not isinstance(entry, Mapping):
            raise OptimizerStateError(
                f"the state of saved parameter {name or key} is a {type(entry).__name__}, "
                "not a dict"
            )
        saved.append(SavedParameter(key, index, name if named else None, entry))
    return saved


def is_flattened(saved: Sequence[SavedParameter]) -> bool:
    """Whether the state is LBFGS's: one entry, of vectors that span all the parameters."""
    return any("func_evals" in parameter.entry for parameter in saved)


def require_same_algorithm(
    optimizer: optim.Optimizer, saved_groups: Sequence[Group], saved: Sequence[SavedParameter]
) -> None:
    """Refuse state that another kind of optimizer wrote, which torch notices only at `step()`."""
    required = _REQUIRED_STATE.get(type(optimizer), ())
    lacking = {key for old in saved if old.entry for key in required if key not in old.entry}
    ours = set(optimizer.defaults) - _IMPLEMENTATION - _ADDED_LATER
    for group in saved_groups:
        foreign = set(options_of(group)) - ours - _ADDED_LATER
        # With no foreign option in sight, the optimizer has merely gained one since the save.
        if foreign - {"initial_lr"}:
            lacking |= ours - set(group)
    if lacking:
        raise OptimizerStateError(
            f"the saved state is not that of {type(optimizer).__name__}: it has no "
            f"{listing(sorted(lacking))}. Build the kind of optimizer that saved it."
        )


def options_of(group: Group) -> dict[str, Any]:
    return {key: group[key] for key in group if key not in _MEMBERSHIP | _IMPLEMENTATION}


def differing_options(groups: Sequence[Group]) -> list[str]:
    """The options on which `groups` do not all agree."""
    options = [options_of(group) for group in groups]
    keys = sorted({key for each in options for key in each})
    values = {key: [as_plain(each.get(key)) for each in options] for key in keys}
    return [key for key, found in values.items() if any(each != found[0] for each in found)]


def as_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value
