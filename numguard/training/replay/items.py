"""An item of a loop, kept so that it can be handed out again as it was."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from numguard._torch import for_training as internals

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST = 6
_SAMPLED = 64


class KeptItem:
    """It copies the containers, which a loop may pop from, but only notes the tensors."""

    def __init__(self, item: Any) -> None:
        self._item = item
        self._containers: list[tuple[Any, Any]] = []
        self._leaves: list[tuple[Any, Any]] = []
        self._note(item, _DEEPEST, set())

    def was_changed(self) -> bool:
        """Whether a tensor or an array in it was written in place."""
        return any(_mark(leaf) != mark for leaf, mark in self._leaves)

    def as_it_was(self) -> Any:
        for container, contents in self._containers:
            if _identities(container) != _identities(contents):  # some kinds refuse any change
                container.clear()
                container.extend(contents) if type(contents) is list else container.update(contents)
        return self._item

    def _note(self, value: Any, depth: int, seen: set[int]) -> None:
        if isinstance(value, (Tensor, np.ndarray)):
            self._leaves.append((value, _mark(value)))
            return
        if type(value) in _PLAIN or not depth or id(value) in seen:
            return
        seen.add(id(value))
        members: Any = ()
        if isinstance(value, dict):
            self._containers.append((value, contents := dict(value)))
            members = contents.values()
        elif isinstance(value, (list, tuple)):
            if isinstance(value, list):
                self._containers.append((value, list(value)))
            members = () if _PLAIN.issuperset(map(type, value)) else value
        elif is_record(value):
            members = [vars(value)]
        for member in members:
            self._note(member, depth - 1, seen)


def is_record(value: Any) -> bool:
    """Whether it is a batch with attributes, and not something that a batch merely refers to."""
    is_batch = isinstance(value, (Mapping, types.SimpleNamespace)) or hasattr(type(value), "to")
    is_batch = is_batch or dataclasses.is_dataclass(value)
    return is_batch and hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type))


def _identities(container: Any) -> list[int]:
    members = [*container, *container.values()] if isinstance(container, dict) else container
    return list(map(id, members))


def _mark(leaf: Tensor | np.ndarray) -> Any:
    if isinstance(leaf, Tensor):
        return internals.write_count(leaf)
    return leaf.flat[:: leaf.size // _SAMPLED + 1].tobytes()  # an array counts no writes
