"""An item of a loop, kept so that it can be handed out again as it was."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from numguard import _trees
from numguard._torch import for_training as internals

_SAMPLED = 64


class KeptItem:
    """Copies the containers, which a loop may pop from. Of tensors it only notices writes."""

    def __init__(self, item: Any) -> None:
        self._item = item
        self._containers: list[tuple[Any, Any]] = []  # each dict or list, and a copy of it
        self._leaves = _trees.find_leaves(item, _trees.ARRAYS, self._keep)
        self._marks = [_mark(leaf) for _, leaf in self._leaves]

    @property
    def leaves(self) -> list[Tensor | np.ndarray]:
        """Its tensors and arrays, in order."""
        return [leaf for _, leaf in self._leaves]

    def was_changed(self) -> bool:
        """Whether a tensor or an array in it was written in place."""
        return list(map(_mark, self.leaves)) != self._marks

    def as_it_was(self) -> Any:
        for container, contents in self._containers:
            refill(container, contents)
        return self._item

    def _keep(self, item: Any, _: _trees.Place, depth: int) -> _trees.Fields | None:
        if depth >= _trees.BATCH_DEPTH or len(self._containers) > _trees.BATCH_CONTAINERS:
            return None
        if isinstance(item, dict):
            self._containers.append((item, contents := dict(item)))
            return contents.items()
        if isinstance(item, _trees.LISTS):
            if not isinstance(item, tuple):
                self._containers.append((item, list(item)))
            return None if _trees.SCALAR_TYPES.issuperset(map(type, item)) else enumerate(item)
        attributes = getattr(item, "__dict__", None)
        # A mapping's attributes are what can be put back, and reading them loads nothing.
        is_mapping = attributes and isinstance(item, Mapping)
        fields = vars(item).items() if is_mapping else _trees.fields_of(item)
        if attributes and fields is not None:
            self._containers.append((attributes, dict(attributes)))
        return fields


def refill(container: Any, contents: Any) -> None:
    """Make a dict, list, deque or set hold `contents` again."""
    if _identities(container) != _identities(contents):  # some kinds refuse any change
        container.clear()
        (container.extend if hasattr(container, "extend") else container.update)(contents)


def _identities(container: Any) -> list[int]:
    members = [*container, *container.values()] if isinstance(container, dict) else container
    return list(map(id, members))


def _mark(leaf: Tensor | np.ndarray) -> Any:
    if isinstance(leaf, Tensor):
        return internals.write_count(leaf)
    return leaf.flat[:: leaf.size // _SAMPLED + 1].tobytes()  # an array counts no writes
