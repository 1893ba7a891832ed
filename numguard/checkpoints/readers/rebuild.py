"""Turns a parsed pickle into a graph: tensors and arrays by our builders, the rest placeholders."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from numguard.checkpoints.errors import MAX_DEPTH, NestedTooDeeplyError, UnreadableError, reading
from numguard.checkpoints.readers.opcodes import DICT, Instance, Reference, Symbol
from numguard.checkpoints.tree import INLINE, Node
from numguard.optimizer_state.shapes import shape_of

# Takes a call's arguments and its state, both already rebuilt.
Builder = Callable[[list[Any], Any], Any]

_DICTS = (DICT.name, "collections.OrderedDict", "collections.Counter")
_SETS = ("builtins.set", "builtins.frozenset")
_PLAIN_DATA = (
    *_DICTS,
    *_SETS,
    "collections.defaultdict",
    "collections.deque",
    "builtins.complex",
    "torch.device",
)
# A shorter name can be one letter from another real one, as `torch.Size` is from `torch.size`.
_SHORTEST_UNMISTAKABLE = 16


class Rebuilder:
    """`follow` gives what a persistent id points to."""

    def __init__(self, builders: Mapping[str, Builder], follow: Callable[[Any], Any]) -> None:
        self._builders = builders
        self._follow = follow
        self._done: dict[int, Any] = {}
        self._plausible = {"", *builders, *_PLAIN_DATA}

    def rebuild(self, raw: Any, depth: int = 0) -> Any:
        if not isinstance(raw, (list, tuple, Instance, Reference)):
            return raw
        if id(raw) in self._done:
            return self._done[id(raw)]
        if depth > MAX_DEPTH:
            raise NestedTooDeeplyError
        if isinstance(raw, Reference):
            self._done[id(raw)] = self._follow(self.rebuild(raw.target, depth + 1))
        elif isinstance(raw, Instance):
            self._done[id(raw)] = self._call(raw, depth + 1)
        else:
            # Containers are recorded before they are filled, so that cycles end.
            items = self._done[id(raw)] = []
            for item in raw:
                items.append(self.rebuild(item, depth + 1))
        return self._done[id(raw)]

    def _call(self, call: Instance, depth: int) -> Any:
        node = self._done[id(call)] = Node()
        function = self.rebuild(call.function, depth)
        name = function.name if isinstance(function, Symbol) else ""
        self._require_callable(call.function, name)
        args = self.rebuild(call.args, depth)
        state = self.rebuild(call.state, depth)
        if name in self._builders:
            with reading(f"{name} is given arguments that do not fit"):
                return self._builders[name](args, state)

        node.kind = name if name and name not in _PLAIN_DATA else None
        if name in _DICTS and args and isinstance(args[0], list):
            # Python 2 passed an OrderedDict its pairs as an argument.
            node.children.extend((key, value) for key, value in args[0])
            args = []
        if name in _SETS and len(args) == 1:
            args = args[0]
        if (name in _DICTS and call.items) or any(_is_dict(key) for key, _ in call.entries):
            raise UnreadableError("damaged: its pickle uses a dict as a key or as a list")
        for key, value in call.entries:
            node.children.append((self.rebuild(key, depth), self.rebuild(value, depth)))
        items = self.rebuild(call.items, depth)
        parts = [items, *attribute_tables(state), args, None if name else function]
        node.children.extend((INLINE, part) for part in parts if part not in (None, []))
        return node

    def _require_callable(self, function: Any, name: str) -> None:
        """Without a checksum, only this tells a damaged call from an unknown class's."""
        is_data = not isinstance(function, (Symbol, Instance, Reference)) or _is_dict(function)
        if is_data or shape_of(self._done.get(id(function))) is not None:
            raise UnreadableError("damaged: its pickle calls something that is no function")
        if name in self._plausible:
            return
        if name.startswith("torch.") and name.endswith("Storage") and name.count(".") == 1:
            raise UnreadableError(f"damaged: its pickle calls {name}")
        for known in (*self._builders, *_PLAIN_DATA):
            is_as_long = len(known) == len(name) >= _SHORTEST_UNMISTAKABLE
            if is_as_long and sum(map(operator.ne, known, name)) == 1:
                raise UnreadableError(f"damaged, or too new: it calls {name} in place of {known}")
        self._plausible.add(name)


def _is_dict(raw: Any) -> bool:
    return (
        isinstance(raw, Instance)
        and isinstance(raw.function, Symbol)
        and raw.function.name in _DICTS
    )


def attribute_tables(state: Any) -> list[Any]:
    """An object's state; that of a class with slots is a pair of dicts."""
    is_pair = isinstance(state, list) and len(state) == 2
    if is_pair and all(part is None or _is_table(part) for part in state):
        return [part for part in state if part is not None]
    return [] if state is None else [state]


def _is_table(value: Any) -> bool:
    return isinstance(value, Node) and value.kind is None and value.shape is None


def with_attributes(tensor: Any, state: Any) -> Any:
    """`tensor`, together with any Python attributes that were set on it."""
    tables = [part for part in attribute_tables(state) if not _is_table(part) or part.children]
    if not tables:
        return tensor
    return Node([(INLINE, part) for part in (tensor, *tables)], shape_of(tensor))


def from_arguments(function: Callable[..., Any]) -> Builder:
    """The builder for an object that its arguments describe in full."""
    return lambda args, state: with_attributes(function(*args), state)
