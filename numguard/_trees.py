"""Walking nested data, such as a batch, and giving each tensor in it one name.

`fields_of` alone decides what is a container and what its fields are called, and `find_leaves` is
the only walk. `Walk` and `batch_leaves` differ in how far they let it go.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core.arrays import Leaf
from numguard._torch import for_ops as internals

Fields = Iterable[tuple[Any, Any]]  # each key, and its value
Place = tuple[Any, Any]  # the place of the container, or None for the root; and the key

DEEPEST = 1000
# What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to a name.
WRAPPER_PARTS = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
ARRAYS = (Tensor, np.ndarray)
NUMBERS = (float, complex, np.inexact)
SCALAR_TYPES = frozenset({int, float, bool, str, bytes, type(None)})
# A batch may refer to a whole dataset or scene, so a walk that runs at every step stops here.
BATCH_DEPTH, BATCH_CONTAINERS = 8, 2**14
LISTS = (list, tuple, collections.deque, collections.UserList)
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)  # no values yet
_NO_FLOATS = (str, bytes, bytearray, int, range, os.PathLike, np.generic, torch.dtype, torch.device)


def fields_of(item: Any) -> Fields | None:
    """What a container holds, or None for anything else. It consumes no iterator."""
    if isinstance(item, LISTS):
        names = getattr(item, "_fields", None)
        return _entries(item) if names is None else zip(names, item, strict=True)
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, (np.ndarray, np.void)) and item.dtype.names:
        return [(key, item[key]) for key in item.dtype.names]
    if isinstance(item, np.ndarray) and item.dtype.kind == "O":
        return [(list(index), value) for index, value in np.ndenumerate(item)]
    if isinstance(item, (torch.nn.Module, type)):
        return None
    attributes = getattr(item, "__dict__", {})
    if dataclasses.is_dataclass(item):
        declared = {each.name: getattr(item, each.name, None) for each in dataclasses.fields(item)}
        added = {k: x for k, x in attributes.items() if isinstance(x, (*ARRAYS, *LISTS, dict))}
        return (declared | added).items()
    # Batch classes have `to`. So has a storage, whose numbers are in no attribute.
    is_record = isinstance(item, SimpleNamespace) or (attributes and hasattr(type(item), "to"))
    return attributes.items() if is_record else None


def find_leaves(
    root: Any,
    leaf_types: tuple[type, ...],
    look_into: Callable[[Any, Place, int], Fields | None],
    root_name: str = "",
) -> list[tuple[Place, Any]]:
    """Tensors and `leaf_types`, in order. The rest goes once to `look_into(item, place, depth)`."""
    leaves = []
    seen: dict[int, Any] = {}  # the values keep each id from being used again
    has_ids = not internals.is_compiling()  # the compiler has none for what it has built itself
    # A loop, since data can be nested deeper than Python recurses.
    stack: list[tuple[Any, Iterator[Any]]] = [(None, iter(((root_name, root),)))]
    while stack:
        parent, fields = stack[-1]
        for key, item in fields:
            kind = type(item)
            if kind is Tensor or (
                isinstance(item, leaf_types)
                and not (isinstance(item, np.ndarray) and item.dtype.kind in "OV")  # a container
            ):
                leaves.append(((parent, key), item))
            elif kind not in SCALAR_TYPES and (
                id(item) not in seen if has_ids else not any(item is x for x in seen.values())
            ):
                seen[id(item) if has_ids else len(seen)] = item
                inside = look_into(item, (parent, key), len(stack) - 1)
                if inside is not None:
                    stack.append(((parent, key), iter(inside)))
                    break
        else:
            stack.pop()
    return leaves


def batch_leaves(batch: Any, leaf_types: tuple[type, ...] = (Tensor,)) -> list[tuple[Path, Any]]:
    """For a batch that is the program's: it leaves iterators, modules and other objects alone."""
    opened = 0

    def look_into(item: Any, _: Place, depth: int) -> Fields | None:
        nonlocal opened
        opened += 1
        return fields_of(item) if depth < BATCH_DEPTH and opened <= BATCH_CONTAINERS else None

    return [(Path(place), leaf) for place, leaf in find_leaves(batch, leaf_types, look_into)]


