"""Optimizers that hand their work on to others, as ZeRO, SAM and Lookahead do."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

# By the optimizer's id, which stays true as long as its guard holds it.
_guards: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def with_inner(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """These, and all that they hold in an attribute, alone or in a list."""
    found = list(optimizers)
    for outer in found:
        for value in vars(outer).values():
            is_listed = type(value) is list and value and isinstance(value[0], Optimizer)
            for each in value if is_listed else [value]:
                if isinstance(each, Optimizer) and not any(each is known for known in found):
                    found.append(each)
    return found


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """A wrapper may have none of its own."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def claim(optimizers: Iterable[Optimizer], guard: object) -> None:
    """Tell `numguard run --guard` that the script guards these itself, while `guard` lives."""
    _guards.update({id(each): guard for each in with_inner(optimizers)})


def release(guard: object) -> None:
    for key in [key for key, each in _guards.items() if each is guard]:
        del _guards[key]


def is_claimed(optimizer: Optimizer) -> bool:
    return id(optimizer) in _guards
