"""What every reader returns: a graph of inert data, and the names of the places in it.

Besides the types here, a graph holds `StoredTensor`s, lists and Python scalars. It may have cycles.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from numguard._text import plural
from numguard.checkpoints.stored import StoredTensor

# The key of a child that takes its parent's name, such as the dict behind an object's attributes.
INLINE = object()

# A pickled module files its members under these; leaving them out gives `state_dict` names.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False, repr=False)
class Node:
    """A dict, or the placeholder for an object. Pairs, so that no key from a file is hashed."""

    children: list[tuple[Any, Any]] = field(default_factory=list)
    shape: tuple[int, ...] | None = None  # set where it stands for a tensor, such as a sparse one
    kind: str | None = None  # the class or function that was not loaded
    unchecked: str | None = None  # why its values cannot be checked

    @staticmethod
    def of_trailing(size: int) -> Node:
        """Bytes in no known format, which might hold anything."""
        amount = f"{size:,} {plural(size, 'byte follows', 'bytes follow')}"
        return Node(shape=(size,), unchecked=f"{amount} the last record")

    def fields(self) -> dict[Any, Any]:
        """Its entries and attributes that have a string or an integer for a key."""
        inlined = [value for key, value in self.children if key is INLINE]
        tables = [self, *(value for value in inlined if isinstance(value, Node))]
        return {
            key: value
            for table in tables
            for key, value in table.children
            if isinstance(key, (str, int))
        }


def fields_of(value: Any) -> dict[Any, Any]:
    return value.fields() if isinstance(value, Node) else {}


@dataclass(eq=False, repr=False)
class Place:
    """A value and the way to it. Most are never reported, so the name is spelt only on demand."""

    value: Any
    parent: Place | None = None
    key: Any = INLINE
    position: int = 0

    def lineage(self) -> Iterator[Place]:
        """This place and those around it, innermost first."""
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent

    @property
    def name(self) -> str:
        return self.name_within(None) or "(root)"

    def name_within(self, outer: Place | None) -> str:
        inner = takewhile(lambda place: place is not outer, self.lineage())
        return "".join(reversed([place._step() for place in inner])).removeprefix(".")

    def _step(self) -> str:
        key = self.key
        if key is INLINE or (isinstance(self.value, Node) and key in _MODULE_TABLES):
            return ""
        if isinstance(key, str):
            return f".{key}"
        parts = key if isinstance(key, list) else [key]
        if all(map(_is_short_literal, parts)):
            return f"[{', '.join(map(repr, parts))}]"
        return f"[#{self.position}]"


def _is_short_literal(key: Any) -> bool:
    if isinstance(key, int):
        return key.bit_length() <= 128
    return key is None or isinstance(key, (str, bytes, float))


def _is_worth_a_visit(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, (Node, list, StoredTensor))


def walk(root: Any) -> Iterator[Place]:
    """Every container, tensor and non-finite float, in file order; a shared container once."""
    seen: set[int] = set()
    # Keys can be tensors too. They come last, since most have a better name somewhere else.
    starts = deque([Place(root)])
    while starts:
        start = starts.popleft()
        pending = [] if id(start.value) in seen else [start]
        while pending:
            place = pending.pop()
            value = place.value
            if isinstance(value, (Node, list)) and id(value) in seen:
                continue
            seen.add(id(value))
            yield place
            if not isinstance(value, (Node, list)):
                continue
            children = []
            pairs = value.children if isinstance(value, Node) else enumerate(value)
            for position, (key, child) in enumerate(pairs):
                if _is_worth_a_visit(child):
                    children.append(Place(child, place, key, position))
                if isinstance(key, (Node, list, StoredTensor)):
                    starts.append(Place(key, place, f"keys[{position}]"))
            pending.extend(reversed(children))