class Path:
    """As text, the name of a place, such as `rays[2]`. It is spelt only if someone reads it."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def __str__(self) -> str:
        keys, (parent, key) = [], self._place
        while parent is not None:
            keys.append(key)
            parent, key = parent
        return spell(keys[::-1]) or key


def spell(keys: Sequence[Any]) -> str:
    name = ""
    for key in keys:
        if isinstance(key, str):
            name += f".{key}" if name and key else key
        elif isinstance(key, Tensor):  # as in `optimizer.state`
            name += f"[tensor {tuple(key.shape)}]"
        else:
            name += repr(key) if isinstance(key, list) else f"[{key!r}]"
    return name


def without_wrappers(name: str) -> str:
    """`module.encoder._orig_mod.weight` becomes `encoder.weight`."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_PARTS), leaf])


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class NamePatterns:
    """An `ignore` argument: exact names, prefixes that end at a `.` or `[`, and `*` wildcards."""

    def __init__(self, patterns: str | Iterable[str], argument: str = "ignore") -> None:
        listed = as_names(patterns)
        for pattern in listed:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} must list names, but holds {pattern!r}")
        # In a name a bracket is an index, not the start of a character class.
        literal = [without_wrappers(pattern).replace("[", "[[]") for pattern in listed]
        self._globs = [glob + tail for glob in literal for tail in ("", ".*", "[[]*")]

    @property
    def patterns(self) -> list[str]:
        """A list from which the same can be built again."""
        return [glob.replace("[[]", "[") for glob in self._globs[::3]]

    def __contains__(self, name: str) -> bool:
        plain = without_wrappers(name)
        return any(fnmatchcase(plain, glob) for glob in self._globs)


class Walk:
    """Everything in `root` that can hold a NaN, for a caller who asked to have it all checked.

    So it also reads iterators, modules and optimizers, and raises at an object that it cannot look
    into, unless there is an `on_unknown(name, item)` to tell.
    """

    def __init__(
        self, root: Any, on_unknown: Callable[[str, Any], None] | None = None, root_name: str = ""
    ) -> None:
        self.holds_model_state = False
        self._on_unknown = on_unknown
        self.paths: list[Path] = []
        self.leaves: list[Leaf] = []
        for place, leaf in find_leaves(root, (*ARRAYS, *NUMBERS), self._look_into, root_name):
            has_no_floats = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "fc"
            if not (has_no_floats or isinstance(leaf, _LAZY)):
                self.paths.append(Path(place))
                self.leaves.append(leaf)

    def _look_into(self, item: Any, place: Place, depth: int) -> Fields | None:
        if isinstance(item, _NO_FLOATS) and not isinstance(item, np.void):
            return None
        if depth >= DEEPEST:
            raise ValueError(
                f"cannot look for NaN in containers that are nested over {DEEPEST} deep"
            )
        if isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
            self.holds_model_state = True
            return list(_module(item) if isinstance(item, torch.nn.Module) else _optimizer(item))
        if (fields := fields_of(item)) is not None:
            return list(fields)
        if isinstance(item, (Sequence, Iterator, Set, MappingView)):
            return list(_entries(list(item)))  # type: ignore[arg-type]
        if isinstance(item, enum.Enum):
            return [("", item.value)]
        if self._on_unknown is None:
            raise TypeError(
                f"cannot look for NaN in {Path(place) if depth else 'the argument'}, which is a "
                f"{type(item).__qualname__}. Pass its tensors, or leave it out."
            )
        self._on_unknown(str(Path(place)), item)
        return None


def named_leaves(
    root: Any, on_unknown: Callable[[str, Any], None] | None = None
) -> list[tuple[str, Leaf]]:
    """Each tensor, float array and float in `root`. Other objects go to `on_unknown`, or raise."""
    walk = Walk(root, on_unknown)
    return list(zip(map(str, walk.paths), walk.leaves, strict=True))


def _entries(items: Any) -> Fields:
    """By position, except that a pair as from `named_parameters()` goes by its name."""
    if tuple not in map(type, items):
        return enumerate(items)
    return [
        each if type(each) is tuple and len(each) == 2 and isinstance(each[0], str) else (at, each)
        for at, each in enumerate(items)
    ]


def _module(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, parameter in module.named_parameters():
        yield name, parameter
        yield f"{name}.grad", parameter.grad
    yield from module.named_buffers()


def _optimizer(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
    names: dict[int, str] = {}
    for group in optimizer.param_groups:
        for place, parameter in enumerate(group["params"]):
            named = "param_names" in group
            names[id(parameter)] = group["param_names"][place] if named else f"state[{len(names)}]"
    for parameter, state in optimizer.state.items():
        yield names.get(id(parameter), "state"), state
