"""Which learning rate and other options each live parameter group takes from a saved optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import optim

from numguard._text import listing
from numguard.errors import OptimizerStateError
from numguard.optimizer_state.saved import SavedParameter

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
    return [
        key
        for key in keys
        if any(_plain(each.get(key)) != _plain(options[0].get(key)) for each in options)
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value
